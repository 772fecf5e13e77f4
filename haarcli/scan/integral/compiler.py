"""Compile tree cascades to the flat records that the scan kernel runs; see `layout`."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from haarcli.jit import BOUNDS_CHECKED
from haarcli.model import (
    MAX_TREE_DEPTH,
    HaarFeatures,
    LbpFeatures,
    TreeCascade,
    TreeView,
    expand_range_indices,
    lattices,
)
from haarcli.scan.integral import bounds, layout
from haarcli.scan.integral.compaction import (
    LBP_LOOK_UPS,
    count_compacted_values,
    create_runs,
    plan_compaction,
)
from haarcli.scan.integral.features import compile_lookups, prefers_uint16, split_into_strips
from haarcli.scan.integral.layout import MAX_LANES, Program
from haarcli.scan.integral.tiling import IntegralKey, TileLayout

MIN_BOUND_STAGES = 2  # fewer reject too few windows to repay evaluating the others twice


def _bitcast_float32(values: np.ndarray | float) -> np.ndarray:
    return np.asarray(values, np.float32).view(np.int32)


def _invert_subset_codes(subsets: np.ndarray) -> np.ndarray:
    """Reverse the 256 bits of each row of `subsets`, since the kernel computes complemented LBP codes."""
    return np.packbits(
        np.unpackbits(subsets.astype(np.int32).view(np.uint8)[:, ::-1], axis=1), axis=1, bitorder="little"
    ).view(np.int32)


class _Nodes(NamedTuple):
    """A cascade's node records, concatenated in execution order."""

    constants: list[np.ndarray]  # of the exact stages and, if any, the bound stages; 0 for a look-up
    slots: np.ndarray  # the look-up's row in `points`, or -1 for a constant
    points: np.ndarray
    kept_halves: np.ndarray | None  # with uint16 integrals, the half-words that remain
    stage_starts: np.ndarray
    stage_look_ups: np.ndarray
    initial_margins: np.ndarray | None  # of the bound stages

    def resolve_words(self, offsets: np.ndarray) -> np.ndarray:
        """Return the records, given the `offsets` of `points`."""
        words = np.stack(self.constants) + np.append(offsets, 0).astype(np.int32)[self.slots]
        if self.kept_halves is None:
            return words.ravel()
        return words.view(np.uint16).compress(self.kept_halves, axis=1).view(np.int32).ravel()


