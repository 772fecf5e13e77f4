"""Identifying the format of a label file, and finding the label files of a directory of images."""

import heapq
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

from haarcli.datasets.common.annotations import ImageRecord
from haarcli.datasets.common.layout import (
    LABEL_DIRECTORY,
    ImageFinder,
    find_subdirectories,
    is_image_or_label_directory,
)
from haarcli.datasets.common.parsing import MAX_LABEL_BYTES, normalise_name, read_prefix
from haarcli.datasets.common.paths import get_parent, list_children
from haarcli.datasets.formats import unsupported
from haarcli.datasets.formats.coco import is_coco_file, read_coco
from haarcli.datasets.formats.csv_table import is_table_file, read_table
from haarcli.datasets.formats.cvat import is_cvat_file, read_cvat
from haarcli.datasets.formats.imglab import is_imglab_file, read_imglab
from haarcli.datasets.formats.label_studio import (
    is_label_studio_json,
    is_label_studio_table,
    read_label_studio_json,
    read_label_studio_table,
)
from haarcli.datasets.formats.labelme import is_labelme_file, read_labelme
from haarcli.datasets.formats.opencv_info import is_info_file, read_info
from haarcli.datasets.formats.voc import is_voc_file, read_voc
from haarcli.errors import HaarError
from haarcli.media import list_images

MASK_DIRECTORIES = ("mask", "masks", "segmentationclass", "segmentationobject")
MAX_CANDIDATE_COUNT = 50  # files inspected per directory; among thousands, only the largest can label a set
SEARCH_BUDGET = 2**30  # characters scanned for image names, per file; beyond it, the names are subsampled

Reader = Callable[[Path], list[ImageRecord]]
# By suffix: a predicate that identifies a format, and the format's reader.
MULTI_IMAGE_FORMATS: dict[str, list[tuple[Callable[[Path], bool], Reader]]] = {
    ".json": [(is_label_studio_json, read_label_studio_json), (is_coco_file, read_coco)],
    ".xml": [(is_cvat_file, read_cvat), (is_imglab_file, read_imglab)],
}
PER_IMAGE_FORMATS = {".xml": (is_voc_file, read_voc), ".json": (is_labelme_file, read_labelme)}


def find_reader(path: Path) -> Reader | None:
    """Return the reader for `path`, if its format labels many images in a single file."""
    suffix = path.suffix.lower()
    if suffix in unsupported.LABEL_SUFFIXES.difference(unsupported.ROW_SUFFIXES):
        formats = MULTI_IMAGE_FORMATS.get(suffix, [])
        reader = next((reader for is_format, reader in formats if is_format(path)), None)
    elif is_label_studio_table(path):
        reader = read_label_studio_table
    elif is_table_file(path):
        reader = read_table
    elif is_info_file(path):
        # A .csv with boxes has no known header here, which `read_table` reports.
        reader = read_table if suffix == ".csv" else read_info
    else:
        return None
    return None if reader is None or unsupported.identify_format(path) else reader


def read_per_image_files(files: Sequence[Path], images: Sequence[Path] = ()) -> list[ImageRecord]:
    """Read the VOC files among `files`, or else the LabelMe files. They may describe `images`."""
    for suffix, (is_format, reader) in PER_IMAGE_FORMATS.items():
        if matching := [path for path in files if path.suffix.lower() == suffix and is_format(path)]:
            return reader(matching, ImageFinder(images, suffix))
    return []


def find_external_label_files(directory: Path, images: Sequence[Path]) -> list[Path]:
    """Return the label files outside `directory` that mention any of `images`.

    The parent and the grandparent are searched, and their label subdirectories.
    """
    parent = get_parent(directory)
    search_directories = dict.fromkeys(
        path
        for base in (parent, get_parent(parent))
        for path in (base, *find_subdirectories(base, LABEL_DIRECTORY))
    )
    if not (candidates := [path for base in search_directories for path in _find_candidate_files(base)]):
        return []
    names = list(dict.fromkeys(name for image in images for name in _encode_file_name(image)))
    return [path for path in candidates if _contains_any_name(path, names)]


def check_no_unread_labels(directory: Path, images: list[Path], files: list[Path]) -> None:
    """Raise if `images` appear to have labels that were not read, since they would be used as crops.

    `files` are the other files in `directory` and in its sibling label directory.
    """
    for path in files:
        suffix = path.suffix.lower()
        if unsupported.is_model_or_results(path):
            if is_table_file(path):
                raise HaarError(f"{path}: contains detections; name it to use them as labels, or move it")
        elif suffix in (".csv", ".json", ".xml") and not read_prefix(path).strip():
            raise HaarError(f"{path}: is empty, so the images have no labels; {unsupported.CROPS_HINT}")
        elif unsupported.is_likely_label_file(path):
            if unsupported.identify_format(path) or not (find_reader(path) or suffix == ".txt"):
                raise unsupported.make_format_error(path)
            raise HaarError(
                f"{path}: looks like labels, but matches no image in {directory}; {unsupported.CROPS_HINT}"
            )
    siblings = list_children(get_parent(directory))
    for path in siblings if is_image_or_label_directory(directory) else []:
        if os.path.isfile(path) and os.access(path, os.R_OK) and unsupported.identify_format(path):
            raise unsupported.make_format_error(path)
    for path in (*list_children(directory), *siblings):
        if path.name.lower() in MASK_DIRECTORIES and path.is_dir():
            masks = list_images(path)
            non_masks = set(map(os.path.abspath, images)).difference(map(os.path.abspath, masks))
            if {Path(image).stem for image in non_masks} & {mask.stem for mask in masks}:
                raise HaarError(
                    f"{path}: contains masks, which are not supported; export {unsupported.SUPPORTED_FORMATS}"
                )


def _find_candidate_files(directory: Path) -> Iterator[Path]:
    """Yield the files that may label many images."""
    suffixes = unsupported.DOCUMENT_SUFFIXES + unsupported.ROW_SUFFIXES
    files = [p for p in list_children(directory) if p.suffix.lower() in suffixes and os.path.isfile(p)]
    for path in sorted(heapq.nlargest(MAX_CANDIDATE_COUNT, files, key=os.path.getsize)):
        if not os.access(path, os.R_OK) or unsupported.is_model_or_results(path) or is_voc_file(path):
            continue
        if find_reader(path) or (unsupported.is_likely_label_file(path) and not is_labelme_file(path)):
            yield path


def _encode_file_name(image: Path) -> Iterator[str]:
    """Return the normalised name as plain text, and as escaped in a URL, in XML and in JSON."""
    name = image.name.encode(errors="replace").decode()
    return map(normalise_name, (name, quote(name), escape(name, quote=False), json.dumps(name)[1:-1]))


def _contains_any_name(path: Path, names: list[str]) -> bool:
    text = normalise_name(read_prefix(path, MAX_LABEL_BYTES))
    sample = names[:: 1 + len(text) * len(names) // SEARCH_BUDGET]
    return any(name in text and re.search(rf"(?<!\w){re.escape(name)}", text) for name in sample)
