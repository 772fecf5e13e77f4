"""Measure the face coverage of `haar detect --blur`, the background area that it masks, and its speed.

Requires Linux and HAAR_DATA. `video` requires YuNet's .onnx file in HAAR_YUNET, and `photos` a directory of
images with WIDER FACE's labels in truth.csv. A face counts as hidden when fully opaque pixels cover 90% of
its box. A pixel counts as changed when its opacity is above 0.
"""

import argparse
import csv
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from processes import HAAR, run_process

import haarcli
from haarcli.batch.review import ReviewList
from haarcli.detection import (
    MaskTracker,
    RedactionDetector,
    mask_shapes,
    patch_tracking,
    redaction,
    track_masks,
    video_redaction,
)
from haarcli.media import masks, video_writer

DATA_DIRECTORY = Path(os.environ.get("HAAR_DATA", "."))
OPAQUE = 255
MIN_COVERAGE = 0.9  # fraction of a face's box; allows for the corners, which are background
MIN_DETECTION_COVERAGE = 0.99  # fraction of a detected box; allows only for rounding at its border
FACE_MARGIN = 0.5  # fraction of a face's size; masks extend beyond a box, so this border is not background
YUNET_MIN_SCORE = 0.5  # a box above this may be a face, so it is not background
YUNET_CONFIDENT_SCORE = 0.8  # a box above this is reliable enough to be ground truth
MIN_FACE_SIDE = 20  # pixels; smaller faces in video are not evaluated, as they are hard to identify
PORTRAIT_ANGLES = (0, 30, 45, 90, 125, 160, 180, 235, 270, 320)  # degrees, on and between the scanned angles
TUNABLE_MODULES = (mask_shapes, masks, patch_tracking, redaction, track_masks, video_redaction)

type Box = Sequence[float]  # starts with x, y, width and height
type Transform = Callable[[np.ndarray, Box, float], np.ndarray]


def render_mask(shape: tuple[int, ...], boxes: haarcli.Detections) -> np.ndarray:
    """Return the opacity of each pixel, from 0 to OPAQUE."""
    return OPAQUE - haarcli.blur(np.full(shape[:2], OPAQUE, np.uint8), boxes, mask="solid")


def compute_coverage(opacities: np.ndarray) -> float:
    return float(np.mean(opacities == OPAQUE))


def generate_masks(
    source: Path, detector: RedactionDetector, review_list: ReviewList | None = None
) -> Iterator[tuple[haarcli.Frame, np.ndarray]]:
    """Yield each frame, with the opacity of the masks that the command would apply."""
    tracker = MaskTracker()

    def render_ready_masks(end: bool) -> Iterator[tuple[haarcli.Frame, np.ndarray]]:
        for result in tracker.dequeue_frames(end=end):
            if review_list:
                review_list.add_frame(source.name, source.name, result)
            yield result.frame, render_mask(result.frame.size[::-1], result.boxes)

    for frame in haarcli.read_frames(source):
        tracker.enqueue_frame(frame, detector.find_candidates(frame))
        yield from render_ready_masks(end=False)
    yield from render_ready_masks(end=True)


def compute_slices(box: Box, margin: float = 0) -> tuple[slice, ...]:
    """Return the rows and columns of `box`, extended on each side by `margin` times its size."""
    x, y, width, height = box[:4]
    bounds = (
        (y - margin * height, y + height + margin * height),
        (x - margin * width, x + width + margin * width),
    )
    return tuple(slice(max(0, round(start)), max(1, round(end))) for start, end in bounds)


@dataclass
class CoverageStatistics:
    is_hidden: list[bool] = field(default_factory=list)  # for each evaluated face
    background_area: int = 0
    masked_background_area: int = 0

    def add_mask(self, mask: np.ndarray, evaluated_faces: Sequence[Box], all_faces: Sequence[Box]) -> None:
        self.is_hidden += [
            compute_coverage(mask[compute_slices(box)]) >= MIN_COVERAGE for box in evaluated_faces
        ]
        is_background = np.ones(mask.shape, bool)
        for box in all_faces:
            is_background[compute_slices(box, FACE_MARGIN)] = False
        self.background_area += is_background.sum()
        self.masked_background_area += np.count_nonzero(mask[is_background])

    def __str__(self) -> str:
        return (
            f"{np.mean(self.is_hidden):.1%} of {len(self.is_hidden):,} faces hidden; "
            f"{self.masked_background_area / self.background_area:.2%} of the area away from faces changed"
        )


