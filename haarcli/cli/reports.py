"""Printing the results of `haar detect` as a table, JSON Lines, CSV or counts."""

import csv
import io
import json
import math
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, TextIO

from haarcli.batch import FrameResult, SourceError
from haarcli.detection import NO_ID
from haarcli.formatting import escape_control_characters
from haarcli.media import MediaType, Source
lazy from haarcli.progress import ProgressBar

NUMBER_FORMATS = {
    "x": ">6",
    "y": ">6",
    "w": ">5",
    "h": ">5",
    "angle": ">7.1f",
    "score": ">8.2f",
    "neighbors": ">9",
}
MAX_SOURCE_WIDTH = 60  # characters; one long path must not widen every row of the table
FRAME_WIDTH = 7  # characters; six digits and a separator
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet evaluates a cell that starts with one


class Formatter(ABC):
    header = ""

    @abstractmethod
    def format_result(self, result: FrameResult) -> str: ...

    def format_pending(self, *, is_complete: bool) -> str:
        """Return any text that was held back until the end of the latest source."""
        return ""


class JsonLinesFormatter(Formatter):
    """One line per image or frame."""

    def format_result(self, result: FrameResult) -> str:
        record = _get_frame_fields(result) | {"width": result.size[0], "height": result.size[1]}
        record = {key: value for key, value in record.items() if value is not None}
        return json.dumps(record | {"detections": result.detections.records()}) + "\n"


class CsvFormatter(Formatter):
    """One row per detection. An image without detections has one row with empty fields."""

    def __init__(self, sources: Sequence[Source]) -> None:
        tracking_columns = ["time", "id"] if _has_timestamps(sources) else []
        self._columns = ["source", "frame", *NUMBER_FORMATS, "label", *tracking_columns]
        self.header = _format_csv_row(self._columns)

    def format_result(self, result: FrameResult) -> str:
        fields = _get_frame_fields(result) | {"source": _escape_path(result.source.name)}
        records = [
            record | {"label": _escape_label(record["label"])} for record in result.detections.records()
        ]
        return "".join(
            _format_csv_row(map((fields | record).get, self._columns)) for record in records or [{}]
        )


class CountsFormatter(Formatter):
    """One CSV row per source, with a count for each class: of objects, or in video of confirmed tracks."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self.header = _format_csv_row(["source", *map(_escape_label, labels)])
        self._latest: FrameResult | None = None  # of the source being counted
        self._counts: Counter[str] = Counter()
        self._track_ids: set[int] = set()

    def format_result(self, result: FrameResult) -> str:
        self._latest, labels = result, result.detections.labels.tolist()
        if result.detections.ids is None:
            self._counts.update(labels)
        else:
            for track_id, label in zip(result.detections.ids.tolist(), labels, strict=True):
                if track_id != NO_ID and track_id not in self._track_ids:
                    self._track_ids.add(track_id)
                    self._counts[label] += 1
        return self.format_pending(is_complete=True) if result.source.media_type is MediaType.IMAGE else ""

    def format_pending(self, *, is_complete: bool) -> str:
        """An incomplete file has no row. A live stream has one, since it is never complete."""
        latest, counts = self._latest, self._counts
        self._latest, self._counts, self._track_ids = None, Counter(), set()
        if latest is None or not (is_complete or latest.is_live):
            return ""
        return _format_csv_row([_escape_path(latest.source.name), *(counts[label] for label in self._labels)])


class TableFormatter(Formatter):
    """One row per detection. Rows are streamed, so the column widths are fixed before the first."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._source_width = min(MAX_SOURCE_WIDTH, max(len("source"), *(len(s.name) for s in sources)))
        self._has_frames = any(source.media_type is not MediaType.IMAGE for source in sources)
        self._number_formats = ({"id": ">4"} if _has_timestamps(sources) else {}) | NUMBER_FORMATS
        titles = (format(key, spec.split(".")[0]) for key, spec in self._number_formats.items())
        self.header = f"{self._format_prefix('source', 'frame')} {' '.join(titles)}  label\n"

    def format_result(self, result: FrameResult) -> str:
        frame = "" if result.frame_index is None else str(result.frame_index)
        prefix = self._format_prefix(escape_control_characters(result.source.name), frame)
        rows = [self._format_record(record) for record in result.detections.records()]
        return "".join(f"{prefix} {row}\n" for row in rows or ["     nothing found"])

    def _format_prefix(self, source: str, frame: str) -> str:
        return source.ljust(self._source_width) + (frame.rjust(FRAME_WIDTH) if self._has_frames else "")

    def _format_record(self, record: dict[str, Any]) -> str:
        numbers = (
            format("" if record.get(key) is None else record[key], spec)
            for key, spec in self._number_formats.items()
        )
        return f"{' '.join(numbers)}  {escape_control_characters(record['label'])}"


