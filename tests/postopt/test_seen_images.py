"""Recognising the images that a model was fitted on, and keeping them out of the folds."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from fern_jobs import TINY_OPTIONS
from toy_data import draw_clutter, make_square_sampler, write_shape_dataset

import haarcli
from haarcli.datasets import LabelledImage, read_labels
from haarcli.model import create_empty_record
from haarcli.training.postopt.dataset import make_folds
from haarcli.training.postopt.results import HeldOutImages
from haarcli.training.postopt.seen_images import find_seen_images
from haarcli.training.validation.fingerprints import compute_fingerprints
from haarcli.training.validation.similarity import read_thumbnails

OBJECTS_PER_IMAGE = 2


def wrap_pixels(pixels):
    boxes = np.tile([0.0, 0, 9, 9, 0], (OBJECTS_PER_IMAGE, 1))
    return LabelledImage(Path("image.png"), "image", boxes, pixels=pixels, labels=("a",) * OBJECTS_PER_IMAGE)


def draw_images(seeds):
    return [wrap_pixels(draw_clutter(np.random.default_rng(seed))) for seed in seeds]


def draw_camera_frames(seeds):
    """Return images that differ only by noise."""
    scene = draw_clutter(np.random.default_rng(0))
    noises = (np.random.default_rng(seed).normal(0, 4, scene.shape) for seed in seeds)
    return [wrap_pixels((scene + noise).clip(0, 255).astype(np.uint8)) for noise in noises]


def reencode_image(image):
    resized = cv2.resize(image.load(), None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA)
    content = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 70])[1]
    return wrap_pixels(cv2.imdecode(content, cv2.IMREAD_GRAYSCALE))


def create_record(images, backgrounds=()):
    return find_seen_images(create_empty_record(is_complete=True), images, backgrounds, 1).updated_record


def select_pool(record, images):
    counts = np.full(len(images), OBJECTS_PER_IMAGE)
    return find_seen_images(record, images, [], 1).select_validation_pool(counts)


def test_fingerprint_matches_specification():
    pixels = np.random.default_rng(0).integers(256, size=(64, 96), dtype=np.uint8)
    [thumbnail] = thumbnails = read_thumbnails([wrap_pixels(pixels)], 1)
    scales = np.sqrt([2, *[1] * 7])  # from OpenCV's orthonormal transform to the unnormalised one
    coefficients = (cv2.dct(thumbnail.astype(float))[:8, :8] * np.outer(scales, scales)).ravel()
    perceptual_hash = sum(1 << int(bit) for bit in np.flatnonzero(coefficients > np.median(coefficients)))
    expected = [
        perceptual_hash % 2**32,
        perceptual_hash >> 32,
        1580808706,
    ]  # stored models need this checksum
    assert compute_fingerprints(thumbnails).tolist() == [expected]


def test_training_records_images_and_backgrounds(tmp_path):
    images = write_shape_dataset(tmp_path / "p", 4, make_square_sampler("ring"))
    paths = sorted(write_shape_dataset(tmp_path / "b", 2, lambda _: [], 1).glob("*.png"))
    haarcli.train(images, paths, tmp_path / "m.json", refine=False, postopt=False, **TINY_OPTIONS)
    record, backgrounds = haarcli.load_model(tmp_path / "m.json").training_record, read_labels(tmp_path / "b")
    assert (len(record.images), len(record.backgrounds), record.is_complete) == (4, 2, True)
    seen = find_seen_images(record, read_labels(images), backgrounds, 1)
    assert seen.is_seen.all() and seen.includes_training_set


@pytest.mark.parametrize("transform", [lambda image: image, reencode_image])
def test_seen_images_and_their_copies_are_not_in_pool(transform):
    images = draw_images(range(20))
    pool = select_pool(create_record(images[:8]), [*map(transform, images)])
    assert pool.mask.tolist() == [False] * 8 + [True] * 12
    assert pool.held_out_images == HeldOutImages.UNSEEN


def test_group_of_seen_image_is_not_in_pool():
    images = draw_images(range(12))
    pool = select_pool(create_record(images[:2]), [*images, wrap_pixels(images[0].load()[:, ::-1].copy())])
    assert pool.mask.tolist() == [False] * 2 + [True] * 10 + [False]


def test_new_frames_of_fixed_camera_are_in_pool():
    frames = draw_camera_frames(range(16))
    pool = select_pool(create_record(frames[:6]), frames)
    assert pool.mask.tolist() == [False] * 6 + [True] * 10
    assert pool.held_out_images == HeldOutImages.NEAR_DUPLICATES


@pytest.mark.parametrize(
    ("seen_count", "pool_size", "expected"),
    [(12, 12, HeldOutImages.SEEN), (8, 12, HeldOutImages.SEEN), (7, 5, HeldOutImages.UNSEEN)],
)
def test_too_few_unseen_objects_put_all_images_in_pool(seen_count, pool_size, expected):
    images = draw_images(range(12))
    pool = select_pool(create_record(images[:seen_count]), images)
    assert (pool.mask.sum(), pool.held_out_images) == (pool_size, expected)


def test_model_without_record_never_gets_complete_record():
    images = draw_images(range(6))
    assert select_pool(None, images).held_out_images == HeldOutImages.UNKNOWN
    record = find_seen_images(None, images[:3], [], 1).updated_record
    assert not find_seen_images(record, images, [], 1).includes_training_set


@pytest.mark.parametrize(
    ("first_image", "background_count", "expected"),
    [(0, 2, True), (1, 2, True), (2, 2, False), (0, 1, False)],
)
def test_training_set_needs_most_images_and_backgrounds(first_image, background_count, expected):
    images, backgrounds = draw_images(range(20)), draw_images([20, 21])
    record = create_record(images[:10], backgrounds)
    seen = find_seen_images(record, images[first_image:], backgrounds[:background_count], 1)
    assert seen.includes_training_set == expected


def test_few_similar_frames_do_not_include_training_set():
    frames = draw_camera_frames(range(13))
    assert not find_seen_images(create_record(frames[:10]), frames[10:], [], 1).includes_training_set


def test_folds_partition_pool_and_backgrounds():
    pool_mask = np.arange(12) % 2 == 0
    folds = np.array(make_folds(draw_images(range(12)), np.arange(12), 9, True, 0, pool_mask))
    assert len(folds) == 3 and (folds[:, :12].sum(axis=0) == pool_mask).all()
    assert (folds[:, 12:].sum(axis=1) == 3).all()