def create_detector(options: argparse.Namespace) -> RedactionDetector:
    return RedactionDetector(haarcli.Detector(options.model, angles=options.angles))


def benchmark_images(options: argparse.Namespace) -> None:
    detector, statistics = create_detector(options), CoverageStatistics()
    faces_by_image: dict[str, list[tuple[Box, str]]] = defaultdict(list)
    with open(options.wild / "truth.csv", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            faces = faces_by_image[row["image"]]
            if row["x"]:
                faces.append(([float(row[key]) for key in "xywh"], row["level"]))
    for name, faces in islice(faces_by_image.items(), 0, None, options.every):
        ((_, mask),) = generate_masks(options.wild / name, detector)
        evaluated_faces = [box for box, level in faces if level in ("easy", "medium")]
        statistics.add_mask(mask, evaluated_faces, [box for box, _ in faces])
    print(f"Photos, easy and medium faces: {statistics}")


def read_portraits(count: int) -> Iterator[tuple[np.ndarray, Box]]:
    """Yield `count` images of `faces-validation` that have a single face, with its box."""
    directory, boxes_by_image = DATA_DIRECTORY / "faces-validation", defaultdict(list)
    with open(directory / "truth.csv", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            boxes_by_image[row["image"]].append([int(row[key]) for key in "xywh"])
    names = (name for name, boxes in boxes_by_image.items() if len(boxes) == 1 and min(boxes[0]) >= 0)
    for name in islice(names, count):
        yield cv2.imread(str(directory / name), cv2.IMREAD_GRAYSCALE), boxes_by_image[name][0]


def rotate_image(image: np.ndarray, box: Box, degrees: float) -> np.ndarray:
    """Rotate `image` on a canvas that contains all of it."""
    size = np.array(image.shape[::-1])
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), degrees, 1)
    canvas_size = np.abs(matrix[:, :2]) @ size
    matrix[:, 2] += (canvas_size - size) / 2
    return cv2.warpAffine(image, matrix, canvas_size.round().astype(int).tolist())


def truncate_left(image: np.ndarray, box: Box, fraction: float) -> np.ndarray:
    return image[:, box[0] + round(fraction * box[2]) :]


def truncate_top(image: np.ndarray, box: Box, fraction: float) -> np.ndarray:
    return image[box[1] + round(fraction * box[3]) :]


def crop_to_face(image: np.ndarray, box: Box, margin: float) -> np.ndarray:
    return image[compute_slices(box, margin)]


