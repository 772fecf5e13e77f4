"""Selects the boxes to mask in one image.

A missed face costs more than a false positive, which costs its area. So this search has lower thresholds
and more angles than detection.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
lazy import cv2

from haarcli.detection.detections import Detections, argsort_by_score, find_unsuppressed_rows
from haarcli.detection.detector import SEARCH_CACHE_SIZE, Detector
from haarcli.detection.images import ImageLike, load_pixels, prepare_pixels
from haarcli.detection.mask_shapes import compute_mask_shapes
from haarcli.detection.options import Options, parse_angles
from haarcli.errors import HaarError, check_keywords
from haarcli.geometry import (
    compute_box_centres,
    compute_intersection_areas,
    find_overlapping_pairs,
    wrap_angle,
)
from haarcli.media import Frame
from haarcli.model import View
from haarcli.rotation import rotate_view

# A relaxation is a score by which the model's threshold is lowered. Larger values mask more background.
IMAGE_RELAXATION = 3.25  # for small boxes in a still image
VIDEO_RELAXATION = 1.0  # less in video, where a face has many frames and a false positive persists
TRACKING_RELAXATION = 1.0  # for boxes that continue a track, up to MAX_LOW_SCORE_SIZE
BORDER_RELAXATION = 1.5  # at the border of a still image with no other box, such as a close-up
SMALL_BOX_SIZE = 0.05  # fraction of the image's side up to which the relaxation applies in full
LARGE_BOX_SIZE = 0.13  # fraction from which none applies, since a false positive costs its area
MAX_LOW_SCORE_SIZE = 0.5  # fraction above which a false track's masks would cover most of the frame

ROTATED_MARGIN = 1.25  # score above the threshold; offsets the false positives of 15 extra angles
ROTATED_MIN_NEIGHBORS = 12  # the same for cascades without a threshold: the default of `angles="all"`
ANGLE_TOLERANCE = 0.1  # degrees within which two angles are equal, since users write 26.6 for 26.565
SECTOR_COUNT = 8  # of 45 degrees each, since the angles of such a sector need only one proposal scan
SECTOR_PERIOD = 0.4  # seconds between scans of a sector in video; less than a track's longest extension
VIDEO_MIN_ROTATED_SIZE = 0.05  # fraction of the frame's side; smaller scales dominate a scan's time
DUPLICATE_CONTAINMENT = 0.5  # fraction of the smaller box, above which two boxes are one object

BORDER_SCAN_SIDE = 192  # pixels; the longer side of the resized image, which bounds the scan's cost
BORDER_PADDING = 64  # pixels; contains the rest of a face that fills the resized image
BORDER_LEVEL = 48  # grey level of the padding; dark resembles hair, which gave the best recall


@dataclass(frozen=True)
class RedactionCandidates:
    """The redaction candidates of one image."""

    objects: Detections  # one box for each object
    # The detections of a single view or angle that the masks of the first field do not cover.
    extra: Detections = field(default_factory=Detections.create_empty)
    low_score: Detections = field(default_factory=Detections.create_empty)  # masked only as part of a track
    min_scores: Mapping[str, float] = field(default_factory=dict)  # by label: the unrelaxed threshold

    @property
    def masked(self) -> Detections:
        """The boxes that are masked regardless of other frames."""
        return Detections.concatenate_rows([self.objects, self.extra])


class RedactionDetector:
    """Runs three scans: at the model's stored angles, at the other angles, and over the image's border."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._get_primary_detector = lru_cache(SEARCH_CACHE_SIZE)(partial(_build_primary_detector, detector))
        self._get_rotated_detectors = lru_cache(SEARCH_CACHE_SIZE * SECTOR_COUNT)(
            partial(_build_rotated_detectors, detector)
        )

    def find_candidates(self, image: ImageLike, **options: Any) -> RedactionCandidates:
        """Return the boxes to mask. In a video frame, only the sectors that its index selects are scanned."""
        check_keywords(options, vars(self._detector.options))
        resolved = rotated_options = replace(self._detector.options, **options)
        pixels = prepare_pixels(load_pixels(image), self._detector.needs_colour)
        relaxation = IMAGE_RELAXATION if resolved.min_score is None else 0.0
        border_relaxation, max_deficit, sectors = min(relaxation, BORDER_RELAXATION), 0.0, range(SECTOR_COUNT)
        if isinstance(image, Frame) and image.time is not None:
            relaxation, border_relaxation = min(relaxation, VIDEO_RELAXATION), 0
            max_deficit = max(TRACKING_RELAXATION - relaxation, 0.0)
            if image.duration and image.index:
                stride = max(1, int(SECTOR_PERIOD / image.duration))
                sectors = sectors[image.index % stride :: stride]
                rotated_options = _raise_min_size(resolved, self._detector, pixels)

        primary = self._get_primary_detector(resolved)
        candidates, margins, is_fully_merged = primary._find_candidates(pixels, relaxation, max_deficit)
        sizes = np.sqrt(candidates.boxes[:, 2:].prod(axis=1) / math.prod(pixels.shape[:2]))
        is_accepted = margins >= relaxation * _compute_size_penalties(sizes)
        objects, extra = (
            candidates[is_fully_merged & is_accepted],
            [candidates[~is_fully_merged & is_accepted]],
        )
        # The second value is the score by which a box must exceed a duplicate in `objects` to replace it.
        additions = [
            (detector.detect(pixels), ROTATED_MARGIN)
            for detector in self._get_rotated_detectors(rotated_options, sectors)
        ]
        if 0 in sectors:  # the upright sector has few extra angles, or none
            at_border = _detect_at_border(primary, pixels, 0 if len(objects) else border_relaxation)
            additions.append((at_border, math.inf))
        for added, margin in additions:
            objects, duplicates = _merge_duplicates(objects, added, margin)
            extra.append(duplicates)
        uncovered = _remove_covered_boxes(Detections.concatenate_rows(extra), objects)
        low_score = candidates[is_fully_merged & ~is_accepted & (sizes <= MAX_LOW_SCORE_SIZE)]
        return RedactionCandidates(objects, uncovered, low_score, primary.min_scores())


