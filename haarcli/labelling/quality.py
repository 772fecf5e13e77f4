"""How good the model is so far: its suggestions for unseen images, against the labels that they then got."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from haarcli.labelling.jobs import Suggestion
from haarcli.labelling.labels import ImageLabels, stack_boxes
lazy from haarcli.detection import Detections
lazy from haarcli.evaluation import FALSE_POSITIVE, Rule, match

RECENT_IMAGE_COUNT = 10  # earlier images measure earlier drafts
HISTORY_LENGTH = 30


class Outcome(NamedTuple):
    """The counts for one image, at an IoU of 0.5 and the model's own threshold."""

    object_count: int
    hit_count: int
    false_count: int


@lru_cache(2 * HISTORY_LENGTH)
def compare_suggestions(suggestions: tuple[Suggestion, ...], labels: ImageLabels) -> Outcome:
    """A suggestion of the wrong class is both false and a miss."""
    shown = [suggestion for suggestion in suggestions if suggestion.margin >= 0]
    boxes = stack_boxes([suggestion.box for suggestion in shown])
    margins, names = (
        np.array([item.margin for item in shown]),
        np.array([item.box.label for item in shown], object),
    )
    detections = Detections(boxes[:, :4], boxes[:, 4], margins, np.ones(len(shown)), names)
    hit_count = false_count = 0
    for name in set(names):
        objects = stack_boxes([box for box in labels.objects if box.label == name])
        ignored = stack_boxes([box for box in labels.ignored_regions if box.label in (name, "")])
        matched = match(objects, detections[names == name], Rule("iou"), ignored).matched
        hit_count += int((matched >= 0).sum())
        false_count += int((matched == FALSE_POSITIVE).sum())
    return Outcome(len(labels.objects), hit_count, false_count)


def summarise_outcomes(outcomes: Sequence[Outcome]) -> dict[str, object]:
    """Return the recall and precision of the recent `outcomes`, each None if undefined, and F1 by image."""
    recent = outcomes[-RECENT_IMAGE_COUNT:]
    object_count, hit_count, false_count = map(sum, zip((0, 0, 0), *recent, strict=True))
    return {
        "image_count": len(recent),
        "recall": hit_count / object_count if object_count else None,
        "precision": hit_count / (hit_count + false_count) if hit_count + false_count else None,
        "history": [2 * item.hit_count / sum(item) if any(item) else 1 for item in outcomes],
    }
