"""Post-optimising stage by stage: during training, and for a finished hard cascade with enough data."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import haarcli
from haarcli import HaarError
from haarcli.cli.main import main
from haarcli.model import (
    OPENCV_SCAN_PARAMS,
    SOFT_TREE_SCAN_PARAMS,
    TreeView,
    create_empty_cascade,
    join_stages,
    split_stages,
)
from haarcli.scan import REJECTED, PatchScorer
from haarcli.training.config.trees import MIN_POSTOPT_OBJECT_COUNT
from haarcli.training.postopt.results import NOT_MEASURED, StageChange
from haarcli.training.postopt.stage_tuning import StageTuner
from haarcli.training.postopt.threshold_search import is_discrete
from haarcli.training.postopt.tree_stage import scale_trees

WINDOW_SIDE = 12
OPTIONS = {
    "size": (WINDOW_SIDE, WINDOW_SIDE),
    "stages": 3,
    "num_pos": 300,
    "num_neg": 300,
    "hit_rate": 0.95,
    "false_alarm": 0.1,
    "postopt": False,
    "threads": 1,
}
BOOSTING_OPTIONS = {
    "gentle": {"depth": 2},
    "discrete": {"boost": "discrete", "seed": 3},
    "real": {"boost": "real"},
}

pytestmark = pytest.mark.xdist_group("stagewise")


def draw_noise(rng, height, width):
    return 128 + cv2.GaussianBlur(rng.normal(0, 150, (height, width)), (0, 0), 2.0)


def draw_objects(rng, count):
    """The rings are faint, so that no stage is perfect."""
    ring = cv2.circle(np.zeros((2 * WINDOW_SIDE, 2 * WINDOW_SIDE)), (WINDOW_SIDE, WINDOW_SIDE), 7, 38, 3)
    return [(draw_noise(rng, *ring.shape) + ring).clip(0, 255).astype(np.uint8) for _ in range(count)]


def draw_backgrounds(rng, count):
    return [draw_noise(rng, 150, 160).clip(0, 255).astype(np.uint8) for _ in range(count)]


def write_images(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("rings")
    return write_images(directory / "pos", draw_objects(rng, MIN_POSTOPT_OBJECT_COUNT)), write_images(
        directory / "neg", draw_backgrounds(rng, 64)
    )


@pytest.fixture(scope="module")
def small_data(data):
    """Enough for training, and for an option that requests stagewise tuning."""
    return write_images(data[0].with_name("small"), draw_objects(np.random.default_rng(2), 240)), data[1]


def train_cascade(data, **options):
    return haarcli.train(*data, **OPTIONS | options).model.view.cascade


def perturb_cascade(cascade):
    """Randomise split thresholds and tree weights. On this data, boosting itself leaves little to gain."""
    rng, trees = np.random.default_rng(0), cascade.trees
    trees = replace(trees, splits=trees.splits * rng.uniform(-0.5, 2.5, len(trees.splits)))
    return replace(cascade, trees=scale_trees(trees, rng.uniform(0.2, 1.8, len(trees))))


@pytest.fixture(scope="module")
def get_perturbed(small_data):
    return cache(lambda name: perturb_cascade(train_cascade(small_data, **BOOSTING_OPTIONS[name])))


@pytest.fixture(scope="module")
def get_tuned(data, get_perturbed):
    return cache(lambda name: haarcli.postopt(get_perturbed(name), *data, threads=1))


@pytest.fixture(scope="module")
def model_path(get_perturbed, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "ring.xml"
    haarcli.save_model(get_perturbed("real"), path)
    return path


@pytest.fixture(scope="module")
def measure_rates():
    """A function that returns a model's hit rate and its number of false windows, on new data."""
    rng, size = np.random.default_rng(1), (WINDOW_SIDE, WINDOW_SIDE)
    positives = np.array(
        [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in draw_objects(rng, 3000)]
    )
    backgrounds = draw_backgrounds(rng, 30)

    def measure_model(model):
        cascade = haarcli.load_model(model).view.cascade
        scan_params = (
            replace(SOFT_TREE_SCAN_PARAMS, first_scale=0.85) if cascade.cumulative else OPENCV_SCAN_PARAMS
        )
        view = TreeView(cascade, scan_params=scan_params)
        detector = haarcli.Detector(view, min_neighbors=0, threads=1)
        false_count = sum(len(detector.detect(image)) for image in backgrounds)
        return np.mean(PatchScorer(view).score_patches(positives) > REJECTED), false_count

    return measure_model


