"""The confusion matrix: the class that each labelled object was detected as."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haarcli.datasets import NO_BOXES, LabelledImage, class_names, normalise_name
from haarcli.detection import Detections
from haarcli.errors import HaarError
from haarcli.evaluation.matching import CENTRE, FALSE_POSITIVE, Matches, Rule, match, match_boxes

BACKGROUND = -1  # the index of the last row and of the last column


class Confusion(NamedTuple):
    labelled_class: str
    detected_class: str
    object_count: int


@dataclass(frozen=True, eq=False)
class ConfusionMatrix:
    """`counts[i, j]` objects of class `i` were detected as class `j`.

    The last column counts the objects without a detection, and the last row the detections without an object.
    The diagonal holds each class's true positives. Only a false positive and a missed object can form a
    confusion, so a second label on a correctly detected object counts in the last row.
    """

    classes: tuple[str, ...]
    counts: np.ndarray  # (classes + 1, classes + 1)

    @classmethod
    def from_matches(cls, matches_by_class: Mapping[str, Sequence[Matches]], rule: Rule) -> ConfusionMatrix:
        """Build the matrix from each class's matches in each image, of the detections above its threshold."""
        indices = np.arange(len(matches_by_class))
        counts = np.zeros((len(indices) + 1,) * 2, np.int64)
        for parts in zip(*matches_by_class.values(), strict=True):
            object_classes = indices.repeat([len(part.objects) for part in parts])
            box_classes = indices.repeat([len(part.boxes) for part in parts])
            matches = Matches.concatenate_classes(parts)
            matched, is_false = matches.matched.copy(), matches.matched == FALSE_POSITIVE
            missed = np.delete(np.arange(len(object_classes)), matched[matched >= 0])
            rematched = match_boxes(
                matches.objects[missed], matches.boxes[is_false], matches.scores[is_false], rule, NO_BOXES
            ).matched
            is_confused = rematched >= 0
            matched[np.flatnonzero(is_false)[is_confused]] = missed[rematched[is_confused]]
            np.add.at(counts, (object_classes[matched[matched >= 0]], box_classes[matched >= 0]), 1)
            np.add.at(counts[BACKGROUND], box_classes[matched == FALSE_POSITIVE], 1)
            np.add.at(counts[:, BACKGROUND], np.delete(object_classes, matched[matched >= 0]), 1)
        return cls(tuple(matches_by_class), counts)

    def list_confusions(self) -> list[Confusion]:
        """Return the non-zero counts between two different classes, largest first."""
        confusions = (
            Confusion(self.classes[row], self.classes[column], int(self.counts[row, column]))
            for row, column in np.argwhere(self.counts[:BACKGROUND, :BACKGROUND])
            if row != column
        )
        return sorted(confusions, key=lambda confusion: -confusion.object_count)

    def create_record(self) -> dict[str, Any]:
        """Return the matrix as `haar eval --format json` writes it."""
        return {"classes": list(self.classes), "counts": self.counts.tolist()}


def compute_confusion_matrix(
    images: Sequence[LabelledImage],
    found: Sequence[Detections],
    threshold: float | Mapping[str, float],
    rule: Rule = CENTRE,
) -> ConfusionMatrix:
    """Compare the classes of labelled objects with those of their detections. Case is ignored in names.

    Args:
        images: The labelled boxes, their classes, and the ignored regions. No pixels are read.
        found: The detections in each of `images`.
        threshold: The minimum score of a detection, or that of each class. A mapping also selects the classes
            and their order; otherwise they are those of the objects, then the others of the detections.
        rule: The criterion by which a detection matches an object.
    """
    if len(images) != len(found):
        raise HaarError(f"found must have the detections of {len(images)} images, not of {len(found)}")
    labels = sorted({label for detections in found for label in detections.labels.tolist()})
    if not isinstance(threshold, Mapping):
        names: dict[str, str] = {}
        for name in (*class_names(images), *labels):
            names.setdefault(normalise_name(name), name)
        threshold = dict.fromkeys(names.values(), threshold)
    if len(threshold) > 1 and (image := next((image for image in images if None in image.labels), None)):
        raise HaarError(f"{image.origin}: has an object without a class, but there are several classes")
    matches_by_class: dict[str, list[Matches]] = {name: [] for name in threshold}
    for name, min_score in threshold.items():
        spellings = [label for label in labels if normalise_name(label) == normalise_name(name)]
        for image, detections in zip((image.only(name) for image in images), found, strict=True):
            selected = detections[np.isin(detections.labels, spellings) & (detections.scores >= min_score)]
            objects = NO_BOXES if image.boxes is None else image.boxes
            matches_by_class[name].append(match(objects, selected, rule, image.ignored))
    return ConfusionMatrix.from_matches(matches_by_class, rule)
