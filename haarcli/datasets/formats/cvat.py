"""CVAT for images 1.1: a single XML file, with the shapes of each image."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from haarcli.datasets.common.annotations import Annotation, Box, ImageRecord
from haarcli.datasets.common.parsing import (
    WarningLimiter,
    get_required_attribute,
    is_true,
    parse_image_size,
    parse_number,
    parse_numeric_attributes,
    quote_text,
    read_root_tag,
    read_xml,
)
from haarcli.datasets.common.paths import resolve_image_paths
from haarcli.datasets.common.shapes import fit_upright_box, make_centred_box, parse_points
from haarcli.errors import HaarError


def is_cvat_file(path: Path) -> bool:
    return read_root_tag(path) == "annotations"


def read_cvat(path: Path) -> list[ImageRecord]:
    root, warnings = read_xml(path), WarningLimiter(path)
    if root.find("track") is not None:
        raise HaarError(f"{path}: is in the format 'CVAT for video'; export 'CVAT for images' instead")
    subsets: dict[str, list[ImageRecord]] = defaultdict(list)
    for image in root.findall("image"):
        origin, subset, annotations = image.attrib["origin"], image.get("subset", ""), []
        for shape in image:
            if shape.tag == "tag" or is_true(shape.get("outside")):
                continue
            if box := _parse_box(shape):
                label = get_required_attribute(shape, "label")
                annotations.append(Annotation(box, shape.attrib["origin"], label))
            else:
                warnings.log_warning(f"{path}: shapes of type {quote_text(shape.tag)} give no box; skipped")
        size = parse_image_size(image.get("width"), image.get("height"), origin)
        name = get_required_attribute(image, "name")
        subsets[subset].append(ImageRecord(Path(name), origin, annotations, size, subset))
    return [
        record
        for subset, records in subsets.items()
        for record in resolve_image_paths(records, path, (f"images/{subset}", "images"))
    ]


def _parse_box(shape: Element) -> Box | None:
    origin = shape.attrib["origin"]
    rotation = parse_number(shape.get("rotation") or 0, origin)
    match shape.tag:
        case "box":
            left, top, right, bottom = parse_numeric_attributes(shape, "xtl", "ytl", "xbr", "ybr")
            cx, cy = (left + right) / 2, (top + bottom) / 2
            return make_centred_box(cx, cy, right - left, bottom - top, rotation)
        case "ellipse":
            cx, cy, rx, ry = parse_numeric_attributes(shape, "cx", "cy", "rx", "ry")
            return make_centred_box(cx, cy, 2 * rx, 2 * ry, rotation)
        case "polygon":
            pairs = get_required_attribute(shape, "points").strip(";").split(";")
            return fit_upright_box(parse_points([pair.split(",") for pair in pairs], origin))
        case "mask":
            x, y, w, h = parse_numeric_attributes(shape, "left", "top", "width", "height")
            return x, y, w, h, 0
    return None
