"""Running a detector over labelled images, and evaluating a model."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from haarcli.datasets import (
    MAX_CLASSES_SHOWN,
    LabelFilter,
    LabelledImage,
    class_names,
    normalise_name,
    parse_class_names,
    quote_text,
    read_labels,
    select_complete_images,
)
from haarcli.detection import Detections, Detector, select_views_for_labels
from haarcli.errors import HaarError
from haarcli.evaluation.matching import Rule
from haarcli.evaluation.metrics import ClassResult, Evaluation
from haarcli.evaluation.size_coverage import find_unsearched_objects
from haarcli.filesystem import PathLike
from haarcli.model import Size
from haarcli.model.io import ModelSource, load_model
from haarcli.parallel import parallel_map, resolve_thread_count
from haarcli.progress import ProgressBar


class DetectorOutput(NamedTuple):
    image: LabelledImage
    detections: Detections  # at every score
    pixel_count: int  # width * height
    seconds: float  # of detection, without decoding


def evaluate(
    truth: PathLike | Sequence[LabelledImage],
    model: ModelSource = "face",
    *,
    label: LabelFilter = None,
    match: str = "centre",
    iou: float = 0.5,
    min_score: float | None = None,
    threads: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """Measure `model` on labelled images, as `haar eval` does, and return an `Evaluation`.

    Args:
        truth: A label file or directory, whose validation split is read, or the result of `read_labels`.
        model: Anything that `load_model` accepts.
        label: The classes to evaluate. The default is every class of the model.
        match, iou: The name and the IoU threshold of the matching `Rule`.
        min_score: The threshold of the reported counts; by default, the model's. Curves cover every score.
        threads: The number of images processed in parallel. The default is all cores.
        progress: Whether to show a progress bar on a terminal.
        options: Options of `Detector`, such as `scale_factor`.

    Example:
        >>> haarcli.evaluate("test", "model.json", match="iou").summary()["objects"]
        12
    """
    rule, loaded_model = Rule(match, iou), load_model(model)
    images = select_complete_images(
        read_labels(truth, label=label, several=True, split="val", crops=False)
        if isinstance(truth, str | os.PathLike)
        else truth
    )
    if not images or any(image.boxes is None for image in images):
        raise HaarError("evaluation needs images with labelled boxes")
    class_by_label = pair_classes(images, loaded_model.labels, label)
    detector = Detector(select_views_for_labels(loaded_model.views, class_by_label), **options)
    detect_labelled_images(detector, images[:1], 1)  # a warm-up, so that loading the kernels is not timed
    image_sizes: dict[LabelledImage, Size] = {}
    with ProgressBar(total=len(images), unit="image", leave=False, disable=None if progress else True) as bar:

        def record_image(image: LabelledImage, size: Size) -> None:
            image_sizes[image] = size
            bar.update()

        outputs = detect_labelled_images(
            detector, images, resolve_thread_count(threads), on_image=record_image
        )
    thresholds = detector.min_scores(min_score=min_score)
    classes = {
        class_name: ClassResult.from_detections(
            [image.only(class_name) for image in images],
            [output.detections[output.detections.labels == model_label] for output in outputs],
            rule,
            thresholds[model_label],
        )
        for model_label, class_name in class_by_label.items()
    }
    unsearched = []
    if options.get("within") is None:  # otherwise the sizes apply to the enclosing regions
        views_by_class = {
            class_name: [view for view in detector.views if view.label == model_label]
            for model_label, class_name in class_by_label.items()
        }
        reported = {name: result.reported for name, result in classes.items()}
        sizes = [image_sizes[image] for image in images]
        unsearched = find_unsearched_objects(images, sizes, reported, views_by_class, detector.options)
    return Evaluation(images, classes, rule, sum(output.seconds for output in outputs), unsearched)


def detect_labelled_images(
    detector: Detector,
    images: Sequence[LabelledImage],
    threads: int,
    *,
    transform: Callable[[np.ndarray], np.ndarray] | None = None,
    skip_unreadable: bool = False,
    on_image: Callable[[LabelledImage, Size], object] = lambda image, size: None,
) -> list[DetectorOutput]:
    """Run `detector` without a score threshold on `images`, in parallel, and return the outputs in order.

    Args:
        threads: The number of images processed in parallel. Each image uses a single thread.
        transform: Applied to the pixels before detection. It must preserve their coordinates.
        skip_unreadable: Omit an image that cannot be loaded, if it has no objects. Otherwise it raises.
        on_image: Called with each image and its (width, height) after its detection, from the worker thread.
    """

    def detect_image(image: LabelledImage) -> DetectorOutput | None:
        try:
            pixels = image.load(colour=detector.needs_colour)
        except HaarError:
            if skip_unreadable and image.boxes is not None and not len(image.boxes):
                return None
            raise
        if transform:
            pixels = transform(pixels)
        start = time.perf_counter()
        detections = detector.detect(pixels, min_score=-math.inf, threads=1)
        seconds = time.perf_counter() - start
        on_image(image, (pixels.shape[1], pixels.shape[0]))
        return DetectorOutput(image, detections, math.prod(pixels.shape[:2]), seconds)

    return [output for output in parallel_map(detect_image, images, threads) if output]


def pair_classes(
    images: Sequence[LabelledImage], labels: Sequence[str], label_filter: LabelFilter
) -> dict[str, str]:
    """Map each of a model's `labels` that is to be evaluated to its class in `images`.

    The names must be equal, ignoring case, unless there is a single label and a single class.
    """
    requested, classes = parse_class_names(label_filter), class_names(images)
    if len(labels) == 1 and len(requested or classes) <= 1:
        return {labels[0]: (requested or classes or labels)[0]}
    model_summary = f"the model finds {_format_names(labels)}"
    label_by_key = {normalise_name(label): label for label in labels}
    if unknown := [name for name in requested if normalise_name(name) not in label_by_key]:
        raise HaarError(f"{model_summary}, not {quote_text(unknown[0])}")
    selected = [label_by_key[normalise_name(name)] for name in requested] or labels
    if len(selected) > 1 and (image := next((image for image in images if None in image.labels), None)):
        raise HaarError(f"{image.origin}: has no class, and {model_summary}; choose one with --label")
    if classes and not requested and label_by_key.keys().isdisjoint(map(normalise_name, classes)):
        advice = "; choose one with --label" if len(labels) == 1 else ""
        raise HaarError(
            f"{images[0].origin}: {model_summary}, but the classes here are {_format_names(classes)}{advice}"
        )
    return {label: label for label in selected}


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(map(quote_text, list(names)[:MAX_CLASSES_SHOWN]))