@pytest.mark.parametrize("name", BOOSTING_OPTIONS)
def test_postopt_reduces_false_alarms_on_new_data(get_perturbed, get_tuned, measure_rates, name):
    original, result = get_perturbed(name), get_tuned(name)
    tuned, [change] = result.model.view.cascade, result.classes
    (old_hit_rate, old_false_count), (hit_rate, false_count) = map(measure_rates, (original, tuned))
    assert result.accepted
    assert false_count < 0.9 * old_false_count
    assert hit_rate > old_hit_rate - 0.005
    assert change.recall.gain >= -0.01 and change.false_per_image.gain < 0
    assert np.array_equal(tuned.features.rects, original.features.rects)
    assert is_discrete(tuned.trees) == (name == "discrete")


def test_weak_cascade_keeps_labelled_box_convention(data, measure_rates):
    """Its merged boxes are an eighth too large, and tuning for those loses a sixth of the objects."""
    original = perturb_cascade(train_cascade(data, boost="discrete", seed=2))
    result = haarcli.postopt(original, *data, threads=1)
    assert not result.classes[0].reframed
    assert measure_rates(result.model)[0] > measure_rates(original)[0] - 0.01


def test_command_prints_stage_rates_and_matches_library(data, model_path, get_tuned, tmp_path):
    output = tmp_path / "new" / "tuned.xml"
    arguments = ["postopt", model_path, "--pos", data[0], "--neg", data[1], "-o", output, "--threads", 2]
    run = CliRunner().invoke(main, list(map(str, arguments)))
    assert run.exit_code == 0, run.output
    result = get_tuned("real")
    haarcli.save_model(result.model, tmp_path / "tuned.xml")
    assert output.read_bytes() == (tmp_path / "tuned.xml").read_bytes() != model_path.read_bytes()
    assert run.stdout.splitlines()[:-1] == result.summary().splitlines()[:-1]
    first = result.classes[0].stages[0]
    rates = [f"{rate:.2%}" for change in (first.hits, first.false_alarms) for rate in change[:2]]
    assert [word for word in run.stdout.splitlines()[3].split() if "%" in word] == rates
    assert not cv2.CascadeClassifier(str(output)).empty()


def test_stages_meet_requested_hit_rate(small_data, model_path):
    [change] = haarcli.postopt(model_path, *small_data, hit_rate=0.97, threads=1).classes
    assert change.accepted
    assert [stage.hits.after for stage in change.stages] == pytest.approx([0.97] * 3, abs=0.015)
    assert max(stage.hits.before for stage in change.stages) < 0.94


@pytest.mark.parametrize("shift", [-1.5, 1.5])
def test_worse_model_is_saved_only_with_force(small_data, model_path, tmp_path, monkeypatch, shift):
    def shift_threshold(tuner, earlier, stage, *arguments):
        shifted = replace(stage, stage_thresholds=stage.stage_thresholds + shift)
        return shifted, StageChange(len(stage.trees), True, NOT_MEASURED, NOT_MEASURED)

    monkeypatch.setattr(StageTuner, "tune_stage", shift_threshold)
    output = tmp_path / "ring.xml"
    result = haarcli.postopt(model_path, *small_data, output, refit=False, threads=1)
    assert not result.accepted and "not clearly better" in result.summary()
    assert output.read_bytes() == model_path.read_bytes()
    assert haarcli.postopt(model_path, *small_data, output, refit=False, force=True, threads=1).accepted
    assert output.read_bytes() != model_path.read_bytes()


@pytest.mark.parametrize("options", [{"boost": "discrete"}, {"soft": True}])
def test_training_tunes_each_stage(small_data, measure_rates, options, monkeypatch):
    calls, tune_stage = [], StageTuner.tune_stage

    def tune_perturbed_stage(tuner, earlier, stage, negatives):
        stage = perturb_cascade(stage)
        tuned, change = tune_stage(tuner, earlier, stage, negatives)
        calls.append((stage, tuned))
        return tuned, change

    monkeypatch.setattr(StageTuner, "tune_stage", tune_perturbed_stage)
    cascade = train_cascade(small_data, stages=2, postopt=True, **options)
    (first, tuned_first), (second, tuned_second) = calls
    assert np.array_equal(
        cascade.trees.leaf_values, join_stages([tuned_first, tuned_second]).trees.leaf_values
    )
    ratios = []
    for before, after in (first, tuned_first), (join_stages([tuned_first, second]), cascade):
        (old_hit_rate, old_false_count), (hit_rate, false_count) = map(measure_rates, (before, after))
        assert hit_rate > old_hit_rate - 0.01
        ratios.append(false_count / old_false_count)
    assert max(ratios) <= 1 and min(ratios) < 0.9  # one stage may stay unchanged


