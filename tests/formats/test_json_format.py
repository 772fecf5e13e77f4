import json
import re
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pytest

from haarcli import HaarError
from haarcli.model import Model, ScanParams, ScoringParams, Trees, TreeView
from haarcli.model.io import encode_json_model, load_model, save_model
from haarcli.model.io.json_format import VERSION_3_SCORING

VERSION1 = Path(__file__).with_name("version1")


@pytest.fixture
def two_view_model(rotated_soft_model, lbp_cascade):
    scan_params = ScanParams(scale_factor=1.19, min_size=(20, 10), max_size=(90, 60), angles=(-30, 0, 26.5))
    return Model([rotated_soft_model.view, TreeView(lbp_cascade, "plate", scan_params)])


def test_version_1_loads_soft_and_rotation_sections(haar_cascade, snapshot):
    """Never edit the files in version1: users have equivalent files."""
    view = load_model(VERSION1 / "soft_turned.json").view
    assert snapshot(view.cascade) == snapshot(replace(haar_cascade, cumulative=True))
    scan = {"min_contrast": 3, "context": 1.25, "first_scale": 0.8, "min_score": -0.5}
    assert view.scan_params == ScanParams(step=2, overhang=0.15, grouping="evidence", **scan)
    assert view.label == "mačka"
    rotation = view.rotation
    assert (rotation.angle, rotation.scale, rotation.width, rotation.height) == (-26.5, 2.25, 24, 22)
    assert rotation.normalisation_rect.tolist() == [2, 6, 2, 6, 4]
    assert rotation.features.starts.tolist() == [0, 2, 5]
    assert rotation.features.rects[2:].tolist() == [[3, 12, 2, 2, 2], [4, 9, 3, 1, 2], [0, 1, 1, 3, 3]]
    assert rotation.features.weights[3:].tolist() == [0.5, 0.125]


