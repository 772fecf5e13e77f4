"""Time detection against OpenCV 4's `detectMultiScale`, at equal thread counts and default settings.

With `--also haswell`, a second process times haar compiled for that CPU, alternating with the first.
Also measures loading, linearity, grouping, peak memory and the first run's compile time. The inputs are
mosaics of the images in HAAR_DATA, or else of the demo image. Peak memory requires Linux.
"""

import argparse
import csv
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import chain, cycle
from pathlib import Path

import cv2
import numpy as np
from tables import print_header, print_row

import haarcli
from haarcli.geometry import group_rectangles
from haarcli.jit.target import get_target_cpu
from haarcli.media import list_images, read_image
from haarcli.model import TreeCascade
from haarcli.model.io import list_search_directories

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
DATA_DIRECTORY = os.environ.get("HAAR_DATA")
SIZES = {  # width, height, and the number of distinct images that are timed
    "64x64": (64, 64, 100),
    "320x240": (320, 240, 8),
    "VGA": (640, 480, 3),
    "1080p": (1920, 1080, 1),
    "12MP": (4000, 3000, 1),
}
CASCADE_TYPES = ("stumps", "trees or tilted", "LBP")
PARTS = ("speed", "loading", "linearity", "grouping", "memory", "compile")
MOSAIC_ROW_HEIGHT = 360  # pixels; low enough that most source images need no upscaling
MIN_TIMING_SECONDS = 0.2  # shorter measurements are repeated, to reduce noise
LOAD_REPEAT_COUNT = 15  # a load takes milliseconds, so its median needs many samples
MAX_OPENCV_GROUPING_COUNT = 10_000  # windows; OpenCV's grouping takes quadratic time

MEMORY_PROBE = """
import re, sys, numpy as np, haarcli
def read_megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
image, baseline = np.load(sys.argv[1]), read_megabytes("VmRSS")
haarcli.Detector(sys.argv[2], scale_factor=1.05).detect(image)
print(f"{read_megabytes('VmHWM') - baseline:.0f}")
"""


def generate_source_images() -> Iterator[np.ndarray]:
    """Return an infinite iterator that alternates images of people and backgrounds."""
    if not DATA_DIRECTORY:
        image = read_image(DEMO_IMAGE, gray=True)
        return cycle([image, image[:, ::-1], image[50:450]])

    def cycle_images(name: str) -> Iterator[np.ndarray]:
        paths = list_images(Path(DATA_DIRECTORY, name))
        random.Random(0).shuffle(paths)
        images = (read_image(path, gray=True) for path in cycle(paths))
        return (image for image in images if len(image) >= MOSAIC_ROW_HEIGHT)

    return chain.from_iterable(zip(cycle_images("faces-photos"), cycle_images("backgrounds"), strict=False))


def build_mosaic(width: int, height: int, images: Iterator[np.ndarray]) -> np.ndarray:
    """Tile `images`, each downscaled to the row height. None is upscaled: smooth images scan faster."""
    row_height = min(height, MOSAIC_ROW_HEIGHT)
    rows: list[np.ndarray] = []
    while len(rows) * row_height < height:
        row = np.empty((row_height, 0), np.uint8)
        while row.shape[1] < width:
            image = next(images)
            size = image.shape[1] * row_height // len(image), row_height
            row = np.hstack([row, cv2.resize(image, size, interpolation=cv2.INTER_AREA)])
        rows.append(row[:, :width])
    return np.vstack(rows)[:height]


def generate_face_crops(side: int) -> Iterator[np.ndarray]:
    """Yield crops of different faces or, without HAAR_DATA, jittered crops of the demo image's face."""
    if DATA_DIRECTORY:
        directory = Path(DATA_DIRECTORY, "faces-photos")
        with open(directory / "truth.csv", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["w"]]
        faces = [(directory / row["image"], *(int(row[key]) for key in "xyw")) for row in rows]
    else:
        boxes = np.random.default_rng(0).integers((162, 51, 80), (192, 81, 110), (500, 3))
        faces = [(DEMO_IMAGE, *box) for box in boxes]
    for path, x, y, size in cycle(faces):
        if size >= side and min(x, y) >= 0:
            face = read_image(path, gray=True)[y : y + size, x : x + size]
            yield cv2.resize(face, (side, side), interpolation=cv2.INTER_AREA)


