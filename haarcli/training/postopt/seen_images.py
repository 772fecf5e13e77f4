"""Which of a job's images the model was fitted on, and so which of them can validate a change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import TrainingRecord, create_empty_record
from haarcli.training.postopt.dataset import MIN_OBJECT_COUNT
from haarcli.training.postopt.results import HeldOutImages
from haarcli.training.validation.fingerprints import (
    compute_background_fingerprints,
    compute_fingerprints,
    find_identical,
    find_similar,
)
from haarcli.training.validation.similarity import group_similar_images, read_thumbnails

MIN_INCLUDED_FRACTION = 0.9  # of each list of the record; a few images may have been deleted since
MIN_VALIDATION_IMAGE_COUNT = 2  # with objects; acceptance resamples images
MIN_DISTINCT_FRACTION = 0.2  # of the unseen objects; fewer in unseen groups would not represent the rest


class ValidationPool(NamedTuple):
    """The images that folds may hold out."""

    mask: np.ndarray
    held_out_images: HeldOutImages


@dataclass(frozen=True)
class SeenImages:
    """The arrays have an entry for each labelled image."""

    groups: np.ndarray  # of near-duplicates
    is_seen: np.ndarray  # whether the model was fitted on it, or on a re-encoded copy
    has_seen_duplicate: np.ndarray  # whether the model was fitted on it, or on a near-duplicate
    includes_training_set: bool  # whether the job has the images and backgrounds that the model was fitted on
    updated_record: TrainingRecord  # for a model that is fitted on this job too

    def select_images(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            groups=self.groups[indices],
            is_seen=self.is_seen[indices],
            has_seen_duplicate=self.has_seen_duplicate[indices],
        )

    def select_validation_pool(self, object_counts: np.ndarray) -> ValidationPool:
        """Return the first that has enough objects, of: the unseen groups, the unseen images, all images."""
        unseen_count = object_counts[~self.is_seen].sum()
        distinct = HeldOutImages.UNSEEN if self.updated_record.is_complete else HeldOutImages.UNKNOWN
        for mask, held_out_images in (
            (~self.has_seen_duplicate, distinct),
            (~self.is_seen, HeldOutImages.NEAR_DUPLICATES),
        ):
            counts = object_counts[mask]
            has_objects = counts.sum() >= max(MIN_OBJECT_COUNT, MIN_DISTINCT_FRACTION * unseen_count)
            if has_objects and np.count_nonzero(counts) >= MIN_VALIDATION_IMAGE_COUNT:
                return ValidationPool(mask, held_out_images)
        return ValidationPool(np.ones(len(object_counts), bool), HeldOutImages.SEEN)


def find_seen_images(
    record: TrainingRecord | None,
    images: Sequence[LabelledImage],
    backgrounds: Sequence[LabelledImage],
    threads: int,
) -> SeenImages:
    """Without a `record`, no image counts as seen."""
    record, thumbnails = record or create_empty_record(is_complete=False), read_thumbnails(images, threads)
    fingerprints, groups = compute_fingerprints(thumbnails), group_similar_images(images, thumbnails, threads)
    background_fingerprints = compute_background_fingerprints(backgrounds, threads)
    is_seen = _match_recorded_images(fingerprints, record.images)
    is_similar = is_seen | find_similar(fingerprints, record.images)
    return SeenImages(
        groups,
        is_seen,
        np.isin(groups, groups[is_similar]),
        record.is_complete
        and _includes_recorded_images(fingerprints, record.images)
        and _includes_recorded_images(background_fingerprints, record.backgrounds),
        record.add_fingerprints(fingerprints, background_fingerprints),
    )


def _match_recorded_images(fingerprints: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Return a mask of the `fingerprints` that are `recorded` images or their re-encoded copies.

    The frames of a fixed camera are all similar, so a recorded image that is present matches only itself.
    """
    absent = recorded[~find_identical(recorded, fingerprints)]
    return find_identical(fingerprints, recorded) | find_similar(fingerprints, absent)


def _includes_recorded_images(fingerprints: np.ndarray, recorded: np.ndarray) -> bool:
    """One image can be similar to many, so the matches are counted on both sides."""
    match_count = min(
        find_similar(recorded, fingerprints).sum(), _match_recorded_images(fingerprints, recorded).sum()
    )
    return bool(match_count >= MIN_INCLUDED_FRACTION * len(recorded))
