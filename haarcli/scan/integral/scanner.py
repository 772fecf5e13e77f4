"""The `Scanner` for tree views, which use the same pyramid levels and integral images."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from haarcli.jit import Kernel, create_record, create_records
from haarcli.model import Size, TreeView
from haarcli.pipeline import Pipeline, ScanLimits, Step, create_placeholder_image, create_request
from haarcli.scan.common.layout import ALL_IMAGE_TYPES, MAX_CASCADES
from haarcli.scan.common.scanner import Scanner, get_size_defaults, scale_box_sizes
from haarcli.scan.integral import layout
from haarcli.scan.integral.compiler import CascadeCompiler, compile_program
from haarcli.scan.integral.step_layout import (
    ALL_ROWS,
    OPENCV_COARSE_STEP,
    OPENCV_FINE_STEP,
    TREE_SCANNER,
    TREE_VIEW,
)
from haarcli.scan.integral.tiling import allocate_window_scratch

_plan_levels = Kernel("scan.integral.kernels.levels.plan_levels")
_apply_opencv_quirks = Kernel("scan.integral.kernels.levels.apply_opencv_quirks")
_scan_pass = Kernel("scan.integral.kernels.steps.scan_pass")
_collect_windows = Kernel("scan.integral.kernels.steps.collect_windows")
_START_SCAN = Step(Kernel("scan.integral.kernels.steps.start_scan"))
_FINISH_SCAN = Step(Kernel("scan.integral.kernels.steps.finish_scan"))


class Sampling(NamedTuple):
    """The window positions of a view. Views with equal sampling can scan the same tiles."""

    step: int | None  # None selects OpenCV's rule
    first_scale: float
    scale_factor: float  # the default
    enlargement: float  # of a rotated window
    pad: int  # pixels by which a window may extend past the level

    @classmethod
    def from_view(cls, view: TreeView) -> Sampling:
        params = view.scan_params
        enlargement = view.rotation.scale if view.rotation else 1.0
        short_side, pad = enlargement * min(view.cascade.size), 0.0
        if enlargement > 1:  # the centre gets as near the border as that of an upright window
            pad += (max(view.window.width, view.window.height) - short_side) / 2
        pad += short_side * (1 - (1 - 2 * params.overhang) / params.context) / 2
        return cls(params.step, params.first_scale, params.scale_factor, enlargement, math.ceil(pad))

    @property
    def matches_opencv(self) -> bool:
        return self.step is None and self.enlargement == 1

    @property
    def coarse_step(self) -> int:
        return round((self.step or OPENCV_COARSE_STEP) * self.enlargement)

    @property
    def fine_step(self) -> int:
        return round(OPENCV_FINE_STEP * self.enlargement)


def create_level_records(sizes: np.ndarray, pad: int = 0, cascade_masks: ArrayLike = 1) -> np.ndarray:
    """Return records that scan all rows of levels of (n, 2) `sizes`, with the cascades in each bit mask."""
    levels = np.zeros((len(sizes), layout.LEVEL_SIZE), np.int64)
    levels[:, layout.LEVEL_WIDTH : layout.LEVEL_HEIGHT + 1] = sizes
    levels[:, layout.LEVEL_PAD] = pad
    levels[:, layout.LEVEL_END_ROW] = ALL_ROWS
    levels[:, layout.LEVEL_CASCADES] = cascade_masks
    return levels


class CompiledCascades:
    """Cascades compiled for one pair of window steps."""

    def __init__(
        self, compilers: Sequence[CascadeCompiler], steps: tuple[int, int], *, skips: bool = False
    ) -> None:
        self.tile_layout, self.program = compile_program(compilers, steps, skips)
        self._node_mask_size = max(compiler.node_mask_size for compiler in compilers)

    def create_step(self, *, is_fine: bool) -> Step:
        constants = int(is_fine), self.tile_layout.tiling, self.program
        return Step(_scan_pass, constants, self._allocate_scratch, is_parallel=True)

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline([_START_SCAN, self.create_step(is_fine=False), _FINISH_SCAN], hits=np.int32)

    def scan_levels(self, image: np.ndarray, levels: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return the hit records for a contiguous grey `image`, by cascade, level, row and column."""
        (hits,) = self._pipeline.run_steps(image, threads=threads, inputs={"levels": levels})
        return hits.reshape(-1, layout.HIT_SIZE)

    def _allocate_scratch(self) -> tuple[Any, ...]:
        window_scratch = allocate_window_scratch(self.tile_layout, self.program, self._node_mask_size)
        return self.tile_layout.allocate_scratch(), window_scratch


