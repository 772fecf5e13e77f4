"""The entries of a COCO document's "images" and "annotations"."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from haarcli.datasets.coco_merging import Document
from haarcli.filesystem import PathLike


def create_image_entry(image_id: int, path: str, root: str, size: tuple[int, int]) -> Document:
    """The file name is relative to `root`, and `size` is the width and height."""
    name = format_relative_path(path, root)
    file_name = f"./{name}" if name[0].isspace() else name  # readers strip a leading space
    return {"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]}


def create_annotation(
    annotation_id: int, image_id: int, category_id: object, bbox: Sequence[float], angle: float
) -> Document:
    """`angle` is in degrees counter-clockwise. It is stored as CVAT's attribute, which is clockwise."""
    return {
        "id": annotation_id,
        "image_id": image_id,
        "category_id": category_id,
        "bbox": list(bbox),
        "area": round(bbox[2] * bbox[3], 2),
        "iscrowd": 0,
        "segmentation": [],
        "attributes": {"rotation": round(-angle % 360, 2)} if angle else {},
    }


def format_relative_path(path: str, start: PathLike) -> str:
    with suppress(ValueError):  # on another drive, it stays absolute
        path = os.path.relpath(path, start)
    return Path(path).as_posix()
