"""The other cascade names of OpenCV 4, and the function that installs them all in `cv2`."""

import operator
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np

from haarcli.errors import HaarError
from haarcli.geometry import OPENCV_EPS, group_rectangles
from haarcli.model.io import get_opencv_cascade_directory, list_search_directories
from haarcli.opencv_compat.classifier import CascadeClassifier, translate_errors
from haarcli.ranges import Range

# As in OpenCV 4, these flags have no effect.
CASCADE_DO_CANNY_PRUNING = 1
CASCADE_SCALE_IMAGE = 2
CASCADE_FIND_BIGGEST_OBJECT = 4
CASCADE_DO_ROUGH_SEARCH = 8

EPS_RANGE = Range(0, 1000)
MARKER_FILE = "haarcascade_frontalface_default.xml"  # a directory with this file has OpenCV's cascades


@translate_errors()
def groupRectangles(rectList: Any, groupThreshold: int, eps: float = OPENCV_EPS) -> tuple[Any, Any]:
    """Return the (n, 4) means of clusters of similar boxes and the (n,) cluster sizes, or `((), ())`.

    Args:
        rectList: Boxes of x, y, width and height.
        groupThreshold: Keep clusters of more boxes than this.
        eps: The largest difference between the edges of similar boxes, as a fraction of their size.

    Example:
        >>> haarcli.groupRectangles([(0, 0, 30, 30), (2, 0, 30, 30), (90, 0, 30, 30)], 1)[0].tolist()
        [[1, 0, 30, 30]]
    """
    try:
        threshold = operator.index(groupThreshold)
        boxes = np.array(
            [] if rectList is None else [[*map(operator.index, rect)] for rect in rectList], np.int32
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise HaarError(f"the rectangles and groupThreshold must be integers: {error}") from None
    EPS_RANGE.check_value("eps", eps)
    if not len(boxes):
        return (), ()
    if boxes.shape[1] != 4 or boxes[:, 2:].min() < 0:
        raise HaarError("each rectangle must be (x, y, width, height), with sides of 0 or more")
    if threshold <= 0:
        return boxes, np.ones(len(boxes), np.int32)
    means, sizes, _ = group_rectangles(boxes, threshold, float(eps))
    return (means.copy(), sizes.copy()) if len(means) else ((), ())


def patch_cv2() -> None:
    """Replace the cascade names in `cv2`, for this process. Call it before importing code that uses them.

    Example:
        >>> import cv2
        >>> haarcli.patch_cv2()
        >>> cv2.CascadeClassifier(cv2.data.haarcascades + "haarcascade_eye.xml").empty()
        False
    """
    constants = {name: value for name, value in globals().items() if name.startswith("CASCADE_")}
    vars(cv2).update(constants, CascadeClassifier=CascadeClassifier, groupRectangles=groupRectangles)
    # Only OpenCV's wheels have this module.
    data = vars(cv2)["data"] = sys.modules.setdefault("cv2.data", ModuleType("cv2.data"))
    directories = (
        Path(cv2.__file__).with_name("data"),
        get_opencv_cascade_directory(),
        *list_search_directories(),
    )
    directory = next(
        (directory for directory in directories if (directory / MARKER_FILE).is_file()), directories[0]
    )
    vars(data)["haarcascades"] = f"{directory}{os.sep}"
    # Some libraries, such as deepface, search `data` beside `cv2.__file__` instead.
    if directory == get_opencv_cascade_directory():
        cv2.__file__ = str(directory.with_name("__init__.py"))
