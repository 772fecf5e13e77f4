"""Determinism, interruption, resuming, and converting checkpoints of every version."""

import errno
import logging
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import haarcli
from haarcli import HaarError
from haarcli.cli.main import main
from haarcli.training import refined_trainer
from haarcli.training.checkpoint import FORMAT_VERSION, read_checkpoint
from haarcli.training.config import trees
from haarcli.training.config.refinement import RefinementConfig

TREE_OPTIONS = {"features": "extended", "size": (14, 14), "stages": 3, "num_pos": 150, "num_neg": 150}
FERN_OPTIONS = {"size": (16, 16), "stages": 2, "num_pos": 100, "num_neg": 100, "mirror": False}


@pytest.fixture(autouse=True)
def debug_logging(caplog):
    caplog.set_level(logging.DEBUG, "haarcli")


@contextmanager
def interrupt_after_stages(stage_count):
    """Raise KeyboardInterrupt once `stage_count` more stages, of any training, have been saved and logged."""
    stages = []

    def count_stage(record):
        stages.extend(re.findall(r"^Stage \d+: .* in all", record.getMessage()))
        if len(stages) == stage_count:
            raise KeyboardInterrupt
        return True

    logger = logging.getLogger("haarcli.training.cascade_trainer")
    logger.addFilter(count_stage)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        logger.removeFilter(count_stage)


def train_trees(directory, output, **options):
    return haarcli.train(directory / "crops", directory / "backgrounds", output, **TREE_OPTIONS | options)


