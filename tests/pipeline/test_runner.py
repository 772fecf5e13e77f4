"""The workspace, its growth, and the division of a run between native calls and threads."""

from copy import copy
from unittest.mock import Mock

import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade
from random_ferns import generate_fern_view, generate_image, generate_refiner

from haarcli import Detector, HaarError
from haarcli.model import RefinedView, TreeView
from haarcli.pipeline import ScratchPool, runner
from haarcli.pipeline.workspace import Workspace


def generate_case(name):
    """Return a detector that accepts many windows, and an image."""
    rng = np.random.default_rng(6)
    if name == "trees":
        image = generate_texture(rng, 150, 120)
        return Detector(TreeView(generate_tree_cascade(rng, image, stages=(2,))), min_score=-np.inf), image
    proposer = generate_fern_view(rng, kept=0.3, calibration=[(1, 4)])
    views = {
        "ferns": [generate_fern_view(rng)],
        "two-stage": [generate_fern_view(rng, (16, 20), kept=0.7, proposer=proposer)],
        "refined": [
            RefinedView(refiner, index, 0, str(index))
            for refiner in [generate_refiner(rng)]
            for index in (0, 1)
        ],
    }
    return Detector(views[name], min_score=-np.inf, scale_factor=2), generate_image(rng, 90, 70)


def set_workspace_size(monkeypatch, size):
    """New workspaces are filled with garbage, on which no result may depend."""

    def create_workspace(size):
        workspace = Workspace(size)
        workspace.arguments.value[:] = 0xFF
        return workspace

    monkeypatch.setattr(runner, "Workspace", create_workspace)
    monkeypatch.setattr(runner, "MIN_WORKSPACE_SIZE", size)
    monkeypatch.setattr(runner, "WORKSPACE_BYTES_PER_PIXEL", 0)
    monkeypatch.setattr(runner, "_workspace_pool", ScratchPool(lambda: create_workspace(size)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["trees", "ferns", "two-stage", "refined"])
def test_result_does_not_depend_on_workspace_size(monkeypatch, name, threads):
    detector, image = generate_case(name)
    expected = detector.detect(image, threads=1).records()
    assert expected
    for size in (0, 64, 1000, 20_000, 100_000, 500_000, 3_000_000):
        set_workspace_size(monkeypatch, size)
        assert copy(detector).detect(image, threads=threads).records() == expected


def test_too_many_windows_raise(monkeypatch):
    detector, image = generate_case("trees")
    count = len(detector.detect(image, min_neighbors=0))
    set_workspace_size(monkeypatch, 10_000)
    monkeypatch.setattr(runner, "MAX_RAW_WINDOWS", 100)
    with pytest.raises(HaarError, match=f"accepts {count:,} windows here; the limit is 100"):
        copy(detector).detect(image)


def test_only_first_of_similar_images_is_repeated(monkeypatch):
    detector, image = generate_case("trees")
    set_workspace_size(monkeypatch, 10_000)
    monkeypatch.setattr(runner, "MAX_POOLED_SIZE", 0)
    monkeypatch.setattr(runner, "_compute_retry_size", retry := Mock(wraps=runner._compute_retry_size))
    detector.detect(image)
    first_count = retry.call_count
    detector.detect(image)
    assert retry.call_count == first_count > 0


@pytest.mark.parametrize(
    ("side", "threads", "is_single_call"), [(512, 1, True), (40, 4, True), (512, 4, False)]
)
def test_run_is_one_native_call_unless_threads_gain(monkeypatch, side, threads, is_single_call):
    calls, run_range = [], runner._BoundSteps.run_range
    monkeypatch.setattr(runner._BoundSteps, "run_range", lambda *args: calls.append(args) or run_range(*args))
    Detector("face", threads=threads).detect(generate_image(np.random.default_rng(0), side, side))
    assert (len(calls) == 1) == is_single_call
