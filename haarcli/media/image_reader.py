"""Decoding image files, with detection of truncated and corrupt data.

simplejpeg decodes ordinary JPEGs, OpenCV high-bit-depth colour, and Pillow everything else.
Each `name` parameter identifies the file in error messages.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any, BinaryIO

import numpy as np
import simplejpeg
lazy import cv2
lazy from PIL import Image

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike, translate_os_errors
from haarcli.media import formats
from haarcli.media.formats import ImageFormat, MediaType
from haarcli.media.frame import (
    MAX_PIXEL_COUNT,
    apply_orientation,
    check_pixel_count,
    convert_to_colour,
    convert_to_gray,
    is_transposed,
)
from haarcli.media.image_metadata import (
    MAX_HEADER_SIZE,
    get_valid_dpi,
    is_auxiliary_ifd,
    parse_clean_aperture,
    parse_exif_orientation,
    parse_jpeg_orientation,
    read_tiff_page_sizes,
    read_tiff_tags,
    reject_camera_raw,
)
from haarcli.media.raster import Raster, RasterData, convert_to_8_bit

EncodedImage = bytes | bytearray | memoryview

MAX_FILE_SIZE = 2**31 - 1  # bytes; a file is decoded from memory, and OpenCV's buffer size is an int32
SIGNATURE_SIZE = 64  # bytes; covers the signature of every format
INITIAL_READ_SIZE = 120_000  # bytes; malloc would map and unmap a larger buffer for each small file
MIN_PIXEL_BLOCK_SIZE = 4096  # bytes; Pillow's smaller reads are of headers, which must be complete
PNG_TRAILER_SIZE = 1 << 17  # bytes searched for an eXIf chunk after the pixels; twice JPEG's limit on EXIF
MIN_FRAME_DELAY = 11  # ms; browsers replace shorter delays with the default
DEFAULT_FRAME_DELAY = 100  # ms, as in browsers
PILLOW_DEFAULT_PIXEL_LIMIT = 2**30 // 12  # Pillow rejects images with twice its limit

_NATIVE_PILLOW_MODES = ("1", "L", "LA", "RGB", "RGBA", "CMYK", "I", "F", "I;16", "I;16L", "I;16B")
_JPEG_DATA_LOSS_WARNING = r"Premature end|Corrupt JPEG data: (premature|bad|found marker)"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_PROGRESSIVE_HEADER = rb"\xff\xc2\0[\x0b\x11]\x08"


def read_image(path: PathLike | EncodedImage, *, gray: bool = False) -> np.ndarray:
    """Return the displayed uint8 pixels, (height, width, 3) in BGR order.

    For JPEG and PNG they equal those of `cv2.imread`.

    Args:
        path: An image file, or its bytes.
        gray: Whether to return grey pixels, (height, width).

    Example:
        >>> haarcli.read_image("photo.jpg", gray=True).shape
        (512, 512)
    """
    image = read_raster(path).get_original_pixels()
    return convert_to_gray(image) if gray else convert_to_colour(image)


def read_raster(path: PathLike | EncodedImage) -> Raster:
    """Return the first image of a file, given its path or its content, with its alpha and bit depth."""
    if isinstance(path, EncodedImage):
        return next(decode_rasters(bytes(path), "the image data"))
    return next(decode_rasters(read_image_file(path), path))


def read_image_size(path: PathLike) -> tuple[int, int]:
    """Return the width and height that `read_image` would give, from the file's header."""
    with translate_os_errors(path), open(path, "rb") as file:
        format = _require_image_format(file.read(SIGNATURE_SIZE), path)
        with _translate_decoder_errors(format, path):
            if (image := _open_with_pillow(file, format)) is None:
                return read_tiff_page_sizes(file, path)[0]
            check_pixel_count(path, *image.size)
            if format is formats.PNG:
                file.seek(max(0, file.seek(0, os.SEEK_END) - PNG_TRAILER_SIZE))
                if b"eXIf" in file.read():
                    image.load()
            size = image.size
            if format is formats.AVIF:
                file.seek(0)
                size = parse_clean_aperture(file.read(MAX_HEADER_SIZE), *size)[2:]
            return size[::-1] if is_transposed(parse_exif_orientation(image.info.get("exif"))) else size


