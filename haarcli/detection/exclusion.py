"""One label for each object, among the classes of a refiner."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from haarcli.detection.layout import NO_LABEL
from haarcli.jit import Kernel
from haarcli.model import View
from haarcli.pipeline import Step

_mark_duplicates = Kernel("detection.kernels.results.mark_duplicates")


class Exclusion(NamedTuple):
    """Equal for the views whose classes compete for an object."""

    first_fern: bytes  # of the classifier; post-optimisation only appends ferns, so it identifies a training
    min_iou: float


def get_exclusion(view: View) -> Exclusion | None:
    """Return None unless `view` is one of several classes of a refiner."""
    if not (refiner := view.get_refiner()) or (classifier := refiner.classifier).output_count == 1:
        return None
    first_fern = classifier.tests[:1].tobytes() + classifier.leaf_values[:1].tobytes()
    return Exclusion(first_fern, refiner.exclusive_iou)


def list_exclusive_labels(views: Sequence[View]) -> dict[Exclusion, set[str]]:
    """Return each set of several labels among `views` that compete for an object."""
    labels: dict[Exclusion, set[str]] = {}
    for view in views:
        if exclusion := get_exclusion(view):
            labels.setdefault(exclusion, set()).add(view.label)
    return {exclusion: names for exclusion, names in labels.items() if len(names) > 1}


def select_views_for_labels(views: Sequence[View], labels: Collection[str]) -> list[View]:
    """Return the views on which the boxes of `labels` depend: their own, and those of competing classes."""
    required = set(labels).union(
        *(names for names in list_exclusive_labels(views).values() if not names.isdisjoint(labels))
    )
    return [view for view in views if view.label in required]


def create_exclusion_step(
    exclusion: Exclusion, rivals: Collection[str], labels: Sequence[str | None], threshold: float
) -> Step:
    """Return the step in which the `rivals` compete. `labels` has the label of each group, or None."""
    indices = {label: index for index, label in enumerate(labels) if label in rivals}
    label_indices = np.array([indices.get(label, NO_LABEL) for label in labels], np.int64)
    return Step(_mark_duplicates, (label_indices, float(exclusion.min_iou), float(threshold)))
