"""Grouping of near-duplicates, folds, validation samples and the bootstrap interval."""

import cv2
import numpy as np
import pytest

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.evaluation import FALSE_POSITIVE, Matches
from haarcli.training.class_trainer import Fold
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.dataset import TrainingSet
from haarcli.training.data.inputs import JobInputs
from haarcli.training.fern_class_trainer import MAX_VALIDATION_IMAGE_COUNT, FernClassTrainer
from haarcli.training.postopt.dataset import PostoptDataset
from haarcli.training.postopt.fine_tuning import FineTuning
from haarcli.training.tree_class_trainer import TreeClassTrainer, hold_out_items
from haarcli.training.validation.folds import bootstrap_average_precision, make_group_folds, sample_stratified
from haarcli.training.validation.similarity import group_similar_images, read_thumbnails

BOX = np.array([[30.0, 30, 20, 20, 0]])


def make_texture(seed):
    noise = np.random.default_rng(seed).integers(40, 200, (12, 12), np.uint8)
    return cv2.resize(noise, (96, 96), interpolation=cv2.INTER_CUBIC)


def make_image(pixels=None, boxes=BOX):
    return LabelledImage("image", "test", boxes, pixels=pixels)


def create_trainer(trainer_type, images):
    trainer = trainer_type("a", JobInputs(images, [], [], "test"), TrainingOptions(), 1, False)
    trainer.data = TrainingSet(trainer.images, [], trainer.plans, 1)
    return trainer


def rotate_image(pixels, degrees):
    return cv2.warpAffine(pixels, cv2.getRotationMatrix2D((47.5, 47.5), degrees, 1), (96, 96))


AUGMENTATIONS = {
    "flip": lambda pixels: cv2.flip(pixels, 1),
    "right_angle": lambda pixels: rotate_image(pixels, 90),
    "rotation": lambda pixels: rotate_image(pixels, 20),
    "crop": lambda pixels: pixels[14:, 4:86].copy(),
    "gain": lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.7, beta=20),
    "camera_pan": lambda pixels: np.roll(pixels, 7, axis=1),
}


def group_images(images):
    return group_similar_images(images, read_thumbnails(images, 1), 1)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_copies_are_grouped_with_their_original_only(name):
    originals = [make_texture(seed) for seed in range(8)]
    images = [make_image(pixels) for pixels in [*originals, *map(AUGMENTATIONS[name], originals)]]
    original_groups, copy_groups = group_images(images).reshape(2, -1).tolist()
    assert copy_groups == original_groups
    assert len(set(original_groups)) == 8


def test_similar_crops_are_grouped_only_if_they_are_copies():
    crops = [cv2.addWeighted(make_texture(0), 0.7, make_texture(seed), 0.3, 0) for seed in range(1, 7)]
    images = [make_image(pixels, None) for pixels in crops + [cv2.flip(crop, 1) for crop in crops]]
    original_groups, copy_groups = group_images(images).reshape(2, -1).tolist()
    assert copy_groups == original_groups
    assert len(set(original_groups)) == 6


def test_fixed_camera_gets_three_folds():
    groups = group_images([make_image(make_texture(0))] * 30)
    assert np.bincount(make_group_folds(groups, np.ones(30), 3)).tolist() == [10, 10, 10]


def test_single_group_is_split_into_consecutive_runs():
    assert make_group_folds(np.zeros(6), np.ones(6), 3).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("seed", range(5))
def test_folds_preserve_groups_and_balance_objects_and_empty_images(seed):
    groups, object_counts = np.tile(np.arange(60), 3), np.tile([0] * 54 + [2] * 6, 3)
    folds = make_group_folds(groups, object_counts, 3, seed)
    assert (folds.reshape(3, -1) == folds[:60]).all()
    assert np.bincount(folds, object_counts).tolist() == [12, 12, 12]
    assert np.bincount(folds).tolist() == [60, 60, 60]


@pytest.mark.parametrize(("object_counts", "fold_count"), [([5, 0, 0], 1), ([1, 50, 0], 2), ([9, 9, 0], 2)])
def test_every_fold_has_objects(object_counts, fold_count):
    folds = make_group_folds(np.arange(3), object_counts, 3)
    assert (np.bincount(folds, object_counts) > 0).tolist() == [True] * fold_count