def read_image_file(path: PathLike) -> bytes:
    """Return the content of an image file. Any other file is rejected after its first bytes."""
    with translate_os_errors(path), open(path, "rb") as file:
        header = file.read(SIGNATURE_SIZE)
        _require_image_format(header, path)
        chunks, size = [header], len(header)
        while size <= MAX_FILE_SIZE and (chunk := file.read(max(size, INITIAL_READ_SIZE))):
            chunks.append(chunk)
            size += len(chunk)
    if size > MAX_FILE_SIZE:
        raise HaarError(f"{path}: is above the limit of 2 GB for an image file")
    return b"".join(chunks)


def probe_image_file(file: BinaryIO, format: ImageFormat, name: PathLike) -> tuple[MediaType, str]:
    """Return the file's media type, and the suffix of a writable format that can store a copy."""
    is_multi_frame = has_alpha = False
    if format in formats.ANIMATED_FORMATS or format in formats.MULTI_PAGE_FORMATS:
        with _translate_decoder_errors(format, name):
            if (image := _open_with_pillow(file, format)) is None:
                is_multi_frame = len(read_tiff_page_sizes(file, name)) > 1
            else:
                is_multi_frame = len(list(islice(_iterate_frame_indices(image, file, format, name), 2))) > 1
                has_alpha = image.mode.endswith("A")
    suffix = format.suffixes[0]
    if format is formats.HEIC:  # not writable
        suffix = ".tif" if is_multi_frame else ".png" if has_alpha else ".jpg"
    if not is_multi_frame:
        return MediaType.IMAGE, suffix
    return MediaType.PAGES if format in formats.MULTI_PAGE_FORMATS else MediaType.ANIMATION, suffix


def decode_rasters(content: bytes, name: PathLike) -> Iterator[Raster]:
    """Yield each page or frame of an encoded image, in display orientation."""
    format, file = _require_image_format(content, name), _EofTrackingBuffer(content)
    with _translate_decoder_errors(format, name):
        if format is formats.JPEG and (raster := _decode_jpeg(content, name)):
            yield raster
            return
        if (image := _open_with_pillow(file, format)) is None:
            yield from _decode_tiff_with_opencv(content, name)
            return
        frame_indices = _iterate_frame_indices(image, io.BytesIO(content), format, name)
        first_index, next_index = next(frame_indices), next(frame_indices, None)
        is_multi_frame, time_ms = next_index is not None, 0
        if is_multi_frame:
            image.seek(first_index)
        for index in count():
            check_pixel_count(name, *image.size)
            raster = Raster(_decode_current_frame(image, content), content, image.info.get("loop"))
            if is_multi_frame:
                raster.index = index
            if is_multi_frame and format in formats.ANIMATED_FORMATS:
                delay = image.info.get("duration", 0)
                delay = delay if delay >= MIN_FRAME_DELAY else DEFAULT_FRAME_DELAY
                raster.time, raster.duration = time_ms / 1000, delay / 1000
                time_ms += delay
            has_next_frame = next_index is not None and _seek_frame(image, next_index)
            next_index = next(frame_indices, None)
            if file.has_read_past_end and format in (formats.GIF, formats.PNG, formats.TIFF):
                raise EOFError
            yield raster
            if not has_next_frame:
                return


def convert_pillow_image(image: Any) -> np.ndarray:
    """Return a Pillow image as 8-bit grey or BGR, with its EXIF orientation applied."""
    name = getattr(image, "filename", "") or "the image"
    check_pixel_count(name, *image.size)
    with translate_os_errors(name):
        pixels = convert_to_8_bit(_extract_pillow_data(image).colour)
        return apply_orientation(pixels, parse_exif_orientation(image.info.get("exif")))


