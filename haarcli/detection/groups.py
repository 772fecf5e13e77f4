"""Groups of views whose windows pass through one NMS and one threshold, and the steps that apply those."""

import math
from collections.abc import Sequence
from itertools import product
from operator import attrgetter

import numpy as np

from haarcli.detection.layout import GROUP, GROUP_VIEW
from haarcli.detection.options import Options, parse_angles
from haarcli.geometry import create_cluster_rules, create_regression_rules, wrap_angle
from haarcli.jit import Kernel, create_record, create_records
from haarcli.model import GROUPINGS, View
from haarcli.pipeline import Step
from haarcli.pipeline.layout import RAW_WINDOWS
from haarcli.rotation import DIRECTIONS, rotate_view

OPENCV_MIN_NEIGHBORS = 3  # the default of `detectMultiScale`
ANY_WINDOW_COUNT = -1  # the `min_neighbors` that leaves the decision to the score threshold
MAX_SCORE_OFFSET = 100  # keeps sums of exp(score) finite

_vote_windows = Kernel("detection.kernels.merging.vote_windows")
_cluster_windows = Kernel("detection.kernels.merging.cluster_windows")
_group_windows = Kernel("detection.kernels.merging.group_windows")
_merge_label = Kernel("detection.kernels.merging.merge_label")

# The views of a group may disagree on these. The smallest tuple applies, so the result does not depend on
# their order, and the lower `merge_iou` that the sparse windows of a two-stage view need takes precedence.
_get_nms_params = attrgetter(
    "nms", "rotated_nms", "rotated_power", "rotated_gain", "cluster_nms", "cluster_min_cosine"
)


class ViewGroup:
    """The views of one label and grouping method.

    Each view is rotated to each of `angles`, or else to the angles in its scan parameters. Among the rotated
    views of a search, they start at the index `first_view`.
    """

    def __init__(self, views: Sequence[View], angles: Sequence[float] | None, first_view: int) -> None:
        self.label, self._grouping = views[0].label, views[0].scan_params.grouping
        self._first_view = first_view
        self._scoring = min((view.scoring for view in views), key=_get_nms_params)
        thresholds = [view.scan_params.min_score for view in views]
        self._threshold = max((value for value in thresholds if value is not None), default=-math.inf)
        self.views: list[View] = []  # rotated
        self._weight_factors: list[float] = []  # for each view; they raise its threshold to the group's
        self._scan_angles: list[float] = []
        angle_ratio = 1.0
        for view, threshold in zip(views, thresholds, strict=True):
            stored_angles = parse_angles(view.scan_params.angles)
            view_angles = angles or stored_angles
            score_offset = 0 if threshold is None else min(self._threshold - threshold, MAX_SCORE_OFFSET)
            self.views += [rotate_view(view, angle) if angle else view for angle in view_angles]
            self._weight_factors += [math.exp(score_offset)] * len(view_angles)
            self._scan_angles += view_angles
            angle_ratio = max(angle_ratio, min(len(view_angles), len(DIRECTIONS)) / len(stored_angles))
        # Each extra angle adds false positives, so the default thresholds are multiplied by this.
        self._threshold_factor = math.sqrt(angle_ratio)
        self._has_single_angle = len(self.views) == len(views) and _have_equal_angles(self.views)
        # Without a rotated search, boxes stay upright, like the training labels.
        self._regresses_angles = not self._has_single_angle or any(view.scan_params.angles for view in views)

    def compute_thresholds(self, options: Options, relaxation: float | None = None) -> tuple[int, float]:
        """Return the window count that a box must exceed, and its minimum score.

        With a `relaxation`, the views' thresholds are those of a single angle, lowered by that score.
        """
        factor = self._threshold_factor if relaxation is None else 1
        min_neighbors, min_score = options.min_neighbors, options.min_score
        if min_score is None:
            is_raw = min_neighbors == RAW_WINDOWS
            min_score = -math.inf if is_raw else self._threshold + math.log(factor) - (relaxation or 0)
        if min_neighbors is None:
            min_neighbors = (
                round(OPENCV_MIN_NEIGHBORS * factor) if self._grouping == "opencv" else ANY_WINDOW_COUNT
            )
        return min_neighbors, min_score

    def create_merge_step(self, index: int, subset: Sequence[int] | None = None) -> Step:
        """Merge the windows of all views, or of a `subset`, with the thresholds at `index`."""
        scoring, has_single_angle, factors = (
            self._scoring,
            self._has_single_angle,
            np.array(self._weight_factors),
        )
        if subset is not None:
            has_single_angle = _have_equal_angles([self.views[view_index] for view_index in subset])
            factors[~np.isin(range(len(factors)), subset)] = 0
        views = create_records(
            GROUP_VIEW,
            angle=[wrap_angle(view.angle) for view in self.views],
            regresses_angle=self._regresses_angles,
            weight_factor=factors,
        )
        group = self._create_record(index)
        if self._grouping != "votes":
            kernel = _group_windows if self._grouping == "opencv" and has_single_angle else _cluster_windows
            return Step(kernel, (group, views))
        group["rules"] = create_regression_rules(scoring.nms if has_single_angle else scoring.rotated_nms)
        group["power"], group["gain"] = (
            (1, 1) if has_single_angle else (scoring.rotated_power, scoring.rotated_gain)
        )
        return Step(_vote_windows, (group, views))

    def create_label_step(self, first_index: int, last_index: int) -> Step:
        """Merge the boxes of the groups from `first_index` to `last_index`, by this group's rules."""
        return Step(_merge_label, (self._create_record(last_index), first_index))

    def list_view_subsets(self) -> list[tuple[int, ...]]:
        """Return the view indices of each smaller search: a single angle, or a single model at an angle."""
        by_angle: dict[float, list[int]] = {}
        by_model: dict[object, list[int]] = {}
        for index, (view, angle) in enumerate(zip(self.views, self._scan_angles, strict=True)):
            by_angle.setdefault(angle, []).append(index)
            # With box voting, the views of a training run have equal scan parameters and always run together.
            by_model.setdefault((view.scan_params, angle) if self._grouping == "votes" else index, []).append(
                index
            )
        subsets = dict.fromkeys(map(tuple, (*by_angle.values(), *by_model.values())))
        return [subset for subset in subsets if len(subset) < len(self.views)]

    def _create_record(self, index: int) -> np.ndarray:
        rules = create_cluster_rules(self._scoring.cluster_nms, self._scoring.cluster_min_cosine)
        return create_record(
            GROUP, index=index, first_view=self._first_view, view_count=len(self.views), rules=rules
        )


def build_view_groups(views: Sequence[View], angles: Sequence[float] | None) -> list[ViewGroup]:
    """Return the groups by label, and within a label in the order of GROUPINGS, not that of `views`."""
    views_by_key: dict[tuple[str, str], list[View]] = {}
    for view in views:
        views_by_key.setdefault((view.label, view.scan_params.grouping), []).append(view)
    groups, view_count = [], 0
    for key in product(dict.fromkeys(view.label for view in views), GROUPINGS):
        if key in views_by_key:
            groups.append(ViewGroup(views_by_key[key], angles, view_count))
            view_count += len(groups[-1].views)
    return groups


def _have_equal_angles(views: Sequence[View]) -> bool:
    return len({view.angle for view in views}) == 1
