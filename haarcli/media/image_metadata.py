"""Parsers for the image metadata that Pillow omits or is slow to provide: EXIF, MJPEG, AVIF and TIFF."""

import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO

lazy import tifffile

from haarcli.filesystem import PathLike
from haarcli.media.formats import NotMediaError
from haarcli.media.frame import is_transposed

MAX_HEADER_SIZE = 1 << 20  # bytes searched for metadata, which may follow a large ICC profile
MAX_JPEG_SEGMENT_SIZE = 1 << 16  # bytes; a segment's length field has 16 bits

# TIFF tags, which EXIF shares.
NEW_SUBFILE_TYPE_TAG = 254
SUBFILE_TYPE_TAG = 255
IMAGE_WIDTH_TAG = 256
IMAGE_LENGTH_TAG = 257
ORIENTATION_TAG = 274
SOFTWARE_TAG = 305
DNG_VERSION_TAG = 50706

# Values in TIFF 6.0.
LONG_FIELD_TYPE = 4
IFD_ENTRY_SIZE = 12  # bytes
REDUCED_RESOLUTION_BIT = 0b001  # of NewSubfileType
MASK_BIT = 0b100  # of NewSubfileType
REDUCED_RESOLUTION_SUBFILE_TYPE = 2

UNTAGGED_RAW_SUFFIXES = (".arw", ".cr2", ".pef", ".srw")  # camera raw formats that no TIFF tag identifies

# An end-of-image marker and the next start-of-image marker. Cameras pad frames with zeros or 0xFF.
JPEG_BOUNDARY = re.compile(rb"\xff\xd9[\0\xff\r\n]*\xff\xd8\xff")
_JPEG_EXIF_SEGMENT = re.compile(rb"(?s)\xff\xe1..Exif\0\0")
_CLAP_BOX = re.compile(rb"(?s)\0\0\0\x28clap(.{32})")


def parse_exif_orientation(exif: bytes | None) -> int:
    """Return the orientation, from 1 (upright) to 8. Corrupt EXIF counts as upright, as it does in viewers.

    Importing Pillow for this value would take longer than detection on a small image.
    """
    tiff = (exif or b"").removeprefix(b"Exif\0\0")
    byte_order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        (ifd_offset,) = struct.unpack_from(f"{byte_order}4xI", tiff)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", tiff, ifd_offset)
        for index in range(entry_count):
            entry_offset = ifd_offset + 2 + IFD_ENTRY_SIZE * index
            tag, field_type, field = struct.unpack_from(f"{byte_order}HH4x4s", tiff, entry_offset)
            (value,) = struct.unpack_from(byte_order + ("I" if field_type == LONG_FIELD_TYPE else "H"), field)
            if tag == ORIENTATION_TAG and 1 <= value <= 8:
                return int(value)
    return 1


def parse_jpeg_orientation(content: bytes) -> int:
    segment = _JPEG_EXIF_SEGMENT.search(content, endpos=MAX_HEADER_SIZE)
    return parse_exif_orientation(segment and content[segment.end() : segment.end() + MAX_JPEG_SEGMENT_SIZE])


def find_second_jpeg(content: bytes | bytearray) -> int | None:
    """Return the offset of an MJPEG stream's second frame. Images that an MPF segment lists do not count."""
    boundary = JPEG_BOUNDARY.search(content)
    return boundary.end() - 3 if boundary and content.find(b"MPF\0", 0, boundary.start()) < 0 else None


def parse_clean_aperture(content: bytes, width: int, height: int) -> tuple[int, int, int, int]:
    """Return the visible x, y, width and height of an AVIF image that is stored as `width` by `height`.

    The crop is declared in the `clap` box (ISO/IEC 14496-12), which Pillow does not apply.
    """
    if box := _CLAP_BOX.search(content, endpos=MAX_HEADER_SIZE):
        # Four fractions: the size, and the offset of the crop's centre from the image's centre.
        fractions = list(struct.iter_unpack(">iI", box[1]))
        if all(denominator for _, denominator in fractions):
            crop_width, crop_height, dx, dy = (
                numerator / denominator for numerator, denominator in fractions
            )
            x, y = dx + (width - crop_width) / 2, dy + (height - crop_height) / 2
            is_inside = 0 <= x <= width - crop_width and 0 <= y <= height - crop_height
            if is_inside and min(crop_width, crop_height) >= 1:
                return int(x), int(y), int(crop_width), int(crop_height)
    return 0, 0, width, height


def get_valid_dpi(pillow_info: dict[Any, Any]) -> tuple[float, float] | None:
    """Return the resolution, unless it is a placeholder or does not fit JFIF's 16-bit fields."""
    dpi = pillow_info.get("dpi")
    return (float(dpi[0]), float(dpi[1])) if dpi and 1 < min(dpi) <= max(dpi) < 65536 else None


def read_tiff_tags(file: BinaryIO) -> list[dict[int, Any]]:
    """Return the tags of each image file directory (IFD)."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        return [{tag.code: tag.value for tag in page.aspage().tags} for page in tiff.pages]


def read_tiff_page_sizes(file: BinaryIO, name: PathLike) -> dict[int, tuple[int, int]]:
    """Return the displayed width and height of each page, by the index of its IFD."""
    sizes = {}
    for index, tags in enumerate(read_tiff_tags(file)):
        if index == 0:
            reject_camera_raw(tags, name)
        elif is_auxiliary_ifd(tags):
            continue
        size = tags[IMAGE_WIDTH_TAG], tags[IMAGE_LENGTH_TAG]
        sizes[index] = size[::-1] if is_transposed(tags.get(ORIENTATION_TAG, 1)) else size
    return sizes


def is_auxiliary_ifd(tags: Any) -> bool:
    """Return whether an IFD is a thumbnail, an overview or a mask, which viewers do not display."""
    return (
        bool(tags.get(NEW_SUBFILE_TYPE_TAG, 0) & (REDUCED_RESOLUTION_BIT | MASK_BIT))
        or tags.get(SUBFILE_TYPE_TAG) == REDUCED_RESOLUTION_SUBFILE_TYPE
    )


def reject_camera_raw(tags: Any, name: PathLike) -> None:
    """Raise if the first IFD's `tags` belong to a camera raw file, whose first page is only a preview."""
    is_preview = tags.get(NEW_SUBFILE_TYPE_TAG, 0) & REDUCED_RESOLUTION_BIT
    if DNG_VERSION_TAG in tags or is_preview or str(name).lower().endswith(UNTAGGED_RAW_SUFFIXES):
        raise NotMediaError(f"{name}: is a camera's raw file; export it as JPEG or TIFF")
