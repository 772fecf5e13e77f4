"""Measure `haar train --partial`: from two boxes in each of five images, and from one box.

Requires HAAR_DATA. F1 pools all classes, at IoU 0.5 and the default threshold. The peer for one box is
`cv2.matchTemplate` over scales, at the threshold that is best on the scored images. The clip's faces are
model-labelled, by `face`. With --validation, other training images are scored in place of the test images.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from bench_objects import DATA_DIRECTORY, read_images
from tables import print_header, print_row

import haarcli
from haarcli.datasets import LabelledImage, class_names
from haarcli.evaluation import Curve, Rule, match
from haarcli.training import TrainingResult

CLIP = "head-turns.mp4"
FEW_BOX_SETS = ("bccd:rbc", "trap-insects", "grapes")  # a set, and after a colon its only class
ONE_BOX_SETS = ("plates", "bccd:rbc", CLIP)
IMAGE_COUNT = 5
BOXES_PER_IMAGE = 2
VALIDATION_IMAGE_COUNT = 30
CLIP_FRAME_STEP = 5
TEMPLATE_SCALES = 2 ** np.linspace(-1, 1, 9)
TEMPLATE_NMS_IOU = 0.3
MAX_PEAK_COUNT = 100  # at each scale

type Images = list[LabelledImage]
type Detect = Callable[[np.ndarray], haarcli.Detections]


def extract_clip_images(directory: Path) -> Images:
    detector, images = haarcli.Detector("face"), []
    for index, frame in enumerate(haarcli.read_frames(DATA_DIRECTORY / "video" / CLIP)):
        if not index % CLIP_FRAME_STEP:
            cv2.imwrite(path := directory / f"{index}.png", frame.pixels)
            faces = detector.detect(frame)
            boxes = np.column_stack([faces.boxes, faces.angles])
            images.append(LabelledImage(path, str(path), boxes, labels=("face",) * len(boxes)))
    return images


def split_images(name: str, seed: int, is_validation: bool, directory: Path) -> tuple[Images, Images]:
    """Return IMAGE_COUNT random training images with objects, and the images to score."""
    dataset, _, label = name.partition(":")

    def read_split(split: str) -> Images:
        images = read_images(DATA_DIRECTORY / "objects" / dataset / split)
        return [image.only(label) if label else image for image in images]

    images = extract_clip_images(directory) if name == CLIP else read_split("train")
    images = [images[i] for i in np.random.default_rng(seed).permutation(len(images)) if images[i].labels]
    others = images[IMAGE_COUNT:][:VALIDATION_IMAGE_COUNT]
    return images[:IMAGE_COUNT], others if is_validation or name == CLIP else read_split("test")


def drop_boxes(images: Images, count: int, seed: int) -> Images:
    """Keep `count` random boxes in each image. A class that has none so far has priority."""
    rng, seen, partial_images = np.random.default_rng(seed), set(), []
    for image in images:
        pending, rows = rng.permutation(len(image.labels)).tolist(), []
        while pending and len(rows) < count:
            rows.append(next((row for row in pending if image.labels[row] not in seen), pending[0]))
            pending.remove(rows[-1])
            seen.add(image.labels[rows[-1]])
        labels = tuple(image.labels[row] for row in rows)
        partial_images.append(replace(image, boxes=image.boxes[rows], labels=labels))
    return partial_images


def train_model(images: Images, seed: int, directory: Path, is_partial: bool) -> TrainingResult:
    rows = [
        ",".join(map(str, (image.path, *box, label)))
        for image in images
        for box, label in zip(image.boxes, image.labels, strict=True)
    ]
    (labels := directory / "labels.csv").write_text("\n".join(["image,x,y,w,h,angle,label", *rows]))
    return haarcli.train(labels, soft=True, partial=is_partial, seed=seed)


def compute_curve(detect: Detect, images: Images) -> Curve:
    return Curve.of(
        match(image.only(label).boxes, found[found.labels == label], Rule("iou", 0.5))
        for image in images
        for found in [detect(image.load(colour=True))]
        for label in class_names(images)
    )


def create_template_detector(image: LabelledImage) -> Detect:
    x, y, width, height = image.boxes[0, :4].round().astype(int).clip(0)
    template = image.load(colour=True)[y : y + height, x : x + width]

    def detect_objects(pixels: np.ndarray) -> haarcli.Detections:
        boxes, scores = [], []
        for scale in TEMPLATE_SCALES:
            scaled = cv2.resize(template, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            if np.less_equal(scaled.shape, pixels.shape).all():
                response = cv2.matchTemplate(pixels, scaled, cv2.TM_CCOEFF_NORMED)
                peaks = np.argwhere(response == cv2.dilate(response, np.ones((5, 5))))
                for row, column in peaks[np.argsort(-response[*peaks.T])[:MAX_PEAK_COUNT]].tolist():
                    boxes.append((column, row, *scaled.shape[1::-1]))
                    scores.append(1 + float(response[row, column]))
        rows = np.ravel(cv2.dnn.NMSBoxes(boxes, scores, 0, TEMPLATE_NMS_IOU)).astype(int)
        columns = np.zeros(len(rows)), np.take(scores, rows), np.ones(len(rows))
        return haarcli.Detections(np.array(boxes)[rows], *columns, np.full(len(rows), image.labels[0]))

    return detect_objects


def measure_few_boxes(images: Images, scored: Images, seed: int, directory: Path) -> list[float]:
    partial_images = drop_boxes(images, BOXES_PER_IMAGE, seed)
    jobs = (images, False), (partial_images, True), (partial_images, False)
    results = [train_model(labelled, seed, directory, is_partial) for labelled, is_partial in jobs]
    f1s = [100 * compute_curve(haarcli.Detector(result.model).detect, scored).f1[-1] for result in results]
    return [*f1s, results[1].seconds, *(100 * ("--partial" in results[i].summary()) for i in (2, 0))]


def measure_one_box(images: Images, scored: Images, seed: int, directory: Path) -> list[float]:
    (image,) = drop_boxes(images[:1], 1, seed)
    detector = haarcli.Detector(train_model([image], seed, directory, True).model)
    curve = compute_curve(lambda pixels: detector.detect(pixels, min_score=-math.inf), scored)
    peer = compute_curve(create_template_detector(image), scored)
    rates = compute_curve(detector.detect, scored).f1[-1], curve.f1.max(), curve.average_precision()
    return [100 * rate for rate in (*rates, peer.f1.max(), peer.average_precision())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=("few", "one"), default=("few", "one"))
    options = parser.parse_args()
    few_columns = ["F1, all boxes", "--partial", "Without it", "Seconds", "% warned", "% with all boxes"]
    one_columns = ["F1", "Best F1", "AP", "matchTemplate: best F1", "AP"]
    parts = {
        "few": (FEW_BOX_SETS, measure_few_boxes, few_columns),
        "one": (ONE_BOX_SETS, measure_one_box, one_columns),
    }
    for names, measure, columns in map(parts.get, options.parts):
        print_header(["Set"], columns)
        for name in names:
            with tempfile.TemporaryDirectory() as directory:
                runs = [
                    measure(
                        *split_images(name, seed, options.validation, Path(directory)), seed, Path(directory)
                    )
                    for seed in range(options.seeds)
                ]
            print_row(name, *np.mean(runs, axis=0))


if __name__ == "__main__":
    main()
