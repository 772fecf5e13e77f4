"""Detection metrics: precision-recall curves, and the results for a class and for a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.detection import Detections
from haarcli.evaluation.confusion import ConfusionMatrix
from haarcli.evaluation.matching import FALSE_POSITIVE, Matches, Rule, match, match_boxes
from haarcli.evaluation.size_coverage import UnsearchedObjects

DEFAULT_FALSE_COUNTS = (
    0,
    5,
    10,
    24,
    50,
    100,
    200,
)  # false positives in the data set, at which to give recall
IOU_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))  # those of COCO's AP


@dataclass(frozen=True, eq=False)
class Curve:
    """Cumulative counts as the score threshold decreases. Rates are from 0 to 1.

    The first point has no detections. It is followed by a point for each distinct score.
    """

    objects: int
    thresholds: np.ndarray
    hits: np.ndarray  # true positives
    false: np.ndarray  # false positives

    @classmethod
    def of(cls, images: Iterable[Matches]) -> Curve:
        """Build the curve from the matches of each image."""
        images = list(images)
        scores = np.concatenate([[], *(image.scores for image in images)])
        matched = np.concatenate([[], *(image.matched for image in images)])
        # No threshold can separate equal scores, so they form a single point.
        negated_scores, ranks = np.unique(-scores, return_inverse=True)
        hits, false = (
            np.bincount(ranks[mask] + 1, minlength=len(negated_scores) + 1).cumsum()
            for mask in (matched >= 0, matched == FALSE_POSITIVE)
        )
        object_count = sum(len(image.objects) for image in images)
        return cls(object_count, np.append(np.inf, -negated_scores), hits, false)

    @property
    def recall(self) -> np.ndarray:
        return self.hits / max(self.objects, 1)

    @property
    def precision(self) -> np.ndarray:
        return self.hits / np.maximum(self.hits + self.false, 1)

    @property
    def precision_envelope(self) -> np.ndarray:
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.hits / np.maximum(self.hits + self.false + self.objects, 1)

    def recall_at_false(self, count: float) -> float:
        """Return the highest recall with at most `count` false positives."""
        return float(self.recall[self.false <= count].max())

    def recall_at_equal_error(self) -> float:
        """Return the highest recall with no more false positives than false negatives."""
        return float(self.recall[self.false <= self.objects - self.hits].max())

    def average_precision(self) -> float:
        """Return the area under the precision envelope at every recall, as in Pascal VOC since 2010."""
        return float(np.diff(self.recall) @ self.precision_envelope[1:])


@dataclass(frozen=True, eq=False)
class ClassResult:
    """The evaluation of a single class."""

    images: Sequence[LabelledImage]  # with only the boxes of this class
    matches: Sequence[Matches]  # per image, with detections of every score
    threshold: float  # the minimum score at which `haar detect` reports a box

    @classmethod
    def from_detections(
        cls, images: Sequence[LabelledImage], found: Sequence[Detections], rule: Rule, threshold: float
    ) -> ClassResult:
        """Match the detections of each of `images` by `rule`."""
        matches = [
            match(NO_BOXES if image.boxes is None else image.boxes, detections, rule, image.ignored)
            for image, detections in zip(images, found, strict=True)
        ]
        return cls(images, matches, threshold)

    @cached_property
    def curve(self) -> Curve:
        return Curve.of(self.matches)

    @cached_property
    def reported(self) -> list[Matches]:
        """The matches of the detections at or above the threshold."""
        return [matches.filter_by_score(self.threshold) for matches in self.matches]

    @cached_property
    def average_precision_by_iou(self) -> np.ndarray:
        """The average precision at each of `IOU_THRESHOLDS`, regardless of the rule of `matches`."""
        pairs = list(zip(self.matches, self.images, strict=True))
        curves = (
            Curve.of(match_boxes(m.objects, m.boxes, m.scores, rule, image.ignored) for m, image in pairs)
            for rule in (Rule("iou", threshold) for threshold in IOU_THRESHOLDS)
        )
        return np.array([curve.average_precision() for curve in curves])


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The evaluation of a model on a data set.

    `matches`, `reported` and `curve` combine all classes. A detection matches only objects of its class.
    """

    images: Sequence[LabelledImage]
    classes: Mapping[str, ClassResult]
    rule: Rule
    seconds: float  # the sum of the single-threaded detection times, without decoding
    unsearched: Sequence[UnsearchedObjects] = ()  # the objects outside the range of sizes searched

    @cached_property
    def matches(self) -> list[Matches]:
        return _merge_classes([result.matches for result in self.classes.values()])

    @cached_property
    def reported(self) -> list[Matches]:
        return _merge_classes([result.reported for result in self.classes.values()])

    @cached_property
    def curve(self) -> Curve:
        return Curve.of(self.matches)

    @cached_property
    def confusion_matrix(self) -> ConfusionMatrix:
        """The confusions among the detections at or above their class's threshold."""
        reported = {name: result.reported for name, result in self.classes.items()}
        return ConfusionMatrix.from_matches(reported, self.rule)

    @property
    def threshold(self) -> float:
        """The lowest threshold of any class."""
        return min(result.threshold for result in self.classes.values())

    def summary(self, false_counts: Sequence[int] = DEFAULT_FALSE_COUNTS) -> dict[str, Any]:
        """Return the metrics of `haar eval --format json`: rates in percent, and None where undefined."""
        return {
            "match": self.rule.name,
            "iou": self.rule.iou if self.rule.name == "iou" else None,
            "images": len(self.images),
            **_compute_metrics(self, list(self.classes.values()), false_counts),
            "seconds": round(self.seconds, 3),
            "ms_per_image": round(1000 * self.seconds / len(self.images), 1),
            "classes": {
                name: _compute_metrics(result, [result], false_counts)
                for name, result in self.classes.items()
            },
            "confusion_matrix": self.confusion_matrix.create_record(),
            "outside_size_range": [group.create_record() for group in self.unsearched],
        }


