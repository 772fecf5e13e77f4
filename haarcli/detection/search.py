"""The search of an image with many views, as one pipeline: the scan, then each label's NMS and thresholds."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from haarcli.detection.detections import Detections
from haarcli.detection.exclusion import create_exclusion_step, list_exclusive_labels
from haarcli.detection.groups import ViewGroup, build_view_groups
from haarcli.detection.options import Options
from haarcli.jit import Kernel
from haarcli.model import TreeView, View
from haarcli.parallel import resolve_thread_count
from haarcli.pipeline import Pipeline, Request, ScanLimits, Step, create_request
from haarcli.pipeline.layout import DETECTION
from haarcli.scan import ALL_IMAGE_TYPES, TreeScanner, list_scan_steps

REQUEST_CACHE_SIZE = 64  # sets of options; converting one takes as long as scanning a small crop

_write_detections = Kernel("detection.kernels.results.write_detections")
_DROP_DEMOTED_DETECTIONS = Step(Kernel("detection.kernels.results.drop_demoted_detections"))


class Candidates(NamedTuple):
    """Detections at a relaxed threshold, with two further parallel arrays."""

    detections: Detections
    margins: np.ndarray  # the score minus the relaxed threshold
    is_fully_merged: np.ndarray  # whether NMS covered all views and angles, as in detection, or a subset

    def select_rows(self, rows: np.ndarray) -> Candidates:
        return Candidates(self.detections[rows], self.margins[rows], self.is_fully_merged[rows])

    @staticmethod
    def concatenate_rows(parts: Sequence[Candidates]) -> Candidates:
        return Candidates(
            Detections.concatenate_rows([part.detections for part in parts]),
            np.concatenate([np.empty(0), *(part.margins for part in parts)]),
            np.concatenate([np.empty(0, bool), *(part.is_fully_merged for part in parts)]),
        )


class MultiViewSearch:
    """All `views` at all `angles`. They are compiled on first use."""

    def __init__(self, views: Sequence[View], angles: Sequence[float] | None) -> None:
        self._groups = build_view_groups(views, angles)
        self.group_labels = np.array([group.label for group in self._groups])
        self._exclusive_labels = list_exclusive_labels(views)
        self.get_request = lru_cache(REQUEST_CACHE_SIZE)(self._create_request)

    def compute_min_scores(self, options: Options) -> dict[str, float]:
        """Return each label's lowest threshold."""
        min_scores: dict[str, float] = {}
        for group in self._groups:
            min_scores[group.label] = min(
                group.compute_thresholds(options)[1], min_scores.get(group.label, math.inf)
            )
        return min_scores

    def detect_objects(self, image: np.ndarray, options: Options) -> Detections:
        """`image` is contiguous grey or BGR."""
        (records,) = self.pipeline.run_steps(
            image, self.get_request(options), resolve_thread_count(options.threads)
        )
        return _convert_records(records, self.group_labels)

    def find_candidates(
        self, image: np.ndarray, options: Options, relaxation: float, max_deficit: float
    ) -> Candidates:
        """Return every box that this search, or one with fewer angles or models, would detect.

        Args:
            relaxation: The score by which the views' thresholds are lowered. It does not apply to
                `options.min_score`.
            max_deficit: The score by which a fully merged box may be below the relaxed threshold.
        """
        pipeline, groups, is_complete = self._candidate_search
        min_neighbors, min_scores = zip(
            *(group.compute_thresholds(options, relaxation) for group in groups), strict=True
        )
        request = create_request(_get_limits(options), min_neighbors, min_scores - max_deficit * is_complete)
        (records,) = pipeline.run_steps(image, request, resolve_thread_count(options.threads))
        return Candidates(
            _convert_records(records, np.array([group.label for group in groups])),
            records["score"] - np.take(min_scores, records["source"]),
            # An object's second label is found only by a search with fewer classes.
            is_complete[records["source"]] & (records["is_duplicate"] == 0),
        )

    @cached_property
    def pipeline(self) -> Pipeline:
        """The groups of a label apply their thresholds first, then their boxes merge."""
        steps, labels = list(self._scan_steps), [group.label for group in self._groups]
        for index, group in enumerate(self._groups):
            steps.append(group.create_merge_step(index))
            if index and labels[index - 1] == group.label:
                steps.append(self._groups[index - 1].create_label_step(index - 1, index))
        steps.append(Step(_write_detections, (0,)))
        if self._exclusive_labels:
            defaults = self.compute_min_scores(Options())
            for exclusion, rivals in self._exclusive_labels.items():
                steps.append(
                    create_exclusion_step(exclusion, rivals, labels, min(map(defaults.__getitem__, rivals)))
                )
            steps.append(_DROP_DEMOTED_DETECTIONS)
        return Pipeline(steps, detections=DETECTION)

    @cached_property
    def _scan_steps(self) -> list[Step]:
        return list_scan_steps([view for group in self._groups for view in group.views])

    @cached_property
    def _candidate_search(self) -> tuple[Pipeline, list[ViewGroup], np.ndarray]:
        """Also returns, for each NMS, its group and whether it covers all of the group's views."""
        searches = [
            (group, subset) for group in self._groups for subset in (None, *group.list_view_subsets())
        ]
        labels = [group.label if subset is None else None for group, subset in searches]
        steps = [
            *self._scan_steps,
            *(group.create_merge_step(index, subset) for index, (group, subset) in enumerate(searches)),
            Step(_write_detections, (0,)),
            *(create_exclusion_step(*item, labels, math.inf) for item in self._exclusive_labels.items()),
        ]
        is_complete = np.array([subset is None for _, subset in searches])
        return Pipeline(steps, detections=DETECTION), [group for group, _ in searches], is_complete

    def _create_request(self, options: Options) -> Request:
        min_neighbors, min_scores = zip(
            *(group.compute_thresholds(options) for group in self._groups), strict=True
        )
        by_label = self.compute_min_scores(options)
        label_min_scores = [by_label[group.label] for group in self._groups]
        return create_request(_get_limits(options), min_neighbors, min_scores, label_min_scores)


class OpenCvSearch(MultiViewSearch):
    """One upright view, searched as by `detectMultiScale`. A score is the last stage's margin."""

    def __init__(self, view: TreeView) -> None:
        super().__init__([view], None)
        self._view = view

    @cached_property
    def pipeline(self) -> Pipeline:
        steps = TreeScanner([self._view], has_opencv_quirks=True).list_steps([0], ALL_IMAGE_TYPES)
        steps += self._groups[0].create_merge_step(0), Step(_write_detections, (1,))
        return Pipeline(steps, detections=DETECTION)


def get_box_columns(records: np.ndarray) -> np.ndarray:
    """Return a copy of the (n, 4) boxes of DETECTION `records`."""
    return np.ndarray((len(records), 4), np.int32, records, strides=(DETECTION.itemsize, 4)).copy()


def _get_limits(options: Options) -> ScanLimits:
    return ScanLimits(options.scale_factor, options.min_size, options.max_size)


def _convert_records(records: np.ndarray, labels: np.ndarray) -> Detections:
    if not len(records):
        return Detections.create_empty()
    columns = records["angle"].copy(), records["score"].copy(), records["window_count"].copy()
    return Detections(get_box_columns(records), *columns, labels[records["source"]])
