"""Keeping the training, validation and test splits of a data set separate."""

import logging
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from haarcli.datasets.common.annotations import ImageRecord
from haarcli.datasets.common.parsing import quote_text
from haarcli.errors import HaarError
from haarcli.filesystem import find_common_directory

Split = Literal["train", "val"]  # what a caller may request

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "eval", "holdout"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    "trainval": "trainval",
}
BACKGROUND_DIRECTORIES = {"n", "neg", "negative", "negatives", "bg", "background", "backgrounds"}
MAX_SPLITS_SHOWN = 6  # names in a message; covers the usual layouts on a single line

log = logging.getLogger(__name__)


def infer_split(name: str) -> str | None:
    """Return the canonical split for a name such as `Train`, `val2017` or `TestImages`."""
    words = map(str.lower, (name, *re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))
    return next((SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES), None)


def choose_split(source: Path, available: Collection[str], requested: Split) -> str:
    """Return the split, among those `available` in `source`, to read for `requested`."""
    if requested == "train":
        preferences = ["train", "trainval"]
    elif "trainval" in available and "train" not in available:  # training then includes val
        preferences = ["test", "val"]
    else:
        preferences = ["val", "test"]
    if split := next((split for split in preferences if split in available), None):
        log.info("%s: reading the %s split", source, split)
        return split
    if requested == "train":
        raise HaarError(
            f"{source}: has no train split, only {', '.join(available)}; name a split's list or directory"
        )
    log.warning("%s: has no val or test split, so its training images are read", source)
    return min(available)


def select_split(source: Path, records: list[ImageRecord], requested: Split) -> list[ImageRecord]:
    """Return the records of the `requested` split, or all of them if `source` does not assign splits."""
    splits = {name: infer_split(name) for name in {record.split_name for record in records}}
    if len(available := sorted(set(filter(None, splits.values())))) > 1:
        split = choose_split(source, available, requested)
        return [record for record in records if splits[record.split_name] == split]
    if directories := _format_mixed_splits((record.path for record in records), source.parent):
        log.warning("%s: mixes the images of %s", source, directories)
    elif available and len(splits) > 1:
        names = ", ".join(map(quote_text, sorted(splits)[:MAX_SPLITS_SHOWN]))
        log.warning("%s: mixes the splits %s", source, names)
    return records


def check_single_split(directory: Path, files: list[Path]) -> None:
    """Raise if `files`, from a recursive search of `directory`, mix splits or include backgrounds."""
    if directories := _format_mixed_splits(files, directory):
        raise HaarError(f"{directory}: has several splits; name one of them: {directories}")
    names = {os.path.relpath(parent, directory) for parent in {file.parent for file in files}}
    backgrounds = sorted(name for name in names if name.lower() in BACKGROUND_DIRECTORIES)
    if len(names) > 1 and backgrounds:
        raise HaarError(
            f"{directory}: also contains backgrounds, in {backgrounds[0]}; name the directory of positives"
        )


def _format_mixed_splits(files: Iterable[Path], start: Path) -> str:
    """List the split directories of `files`, relative to `start`. Empty unless their splits differ."""
    directories = {os.path.abspath(parent) for parent in {file.parent for file in files}}
    if not (root := find_common_directory(directories)):
        return ""
    relative_paths = (Path(directory).relative_to(root) for directory in directories)
    splits = {path: frozenset(filter(None, map(infer_split, path.parts))) for path in relative_paths}
    if len({names or frozenset({"train"}) for names in splits.values()}) < 2:
        return ""
    paths = sorted(os.path.relpath(root / path, start) for path, names in splits.items() if names)
    return ", ".join(paths[:MAX_SPLITS_SHOWN])
