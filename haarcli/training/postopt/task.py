"""What distinguishes the two tasks of post-optimisation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import View
from haarcli.training.postopt.dataset import PostoptDataset
from haarcli.training.postopt.optimiser import OptimiserOptions, ViewOptimiser
from haarcli.training.validation.matching import ImageResult


@dataclass(frozen=True)
class PostoptTask(ABC):
    """`before` and `after` are the original and the tuned views' results on the same held-out images."""

    # Whether a background on which a box outscores most objects is dropped, as a probable labelling error.
    drops_mislabelled_backgrounds: ClassVar[bool]
    measures_average_precision: ClassVar[bool]

    dataset: PostoptDataset

    @abstractmethod
    def optimise_view(
        self, optimiser: ViewOptimiser, masks: Sequence[np.ndarray]
    ) -> Iterator[list[View]]: ...

    @abstractmethod
    def compute_score_offset(
        self, before: Sequence[ImageResult], after: Sequence[ImageResult], threshold: float
    ) -> float:
        """Return what to add to the tuned views' scores, so that `threshold` suits them."""

    @abstractmethod
    def is_improvement(
        self, before: Sequence[ImageResult], after: Sequence[ImageResult], threshold: float
    ) -> bool: ...

    def prepare_view(self, view: View, optimiser_type: type[ViewOptimiser]) -> View:
        return view

    def sample_validation_images(self, fold_index: int) -> list[LabelledImage]:
        return self.dataset.get_validation_labelled_images(
            fold_index
        ) + self.dataset.sample_validation_backgrounds(fold_index)

    def generate_candidates(
        self, views: Sequence[View], optimiser_type: type[ViewOptimiser], options: OptimiserOptions
    ) -> Iterator[list[list[View]]]:
        """Yield candidates in the order to try them.

        Each has the `views` as tuned for every fold, then on all data.
        """
        masks = [*self.dataset.folds, np.zeros_like(self.dataset.folds[0])]
        prepared = [self.prepare_view(view, optimiser_type) for view in views]
        optimisers = optimiser_type.create_optimisers(prepared, self.dataset, options)
        for candidate in zip(
            *(self.optimise_view(optimiser, masks) for optimiser in optimisers.values()), strict=True
        ):
            tuned = dict(zip(optimisers, candidate, strict=True))
            yield [
                [tuned[index][row] if index in tuned else view for index, view in enumerate(views)]
                for row in range(len(masks))
            ]
