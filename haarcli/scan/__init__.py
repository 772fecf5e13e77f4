"""Sliding-window evaluation of views.

- `list_scan_steps` returns the steps that find the windows that views accept.
  `list_box_sizes` gives their sizes.
- A `WindowSampler` extracts a random sample of those windows, for training.
- `PatchScorer` and `score_channel_windows` score extracted windows. `HaarFeatureEvaluator`,
  `compute_feature_values`, `write_feature_values` and `ChannelWindowBatch` evaluate single features on them.
- `compute_table` returns the integral image of a whole image.
- `TreeScanner` lets the OpenCV compatibility layer select OpenCV's pyramid levels.

The backends are `integral`, for tree views, and `channels`, for fern views. Both build on `common`.
"""

lazy from haarcli.scan.channels.layout import OUTPUT_LANES
lazy from haarcli.scan.channels.patches import EnsembleEvaluator, PatchExtractor, PatchSource
lazy from haarcli.scan.channels.refinement import BoxProposer, BoxRefiner
lazy from haarcli.scan.channels.windows import ChannelWindowBatch, ChannelWindowSampler, score_channel_windows
lazy from haarcli.scan.colour import is_grey
lazy from haarcli.scan.common.layout import ALL_IMAGE_TYPES, MAX_CASCADES
lazy from haarcli.scan.common.windows import REJECTED, SampledWindows, WindowSampler
lazy from haarcli.scan.integral.feature_values import (
    HaarFeatureEvaluator,
    PatchBuffer,
    compute_feature_values,
    write_feature_values,
)
lazy from haarcli.scan.integral.scanner import TreeScanner
lazy from haarcli.scan.integral.tables import compute_table
lazy from haarcli.scan.integral.windows import PatchScorer, PixelWindowSampler
lazy from haarcli.scan.scanner import list_box_sizes, list_scan_steps

__all__ = [
    "ALL_IMAGE_TYPES",
    "MAX_CASCADES",
    "OUTPUT_LANES",
    "REJECTED",
    "BoxProposer",
    "BoxRefiner",
    "ChannelWindowBatch",
    "ChannelWindowSampler",
    "EnsembleEvaluator",
    "HaarFeatureEvaluator",
    "PatchBuffer",
    "PatchExtractor",
    "PatchScorer",
    "PatchSource",
    "PixelWindowSampler",
    "SampledWindows",
    "TreeScanner",
    "WindowSampler",
    "compute_feature_values",
    "compute_table",
    "is_grey",
    "list_box_sizes",
    "list_scan_steps",
    "score_channel_windows",
    "write_feature_values",
]