def print_results(
    results: Iterable[FrameResult | SourceError],
    sources: Sequence[Source],
    format_name: str,
    labels: Sequence[str],
    frame_step: int,
) -> int:
    """Stream results to standard output and errors to standard error, and return the error count.

    If standard error is a terminal, it also shows a progress bar.
    """
    formatter = _create_formatter(format_name, sources, labels)
    header, error_count, bar, source = formatter.header, 0, None, None

    def write_text(stream: TextIO, text: str) -> None:
        nonlocal header
        if not text:
            return
        if stream is sys.stdout:
            text, header = header + text, ""
        with bar.external_write_mode(stream) if bar is not None and stream.isatty() else nullcontext():
            _write_text(stream, text)

    with ExitStack() as stack:
        if sys.stderr.isatty() and (len(sources) > 1 or sources[0].media_type is not MediaType.IMAGE):
            bar = stack.enter_context(ProgressBar(total=len(sources), unit=" images", leave=False))
        try:
            for result in results:
                if result.source is not source:
                    write_text(sys.stdout, formatter.format_pending(is_complete=True))
                    source = result.source
                if isinstance(result, SourceError):
                    write_text(sys.stdout, formatter.format_pending(is_complete=False))
                    write_text(sys.stderr, f"Error: {escape_control_characters(str(result.error))}\n")
                    error_count += 1
                else:
                    write_text(sys.stdout, formatter.format_result(result))
                if bar is not None:
                    if isinstance(result, FrameResult) and result.frame_index == 0:  # the length is now known
                        count = math.ceil(result.frame_count / (1 if result.time is None else frame_step))
                        bar.total = bar.total + count - 1 if bar.total and count else 0
                    bar.update()
        except KeyboardInterrupt:
            write_text(sys.stdout, formatter.format_pending(is_complete=False))
            raise
        write_text(sys.stdout, formatter.format_pending(is_complete=True))
    return error_count


def _create_formatter(format_name: str, sources: Sequence[Source], labels: Sequence[str]) -> Formatter:
    if format_name == "json":
        return JsonLinesFormatter()
    if format_name == "counts":
        return CountsFormatter(labels)
    return CsvFormatter(sources) if format_name == "csv" else TableFormatter(sources)


def _escape_path(path: str) -> str:
    """Return a CSV cell that is not a formula, and is still the file's path."""
    return f"./{path}" if path.startswith(FORMULA_PREFIXES) and path != "-" else path


def _escape_label(label: str) -> str:
    return f"'{label}" if label.startswith(FORMULA_PREFIXES) else label


def _has_timestamps(sources: Sequence[Source]) -> bool:
    return any(source.media_type in (MediaType.ANIMATION, MediaType.VIDEO) for source in sources)


def _get_frame_fields(result: FrameResult) -> dict[str, Any]:
    return {"source": result.source.name, "frame": result.frame_index, "time": result.time}


def _format_csv_row(fields: Iterable[Any]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(fields)  # with another line terminator, it would not quote a carriage return
    return buffer.getvalue().removesuffix("\r\n") + "\n"


def _write_text(stream: TextIO, text: str) -> None:
    if stream.isatty():
        text = "\n".join(map(escape_control_characters, text.split("\n")))
    stream.write(text)
    stream.flush()