def transform_portraits(
    count: int, transform: Transform, amount: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each transformed image, with a mask of its face."""
    for image, box in read_portraits(count):
        face = np.zeros_like(image)
        face[compute_slices(box)] = 255
        yield np.ascontiguousarray(transform(image, box, amount)), transform(face, box, amount) > 127


def benchmark_portraits(options: argparse.Namespace) -> None:
    detector = create_detector(options)
    cases: list[tuple[Transform, float]] = [(rotate_image, degrees) for degrees in PORTRAIT_ANGLES]
    cases += [(truncate_left, 0.2), (truncate_left, 0.33), (truncate_top, 0.2), (crop_to_face, 0)]
    for transform, amount in cases:
        is_hidden = [
            compute_coverage(render_mask(image.shape, detector.find_candidates(image).masked)[face])
            >= MIN_COVERAGE
            for image, face in transform_portraits(options.portraits, transform, amount)
        ]
        print(f"{transform.__name__} {amount}: {is_hidden.count(False)} of {len(is_hidden)} faces visible")


def benchmark_video(options: argparse.Namespace) -> None:
    yunet = cv2.FaceDetectorYN.create(os.environ["HAAR_YUNET"], "", (320, 320), YUNET_MIN_SCORE)
    detector = create_detector(options)
    for clip in options.clips:
        statistics, review_list = CoverageStatistics(), ReviewList()
        for frame, mask in islice(generate_masks(clip, detector, review_list), 0, None, options.every):
            yunet.setInputSize(frame.size)
            rows = yunet.detect(frame.pixels)[1]
            faces = [] if rows is None else rows.tolist()
            evaluated_faces = [
                face
                for face in faces
                if face[-1] >= YUNET_CONFIDENT_SCORE and min(face[2:4]) >= MIN_FACE_SIDE
            ]
            statistics.add_mask(mask, evaluated_faces, faces)
        review_seconds = sum(end - start for start, end in review_list.compute_spans().get(clip.name, []))
        print(f"{clip.name}, YuNet's faces: {statistics}; {review_seconds:.1f} s listed for review")


def check_detection_coverage(options: argparse.Namespace) -> None:
    """Count the boxes of `haar detect` that `--blur` does not mask, at default angles and at all angles."""
    for name in ("faces-validation", "cmu-upright"):
        paths = sorted(path for path in (DATA_DIRECTORY / name).iterdir() if path.suffix != ".csv")
        for angles in (None, "all"):
            detector, coverages = haarcli.Detector(options.model, angles=angles), []
            redaction_detector = RedactionDetector(detector)
            for path in paths[:: options.every]:
                ((frame, mask),) = generate_masks(path, redaction_detector)
                for corners in detector.detect(frame, angles=None).corners():
                    box_mask = np.zeros(mask.shape, np.uint8)
                    cv2.fillConvexPoly(box_mask, corners.round().astype(np.int32), 1)
                    coverages.append(compute_coverage(mask[box_mask > 0]))
            visible_count = sum(coverage < MIN_DETECTION_COVERAGE for coverage in coverages)
            title = f"{name}, {angles or 'default'} angles"
            print(f"{title}: {visible_count} of {len(coverages)} boxes show over 1%")


def write_clips(directory: Path, frame_count: int) -> None:
    """Write 1080p clips. Frames are padded by reflection, since upscaled frames would scan faster."""
    video_writer.LARGE_FRAME_X264_OPTIONS["coder"] = "cabac"  # as cameras write; it is slower to decode
    source = haarcli.read_frames(DATA_DIRECTORY / "video" / "hikers.mp4")
    images = [frame.pixels for frame in islice(source, frame_count)]
    for name, length in (("short", frame_count), ("long", 4 * frame_count)):
        with haarcli.write_frames(directory / f"{name}.mp4") as write_frame:
            for index, image in enumerate(islice(cycle(images + images[::-1]), length)):
                height, width = image.shape[:2]
                padded = cv2.copyMakeBorder(image, 0, 1080 - height, 0, 1920 - width, cv2.BORDER_REFLECT)
                write_frame(haarcli.Frame(padded, index / 30, 1 / 30))


def benchmark_speed(options: argparse.Namespace) -> None:
    command = [HAAR, "detect", "-m", options.model, "--min-size", 40, "--format", "json"]
    with tempfile.TemporaryDirectory() as directory:
        with ProcessPoolExecutor(1) as executor:  # a child's peak memory includes that of this process
            executor.submit(write_clips, Path(directory), options.frames).result()
        for name in ("short", "long"):
            arguments = Path(directory, f"{name}.mp4"), "--blur", Path(directory, "out.mp4")
            result = run_process(*command, *arguments, quiet=True)
            frame_count = len(result.lines)
            print(
                f"1080p, 40 px and up, {frame_count} frames, {os.process_cpu_count()} cores: "
                f"{frame_count / result.seconds:.1f} frames a second; "
                f"{1000 * result.cpu_seconds / frame_count:.0f} ms of processor time a frame; "
                f"peak {result.megabytes:.0f} MB"
            )


def main() -> None:
    parts = {
        "photos": benchmark_images,
        "portraits": benchmark_portraits,
        "video": benchmark_video,
        "superset": check_detection_coverage,
        "speed": benchmark_speed,
    }
    clip_names = ("hikers.mp4", "head-turns.mp4", "book.mkv", "head-pose-face-detection-female-and-male.gif")
    clips = [DATA_DIRECTORY / "video" / name for name in clip_names]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default="face")
    parser.add_argument("--angles", help="as for `haar detect`; not for `superset` or `speed`")
    parser.add_argument("--portraits", type=int, default=60, metavar="N", help="image count for `portraits`")
    parser.add_argument("--wild", type=Path, help="the image directory for `photos`")
    parser.add_argument("--clips", type=Path, nargs="+", default=clips)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="evaluate only every Nth image")
    parser.add_argument("--frames", type=int, default=150, help="frame count of the shorter clip for `speed`")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override a constant, such as IMAGE_RELAXATION=1.5; not for `speed`",
    )
    options = parser.parse_args()
    if "photos" in options.parts and not options.wild:
        parser.error("`photos` requires --wild")
    for name, value in (setting.split("=") for setting in options.set):
        modules = [module for module in TUNABLE_MODULES if hasattr(module, name)]
        if not modules:
            parser.error(f"--set: there is no constant {name}")
        for module in modules:
            setattr(module, name, type(getattr(module, name))(value))
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
