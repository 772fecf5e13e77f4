"""Preparing one class's task.

Make the objects upright, align the labels with the model's boxes, and split folds.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from haarcli.datasets import LabelledImage, class_names, normalise_name
from haarcli.evaluation import Rule
from haarcli.formatting import format_count
from haarcli.geometry import apply_box_deltas, compute_box_deltas, estimate_overlaps
from haarcli.model import COLOUR_IMAGES, GREY_IMAGES, View
from haarcli.training.data.images import are_grey, extract_object_images, remove_colour, rotate_image
from haarcli.training.data.inputs import count_objects
from haarcli.training.postopt.dataset import MIN_OBJECT_COUNT, PostoptDataset, UnsuitableData, make_folds
from haarcli.training.postopt.fine_tuning import FineTuning
from haarcli.training.postopt.optimiser import OptimiserTraits
from haarcli.training.postopt.seen_images import SeenImages
from haarcli.training.postopt.suppression import Suppression
from haarcli.training.postopt.task import PostoptTask
from haarcli.training.validation.matching import get_score_threshold, match_images

PROBED_OBJECT_COUNT = 150  # on which the model's box convention is measured
MAX_OBJECT_IMAGE_COUNT = 5000  # for suppression; bounds memory
MIN_OBJECT_SCALE = 1.4  # an isolated object's size over the smallest that a view finds
MIN_DETECTED_FRACTION = 0.1  # of the objects; a model that finds fewer was made for something else
ALIGNMENT_RULE = Rule("iou", 0.25)  # loose, since the conventions may differ
ALIGNED_IOU = 0.85  # of the median label with the median detection, from which they count as one convention
ALIGNED_IOU_TOLERANCE = 0.5  # subtracted from that, over the square root of the number of pairs


class BoxAlignment(NamedTuple):
    """How a model's boxes relate to the labels. Faces, for example, have several conventions."""

    scores: np.ndarray  # of each object; -inf if the model misses it
    box_deltas: np.ndarray | None  # from a label to the model's box; None if the two agree

    @property
    def is_detected(self) -> np.ndarray:
        return self.scores > -np.inf

    def has_higher_scores(self, other: BoxAlignment) -> bool:
        return bool(np.sum(self.scores > other.scores) > np.sum(self.scores < other.scores))

    def align_boxes(self, image: LabelledImage) -> LabelledImage:
        if self.box_deltas is None or image.boxes is None:
            return image
        return replace(image, boxes=apply_box_deltas(image.boxes, self.box_deltas[None]))


def measure_alignment(
    views: Sequence[View],
    optimiser_type: type[OptimiserTraits],
    images: Sequence[LabelledImage],
    threads: int,
) -> BoxAlignment:
    """Each of `images` has one object."""
    all_matches = [result.matches for result in match_images(views, images, threads, ALIGNMENT_RULE)]
    scores = np.array([matches.scores[matches.matched >= 0].max(initial=-np.inf) for matches in all_matches])
    pairs = np.array(
        [(matches.objects[0], box) for matches in all_matches for box in matches.boxes[matches.matched >= 0]]
    )
    if not len(pairs):
        return BoxAlignment(scores, None)
    deltas = np.median(compute_box_deltas(pairs[:, 0], pairs[:, 1]), axis=0) * (1, 1, 1, 1, 0)
    unit_box = np.array([[0.0, 0, 1, 1, 0]])
    iou = estimate_overlaps(unit_box, apply_box_deltas(unit_box, deltas[None]))[0].item()
    is_aligned = iou >= ALIGNED_IOU - ALIGNED_IOU_TOLERANCE / np.sqrt(len(pairs))
    return BoxAlignment(
        scores,
        None if is_aligned or optimiser_type.prefers_labelled_boxes(views[0], images, deltas) else deltas,
    )


