"""Threads, pickles and processes."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest

from haarcli import CascadeClassifier, Detector, save_model


@pytest.fixture
def images(demo_image):
    return [
        cv2.resize(demo_image[:260, 80:400], None, fx=scale, fy=scale) for scale in np.linspace(0.3, 1.1, 8)
    ]


def convert_to_records(results):
    return [detections.records() for detections in results]


@pytest.mark.parametrize("angles", [None, (0, 45)])
def test_detector_is_thread_safe(face, images, angles):
    expected = convert_to_records(map(Detector(face, angles=angles, threads=1).detect, images))
    assert all(expected)
    with ThreadPoolExecutor(8) as executor:
        assert (
            convert_to_records(executor.map(Detector(face, angles=angles, threads=3).detect, images * 2))
            == expected * 2
        )


def test_concurrent_calls_return_correct_labels(bundled, portrait):
    """NumPy releases the GIL while it repeats many strings."""
    detector = Detector(replace(bundled, label="a face seen from the front"), min_neighbors=0, threads=1)
    pipeline = detector._get_search(None).pipeline
    outputs = pipeline.run_steps(portrait, detector._get_search(None).get_request(detector.options))
    pipeline.run_steps = lambda *_: outputs  # so that the threads overlap in the code after the pipeline
    expected = detector.detect(portrait).labels
    assert expected.nbytes >= 1024  # for fewer, NumPy keeps the GIL
    with ThreadPoolExecutor(8) as executor:
        detections = executor.map(lambda _: detector.detect(portrait).labels.tolist(), range(4000))
        assert all(labels == expected.tolist() for labels in detections)


def test_classifier_is_thread_safe(hard_view, images):
    def detect_boxes(classifier, mapper):
        return [
            detections.tolist()
            for detections in mapper(lambda i: classifier.detectMultiScale(i, 1.1, 0), images * 2)
        ]

    with ThreadPoolExecutor(8) as executor:
        assert detect_boxes(CascadeClassifier(hard_view), executor.map) == detect_boxes(
            CascadeClassifier(hard_view), map
        )


def test_pickle_contains_model_and_options(face, portrait, tmp_path):
    save_model(face, tmp_path / "model.json")
    detector = Detector(tmp_path / "model.json", angles="0:30", min_size=(90, 90), min_neighbors=0)
    classifier = CascadeClassifier(tmp_path / "model.json")
    expected, boxes = detector.detect(portrait), classifier.detectMultiScale(portrait)
    (tmp_path / "model.json").unlink()
    detector, classifier, detections = pickle.loads(pickle.dumps((detector, classifier, expected)))
    assert detector.detect(portrait).records() == detections.records() == expected.records() != []
    assert classifier.detectMultiScale(portrait).tolist() == boxes.tolist()
    assert pickle.loads(pickle.dumps(CascadeClassifier())).empty()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def test_detector_works_in_child_process_after_threading(hard_view, images, method, request):
    if method == "spawn":
        request.getfixturevalue("cached_code")
    detector = Detector(hard_view, threads=2)
    expected = convert_to_records(map(detector.detect, images))
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as executor:
        assert convert_to_records(executor.map(detector.detect, images, timeout=120)) == expected


def list_imported_modules(code):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


def test_package_import_loads_no_large_dependency():
    assert not list_imported_modules("import haarcli") & {"cv2", "llvmlite", "numba", "numpy"}


def test_progress_bars_do_not_set_process_start_method(demo_path):
    code = f"""
import haarcli, multiprocessing, numpy, pathlib
from haarcli.datasets import LabelledImage
from haarcli.progress import show_stage_progress
image = LabelledImage(pathlib.Path({str(demo_path)!r}), "", numpy.array([[180.0, 60, 90, 110, 0]]))
haarcli.evaluate([image], "face")
with show_stage_progress(0, 1, True):
    multiprocessing.set_start_method("spawn")"""
    assert "multiprocessing.resource_tracker" not in list_imported_modules(code)


def test_star_import_does_not_load_compiler():
    assert not list_imported_modules("from haarcli import *") & {"llvmlite", "numba"}


@pytest.mark.usefixtures("cached_code")
def test_warm_process_does_not_import_numba(stock, demo_path):
    code = f"""
import cv2, haarcli
model, image = {str(stock("frontalface_alt"))!r}, cv2.imread({str(demo_path)!r})
assert len(haarcli.Detector(model).detect(image, angles=(0, 45)))
assert len(haarcli.CascadeClassifier(model).detectMultiScale(image))
"""
    list_imported_modules(code)
    assert not list_imported_modules(code) & {"numba", "numpy.random"}
