"""Models of several views, and the scan parameters that views store."""

import math
from dataclasses import replace

import numpy as np
import pytest

import haarcli
from haarcli import Detector, HaarError, Model, rotate


def detect_records(detector, image, **options):
    return detector.detect(image, **options).records()


def test_model_and_mirror_merge_into_one_box(face, portrait):
    face = face.replace_scan_params(min_size=(60, 60))
    mirrored = rotate(face, 0, mirror=True).view
    separate = [Detector(view).detect(portrait) for view in (face, mirrored)]
    for combined in (Model([face, mirrored]), [face, mirrored]):
        detections = Detector(combined).detect(portrait)
        assert len(detections) == 1
        assert np.abs(detections.boxes - separate[0].boxes).max() <= 3
        assert detections.neighbors[0] == separate[0].neighbors[0] + separate[1].neighbors[0]
    assert len(Detector([face, replace(mirrored, label="other")]).detect(portrait)) == 2


def test_views_with_different_groupings_merge_into_one_box(hard_view, bundled, portrait):
    detector = Detector([replace(hard_view, label="face"), bundled])
    assert (detector.labels, len(detector.detect(portrait))) == (("face",), 1)


def test_rotated_hard_views_report_their_angles(hard_view, portrait):
    image = np.hstack([portrait[:, :200], np.rot90(portrait[:, :200])])
    assert sorted(Detector([hard_view, rotate(hard_view, 90)]).detect(image).angles) == [0, 90]


def test_stricter_view_keeps_detections_of_other_views(bundled, portrait):
    strict = rotate(bundled, 180).view.replace_scan_params(min_score=50)
    detector = Detector([bundled, strict])
    margin = Detector(bundled).detect(portrait).scores[0] - bundled.scan_params.min_score
    assert detector.min_scores() == {"face": 50}
    assert detector.detect(portrait).scores[0] == pytest.approx(50 + margin)


def test_min_scores_reports_threshold_by_label(hard_view, bundled):
    detector, threshold = Detector([bundled, hard_view]), bundled.scan_params.min_score
    assert detector.min_scores() == {"face": threshold, hard_view.label: -math.inf}
    assert detector.min_scores(min_score=3) == {"face": 3, hard_view.label: 3}
    assert detector.min_scores(angles="all")["face"] == pytest.approx(threshold + math.log(4))
    assert Detector(bundled.replace_scan_params(angles=(0, 90))).min_scores() == {"face": threshold}


@pytest.mark.parametrize(
    ("stored", "defaults"),
    [
        ({"scale_factor": 1.25}, {"scale_factor": 1.1}),
        ({"min_size": (95, 95)}, {"min_size": (0, 0)}),
        ({"max_size": (95, 95)}, {"max_size": (0, 0)}),
        ({"angles": (-26.565, 0)}, {"angles": 0}),
    ],
    ids=str,
)
def test_options_override_stored_scan_params(face, portrait, stored, defaults):
    plain, customised = (
        Detector(view, min_neighbors=0) for view in (face, face.replace_scan_params(**stored))
    )
    assert (
        detect_records(customised, portrait)
        == detect_records(plain, portrait, **stored)
        != detect_records(plain, portrait)
    )
    assert detect_records(customised, portrait, **defaults) == detect_records(plain, portrait)


def test_size_option_overrides_conflicting_stored_limit(bundled, portrait):
    assert (
        len(Detector(bundled.replace_scan_params(max_size=(30, 30)), min_size=(60, 60)).detect(portrait)) == 1
    )
    assert (
        len(Detector(bundled.replace_scan_params(min_size=(190, 190)), max_size=(150, 150)).detect(portrait))
        == 1
    )


def test_views_in_one_scan_keep_separate_size_limits(bundled, portrait):
    small = replace(bundled, label="small").replace_scan_params(max_size=(90, 90))
    large = replace(bundled, label="large").replace_scan_params(min_size=(91, 91))
    detections = Detector([small, large], min_neighbors=0).detect(portrait)
    assert (
        detections.boxes[detections.labels == "small", 2].max()
        <= 90
        < detections.boxes[detections.labels == "large", 2].min()
    )


def test_score_is_stable_across_step_and_scale_factor(bundled, portrait):
    expected = Detector(bundled).detect(portrait).scores[0]
    for changes in ({"scale_factor": 1.02}, {"step": 1}):
        assert Detector(bundled.replace_scan_params(**changes)).detect(portrait).scores[0] == pytest.approx(
            expected, abs=0.4
        )


def test_mirroring_negates_stored_angles(bundled):
    assert rotate(bundled.replace_scan_params(angles=(0, 30)), 0, mirror=True).view.scan_params.angles == (
        0,
        -30,
    )


def test_single_view_model_exposes_view_properties(hard_view):
    model = haarcli.load_model("face-haar")
    assert isinstance(model, haarcli.Model)
    assert (*model.view.cascade.size, model.label) == (24, 24, "face")
    combined = Model([model.view, hard_view])
    assert combined.labels == ("face", hard_view.label)
    for name in ("view", "label"):
        with pytest.raises(HaarError, match=r"the model has 2 (views|labels)"):
            getattr(combined, name)


def test_overhang_raises_score_of_truncated_face(bundled, portrait):
    truncated = portrait[:, 64:]
    free, confined = (
        Detector(view).detect(truncated) for view in (bundled, bundled.replace_scan_params(overhang=0))
    )
    assert free.scores[0] > confined.scores.max(initial=0) + 1
