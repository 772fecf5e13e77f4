"""Compare `haarcli.CascadeClassifier` with OpenCV 4's: boxes, their order, counts, levels and weights.

Runs every installed cascade and, with HAAR_DATA, every third-party cascade that OpenCV loads. The inputs are
images, tiny crops, and black-and-white stripes and checkerboards, with random scale factors, neighbour counts
and size limits. Generated cascades also test the overflow limits of 16-bit integral images.
The exit status is 1 if any result differs.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tables import print_header, print_row

import haarcli
from haarcli.media import list_images, read_image
from haarcli.model import HaarFeatures, LbpFeatures, TreeCascade, Trees
from haarcli.model.io import list_search_directories

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
DATASETS = ("faces-photos", "cmu-upright", "backgrounds", "cars-test")
WEIGHT_TOLERANCE = 1e-4  # absolute; allows for the rounding of float32 sums
MAX_GROUPED_COUNT = 10_000  # windows; OpenCV's grouping takes quadratic time
# Column count, row count, the cells that are added to a full rectangle of weight -1, and their weight.
PROTOTYPES = ((2, 1, [(1, 0)], 2), (1, 2, [(0, 0)], 2), (3, 1, [(1, 0)], 3), (2, 2, [(0, 0), (1, 1)], 2))
# Window side and maximum LBP cell side, in pixels; 0 selects Haar features.
# The sum of a 16x16 cell fits in 16 bits, and that of a 17x17 cell does not.
OVERFLOW_CASCADES = ((24, 0), (32, 0), (40, 0), (48, 0), (72, 0), (48, 16), (54, 17))
RAW_COLUMNS = ("Raw windows", "Windows that differ")
GROUPED_COLUMNS = ("Grouped boxes", "Boxes that differ")
COLUMNS = ("Cases", *RAW_COLUMNS, *GROUPED_COLUMNS)

type Parameters = dict[str, Any]  # keyword arguments of `detectMultiScale`


def load_reference(path: Path) -> Any:
    """Return OpenCV's classifier, or None if it rejects the file."""
    try:
        reference = cv2.CascadeClassifier(str(path))
    except cv2.error, SystemError:
        return None
    return None if reference.empty() else reference


