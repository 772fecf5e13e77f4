"""Writing images and frames atomically, in the format that the path's suffix selects."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from haarcli.errors import HaarError
from haarcli.filesystem import (
    EDITED,
    OutputType,
    PathLike,
    check_output,
    replace_atomically,
    translate_os_errors,
    write_atomically,
)
from haarcli.media.formats import WRITABLE_IMAGE_FORMATS, WRITABLE_VIDEO_SUFFIXES
from haarcli.media.frame import Frame
from haarcli.media.raster import Raster, RasterData
lazy from haarcli.media.image_writer import open_image_writer
lazy from haarcli.media.video_writer import open_video_writer


def encode_image(path: PathLike, image: np.ndarray | Frame, output_type: OutputType) -> bytes:
    """Return `image` encoded in the format of `path`, with the tag of `output_type`."""
    buffer = io.BytesIO()
    with open_image_writer(buffer, path, output_type.tag) as write_frame:
        write_frame(image if isinstance(image, Frame) else Raster(RasterData(image)))
    return buffer.getvalue()


def write_image(path: PathLike, image: np.ndarray, output_type: OutputType) -> None:
    """Write grey or BGR pixels with the tag of `output_type`. The caller must have called `check_output`."""
    write_atomically(path, encode_image(path, image, output_type))


@contextmanager
def write_frames(
    path: PathLike, *, output_type: OutputType = EDITED, overwrite: bool = False
) -> Iterator[Callable[[Frame | np.ndarray], None]]:
    """A context manager that gives a function to append a frame to an image or video file.

    The function takes a `Frame`, or an array of uint8 grey or BGR pixels; arrays are 25 frames a second.
    The file is created when the block exits without an exception.

    Args:
        path: The file. Its suffix selects the format.
        output_type: The tag by which a later call recognises the file as its own. Keep the default.
        overwrite: Whether to replace a file that this function did not write.

    Example:
        >>> with haarcli.write_frames("copy.mp4") as write_frame:
        ...     for frame in haarcli.read_frames("clip.mp4"):
        ...         write_frame(frame)
    """
    suffix, frame_count = Path(path).suffix.lower(), 0
    if suffix not in WRITABLE_VIDEO_SUFFIXES and suffix not in WRITABLE_IMAGE_FORMATS:
        raise HaarError(f"{path}: unknown suffix; use a suffix such as .jpg, .png or .mp4")
    check_output(path, output_type, overwrite=overwrite)

    def append_frame(image: Frame | np.ndarray) -> None:
        nonlocal frame_count
        if isinstance(image, np.ndarray) and (image.dtype != np.uint8 or image.shape[2:] not in ((), (3,))):
            raise HaarError(f"{path}: an array must be 8-bit grey or BGR")
        frame = image if isinstance(image, Frame) else Frame(image)
        if frame.source_path and not frame_count:
            check_output(path, output_type, [frame.source_path], overwrite)
        with translate_os_errors(path):
            write_frame(frame)
        frame_count += 1

    with replace_atomically(path) as temporary_path, ExitStack() as stack:
        if suffix in WRITABLE_VIDEO_SUFFIXES:
            write_frame = stack.enter_context(open_video_writer(temporary_path, path, output_type.tag))
        else:
            file = stack.enter_context(open(temporary_path, "wb"))
            write_frame = stack.enter_context(open_image_writer(file, path, output_type.tag))
        yield append_frame
        if not frame_count:
            raise HaarError(f"{path}: no frames were written")
