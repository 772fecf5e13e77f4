"""What the stage loop and post-optimisation require of a feature type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from haarcli.model import View
from haarcli.scan import WindowSampler
from haarcli.training.backends.boosting import Booster
from haarcli.training.config.base import BoostingConfig, TrainingConfig


class FeatureBackend[ViewType: View, CascadeType](ABC):
    """The operations that depend on the feature type. `windows` are uint8, in the window sampler's shape."""

    def __init__(self, config: TrainingConfig, threads: int) -> None:
        self.config, self.threads = config, threads

    @abstractmethod
    def create_empty_view(self) -> ViewType:
        """Return a view whose cascade has one placeholder stage with a score of 0."""

    @abstractmethod
    def create_window_sampler(self, view: ViewType) -> WindowSampler:
        """Return a sampler that extracts windows exactly as the scan sees them."""

    @abstractmethod
    def score_windows(self, view: ViewType, windows: np.ndarray) -> np.ndarray:
        """Return the score of each window, or REJECTED."""

    @abstractmethod
    def reshape_to_channels(self, windows: np.ndarray) -> np.ndarray:
        """Return a writable (n, channels, height, width) view of `windows`."""

    @abstractmethod
    def create_booster(
        self,
        windows: np.ndarray,
        positive_count: int,
        initial_scores: np.ndarray,
        boosting: BoostingConfig,
        rng: np.random.Generator,
    ) -> Booster:
        """Return a booster for one stage. The first `positive_count` windows are the positives."""

    @abstractmethod
    def build_stage(self, booster: Booster, thresholds: Mapping[int, float]) -> CascadeType:
        """Return the booster's weak classifiers as a cascade.

        `thresholds` maps a number of weak classifiers to the rejection threshold after that many.
        """

    @abstractmethod
    def append_stage(self, cascade: CascadeType, stage: CascadeType) -> CascadeType: ...