@cache
def build_images(size: str) -> list[np.ndarray]:
    """Return the inputs for a key of `SIZES`."""
    width, height, count = SIZES[size]
    images = generate_face_crops(width) if size == "64x64" else generate_source_images()
    return [next(images) if size == "64x64" else build_mosaic(width, height, images) for _ in range(count)]


def measure_seconds(detect: Callable[[np.ndarray], object], images: list[np.ndarray]) -> float:
    """Return the median wall time per image, after a warm-up call on a small crop."""
    detect(np.ascontiguousarray(images[0][:200, :200]))
    times: list[float] = []
    while sum(times) < MIN_TIMING_SECONDS:
        start = time.perf_counter()
        for image in images:
            detect(image)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(images)


def classify_cascade(cascade: TreeCascade) -> str:
    """Return an item of `CASCADE_TYPES`."""
    if cascade.is_lbp:
        return "LBP"
    has_only_stumps = len(cascade.trees) == len(cascade.trees.features)
    return "stumps" if has_only_stumps and not cascade.features.rects[:, 0].any() else "trees or tilted"


def print_section(title: str, text_column: str, number_columns: Sequence[str]) -> None:
    print(f"\n### {title}")
    print_header([text_column], number_columns)


def measure_haar_seconds(path: Path, size: str, threads: int) -> float:
    cv2.setNumThreads(threads)
    detect = haarcli.CascadeClassifier(path).detectMultiScale
    detect(build_images(size)[0])  # compiles the kernels, and plans the scan for this size
    return measure_seconds(detect, build_images(size))


def set_target_cpu(name: str) -> None:
    os.environ["NUMBA_CPU_NAME"] = name


def benchmark_speed(
    paths: dict[str, Path], sizes: list[str], threads: int, executors: dict[str, ProcessPoolExecutor]
) -> None:
    """`executors` has a process for each additional target CPU."""
    cv2.setNumThreads(threads)
    targets = " / ".join([get_target_cpu()[0], *executors])
    title = f"Speed-up over OpenCV on {threads} thread{'s' * (threads > 1)}: {targets}"
    print_section(title, "Cascade", sizes)
    # By cascade type and size: a row for each cascade, with a column for each target.
    speedups: dict[tuple[str, str], list[list[float]]] = defaultdict(list)

    def format_means(cascade_types: Sequence[str], selected_sizes: Sequence[str]) -> str:
        rows = [row for name in cascade_types for size in selected_sizes for row in speedups[name, size]]
        return " / ".join(f"{statistics.geometric_mean(column):.1f}" for column in zip(*rows, strict=True))

    for name, path in paths.items():
        cascade, reference = haarcli.load_model(path).view.cascade, cv2.CascadeClassifier(str(path))
        cells = []
        for size in sizes:
            reference_seconds = measure_seconds(reference.detectMultiScale, build_images(size))
            times = [measure_haar_seconds(path, size, threads)]
            for executor in executors.values():
                times.append(executor.submit(measure_haar_seconds, path, size, threads).result())
            if cascade.width > SIZES[size][0] or cascade.height > SIZES[size][1]:
                cells.append(f"No window fits: {1e6 * times[0]:.2f} µs, OpenCV {1e6 * reference_seconds:.2f}")
                continue
            ratios = [reference_seconds / seconds for seconds in times]
            speedups[classify_cascade(cascade), size].append(ratios)
            cells.append(" / ".join(f"{ratio:.2f}"[:4] for ratio in ratios))
        print_row(name, *cells)
    for name in CASCADE_TYPES:
        print_row(f"**{name}, geometric mean**", *(format_means([name], [size]) for size in sizes))
    print_row("**All**", *(format_means(CASCADE_TYPES, [size]) for size in sizes))
    print()
    for name in CASCADE_TYPES:
        print(
            f"- {name}, from 320x240 up: {format_means([name], [size for size in sizes if size != '64x64'])}"
        )


def benchmark_loading(paths: dict[str, Path], directory: Path) -> None:
    """Appended newlines make each first load miss haar's model cache. The file is in the page cache."""
    print_section("`CascadeClassifier(path)`, in ms", "Cascade", ["First", "Again", "OpenCV"])
    constructors = haarcli.CascadeClassifier, haarcli.CascadeClassifier, cv2.CascadeClassifier
    for name, path in paths.items():
        times = []
        for newline_count in range(LOAD_REPEAT_COUNT):
            (copy := directory / path.name).write_bytes(path.read_bytes() + b"\n" * newline_count)
            times.append([timeit.timeit(partial(load, str(copy)), number=1) for load in constructors])
        print_row(name, *(f"{1000 * seconds:.2f}" for seconds in np.median(times, axis=0)))


