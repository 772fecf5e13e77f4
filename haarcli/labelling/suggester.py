"""Running the current models in the background: on requested images, then on candidates for the next."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from haarcli.errors import HaarError
from haarcli.labelling import jobs
from haarcli.labelling.jobs import Suggestion
from haarcli.labelling.learner import Draft
from haarcli.labelling.store import LabelStore
from haarcli.labelling.worker import CallCancelledError, WorkerProcess

# The limits of the scan for the next image, for each draft. It competes with training for the cores.
MAX_CANDIDATE_COUNT = 200
MAX_SCAN_TIME = 3.0  # seconds
MAX_REQUEST_COUNT = 8  # pending; an older request is for an image that the user has left
INITIAL_MODEL_BOX_COUNT = 50  # a draft from this many boxes replaces the initial model


@dataclass(frozen=True, eq=False)
class ModelSet:
    version: int = 0
    pickled_models: tuple[bytes, ...] = ()
    trained_paths: frozenset[str] = frozenset()


class ScanResult(NamedTuple):
    version: int  # of the `ModelSet`
    suggestions: Sequence[Suggestion]
    error: str = ""


class Suggester:
    """Caches the suggestions for each image.

    Attributes:
        results: The latest result for each scanned path.
        held_out: For each path, the latest suggestions that were made before the image had labels.
    """

    def __init__(
        self, store: LabelStore, candidate_paths: Sequence[str], initial_model: bytes | None
    ) -> None:
        """`candidate_paths` are scanned in their order. `initial_model` is a pickled `Model`."""
        self._store, self._candidate_paths = store, candidate_paths
        self._initial_models: tuple[bytes, ...] = (initial_model,) if initial_model else ()
        self.models = ModelSet(0, self._initial_models)
        self.results: dict[str, ScanResult] = {}
        self.held_out: dict[str, Sequence[Suggestion]] = {}
        self._requested_paths: deque[str] = deque(maxlen=MAX_REQUEST_COUNT)
        self._pending_paths: deque[str] = deque()
        self._scan_time, self._is_closed = 0.0, False
        self._worker, self._condition = WorkerProcess(), threading.Condition()
        self._schedule_scan()

    @property
    def is_scanning(self) -> bool:
        return bool(self._pending_paths)

    def start(self) -> None:
        threading.Thread(target=self._run_scans, name="haar suggester", daemon=True).start()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._worker.close()

    def set_draft(self, draft: Draft | None) -> None:
        pickled_models, paths = self._initial_models, frozenset[str]()
        if draft:
            keeps_initial_model = draft.snapshot.box_counts.total() < INITIAL_MODEL_BOX_COUNT
            pickled_models = (*pickled_models * keeps_initial_model, draft.pickled_model)
            paths = frozenset(draft.snapshot.labels.images)
        with self._condition:
            self.models = ModelSet(self.models.version + 1, pickled_models, paths)
            self._schedule_scan()
            self._condition.notify_all()

    def request_result(self, path: str, timeout: float) -> tuple[ScanResult, bool]:
        """Return the latest result within `timeout` seconds, and whether it is from the current models."""
        with self._condition:
            if not self.models.pickled_models:
                return ScanResult(self.models.version, ()), True
            if not self._is_current(path) and path not in self._requested_paths:
                self._requested_paths.append(path)
                self._condition.notify_all()
            is_current = self._condition.wait_for(lambda: self._is_current(path), timeout)
            return self.results.get(path, ScanResult(-1, ())), is_current

    def _is_current(self, path: str) -> bool:
        return path in self.results and self.results[path].version == self.models.version

    def _schedule_scan(self) -> None:
        """Images with the oldest results come first, so that time-limited scans cover all in turn."""
        self._pending_paths.clear()
        self._scan_time = 0
        if self.models.pickled_models:
            labelled = self._store.snapshot.labels.images
            paths = [path for path in self._candidate_paths if path not in labelled][:MAX_CANDIDATE_COUNT]
            paths.sort(key=lambda path: self.results[path].version if path in self.results else -1)
            self._pending_paths.extend(paths)

    def _run_scans(self) -> None:
        with suppress(CallCancelledError):
            with suppress(HaarError):  # the first scan reports a lasting failure
                self._worker.call_function(jobs.warm_up_detection)
            while path := self._wait_for_path():
                self._scan_image(path)

    def _wait_for_path(self) -> str | None:
        """Return None once closed. A path stays in its queue until its result is current."""
        with self._condition:
            while not self._is_closed:
                if self._scan_time > MAX_SCAN_TIME:
                    self._pending_paths.clear()
                while self._requested_paths and self._is_current(self._requested_paths[-1]):
                    self._requested_paths.pop()
                while self._pending_paths and self._is_current(self._pending_paths[0]):
                    self._pending_paths.popleft()
                if self._requested_paths or self._pending_paths:
                    return self._requested_paths[-1] if self._requested_paths else self._pending_paths[0]
                self._condition.wait()
        return None

    def _scan_image(self, path: str) -> None:
        models, start_time = self.models, time.monotonic()
        try:
            suggestions = self._worker.call_function(jobs.detect_suggestions, models.pickled_models, path)
            result = ScanResult(models.version, suggestions)
        except HaarError as error:
            result = ScanResult(models.version, (), str(error))
        is_held_out = path not in models.trained_paths and path not in self._store.snapshot.labels.images
        with self._condition:
            self.results[path] = result
            if is_held_out and not result.error:
                self.held_out[path] = result.suggestions
            self._scan_time += time.monotonic() - start_time
            self._condition.notify_all()
