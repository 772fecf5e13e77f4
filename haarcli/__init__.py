"""Train, post-optimise, rotate and run Haar-cascade object detectors."""

# Imports are lazy, so that `haar --help` imports neither NumPy nor OpenCV.
from haarcli.errors import HaarError
lazy import haarcli.features as features  # noqa: F401
lazy from haarcli.datasets import write_labels
lazy from haarcli.detection import Detections, Detector, Tracker, blur, crop, draw, hide
lazy from haarcli.evaluation import evaluate
lazy from haarcli.exporting import export
lazy from haarcli.media import Frame, read_frames, read_image, write_frames
lazy from haarcli.model import Model
lazy from haarcli.model.io import load_model, save_model
lazy from haarcli.opencv_compat import (
    CASCADE_DO_CANNY_PRUNING,
    CASCADE_DO_ROUGH_SEARCH,
    CASCADE_FIND_BIGGEST_OBJECT,
    CASCADE_SCALE_IMAGE,
    CascadeClassifier,
    groupRectangles,
    patch_cv2,
)
lazy from haarcli.rotation import rotate
lazy from haarcli.training import train
lazy from haarcli.training.postopt import postopt

__version__ = "0.2.0"
__all__ = [
    "CASCADE_DO_CANNY_PRUNING",
    "CASCADE_DO_ROUGH_SEARCH",
    "CASCADE_FIND_BIGGEST_OBJECT",
    "CASCADE_SCALE_IMAGE",
    "CascadeClassifier",
    "Detections",
    "Detector",
    "Frame",
    "HaarError",
    "Model",
    "Tracker",
    "blur",
    "crop",
    "draw",
    "evaluate",
    "export",
    "groupRectangles",
    "hide",
    "load_model",
    "patch_cv2",
    "postopt",
    "read_frames",
    "read_image",
    "rotate",
    "save_model",
    "train",
    "write_frames",
    "write_labels",
]
