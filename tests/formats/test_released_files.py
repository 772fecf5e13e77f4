"""Earlier releases wrote the models, checkpoints and expected detections in version*/. Never edit them."""

import base64
import json
import math
from dataclasses import asdict, fields
from pathlib import Path

import cv2
import numpy as np
import pytest

from haarcli import Detector, load_model, save_model
from haarcli.model import ScoringParams
from haarcli.model.io.json_format import FORMAT_VERSION, VERSION_3_SCORING
from haarcli.scan import PatchScorer
from haarcli.training.checkpoint import load_checkpoint_model, read_checkpoint

DIRECTORY = Path(__file__).parent
VERSION1 = DIRECTORY / "version1" / "trained"
VERSION2 = DIRECTORY / "version2"
VERSION3 = DIRECTORY / "version3"
VERSION4 = DIRECTORY / "version4"
VERSION5 = DIRECTORY / "version5"
VERSION6 = DIRECTORY / "version6"

# The constants that releases up to format version 3 had in their code.
SINGLE_STAGE_SCORING = {
    "unit_area": 4,
    "unit_scale_factor": 1.1,
    "max_scale_factor": 1.5,
    "sum_weight": 0.5,
    "max_box_delta": 1,
    "nms": (0.45, 0.4, 0.85),
    "rotated_nms": (0.45, 0.4, 0.85),
    "rotated_power": 3,
    "rotated_gain": 4.5,
    "proposal_nms": (0.55, 0.55, 1),
    "bias_per_octave": 0.75,
    "bias_start_octave": 0.4,
    "bias_max_octaves": 2.5,
    "min_rotated_proposal_score": 1.5,
    "cluster_nms": (0.45, 1, 0.5),
    "cluster_min_cosine": 0.6,
}
TWO_STAGE_CHANGES = {
    "nms": (0.35, 0.35, 0.85),
    "rotated_nms": (0.35, 0.25, 0.55),
    "rotated_power": 2,
    "rotated_gain": 1.4,
}


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("name", ["soft", "hard", "turned"])
def test_version_1_model_reproduces_detections_before_and_after_conversion(name, tmp_path):
    path, converted_path = VERSION1 / f"{name}.json", tmp_path / "converted.json"
    expected, stored = read_json(VERSION1 / "found.json")[name], read_json(path)
    save_model(load_model(path), converted_path)
    assert expected and (stored["version"], read_json(converted_path)["version"]) == (1, FORMAT_VERSION)
    for detector in map(Detector, (path, converted_path)):
        assert detector.detect(VERSION1 / "photo.png", min_score=-math.inf)[:3].records() == expected
        assert list(detector.min_scores().values()) == [stored.get("soft", {}).get("min_score", -math.inf)]


@pytest.mark.parametrize(("name", "score_offset"), [("one", 0), ("two", -0.5)])
def test_version_2_model_loads_all_values(name, score_offset):
    [stored], view = read_json(VERSION2 / f"{name}.json")["views"], load_model(VERSION2 / f"{name}.json").view
    assert view.cascade.tests.ravel().tolist() == stored["ferns"]["tests"]
    assert view.cascade.leaf_values.ravel().tolist() == stored["ferns"]["votes"]
    assert view.calibration[0, 1] == pytest.approx(stored["sizes"]["calibration"][1] + score_offset)


@pytest.mark.parametrize("name", ["one", "two"])
def test_version_2_model_reproduces_detection(name):
    """Version 3 refines a proposal with 16 windows, not 9, which changes only its score and window count.

    The next test has their exact values.
    """
    [expected] = read_json(VERSION2 / "found.json")[name]
    [detection] = Detector(VERSION2 / f"{name}.json").detect(VERSION2 / "photo.png")[:1].records()
    changed_keys = {key for key in expected if detection[key] != expected[key]}
    assert changed_keys == ({"score", "neighbors"} if name == "two" else set())


