"""Boosting a refiner's classifier and regressor on one sample of boxes."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from haarcli.model import FernEnsemble, PatchLayout, ferns
from haarcli.parallel import parallel_map
from haarcli.progress import ReportProgress, ignore_progress
from haarcli.scan import ChannelWindowBatch, EnsembleEvaluator
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.refinement.boosting import HUBER_LOSS, LEAF_COUNT, LOGISTIC_LOSS, GradientBooster
from haarcli.training.refinement.sample_buffer import SampleBuffer

LOGIT_UNIT = 2.0**-7  # a leaf's step is then at most 1
DELTA_UNIT = 2.0**-11  # and at most a sixteenth of a side


class Ensembles(NamedTuple):
    classifier: FernEnsemble
    regressor: FernEnsemble


def create_empty_ensembles(class_count: int, has_angles: bool) -> Ensembles:
    def create_ensemble(intercepts: np.ndarray, unit: float) -> FernEnsemble:
        tests = np.empty((0, ferns.MAX_FERN_DEPTH, 3))
        return FernEnsemble(tests, np.empty((0, LEAF_COUNT, len(intercepts))), intercepts, unit)

    return Ensembles(
        create_ensemble(np.full(class_count, -1 - math.log(class_count)), LOGIT_UNIT),
        create_ensemble(np.zeros(ferns.DELTA_ANGLE + has_angles), DELTA_UNIT),
    )


def boost_ensembles(
    ensembles: Ensembles,
    layout: PatchLayout,
    config: RefinementConfig,
    buffer: SampleBuffer,
    threads: int,
    report: ReportProgress,
) -> Ensembles:
    """Add ferns to both `ensembles` concurrently."""
    samples, near_count = buffer.get_samples(), buffer.near_count
    batch = ChannelWindowBatch(samples.features, threads)

    def boost_ensemble(ensemble: FernEnsemble) -> FernEnsemble:
        if is_classifier := ensemble is ensembles.classifier:
            rows, targets = batch, config.compute_targets(samples.ious)
            loss, boosting, fern_count = LOGISTIC_LOSS, config.classifier, config.classifier_fern_count
        else:
            rows, targets = (
                batch.select_first(near_count),
                samples.deltas[:near_count, : ensemble.output_count],
            )
            loss, boosting, fern_count = HUBER_LOSS, config.regressor, config.regressor_fern_count
        if not fern_count or not len(targets):
            return ensemble
        outputs = EnsembleEvaluator(ensemble, samples.features.shape[1]).compute_outputs(rows.windows)
        if is_classifier:
            outputs += samples.offsets[:, None]
        rng = np.random.default_rng([config.seed, is_classifier, len(ensemble)])
        booster = GradientBooster(rows, layout, boosting, loss, targets, outputs, ensemble.unit, rng)
        tests, leaf_values = booster.fit_ferns(fern_count, report if is_classifier else ignore_progress)
        return replace(
            ensemble,
            tests=np.concatenate([ensemble.tests, tests]),
            leaf_values=np.concatenate([ensemble.leaf_values, leaf_values]),
        )

    return Ensembles(*parallel_map(boost_ensemble, ensembles, threads))
