"""How an image is scanned with a cascade, and how the accepted windows are grouped into boxes."""

from dataclasses import asdict, dataclass
from typing import Any

from haarcli.model.validation import MAX_ANGLE, require_condition
from haarcli.ranges import Range

MAX_ANGLES = 360  # in a list; one a degree
MIN_FIRST_SCALE = 0.5  # enlarging an image twofold already quadruples the scan's cost
GROUPINGS = ("opencv", "evidence", "votes")  # by window count, by total window weight, by box voting
_RANGES = {
    "step": Range(1, 8, is_integer=True),
    "overhang": Range(0, 0.4),
    "context": Range(1, 2),
    "first_scale": Range(MIN_FIRST_SCALE, 1),
    "min_contrast": Range(0.1, 128),
    "scale_factor": Range(1.01, 4),
    "min_score": Range(-(10**9), 10**9),
}
_SIDE_RANGE = Range(1, 10**6, is_integer=True)  # pixels; beyond any image
_ANGLE_RANGE = Range(-MAX_ANGLE, MAX_ANGLE)

Size = tuple[int, int]


@dataclass(frozen=True)
class ScanParams:
    """The defaults are OpenCV's behaviour. A detector's options override the fields of the same name."""

    # Pixels between windows. None is OpenCV's rule: 2 below scale 2 and 1 from there, skipping the window
    # after a first-stage rejection. A fixed step gives scores that do not depend on the scale factor.
    step: int | None = None
    overhang: float = 0.0  # the fraction of a box that may lie outside the image
    context: float = 1.0  # the window is this many times as wide and tall as the reported box
    first_scale: float = 1.0  # below 1, the image is enlarged to detect objects smaller than the window
    min_contrast: float = 10.0  # a window's standard deviation must exceed this
    scale_factor: float = 1.1
    min_size: Size | None = None
    max_size: Size | None = None
    angles: tuple[float, ...] | None = None  # degrees, added to the view's angle
    grouping: str = "opencv"  # one of GROUPINGS
    min_score: float | None = None

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if getattr(self, name) is not None or getattr(ScanParams, name) is not None:
                allowed.check_value(name, getattr(self, name))
        require_condition(self.grouping in GROUPINGS, f"grouping must be one of {', '.join(GROUPINGS)}")
        for name in ("min_size", "max_size"):
            self._freeze_sequence(name, range(2, 3), _SIDE_RANGE, "a width and a height in pixels")
        if self.min_size and self.max_size:
            is_ordered = all(low <= high for low, high in zip(self.min_size, self.max_size, strict=True))
            require_condition(is_ordered, "min_size is larger than max_size")
        self._freeze_sequence("angles", range(1, MAX_ANGLES + 1), _ANGLE_RANGE, f"1 to {MAX_ANGLES} angles")

    def _freeze_sequence(self, name: str, lengths: range, item_range: Range, expected: str) -> None:
        if (values := getattr(self, name)) is not None:
            has_length = isinstance(values, tuple | list) and len(values) in lengths
            require_condition(
                has_length and all(map(item_range.contains_value, values)), f"{name} must be {expected}"
            )
            object.__setattr__(self, name, tuple(values))

    def get_non_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != getattr(ScanParams, name)}


OPENCV_SCAN_PARAMS = ScanParams()
SOFT_TREE_SCAN_PARAMS = ScanParams(
    step=2, overhang=0.15, min_contrast=4.0, grouping="evidence", min_score=0.0
)
FERN_SCAN_PARAMS = ScanParams(step=2, overhang=0.3, scale_factor=2**0.25, grouping="votes", min_score=2.0)
