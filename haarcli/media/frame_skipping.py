"""Keeping every nth frame of a video or an animation."""

from collections.abc import Iterator

from haarcli.errors import HaarError
from haarcli.media.frame import Frame


def skip_frames(frames: Iterator[Frame], step: int, *, merges_skipped: bool) -> Iterator[Frame]:
    """Yield every `step`th frame, from the first, with its index and time in the source.

    With `merges_skipped`, a frame also gets the duration and the audio of the skipped frames after it, so
    that a copy has the length of the source. It is then yielded `step` frames later.
    """
    if not merges_skipped or step == 1:
        yield from (frame for position, frame in enumerate(frames) if position % step == 0)
        return
    kept: list[Frame] = []  # empty before the first frame
    skipped = None  # merged once its successor is decoded, which completes its audio
    error = None
    try:
        for position, frame in enumerate(frames):
            if skipped:
                kept[0].merge_frame(skipped)
            if position % step:
                skipped = frame
            else:
                yield from kept
                kept, skipped = [frame], None
    except HaarError as read_error:  # the frames before the damage are still reported
        error = read_error
    if skipped:
        kept[0].merge_frame(skipped)
    yield from kept
    if error:
        raise error
