"""The functions that run in worker processes. Models travel as pickles, which the parent never loads."""

import math
import pickle
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haarcli.datasets import LabelledImage, is_valid_object
from haarcli.geometry import estimate_overlaps
from haarcli.labelling.labels import Box, ImageLabels, create_box, stack_boxes
from haarcli.media import read_image
lazy from haarcli.detection import Detector
lazy from haarcli.training import train, train_draft_model

MAX_DEFICIT = 12  # of a score below the threshold; the range of the page's slider
MAX_SUGGESTION_COUNT = 500  # in an image, for each model
DUPLICATE_IOU = 0.5  # above it, two detections are of one object


class Suggestion(NamedTuple):
    box: Box
    margin: float  # the score minus the model's threshold; the page shows those from 0 by default


def train_pickled_draft(images: Mapping[str, ImageLabels], origin: str, effort: float) -> bytes:
    labelled = [labels.convert_to_labelled_image(path, origin) for path, labels in images.items()]
    return pickle.dumps(train_draft_model(labelled, effort=effort))


def train_final_model(label_path: Path, model_path: Path) -> str:
    """Save the model, and return the report that `haar train` prints."""
    return train(label_path, output=model_path).summary()


def warm_up_training() -> None:
    """Compile or load the kernels of training and detection, before the first box needs them."""
    pixels = np.random.default_rng(0).integers(64, 192, (96, 96, 3), np.uint8)
    pixels[32:64, 32:64] = 0
    boxes = np.array([[28.0, 28, 40, 40, 0]])
    train_draft_model([LabelledImage(Path("warm-up"), "warm-up", boxes, pixels=pixels, is_partial=True)])


def warm_up_detection() -> None:
    """Import the modules of detection, by running the bundled fern model."""
    Detector(threads=1).detect(np.zeros((64, 64, 3), np.uint8))


def detect_suggestions(pickled_models: Sequence[bytes], path: str) -> list[Suggestion]:
    """Return one suggestion for each object, best first. Of duplicates, the largest margin is kept."""
    pixels = read_image(path)
    size = pixels.shape[1], pixels.shape[0]
    suggestions = []
    for detector in map(_load_detector, pickled_models):
        thresholds = detector.min_scores()
        detections = detector.detect(pixels, min_score=min(thresholds.values()) - MAX_DEFICIT)
        for record in detections[:MAX_SUGGESTION_COUNT].records():
            box = _clip_box(create_box(map(record.__getitem__, Box._fields[:5]), record["label"]), size)
            threshold = thresholds[box.label]  # a hard cascade has none
            margin = record["score"] - threshold if math.isfinite(threshold) else MAX_DEFICIT
            if margin >= -MAX_DEFICIT and is_valid_object(box[:5], size):
                suggestions.append(Suggestion(box, round(margin, 2)))
    suggestions.sort(key=lambda suggestion: -suggestion.margin)
    boxes = stack_boxes([suggestion.box for suggestion in suggestions])
    is_duplicate, is_kept = estimate_overlaps(boxes, boxes)[0] > DUPLICATE_IOU, np.zeros(len(boxes), bool)
    for index in range(len(boxes)):
        is_kept[index] = not is_duplicate[index, is_kept].any()
    return [suggestions[index] for index in np.flatnonzero(is_kept)]


@lru_cache(2)  # the initial model and the latest draft
def _load_detector(pickled_model: bytes) -> Detector:
    return Detector(pickle.loads(pickled_model))


def _clip_box(box: Box, size: tuple[int, int]) -> Box:
    """A rotated box is unchanged."""
    if box.angle:
        return box
    x, y = max(box.x, 0), max(box.y, 0)
    return box._replace(x=x, y=y, w=min(box.x + box.w, size[0]) - x, h=min(box.y + box.h, size[1]) - y)
