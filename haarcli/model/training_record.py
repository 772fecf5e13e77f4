"""The fingerprints of the images that a model was fitted on. Training computes them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from haarcli.model.validation import freeze_array, require_condition

FINGERPRINT_WORDS = 3  # of 32 bits: two of a perceptual hash, then a checksum
MAX_FINGERPRINTS = 16_384  # in each list; bounds it to 256 KiB of base64
FINGERPRINT_LISTS = ("images", "backgrounds")


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Detection ignores it. Post-optimisation holds out the images that it lacks."""

    images: np.ndarray  # uint32 (n, FINGERPRINT_WORDS), of labelled images and crops
    backgrounds: np.ndarray  # likewise, of a sample of the backgrounds
    is_complete: bool  # false if the model was also fitted on labelled images that are not listed

    def __post_init__(self) -> None:
        require_condition(isinstance(self.is_complete, bool), "complete must be true or false")
        for name in FINGERPRINT_LISTS:
            count = len(freeze_array(self, name, np.uint32, (FINGERPRINT_WORDS,)))
            require_condition(
                count <= MAX_FINGERPRINTS, f"{name} has more than {MAX_FINGERPRINTS:,} fingerprints"
            )

    def add_fingerprints(self, images: np.ndarray, backgrounds: np.ndarray) -> Self:
        """Return the union. Each list is sorted by checksum, so truncating it keeps a uniform sample."""
        lists = [
            np.unique(np.concatenate(parts)[:, ::-1], axis=0)[:, ::-1]
            for parts in ((self.images, images), (self.backgrounds, backgrounds))
        ]
        return type(self)(
            lists[0][:MAX_FINGERPRINTS],
            lists[1][:MAX_FINGERPRINTS],
            self.is_complete and max(map(len, lists)) <= MAX_FINGERPRINTS,
        )


def create_empty_record(*, is_complete: bool) -> TrainingRecord:
    no_fingerprints = np.empty((0, FINGERPRINT_WORDS), np.uint32)
    return TrainingRecord(no_fingerprints, no_fingerprints, is_complete)
