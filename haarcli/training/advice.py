"""Advice after training: the causes of the held-out errors, and the uncertainty of the held-out figures."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from haarcli.evaluation import FALSE_POSITIVE
from haarcli.formatting import escape_control_characters, format_count
from haarcli.geometry import estimate_overlaps
from haarcli.training.cascade_trainer import ALL_STAGES_TRAINED
from haarcli.training.trained_class import TrainedClass
from haarcli.training.validation.calibration import MIN_BACKGROUND_PIXELS
from haarcli.training.validation.matching import collect_false_scores, collect_hit_scores

GOOD_PRECISION = 0.9  # average precision that needs no advice
LARGE_GREY_LOSS = 0.15  # of average precision
FEW_OBJECT_COUNT = 100
SMALL_OBJECT_SIZE = 14  # pixels; about the smallest box that a view searches without enlarging the image
NEAR_MISS_IOU = 0.2  # from which a false positive is a badly placed box on an object
CONFUSION_IOU = 0.5  # from which a false positive is another class's object
MIN_ERROR_COUNT = 3  # of one cause, for it to be named
MIN_CAUSE_FRACTION = 0.3  # of a class's false positives or misses, likewise
MAX_NAMED_CLASS_COUNT = 8  # in one sentence
MAX_RELIABLE_ERROR = 0.05  # of the mean average precision: half of its confidence interval
MIN_RELIABLE_OBJECT_COUNT = 30  # held out, in a class
MIN_RELIABLE_GROUP_COUNT = 25  # of similar images, held out
CONFIDENT_HIT_QUANTILE = 0.7  # of the scores of the held-out objects that are found
PARTIAL_ADVICE = "Objects without a box are learnt as background, so label them or train with --partial."


def list_advice(classes: Sequence[TrainedClass]) -> list[str]:
    """Return a line for each finding. Classes with the same finding share its line."""
    labels_by_finding: dict[str, list[str]] = {}
    for trained in classes:
        for finding in _list_findings(trained, classes):
            labels_by_finding.setdefault(finding, []).append(trained.label)
    lines = [f"{format_labels(labels)}: {finding}" for finding, labels in labels_by_finding.items()]
    if count := _count_unboxed_objects(classes):
        lines.append(
            f"The labels look incomplete: {count:,} of the best held-out boxes are on nothing labelled. "
            + PARTIAL_ADVICE
        )
    if reason := _explain_uncertainty(
        [trained for trained in classes if trained.has_full_images and trained.results]
    ):
        lines.append(
            f"AP on new images may differ from these figures by 10 points or more, because {reason}."
        )
    return [escape_control_characters(line) for line in lines]


def format_labels(labels: Sequence[str], max_count: int = MAX_NAMED_CLASS_COUNT) -> str:
    return ", ".join(labels[:max_count]) + f" and {len(labels) - max_count} more" * (len(labels) > max_count)


def _list_findings(trained: TrainedClass, classes: Sequence[TrainedClass]) -> list[str]:
    findings = (
        [] if trained.stop_reason == ALL_STAGES_TRAINED else [f"stopped because {trained.stop_reason}."]
    )
    metrics = trained.metrics
    if not trained.has_full_images:
        if metrics.recall is None or metrics.false_per_image is None:
            findings.append("there are too few images to hold any out, so a rate is not measured.")
        if 0 < metrics.background_pixel_count < MIN_BACKGROUND_PIXELS:
            megapixels = metrics.background_pixel_count / 1e6
            findings.append(
                f"the held-out backgrounds have {megapixels:.2f} megapixels in all, too little to rely on."
            )
        return findings
    if not trained.results:
        return [
            *findings,
            "with objects in only one image, none could be held out; the threshold is a guess.",
        ]
    if trained.grey_loss > LARGE_GREY_LOSS:
        findings.append(
            f"it relies on colour, and loses {100 * trained.grey_loss:.0f} points of AP on grey images."
        )
    if metrics.object_count and metrics.average_precision >= GOOD_PRECISION:
        return findings
    causes = _diagnose_errors(trained, classes)
    if trained.object_count < FEW_OBJECT_COUNT:
        causes.append(
            f"too few examples (under {FEW_OBJECT_COUNT}); label more images like those with misses."
        )
    return findings + (
        causes or ["the errors have no common cause; label more images like those with misses."]
    )


def _diagnose_errors(trained: TrainedClass, classes: Sequence[TrainedClass]) -> list[str]:
    results, objects_by_image = trained.reported_results, _collect_objects(classes)
    hit_scores, false_scores = collect_hit_scores(results), collect_false_scores(results)
    own_ious, confused_labels = [], []
    for image, matches, *_ in results:
        false_boxes = matches.boxes[matches.matched == FALSE_POSITIVE]
        own_ious += estimate_overlaps(false_boxes, matches.objects)[0].max(axis=1, initial=0).tolist()
        rivals = [
            (label, box)
            for label, box in objects_by_image.get((image.path, image.origin), ())
            if label != trained.label
        ]
        ious = estimate_overlaps(false_boxes, np.reshape([box for _, box in rivals], (-1, 5)))[0]
        confused_labels += [
            rivals[row.argmax()][0] if row.max(initial=0) >= CONFUSION_IOU else None for row in ious
        ]
    is_confused = np.array([label is not None for label in confused_labels], bool)
    is_loose = ~is_confused & (np.array(own_ious) >= NEAR_MISS_IOU)
    is_confident = false_scores > (np.median(hit_scores) if len(hit_scores) else np.inf)
    missed = np.concatenate([result.matches.get_missed_boxes() for result in results])

    def is_common(count: int, total: int) -> bool:
        return count >= max(MIN_ERROR_COUNT, MIN_CAUSE_FRACTION * total)

    causes = []
    if (count := np.sum(is_confident & ~is_confused & ~is_loose)) >= max(
        MIN_ERROR_COUNT, len(hit_scores) / 50
    ):
        causes.append(
            f"missing labels? {count} false boxes outscore most true ones. If they are objects, label them."
        )
    if is_common(is_confused.sum(), len(false_scores)):
        rival = Counter(filter(None, confused_labels)).most_common(1)[0][0]
        causes.append(
            f"confused classes: {is_confused.sum()} of {len(false_scores)} false boxes are on other classes, "
            f"most often {rival}. Check those labels, add examples of both, or merge the classes."
        )
    if is_common(is_loose.sum(), len(false_scores)):
        causes.append(
            f"loose boxes: {is_loose.sum()} of {len(false_scores)} false boxes fit an object badly. "
            "Box one rigid part, the same way each time."
        )
    if is_common(count := np.sum(missed[:, 2] * missed[:, 3] < SMALL_OBJECT_SIZE**2), len(missed)):
        causes.append(
            f"{count} of {len(missed)} misses are under {SMALL_OBJECT_SIZE} pixels; use larger images."
        )
    return causes


def _count_unboxed_objects(classes: Sequence[TrainedClass]) -> int:
    """Count the confident false boxes that are near no object, if they outnumber the confident hits.

    The threshold is not used, since a model that has learnt objects as background reports few.
    """
    results = [result for trained in classes if trained.has_full_images for result in trained.results]
    hit_scores, objects_by_image, count = collect_hit_scores(results), _collect_objects(classes), 0
    if not len(hit_scores) or any(result.image.is_partial for result in results):
        return 0
    min_score = np.quantile(hit_scores, CONFIDENT_HIT_QUANTILE)
    for image, matches, *_ in results:
        boxes = matches.boxes[(matches.matched == FALSE_POSITIVE) & (matches.scores >= min_score)]
        objects = np.reshape(
            [box for _, box in objects_by_image.get((image.path, image.origin), ())], (-1, 5)
        )
        count += int(np.sum(estimate_overlaps(boxes, objects)[0].max(axis=1, initial=0) < NEAR_MISS_IOU))
    return count if count >= max(MIN_ERROR_COUNT, np.sum(hit_scores >= min_score)) else 0


def _collect_objects(classes: Sequence[TrainedClass]) -> dict[object, list[tuple[str, np.ndarray]]]:
    objects: dict[object, list[tuple[str, np.ndarray]]] = {}
    for trained in classes:
        for image, matches, *_ in trained.results:
            if len(matches.objects):
                objects.setdefault((image.path, image.origin), []).extend(
                    (trained.label, box) for box in matches.objects
                )
    return objects


def _explain_uncertainty(classes: Sequence[TrainedClass]) -> str | None:
    if not classes:
        return None
    rarest = min(classes, key=lambda trained: trained.metrics.object_count)
    if (count := rarest.metrics.object_count) < MIN_RELIABLE_OBJECT_COUNT:
        return f"{rarest.label} is measured on only {format_count(count, 'object')}"
    if (
        count := len({group for trained in classes for group in trained.result_groups})
    ) < MIN_RELIABLE_GROUP_COUNT:
        return f"the held-out images show only {format_count(count, 'distinct scene')}"
    half_widths = [(high - low) / 2 for low, high in filter(None, (trained.interval for trained in classes))]
    if math.hypot(*half_widths) / len(classes) > MAX_RELIABLE_ERROR:
        return "it varies much between the held-out images"
    return None
