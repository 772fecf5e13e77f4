"""Matching detections to labelled objects. Boxes are rows of x, y, width, height and angle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haarcli.datasets import NO_BOXES
from haarcli.detection import Detections
from haarcli.errors import HaarError
from haarcli.geometry import compute_bounds, compute_inside_fractions, compute_ious, find_overlapping_pairs

# Values of `Matches.matched` other than an object's index.
FALSE_POSITIVE = -1
IGNORED = -2

MAX_CENTRE_OFFSET = 0.3  # of the object's size, in the `centre` rule (Lienhart et al.)
MAX_WIDTH_ERROR = 0.5  # of the object's width, in the same rule
UIUC_RADIUS = 0.25  # of the object's size, in position and width; defined by the UIUC car data set
MIN_IGNORED_FRACTION = (
    0.5  # of a detection's area inside an ignored region; COCO's rule for crowds at IoU 0.5
)


@dataclass(frozen=True)
class Rule:
    """The criterion by which a detection matches an object.

    Args:
        name: "centre" requires the centre within 30% of the object's size, and the width within 50%
            (Lienhart et al.). "uiuc" requires position and width together within an ellipsoid of 25% (the
            UIUC car set's rule). "iou" compares the intersection over union of the rotated boxes with `iou`.
        iou: The minimum intersection over union.
    """

    name: str = "centre"
    iou: float = 0.5

    def __post_init__(self) -> None:
        if self.name not in ("centre", "iou", "uiuc"):
            raise HaarError(f"match must be centre, iou or uiuc, not {self.name!r}")
        if not 0 < self.iou <= 1:
            raise HaarError(f"iou must be above 0 and at most 1, not {self.iou}")

    def compute_distances(self, box: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the normalised distance to each of the (n, 5) `objects`. A match is at 1 or less.

        `box` is (5,), or (5, n) with a column for each object.
        """
        if self.name == "iou":
            return 1 + (self.iou - compute_ious(box.T, objects))
        x, y, w, h, _ = objects.T
        offsets = np.hypot((box[0] + box[2] / 2 - x - w / 2) / w, (box[1] + box[3] / 2 - y - h / 2) / h)
        width_errors = np.abs(box[2] / w - 1)
        if self.name == "uiuc":
            return np.hypot(offsets, width_errors) / UIUC_RADIUS
        return np.maximum(offsets / MAX_CENTRE_OFFSET, width_errors / MAX_WIDTH_ERROR)


CENTRE = Rule()


@dataclass(frozen=True, eq=False)
class Matches:
    """The assignment of the detections in an image to its objects."""

    objects: np.ndarray
    boxes: np.ndarray  # of the detections
    scores: np.ndarray
    matched: np.ndarray  # for each detection: its object's index, FALSE_POSITIVE or IGNORED

    @staticmethod
    def concatenate_classes(parts: Sequence[Matches]) -> Matches:
        """Combine the matches of several classes in the same image."""
        offsets = np.cumsum([0, *(len(part.objects) for part in parts)])
        columns = (
            (part.objects, part.boxes, part.scores, part.matched + offset * (part.matched >= 0))
            for part, offset in zip(parts, offsets, strict=False)
        )
        return Matches(*map(np.concatenate, zip(*columns, strict=True)))

    def filter_by_score(self, threshold: float) -> Matches:
        mask = self.scores >= threshold
        return Matches(self.objects, self.boxes[mask], self.scores[mask], self.matched[mask])

    def get_missed_boxes(self) -> np.ndarray:
        return np.delete(self.objects, self.matched[self.matched >= 0], axis=0)

    def compute_angle_errors(self) -> np.ndarray:
        """Return the absolute angle error of each true positive, in degrees."""
        is_hit = self.matched >= 0
        return np.abs((self.boxes[is_hit, 4] - self.objects[self.matched[is_hit], 4] + 180) % 360 - 180)


def match(
    objects: np.ndarray, found: Detections, rule: Rule = CENTRE, ignored: np.ndarray = NO_BOXES
) -> Matches:
    """Greedily assign each detection, in descending order of score, to the nearest unmatched object.

    A detection that `rule` allows no object is a false positive, unless it matches an `ignored` region or
    lies at least half inside such a region.

    Args:
        objects: The (n, 5) labelled boxes of one image: x, y, width, height and angle.
        found: Its `Detections`.
        rule: A `Rule`. The default is "centre".
        ignored: (m, 5) regions that are neither object nor background.

    Example:
        >>> import numpy as np
        >>> from haarcli.evaluation import Curve, match
        >>> matches = match(np.array([[178, 62, 93, 117, 0]]), haarcli.Detector().detect("photo.jpg"))
        >>> Curve.of([matches]).recall_at_false(0)
        1.0
    """
    boxes = np.column_stack([found.boxes, found.angles]).astype(float)
    return match_boxes(objects, boxes, found.scores, rule, ignored)


def match_boxes(
    objects: np.ndarray, boxes: np.ndarray, scores: np.ndarray, rule: Rule, ignored: np.ndarray
) -> Matches:
    """The equivalent of `match` for detections given as (n, 5) `boxes` and their `scores`."""
    box_indices, object_indices = _find_candidate_pairs(boxes, objects)
    distances = rule.compute_distances(boxes[box_indices].T, objects[object_indices])
    order = np.lexsort((distances, box_indices, -scores[box_indices]))
    order = order[distances[order] <= 1]
    matched, is_object_matched = np.full(len(boxes), FALSE_POSITIVE), [False] * len(objects)
    pairs = zip(box_indices[order].tolist(), object_indices[order].tolist(), strict=True)
    for box_index, object_index in pairs:
        if not is_object_matched[object_index] and matched[box_index] == FALSE_POSITIVE:
            matched[box_index], is_object_matched[object_index] = object_index, True
    if len(ignored):
        unmatched = np.flatnonzero(matched == FALSE_POSITIVE)
        matched[unmatched[_find_ignored_boxes(boxes[unmatched], ignored, rule)]] = IGNORED
    return Matches(objects, boxes, scores, matched)


def _find_ignored_boxes(boxes: np.ndarray, ignored: np.ndarray, rule: Rule) -> np.ndarray:
    """Return the indices of the `boxes` that match an `ignored` region or lie inside it."""
    regions = ignored[ignored[:, 2:4].min(axis=1) > 0]
    box_indices, region_indices = _find_candidate_pairs(boxes, regions)
    boxes, regions = boxes[box_indices], regions[region_indices]
    is_inside = compute_inside_fractions(boxes, regions) >= MIN_IGNORED_FRACTION
    return box_indices[is_inside | (rule.compute_distances(boxes.T, regions) <= 1)]


def _find_candidate_pairs(boxes: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs whose circumcircles intersect, which include every match under any `Rule`."""
    (centres, radii), (other_centres, other_radii) = (
        (rows[:, :2] + rows[:, 2:4] / 2, np.hypot(rows[:, 2], rows[:, 3]) / 2) for rows in (boxes, others)
    )
    i, j = find_overlapping_pairs(compute_bounds(centres, radii), compute_bounds(other_centres, other_radii))
    intersects = np.hypot(*(centres[i] - other_centres[j]).T) < radii[i] + other_radii[j]
    return i[intersects], j[intersects]
