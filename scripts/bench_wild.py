"""Compare the bundled face model with YuNet on unconstrained images: accuracy, speed, and recall by subset.

Requires HAAR_WILD, whose `validation` directory has WIDER FACE images and a truth.csv with columns `level`
and `skin`, and YuNet's .onnx file in HAAR_YUNET. Run it under OpenCV 5, where YuNet is fastest.
If HAAR_WILD has a `masked-test` directory of VOC labels, recall on masked faces is also reported.
Decoded images are timed sequentially, alternating between the detectors.
"""

import argparse
import csv
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tables import print_header, print_row
lazy from matplotlib.figure import Figure

import haarcli
from haarcli.datasets import read_labels
from haarcli.evaluation import FALSE_POSITIVE, IGNORED, Curve, Matches
from haarcli.geometry import estimate_overlaps

LEVELS = ("easy", "medium", "hard")
EASY, MEDIUM, HARD = range(len(LEVELS))
MIN_IOU = 0.5  # of a true positive, as in WIDER FACE
MIN_SIZES = (None, 20, 28, 40, 56)  # pixels; haar's speed settings, in half-octave steps
YUNET_DOWNSCALE_FACTORS = (1, 1.41, 2, 2.83, 4)  # YuNet's speed settings, in the same steps
PLOT_TICKS = (2, 5, 10, 20, 50)  # milliseconds
HALF_PROFILE_OFFSET = 0.08  # fraction of a box's size; separates frontal from half-profile landmark offsets
PROFILE_OFFSET = 0.2  # the same, between half-profile and profile
MASKED_MIN_IOU = 0.3  # lower than MIN_IOU, since the masked dataset's boxes exclude the forehead
MASKED_MIN_HEIGHT = 20  # pixels; smaller faces would measure the effect of size rather than of the mask

type Detect = Callable[[np.ndarray], np.ndarray]  # returns rows of x, y, width, height and score


