"""Pascal VOC: an XML file per image, with 1-based corners. roLabelImg extends it with rotated boxes."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.layout import LABEL_DIRECTORY, ImageFinder, find_subdirectories
from haarcli.datasets.common.parsing import (
    is_true,
    normalise_name,
    parse_image_size,
    parse_number,
    quote_text,
    read_data_lines,
    read_root_tag,
    read_xml,
)
from haarcli.datasets.common.paths import find_descendant, is_image, list_children
from haarcli.datasets.common.shapes import make_centred_box
from haarcli.datasets.common.splits import SPLIT_ALIASES
from haarcli.errors import HaarError
from haarcli.media import list_files


def is_voc_file(path: Path) -> bool:
    return read_root_tag(path) == "annotation"


def read_voc(files: Sequence[Path], finder: ImageFinder) -> list[ImageRecord]:
    records = []
    for path in files:
        root = read_xml(path)
        image = finder.find_image(path, root.findtext("filename", ""))
        size = parse_image_size(root.findtext("size/width"), root.findtext("size/height"), str(path))
        annotations = [_parse_object(element) for element in root.findall("object")]
        records.append(ImageRecord(image, str(path), annotations, size))
    return records


def find_image_sets(root: Path) -> dict[str, Path]:
    """Return the non-empty lists in the data set's `ImageSets` directory, by split."""
    directories = (find_descendant(root, "ImageSets", "Main"), find_descendant(root, "ImageSets"))
    for directory in filter(None, directories):
        lists = {
            split: path
            for path in list_children(directory)
            if path.suffix.lower() == ".txt" and (split := SPLIT_ALIASES.get(path.stem.lower()))
        }
        if lists:
            return {split: path for split, path in lists.items() if any(read_data_lines(path))}
    return {}


def find_dataset_root(path: Path) -> Path | None:
    """Return the data set's directory, if `path` is a list in its `ImageSets`."""
    ancestors = Path(os.path.abspath(path)).parents[:2]
    return next((ancestor.parent for ancestor in ancestors if ancestor.name.lower() == "imagesets"), None)


def index_annotation_files(root: Path) -> dict[str, Path]:
    """Return a data set's XML files, keyed by the normalised names that its image sets use."""
    return {
        normalise_name(file.relative_to(directory).with_suffix("").as_posix()): file
        for directory in reversed(find_subdirectories(root, LABEL_DIRECTORY))
        for file in list_files(directory, frozenset({".xml"}))
    }


def read_image_set(path: Path, root: Path) -> list[ImageRecord]:
    """Read the XML file that each line names. The flags after a name, in a per-class list, are ignored."""
    files, listed = index_annotation_files(root), []
    for origin, text in read_data_lines(path):
        names = [text, re.sub(r"(?:[\s,;]{1,9}-?\d{1,3}){1,2}$", "", text)]
        names += [name.rpartition(".")[0] for name in names if is_image(Path(name))]
        keys = [normalise_name(name.replace("\\", "/")) for name in names]
        if (key := next((key for key in keys if key in files), None)) is None:
            raise HaarError(f"{origin}: Annotations has no XML file for {quote_text(names[1])}")
        listed.append(files[key])
    return read_voc(list(dict.fromkeys(listed)), ImageFinder())


def _parse_object(element: Element) -> Annotation:
    origin, label = element.attrib["origin"], element.findtext("name", "").strip()
    is_difficult = is_true(element.findtext("difficult"))
    if element.find("robndbox") is not None:
        cx, cy, w, h, radians = _parse_box_values(element, "robndbox", "cx", "cy", "w", "h", "angle")
        box = make_centred_box(cx, cy, w, h, math.degrees(radians))
        return Annotation(box, origin, label, is_difficult, has_ambiguous_sides=True)
    left, top, right, bottom = _parse_box_values(element, "bndbox", "xmin", "ymin", "xmax", "ymax")
    x, y = (corner - 1 if corner else 0 for corner in (left, top))  # many tools write 0 at the border
    angle = 0.0
    for attribute in element.findall("attributes/attribute"):  # written by CVAT
        if attribute.findtext("name", "").strip().lower() == "rotation":
            angle = math.remainder(-parse_number(attribute.findtext("value") or 0, origin), 360) + 0.0
    return Annotation((x, y, right - x, bottom - y, angle), origin, label, is_difficult)


def _parse_box_values(element: Element, box_tag: str, *tags: str) -> list[float]:
    values = []
    for tag in tags:
        if (child := element.find(f"{box_tag}/{tag}")) is None:
            raise HaarError(f"{element.attrib['origin']}: the object has no <{box_tag}> with <{tag}>")
        values.append(parse_number(child.text or "", child.attrib["origin"]))
    return values
