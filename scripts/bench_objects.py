"""Measure the accuracy and cost of `haar train` on small labelled datasets.

Requires HAAR_DATA, with `objects/*/train`, `objects/*/test` and the UIUC cars. Training time is the wall time
of a process on all cores. Detection time is single-threaded CPU time, excluding decoding. Models, detections
and figures are kept in the output directory, so an interrupted run resumes; delete it to measure again.
"""

import argparse
import json
import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import mean

import cv2
import numpy as np
from processes import HAAR, run_process
from tables import print_header, print_row

import haarcli
from haarcli.datasets import LabelledImage, class_names, read_backgrounds, read_labels
from haarcli.evaluation import ClassResult, Curve, Rule

DATA_DIRECTORY = Path(os.environ["HAAR_DATA"])
NO_THRESHOLD_FLAG = "--min-score=-1e9"
HELD_OUT_PATTERN = re.compile(r"\S+ +[\d,]+ +([\d.]+)%")  # a class's row in the report of `haar train`
RESIZE_FACTORS = (0.6, 4)  # of the test images; measured for the first seed
CLASS_COUNTS = (8, 80)

type Images = Sequence[LabelledImage]


def read_images(directory: Path) -> Images:
    return read_labels(directory, several=True, crops=False)


@lru_cache(1)  # each class reads the same lines
def parse_records(lines: tuple[str, ...]) -> dict[str, list[dict]]:
    return {Path(record["source"]).name: record["detections"] for record in map(json.loads, lines)}


def compute_curve(images: Images, label: str, lines: list[str], iou: float = 0.5) -> Curve:
    """Evaluate class `label` in a detector's JSON Lines output."""
    records = parse_records(tuple(lines))

    def parse_detections(image: LabelledImage) -> haarcli.Detections:
        boxes = [box for box in records[image.path.name] if box.get("label", label) == label]
        rows = np.reshape(
            [[box.get(key, 0) for key in (*"xywh", "angle", "score")] for box in boxes], (-1, 6)
        )
        return haarcli.Detections(
            rows[:, :4], rows[:, 4], rows[:, 5], np.ones(len(rows)), np.full(len(rows), label)
        )

    class_images = [image.only(label) for image in images]
    return ClassResult.from_detections(
        class_images, list(map(parse_detections, images)), Rule("iou", iou), -math.inf
    ).curve


def run_detection(model: Path, directory: Path, *flags: str) -> list[str]:
    return run_process(HAAR, "detect", directory, "-m", model, "--format", "json", *flags, quiet=True).lines


def measure_milliseconds(model: Path, images: Images, angles: str | None = None) -> float:
    """Return the CPU time per image at the default threshold, as the minimum of two runs."""
    detector = haarcli.Detector(model, threads=1, angles=angles)
    arrays = [image.load(colour=detector.needs_colour) for image in images]

    def measure_seconds() -> float:
        start = time.process_time()
        for pixels in arrays:
            detector.detect(pixels)
        return time.process_time() - start

    return 1000 * min(measure_seconds(), measure_seconds()) / len(arrays)


def compute_curves(images: Images, lines: list[str], iou: float = 0.5) -> list[Curve]:
    return [compute_curve(images, label, lines, iou) for label in class_names(images)]


def measure_resized_f1(model: Path, images: Images, factor: float) -> float:
    """Return the mean F1 at the default threshold, on `images` resized by `factor`."""
    detector, lines = haarcli.Detector(model), []
    for image in images:
        interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
        pixels = cv2.resize(image.load(colour=True), None, fx=factor, fy=factor, interpolation=interpolation)
        lines.append(json.dumps({"source": image.path.name, "detections": detector.detect(pixels).records()}))
    resized = [replace(image, boxes=image.boxes * (*[factor] * 4, 1)) for image in images]
    return mean(curve.f1[-1] for curve in compute_curves(resized, lines))


def measure_training(dataset: Path, seed: int, model: Path) -> list[float]:
    """Return a row of the first table."""
    result = run_process(HAAR, "train", "--pos", dataset / "train", "-o", model, "--seed", seed, quiet=True)
    model.with_suffix(".txt").write_text("".join(result.lines))
    held_out = [float(match[1]) for line in result.lines if (match := HELD_OUT_PATTERN.match(line))]
    images = read_images(dataset / "test")
    all_lines, default_lines = (
        run_detection(model, dataset / "test", *flags) for flags in ([NO_THRESHOLD_FLAG], [])
    )
    model.with_suffix(".all.jsonl").write_text("".join(all_lines))
    model.with_suffix(".default.jsonl").write_text("".join(default_lines))
    curves = compute_curves(images, all_lines)
    rates = (
        mean(curve.average_precision() for curve in curves),
        mean(curve.average_precision() for curve in compute_curves(images, all_lines, 0.75)),
        mean(held_out) / 100,
        mean(curve.f1.max() for curve in curves),
        mean(curve.f1[-1] for curve in compute_curves(images, default_lines)),
        *(measure_resized_f1(model, images, factor) if seed == 0 else math.nan for factor in RESIZE_FACTORS),
    )
    costs = result.seconds, result.megabytes, measure_milliseconds(model, images), model.stat().st_size / 1000
    return [*(100 * rate for rate in rates), *costs]


