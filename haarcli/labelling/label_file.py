"""The COCO file that `haar label` keeps. It lists only touched images, since others would be background."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from haarcli.datasets import (
    CocoWriter,
    create_annotation,
    create_image_entry,
    format_relative_path,
    read_document,
    read_labels,
)
from haarcli.errors import HaarError
from haarcli.filesystem import OutputType, PathLike, check_output, translate_os_errors, write_atomically
from haarcli.labelling.labels import ImageLabels

OUTPUT_TYPE = OutputType("labelling file")
LOCK_TIMEOUT = 10  # seconds; another process holds the lock only while it reads and writes the file
UNNAMED_CATEGORY_ID = 0  # of ignored regions that apply to every class

_resolve_directory = cache(os.path.realpath)


def resolve_image_path(path: PathLike) -> str:
    """Return the key of an image. Links are resolved in its directory only, so that it keeps its name."""
    directory, name = os.path.split(path)
    return os.path.join(_resolve_directory(os.path.join(os.getcwd(), directory)), name)


class LabelSet(NamedTuple):
    """The content of a labels file. It is never modified, so threads share it without a lock."""

    images: Mapping[str, ImageLabels] = {}  # by `resolve_image_path`
    classes: tuple[str, ...] = ()
    imported_sources: tuple[str, ...] = ()  # real paths; each is imported once, so that deletions persist


class _EncodedImage(NamedTuple):
    labels: ImageLabels
    entry: str
    annotations: str
    has_unnamed_category: bool


class LabelFile:
    """Reads and writes a `LabelSet`. Callers hold `acquire_lock` from a read until the dependent write."""

    def __init__(self, path: PathLike) -> None:
        if not os.fspath(path).lower().endswith(".json"):
            raise HaarError(f"{path}: the labels are saved as COCO, so the name must end in .json")
        self.path = Path(os.path.realpath(path) if os.path.islink(path) else path)
        check_output(self.path, OUTPUT_TYPE, overwrite=True)  # all but the content
        self._check_content()
        self._directory = os.path.realpath(self.path.parent)
        self.image_root = self._directory  # file names are relative to it
        self._lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), LOCK_TIMEOUT)
        self._signature: tuple[int, ...] | None = None
        # Only a changed image is encoded again, so a save is fast for any number of boxes.
        self._encoded_images: dict[str, _EncodedImage] = {}
        self._encoded_context: tuple[str, tuple[str, ...]] = ("", ())
        self._image_ids, self._annotation_ids = count(1), count(1)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude the other processes that label into this file."""
        with translate_os_errors(self.path):
            try:
                self._lock.acquire()
            except Timeout:
                raise HaarError(f"{self.path}: another process has locked it for {LOCK_TIMEOUT} s") from None
        try:
            yield
        finally:
            self._lock.release()

    def has_changed(self) -> bool:
        """Return whether the file exists, and differs from the one that was last read or written."""
        return self._read_signature() not in (None, self._signature)

    def read_label_set(self) -> LabelSet:
        signature = self._read_signature()
        self._check_content()
        document = read_document(self.path)
        images = read_labels(self.path, several=True) if document["images"] else []
        info = document.get("info")
        sources = info.get("imported_sources") if isinstance(info, dict) else None
        names = (str(category["name"]).strip() for category in document["categories"])
        label_set = LabelSet(
            {resolve_image_path(item.path): ImageLabels.convert_from_labelled_image(item) for item in images},
            tuple(dict.fromkeys(filter(None, names))),
            tuple(
                os.path.realpath(os.path.join(self._directory, str(source)))
                for source in (sources if isinstance(sources, list) else ())
            ),
        )
        self._signature = signature
        return label_set

    def write_label_set(self, label_set: LabelSet) -> None:
        category_ids = {name: index for index, name in enumerate(label_set.classes, 1)}
        root, classes = self._encoded_context
        if (root, classes) != (self.image_root, label_set.classes[: len(classes)]):
            self._encoded_images = {}
        self._encoded_context = self.image_root, label_set.classes
        self._encoded_images = {
            path: encoded
            if (encoded := self._encoded_images.get(path)) and encoded.labels is labels
            else self._encode_image(path, labels, category_ids)
            for path, labels in label_set.images.items()
        }
        images = self._encoded_images.values()
        if any(image.has_unnamed_category for image in images):
            category_ids[""] = UNNAMED_CATEGORY_ID
        info = {
            "description": OUTPUT_TYPE.tag,
            "image_root": format_relative_path(self.image_root, self._directory),
            "imported_sources": [
                format_relative_path(path, self._directory) for path in label_set.imported_sources
            ],
        }
        categories = [{"id": index, "name": name} for name, index in category_ids.items()]
        entries = ",\n".join(image.entry for image in images)
        annotations = ",\n".join(image.annotations for image in images if image.annotations)
        text = (
            f'{{"info": {json.dumps(info)},\n"categories": {json.dumps(categories)},\n'
            f'"images": [\n{entries}\n],\n"annotations": [\n{annotations}\n]}}\n'
        )
        write_atomically(self.path, text.encode())
        self._signature = self._read_signature()

    def _encode_image(self, path: str, labels: ImageLabels, category_ids: dict[str, int]) -> _EncodedImage:
        image_id = next(self._image_ids)
        entry = create_image_entry(image_id, path, self.image_root, labels.size)
        if not labels.is_complete:
            entry["partial"] = True
        if labels.rejected:
            entry["rejected_bboxes"] = [box[:4] for box in labels.rejected]
        annotations = []
        for box in labels.boxes:
            category_id = category_ids[box.label] if box.label else UNNAMED_CATEGORY_ID
            annotation = create_annotation(
                next(self._annotation_ids), image_id, category_id, box[:4], box.angle
            )
            annotations.append(json.dumps(annotation | {"iscrowd": int(box.is_ignored)}))
        has_unnamed_category = any(not box.label for box in labels.boxes)
        return _EncodedImage(labels, json.dumps(entry), ",\n".join(annotations), has_unnamed_category)

    def _check_content(self) -> None:
        """The unedited output of `haar detect --labels` is accepted too, since it has no manual labels."""
        output_types = OUTPUT_TYPE, CocoWriter.OUTPUT_TYPE
        if self._read_signature() and not any(item.matches_file(self.path) for item in output_types):
            raise HaarError(
                f"{self.path}: exists, and haar did not write it; choose another name with -o. "
                "To start from its labels, give it as a source"
            )

    def _read_signature(self) -> tuple[int, ...] | None:
        """Return None for an absent or empty file."""
        with suppress(OSError):
            if (status := self.path.stat()).st_size:
                return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None
