"""A view whose cascade consists of ferns over feature channels."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self
lazy import textwrap

import numpy as np

from haarcli.model import ferns
from haarcli.model.channels import CELL_SIDE, CHANNEL_COUNT, compute_mirrored_cells
from haarcli.model.ferns import NO_REGRESSION, BoxRegressor, FernCascade
from haarcli.model.scan_params import FERN_SCAN_PARAMS, ScanParams
from haarcli.model.scoring import DEFAULT_SCORING, ScoringParams
from haarcli.model.validation import MAX_WINDOW_SIDE, freeze_array, require_angle, require_condition
from haarcli.model.views import (
    ANY_IMAGES,
    DESCRIPTION_WIDTH,
    IMAGE_TYPES,
    FeatureMaps,
    View,
    format_histogram,
)
lazy from haarcli.formatting import escape_control_characters

MAX_CALIBRATION = 200  # score units; a window's weight is exp(score), which must stay finite
MIN_BOX_SIDE = 2  # pixels: a single cell
MAX_BOX_SIDE = 2 * MAX_WINDOW_SIDE  # pixels; a box may be larger than its window
MAX_OBJECT_SIZE = 1e6  # pixels; beyond any image

_EDGE_DIRECTIONS = ("right", "down-right", "down", "down-left", "left", "up-left", "up", "up-right")
CHANNEL_NAMES = (
    *("contrast", "gradient", "luma", "broad contrast", "redness", "blueness"),
    *(f"edge {direction}" for direction in _EDGE_DIRECTIONS),
    *(f"line {direction}" for direction in ("vertical", "rising", "horizontal", "falling")),
)


@dataclass(frozen=True, eq=False)
class FernView(View):
    """An object's size is the square root of its box's area. The scan applies `angle` to upright tests."""

    cascade: FernCascade
    box_size: tuple[float, float]  # pixels at scale 1, before regression and rotation
    label: str = "object"
    scan_params: ScanParams = FERN_SCAN_PARAMS
    regressor: BoxRegressor = NO_REGRESSION
    angle: float = 0.0  # degrees, counter-clockwise on screen
    size_range: tuple[float, float] = (0, 0)  # object sizes beyond which other views take over; 0 is no limit
    # Rows of an object size and the score offset at that size, interpolated linearly.
    calibration: np.ndarray = field(default_factory=lambda: np.array([[1.0, 0.0]]))
    # The proposal stage: a faster view that scans with this view's scan_params, angle and size_range.
    proposer: FernView | None = None
    horizontal_flip: bool = False  # whether the mirrored view is evaluated too, on the same proposals
    image_type: str = ANY_IMAGES
    scoring: ScoringParams = DEFAULT_SCORING

    needs_colour = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_condition(self.scan_params.grouping == "votes", 'a fern view must have the grouping "votes"')
        require_angle(self.angle)
        self._freeze_pair("box_size", MIN_BOX_SIDE, MAX_BOX_SIDE)
        self._freeze_pair("size_range", 0, MAX_OBJECT_SIZE)
        require_condition(not (self.proposer and self.proposer.proposer), "a proposer cannot have a proposer")
        require_condition(isinstance(self.horizontal_flip, bool), "both_ways must be true or false")
        require_condition(self.image_type in IMAGE_TYPES, f"pictures must be one of {', '.join(IMAGE_TYPES)}")
        cells = self.regressor.cells
        require_condition(
            (cells >= 0) & (cells < self.cascade.cell_count),
            "the regression reads a cell that does not exist",
        )
        freeze_calibration(self)

    def _freeze_pair(self, name: str, minimum: float, maximum: float) -> None:
        pair = freeze_array(self, name, np.float64)
        require_condition(
            len(pair) == 2 and ((minimum <= pair) & (pair <= maximum)).all(), f"{name} is out of range"
        )
        object.__setattr__(self, name, tuple(pair.tolist()))

    @property
    def object_size(self) -> float:
        """The size of an object at scale 1."""
        return math.sqrt(math.prod(self.box_size))

    @cached_property
    def fingerprint(self) -> tuple[object, ...]:
        """Equal for views that give a window the same decision, score and box."""
        parts = (
            *vars(self.cascade).values(),
            *vars(self.regressor).values(),
            self.calibration,
            self.box_size,
        )
        return (*(np.asarray(part).tobytes() for part in parts), self.scoring)

    def offset_scores(self, offset: float) -> Self:
        return replace(self, calibration=self.calibration + np.array([0, round(offset, 3)]))

    def _replace_orientation(self, angle: float, mirror: bool, pair: str) -> Self:
        return replace(mirror_view(self) if mirror else self, angle=angle)

    def describe_properties(self) -> dict[str, str]:
        cascade, params, regression_cell_count = self.cascade, self.scan_params, len(self.regressor.cells)
        angles = ", ".join(f"{round(self.angle + angle, 1):g}" for angle in params.angles or (0,))
        channels = cascade.tests[..., ferns.TEST_FIRST_CELL] // (cascade.cell_count // CHANNEL_COUNT)
        regression = (
            f", corrected by regression on {regression_cell_count} cells" if regression_cell_count else ""
        )
        properties = {
            "label": escape_control_characters(self.label),
            "type": "ferns on channels, soft cascade",
            "window": "{}x{}".format(*cascade.size),
            "box": "{:.4g}x{:.4g}".format(*self.box_size) + regression,
            "sizes": self.format_size_limits(),
            "angles": textwrap.fill(f"{angles} degrees", DESCRIPTION_WIDTH),
            "threshold": "none" if params.min_score is None else f"{params.min_score:g}",
            "substages": str(cascade.stage_count),
            "ferns": f"{len(cascade)} of depth {cascade.depth}",
            "tests": format_histogram(Counter(CHANNEL_NAMES[channel] for channel in channels.ravel())),
        }
        if self.horizontal_flip:
            properties["mirrored"] = "also evaluated flipped horizontally"
        if self.image_type != ANY_IMAGES:
            properties["images"] = self.image_type
        if self.proposer:
            proposer = self.proposer.cascade
            properties["proposer"] = f"{len(proposer)} ferns on a {proposer.width}x{proposer.height} window"
        return properties

    def format_size_limits(self) -> str:
        scanning_view, params = self.proposer or self, self.scan_params
        box_size, object_size = np.array(scanning_view.box_size), scanning_view.object_size
        min_scale = max(
            params.first_scale, self.size_range[0] / object_size, *(params.min_size or 0) / box_size
        )
        max_scale = min(
            (self.size_range[1] or math.inf) / object_size, *(params.max_size or math.inf) / box_size
        )
        min_box, max_box = ("{:.0f}x{:.0f}".format(*scale * box_size) for scale in (min_scale, max_scale))
        return f"{min_box} and larger" if max_scale == math.inf else f"{min_box} to {max_box}"

    def render_features(self, count: int) -> FeatureMaps:
        read_counts, fern_count = self.cascade.count_cell_reads(count), len(self.cascade)
        intensities = np.sqrt(read_counts / read_counts.max()).repeat(CELL_SIDE, 1).repeat(CELL_SIDE, 2)
        title = (
            f"{self.label[:40]}: the cells that the first {min(count, fern_count)} of {fern_count} ferns read"
            f"{', before rotation' if self.angle else ''}. "
            f"White is {read_counts.max()} times; yellow is the box"
        )
        return FeatureMaps(title, list(intensities), list(CHANNEL_NAMES), self.box_size, 0)


def freeze_calibration(view: View) -> None:
    sizes, offsets = freeze_array(view, "calibration", np.float32, (2,)).T
    require_condition(
        len(sizes) and (np.diff(sizes, prepend=0) > 0).all(), "the calibration's sizes must increase"
    )
    require_condition(np.abs(offsets) <= MAX_CALIBRATION, "the calibration is out of range")


def mirror_view[ViewType: FernView](view: ViewType) -> ViewType:
    """Return a view for the horizontally flipped object."""
    mirrored_cells = np.append(compute_mirrored_cells(*view.cascade.size), ferns.NO_CELL)
    tests = view.cascade.tests.copy()
    tests[..., : ferns.TEST_THRESHOLD] = mirrored_cells[tests[..., : ferns.TEST_THRESHOLD]]
    signs, regressor = np.ones(ferns.DELTA_COUNT), view.regressor
    signs[[ferns.DELTA_X, ferns.DELTA_ANGLE]] = -1
    return replace(
        view,
        cascade=replace(view.cascade, tests=tests),
        regressor=BoxRegressor(
            mirrored_cells[regressor.cells], regressor.weights * signs, regressor.intercepts * signs
        ),
        proposer=view.proposer and mirror_view(view.proposer),
    )


def expand_mirrored_views(view: FernView) -> list[FernView]:
    """Return `view` and, if it has `horizontal_flip`, its mirrored form with the same proposer."""
    if not view.horizontal_flip:
        return [view]
    return [view, replace(mirror_view(replace(view, proposer=None)), proposer=view.proposer)]