def _split_angles(view: View, requested: tuple[float, ...] | None) -> tuple[list[float], list[float]]:
    """Return the primary and the extra angles. If `view` stores none of `requested`, all are primary."""
    stored = parse_angles(view.scan_params.angles)
    extra = [
        angle
        for angle in requested or parse_angles("all")
        if all(abs(wrap_angle(angle - other)) > ANGLE_TOLERANCE for other in stored)
    ]
    if requested is None:
        return list(stored), extra
    primary = [angle for angle in requested if angle not in extra]
    return (primary, extra) if primary else (extra, [])


def _build_primary_detector(detector: Detector, options: Options) -> Detector:
    def set_angles(view: View) -> View:
        angles = tuple(_split_angles(view, options.angles)[0])
        is_unchanged = angles == parse_angles(view.scan_params.angles)
        return view if is_unchanged else view.replace_scan_params(angles=angles)

    primary = detector._transform_views(set_angles, **vars(options) | {"angles": None})
    assert primary
    return primary


def _build_rotated_detectors(detector: Detector, options: Options, sectors: range) -> list[Detector]:
    """For the extra angles in `sectors`: one for views with a score threshold, and one for the others."""

    def set_angles(view: View, has_threshold: bool) -> View | None:
        threshold = view.scan_params.min_score
        if has_threshold != (threshold is not None):
            return None
        angles = tuple(
            angle
            for angle in _split_angles(view, options.angles)[1]
            if round(angle / 360 * SECTOR_COUNT) % SECTOR_COUNT in sectors
            and (options.angles or _can_rotate(view, angle))
        )
        min_score = None if threshold is None else threshold + ROTATED_MARGIN
        return view.replace_scan_params(angles=angles, min_score=min_score) if angles else None

    overrides = vars(options) | {"angles": None}
    if options.min_score is not None:
        overrides["min_score"] = options.min_score + ROTATED_MARGIN
    by_score = detector._transform_views(partial(set_angles, has_threshold=True), **overrides)
    overrides["min_neighbors"] = max(options.min_neighbors or 0, ROTATED_MIN_NEIGHBORS)
    by_window_count = detector._transform_views(partial(set_angles, has_threshold=False), **overrides)
    return list(filter(None, (by_score, by_window_count)))


def _can_rotate(view: View, angle: float) -> bool:
    """Whether a rotated `view` detects objects at `angle` and reports that angle."""
    if not view.supports_any_angle:
        return False  # LBP features rotate only by right angles, and then report an angle of 0
    try:
        rotate_view(view, angle)
    except HaarError:  # the rotated window is too large
        return False
    return True


def _raise_min_size(options: Options, detector: Detector, pixels: np.ndarray) -> Options:
    """Return `options` with a `min_size` of at least VIDEO_MIN_ROTATED_SIZE, unless `max_size` is set."""
    if any(options.max_size or ()):
        return options
    box_sizes = np.array([view.box_size for view in detector.views])
    scales = VIDEO_MIN_ROTATED_SIZE * np.sqrt(math.prod(pixels.shape[:2]) / box_sizes.prod(axis=1))
    sizes = box_sizes * scales.clip(1)[:, None]
    return replace(options, min_size=np.maximum(sizes.min(axis=0), options.min_size or 0).tolist())


