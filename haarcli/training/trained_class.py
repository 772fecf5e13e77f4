"""One trained class, with its results on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from haarcli.model import View
from haarcli.training.validation.folds import bootstrap_average_precision
from haarcli.training.validation.matching import ImageResult, Metrics, compute_metrics


@dataclass(frozen=True)
class TrainedClass:
    views: Sequence[View]
    object_count: int
    stage_count: int
    stop_reason: str
    results: list[ImageResult]  # on held-out images, at every score
    result_groups: list[int]  # equal for results on near-duplicate images
    threshold: float  # on the scores of `results`
    has_full_images: bool  # else objects were validated in isolation, and precision is unknown
    grey_loss: float  # of average precision, on grey copies

    @property
    def label(self) -> str:
        return self.views[0].label

    @cached_property
    def metrics(self) -> Metrics:
        return compute_metrics(self.results, self.threshold)

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The confidence interval of the average precision."""
        return bootstrap_average_precision([result.matches for result in self.results], self.result_groups)

    @cached_property
    def reported_results(self) -> list[ImageResult]:
        """The results with only the boxes that reach the threshold."""
        return [
            result._replace(matches=result.matches.filter_by_score(self.threshold)) for result in self.results
        ]