class FaceImage(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    levels: np.ndarray  # indices into LEVELS; HARD + 1 for a face that is always ignored
    skin_tones: np.ndarray


def read_images(directory: Path) -> list[FaceImage]:
    rows_by_image = defaultdict(list)
    for row in csv.DictReader((directory / "truth.csv").read_text().splitlines()):
        rows_by_image[row["image"]].append(row)
    return [
        FaceImage(
            cv2.imread(str(directory / name)),
            np.array([[*(float(row[key]) for key in "xywh"), 0] for row in rows]),
            np.array([(*LEVELS, "ignore").index(row["level"]) for row in rows]),
            np.array([row["skin"] for row in rows]),
        )
        for name, rows in rows_by_image.items()
    ]


def create_haar_detector(model: str, threads: int, min_size: int | None = None) -> Detect:
    detector = haarcli.Detector(model, min_score=-math.inf, threads=threads, min_size=min_size)

    def detect_faces(pixels: np.ndarray) -> np.ndarray:
        detections = detector.detect(pixels)
        return np.column_stack([detections.boxes, detections.scores])

    return detect_faces


def create_yunet_detector(downscale: float = 1) -> Detect:
    network = cv2.FaceDetectorYN.create(os.environ["HAAR_YUNET"], "", (320, 320), 0.05)

    def detect_faces(pixels: np.ndarray) -> np.ndarray:
        if downscale > 1:
            pixels = cv2.resize(
                pixels, None, fx=1 / downscale, fy=1 / downscale, interpolation=cv2.INTER_LINEAR
            )
        network.setInputSize(pixels.shape[1::-1])
        faces = network.detect(pixels)[1]
        return (
            np.empty((0, 5)) if faces is None else np.column_stack([faces[:, :4] * downscale, faces[:, -1]])
        )

    return detect_faces


def run_detectors(
    detectors: dict[str, Detect], images: list[FaceImage]
) -> dict[str, tuple[list[np.ndarray], float]]:
    """Return each detector's detections by image, and its milliseconds per image."""
    detections: dict[str, list[np.ndarray]] = defaultdict(list)
    seconds: dict[str, float] = defaultdict(float)
    for detect in detectors.values():
        detect(images[0].pixels)
    for image in images:
        for name, detect in detectors.items():
            start = time.perf_counter()
            detections[name].append(detect(image.pixels))
            seconds[name] += time.perf_counter() - start
    return {name: (detections[name], 1000 * seconds[name] / len(images)) for name in detectors}


def match_image(image: FaceImage, rows: np.ndarray, level: int) -> Matches:
    """Follow WIDER FACE's protocol: a detection of a face harder than `level` is ignored."""
    rows, is_evaluated = rows[np.argsort(-rows[:, 4], kind="stable")], image.levels <= level
    boxes = rows * (1, 1, 1, 1, 0)
    all_ious = estimate_overlaps(boxes, image.boxes)[0]
    matched = np.where((all_ious[:, ~is_evaluated] >= MIN_IOU).any(axis=1), IGNORED, FALSE_POSITIVE)
    ious = all_ious[:, is_evaluated]
    for index in np.flatnonzero((ious >= MIN_IOU).any(axis=1)):
        if ious[index].max() >= MIN_IOU:
            matched[index] = ious[index].argmax()
            ious[:, matched[index]] = 0
    return Matches(image.boxes[is_evaluated], boxes, rows[:, 4], matched)


def match_images(images: list[FaceImage], detections: list[np.ndarray], level: int) -> list[Matches]:
    return [match_image(image, rows, level) for image, rows in zip(images, detections, strict=True)]


def compute_average_precisions(images: list[FaceImage], detections: list[np.ndarray]) -> list[float]:
    """Return a percentage for each of `LEVELS`."""
    curves = (Curve.of(match_images(images, detections, level)) for level in (EASY, MEDIUM, HARD))
    return [100 * curve.average_precision() for curve in curves]


def sort_false_positive_scores(images: list[FaceImage], detections: list[np.ndarray]) -> np.ndarray:
    scores = [
        matches.scores[matches.matched == FALSE_POSITIVE]
        for matches in match_images(images, detections, HARD)
    ]
    return np.sort(np.concatenate(scores))


def measure_landmark_offsets(images: list[FaceImage]) -> np.ndarray:
    """Return a proxy for yaw: the horizontal offset of YuNet's landmarks from the box centre, over its size.

    There is a value for each evaluated face. It is NaN unless the face is easy and YuNet detects it.
    """
    network, offsets = cv2.FaceDetectorYN.create(os.environ["HAAR_YUNET"], "", (96, 96), 0.1), []

    def measure_offset(pixels: np.ndarray, box: np.ndarray) -> float:
        x, y, width, height, _ = box
        scale = 48 / math.sqrt(max(width * height, 1))
        matrix = np.array(
            [[scale, 0, 48 - scale * (x + width / 2)], [0, scale, 48 - scale * (y + height / 2)]]
        )
        faces = network.detect(cv2.warpAffine(pixels, matrix, (96, 96)))[1]
        if faces is None:
            return math.nan
        nearest = faces[np.abs(faces[:, :2] + faces[:, 2:4] / 2 - 48).sum(axis=1).argmin()]
        return abs(nearest[4:14:2].mean() / 48 - 1)

    for image in images:
        for box, level in zip(image.boxes, image.levels, strict=True):
            if level <= HARD:
                offsets.append(measure_offset(image.pixels, box) if level == EASY else math.nan)
    return np.array(offsets)


def format_recall(is_detected: np.ndarray) -> str:
    return f"{is_detected.mean():.1%} ({is_detected.sum()} of {len(is_detected)})"


def measure_masked_recall(directory: Path, detect: Detect, threshold: float) -> str:
    is_detected: list[bool] = []
    for image in read_labels(directory, label="with_mask"):
        rows = detect(image.load(colour=True))
        ious = estimate_overlaps(image.boxes, rows[rows[:, 4] >= threshold] * (1, 1, 1, 1, 0))[0]
        is_detected.extend((ious >= MASKED_MIN_IOU).any(axis=1)[image.boxes[:, 3] >= MASKED_MIN_HEIGHT])
    return format_recall(np.array(is_detected))


def compute_subset_recalls(
    images: list[FaceImage], offsets: np.ndarray, detections: list[np.ndarray], threshold: float
) -> dict[str, str]:
    reported = [matches.filter_by_score(threshold) for matches in match_images(images, detections, HARD)]
    is_detected = np.concatenate(
        [np.isin(range(len(matches.objects)), matches.matched) for matches in reported]
    )
    boxes, levels, skin_tones = (
        np.concatenate([getattr(image, name)[image.levels <= HARD] for image in images])
        for name in ("boxes", "levels", "skin_tones")
    )
    is_easy, sizes = levels == EASY, np.sqrt(boxes[:, 2] * boxes[:, 3])
    subsets = {
        "Easy, skin tones I to III": is_easy & np.isin(skin_tones, ["I", "II", "III"]),
        "Easy, skin tones IV to VI": is_easy & np.isin(skin_tones, ["IV", "V", "VI"]),
        "Easy, frontal": offsets < HALF_PROFILE_OFFSET,
        "Easy, half-profile": (offsets >= HALF_PROFILE_OFFSET) & (offsets < PROFILE_OFFSET),
        "Easy, profile": offsets >= PROFILE_OFFSET,
        "Under 16 pixels": sizes < 16,
        **{f"{size} to {2 * size} pixels": (size <= sizes) & (sizes < 2 * size) for size in (16, 32)},
        "From 64 pixels": sizes >= 64,
    }
    cells = {name: format_recall(is_detected[mask]) for name, mask in subsets.items()}
    return cells | {"False boxes an image": f"{Curve.of(reported).false[-1] / len(images):.2f}"}


def plot_curves(curves: dict[str, list[list[float]]], path: Path) -> None:
    """Each row of a curve has the AP at each of `LEVELS`, then the milliseconds per image."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for level, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        for name, rows in curves.items():
            axes.plot([row[-1] for row in rows], [row[level] for row in rows], marker="o", label=name)
        axes.set(xscale="log", xlabel="ms an image, one thread", title=f"AP, {LEVELS[level]}", ylim=(0, 100))
        axes.set_xticks(PLOT_TICKS, map(str, PLOT_TICKS))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def benchmark_speed_settings(model: str, images: list[FaceImage], plot_path: Path) -> None:
    cv2.setNumThreads(1)
    settings = {
        "haar": {f"--min-size {size}": create_haar_detector(model, 1, size) for size in MIN_SIZES},
        "YuNet": {
            f"downscaled by {factor}": create_yunet_detector(factor) for factor in YUNET_DOWNSCALE_FACTORS
        },
    }
    curves = defaultdict(list)
    print()
    for name, detectors in settings.items():
        for setting, (detections, milliseconds) in run_detectors(detectors, images).items():
            curves[name].append([*compute_average_precisions(images, detections), milliseconds])
            print_row(name, setting, *curves[name][-1])
    plot_curves(curves, plot_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="face")
    parser.add_argument("--plot", type=Path, help="plot AP against time, over the minimum face size")
    options = parser.parse_args()
    images = read_images(Path(os.environ["HAAR_WILD"], "validation"))
    print(f"OpenCV {cv2.__version__}")
    print_header(["Detector"], ["Threads", "Easy", "Medium", "Hard", "ms"])
    for threads in (1, 2):
        cv2.setNumThreads(threads)
        detectors = {"haar": create_haar_detector(options.model, threads), "YuNet": create_yunet_detector()}
        results = run_detectors(detectors, images)
        for name, (detections, milliseconds) in results.items():
            print_row(name, threads, *compute_average_precisions(images, detections), milliseconds)

    threshold = haarcli.Detector(options.model).min_scores()["face"]
    haar_scores, yunet_scores = (sort_false_positive_scores(images, results[name][0]) for name in results)
    thresholds = {
        "haar": threshold,
        "YuNet": yunet_scores[-max(1, np.count_nonzero(haar_scores >= threshold))],
    }
    offsets = measure_landmark_offsets(images)
    columns = [
        compute_subset_recalls(images, offsets, results[name][0], thresholds[name]) for name in results
    ]
    print_header(["Recall at haar's default threshold, and as many false boxes"], list(results))
    for subset in columns[0]:
        print_row(subset, *(column[subset] for column in columns))
    if (directory := Path(os.environ["HAAR_WILD"], "masked-test")).is_dir():
        cells = (measure_masked_recall(directory, detectors[name], thresholds[name]) for name in results)
        print_row(f"Masked, from {MASKED_MIN_HEIGHT} pixels", *cells)
    if options.plot:
        benchmark_speed_settings(options.model, images, options.plot)


if __name__ == "__main__":
    main()