@pytest.mark.parametrize("name", list(read_json(VERSION3 / "detections.json")))
def test_model_up_to_version_3_reproduces_detections(name, tmp_path, snapshot):
    model = (load_checkpoint_model if name.endswith(".checkpoint") else load_model)(DIRECTORY / name)
    save_model(model, tmp_path / "converted.json")
    assert snapshot(tmp_path / "converted.json") == snapshot(model)
    bgr = cv2.imread(str((VERSION1 if "trees" in name else VERSION2) / "photo.png"))
    grey, tinted = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), (bgr * (0.8, 1, 1)).astype(np.uint8)
    cases = {"grey": (grey, None), "colour": (tinted, None), "rotated": (grey, "-30,0,30")}
    detections = {
        case: Detector(model, angles=angles).detect(image, min_score=-math.inf)[:2].records()
        for case, (image, angles) in cases.items()
    }
    assert detections == read_json(VERSION3 / "detections.json")[name]


@pytest.mark.parametrize("angles", ["upright", "all"])
@pytest.mark.parametrize("name", ["face", "face-haar"])
def test_bundled_model_reproduces_golden_detections(name, angles, demo_path):
    detector = Detector(name, angles="all" if angles == "all" else None, min_score=-3)
    expected = read_json(DIRECTORY / "bundled_detections.json")[name][angles]
    assert expected and detector.detect(demo_path)[:3].records() == expected


def test_migration_defines_every_scoring_field():
    assert list(VERSION_3_SCORING) == [field.name for field in fields(ScoringParams)]


@pytest.mark.parametrize(
    "name", ["version1/trained/soft", "version2/one", "version2/two", "version3/trees", "version3/two_stage"]
)
def test_migration_ignores_current_scoring_defaults(name, monkeypatch):
    retuned = [
        type(default)(0.1, 0.1, 0.1) if isinstance(default, tuple) else default * 1.1
        for default in ScoringParams.__init__.__defaults__
    ]
    monkeypatch.setattr(ScoringParams.__init__, "__defaults__", tuple(retuned))
    assert ScoringParams().sum_weight != SINGLE_STAGE_SCORING["sum_weight"]
    # The appended space makes the content differ from that of any cached model.
    for view in load_model((DIRECTORY / f"{name}.json").read_bytes() + b" ").views:
        proposer = getattr(view, "proposer", None)
        assert asdict(view.scoring) == SINGLE_STAGE_SCORING | (TWO_STAGE_CHANGES if proposer else {})
        assert proposer is None or asdict(proposer.scoring) == SINGLE_STAGE_SCORING


def test_version_1_checkpoint_loads_all_state(snapshot):
    [state] = read_checkpoint(VERSION1 / "soft.checkpoint")[0].values()
    assert (state.stage_count, state.next_image, state.acceptance_rate) == (6, 224, 0.0023389803561334084)
    assert (state.negatives.shape, state.negatives.sum()) == ((42, 14, 14), 1102669)
    expected_view = load_model(VERSION1 / "soft.json").view.replace_scan_params(min_score=0)
    assert snapshot(state.view) == snapshot(expected_view)
    assert len(PatchScorer(state.view).filter_accepted_patches(state.negatives)) == 42


def test_version_2_checkpoint_with_version_2_models_loads_all_trainings(snapshot):
    states = read_checkpoint(VERSION2 / "one.checkpoint")[0]
    assert len(states) == 5
    assert snapshot(list(states.values())[-1].view) == snapshot(VERSION2 / "one.json")


def test_version_2_checkpoint_with_version_3_models_loads_all_state(snapshot):
    states = read_checkpoint(VERSION3 / "ferns.checkpoint")[0]
    assert {
        key: (state.stage_count, state.acceptance_rate, state.stop_reason) for key, state in states.items()
    } == {
        ("flag", 0, "fold 1"): (3, 0.125, ""),
        ("flag", 0, "finished"): (0, 0, "finished"),
    }
    assert all(snapshot(state.view) == snapshot(VERSION3 / "ferns.json") for state in states.values())


@pytest.mark.parametrize("name", list(read_json(VERSION4 / "detections.json")))
def test_version_4_model_reproduces_detections(name, tmp_path, snapshot):
    model = (load_checkpoint_model if name.endswith(".checkpoint") else load_model)(VERSION4 / name)
    save_model(model, tmp_path / "converted.json")
    assert snapshot(tmp_path / "converted.json") == snapshot(model)
    for angles, expected in read_json(VERSION4 / "detections.json")[name].items():
        detections = Detector(model, angles=angles).detect(VERSION4 / "photo.png", min_score=-math.inf)
        assert expected and detections[:2].records() == expected


