"""Selecting the packets of a long video to decode: short excerpts that each start at a key frame."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

MAX_GAP_FRACTION = 0.05  # of the video, skipped after one key frame; decodes more if key frames are rare


class ExcerptPlan(NamedTuple):
    is_decoded: np.ndarray  # for each packet of the video stream, in decoding order
    frame_count: int
    timestamps: np.ndarray | None = None  # of all frames, ascending; None if every packet is decoded

    def find_frame_index(self, timestamp: int | None, decoded_count: int) -> int:
        """Return the index in the whole video of the frame that follows `decoded_count` decoded frames."""
        if self.timestamps is None or timestamp is None:
            return decoded_count
        return int(np.searchsorted(self.timestamps, timestamp))


def plan_excerpts(packets: Iterable[Any], excerpt_count: int, frame_budget: int) -> ExcerptPlan:
    """Select up to `excerpt_count` evenly spaced excerpts, with about `frame_budget` frames in total.

    All `packets` are selected if they fit the budget, or if their timestamps do not identify the frames.
    """
    rows = np.fromiter(
        (
            (packet.pts or 0, packet.pts is not None, packet.is_keyframe, packet.is_discard)
            for packet in packets
        ),
        np.dtype((np.int64, 4)),
    )
    timestamps, (has_timestamp, is_key, is_discarded) = rows[:, 0], rows[:, 1:].astype(bool).T
    key_indices, packet_count = np.flatnonzero(is_key), len(rows)
    if (
        packet_count <= frame_budget
        or not len(key_indices)
        or not has_timestamp.all()
        or (np.diff(timestamps[key_indices]) <= 0).any()
        or len(np.unique(timestamps)) < packet_count
    ):
        return ExcerptPlan(np.ones(packet_count, bool), int((~is_discarded).sum()))
    targets = np.linspace(0, packet_count, excerpt_count, endpoint=False)
    starts = np.unique(key_indices[(np.searchsorted(key_indices, targets, "right") - 1).clip(0)])
    # With enough key frames, no other frame is needed.
    length = 1 if 2 * len(starts) >= excerpt_count else max(1, frame_budget // len(starts))
    max_gap = int(packet_count * max(MAX_GAP_FRACTION, 2 / excerpt_count))
    is_decoded = np.zeros(packet_count, bool)
    for start, next_start in zip(starts, [*starts[1:], packet_count], strict=True):
        is_decoded[start : max(start + length, next_start - max_gap)] = True
    displayed = np.sort(timestamps[~is_discarded & (timestamps >= timestamps[key_indices[0]])])
    return ExcerptPlan(is_decoded, len(displayed), displayed)
