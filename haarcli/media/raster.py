"""A frame of an image file, which retains the file's bit depth, alpha channel and ICC profile."""

from dataclasses import dataclass

import numpy as np
lazy import cv2

from haarcli.media.frame import Frame, convert_to_gray

# Fraction of the nominal range. Below it, an image would lose more than 1 of its 8 bits, so it is stretched.
MIN_OCCUPIED_FRACTION = 0.5


@dataclass(frozen=True)
class RasterData:
    """Pixels in display orientation and native bit depth, with the metadata that affects their rendering."""

    colour: np.ndarray  # grey, BGR or, with four channels, CMYK
    alpha: np.ndarray | None = None
    icc_profile: bytes | None = None
    white_level: int | None = None  # if the file declares it, as PNM does
    dpi: tuple[float, float] | None = None

    @property
    def is_cmyk(self) -> bool:
        return self.colour.shape[2:] == (4,)

    def get_8_bit_alpha(self) -> np.ndarray | None:
        if self.alpha is None:
            return None
        return convert_to_8_bit(self.alpha, 65535 if self.alpha.dtype == np.uint16 else None)


class Raster(Frame):
    def __init__(self, data: RasterData, file_content: bytes = b"", loop_count: int | None = 0) -> None:
        """A copy matches the quality of `file_content`. A `loop_count` of 0 is infinite; None plays once."""
        super().__init__(data.colour)
        self.data, self.file_content, self.loop_count = data, file_content, loop_count

    def get_original_pixels(self) -> np.ndarray:
        return convert_to_8_bit(self.data.colour, self.data.white_level)

    def merge_edits(self) -> np.ndarray:
        """Return `data.colour` with the edits to `pixels`, and with fully transparent pixels set to zero."""
        colour = self.data.colour
        if colour.dtype == np.uint8 and not self.data.is_cmyk:
            return convert_to_gray(self.pixels) if colour.ndim == 2 and _is_grey(self.pixels) else self.pixels
        colour = colour.copy()
        if (edit_mask := self.compute_edit_mask()) is not None:
            is_edited = edit_mask > 0
            edits = self.pixels[is_edited]
            if self.data.is_cmyk:
                colour[is_edited] = np.column_stack([255 - edits[:, ::-1], np.zeros(len(edits), np.uint8)])
            else:
                black, white = _compute_display_range(colour, self.data.white_level)
                if colour.ndim == 2 and _is_grey(edits):
                    edits = edits[:, 0]
                elif colour.ndim == 2:
                    if colour.dtype == bool:  # no format has 1-bit colour
                        return self.pixels
                    colour = np.dstack([colour] * 3)
                values = black + edits * ((white - black) / 255)
                colour[is_edited] = values if colour.dtype.kind == "f" else values.round()
        return _clear_transparent_pixels(colour, self.data.alpha)

    def _create_editable_pixels(self) -> np.ndarray:
        return _clear_transparent_pixels(super()._create_editable_pixels(), self.data.alpha)


def convert_to_8_bit(colour: np.ndarray, white: int | None = None) -> np.ndarray:
    """Convert CMYK, or grey or BGR of any depth, to 8-bit grey or BGR. `white` is a declared white level."""
    if colour.shape[2:] == (4,):
        inverted = cv2.bitwise_not(colour)
        return cv2.multiply(inverted[..., 2::-1], inverted[..., [3, 3, 3]], scale=1 / 255)
    if colour.dtype == np.uint8:
        return colour
    low, high = _compute_display_range(colour, white)
    if colour.dtype == np.uint16 and (low, high) == (0, 65535):
        return (colour >> 8).astype(np.uint8)  # equal to `cv2.imread`
    scaled = (colour.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _compute_display_range(colour: np.ndarray, white_level: int | None) -> tuple[float, float]:
    """Return the values that map to 0 and 255: the nominal range, or the occupied range if that is narrow."""
    if white_level or colour.dtype == bool:
        return 0, white_level or 1
    low, high = _measure_occupied_range(colour)
    if colour.dtype == np.uint16:  # cameras store 10, 12 or 14 bits in a 16-bit file without declaring it
        bit_count = max(8, int(high).bit_length())
        minimum, maximum = 0.0, 2.0 ** (bit_count + bit_count % 2) - 1
    else:
        is_finite = np.isfinite(colour)
        minimum = float(colour.min(initial=0, where=is_finite))
        maximum = float(colour.max(initial=1, where=is_finite))
    is_narrow = 0 < high - low < MIN_OCCUPIED_FRACTION * (maximum - minimum)
    return (low, high) if is_narrow else (minimum, maximum)


def _measure_occupied_range(colour: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum after a 3x3 median filter.

    The filter removes hot and dead pixels. Unlike a percentile, it keeps small bright objects.
    """
    is_finite = np.isfinite(colour)
    if not is_finite.any():
        return 0, 0
    if colour.dtype != np.uint16:
        colour = np.where(is_finite, colour, colour[is_finite].min()).astype(np.float32)
    filtered = cv2.medianBlur(colour, 3)
    return float(filtered.min()), float(filtered.max())


def _is_grey(pixels: np.ndarray) -> bool:
    return np.array_equal(pixels[..., 0], pixels[..., 1]) and np.array_equal(pixels[..., 1], pixels[..., 2])


def _clear_transparent_pixels(colour: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    if alpha is not None:
        colour[alpha == 0] = 0
    return colour