class TreeScanner(Scanner):
    """Up to MAX_CASCADES views with equal `Sampling`, `scoring` and feature type.

    With `has_opencv_quirks`, the single view visits exactly the scales and rows that `detectMultiScale` does.
    """

    def __init__(self, views: Sequence[TreeView], *, has_opencv_quirks: bool = False) -> None:
        self._views, self._has_opencv_quirks = views, has_opencv_quirks
        self.sampling = Sampling.from_view(views[0])

    @cached_property
    def _compilers(self) -> list[CascadeCompiler]:
        return [CascadeCompiler(view) for view in self._views]

    @cached_property
    def coarse_cascades(self) -> CompiledCascades:
        return self._compile_cascades(self.sampling.coarse_step)

    def _compile_cascades(self, step: int) -> CompiledCascades:
        return CompiledCascades(self._compilers, (step, step), skips=self.sampling.matches_opencv)

    def list_steps(self, view_indices: Sequence[int], image_types: int) -> list[Step]:
        scanner, views = self._create_constants(view_indices, image_types)
        steps = [Step(_plan_levels, (scanner, views))]
        if self._has_opencv_quirks:
            steps.append(Step(_apply_opencv_quirks, (views,)))
        steps += _START_SCAN, self.coarse_cascades.create_step(is_fine=False)
        if not self.sampling.step:
            steps.append(self._compile_cascades(self.sampling.fine_step).create_step(is_fine=True))
        return [*steps, Step(_collect_windows, (scanner, views))]

    def list_box_sizes(self, size: Size, limits: ScanLimits) -> np.ndarray:
        step = Step(_plan_levels, self._create_constants(range(len(self._views)), ALL_IMAGE_TYPES))
        levels, scales = Pipeline([step], levels=np.int64, scales=np.float32).run_steps(
            create_placeholder_image(size), create_request(limits)
        )
        masks = levels[layout.LEVEL_CASCADES :: layout.LEVEL_SIZE]
        return np.rint(scale_box_sizes(self._views, scales, masks))

    def _create_constants(
        self, view_indices: Sequence[int], image_types: int
    ) -> tuple[np.ndarray, np.ndarray]:
        views, sampling, scoring = self._views, self.sampling, self._views[0].scoring
        scanner = create_record(
            TREE_SCANNER,
            view_count=len(views),
            image_types=image_types,
            has_fixed_step=bool(sampling.step),
            matches_opencv=sampling.matches_opencv,
            first_scale=sampling.first_scale,
            scale_factor=sampling.scale_factor,
            enlargement=sampling.enlargement,
            pad=sampling.pad,
            window_area=(sampling.coarse_step / sampling.enlargement) ** 2 / scoring.unit_area,
            unit_scale_factor=scoring.unit_scale_factor,
            max_scale_factor=scoring.max_scale_factor,
        )
        return scanner, create_records(
            TREE_VIEW,
            source=view_indices,
            window_width=[view.window.width for view in views],
            window_height=[view.window.height for view in views],
            box_width=[view.box_size[0] for view in views],
            box_height=[view.box_size[1] for view in views],
            sizes=[get_size_defaults(view.scan_params) for view in views],
        )


def create_tree_scanners(views: Sequence[TreeView]) -> Iterator[tuple[TreeScanner, Sequence[int]]]:
    """Group `views` into scanners, and yield each with the indices of its views."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, view in enumerate(views):
        groups[Sampling.from_view(view), view.scoring, view.cascade.is_lbp].append(index)
    for group in groups.values():
        for indices in batched(group, MAX_CASCADES, strict=False):
            yield TreeScanner([views[index] for index in indices]), indices
