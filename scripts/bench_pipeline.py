"""Time the `haar` process against a typical OpenCV 4 script, and measure its memory on long inputs.

Requires Linux, OpenCV 4 and HAAR_DATA. Every process may use all cores.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

from processes import HAAR, run_process
from tables import print_header, print_row

# A child's peak memory includes that of its parent, so only the process that writes the inputs loads these.
lazy import cv2

lazy from haarcli import read_frames, write_frames
lazy from haarcli.media import list_images

DETECT_COMMAND = [HAAR, "detect", "--format", "json"]
SHORT_RUN_REPEAT_COUNT = 9  # start-up time is noisy, so its median needs more samples
OPENCV_SCRIPT = """
import os, sys, cv2
classifier, source = cv2.CascadeClassifier(sys.argv[1]), sys.argv[2]
def print_boxes(image):
    boxes = classifier.detectMultiScale(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), 1.1, 3)
    print(sorted(box.tolist() for box in boxes))
if os.path.isdir(source):
    for name in sorted(os.listdir(source)):
        print_boxes(cv2.imread(os.path.join(source, name)))
elif source.endswith(".jpg"):
    print_boxes(cv2.imread(source))
else:
    video = cv2.VideoCapture(source)
    while (frame := video.read())[0]:
        print_boxes(frame[1])
"""


def write_inputs(data_directory: Path, directory: Path, fraction: float) -> None:
    """Write images, image directories and videos. `fraction` scales the image and frame counts."""
    frames = [frame.pixels for frame in read_frames(data_directory / "video" / "book.mkv")]
    vga_path, small_path = directory / "vga.jpg", directory / "small.jpg"
    cv2.imwrite(str(vga_path), frames[0])
    cv2.imwrite(str(small_path), cv2.resize(cv2.imread(str(vga_path)), (320, 240)))
    for name, paths, count in (
        ("images", list_images(data_directory / "faces-photos"), 1000),
        ("short", [small_path], 1000),
        ("long", [small_path], 10_000),
    ):
        (directory / name).mkdir()
        for index, path in enumerate(islice(cycle(paths), round(count * fraction))):
            (directory / name / f"{index:05}{path.suffix}").symlink_to(path.resolve())
    for name, size, count in (
        ("vga", (640, 480), 1000),
        ("1080p", (1920, 1080), 300),
        ("short", (320, 240), 1000),
        ("long", (320, 240), 10_000),
    ):
        with write_frames(directory / f"{name}.mp4") as write_frame:
            for frame in islice(cycle(frames), round(count * fraction)):
                right, bottom = size[0] - frame.shape[1], size[1] - frame.shape[0]
                if right >= 0:  # pad by reflection, since an upscaled frame would scan faster
                    write_frame(cv2.copyMakeBorder(frame, 0, bottom, 0, right, cv2.BORDER_REFLECT))
                else:
                    write_frame(cv2.resize(frame, size, interpolation=cv2.INTER_AREA))


def compare_with_opencv(title: str, source: Path, cascade: Path, repeat_count: int = 1) -> None:
    reference = run_process(sys.executable, "-c", OPENCV_SCRIPT, cascade, source, repeat_count=repeat_count)
    result = run_process(*DETECT_COMMAND, "-m", cascade, source, repeat_count=max(3, repeat_count))
    equal_count = sum(
        sorted([box[key] for key in "xywh"] for box in json.loads(line)["detections"]) == json.loads(expected)
        for line, expected in zip(result.lines, reference.lines, strict=True)
    )
    times = (
        f"{reference.seconds:.3f} s",
        f"{result.seconds:.3f} s",
        f"{reference.seconds / result.seconds:.1f}x",
    )
    print_row(title, *times, f"{equal_count} of {len(result.lines)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cascade", default="frontalface_default", help="the OpenCV cascade to compare on")
    parser.add_argument("--model", default="face", help="the model for frame rate and memory")
    parser.add_argument("--share", type=float, default=1, help="the fraction of the inputs, for a trial run")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    cascade = Path(find_spec("cv2").origin).with_name("data") / f"haarcascade_{options.cascade}.xml"
    data_directory, command = Path(os.environ["HAAR_DATA"]), [*DETECT_COMMAND, "-m", options.model]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        with ProcessPoolExecutor(1) as executor:
            executor.submit(write_inputs, data_directory, directory, options.share).result()
        run_process(*command, "-m", cascade, directory / "vga.jpg")  # fills the kernel cache

        print(f"{os.process_cpu_count()} cores. Whole processes, with {options.cascade}:")
        print_header(["Input", "OpenCV 4", "haar", "Speed-up", "Images with equal boxes"])
        compare_with_opencv("One VGA image", directory / "vga.jpg", cascade, SHORT_RUN_REPEAT_COUNT)
        compare_with_opencv("Directory of images", directory / "images", cascade)
        compare_with_opencv("VGA video", directory / "vga.mp4", cascade)
        compare_with_opencv("`hikers.mp4`", data_directory / "video" / "hikers.mp4", cascade)

        result = run_process(HAAR, "--help", repeat_count=SHORT_RUN_REPEAT_COUNT)
        print(f"\nhaar --help: {result.seconds:.3f} s")
        result = run_process(*command, directory / "vga.jpg", repeat_count=SHORT_RUN_REPEAT_COUNT)
        print(f"One VGA image, {options.model}: {result.seconds:.3f} s")
        result = run_process(*command, directory / "1080p.mp4", "--min-size", 40)
        frame_rate = len(result.lines) / result.seconds
        print(f"1080p video, {options.model}, 40 px and up: {frame_rate:.1f} frames a second")
        for title, suffix in (("images", ""), ("frames", ".mp4")):
            for name in ("short", "long"):
                result = run_process(
                    *command, directory / f"{name}{suffix}", "--draw", directory / "drawn" / name
                )
                print(f"Peak memory, {len(result.lines)} {title} with --draw: {result.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