def test_fern_folds_do_not_split_groups():
    trainer = create_trainer(FernClassTrainer, [make_image(make_texture(seed)) for seed in range(18)])
    folds = trainer.make_folds(np.tile(np.arange(6), 3))
    assert len(folds) == 3
    assert all((fold.image_mask.reshape(3, -1) == fold.image_mask[:6]).all() for fold in folds)


def test_tree_fold_holds_out_all_copies_of_image():
    images = [make_image(make_texture(seed)) for seed in range(10)] * 3
    [fold] = create_trainer(TreeClassTrainer, images).make_folds(group_images(images))
    assert fold.object_mask.tolist() == fold.image_mask.tolist() == fold.image_mask[:10].tolist() * 3
    assert fold.image_mask.sum() == 3


def test_tree_fold_keeps_only_image_with_background_for_training():
    images = [make_image(make_texture(seed), None) for seed in range(9)] + [make_image(make_texture(9))]
    trainer = create_trainer(TreeClassTrainer, images)
    # Moving the labelled image's group through every position puts it in the held-out fold once.
    folds = [trainer.make_folds(np.roll(np.arange(10), shift))[0] for shift in range(10)]
    assert sum(fold.object_mask[9] for fold in folds) == 1
    assert not any(fold.image_mask[9] for fold in folds)


def test_tree_fold_does_not_split_source_images():
    sources = np.repeat(np.arange(50), np.random.default_rng(0).integers(1, 9, 50))
    is_held_out = hold_out_items(sources, np.ones_like(sources), 1000, 0)
    assert 0.08 < is_held_out.mean() < 0.12
    assert not set(sources[is_held_out]) & set(sources[~is_held_out])
    assert hold_out_items(np.zeros(100, int), np.ones(100, int), 1000, 0).sum() == 10


@pytest.mark.parametrize(("trainer_type", "held_out_count"), [(TreeClassTrainer, 3), (FernClassTrainer, 10)])
def test_training_data_excludes_held_out_images(trainer_type, held_out_count):
    trainer = create_trainer(trainer_type, [make_image(make_texture(seed)) for seed in range(30)])
    fold = trainer.make_folds(np.arange(30))[0]
    crops, backgrounds = trainer.select_training_data(0, trainer.plans[0].config, fold)
    assert fold.image_mask.sum() == held_out_count
    assert [crop.image_index for crop in crops] == np.flatnonzero(~fold.image_mask).tolist()
    assert len(backgrounds) == 30 - held_out_count


def test_validation_samples_include_objects_listed_after_many_empty_images():
    pixels, mask = make_texture(0), np.ones(1020, bool)
    images = [make_image(pixels, NO_BOXES)] * 1000 + [make_image(pixels)] * 20
    trainer = create_trainer(FernClassTrainer, images)
    fern_sample = trainer.build_validation_images(Fold(mask, mask[:20]), trainer.plans[0].config)
    postopt_sample = FineTuning(PostoptDataset(images, [], [mask], 0)).sample_validation_images(0)
    for sample in (fern_sample, postopt_sample):
        assert (len(sample), sum(len(image.boxes) for image in sample)) == (MAX_VALIDATION_IMAGE_COUNT, 20)


def test_stratified_sample_preserves_empty_fraction_and_spans_input():
    indices = np.array(sample_stratified([make_image()] * 800 + [make_image(boxes=NO_BOXES)] * 200, 100, 0))
    assert (len(indices), (indices >= 800).sum()) == (100, 20)
    assert 30 <= (indices < 400).sum() <= 50


def test_bootstrap_interval_narrows_with_more_groups_but_not_with_more_copies():
    hit, miss = (
        Matches(objects=BOX, boxes=BOX, scores=np.array([score]), matched=np.array([index]))
        for score, index in ((2.0, 0), (1.0, FALSE_POSITIVE))
    )
    matches = [hit, miss] * 10
    interval = bootstrap_average_precision(matches, np.arange(20))
    assert interval == pytest.approx((0.32, 0.68), abs=0.05)  # binomial: 0.5 +- 1.645 * 0.5 / sqrt(20)
    assert bootstrap_average_precision(matches * 9, np.tile(np.arange(20), 9)) == pytest.approx(interval)
    assert bootstrap_average_precision(matches * 9, np.arange(180)) == pytest.approx((0.44, 0.56), abs=0.02)
    assert bootstrap_average_precision(matches, np.zeros(20)) is None
