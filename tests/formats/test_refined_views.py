"""The JSON form of refined views."""

import json
from dataclasses import fields, replace
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from click.testing import CliRunner
from random_ferns import generate_image, generate_refined_model

from haarcli import Detector, HaarError, Model, load_model, rotate, save_model
from haarcli.cli.main import main
from haarcli.model import Refiner
from haarcli.model.io import encode_json_model

MISSING = object()


@pytest.fixture(scope="module")
def model():
    return generate_refined_model(np.random.default_rng(0))


def edit_first_view(model, path, value):
    """Return the file of `model`, with `value` at the dotted `path` from its first view."""
    document = json.loads(encode_json_model(model))
    *parents, key = (int(part) if part.isdigit() else part for part in path.split("."))
    parent = reduce(getitem, parents, document["views"][0])
    if value is MISSING:
        del parent[key]
    else:
        parent[key] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize("name", ["m.json", "m.json.gz"])
def test_round_trip_keeps_every_field_and_detection(model, snapshot, tmp_path, name):
    rotated, refiner = rotate(model, 30, mirror=True), model.views[0].refiner
    assert all(getattr(refiner, field.name) is not field.default for field in fields(Refiner))
    save_model(rotated, tmp_path / name)
    assert snapshot(tmp_path / name) == snapshot(rotated)
    image = generate_image(np.random.default_rng(1), 60, 50)
    expected = Detector(rotated).detect(image).records()
    assert expected and Detector(tmp_path / name).detect(image).records() == expected


def test_each_refiner_is_stored_once_and_shared_after_loading(model):
    other = generate_refined_model(np.random.default_rng(2))
    content = encode_json_model(Model([other.views[0], model.views[1], other.views[2], model.views[0]]))
    assert [view["refiner"] for view in json.loads(content)["views"][2:]] == [0, 1]
    refiners = [view.refiner for view in load_model(content).views]
    assert refiners[2] is refiners[0] is not refiners[1] is refiners[3]


@pytest.mark.parametrize(("feature", "expected_bits"), [(2**15 - 1, 16), (2**15, 32)])
def test_tests_are_stored_in_16_bits_if_they_fit(model, snapshot, feature, expected_bits):
    view, refiner = model.views[0], model.views[0].refiner
    tests = refiner.classifier.tests.copy()
    tests[0, 0] = feature, -1, -128
    layout = replace(refiner.layout, rectangles=np.tile((0, 0, 1, 1), (2048, 1)))
    refiner = replace(refiner, layout=layout, classifier=replace(refiner.classifier, tests=tests))
    content = encode_json_model(edited := Model([replace(view, refiner=refiner)]))
    assert json.loads(content)["views"][0]["refiner"]["classifier"]["test_bits"] == expected_bits
    assert snapshot(content) == snapshot(edited)


def test_opencv_format_is_refused(model, tmp_path):
    with pytest.raises(HaarError, match=r"m\.xml: .*\.json"):
        save_model(Model(model.views[:1]), tmp_path / "m.xml")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("refiner", 0, "index of an earlier view"),
        ("refiner", -1, "index of an earlier view"),
        ("refiner", [], '"refiner" must be a JSON object'),
        ("class", 3, "class must be an integer from 0 to 2"),
        ("class", "a", "class must be an integer"),
        ("class", True, "class must be an integer"),
        ("proposer", 2, "proposer must be an integer from 0 to 1"),
        ("mirrored", 1, "mirrored must be true or false"),
        ("angle", 400, "angle must be from"),
        ("calibration", [], "sizes must increase"),
        ("scan.grouping", "opencv", 'grouping "votes"'),
        ("refiner.extra", 1, "unknown key"),
        ("refiner.classifier", MISSING, 'lacks "classifier"'),
        ("refiner.pass_count", 0, "pass_count must be an integer from 1"),
        ("refiner.pass_count", 1.5, "pass_count must be an integer"),
        ("refiner.logit_weight", float("nan"), "logit_weight"),
        ("refiner.exclusive_iou", None, "exclusive_iou"),
        ("refiner.image_size_range", [9, 3], "image_size_range"),
        ("refiner.image_size_range", "ab", "image_size_range"),
        ("refiner.proposers", [], "1 to 64 proposers"),
        ("refiner.proposers", {}, '"proposers" must be a list'),
        ("refiner.proposers.0", 1, "must be a JSON object"),
        ("refiner.patch.side", 9, "a rectangle leaves the patch"),
        ("refiner.patch.side", 53, "side must be an integer from 4 to 52"),
        ("refiner.patch.context", 0, "context must be a number"),
        ("refiner.patch.rectangles.2", 0, "a rectangle leaves the patch"),
        ("refiner.patch.rectangles.0", 2**31 - 1, "a rectangle leaves the patch"),
        ("refiner.patch.rectangles", [0, 0, 1], "4 numbers a row"),
        ("refiner.patch.rectangles", [0, 0, 1, 1], "does not exist"),
        ("refiner.patch.rectangles", [], "does not exist"),
        ("refiner.classifier.test_bits", 8, '"test_bits" must be 16 or 32'),
        ("refiner.classifier.test_bits", [], '"test_bits" must be 16 or 32'),
        ("refiner.classifier.unit", 0, "unit must be a number"),
        ("refiner.classifier.intercepts", [], "has no output"),
        ("refiner.classifier.intercepts", [0, 0], "lacks its leaf values"),
        ("refiner.classifier.ferns.votes", "!", "not a list of numbers"),
        ("refiner.classifier.ferns.tests", [0] * 14, "15 numbers a row"),
        ("refiner.classifier.ferns.tests", [0, -1, 128] * 60, "from -128 to 127"),
        (
            "refiner.regressor",
            {"unit": 1, "intercepts": [0], "ferns": {"tests": [], "votes": []}},
            "4 or 5 outputs",
        ),
    ],
)
def test_damaged_section_gives_one_line_with_file_and_cause(model, tmp_path, path, value, message):
    (tmp_path / "m.json").write_bytes(edit_first_view(model, path, value))
    result = CliRunner().invoke(main, ["info", str(tmp_path / "m.json")], catch_exceptions=False)
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and "m.json: " in line and message in line


def test_refined_view_cannot_lend_its_proposer_to_two_stage_view(model):
    proposer = model.views[0].proposer
    document = json.loads(encode_json_model(Model([model.views[0], replace(proposer, proposer=proposer)])))
    document["views"][1]["proposer"] = 0
    with pytest.raises(HaarError, match="index of an earlier view that has a proposer"):
        load_model(json.dumps(document).encode())
