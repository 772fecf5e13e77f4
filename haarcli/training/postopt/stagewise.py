"""Tuning every stage of a hard cascade in turn, as training does. It needs varied backgrounds."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from haarcli.model import TreeCascade, TreeView, join_stages, split_stages
from haarcli.progress import ReportProgress
from haarcli.scan import REJECTED
from haarcli.training.backends.trees import TreeBackend
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.mining import MinedNegatives, mine_negatives, plan_uniform_mining
from haarcli.training.postopt.results import StageChange
from haarcli.training.postopt.stage_tuning import StageTuner
from haarcli.training.postopt.tree_optimiser import TreeOptimiser
from haarcli.training.postopt.tree_stage import compute_leaf_ranges

NEGATIVE_COUNT = 1500  # for each stage, at least
MAX_USED_FACTOR = 3  # on NEGATIVE_COUNT; more would only slow the fit
# Loading images costs more than extracting common windows, so one refill lasts for several stages.
REFILL_FACTOR_RANGE = (2, 10)  # on NEGATIVE_COUNT
CHEAP_SCAN_COUNT = 5e6  # windows; a refill scans this many for the larger factor
MAX_SCAN_COUNT = 5e8  # windows in one refill
MAX_BUFFER_BYTES = 1 << 28
MINED_IMAGE_COUNT = 125  # a refill comes from at least this many images, for variety
THRESHOLD_RELAXATIONS = (0, 0.05, 0.15)  # standard deviations of a stage's sum, in the order tried


class NegativeBuffer:
    """Negatives that follow a cascade stage by stage, refilled when too few survive."""

    def __init__(self, backend: TreeBackend, backgrounds: BackgroundSampler) -> None:
        self._backend, self._backgrounds, self._is_exhausted = backend, backgrounds, False
        self._mined = MinedNegatives(np.empty((0, *backend.config.window_size[::-1]), np.uint8))

    def collect_accepted_windows(self, view: TreeView, report: ReportProgress) -> np.ndarray:
        """Return at least NEGATIVE_COUNT windows that `view` accepts, until they are too rare to find."""
        backend, windows = self._backend, self._mined.windows
        survivors = windows[backend.score_windows(view, windows) > REJECTED]
        rate = self._mined.acceptance_rate * (len(survivors) + 1) / (len(windows) + 1)
        self._mined = self._mined._replace(windows=survivors, acceptance_rate=rate)
        if len(survivors) < min(NEGATIVE_COUNT, rate * MAX_SCAN_COUNT / 2) and not self._is_exhausted:
            min_count, max_count = np.multiply(REFILL_FACTOR_RANGE, NEGATIVE_COUNT)
            capacity = MAX_BUFFER_BYTES / np.prod(view.cascade.size)
            count = int(
                min(np.clip(rate * CHEAP_SCAN_COUNT, min_count, max_count), rate * MAX_SCAN_COUNT, capacity)
            )
            request = plan_uniform_mining(
                count, MINED_IMAGE_COUNT, len(self._backgrounds), view.cascade.stage_count
            )
            sampler = backend.create_window_sampler(view)
            self._mined = mine_negatives(
                sampler, self._backgrounds, backend.config, request, self._mined, backend.threads, report
            )
            self._is_exhausted = len(self._mined.windows) < min_count
        return self._mined.windows[:: len(self._mined.windows) // (MAX_USED_FACTOR * NEGATIVE_COUNT) + 1]


def tune_stages(
    optimiser: TreeOptimiser, hit_rate: float | None
) -> Iterator[tuple[TreeView, list[StageChange]]]:
    """Yield the view, tuned without the first fold, with ever lower thresholds in changed stages."""
    view, backend, is_held_out = optimiser.view, optimiser.backend, optimiser.dataset.folds[0]
    positives = optimiser.positives
    positives = positives.select_crops(
        np.flatnonzero([not is_held_out[crop.image_index] for crop in positives.crops])
    )
    indices = [index for index in optimiser.data.minable_indices if not is_held_out[index]]
    negatives = NegativeBuffer(
        backend, BackgroundSampler(optimiser.data, indices, positives.crops, backend.config)
    )
    tuner, stages, changes = StageTuner(backend, positives), list[TreeCascade](), []
    for stage in split_stages(view.cascade):
        earlier = view.replace_cascade(join_stages(stages) if stages else backend.create_empty_view().cascade)
        tuned, change = tuner.tune_stage(
            earlier, stage, negatives.collect_accepted_windows(earlier, optimiser.report), hit_rate
        )
        stages.append(tuned)
        changes.append(change)
    if not any(change.changed for change in changes):
        return
    for relaxation in THRESHOLD_RELAXATIONS[: 1 if hit_rate else None]:
        relaxed = [
            _relax_stage(stage, relaxation * change.changed)
            for stage, change in zip(stages, changes, strict=True)
        ]
        yield view.replace_cascade(join_stages(relaxed)), changes


def _relax_stage(stage: TreeCascade, relaxation: float) -> TreeCascade:
    lowest, highest = compute_leaf_ranges(stage.trees)
    std = np.linalg.norm(highest - lowest) / 2  # of the sum, if each tree chose an extreme leaf at random
    return replace(stage, stage_thresholds=stage.stage_thresholds - relaxation * std)
