"""The images of the command's sources, and the labels that they already have."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from haarcli.datasets import LabelledImage, is_image, read_labels
from haarcli.errors import HaarError
from haarcli.filesystem import PathLike, translate_os_errors
from haarcli.labelling.label_file import resolve_image_path
from haarcli.labelling.labels import ImageLabels
from haarcli.labelling.video_frames import is_video_file, save_video_frames
from haarcli.media import find_previous_outputs, list_images, walk_directory


class SourceImages(NamedTuple):
    paths: list[str]  # by `resolve_image_path`
    labels: dict[str, ImageLabels]


def read_source(source: PathLike, frame_directory: Path, *, is_imported: bool) -> SourceImages:
    """Read a directory, an image, a video or a label file. Videos are sampled into `frame_directory`.

    If the source `is_imported`, a directory is not searched for labels: by now that could find two files.
    """
    path = Path(source)
    with translate_os_errors(path):
        path.stat()
    files = walk_directory(path) if path.is_dir() else [path]
    videos = list(filter(is_video_file, files))
    if path.is_dir():
        videos = sorted(set(videos) - find_previous_outputs(videos, path))
    has_images = any(map(is_image, files))
    labelled: Sequence[LabelledImage] = []
    if has_images and is_imported:
        paths = list_images(path) if path.is_dir() else files
    elif has_images or not videos:
        labelled = read_labels(path, several=True)
        if labelled[0].pixels is not None:
            raise HaarError(f"{path}: contains samples, but image files are needed")
        paths = [image.path for image in labelled]
        if path.is_dir() and labelled[0].boxes is not None:  # the labels may omit some images
            paths = list_images(path) + paths
    else:
        paths = []
    for video in videos:
        paths += save_video_frames(video, frame_directory)
    labels = {
        resolve_image_path(image.path): ImageLabels.convert_from_labelled_image(image)
        for image in labelled
        if image.origin != str(image.path)  # otherwise it has no label file, so its objects are unknown
    }
    return SourceImages(list(map(resolve_image_path, paths)), labels)
