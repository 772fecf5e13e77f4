"""Check that ten times the boxes in an image cost at most 12 times the CPU time.

Usage: python scripts/bench_crowds.py [--faces 500]

The images are grids of the demo image's face. Commands run in this process, after a warm-up, so that
start-up time does not hide their growth. The exit status is 1 if a ratio exceeds the limit.
"""

import argparse
import io
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np

import haarcli
from haarcli.cli.main import main as haar
from haarcli.evaluation import Rule, match

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
CELL_SIDE = 48  # pixels; the face in it is well above the model's minimum size
MAX_RATIO = 12  # for ten times the boxes; allows for a sort's logarithm and cache misses
REPEAT_COUNT = 3  # the minimum time is reported, since load only adds to it


def make_crowd(face_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an image with `face_count` faces, and their boxes as rows of x, y, width, height and angle."""
    cell = cv2.resize(
        cv2.imread(str(DEMO_IMAGE))[36:196, 144:304], (CELL_SIDE,) * 2, interpolation=cv2.INTER_AREA
    )
    column_count = math.ceil(math.sqrt(face_count))
    origins = CELL_SIDE * np.column_stack(np.divmod(np.arange(face_count), column_count)[::-1])
    image = np.full((*(origins.max(axis=0)[::-1] + CELL_SIDE), 3), 128, np.uint8)
    for x, y in origins:
        image[y : y + CELL_SIDE, x : x + CELL_SIDE] = cell
    return image, np.pad(origins, ((0, 0), (0, 3))) + np.append(haarcli.Detector().detect(cell).boxes[0], 0.0)


def run_command(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()):
        haar([*map(str, arguments), "--threads", "1"], standalone_mode=False)


def make_cases(directory: Path, face_count: int) -> dict[str, Callable[[], object]]:
    image, boxes = make_crowd(face_count)
    directory.mkdir()
    labels = directory / "labels.csv"
    rows = ["filename,xmin,ymin,xmax,ymax"]
    for name in ("a.jpg", "b.jpg"):
        cv2.imwrite(str(directory / name), image)
        rows += [f"{name},{x},{y},{x + w},{y + h}" for x, y, w, h, _ in boxes.tolist()]
    labels.write_text("\n".join(rows))
    detections = haarcli.Detector().detect(image)
    print(f"{face_count:,} faces: {len(detections):,} detections")

    def track_frames() -> None:
        tracker = haarcli.Tracker()
        for index in range(5):
            tracker.update(detections, index / 25)

    return {
        "haar detect": lambda: run_command("detect", directory / "a.jpg"),
        "haar detect --blur": lambda: run_command(
            "detect", directory / "a.jpg", "--blur", directory / "c.jpg"
        ),
        "haar eval, 2 images": lambda: run_command("eval", labels),
        "match, by IoU": lambda: match(boxes, detections, Rule("iou")),
        "Tracker, 5 frames": track_frames,
        "blur": lambda: haarcli.blur(image.copy(), detections),
    }


def measure_cpu_seconds(function: Callable[[], object], call_count: int) -> float:
    """Return the mean CPU time of `call_count` calls."""
    start = time.process_time()
    for _ in range(call_count):
        function()
    return (time.process_time() - start) / call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faces", type=int, default=500, help="the number of faces in the smaller image")
    face_count, exceeded = parser.parse_args().faces, []
    with tempfile.TemporaryDirectory() as directory:
        small, large = (make_cases(Path(directory, str(n)), n) for n in (face_count, 10 * face_count))
        print(
            f"| CPU seconds | {face_count:,} faces | {10 * face_count:,} faces | Ratio |\n|---|--:|--:|--:|"
        )
        for name in small:
            small[name]()
            # Both samples last equally long, or the minimum would favour the shorter one under load.
            times = [
                (measure_cpu_seconds(small[name], 10), measure_cpu_seconds(large[name], 1))
                for _ in range(REPEAT_COUNT)
            ]
            small_seconds, large_seconds = np.min(times, axis=0)
            ratio = large_seconds / small_seconds
            print(f"| {name} | {small_seconds:.3f} | {large_seconds:.3f} | {ratio:.1f} |", flush=True)
            if name.startswith("haar") and ratio > MAX_RATIO:
                exceeded.append(name)
    if exceeded:
        raise SystemExit(f"the ratio exceeds {MAX_RATIO} for: {'; '.join(exceeded)}")


if __name__ == "__main__":
    main()