def test_training_with_postopt_is_independent_of_thread_count(small_data):
    single, threaded, untuned = (
        train_cascade(small_data, stages=2, postopt=postopt, threads=threads).trees.leaf_values.tolist()
        for threads, postopt in ((1, True), (2, True), (1, False))
    )
    assert single == threaded != untuned


def test_published_procedure_moves_splits_and_keeps_discrete_leaves(small_data):
    plain, tuned = (
        train_cascade(small_data, stages=1, boost="discrete", postopt=postopt, refit=not postopt)
        for postopt in (False, True)
    )
    assert np.array_equal(plain.features.rects, tuned.features.rects)
    assert not np.array_equal(plain.trees.splits, tuned.trees.splits)
    assert is_discrete(tuned.trees)


def test_lbp_postopt_changes_weights_but_not_splits(data, small_data, measure_rates):
    trained = train_cascade(small_data, features="lbp", seed=1)
    factors = np.random.default_rng(2).choice([0.1, 1.9], len(trained.trees))
    original = replace(trained, trees=scale_trees(trained.trees, factors))
    tuned = haarcli.postopt(original, *data, threads=1).model.view.cascade
    (old_hit_rate, old_false_count), (hit_rate, false_count) = map(measure_rates, (original, tuned))
    assert false_count < 0.9 * old_false_count and hit_rate > old_hit_rate - 0.01
    assert np.array_equal(tuned.trees.splits, original.trees.splits)


@pytest.mark.parametrize("name", ["frontalface_alt2", "upperbody"])
def test_split_and_joined_stages_detect_identically(stock, demo_image, name):
    original = haarcli.load_model(stock(name)).view.cascade
    original = replace(original, stage_thresholds=original.stage_thresholds - 0.3)
    stages = split_stages(original)
    assert [len(stage.trees) for stage in stages] == np.diff(original.stage_starts).tolist()
    old, new = (
        haarcli.Detector(cascade, min_neighbors=0).detect(demo_image)
        for cascade in (original, join_stages(stages))
    )
    assert len(old) and np.array_equal(old.boxes, new.boxes) and np.array_equal(old.scores, new.scores)


def test_postopt_improves_opencv_cascade(public_data, stock):
    prefix = join_stages(split_stages(haarcli.load_model(stock("frontalface_alt2")).view.cascade)[:5])
    sources = public_data / "faces-photos" / "truth.csv", public_data / "backgrounds-validation"
    [change] = haarcli.postopt(prefix, *sources, threads=1).classes
    assert change.accepted
    assert np.prod([stage.false_alarms.after / stage.false_alarms.before for stage in change.stages]) < 0.9


def test_invalid_arguments_raise_without_output(data, model_path, tmp_path):
    cascade, output = haarcli.load_model(model_path).view.cascade, tmp_path / "out.xml"
    few_objects = write_images(tmp_path / "a", draw_objects(np.random.default_rng(0), 5))
    rejecting = replace(cascade, stage_thresholds=cascade.stage_thresholds + 100)
    cases = [
        ((haarcli.rotate(cascade, 30), *data, output), "out.xml: "),
        ((create_empty_cascade((4, 4)), *data, output), "sides from 6"),
        ((model_path, *data, model_path), "is also an input"),
        ((model_path, *data, tmp_path / "out.txt"), "must end in"),
        ((model_path, few_objects, data[1], output), "a: .* has only 5 objects"),
        ((rejecting, *data, output), "found in only 0 of 150"),
    ]
    for arguments, message in cases:
        with pytest.raises(HaarError, match=message):
            haarcli.postopt(*arguments, threads=1)
    with pytest.raises(HaarError, match="hit_rate must be"):
        haarcli.postopt(model_path, *data, output, hit_rate=99.8)
    with pytest.raises(HaarError, match="--hit-rate is for a hard one"):
        haarcli.postopt(replace(cascade, cumulative=True), *data, hit_rate=0.99)
    assert not output.exists()
