"""A decoded video frame and its colour conversions.

The frame stays in YUV, so that only the edited regions are converted before encoding.
"""

import threading
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
lazy import cv2

from haarcli.media.frame import Frame, PixelEdit, apply_orientation, is_transposed
from haarcli.parallel import read_cpu_quota

# Code points of ITU-T H.273.
BT709 = 1  # primaries, transfer characteristics or matrix coefficients
BT2020 = 9  # primaries, or matrix coefficients with non-constant luminance
BT2020_CONSTANT_LUMINANCE = 10  # matrix coefficients
PQ = 16  # transfer characteristics of SMPTE ST 2084
# Values of FFmpeg's AVColorRange.
LIMITED_RANGE = 1
FULL_RANGE = 2

LIMITED_RANGE_BLACK = 16  # 8-bit luma, in ITU-R BT.601 and BT.709
NEUTRAL_CHROMA = 128  # 8-bit chroma of grey
YUV420_FORMATS = ("yuv420p", "yuvj420p")  # 8-bit and planar
MAX_CODEC_THREAD_COUNT = 16  # FFmpeg's limit when it chooses the count itself

REFERENCE_WHITE = 203  # cd/m², diffuse white in ITU-R BT.2408
SDR_GAMMA = 2.4  # of a display, in ITU-R BT.1886
TONE_CURVE_KNEE = 0.8  # SDR signal above which highlights are compressed instead of clipped
MAX_WRITTEN_PQ = 192  # 8-bit PQ value of 1,000 cd/m², so that a white annotation is not written at 10,000
# ITU-R BT.2087, in BGR order. It is applied to gamma-encoded values, which is accurate near grey.
_BT2020_TO_BT709 = np.array(
    [[1.1187, -0.1006, -0.0182], [-0.0083, 1.1329, -0.1246], [-0.0728, -0.5876, 1.6605]]
)

# The EXIF orientation for the signs of a display matrix's upper-left 2x2 block.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_reformatters = threading.local()  # by output pixel format; they are slow to initialise


@dataclass(frozen=True, eq=False)
class VideoInfo:
    """The properties that all frames of a video have in common."""

    time_base: Fraction
    frame_rate: Fraction
    sample_aspect_ratio: Fraction = Fraction(1)  # before orientation
    bit_rate: int = 0  # bits per second; 0 if unknown
    codec_name: str = ""
    audio_streams: tuple[Any, ...] = ()  # PyAV streams
    is_bottom_field_first: bool = False
    trimmed_track_indices: frozenset[int] = frozenset()  # of the `audio_streams` that store unplayed audio


@dataclass
class AudioPacket:
    """A PyAV packet and its timing. Muxing overwrites the packet's fields, and it may be muxed twice."""

    av_packet: Any
    track_index: int  # in `VideoInfo.audio_streams`
    timestamp: int  # in the stream's time base
    duration: int  # in the stream's time base
    decoded_frames: list[Any] | None = None  # cached, because all outputs use the same stateful decoder


class ColourTags(NamedTuple):
    """Colour metadata, named as the attributes of PyAV's frames and codec contexts."""

    colorspace: int = BT709
    color_range: int = LIMITED_RANGE
    color_primaries: int = BT709
    color_trc: int = BT709

    def copy_tags_to(self, av_object: Any) -> None:
        for name, value in self._asdict().items():
            setattr(av_object, name, value)