@pytest.mark.parametrize("name", ["ferns.json", "two_stage.json"])
def test_version_4_model_keeps_every_value_when_converted(name, tmp_path):
    save_model(load_model(VERSION4 / name), tmp_path / name)
    assert read_json(tmp_path / name) | {"version": 4} == read_json(VERSION4 / name)


@pytest.mark.parametrize("name", ["ferns.checkpoint", "trees.checkpoint"])
def test_version_3_checkpoint_loads_all_state(name):
    states, refined_models = read_checkpoint(VERSION4 / name)
    rows = [
        [
            *key,
            *(state.stage_count, state.weak_classifier_count, state.acceptance_rate, state.stop_reason),
            *(state.next_image, state.plateau_count),
            None if state.negatives is None else state.negatives.sum(),
        ]
        for key, state in states.items()
    ]
    assert rows == read_json(VERSION4 / "states.json")[name] and not refined_models


@pytest.mark.parametrize("name", ["refined.json", "refined.checkpoint"])
def test_version_5_model_reproduces_detections(name, tmp_path, snapshot):
    model = (load_checkpoint_model if name.endswith(".checkpoint") else load_model)(VERSION5 / name)
    save_model(model, tmp_path / "converted.json")
    assert snapshot(tmp_path / "converted.json") == snapshot(model) and model.training_record is None
    for angles, expected in read_json(VERSION5 / "detections.json").items():
        detections = Detector(model, angles=angles).detect(VERSION5 / "photo.png", min_score=-math.inf)
        assert expected and detections[:2].records() == expected


def test_version_5_model_keeps_every_value_when_converted(tmp_path):
    save_model(load_model(VERSION5 / "refined.json"), tmp_path / "converted.json")
    converted = read_json(tmp_path / "converted.json")
    for name in ("classifier", "regressor"):
        ensemble = converted["views"][0]["refiner"][name]
        tests = np.frombuffer(base64.b64decode(ensemble["ferns"]["tests"]), "<i2")
        ensemble["ferns"]["tests"] = base64.b64encode(tests.astype("<i4").tobytes()).decode()
        assert ensemble.pop("test_bits") == 16
    remove_version_7_keys(converted)
    assert converted | {"version": 5} == read_json(VERSION5 / "refined.json")


def remove_version_7_keys(document):
    refiner = document["views"][0]["refiner"]
    assert not any(
        [refiner.pop(key) for key in ("proposal_logit_weight", "angle_tolerance", "alternates_mirroring")]
    )


def test_version_6_model_reproduces_detections():
    for angles, expected in read_json(VERSION6 / "detections.json").items():
        detector = Detector(VERSION6 / "refined.json", angles=angles, min_score=-math.inf)
        assert expected and detector.detect(VERSION5 / "photo.png")[:2].records() == expected


def test_version_6_model_keeps_every_value_when_converted(tmp_path):
    save_model(load_model(VERSION6 / "refined.json"), tmp_path / "converted.json")
    remove_version_7_keys(converted := read_json(tmp_path / "converted.json"))
    assert converted | {"version": 6} == read_json(VERSION6 / "refined.json")


def test_version_4_checkpoint_loads_all_trainings():
    states, refined_models = read_checkpoint(VERSION5 / "refined.checkpoint")
    assert [(state.stage_count, state.weak_classifier_count) for state in states.values()] == [(1, 8)] * 4
    assert list(refined_models) == ["fold 1", "all", "finished"]


@pytest.mark.parametrize(
    ("name", "version", "expected_step"),
    [
        ("version4/ferns", 4, 2),
        ("version4/two_stage", 4, 2),
        ("version5/refined", 5, 2),
        ("version5/refined", 6, 4),
        ("version3/trees", 3, 4),
    ],
)
def test_step_of_fern_view_is_reset_before_version_6(name, version, expected_step):
    def edit_step(section):
        return section | {"step": 4} if "grouping" in section else section

    document = json.loads((DIRECTORY / f"{name}.json").read_bytes(), object_hook=edit_step)
    view = load_model(json.dumps(document | {"version": version}).encode()).views[0]
    scanning_views = view.refiner.proposers if view.get_refiner() else [view, getattr(view, "proposer", None)]
    assert {view.scan_params.step for view in scanning_views if view} == {expected_step}
