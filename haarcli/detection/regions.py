"""Detection inside the boxes of another model, for the `within` option."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from haarcli.detection.detections import Detections, find_unsuppressed_rows
from haarcli.geometry import compute_box_centres, find_overlapping_pairs, wrap_angle
from haarcli.media import crop_upright

DUPLICATE_OFFSET = 0.25  # fraction of a box's sides; larger values would merge adjacent objects


def crop_regions(image: np.ndarray, regions: Detections) -> Iterator[np.ndarray]:
    """Yield the pixels of each region, rotated to be upright."""
    for box, angle in zip(regions.boxes, regions.angles, strict=True):
        yield crop_upright(image, box, angle)


def map_to_image(parts: Sequence[Detections], regions: Detections) -> tuple[Detections, np.ndarray]:
    """Concatenate the detections of each region's crop, in image coordinates.

    Also returns the mask of rows to keep: where regions overlap, only the first one reports an object.
    """
    detections = Detections.concatenate_rows(parts)
    region_indices = np.repeat(np.arange(len(parts)), np.array([len(part) for part in parts], int))
    corners, sizes = regions.corners()[region_indices], detections.boxes[:, 2:]
    axes = corners[:, [1, 3]] - corners[:, :1]  # the region's top side and left side
    fractions = compute_box_centres(detections.boxes) / regions.boxes[region_indices, 2:]
    centres = corners[:, 0] + (fractions[:, None] @ axes)[:, 0]
    boxes = np.hstack([np.rint(centres - sizes / 2), sizes]).astype(np.int32)
    angles = np.array([wrap_angle(angle) for angle in detections.angles + regions.angles[region_indices]])

    rounded_centres, max_offsets = compute_box_centres(boxes), DUPLICATE_OFFSET * sizes
    rows, others = find_overlapping_pairs(
        np.hstack([centres, centres]),
        np.hstack([rounded_centres - max_offsets, rounded_centres + max_offsets]),
    )
    is_duplicate = (
        (region_indices[others] < region_indices[rows])
        & (detections.labels[others] == detections.labels[rows])
        & (np.abs(centres[rows] - rounded_centres[others]) < max_offsets[others]).all(axis=1)
    )
    is_kept = find_unsuppressed_rows(len(boxes), rows[is_duplicate], others[is_duplicate])
    return replace(detections, boxes=boxes, angles=angles), is_kept
