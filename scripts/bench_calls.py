"""Measure Python's part of a detection call, and the throughput of threads that detect in separate images.

The inputs are the demo image, resized. Python's part is all wall time outside the native calls of the calling
thread, so it includes waiting for other threads.
"""

import statistics
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from tables import print_header, print_row

import haarcli
from haarcli.parallel import parallel_map
from haarcli.pipeline import runner

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
MODELS = ("face", "face-haar", "frontalface_default")
SIDES = (128, 256, 512)
CALL_COUNT = 200
THROUGHPUT_SECONDS = 0.3  # of one thread's work in a measurement
REPEAT_COUNT = 5


def measure_python_part(model: str, image: np.ndarray, threads: int) -> tuple[float, float]:
    """Return the median seconds of a call, and of its part in Python."""
    native_times: list[float] = []
    load_function, caller = runner._run_steps.load_function, threading.get_ident()

    def load_timed_function(arguments: object) -> Callable[[bytes], int]:
        function = load_function(arguments)

        def call_function(words: bytes) -> int:
            start, result, end = time.perf_counter(), function(words), time.perf_counter()
            if threading.get_ident() == caller:
                native_times.append(end - start)
            return result

        return call_function

    detect, rows = haarcli.Detector(model, threads=threads).detect, []
    with patch.object(runner._run_steps, "load_function", load_timed_function):
        for _ in range(CALL_COUNT):
            native_times.clear()
            start, _, end = time.perf_counter(), detect(image), time.perf_counter()
            rows.append((end - start, end - start - sum(native_times)))
    total, python = map(statistics.median, zip(*rows, strict=True))
    return total, python


def measure_throughput_ratio(model: str, image: np.ndarray) -> float:
    """Return the images per second of two threads that share a detector, over those of one."""
    detect = haarcli.Detector(model, threads=1).detect
    seconds = min(timeit.repeat(lambda: detect(image), number=1))
    images = [image.copy() for _ in range(2 * round(THROUGHPUT_SECONDS / seconds / 2))]
    times = [
        [timeit.timeit(partial(parallel_map, detect, images, threads), number=1) for threads in (1, 2)]
        for _ in range(REPEAT_COUNT)
    ]
    single, double = np.min(times, axis=0)
    return single / double


def main() -> None:
    photo = haarcli.read_image(DEMO_IMAGE)
    print_header(
        ["Model", "Side"], ["µs", "Python, %", "µs on two threads", "Python, %", "Two images at once"]
    )
    for model in MODELS:
        for side in SIDES:
            image, cells = cv2.resize(photo, (side, side), interpolation=cv2.INTER_AREA), []
            for threads in (1, 2):
                total, python = measure_python_part(model, image, threads)
                cells += round(1e6 * total), 100 * python / total
            print_row(model, side, *cells, f"{measure_throughput_ratio(model, image):.2f}")


if __name__ == "__main__":
    main()
