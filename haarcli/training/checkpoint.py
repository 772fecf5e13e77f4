"""The state of every training in a job, saved beside the output after each stage so that it can resume."""

import glob
import hashlib
import io
import json
import logging
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from haarcli.errors import HaarError
from haarcli.filesystem import translate_os_errors, write_atomically
from haarcli.formatting import escape_control_characters
from haarcli.model import Model, View
from haarcli.model.io import encode_json_model, load_model
from haarcli.training.cascade_trainer import CascadeState

FORMAT_VERSION = 4
FINISHED = "finished"  # the name of the training that holds a class's final views
MODEL_PREFIX = "refined "  # of the arrays that hold whole refined models, in the order of their training
DIGEST_LENGTH = 12  # hexadecimal digits in a file name

type TrainingKey = tuple[str, int, str]  # the class, the index of its view, and the name of the training

log = logging.getLogger(__name__)


class CheckpointStore:
    """The file's name has a hash of `job_description`, so that no other job resumes or replaces it.

    Without an `output`, nothing is written.
    """

    def __init__(self, output: Path | None, job_description: str) -> None:
        self.path: Path | None = None
        self._states, self._models = dict[TrainingKey, CascadeState](), dict[str, np.ndarray]()
        if output is not None:
            digest = hashlib.sha256(job_description.encode()).hexdigest()[:DIGEST_LENGTH]
            self.path = output.with_name(f"{output.name}.{digest}.checkpoint")
            if self.path.exists():
                self._states, self._models = read_checkpoint(self.path)
                log.info("Resuming from %s", self.path)
            else:
                for path in output.parent.glob(f"{glob.escape(output.name)}.*.checkpoint"):
                    log.warning(
                        "%s: is for other options or data; it is kept, and training starts afresh", path
                    )
        self._encoded_views = {key: _encode_views(state.view) for key, state in self._states.items()}

    def get_state(self, key: TrainingKey) -> CascadeState | None:
        return self._states.get(key)

    def save_state(self, key: TrainingKey, state: CascadeState) -> None:
        if self.path is None:
            return
        self._states[key], self._encoded_views[key] = state, _encode_views(state.view)
        write_atomically(self.path, self._encode_archive())

    def get_model(self, name: str) -> Model | None:
        """Return the refined model of the training `name`, if that is finished."""
        return load_model(self._models[name].tobytes()) if name in self._models else None

    def save_model(self, name: str, views: Sequence[View], *, replaces: str = "") -> None:
        if self.path is not None:
            self._models.pop(replaces, None)
            self._models[name] = _encode_views(*views)
            write_atomically(self.path, self._encode_archive())

    def _encode_archive(self) -> bytes:
        rows, arrays = (
            [],
            dict[str, Any]({MODEL_PREFIX + name: model for name, model in self._models.items()}),
        )
        for index, (key, state) in enumerate(self._states.items()):
            counters = (
                state.stage_count,
                state.acceptance_rate,
                state.stop_reason,
                state.next_image,
                state.plateau_count,
            )
            rows.append([*key, *counters])
            arrays[f"model{index}"] = self._encoded_views[key]
            if state.negatives is not None:
                arrays[f"negatives{index}"] = state.negatives
        content = io.BytesIO()
        np.savez(content, progress=[FORMAT_VERSION], runs=json.dumps(rows), **arrays)
        return content.getvalue()

    def save_finished_views(self, label: str, views: Sequence[View]) -> None:
        for index, view in enumerate(views):
            self.save_state((label, index, FINISHED), CascadeState(view, stop_reason=FINISHED))

    def remove_file(self) -> None:
        if self.path:
            with translate_os_errors(self.path):
                self.path.unlink(missing_ok=True)

    @contextmanager
    def explain_interruption(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self.path and self.path.exists():
                log.warning(
                    "Interrupted. `haar convert` makes a model of the finished stages; or run the same "
                    "command "
                    "again to resume from %s",
                    self.path,
                )
            elif self.path:
                log.warning("Interrupted before the first stage was finished; nothing was saved.")
            raise


def _encode_views(*views: View) -> np.ndarray:
    return np.frombuffer(encode_json_model(Model(views)), np.uint8)


def read_checkpoint(path: Path) -> tuple[dict[TrainingKey, CascadeState], dict[str, np.ndarray]]:
    """Return the cascades and the encoded refined models in a checkpoint of any released version."""
    with translate_os_errors(path), path.open("rb") as file:
        try:
            archive = np.load(file)
            if (version := archive["progress"][0]) <= FORMAT_VERSION:
                names = [name for name in archive if name.startswith(MODEL_PREFIX)]
                models = {name.removeprefix(MODEL_PREFIX): archive[name] for name in names}
                return _read_version_1(archive) if version == 1 else _read_trainings(archive), models
        except (
            AttributeError,
            ValueError,
            LookupError,
            TypeError,
            EOFError,
            NotImplementedError,
            zipfile.BadZipFile,
        ) as error:
            raise HaarError(f"{path}: this checkpoint is damaged; delete it to start afresh") from error
    raise HaarError(f"{path}: this checkpoint is from a newer release; upgrade, or delete it to start afresh")


def _read_version_1(archive: Any) -> dict[TrainingKey, CascadeState]:
    _, stage_count, next_image = archive["progress"].tolist()
    view, plateau_count = load_model(archive["model"].tobytes()).view, int(archive.get("stalls", 0))
    state = CascadeState(
        view, stage_count, float(archive["acceptance"]), "", next_image, plateau_count, archive["negatives"]
    )
    return {(view.label, 0, "fold 1"): state}


def _read_trainings(archive: Any) -> dict[TrainingKey, CascadeState]:
    """Rows of version 2 lack the last two counters."""
    states = {}
    for index, row in enumerate(json.loads(archive["runs"].item())):
        label, view_index, name, stage_count, acceptance_rate, stop_reason, next_image, plateau_count = [
            *row,
            0,
            0,
        ][:8]
        states[str(label), int(view_index), str(name)] = CascadeState(
            load_model(archive[f"model{index}"].tobytes()).view,
            int(stage_count),
            float(acceptance_rate),
            str(stop_reason),
            int(next_image),
            int(plateau_count),
            archive.get(f"negatives{index}"),
        )
    if not states:
        raise ValueError("no trainings")
    return states


def load_checkpoint_model(path: Path) -> Model:
    """Return a checkpoint's last refined model, or else each of its views from its longest training."""
    states, models = read_checkpoint(path)
    if models:
        name, content = models.popitem()
        if name != FINISHED:
            log.warning("%s: the model is partly trained, and its threshold is not calibrated", path)
        return load_model(content.tobytes())
    ranked_keys = sorted(states, key=lambda key: (key[2] == FINISHED, states[key].weak_classifier_count))
    best_keys = sorted({key[:2]: key for key in ranked_keys}.values())
    for label in dict.fromkeys(label for label, _, name in best_keys if name != FINISHED):
        message = "%s: %s is partly trained, and its threshold is not calibrated"
        log.warning(message, path, escape_control_characters(label))
    return Model(tuple(states[key].view for key in best_keys))
