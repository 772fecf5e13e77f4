"""Expanding arguments (files, directories, glob patterns, cameras, URLs and `-`) into sources."""

import glob
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from haarcli.errors import HaarError
from haarcli.filesystem import ANNOTATED_OUTPUT_TYPES, FRAME, OutputType, find_common_directory
from haarcli.formatting import format_count
from haarcli.media import (
    Frame,
    MediaType,
    NotMediaError,
    Source,
    find_previous_outputs,
    is_stream_url,
    open_camera,
    open_file,
    open_pipe,
    open_source,
    walk_directory,
)
lazy from haarcli.datasets import get_frame_root

MAX_SUFFIXES_SHOWN = 8  # in the warning about skipped files; keeps it to one line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    sources: list[Source]  # in argument order; one that failed to open raises its error when it is read
    opened_sources: list[Source]
    root: str  # the common directory of the named files and directories, if they have one

    def get_path(self, source: Source) -> str:
        """Return the path of a file, or a synthetic path in `root` for a pipe, a camera or a URL."""
        return os.path.join(self.root, source.fallback_name) if source.fallback_name else source.name


def find_inputs(
    arguments: Sequence[str], outputs: Mapping[OutputType, str], labels_path: str | None
) -> Inputs:
    """Open the sources that `arguments` name.

    Files that a previous run wrote are excluded if they are in this run's `outputs`, or if they are found
    through a directory or a pattern. So are the frames that it saved with the labels at `labels_path`.
    """
    entries: list[tuple[Source | HaarError, str]] = []  # each with its directory argument, or ""
    for argument in arguments:
        try:
            expanded = _expand_argument(argument, frozenset(ANNOTATED_OUTPUT_TYPES | outputs.keys()))
        except HaarError as error:
            expanded = [error]
        entries += [(item, argument if os.path.isdir(argument) else "") for item in expanded]
    if labels_path and any(isinstance(s, Source) and s.media_type is not MediaType.IMAGE for s, _ in entries):
        outputs = {**outputs, FRAME: get_frame_root(labels_path)}
    # A pattern that the shell has expanded names previous outputs explicitly.
    previous_outputs = {
        item for item, _ in entries if isinstance(item, Source) and _is_previous_output(item, outputs)
    }
    if 0 < len(previous_outputs) < len(entries):
        log.info("Skipped %s that this command wrote before", format_count(len(previous_outputs), "file"))
        entries = [(item, directory) for item, directory in entries if item not in previous_outputs]
    opened = [(item, directory) for item, directory in entries if isinstance(item, Source)]
    directories = {
        os.path.abspath(directory or os.path.dirname(source.name))
        for source, directory in opened
        if not source.fallback_name
    }
    return Inputs(
        [
            item if isinstance(item, Source) else Source("", MediaType.IMAGE, partial(_raise_error, item))
            for item, _ in entries
        ],
        [source for source, _ in opened],
        find_common_directory(directories) if directories else os.getcwd(),
    )


def _raise_error(error: HaarError) -> Iterator[Frame]:
    raise error


def _is_previous_output(source: Source, outputs: Mapping[OutputType, str]) -> bool:
    return not source.fallback_name and any(
        Path(os.path.realpath(source.name)).is_relative_to(os.path.realpath(output))
        and output_type.matches_file(source.name)
        for output_type, output in outputs.items()
    )


def _expand_argument(argument: str, excluded_types: frozenset[OutputType]) -> Sequence[Source | HaarError]:
    if argument == "-":
        return [open_pipe(sys.stdin.buffer if sys.stdin else io.BytesIO(), "-")]
    if os.path.isdir(argument):
        return _open_files(walk_directory(argument), argument, excluded_types)
    if not os.path.isfile(argument) and not is_stream_url(argument):
        if camera := re.fullmatch(r"(?:/dev/video)?([0-9]{1,2})", argument):
            return [open_camera(int(camera[1]), argument)]
        if glob.has_magic(argument):
            matches = map(Path, sorted(glob.glob(os.path.expanduser(argument), recursive=True)))
            files = (
                file for match in matches for file in (walk_directory(match) if match.is_dir() else [match])
            )
            return _open_files(list(dict.fromkeys(files)), argument, excluded_types)
    return [open_source(argument)]


def _open_files(
    files: list[Path], argument: str, excluded_types: frozenset[OutputType]
) -> list[Source | HaarError]:
    """Open the images and videos among the `files` that `argument` expands to, and warn about the rest."""
    media_files: dict[Path, Source | HaarError] = {}
    skipped_files = []
    for file in files:
        try:
            media_files[file] = open_file(str(file))
        except NotMediaError:
            skipped_files.append(file)
        except HaarError as error:
            media_files[file] = error
    if skipped_files:
        suffixes = sorted({file.suffix.lower() or file.name for file in skipped_files})
        log.warning(
            "%s: skipped %s in no supported image or video format (%s)",
            argument,
            format_count(len(skipped_files), "file"),
            ", ".join(suffixes[:MAX_SUFFIXES_SHOWN]),
        )
    if not media_files:
        raise HaarError(f"{argument}: no images or videos found")
    previous_outputs = find_previous_outputs(list(media_files), argument, excluded_types)
    return [item for file, item in media_files.items() if file not in previous_outputs]
