"""Run `haar export`'s output on every target that x86-64 Linux can emulate, and compare it with `Detector`.

    python scripts/check_export.py MODEL... --images DIRECTORY... [--parts PART...]

The models are exported together, each with labels of its own. Requires Node.js, selenium, and Debian's
packages g++, qemu-user, libc6-arm64-cross, libc6-armhf-cross, wine, chromium-driver and valgrind. Exports are
kept in the output directory; delete it after a change. The exit status is 1 if any image differs.
"""

import argparse
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np
from tables import print_header, print_row
lazy from selenium import webdriver
lazy from selenium.webdriver.support.wait import WebDriverWait

import haarcli
from haarcli.exporting.targets import get_target
from haarcli.media import list_images

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exported_programs import matches_detections, parse_output, run_in_node, run_program, write_images

IMAGE_COUNT = 100
MAX_SIDE = 480  # pixels; bounds the time under emulation
SIZE_COUNT = 1000
MAX_RANDOM_SIDE = 160  # pixels; beyond a vector, a window and a tile's width in cells
ZIG = sys.executable, "-m", "ziglang"
# The target, and the command before the example's path
RUNNERS = {
    "C": ("x86_64-linux", []),
    "C++": ("x86_64-linux", []),
    "aarch64": ("aarch64-linux", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "armv7": ("armv7-linux", ["qemu-arm", "-L", "/usr/arm-linux-gnueabihf"]),
    "Wine": ("x86_64-windows", ["wine"]),
}
PARTS = (*RUNNERS, "Node", "Chromium", "macOS", "no-AVX2", "Valgrind")
BROWSER_FLAGS = (
    *("headless", "no-sandbox", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
    *("disable-background-networking", "disable-component-update", "window-size=1100,800"),
    *("use-fake-device-for-media-stream", "use-fake-ui-for-media-stream"),
)
BROWSER_TIMEOUT = 60  # seconds

type Rows = list[list[list[str]]]  # by image, then by detection


def load_images(directories: list[Path]) -> list[np.ndarray]:
    """Return up to IMAGE_COUNT images, equally many from each directory."""
    paths = chain.from_iterable(zip(*map(list_images, directories), strict=False))
    images = [haarcli.read_image(path) for path in islice(paths, IMAGE_COUNT)]
    scales = [min(MAX_SIDE / max(image.shape), 1) for image in images]
    return [
        cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        for image, scale in zip(images, scales, strict=True)
    ]


def export_once(views: list[object], target: str, output_directory: Path) -> Path:
    if not (directory := output_directory / target).joinpath("README.md").exists():
        haarcli.export(views, directory, target=target)
    return directory


def build_example(part: str, target: str, directory: Path) -> Path:
    compilers = {"C": ["cc"], "C++": ["c++", "-x", "c++"]}
    compiler = compilers.get(part, [*ZIG, "cc", "-target", get_target(target).linker_target])
    run_program(*compiler, "example.c", "-x", "none", "libhaar.a", "-lm", "-o", "example.exe", cwd=directory)
    return directory / "example.exe"


def run_in_browser(directory: Path, images: list[np.ndarray]) -> Rows:
    """Choose each image in the page, and read its table. Then start the camera, which is a test pattern."""
    handler = type("Handler", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    options, rows = webdriver.ChromeOptions(), []
    for flag in BROWSER_FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as browser:

        def wait_for_status(prefix: str) -> None:
            status = browser.find_element("id", "status")
            WebDriverWait(browser, BROWSER_TIMEOUT, 0.02).until(lambda _: status.text.startswith(prefix))

        clear_status = partial(browser.execute_script, "document.getElementById('status').textContent = ''")
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        wait_for_status("Classes")
        for index, image in enumerate(images):
            cv2.imwrite(path := directory.parent / "images" / f"{index}.png", image)
            clear_status()
            browser.find_element("id", "photo").send_keys(str(path))
            wait_for_status("Found")
            rows.append(
                browser.execute_script(
                    "return [...rows.rows].map((row) => [...row.cells].map((cell) => cell.textContent))"
                )
            )
            if not index:
                browser.save_screenshot(directory.parent / "page.png")
        clear_status()
        browser.find_element("id", "camera").click()
        wait_for_status("Found")
    return rows


def crop_random_sizes(images: list[np.ndarray]) -> list[np.ndarray]:
    """Return SIZE_COUNT grey and colour crops, whose sides are log-uniform from 1 pixel up."""
    rng, crops = np.random.default_rng(0), [images[0][:1, :1]]
    while len(crops) < SIZE_COUNT:
        height, width = np.exp(rng.uniform(0, np.log(MAX_RANDOM_SIDE), 2)).astype(int)
        image = images[rng.integers(len(images))]
        crop = image[len(image) // 4 :, image.shape[1] // 3 :][:height, :width]
        crops.append(crop[..., 1] if len(crops) % 2 else crop)
    return [*map(np.ascontiguousarray, crops)]


def run_part(part: str, views: list[object], images: list[np.ndarray], output_directory: Path) -> Rows | str:
    """Return the detections, or a description of a check that has none."""
    paths, rgba_paths = write_images(images, output_directory / "images")
    if part in ("Node", "Chromium"):
        directory = export_once(views, "wasm32", output_directory)
        if part == "Chromium":
            return run_in_browser(directory, images)
        return parse_output(run_in_node(directory / "haar.mjs", rgba_paths), rgba_paths)
    if part == "macOS":
        build_example(part, "aarch64-macos", export_once(views, "aarch64-macos", output_directory))
        return "linked, not run"
    target, prefix = RUNNERS.get(part, ("x86_64-linux", ["valgrind", "--quiet", "--error-exitcode=1"]))
    example = build_example(
        part if part in RUNNERS else "C", target, export_once(views, target, output_directory)
    )
    if part == "no-AVX2":
        result = subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", example, paths[0]], capture_output=True)
        assert b"error -4" in result.stderr, result
        return "error -4"
    return parse_output(run_program(*prefix, example, *paths, env=os.environ | {"WINEDEBUG": "-all"}), paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", nargs="+", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--output", type=Path, default=Path("out/check_export"))
    options = parser.parse_args()
    views = [
        view.replace_label(f"{number} {view.label}")
        for number, model in enumerate(options.models)
        for view in haarcli.load_model(model).views
    ]
    photos, detector, has_failed = load_images(options.images), haarcli.Detector(views), False
    print_header(["Run"], ["Images", "Boxes by model", "Images that differ"])
    for part in options.parts:
        images = crop_random_sizes(photos) if part == "Valgrind" else photos
        if isinstance(rows := run_part(part, views, images, options.output.resolve()), str):
            print_row(part, rows, "", "")
            continue
        expected = [*map(detector.detect, images)]
        numbers = [int(label.split()[0]) for detections in expected for label in detections.labels]
        different_count = len(images) - sum(map(matches_detections, rows, expected, strict=True))
        print_row(part, len(images), str(np.bincount(numbers).tolist()), different_count)
        has_failed |= different_count > 0
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
