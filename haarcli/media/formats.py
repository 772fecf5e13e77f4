"""The supported file formats: their signatures, suffixes and capabilities."""

import re
from collections.abc import Callable
from enum import Enum
from typing import Any, BinaryIO, NamedTuple

lazy from PIL.AvifImagePlugin import AvifImageFile
lazy from PIL.BmpImagePlugin import BmpImageFile
lazy from PIL.GifImagePlugin import GifImageFile
lazy from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
lazy from PIL.JpegImagePlugin import JpegImageFile
lazy from PIL.PngImagePlugin import PngImageFile
lazy from PIL.PpmImagePlugin import PpmImageFile
lazy from PIL.TiffImagePlugin import TiffImageFile
lazy from PIL.WebPImagePlugin import WebPImageFile
lazy from pillow_heif.as_plugin import HeifImageFile

from haarcli.errors import HaarError

DEFAULT_FRAME_RATE = 25  # frames per second, as in FFmpeg, for frames without timestamps


class NotMediaError(HaarError):
    """The file is in no supported format, and its suffix does not claim that it is."""


class MediaType(Enum):
    IMAGE = "image"
    PAGES = "document"
    ANIMATION = "animation"
    VIDEO = "video"


class ImageFormat(NamedTuple):
    name: str
    signature: bytes  # a regular expression for the first bytes of a file
    suffixes: tuple[str, ...]
    # A callable, so that only this plugin is imported. `Image.open` would import and try the others too.
    get_pillow_class: Callable[[], Callable[[BinaryIO], Any]]


JPEG = ImageFormat("JPEG", rb"\xff\xd8\xff", (".jpg", ".jpeg", ".jpe", ".jfif"), lambda: JpegImageFile)
PNG = ImageFormat("PNG", rb"\x89PNG", (".png",), lambda: PngImageFile)
GIF = ImageFormat("GIF", rb"GIF8[79]a", (".gif",), lambda: GifImageFile)
BMP = ImageFormat("BMP", rb"BM.{12}[\x0c-\x7c]\0", (".bmp",), lambda: BmpImageFile)
WEBP = ImageFormat("WebP", rb"RIFF....WEBP", (".webp",), lambda: WebPImageFile)
TIFF = ImageFormat("TIFF", rb"II[*+]\0|MM\0[*+]", (".tif", ".tiff"), lambda: TiffImageFile)
PNM = ImageFormat("PNM", rb"P[1-6]\s+[#\d]", (".pnm", ".pbm", ".pgm", ".ppm"), lambda: PpmImageFile)
AVIF = ImageFormat("AVIF", rb"....ftyp(?:m[is]f1(?:....){1,4})?avi[fs]", (".avif",), lambda: AvifImageFile)
HEIC = ImageFormat(
    "HEIC", rb"....ftyp(?:he[iv][cxms]|m[is]f1)", (".heic", ".heif", ".hif"), lambda: HeifImageFile
)
JPEG_2000 = ImageFormat("JPEG 2000", rb"\0\0\0\x0cjP  ", (".jp2",), lambda: Jpeg2KImageFile)

# AVIF precedes HEIC, whose signature matches some AVIF files too.
IMAGE_FORMATS = (JPEG, PNG, GIF, BMP, WEBP, TIFF, PNM, AVIF, HEIC, JPEG_2000)
ANIMATED_FORMATS = (GIF, PNG, WEBP, AVIF)
MULTI_PAGE_FORMATS = (TIFF, HEIC)
WRITABLE_IMAGE_FORMATS = {
    suffix: format for format in IMAGE_FORMATS if format is not HEIC for suffix in format.suffixes
}
IMAGE_SUFFIXES = frozenset({*WRITABLE_IMAGE_FORMATS, *HEIC.suffixes})

# FFmpeg's muxer for each suffix.
VIDEO_MUXERS = {
    ".avi": "avi",
    ".m4v": "mp4",
    ".mkv": "matroska",
    ".mov": "mov",
    ".mp4": "mp4",
    ".webm": "webm",
}
WRITABLE_VIDEO_SUFFIXES = frozenset(VIDEO_MUXERS)
VIDEO_SUFFIXES = WRITABLE_VIDEO_SUFFIXES | {
    ".3gp",
    ".flv",
    ".m2ts",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ogv",
    ".ts",
    ".wmv",
}

# The suffixes of the formats that can store a copy of each media type.
OUTPUT_SUFFIXES = {
    MediaType.IMAGE: frozenset(WRITABLE_IMAGE_FORMATS),
    MediaType.PAGES: frozenset(TIFF.suffixes),
    MediaType.ANIMATION: WRITABLE_VIDEO_SUFFIXES.union(*(format.suffixes for format in ANIMATED_FORMATS)),
    MediaType.VIDEO: WRITABLE_VIDEO_SUFFIXES | {".gif"},  # the other animation encoders buffer every frame
}


def detect_image_format(header: bytes) -> ImageFormat | None:
    """Return the format of a file that begins with `header`. A file's suffix never decides its format."""
    return next((format for format in IMAGE_FORMATS if re.match(format.signature, header, re.DOTALL)), None)
