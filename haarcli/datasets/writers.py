"""Writing detections as COCO or YOLO labels.

Users correct these files, so a file counts as generated only while its stored checksum matches.
All other labels are manual: they are never replaced, and their images get no new labels.
"""

import json
import logging
import os
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haarcli.datasets.coco_merging import (
    Document,
    find_next_id,
    match_images,
    read_document,
    resolve_directory,
)
from haarcli.datasets.common.layout import find_label_files
from haarcli.datasets.formats.yolo_config import find_yolo_metadata
from haarcli.detection import Detections
from haarcli.errors import HaarError
from haarcli.filesystem import (
    OutputType,
    PathLike,
    check_output,
    find_common_directory,
    get_relative_path,
    translate_os_errors,
    write_atomically,
)
from haarcli.formatting import format_count
from haarcli.media import read_image_size

CLASS_LIST_NAME = "classes.txt"
CHECKSUMS_NAME = ".haar-labels.json"
FRAME_DIRECTORY_SUFFIX = "_frames"
# Groups: the class index, and four or more coordinates.
YOLO_ROW = re.compile(rb"^[ \t]*(\d{1,6})(?:\.0*)?((?:[ \t]+[-+.\de]+){4,})[ \t]*\r?$", re.MULTILINE)

log = logging.getLogger(__name__)


class ImageDetections(NamedTuple):
    """The detections in an image file, or in a frame of a video."""

    source: str  # the image file, or the directory of the saved frames
    size: tuple[int, int]  # width, height
    detections: Detections
    frame: int | None = None

    @property
    def path(self) -> str:
        """The image's path."""
        return self.source if self.frame is None else os.path.join(self.source, format_frame_name(self.frame))


def format_frame_name(frame_index: int) -> str:
    """Return the file name of a saved frame, as CVAT names it."""
    return f"frame_{frame_index:06}.png"


def parse_frame_index(file_name: str) -> int | None:
    """The inverse of `format_frame_name`, for any image suffix."""
    match = re.fullmatch(r"frame_([0-9]{6,9})\.\w+", file_name)
    return int(match[1]) if match else None


def get_frame_root(labels_path: str) -> str:
    """Return the directory below which the frames of the labels at `labels_path` are saved."""
    stem = os.path.splitext(labels_path)[0]
    return stem + FRAME_DIRECTORY_SUFFIX if _is_coco_path(labels_path) else labels_path


def _is_coco_path(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".json")


def write_labels(path: PathLike, found: Mapping[PathLike, Detections], *, overwrite: bool = False) -> None:
    """Save detections as labels. Images that have manual labels there keep them, regardless of `overwrite`.

    Args:
        path: A `.json` file for COCO, or else a directory for YOLO.
        found: A mapping from each image file to its `Detections`.
        overwrite: Whether to replace a file that haar did not write.

    Example:
        >>> haarcli.write_labels("faces.json", {"photo.jpg": haarcli.Detector().detect("photo.jpg")})
    """
    images = [
        ImageDetections(os.fspath(file), read_image_size(file), detections)
        for file, detections in found.items()
    ]
    directories = [os.path.dirname(os.path.abspath(image.source)) for image in images]
    writer = create_label_writer(path, find_common_directory(directories), overwrite)
    writer.check_outputs([image.source for image in images])
    writer.write_labels(
        images, sorted({label for image in images for label in image.detections.labels.tolist()})
    )


def create_label_writer(path: PathLike, root: str, overwrite: bool) -> CocoWriter | YoloWriter:
    """Choose the format by `path`. COCO's file names and YOLO's subdirectories are relative to `root`."""
    if _is_coco_path(path):
        return CocoWriter(Path(path), root, overwrite)
    if os.path.splitext(path)[1] and not os.path.isdir(path):
        raise HaarError(f"{path}: labels go to a .json file or a directory; end a directory's name with /")
    return YoloWriter(Path(path), root)


def _log_manual_labels(path: PathLike, image_count: int) -> None:
    if image_count:
        log.info("%s: kept the existing labels of %s", path, format_count(image_count, "image"))


def _compute_checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _build_coco_info(document: Document) -> dict[str, str]:
    checksum = _compute_checksum(json.dumps(document).encode())
    return {"description": "Model-labelled by haar", "checksum": checksum}


