"""What `train` returns: each class's held-out metrics, advice, and a montage of examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from haarcli.evaluation import AMBER, FALSE_POSITIVE, GREEN, RED, Thumbnail, draw_titled_rows
from haarcli.formatting import escape_control_characters, format_count, format_table
from haarcli.model import Model
from haarcli.training.advice import list_advice
from haarcli.training.trained_class import TrainedClass
from haarcli.training.validation.folds import CONFIDENCE

MONTAGE_COLUMN_COUNT = 10
MAX_MONTAGE_CLASS_COUNT = 20  # three rows each
TABLE_LEGEND = (
    "Recall is the fraction of objects that are found, and precision the fraction of boxes that are right.\n"
    "AP, the average precision, combines both over all thresholds. A dash means not measured."
)


@dataclass(frozen=True)
class TrainingResult:
    """A trained model, and its metrics on held-out data over all classes. An unmeasured rate is None.

    Attributes:
        model: The `Model`.
        classes: Each class's `label`, `views` and `metrics`.
        picture: The path of the montage of held-out examples, or None.
        seconds: The training time.
        notes: Remarks on the labels, which the summary includes.
    """

    model: Model
    classes: Sequence[TrainedClass]
    picture: Path | None  # of the montage of held-out examples
    seconds: float
    notes: Sequence[str] = ()

    @property
    def stages(self) -> int:
        """The stage count of the class with the fewest."""
        return min(trained.stage_count for trained in self.classes)

    @property
    def stop_reason(self) -> str:
        return min(self.classes, key=lambda trained: trained.stage_count).stop_reason

    @property
    def held_out_objects(self) -> int:
        return sum(trained.metrics.object_count for trained in self.classes)

    @property
    def held_out_images(self) -> int:
        return max(trained.metrics.background_count for trained in self.classes)

    @property
    def recall(self) -> float | None:
        hit_count = sum(trained.metrics.hit_count for trained in self.classes)
        return hit_count / self.held_out_objects if self.held_out_objects else None

    @property
    def false_per_image(self) -> float | None:
        false_count = sum(trained.metrics.false_box_count for trained in self.classes)
        return false_count / self.held_out_images if self.held_out_images else None

    def summary(self) -> str:
        """Return the report that `haar train` prints."""
        lines = [f"Trained {self._describe_model()} in {self.seconds:.1f} s."]
        header = (
            "Class",
            "Objects",
            "AP",
            f"{CONFIDENCE:.0%} interval",
            "Recall",
            "Precision",
            "False positives per image",
        )
        lines.append("On images that were held out of training:")
        lines += format_table([header, *map(_format_row, self.classes)])
        lines.append(TABLE_LEGEND)
        lines += *self.notes, *list_advice(self.classes)
        if self.picture:
            lines.append(
                f"Held-out hits, misses and false boxes are in {escape_control_characters(str(self.picture))}"
            )
        return "\n".join(lines)

    def _describe_model(self) -> str:
        views = self.model.views
        if refiner := views[0].get_refiner():
            cascades = format_count(len(refiner.proposers), "proposal cascade")
            fern_count = len(refiner.classifier) + len(refiner.regressor)
            return f"{cascades} and a refinement stage of {fern_count:,} ferns"
        weak_count = format_count(
            sum(int(view.cascade.stage_starts[-1]) for view in views), "weak classifier"
        )
        return f"{format_count(len(views), 'view')} of {format_count(self.stages, 'stage')} ({weak_count})"


def _format_row(trained: TrainedClass) -> tuple[str, ...]:
    metrics, average_precision, interval, precision = trained.metrics, "-", "-", "-"
    if trained.has_full_images and metrics.object_count:
        average_precision = f"{metrics.average_precision:.1%}"
        precision = f"{metrics.hit_count / max(metrics.hit_count + metrics.false_box_count, 1):.1%}"
        if bounds := trained.interval:
            interval = "{:.0%} to {:.0%}".format(*bounds)
    recall = "-" if metrics.recall is None else f"{metrics.recall:.1%}"
    false_per_image = "-" if metrics.false_per_image is None else f"{metrics.false_per_image:.2f}"
    label = escape_control_characters(trained.label)
    return label, f"{metrics.object_count:,}", average_precision, interval, recall, precision, false_per_image


def draw_held_out_montage(classes: Sequence[TrainedClass]) -> np.ndarray:
    """Draw three rows for each class: hits from best to worst, misses, and the most confident false boxes."""
    rows = []
    for trained in [trained for trained in classes if trained.results][:MAX_MONTAGE_CLASS_COUNT]:
        detections = [
            (score, matched, Thumbnail(image, box, f"{score:.1f}"))
            for image, matches, *_ in trained.reported_results
            for score, matched, box in zip(matches.scores, matches.matched, matches.boxes, strict=True)
        ]
        detections.sort(key=lambda detection: -detection[0])
        hits = [thumbnail for _, matched, thumbnail in detections if matched >= 0]
        false_positives = [thumbnail for _, matched, thumbnail in detections if matched == FALSE_POSITIVE]
        misses = [
            Thumbnail(image, box, f"{box[2]:.0f}px")
            for image, matches, *_ in trained.reported_results
            for box in matches.get_missed_boxes()
        ]
        rows += [
            (f"{trained.label}: {len(hits)} found", _sample_evenly(hits), GREEN),
            (f"{trained.label}: {len(misses)} missed", _sample_evenly(misses), AMBER),
            (f"{trained.label}: {len(false_positives)} false", false_positives[:MONTAGE_COLUMN_COUNT], RED),
        ]
    return draw_titled_rows(rows, MONTAGE_COLUMN_COUNT)


def _sample_evenly(thumbnails: list[Thumbnail]) -> list[Thumbnail]:
    indices = np.linspace(0, len(thumbnails) - 1, min(MONTAGE_COLUMN_COUNT, len(thumbnails)), dtype=int)
    return [thumbnails[index] for index in indices]
