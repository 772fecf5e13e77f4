"""Which suggestions are still open, and which image is the most useful to label next."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

from haarcli.geometry import estimate_overlaps
from haarcli.labelling.jobs import Suggestion
from haarcli.labelling.labels import ImageLabels, stack_boxes

# A suggestion with this much overlap is on an existing box, or repeats a rejected one.
LABELLED_IOU = 0.4
LABELLED_INSIDE_FRACTION = 0.8
REJECTED_IOU = 0.6
UNCERTAINTY_SCALE = 3  # of a margin; the uncertainty falls by a factor of e over it
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def filter_open_suggestions(
    suggestions: Sequence[Suggestion], labels: ImageLabels | None
) -> list[Suggestion]:
    """Return the `suggestions` that `labels` do not answer yet."""
    if labels is None:
        return list(suggestions)
    if labels.is_complete or not suggestions:
        return []
    boxes = stack_boxes([suggestion.box for suggestion in suggestions])
    ious, inside_fractions = estimate_overlaps(boxes, stack_boxes(labels.boxes))
    for index, box in enumerate(labels.boxes):
        if not box.is_ignored:  # an object may contain one of another class
            inside_fractions[:, index] *= [suggestion.box.label == box.label for suggestion in suggestions]
    is_answered = ((ious >= LABELLED_IOU) | (inside_fractions >= LABELLED_INSIDE_FRACTION)).any(axis=1)
    boxes[:, 4] = 0  # a rejected box is stored without its angle
    is_answered |= (estimate_overlaps(boxes, stack_boxes(labels.rejected))[0] >= REJECTED_IOU).any(axis=1)
    return list(compress(suggestions, ~is_answered))


def spread_paths(paths: Sequence[str]) -> list[str]:
    """Return `paths` in an order whose every prefix covers them evenly, since neighbours are often alike."""
    return [paths[index] for index in sorted(range(len(paths)), key=lambda index: index * GOLDEN_RATIO % 1)]


def compute_utility(suggestions: Sequence[Suggestion], box_counts: Counter[str]) -> float:
    """Sum the uncertainty of the suggestions, with diminishing returns, and more weight for rare classes."""
    uncertainties: dict[str, float] = {}
    for box, margin in suggestions:
        uncertainties[box.label] = uncertainties.get(box.label, 0) + math.exp(
            -abs(margin) / UNCERTAINTY_SCALE
        )
    return sum(math.log1p(total) / math.sqrt(1 + box_counts[label]) for label, total in uncertainties.items())


def choose_image(
    candidates: Sequence[str], suggestions: Mapping[str, Sequence[Suggestion]], box_counts: Counter[str]
) -> str:
    """Return the one of `candidates` with the highest utility, or the first if none has suggestions."""
    return max(candidates, key=lambda path: compute_utility(suggestions.get(path, ()), box_counts))
