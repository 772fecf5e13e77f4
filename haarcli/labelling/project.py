"""Everything that the page can do, independent of HTTP. Images are addressed by index."""

import logging
import os
import pickle
import re
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import cv2

from haarcli.datasets import DEFAULT_CLASS, get_frame_root
from haarcli.errors import HaarError
from haarcli.filesystem import PathLike, find_common_directory, get_relative_path
from haarcli.formatting import format_count
from haarcli.labelling.jobs import Suggestion
from haarcli.labelling.label_file import LabelFile
from haarcli.labelling.labels import Edit
from haarcli.labelling.learner import Learner
from haarcli.labelling.quality import HISTORY_LENGTH, compare_suggestions, summarise_outcomes
from haarcli.labelling.selection import choose_image, filter_open_suggestions, spread_paths
from haarcli.labelling.sources import read_source
from haarcli.labelling.store import LabelStore
from haarcli.labelling.suggester import Suggester
from haarcli.media import read_image, read_image_size, resize_image
from haarcli.model.io import check_model_output, load_model
lazy from haarcli.model import Model

SUGGESTION_TIMEOUT = 0.04  # seconds that a request waits for a scan; after it, the page asks again
EXPLORATION_PERIOD = 3  # one choice in this many ignores the model, which cannot rank what it never detects
MAX_DISPLAY_SIDE = 8192  # pixels
DISPLAY_QUALITY = 93  # of JPEG

log = logging.getLogger(__name__)