def test_version_1_loads_lbp_section():
    model = load_model(VERSION1 / "lbp.json").view.cascade
    assert model.features.cells.tolist() == [[0, 0, 3, 2]]
    assert model.trees.splits.tolist() == [[-(2**31), 2**31 - 1, 0, -1, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    "fixture_name", ["haar_cascade", "lbp_cascade", "rotated_soft_model", "two_view_model"]
)
@pytest.mark.parametrize("name", ["m.json", "M.JSON.GZ"])
def test_json_model_round_trips(fixture_name, name, request, tmp_path, snapshot):
    model = request.getfixturevalue(fixture_name)
    save_model(model, tmp_path / name)
    assert snapshot(load_model(tmp_path / name)) == snapshot(model)


@pytest.mark.parametrize("suffix", ["json", "xml", "yml"])
def test_float32_values_round_trip(suffix, haar_cascade, tmp_path):
    values = np.random.default_rng(0).integers(0, 2**32, 3000, np.uint32).view(np.float32)
    # The shortest digits of 0x15AE43FD, read as a double, round to its neighbour.
    edge_cases = np.array([0x15AE43FD, 0x15AE43FE, 1, 0x7F7FFFFF, 0xFF7FFFFF], np.uint32).view(np.float32)
    values = np.append(edge_cases, values[np.isfinite(values)])
    count = len(values)
    trees = Trees(np.arange(count + 1), np.zeros(count), [(0, -1)] * count, values, np.repeat(values, 2))
    save_model(replace(haar_cascade, trees=trees, stage_starts=[0, 1, count]), tmp_path / f"m.{suffix}")
    assert load_model(tmp_path / f"m.{suffix}").view.cascade.trees.splits.tobytes() == values.tobytes()


def test_encoder_writes_shortest_floats(haar_cascade, stock, tmp_path):
    save_model(haar_cascade, tmp_path / "m.json")
    assert '"splits":[0.01,-0.2,0.3]' in (tmp_path / "m.json").read_text()
    save_model(load_model(stock("frontalface_default")), tmp_path / "m.json")
    assert (tmp_path / "m.json").stat().st_size < 2913 * 110


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 8, "version 8; upgrade"),
        ("version", "1", "positive integer"),
        ("format", "coco", "not a model"),
        ("scan", {}, "unknown key, 'scan'"),
        ("colour", 1, "unknown key, 'colour'"),
        ("soft.bias", 1, "unknown key, 'bias'"),
        ("turn.haar.tilted", [], "unknown key, 'tilted'"),
        ("lbp", {"cells": []}, "unknown key, 'haar'"),
        ("trees", None, 'lacks "trees"'),
        ("trees", [], "must be a JSON object"),
        ("width", "8", '"width" must be a number'),
        ("width", 4, "leaves the 4x6 window"),
        ("soft.context", [1], '"context" must be a number'),
        ("label", 3, "label must be text"),
        ("haar.rects", [0, 0, 0], "5 numbers a row"),
        ("haar.weights", [[1, 2], [3, 4]], "flat list"),
        ("trees.leaves", ["x"], "not a list of numbers"),
        ("trees.features", [0, 1, 2], "does not exist"),
        ("trees.splits", [0, 1e99, 0], "invalid number"),
    ],
)
def test_loader_rejects_invalid_version_1_document(path, value, message):
    assert_edit_rejected(json.loads((VERSION1 / "soft_turned.json").read_bytes()), path, value, message)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("views", [], "needs 1 to"),
        ("views", {}, "must be a list"),
        ("views", [3], "a view must be a JSON object"),
        ("label", "a", "unknown key, 'label'"),
        ("views.1.soft", {}, "unknown key, 'soft'"),
        ("views.1.cumulative", 1, "true or false"),
        ("views.1.label", "mačka", "must have the same grouping"),
        ("views.1.scan.step", 1.5, "step must be .* from 1 to 8"),
        ("views.1.scan.context", "1", "context must be a number"),
        ("views.1.scan.grouping", [], "grouping must be"),
        ("views.1.scan.min_size", [4], "a width and a height"),
        ("views.1.scan.max_size", [4, 4], "larger than max_size"),
        ("views.1.scan.angles", [], "angles must be"),
        ("views.1.scan.angles", ["all"], "angles must be"),
        ("views.1.scoring", [], "must be a JSON object"),
        ("views.1.scoring.gain", 1, "unknown key, 'gain'"),
        ("views.1.scoring.unit_area", 0, "unit_area must be a number from"),
        ("views.1.scoring.unit_scale_factor", 1, "unit_scale_factor must be"),
        ("views.1.scoring.sum_weight", float("nan"), "sum_weight must be"),
        ("views.1.scoring.rotated_power", [3], "rotated_power must be"),
        ("views.1.scoring.nms", 0.5, "nms must be a list of 3"),
        ("views.1.scoring.nms", [0.5, 0.5], "nms must be a list of 3"),
        ("views.1.scoring.nms", [0.5, "0.5", 0.5], "nms must be a number"),
        ("views.1.scoring.proposal_nms", [0.5, 0.5, 2], "proposal_nms must be a number"),
    ],
)
def test_loader_rejects_invalid_view(path, value, message, two_view_model):
    assert_edit_rejected(json.loads(encode_json_model(two_view_model)), path, value, message)


def assert_edit_rejected(document, path, value, message):
    section = document
    *parents, key = path.split(".")
    for parent in parents:
        section = section[int(parent) if parent.isdigit() else parent]
    section[key] = value
    if value is None:
        del section[key]
    with pytest.raises(HaarError, match=message):
        load_model(json.dumps(document).encode())


def test_documentation_has_valid_example_and_all_defaults():
    documentation = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    assert load_model(documentation.split("```json")[1].split("```")[0].encode()).label == "edge"
    for name, default in (asdict(ScanParams()) | VERSION_3_SCORING).items():
        assert f"| `{name}` | `{json.dumps(default)}` |" in documentation


def test_json_loader_rejects_nan_and_null_in_tables(haar_cascade):
    content = encode_json_model(load_model(haar_cascade))
    for token in (b",,", b",null,", b",NaN,", b",1 2,", b",[1],"):
        with pytest.raises(HaarError):
            load_model(re.sub(rb'("leaves":\[[^,]*),[^,]*,', rb"\1" + token, content))


def test_encoder_writes_every_scoring_field(two_view_model):
    for section in json.loads(encode_json_model(two_view_model))["views"]:
        assert list(section["scoring"]) == [field.name for field in fields(ScoringParams)]


@pytest.mark.parametrize("field", fields(ScoringParams), ids=lambda field: field.name)
def test_scoring_field_round_trips(field, haar_cascade):
    default = field.default
    value = type(default)(0.25, 0.5, 0.75) if isinstance(default, tuple) else default * 1.1
    scoring = ScoringParams(**{field.name: value})
    loaded = load_model(encode_json_model(Model([TreeView(haar_cascade, scoring=scoring)]))).view.scoring
    assert loaded == scoring != ScoringParams()
    assert type(getattr(loaded, field.name)) is type(value)
