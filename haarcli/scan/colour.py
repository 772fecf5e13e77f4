"""Decide from its pixels whether an image is grey, however many channels it is stored with."""

import numpy as np

from haarcli.jit import Kernel
from haarcli.pipeline import Step

CLASSIFY_IMAGE = Step(Kernel("scan.colour_kernels.classify_image"))
_has_colour = Kernel("scan.colour_kernels.has_colour")


def is_grey(image: np.ndarray) -> bool:
    """Return whether no sampled pixel of a grey or BGR `image` has colour."""
    return image.ndim == 2 or not _has_colour(np.ascontiguousarray(image), image.shape[1], len(image))
