"""Resolving the paths in a label file, which may have been written on another machine or system."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from haarcli.datasets.common.annotations import ImageRecord
from haarcli.datasets.common.parsing import normalise_name, quote_text
from haarcli.errors import HaarError
from haarcli.media import IMAGE_SUFFIXES

MAX_PATH_DEPTH = 64  # components; every suffix of a path is tried, so the cost is quadratic

log = logging.getLogger(__name__)

Parts = tuple[str, ...]  # the components of a path


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def get_parent(directory: Path) -> Path:
    """Unlike `Path.parent`, this also ascends from `.` and `..`."""
    return Path(os.path.normpath(directory / ".."))


def list_children(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory` that are not hidden; none if it cannot be read."""
    try:
        return [directory / name for name in sorted(os.listdir(directory)) if name[0] != "."]
    except OSError:
        return []


def find_descendant(directory: Path, *parts: str) -> Path | None:
    """Return the existing path at `parts` below `directory`, ignoring case."""
    return _resolve_parts(directory, parts, _index_directory)


def find_path_candidates(name: str, bases: list[Path]) -> Iterator[Path]:
    """Yield the existing files or directories that `name` may refer to from `bases`, likeliest first."""
    written_parts = () if name in (".", "./", ".\\") else _split_path(name)
    for base, tail in _generate_lookups(written_parts, bases):
        if (tail or not written_parts) and (path := find_descendant(base, *tail)):
            yield path


def resolve_paths(
    names: Sequence[str], source: Path, search_directories: Sequence[str] = ()
) -> list[Path | None]:
    """Return the file that each of `names` in the label file `source` refers to, or None.

    Names in the same directory resolve together, so a missing file never resolves to a file of the same
    name elsewhere. `search_directories` are also tried, beside `source` and in its parent directory.
    """
    roots = (source.parent, get_parent(source.parent))
    bases = [roots[0], *(root / name for name in search_directories for root in roots), roots[1], Path()]
    index_directory = cache(_index_directory)
    split_names = [_split_path(name) for name in names]
    names_by_directory: dict[Parts, set[str]] = defaultdict(set)
    for parts in split_names:
        names_by_directory[parts[:-1]].add(parts[-1])
    resolved: dict[Parts, dict[str, Path]] = {}
    relocations: dict[Path, Parts] = {}  # from the actual directory to the directory as written
    for written_parts, file_names in names_by_directory.items():
        best_files: dict[str, Path] = {}
        relocated_directory = None
        for base, tail in _generate_lookups(written_parts, bases):
            directory, is_relocated = _resolve_parts(base, tail, index_directory), tail != written_parts
            if directory is None or (is_relocated and directory in relocations):
                continue
            files = {
                name: path
                for name in file_names
                if (path := _resolve_parts(directory, (name,), index_directory))
            }
            if len(files) > len(best_files):
                best_files, relocated_directory = files, directory if is_relocated else None
            if len(best_files) == len(file_names) or (best_files and not is_relocated):
                break
        resolved[written_parts] = best_files
        if relocated_directory is not None:
            relocations[relocated_directory] = written_parts
    for directory, written_parts in list(relocations.items())[:1]:
        log.info("%s: reading the images of %s from %s", source, quote_text(Path(*written_parts)), directory)
    return [resolved[parts[:-1]].get(parts[-1]) for parts in split_names]


def resolve_image_paths(
    records: list[ImageRecord], source: Path, search_directories: Sequence[str] = ("images",)
) -> list[ImageRecord]:
    """Replace the path of each record, as written in `source`, by the existing path."""
    paths = resolve_paths([str(record.path) for record in records], source, search_directories)
    resolved = []
    for record, path in zip(records, paths, strict=True):
        if path is None:
            raise HaarError(format_unresolved_path(str(record.path), record.origin))
        resolved.append(record._replace(path=path))
    return resolved


def format_unresolved_path(name: str, origin: str) -> str:
    return (
        f"{origin}: cannot find {quote_text(name)} from this file's directory, its parent "
        "or the working directory"
    )


def _split_path(name: str) -> Parts:
    parts = Path(os.path.expanduser(name.replace("\\", "/").replace("\0", "?"))).parts
    return parts if 0 < len(parts) <= MAX_PATH_DEPTH else ("",)


def _generate_lookups(written_parts: Parts, bases: list[Path]) -> Iterator[tuple[Path, Parts]]:
    """Yield each base with the path as written, then with its suffixes if it may be from another machine."""
    is_external = bool(written_parts) and re.fullmatch(r"/+|\.\.|[A-Za-z]:\\?", written_parts[0])
    # Darknet's lists are relative to its working directory, which contains the data set as `data`.
    darknet_starts = [index + 1 for index, part in enumerate(written_parts) if part.lower() == "data"]
    for start in range(len(written_parts) + 1) if is_external else (0, *darknet_starts):
        yield from ((base, written_parts[start:]) for base in bases)


def _index_directory(directory: Path) -> dict[str, str]:
    """Return the names of the entries, keyed by normalised name."""
    try:
        return {normalise_name(name): name for name in sorted(os.listdir(directory))}
    except OSError:
        return {}


def _resolve_parts(
    path: Path, parts: Parts, index_directory: Callable[[Path], dict[str, str]]
) -> Path | None:
    for part in parts:
        is_exact = part and os.path.exists(path / part)
        name = part if is_exact else index_directory(path).get(normalise_name(part))
        if name is None:
            return None
        path /= name
    return path
