"""Assigning unique output paths to sources, and checking them before detection starts."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from haarcli.batch.inputs import Inputs
from haarcli.batch.review import REVIEW_LIST
from haarcli.errors import HaarError
from haarcli.filesystem import (
    BLURRED,
    CROP,
    DRAWN,
    FRAME,
    InputFiles,
    OutputType,
    check_output,
    get_relative_path,
)
from haarcli.media import IMAGE_SUFFIXES, OUTPUT_SUFFIXES, VIDEO_SUFFIXES, MediaType, Source
lazy from haarcli.datasets import (
    FRAME_DIRECTORY_SUFFIX,
    CocoWriter,
    YoloWriter,
    create_label_writer,
    format_frame_name,
    get_frame_root,
    parse_frame_index,
)


class Destinations:
    """The output paths of a batch.

    `outputs` maps `DRAWN` and `BLURRED` to a file or a directory, and `CROP` to a directory. The constructor
    writes nothing, and raises `HaarError` if the paths conflict with each other or do not suit the inputs.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Mapping[OutputType, str],
        labels_path: str | None,
        review_path: str | None,
        overwrite: bool,
    ) -> None:
        if len(set(map(os.path.realpath, outputs.values()))) < len(outputs):
            raise HaarError("--draw, --blur and --crop need different outputs")
        self._inputs = inputs
        self._overwrite = overwrite
        self.draw_paths = _assign_paths("--draw", outputs[DRAWN], inputs) if DRAWN in outputs else {}
        self.blur_paths = _assign_paths("--blur", outputs[BLURRED], inputs) if BLURRED in outputs else {}
        drawn, blurred = (
            set(map(os.path.abspath, paths.values())) for paths in (self.draw_paths, self.blur_paths)
        )
        if collisions := drawn & blurred:
            raise HaarError(f"--draw and --blur would both write {min(collisions)}")
        self.crop_prefixes = (
            _assign_paths_in_directory(outputs[CROP], inputs, keep_suffix=False) if CROP in outputs else {}
        )
        self.label_writer: CocoWriter | YoloWriter | None = None
        self.frame_directories: dict[Source, str] = {}
        self._manual_frames: set[str] = set()
        if labels_path:
            self.label_writer = create_label_writer(labels_path, inputs.root, overwrite)
            self.frame_directories = _assign_frame_directories(labels_path, inputs, outputs.get(BLURRED))
        self.review_path = review_path
        other_paths = filter(None, [*outputs.values(), *drawn, *blurred, labels_path])
        if review_path and os.path.realpath(review_path) in map(os.path.realpath, other_paths):
            raise HaarError(f"--review {review_path}: is also another output")

    def check_outputs(self, other_inputs: Sequence[str] = ()) -> None:
        """Create the output directories, and raise `HaarError` for any file that may not be replaced."""
        sources = self._inputs.opened_sources
        # Standard input may be redirected from a file.
        input_files = InputFiles(
            [*(s.name for s in sources if not s.fallback_name), *other_inputs, "/dev/stdin"]
        )
        for output_type, paths in (
            (REVIEW_LIST, [self.review_path] if self.review_path else []),
            (DRAWN, self.draw_paths.values()),
            (BLURRED, self.blur_paths.values()),
            (CROP, self._list_crop_paths()),
        ):
            for path in paths:
                check_output(path, output_type, input_files, self._overwrite)
        if self.label_writer:
            self.label_writer.check_outputs(
                [self._inputs.get_path(s) for s in sources if s.media_type is MediaType.IMAGE],
                [self._inputs.get_path(s) for s in sources if s.media_type is not MediaType.IMAGE],
            )
            frame_paths = list(self._list_frame_paths())
            self._manual_frames = self.label_writer.find_manual_frames(
                list(filter(os.path.isfile, frame_paths))
            )
            for path in frame_paths:
                if path not in self._manual_frames:
                    check_output(path, FRAME, input_files, self._overwrite)

    def get_frame_path(self, source: Source, frame_index: int | None) -> str | None:
        """Return where `--labels` saves a frame, if it does. A frame with manual labels is never replaced."""
        if frame_index is None or source not in self.frame_directories:
            return None
        path = os.path.join(self.frame_directories[source], format_frame_name(frame_index))
        return None if path in self._manual_frames else path

    def get_crop_path(self, source: Source, frame_index: int | None, rank: int) -> str:
        """Return the path for the detection of this `rank`, which starts at 1."""
        prefix = self.crop_prefixes[source]
        if frame_index is None:
            return f"{prefix}_{rank}.png"
        return os.path.join(prefix, f"{frame_index:06}_{rank}.png")

    def _list_frame_paths(self) -> Iterator[str]:
        """Yield each source's first frame path, then every existing file that a later frame could replace."""
        for directory in self.frame_directories.values():
            names = os.listdir(directory) if os.path.isdir(directory) else []
            for index in sorted({0, *filter(None, map(parse_frame_index, names))}):
                yield os.path.join(directory, format_frame_name(index))

    def _list_crop_paths(self) -> Iterator[str]:
        """Yield each source's first crop path, then every existing file that a later crop could replace."""
        stems_by_directory: dict[str, set[str]] = {}  # the stem "" stands for any frame index
        for source, prefix in self.crop_prefixes.items():
            is_image = source.media_type is MediaType.IMAGE
            directory, stem = os.path.split(prefix) if is_image else (prefix, "")
            stems_by_directory.setdefault(directory, set()).add(stem.casefold())
            yield self.get_crop_path(source, None if is_image else 0, 1)
        for directory, stems in stems_by_directory.items():
            for name in sorted(os.listdir(directory)):
                match = re.fullmatch(r"(.*)_[1-9][0-9]*\.png", name.casefold(), re.DOTALL)
                if match and (match[1] in stems or ("" in stems and match[1].isdigit())):
                    yield os.path.join(directory, name)


