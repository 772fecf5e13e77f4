from dataclasses import replace

import cv2
import pytest

from haarcli import load_model
from haarcli.jit import BOUNDS_CHECKED
from haarcli.model import SOFT_TREE_SCAN_PARAMS, TreeView


@pytest.fixture(autouse=True)
def single_opencv_thread():
    """With several threads, the order of OpenCV's boxes varies."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(before)


@pytest.fixture(scope="session")
def soft(hard_view):
    """The same stages as one running sum, which must gain a margin on each."""
    thresholds = (hard_view.cascade.stage_thresholds + 1).cumsum() - 1
    return TreeView(
        replace(hard_view.cascade, cumulative=True, stage_thresholds=thresholds),
        hard_view.label,
        SOFT_TREE_SCAN_PARAMS,
    )


@pytest.fixture(scope="session")
def bundled():
    return load_model("face-haar").view


@pytest.fixture(scope="session", params=["hard_view", "soft", "bundled"])
def face(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cached_code():
    """For tests that detect in a new process."""
    if BOUNDS_CHECKED:
        pytest.skip("with bounds checks, every process compiles the scan anew")
