"""The batch pipeline: a producer thread decodes video, workers detect, and the caller tracks and writes."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from haarcli.batch.destinations import Destinations
from haarcli.batch.inputs import Inputs
from haarcli.batch.labelled_boxes import LabelledBoxes
from haarcli.batch.review import ReviewList
from haarcli.batch.scheduling import submit_in_order
from haarcli.detection import (
    Detections,
    Detector,
    FrameMasks,
    MaskTracker,
    RedactionCandidates,
    RedactionDetector,
    Tracker,
    build_mask_edit,
    crop,
    draw,
)
from haarcli.errors import HaarError
from haarcli.filesystem import BLURRED, CROP, DRAWN, FRAME, OutputType, write_atomically
from haarcli.formatting import format_count
from haarcli.media import Frame, MediaType, Source, encode_image, skip_frames, write_frames
from haarcli.signals import defer_signals
lazy from haarcli.datasets import ImageDetections

# Tasks per thread. A deeper queue keeps the other workers busy during one large image, but holds results.
PREFETCH_WITH_PIXELS = 2
PREFETCH_WITHOUT_PIXELS = 16
TIME_DECIMALS = 6  # microseconds; drops floating-point noise from timestamps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RenderOptions:
    mask: str  # "blur", "mosaic" or "solid"
    crop_size: tuple[int, int] | None  # width, height; None keeps each box's size
    crop_margin: float  # on each side, as a fraction of the box


class FrameResult(NamedTuple):
    """The detections in one image, page or video frame."""

    source: Source
    frame_index: int | None  # None for an image
    time: float | None  # seconds; None for an image or a page
    frame_count: int  # as the source declares it; 0 if unknown
    size: tuple[int, int]  # width, height
    detections: Detections

    @property
    def is_live(self) -> bool:
        return _is_live_stream(self.source, self.frame_count)


class SourceError(NamedTuple):
    """The error that ended a source, after any results of its earlier frames."""

    source: Source
    error: HaarError


@dataclass(frozen=True)
class _TaskResult:
    """Workers only encode files. The caller's thread writes them, so an interrupt leaves no partial file."""

    frame: Frame
    candidates: RedactionCandidates
    encoded_files: dict[str, bytes] = field(default_factory=dict)  # by path

    def write_files(self) -> None:
        for path, content in self.encoded_files.items():
            write_atomically(path, content)


