"""Time detection with the models that `bench_objects.py` trained, beside a network, on one and two threads.

Requires HAAR_DATA. HAAR_YOLO is an .onnx file with a dynamic input size, and HAAR_ONNX_PYTHON a Python with
onnxruntime; without them, the network is skipped. Times are wall times for decoded test images at their own
size. The network gets each set's median image shape, with a longer side of 640 and of 416 pixels.
"""

import argparse
import math
import os
import timeit
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from bench_objects import DATA_DIRECTORY, load_or_measure, read_images, write_symbol_set
from processes import run_process
from tables import print_header, print_row

import haarcli

NETWORK = os.environ.get("HAAR_YOLO")
NETWORK_COMMAND = [os.environ.get("HAAR_ONNX_PYTHON"), Path(__file__).with_name("onnx_peer.py"), NETWORK]
NETWORK_SIDES = (640, 416)  # pixels; YOLOv5's default, and the size that the accuracy figures are from
NETWORK_STRIDE = 32  # pixels; each side of its input is a multiple of this
MAX_IMAGE_COUNT = 40
SYMBOL_SETS = ((1, False), (12, True), (12, False))  # the class count, and whether the classes look alike
SYMBOL_COUNT = 240  # in all classes together


def load_test_images(dataset: Path) -> list[np.ndarray]:
    images = read_images(dataset / "test")
    return [image.load(colour=True) for image in images[:: math.ceil(len(images) / MAX_IMAGE_COUNT)]]


def measure_milliseconds(model: Path, images: list[np.ndarray], threads: int) -> float:
    """Return the mean time per image, in the fastest of three runs."""
    detect = haarcli.Detector(model, threads=threads).detect
    return 1000 * min(timeit.repeat(lambda: [*map(detect, images)], number=1, repeat=3)) / len(images)


def measure_network_milliseconds(images: list[np.ndarray], side: int, threads: int) -> float:
    shape = np.median([sorted(image.shape[:2], reverse=True) for image in images], axis=0)
    size = np.ceil(shape / shape[0] * side / NETWORK_STRIDE).astype(int) * NETWORK_STRIDE
    return 1000 * float(run_process(*NETWORK_COMMAND, threads, *size).lines[0])


def benchmark_sets(datasets: list[Path], options: argparse.Namespace, threads: int) -> None:
    sides = NETWORK_SIDES if all(NETWORK_COMMAND) else ()
    peers = ["Baseline"] * bool(options.baseline) + [f"Network at {side}" for side in sides]
    print_header([f"ms an image, {threads} thread{'s' * (threads > 1)}"], ["haar", *peers])
    rows = []
    for dataset in datasets:
        load_or_measure(dataset, 0, options.output)
        images, models = load_test_images(dataset), [options.output / f"{dataset.name}-0.json"]
        if options.baseline:
            models.append(options.baseline / f"{dataset.name}.json")
        rows.append([measure_milliseconds(model, images, threads) for model in models])
        rows[-1] += [measure_network_milliseconds(images, side, threads) for side in sides]
        print_row(dataset.name, *rows[-1])
    print_row("Geometric mean", *map(geometric_mean, zip(*rows, strict=True)))


def benchmark_class_counts(output_directory: Path, thread_counts: list[int]) -> None:
    print_header(["Classes"], ["mAP", *(f"ms, threads: {threads}" for threads in thread_counts)])
    for class_count, is_similar in SYMBOL_SETS:
        dataset = output_directory / f"{'alike' if is_similar else 'unlike'}{class_count}"
        write_symbol_set(dataset / "train", class_count, SYMBOL_COUNT // class_count, 1, is_similar)
        write_symbol_set(dataset / "test", class_count, SYMBOL_COUNT // class_count // 2, 2, is_similar)
        average_precision = load_or_measure(dataset, 1, output_directory)[0]
        model, images = output_directory / f"{dataset.name}-1.json", load_test_images(dataset)
        times = (measure_milliseconds(model, images, threads) for threads in thread_counts)
        print_row(dataset.name, average_precision, *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", type=Path, help="directories with train/ and test/; default: all")
    parser.add_argument("--output", type=Path, default=Path("out/bench_objects"), help="of bench_objects.py")
    parser.add_argument("--baseline", type=Path, help="a directory with another model for each set: SET.json")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    datasets = options.sets or sorted(path.parent for path in DATA_DIRECTORY.glob("objects/*/train"))
    for threads in options.threads:
        benchmark_sets(datasets, options, threads)
    if not options.sets:
        benchmark_class_counts(options.output, options.threads)


if __name__ == "__main__":
    main()
