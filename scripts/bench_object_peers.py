"""Measure Haar features and dlib's HOG on the small labelled datasets, as peers of `bench_objects.py`.

Requires HAAR_DATA. HAAR_DLIB_PYTHON is a Python that has dlib; without it, that baseline is skipped. A
baseline is trained once for each class, and cached with its accuracy. Times are single-threaded CPU time.
"""

import argparse
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean

import numpy as np
from bench_objects import NO_THRESHOLD_FLAG, compute_curve, measure_milliseconds, read_images, run_detection
from processes import HAAR, run_process
from reference_job import CACHE_DIRECTORY
from tables import print_header, print_row

from haarcli.datasets import LabelledImage, class_names
from haarcli.geometry import compute_box_corners

DATA_DIRECTORY = Path(os.environ["HAAR_DATA"])
DLIB_PYTHON = os.environ.get("HAAR_DLIB_PYTHON")
DLIB_COMMAND = [DLIB_PYTHON, Path(__file__).with_name("dlib_peer.py")]
DEFAULT_SETS = ["bccd", "dlib-faces", "plates", "raccoons", "thermal-cars"]

type Images = Sequence[LabelledImage]
type Metrics = dict[str, float]  # CPU "seconds" of training, and the AP by value of --angles


def has_rotated_boxes(images: Images) -> bool:
    return any(image.boxes[:, 4].any() for image in images)


def cache_baseline(dataset: Path, name: str, train_model: Callable[[Path], Metrics]) -> tuple[Path, Metrics]:
    """Return a baseline's model path and metrics. The cache key includes the dataset's labels."""
    labels = b"".join((dataset / split / "truth.csv").read_bytes() for split in ("train", "test"))
    model = CACHE_DIRECTORY / "objects" / f"{dataset.name}-{hashlib.sha256(labels).hexdigest()[:8]}-{name}"
    metrics_path = model.with_suffix(".figures")
    if not metrics_path.exists():
        model.parent.mkdir(parents=True, exist_ok=True)
        metrics_path.write_text(json.dumps(train_model(model)))
    return model, json.loads(metrics_path.read_text())


def train_extended_baseline(dataset: Path, label: str) -> tuple[Path, Metrics]:
    def train_model(model: Path) -> Metrics:
        flags = "--label", label, "--features", "extended", "--threads", 1
        result = run_process(HAAR, "train", "--pos", dataset / "train", "-o", model, *flags, quiet=True)
        test_images, metrics = read_images(dataset / "test"), {"seconds": result.cpu_seconds}
        for angles in ("0", "all") if has_rotated_boxes(test_images) else ("0",):
            lines = run_detection(
                model, dataset / "test", NO_THRESHOLD_FLAG, "--angles", angles, "--threads", "1"
            )
            metrics[angles] = compute_curve(test_images, label, lines).average_precision()
        return metrics

    return cache_baseline(dataset, f"{label}-extended.json", train_model)


def run_dlib_detection(model: Path, images: Images) -> list[str]:
    return run_process(*DLIB_COMMAND, "detect", model, *(image.path for image in images)).lines


def compute_enclosing_boxes(boxes: np.ndarray) -> list[list[float]]:
    corners = compute_box_corners(boxes, boxes[:, 4])
    return np.hstack([corners.min(axis=1), np.ptp(corners, axis=1)]).tolist()


def train_dlib_baseline(dataset: Path, label: str) -> tuple[Path, Metrics]:
    def train_model(model: Path) -> Metrics:
        boxes_by_path = {
            str(image.path.absolute()): compute_enclosing_boxes(image.only(label).boxes)
            for image in read_images(dataset / "train")
        }
        (label_path := model.with_suffix(".boxes")).write_text(json.dumps(boxes_by_path))
        result = run_process(*DLIB_COMMAND, "train", label_path, model)
        test_images = read_images(dataset / "test")
        curve = compute_curve(test_images, label, run_dlib_detection(model, test_images))
        return {"seconds": result.cpu_seconds, "0": curve.average_precision()}

    return cache_baseline(dataset, f"{label}-dlib.svm", train_model)


def measure_baselines(dataset: Path, label: str) -> Iterator[tuple[str, float, float, float]]:
    """Yield each baseline's name, average precision, CPU seconds of training, and milliseconds per image."""
    images = read_images(dataset / "test")
    model, metrics = train_extended_baseline(dataset, label)
    yield "`--features extended`", metrics["0"], metrics["seconds"], measure_milliseconds(model, images)
    if "all" in metrics:
        name = "`--features extended`, `--angles all`"
        yield name, metrics["all"], metrics["seconds"], measure_milliseconds(model, images, angles="all")
    if DLIB_PYTHON:
        model, metrics = train_dlib_baseline(dataset, label)
        seconds = mean(json.loads(line)["seconds"] for line in run_dlib_detection(model, images))
        yield "dlib's HOG", metrics["0"], metrics["seconds"], 1000 * seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=DEFAULT_SETS, help="names of directories in objects/")
    print_header(["Set", "Class", "Peer"], ["AP", "Processor seconds to train", "ms"])
    for dataset in (DATA_DIRECTORY / "objects" / name for name in parser.parse_args().sets):
        for label in class_names(read_images(dataset / "train")):
            for name, average_precision, seconds, milliseconds in measure_baselines(dataset, label):
                print_row(dataset.name, label, name, 100 * average_precision, seconds, milliseconds)


if __name__ == "__main__":
    main()
