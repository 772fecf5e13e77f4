"""The NMS constants that a view stores in `scoring`."""

import math
from dataclasses import replace

import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade
from random_ferns import generate_fern_view, generate_image

from haarcli import Detector, HaarError, load_model
from haarcli.geometry import OverlapThresholds
from haarcli.model import DEFAULT_SCORING, SOFT_TREE_SCAN_PARAMS, TreeView


@pytest.fixture(scope="module")
def cases():
    """For each grouping method, a random view and an image in which it accepts many windows."""
    rng = np.random.default_rng(0)
    grey = generate_texture(rng, 120, 90)
    trees = TreeView(
        generate_tree_cascade(rng, grey, size=(12, 12), stages=(3, 4, 4)), scan_params=SOFT_TREE_SCAN_PARAMS
    )
    return {"trees": (trees, grey), "ferns": (generate_fern_view(rng), generate_image(rng, 120, 90))}


def detect_records(views, image, angles):
    return Detector(views, angles=angles, min_score=-math.inf).detect(image).records()


@pytest.mark.parametrize(
    ("backend", "angles", "name", "value"),
    [
        ("ferns", 0, "nms", (0.6, 0.4, 0.85)),
        ("ferns", 0, "nms", (0.45, 0.2, 0.85)),
        ("ferns", 0, "nms", (0.45, 0.4, 0.5)),
        ("ferns", (0, 45), "rotated_nms", (0.6, 0.4, 0.85)),
        ("ferns", (0, 45), "rotated_power", 2),
        ("ferns", (0, 45), "rotated_gain", 2),
        ("trees", 0, "cluster_nms", (0.2, 1.0, 0.5)),
        ("trees", 0, "cluster_nms", (0.45, 0.05, 0.5)),
        ("trees", 0, "cluster_nms", (0.45, 1.0, 0.9)),
        ("trees", (0, 90), "cluster_min_cosine", -0.5),
    ],
    ids=str,
)
def test_scoring_parameter_changes_detections(cases, backend, angles, name, value):
    view, image = cases[backend]
    value = OverlapThresholds(*value) if isinstance(value, tuple) else value
    changed = replace(view, scoring=replace(view.scoring, **{name: value}))
    assert detect_records(changed, image, angles) != detect_records(view, image, angles)


@pytest.mark.parametrize("angles", [0, (0, 45)])
def test_two_stage_scoring_takes_precedence_in_either_order(cases, angles):
    view, image = cases["ferns"]
    two_stage = replace(view, scoring=load_model("face").views[0].scoring)
    expected = detect_records([two_stage, two_stage], image, angles)
    assert expected != detect_records([view, view], image, angles)
    assert detect_records([view, two_stage], image, angles) == expected
    assert detect_records([two_stage, view], image, angles) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rotated_power", 0),
        ("rotated_gain", math.nan),
        ("unit_scale_factor", 1),
        ("cluster_min_cosine", "0.6"),
        ("nms", OverlapThresholds(0.5, -1, 0.5)),
    ],
)
def test_scoring_rejects_value_out_of_range(name, value):
    with pytest.raises(HaarError, match=name):
        replace(DEFAULT_SCORING, **{name: value})
