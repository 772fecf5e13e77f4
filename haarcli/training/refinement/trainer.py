"""Adding ferns to the regressor and the classifier of a `Refiner`, for training and post-optimisation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haarcli.model import FernView, PatchLayout, Refiner, ferns
from haarcli.progress import ReportProgress
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.refinement.ensembles import Ensembles, boost_ensembles, create_empty_ensembles
from haarcli.training.refinement.samples import BoxSampler
from haarcli.training.refinement.scenes import ObjectScene

MAX_CLASSIFIER_OUTPUTS = 288_000  # ferns times classes, in a round; twice as many fit the limit on a file
MAX_REGRESSOR_FERNS = 10_000  # in all rounds; likewise
PASS_COUNT = 2
MIN_LOGIT = -3.0  # a proposal below this almost never becomes a reported box
# The weights of a box's score were selected on folds of ten training sets, where they matter little.
LOGIT_WEIGHT = 0.7
UPDATE_WEIGHT = 0.65
COMPETITION_WEIGHT = 0.35
PROPOSAL_WEIGHT = 0.55
PROPOSAL_LOGIT_SHIFT = 3.5  # offsets the score of a typical false proposal, where boosting starts from it
# The proposals that an image may have on average: a base, and a number for each of its objects.
PROPOSALS_PER_IMAGE = 60
PROPOSALS_PER_OBJECT = 10


def create_empty_refiner(
    proposers: Sequence[FernView],
    layout: PatchLayout,
    class_count: int,
    has_angles: bool,
    exclusive_iou: float,
) -> Refiner:
    return Refiner(
        tuple(proposers),
        layout,
        *create_empty_ensembles(class_count, has_angles),
        min_logit=MIN_LOGIT,
        update_weight=UPDATE_WEIGHT,
        pass_count=PASS_COUNT,
        logit_weight=LOGIT_WEIGHT,
        competition_weight=COMPETITION_WEIGHT * (exclusive_iou < 1),
        proposal_weight=PROPOSAL_WEIGHT,
        exclusive_iou=exclusive_iou,
    )


def configure_for_large_set(refiner: Refiner, config: RefinementConfig) -> Refiner:
    """Return an empty `refiner` with the constants that were selected on folds of WIDER FACE."""
    return replace(
        refiner,
        classifier=replace(
            refiner.classifier, intercepts=refiner.classifier.intercepts - PROPOSAL_LOGIT_SHIFT
        ),
        pass_count=3,
        logit_weight=1.0,
        proposal_weight=0.0,
        proposal_logit_weight=0.6,
        update_weight=0.55,
        min_logit=-3.5,
        alternates_mirroring=config.augmentation.orientation_count > 1,
    )


def limit_fern_counts(config: RefinementConfig, class_count: int) -> RefinementConfig:
    """Return `config` with so few ferns that all its rounds together fit a model file."""
    round_limit = ferns.MAX_FERNS // config.round_count
    output_limit = 2 * MAX_CLASSIFIER_OUTPUTS // max(config.round_count, 2) // class_count
    return replace(
        config,
        classifier_fern_count=min(config.classifier_fern_count, round_limit, output_limit),
        regressor_fern_count=min(config.regressor_fern_count, MAX_REGRESSOR_FERNS // config.round_count),
    )


def extend_refiner(
    refiner: Refiner,
    config: RefinementConfig,
    object_scenes: Sequence[ObjectScene],
    backgrounds: BackgroundSampler,
    classes_by_image: Sequence[np.ndarray],
    threads: int,
    report: ReportProgress,
) -> Refiner:
    """Boost further ferns on boxes round the objects, and on the proposals in `backgrounds`."""
    has_angles = refiner.regresses_angles or any(scene.image.objects[0, 4] for scene in object_scenes)
    # Each extension draws new samples.
    config = replace(
        config, seed=int(np.random.default_rng([config.seed, len(refiner.classifier)]).integers(2**62))
    )
    config = replace(config, angle_tolerance=refiner.angle_tolerance)
    config = limit_fern_counts(config, refiner.classifier.output_count)
    sampler = BoxSampler(config, refiner, has_angles, threads)
    report("sampling boxes round the objects")
    sampler.sample_objects(object_scenes)
    ensembles, layout = Ensembles(refiner.classifier, refiner.regressor), refiner.layout
    if config.first_fern_count and not len(refiner.regressor):
        first = replace(config, regressor_fern_count=config.first_fern_count, classifier_fern_count=0)
        ensembles = boost_ensembles(ensembles, layout, first, sampler.buffer, threads, report)
        sampler.set_refiner(replace(refiner, regressor=ensembles.regressor))

    report("mining proposals")
    proposal_scores, image_count, object_count = sampler.sample_proposals(backgrounds, classes_by_image)
    max_count = PROPOSALS_PER_IMAGE * image_count + PROPOSALS_PER_OBJECT * object_count
    if len(proposal_scores) > max_count:
        refiner = replace(refiner, min_proposal_score=round(float(np.sort(proposal_scores)[-max_count]), 3))
    return replace(
        refiner, **boost_ensembles(ensembles, layout, config, sampler.buffer, threads, report)._asdict()
    )
