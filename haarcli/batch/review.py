"""The outputs of `--blur` that need a manual check before they are published."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from haarcli.detection import FrameMasks
from haarcli.filesystem import OutputType, write_atomically
from haarcli.formatting import format_count

MAX_SPAN_GAP = 1.0  # seconds; closer spans are merged, since they are viewed in one pass
MIN_UNMASKED_DURATION = 1.0  # seconds without a mask that are listed; shorter spans are common in a pan
LOST_SPAN_RADIUS = 0.25  # seconds listed on each side of the time at which a track is lost
RECORD_KEYS = {"source", "output", "seconds", "pages"}

type Span = tuple[float, float]  # ints are page numbers, floats are seconds

log = logging.getLogger(__name__)


def _is_review_list(path: Path) -> bool:
    with path.open("rb") as file:
        return all(isinstance(row, dict) and row.keys() == RECORD_KEYS for row in map(json.loads, file))


REVIEW_LIST = OutputType("review list", _is_review_list)


@dataclass
class _OutputReview:
    source: str
    has_mask: bool = False  # in any frame
    unmasked_spans: list[Span] = field(default_factory=list)  # of consecutive frames without a mask
    is_unmasked_span_open: bool = False
    lost_times: list[float] = field(default_factory=list)
    interval: Span | None = None  # from the start of the first frame to the end of the last

    def compute_spans(self) -> list[Span]:
        """Return the sorted and merged spans to check."""
        if not self.interval:
            return []
        first, last = self.interval
        if isinstance(first, int):
            return self.unmasked_spans
        spans = [
            (start, end)
            for start, end in self.unmasked_spans
            if end - start >= MIN_UNMASKED_DURATION or not self.has_mask
        ]
        spans += [
            (max(time - LOST_SPAN_RADIUS, first), min(time + LOST_SPAN_RADIUS, last))
            for time in self.lost_times
        ]
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start - merged[-1][1] <= MAX_SPAN_GAP:
                merged[-1] = merged[-1][0], max(merged[-1][1], end)
            else:
                merged.append((start, end))
        return merged


class ReviewList:
    """The time spans or page ranges to check in each redacted output."""

    def __init__(self) -> None:
        self._reviews: dict[str, _OutputReview] = {}  # by output

    def add_frame(self, source: str, output: str, masks: FrameMasks) -> None:
        """Record the next frame of `output`."""
        review, frame = self._reviews.setdefault(output, _OutputReview(source)), masks.frame
        review.has_mask |= bool(len(masks.boxes))
        review.lost_times += masks.lost_times
        if frame.time is not None:
            start, end = float(frame.time), float(frame.time + frame.duration)
        elif frame.index is not None:
            start = end = frame.index + 1
        else:
            return
        review.interval = (review.interval or [start])[0], end
        if not len(masks.boxes):
            start = review.unmasked_spans.pop()[0] if review.is_unmasked_span_open else start
            review.unmasked_spans.append((start, end))
        review.is_unmasked_span_open = not len(masks.boxes)

    def remove_output(self, output: str) -> None:
        self._reviews.pop(output, None)

    def compute_spans(self) -> dict[str, list[Span]]:
        """Return the spans of each output that needs a check. A still image has none."""
        return {
            output: spans
            for output, review in self._reviews.items()
            if (spans := review.compute_spans()) or not review.has_mask
        }

    def log_outputs(self, *, has_detector: bool) -> None:
        if not (spans_by_output := self.compute_spans()):
            return
        log.warning(
            "Check %s before publishing, because nothing was masked or a tracked object was lost:",
            format_count(len(spans_by_output), "file"),
        )
        for output, spans in spans_by_output.items():
            log.warning("  %s", f"{output}  {', '.join(map(_format_span, spans))}".rstrip())
        if has_detector:
            log.warning("A lower --min-score masks more objects.")

    def write_records(self, path: str) -> None:
        """Write one JSON line for each output. The file is empty if no output needs a check."""
        records = (
            {
                "source": self._reviews[output].source,
                "output": output,
                "seconds": [
                    [round(time, 6) for time in span] for span in spans if isinstance(span[0], float)
                ],
                "pages": [span for span in spans if isinstance(span[0], int)],
            }
            for output, spans in self.compute_spans().items()
        )
        write_atomically(path, "".join(json.dumps(record) + "\n" for record in records).encode())


def _format_span(span: Span) -> str:
    start, end = span
    if isinstance(start, int):
        return f"page {start}" if start == end else f"pages {start}-{end}"
    return "-".join(f"{int(time // 60)}:{time % 60:04.1f}" for time in (round(max(t, 0), 1) for t in span))
