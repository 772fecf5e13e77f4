"""Learning from partial images, in which objects may lack a box, by self-training with draft models.

A draft is a refined model that is trained briefly and not validated. The first mines no proposals, so it does
not learn to reject the unboxed objects, and its detections estimate their count. Each later round ranks the
unboxed detections again: the best become positives, and the next become ignored regions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.detection import Detections, Detector
from haarcli.evaluation import detect_labelled_images
from haarcli.formatting import format_count
from haarcli.geometry import estimate_overlaps
from haarcli.model import RefinedView, View
from haarcli.training.advice import PARTIAL_ADVICE
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.images import get_boxes
from haarcli.training.data.inputs import JobInputs
from haarcli.training.refined_trainer import RefinedTrainer
from haarcli.training.validation.matching import get_score_threshold

DRAFT_EFFORT = 0.1  # relative to a full training
ROUND_COUNT = 2
# Fractions of the estimated count of unboxed objects. A false positive among the positives costs more than a
# further true one gains, so only the best are used.
POSITIVE_FRACTION = 0.35
IGNORED_FRACTION = 1.2
REPORTED_FRACTION = 0.75  # the least that the final threshold passes
COUNT_TOLERANCE = 2  # objects by which it may pass more than the estimate
MIN_MISSING_COUNT = 2  # unboxed objects that get a note
MAX_DETECTION_COUNT = 500  # in an image
# A detection with this much overlap is on a labelled or rejected box, and so is no further object.
KNOWN_IOU = 0.3
KNOWN_INSIDE_FRACTION = 0.7


@dataclass(frozen=True)
class CompletedLabels:
    """`inputs` has the given labels, and in partial images those that a draft added."""

    inputs: JobInputs
    partial_images: Sequence[LabelledImage]  # as given
    unboxed_count: int = 0  # an estimate
    added_count: int = 0

    def list_notes(self) -> list[str]:
        if not self.partial_images:
            return []
        images = format_count(len(self.partial_images), "partly labelled image")
        return [
            f"About {format_count(self.unboxed_count, 'object')} had no box in {images}; "
            f"the {self.added_count:,} most confident were learnt too. Those count as labels above, "
            "and false boxes are undercounted, so check the model on new images."
        ]

    def calibrate_views(self, views: Sequence[View], threads: int) -> tuple[View, ...]:
        """Offset the scores of `views`, so that they report the expected number of unboxed objects.

        A few boxes cannot validate a threshold. Each object in a complete image gives validation more weight.
        """
        if not self.unboxed_count or get_score_threshold(views) == -np.inf:
            return tuple(views)
        detections = detect_unboxed_objects(views, self.partial_images, threads)
        threshold, count = get_score_threshold(views), self.unboxed_count
        score = min(threshold, _find_score_at_rank(detections, REPORTED_FRACTION * count))
        if np.isfinite(min_score := _find_score_at_rank(detections, count + COUNT_TOLERANCE)):
            score = max(score, min_score)
        complete_count = sum(len(image.labels) for image in self.inputs.images if not image.is_partial)
        offset = (threshold - score) * count / (count + complete_count)
        return tuple(view.offset_scores(offset) for view in views)


def train_draft(
    inputs: JobInputs,
    labels: Sequence[str],
    options: TrainingOptions,
    threads: int,
    effort: float = DRAFT_EFFORT,
    *,
    mines_proposals: bool = True,
) -> list[RefinedView]:
    """Crops are left out, and so are the `options` that select the model type or its size."""
    inputs = replace(inputs, images=[image for image in inputs.images if image.boxes is not None])
    labels = [label for label in labels if any(image.only(label).labels for image in inputs.images)]
    options = TrainingOptions(soft=True, mirror=options.mirror, max_turn=options.max_turn, seed=options.seed)
    trainer = RefinedTrainer(labels, inputs, options, threads, False)
    return trainer.train_draft(effort, mines_proposals=mines_proposals)


def complete_labels(
    inputs: JobInputs,
    labels: Sequence[str],
    options: TrainingOptions,
    threads: int,
    round_count: int = ROUND_COUNT,
) -> CompletedLabels:
    partial_images = [image for image in inputs.images if image.is_partial]
    completed = CompletedLabels(inputs, partial_images)
    if not partial_images or not any(image.labels for image in inputs.images):
        return completed
    for index in range(round_count):
        views = train_draft(completed.inputs, labels, options, threads, mines_proposals=index > 0)
        detections = detect_unboxed_objects(views, partial_images, threads)
        if index:
            count = completed.unboxed_count
            positive_score = _find_score_at_rank(detections, POSITIVE_FRACTION * count)
            ignored_score = _find_score_at_rank(detections, IGNORED_FRACTION * count)
        else:
            positive_score, ignored_score = np.inf, get_score_threshold(views)
            count = sum(int((found.scores >= ignored_score).sum()) for found in detections)
        extended = {
            image: _add_detections(image, found[found.scores >= ignored_score], positive_score)
            for image, found in zip(partial_images, detections, strict=True)
        }
        completed = CompletedLabels(
            replace(inputs, images=[extended.get(image, image) for image in inputs.images]),
            partial_images,
            count,
            sum(len(new.labels) - len(old.labels) for old, new in extended.items()),
        )
    return completed


def check_single_image(
    inputs: JobInputs, labels: Sequence[str], options: TrainingOptions, threads: int
) -> list[str]:
    """Return a note if objects seem to lack a box. With several images, held-out ones show that."""
    images = [image for image in inputs.images if image.labels]
    if len(images) != 1 or images[0].is_partial:
        return []
    count = complete_labels(
        replace(inputs, images=images).mark_partial(), labels, options, threads, 1
    ).unboxed_count
    if count < max(MIN_MISSING_COUNT, len(images[0].labels)):
        return []
    return [f"The labels look incomplete: about {count:,} objects have no box. {PARTIAL_ADVICE}"]


def detect_unboxed_objects(
    views: Sequence[View], images: Sequence[LabelledImage], threads: int
) -> list[Detections]:
    """Return each image's detections, at any score, that are on no labelled, ignored or rejected box."""
    results = []
    for image, found, *_ in detect_labelled_images(Detector(list(views)), images, threads):
        found = found[:MAX_DETECTION_COUNT]
        known = np.concatenate([get_boxes(image), image.ignored, image.rejected])
        ious, inside_fractions = estimate_overlaps(_stack_boxes(found), known)
        is_inside = inside_fractions[:, : len(known) - len(image.rejected)] >= KNOWN_INSIDE_FRACTION
        results.append(found[~(ious >= KNOWN_IOU).any(axis=1) & ~is_inside.any(axis=1)])
    return results


def _stack_boxes(detections: Detections) -> np.ndarray:
    return np.column_stack([detections.boxes, detections.angles]).astype(float)


def _find_score_at_rank(detections: Sequence[Detections], rank: float) -> float:
    """Return the lowest of the best `rank` scores in all images, or infinity if that selects none."""
    scores = np.sort(np.concatenate([found.scores for found in detections]))[::-1]
    return float(scores[: round(rank)].min(initial=np.inf))


def _add_detections(image: LabelledImage, detections: Detections, positive_score: float) -> LabelledImage:
    """Add the `detections` as objects from `positive_score` on, and the others as ignored regions."""
    is_positive, boxes = detections.scores >= positive_score, _stack_boxes(detections)
    return replace(
        image,
        boxes=np.concatenate([get_boxes(image), boxes[is_positive]]),
        labels=(*image.labels, *detections.labels[is_positive].tolist()),
        ignored=np.concatenate([image.ignored, boxes[~is_positive]]),
        ignored_labels=(*image.ignored_labels, *[None] * int((~is_positive).sum())),
    )
