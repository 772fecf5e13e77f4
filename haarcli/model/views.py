"""A model, and the interface of its views."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from haarcli.geometry import wrap_angle
from haarcli.model.ferns import FernCascade
from haarcli.model.scan_params import ScanParams
from haarcli.model.scoring import ScoringParams
from haarcli.model.training_record import TrainingRecord
from haarcli.model.trees import TreeCascade
from haarcli.model.validation import require_condition
lazy from haarcli.model.rectangles import snap_angle
lazy from haarcli.model.refiner import Refiner

MAX_VIEWS = 1000  # in a model; bounds the memory that a file can demand
DESCRIPTION_WIDTH = 66  # characters; with its heading, a line fits an 80-column terminal

# The images that a view is run on, as files store them.
ANY_IMAGES = "any"
COLOUR_IMAGES = "colour"
GREY_IMAGES = "grey"
IMAGE_TYPES = (ANY_IMAGES, COLOUR_IMAGES, GREY_IMAGES)


class FeatureMaps(NamedTuple):
    """What a view reads in its window, for display."""

    title: str
    intensities: list[np.ndarray]  # (height, width) each; -1 is black, 1 is white and 0 is not read
    captions: list[str]
    outline_size: tuple[float, float] | None  # pixels; a box at the window's centre
    outline_angle: float  # degrees


class View(ABC):
    """A detector for one pose or size range of a class: a cascade, and how images are scanned with it."""

    needs_colour: ClassVar[bool]
    if TYPE_CHECKING:  # subclasses define these as fields or properties

        @property
        def cascade(self) -> TreeCascade | FernCascade: ...
        @property
        def label(self) -> str: ...
        @property
        def scan_params(self) -> ScanParams: ...
        @property
        def scoring(self) -> ScoringParams: ...
        @property
        def angle(self) -> float: ...
        @property
        def box_size(self) -> tuple[float, float]: ...
        @property
        def image_type(self) -> str: ...

    def __post_init__(self) -> None:
        require_condition(isinstance(self.label, str), "the label must be text")

    @property
    def supports_any_angle(self) -> bool:
        """Whether `apply_rotation` accepts every angle, and not only multiples of 90 degrees."""
        return True

    def get_refiner(self) -> Refiner | None:
        """Return the refinement stage that this view shares with the model's other classes, if any."""
        return None

    @abstractmethod
    def offset_scores(self, offset: float) -> Self:
        """Return a view that reports the boxes whose score plus `offset` reaches this view's threshold."""

    @abstractmethod
    def describe_properties(self) -> dict[str, str]:
        """Return the text that `haar info` prints, by heading."""

    @abstractmethod
    def render_features(self, count: int) -> FeatureMaps:
        """Return maps of what the first `count` tree nodes or ferns read."""

    def apply_rotation(self, angle: float, *, mirror: bool = False, pair: str = "nearest") -> Self:
        """Return a view for the object flipped if `mirror`, then rotated; see `haarcli.rotate`."""
        view, total_angle = self, snap_angle(wrap_angle(angle) + (-self.angle if mirror else self.angle))
        if mirror:
            angles = self.scan_params.angles
            view = self.replace_scan_params(angles=angles and [-scan_angle for scan_angle in angles])
        return view._replace_orientation(total_angle, mirror, pair)

    @abstractmethod
    def _replace_orientation(self, angle: float, mirror: bool, pair: str) -> Self:
        """Flip the upright cascade if `mirror`, and give the view the absolute `angle`."""

    def replace_label(self, label: str) -> Self:
        return replace(self, label=label)  # type: ignore[type-var]

    def replace_cascade(self, cascade: Any) -> Self:
        return replace(self, cascade=cascade)  # type: ignore[type-var]

    def replace_scan_params(self, **changes: Any) -> Self:
        return replace(self, scan_params=replace(self.scan_params, **changes))  # type: ignore[type-var]


def format_histogram(counts: Counter[str]) -> str:
    """Return the total, then a line for each key in descending order of count."""
    total = str(counts.total())
    return "\n".join([total, *(f"{count:>{len(total)}} {key}" for key, count in counts.most_common())])


@dataclass(frozen=True, eq=False)
class Model:
    """The content of a model file, as `load_model`, `train`, `postopt` and `rotate` return it.

    Attributes:
        views: A tuple of detectors, each for one class in one pose or size range. The windows of views with
            the same label are grouped together.
        training_record: Fingerprints of the images that it was trained or post-optimised on, or None.

    Example:
        >>> haarcli.load_model("face-haar").view.cascade.size
        (24, 24)
    """

    views: tuple[View, ...]
    training_record: TrainingRecord | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "views", tuple(self.views))
        require_condition(1 <= len(self.views) <= MAX_VIEWS, f"a model needs 1 to {MAX_VIEWS:,} views")
        groupings = {(view.label, view.scan_params.grouping) for view in self.views}
        require_condition(
            len(groupings) == len(self.labels), "views with the same label must have the same grouping"
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes that it detects."""
        return tuple(dict.fromkeys(view.label for view in self.views))

    @property
    def label(self) -> str:
        """The label of a single-class model."""
        require_condition(len(self.labels) == 1, f"the model has {len(self.labels)} labels, not one")
        return self.views[0].label

    @property
    def view(self) -> View:
        """The view of a single-view model."""
        require_condition(len(self.views) == 1, f"the model has {len(self.views)} views, not one")
        return self.views[0]
