"""What post-optimisation changed, as measured on held-out images."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from haarcli.formatting import escape_control_characters, format_count
from haarcli.model import ANY_IMAGES, Model


class HeldOutImages(StrEnum):
    """How the held-out images relate to those that the original model was fitted on."""

    UNSEEN = "unseen"
    NEAR_DUPLICATES = "near-duplicates"  # unseen, but some resemble seen ones
    SEEN = "seen"
    UNKNOWN = "unknown"  # the model's training record is missing or incomplete


HELD_OUT_NOTES = {
    HeldOutImages.UNSEEN: "The original model was not trained on the held-out images.",
    HeldOutImages.NEAR_DUPLICATES: "The held-out images are new, but most resemble the model's training "
    "images, so both figures may be too high.",
    HeldOutImages.SEEN: "The model was trained on all or nearly all of these images, or on copies, so the "
    "figures favour the original. For a fair comparison, add new images to --pos.",
    HeldOutImages.UNKNOWN: "The model has no complete record of its training images. If it was trained on "
    "some of these, the figures favour the original.",
}


class Change(NamedTuple):
    """A rate before and after, and the number of samples that it is measured on."""

    before: float = math.nan
    after: float = math.nan
    samples: int = 0

    @property
    def gain(self) -> float:
        return self.after - self.before

    def format_columns(self) -> str:
        rates = (f"{rate:.2%}" if self.samples else "-" for rate in (self.before, self.after))
        return "{:>8}{:>9}{:>9,}".format(*rates, self.samples)


NOT_MEASURED = Change()


class StageChange(NamedTuple):
    """Both versions of a stage, on windows that reach it and that its fit did not see."""

    trees: int
    changed: bool
    hits: Change
    false_alarms: Change


@dataclass(frozen=True)
class ClassChange:
    label: str
    image_type: str = ANY_IMAGES  # that these views run on
    skipped: str = ""  # the reason, if the class could not be tuned
    changed: bool = False  # whether tuning found anything to change
    accepted: bool = False
    average_precision: Change | None = None  # where whole images were validated
    recall: Change = NOT_MEASURED  # this and the next two are at the model's threshold
    false_boxes: Change = NOT_MEASURED  # per image
    false_per_image: Change = NOT_MEASURED  # the windows that are merged into those boxes
    fold_count: int = 0
    held_out_images: HeldOutImages = HeldOutImages.UNKNOWN
    retrained: bool = False  # whether the refinement stage was trained again, and not extended
    reframed: bool = False  # whether the labels were moved to the model's box convention
    has_jittered_backgrounds: bool = False  # in place of held-out ones
    stages: list[StageChange] = field(default_factory=list)  # if they were tuned in turn

    def format_lines(self) -> list[str]:
        name = escape_control_characters(self.label) + f", in {self.image_type} images" * (
            self.image_type != ANY_IMAGES
        )
        if self.skipped:
            return [f"{name}: unchanged; it {self.skipped}."]
        if self.accepted:
            lines = [f"{name}: tuned{', with a new refinement stage' * self.retrained}."]
        elif self.changed:
            lines = [f"{name}: unchanged, since tuning is not clearly better; --force overrides this."]
        else:
            lines = [f"{name}: unchanged, since it makes too few errors here to learn from."]
        if self.stages:
            columns = "  before    after  windows"
            lines += [f"{'':16}{'Hit rate':<28}False-alarm rate", f"  Stage Trees {columns}  {columns}"]
            lines += [
                f"{number:7}{stage.trees:6} {stage.hits.format_columns()}  "
                f"{stage.false_alarms.format_columns()}" + ("" if stage.changed else "  unchanged")
                for number, stage in enumerate(self.stages, 1)
            ]
        rows = [
            ("Average precision", self.average_precision, ".1%"),
            ("Recall", self.recall, ".1%"),
            ("False positives per image", self.false_boxes, ".2f"),
            ("Windows merged into those", self.false_per_image, ".1f"),
        ]
        lines += [
            f"  {title:26}{change.before:>7{spec}} -> {change.after:{spec}}"
            for title, change, spec in rows
            if change
        ]
        objects, images = (
            format_count(self.recall.samples, "object"),
            format_count(self.false_boxes.samples, "image"),
        )
        lines.append(f"  Validated on {objects} and {images}, in {format_count(self.fold_count, 'fold')}.")
        lines.append(f"  {HELD_OUT_NOTES[self.held_out_images]}")
        if self.has_jittered_backgrounds:
            lines.append(
                "  All --neg images were fitted, and validated as copies with shifts, other lighting and "
                "noise."
            )
        if self.reframed:
            lines.append(
                "  The labels box the objects differently from the model, which keeps its own convention."
            )
        return lines


@dataclass(frozen=True)
class PostoptResult:
    model: Model  # a class that was not accepted is unchanged in it
    classes: list[ClassChange]
    seconds: float

    @property
    def accepted(self) -> bool:
        return any(change.accepted for change in self.classes)

    def summary(self) -> str:
        """Return the report that `haar postopt` prints."""
        lines = [line for change in self.classes for line in change.format_lines()]
        lines.append(
            "Figures are before -> after, on images that were not fitted. Those images did set the "
            "thresholds, so confirm the result with `haar eval` on other images."
        )
        lines.append(
            f"{'' if self.accepted else 'The result is the original model. '}It took {self.seconds:.1f} s."
        )
        return "\n".join(lines)
