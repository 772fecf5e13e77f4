"""Time every command and library call on a small and a large input, against its OpenCV equivalent, if any.

Requires OpenCV 4 and HAAR_DATA. Commands are timed as processes, and library calls warm, on all cores.
"""

import argparse
import os
import pickle
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
from bench_detect import build_images
from bench_pipeline import OPENCV_SCRIPT
from processes import HAAR, run_process
from reference_job import create_reference_vec
from tables import print_header, print_row

import haarcli

DATA_DIRECTORY = Path(os.environ["HAAR_DATA"])
CASCADE_DIRECTORY = Path(cv2.data.haarcascades)
FACE_CASCADE = str(CASCADE_DIRECTORY / "haarcascade_frontalface_default.xml")
CLIPS = [DATA_DIRECTORY / "video" / name for name in ("book.mkv", "hikers.mp4")]
MODELS = [
    CASCADE_DIRECTORY / f"haarcascade_{name}.xml" for name in ("lefteye_2splits", "frontalface_alt_tree")
]
MAX_REPEATED_COMMAND_SECONDS = 2  # a slower command is timed once, to bound the total time
MAX_REPEATED_CALL_SECONDS = 1  # the same for a library call


def time_command(*arguments: object) -> float:
    """Return the wall time of `haar`: for a fast command, the minimum of two runs."""
    seconds = run_process(HAAR, *arguments, quiet=True).seconds
    if seconds > MAX_REPEATED_COMMAND_SECONDS:
        return seconds
    return min(seconds, run_process(HAAR, *arguments, quiet=True).seconds)


def time_call(function: Callable[..., object], *arguments: object, **options: object) -> float:
    """Return the wall time of a call: for a fast call, the minimum of three after a warm-up."""
    timer = timeit.Timer(lambda: function(*arguments, **options))
    seconds = timer.timeit(1)
    return seconds if seconds > MAX_REPEATED_CALL_SECONDS else min(timer.repeat(3, 1))


def format_milliseconds(times: Iterable[float]) -> str:
    return " / ".join(f"{1000 * seconds:,.{int(seconds < 0.01)}f}" for seconds in times)


def print_times(name: str, inputs: str, times: Iterable[float], opencv_times: Iterable[float] = ()) -> None:
    print_row(name, inputs, format_milliseconds(times), format_milliseconds(opencv_times))


def benchmark_detection(directory: Path) -> None:
    images, inputs = [build_images(size)[0] for size in ("320x240", "12MP")], "320x240 / 12 MP"
    paths = [directory / "small.jpg", directory / "large.jpg"]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image)
    time_command("detect", paths[0], "-m", "face", "-m", FACE_CASCADE, "--angles", "all")  # compiles kernels
    opencv_times = [
        run_process(sys.executable, "-c", OPENCV_SCRIPT, FACE_CASCADE, path).seconds for path in paths
    ]
    times = [time_command("detect", path, "-m", FACE_CASCADE) for path in paths]
    print_times("`haar detect -m frontalface_default`", inputs, times, opencv_times)
    for title, flags in (
        ("haar detect", []),
        ("haar detect --angles all", ["--angles", "all"]),
        ("haar detect --blur", ["--blur", directory / "blurred.jpg"]),
        ("haar detect --crop", ["--crop", directory / "crops"]),
        ("haar detect --labels", ["--labels", directory / "labels.json"]),
    ):
        print_times(
            f"`{title}`", inputs, [time_command("detect", path, *flags, "--overwrite") for path in paths]
        )

    classifier, reference = haarcli.CascadeClassifier(FACE_CASCADE), cv2.CascadeClassifier(FACE_CASCADE)
    haarcli.groupRectangles(classifier.detectMultiScale(images[0], minNeighbors=0), 3)  # compiles kernels
    times = [time_call(classifier.detectMultiScale, image) for image in images]
    opencv_times = [time_call(reference.detectMultiScale, image) for image in images]
    print_times("`detectMultiScale`, `frontalface_default`", inputs, times, opencv_times)
    detect = haarcli.Detector().detect
    print_times("`Detector.detect`", inputs, [time_call(detect, image) for image in images])
    times = [time_call(detect, image, angles="all") for image in images]
    print_times("`Detector.detect`, all angles", inputs, times)
    results = [detect(image) for image in images]
    for function in (haarcli.draw, haarcli.blur, haarcli.crop):
        times = [
            time_call(function, image.copy(), boxes) for image, boxes in zip(images, results, strict=True)
        ]
        print_times(f"`{function.__name__}`", inputs, times)
    times = [time_call(haarcli.read_image, str(path)) for path in paths]
    print_times("`read_image`", inputs, times, [time_call(cv2.imread, str(path)) for path in paths])
    times = [
        time_call(haarcli.write_labels, directory / "written.json", {path: detections}, overwrite=True)
        for path, detections in zip(paths, results, strict=True)
    ]
    print_times("`write_labels`", inputs, times)
    times = [time_call(haarcli.Tracker().update, detections, 0) for detections in results]
    print_times("`Tracker.update`", inputs, times)
    raw_windows = [classifier.detectMultiScale(image, minNeighbors=0) for image in images]
    times = [time_call(haarcli.groupRectangles, windows, 3) for windows in raw_windows]
    opencv_times = [time_call(cv2.groupRectangles, windows, 3) for windows in raw_windows]
    print_times("`groupRectangles`", inputs, times, opencv_times)


