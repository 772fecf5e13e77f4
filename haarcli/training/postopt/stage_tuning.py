"""Post-optimising one stage of trees: fit it on some windows, then set and check its threshold on others."""

from dataclasses import replace

import numpy as np

from haarcli.model import TreeCascade, Trees, TreeView
from haarcli.scan import REJECTED
from haarcli.training.backends.boosting import find_threshold
from haarcli.training.backends.trees import TreeBackend
from haarcli.training.data.positives import PositiveSampler, stack_labelled_windows
from haarcli.training.postopt.results import Change, StageChange
from haarcli.training.postopt.threshold_search import search_tree_thresholds
from haarcli.training.postopt.tree_stage import StageInputs, refit_tree_weights

POSITIVE_COUNT = 16_000  # to fit, and as many to check; a hit rate of 0.998 then has about 30 misses
MIN_POSITIVE_COUNT = 500  # that reach a stage, for it to be tuned
MIN_NEGATIVE_COUNT = 300
CHECK_PERIOD = 3  # one object, and one negative, in this many is left out of the fit
MIN_MISS_COUNT = 9  # fewer estimate a stage's hit rate too poorly to match it
MIN_GAIN = 0.01  # fraction of the false alarms; less is not worth a change
MAX_POSITIVE_BYTES = 1 << 27
MAX_VALUE_COUNT = 1 << 25  # feature values in a sample
UNLIMITED_MOVE_COUNT = 10**6


class StageTuner:
    """Tunes stages on newly augmented positives. It keeps no state from one stage to the next."""

    def __init__(self, backend: TreeBackend, positives: PositiveSampler) -> None:
        self._backend, crops = backend, positives.crops
        rng = np.random.default_rng(backend.config.seed).spawn(1)[0]  # not the windows that boosting saw
        is_checked = rng.permutation(len(crops)) % CHECK_PERIOD == 1
        self._labelled = stack_labelled_windows(crops[:: len(crops) // POSITIVE_COUNT + 1])
        count = min(POSITIVE_COUNT, MAX_POSITIVE_BYTES // self._labelled[0].size)
        self._fit_windows, self._check_windows = (
            backend.occlude_positives(
                positives.select_crops(np.flatnonzero(mask)).sample_windows(count, rng).windows, rng
            )
            if mask.any()
            else self._labelled[:0]
            for mask in (~is_checked, is_checked)
        )

    def tune_stage(
        self, earlier: TreeView, stage: TreeCascade, negatives: np.ndarray, hit_rate: float | None = None
    ) -> tuple[TreeCascade, StageChange]:
        """Return `stage`, or a version with fewer false alarms at `hit_rate`, which by default is its own.

        `earlier` has all the stages before it, and accepts `negatives`.
        """
        is_checked = np.arange(len(negatives)) % CHECK_PERIOD == 1
        fit = _compute_inputs(self._backend, earlier, stage, self._fit_windows, negatives[~is_checked])
        check = _compute_inputs(self._backend, earlier, stage, self._check_windows, negatives[is_checked])
        labelled = _compute_inputs(self._backend, earlier, stage, self._labelled, negatives[:0])
        best = self._select_stage(stage, fit, check, labelled, hit_rate)
        counts, rates = (check.positive_count, check.negative_count), []
        for version in (stage, best):
            miss_count, false_count = check.count_errors(version)
            rates.append(
                np.divide((check.positive_count - miss_count, false_count), np.maximum(counts, 1)).tolist()
            )
        return best, StageChange(
            len(stage.trees), best is not stage, *map(Change, *rates, counts, strict=True)
        )

    def _select_stage(
        self,
        stage: TreeCascade,
        fit: StageInputs,
        check: StageInputs,
        labelled: StageInputs,
        hit_rate: float | None,
    ) -> TreeCascade:
        has_positives = min(fit.positive_count, check.positive_count) >= MIN_POSITIVE_COUNT
        if not has_positives or fit.negative_count + check.negative_count < MIN_NEGATIVE_COUNT:
            return stage
        miss_count, false_count = check.count_errors(stage)
        if hit_rate is None and miss_count < MIN_MISS_COUNT:
            return stage
        # The augmented windows must gain a standard error, so that unseen objects do as well as before. The
        # far fewer labelled windows only guard against overfitting the augmentation, and may lose one.
        labelled_miss_count, _ = labelled.count_errors(stage)
        target = hit_rate or 1 - (miss_count - miss_count**0.5) / check.positive_count
        labelled_target = hit_rate or 1 - (labelled_miss_count + labelled_miss_count**0.5) / max(
            labelled.positive_count, 1
        )

        def calibrate_stage(trees: Trees) -> TreeCascade:
            threshold = find_threshold(check.compute_scores(trees)[: check.positive_count], target)
            if labelled.positive_count:
                threshold = min(threshold, find_threshold(labelled.compute_scores(trees), labelled_target))
            return _set_threshold(replace(stage, trees=trees), check, threshold)

        candidates = [stage.trees, search_tree_thresholds(stage.trees, fit, target)]
        if self._backend.config.refit:
            candidates.append(refit_tree_weights(candidates[-1], fit))
        best = min(map(calibrate_stage, candidates), key=lambda candidate: check.count_errors(candidate)[1])
        return best if hit_rate or check.count_errors(best)[1] < (1 - MIN_GAIN) * false_count else stage


def run_published_postopt(
    backend: TreeBackend,
    earlier: TreeView,
    stage: TreeCascade,
    positives: np.ndarray,
    negatives: np.ndarray,
    hit_rate: float,
) -> TreeCascade:
    """Run Figure 7 alone, until no move helps, on the windows that `stage` was boosted on."""
    inputs = _compute_inputs(backend, earlier, stage, positives, negatives)
    trees = search_tree_thresholds(stage.trees, inputs, hit_rate, UNLIMITED_MOVE_COUNT)
    threshold = find_threshold(inputs.compute_scores(trees)[: inputs.positive_count], hit_rate)
    return _set_threshold(replace(stage, trees=trees), inputs, threshold)


def _compute_inputs(
    backend: TreeBackend, earlier: TreeView, stage: TreeCascade, positives: np.ndarray, negatives: np.ndarray
) -> StageInputs:
    """Return the inputs of the windows that reach `stage`, subsampled if it has very many nodes."""
    stride = (len(positives) + len(negatives)) * len(stage.features) // MAX_VALUE_COUNT + 1
    windows = np.concatenate([positives[::stride], negatives[::stride]])
    scores = backend.score_windows(earlier, windows)
    is_accepted = scores > REJECTED
    carried_sums = np.zeros(is_accepted.sum())
    if (
        earlier.cascade.cumulative and earlier.cascade.trees.leaf_values.any()
    ):  # an empty cascade carries none
        carried_sums = scores[is_accepted] + earlier.cascade.effective_thresholds[-1]
    values = backend.compute_node_values(stage, windows[is_accepted])
    return StageInputs(values, int(is_accepted[: len(positives[::stride])].sum()), carried_sums)


def _set_threshold(stage: TreeCascade, inputs: StageInputs, threshold: float) -> TreeCascade:
    """A soft stage's intermediate thresholds go just below every positive that passes the whole stage."""
    is_passing = inputs.is_positive & (inputs.compute_scores(stage.trees) >= threshold)
    thresholds = np.append(inputs.compute_threshold_sums(stage)[:-1, is_passing].min(axis=1), threshold)
    return replace(stage, stage_thresholds=np.nextafter(thresholds.astype(np.float32), np.float32(-np.inf)))
