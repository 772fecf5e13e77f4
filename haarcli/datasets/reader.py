"""Reading labelled images or background images from a file or a directory."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from haarcli.datasets.common.annotations import ImageRecord, LabelledImage
from haarcli.datasets.common.layout import (
    find_label_files,
    find_sibling_image_directories,
    find_sibling_label_directories,
    is_image_or_label_directory,
)
from haarcli.datasets.common.parsing import quote_text, read_prefix
from haarcli.datasets.common.paths import get_parent, is_image, list_children
from haarcli.datasets.common.splits import Split, check_single_split, choose_split, select_split
from haarcli.datasets.discovery import (
    check_no_unread_labels,
    find_external_label_files,
    find_reader,
    read_per_image_files,
)
from haarcli.datasets.filtering import ClassSelection, LabelFilter, build_labelled_images, parse_class_names
from haarcli.datasets.formats import unsupported, voc
from haarcli.datasets.formats.coco import read_coco
from haarcli.datasets.formats.csv_table import read_table
from haarcli.datasets.formats.dota import is_dota_file, read_dota
from haarcli.datasets.formats.image_list import find_split_lists, read_image_list
from haarcli.datasets.formats.vec import read_vec
from haarcli.datasets.formats.yolo import read_yolo
from haarcli.datasets.formats.yolo_config import CONFIG_SUFFIXES, YoloConfig, is_yolo_config, read_yolo_config
from haarcli.errors import HaarError
from haarcli.filesystem import PathLike, translate_os_errors
from haarcli.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files, list_images

DEFAULT_FILE_NAMES = ("truth.csv", "info.dat")  # preferred to any other label file in a directory
# For a file of no recognised format, these readers report what it lacks.
FALLBACK_READERS = {".json": read_coco, ".csv": read_table, ".tsv": read_table}
SNIFFED_FILE_COUNT = 20  # per-image text files inspected to identify the format; each costs a read
MAX_FILES_SHOWN = 5  # names in an error message; keeps it to a single line

log = logging.getLogger(__name__)


def read_labels(
    source: PathLike,
    *,
    label: LabelFilter = None,
    several: bool = False,
    split: Split = "train",
    crops: bool = True,
    size: tuple[int, int] | None = None,
) -> list[LabelledImage]:
    """Return a list with a `LabelledImage` for each image of a data set, in any label format.

    Args:
        source: A label file or a directory.
        label: The class to keep. With `several`, it may be a list, and by default all are kept.
        several: Whether more than one class may be returned.
        split: "train" or "val", if the data set defines splits.
        crops: Whether images without labels are crops of the object. Otherwise they are an error.
        size: The (width, height) of the samples in a `.vec` file.

    Example:
        >>> from haarcli.datasets import read_labels
        >>> read_labels("labelled")[0].boxes.shape
        (1, 5)
    """
    path, selection = Path(source), ClassSelection(parse_class_names(label), several)
    if len(selection.names) > 1 and not several:
        names = ", ".join(map(quote_text, selection.names))
        raise HaarError(
            f"--label names {len(selection.names)} classes ({names}), but only one can be used here"
        )
    if split not in ("train", "val"):
        raise HaarError(f"split must be 'train' or 'val', not {quote_text(split)}")
    reader = _DatasetReader(selection, split, size)
    with translate_os_errors(path):
        path.stat()
        images = reader.read_directory(path) if path.is_dir() else reader.read_file(path)
    if not images:
        _reject_empty_source(path)
    if not crops and images[0].boxes is None:
        raise HaarError(f"{path}: has no boxes; give images labelled as {unsupported.SUPPORTED_FORMATS}")
    return images


def read_backgrounds(
    source: PathLike,
    *,
    may_contain_objects: bool = False,
    label: LabelFilter = None,
    accepts_video: bool = False,
) -> list[Path]:
    """Return a list of the paths of background images.

    Args:
        source: A directory, a list of images or a single image file.
        may_contain_objects: Whether to omit the warning for a directory that has labelled objects.
        label: The classes that this warning is for. The default is all.
        accepts_video: Whether `source` may be a video, or a directory with videos. Their paths are returned
            too, for `haarcli.media.sample_distinct_frames`.

    Example:
        >>> from haarcli.datasets import read_backgrounds
        >>> read_backgrounds("backgrounds")[0].suffix
        '.png'
    """
    path, suffixes = Path(source), IMAGE_SUFFIXES | VIDEO_SUFFIXES if accepts_video else IMAGE_SUFFIXES
    with translate_os_errors(path):
        path.stat()
        if path.is_dir():
            paths = list_files(path, suffixes)
        else:
            paths = [path] if path.suffix.lower() in suffixes else _read_background_list(path)
    if not paths:
        _reject_empty_source(path)
    if path.is_dir() and not may_contain_objects:
        with suppress(HaarError):
            images = read_labels(path, several=True)
            if names := parse_class_names(label):
                images = [image.only(name) for image in images for name in names]
            if any(image.labels for image in images):
                log.warning("%s: has labelled objects, and they too will be used as background", path)
    return paths


@dataclass(frozen=True)
class _DatasetReader:
    """The options of `read_labels`, and a method for each type of source."""

    selection: ClassSelection
    split: Split
    sample_size: tuple[int, int] | None

    def read_file(self, path: Path) -> list[LabelledImage]:
        unsupported.reject_video(path)
        suffix = path.suffix.lower()
        if suffix == ".vec":
            samples = enumerate(read_vec(path, self.sample_size), 1)
            return [LabelledImage(path, f"{path}, sample {n}", pixels=pixels) for n, pixels in samples]
        if is_image(path):
            return self._read_per_image_labels(path, [path]) or _make_crops([path])
        if suffix in CONFIG_SUFFIXES and not unsupported.is_model_or_results(path):
            return self._read_yolo_dataset(read_yolo_config(path))
        if root := voc.find_dataset_root(path):
            return self._build_images(path, voc.read_image_set(path, root))
        if reader := find_reader(path):
            records = select_split(path, reader(path), self.split)
            return self._build_images(path, records, may_overhang=reader is read_table)
        if records := read_per_image_files([path]):
            return self._build_images(path, records)
        _reject_unsupported_file(path)
        if reader := FALLBACK_READERS.get(suffix):
            return self._build_images(path, reader(path))
        paths = read_image_list(path)
        return self._read_per_image_labels(path, paths) or _make_crops(paths)

    def read_directory(self, directory: Path, config: YoloConfig | None = None) -> list[LabelledImage]:
        """Try a default label file, a YOLO config, VOC image sets and split lists; then search for files."""
        children = list_children(directory)
        if default_files := [path for path in children if path.name.lower() in DEFAULT_FILE_NAMES]:
            return self.read_file(_get_single_file(directory, default_files))
        if config is None:
            candidates = map(read_yolo_config, filter(is_yolo_config, children))
            if config_files := [candidate.file for candidate in candidates if candidate.splits]:
                return self.read_file(_get_single_file(directory, config_files))
        roots = [directory, get_parent(directory)] if is_image_or_label_directory(directory) else [directory]
        for root in roots:
            if (image_sets := voc.find_image_sets(root)) and voc.index_annotation_files(root):
                return self.read_file(image_sets[choose_split(root, image_sets, self.split)])
        if split_lists := find_split_lists(directory):
            split_paths = read_image_list(split_lists[choose_split(directory, split_lists, self.split)])
            if images := self._read_per_image_labels(directory, split_paths, config):
                return images
        else:
            split_paths = self._list_parent_split(directory)
        return self._search_directory(directory, config, split_paths)

    def _search_directory(
        self, directory: Path, config: YoloConfig | None, split_paths: list[Path]
    ) -> list[LabelledImage]:
        """Read the labels in or near `directory`, or else crops. Non-empty `split_paths` limit the images."""
        files = list_files(directory, IMAGE_SUFFIXES | unsupported.LABEL_SUFFIXES | {".vec"})
        paths = [path for path in files if is_image(path)]
        label_files = [path for path in files if path.suffix.lower() in unsupported.LABEL_SUFFIXES]
        haar_outputs = set(filter(unsupported.is_model_or_results, label_files))
        label_files = [path for path in label_files if path not in haar_outputs]
        if multi_image_files := list(filter(find_reader, label_files)):
            return _filter_by_path(
                self.read_file(_get_single_file(directory, multi_image_files)), split_paths
            )
        if not paths and (vec_files := [path for path in files if path.suffix.lower() == ".vec"]):
            return self.read_file(_get_single_file(directory, vec_files))
        if not paths and (siblings := find_sibling_image_directories(directory)):
            paths = list_images(siblings[0])
        paths = split_paths or paths
        if not split_paths:
            check_single_split(directory, paths or label_files)
        siblings = find_sibling_label_directories(directory)
        sibling_files = list_files(siblings[0], unsupported.LABEL_SUFFIXES) if siblings else []
        if records := read_per_image_files(label_files, paths) or read_per_image_files(sibling_files, paths):
            if not split_paths:
                check_single_split(directory, [Path(record.origin) for record in records])
            return _filter_by_path(self._build_images(directory, records), split_paths)
        images = self._read_per_image_labels(directory, paths, config)
        if images := images or self._read_external_labels(directory, paths):
            return images
        check_no_unread_labels(directory, paths, [*label_files, *sibling_files, *sorted(haar_outputs)])
        return _make_crops(paths)

    def _read_yolo_dataset(self, config: YoloConfig) -> list[LabelledImage]:
        source, splits = config.file, config.splits
        if not splits:
            if source.suffix.lower() != ".data" and not (config.names or config.keypoint_value_count):
                raise HaarError(f"{source}: does not describe a YOLO data set: it has no 'train' or 'names'")
            images = self.read_directory(config.list_roots()[0], config)
        else:
            split = choose_split(source, splits, self.split)
            if split != "train" and splits[split] == splits.get("train"):
                log.warning("%s: its %s split is its train split", source, split)
            if not (paths := config.list_split_images(split)):
                raise HaarError(f"{source}: its {split} split contains no images")
            images = self._read_per_image_labels(source, paths, config) or _make_crops(paths)
        if images and images[0].boxes is None:
            raise HaarError(
                f"{source}: cannot find the label file of {images[0].path}, or of any other image"
            )
        return images

    def _list_parent_split(self, directory: Path) -> list[Path]:
        """Return the images of the requested split, if files in the parent divide `directory` into splits."""
        if not is_image_or_label_directory(directory):
            return []
        parent = get_parent(directory)
        splits: dict[str, list[Path]] = {}
        with suppress(HaarError):  # the user named `directory`, not these files
            splits = {split: read_image_list(path) for split, path in find_split_lists(parent).items()}
        for path in filter(is_yolo_config, list_children(parent)):
            with suppress(HaarError):
                config = read_yolo_config(path)
                splits = splits or {split: config.list_split_images(split) for split in config.splits}
        roots = [os.path.abspath(root) for root in (directory, *find_sibling_image_directories(directory))]
        contained = {
            split: paths
            for split, paths in splits.items()
            if paths and any(Path(os.path.abspath(paths[0])).is_relative_to(root) for root in roots)
        }
        return contained[choose_split(parent, contained, self.split)] if len(contained) > 1 else []

    def _read_per_image_labels(
        self, source: Path, paths: list[Path], config: YoloConfig | None = None
    ) -> list[LabelledImage]:
        """Read the label files that have the stems of the image `paths`. Empty if there are none."""
        files = find_label_files(paths, (".txt", ".xml", ".json"))
        documents = list(dict.fromkeys(filter(None, files[".xml"] + files[".json"])))
        text_files = [
            None if file is None or unsupported.is_model_or_results(file) else file for file in files[".txt"]
        ]
        if not (config and any(text_files)) and (records := read_per_image_files(documents, paths)):
            return self._build_images(source, records)
        if not any(text_files):
            for file in documents:
                if not (unsupported.is_model_or_results(file) or find_reader(file)):
                    raise unsupported.make_format_error(file)
            return []
        sample = [file for file in text_files if file and read_prefix(file).strip()][:SNIFFED_FILE_COUNT]
        if unsupported_file := next(filter(unsupported.identify_format, sample), None):
            raise unsupported.make_format_error(unsupported_file)
        if missing_count := text_files.count(None):
            log.warning(
                "%d of %d images have no text file, and count as having no objects", missing_count, len(paths)
            )
        if any(map(is_dota_file, sample)):
            return self._build_images(source, read_dota(paths, text_files))
        return self._build_images(source, read_yolo(paths, text_files, config))

    def _read_external_labels(self, directory: Path, paths: list[Path]) -> list[LabelledImage]:
        """Read the labels of the image `paths` from a file outside `directory`. Empty if there is none."""
        absolute_paths = set(map(os.path.abspath, paths))
        records_by_file, errors = {}, []
        for file in find_external_label_files(directory, paths) if paths else []:
            try:
                if (reader := find_reader(file)) is None:
                    raise unsupported.make_format_error(file)
                if records := [r for r in reader(file) if os.path.abspath(r.path) in absolute_paths]:
                    records_by_file[file] = records
            except HaarError as error:
                errors.append(error)
        if not records_by_file:
            if errors:
                raise errors[0]
            return []
        file = _get_single_file(directory, list(records_by_file))
        log.info("%s: reading its labels from %s", directory, file)
        records = select_split(file, records_by_file[file], self.split)
        return self._build_images(file, records, may_overhang=find_reader(file) is read_table)

    def _build_images(
        self, source: Path, records: list[ImageRecord], *, may_overhang: bool = False
    ) -> list[LabelledImage]:
        return build_labelled_images(source, records, self.selection, may_overhang=may_overhang)


def _make_crops(paths: list[Path]) -> list[LabelledImage]:
    return [LabelledImage(path, str(path)) for path in paths]


def _filter_by_path(images: list[LabelledImage], paths: list[Path]) -> list[LabelledImage]:
    """Keep every image if `paths` is empty."""
    absolute_paths = set(map(os.path.abspath, paths))
    return [image for image in images if not paths or os.path.abspath(image.path) in absolute_paths]


def _get_single_file(directory: Path, files: list[Path]) -> Path:
    if len(files) > 1:
        names = ", ".join(os.path.relpath(path, directory) for path in files[:MAX_FILES_SHOWN])
        raise HaarError(f"{directory}: has {len(files)} label files; name one of them: {names}")
    return files[0]


def _read_background_list(path: Path) -> list[Path]:
    unsupported.reject_video(path)
    try:
        return read_image_list(path)
    except HaarError as error:
        if not find_reader(path):
            raise
        raise HaarError(
            f"{path}: contains labels; backgrounds are a directory, or a list with an image on each line"
        ) from error


def _reject_empty_source(path: Path) -> NoReturn:
    for child in list_children(path):
        unsupported.reject_video(child)
    raise HaarError(f"{path}: contains no images")


def _reject_unsupported_file(path: Path) -> None:
    """Raise if a file that no reader recognises cannot be an image list either."""
    if unsupported.is_model_or_results(path):
        raise HaarError(f"{path}: contains a model or haar's results, not labels")
    suffixes = unsupported.LABEL_SUFFIXES.difference(unsupported.ROW_SUFFIXES, FALLBACK_READERS)
    if unsupported.identify_format(path) or path.suffix.lower() in suffixes:
        raise unsupported.make_format_error(path)
