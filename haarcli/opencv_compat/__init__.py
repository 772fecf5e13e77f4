"""The compatibility layer for programs that are written for OpenCV 4's `CascadeClassifier`."""

lazy from haarcli.opencv_compat.classifier import CascadeClassifier
lazy from haarcli.opencv_compat.patching import (
    CASCADE_DO_CANNY_PRUNING,
    CASCADE_DO_ROUGH_SEARCH,
    CASCADE_FIND_BIGGEST_OBJECT,
    CASCADE_SCALE_IMAGE,
    groupRectangles,
    patch_cv2,
)

__all__ = [
    "CASCADE_DO_CANNY_PRUNING",
    "CASCADE_DO_ROUGH_SEARCH",
    "CASCADE_FIND_BIGGEST_OBJECT",
    "CASCADE_SCALE_IMAGE",
    "CascadeClassifier",
    "groupRectangles",
    "patch_cv2",
]
