"""A cascade of boosted decision trees over Haar or LBP features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from haarcli.model import lattices
from haarcli.model.features import HaarFeatures, LbpFeatures
from haarcli.model.validation import (
    compute_range_starts,
    expand_range_indices,
    freeze_array,
    require_condition,
    require_ranges,
    require_window_size,
)

MAX_NODES = 200_000  # in a cascade; bounds the memory that a file can demand
MAX_TREE_DEPTH = 64  # nodes; the scan's buffers have a row for each level
LBP_MASK_WORDS = 8  # 32-bit words in a node's set of the 256 LBP codes
THRESHOLD_TOLERANCE = np.float32(1e-5)  # OpenCV lowers every stage threshold by this


@dataclass(frozen=True, eq=False)
class Trees:
    """Binary trees, of which a stump is the one-node case.

    Tree `t` has the nodes `starts[t]:starts[t + 1]`, and one more leaf than nodes, from `starts[t] + t`.
    """

    starts: np.ndarray
    features: np.ndarray  # each node's feature index
    children: np.ndarray  # (left, right) within the tree: c > 0 is node c; c <= 0 is leaf -c
    splits: np.ndarray  # Haar: left if value < split. LBP: a bit mask; left if the code's bit is set
    leaf_values: np.ndarray

    def __post_init__(self) -> None:
        node_count = len(freeze_array(self, "features", np.int32))
        require_condition(node_count <= MAX_NODES, f"the model has more than {MAX_NODES:,} nodes")
        require_ranges(freeze_array(self, "starts", np.int32), node_count, "tree")
        if np.asarray(self.splits, None if isinstance(self.splits, np.ndarray) else object).ndim == 2:
            splits = freeze_array(self, "splits", np.int32, (LBP_MASK_WORDS,))
        else:
            splits = freeze_array(self, "splits", np.float32)
        children = freeze_array(self, "children", np.int32, (2,))
        require_condition(
            len(splits) == len(children) == node_count, "each node needs one split and two children"
        )
        leaf_count = len(freeze_array(self, "leaf_values", np.float32))
        require_condition(leaf_count == node_count + len(self), "a tree has the wrong leaf count")
        tree_sizes = np.diff(self.starts)[expand_range_indices(self.starts), None]
        require_condition(
            (children < tree_sizes) & (children >= -tree_sizes), "a node's child is outside its tree"
        )
        parent_counts = np.bincount(self.child_nodes[children > 0], minlength=node_count)
        require_condition(parent_counts <= 1, "a tree's node has two parents")
        require_condition(
            self.depths >= 0, f"a tree has an unreachable node, or is over {MAX_TREE_DEPTH} deep"
        )

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def child_nodes(self) -> np.ndarray:
        """`children` as indices among all nodes; -1 where the child is a leaf."""
        roots = self.starts[expand_range_indices(self.starts), None]
        return np.where(self.children > 0, roots + self.children, -1)

    @cached_property
    def child_leaves(self) -> np.ndarray:
        """`children` as indices among all leaves; -1 where the child is a node."""
        tree_indices = expand_range_indices(self.starts)[:, None]
        return np.where(self.children <= 0, self.starts[tree_indices] + tree_indices - self.children, -1)

    @cached_property
    def depths(self) -> np.ndarray:
        """Each node's distance from its root; -1 if it is unreachable."""
        depths, nodes = np.full(len(self.features), -1), self.starts[:-1]
        for depth in range(MAX_TREE_DEPTH):
            depths[nodes] = depth
            children = self.child_nodes[nodes]
            nodes = children[children >= 0]
            if not len(nodes):
                break
        return depths


