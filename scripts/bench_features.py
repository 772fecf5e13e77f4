"""Compare the speed of `haarcli.features` with that of OpenCV and scikit-image, on one thread.

Usage: python scripts/bench_features.py [--patches 200] [--repeat 3]

It needs scikit-image and no data sets. The functions of a row are called in turn, and each one's minimum
time is reported, since load only adds to it. The exit status is 1 if a ratio is below its target.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from skimage.feature import haar_like_feature, haar_like_feature_coord
from skimage.transform import integral_image
from tables import print_header, print_row

from haarcli.features import compute_haar_features, compute_integral_image, enumerate_haar_features

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
IMAGE_SIZES = {"VGA": ((640, 480), 300), "12 MP": ((4000, 3000), 10)}  # with the calls for each `--repeat`
WINDOW_SIDE = 24
MIN_INTEGRAL_RATIO = 1  # to `cv2.integral`
MIN_FEATURE_RATIO = 100  # to `haar_like_feature`


def measure_milliseconds(functions: list[Callable[[], object]], repeat_count: int) -> list[float]:
    best = [math.inf] * len(functions)
    for _ in range(repeat_count):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return best


def compare_integral_images(source: np.ndarray, repeat_count: int) -> bool:
    """Print the times, and return whether the target is met."""
    print_header(["Image"], ["`cv2.integral`", "0°", "Ratio", "26.5°", "45°", "63.5°", "0°, squared"])
    ratios = []
    for name, (size, call_count) in IMAGE_SIZES.items():
        image = cv2.resize(source, size)
        integrate = partial(compute_integral_image, image)
        peer, ours = measure_milliseconds(
            [partial(cv2.integral, image), integrate], call_count * repeat_count
        )
        variants = [
            *(partial(integrate, angle) for angle in (26.5, 45, 63.5)),
            partial(integrate, squared=True),
        ]
        others = [f"{value:.3g} ms" for value in measure_milliseconds(variants, call_count)]
        ratios.append(peer / ours)
        print_row(name, f"{peer:.3g} ms", f"{ours:.3g} ms", f"{peer / ours:.2f}", *others)
    return min(ratios) >= MIN_INTEGRAL_RATIO


def compare_feature_values(source: np.ndarray, patch_count: int, repeat_count: int) -> bool:
    """Print the times, and return whether the target is met. Both libraries enumerate features beforehand."""
    corners = np.random.default_rng(0).integers(0, np.subtract(source.shape, WINDOW_SIDE), (patch_count, 2))
    patches = np.array([source[y : y + WINDOW_SIDE, x : x + WINDOW_SIDE] for y, x in corners])
    pool = enumerate_haar_features(WINDOW_SIDE, "basic")
    coordinates, types = haar_like_feature_coord(WINDOW_SIDE, WINDOW_SIDE)
    assert len(pool) == len(types)

    def run_peer() -> None:
        for patch in patches:
            haar_like_feature(integral_image(patch), 0, 0, WINDOW_SIDE, WINDOW_SIDE, types, coordinates)

    compute_values = partial(compute_haar_features, patches, pool, threads=1)
    compute_haar_features(patches, pool[:1])  # compiles the kernel
    # A virtual machine may reclaim free memory while the peer runs. The next call then waits for new pages.
    functions = [run_peer, compute_values, compute_values, partial(compute_values, angle=15)]
    peer, first, ours, rotated = measure_milliseconds(functions, repeat_count)
    print_header([f"{len(pool):,} features on {patch_count} patches"], ["Time", "Ratio"])
    for name, milliseconds in {
        "`haar_like_feature`": peer,
        "`compute_haar_features`": ours,
        "The same, on the first call after the peer": first,
        "The same, with `angle=15`": rotated,
    }.items():
        print_row(name, f"{milliseconds:,.0f} ms", f"{peer / milliseconds:.0f}")
    return peer / ours >= MIN_FEATURE_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patches", type=int, default=200)
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    source = cv2.imread(str(DEMO_IMAGE), cv2.IMREAD_GRAYSCALE)
    results = [
        compare_integral_images(source, arguments.repeat),
        compare_feature_values(source, arguments.patches, arguments.repeat),
    ]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
