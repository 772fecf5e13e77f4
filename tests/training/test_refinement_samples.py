"""The scenes and the sample buffer of the refinement stage."""

import numpy as np
import pytest
from random_ferns import generate_refiner

from haarcli.scan import PatchSource
from haarcli.training.config.base import AugmentationConfig
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.refinement.sample_buffer import BoxSamples, SampleBuffer
from haarcli.training.refinement.samples import BoxSampler
from haarcli.training.refinement.scenes import (
    Scene,
    augment_scene,
    clip_objects,
    crop_to_first_object,
    truncate_first_object,
)


@pytest.mark.parametrize("seed", range(5))
def test_buffer_keeps_every_row_whole_with_near_rows_first(seed):
    rng, buffer = np.random.default_rng(seed), SampleBuffer(200, 3, 1, 0.5)
    ids, ious = np.arange(200), rng.random(200).astype(np.float32) ** rng.uniform(0.2, 5)
    samples = BoxSamples(
        np.outer(ids, [1] * 3).astype(np.uint8), ious[:, None], np.outer(ids, [1.0] * 5), -ids
    )
    for rows in np.split(ids, np.sort(rng.integers(200, size=6))):
        buffer.add_samples([samples.select_rows(rows)])
    features, stored_ious, deltas, offsets = buffer.get_samples()
    assert sorted(features[:, 0]) == ids.tolist()
    assert (stored_ious[:, 0] == ious[features[:, 0]]).all() and (deltas[:, :3] == features).all()
    assert ((stored_ious[:, 0] >= 0.5) == (ids < buffer.near_count)).all() and (
        -offsets == deltas[:, 0]
    ).all()


def test_buffer_drops_excess_rows_and_excludes_nan_deltas_from_regression():
    buffer, deltas = SampleBuffer(3, 1, 1, 0.5), np.outer([np.nan, 1, np.nan, 1], np.ones(5))
    assert not buffer.is_full
    buffer.add_samples([BoxSamples(np.arange(4)[:, None], np.ones((4, 1)), deltas, np.zeros(4))])
    assert buffer.is_full and buffer.near_count == 1
    assert buffer.get_samples().features.ravel().tolist() == [1, 0, 2]


def make_ellipse_scene():
    y, x = np.mgrid[:160, :200] + 0.5
    mask = ((x - 90) / 50) ** 2 + ((y - 85) / 20) ** 2 <= 1
    pixels = (255 * mask[..., None].repeat(3, axis=2)).astype(np.uint8)
    return Scene(pixels, np.array([[40.0, 65, 100, 40, 0]]), np.zeros(1, int), np.empty((0, 5)))


def measure_bounds(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    return [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]


@pytest.mark.parametrize("seed", range(8))
def test_level_box_fits_warped_ellipse(seed):
    augmentation = AugmentationConfig(max_rotation=45, lighting_strength=0, grey_probability=0)
    config = RefinementConfig(augmentation=augmentation, warp_probability=1)
    scene = augment_scene(make_ellipse_scene(), config, False, np.random.default_rng(seed))
    assert scene.objects[0, :4] == pytest.approx(measure_bounds(scene.pixels), abs=1.6)


@pytest.mark.parametrize("seed", range(8))
def test_truncated_box_fits_visible_part(seed):
    scene = clip_objects(truncate_first_object(make_ellipse_scene(), np.random.default_rng(seed)))
    assert scene.pixels.size < make_ellipse_scene().pixels.size
    assert scene.objects[0, :4] == pytest.approx(measure_bounds(scene.pixels), abs=1.6)


@pytest.mark.parametrize("seed", range(8))
def test_tight_crop_ends_near_box(seed):
    scene = clip_objects(crop_to_first_object(make_ellipse_scene(), np.random.default_rng(seed)))
    assert scene.pixels.shape[1::-1] == pytest.approx((113, 45), rel=0.35)
    assert scene.objects[0, :4] == pytest.approx(measure_bounds(scene.pixels), abs=1.6)


@pytest.mark.parametrize("rescales_objects", [False, True])
def test_warp_keeps_original_size_unless_it_rescales_objects(rescales_objects):
    config = RefinementConfig(warp_probability=1, min_resolution=0.2, rescales_objects=rescales_objects)
    scene = augment_scene(make_ellipse_scene(), config, True, np.random.default_rng(0))
    width = scene.objects[0, 2]
    assert width < 99.9 and width * scene.downscale == pytest.approx(width if rescales_objects else 100)


@pytest.mark.parametrize(
    ("angle", "expected_ious"), [(20, [1]), (350, [1]), (-60, []), (90, [0]), (180, [0])]
)
def test_box_at_wrong_angle_is_ignored_or_negative(angle, expected_ious):
    refiner = generate_refiner(np.random.default_rng(0), class_count=1, delta_count=5)
    sampler = BoxSampler(RefinementConfig(angle_tolerance=22.5, max_sample_count=1), refiner, True, 1)
    scene = make_ellipse_scene()._replace(objects=np.array([[40.0, 40, 50, 50, 0]]))
    samples = sampler._label_boxes(scene, PatchSource(scene.pixels), np.array([[40.0, 40, 50, 50, angle]]))
    assert samples.ious[:, 0].tolist() == pytest.approx(expected_ious)
