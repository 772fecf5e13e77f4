"""Rounds of the refinement stage, the configuration of large sets, and training for any angle."""

from dataclasses import replace

import numpy as np
import pytest
from fern_jobs import (
    TINY_OPTIONS,
    draw_test_image,
    evaluate_model,
    lower_large_set_limits,
    run_command,
    train_ferns,
)
from toy_data import make_square_sampler, write_shape_dataset

from haarcli import Detector, Model
from haarcli.training import refined_trainer
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.fern_class_trainer import FernClassTrainer
from haarcli.training.refinement.trainer import limit_fern_counts

pytestmark = pytest.mark.xdist_group("refinement_rounds")


@pytest.fixture(scope="module")
def flag_directory(tmp_path_factory):
    return write_shape_dataset(tmp_path_factory.mktemp("flags") / "p", 12, make_square_sampler("flag"))


@pytest.fixture(scope="module", params=["small set", "large set"])
def any_angle_model(flag_directory, request):
    make_folds = FernClassTrainer.make_folds
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FernClassTrainer, "make_folds", lambda *arguments: make_folds(*arguments)[:1])
        if request.param == "large set":
            lower_large_set_limits(patch)
        model = train_ferns(flag_directory, any_angle=True, num_pos=800, num_neg=800).model
    assert bool(model.view.refiner.proposal_logit_weight) == (request.param == "large set")
    return model


def test_upright_search_reports_level_boxes(any_angle_model, flag_directory):
    assert evaluate_model(any_angle_model, flag_directory)["ap_50"] == 100
    assert Detector(any_angle_model).detect(draw_test_image(("flag", 36, 36, 12))[0]).angles.tolist() == [0]


@pytest.mark.parametrize("angle", [0, 22, 70, -112, 180])
def test_search_at_all_angles_reports_object_once_at_its_angle(any_angle_model, angle):
    detections = Detector(any_angle_model, angles="all").detect(draw_test_image(("flag", 36, 36, angle))[0])
    assert len(detections) == 1 and abs((detections.angles[0] - angle + 180) % 360 - 180) < 10


def test_angles_within_tolerance_share_proposals(any_angle_model):
    image = draw_test_image(("flag", 36, 36, 8))[0]
    counts = [
        len(Detector(any_angle_model, angles=angles, min_neighbors=0).detect(image))
        for angles in ("0", "0,10,20")
    ]
    assert counts[0] == counts[1] > 0


def test_view_near_angle_of_another_label_still_detects(any_angle_model):
    view = any_angle_model.view
    detector = Detector(Model([view, replace(view, label="tilted", angle=10.0)]))
    assert sorted(detector.detect(draw_test_image(("flag", 36, 36, 8))[0]).labels) == ["flag", "tilted"]


def test_training_resumes_after_last_finished_round(two_images, tmp_path, monkeypatch):
    extend_refiner, fern_counts = refined_trainer.extend_refiner, []

    def interrupt_third_round(refiner, config, *arguments):
        fern_counts.append(len(refiner.classifier))
        if len(fern_counts) == interrupted_call:
            raise KeyboardInterrupt
        return extend_refiner(refiner, config, *arguments)

    monkeypatch.setattr(refined_trainer, "extend_refiner", interrupt_third_round)
    options, interrupted_call = TINY_OPTIONS | {"rounds": 3}, 0
    expected = train_ferns(two_images, tmp_path / "expected.json", threads=1, **options).model
    assert np.diff([*fern_counts[-3:], len(expected.views[0].refiner.classifier)]).tolist() == [180] * 3
    expected_counts, interrupted_call = [*fern_counts, fern_counts[-1]], len(fern_counts)
    fern_counts.clear()
    with pytest.raises(KeyboardInterrupt):
        train_ferns(two_images, tmp_path / "m.json", **options)
    train_ferns(two_images, tmp_path / "m.json", **options)
    assert fern_counts == expected_counts
    assert (tmp_path / "m.json").read_bytes() == (tmp_path / "expected.json").read_bytes()


@pytest.mark.parametrize("option", [["--rounds", 2], ["--any-angle"]])
@pytest.mark.parametrize(("name", "others"), [("m.xml", ["--label", "red"]), ("m.json", ["--no-refine"])])
def test_refinement_option_is_refused_without_refinement_stage(two_images, tmp_path, option, name, others):
    result = run_command("train", "--pos", two_images, "-o", tmp_path / name, *option, *others)
    assert result.exit_code == 1 and f"{option[0]} requires a refinement stage" in result.output


@pytest.mark.parametrize("round_count", [1, 2, 12, 50])
@pytest.mark.parametrize("class_count", [1, 80, 500])
def test_all_rounds_together_fit_model_file(round_count, class_count):
    config = limit_fern_counts(RefinementConfig(round_count=round_count), class_count)
    classifier_count = round_count * config.classifier_fern_count
    assert 0 < classifier_count <= min(40_000, 576_000 / class_count)
    assert 0 < round_count * config.regressor_fern_count <= 10_000
