"""Time exported models beside `Detector` and opencv.js, and measure their size, start-up time and memory.

Requires Linux, GNU time, a C compiler and Node.js. HAAR_OPENCV_JS is opencv.js 4; without it, that peer is
skipped. Times are medians for one thread, on `--image` resized to 640x480.
"""

import argparse
import json
import os
import runpy
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import cv2
from processes import run_process
from tables import print_header, print_row

import haarcli
from haarcli.model.io import resolve_model

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
SIZE = 640, 480
RUN_COUNT = 41
# Prints the median milliseconds of the module, then of opencv.js if it and a cascade are given.
NODE_PROGRAM = """
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
const [module, pixels, opencv, cascade] = process.argv.slice(1);
const image = { data: readFileSync(pixels), width: 640, height: 480 };
function printMedian(detect, count) {
  const times = Array.from({ length: count }, () => {
    const start = performance.now();
    detect();
    return performance.now() - start;
  });
  console.log(times.sort((a, b) => a - b)[count >> 1]);
}
const detector = await (await import(module)).loadDetector();
printMedian(() => detector.detect(image), 41);
if (opencv) {
  const cv = createRequire(module)(opencv);
  await new Promise((resolve) => (cv.onRuntimeInitialized = () => resolve()));
  cv.FS_createDataFile("/", "model.xml", readFileSync(cascade), true, false, false);
  const [classifier, grey, boxes] = [new cv.CascadeClassifier(), new cv.Mat(), new cv.RectVector()];
  classifier.load("model.xml");
  cv.cvtColor(cv.matFromImageData(image), grey, cv.COLOR_RGBA2GRAY);
  printMedian(() => classifier.detectMultiScale(grey, boxes), 7);
}
"""


def export_once(model: Path, target: str, output_directory: Path) -> Path:
    if not (directory := output_directory / f"{model.stem}-{target}").joinpath("README.md").exists():
        haarcli.export(model, directory, target=target)
    return directory


def measure_milliseconds(*functions: Callable[[], object]) -> list[float]:
    """The `functions` alternate, so that they meet the same load."""
    rows = [[timeit.timeit(function, number=1) for function in functions] for _ in range(RUN_COUNT)]
    return [1000 * statistics.median(column) for column in zip(*rows, strict=True)]


def benchmark_model(model: Path, image_path: Path, output_directory: Path) -> None:
    native, web = (export_once(model, target, output_directory) for target in ("x86_64-linux", "wasm32"))
    image = cv2.resize(haarcli.read_image(image_path), SIZE, interpolation=cv2.INTER_AREA)
    cv2.imwrite(netpbm_path := output_directory / "image.ppm", image)
    cv2.cvtColor(image, cv2.COLOR_BGR2RGBA).tofile(rgba_path := output_directory / "image.rgba")
    detector, loader = haarcli.Detector(model, threads=1), runpy.run_path(str(native / "haar.py"))
    times = measure_milliseconds(lambda: detector.detect(image), lambda: loader["detect"](image))
    peer = (
        [os.environ["HAAR_OPENCV_JS"], model]
        if model.suffix == ".xml" and "HAAR_OPENCV_JS" in os.environ
        else []
    )
    node_command = "node", "--input-type=module", "-e", NODE_PROGRAM, (web / "haar.mjs").as_uri(), rgba_path
    web_times = [*map(json.loads, run_process(*node_command, *peer).lines), ""][:2]
    run_process(
        "cc", "-O2", native / "example.c", native / "libhaar.a", "-lm", "-o", example := native / "example"
    )
    first_seconds = run_process(example, netpbm_path, repeat_count=RUN_COUNT).seconds
    # A child's peak memory includes that of the process that forks it, so a small one does.
    run_process("/usr/bin/time", "-f", "%M", "-o", memory_path := native / "memory.txt", example, netpbm_path)
    sizes = (path.stat().st_size // 1000 for path in (model, native / "libhaar.so"))
    print_row(
        model.stem, *times, *web_times, *sizes, 1000 * first_seconds, int(memory_path.read_text()) / 1024
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["face", "frontalface_default"])
    parser.add_argument("--image", type=Path, default=DEMO_IMAGE)
    parser.add_argument(
        "--output", type=Path, default=Path("out/bench_export"), help="delete it after a change"
    )
    options = parser.parse_args()
    times = ["Python, ms", "C, ms", "WebAssembly, ms", "opencv.js, ms"]
    print_header(["Model"], [*times, "Model, kB", "Library, kB", "First result, ms", "Peak MB"])
    for model in options.models:
        benchmark_model(Path(resolve_model(model)), options.image, options.output.resolve())


if __name__ == "__main__":
    main()
