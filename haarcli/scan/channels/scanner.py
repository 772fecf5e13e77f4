"""The `Scanner` for fern views, which use one pyramid whatever their labels, shapes and angles."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from haarcli.geometry import create_regression_rules
from haarcli.jit import Kernel, create_record, create_records
from haarcli.model import MIN_FIRST_SCALE, FernView, RefinedView, Size
from haarcli.model.channels import CELL_SIDE
from haarcli.pipeline import Pipeline, ScanLimits, Step, create_placeholder_image, create_request
from haarcli.scan.channels import layout
from haarcli.scan.channels.compiler import ChannelTileLayout, InterleavedPatchLayout, compile_program
from haarcli.scan.channels.step_layout import FERN_SCANNER, FERN_VIEW, FernViews
from haarcli.scan.common.layout import ALL_IMAGE_TYPES
from haarcli.scan.common.scanner import Scanner, get_size_defaults, scale_box_sizes

START_SCAN = Step(Kernel("scan.channels.kernels.levels.start_scan"))
_plan_levels = Kernel("scan.channels.kernels.levels.plan_levels")
_scan_tiles = Kernel("scan.channels.kernels.steps.scan_tiles")
_collect_windows = Kernel("scan.channels.kernels.steps.collect_windows")
_collect_proposals = Kernel("scan.channels.kernels.steps.collect_proposals")


class FernScanner(Scanner):
    """Up to MAX_CASCADES single-stage views with equal `scoring` and default scale factor.

    Its steps are one that plans the levels, and those that scan any given levels.
    """

    supports_level_step = True  # whether LEVEL_STEP gives a cheaper, unbiased sample of the hits

    def __init__(self, views: Sequence[FernView]) -> None:
        self.views = views
        self.scale_factor = views[0].scan_params.scale_factor

    def list_steps(self, view_indices: Sequence[int], image_types: int) -> list[Step]:
        return [self.create_plan_step(image_types=image_types), *self.list_window_steps(view_indices)]

    def create_plan_step(self, **fields: Any) -> Step:
        """`fields` replace those of its FERN_SCANNER record."""
        return Step(_plan_levels, (self._create_constants(range(len(self.views)), **fields),))

    def list_window_steps(self, view_indices: Sequence[int]) -> list[Step]:
        return [
            START_SCAN,
            self._scan_step,
            self._create_collect_step(view_indices, adds_proposal_scores=False),
        ]

    def list_proposal_steps(
        self, sources: Sequence[int], min_scores: Sequence[float], *, regresses_angles: bool
    ) -> list[Step]:
        """Return the steps that scan the levels, and append each view's merged windows to `proposals`."""
        constants = self._create_constants(sources), np.array(min_scores, float), int(regresses_angles)
        return [START_SCAN, self._scan_step, Step(_collect_proposals, constants)]

    def list_box_sizes(self, size: Size, limits: ScanLimits, **fields: Any) -> np.ndarray:
        (levels,) = Pipeline([self.create_plan_step(**fields)], levels=np.int64).run_steps(
            create_placeholder_image(size), create_request(limits)
        )
        columns = levels.reshape(-1, layout.LEVEL_SIZE).T
        scales = (columns[layout.LEVEL_RATIO] << columns[layout.LEVEL_OCTAVE]) / layout.RATIO_ONE
        return scale_box_sizes(self.views, scales, columns[layout.LEVEL_CASCADES])

    @cached_property
    def _scan_step(self) -> Step:
        tile = ChannelTileLayout(self.views)
        return self._create_scan_step(_scan_tiles, tile, tile.tiling)

    def _create_scan_step(
        self, kernel: Kernel, tile: ChannelTileLayout | InterleavedPatchLayout, *constants: Any
    ) -> Step:
        program = compile_program(
            [
                (view.cascade, view.regressor, offsets)
                for view, offsets in zip(self.views, tile.offsets, strict=True)
            ]
        )
        return Step(kernel, (*constants, program), lambda: (tile.allocate_scratch(),), is_parallel=True)

    def _create_collect_step(self, view_indices: Sequence[int], *, adds_proposal_scores: bool) -> Step:
        return Step(_collect_windows, (self._create_constants(view_indices), int(adds_proposal_scores)))

    def _create_constants(self, sources: Sequence[int], **fields: Any) -> FernViews:
        views, scoring = self.views, self.views[0].scoring
        defaults = {
            "view_count": len(views),
            "image_types": ALL_IMAGE_TYPES,
            "scale_factor": self.scale_factor,
            "max_scale_factor": scoring.max_scale_factor,
            "min_first_scale": MIN_FIRST_SCALE,
            "inset": min(min(view.box_size) * (0.5 - view.scan_params.overhang) for view in views)
            / CELL_SIDE,
            "level_step": max(1, min(view.scan_params.step or CELL_SIDE for view in views) // CELL_SIDE),
            "sum_weight": scoring.sum_weight,
            "max_box_delta": scoring.max_box_delta,
            "proposal_rules": create_regression_rules(scoring.proposal_nms),
            "finest_scale": 1,
        }
        calibrations, ranges = concatenate_calibrations(views)
        records = create_records(
            FERN_VIEW,
            source=sources,
            box_width=[view.box_size[0] for view in views],
            box_height=[view.box_size[1] for view in views],
            angle=[view.angle for view in views],
            first_scale=[view.scan_params.first_scale for view in views],
            range_start=[view.size_range[0] / view.object_size for view in views],
            range_end=[(view.size_range[1] or math.inf) / view.object_size for view in views],
            sizes=[get_size_defaults(view.scan_params) for view in views],
            calibration=ranges,
        )
        intercepts = np.array([view.regressor.intercepts for view in views], float)
        return FernViews(create_record(FERN_SCANNER, **defaults | fields), records, intercepts, calibrations)


def concatenate_calibrations(
    views: Sequence[FernView | RefinedView],
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return the calibration rows of all `views`, and the range of each."""
    starts = accumulate((len(view.calibration) for view in views), initial=0)
    return np.concatenate([view.calibration for view in views], dtype=float), list(pairwise(starts))
