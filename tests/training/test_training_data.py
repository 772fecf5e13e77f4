"""Positive crops, augmentation, background images and mining."""

from dataclasses import replace

import numpy as np
import pytest
from toy_data import draw_glyph, draw_shapes, make_tree_config

import haarcli
from haarcli import HaarError
from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.model import OPENCV_SCAN_PARAMS, SOFT_TREE_SCAN_PARAMS
from haarcli.progress import ignore_progress
from haarcli.scan import REJECTED, PatchScorer, PixelWindowSampler
from haarcli.training.backends.registry import create_tree_backend
from haarcli.training.config.base import AugmentationConfig, ViewPlan
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data import dataset
from haarcli.training.data.augmentation import apply_photometric_jitter
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import TrainingSet
from haarcli.training.data.inputs import Background, JobInputs, count_objects
from haarcli.training.data.mining import MinedNegatives, mine_negatives, plan_uniform_mining
from haarcli.training.data.positives import PositiveSampler, estimate_orientation_count
from haarcli.training.fern_class_trainer import FernClassTrainer
from haarcli.training.tree_class_trainer import TreeClassTrainer

BRIGHT_LEVEL = 125  # separates the marked region of `draw_marked_noise` from the rest


def make_image(pixels, *boxes, ignored=NO_BOXES):
    """Without `boxes`, the image is a crop or a background."""
    boxes = np.array(boxes, float).reshape(-1, 5) if boxes else None
    return LabelledImage("image", "test", boxes, np.array(ignored, float).reshape(-1, 5), pixels)


def load_training_set(config, images=(), backgrounds=()):
    plan = ViewPlan(config, np.ones(sum(map(count_objects, images)), bool))
    return TrainingSet(images, backgrounds, [plan], 1)


def sample_positives(config, image, count):
    window_sampler = PixelWindowSampler(create_tree_backend(config, 1).create_empty_view())
    sampler = PositiveSampler(load_training_set(config, [image]).crops[0], config, window_sampler, 2)
    return sampler.sample_windows(count, np.random.default_rng(0)).windows


def mine_image(config, image, count, view=None):
    """Mine one labelled `image`. The default `view` accepts every window."""
    config, view = (
        config.override_fields(paste_probability=0.0),
        view or create_tree_backend(config, 1).create_empty_view(),
    )
    backgrounds = BackgroundSampler(load_training_set(config, [image]), [0], [], config)
    sampler = PixelWindowSampler(view)
    request = plan_uniform_mining(count, 200, 8, 0)  # spread over enough visits for all orientations
    known = MinedNegatives(np.empty((0, *sampler.window_shape), np.uint8))
    return mine_negatives(sampler, backgrounds, config, request, known, 2, ignore_progress).windows[:count]


def draw_marked_noise(x, y, width, height):
    image = np.random.default_rng(0).integers(0, 100, (80, 100), np.uint8)
    image[y : y + height, x : x + width] += 150
    return image


def measure_max_marked_fraction(windows):
    return (windows > BRIGHT_LEVEL).mean(axis=(1, 2)).max()


def test_mirroring_is_disabled_for_shared_asymmetry():
    rng = np.random.default_rng(0)
    glyphs = [make_image(draw_glyph(rng)) for _ in range(80)]
    mixed = glyphs[:40] + [make_image(image.pixels[:, ::-1].copy()) for image in glyphs[40:]]
    crops = (load_training_set(make_tree_config(), images).crops[0] for images in (glyphs, mixed))
    assert [*map(estimate_orientation_count, crops)] == [1, 2]


@pytest.mark.parametrize("context", [1, 1.25])
def test_augmented_windows_are_centred_and_distinct(context):
    pixels = np.full((120, 120), 40, np.uint8)
    pixels[54:66, 44:56] = 220
    config = make_tree_config((20, 20), replace(OPENCV_SCAN_PARAMS, context=context))
    windows = sample_positives(config, make_image(pixels, (30, 40, 40, 40, 0)), 3000)
    mass = (windows.mean(axis=0) - 60).clip(0)
    centre = [mass.sum(axis) @ np.arange(20) / mass.sum() for axis in (0, 1)]
    np.testing.assert_allclose(centre, 9.5, atol=0.1)
    assert len(np.unique(windows, axis=0)) == 3000


@pytest.mark.parametrize(("orientation_count", "expected"), [(1, 0), (2, 0.5)])
def test_augmentation_mirrors_half_of_windows_or_none(orientation_count, expected):
    pixels = np.repeat(np.uint8([[30, 220]]), 20, axis=1).repeat(40, axis=0)
    config = make_tree_config((20, 20), orientation_count=orientation_count)
    windows = sample_positives(config, make_image(pixels), 1000)
    is_flipped = windows[..., :10].mean(axis=(1, 2)) > windows[..., 10:].mean(axis=(1, 2))
    assert is_flipped.mean() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("probability", [0, 1])
