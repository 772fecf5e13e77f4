"""The interface by which training samples the windows that a scan accepts."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from haarcli.model import Size

REJECTED = -np.inf  # the score of a window that fails a stage

type WindowSelector = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps the (n, 5) boxes and (n,) scores of accepted windows to the indices of those to extract."""


class SampledWindows(NamedTuple):
    windows: np.ndarray  # uint8 (n, *window_shape)
    accepted_count: float
    scanned_count: float
    position_count: int  # windows in a full scan of the image


class WindowSampler(Protocol):
    """Extracts windows with exactly the values that the scan reads. It is thread-safe."""

    patch_size: Size  # of the pixels that one window depends on
    window_shape: tuple[int, ...]

    def extract_windows(self, patches: np.ndarray, angle_indices: np.ndarray) -> np.ndarray:
        """Return the window at the centre of each patch, at the angle with that index."""

    def sample_windows(
        self,
        image: np.ndarray,
        downscale: int,
        budget: float,
        rng: np.random.Generator,
        select: WindowSelector,
    ) -> SampledWindows:
        """Scan about `budget` windows at random positions and scales, and extract those that `select` names.

        `image` is `downscale` times smaller than the original, in whose pixels `select` gets the boxes.
        """
