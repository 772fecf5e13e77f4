"""The training record of a model: its limit, its JSON form, and the commands that must keep it."""

import json

import numpy as np
import pytest
from fern_jobs import run_command

from haarcli import HaarError, Model, load_model, save_model
from haarcli.model import create_empty_record, training_record
from haarcli.model.io import encode_json_model


def generate_fingerprints(count, seed):
    return np.random.default_rng(seed).integers(2**32, size=(count, 3), dtype=np.uint32)


@pytest.fixture
def recorded_model(haar_cascade):
    record = create_empty_record(is_complete=True)
    record = record.add_fingerprints(generate_fingerprints(5, 0), generate_fingerprints(2, 1))
    return Model(load_model(haar_cascade).views, record)


@pytest.mark.parametrize("arguments", [("convert", "--label", "edge"), ("rotate", "--angle", 90)])
def test_command_keeps_record(recorded_model, snapshot, tmp_path, arguments):
    save_model(recorded_model, tmp_path / "m.json")
    result = run_command(arguments[0], tmp_path / "m.json", *arguments[1:], "-o", tmp_path / "new.json.gz")
    assert result.exit_code == 0
    assert (
        snapshot(tmp_path / "new.json.gz")["training_record"] == snapshot(recorded_model)["training_record"]
    )


def test_empty_record_differs_from_no_record(recorded_model, snapshot):
    empty = Model(recorded_model.views, create_empty_record(is_complete=False))
    assert snapshot(encode_json_model(empty)) == snapshot(empty)
    assert load_model(encode_json_model(Model(recorded_model.views))).training_record is None


def test_opencv_format_omits_record(recorded_model, tmp_path):
    save_model(recorded_model, tmp_path / "m.xml")
    assert load_model(tmp_path / "m.xml").training_record is None


def test_union_has_no_duplicates_and_ignores_order(recorded_model):
    record = recorded_model.training_record
    assert np.array_equal(
        record.add_fingerprints(record.images[::-1], record.backgrounds).images, record.images
    )


@pytest.mark.parametrize(("new_count", "is_complete"), [(3, True), (4, False)])
def test_truncated_record_is_incomplete(recorded_model, monkeypatch, new_count, is_complete):
    monkeypatch.setattr(training_record, "MAX_FINGERPRINTS", 8)
    images, backgrounds = generate_fingerprints(new_count, 2), generate_fingerprints(0, 0)
    record = recorded_model.training_record.add_fingerprints(images, backgrounds)
    assert (len(record.images), record.is_complete) == (8, is_complete)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"complete": 1}, "complete must be true or false"),
        ({"images": "!"}, "training_record.images is not a list of numbers"),
        ({"images": [1, 2]}, "3 numbers a row"),
        ({"backgrounds": [1, 2, -3]}, "invalid number"),
        ({"images": [0] * 3 * 16_385}, "more than 16,384 fingerprints"),
        ({"paths": []}, "unknown key"),
    ],
)
def test_damaged_record_is_refused(recorded_model, changes, message):
    document = json.loads(encode_json_model(recorded_model))
    document["training_record"] |= changes
    with pytest.raises(HaarError, match=message):
        load_model(json.dumps(document).encode())
