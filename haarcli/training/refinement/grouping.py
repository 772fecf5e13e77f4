"""Clustering the classes by the appearance and size of their objects; each cluster shares proposers."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from haarcli.parallel import parallel_map
from haarcli.scan import PatchExtractor, PatchSource
from haarcli.training.config.base import HORIZONTAL_FLIP
from haarcli.training.data.backgrounds import reorient_image
from haarcli.training.refinement.dataset import select_balanced_sample
from haarcli.training.refinement.scenes import ObjectScene, Scene

MAX_OBJECT_COUNT = 800
MAX_GROUP_COUNT = 3  # bounds the time of training and detection
MIN_FEATURE_STD = 2.0  # feature steps; a feature that varies less is rounding noise
MIN_GROUP_DISTANCE = 1.1  # between groups' means, over the spread within a class
LOG_SIZE_SPREAD = 1.0  # the difference in log size that counts as one such spread


def group_classes(
    scenes: Sequence[ObjectScene], class_count: int, extractor: PatchExtractor, threads: int
) -> list[list[int]]:
    """Merge the classes by average linkage, until the groups differ clearly and are few enough."""
    groups = [[index] for index in range(class_count)]
    if class_count == 1:
        return groups
    distances = _measure_class_distances(scenes, class_count, extractor, threads)
    while len(groups) > 1:
        weights = np.array([np.bincount(group, minlength=class_count) / len(group) for group in groups])
        linkages = weights @ distances @ weights.T + np.diag(np.full(len(groups), np.inf))
        if linkages.min() > MIN_GROUP_DISTANCE and len(groups) <= MAX_GROUP_COUNT:
            break
        first, second = sorted(np.unravel_index(linkages.argmin(), linkages.shape))
        groups[first] += groups.pop(second)
    return [sorted(group) for group in groups]


def _measure_class_distances(
    scenes: Sequence[ObjectScene], class_count: int, extractor: PatchExtractor, threads: int
) -> np.ndarray:
    classes = np.array([scene.classes[0] for scene in scenes])
    mask = select_balanced_sample(classes, max(MAX_OBJECT_COUNT, class_count), 0)
    scenes, classes = list(compress(scenes, mask)), classes[mask]

    def extract_features(source: ObjectScene) -> np.ndarray:
        """Return the mean features of the object and its mirror image."""
        variants = (
            Scene.convert_image(reorient_image(source.image, bit), source.classes)
            for bit in (0, HORIZONTAL_FLIP)
        )
        rows = [
            extractor.extract_features(PatchSource(scene.pixels), scene.objects[:1])[0] for scene in variants
        ]
        return np.mean(rows, axis=0, dtype=np.float32)

    features = np.array(parallel_map(extract_features, scenes, threads))
    features = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), MIN_FEATURE_STD)
    members = np.eye(class_count, dtype=np.float32)[classes]
    counts = members.sum(axis=0).clip(1)
    means = members.T @ features / counts[:, None]
    log_sizes = members.T @ np.log([scene.image.objects[0, 2:4].prod() for scene in scenes]) / 2 / counts
    variance = ((features - means[classes]) ** 2).sum() / max(len(features) - class_count, 1) + 1e-6
    norms = (means**2).sum(axis=1)
    # The means of small classes differ by chance, so their sampling variance is subtracted.
    squares = (norms[:, None] + norms - 2 * means @ means.T) / variance - 1 / counts - 1 / counts[:, None]
    return np.sqrt(squares.clip(0) + ((log_sizes[:, None] - log_sizes) / LOG_SIZE_SPREAD) ** 2)
