"""OpenCV's grouping and box voting."""

import cv2
import naive
import numpy as np
import pytest

from haarcli import HaarError, groupRectangles
from haarcli.detection.layout import GROUP, GROUP_VIEW
from haarcli.geometry import OPENCV_EPS, create_cluster_rules, create_regression_rules, group_rectangles
from haarcli.geometry.nms import SCRATCH_PER_BOX
from haarcli.jit import Kernel, create_record, create_records
from haarcli.model import DEFAULT_SCORING
from haarcli.pipeline import (
    Pipeline,
    ScanLimits,
    Step,
    convert_to_rows,
    create_box_records,
    create_placeholder_image,
    create_request,
)
from haarcli.pipeline.layout import BOX

THRESHOLDS = DEFAULT_SCORING.nms
label_clusters = Kernel("geometry.kernels.grouping.label_clusters")
vote_windows = Kernel("detection.kernels.merging.vote_windows")
cluster_windows = Kernel("detection.kernels.merging.cluster_windows")


def run_merge_step(kernel, rules, rows):
    """Merge rows of x, y, width, height, angle and weight. The result also has the window counts."""
    rows = np.array(rows, float)
    group = create_record(GROUP, view_count=1, rules=rules, power=1, gain=1)
    views = create_records(GROUP_VIEW, weight_factor=[1], regresses_angle=True)
    (boxes,) = Pipeline([Step(kernel, (group, views))], boxes=BOX).run_steps(
        create_placeholder_image((0, 0)),
        create_request(ScanLimits(), [-1]),
        inputs={"windows": create_box_records(rows[:, :5], rows[:, 5])},
    )
    return np.column_stack([convert_to_rows(boxes), boxes["weight"], boxes["window_count"]])


def compute_cluster_labels(boxes):
    labels, scratch = np.empty(len(boxes), np.int64), np.empty(SCRATCH_PER_BOX * len(boxes), np.int64)
    label_clusters(boxes, len(boxes), OPENCV_EPS, scratch, labels)
    return labels


def make_random_boxes(seed):
    """Return clusters, from scattered to chained, with duplicates, mixed shapes and negative origins."""
    rng = np.random.default_rng(seed)
    origins = np.hstack(
        [rng.integers(-20, 120, (12, 2)), rng.integers(1, rng.choice([12, 40, 150]), (12, 2))]
    )
    spread, count = rng.choice([1, 3, 8, 20]), rng.integers(1, 250)
    jitter = rng.integers(0, spread + 1, (count, 4))
    jitter[:, 2:] *= seed % 2  # a scan gives few sizes
    return (origins[rng.integers(0, 12, count)] + jitter).astype(np.int32)


@pytest.mark.parametrize("seed", range(40))
def test_clusters_equal_naive_reference(seed):
    boxes = make_random_boxes(seed)
    labels = compute_cluster_labels(boxes)
    actual = [np.flatnonzero(labels == label).tolist() for label in range(labels.max() + 1)]
    assert sorted(actual) == naive.find_clusters(boxes)


@pytest.mark.parametrize("neighbors", [1, 2, 3, 6])
def test_opencv_grouping_equals_cv2(neighbors):
    for seed in range(150):
        boxes = make_random_boxes(seed)
        expected, counts = cv2.groupRectangles(boxes.tolist(), neighbors, 0.2)
        means, window_counts, labels = group_rectangles(boxes, neighbors)
        assert means.tolist() == np.reshape(expected, (-1, 4)).tolist(), seed
        assert window_counts.tolist() == np.bincount(labels + 1)[1:].tolist() == list(counts), seed


@pytest.mark.parametrize("side", [5, 10, 15, 24, 35, 100])
def test_clusters_equal_reference_at_similarity_limit(side):
    for shift in range(side // 5 + 3):
        for moved in np.vstack([np.eye(4, dtype=int), [(1, 0, -1, 0), (0, 1, 0, -1), (-1, 1, 1, -1)]]):
            boxes = np.array([(0, 0, side, side), (0, 0, side, side) + shift * moved], np.int32)
            assert compute_cluster_labels(boxes).max() + 1 == len(naive.find_clusters(boxes))


def test_opencv_grouping_handles_100000_windows():
    """Two dense grids, too far apart to join."""
    y, x = np.mgrid[:250, :200].reshape(2, -1) * 2
    grid = np.column_stack([x, y, np.full((len(x), 2), 24)])
    boxes = np.vstack([grid, np.add(grid, (1000, 0, 0, 0))]).astype(np.int32)
    means, _, labels = group_rectangles(boxes, 3)
    assert means.tolist() == [[199, 249, 24, 24], [1199, 249, 24, 24]]
    assert np.bincount(labels).tolist() == [50_000, 50_000]


@pytest.mark.parametrize(
    ("second_box", "angle", "window_counts"),
    [
        ((125, 100, 100, 100), 0, [2]),
        ((125, 100, 100, 100), 90, [1]),
        ((120, 120, 40, 40), 0, [1]),
        ((160, 100, 100, 100), 0, [1, 1]),
    ],
    ids=["merged", "perpendicular", "contained", "adjacent"],
)
def test_cluster_is_merged_or_suppressed_by_overlap(second_box, angle, window_counts):
    groups = merge_clusters((100, 100, 100, 100, 0, 4), (*second_box, angle, 1))
    assert groups[:, -1].tolist() == window_counts
    assert groups[0, :4].tolist() == [105 if window_counts == [2] else 100, 100, 100, 100]


@pytest.mark.parametrize("eps", [0, 0.01, 0.1, 0.2, 0.33, 0.5, 1, 3])
def test_group_rectangles_equals_cv2(eps):
    for seed in range(150):
        boxes, threshold = make_random_boxes(seed)[: seed * 2], seed % 7 - 1
        boxes = boxes.tolist() if seed % 3 else boxes.astype(np.int64)
        expected, actual = cv2.groupRectangles(boxes, threshold, eps), groupRectangles(boxes, threshold, eps)
        for actual_part, expected_part in zip(actual, expected, strict=True):
            assert type(actual_part) is type(expected_part)
            np.testing.assert_array_equal(actual_part, expected_part, str(seed), strict=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ([(1, 2, 3)], 1),
        ([(1, 2, 3, 4), (1, 2)], 1),
        ([(1, 2, -3, 4)], 1),
        ([(2**40, 2, 3, 4)], 1),
        ([(1, 2, 3, 4)], 1.5),
        ([(1, 2, 3, 4)], 1, -0.1),
        ([(1, 2, 3, 4)], 1, np.nan),
    ],
    ids=str,
)
def test_group_rectangles_rejects_invalid_arguments(arguments):
    with pytest.raises(HaarError):
        groupRectangles(*arguments)


