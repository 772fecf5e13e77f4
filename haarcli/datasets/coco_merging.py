"""Appending images to a manually created or edited COCO document."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from haarcli.errors import HaarError
from haarcli.filesystem import translate_os_errors

REQUIRED_KEYS = {"images": {"id", "file_name"}, "annotations": set(), "categories": {"id", "name"}}

Document = dict[str, Any]


def read_document(path: Path) -> Document:
    """Raise unless `path` is a COCO file to which images can be added."""
    try:
        with translate_os_errors(path):
            document: Document = json.loads(path.read_bytes())
        for section, keys in REQUIRED_KEYS.items():
            items = document[section] if section == "images" else document.setdefault(section, [])
            if not isinstance(items, list) or not all(keys <= item.keys() for item in items):
                raise ValueError(f"'{section}' is malformed")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it has no list of 'images' objects"
        raise HaarError(f"{path}: exists, and is not valid COCO ({cause}); choose another name") from None
    return document


def find_next_id(items: Sequence[Document]) -> int:
    return 1 + max((int(text) for item in items if (text := str(item.get("id"))).isdecimal()), default=0)


def match_images(document: Document, directory: Path, images: Sequence[str]) -> tuple[set[str], str]:
    """Return those `images` that `document` lists, and the directory that its file names start from.

    `directory` contains the document. A file name that does not resolve from there is matched by its last
    components, because labelling tools drop or add leading directories.
    """
    info = document.get("info")
    root = os.path.realpath(directory / str(info.get("image_root", "") if isinstance(info, dict) else ""))
    by_suffix: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for image in sorted(images, key=lambda image: len(Path(image).parts)):
        parts = _split_path(image)
        for start in range(len(parts)):
            by_suffix[parts[start:]].append(image)
    listed: set[str] = set()
    inferred_root = None
    for name in (str(item["file_name"]).replace("\\", "/") for item in document["images"]):
        parts = _split_path(path := os.path.normpath(os.path.join(root, name)))
        if parts in by_suffix or os.path.exists(path):
            listed.update(by_suffix.get(_split_path(resolve_directory(path)), ()))
            continue
        parts = _split_path(name)
        if suffix := next((parts[start:] for start in range(len(parts)) if parts[start:] in by_suffix), None):
            listed.add(image := by_suffix[suffix][0])
            if suffix == parts and len(parts) < len(Path(image).parts):
                inferred_root = inferred_root or str(Path(image).parents[len(parts) - 1])
    return listed, inferred_root or root


def resolve_directory(path: str) -> str:
    """Resolve symbolic links in the directory only, so that a linked image keeps its name."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def _split_path(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/").casefold()).parts
