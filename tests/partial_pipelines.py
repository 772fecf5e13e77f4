"""Pipelines that stop before NMS, so that tests can compare the scan's own results."""

from typing import NamedTuple

import numpy as np

from haarcli.pipeline import Pipeline, ScanLimits, convert_to_rows, create_placeholder_image, create_request
from haarcli.pipeline.layout import BOX
from haarcli.scan import list_scan_steps
from haarcli.scan.channels import layout


class Windows(NamedTuple):
    boxes: np.ndarray
    view_indices: np.ndarray
    weights: np.ndarray
    angle_deltas: np.ndarray


def scan_image(views, image, **limits):
    pipeline = Pipeline(list_scan_steps(views), windows=BOX)
    (windows,) = pipeline.run_steps(image, create_request(ScanLimits(**limits)))
    return Windows(convert_to_rows(windows)[:, :4], windows["source"], windows["weight"], windows["angle"])


def plan_fern_levels(scanner, size, **limits):
    pipeline = Pipeline([scanner.create_plan_step()], levels=np.int64)
    (levels,) = pipeline.run_steps(create_placeholder_image(size), create_request(ScanLimits(**limits)))
    return levels.reshape(-1, layout.LEVEL_SIZE)


def scan_fern_levels(scanner, image, levels, threads=1):
    """Return the levels and the hits of the scanner's last stage."""
    pipeline = Pipeline(scanner.list_window_steps(range(len(scanner.views))), levels=np.int64, hits=np.int32)
    levels, hits = pipeline.run_steps(image, threads=threads, inputs={"levels": levels})
    return levels.reshape(-1, layout.LEVEL_SIZE), hits.reshape(-1, layout.HIT_SIZE)


def find_fern_hits(scanner, image, threads=1, **limits):
    return scan_fern_levels(scanner, image, plan_fern_levels(scanner, image.shape[1::-1], **limits), threads)