def _is_generated_coco(path: Path) -> bool:
    document = json.loads(path.read_bytes())
    info = document.pop("info", None) if isinstance(document, dict) else None
    if not isinstance(info, dict):
        return False
    return {key: value for key, value in info.items() if key != "image_root"} == _build_coco_info(document)


class CocoWriter:
    """Replaces a generated COCO file, or appends the unlisted images to a manual file."""

    OUTPUT_TYPE = OutputType("COCO file", _is_generated_coco)

    def __init__(self, path: Path, root: str, overwrite: bool) -> None:
        self._path, self._root, self._overwrite = path, root, overwrite

    def check_outputs(self, images: Sequence[str], videos: Sequence[str] = ()) -> None:
        """Raise before detection if the labels of these input paths cannot be written."""
        check_output(self._path, self.OUTPUT_TYPE, [*images, *videos], overwrite=True)  # all but the content
        if self._read_manual_labels() is None:
            check_output(self._path, self.OUTPUT_TYPE, overwrite=self._overwrite)

    def write_labels(self, images: Sequence[ImageDetections], classes: Sequence[str]) -> None:
        self.check_outputs([])
        by_path = {resolve_directory(image.path): image for image in images}
        if (document := self._read_manual_labels()) is None:
            document = self._create_document(by_path, classes)
        else:
            listed, root = match_images(document, self._path.parent, list(by_path))
            _log_manual_labels(self._path, len(listed))
            if not (remaining := {path: by_path[path] for path in by_path if path not in listed}):
                return
            _append_images(document, remaining, classes, root)
        write_atomically(self._path, json.dumps(document).encode())

    def find_manual_frames(self, paths: Sequence[str]) -> set[str]:
        """Return those `paths` of saved frames that have manual labels."""
        if not paths or (document := self._read_manual_labels()) is None:
            return set()
        listed, _ = match_images(document, self._path.parent, list(map(resolve_directory, paths)))
        return {path for path in paths if resolve_directory(path) in listed}

    def _read_manual_labels(self) -> Document | None:
        """Return None if the file is absent, is generated, or has no JSON object and so no labels."""
        with translate_os_errors(self._path):
            if (
                not self._path.is_file()
                or self.OUTPUT_TYPE.matches_file(self._path)
                or b"{" not in self._path.read_bytes()
            ):
                return None
        return read_document(self._path)

    def _create_document(self, images: Mapping[str, ImageDetections], classes: Sequence[str]) -> Document:
        """CVAT matches a file name only if it has no more directories than the task's name for the image."""
        root = self._root
        if images and all(image.frame is not None for image in images.values()):
            root = find_common_directory({os.path.abspath(image.source) for image in images.values()})
        root = os.path.realpath(root or self._path.parent)
        document: Document = {"images": [], "annotations": [], "categories": []}
        _append_images(document, images, classes, root)
        image_root = _format_relative_path(root, os.path.realpath(self._path.parent))
        return {"info": _build_coco_info(document) | {"image_root": image_root}} | document


def _append_images(
    document: Document, images: Mapping[str, ImageDetections], classes: Sequence[str], root: str
) -> None:
    """Add `images`, keyed by path, with new ids and with file names relative to `root`."""
    annotations, categories = document["annotations"], document["categories"]
    category_ids = {str(category["name"]).casefold(): category["id"] for category in categories}
    for name in classes:
        if name.casefold() not in category_ids:
            used_ids = [{"id": annotation.get("category_id")} for annotation in annotations]
            category_ids[name.casefold()] = find_next_id(categories + used_ids)
            categories.append({"id": category_ids[name.casefold()], "name": name})
    annotation_ids = count(find_next_id(annotations))
    for image_id, (path, image) in enumerate(images.items(), find_next_id(document["images"])):
        width, height = image.size
        document["images"].append(
            {"id": image_id, "file_name": _format_relative_path(path, root), "width": width, "height": height}
        )
        for box in image.detections.records():
            # CVAT's attributes. Its angles are clockwise.
            attributes = {"rotation": round(-box["angle"] % 360, 1)} if box["angle"] else {}
            attributes |= {"track_id": box["id"]} if box.get("id") else {}
            annotations.append(
                {
                    "id": next(annotation_ids),
                    "image_id": image_id,
                    "category_id": category_ids[box["label"].casefold()],
                    "bbox": [box[key] for key in "xywh"],
                    "area": box["w"] * box["h"],
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": box["score"],
                    "attributes": attributes,
                }
            )


