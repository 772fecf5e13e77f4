"""The configuration of a YOLO data set: Ultralytics' YAML, Darknet's .data, or a list of class names."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from haarcli.datasets.common.layout import LABEL_DIRECTORY
from haarcli.datasets.common.parsing import parse_number, quote_text, read_bytes, read_data_lines, read_prefix
from haarcli.datasets.common.paths import find_path_candidates, get_parent, is_image, list_children
from haarcli.datasets.common.splits import SPLIT_ALIASES, infer_split
from haarcli.datasets.formats.image_list import read_image_list
from haarcli.errors import HaarError
from haarcli.media import list_images

YAML_SUFFIXES = (".yaml", ".yml")
CONFIG_SUFFIXES = (*YAML_SUFFIXES, ".data")
NON_PATH_SCALARS = ("", "~", "null", "true", "false")
MAX_CONFIG_BYTES = 2**20  # the YAML parser is pure Python, and slow on large files
MIN_SEARCH_DEPTH = 3  # directories searched upward for class names; reaches the root from train/labels


class YoloConfig(NamedTuple):
    file: Path
    root: str  # the `path` key as written; empty if paths are relative to the file's directory
    splits: dict[str, list[str]]  # each split's directories and lists, as written
    names: dict[str, str]  # by class index
    keypoint_value_count: int | None  # values after the box in a pose row

    def list_split_images(self, split: str) -> list[Path]:
        images: list[Path] = []
        for path in map(self._resolve_path, self.splits[split]):
            images += (
                list_images(path) if path.is_dir() else [path] if is_image(path) else read_image_list(path)
            )
        return list(dict.fromkeys(images))

    def list_roots(self) -> list[Path]:
        """Return the candidates for `root`. A data set that has moved is expected beside its config file."""
        directory, parent = self.file.parent, get_parent(self.file.parent)
        if not self.root:
            return [directory, parent, Path()]
        bases = [directory, directory / "datasets", parent, parent / "datasets", Path()]
        return [*find_path_candidates(self.root, bases), directory]

    def _resolve_path(self, written_path: str) -> Path:
        # Roboflow writes ../train/images for a directory that is beside the config file.
        stripped = re.sub(r"^\.\.[/\\]", "", written_path)
        is_roboflow = re.fullmatch(r"(train|valid|test)/images", stripped)
        names = [stripped, written_path] if is_roboflow else [written_path]
        split = next(filter(None, map(infer_split, reversed(re.split(r"[/\\]", written_path)[-2:]))), None)
        for root in self.list_roots():
            for path in (path for name in names for path in find_path_candidates(name, [root])):
                # A suffix of the path without its `val` component would lead to another split's images.
                if split is None or split in map(infer_split, Path(os.path.abspath(path)).parts[-2:]):
                    return path
        start = quote_text(self.root) if self.root else "this file's directory"
        raise HaarError(f"{self.file}: cannot find {quote_text(written_path)} from {start}")


class YoloMetadata(NamedTuple):
    names: dict[str, str]  # by class index
    config: YoloConfig | None


def is_yolo_config(path: Path) -> bool:
    if path.suffix.lower() not in CONFIG_SUFFIXES or not path.is_file():
        return False
    key = r"""(^|[{,])[ \t]*["']?(names|train|kpt_shape)["']?[ \t]*[:=]"""
    return bool(re.search(key, read_prefix(path, MAX_CONFIG_BYTES), re.MULTILINE | re.IGNORECASE))


def read_yolo_config(path: Path) -> YoloConfig:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise HaarError(f"{path}: is over the limit of {MAX_CONFIG_BYTES >> 20} MB for a YOLO config file")
    document = _read_yaml(path) if path.suffix.lower() in YAML_SUFFIXES else _read_darknet_data(path)
    values = {str(key).strip().lower(): value for key, value in document.items()}
    splits = {
        SPLIT_ALIASES[key]: paths
        for key, value in values.items()
        if key in SPLIT_ALIASES and (paths := _parse_strings(value))
    }
    keypoint_value_count = None
    if "kpt_shape" in values:
        shape = [
            round(parse_number(text, f"{path}, kpt_shape")) for text in _parse_strings(values["kpt_shape"])
        ]
        if len(shape) != 2:
            raise HaarError(f"{path}: kpt_shape must be two numbers, such as [17, 3]")
        keypoint_value_count = shape[0] * shape[1]
    root = next(iter(_parse_strings(values.get("path"))), "")
    return YoloConfig(path, root, splits, _parse_names(path, values.get("names")), keypoint_value_count)


def find_yolo_metadata(label_directory: Path) -> YoloMetadata:
    """Return the nearest class names and the nearest YAML config, in or above `label_directory`."""
    absolute = Path(os.path.abspath(label_directory))
    ancestors = [absolute, *absolute.parents]
    depth = next((n for n, path in enumerate(ancestors) if LABEL_DIRECTORY.fullmatch(path.name.lower())), 0)
    names: dict[str, str] = {}
    for directory in ancestors[: max(MIN_SEARCH_DEPTH, depth + 2)]:
        files = list_children(directory)
        for path in files:
            if path.name.lower() in ("classes.txt", "_darknet.labels") or path.suffix.lower() == ".names":
                names = names or _read_names_file(path)
        for path in files:
            if path.suffix.lower() in YAML_SUFFIXES and is_yolo_config(path):
                config = read_yolo_config(path)
                if config.names or config.keypoint_value_count:
                    return YoloMetadata(names or config.names, config)
    return YoloMetadata(names, None)


def _read_yaml(path: Path) -> dict[Any, Any]:
    content = read_bytes(path)
    try:
        document = yaml.load(content, yaml.BaseLoader)  # keeps a class named `no` or `007` as a string
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        origin = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or getattr(error, "reason", None) or error
        raise HaarError(f"{origin}: is not valid YAML: {quote_text(cause)[1:-1]}") from None
    return document if isinstance(document, dict) else {}


def _read_darknet_data(path: Path) -> dict[str, str]:
    return {text.partition("=")[0]: text.partition("=")[2] for _, text in read_data_lines(path)}


def _parse_strings(value: Any) -> list[str]:
    """Return the strings in a scalar or a list, without YAML's null and boolean values."""
    items = value if isinstance(value, list) else [value]
    strings = (item.strip() for item in items if isinstance(item, str))
    return [string for string in strings if string.lower() not in NON_PATH_SCALARS]


def _parse_names(path: Path, names: Any) -> dict[str, str]:
    if isinstance(names, str):  # Darknet gives the path of a names file
        files = find_path_candidates(names.strip(), [path.parent, get_parent(path.parent), Path()])
        return next(map(_read_names_file, filter(Path.is_file, files)), {})
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names or []))
    if not all(isinstance(name, str) for _, name in pairs):
        raise HaarError(f"{path}: each of 'names' must be text; put names that have a colon in quotes")
    return {str(index).strip(): name.strip() for index, name in pairs}


def _read_names_file(path: Path) -> dict[str, str]:
    """A line is a class name, optionally after `index:`."""
    names = {}
    for index, (_, text) in enumerate(read_data_lines(path)):
        match = re.fullmatch(r"(\d+)\s*:(.*)", text)
        names[match[1] if match else str(index)] = (match[2] if match else text).strip(" '\"")
    return names
