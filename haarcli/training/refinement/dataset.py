"""The labelled objects of all classes, decoded for the refinement stage."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from haarcli.datasets import LabelledImage, normalise_name
from haarcli.training.config.base import ViewPlan
from haarcli.training.config.ferns import FernConfig
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import TrainingSet
from haarcli.training.data.images import get_image_size
from haarcli.training.refinement.scenes import ObjectScene, extract_object_scenes

SIZE_PROBE_COUNT = 200  # images whose size is read


class RefinementSet:
    """`classes` maps each label in `images` to its index. If it has one entry, all objects get that index."""

    def __init__(
        self,
        images: Sequence[LabelledImage],
        classes: Mapping[str, int],
        config: RefinementConfig,
        threads: int,
    ) -> None:
        self._images, indices = images, {normalise_name(label): index for label, index in classes.items()}
        first_index = next(iter(indices.values()))
        self.classes_by_image = [
            np.array(
                [
                    indices[normalise_name(name)] if len(indices) > 1 and name else first_index
                    for name in image.labels
                ],
                int,
            )
            for image in images
        ]
        self.classes = np.concatenate(self.classes_by_image)
        is_selected = select_balanced_sample(self.classes, config.max_stored_objects, config.seed)
        masks = np.split(is_selected, np.cumsum([len(image.labels) for image in images])[:-1])
        self.scenes = extract_object_scenes(images, self.classes_by_image, masks, threads)

    def measure_image_sizes(self) -> tuple[float, float]:
        """Return the quartiles of the square roots of the images' areas."""
        images = [image for image in self._images if image.labels]
        sizes = [math.prod(get_image_size(image)) for image in images[:: len(images) // SIZE_PROBE_COUNT + 1]]
        low, high = np.quantile(np.sqrt(sizes), (0.25, 0.75)).round(1).tolist()
        return low, high

    def select_scenes(
        self,
        data: TrainingSet,
        held_out_mask: np.ndarray,
        plans: Sequence[ViewPlan[FernConfig]],
        config: RefinementConfig,
    ) -> tuple[list[ObjectScene], BackgroundSampler]:
        """Return the scenes of the objects, and the images to mine, outside `held_out_mask`."""
        proposer = min((plan.config for plan in plans), key=lambda config: config.finest_scale)
        sampling = proposer.override_fields(
            orientation_count=config.augmentation.orientation_count, min_labelled_orientation_count=1
        )
        indices = range(len(data.images)) if config.mines_ignored_images else data.minable_indices
        indices = [index for index in indices if not held_out_mask[index]]
        scenes = [scene for scene in self.scenes if not held_out_mask[scene.image_index]]
        return scenes, BackgroundSampler(data, indices, [], sampling)


def select_balanced_sample(classes: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return a mask of up to `max_count` random objects, with as many of each class as possible."""
    order = np.random.default_rng(seed).permutation(len(classes))
    order = order[classes[order].argsort(kind="stable")]
    ranks = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    mask = np.zeros(len(classes), bool)
    mask[order[ranks.argsort(kind="stable")[:max_count]]] = True
    return mask
