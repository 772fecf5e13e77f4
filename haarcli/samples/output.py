"""Writing samples as a .vec file, a montage or a directory of images."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from haarcli.datasets import VEC_OUTPUT_TYPE, is_image, write_vec
from haarcli.errors import HaarError
from haarcli.filesystem import (
    REPORT,
    SAMPLE,
    InputFiles,
    OutputType,
    PathLike,
    check_output,
    translate_os_errors,
)
from haarcli.media import build_montage, walk_directory, write_image

MAX_MONTAGE_SAMPLE_COUNT = 2500  # a 50x50 grid; a larger montage is impractical to inspect
MONTAGE_CELL_SIDE = 48  # pixels; smaller samples are enlarged to about this side, to be legible
GROUND_TRUTH_FILE_NAME = "truth.csv"
GROUND_TRUTH_HEADER = "image,x,y,w,h,angle\n"

log = logging.getLogger(__name__)


def _is_generated_ground_truth(path: Path) -> bool:
    header, *rows = path.read_text(encoding="utf-8").splitlines(keepends=True)
    return header == GROUND_TRUTH_HEADER and all(
        SAMPLE.matches_file(path.with_name(row.split(",")[0])) for row in rows
    )


GROUND_TRUTH = OutputType("ground-truth file", _is_generated_ground_truth)


def is_previous_sample(file: Path, output: PathLike) -> bool:
    """Return whether an earlier run wrote `file` into the directory `output`."""
    return file.parent in InputFiles([output]) and SAMPLE.matches_file(file)


def check_samples_output(path: PathLike, inputs: Iterable[PathLike] = (), overwrite: bool = False) -> None:
    """Raise unless samples may be written to `path`. In a directory, every file must be replaceable."""
    if output_type := _infer_file_output_type(path):
        check_output(path, output_type, inputs, overwrite)
    elif os.path.isdir(path):
        input_files = InputFiles(inputs)
        if path in input_files:
            raise HaarError(f"{path}: is also an input; choose another output")
        for file in walk_directory(path):
            check_output(file, _infer_entry_output_type(file), input_files, overwrite)
    elif os.path.exists(path):
        raise HaarError(f"{path}: is a file, but a directory is required")


def write_samples(path: PathLike, samples: np.ndarray, *, overwrite: bool = False) -> None:
    """Save samples.

    Args:
        path: A `.vec` file, an image file for a montage, or else a directory for PNG files.
        samples: uint8 (count, height, width).
        overwrite: Whether to replace a file that haar did not write.

    Example:
        >>> from haarcli.datasets import read_labels
        >>> from haarcli.samples import crop_samples, write_samples
        >>> write_samples("objects.vec", crop_samples(read_labels("labelled")))
    """
    check_samples_output(path, overwrite=overwrite)
    output_type = _infer_file_output_type(path)
    if output_type is VEC_OUTPUT_TYPE:
        write_vec(path, samples)
    elif output_type is REPORT:
        if len(samples) > MAX_MONTAGE_SAMPLE_COUNT:
            log.warning("%s: shows the first %d of %d samples", path, MAX_MONTAGE_SAMPLE_COUNT, len(samples))
        zoom = max(1, round(MONTAGE_CELL_SIDE / max(samples.shape[1:])))
        cells = samples[:MAX_MONTAGE_SAMPLE_COUNT].repeat(zoom, axis=1).repeat(zoom, axis=2)
        write_image(path, build_montage(cells), REPORT)
    else:
        with replace_sample_directory(path) as staging_directory:
            for index, sample in enumerate(samples):
                write_image(
                    staging_directory / format_sample_name(index, len(samples), ".png"), sample, SAMPLE
                )


def format_sample_name(index: int, count: int, suffix: str) -> str:
    """Return a one-based file name, zero-padded so that `count` names sort in numeric order."""
    return f"{index + 1:0{max(4, len(str(count)))}}{suffix}"


@contextmanager
def replace_sample_directory(path: PathLike) -> Iterator[Path]:
    """Yield a staging directory, whose files replace the samples in `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    with translate_os_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".haar-", dir=target if target.exists() else target.parent) as parent:
            (staging_directory := Path(parent, "files")).mkdir()
            yield staging_directory
            if target.exists():  # it is kept, because it may be a working directory or a mount point
                stale_files = [
                    file for file in target.iterdir() if _infer_entry_output_type(file).matches_file(file)
                ]
                for file in stale_files:
                    file.unlink()
                for file in list(staging_directory.iterdir()):
                    file.replace(target / file.name)
            else:
                staging_directory.rename(target)


def _infer_file_output_type(path: PathLike) -> OutputType | None:
    """Return the type that the suffix of `path` selects, or None for a directory."""
    return (
        VEC_OUTPUT_TYPE if Path(path).suffix.lower() == ".vec" else REPORT if is_image(Path(path)) else None
    )


def _infer_entry_output_type(file: Path) -> OutputType:
    """Return the type that `file` must have to be replaceable in a directory of samples."""
    return GROUND_TRUTH if file.name == GROUND_TRUTH_FILE_NAME else SAMPLE
