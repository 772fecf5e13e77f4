"""Suppressing false positives on backgrounds, while isolated objects keep their scores."""

from collections.abc import Iterator, Sequence

import numpy as np

from haarcli.model import View
from haarcli.training.postopt.optimiser import ViewOptimiser
from haarcli.training.postopt.task import PostoptTask
from haarcli.training.validation.matching import ImageResult, collect_hit_scores, compute_metrics

MAX_RECALL_LOSS = 0.01
MIN_FALSE_WINDOW_REDUCTION = 0.05  # a fraction; less may be chance
WEAKEST_HIT_COUNT = (
    40  # that set the score offset; stronger hits lose more score, and would call for too much
)


class Suppression(PostoptTask):
    drops_mislabelled_backgrounds = False  # they may be the very false positives to suppress
    measures_average_precision = False

    def optimise_view(self, optimiser: ViewOptimiser, masks: Sequence[np.ndarray]) -> Iterator[list[View]]:
        return optimiser.suppress_false_positives(masks)

    def compute_score_offset(
        self, before: Sequence[ImageResult], after: Sequence[ImageResult], threshold: float
    ) -> float:
        """The weakest reported objects score as they did."""
        old, new = (np.sort(collect_hit_scores(results))[::-1] for results in (before, after))
        count = min(int((old >= threshold).sum()), len(new))
        weakest = slice(max(count * 3 // 4, count - WEAKEST_HIT_COUNT), count)
        return float(np.median(old[weakest] - new[weakest])) if count else 0.0

    def is_improvement(
        self, before: Sequence[ImageResult], after: Sequence[ImageResult], threshold: float
    ) -> bool:
        """Require fewer false windows than the original has at a threshold that loses as many objects.

        Windows are counted, because a weak cascade's boxes grow in number as their windows thin out.
        """
        old, new = compute_metrics(before, threshold), compute_metrics(after, threshold)
        lost_count, scores = old.hit_count - new.hit_count, np.sort(collect_hit_scores(before))
        if lost_count > MAX_RECALL_LOSS * old.object_count:
            return False
        if lost_count > 0:
            old = compute_metrics(before, scores[scores >= threshold][min(lost_count, old.hit_count - 1)])
        return new.false_window_count < (1 - MIN_FALSE_WINDOW_REDUCTION) * old.false_window_count
