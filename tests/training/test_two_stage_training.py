"""The two-stage views of a large set with one class."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fern_jobs import draw_test_image, evaluate_model, is_detected, lower_large_set_limits, train_ferns
from partial_pipelines import scan_image
from toy_data import draw_shapes, make_square_sampler, write_shape_dataset

from haarcli import Detector, Model
from haarcli.datasets import LabelledImage
from haarcli.pipeline import ScanLimits
from haarcli.scan import ChannelWindowSampler
from haarcli.scan.channels.scanner import FernScanner
from haarcli.training import two_stage_trainer
from haarcli.training.backends.ferns import FernBackend
from haarcli.training.backends.pose_alignment import align_crops
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.two_stage import plan_two_stage_views
from haarcli.training.data.dataset import PositiveCrop
from haarcli.training.data.positives import PositiveSampler
from haarcli.training.two_stage_trainer import SecondStageTrainer, suits_two_stage_views

pytestmark = pytest.mark.xdist_group("two_stage_training")

OPTIONS = {"mirror": True, "num_pos": 600, "num_neg": 600}


def sample_arrow(rng):
    return make_square_sampler(("left", "right")[rng.integers(2)], side_range=(44, 56))(rng)


@pytest.fixture(scope="module")
def arrow_directory(tmp_path_factory):
    directory = write_shape_dataset(tmp_path_factory.mktemp("arrows") / "p", 40, sample_arrow)
    truth = directory / "truth.csv"
    truth.write_text(truth.read_text().replace("left", "arrow").replace("right", "arrow"))
    return directory


@pytest.fixture(scope="module")
def model_path(arrow_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.json"
    with pytest.MonkeyPatch.context() as patch:
        lower_large_set_limits(patch)
        train_ferns(arrow_directory, path, threads=1, **OPTIONS)
    return path


def test_large_set_of_one_class_gets_two_stage_view(model_path, arrow_directory):
    [view] = Detector(model_path).views
    assert view.proposer.object_size < view.object_size and view.horizontal_flip
    assert evaluate_model(model_path, arrow_directory)["ap_50"] == 100


def test_mirrored_view_detects_the_direction_that_the_cascade_did_not_learn(model_path):
    one_way = Model([replace(Detector(model_path).views[0], horizontal_flip=False)])
    images = [draw_test_image((name, 50, 50, 0))[0] for name in ("left", "right")]
    assert [len(Detector(model_path).detect(image)) for image in images] == [1, 1]
    assert sorted(len(Detector(one_way).detect(image)) for image in images) == [0, 1]


def test_search_at_all_angles_detects_rotated_object(model_path):
    assert is_detected(model_path, ("left", 50, 50, 65), angles="all")


def test_every_window_that_passes_first_stage_reaches_proposal_threshold(model_path):
    proposer = Detector(model_path).views[0].proposer
    weights = scan_image([proposer], draw_test_image(("left", 50, 50, 0), ("flag", 40, 40, 0))[0]).weights
    assert 1 <= weights.min() < 2


def test_interrupted_training_resumes_to_same_bytes(model_path, arrow_directory, tmp_path, monkeypatch):
    fit_stage, stage_indices = SecondStageTrainer.fit_stage, []

    def interrupt_once(trainer, state, *arguments):
        stage_indices.append(state.stage_count)
        if stage_indices == [0, 1]:
            raise KeyboardInterrupt
        return fit_stage(trainer, state, *arguments)

    lower_large_set_limits(monkeypatch)
    monkeypatch.setattr(SecondStageTrainer, "fit_stage", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train_ferns(arrow_directory, tmp_path / "m.json", **OPTIONS)
    train_ferns(arrow_directory, tmp_path / "m.json", **OPTIONS)
    assert stage_indices[:3] == [0, 1, 1]
    assert (tmp_path / "m.json").read_bytes() == model_path.read_bytes()


def test_second_stage_learns_negatives_from_diagonal_scans(arrow_directory, monkeypatch):
    mine_negatives, counts = two_stage_trainer.mine_negatives, []

    def count_rotated_negatives(*arguments):
        counts.append(len((mined := mine_negatives(*arguments)).windows))
        return mined

    lower_large_set_limits(monkeypatch)
    monkeypatch.setattr(two_stage_trainer, "mine_negatives", count_rotated_negatives)
    train_ferns(arrow_directory, **OPTIONS | {"stages": 1})
    assert counts and min(counts) >= 72


def test_large_set_of_two_classes_keeps_refinement_stage(tmp_path, monkeypatch):
    lower_large_set_limits(monkeypatch)
    directory = write_shape_dataset(tmp_path / "p", 12, make_square_sampler("flag", "ring"))
    assert train_ferns(directory, stages=1, num_pos=100, num_neg=100).model.views[0].get_refiner()


@pytest.mark.parametrize(
    ("image_count", "angle", "options", "expected"),
    [
        (1000, 0, {}, True),
        (999, 0, {}, False),
        (1000, 30, {}, False),
        (1000, 0, {"rounds": 2}, False),
        (1000, 0, {"any_angle": True}, False),
        (1000, 0, {"postopt": True}, False),
        (1000, 0, {"size": (24, 24)}, False),
    ],
)
def test_selection_of_two_stage_views(image_count, angle, options, expected):
    images = [LabelledImage(Path("a.png"), "", np.array([[0, 0, 30, 30, angle]] * 6, float))] * image_count
    assert suits_two_stage_views(TrainingOptions(soft=True, **options), images) == expected


def plan_views(min_size, max_size, **options):
    boxes = np.outer(np.geomspace(min_size, max_size, 6000), (0, 0, 1, 1, 0))
    return plan_two_stage_views(TrainingOptions(soft=True, mirror=True, **options), "a", boxes)


def test_first_stages_cover_every_size_without_gaps():
    plans = plan_views(9, 400, stages=14)
    assert [(config.is_second_stage, config.stage_count) for config, _ in plans] == [
        (True, 14),
        (True, 9),
        (False, 8),
        (False, 6),
    ]
    views = [FernBackend(config, 1).create_empty_view() for config, _ in plans[2:]]
    sizes = np.unique(FernScanner(views).list_box_sizes((4000, 4000), ScanLimits())[:, 0])
    assert sizes[0] < 16 and sizes[-1] > 4000 and (sizes[1:] / sizes[:-1]).max() < 1.42


def test_alignment_makes_all_crops_face_one_direction():
    rng, config = np.random.default_rng(0), plan_views(40, 60)[0].config
    backend, crops = FernBackend(config, 1), []
    faces_left = rng.random(60) < 0.5
    for index, is_left in enumerate(faces_left):
        image, [(x, y, *_)] = draw_shapes(rng, ("left" if is_left else "right", 40, 40, 0))
        crops.append(PositiveCrop(image, np.array([x + 20, y + 20, 40, 40, 0.0]), index, index))
    sampler = ChannelWindowSampler(backend.create_empty_view(), (0,))
    clutter = draw_shapes(rng, ("ring", 200, 200, 0))[0]
    negatives = sampler.sample_windows(clutter, 1, 300, rng, lambda boxes, _: np.arange(len(boxes))).windows
    aligned = align_crops(crops, negatives, backend, sampler)
    is_flipped = np.array([new is not old for new, old in zip(aligned, crops, strict=True)])
    assert len(set(is_flipped ^ faces_left)) == 1


def test_flipped_crop_keeps_its_box_on_the_object():
    pixels = np.zeros((10, 20), np.uint8)
    pixels[2:8, 3:7] = 1
    flipped = PositiveCrop(pixels, np.array([5, 5, 4, 6, 10.0]), 0, 0).flip_horizontally()
    assert flipped.box.tolist() == [15, 5, 4, 6, -10] and flipped.pixels[2:8, 13:17].all()


def test_equal_fractions_of_positives_and_negatives_are_rotated(arrow_directory, monkeypatch):
    sample_windows, counts_by_angles = PositiveSampler.sample_windows, {}

    def record_count(sampler, count, *arguments, **options):
        if sampler._config.is_second_stage and not options:
            counts_by_angles[sampler._config.angles] = count
        return sample_windows(sampler, count, *arguments, **options)

    lower_large_set_limits(monkeypatch)
    monkeypatch.setattr(PositiveSampler, "sample_windows", record_count)
    train_ferns(arrow_directory, **OPTIONS | {"stages": 1})
    assert counts_by_angles == {(0,): 528, two_stage_trainer.DIAGONAL_ANGLES: 72}


def test_default_options_train_views_for_small_and_large_objects(tmp_path, monkeypatch):
    def sample_rings(rng):
        return [("ring", side, side, 0) for side in (int(rng.integers(13, 16)), int(rng.integers(44, 56)))]

    lower_large_set_limits(monkeypatch)
    directory = write_shape_dataset(tmp_path / "p", 44, sample_rings)
    model = train_ferns(directory, **OPTIONS | {"mirror": None}).model
    main_view, small_view = model.views
    assert main_view.cascade.leaf_values.any() and (main_view.cascade.leaf_values % 2).any()
    assert small_view.cascade.leaf_values.any() and not (small_view.cascade.leaf_values % 2).any()
    summary = evaluate_model(model, directory)
    assert summary["ap_50"] > 95 and summary["recall"] > 90
