"""The background training of drafts as the labels change, and of the final model on request."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from haarcli.errors import HaarError
from haarcli.labelling import jobs
from haarcli.labelling.labels import ImageLabels
from haarcli.labelling.store import LabelStore, Snapshot
from haarcli.labelling.worker import CallCancelledError, WorkerProcess

QUICK_EFFORT, THOROUGH_EFFORT = 0.0, 1.0
# A thorough draft is worth its delay only if the last draft had this many boxes, and they have grown less.
FEW_BOXES, MAX_GROWTH = 20, 1.5
# Seconds without an edit before a draft starts, so that a burst of edits causes one training.
QUIET_PERIODS = {QUICK_EFFORT: 0.15, THOROUGH_EFFORT: 0.6}

type TrainDraft = Callable[[Mapping[str, ImageLabels], str, float], bytes]


@dataclass(frozen=True, eq=False)
class Draft:
    pickled_model: bytes
    snapshot: Snapshot  # that it was trained on
    effort: float


class FinalTraining(NamedTuple):
    state: Literal["none", "running", "saved", "failed"] = "none"
    message: str = ""  # the report, or the error
    revision: int = 0  # of the labels


def choose_effort(snapshot: Snapshot, draft: Draft | None) -> float | None:
    """Return the effort of the next draft, or None if `draft` is the best for `snapshot`."""
    if not snapshot.box_counts:
        return None
    if draft is None or snapshot.box_counts.keys() != draft.snapshot.box_counts.keys():
        return QUICK_EFFORT
    if snapshot.labels.images == draft.snapshot.labels.images:
        return THOROUGH_EFFORT if draft.effort < THOROUGH_EFFORT else None
    trained_count = draft.snapshot.box_counts.total()
    is_urgent = trained_count < FEW_BOXES or snapshot.box_counts.total() >= MAX_GROWTH * trained_count
    return QUICK_EFFORT if is_urgent else THOROUGH_EFFORT


class Learner:
    """Runs one training at a time. A long one has its own process, which is killed when it is obsolete.

    Attributes:
        draft: The latest draft, or None.
        activity: What is running: "starting", "drafting", "refining", "saving" or "idle".
        error: Why the last draft failed, or "".
    """

    def __init__(
        self,
        store: LabelStore,
        model_path: Path,
        on_draft: Callable[[Draft | None], None],
        train_draft: TrainDraft = jobs.train_pickled_draft,
    ) -> None:
        self._store, self._model_path = store, model_path
        self._on_draft, self._train_draft = on_draft, train_draft
        self.draft: Draft | None = None
        self.activity, self.error, self.final = "starting", "", FinalTraining()
        self._quick_worker, self._long_worker = WorkerProcess(), WorkerProcess()
        self._condition = threading.Condition()
        self._change_time, self._failed_revision, self._is_closed = 0.0, -1, False
        store.listeners.append(self._handle_change)

    @property
    def is_up_to_date(self) -> bool:
        """Whether no training is running or due."""
        return self.activity == "idle" and self.final.state != "running" and self._choose_effort() is None

    def start(self) -> None:
        threading.Thread(target=self._run_trainings, name="haar learner", daemon=True).start()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._quick_worker.close()
        self._long_worker.close()

    def request_final_training(self) -> None:
        if not self._store.snapshot.box_counts:
            raise HaarError("there is no box to learn from; draw one first")
        with self._condition:
            self.final = FinalTraining("running")
            self._cancel_obsolete_draft()
            self._condition.notify()

    def _handle_change(self) -> None:
        with self._condition:
            self._change_time = time.monotonic()
            self._cancel_obsolete_draft()
            self._condition.notify()

    def _choose_effort(self) -> float | None:
        snapshot = self._store.snapshot
        return None if snapshot.revision == self._failed_revision else choose_effort(snapshot, self.draft)

    def _is_thorough_draft_obsolete(self) -> bool:
        return self.final.state == "running" or self._choose_effort() != THOROUGH_EFFORT

    def _cancel_obsolete_draft(self) -> None:
        if self.activity == "refining" and self._is_thorough_draft_obsolete():
            self._long_worker.cancel_call()

    def _run_trainings(self) -> None:
        if not self._store.snapshot.box_counts:
            with suppress(HaarError, CallCancelledError):  # the first draft reports a lasting failure
                self._quick_worker.call_function(jobs.warm_up_training)
        while training := self._wait_for_training():
            with suppress(CallCancelledError):
                training()

    def _wait_for_training(self) -> Callable[[], None] | None:
        """Set `activity`, and return the function that trains. Return None once closed."""
        with self._condition:
            while not self._is_closed:
                if self.final.state == "running":
                    self.activity = "saving"
                    return self._run_final_training
                if not self._store.snapshot.box_counts and (self.draft or self.error):
                    self._set_draft(None)
                self.activity, timeout = "idle", None
                if (effort := self._choose_effort()) is not None:
                    timeout = self._change_time + QUIET_PERIODS[effort] - time.monotonic()
                    if timeout <= 0:
                        self.activity = "drafting" if effort == QUICK_EFFORT else "refining"
                        return lambda: self._run_draft_training(effort)
                self._condition.wait(timeout)
        return None

    def _run_draft_training(self, effort: float) -> None:
        snapshot, is_quick = self._store.snapshot, effort == QUICK_EFFORT
        try:
            pickled_model = (self._quick_worker if is_quick else self._long_worker).call_function(
                self._train_draft,
                snapshot.labels.images,
                str(self._store.file.path),
                effort,
                is_obsolete=lambda: not is_quick and self._is_thorough_draft_obsolete(),
            )
        except HaarError as error:
            self.error, self._failed_revision = str(error), snapshot.revision
        else:
            self._set_draft(Draft(pickled_model, snapshot, effort))

    def _set_draft(self, draft: Draft | None) -> None:
        self._on_draft(draft)
        self.draft, self.error = draft, ""

    def _run_final_training(self) -> None:
        revision = self._store.snapshot.revision
        try:
            report = self._long_worker.call_function(
                jobs.train_final_model, self._store.file.path, self._model_path
            )
        except HaarError as error:
            self.final = FinalTraining("failed", str(error), revision)
        else:
            self.final = FinalTraining("saved", report, revision)
