"""Channels, the fern scan and extracted fern windows, against the reference."""

from dataclasses import replace

import naive_channels as naive
import numpy as np
import pytest
from partial_pipelines import find_fern_hits, plan_fern_levels, scan_fern_levels, scan_image
from random_ferns import generate_fern_view, generate_image

from haarcli.model import BoxRegressor, FernCascade
from haarcli.pipeline import ScanLimits
from haarcli.rotation import rotate_view
from haarcli.scan import (
    REJECTED,
    ChannelWindowBatch,
    ChannelWindowSampler,
    score_channel_windows,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.compiler import TILE_WINDOWS
from haarcli.scan.channels.scanner import FernScanner


def sample_with_reference(view, angles, image, rng, budget=1e9, max_count=400):
    """Return sampled windows, the same windows from the reference, and their sums in the scan."""
    selected = []

    def select_random_indices(boxes, sums):
        indices = rng.permutation(len(sums))[:max_count]
        selected.extend([boxes[indices], sums[indices]])
        return indices

    extracted = (
        ChannelWindowSampler(view, angles)
        .sample_windows(image, 1, budget, rng, select_random_indices)
        .windows
    )
    boxes, sums = selected
    centres = boxes[:, :2] + boxes[:, 2:4] / 2
    scales = boxes[:, 2] / view.box_size[0]
    expected = np.zeros((len(extracted), view.cascade.cell_count), np.uint8)
    for scale, angle in set(zip(scales, boxes[:, 4], strict=True)):
        rows = (scales == scale) & (boxes[:, 4] == angle)
        octave = int(np.clip(np.log2(scale), 0, min(image.shape[:2]).bit_length() - 2))
        xs, ys = np.rint(centres[rows] / scale / 2).astype(int).T
        ratio = round(scale / 2**octave * 65536)
        expected[rows] = naive.extract_windows(image, octave, ratio, xs, ys, view.cascade.size, angle)
    return extracted, expected, sums


@pytest.mark.parametrize("colour", [True, False])
@pytest.mark.parametrize("size", [(2, 2), (3, 7), (9, 2), (17, 23), (64, 48), (131, 37)])
def test_channels_equal_reference(size, colour):
    rng = np.random.default_rng(size)
    view = generate_fern_view(rng, (8, 8), kept=1, box_size=(2, 2)).replace_scan_params(
        first_scale=0.5, scale_factor=1.7
    )
    extracted, expected, _ = sample_with_reference(view, (0, 26.565), generate_image(rng, *size, colour), rng)
    assert len(extracted)
    np.testing.assert_array_equal(extracted[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("period", [1, 2, 3])
def test_channels_do_not_overflow_on_saturated_stripes(period):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:32, :96] // period
    stripes = np.choose(np.arange(96) // 24, [x % 2, (x + y) % 2, (x + y) // 2 % 2, x * 0 + 1])
    image = (255 * np.dstack([stripes, stripes * (y < 8), stripes * (y < 12)])).astype(np.uint8)
    view = generate_fern_view(rng, (8, 8), kept=1).replace_scan_params(scale_factor=1.01, max_size=(6, 6))
    extracted, expected, _ = sample_with_reference(view, (0, 26.565), image, rng)
    np.testing.assert_array_equal(extracted[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("budget", [1e9, 2000])
def test_sampler_extracts_windows_that_scan_evaluated(budget):
    rng = np.random.default_rng(1)
    view = generate_fern_view(rng).replace_scan_params(scale_factor=2)
    extracted, expected, sums = sample_with_reference(
        view, (0, 45, -116.565), generate_image(rng, 150, 90), rng, budget
    )
    assert len(extracted) > 20
    np.testing.assert_array_equal(extracted[:, : expected.shape[1]], expected)
    np.testing.assert_array_equal(score_channel_windows(view.cascade, extracted), sums)


def compute_reference_hits(views, image, levels):
    rows = []
    for view_index, view in enumerate(views):
        for level_index, level in enumerate(levels):
            if level[layout.LEVEL_CASCADES] >> view_index & 1:
                ys, xs = np.mgrid[: level[layout.LEVEL_ROWS], : level[layout.LEVEL_COLUMNS]].reshape(2, -1)
                xs, ys = xs + level[layout.LEVEL_LEFT], ys + level[layout.LEVEL_TOP]
                source = image, level[layout.LEVEL_OCTAVE], level[layout.LEVEL_RATIO]
                cells = naive.extract_windows(*source, xs, ys, view.cascade.size, view.angle)
                passed, sums = naive.evaluate_cascade(cells, view.cascade)
                deltas = cells[:, view.regressor.cells].astype(int) @ view.regressor.weights
                rows.append(
                    np.column_stack([xs * 0 + view_index, xs * 0 + level_index, ys, xs, sums, deltas])[passed]
                )
    return np.concatenate(rows)


def assert_scan_equals_reference(views, image, scale_factor=1.6, threads=1):
    levels, hits = find_fern_hits(FernScanner(views), image, threads, scale_factor=scale_factor)
    expected = compute_reference_hits(views, image, levels)
    assert len(expected)
    np.testing.assert_array_equal(hits[:, : expected.shape[1]], expected)
    return levels


@pytest.mark.parametrize("depth", range(1, 6))
@pytest.mark.parametrize("colour", [True, False])
def test_hits_sums_and_deltas_equal_reference(depth, colour):
    rng = np.random.default_rng(depth)
    assert_scan_equals_reference(
        [generate_fern_view(rng, depth=depth, stage_count=6, kept=0.6)], generate_image(rng, 141, 53, colour)
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_multi_tile_level_equals_reference(threads):
    rng = np.random.default_rng(0)
    sides = 2 * np.array(TILE_WINDOWS) + (35, 23)
    levels = assert_scan_equals_reference(
        [generate_fern_view(rng, (4, 8), angle=26.565)], generate_image(rng, *sides), 3, threads
    )
    assert (levels[0, layout.LEVEL_COLUMNS : layout.LEVEL_ROWS + 1] > TILE_WINDOWS).all()


@pytest.mark.parametrize(
    ("steps", "cell_step"), [((None,), 1), ((1,), 1), ((3,), 1), ((4,), 2), ((8, 6), 3), ((4, None), 1)]
)
def test_smallest_step_of_views_selects_windows(steps, cell_step):
    rng = np.random.default_rng(0)
    views = [generate_fern_view(rng).replace_scan_params(step=step) for step in steps]
    image = generate_image(rng, 90, 70)
    levels, hits = find_fern_hits(FernScanner(views), image, scale_factor=1.6)
    expected = compute_reference_hits(views, image, levels)
    origins = levels[expected[:, layout.HIT_LEVEL]][:, [layout.LEVEL_TOP, layout.LEVEL_LEFT]]
    offsets = expected[:, [layout.HIT_Y, layout.HIT_X]] - origins
    expected = expected[(offsets % cell_step == 0).all(axis=1)]
    assert len(expected)
    np.testing.assert_array_equal(hits[:, : expected.shape[1]], expected)


def assert_level_equals_reference(views, image, **fields):
    """Scan the first level, after setting the `fields` of its record, such as `LEVEL_STEP`."""
    scanner = FernScanner(views)
    levels = plan_fern_levels(scanner, image.shape[1::-1], scale_factor=2)[:1]
    for name, value in fields.items():
        levels[0, getattr(layout, name)] = value
    hits = scan_fern_levels(scanner, image, levels)[1]
    expected = compute_reference_hits(views, image, levels)
    origin = levels[0, [layout.LEVEL_TOP, layout.LEVEL_LEFT]]
    offsets = (expected[:, [layout.HIT_Y, layout.HIT_X]] - origin) % (TILE_WINDOWS[1], 64)
    expected = expected[(offsets % levels[0, layout.LEVEL_STEP] == 0).all(axis=1)]
    assert len(expected)
    np.testing.assert_array_equal(hits[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("column_count", [1, 64, 65, 127, 2 * TILE_WINDOWS[0] + 3])
def test_level_step_equals_reference_across_blocks_and_tiles(step, column_count):
    rng = np.random.default_rng(0)
    views = [generate_fern_view(rng, (12, 8), kept=0.9), generate_fern_view(rng, (8, 8), angle=26.565)]
    image = generate_image(rng, 2 * column_count + 20, 30)
    assert_level_equals_reference(views, image, LEVEL_STEP=step, LEVEL_COLUMNS=column_count)


@pytest.mark.parametrize("ratio", [0.25, 1, 1.9999, 2, 2.05, 2.2, 3.1, layout.MAX_RATIO])
def test_resampling_equals_reference_at_any_ratio(ratio):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(41, 301, 3), dtype=np.uint8)
    fields = {"LEVEL_RATIO": round(ratio * layout.RATIO_ONE), "LEVEL_COLUMNS": 70, "LEVEL_ROWS": 9}
    assert_level_equals_reference([generate_fern_view(rng, (8, 8), kept=1)], image, **fields)


def test_source_positions_do_not_overflow_in_tall_image():
    """Training stacks its patches in one image, and 2**23 rows exceed int32 in 1/256 pixels."""
    rng, period = np.random.default_rng(0), 64
    image = np.tile(rng.integers(256, size=(period, 2), dtype=np.uint8), (2**23 // period + 4, 1))
    scanner = FernScanner([generate_fern_view(rng, (8, 8), kept=1)])
    levels = plan_fern_levels(scanner, (40, 40), scale_factor=2)[[0, 0]]
    levels[:, layout.LEVEL_TOP] = period, period + 2**22
    hits = scan_fern_levels(scanner, image, levels)[1]
    np.testing.assert_array_equal(*np.split(hits[:, layout.HIT_X :], 2))


@pytest.mark.parametrize(("term_count", "max_weight"), [(1, 2**24), (16, 2**15), (17, 2**19), (100, 50)])
def test_deltas_equal_reference_for_any_term_count_and_weights(term_count, max_weight):
    rng = np.random.default_rng(0)
    view = generate_fern_view(rng)
    weights = rng.integers(-max_weight, max_weight, (term_count, 5))
    weights[0, :2] = -max_weight, max_weight
    regressor = BoxRegressor(rng.integers(view.cascade.cell_count, size=term_count), weights, np.zeros(5))
    assert_level_equals_reference([replace(view, regressor=regressor)], generate_image(rng, 60, 40))


def test_mixed_views_equal_reference_in_single_scan():
    rng = np.random.default_rng(0)
    views = [
        generate_fern_view(rng, (20, 4), angle=90, size_range=(0, 12)),
        generate_fern_view(rng, (8, 16), depth=3, size_range=(15, 0)),
        generate_fern_view(rng, angle=-153.4).replace_scan_params(first_scale=0.6),
    ]
    levels = assert_scan_equals_reference(views, generate_image(rng, 70, 61))
    assert len(set(levels[:, layout.LEVEL_CASCADES])) > 2


@pytest.mark.parametrize(("min_side", "level_count"), [(12, 1), (15, 0)])
def test_min_size_just_above_size_range_keeps_last_level(min_side, level_count):
    scanner = FernScanner([generate_fern_view(np.random.default_rng(0), (12, 12), size_range=(0, 9.5))])
    assert len(scanner.list_box_sizes((60, 60), ScanLimits(2**0.25, (min_side, min_side)))) == level_count


@pytest.mark.parametrize("leaf_value", [127, -128])
@pytest.mark.parametrize("pass_rate", [1, 0.02])  # full blocks, and runs of 16 windows
def test_sum_saturates_at_16_bits(leaf_value, pass_rate):
    rng = np.random.default_rng(0)
    view = generate_fern_view(rng, stage_count=1, kept=pass_rate)
    leaf_values = np.repeat([leaf_value, -leaf_value // 2], [300, 10])[:, None].repeat(32, axis=1)
    appended = FernCascade(12, 8, view.cascade.tests[[0] * 310], leaf_values, [0, 310], [-32768])
    assert_scan_equals_reference(
        [replace(view, cascade=view.cascade.append_stages(appended))], generate_image(rng, 90, 30)
    )


def test_views_beyond_scanner_capacity_are_all_scanned():
    rng = np.random.default_rng(0)
    view, image = generate_fern_view(rng), generate_image(rng, 40, 30)
    single, repeated = (scan_image([view] * count, image) for count in (1, 70))
    np.testing.assert_array_equal(repeated.view_indices, np.arange(70).repeat(len(single.view_indices)))
    np.testing.assert_allclose(repeated.boxes, np.tile(single.boxes, (70, 1)))


@pytest.mark.parametrize("count", [1, 63, 64, 2100])
@pytest.mark.parametrize("depth", [2, 5])
def test_extracted_window_evaluation_equals_reference(count, depth):
    rng = np.random.default_rng(count)
    view = generate_fern_view(rng, depth=depth, kept=0.8)
    sampler, cascade = ChannelWindowSampler(view, (0,)), view.cascade
    patches = generate_image(rng, sampler.patch_size[0], 50 * sampler.patch_size[1]).reshape(
        50, *sampler.patch_size[::-1], 3
    )
    windows = sampler.extract_windows(patches, np.zeros(50, int))[rng.integers(50, size=count)]
    passed, sums = naive.evaluate_cascade(windows, cascade)
    np.testing.assert_array_equal(
        score_channel_windows(cascade, windows, 2), np.where(passed, sums / 64, REJECTED)
    )

    batch = ChannelWindowBatch(windows, 2)
    np.testing.assert_array_equal(
        batch.compute_leaf_indices(cascade.tests), naive.compute_leaf_indices(windows, cascade.tests)
    )
    tests = np.resize(cascade.tests, (32, 3))
    indices = rng.integers(count, size=128)
    words = batch.evaluate_tests(tests, indices).transpose(0, 2, 1).reshape(32, -1).copy()
    results = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    np.testing.assert_array_equal(results.T, naive.evaluate_tests(windows[indices], tests))


def test_extracted_window_is_independent_of_adjacent_patches():
    rng = np.random.default_rng(0)
    sampler = ChannelWindowSampler(generate_fern_view(rng), (0, 63.435))
    patches = np.array([generate_image(rng, *sampler.patch_size) for _ in range(4)])
    windows = sampler.extract_windows(patches, [0, 1, 1, 0])
    centre = np.array(sampler.patch_size)[:, None] // 4
    for window, patch, angle in zip(windows, patches, (0, 63.435, 63.435, 0), strict=True):
        [expected] = naive.extract_windows(patch, 0, 65536, *centre, (12, 8), angle)
        np.testing.assert_array_equal(window[: len(expected)], expected)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_right_angle_rotation_preserves_cells_within_rounding(quarters):
    rng = np.random.default_rng(quarters)
    angles = 0, 90 * quarters, 90  # the last angle makes the patch square
    sampler = ChannelWindowSampler(generate_fern_view(rng), angles)
    patch = generate_image(rng, *sampler.patch_size)
    upright, rotated = sampler.extract_windows(np.array([patch, np.rot90(patch, quarters)]), [0, 1]).astype(
        int
    )
    assert np.abs(upright - rotated).max() <= (0 if quarters == 2 else 3)


@pytest.mark.parametrize(("angle", "mirror"), [(0, True), (180, False), (180, True)])
def test_flipped_view_finds_same_windows_in_flipped_image(angle, mirror):
    rng = np.random.default_rng(0)
    view = generate_fern_view(rng).replace_scan_params(scale_factor=2)
    image = generate_image(rng, 96, 64)
    signs = np.array([-1 if mirror != bool(angle) else 1, -1 if angle else 1])
    before = scan_image([view], image)
    after = scan_image([rotate_view(view, angle, mirror=mirror)], image[:: signs[1], :: signs[0]].copy())

    def sort_windows(windows, signs, angle_sign):
        centres = (windows.boxes[:, :2] + windows.boxes[:, 2:] / 2 - (48, 32)) * signs
        return sorted(
            np.column_stack(
                [windows.weights, centres, windows.boxes[:, 2:], windows.angle_deltas * angle_sign]
            ).tolist()
        )

    assert len(before.boxes) > 20
    np.testing.assert_allclose(
        sort_windows(after, 1, 1), sort_windows(before, signs, -1 if mirror else 1), atol=1e-9
    )
