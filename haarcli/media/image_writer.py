"""Encoding frames as image files. Only the metadata that affects rendering is copied from the source.

Each `tag` parameter is the `OutputType.tag` to store in the file.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
lazy import cv2
lazy import tifffile
lazy from PIL import GifImagePlugin
lazy from PIL.JpegImagePlugin import JpegImageFile, get_sampling
lazy from PIL.PngImagePlugin import PngInfo

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike
from haarcli.media import formats
from haarcli.media.formats import ImageFormat
from haarcli.media.frame import Frame, WriteFrame, convert_to_colour, convert_to_gray
from haarcli.media.image_metadata import SOFTWARE_TAG, get_valid_dpi
from haarcli.media.raster import Raster, RasterData, convert_to_8_bit

# From 0 to 100; high, because a second lossy encoding adds to the loss of the first.
DEFAULT_QUALITY = {formats.JPEG: 95, formats.WEBP: 90, formats.AVIF: 85}
PNG_COMPRESSION_LEVEL = 3  # of zlib's 9; higher levels trade encoding time for file size
PNG_HEADER_SIZE = 33  # bytes of the signature and the IHDR chunk
WEBP_PROBE_SIZE = 1 << 16  # bytes searched for the chunk of a lossless WebP, which may follow an ICC profile
GIF_TRANSPARENT_INDEX = 255  # the last palette entry, which quantisation leaves unused
MIN_GIF_DELAY = 2  # centiseconds; browsers replace shorter delays with 10
MAX_GIF_DELAY = 0xFFFF  # centiseconds; the field has 16 bits

_FORMATS_WITH_ALPHA = (formats.PNG, formats.TIFF, formats.WEBP, formats.AVIF, formats.GIF, formats.JPEG_2000)
_FORMATS_WITHOUT_GREY = (formats.WEBP, formats.AVIF, formats.GIF)


@contextmanager
def open_image_writer(file: BinaryIO, path: PathLike, tag: str) -> Iterator[WriteFrame]:
    """Yield a function that appends a page or frame to `file`. The suffix of `path` selects the format."""
    suffix = Path(path).suffix.lower()
    if not (format := formats.WRITABLE_IMAGE_FORMATS.get(suffix)):
        raise HaarError(f"{path}: unknown image suffix; use a suffix such as .jpg or .png")
    if format is formats.TIFF or format is formats.GIF:  # encoded incrementally
        with (_open_tiff_writer if format is formats.TIFF else _open_gif_writer)(file, tag) as write_frame:
            yield write_frame
        return
    frames: list[Frame] = []
    yield frames.append
    if len(frames) > 1 and format not in formats.ANIMATED_FORMATS:
        raise HaarError(f"{path}: {format.name} stores a single image, not {len(frames)}")
    try:
        file.write(_encode_frames(frames, format, suffix, tag))
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        width, height = frames[0].size
        raise HaarError(f"{path}: {format.name} cannot encode this {width}x{height} image") from error


def _convert_for_format(frame: Frame, format: ImageFormat) -> RasterData:
    """Return the edited `frame`, reduced to the bit depth and channels that `format` supports."""
    if not isinstance(frame, Raster):
        return RasterData(frame.pixels)
    data = frame.data
    if (jpeg := _open_source_jpeg(frame)) is not None:  # the JPEG decoder skips this metadata
        data = replace(data, icc_profile=jpeg.info.get("icc_profile"), dpi=get_valid_dpi(jpeg.info))
    colour, alpha, white_level = frame.merge_edits(), data.alpha, data.white_level
    supports_depth = format is formats.TIFF or (
        format in (formats.PNG, formats.PNM)
        and frame.index is None
        and (colour.dtype == np.uint16 or (colour.dtype == bool and format is formats.PNG))
    )
    supports_alpha = alpha is None or format in _FORMATS_WITH_ALPHA
    supports_dtype = colour.dtype == np.uint8 or (supports_depth and supports_alpha)
    if not supports_dtype or (data.is_cmyk and format not in (formats.JPEG, formats.TIFF)):
        colour, alpha = convert_to_8_bit(colour, white_level), data.get_8_bit_alpha()
    if white_level and colour.dtype == np.uint16 and format is not formats.PNM:
        colour = (colour * (65535 / white_level)).round().astype(np.uint16)
    if alpha is not None and not supports_alpha:  # composite over white, as viewers usually do
        opacity = alpha[..., None] / np.float32(255)
        colour = (convert_to_colour(colour) * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
        alpha = None
    if format in _FORMATS_WITHOUT_GREY:
        colour = convert_to_colour(colour)
    colour_space = {(): b"GRAY", (3,): b"RGB ", (4,): b"CMYK"}[colour.shape[2:]]
    is_profile_valid = data.icc_profile and data.icc_profile[16:20] == colour_space
    return replace(
        data, colour=colour, alpha=alpha, icc_profile=data.icc_profile if is_profile_valid else None
    )


def _open_source_jpeg(frame: Frame) -> Any:
    """Return the undecoded Pillow image that `frame` was read from, or None if that is not a JPEG."""
    if not isinstance(frame, Raster) or formats.detect_image_format(frame.file_content) is not formats.JPEG:
        return None
    return JpegImageFile(io.BytesIO(frame.file_content))


def _get_loop_count(frame: Frame) -> int | None:
    return frame.loop_count if isinstance(frame, Raster) else 0


def _interleave_channels(data: RasterData) -> np.ndarray:
    """Return the channels in file order: red first, alpha last."""
    colour = data.colour
    if colour.shape[2:] == (3,):
        colour = cv2.cvtColor(colour, cv2.COLOR_BGR2RGB) if colour.dtype == np.uint8 else colour[..., ::-1]
    return colour if data.alpha is None else np.dstack([colour, data.alpha])


def _create_pillow_image(data: RasterData) -> Image.Image:
    if data.is_cmyk:
        return Image.frombytes("CMYK", data.colour.shape[1::-1], data.colour.tobytes())
    return Image.fromarray(_interleave_channels(data))


def _encode_frames(frames: Sequence[Frame], format: ImageFormat, suffix: str, tag: str) -> bytes:
    data = _convert_for_format(frames[0], format)
    if format is formats.PNM:
        return _encode_pnm(data, suffix, tag)
    options = _build_save_options(frames[0], format, tag)
    options |= {key: value for key, value in (("icc_profile", data.icc_profile), ("dpi", data.dpi)) if value}
    if data.colour.dtype == np.uint16 and (data.colour.ndim == 3 or data.alpha is not None):
        return _encode_16_bit_png(data, options)
    if len(frames) > 1:
        loop_count = _get_loop_count(frames[0])
        options |= {
            "save_all": True,
            "append_images": [
                _create_pillow_image(_convert_for_format(frame, format)) for frame in frames[1:]
            ],
            "duration": [round(1000 * frame.duration) for frame in frames],
            "loop": 1 if loop_count is None else loop_count,
        }
    content = _encode_with_pillow(_create_pillow_image(data), format, options)
    return content + tag.encode() if format is formats.BMP else content  # BMP has no metadata field


def _encode_with_pillow(image: Image.Image, format: ImageFormat, options: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format.name.replace(" ", ""), **options)
    return buffer.getvalue()


def _build_save_options(frame: Frame, format: ImageFormat, tag: str) -> dict[str, Any]:
    """Return the Pillow options that store `tag` and match the quality of the source."""
    if format is formats.PNG:
        (png_info := PngInfo()).add_text("Software", tag)
        return {"pnginfo": png_info, "compress_level": PNG_COMPRESSION_LEVEL}
    quality = DEFAULT_QUALITY.get(format)
    if format in (formats.WEBP, formats.AVIF):
        (exif := Image.Exif())[SOFTWARE_TAG] = tag
        content = frame.file_content if isinstance(frame, Raster) else b""
        is_source_lossy = (
            formats.detect_image_format(content) in (*DEFAULT_QUALITY, formats.HEIC)
            and b"VP8L" not in content[:WEBP_PROBE_SIZE]
        )
        return {"exif": exif.tobytes(), "quality": quality, "lossless": not is_source_lossy, "exact": True}
    if format is formats.JPEG and (jpeg := _open_source_jpeg(frame)):
        return {"comment": tag, "qtables": jpeg.quantization, "subsampling": get_sampling(jpeg)}
    return {"comment": tag, "quality": quality}


def _encode_16_bit_png(data: RasterData, options: dict[str, Any]) -> bytes:
    """Encode the pixels with OpenCV, which supports 16-bit colour, and insert Pillow's metadata chunks."""
    channels = [convert_to_colour(data.colour), *([] if data.alpha is None else [data.alpha])]
    content = cv2.imencode(".png", np.dstack(channels))[1].tobytes()
    placeholder = _encode_with_pillow(Image.new("RGB", (1, 1)), formats.PNG, options)
    metadata = placeholder[PNG_HEADER_SIZE : placeholder.rindex(b"IDAT") - 4]
    return content[:PNG_HEADER_SIZE] + metadata + content[PNG_HEADER_SIZE:]


