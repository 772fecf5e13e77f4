"""The current labels. A change is visible only once it is in the file."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from haarcli.datasets import normalise_name, quote_text
from haarcli.errors import HaarError
from haarcli.labelling.label_file import LabelFile, LabelSet
from haarcli.labelling.labels import Edit, ImageLabels
from haarcli.media import read_image_size

MAX_CLASS_NAME_LENGTH = 200  # characters


@dataclass(frozen=True)
class Snapshot:
    labels: LabelSet
    revision: int  # increases with every change
    box_counts: Counter[str]  # of objects, by class


class LabelStore:
    """Applies each change to the file's latest content, so that no tab or process overwrites another's."""

    def __init__(self, file: LabelFile) -> None:
        self.file = file
        self.snapshot = Snapshot(LabelSet(), 0, Counter())
        self.listeners: list[Callable[[], None]] = []  # called after each change
        self._lock = threading.Lock()
        self.reload_if_changed()

    def reload_if_changed(self) -> Snapshot:
        """Return the snapshot, with any changes that another process saved."""
        if self.file.has_changed():
            with self._open_transaction():
                pass
        return self.snapshot

    def edit_image(self, path: str, edit: Edit) -> Edit:
        """Apply and save `edit`, and return its inverse. A class that does not exist is added."""
        with self._open_transaction() as current:
            old = current.images.get(path) or ImageLabels(read_image_size(path))
            classes, spellings = _merge_classes(current.classes, [box.label for box in edit.add])
            added = tuple(box._replace(label=spellings[box.label]) for box in edit.add)
            new = old.apply_edit(replace(edit, add=added))
            if new != old:
                images = {**current.images, path: new}
                if new.is_untouched:
                    del images[path]
                self._save_labels(current._replace(images=images, classes=classes))
            return new.compute_edit(old)

    def import_labels(self, source: str, images: Mapping[str, ImageLabels]) -> int:
        """Add the `images` of `source` that have no labels yet, and return their count.

        The source is recorded even if it has no labels, but that alone does not write the file.
        """
        with self._open_transaction() as current:
            new_images = {path: labels for path, labels in images.items() if path not in current.images}
            if source in current.imported_sources:
                return 0
            names = [box.label for labels in new_images.values() for box in labels.boxes]
            classes, spellings = _merge_classes(current.classes, names)
            new_images = {path: labels.rename_classes(spellings) for path, labels in new_images.items()}
            sources = (*current.imported_sources, source)
            update_labels = self._save_labels if new_images else self._publish_labels
            update_labels(LabelSet({**current.images, **new_images}, classes, sources))
            return len(new_images)

    def change_class(self, old_name: str | None, new_name: str | None) -> None:
        """Rename a class. Without `old_name` this adds one, and without `new_name` it removes one."""
        with self._open_transaction() as current:
            classes, images = current.classes, current.images
            others = [name for name in classes if name != old_name]
            if new_name is None:
                if any(box.label == old_name for labels in images.values() for box in labels.boxes):
                    raise HaarError(f"the class {quote_text(old_name)} has boxes; delete them first")
                classes = tuple(others)
            elif not 0 < len(new_name) <= MAX_CLASS_NAME_LENGTH:
                raise HaarError(f"a class name needs 1 to {MAX_CLASS_NAME_LENGTH} characters")
            elif normalise_name(new_name) in map(normalise_name, others):
                raise HaarError(f"the class {quote_text(new_name)} exists")
            elif old_name in classes:
                classes = tuple(new_name if name == old_name else name for name in classes)
                images = {path: item.rename_classes({old_name: new_name}) for path, item in images.items()}
            else:
                classes += (new_name,)
            self._save_labels(current._replace(images=images, classes=classes))

    @contextmanager
    def _open_transaction(self) -> Iterator[LabelSet]:
        with self._lock, self.file.acquire_lock():
            if self.file.has_changed():
                loaded = self.file.read_label_set()
                names = [box.label for labels in loaded.images.values() for box in labels.boxes]
                classes, spellings = _merge_classes(loaded.classes, names)
                images = {path: labels.rename_classes(spellings) for path, labels in loaded.images.items()}
                self._publish_labels(loaded._replace(images=images, classes=classes))
            yield self.snapshot.labels

    def _save_labels(self, labels: LabelSet) -> None:
        self.file.write_label_set(labels)
        self._publish_labels(labels)

    def _publish_labels(self, labels: LabelSet) -> None:
        old_images, box_counts = self.snapshot.labels.images, self.snapshot.box_counts.copy()
        for images, others, update in (
            (old_images, labels.images, box_counts.subtract),
            (labels.images, old_images, box_counts.update),
        ):
            changed = (item for path, item in images.items() if item is not others.get(path))
            update(box.label for item in changed for box in item.objects)
        self.snapshot = Snapshot(labels, self.snapshot.revision + 1, +box_counts)
        for listener in self.listeners:
            listener()


def _merge_classes(classes: tuple[str, ...], names: list[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return `classes` with the new `names`, and each name's spelling there. Training ignores case too."""
    by_key = {normalise_name(name): name for name in classes}
    spellings = {
        name: name and by_key.setdefault(normalise_name(name), name) for name in dict.fromkeys(names)
    }
    return tuple(by_key.values()), spellings
