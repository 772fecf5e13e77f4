"""Cropping, synthesising and writing positive training samples."""

lazy from haarcli.samples.crops import (
    DEFAULT_WINDOW_AREA,
    compute_window_size,
    crop_samples,
    measure_object_sizes,
)
lazy from haarcli.samples.output import check_samples_output, is_previous_sample, write_samples
lazy from haarcli.samples.synthesis import Cutout, Distortion, Synthesiser

__all__ = [
    "DEFAULT_WINDOW_AREA",
    "Cutout",
    "Distortion",
    "Synthesiser",
    "check_samples_output",
    "compute_window_size",
    "crop_samples",
    "is_previous_sample",
    "measure_object_sizes",
    "write_samples",
]
