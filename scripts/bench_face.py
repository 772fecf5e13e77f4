"""Measure the bundled face models' accuracy and speed on frontal faces, against OpenCV 4's best cascade.

Requires HAAR_DATA. Decoded images are timed sequentially, each on all cores.
"""

import argparse
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from rotation_recall import rotate_labelled_image
from tables import print_header, print_row

import haarcli
from haarcli import Detections
from haarcli.datasets import read_labels
from haarcli.detection.groups import ANY_WINDOW_COUNT, ViewGroup
from haarcli.evaluation import Curve, match
from haarcli.parallel import resolve_thread_count
from haarcli.pipeline import Pipeline, ScanLimits, convert_to_rows, create_box_records, create_request
from haarcli.pipeline.layout import BOX

DATA_DIRECTORY = Path(os.environ["HAAR_DATA"])
OPENCV_CASCADE = str(Path(cv2.data.haarcascades, "haarcascade_frontalface_alt2.xml"))
COPY_ANGLES = np.arange(-168, 180, 24.0)  # degrees; every face is within 12 of a copy
FALSE_POSITIVE_COUNTS = (10, 24, 50, math.inf)  # per dataset, at which recall is reported

type Detect = Callable[[np.ndarray], Detections]


def build_detections(boxes: np.ndarray, angles: np.ndarray, scores: np.ndarray) -> Detections:
    return Detections(boxes, angles, scores, np.ones(len(boxes), int), np.full(len(boxes), "face"))


def create_opencv_detector(min_neighbors: int) -> Detect:
    """The score of a box is the logarithm of its neighbour count."""
    classifier = cv2.CascadeClassifier(OPENCV_CASCADE)

    def detect_faces(image: np.ndarray) -> Detections:
        boxes, counts = classifier.detectMultiScale2(image, 1.1, min_neighbors)
        return build_detections(np.reshape(boxes, (-1, 4)), np.zeros(len(boxes)), np.log(counts))

    return detect_faces


def create_rotating_detector(detect_upright: Detect) -> Detect:
    """Run `detect_upright` on a copy at each of `COPY_ANGLES`, and merge the boxes with `Detector`'s NMS."""

    view = haarcli.load_model("face-haar").view  # it only selects the NMS, that of rotated tree windows
    pipeline = Pipeline([ViewGroup([view], COPY_ANGLES.tolist(), 0).create_merge_step(0)], boxes=BOX)
    request = create_request(ScanLimits(), [ANY_WINDOW_COUNT])

    def detect_at_angle(image: np.ndarray, index: int) -> np.ndarray:
        angle = COPY_ANGLES[index]
        rotated, _ = rotate_labelled_image(image, np.empty((0, 5)), -angle, cv2.INTER_LINEAR)
        detections = detect_upright(rotated)
        sizes, rotation = detections.boxes[:, 2:], cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2]
        centres = (detections.boxes[:, :2] + (sizes - rotated.shape[::-1]) / 2) @ rotation.T
        rows = np.column_stack(
            [np.rint(centres + (image.shape[::-1] - sizes) / 2), sizes, np.zeros(len(sizes))]
        )
        windows = create_box_records(rows, np.exp(detections.scores))
        windows["source"] = index
        return windows

    def detect_faces(image: np.ndarray) -> Detections:
        windows = np.concatenate([detect_at_angle(image, index) for index in range(len(COPY_ANGLES))])
        (boxes,) = pipeline.run_steps(image, request, inputs={"windows": windows})
        return build_detections(
            convert_to_rows(boxes)[:, :4].astype(np.int32), boxes["angle"], np.log(boxes["weight"])
        )

    return detect_faces


def benchmark_detector(dataset: str, title: str, detect: Detect) -> None:
    images = read_labels(DATA_DIRECTORY / dataset, crops=False)
    arrays = [image.load() for image in images]
    detect(arrays[0])
    start = time.perf_counter()
    results = [detect(pixels) for pixels in arrays]
    seconds = time.perf_counter() - start
    matches = [match(image.boxes, detections) for image, detections in zip(images, results, strict=True)]
    curve = Curve.of(matches)
    angle_errors = np.concatenate([image_matches.compute_angle_errors() for image_matches in matches])
    recalls = [
        f"{curve.recall_at_false(count):.1%}" if curve.objects else "" for count in FALSE_POSITIVE_COUNTS
    ]
    angle_error = f"{np.median(angle_errors):.1f}" if "rotated" in dataset else ""
    print_row(dataset, title, *recalls, str(curve.false[-1]), angle_error, f"{seconds:.2f}")


def benchmark_opencv() -> None:
    detect = create_opencv_detector(min_neighbors=1)
    benchmark_detector("cmu-upright", "`alt2` in OpenCV", detect)
    benchmark_detector(
        "cmu-rotated", "`alt2` in OpenCV on 15 rotated copies", create_rotating_detector(detect)
    )


def benchmark_model(name: str) -> None:
    detect, detect_all = (haarcli.Detector(name, min_score=score).detect for score in (None, -math.inf))
    for dataset in ("cmu-upright", "faces-validation"):
        benchmark_detector(dataset, f"`{name}`, no threshold", detect_all)
        benchmark_detector(dataset, f"`{name}`", detect)
    benchmark_detector("backgrounds-validation", f"`{name}`", detect)
    benchmark_detector("cmu-rotated", f"`{name}`, upright only", detect_all)
    for title, min_score in (("all angles, no threshold", -math.inf), ("all angles", None)):
        detector = haarcli.Detector(name, min_score=min_score, angles="all")
        benchmark_detector("cmu-rotated", f"`{name}`, {title}", detector.detect)
    benchmark_detector("cmu-rotated", f"`{name}` on 15 rotated copies", create_rotating_detector(detect_all))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=["face", "face-haar", "opencv"])
    options = parser.parse_args()
    cv2.setNumThreads(resolve_thread_count(None))
    recall_columns = "At 10 false", "At 24", "At 50", "In all"
    print_header(["Set", "Detector"], [*recall_columns, "False in all", "Angle error", "Seconds"])
    for name in options.detectors:
        if name == "opencv":
            benchmark_opencv()
        else:
            benchmark_model(name)


if __name__ == "__main__":
    main()
