"""Views with a proposer, against the reference."""

from dataclasses import replace

import naive_channels as naive
import numpy as np
import pytest
from partial_pipelines import find_fern_hits, scan_image
from random_ferns import generate_fern_view, generate_image

from haarcli.model import DEFAULT_SCORING, expand_mirrored_views, mirror_view
from haarcli.rotation import DIRECTIONS
from haarcli.scan import REJECTED, ChannelWindowSampler, score_channel_windows
from haarcli.scan.channels import layout
from haarcli.scan.channels.two_stage import MAX_PROPOSERS, TwoStageScanner


def generate_two_stage_view(rng, size=(16, 20), **fields):
    proposer = generate_fern_view(rng, kept=0.3, calibration=[(1, 4)])
    return generate_fern_view(rng, size, kept=0.7, proposer=proposer, **fields).replace_scan_params(
        scale_factor=2
    )


def sort_windows(windows, view_index=None):
    table = np.column_stack([windows.weights, windows.boxes, windows.angle_deltas])
    return sorted((table if view_index is None else table[windows.view_indices == view_index]).tolist())


@pytest.mark.parametrize(
    ("size", "angles", "colour", "sum_weight"),
    [
        ((16, 20), [0], True, 0.5),
        ((44, 8), [0], False, 0.25),
        ((16, 20), [116.565], True, 0.5),
        ((36, 8), [0], True, 0.5),  # one column more than a strip, so that every pass skips a margin
        ((52, 8), [0, 26.565, 90], True, 0.5),  # patches of three shapes in one scratch buffer
    ],
)
def test_patch_yields_best_window_with_log_sum_exp(size, angles, colour, sum_weight):
    scoring = replace(DEFAULT_SCORING, sum_weight=sum_weight)
    score_unit = sum_weight / 64
    rng = np.random.default_rng(0)
    upright = generate_two_stage_view(rng, size, horizontal_flip=True, scoring=scoring)
    views = [view for angle in angles for view in expand_mirrored_views(replace(upright, angle=angle))]
    image = generate_image(rng, 47, 38, colour)
    levels, hits = find_fern_hits(TwoStageScanner(views), image, threads=2)
    expected, (dx, dy) = [], np.mgrid[:4, :4].reshape(2, -1)
    for view_index, view in enumerate(views):
        for level_index, level in enumerate(levels):
            if not level[layout.LEVEL_FIRST_CASCADE] <= view_index < level[layout.LEVEL_END_CASCADE]:
                continue
            xs, ys = dx + level[layout.LEVEL_LEFT], dy + level[layout.LEVEL_TOP]
            cells = naive.extract_windows(
                image, level[layout.LEVEL_OCTAVE], level[layout.LEVEL_RATIO], xs, ys, size, view.angle
            )
            passed, sums = naive.evaluate_cascade(cells, view.cascade)
            if passed.any():
                best = np.where(passed, sums, -np.inf).argmax()
                total = round(np.log(np.exp(sums[passed] * score_unit).sum()) / score_unit)
                deltas = cells[best, view.regressor.cells].astype(int) @ view.regressor.weights
                expected.append([view_index, level_index, ys[best], xs[best], total, *deltas])
    assert len(expected) > 10
    assert {views[row[0]].angle for row in expected} == set(angles)
    np.testing.assert_array_equal(hits[:, : len(expected[0])], expected)


def test_horizontal_flip_equals_view_plus_mirrored_view():
    rng = np.random.default_rng(1)
    view, image = generate_two_stage_view(rng), generate_image(rng, 80, 60)
    separate = scan_image([view, replace(mirror_view(view), proposer=view.proposer)], image)
    combined = scan_image([replace(view, horizontal_flip=True)], image)
    assert sort_windows(separate, 0) and sort_windows(separate, 0) != sort_windows(separate, 1)
    assert sort_windows(combined, 0) == sort_windows(separate)


def test_sampler_extracts_mirrored_windows_in_view_order():
    rng = np.random.default_rng(2)
    view = generate_two_stage_view(rng, horizontal_flip=True)
    image = generate_image(rng, 80, 60)
    sampler = ChannelWindowSampler(view, (0, 90))
    windows = sampler.sample_windows(image, 1, 1e9, rng, lambda boxes, sums: np.arange(len(sums))).windows
    hits = find_fern_hits(TwoStageScanner(expand_mirrored_views(view)), image)[1]
    assert set(hits[:, layout.HIT_CASCADE]) == {0, 1}
    assert len(windows) > 20
    assert (score_channel_windows(view.cascade, windows) > REJECTED).all()


def test_all_angles_keep_upright_windows_and_use_every_view():
    rng = np.random.default_rng(3)
    view, image = generate_two_stage_view(rng), generate_image(rng, 80, 60)
    regressor = replace(view.proposer.regressor, weights=view.proposer.regressor.weights * (1, 1, 1, 1, 30))
    view = replace(view, proposer=replace(view.proposer, regressor=regressor))
    windows = scan_image([replace(view, angle=angle) for angle in DIRECTIONS], image)
    upright = sort_windows(scan_image([view], image))
    assert upright and all(row in sort_windows(windows, DIRECTIONS.index(0)) for row in upright)
    assert len(set(windows.view_indices)) == len(DIRECTIONS)


def test_proposers_beyond_scanner_capacity_equal_separate_scans():
    rng = np.random.default_rng(4)
    views = [generate_two_stage_view(rng) for _ in range(MAX_PROPOSERS + 1)]
    image = generate_image(rng, 60, 40)
    views += [
        replace(generate_two_stage_view(rng, (8, 8)), proposer=views[0].proposer),
        generate_fern_view(rng),
    ]
    windows = scan_image(views, image)
    for index, view in enumerate(views):
        np.testing.assert_allclose(
            sort_windows(windows, index), sort_windows(scan_image([view], image)), atol=1e-6
        )