def _detect_at_border(detector: Detector, pixels: np.ndarray, relaxation: float) -> Detections:
    """Return the boxes that cross the border, from a resized copy with constant padding.

    The scan itself repeats the edge pixels, and the resulting streaks lower the score of a truncated object.
    """
    if not pixels.size:
        return Detections.create_empty()
    size = np.array(pixels.shape[1::-1])
    scale = BORDER_SCAN_SIDE / size.max()
    resized_size = np.rint(size * scale).clip(1).astype(int).tolist()
    resized = cv2.resize(pixels, resized_size, interpolation=cv2.INTER_AREA)
    padding = [(BORDER_PADDING,) * 2] * 2 + [(0, 0)] * (pixels.ndim - 2)
    padded = np.pad(resized, padding, constant_values=BORDER_LEVEL)
    candidates, _, is_fully_merged = detector._find_candidates(
        padded, relaxation, min_size=(0, 0), max_size=(0, 0)
    )
    boxes = (candidates.boxes - (BORDER_PADDING, BORDER_PADDING, 0, 0)) / scale
    candidates = replace(candidates, boxes=np.rint(boxes).astype(np.int32))
    bounds, centres, sizes = candidates.xyxy, compute_box_centres(boxes), boxes[:, 2:]
    min_size, max_size = detector.options.min_size or 0, np.array(detector.options.max_size or 0)
    crosses_border = ((bounds[:, :2] < 0) | (bounds[:, 2:] > size)).any(axis=1)
    in_limits = (
        (centres >= 0) & (centres <= size) & (sizes >= min_size) & ((sizes <= max_size) | (max_size == 0))
    )
    return candidates[is_fully_merged & crosses_border & in_limits.all(axis=1)]


def _merge_duplicates(objects: Detections, added: Detections, margin: float) -> tuple[Detections, Detections]:
    """Return one box for each object, by falling score, and the duplicates.

    A box of `added` replaces its duplicates in `objects` if its score exceeds theirs by more than `margin`.
    """
    if not len(added):
        return objects, added
    combined = Detections.concatenate_rows([objects, added])
    bounds, areas = combined.xyxy, combined.boxes[:, 2:].prod(axis=1)
    rows, added_rows = find_overlapping_pairs(bounds[: len(objects)], bounds[len(objects) :])
    added_rows = added_rows + len(objects)
    upright = np.column_stack([bounds[:, :2], bounds[:, 2:] - bounds[:, :2], np.zeros(len(bounds))])
    intersections = compute_intersection_areas(upright[rows], upright[added_rows])
    is_duplicate = intersections > DUPLICATE_CONTAINMENT * np.minimum(areas[rows], areas[added_rows])
    is_duplicate &= combined.labels[rows] == combined.labels[added_rows]
    rows, added_rows = rows[is_duplicate], added_rows[is_duplicate]
    is_kept = np.ones(len(combined), bool)
    is_kept[added_rows[combined.scores[added_rows] - margin <= combined.scores[rows]]] = False
    is_kept[rows[is_kept[added_rows]]] = False
    kept = combined[is_kept]
    return kept[argsort_by_score(kept)], combined[~is_kept]


def _compute_size_penalties(sizes: np.ndarray) -> np.ndarray:
    """Return the fraction of the relaxation that each box loses: 0 at SMALL_BOX_SIZE, 1 at LARGE_BOX_SIZE."""
    sizes = sizes.clip(SMALL_BOX_SIZE, LARGE_BOX_SIZE)
    return np.log(sizes / SMALL_BOX_SIZE) / math.log(LARGE_BOX_SIZE / SMALL_BOX_SIZE)


def _remove_covered_boxes(detections: Detections, masked: Detections) -> Detections:
    """Return `detections` without those inside the mask of a box of `masked`, or of an earlier kept one."""
    if not len(detections):
        return detections
    combined = Detections.concatenate_rows([masked, detections])
    shapes, corners = compute_mask_shapes(combined), combined.corners()
    mask_bounds = np.array([shape.compute_bounds() for shape in shapes])
    rows, mask_rows = find_overlapping_pairs(detections.xyxy, mask_bounds)
    rows = rows + len(masked)
    is_covered = np.array(
        [
            mask_row < row and shapes[mask_row].compute_radii(*corners[row].T).max() <= 1
            for row, mask_row in zip(rows.tolist(), mask_rows.tolist(), strict=True)
        ],
        bool,
    )
    is_kept = find_unsuppressed_rows(len(combined), rows[is_covered], mask_rows[is_covered])
    return detections[is_kept[len(masked) :]]
