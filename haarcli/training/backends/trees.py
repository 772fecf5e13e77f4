"""The backend of Haar and LBP features, whose weak classifiers are stumps or small trees."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from haarcli.model import (
    HaarFeatures,
    LbpFeatures,
    TreeCascade,
    Trees,
    TreeView,
    create_empty_cascade,
    join_stages,
)
from haarcli.scan import PatchBuffer, PatchScorer, PixelWindowSampler
from haarcli.training.backends.base import FeatureBackend
from haarcli.training.backends.boosting import Booster, WeakClassifier
from haarcli.training.config.base import BoostingConfig
from haarcli.training.config.trees import TreeConfig
from haarcli.training.data.augmentation import occlude_windows

MIN_SAMPLES_SPLIT = 20  # windows in a node below the root; fewer would fit noise


class Split(NamedTuple):
    feature: np.ndarray  # a row that only its search reads
    threshold: float | np.ndarray  # as `Trees.splits` stores it
    goes_left: np.ndarray  # for each searched window


class SplitSearch(Protocol):
    def find_best_split(
        self,
        patches: PatchBuffer,
        indices: np.ndarray,
        weights: np.ndarray,
        positive_count: int,
        minimises_error: bool,
        rng: np.random.Generator,
    ) -> Split | None:
        """Split the windows at `indices`, positives first. Return None if no feature separates them.

        The criterion is the weighted error if `minimises_error`, and otherwise the squared error.
        """

    def build_features(self, rows: np.ndarray) -> HaarFeatures | LbpFeatures:
        """Convert the `feature` rows of splits to the model's form."""


@dataclass
class TreeNodes:
    features: list[np.ndarray] = field(default_factory=list)
    thresholds: list[float | np.ndarray] = field(default_factory=list)
    children: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class TreeLearner:
    search: SplitSearch
    patches: PatchBuffer
    positive_count: int
    config: BoostingConfig

    def fit_weak_classifier(self, weights: np.ndarray, rng: np.random.Generator) -> WeakClassifier | None:
        nodes, leaf_indices, leaf_count = TreeNodes(), np.empty(self.patches.count, np.intp), 0
        minimises_error = self.config.algorithm == "discrete"

        def grow_subtree(indices: np.ndarray, depth: int) -> int:
            """Make a node or a leaf of the windows at `indices`.

            Return it as `Trees.children` refers to it.
            """
            nonlocal leaf_count
            positive_count, split = int(indices.searchsorted(self.positive_count)), None
            is_splittable = not nodes.features or len(indices) >= MIN_SAMPLES_SPLIT
            if depth and is_splittable and 0 < positive_count < len(indices):
                split = self.search.find_best_split(
                    self.patches, indices, weights[indices], positive_count, minimises_error, rng
                )
            if split is None:
                leaf_indices[indices], leaf_count = leaf_count, leaf_count + 1
                return 1 - leaf_count
            node = len(nodes.features)
            nodes.features.append(split.feature)
            nodes.thresholds.append(split.threshold)
            nodes.children.append([])
            nodes.children[node] = [
                grow_subtree(indices[side], depth - 1) for side in (split.goes_left, ~split.goes_left)
            ]
            return node

        grow_subtree(np.arange(self.patches.count), self.config.depth)
        return WeakClassifier(nodes, leaf_indices, leaf_count) if nodes.features else None


class TreeBackend(FeatureBackend[TreeView, TreeCascade]):
    """Windows are grey pixels. A window's score is the sum of its margins over the stage thresholds."""

    is_lbp: ClassVar[bool]
    config: TreeConfig

    @abstractmethod
    def create_split_search(self) -> SplitSearch: ...

    @abstractmethod
    def compute_node_values(self, stage: TreeCascade, windows: np.ndarray) -> np.ndarray:
        """Return the (nodes, windows) feature values of a stage in which node `n` has feature `n`."""

    @cached_property
    def _search(self) -> SplitSearch:
        return self.create_split_search()

    def create_empty_view(self) -> TreeView:
        cascade = create_empty_cascade(self.config.window_size, self.config.is_cumulative, self.is_lbp)
        return TreeView(cascade, self.config.label, self.config.scan_params)

    def create_window_sampler(self, view: TreeView) -> PixelWindowSampler:
        return PixelWindowSampler(view)

    def score_windows(self, view: TreeView, windows: np.ndarray) -> np.ndarray:
        return PatchScorer(view, self.threads).score_patches(windows)

    def reshape_to_channels(self, windows: np.ndarray) -> np.ndarray:
        return windows[:, None]

    def occlude_positives(self, windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Occlude some `windows` in place, where no negatives are at hand.

        By parts of others, upside down.
        """
        channels = self.reshape_to_channels(windows)
        occlude_windows(channels, channels[:, :, ::-1], self.config.augmentation.occlusion_probability, rng)
        return windows

    def create_booster(
        self,
        windows: np.ndarray,
        positive_count: int,
        initial_scores: np.ndarray,
        boosting: BoostingConfig,
        rng: np.random.Generator,
    ) -> Booster:
        learner = TreeLearner(self._search, PatchBuffer(windows), positive_count, boosting)
        return Booster(learner, boosting, positive_count, initial_scores, rng)

    def build_stage(self, booster: Booster, thresholds: Mapping[int, float]) -> TreeCascade:
        rows = np.array([feature for nodes in booster.splits for feature in nodes.features])
        trees = Trees(
            np.cumsum([0] + [len(nodes.features) for nodes in booster.splits]),
            np.arange(len(rows)),
            np.concatenate([nodes.children for nodes in booster.splits]),
            np.array([threshold for nodes in booster.splits for threshold in nodes.thresholds]),
            np.concatenate(booster.leaf_values),
        )
        stages = np.array([0, *thresholds]), np.array([*thresholds.values()])
        features = self._search.build_features(rows)
        return TreeCascade(*self.config.window_size, features, trees, *stages, self.config.is_cumulative)

    def append_stage(self, cascade: TreeCascade, stage: TreeCascade) -> TreeCascade:
        return join_stages([cascade, stage])