def benchmark_video(directory: Path) -> None:
    def decode_frames(path: Path) -> int:
        return sum(frame.pixels is not None for frame in haarcli.read_frames(path))

    def decode_with_opencv(path: Path) -> None:
        capture = cv2.VideoCapture(str(path))
        while capture.read()[0]:
            pass

    def redact_video(path: Path) -> None:
        with haarcli.write_frames(directory / "redacted.mp4", overwrite=True) as write_frame:
            for frame in haarcli.hide(haarcli.read_frames(path), haarcli.Detector()):
                write_frame(frame)

    inputs = " / ".join(
        f"{decode_frames(clip)} frames of {next(haarcli.read_frames(clip)).size}" for clip in CLIPS
    )
    times = [time_call(decode_frames, clip) for clip in CLIPS]
    print_times("`read_frames`", inputs, times, [time_call(decode_with_opencv, clip) for clip in CLIPS])
    print_times("`hide` into `write_frames`", inputs, [time_call(redact_video, clip) for clip in CLIPS])
    print_times("`haar detect`", inputs, [time_command("detect", clip) for clip in CLIPS])


def benchmark_models(directory: Path) -> None:
    def copy_by_pickling(detector: haarcli.Detector) -> haarcli.Detector:
        return pickle.loads(pickle.dumps(detector))

    inputs, models = "732 / 8,468 nodes", [haarcli.load_model(path) for path in MODELS]
    output_flags = "-o", directory / "model.json", "--overwrite"
    print_times("`haar info`", inputs, [time_command("info", path) for path in MODELS])
    print_times("`haar convert`", inputs, [time_command("convert", path, *output_flags) for path in MODELS])
    times = [time_command("rotate", path, "--angle", 13, *output_flags) for path in MODELS]
    print_times("`haar rotate`", inputs, times)
    print_times("`haar models`", "", [time_command("models")])
    times = [
        time_call(haarcli.save_model, model, directory / "model.xml", overwrite=True) for model in models
    ]
    print_times("`save_model`", inputs, times)
    print_times("`rotate`", inputs, [time_call(haarcli.rotate, model, 13) for model in models])
    times = [time_call(copy_by_pickling, haarcli.Detector(model)) for model in models]
    print_times("Pickling a `Detector` and back", inputs, times)


def benchmark_training(directory: Path) -> None:
    inputs, neg = "2,800 / 16,690 faces", DATA_DIRECTORY / "backgrounds"
    positives_by_model = {
        directory / "small.xml": create_reference_vec(DATA_DIRECTORY),
        directory / "large.xml": DATA_DIRECTORY / "faces-train",
    }
    jobs, sources = positives_by_model.items(), positives_by_model.values()
    flags = "--neg", neg, "--overwrite"
    times = [time_command("train", "--pos", pos, "-o", model, "--stages", 10, *flags) for model, pos in jobs]
    print_times("`haar train`, 10 stages", inputs, times)
    print_times(
        "`train`, 10 stages", inputs, [time_call(haarcli.train, pos, neg, stages=10) for pos in sources]
    )
    output = directory / "tuned.xml"
    times = [time_command("postopt", model, "--pos", pos, "-o", output, *flags) for model, pos in jobs]
    print_times("`haar postopt`", inputs, times)
    print_times("`postopt`", inputs, [time_call(haarcli.postopt, model, pos, neg) for model, pos in jobs])
    output = directory / "samples.vec"
    times = [time_command("samples", pos, "--size", "20x20", "-o", output, "--overwrite") for pos in sources]
    print_times("`haar samples`", inputs, times)
    inputs, datasets = "170 / 1,000 images", [DATA_DIRECTORY / "cars-test", DATA_DIRECTORY / "faces-photos"]
    print_times("`haar eval`", inputs, [time_command("eval", dataset) for dataset in datasets])
    print_times("`evaluate`", inputs, [time_call(haarcli.evaluate, dataset) for dataset in datasets])


def main() -> None:
    parts = {
        "detection": benchmark_detection,
        "video": benchmark_video,
        "models": benchmark_models,
        "training": benchmark_training,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print_header(["Interface", "Small / large input"], ["ms", "OpenCV, ms"])
    with tempfile.TemporaryDirectory() as directory:
        for name in options.parts:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