def _merge_classes(matches_by_class: list[Sequence[Matches]]) -> list[Matches]:
    return [Matches.concatenate_classes(parts) for parts in zip(*matches_by_class, strict=True)]


def _compute_metrics(
    total: Evaluation | ClassResult, classes: list[ClassResult], false_counts: Sequence[int]
) -> dict[str, Any]:
    """Counts are those of `total`. Average precisions are means over the `classes` that have objects."""
    curve, reported = total.curve, Curve.of(total.reported)
    hit_count, false_count = int(reported.hits[-1]), int(reported.false[-1])
    angle_errors = np.concatenate([matches.compute_angle_errors() for matches in total.reported])
    nonempty = [result for result in classes if result.curve.objects]

    def compute_mean_percent(rates: Any) -> float | None:
        return round(100 * float(np.mean(rates)), 1) if nonempty else None

    return {
        "objects": curve.objects,
        "threshold": total.threshold if np.isfinite(total.threshold) else None,
        "hits": hit_count,
        "false": false_count,
        "recall": compute_mean_percent(reported.recall[-1]),
        "precision": compute_mean_percent(reported.precision[-1]) if hit_count + false_count else None,
        "f1": compute_mean_percent(reported.f1[-1]),
        "false_per_image": round(false_count / len(total.images), 4),
        "median_angle_error": round(float(np.median(angle_errors)), 1) if hit_count else None,
        "recall_at_false": {n: compute_mean_percent(curve.recall_at_false(n)) for n in false_counts},
        "recall_at_equal_error": compute_mean_percent(curve.recall_at_equal_error()),
        "best_f1": compute_mean_percent(curve.f1.max()),
        "average_precision": compute_mean_percent([result.curve.average_precision() for result in nonempty]),
        "ap_50": compute_mean_percent([result.average_precision_by_iou[0] for result in nonempty]),
        "ap_50_95": compute_mean_percent([result.average_precision_by_iou for result in nonempty]),
    }
