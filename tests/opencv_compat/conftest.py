import cv2
import pytest


@pytest.fixture(autouse=True)
def single_opencv_thread():
    """With more threads, the order of OpenCV's boxes varies."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(thread_count)
