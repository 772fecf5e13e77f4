"""The scan reads its constants from each view's `scoring`."""

from dataclasses import replace

import numpy as np
import pytest
from partial_pipelines import scan_image
from random_cascades import generate_texture, generate_tree_cascade
from random_ferns import generate_fern_view, generate_image

from haarcli.geometry import OverlapThresholds
from haarcli.model import SOFT_TREE_SCAN_PARAMS, TreeView


@pytest.fixture(scope="module")
def cases():
    """A view and an image for each type of view."""
    rng = np.random.default_rng(0)
    grey, colour = generate_texture(rng, 80, 60), generate_image(rng, 80, 60)
    proposer = generate_fern_view(rng, kept=0.3, calibration=[(1, 4)])
    return {
        "tree": (
            TreeView(generate_tree_cascade(rng, grey, cumulative=True), scan_params=SOFT_TREE_SCAN_PARAMS),
            grey,
        ),
        "fern": (generate_fern_view(rng), colour),
        "two-stage": (generate_fern_view(rng, (16, 20), kept=0.7, proposer=proposer, angle=45), colour),
    }


def scan_views(views, image):
    """Return each view's windows, as rows of weight and box."""
    windows = scan_image(views, image, scale_factor=1.4)
    rows = np.column_stack([windows.weights, windows.boxes])
    return [rows[windows.view_indices == index].tolist() for index in range(len(views))]


@pytest.mark.parametrize(
    ("view_type", "name", "value"),
    [
        ("tree", "unit_area", 2),
        ("tree", "unit_scale_factor", 1.2),
        ("tree", "max_scale_factor", 1.3),
        ("fern", "max_scale_factor", 1.3),
        ("fern", "sum_weight", 1),
        ("fern", "max_box_delta", 0.01),
        ("two-stage", "sum_weight", 1),
        ("two-stage", "proposal_nms", OverlapThresholds(0.1, 0.1, 0.2)),
        ("two-stage", "bias_per_octave", 3),
        ("two-stage", "bias_start_octave", -1),
        ("two-stage", "bias_max_octaves", 0),
        ("two-stage", "min_rotated_proposal_score", 8),
    ],
    ids=str,
)
def test_scoring_field_changes_windows_of_its_view_only(cases, view_type, name, value):
    view, image = cases[view_type]
    changed = replace(view, scoring=replace(view.scoring, **{name: value}))
    separate = scan_views([view], image) + scan_views([changed], image)
    assert separate[0] != separate[1]
    assert scan_views([view, changed], image) == separate


def test_two_stage_scoring_overrides_proposer_scoring(cases):
    view, image = cases["two-stage"]
    scoring = replace(view.scoring, sum_weight=1, max_box_delta=0)
    changed = replace(view, proposer=replace(view.proposer, scoring=scoring))
    assert scan_views([changed], image) == scan_views([view], image)