def load_or_measure(dataset: Path, seed: int, output_directory: Path) -> list[float]:
    path = output_directory / f"{dataset.name}-{seed}.figures"
    if not path.exists():
        path.write_text(json.dumps(measure_training(dataset, seed, path.with_suffix(".json"))))
    return json.loads(path.read_text())


def measure_cars(seed: int, model: Path) -> list[float]:
    sources = "--pos", DATA_DIRECTORY / "cars-train" / "pos", "--neg", DATA_DIRECTORY / "cars-train" / "neg"
    result = run_process(HAAR, "train", *sources, "-o", model, "--seed", seed, quiet=True)
    curve = haarcli.evaluate(DATA_DIRECTORY / "cars-test", model, match="uiuc").curve
    return [100 * curve.recall_at_equal_error(), result.seconds, result.megabytes]


def write_symbol_set(
    directory: Path, class_count: int, objects_per_class: int, seed: int, is_similar: bool = False
) -> None:
    """Paste a random 5x5 colour pattern for each class on backgrounds, four to an image.

    If `is_similar`, the patterns differ only in their central cell.
    """
    patterns = np.random.default_rng(0).integers(256, size=(class_count, 5, 5, 3), dtype=np.uint8)
    if is_similar:
        patterns = np.where((np.arange(25) == 12).reshape(5, 5, 1), patterns, patterns[0])
    rng, backgrounds = np.random.default_rng(seed), read_backgrounds(DATA_DIRECTORY / "backgrounds")
    directory.mkdir(parents=True, exist_ok=True)
    rows = ["image,x,y,w,h,label"]
    for number, classes in enumerate(
        rng.permutation(class_count * objects_per_class).reshape(-1, 4) % class_count
    ):
        pixels = cv2.resize(haarcli.read_image(backgrounds[rng.integers(len(backgrounds))]), (480, 360))
        for position, index in enumerate(classes):
            side = rng.integers(40, 100)
            x, y = rng.integers((240 - side, 180 - side)) + np.multiply(divmod(position, 2), (240, 180))
            pixels[y : y + side, x : x + side] = cv2.resize(patterns[index], (side, side))
            rows.append(f"{number}.jpg,{x},{y},{side},{side},symbol{index}")
        cv2.imwrite(directory / f"{number}.jpg", pixels)
    (directory / "truth.csv").write_text("\n".join(rows))


def measure_class_count(class_count: int, output_directory: Path) -> list[float]:
    dataset = output_directory / f"symbols{class_count}"
    write_symbol_set(dataset / "train", class_count, 20, 1)
    write_symbol_set(dataset / "test", class_count, 5, 2)
    figures = load_or_measure(dataset, 1, output_directory)
    return [figures[0], *figures[-4:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", type=Path, help="directories with train/ and test/; default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("out/bench_objects"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    datasets = options.sets or sorted(path.parent for path in DATA_DIRECTORY.glob("objects/*/train"))
    cost_columns = ["Seconds", "Peak MB", "ms an image", "Model kB"]
    accuracy_columns = ["mAP", "At IoU 0.75", "Held out", "Best F1", "F1"]
    print_header(["Set"], accuracy_columns + [f"F1 at {factor}x" for factor in RESIZE_FACTORS] + cost_columns)
    for dataset in datasets:
        runs = [load_or_measure(dataset, seed, options.output) for seed in range(options.seeds)]
        print_row(dataset.name, *np.nanmean(runs, axis=0))
    if not options.sets:
        print_header(["Classes"], ["mAP", *cost_columns])
        for class_count in CLASS_COUNTS:
            print_row(class_count, *measure_class_count(class_count, options.output))
        print_header(["Set"], ["Recall at equal error", "Seconds", "Peak MB"])
        runs = [measure_cars(seed, options.output / "cars.json") for seed in range(options.seeds)]
        print_row("cars-test", *np.mean(runs, axis=0))


if __name__ == "__main__":
    main()
