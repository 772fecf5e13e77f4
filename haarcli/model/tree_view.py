"""A view whose cascade consists of trees over Haar or LBP features."""

import logging
from dataclasses import dataclass, replace
from typing import Self
lazy import textwrap

import numpy as np

from haarcli.model.features import HaarFeatures, RotatedFeatures
from haarcli.model.scan_params import OPENCV_SCAN_PARAMS, ScanParams
from haarcli.model.scoring import DEFAULT_SCORING, ScoringParams
from haarcli.model.trees import TreeCascade
from haarcli.model.validation import expand_range_indices, require_condition
from haarcli.model.views import ANY_IMAGES, DESCRIPTION_WIDTH, FeatureMaps, View, format_histogram
lazy from haarcli.formatting import escape_control_characters
lazy from haarcli.model.equivalent_features import orient_features
lazy from haarcli.model.rectangles import Symmetry

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TreeView(View):
    """`cascade` is always upright. If there is a `rotation`, the scan evaluates its features instead."""

    cascade: TreeCascade
    label: str = "object"
    scan_params: ScanParams = OPENCV_SCAN_PARAMS
    rotation: RotatedFeatures | None = None
    scoring: ScoringParams = DEFAULT_SCORING

    needs_colour = False
    image_type = ANY_IMAGES

    def __post_init__(self) -> None:
        super().__post_init__()
        require_condition(
            self.scan_params.grouping != "votes", 'only fern views can have the grouping "votes"'
        )
        if self.rotation is not None:
            require_condition(not self.cascade.is_lbp, "LBP features cannot have a rotated form")
            is_paired = len(self.rotation.features) == len(self.cascade.features)
            require_condition(is_paired, "each feature needs one rotated form")

    @property
    def angle(self) -> float:
        return self.rotation.angle if self.rotation else 0.0

    @property
    def window(self) -> RotatedFeatures | TreeCascade:
        """The `width`, `height`, `features` and `normalisation_rect` that the scan uses."""
        return self.rotation or self.cascade

    @property
    def box_size(self) -> tuple[float, float]:
        """The size of the reported box at scale 1, before rotation."""
        return self.cascade.width / self.scan_params.context, self.cascade.height / self.scan_params.context

    @property
    def supports_any_angle(self) -> bool:
        return not self.cascade.is_lbp

    def offset_scores(self, offset: float) -> Self:
        """Tree scores have no calibration offset, so this lowers the threshold instead."""
        threshold = self.scan_params.min_score
        return self if threshold is None else self.replace_scan_params(min_score=round(threshold - offset, 3))

    def _replace_orientation(self, angle: float, mirror: bool, pair: str) -> Self:
        require_condition(
            self.supports_any_angle or angle % 90 == 0,
            f"an LBP model rotates only by multiples of 90 degrees, not by {angle:g}",
        )
        cascade = self.cascade
        if mirror:
            cascade = Symmetry(*cascade.size, mirror=True).transform_cascade(cascade)
        upright = replace(self, cascade=cascade, rotation=None)
        if not angle:
            return upright
        if not isinstance(cascade.features, HaarFeatures):
            return upright._rotate_lbp_cascade(angle)
        return replace(upright, rotation=orient_features(cascade.features, cascade.size, angle, pair))

    def _rotate_lbp_cascade(self, angle: float) -> Self:
        log.warning("an LBP model cannot store its angle: it detects the rotated object, but reports angle 0")
        view = self.replace_cascade(
            Symmetry(*self.cascade.size, int(angle // 90)).transform_cascade(self.cascade)
        )
        if angle % 180 == 0:
            return view
        min_size, max_size = self.scan_params.min_size, self.scan_params.max_size
        return view.replace_scan_params(
            min_size=min_size and min_size[::-1], max_size=max_size and max_size[::-1]
        )

    @property
    def _stage_name(self) -> str:
        """A soft cascade does not record which of its rejection thresholds ended a training stage."""
        return "substage" if self.cascade.cumulative else "stage"

    def describe_properties(self) -> dict[str, str]:
        cascade, trees = self.cascade, self.cascade.trees
        feature_type = "LBP" if cascade.is_lbp else "Haar"
        properties = {
            "label": escape_control_characters(self.label),
            "type": f"{feature_type}, {'soft' if cascade.cumulative else 'hard'} cascade",
            "window": f"{cascade.width}x{cascade.height}",
        }
        if rotation := self.rotation:
            window = f"{rotation.width}x{rotation.height} window at scale {rotation.scale:.3g}"
            properties["angle"] = f"{rotation.angle:g} degrees, in a {window}"
        if non_defaults := self.scan_params.get_non_defaults():
            assignments = ", ".join(f"{name}={value}" for name, value in non_defaults.items())
            properties["scan"] = textwrap.fill(assignments, DESCRIPTION_WIDTH)
        depth = trees.depths.max() + 1
        shape = "all stumps" if depth == 1 else f"{len(trees.features)} nodes, depth up to {depth}"
        tree_counts = " ".join(map(str, np.diff(cascade.stage_starts)))
        return properties | {
            f"{self._stage_name}s": str(cascade.stage_count),
            "trees": f"{len(trees)} ({shape})",
            "trees each" if cascade.cumulative else "per stage": textwrap.fill(
                tree_counts, DESCRIPTION_WIDTH, max_lines=3, placeholder=" ..."
            ),
            "features": format_histogram(cascade.features.count_types()),
        }

    def render_features(self, count: int) -> FeatureMaps:
        cascade, window, rotation = self.cascade, self.window, self.rotation
        node_stages = expand_range_indices(cascade.stage_starts)[expand_range_indices(cascade.trees.starts)]
        indices = cascade.trees.features[:count]
        legend = (
            "dark cells are compared with the white cell" if cascade.is_lbp else "white adds, black subtracts"
        )
        return FeatureMaps(
            f"The features of the first {len(indices)} of {len(node_stages)} nodes: {legend}",
            [window.features.render_feature(index, window.width, window.height) for index in indices],
            [f"{self._stage_name} {stage + 1}" for stage in node_stages[:count]],
            (cascade.width * rotation.scale, cascade.height * rotation.scale) if rotation else None,
            self.angle,
        )