@dataclass(frozen=True, eq=False)
class TreeCascade:
    """Stage `s` sums the leaf values of the trees `stage_starts[s]:stage_starts[s + 1]`.

    Each stage rejects a window whose sum is below its threshold. If the cascade is `cumulative`
    (a soft cascade), that sum includes all earlier stages.
    """

    width: int
    height: int
    features: HaarFeatures | LbpFeatures
    trees: Trees
    stage_starts: np.ndarray
    stage_thresholds: np.ndarray
    cumulative: bool = False

    def __post_init__(self) -> None:
        require_window_size(self.width, self.height)
        starts = freeze_array(self, "stage_starts", np.int32)
        require_ranges(starts, len(self.trees), "stage")
        thresholds = freeze_array(self, "stage_thresholds", np.float32)
        require_condition(len(thresholds) == len(starts) - 1, "a stage lacks a threshold")
        indices = self.trees.features
        require_condition(
            (indices >= 0) & (indices < len(self.features)), "a node reads a feature that does not exist"
        )
        require_condition(
            self.is_lbp == (self.trees.splits.ndim == 2), "the splits do not match the feature type"
        )
        require_condition(
            self.features.fits_window(*self.size), f"a feature leaves the {self.width}x{self.height} window"
        )
        require_condition(isinstance(self.cumulative, bool), "cumulative must be true or false")

    @property
    def is_lbp(self) -> bool:
        return isinstance(self.features, LbpFeatures)

    @property
    def stage_count(self) -> int:
        """The number of rejection thresholds. A soft cascade has several for each training stage."""
        return len(self.stage_thresholds)

    @cached_property
    def effective_thresholds(self) -> np.ndarray:
        """The minimum sum that passes each stage. A threshold far below every sum is raised for precision."""
        first_trees = self.stage_starts[:-1]
        first_leaves = self.trees.starts[first_trees] + first_trees
        max_abs_sums = np.add.reduceat(np.abs(self.trees.leaf_values), first_leaves, dtype=np.float64)
        lower_bounds = -2 * (max_abs_sums.cumsum() if self.cumulative else max_abs_sums)
        return np.maximum(self.stage_thresholds - THRESHOLD_TOLERANCE, lower_bounds)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def normalisation_rect(self) -> np.ndarray:
        return lattices.get_inner_rect(self.width, self.height)


def create_empty_cascade(size: tuple[int, int], cumulative: bool = False, lbp: bool = False) -> TreeCascade:
    """Return the cascade before a first stage: it rejects only low-contrast windows, or for LBP none."""
    pixel = np.array([[0, 0, 0, 1, 1]])
    features = LbpFeatures(pixel[:, 1:]) if lbp else HaarFeatures(np.array([0, 1]), pixel, np.ones(1))
    splits = np.zeros((1, LBP_MASK_WORDS) if lbp else 1)
    trees = Trees(np.array([0, 1]), np.zeros(1), np.array([[0, -1]]), splits, np.zeros(2))
    return TreeCascade(*size, features, trees, np.array([0, 1]), np.zeros(1), cumulative)


def _concatenate_ranges(starts: Sequence[np.ndarray]) -> np.ndarray:
    return compute_range_starts(np.concatenate([np.diff(part) for part in starts]))


def join_stages(parts: Sequence[TreeCascade]) -> TreeCascade:
    """Concatenate the stages of cascades of one feature type. Other fields are those of `parts[0]`."""
    features: list[Any] = [part.features for part in parts]
    trees = [part.trees for part in parts]
    feature_offsets = compute_range_starts([*map(len, features)])[:-1]
    return replace(
        parts[0],
        features=features[0].concatenate_features(features),
        trees=Trees(
            _concatenate_ranges([part.starts for part in trees]),
            np.concatenate(
                [part.features + offset for part, offset in zip(trees, feature_offsets, strict=True)]
            ),
            np.concatenate([part.children for part in trees]),
            np.concatenate([part.splits for part in trees]),
            np.concatenate([part.leaf_values for part in trees]),
        ),
        stage_starts=_concatenate_ranges([part.stage_starts for part in parts]),
        stage_thresholds=np.concatenate([part.stage_thresholds for part in parts]),
    )


def split_stages(cascade: TreeCascade) -> list[TreeCascade]:
    """Return each stage as a cascade in which node `n` has feature `n`."""
    trees, stages = cascade.trees, []
    for index, (first_tree, end_tree) in enumerate(pairwise(cascade.stage_starts)):
        starts = trees.starts[first_tree : end_tree + 1]
        nodes = slice(starts[0], starts[-1])
        leaves = slice(starts[0] + first_tree, starts[-1] + end_tree)
        stage_trees = Trees(
            starts - starts[0],
            np.arange(starts[-1] - starts[0]),
            trees.children[nodes],
            trees.splits[nodes],
            trees.leaf_values[leaves],
        )
        stages.append(
            replace(
                cascade,
                features=cascade.features.select_features(trees.features[nodes]),
                trees=stage_trees,
                stage_starts=np.array([0, end_tree - first_tree]),
                stage_thresholds=cascade.stage_thresholds[index : index + 1],
            )
        )
    return stages