def _assign_frame_directories(labels_path: str, inputs: Inputs, blur_output: str | None) -> dict[Source, str]:
    """Map each source that has frames to a directory of its name, by which `--boxes` finds the frames."""
    directories = {}
    for source in inputs.opened_sources:
        if source.media_type is MediaType.IMAGE:
            continue
        name = get_relative_path(inputs.get_path(source), inputs.root)
        directory = os.path.join(get_frame_root(labels_path), name)
        if os.path.isfile(directory):  # the labels are beside the video
            directory += FRAME_DIRECTORY_SUFFIX
        if blur_output and Path(os.path.realpath(directory)).is_relative_to(os.path.realpath(blur_output)):
            raise HaarError(
                f"--labels {labels_path}: would save unmasked frames of {source.name} in {blur_output}; "
                "choose a path outside the output of --blur"
            )
        directories[source] = directory
    return directories


def _assign_paths(option: str, output: str, inputs: Inputs) -> dict[Source, str]:
    """Map each source to its path in `output`, the file or directory that `option` names."""
    suffix, sources = os.path.splitext(output)[1].lower(), inputs.opened_sources
    if suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES or os.path.isdir(output):
        if suffix and len(sources) == 1 and not os.path.isdir(output):
            raise HaarError(f"{option} {output}: cannot write {suffix} files; end a directory's name with /")
        return _assign_paths_in_directory(output, inputs, keep_suffix=True)
    if len(sources) > 1:
        raise HaarError(f"{option} {output}: {len(sources)} inputs need a directory, not a file")
    if sources and suffix not in (suffixes := OUTPUT_SUFFIXES[sources[0].media_type]):
        description = f"the {sources[0].media_type.value} {sources[0].name}"
        raise HaarError(f"{option} {output}: for {description}, use one of {' '.join(sorted(suffixes))}")
    return dict.fromkeys(sources, output)


def _assign_paths_in_directory(directory: str, inputs: Inputs, *, keep_suffix: bool) -> dict[Source, str]:
    """Mirror the inputs' directory tree. Names that collide, ignoring case, get -2, -3 and so on."""
    if os.path.isfile(directory):
        raise HaarError(f"{directory}: is a file, where a directory is needed")
    paths = {}
    counters: dict[str, Iterator[int]] = {}  # by assigned name, case-folded
    for source in inputs.opened_sources:
        stem, suffix = os.path.splitext(get_relative_path(inputs.get_path(source), inputs.root))
        if suffix.lower() not in OUTPUT_SUFFIXES[source.media_type]:
            suffix = source.suffix
        if source.media_type is MediaType.IMAGE and not keep_suffix:
            suffix = ""
        name = preferred_name = stem + suffix
        while name.casefold() in counters:
            name = f"{stem}-{next(counters[preferred_name.casefold()])}{suffix}"
        counters[name.casefold()] = count(2)
        paths[source] = os.path.join(directory, name)
    return paths
