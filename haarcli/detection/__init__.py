"""The detector, its results, and their uses: tracking, drawing, cropping and redaction."""

from haarcli.detection.exclusion import select_views_for_labels
lazy from haarcli.detection.detections import NO_ID, Detections
lazy from haarcli.detection.detector import Detector
lazy from haarcli.detection.drawing import blur, build_mask_edit, check_crop_options, crop, draw
lazy from haarcli.detection.images import prepare_pixels
lazy from haarcli.detection.options import Options, check_scale_factor
lazy from haarcli.detection.redaction import RedactionCandidates, RedactionDetector
lazy from haarcli.detection.search import MultiViewSearch, OpenCvSearch, get_box_columns
lazy from haarcli.detection.search_range import SizeRange, compute_search_range
lazy from haarcli.detection.tracking import Tracker
lazy from haarcli.detection.video_redaction import FrameMasks, MaskTracker, hide

__all__ = [
    "NO_ID",
    "Detections",
    "Detector",
    "FrameMasks",
    "MaskTracker",
    "MultiViewSearch",
    "OpenCvSearch",
    "Options",
    "RedactionCandidates",
    "RedactionDetector",
    "SizeRange",
    "Tracker",
    "blur",
    "build_mask_edit",
    "check_crop_options",
    "check_scale_factor",
    "compute_search_range",
    "crop",
    "draw",
    "get_box_columns",
    "hide",
    "prepare_pixels",
    "select_views_for_labels",
]