def parse_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Return the stored width and height of a grey or YCbCr JPEG, or None if it requires Pillow."""
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(content)
    except ValueError, KeyError:
        return None
    return None if colour_space in ("CMYK", "YCCK") else (width, height)


class _EofTrackingBuffer(io.BytesIO):
    """Records reads past the end, because Pillow treats a truncated file as having no further frames."""

    has_read_past_end = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        # The last block of pixel data is short in a complete file too.
        self.has_read_past_end |= len(data) < (size or 0) < MIN_PIXEL_BLOCK_SIZE or bool(size and not data)
        return data


def _require_image_format(header: bytes, name: PathLike) -> ImageFormat:
    if format := formats.detect_image_format(header):
        return format
    raise HaarError(f"{name}: {'is not an image in a known format' if header else 'is empty'}")


@contextmanager
def _translate_decoder_errors(format: ImageFormat, name: PathLike) -> Iterator[None]:
    try:
        yield
    except HaarError, MemoryError:
        raise
    except Exception as error:  # the decoders' exceptions have no other common base class
        if type(error).__name__ == "DecompressionBombError":
            raise HaarError(f"{name}: is above the limit of {MAX_PIXEL_COUNT // 10**6} megapixels") from error
        raise HaarError(f"{name}: is a truncated or damaged {format.name} image") from error


def _decode_jpeg(content: bytes, name: PathLike) -> Raster | None:
    """Return the decoded image, or None if it requires Pillow."""
    if not (size := parse_jpeg_size(content)):
        return None
    check_pixel_count(name, *size)
    if (pixels := _decode_jpeg_pixels(content)) is None:
        return None
    return Raster(RasterData(apply_orientation(pixels, parse_jpeg_orientation(content))), content)


def _decode_jpeg_pixels(content: bytes) -> np.ndarray | None:
    """Return grey or BGR pixels equal to OpenCV's. Raise if data is lost; return None for other defects.

    libjpeg fills in the pixels that it cannot decode, and Pillow does not report its warning.
    """
    is_grey = simplejpeg.decode_jpeg_header(content)[2] == "Gray"
    try:
        pixels = simplejpeg.decode_jpeg(content, "GRAY" if is_grey else "BGR")
    except ValueError as error:
        # Some cameras omit the end marker. Appending it could conceal truncation only in a progressive file.
        if "Premature end" in str(error) and not (
            content.endswith(_JPEG_END_MARKER) or re.search(_JPEG_PROGRESSIVE_HEADER, content)
        ):
            return _decode_jpeg_pixels(content + _JPEG_END_MARKER)
        if re.search(_JPEG_DATA_LOSS_WARNING, str(error)):
            raise
        return None
    return pixels[..., 0] if is_grey else pixels


def _open_with_pillow(file: BinaryIO, format: ImageFormat) -> Any:
    """Return an undecoded Pillow image, or None for a TIFF whose pixel mode Pillow does not support."""
    if Image.MAX_IMAGE_PIXELS == PILLOW_DEFAULT_PIXEL_LIMIT:  # which rejects 200-megapixel images
        Image.MAX_IMAGE_PIXELS = MAX_PIXEL_COUNT // 2
    file.seek(0)
    try:
        return format.get_pillow_class()(file)
    except SyntaxError as error:
        if format is formats.TIFF and "unknown pixel mode" in str(error):
            return None
        raise


def _iterate_frame_indices(image: Any, file: BinaryIO, format: ImageFormat, name: PathLike) -> Iterator[int]:
    """Yield Pillow's frame index of each displayed image. An animation's indices are unbounded."""
    if format is formats.TIFF:
        reject_camera_raw(image.tag_v2, name)
    if not getattr(image, "is_animated", False):
        yield 0
    elif format is formats.TIFF:
        auxiliary_indices = {
            index for index, tags in enumerate(read_tiff_tags(file)) if index and is_auxiliary_ifd(tags)
        }
        yield from (index for index in range(image.n_frames) if index not in auxiliary_indices)
    elif format is formats.HEIC:  # it opens at its primary image, which may have any index
        yield from sorted(range(image.n_frames), key=lambda index: index != image.tell())
    else:  # an APNG's fallback image is not a frame of its animation
        yield from count(1 if image.info.get("default_image") else 0)


def _seek_frame(image: Any, frame_index: int) -> bool:
    """Select a frame of a Pillow image, and return whether it exists."""
    try:
        image.seek(frame_index)
    except EOFError:
        return False
    return True


def _decode_current_frame(image: Any, content: bytes) -> RasterData:
    frame_index, white_level = image.tell(), _get_pnm_white_level(image)
    # Pillow reduces 16-bit colour to 8 bits, and rescales the values of a PNM.
    needs_opencv = white_level is not None or _has_16_bit_colour(image)
    if not (needs_opencv and image.format == "PPM"):
        image.load()  # also detects corrupt data, and applies a TIFF's orientation
    orientation = parse_exif_orientation(image.info.get("exif"))
    if needs_opencv:
        data = _decode_with_opencv(content, frame_index)
    elif image.format == "AVIF":
        x, y, width, height = parse_clean_aperture(content, *image.size)
        data = _extract_pillow_data(image.crop((x, y, x + width, y + height)))
    else:
        data = _extract_pillow_data(image)
    return RasterData(
        apply_orientation(data.colour, orientation),
        None if data.alpha is None else apply_orientation(data.alpha, orientation),
        image.info.get("icc_profile"),
        white_level,
        get_valid_dpi(image.info),
    )


def _get_pnm_white_level(image: Any) -> int | None:
    """Return the `maxval` of an undecoded PNM image, if it is above 255 and Pillow would rescale by it."""
    if image.format != "PPM" or image.tile[0].codec_name == "raw":
        return None
    max_value = image.tile[0].args[-1]
    return max_value if isinstance(max_value, int) and max_value > 255 else None


def _has_16_bit_colour(image: Any) -> bool:
    """Return whether an undecoded Pillow image has 16-bit colour that OpenCV can decode."""
    return (
        image.mode in ("RGB", "RGBA")
        and bool(image.tile)
        and ";16" in str(image.tile[0].args)
        and (image.format in ("PPM", "TIFF") or (image.format == "PNG" and not image.is_animated))
    )


def _extract_pillow_data(image: Any) -> RasterData:
    has_colour_key = "transparency" in image.info and image.mode in ("1", "L", "RGB")
    if image.mode not in _NATIVE_PILLOW_MODES or has_colour_key:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    array = np.array(image)
    if image.mode in ("RGB", "RGBA"):
        alpha = array[..., 3].copy() if image.mode == "RGBA" else None
        return RasterData(cv2.cvtColor(array, cv2.COLOR_RGB2BGR), alpha)
    if image.mode == "LA":
        return RasterData(array[..., 0].copy(), array[..., 1].copy())
    if image.mode == "1":
        return RasterData(array.view(np.uint8) > 0)  # Pillow stores True as 255, and NumPy expects 1
    is_16_bit_pnm = image.mode == "I" and image.format == "PPM"
    return RasterData(array.astype(np.uint16 if is_16_bit_pnm else array.dtype.newbyteorder("="), copy=False))


def _decode_with_opencv(content: bytes, frame_index: int) -> RasterData:
    buffer = np.frombuffer(content, np.uint8)
    (array,) = cv2.imdecodemulti(buffer, cv2.IMREAD_UNCHANGED, range=(frame_index, frame_index + 1))[1]
    if array.shape[2:] == (4,):
        return RasterData(array[..., :3].copy(), array[..., 3].copy())
    return RasterData(array)


def _decode_tiff_with_opencv(content: bytes, name: PathLike) -> Iterator[Raster]:
    """Yield the pages of a TIFF with floating-point colour or 64-bit samples."""
    sizes = read_tiff_page_sizes(io.BytesIO(content), name)
    for index, (ifd_index, size) in enumerate(sizes.items()):
        check_pixel_count(name, *size)
        raster = Raster(_decode_with_opencv(content, ifd_index), content)
        raster.index = index if len(sizes) > 1 else None
        yield raster
