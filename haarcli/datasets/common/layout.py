"""Directory conventions that pair images with label files, in the formats that have a file per image."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

from haarcli.datasets.common.parsing import normalise_name, quote_text
from haarcli.datasets.common.paths import get_parent, is_image, list_children, resolve_paths
from haarcli.datasets.common.splits import infer_split
from haarcli.errors import HaarError

# Both patterns must match an entire lower-case directory name.
IMAGE_DIRECTORY = re.compile(r"(jpeg|png)?images?(_\d)?|imgs?")
LABEL_DIRECTORY = re.compile(r"(labels?|labeltxt|annotations?|annots?|anns?|xmls?|jsons?|gt)([-_].*)?")
SEARCH_DIRECTORIES = ("JPEGImages", "images")


def is_image_or_label_directory(directory: Path) -> bool:
    """Whether the name of `directory` implies that its parent is the root of a data set."""
    name = Path(os.path.abspath(directory)).name.lower()
    return bool(IMAGE_DIRECTORY.fullmatch(name) or LABEL_DIRECTORY.fullmatch(name))


def find_subdirectories(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Return those that match `pattern`, shortest name first: `labels` precedes `labels_old`."""
    paths = [p for p in list_children(directory) if pattern.fullmatch(p.name.lower()) and p.is_dir()]
    return sorted(paths, key=lambda path: len(path.name))


def find_sibling_label_directories(image_directory: Path) -> list[Path]:
    """For `images/val`, return `labels/val` and its equivalents, if they exist."""
    return _substitute_component(image_directory, IMAGE_DIRECTORY, LABEL_DIRECTORY)


def find_sibling_image_directories(label_directory: Path) -> list[Path]:
    """For `labels/val`, return `images/val` and its equivalents, if they exist."""
    return _substitute_component(label_directory, LABEL_DIRECTORY, IMAGE_DIRECTORY)


def find_label_files(images: Sequence[Path], suffixes: Sequence[str]) -> dict[str, list[Path | None]]:
    """For each of `suffixes`, return the nearest file with each image's stem, or None."""

    @cache
    def index_label_files(image_directory: Path) -> dict[str, Path]:
        directories = reversed(_list_label_directories(image_directory))
        paths = (path for directory in directories for path in list_children(directory))
        return {normalise_name(path.name): path for path in paths if path.suffix.lower() in suffixes}

    indexed = [(image, index_label_files(image.parent)) for image in images]
    return {
        suffix: [
            index.get(normalise_name(image.stem + suffix)) if index else None for image, index in indexed
        ]
        for suffix in suffixes
    }


class ImageFinder:
    """Finds the image that a label file describes."""

    def __init__(self, images: Sequence[Path] = (), suffix: str = "") -> None:
        """`images` are a fallback: each is matched to its label file, which ends in `suffix`."""
        pairs = zip(find_label_files(images, [suffix])[suffix], images, strict=True)
        self._image_by_file = {os.path.abspath(file): image for file, image in pairs if file}
        self._list_image_directories = cache(_list_image_directories)
        self._index_images = cache(_index_images)

    def find_image(self, file: Path, written_name: str) -> Path:
        """Renaming an image leaves `written_name` stale, so an image with the stem of `file` is preferred."""
        name = PureWindowsPath(written_name.strip() or file.stem)
        for key in (file.stem + name.suffix, file.stem, name.name):
            for directory in self._list_image_directories(file.parent):
                if image := self._index_images(directory).get(normalise_name(key)):
                    return image
        image = self._image_by_file.get(os.path.abspath(file))
        image = image or resolve_paths([str(name)], file, SEARCH_DIRECTORIES)[0]
        if image is None or not is_image(image):
            raise HaarError(
                f"{file}: cannot find {quote_text(name.name)} beside it, in JPEGImages or in images"
            )
        return image


def _substitute_component(directory: Path, old: re.Pattern[str], new: re.Pattern[str]) -> list[Path]:
    """Replace the last component that matches `old` by each that matches `new`. The results exist."""
    absolute = Path(os.path.abspath(directory))
    for ancestor in (absolute, *absolute.parents):
        if old.fullmatch(ancestor.name.lower()):
            tail = absolute.relative_to(ancestor)
            candidates = (sibling / tail for sibling in find_subdirectories(ancestor.parent, new))
            if existing := list(filter(Path.is_dir, candidates)):
                return existing
    return []


def _list_label_directories(image_directory: Path) -> list[Path]:
    """Return the directories that may contain the images' label files, nearest first."""
    parent = get_parent(image_directory)
    # Labels beside a directory named `images` belong to that directory, even if other file names match.
    has_image_directory = bool(find_subdirectories(parent, IMAGE_DIRECTORY))
    fallbacks = [] if has_image_directory else find_subdirectories(parent, LABEL_DIRECTORY)
    if infer_split(image_directory.name):  # the images are in split directories, but the labels may not be
        fallbacks += find_sibling_label_directories(parent)
    return [
        image_directory,
        *find_subdirectories(image_directory, LABEL_DIRECTORY),
        *(find_sibling_label_directories(image_directory) or fallbacks),
    ]


def _list_image_directories(label_directory: Path) -> list[Path]:
    """Return the directories that may contain the label files' images, nearest first."""
    parent = get_parent(label_directory)
    nearby = [
        path for base in (label_directory, parent) for path in find_subdirectories(base, IMAGE_DIRECTORY)
    ]
    if infer_split(label_directory.name):  # the labels are in split directories, but the images may not be
        nearby += find_sibling_image_directories(parent)
    return [label_directory, *find_sibling_image_directories(label_directory), *nearby, parent]


def _index_images(directory: Path) -> dict[str, Path]:
    """Return the images, keyed by normalised name and by normalised stem."""
    images = filter(is_image, reversed(list_children(directory)))
    return {normalise_name(key): path for path in images for key in (path.stem, path.name)}
