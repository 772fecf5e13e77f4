"""LabelMe: a JSON file per image. X-AnyLabeling extends the format with rotated boxes."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.layout import ImageFinder
from haarcli.datasets.common.parsing import (
    WarningLimiter,
    is_true,
    normalise_name,
    parse_image_size,
    parse_json_records,
    parse_name,
    parse_number,
    quote_text,
    read_json,
    read_prefix,
)
from haarcli.datasets.common.shapes import (
    Points,
    fit_directed_box,
    fit_rotated_box,
    fit_upright_box,
    parse_points,
)
from haarcli.errors import HaarError

ZERO_AREA_TYPES = ("point", "points", "line", "linestrip")
UPRIGHT_TYPES = ("rectangle", "polygon", "mask", "circle", "quadrilateral", "cuboid")
ROTATED_TYPES = ("rotation", "oriented_rectangle")
IGNORE_LABEL = "__ignore__"  # reserved by LabelMe for regions that no class should learn from
BACKGROUND_LABEL = "_background_"  # reserved by LabelMe for regions without an object


def is_labelme_file(path: Path) -> bool:
    return bool(re.search(r'"shapes"\s*:\s*\[|"image(Path|Data)"\s*:', read_prefix(path)))


def read_labelme(files: Sequence[Path], finder: ImageFinder) -> list[ImageRecord]:
    warnings, records = WarningLimiter(files[0].parent), []
    for path in files:
        document = read_json(path)
        if not isinstance(document, dict) or "shapes" not in document:
            raise HaarError(f"{path}: is not LabelMe labels: it has no 'shapes'")
        annotations = _parse_shapes(document["shapes"], path, warnings)
        size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"), str(path))
        image = finder.find_image(path, str(document.get("imagePath") or ""))
        records.append(ImageRecord(image, str(path), annotations, size))
    return records


def _parse_shapes(shapes: Any, path: Path, warnings: WarningLimiter) -> list[Annotation]:
    """Return an annotation per instance. Shapes with the same label and `group_id` form an instance."""
    instances: dict[tuple[str, str], list[tuple[Annotation, Points]]] = defaultdict(list)
    for origin, shape in parse_json_records(shapes, f"{path}, shapes", "label", "points"):
        shape_type = normalise_name(parse_name(shape.get("shape_type"))) or "polygon"
        label = parse_name(shape["label"])
        if shape_type in ZERO_AREA_TYPES:
            warnings.log_warning(
                f"{warnings.source}: shapes of type {quote_text(shape_type)} give no box; skipped"
            )
        elif not shape["points"]:
            warnings.log_warning(f"{origin}: has no points; skipped")
        elif label != BACKGROUND_LABEL:
            annotation, points = _parse_shape(shape, shape_type, origin)
            if label == IGNORE_LABEL:
                annotation = annotation._replace(label=None, is_ignored=True)
            elif shape_type not in (*UPRIGHT_TYPES, *ROTATED_TYPES):
                warnings.log_warning(f"{origin}: shape_type {quote_text(shape_type)} is unknown; ignored")
                annotation = annotation._replace(is_ignored=True)
            group_id = "" if annotation.label is None else parse_name(shape.get("group_id"))
            instances[label, group_id or origin].append((annotation, points))
    return [_merge_shapes(instance) for instance in instances.values()]


def _parse_shape(shape: dict[str, Any], shape_type: str, origin: str) -> tuple[Annotation, Points]:
    """Return the shape's annotation, and points that have the shape's bounds."""
    points, has_ambiguous_sides = parse_points(shape["points"], origin), False
    if shape_type == "circle":  # the centre, then a point on the circumference
        (x, y), radius = points[0], math.dist(points[0], points[-1])
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    if shape_type == "oriented_rectangle" and len(points) > 1:  # LabelMe's arrow follows the first edge
        (x0, y0), (x1, y1) = points[:2]
        box = fit_directed_box(points, math.degrees(math.atan2(y1 - y0, x1 - x0)))
    elif shape_type == "rotation" and shape.get("direction") is not None:  # X-AnyLabeling's, in radians
        box = fit_directed_box(points, math.degrees(parse_number(shape["direction"], origin)))
    elif shape_type == "rotation":
        box, has_ambiguous_sides = fit_rotated_box(points), True
    else:
        box = fit_upright_box(points)
    label, is_difficult = parse_name(shape["label"]), is_true(shape.get("difficult"))
    return Annotation(box, origin, label, is_difficult, has_ambiguous_sides), points


def _merge_shapes(shapes: list[tuple[Annotation, Points]]) -> Annotation:
    annotations, outlines = zip(*shapes, strict=True)
    first: Annotation = annotations[0]
    if all(annotation.box == first.box for annotation in annotations):
        return first
    box = fit_upright_box([point for outline in outlines for point in outline])
    return Annotation(
        box, first.origin, first.label, all(annotation.is_ignored for annotation in annotations)
    )
