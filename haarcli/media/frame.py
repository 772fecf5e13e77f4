"""`Frame`: a still image, a page, or a frame of an animation or a video."""

from collections.abc import Callable
from copy import copy
from typing import Self

import numpy as np
lazy import cv2

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike

MAX_PIXEL_COUNT = 250_000_000  # admits 200-megapixel cameras, and bounds a BGR array at 750 MB
EDIT_MASK_CLOSING_SIZE = 5  # pixels; a larger kernel fills larger gaps, but also joins separate edits

PixelEdit = Callable[[np.ndarray, float, int], None]
"""Edits a BGR image or YUV channels in place, given its scale relative to the frame and its black level."""


class Frame:
    """An image whose `pixels` can be edited or replaced. Writing it preserves whatever was not edited.

    Args:
        image: uint8 pixels, (height, width) or (height, width, 3) in BGR order.
        time: The time stamp in a video, in seconds.
        duration: The time for which it is shown, in seconds.

    Attributes:
        index: The position in its source, from 0; None for a file with a single image.

    Example:
        >>> haarcli.Frame(haarcli.read_image("photo.jpg"), time=0.04).size
        (512, 512)
    """

    index: int | None = None  # zero-based; None for a file with a single image
    time: float | None = None  # seconds; None for still images and pages
    duration = 0.0  # seconds
    source_frame_count = 0  # the source's declared or estimated frame count; 0 if unknown
    source_path: str | None = None  # None unless it was read from a file
    _pixels: np.ndarray | None = None  # the editable copy, created on first use
    _pending_edit: PixelEdit | None = None

    def __init__(self, image: np.ndarray, time: float | None = None, duration: float = 0.0) -> None:
        self._image, self.time, self.duration = image, time, duration

    @property
    def size(self) -> tuple[int, int]:
        """The displayed width and height."""
        return self._image.shape[1], self._image.shape[0]

    @property
    def pixels(self) -> np.ndarray:
        """The displayed image, as editable 8-bit BGR."""
        if self._pixels is None:
            self._pixels = self._create_editable_pixels()
        if edit := self._pending_edit:
            self._pending_edit = None
            edit(self._pixels, 1, 0)
        return self._pixels

    @pixels.setter
    def pixels(self, pixels: np.ndarray) -> None:
        if (pixels.shape, pixels.dtype) != ((*self.size[::-1], 3), np.uint8):
            raise HaarError("a frame's pixels must be 8-bit BGR of size {}x{}".format(*self.size))
        self._pixels, self._pending_edit = pixels, None

    def get_original_pixels(self) -> np.ndarray:
        """Return the unedited image as 8-bit grey or BGR. The caller must not modify it."""
        return self._image

    def get_original_luma(self) -> np.ndarray:
        """Return the unedited image as 8-bit grey, in any range. The caller must not modify it."""
        return convert_to_gray(self.get_original_pixels())

    def get_edited_pixels(self) -> np.ndarray:
        """Return the image with any edits, without copying it if there are none."""
        return self.pixels if self._may_have_edits() else self.get_original_pixels()

    def apply_edit(self, edit: PixelEdit) -> None:
        """Apply `edit` to `pixels`. A video frame defers it, to avoid two colour conversions."""
        edit(self.pixels, 1, 0)

    def merge_frame(self, skipped: Frame) -> None:
        """Take the duration and the audio of a later frame that is not written."""
        self.duration += skipped.duration

    def copy_unedited(self) -> Self:
        """Return a copy without the edits, which can be edited independently."""
        frame = copy(self)
        frame._pixels = frame._pending_edit = None
        return frame

    def copy_without_pixels(self) -> Frame:
        """Return a black frame with the same size and metadata, and no pixel buffer."""
        frame = Frame(np.broadcast_to(np.uint8(0), self.size[::-1]), self.time, self.duration)
        frame.index, frame.source_frame_count, frame.source_path = (
            self.index,
            self.source_frame_count,
            self.source_path,
        )
        return frame

    def compute_edit_mask(self) -> np.ndarray | None:
        """Return a uint8 mask of the edited regions, or None if no pixel has changed."""
        if not self._may_have_edits():
            return None
        difference = cv2.absdiff(self.pixels, self._create_editable_pixels())
        mask = cv2.bitwise_not(cv2.inRange(difference, (0, 0, 0), (0, 0, 0)))
        x, y, width, height = cv2.boundingRect(mask)
        if not width:
            return None
        # A redacted pixel may keep its 8-bit value by chance. It must not keep its full-precision value.
        side = EDIT_MASK_CLOSING_SIZE
        region = mask[max(y - side, 0) : y + height + side, max(x - side, 0) : x + width + side]
        region[:] = cv2.morphologyEx(region, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8))
        return mask

    def _may_have_edits(self) -> bool:
        return self._pixels is not None or self._pending_edit is not None

    def _create_editable_pixels(self) -> np.ndarray:
        image = self.get_original_pixels()
        return image.copy() if image.ndim == 3 else convert_to_colour(image)


WriteFrame = Callable[[Frame], None]


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def convert_to_colour(image: np.ndarray) -> np.ndarray:
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def is_transposed(orientation: int) -> bool:
    """Return whether an EXIF `orientation` swaps width and height."""
    return 5 <= orientation <= 8


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Return `image` as it is displayed, given its EXIF `orientation` from 1 to 8."""
    if is_transposed(orientation):
        image = cv2.transpose(image)
    flip_code = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return image if flip_code is None else cv2.flip(image, flip_code)


def check_pixel_count(name: PathLike, width: int, height: int) -> None:
    if width * height > MAX_PIXEL_COUNT:
        raise HaarError(
            f"{name}: {width}x{height} is above the limit of {MAX_PIXEL_COUNT // 10**6} megapixels"
        )