def create_tree_checkpoint(directory, output):
    with interrupt_after_stages(2):
        train_trees(directory, output)
    [checkpoint] = output.parent.glob("*.checkpoint")
    return checkpoint


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("model_type", "name", "options", "interruptions"),
    [
        ("trees", "m.xml", {}, [2]),
        ("trees", "m.json", {}, [1, 2]),
        ("trees", "m.xml", {"features": "lbp"}, [2]),
        ("trees", "m.xml", {"postopt": True, "stages": 2}, [1]),
        ("ferns", "m.json", {}, [1, 4]),  # before the first refiner, and after it
        ("ferns", "m.json", {"refine": False}, [1, 7]),  # in the first fold of each class
        # In the pilot, and in the final training.
        ("ferns", "m.json", {"refine": False, "label": "red", "mirror": None}, [1, 7]),
    ],
)
def test_resumed_model_is_identical_at_any_thread_count(
    toy, two_images, tmp_path, caplog, model_type, name, options, interruptions
):
    def train_model(output, threads):
        if model_type == "trees":
            return train_trees(toy, output, threads=threads, **options)
        return haarcli.train(two_images, None, output, threads=threads, **FERN_OPTIONS | options)

    expected = train_model(tmp_path / "expected" / name, 1)
    stage_count = caplog.text.count("background windows passes")
    caplog.clear()
    for count in interruptions:
        with interrupt_after_stages(count):
            train_model(tmp_path / name, 2)
    assert not (tmp_path / name).exists()
    resumed = train_model(tmp_path / name, 3)
    assert caplog.text.count("Resuming from") == len(interruptions)
    assert caplog.text.count("background windows passes") == stage_count - len(
        interruptions
    )  # none is repeated
    assert (tmp_path / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
    assert (resumed.recall, resumed.false_per_image) == (expected.recall, expected.false_per_image)
    assert not list(tmp_path.glob("*.checkpoint"))


@pytest.mark.parametrize("features", ["extended", "planes"])
def test_seed_changes_model(two_images, tmp_path, features):
    for seed in (0, 1):
        options = FERN_OPTIONS | {"features": features, "stages": 1, "seed": seed}
        haarcli.train(two_images, None, tmp_path / f"{seed}.json", label="red", **options)
    assert (tmp_path / "0.json").read_bytes() != (tmp_path / "1.json").read_bytes()


def test_write_error_names_file_and_keeps_last_checkpoint(toy, tmp_path, monkeypatch):
    checkpoint = create_tree_checkpoint(toy, tmp_path / "m.xml")

    def raise_disk_full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(HaarError, match="checkpoint: No space left"):
        train_trees(toy, tmp_path / "m.xml")
    assert list(tmp_path.iterdir()) == [checkpoint]
    assert [state.stage_count for state in read_checkpoint(checkpoint)[0].values()] == [2]


@pytest.mark.parametrize("change", ["options", "default", "crops", "backgrounds"])
def test_changed_job_does_not_resume(toy, tmp_path, monkeypatch, caplog, change):
    directory = shutil.copytree(toy, tmp_path / "data")
    checkpoint = create_tree_checkpoint(directory, tmp_path / "m.xml")
    if change == "default":  # as a new release might
        monkeypatch.setattr(trees, "MAX_SHIFT_FRACTION", 0.2)
    elif change != "options":
        shutil.copy(directory / change / "0.png", directory / change / "1.png")
    with interrupt_after_stages(1):
        train_trees(directory, tmp_path / "m.xml", hit_rate=0.99 if change == "options" else None)
    assert f"{checkpoint}: is for other options or data" in caplog.text
    assert "Resuming" not in caplog.text
    assert len(list(tmp_path.glob("*.checkpoint"))) == 2


def test_changed_refinement_default_does_not_resume(two_images, tmp_path, monkeypatch):
    for balance_power in (0.5, 0.4):
        monkeypatch.setattr(
            refined_trainer, "RefinementConfig", partial(RefinementConfig, balance_power=balance_power)
        )
        with interrupt_after_stages(1):
            haarcli.train(two_images, None, tmp_path / "m.json", **FERN_OPTIONS)
    assert len(list(tmp_path.glob("*.checkpoint"))) == 2


def test_interruption_logs_checkpoint_path(toy, tmp_path, caplog):
    checkpoint = create_tree_checkpoint(toy, tmp_path / "m.xml")
    assert f"same command again to resume from {checkpoint}" in caplog.text


def test_sigint_ends_command_by_signal(toy, tmp_path):
    command = [sys.executable, "-m", "haarcli", "train", "--pos", toy / "photos", "--stages", "200"]
    with subprocess.Popen(
        [*command, "-o", tmp_path / "m.xml"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as process:
        assert any(line.startswith(b"Stage 1:") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert b"to resume from" in process.communicate(timeout=60)[1].splitlines()[-1]
    assert process.returncode == -signal.SIGINT
    assert [path.suffix for path in tmp_path.iterdir()] == [".checkpoint"]


@pytest.mark.parametrize("length", [500, -40])
def test_truncated_checkpoint_is_named(toy, tmp_path, length):
    checkpoint = create_tree_checkpoint(toy, tmp_path / "m.xml")
    checkpoint.write_bytes(checkpoint.read_bytes()[:length])
    with pytest.raises(HaarError, match="checkpoint is damaged"):
        train_trees(toy, tmp_path / "m.xml")
    result = run_command("convert", checkpoint, "-o", tmp_path / "m.json")
    assert result.exit_code == 1 and f"{checkpoint}: this checkpoint is damaged" in result.stderr


def test_newer_version_is_rejected(tmp_path):
    np.savez(tmp_path / "m.npz", progress=[FORMAT_VERSION + 1])
    with pytest.raises(HaarError, match="from a newer release"):
        read_checkpoint(tmp_path / "m.npz")


@pytest.mark.parametrize("name", ["m.xml", "m.json"])
def test_convert_extracts_finished_tree_stages(toy, tmp_path, name):
    checkpoint = create_tree_checkpoint(toy, tmp_path / name)
    assert run_command("convert", checkpoint, "-o", tmp_path / name).exit_code == 0
    actual = haarcli.load_model(tmp_path / name).view.cascade
    expected = train_trees(toy, None, stages=2, soft=name == "m.json").model.view.cascade
    assert actual.trees.leaf_values.tolist() == expected.trees.leaf_values.tolist()
    assert actual.stage_thresholds.tolist() == expected.stage_thresholds.tolist()


def test_convert_extracts_finished_and_partial_single_stage_classes(two_images, tmp_path, caplog):
    with interrupt_after_stages(7):
        haarcli.train(two_images, None, tmp_path / "m.json", refine=False, **FERN_OPTIONS)
    [checkpoint] = tmp_path.iterdir()
    assert "`haar convert` makes a model" in run_command("info", checkpoint).stderr
    result = run_command("convert", checkpoint, "-o", tmp_path / "early.json")
    assert set(re.findall(r"(\w+) is partly trained", result.stderr + caplog.text)) == {"red"}
    assert haarcli.load_model(tmp_path / "early.json").labels == ("flag", "red")
    assert (
        haarcli.evaluate(two_images, tmp_path / "early.json", label="flag", match="iou").summary()["ap_50"]
        >= 50
    )


@pytest.mark.parametrize(("stage_count", "has_refiner"), [(3, False), (5, True)])
def test_convert_extracts_last_refined_model_or_proposers(
    two_images, tmp_path, caplog, stage_count, has_refiner
):
    with interrupt_after_stages(stage_count):
        haarcli.train(two_images, None, tmp_path / "m.json", **FERN_OPTIONS)
    [checkpoint] = tmp_path.iterdir()
    result = run_command("convert", checkpoint, "-o", tmp_path / "early.json")
    assert "is partly trained" in result.stderr + caplog.text
    model = haarcli.load_model(tmp_path / "early.json")
    assert model.labels == ("flag", "red")
    assert [bool(view.get_refiner()) for view in model.views] == [has_refiner] * 2
    if has_refiner:
        assert haarcli.evaluate(two_images, model, match="iou").summary()["ap_50"] >= 50


def test_version_1_checkpoint_is_read_completely():
    [state] = read_checkpoint(Path(__file__).with_name("version1.checkpoint"))[0].values()
    assert (state.stage_count, state.view.cascade.stage_count, state.view.label) == (1, 1, "x")
    assert (state.next_image, state.acceptance_rate) == (48, 0.25)
    assert state.negatives.tolist() == np.arange(72).reshape(2, 6, 6).tolist()


def test_version_2_checkpoint_is_read_completely():
    states = read_checkpoint(Path(__file__).with_name("version2.checkpoint"))[0]
    assert {
        key: (len(state.view.cascade), state.stage_count, state.acceptance_rate, state.stop_reason)
        for key, state in states.items()
    } == {
        ("a", 0, "fold 1"): (3, 2, 0.125, "stopped"),
        ("a", 0, "finished"): (1, 0, 0, "finished"),
        ("b", 0, "fold 1"): (2, 2, 0.25, "stopped"),
        ("b", 0, "fold 2"): (1, 1, 0.5, ""),
    }
    assert states["b", 0, "fold 1"].view.cascade.leaf_values.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("version", "expected"), [(1, [("x", 1)]), (2, [("a", 1), ("b", 2)])])
def test_convert_opens_released_checkpoint(tmp_path, version, expected):
    checkpoint = Path(__file__).with_name(f"version{version}.checkpoint")
    assert run_command("convert", checkpoint, "-o", tmp_path / "m.json").exit_code == 0
    views = haarcli.load_model(tmp_path / "m.json").views
    assert [(view.label, view.cascade.stage_starts[-1]) for view in views] == expected