def _format_relative_path(path: str, start: PathLike) -> str:
    with suppress(ValueError):  # on another drive, it stays absolute
        path = os.path.relpath(path, start)
    return Path(path).as_posix()


class YoloWriter:
    """Writes a text file for each image without manual labels, using the data set's class indices."""

    def __init__(self, directory: Path, root: str) -> None:
        self.directory, self._root = directory, root
        self._class_list_path = directory / CLASS_LIST_NAME
        self._checksums: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self._checksums = dict(json.loads((directory / CHECKSUMS_NAME).read_bytes()))
        self._output_type = OutputType("label file", self._is_generated)

    def check_outputs(self, images: Sequence[str], videos: Sequence[str] = ()) -> None:
        """Raise before detection if the labels of these input paths cannot be written."""
        image_by_file: dict[Path, str] = {}
        for image in images:
            first_image = image_by_file.setdefault(file := self._get_label_path(image), image)
            if os.path.abspath(first_image) != os.path.abspath(image) or file == self._class_list_path:
                raise HaarError(f"{image}: its labels would share {file}; rename it, or write COCO")
        self._check_files([self._class_list_path, *image_by_file])

    def write_labels(self, images: Sequence[ImageDetections], classes: Sequence[str]) -> None:
        """Write the labels of `images`. `classes` are all the names that the detections may have."""
        external = self._find_external_labels(images)
        files = {
            self._get_label_path(image.path) if image.frame is None else _get_text_path(image.path): image
            for image in images
            if image.path not in external
        }
        manual = self._read_manual_labels(files)
        remaining = {file: files[file] for file in files if self._get_key(file).casefold() not in manual}
        _log_manual_labels(self.directory, len(external) + len(files) - len(remaining))
        if not remaining:
            return
        rows = [row for content in manual.values() for row in YOLO_ROW.findall(content)]
        declared = _read_declared_classes(next((file.parent for file in external.values()), self.directory))
        indices, new_names = self._assign_indices(classes, declared, {int(index) for index, _ in rows})
        is_oriented = any(image.detections.angles.any() for image in remaining.values())
        is_oriented |= bool(rows) and all(len(values.split()) == 8 for _, values in rows)
        texts = {
            file: "".join(_format_rows(image, indices, is_oriented)) for file, image in remaining.items()
        }
        self._check_files(texts)
        try:
            self._append_classes(new_names)
            for file, text in texts.items():
                write_atomically(file, content := text.encode())
                self._checksums[self._get_key(file)] = _compute_checksum(content)
        finally:
            write_atomically(self.directory / CHECKSUMS_NAME, json.dumps(self._checksums).encode())

    def find_manual_frames(self, paths: Sequence[str]) -> set[str]:
        """Return those `paths` of saved frames that have manual labels."""
        files = zip(paths, map(_get_text_path, paths), strict=True)
        return {path for path, file in files if file.is_file() and not self._output_type.matches_file(file)}

    def _find_external_labels(self, images: Sequence[ImageDetections]) -> dict[str, Path]:
        """Return the label files in other directories that the output would shadow, by image path.

        Readers prefer a file beside the image to a file in a `labels` directory.
        """
        if os.path.realpath(self.directory) != os.path.realpath(self._root):
            return {}
        files = find_label_files([Path(image.path) for image in images], [".txt"])[".txt"]
        return {
            image.path: file
            for image, file in zip(images, files, strict=True)
            if file and not os.path.samefile(file.parent, Path(image.path).parent)
        }

    def _read_manual_labels(self, targets: Iterable[Path]) -> dict[str, bytes]:
        """Return the text files that are not generated, by case-folded key. An empty file is a label too."""
        contents = {}
        for file in {*self.directory.rglob("*.txt", case_sensitive=False), *targets}:
            if file.is_file() and not self._output_type.matches_file(file):
                with translate_os_errors(file):
                    contents[self._get_key(file).casefold()] = file.read_bytes().removeprefix(BOM_UTF8)
        return contents

    def _assign_indices(
        self, classes: Sequence[str], declared: Sequence[str], manual_indices: set[int]
    ) -> tuple[dict[str, int], list[str]]:
        """Return the index of each of `classes`, and the names to append to classes.txt.

        `declared` are the data set's class names, and `manual_indices` the indices in its manual labels.
        """
        listed = self._read_class_list()
        names = list(declared or listed)
        if manual_indices and not names:
            if all(name.isdecimal() for name in classes):  # the model was trained on unnamed classes
                return {name: int(name) for name in classes}, []
            if len(classes) == len(manual_indices) == 1:
                return {classes[0]: min(manual_indices)}, []
            raise HaarError(
                f"{self.directory}: the existing labels do not name their classes; "
                f"list the names in {self._class_list_path}, one per line"
            )
        keys = [name.casefold() for name in names]
        new_names = [name for name in classes if _format_class(name).casefold() not in keys]
        if new_names and names and not listed:  # declared in a file that haar does not edit
            if manual_indices:
                raise HaarError(
                    f"{self.directory}: the data set has no class {new_names[0]!r}; add it to its class names"
                )
            names, new_names = [], list(classes)
        if new_names:  # an index that is in use keeps its meaning, even without a name
            names += map(str, range(len(names), max(manual_indices, default=-1) + 1))
        names += map(_format_class, new_names)
        keys = [name.casefold() for name in names]
        return {name: keys.index(_format_class(name).casefold()) for name in classes}, names[len(listed) :]

    def _read_class_list(self) -> list[str]:
        with translate_os_errors(file := self._class_list_path):
            text = file.read_text(encoding="utf-8-sig", errors="replace") if file.exists() else ""
        return [name for name in map(str.strip, text.splitlines()) if name and not name.startswith("#")]

    def _append_classes(self, names: Sequence[str]) -> None:
        if names:
            with translate_os_errors(file := self._class_list_path):
                lines = file.read_bytes().rstrip().splitlines() if file.exists() else []
            lines += (name.encode(errors="replace") for name in names)
            write_atomically(file, b"\n".join([*lines, b""]))

    def _check_files(self, files: Iterable[Path]) -> None:
        for file in files:
            check_output(file, self._output_type, overwrite=True)  # `write` skips the manual labels

    def _get_label_path(self, image_path: str) -> Path:
        name = get_relative_path(image_path, self._root)
        return self.directory / f"{os.path.splitext(name)[0]}.txt"

    def _get_key(self, file: Path) -> str:
        return file.relative_to(self.directory).as_posix()

    def _is_generated(self, file: Path) -> bool:
        return self._checksums.get(self._get_key(file)) == _compute_checksum(file.read_bytes())


