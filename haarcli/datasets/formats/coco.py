"""COCO: a single JSON file of images, categories and annotations."""

import math
import os
import re
from pathlib import Path
from typing import Any

from haarcli.datasets.common.annotations import Annotation, Box, ImageRecord
from haarcli.datasets.common.parsing import (
    MAX_LABEL_BYTES,
    JsonRecord,
    WarningLimiter,
    find_first_bracket,
    is_true,
    parse_image_size,
    parse_json_records,
    parse_name,
    parse_number,
    quote_text,
    read_json,
    read_prefix,
)
from haarcli.datasets.common.paths import resolve_image_paths
from haarcli.datasets.common.shapes import fit_upright_box
from haarcli.errors import HaarError
from haarcli.media import read_image_size

SECTION = re.compile(r'"(images|annotations|categories|licenses)"\s*:\s*\[')
DATA_SECTION = re.compile(r'"(images|annotations)"\s*:')


def is_coco_file(path: Path) -> bool:
    text = read_prefix(path)
    if find_first_bracket(text) != "{" or not SECTION.search(text):
        return False
    # Categories alone, as in the notes.json of Label Studio's YOLO export, are not labels.
    return bool(DATA_SECTION.search(text) or DATA_SECTION.search(read_prefix(path, MAX_LABEL_BYTES)))


def read_coco(path: Path) -> list[ImageRecord]:
    document = read_json(path)
    images = _parse_section(path, document, "images", "id", "file_name")
    categories = (
        _parse_section(path, document, "categories", "id", "name") if "categories" in document else []
    )
    names = {str(category["id"]): parse_name(category["name"]) for _, category in categories}
    records: dict[str, ImageRecord] = {}
    for origin, image in images:
        if str(image["id"]) in records:
            raise HaarError(f"{origin}: another image has the id {quote_text(image['id'])}")
        size = parse_image_size(image.get("width"), image.get("height"), origin)
        records[str(image["id"])] = ImageRecord(
            Path(str(image["file_name"]).strip()),
            origin,
            [],
            size,
            is_partial=is_true(image.get("partial")),
            rejected=_parse_rejected_boxes(image.get("rejected_bboxes", []), origin),
        )
    annotations, empty_origins = _parse_section(path, document, "annotations", "image_id"), []
    for origin, annotation in annotations:
        if (record := records.get(str(annotation["image_id"]))) is None:
            raise HaarError(f"{origin}: no image has the id {quote_text(annotation['image_id'])}")
        if (box := _parse_box(annotation, origin)) is None:
            empty_origins.append(origin)
            continue
        category_id = str(annotation.get("category_id", ""))
        is_ignored = _is_crowd(annotation) or is_true(annotation.get("ignore"))
        record.annotations.append(Annotation(box, origin, names.get(category_id, category_id), is_ignored))
    if annotations and len(empty_origins) == len(annotations):
        raise HaarError(f"{path}: none of its annotations has a 'bbox'")
    warnings = WarningLimiter(path)
    for origin in empty_origins:
        warnings.log_warning(f"{origin}: has an empty box; skipped")
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    resolved = _resolve_file_names(list(records.values()), path, parse_name(info.get("image_root")))
    return list(map(_orient_stated_size, resolved)) if info.get("contributor") == "Label Studio" else resolved


def _resolve_file_names(records: list[ImageRecord], path: Path, image_root: str) -> list[ImageRecord]:
    """`image_root` is relative to the COCO file at `path`. `haar detect --labels` writes it."""
    if image_root and os.path.isdir(path.parent / image_root):
        records = [record._replace(path=image_root / record.path) for record in records]
    split = path.stem.rpartition("_")[2]  # instances_val2017.json describes val2017/
    return resolve_image_paths(records, path, [split, f"images/{split}", "images", "data"])


def _orient_stated_size(record: ImageRecord) -> ImageRecord:
    """Label Studio states the stored size of an image, but its boxes follow the EXIF orientation."""
    size = read_image_size(record.path)
    return record._replace(stated_size=size) if record.stated_size == size[::-1] else record


def _is_mask(annotation: dict[str, Any]) -> bool:
    return isinstance(annotation.get("segmentation"), dict)


def _is_crowd(annotation: dict[str, Any]) -> bool:
    """CVAT sets `iscrowd` on every mask and ellipse, only to say that it is run-length encoded."""
    attributes = annotation.get("attributes")
    is_from_cvat = isinstance(attributes, dict) and "occluded" in attributes
    return is_true(annotation.get("iscrowd")) and not (is_from_cvat and _is_mask(annotation))


def _parse_box(annotation: dict[str, Any], origin: str) -> Box | None:
    """Return the `bbox`, or else the bounds of the polygons, or None."""
    bbox = annotation.get("bbox")
    if not bbox or bbox == [0, 0, 0, 0]:
        segmentation = annotation.get("segmentation")
        polygons = [p for p in segmentation if isinstance(p, list)] if isinstance(segmentation, list) else []
        values = [parse_number(value, origin) for polygon in polygons for value in polygon]
        points = list(zip(values[::2], values[1::2], strict=False))
        return fit_upright_box(points) if len(points) >= 3 else None
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise HaarError(f"{origin}: bbox must be [x, y, width, height], not {quote_text(bbox)}")
    x, y, w, h = (parse_number(value, origin) for value in bbox)
    # CVAT stores the rotation as an attribute. The bounds of a mask already include it.
    attributes = None if _is_mask(annotation) else annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else 0
    return x, y, w, h, math.remainder(-parse_number(rotation or 0, origin), 360) + 0.0


def _parse_rejected_boxes(bboxes: Any, origin: str) -> tuple[Box, ...]:
    if not isinstance(bboxes, list):
        raise HaarError(f"{origin}: rejected_bboxes must be a list of boxes, not {quote_text(bboxes)}")
    return tuple(filter(None, (_parse_box({"bbox": bbox}, origin) for bbox in bboxes)))


def _parse_section(path: Path, document: Any, key: str, *required_keys: str) -> list[JsonRecord]:
    if not isinstance(document, dict) or not isinstance(document.get(key), list):
        raise HaarError(f"{path}: is not COCO labels: it has no list of '{key}'")
    return parse_json_records(document[key], f"{path}, {key}", *required_keys)