class LabellingProject:
    """A set of images, their labels file and their model. As a context manager, it trains in the background.

    Args:
        sources: Directories, images, videos and label files.
        output: The COCO file that stores the labels.
        model: A `.json` model is where the final model is saved. If it exists, or is any other model, it
            gives the first suggestions.
    """

    def __init__(self, sources: Sequence[PathLike], output: PathLike, model: PathLike | None = None) -> None:
        file = LabelFile(output)
        self.label_path = file.path
        self.model_path, initial_model = _resolve_model(model, file.path)
        self._initial_classes = initial_model.labels if initial_model else ()
        self._store = LabelStore(file)
        self.paths = self._read_sources(sources)
        self._spread_paths = spread_paths(self.paths)
        self._offer_counts: Counter[str] = Counter()
        self._completions: dict[str, tuple[Suggestion, ...]] = {}  # in the order of completion
        self._lock = threading.Lock()  # of those two
        pickled_model = pickle.dumps(initial_model) if initial_model else None
        self._suggester = Suggester(self._store, self._spread_paths, pickled_model)
        self._learner = Learner(self._store, self.model_path, self._suggester.set_draft)

    def __enter__(self) -> Self:
        self._learner.start()
        self._suggester.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._learner.close()
        self._suggester.close()

    def list_names(self) -> list[str]:
        """Return each image's path, relative to their common directory."""
        root = self._store.file.image_root
        prefix = os.path.join(root, "")
        return [
            path.removeprefix(prefix) if path.startswith(prefix) else get_relative_path(path, "")
            for path in self.paths
        ]

    def list_progress(self) -> list[tuple[int, int, bool]]:
        """Return the index, box count and completeness of each touched image."""
        images = self._store.snapshot.labels.images
        return [
            (index, len(labels.boxes), labels.is_complete)
            for index, path in enumerate(self.paths)
            if (labels := images.get(path))
        ]

    def get_status(self) -> dict[str, Any]:
        snapshot, learner = self._store.reload_if_changed(), self._learner
        images, draft = snapshot.labels.images, learner.draft
        classes = dict.fromkeys((*snapshot.labels.classes, *self._initial_classes) or (DEFAULT_CLASS,))
        with self._lock:
            completions = list(self._completions.items())[-HISTORY_LENGTH:]
        outcomes = [
            compare_suggestions(suggestions, images[path])
            for path, suggestions in completions
            if path in images and images[path].is_complete
        ]
        return {
            "revision": snapshot.revision,
            "classes": [{"name": name, "box_count": snapshot.box_counts[name]} for name in classes],
            "complete_count": sum(labels.is_complete for labels in images.values()),
            "activity": learner.activity,
            "is_up_to_date": learner.is_up_to_date and not self._suggester.is_scanning,
            "error": learner.error,
            "model_version": self._suggester.models.version,
            "has_model": bool(self._suggester.models.pickled_models),
            "trained_box_count": draft.snapshot.box_counts.total() if draft else 0,
            "quality": summarise_outcomes(outcomes),
            "final": learner.final._asdict(),
        }

    def describe_image(self, index: int, timeout: float = SUGGESTION_TIMEOUT) -> dict[str, Any]:
        """Return the labels and the open suggestions. Those are from an earlier model if `is_pending`."""
        path = self.paths[index]
        result, is_current = self._suggester.request_result(path, timeout)
        snapshot = self._store.reload_if_changed()
        labels = snapshot.labels.images.get(path)
        width, height = labels.size if labels else read_image_size(path)
        classes = {*snapshot.labels.classes, *self._initial_classes}  # the draft may have a renamed class
        return {
            "index": index,
            "revision": snapshot.revision,
            "model_version": result.version,
            "width": width,
            "height": height,
            "boxes": [box._asdict() for box in labels.boxes] if labels else [],
            "rejected_count": len(labels.rejected) if labels else 0,
            "is_complete": bool(labels and labels.is_complete),
            "suggestions": [
                box._asdict() | {"margin": margin}
                for box, margin in filter_open_suggestions(result.suggestions, labels)
                if box.label in classes
            ],
            "is_pending": not is_current,
            "error": result.error,
        }

    def encode_image(self, index: int) -> bytes:
        """Return a JPEG of the pixels that training sees. Browsers lack HEIC, and need no orientation."""
        path = self.paths[index]
        if labels := self._store.snapshot.labels.images.get(path):  # `load` checks the size
            pixels = labels.convert_to_labelled_image(path, str(self.label_path)).load(colour=True)
        else:
            pixels = read_image(path)
        if (scale := MAX_DISPLAY_SIDE / max(pixels.shape)) < 1:
            width, height = (max(round(side * scale), 1) for side in pixels.shape[1::-1])
            pixels = resize_image(pixels, (width, height))
        return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, DISPLAY_QUALITY])[1].tobytes()

    def edit_image(self, index: int, edit: Edit) -> Edit:
        """Apply and save `edit`, and return the edit that undoes it."""
        path = self.paths[index]
        inverse = self._store.edit_image(path, edit)
        if edit.is_complete and (suggestions := self._suggester.held_out.get(path)) is not None:
            with self._lock:
                self._completions[path] = tuple(suggestions)
        return inverse

    def change_class(self, old_name: str | None, new_name: str | None) -> None:
        """See `LabelStore.change_class`."""
        self._store.change_class(old_name, new_name)
        self._initial_classes = tuple(name for name in self._initial_classes if name != old_name)
        if old_name and new_name:
            with self._lock:  # their suggestions have the old name
                self._completions.clear()
                self._suggester.held_out.clear()

    def choose_next_image(self, current_index: int | None) -> int | None:
        """Return the most useful incomplete image, or None if there is no other. Skipped ones go last."""
        snapshot = self._store.snapshot
        images, current_path = (
            snapshot.labels.images,
            None if current_index is None else self.paths[current_index],
        )
        with self._lock:
            ranks = {
                path: (self._offer_counts[path], path in images)
                for path in self._spread_paths
                if path != current_path and not (path in images and images[path].is_complete)
            }
            if not ranks:
                return None
            best_rank = min(ranks.values())
            candidates = [path for path, rank in ranks.items() if rank == best_rank]
            path, results = candidates[0], self._suggester.results
            scanned = [candidate for candidate in candidates if candidate in results]
            if scanned and self._offer_counts.total() % EXPLORATION_PERIOD:
                suggestions = {candidate: results[candidate].suggestions for candidate in scanned}
                path = choose_image(scanned, suggestions, snapshot.box_counts)
            self._offer_counts[path] += 1
        return self.paths.index(path)

    def start_final_training(self) -> None:
        """Train as `haar train` does, in the background. `get_status` reports the result."""
        self._learner.request_final_training()

    def _read_sources(self, sources: Sequence[PathLike]) -> list[str]:
        """Return the images of `sources` and of the labels file, and import the sources' labels."""
        saved, frame_directory = self._store.snapshot.labels, Path(get_frame_root(str(self.label_path)))
        by_source = {}
        for source in sources:
            real_path = os.path.realpath(source)
            if not (saved.images and _is_same_path(source, self.label_path)):
                is_imported = real_path in saved.imported_sources
                by_source[source] = read_source(source, frame_directory, is_imported=is_imported)
        listed = (path for images in by_source.values() for path in images.paths)
        paths = list(dict.fromkeys([*listed, *saved.images]))
        if not paths:
            raise HaarError("no image was given")
        if root := find_common_directory({os.path.dirname(path) for path in paths}):
            self._store.file.image_root = root
        for source, images in by_source.items():
            if not (images.labels or os.path.isdir(source)):
                continue
            if count := self._store.import_labels(os.path.realpath(source), images.labels):
                log.info(
                    "%s: copied the labels of %s to %s", source, format_count(count, "image"), self.label_path
                )
        return paths


def _resolve_model(model: PathLike | None, label_path: Path) -> tuple[Path, Model | None]:
    """Return where the final model is saved, and the model that gives the first suggestions."""
    is_output = model is not None and re.search(r"\.json(\.gz)?$", os.fspath(model), re.IGNORECASE)
    path = Path(model) if model and is_output else label_path.with_suffix(".model.json")
    if _is_same_path(path, label_path):
        raise HaarError(f"{path}: is both the labels file and the model; choose another name for one")
    saved_model = load_model(path) if path.is_file() and path.stat().st_size else None
    check_model_output(path)
    return path, saved_model if model is None or is_output else load_model(model)


def _is_same_path(first: PathLike, second: PathLike) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
