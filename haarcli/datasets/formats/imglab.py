"""dlib's imglab: a single XML file, with the boxes of each image. Angles are in radians, clockwise."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.parsing import (
    get_required_attribute,
    is_true,
    parse_image_size,
    parse_number,
    parse_numeric_attributes,
    read_root_tag,
    read_xml,
)
from haarcli.datasets.common.paths import resolve_image_paths
from haarcli.datasets.common.shapes import make_centred_box


def is_imglab_file(path: Path) -> bool:
    return read_root_tag(path) == "dataset"


def read_imglab(path: Path) -> list[ImageRecord]:
    records = []
    for image in read_xml(path).findall("images/image"):
        origin = image.attrib["origin"]
        size = parse_image_size(image.get("width"), image.get("height"), origin)
        annotations = [_parse_annotation(element) for element in image.findall("box")]
        records.append(ImageRecord(Path(get_required_attribute(image, "file")), origin, annotations, size))
    return resolve_image_paths(records, path)


def _parse_annotation(element: Element) -> Annotation:
    origin = element.attrib["origin"]
    x, y, w, h = parse_numeric_attributes(element, "left", "top", "width", "height")
    radians = parse_number(element.get("angle") or 0, origin)
    box = make_centred_box(x + w / 2, y + h / 2, w, h, math.degrees(radians))
    is_ignored = is_true(element.get("ignore")) or is_true(element.get("difficult"))
    return Annotation(box, origin, element.findtext("label", "").strip(), is_ignored)