class BatchPipeline:
    """Runs a detector on the frames of `inputs`, and writes the outputs that `destinations` names.

    `LabelledBoxes` may replace the detector. Of a video or an animation, every `frame_step`th frame is used.
    """

    def __init__(
        self,
        inputs: Inputs,
        detector: Detector | LabelledBoxes,
        destinations: Destinations,
        options: RenderOptions,
        thread_count: int,
        frame_step: int = 1,
    ) -> None:
        self._inputs = inputs
        self._detector = detector
        self._destinations = destinations
        self._options = options
        self._frame_step = frame_step
        self._redaction_detector = (
            RedactionDetector(detector)
            if destinations.blur_paths and isinstance(detector, Detector)
            else None
        )
        self._failed_sources: set[Source] = set()
        self._review_list = ReviewList()
        self._unwritten_labels: list[FrameResult] = []
        self._thread_count = thread_count
        # Parallelism across images scales better than within an image, so only spare threads share an image.
        has_only_images = all(source.media_type is MediaType.IMAGE for source in inputs.sources)
        self._threads_per_frame = max(1, thread_count // len(inputs.sources)) if has_only_images else 1
        writes_pixels = destinations.draw_paths or destinations.blur_paths or destinations.crop_prefixes
        self._tasks_per_thread = (
            PREFETCH_WITHOUT_PIXELS if has_only_images and not writes_pixels else PREFETCH_WITH_PIXELS
        )

    def process_sources(self) -> Generator[FrameResult | SourceError]:
        """Yield the results in input order. A source that fails yields its error, and the rest continue."""
        try:
            yield from self._generate_results()
            self._write_labels()
        except KeyboardInterrupt, GeneratorExit:
            # Saved frames need their labels, and a camera has no other end.
            if any(result.frame_index is not None for result in self._unwritten_labels):
                self._write_labels()
            raise

    def _generate_results(self) -> Generator[FrameResult | SourceError]:
        futures = submit_in_order(self._generate_tasks(), self._thread_count, self._tasks_per_thread)
        with closing(futures):
            for source, source_futures in groupby(futures, itemgetter(0)):
                task_results = (future.result() for _, future in source_futures)
                is_image = source.media_type is MediaType.IMAGE
                write_outputs = self._write_image_outputs if is_image else self._write_sequence_outputs
                try:
                    with closing(write_outputs(source, task_results)) as results:
                        yield from results
                except HaarError as error:
                    self._failed_sources.add(source)
                    yield SourceError(source, error)

    def report_review_list(self) -> None:
        """Log the redacted outputs that need a manual check, and write the review file if there is one."""
        self._review_list.log_outputs(has_detector=isinstance(self._detector, Detector))
        if self._destinations.review_path:
            self._review_list.write_records(self._destinations.review_path)

    # The producer thread

    def _generate_tasks(self) -> Iterator[tuple[Source, Callable[[], _TaskResult]]]:
        for source in self._inputs.sources:
            if source.media_type is MediaType.IMAGE:
                yield source, partial(self._process_image, source)
                continue
            try:
                step = 1 if source.media_type is MediaType.PAGES else self._frame_step
                is_copied = source in self._destinations.draw_paths
                for frame in skip_frames(source.read_frames(), step, merges_skipped=is_copied):
                    if source in self._failed_sources:
                        break
                    yield source, partial(self._process_frame, source, frame)
            except HaarError as error:
                yield source, partial(_raise_error, error)

    # Worker threads

    def _process_image(self, source: Source) -> _TaskResult:
        """Decode, detect, render and encode. An image needs no tracking, so its worker does all four."""
        result = self._process_frame(source, next(source.read_frames()))
        frame, candidates = result.frame, result.candidates
        if path := self._destinations.draw_paths.get(source):
            result.encoded_files[path] = encode_image(
                path, self._draw_boxes(frame, candidates.objects), DRAWN
            )
        if path := self._destinations.blur_paths.get(source):
            masked = self._mask_boxes(frame, candidates.masked)
            result.encoded_files[path] = encode_image(path, masked, BLURRED)
        return replace(result, frame=frame.copy_without_pixels())

    def _process_frame(self, source: Source, frame: Frame) -> _TaskResult:
        """Detect objects, and encode their crops and the frame that is saved with its labels."""
        crops = []
        try:
            if isinstance(self._detector, LabelledBoxes):
                candidates = self._detector.find_candidates(source, frame)
            elif self._redaction_detector:
                candidates = self._redaction_detector.find_candidates(frame, threads=self._threads_per_frame)
            else:
                candidates = RedactionCandidates(
                    self._detector.detect(frame, threads=self._threads_per_frame)
                )
            if self._destinations.crop_prefixes and len(candidates.objects):
                size, margin = self._options.crop_size, self._options.crop_margin
                crops = crop(frame.copy_unedited(), candidates.objects, size=size, margin=margin)
        except HaarError as error:
            raise HaarError(f"{source.name}: {error}") from error
        result = _TaskResult(frame, candidates)
        for rank, pixels in enumerate(crops, 1):
            path = self._destinations.get_crop_path(source, frame.index, rank)
            result.encoded_files[path] = encode_image(path, pixels, CROP)
        if frame_path := self._destinations.get_frame_path(source, frame.index):
            result.encoded_files[frame_path] = encode_image(frame_path, frame.get_original_pixels(), FRAME)
        return result

    # Any thread

    def _draw_boxes(self, frame: Frame, detections: Detections) -> Frame:
        frame = frame.copy_unedited()
        if len(detections):
            draw(frame, detections, labels=self._detector.labels)
        return frame

    def _mask_boxes(self, frame: Frame, detections: Detections) -> Frame:
        frame = frame.copy_unedited()
        if len(detections):
            frame.apply_edit(build_mask_edit(detections, self._options.mask))
        return frame

    # The caller's thread

    def _write_image_outputs(self, source: Source, results: Iterable[_TaskResult]) -> Generator[FrameResult]:
        blur_path = self._destinations.blur_paths.get(source)
        for result in results:
            result.write_files()
            if blur_path:
                masks = FrameMasks(result.frame, result.candidates.masked, [])
                self._review_list.add_frame(source.name, blur_path, masks)
            yield self._record_result(source, result.frame, result.candidates.objects)

    def _write_sequence_outputs(
        self, source: Source, results: Iterable[_TaskResult]
    ) -> Generator[FrameResult]:
        """Track, render and write the frames of a video, an animation or a multi-page document."""
        redaction_tracker, tracker = MaskTracker(), Tracker()
        draw_path = self._destinations.draw_paths.get(source)
        blur_path = self._destinations.blur_paths.get(source)
        writers: dict[str, Callable[[Frame], None]] = {}
        is_live = False

        def write_frame(path: str, output_type: OutputType, frame: Frame) -> None:
            if path not in writers:  # `Destinations.check_outputs` has applied the overwrite rule
                writers[path] = open_files.enter_context(
                    write_frames(path, output_type=output_type, overwrite=True)
                )
            writers[path](frame)

        def write_redacted_frames(tracked_frames: Iterable[FrameMasks]) -> None:
            for masks in tracked_frames:
                if blur_path:
                    write_frame(blur_path, BLURRED, self._mask_boxes(masks.frame, masks.boxes))
                    self._review_list.add_frame(source.name, blur_path, masks)

        def commit_outputs() -> None:
            with defer_signals() if is_live else nullcontext():
                write_redacted_frames(redaction_tracker.dequeue_frames(end=True))
                open_files.close()

        with ExitStack() as open_files:
            try:
                for result in results:
                    with defer_signals():  # `commit_outputs` needs a consistent tracker and writers
                        frame, detections = result.frame, result.candidates.objects
                        is_live = _is_live_stream(source, frame.source_frame_count)
                        if blur_path:
                            detections = redaction_tracker.enqueue_frame(frame, result.candidates)
                        elif frame.time is not None:
                            detections = tracker.update(detections, frame.time)
                        result.write_files()
                        if draw_path:
                            write_frame(draw_path, DRAWN, self._draw_boxes(frame, detections))
                        write_redacted_frames(redaction_tracker.dequeue_frames())
                        frame_result = self._record_result(source, frame, detections)
                    yield frame_result
                commit_outputs()
            except BaseException:
                if is_live:  # only an interrupt or an error ends a live stream, so commit its recording
                    commit_outputs()
                elif blur_path:
                    self._review_list.remove_output(blur_path)
                raise

    def _record_result(self, source: Source, frame: Frame, detections: Detections) -> FrameResult:
        time = None if frame.time is None else round(frame.time, TIME_DECIMALS)
        result = FrameResult(source, frame.index, time, frame.source_frame_count, frame.size, detections)
        if self._destinations.label_writer:
            self._unwritten_labels.append(result)
        return result

    @defer_signals()
    def _write_labels(self) -> None:
        results, self._unwritten_labels = self._unwritten_labels, []
        if (writer := self._destinations.label_writer) and results:
            directories = self._destinations.frame_directories
            images = [
                ImageDetections(
                    directories.get(source) or self._inputs.get_path(source), size, detections, frame_index
                )
                for source, frame_index, _, _, size, detections in results
            ]
            writer.write_labels(images, self._detector.labels)
            for source, count in Counter(result.source for result in results).items():
                if source in directories:
                    log.info(
                        "%s: saved %s in %s", source.name, format_count(count, "frame"), directories[source]
                    )


def _is_live_stream(source: Source, frame_count: int) -> bool:
    """Return whether `source` is a video that is not a file and declares no frame count."""
    return bool(source.fallback_name) and source.media_type is MediaType.VIDEO and not frame_count


def _raise_error(error: HaarError) -> _TaskResult:
    raise error
