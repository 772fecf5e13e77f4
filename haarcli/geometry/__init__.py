"""Rotated boxes: their overlaps, their deltas, and non-maximum suppression."""

lazy from haarcli.geometry.boxes import (
    apply_box_deltas,
    compute_box_centres,
    compute_box_corners,
    compute_box_deltas,
)
lazy from haarcli.geometry.formulas import wrap_angle
lazy from haarcli.geometry.nms import (
    OPENCV_EPS,
    OverlapThresholds,
    create_cluster_rules,
    create_regression_rules,
    group_rectangles,
)
lazy from haarcli.geometry.overlap import (
    compute_bounds,
    compute_inside_fractions,
    compute_intersection_areas,
    compute_ious,
    estimate_overlaps,
    estimate_paired_ious,
    find_overlapping_pairs,
)

__all__ = [
    "OPENCV_EPS",
    "OverlapThresholds",
    "apply_box_deltas",
    "compute_bounds",
    "compute_box_centres",
    "compute_box_corners",
    "compute_box_deltas",
    "compute_inside_fractions",
    "compute_intersection_areas",
    "compute_ious",
    "create_cluster_rules",
    "create_regression_rules",
    "estimate_overlaps",
    "estimate_paired_ious",
    "find_overlapping_pairs",
    "group_rectangles",
    "wrap_angle",
]