def test_contrast_and_noise_jitter_keep_images_grey(probability):
    config = AugmentationConfig(
        lighting_strength=0,
        grey_probability=1,
        high_contrast_probability=probability,
        noise_probability=probability,
    )
    halves = np.repeat(np.uint8([110, 140]), 3000).reshape(1, 2, 1000, 3)
    images = np.concatenate(
        [apply_photometric_jitter(halves, config, np.random.default_rng(seed)) for seed in range(20)]
    )
    assert (images == images[..., :1]).all()
    assert (images.std(axis=2).mean() > 3) == (np.diff(images.mean(axis=(0, 2, 3))) > 40) == probability


def test_mined_windows_are_distinct_and_pass_cascade(stock, demo_image):
    view = haarcli.load_model(stock("smile")).view
    windows = mine_image(make_tree_config(view.cascade.size), make_image(demo_image, ()), 300, view)
    assert len(np.unique(windows, axis=0)) == 300
    assert (PatchScorer(view).score_patches(windows) > REJECTED).all()


@pytest.mark.parametrize(
    ("window_size", "scan_params", "region", "box"),
    [
        ((16, 16), OPENCV_SCAN_PARAMS, (50, 10, 24, 24), (50, 10, 24, 24, 0)),
        ((16, 16), SOFT_TREE_SCAN_PARAMS, (50, 10, 24, 24), (50, 10, 24, 24, 0)),
        ((48, 20), OPENCV_SCAN_PARAMS, (50, 10, 20, 48), (36, 24, 48, 20, 90)),
        ((48, 20), OPENCV_SCAN_PARAMS, (50, 10, 20, 48), (36, 24, 48, 20, -90)),
    ],
)
def test_mining_excludes_labelled_object_in_every_orientation(window_size, scan_params, region, box):
    pixels, config = draw_marked_noise(*region), make_tree_config(window_size, scan_params)
    labelled, unlabelled = (mine_image(config, make_image(pixels, label), 4000) for label in (box, ()))
    assert measure_max_marked_fraction(labelled) < 0.9 < measure_max_marked_fraction(unlabelled)


def test_mining_excludes_windows_half_inside_ignored_region():
    image = make_image(draw_marked_noise(50, 10, 24, 24), (), ignored=(48, 8, 28, 28, 0))
    assert 0 < measure_max_marked_fraction(mine_image(make_tree_config((16, 16)), image, 2000)) < 0.5


def test_cache_beyond_eager_budget_keeps_only_reread_backgrounds(monkeypatch):
    monkeypatch.setattr(dataset, "EAGER_CACHE_BYTES", 1)
    reads = []

    class CountedImage(LabelledImage):
        def load(self, *, colour=False):
            reads.append(self.pixels[0, 0])
            return self.pixels

    images = [CountedImage("image", "test", pixels=np.full((9, 9), value, np.uint8)) for value in range(2)]
    data = load_training_set(make_tree_config(), backgrounds=[*map(Background, images)])
    assert [data.load_background(position % 2).pixels[0, 0] for position in range(8)] == [0, 1] * 4
    assert reads == [0, 1, 1]


def test_rotated_backgrounds_are_never_upright():
    pixels, config = (
        np.arange(200, dtype=np.uint8).repeat(200).reshape(200, 200),
        make_tree_config(paste_probability=0),
    )
    data = load_training_set(config, backgrounds=[Background(make_image(pixels), must_rotate=True)])
    sampler, rng = BackgroundSampler(data, [0], [], config), np.random.default_rng(0)
    assert not any(np.array_equal(sampler.sample_image(index, rng).pixels, pixels) for index in range(48))


def make_ring_image(name, ignored=()):
    """The image is 120x70. Only "red" has colour."""
    pixels, [box] = draw_shapes(np.random.default_rng(0), (name, 30, 30, 0))
    return make_image(pixels if name == "red" else pixels[..., [1, 1, 1]], box, ignored=ignored)


def test_fully_ignored_image_gives_positives_but_no_background():
    regions = [(), (0, 0, 120, 70, 0), (0, 0, 120, 60, 0), (5, 0, 120, 70, 0), (-1, -1, 200, 200, 0)]
    data = load_training_set(
        make_tree_config(mines_labelled_images=True), [make_ring_image("red", region) for region in regions]
    )
    assert (data.minable_indices, len(data.crops[0])) == ([0, 2, 3], 5)


@pytest.mark.parametrize("trainer_type", [FernClassTrainer, TreeClassTrainer])
def test_trainer_rejects_data_without_background(trainer_type):
    inputs = JobInputs([make_ring_image("red", (0, 0, 120, 70, 0))], [], [], "test")
    with pytest.raises(HaarError, match="give backgrounds with --neg"):
        trainer_type("a", inputs, TrainingOptions(), 1, False)