def _encode_pnm(data: RasterData, suffix: str, tag: str) -> bytes:
    """Encode a binary PNM with a comment and a white level, neither of which Pillow can write."""
    colour = data.colour
    if suffix != ".pnm":
        colour = convert_to_colour(colour) if suffix == ".ppm" else convert_to_gray(colour)
    white_level = 255 if colour.dtype == np.uint8 else data.white_level or 65535
    header = f"# {tag}\n{colour.shape[1]} {colour.shape[0]}"
    if suffix == ".pbm":
        return f"P4\n{header}\n".encode() + np.packbits(colour <= white_level // 2, axis=1).tobytes()
    pixels = _interleave_channels(RasterData(colour)).astype(colour.dtype.newbyteorder(">"))
    return f"P{3 + colour.ndim}\n{header}\n{white_level}\n".encode() + pixels.tobytes()


@contextmanager
def _open_tiff_writer(file: BinaryIO, tag: str) -> Iterator[WriteFrame]:
    def write_page(frame: Frame) -> None:
        data = _convert_for_format(frame, formats.TIFF)
        writer.write(
            _interleave_channels(data),
            photometric="separated" if data.is_cmyk else "rgb" if data.colour.ndim == 3 else "minisblack",
            planarconfig="contig",
            extrasamples=None if data.alpha is None else ["unassalpha"],
            compression="zlib",
            iccprofile=data.icc_profile,
            resolution=data.dpi,
            software=tag,
            metadata=None,
        )

    with tifffile.TiffWriter(file) as writer:
        yield write_page


@contextmanager
def _open_gif_writer(file: BinaryIO, tag: str) -> Iterator[WriteFrame]:
    """Write frames incrementally. Pillow's `save` would buffer every frame, and merge identical frames."""
    canvas_size = None
    end_time = 0  # centiseconds

    def write_frame(frame: Frame) -> None:
        nonlocal canvas_size, end_time
        data = _convert_for_format(frame, formats.GIF)
        image = _create_pillow_image(data).resize(canvas_size or frame.size)
        indexed = image.convert("RGB").quantize(GIF_TRANSPARENT_INDEX, Image.Quantize.MAXCOVERAGE, kmeans=0)
        indexed.putpalette(bytes(indexed.getpalette() or ()).ljust(3 * 256, b"\0"))
        options: dict[str, Any] = {"include_color_table": True, "disposal": 2}
        if data.alpha is not None:
            transparency_mask = image.getchannel("A").point(lambda alpha: 255 * (alpha < 128))
            indexed.paste(GIF_TRANSPARENT_INDEX, mask=transparency_mask)
            options["transparency"] = GIF_TRANSPARENT_INDEX
        if canvas_size is None:
            canvas_size, end_time = frame.size, round(100 * (frame.time or 0))
            info: dict[str, Any] = {"comment": tag}
            if (loop_count := _get_loop_count(frame)) is not None and frame.time is not None:
                info["loop"] = loop_count
            file.writelines(GifImagePlugin.getheader(indexed.copy(), info=info)[0])
        # Rounding timestamps instead of delays keeps the error from accumulating.
        delay = round(100 * ((frame.time or 0) + frame.duration)) - end_time
        delay = min(max(delay, MIN_GIF_DELAY), MAX_GIF_DELAY)
        file.writelines(GifImagePlugin.getdata(indexed, duration=10 * delay, **options))
        end_time += delay

    yield write_frame
    file.write(b";")  # the GIF trailer