class VideoFrame(Frame):
    def __init__(self, av_frame: Any, video_info: VideoInfo, time: float, duration: float) -> None:
        self.av_frame, self.video_info, self.time, self.duration = av_frame, video_info, time, duration
        self.audio_packets: list[AudioPacket] = []  # filled until the next frame is decoded
        self.orientation = _read_orientation(av_frame)
        width, height, aspect_ratio = av_frame.width, av_frame.height, video_info.sample_aspect_ratio
        if is_transposed(self.orientation):
            width, height, aspect_ratio = height, width, 1 / aspect_ratio
        self.stored_size, self.sample_aspect_ratio = (width, height), aspect_ratio  # after orientation

    @property
    def size(self) -> tuple[int, int]:
        if self.sample_aspect_ratio == 1:  # avoids slow `Fraction` arithmetic
            return self.stored_size
        width, height = self.stored_size
        return round(width * max(self.sample_aspect_ratio, 1)), round(
            height / min(self.sample_aspect_ratio, 1)
        )

    @property
    def colour_tags(self) -> ColourTags:
        """The tags that describe the result of `render_yuv_channels`."""
        frame = self.av_frame
        tags = ColourTags(frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)
        return tags if _is_yuv(frame) else tags._replace(colorspace=BT709, color_range=LIMITED_RANGE)

    def get_original_pixels(self) -> np.ndarray:
        frame = self.av_frame
        if _has_alpha(frame):  # composite over black, so that transparent pixels stay invisible
            bgra = _reformat_frame(frame, "bgra").to_ndarray()
            image = cv2.multiply(bgra[..., :3], bgra[..., [3, 3, 3]], scale=1 / 255)
        else:
            image = np.ascontiguousarray(_reformat_frame(frame, "bgr24").to_ndarray())
        if frame.color_trc == PQ:
            image = _convert_pq_to_sdr(image, frame.color_primaries)
        return _resize_to_size(apply_orientation(image, self.orientation), self.size)

    def get_original_luma(self) -> np.ndarray:
        if self.av_frame.format.name not in YUV420_FORMATS or self.size != self.stored_size:
            return super().get_original_luma()
        return apply_orientation(get_channel_views(self.av_frame)[0], self.orientation)

    def apply_edit(self, edit: PixelEdit) -> None:
        if not self._may_have_edits() and self.size == self.stored_size:
            self._pending_edit = edit
        else:
            super().apply_edit(edit)

    def merge_frame(self, skipped: Frame) -> None:
        super().merge_frame(skipped)
        if isinstance(skipped, VideoFrame):
            self.audio_packets += skipped.audio_packets

    def render_yuv_channels(self) -> list[np.ndarray]:
        """Return the 8-bit 4:2:0 channels in display orientation, with the edits."""
        frame, tags = self.av_frame, self.colour_tags
        if not _is_yuv(frame):
            return convert_to_yuv(_resize_to_size(self.pixels, self.stored_size), tags)
        if frame.format.name not in YUV420_FORMATS:
            frame = _reformat_frame(frame, "yuv420p", dst_color_range=frame.color_range or LIMITED_RANGE)
        channels = [apply_orientation(channel, self.orientation) for channel in get_channel_views(frame)]
        if self._pending_edit:
            luma, chroma = channels[0].copy(), cv2.merge(channels[1:])  # one edit serves both chroma channels
            self._pending_edit(luma, 1, 0 if tags.color_range == FULL_RANGE else LIMITED_RANGE_BLACK)
            self._pending_edit(chroma, 0.5, NEUTRAL_CHROMA)
            channels = [luma, *cv2.split(chroma)]
        elif (edit_mask := self.compute_edit_mask()) is not None:
            channels = [channel.copy() for channel in channels]
            self._copy_edited_pixels(channels, _resize_to_size(edit_mask, self.stored_size))
        return channels

    def _copy_edited_pixels(self, channels: list[np.ndarray], edit_mask: np.ndarray) -> None:
        """Convert the pixels under `edit_mask` to YUV, and copy them into `channels`."""
        x, y, width, height = cv2.boundingRect(edit_mask)
        left, top = x & ~1, y & ~1  # aligned to the chroma samples
        region = np.s_[top : (y + height + 1) & ~1, left : (x + width + 1) & ~1]
        patches = convert_to_yuv(_resize_to_size(self.pixels, self.stored_size)[region], self.colour_tags)
        for channel, patch, subsampling in zip(channels, patches, (1, 2, 2), strict=True):
            is_edited = _resize_to_size(edit_mask[region], patch.shape[::-1]) > 0
            target = channel[top // subsampling :, left // subsampling :][: len(patch), : patch.shape[1]]
            np.copyto(target, patch, where=is_edited)

    def _create_editable_pixels(self) -> np.ndarray:
        pixels = self.get_original_pixels()
        return pixels.copy() if self.av_frame.format.name == "bgr24" else pixels  # it may alias `av_frame`


def choose_codec_thread_count() -> int:
    """Return the CPU quota, or 0, which lets FFmpeg choose, if there is none."""
    return min(read_cpu_quota() or 0, MAX_CODEC_THREAD_COUNT)


def convert_to_yuv(pixels: np.ndarray, tags: ColourTags) -> list[np.ndarray]:
    """Convert SDR BGR `pixels` to 8-bit 4:2:0 channels in the colour space of `tags`."""
    if tags.color_trc == PQ:
        pixels = _convert_sdr_to_pq(pixels, tags.color_primaries)
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "bgr24")
    matrix = {BT709: "ITU709", BT2020: "BT2020", BT2020_CONSTANT_LUMINANCE: "BT2020"}.get(
        tags.colorspace, "ITU601"
    )
    colour_range = tags.color_range or LIMITED_RANGE
    return get_channel_views(
        _reformat_frame(frame, "yuv420p", dst_colorspace=matrix, dst_color_range=colour_range)
    )


