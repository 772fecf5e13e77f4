"""The interface of a backend's scanners."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from haarcli.model import ScanParams, Size, View
from haarcli.pipeline import ScanLimits, Step


class Scanner(ABC):
    """Views of one type that use the same pyramid, compiled."""

    @abstractmethod
    def list_steps(self, view_indices: Sequence[int], image_types: int) -> list[Step]:
        """Return the steps that append the accepted windows to `windows`, by view, scale, row and column.

        Args:
            view_indices: The `source` of each view's windows.
            image_types: The bits of the image types to scan.
        """

    @abstractmethod
    def list_box_sizes(self, size: Size, limits: ScanLimits) -> np.ndarray:
        """Return the (width, height) of each box that is scanned in an image of `size`."""


def get_size_defaults(params: ScanParams) -> tuple[float, ...]:
    """Return the fields of SIZE_DEFAULTS."""
    return *(params.min_size or (0, 0)), *(params.max_size or (math.inf, math.inf))


def scale_box_sizes(views: Sequence[View], scales: np.ndarray, cascade_masks: np.ndarray) -> np.ndarray:
    """Return the box size of each view at each of the `scales` whose bit mask includes it."""
    level_indices, view_indices = np.nonzero(cascade_masks[:, None] >> np.arange(len(views)) & 1)
    return scales[level_indices, None] * np.array([view.box_size for view in views])[view_indices]