def benchmark_linearity(model: str) -> None:
    """The inputs repeat the same tile, so that only the pixel count changes."""
    print_section(f"Linearity: {model}, one thread", "Image", ["Megapixels", "ms", "ms a megapixel"])
    detect = haarcli.Detector(model, threads=1).detect
    tile = build_mosaic(1000, 750, generate_source_images())
    for repeat_count in (1, 2, 4, 6):
        image = np.tile(tile, (repeat_count, repeat_count))
        milliseconds, megapixels = 1000 * measure_seconds(detect, [image]), image.size / 1e6
        size = f"{image.shape[1]}x{len(image)}"
        print_row(size, f"{megapixels:.2f}", f"{milliseconds:.0f}", milliseconds / megapixels)


def benchmark_grouping() -> None:
    print_section("Grouping random raw windows in 1080p", "Windows", ["haar, ms", "OpenCV, ms"])
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        scales = 1.1 ** np.minimum(rng.geometric(1 - 1.1**-2, count) - 1, 35)[:, None]  # as in a pyramid
        origins = (rng.random((count, 2)) * ((1920, 1080) / scales - 24)) // 2 * 2
        windows = np.rint(np.hstack([origins, np.full((count, 2), 24)]) * scales).astype(np.int32)
        seconds = measure_seconds(partial(group_rectangles, min_neighbors=3), [windows])
        opencv_cell = "not run"
        if count <= MAX_OPENCV_GROUPING_COUNT:
            opencv_cell = (
                f"{1000 * measure_seconds(lambda boxes: cv2.groupRectangles(boxes, 3), [windows]):.0f}"
            )
        print_row(count, 1000 * seconds, opencv_cell)


def benchmark_memory(model: str, directory: Path) -> None:
    np.save(directory / "large.npy", build_mosaic(6000, 4000, generate_source_images()))
    command = [sys.executable, "-c", MEMORY_PROBE, str(directory / "large.npy"), model]
    subprocess.check_output(command)  # fills the kernel cache
    peak = subprocess.check_output(command, text=True).strip()
    print(f"\nPeak memory above a decoded 24 MP image, at scale factor 1.05, imports included: {peak} MB")


def benchmark_compilation(model: str, cache_directory: Path) -> None:
    command, times = [sys.executable, "-m", "haarcli", "detect", "-m", model, str(DEMO_IMAGE)], []
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    print(f"\n`haar detect -m {model}` on the demo image: {times[0]:.1f} s at first, then {times[1]:.2f} s")


def main() -> None:
    installed = {
        re.sub("^haarcascade_|cascade", "", path.stem): path
        for directory in reversed(list_search_directories())
        for path in sorted(directory.glob("*cascade_*.xml"))
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cascades", nargs="+", choices=installed, metavar="NAME", help="%(choices)s")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="frontalface_alt", help="for linearity, memory and compile")
    parser.add_argument("--also", nargs="+", default=[], metavar="CPU", help="LLVM CPU names")
    options = parser.parse_args()
    source = "public images" if DATA_DIRECTORY else "the demo image"
    print(f"OpenCV {cv2.__version__}, processor {get_target_cpu()[0]}, mosaics of {source}.")
    paths = {name: installed[name] for name in options.cascades or installed}
    context = multiprocessing.get_context("spawn")
    executors = {name: ProcessPoolExecutor(1, context, set_target_cpu, (name,)) for name in options.also}
    for threads in options.threads if "speed" in options.parts else ():
        benchmark_speed(paths, options.sizes, threads, executors)
    with tempfile.TemporaryDirectory() as directory:
        for part, run_benchmark in (
            ("loading", partial(benchmark_loading, paths, Path(directory))),
            ("linearity", partial(benchmark_linearity, options.model)),
            ("grouping", benchmark_grouping),
            ("memory", partial(benchmark_memory, options.model, Path(directory))),
            ("compile", partial(benchmark_compilation, options.model, Path(directory, "model"))),
            ("compile", partial(benchmark_compilation, "face", Path(directory, "face"))),
        ):
            if part in options.parts:
                run_benchmark()


if __name__ == "__main__":
    main()