def prepare_task(
    views: Sequence[View],
    optimiser_type: type[OptimiserTraits],
    angle: float,
    images: Sequence[LabelledImage],
    backgrounds: Sequence[LabelledImage],
    seen_images: SeenImages,
    *,
    has_varied_backgrounds: bool,
    shares_objects: bool,
    seed: int,
    threads: int,
) -> PostoptTask:
    """Return the task for `views`, which are upright although their model is rotated by `angle`.

    If the model `shares_objects` with other views, the objects that these miss are left to those.
    """
    counts = np.array([count_objects(image) for image in images])
    if counts.sum() < MIN_OBJECT_COUNT:
        raise UnsuitableData(
            f"has only {format_count(counts.sum(), 'object')}, and validation needs {MIN_OBJECT_COUNT}"
        )
    if views[0].image_type == GREY_IMAGES:
        images, backgrounds = [*map(remove_colour, images)], [*map(remove_colour, backgrounds)]
    min_size = MIN_OBJECT_SCALE * min(map(_compute_min_object_size, views))
    has_level_boxes = not any(image.boxes is not None and image.boxes[:, 4].any() for image in images)

    def isolate_objects(max_count: int) -> tuple[list[LabelledImage], np.ndarray]:
        indices = np.sort(np.random.default_rng(seed).permutation(counts.sum())[:max_count])
        return extract_object_images(images, indices, min_size, views[0].needs_colour, threads)

    def rotate_upright(rotated: Sequence[LabelledImage]) -> list[LabelledImage]:
        return [rotate_image(image, -angle, keeps_boxes_level=has_level_boxes) for image in rotated]

    probes = isolate_objects(PROBED_OBJECT_COUNT)[0]
    alignment, is_rotated = measure_alignment(views, optimiser_type, probes, threads), False
    if angle:  # the objects may lie as the model searches them, or as its source does
        rotated_alignment = measure_alignment(views, optimiser_type, rotate_upright(probes), threads)
        if is_rotated := rotated_alignment.has_higher_scores(alignment):
            alignment = rotated_alignment
    _check_detection_rate(views, images, alignment)

    is_realigned, has_crops = alignment.box_deltas is not None, any(image.boxes is None for image in images)
    has_full_images = not has_crops and int((counts > 0).sum()) > 1 and not shares_objects
    task_type: type[PostoptTask]
    if has_full_images and (
        not backgrounds or (optimiser_type.fine_tunes_with_backgrounds and not is_realigned)
    ):
        if views[0].image_type == COLOUR_IMAGES and are_grey(images):
            raise UnsuitableData("has only grey images here")
        task_type, labelled, source_indices = FineTuning, list(images), np.arange(len(images))
    elif backgrounds:
        task_type, (labelled, source_indices) = Suppression, isolate_objects(MAX_OBJECT_IMAGE_COUNT)
    else:
        raise UnsuitableData(
            "needs backgrounds from --neg, or objects in two or more labelled images for one view"
        )
    labelled = [
        alignment.align_boxes(image) for image in (rotate_upright(labelled) if is_rotated else labelled)
    ]
    if shares_objects:
        detected = np.flatnonzero(measure_alignment(views, optimiser_type, labelled, threads).is_detected)
        labelled, source_indices = [labelled[index] for index in detected], source_indices[detected]
        if len(labelled) < MIN_OBJECT_COUNT:
            raise UnsuitableData(f"has a view that finds only {format_count(len(labelled), 'object')}")
    backgrounds = rotate_upright(backgrounds) if angle else list(backgrounds)
    seen_images = seen_images.select_images(source_indices)
    pool = seen_images.select_validation_pool(np.array([len(image.labels) for image in labelled]))
    folds = make_folds(
        labelled, seen_images.groups, len(backgrounds), has_varied_backgrounds, seed, pool.mask
    )
    return task_type(
        PostoptDataset(
            labelled,
            backgrounds,
            folds,
            seed,
            has_varied_backgrounds,
            is_realigned,
            has_crops,
            pool.held_out_images,
            pool.mask,
            seen_images.includes_training_set,
        )
    )


def _check_detection_rate(
    views: Sequence[View], images: Sequence[LabelledImage], alignment: BoxAlignment
) -> None:
    # A weak box can lie on anything, so it counts only if the labels name the model's own class.
    other_classes = set(map(normalise_name, class_names(images))) - {
        normalise_name(view.label) for view in views
    }
    is_reported = alignment.is_detected & (
        alignment.scores >= (get_score_threshold(views) if other_classes else -np.inf)
    )
    if is_reported.mean() < MIN_DETECTED_FRACTION:
        raise UnsuitableData(
            f"is found in only {is_reported.sum()} of {len(is_reported)} boxes tried, so they are "
            "of another class, or need a model of their own"
        )


def _compute_min_object_size(view: View) -> float:
    sides = np.maximum(
        np.multiply(view.box_size, view.scan_params.first_scale), view.scan_params.min_size or 0
    )
    return float(np.sqrt(sides.prod()))