def generate_binary_pattern(rng: np.random.Generator, window_size: tuple[int, int]) -> np.ndarray:
    """Return binary stripes or a checkerboard, upright or at 45 degrees, with optional impulse noise."""
    y, x = np.mgrid[: 3 * window_size[1], : 4 * window_size[0]]
    x, y = (x + y, x - y) if rng.random() < 0.3 else (x, y)
    periods = [max(1, side // rng.choice([1, 2, 3, 4, 6]) + rng.integers(-1, 2)) for side in window_size]
    x_weight, y_weight = ((1, 0), (0, 1), (1, 1))[rng.integers(3)]
    is_white = (x_weight * (x // periods[0]) + y_weight * (y // periods[1])) % rng.integers(2, 4) > 0
    return np.where(is_white ^ (rng.random(x.shape) < rng.choice([0, 0.01])), 255, 0).astype(np.uint8)


def generate_overflow_feature(rng: np.random.Generator, side: int) -> tuple[list[tuple[int, ...]], list[int]]:
    """Return the rectangles and weights of a feature with a positive area near 128, 257 or 600 pixels.

    At the first two, signed and unsigned 16-bit sums overflow.
    """
    column_count, row_count, cells, weight = PROTOTYPES[rng.integers(len(PROTOTYPES))]
    while True:
        tilted, width = int(rng.random() < 0.25), rng.integers(1, side // column_count + 1)
        area_per_row = (1 + tilted) * width * (weight - 1) * len(cells)
        height = max(1, rng.choice([128, 128, 257, 600]) // area_per_row + rng.integers(2))
        full_width, full_height = column_count * width, row_count * height
        extent = (full_width + full_height,) * 2 if tilted else (full_width, full_height)
        if max(extent) <= side:
            break
    x, y = rng.integers(side - extent[0] + 1) + tilted * full_height, rng.integers(side - extent[1] + 1)
    origins = [(x + i * width - tilted * j * height, y + j * height + tilted * i * width) for i, j in cells]
    rects = [
        (tilted, x, y, full_width, full_height),
        *((tilted, *origin, width, height) for origin in origins),
    ]
    return rects, [-1] + [weight] * len(cells)


def write_overflow_cascades(directory: Path, rng: np.random.Generator) -> Iterator[Path]:
    """Each cascade has six stages of five random stumps."""
    for index, (side, cell_side) in enumerate(OVERFLOW_CASCADES):
        if cell_side:
            sizes = rng.integers(cell_side - 5, cell_side + 1, (30, 2))
            sizes[0] = cell_side
            features: Any = LbpFeatures(np.hstack([rng.integers(side - 3 * sizes + 1), sizes]))
            splits = rng.integers(-(2**31), 2**31, (30, 8))
        else:
            rects, weights = zip(*(generate_overflow_feature(rng, side) for _ in range(30)), strict=True)
            features = HaarFeatures(np.cumsum([0, *map(len, rects)]), np.vstack(rects), np.hstack(weights))
            splits = rng.normal(0, 100 / side**2, 30)
        trees = Trees(range(31), range(30), [(0, -1)] * 30, splits, rng.normal(size=60))
        thresholds = trees.leaf_values.reshape(6, -1).sum(axis=1) / 2 - 0.5
        path = directory / f"limits_{index}_{'lbp' if cell_side else 'haar'}_{side}.xml"
        haarcli.save_model(TreeCascade(side, side, features, trees, range(0, 31, 5), thresholds), path)
        yield path


def sample_parameters(
    rng: np.random.Generator, window_size: tuple[int, int], factors: list[float]
) -> Parameters:
    """The size limits are independent, so `minSize` may exceed `maxSize`."""
    parameters: Parameters = {"scaleFactor": rng.choice(factors), "minNeighbors": int(rng.integers(1, 6))}
    for name, max_scale in (("minSize", 3), ("maxSize", 6)):
        if rng.random() < 0.3:
            parameters[name] = tuple(int(side * rng.uniform(0, max_scale)) for side in window_size)
    return parameters


def generate_cases(
    datasets: list[list[Path]],
    window_size: tuple[int, int],
    options: argparse.Namespace,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, Parameters]]:
    for index in range(options.photos):
        paths = datasets[index % len(datasets)]
        image = read_image(paths[rng.integers(len(paths))], gray=index % 3 > 0)
        yield image, sample_parameters(rng, window_size, [1.05, 1.1, 1.1, 1.2, 1.3, 1.5, 2.0])
        yield generate_binary_pattern(rng, window_size), sample_parameters(rng, window_size, [1.1, 1.3, 2.0])
        for _ in range(options.crops):
            width, height = (side + rng.integers(-1, rng.choice([4, 70])) for side in window_size)
            scale = rng.uniform(0.2, 1)
            resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            margins = np.subtract(resized.shape[:2], (height, width))
            top, left = (rng.integers(max(1, margin)) for margin in margins)
            crop = resized[top : top + height, left : left + width]
            yield crop, sample_parameters(rng, window_size, [1.01, 1.03, 1.1, 1.25, 2.0, 3.0])


def run_classifier(
    classifier: Any, image: np.ndarray, parameters: Parameters, with_weights: bool
) -> np.ndarray:
    """Return rows of x, y, width, height, neighbour count or level, and weight."""
    tables = []
    if parameters["minNeighbors"] or not with_weights:
        boxes, counts = classifier.detectMultiScale2(image, **parameters)
        tables.append(np.column_stack([np.reshape(boxes, (-1, 4)), counts, np.zeros(len(boxes))]))
    if with_weights:
        boxes, levels, weights = classifier.detectMultiScale3(image, outputRejectLevels=True, **parameters)
        tables.append(np.column_stack([np.reshape(boxes, (-1, 4)), levels, weights]))
    return np.concatenate(tables)


def count_different_rows(actual: np.ndarray, expected: np.ndarray) -> int:
    """Rows are compared by index, so all rows after a missing row differ."""
    count = min(len(actual), len(expected))
    is_equal = (np.abs(actual[:count] - expected[:count]) <= WEIGHT_TOLERANCE).all(axis=1)
    return max(len(actual), len(expected)) - int(is_equal.sum())


def compare_cascade(
    path: Path, reference: Any, datasets: list[list[Path]], options: argparse.Namespace
) -> Counter[str]:
    """Return a count for each of `COLUMNS`."""
    cascade = haarcli.load_model(path).view.cascade
    classifier, counts = haarcli.CascadeClassifier(cascade), Counter[str]()
    # With a single stage, OpenCV's detectMultiScale3 reports low-contrast windows as detections.
    with_weights = cascade.stage_count > 1
    rng = np.random.default_rng([options.seed, *path.name.encode()])
    for image, sampled in generate_cases(datasets, (cascade.width, cascade.height), options, rng):
        counts["Cases"] += 1
        for parameters, total_column, difference_column in (
            (sampled | {"minNeighbors": 0}, *RAW_COLUMNS),
            (sampled, *GROUPED_COLUMNS),
        ):
            actual = run_classifier(classifier, image, parameters, with_weights)
            expected = run_classifier(reference, image, parameters, with_weights)
            counts[total_column] += len(expected) // (2 if with_weights and parameters["minNeighbors"] else 1)
            if difference_count := count_different_rows(actual, expected):
                counts[difference_column] += difference_count
                print(
                    f"{path.name} differs on an image of shape {image.shape} with {parameters}",
                    file=sys.stderr,
                )
            if len(expected) > MAX_GROUPED_COUNT:
                break
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=12, help="image count for each cascade")
    parser.add_argument("--crops", type=int, default=12, help="crop count for each image")
    parser.add_argument("--only", default="", help="only cascades whose file name contains this")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cv2.setNumThreads(1)  # with more threads, the order of OpenCV's boxes varies
    directories, datasets = list_search_directories(), [[DEMO_IMAGE]]
    if data_directory := os.environ.get("HAAR_DATA"):
        directories.append(Path(data_directory, "third-party", "cascades"))
        datasets = [list_images(Path(data_directory, name)) for name in DATASETS]

    print_header(["Cascade"], COLUMNS)
    totals, rejected_names = Counter[str](), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = [path for directory in directories for path in sorted(directory.glob("*.xml"))]
        files += write_overflow_cascades(Path(temporary_directory), np.random.default_rng(options.seed))
        paths = {path.name: path for path in files if options.only in path.name}
        for name, path in paths.items():
            if reference := load_reference(path):
                counts = compare_cascade(path, reference, datasets, options)
                print_row(path.stem, *(counts[column] for column in COLUMNS))
                totals.update(counts)
            else:
                rejected_names.append(name)
    print_row(f"All {len(paths) - len(rejected_names)}", *(totals[column] for column in COLUMNS))
    print(f"\nOpenCV {cv2.__version__}. Files that it does not load: {', '.join(rejected_names) or 'none'}.")
    if not totals["Raw windows"]:
        raise SystemExit("no window was compared")
    return int(totals["Windows that differ"] + totals["Boxes that differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