def get_channel_views(av_frame: Any) -> list[np.ndarray]:
    """Return a view of each channel of an 8-bit planar frame, without the row padding."""
    views = []
    for buffer in av_frame.planes:
        padded = np.frombuffer(buffer, np.uint8, buffer.height * buffer.line_size).reshape(buffer.height, -1)
        views.append(padded[:, : buffer.width])
    return views


def _reformat_frame(av_frame: Any, pixel_format: str, **options: Any) -> Any:
    if (reformatter := getattr(_reformatters, pixel_format, None)) is None:
        setattr(_reformatters, pixel_format, reformatter := av.video.reformatter.VideoReformatter())
    return reformatter.reformat(av_frame, format=pixel_format, threads=1, **options)


def _resize_to_size(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if image.shape[1::-1] == size:
        return image
    return cv2.resize(
        image, size, interpolation=cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    )


def _read_orientation(av_frame: Any) -> int:
    """Return the EXIF orientation that is equivalent to the frame's display matrix."""
    if not (matrix := av_frame.side_data.get("DISPLAYMATRIX")):
        return 1
    block = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
    signs = np.rint(block / max(1, np.abs(block).max())).astype(int)
    return _ORIENTATIONS.get(tuple(signs.tolist()), 1)


def _has_alpha(av_frame: Any) -> bool:
    return any(component.is_alpha for component in av_frame.format.components)


def _is_yuv(av_frame: Any) -> bool:
    return len(av_frame.format.components) == 3 and not av_frame.format.is_rgb


def _compute_tone_curve() -> np.ndarray:
    """Return the SDR value, from 0 to 255 and increasing, of each 8-bit PQ value."""
    # The EOTF of SMPTE ST 2084.
    power = np.linspace(0, 1, 256) ** (32 / 2523)
    ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
    luminance = 10000 * ratio ** (8192 / 1305)
    signal = (luminance / REFERENCE_WHITE) ** (1 / SDR_GAMMA)
    highlight = np.maximum(signal - TONE_CURVE_KNEE, 0)
    return 255 * (signal - highlight + highlight / (1 + highlight / (1 - TONE_CURVE_KNEE)))


_TONE_CURVE = _compute_tone_curve()
_PQ_TO_SDR = _TONE_CURVE.round().astype(np.uint8)
_SDR_TO_PQ = np.interp(range(256), _TONE_CURVE, range(256)).round().clip(0, MAX_WRITTEN_PQ).astype(np.uint8)


def _convert_pq_to_sdr(pixels: np.ndarray, primaries: int) -> np.ndarray:
    """Tone-map 8-bit BGR `pixels`, because models expect the contrast of SDR."""
    pixels = cv2.LUT(pixels, _PQ_TO_SDR)
    return cv2.transform(pixels, _BT2020_TO_BT709) if primaries == BT2020 else pixels


def _convert_sdr_to_pq(pixels: np.ndarray, primaries: int) -> np.ndarray:
    if primaries == BT2020:
        pixels = cv2.transform(pixels, np.linalg.inv(_BT2020_TO_BT709))
    return cv2.LUT(pixels, _SDR_TO_PQ)
