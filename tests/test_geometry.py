import numpy as np
import pytest

from haarcli.geometry import (
    apply_box_deltas,
    compute_box_corners,
    compute_box_deltas,
    compute_inside_fractions,
    compute_ious,
    estimate_paired_ious,
    find_overlapping_pairs,
    overlap,
)


def make_bounds(rng, count, dtype):
    origins, sizes = rng.uniform(-300, 300, (count, 2)), 2 ** rng.uniform(-2, 8, (count, 2))
    return np.hstack([origins, origins + sizes]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int32, float])
@pytest.mark.parametrize("counts", [(0, 5), (5, 0), (20, 30), (1, 5000), (300, 200)])
def test_overlapping_pairs_equal_brute_force(counts, dtype):
    rng = np.random.default_rng(0)
    first, second = (make_bounds(rng, count, dtype) for count in counts)
    expected = [
        (i, j)
        for i, a in enumerate(first.tolist())
        for j, b in enumerate(second.tolist())
        if max(a[0], b[0]) <= min(a[2], b[2]) and max(a[1], b[1]) <= min(a[3], b[3])
    ]
    assert list(zip(*find_overlapping_pairs(first, second), strict=True)) == expected


@pytest.mark.parametrize("column_count", [1, 50, 2500])
def test_tested_pair_count_is_linear_with_one_large_box(monkeypatch, column_count):
    origins = 20 * np.column_stack(np.divmod(np.arange(2500), column_count))
    bounds = np.vstack([np.hstack([origins, origins + 15]), [0, 0, 10**5, 10**5]])
    tested_counts, are_overlapping = [], overlap._are_overlapping

    def count_pairs(first, second):
        tested_counts.append((result := are_overlapping(first, second)).size)
        return result

    monkeypatch.setattr(overlap, "_are_overlapping", count_pairs)
    assert len(find_overlapping_pairs(bounds, bounds)[0]) == 3 * 2500 + 1
    assert sum(tested_counts) < 12 * 2500


def make_boxes(rng, count):
    return rng.uniform((20, 20, 10, 10, -180), (35, 35, 35, 35, 180), (count, 5))


def rasterise_box(box):
    """Return which points of a grid with a spacing of 0.25 pixels are inside `box`."""
    corners = compute_box_corners(box, box[4])
    offsets, sides = (
        np.mgrid[0:80:0.25, 0:80:0.25].reshape(2, -1).T - corners[0],
        corners[[1, 3]] - corners[0],
    )
    projections = offsets @ sides.T
    return ((projections >= 0) & (projections < (sides**2).sum(axis=1))).all(axis=1)


def test_rotated_overlaps_equal_rasterised_areas():
    rng = np.random.default_rng(0)
    boxes, others = make_boxes(rng, 16), make_boxes(rng, 16)
    boxes[:8, 4] = boxes[:8, 4].round()
    others[:8, 4] = boxes[:8, 4] + 90 * np.arange(8)
    masks, other_masks = (np.array([rasterise_box(box) for box in rows]) for rows in (boxes, others))
    intersections, unions = (masks & other_masks).sum(axis=1), (masks | other_masks).sum(axis=1)
    assert compute_ious(boxes, others) == pytest.approx(intersections / unions, abs=0.003)
    assert compute_inside_fractions(boxes, others) == pytest.approx(
        intersections / masks.sum(axis=1), abs=0.003
    )
    assert estimate_paired_ious(boxes[:8], others[:8]) == pytest.approx(compute_ious(boxes[:8], others[:8]))


def test_overlaps_broadcast_one_box_and_accept_empty_boxes():
    box = np.array([0.0, 0, 10, 10, 0])
    others = np.array([box, (5, 0, 10, 10, 0), (10, 0, 10, 10, 0), (2, 2, 0, 0, 0), (-5, -5, 20, 20, 0)])
    assert compute_ious(box, others).tolist() == [1, 1 / 3, 0, 0, 0.25]
    assert compute_inside_fractions(box, others).tolist() == [1, 0.5, 0, 0, 1]
    assert compute_inside_fractions(others, box).tolist() == [1, 0.5, 0, 0, 0.25]
    assert compute_ious(others[3:4], others[3:4]).tolist() == [0]
    assert compute_ious(others[:0], others[:0]).shape == (0,)


def test_applied_deltas_reproduce_target_rectangles():
    rng = np.random.default_rng(0)
    boxes, targets = make_boxes(rng, 50), make_boxes(rng, 50)
    restored = apply_box_deltas(boxes, compute_box_deltas(boxes, targets))
    assert estimate_paired_ious(restored, targets) == pytest.approx(1)