class CascadeCompiler:
    """Compiles one view, and caches the part that does not depend on the tile's layout."""

    def __init__(self, view: TreeView) -> None:
        cascade, window = view.cascade, view.window
        self.cascade = cascade
        self._min_contrast = view.scan_params.min_contrast
        self.window_size = (window.width, window.height)
        self.norm_rect = window.normalisation_rect
        self._features = window.features
        self._area = 0 if cascade.is_lbp else int(lattices.count_pixels(self.norm_rect))
        self._get_nodes = cache(self._compile_nodes)
        trees = cascade.trees
        self.prefers_uint16 = prefers_uint16(window.features, trees.features, self.norm_rect)
        tree_stages = expand_range_indices(cascade.stage_starts)
        self._node_stages = node_stages = tree_stages[expand_range_indices(trees.starts)]
        self._node_starts = trees.starts[cascade.stage_starts].astype(np.int64)
        self._headers = np.zeros((len(node_stages), layout.NODE_OPERANDS), np.int32)
        self._stages = np.zeros((cascade.stage_count, layout.STAGE_SIZE), np.int32)
        self._headers[:, layout.NODE_THRESHOLD] = 0 if cascade.is_lbp else _bitcast_float32(trees.splits)
        self._gains, self._net_thresholds = _compute_gains(cascade)
        self._fill_stages()
        self._assign_node_masks(node_stages)
        self.node_mask_size = int(self._headers[:, layout.NODE_CHILD_MASKS].max()) + 2 * MAX_LANES

    def list_integrals(self) -> set[IntegralKey]:
        if isinstance(self._features, LbpFeatures):
            return {(lattices.UPRIGHT, False)}
        used = np.flatnonzero(np.bincount(self._features.rects[:, 0])).tolist()
        norm_lattice = int(self.norm_rect[0])
        return {(lattice, False) for lattice in (*used, norm_lattice)} | {(norm_lattice, True)}

    def compile_records(
        self, tile_layout: TileLayout, skips: bool, starts: tuple[int, int, int]
    ) -> tuple[np.ndarray, ...]:
        """Return the cascade, stage, node and run records. `starts` index the first stage, node and run."""
        first_stage, first_node, first_run = starts
        is_uint16 = tile_layout.is_uint16
        compiled, area = self._get_nodes(is_uint16), self._area
        offsets = tile_layout.compute_offsets(compiled.points[:, 0], compiled.points[:, 1:])
        # An LBP node derives most of its corners by a constant row pitch, so every row must be copied alike.
        read_offsets = offsets
        if self.cascade.is_lbp:
            grid = np.argwhere(np.ones(np.add(self.window_size, 1)))
            read_offsets = np.append(offsets, tile_layout.compute_offsets(lattices.UPRIGHT, grid))
        segments, block_offsets = tile_layout.plan_panel(read_offsets)
        runs, compacted_offsets = create_runs(read_offsets, tile_layout)
        can_compact = compacted_offsets.max() <= np.iinfo(tile_layout.dtype).max
        runs = runs if can_compact else runs[:1]
        norm = tile_layout.compute_norm_offsets(
            self.norm_rect,
            split_into_strips(self.norm_rect[None])[0] if is_uint16 and area else self.norm_rect,
        )
        block_nodes = compiled.resolve_words(block_offsets)
        nodes = np.concatenate(
            [block_nodes, compiled.resolve_words(compacted_offsets), segments, norm], dtype=np.int32
        )

        stages, look_ups = self._list_stages(compiled, skips)
        stages[:, [layout.STAGE_FIRST_NODE, layout.STAGE_END_NODE]] += first_node
        is_bound = stages[:, layout.STAGE_FLAGS] & layout.IS_BOUND != 0
        plan = plan_compaction(
            look_ups, is_bound, len(runs), tile_layout.block_lanes, has_panel=len(segments) > 0, skips=skips
        )
        if not can_compact:
            plan[:, 1] = 1
        stages[:, layout.STAGE_GROUP_END : layout.STAGE_SIZE] = plan + np.array([first_stage, 0, 0, 0])

        record = np.zeros((1, layout.CASCADE_SIZE), np.int32)
        end = first_node + len(nodes)
        record[0, [layout.CASCADE_WIDTH, layout.CASCADE_HEIGHT]] = self.window_size
        record[0, layout.CASCADE_FIRST_STAGE] = first_stage
        record[0, layout.CASCADE_END_STAGE] = first_stage + len(stages)
        record[0, [layout.CASCADE_FIRST_RUN, layout.CASCADE_END_RUN]] = first_run, first_run + len(runs)
        record[0, [layout.CASCADE_CUMULATIVE, layout.CASCADE_SKIPS]] = self.cascade.cumulative, skips
        record[0, [layout.CASCADE_COMPACTED_NODES, layout.CASCADE_NORM_AREA]] = len(block_nodes), area
        record[0, [layout.CASCADE_FIRST_NORM, layout.CASCADE_END_NORM]] = end - len(norm), end
        record[0, layout.CASCADE_FIRST_SEGMENT] = end - len(norm) - len(segments)
        record[0, layout.CASCADE_END_SEGMENT] = end - len(norm)
        record[0, layout.CASCADE_COMPACTED_SIZE] = count_compacted_values(runs, tile_layout)
        record[0, layout.CASCADE_NORM_SCALE] = _bitcast_float32(bounds.compute_norm_scale(max(area, 1)))
        record[0, layout.CASCADE_MAX_INVERSE_NORM] = _compute_max_inverse_norm(
            max(area, 1), self._min_contrast
        )
        return record, stages, nodes, runs

    def _list_stages(self, compiled: _Nodes, skips: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the stage records in execution order, and their look-up counts.

        The bound stages precede the exact ones, except for the first stage if the skip rule needs its result.
        """
        stages, look_ups = self._stages.copy(), compiled.stage_look_ups
        stages[:, layout.STAGE_FIRST_NODE] = compiled.stage_starts[:-1]
        stages[:, layout.STAGE_END_NODE] = compiled.stage_starts[1:]
        if compiled.initial_margins is None:
            return stages, look_ups
        bound_stages, first = stages.copy(), int(skips and not self._has_tight_first_bound())
        bound_stages[:, [layout.STAGE_FIRST_NODE, layout.STAGE_END_NODE]] += compiled.stage_starts[-1]
        bound_stages[:, layout.STAGE_FLAGS] |= layout.IS_BOUND
        bound_stages[:, layout.STAGE_INITIAL_MARGIN] = compiled.initial_margins
        return (
            np.concatenate([stages[:first], bound_stages[first:], stages[first:]]),
            np.concatenate([look_ups, look_ups[first:]]),
        )

    def _has_tight_first_bound(self) -> bool:
        """An LBP split has no rounding error, so the first stage's bound may be as good as its sum."""
        return self._stages[0, layout.STAGE_FLAGS] == layout.IS_LBP and bounds.is_bound_tight(
            self._gains[: self._node_starts[1]], self._net_thresholds[0]
        )

    def _can_bound_stages(self) -> bool:
        """A soft cascade's sum is not bounded, since it accumulates beyond the range of one stage."""
        is_parent = self._headers[:, layout.NODE_CHILD_MASKS] != 0
        return (
            not self.cascade.cumulative
            and self.cascade.stage_count > MIN_BOUND_STAGES
            and np.diff(self._node_starts).max() <= bounds.MAX_STAGE_NODES
            and (
                self.cascade.is_lbp
                or np.bincount(self._node_stages, is_parent).max() <= bounds.MAX_STAGE_PARENTS
            )
            and (self.cascade.is_lbp or self._min_contrast >= bounds.MIN_CONTRAST)
        )

    def _compile_bound_nodes(self, forms: np.ndarray, operands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes' headers and `operands` for the bound stages, and the stages' initial margins."""
        trees, headers, operands = self.cascade.trees, self._headers.copy(), operands.copy()
        gains, margins = bounds.quantise_gains(self._gains, self._net_thresholds, self._node_starts)
        headers[:, layout.NODE_GAIN] = bounds.repeat_halves(gains)
        if isinstance(self._features, HaarFeatures):
            is_general = forms == layout.GENERAL
            divisors = bounds.compute_divisors(self._features, trees.features, trees.splits, self._area)
            weights = operands[is_general, 1::5].view(np.float32)
            operands[is_general, 1::5] = bounds.repeat_halves(
                bounds.quantise_weights(weights, divisors[is_general])
            )
            lower, upper = bounds.quantise_thresholds(
                trees.splits,
                np.where(is_general, divisors, 1),
                operands[:, 0] * is_general,
                self._area,
                self._min_contrast,
            )
            favours_left = self._gains > 0
            headers[:, layout.NODE_THRESHOLD] = bounds.repeat_halves(np.where(favours_left, upper, lower))
            headers[:, layout.NODE_OPPOSITE_THRESHOLD] = bounds.repeat_halves(
                np.where(favours_left, lower, upper)
            )
        return np.hstack([headers, operands]), bounds.repeat_halves(margins)

    def _compile_nodes(self, is_uint16: bool) -> _Nodes:
        trees, has_bounds = self.cascade.trees, is_uint16 and self._can_bound_stages()
        is_general = np.zeros(len(self._features), bool)
        if has_bounds and not self.cascade.is_lbp:
            is_general[trees.features[bounds.exceeds_int16(trees.splits, self._area)]] = True
        lookups = compile_lookups(self._features, is_uint16, is_general)
        forms = lookups.forms[trees.features]
        operands = lookups.constants[trees.features]
        if self.cascade.is_lbp:
            operands[:, 1:9] = _invert_subset_codes(trees.splits)
        records, initial_margins = [np.hstack([self._headers, operands])], None
        if has_bounds and np.mean(forms == layout.GENERAL) <= bounds.MAX_GENERAL_FRACTION:
            bound_records, initial_margins = self._compile_bound_nodes(forms, operands)
            records.append(bound_records)
        layers = self._node_stages * MAX_TREE_DEPTH + trees.depths
        order = np.lexsort((self._headers[:, layout.NODE_CHILD_MASKS] % MAX_LANES, forms, layers))
        features = trees.features[order]
        forms = forms[order]
        layers = layers[order]
        slots = lookups.slots[features]
        look_ups = np.count_nonzero(slots >= 0, axis=1)
        sizes = layout.NODE_OPERANDS + lookups.sizes[features]
        words = sizes - is_uint16 * look_ups // 2
        is_first = np.diff(layers, prepend=-1) != 0
        # Each row starts with space for a layer header, which only the layer's first node keeps.
        headers = np.zeros((len(order), layout.LAYER_SIZE), np.int32)
        counted = words[:, None] * (forms.clip(max=layout.GENERAL)[:, None] <= np.arange(layout.LAYER_SIZE))
        headers[is_first] = layout.LAYER_SIZE + np.add.reduceat(counted, np.flatnonzero(is_first))
        used = np.arange(-layout.LAYER_SIZE, layout.NODE_OPERANDS + slots.shape[1]) < sizes[:, None]
        used[~is_first, : layout.LAYER_SIZE] = False
        constants = [np.hstack([headers, rows[order]])[used] for rows in records]
        slots = np.hstack([np.full((len(order), layout.LAYER_SIZE + layout.NODE_OPERANDS), -1), slots])[used]
        kept_halves = np.column_stack([np.ones(len(slots), bool), slots < 0]).ravel() if is_uint16 else None
        starts = np.append(0, (words + layout.LAYER_SIZE * is_first).cumsum())[self._node_starts]
        return _Nodes(
            constants,
            slots,
            lookups.points,
            kept_halves,
            starts,
            np.add.reduceat(np.where(forms == layout.LBP, LBP_LOOK_UPS, look_ups), self._node_starts[:-1]),
            initial_margins,
        )

    def _fill_stages(self) -> None:
        """Set the stages' flags, and convert the gains and thresholds to fixed point."""
        gains, net_thresholds, starts = self._gains, self._net_thresholds, self._node_starts[:-1]
        has_trees = len(self.cascade.trees) < len(gains)
        self._stages[:, layout.STAGE_FLAGS] = (
            layout.HAS_TREES * has_trees + layout.IS_LBP * self.cascade.is_lbp
        )
        max_abs_sums = np.add.reduceat(np.abs(gains), starts) + np.abs(net_thresholds)
        units = 2.0 ** (np.frexp(np.maximum(max_abs_sums, 1e-20))[1] - 30)
        for records, column, exact in (
            (self._headers, layout.NODE_GAIN, gains / units[self._node_stages]),
            (self._stages, layout.STAGE_THRESHOLD, net_thresholds / units),
        ):
            records[:, column] = np.rint(exact)
            records[:, column + 1] = np.rint((exact - np.rint(exact)) * 2**layout.FINE_BITS)
        self._stages[:, layout.STAGE_ERROR_BOUND] = np.diff(self._node_starts) // 2 + 2
        # The last sum is reported, so it is always refined.
        self._stages[-1, layout.STAGE_ERROR_BOUND] = 2**31 - 1
        self._stages[:, layout.STAGE_UNIT] = _bitcast_float32(units)

    def _assign_node_masks(self, node_stages: np.ndarray) -> None:
        """Give each parent node of a stage two masks, one per child. A root's input mask is 0."""
        children = self.cascade.trees.child_nodes
        is_parent = children.max(axis=1) >= 0
        parent_indices = np.cumsum(is_parent) - is_parent
        indices_in_stage = parent_indices - parent_indices[self._node_starts[node_stages]]
        mask_offsets = MAX_LANES * (1 + 2 * indices_in_stage) * is_parent
        is_node = children >= 0
        child_flags = is_node @ (layout.LEFT_IS_NODE, layout.RIGHT_IS_NODE)
        self._headers[:, layout.NODE_CHILD_MASKS] = mask_offsets + child_flags
        child_offsets = mask_offsets[:, None] + (0, MAX_LANES)
        self._headers[children[is_node], layout.NODE_INPUT_MASK] = child_offsets[is_node]


def _compute_gains(cascade: TreeCascade) -> tuple[np.ndarray, np.ndarray]:
    """Express a tree's output as its rightmost leaf, plus a gain for each node that goes left.

    Returns the gains, and the threshold of each stage's sum of gains.
    """
    trees = cascade.trees
    rightmost_leaves = trees.leaf_values.astype(np.float64)[trees.child_leaves]
    for depth in range(trees.depths.max() - 1, -1, -1):
        inner = (trees.depths == depth)[:, None] & (trees.child_nodes >= 0)
        rightmost_leaves[inner] = rightmost_leaves[trees.child_nodes[inner], 1]
    gains = rightmost_leaves[:, 0] - rightmost_leaves[:, 1]
    thresholds = cascade.effective_thresholds
    stage_thresholds = np.diff(thresholds, prepend=0) if cascade.cumulative else thresholds
    net_thresholds = stage_thresholds - np.add.reduceat(
        rightmost_leaves[trees.starts[:-1], 1], cascade.stage_starts[:-1]
    )
    return gains, net_thresholds


def _compute_max_inverse_norm(area: int, min_contrast: float) -> int:
    """Return the bits of the smallest float32 that fails OpenCV's contrast test, made in double precision."""
    limit = 1 / float(np.float32(min_contrast))
    candidates = _bitcast_float32(limit / area) + np.arange(-2, 3, dtype=np.int32)
    return int(candidates[(candidates.view(np.float32).astype(np.float64) * area >= limit).argmax()])


def compile_program(
    compilers: Sequence[CascadeCompiler], steps: tuple[int, int], skips: bool
) -> tuple[TileLayout, Program]:
    """Compile cascades that scan the same tiles with window `steps`. `skips` enables OpenCV's skip rule."""
    window_size = (
        max(compiler.window_size[0] for compiler in compilers),
        max(compiler.window_size[1] for compiler in compilers),
    )
    keys = set().union(*(compiler.list_integrals() for compiler in compilers))
    tile_layout = TileLayout(
        keys, window_size, steps, is_uint16=all(compiler.prefers_uint16 for compiler in compilers)
    )
    if tile_layout.is_uint16 and tile_layout.max_offset > 2**16:  # the offsets also have 16 bits
        tile_layout = TileLayout(keys, window_size, steps)
    parts, starts = [], (0, 0, 0)
    for compiler in compilers:
        parts.append(compiler.compile_records(tile_layout, skips, starts))
        _, stages, nodes, runs = parts[-1]
        starts = starts[0] + len(stages), starts[1] + len(nodes), starts[2] + len(runs)
    cascades, stages, nodes, runs = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return tile_layout, Program(len(compilers), cascades, stages, nodes, runs, _create_type_marker(stages))


def _create_type_marker(stages: np.ndarray) -> np.ndarray:
    flags = stages[:, layout.STAGE_FLAGS] & ~layout.IS_BOUND
    assert not np.ptp(flags & layout.IS_LBP), "a program has either Haar or LBP cascades"
    # Code with bounds checks compiles slowly, so the kernel for trees also runs stumps.
    return np.empty(0, layout.MARKER_DTYPES[flags.max() | layout.HAS_TREES * BOUNDS_CHECKED])
