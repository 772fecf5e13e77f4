"""Conversions between BOX records and (n, 5) rows of left, top, width, height and angle."""

import numpy as np
from numpy.typing import ArrayLike

from haarcli.jit import create_records
from haarcli.pipeline.layout import BOX


def create_box_records(rows: np.ndarray, weights: ArrayLike) -> np.ndarray:
    left, top, width, height, angle = rows.T
    x, y = left + width / 2, top + height / 2
    return create_records(
        BOX, x=x, y=y, width=width, height=height, angle=angle, weight=weights, window_count=1
    )


def convert_to_rows(boxes: np.ndarray) -> np.ndarray:
    width, height = boxes["width"], boxes["height"]
    return np.column_stack([boxes["x"] - width / 2, boxes["y"] - height / 2, width, height, boxes["angle"]])