def _get_text_path(frame_path: str) -> Path:
    return Path(frame_path).with_suffix(".txt")


def _read_declared_classes(label_directory: Path) -> list[str]:
    """Return the class names, by index, that the data set around `label_directory` declares."""
    names, config = find_yolo_metadata(label_directory)
    if config and names.items() <= config.names.items():  # the YAML has gained classes
        names = config.names
    class_count = 1 + max((int(index) for index in names if index.isdecimal()), default=-1)
    return [names.get(str(index), str(index)) for index in range(class_count)]


def _format_class(name: str) -> str:
    return " ".join(name.splitlines()).strip()


def _format_rows(image: ImageDetections, indices: Mapping[str, int], is_oriented: bool) -> Iterator[str]:
    """Yield a line for each box: its four corners if `is_oriented`, or else its centre and size."""
    detections = image.detections
    for corners, angle, label in zip(
        detections.corners(), detections.angles, detections.labels.tolist(), strict=True
    ):
        points = _limit_overhang(corners / image.size, is_rotated=bool(angle))
        if not is_oriented:
            points = np.array([points.mean(axis=0), np.ptp(points, axis=0)])
        yield f"{indices[label]} {' '.join(f'{value:.6f}' for value in points.flat)}\n"


def _limit_overhang(corners: np.ndarray, *, is_rotated: bool) -> np.ndarray:
    """Ultralytics drops an image if a box's normalised bounds have a centre or a side outside 0 to 1.

    Such a box is clipped. A rotated box is scaled, because clipping would change its angle.
    """
    centre, span = corners.mean(axis=0), np.ptp(corners, axis=0).max()
    if span <= 1 and (centre == centre.clip(0, 1)).all():
        return corners
    return centre.clip(0, 1) + (corners - centre) / max(span, 1) if is_rotated else corners.clip(0, 1)