def merge_rows(*rows, thresholds=THRESHOLDS):
    """Merge `rows` as the windows of a fern model."""
    return run_merge_step(vote_windows, create_regression_rules(thresholds), rows).round(6).tolist()


def test_merged_box_is_weighted_mean():
    assert merge_rows((0, 0, 40, 40, 0, 3), (4, 0, 40, 48, 8, 1)) == [[1, 0, 40, 42, 2, 4, 2]]


def test_voting_keeps_neighbours_and_suppresses_contained_box():
    actual = merge_rows((0, 0, 40, 40, 0, 3), (35, 0, 40, 40, 0, 5), (5, 5, 10, 10, 0, 2))
    assert actual == [[35, 0, 40, 40, 0, 5, 1], [0, 0, 40, 40, 0, 3, 1]]


@pytest.mark.parametrize("other", [(0, 20, 60, 20, -179), (20, 0, 20, 60, 91), (0, 20, 60, 20, 1)])
def test_equivalent_rectangles_are_merged(other):
    assert merge_rows((0, 20, 60, 20, 177, 3), (*other, 1)) == [[0, 20, 60, 20, 178, 4, 2]]


def test_perpendicular_boxes_are_not_merged():
    assert len(merge_rows((0, 20, 60, 15, 0, 3), (0, 20, 60, 15, 90, 1))) == 2


@pytest.mark.parametrize("seed", range(5))
def test_upright_voting_equals_naive_reference(seed):
    rng = np.random.default_rng(seed)
    centres, sides = (
        rng.uniform(0, 300, (300, 2)),
        rng.uniform(20, 60, (300, 1)) * rng.uniform(1, 1.5, (300, 2)),
    )
    weights = rng.random(300)
    is_remaining, is_merged, expected = np.ones(300, bool), np.zeros(300, bool), []
    for seed_row in np.argsort(-weights):
        if is_remaining[seed_row]:
            ends = np.minimum(centres + sides / 2, centres[seed_row] + sides[seed_row] / 2)
            intersections = (
                (ends - np.maximum(centres - sides / 2, centres[seed_row] - sides[seed_row] / 2))
                .clip(0)
                .prod(1)
            )
            areas = sides.prod(axis=1)
            ious = intersections / (areas + areas[seed_row] - intersections)
            matches = (ious > THRESHOLDS.merge_iou) & ~is_merged
            is_merged |= matches
            is_remaining &= (
                ~is_merged
                & (ious <= THRESHOLDS.suppress_iou)
                & (intersections <= THRESHOLDS.suppress_containment * np.minimum(areas, areas[seed_row]))
            )
            centre, size = (np.average(values[matches], 0, weights[matches]) for values in (centres, sides))
            box = *np.rint(centre - size.round() / 2), *size.round()
            expected.append([*box, 0, weights[matches].sum(), matches.sum()])
    actual = merge_rows(*np.column_stack([centres - sides / 2, sides, np.zeros(300), weights]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def merge_clusters(*rows):
    """Merge `rows` as the windows of a tree model."""
    rules = create_cluster_rules(DEFAULT_SCORING.cluster_nms, DEFAULT_SCORING.cluster_min_cosine)
    return run_merge_step(cluster_windows, rules, rows)


def test_cluster_angle_is_circular_mean():
    merged = merge_clusters((0, 0, 40, 40, 170, 3), (0, 0, 40, 40, -145, 1))
    expected = np.angle(3 * np.exp(1j * np.radians(170)) + np.exp(1j * np.radians(-145)), deg=True)
    assert merged[:, 4] == pytest.approx([expected])


def test_suppressed_box_is_merged_later_only_for_regressed_boxes():
    """The last box is contained in the first, and has an IoU of 0.48 with the second."""
    rows = (0, 0, 100, 100, 0, 4), (74, 0, 54, 40, 0, 2), (74, 0, 26, 40, 0, 1)
    assert merge_clusters(*rows)[:, -1].tolist() == [1, 1]
    assert [row[-1] for row in merge_rows(*rows)] == [1, 2]


def test_merge_iou_of_one_keeps_the_seed_box():
    thresholds = THRESHOLDS._replace(merge_iou=1.0)
    assert merge_rows((0, 0, 40, 40, 0, 1), thresholds=thresholds) == [[0, 0, 40, 40, 0, 1, 1]]
