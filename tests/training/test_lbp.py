"""LBP features, their split search, and training with them. test_search.py covers boosting."""

import itertools

import naive
import numpy as np
import pytest
import toy_data

import haarcli
from haarcli.model import LbpFeatures
from haarcli.scan import REJECTED, PatchBuffer
from haarcli.training.backends.lbp import (
    LbpBackend,
    LbpSplitSearch,
    compute_lbp_codes,
    find_best_partition,
    sample_lbp_features,
)


def test_lbp_pool_matches_opencv_size_and_fits_window():
    rng = np.random.default_rng(0)
    features = sample_lbp_features((24, 24), 10**6, rng)
    assert len(np.unique(features, axis=0)) == 8464
    assert LbpFeatures(features).fits_window(24, 24)
    assert LbpFeatures(sample_lbp_features((40, 7), 50, rng)).fits_window(40, 7)


@pytest.mark.parametrize(("size", "count"), [((6, 6), 1), ((19, 8), 37), ((7, 33), 16)])
def test_lbp_codes_match_brute_force(size, count):
    rng = np.random.default_rng(count)
    windows = rng.integers(0, 4, (count, *size[::-1]), np.uint8) * 85  # four grey levels cause many ties
    features = sample_lbp_features(size, 600, rng)
    codes = compute_lbp_codes(PatchBuffer(windows), size, features, 2)[:, :count]
    np.testing.assert_array_equal(codes, [naive.compute_lbp_codes(windows, feature) for feature in features])


@pytest.mark.parametrize("minimises_error", [False, True])
def test_best_partition_matches_exhaustive_search(minimises_error):
    def compute_gain(histogram, is_left):
        positives, negatives = histogram @ np.column_stack([is_left, ~is_left])
        label_sums = positives - negatives
        return (abs(label_sums) if minimises_error else label_sums**2 / (positives + negatives)).sum()

    partitions = np.array(list(itertools.product([False, True], repeat=7)))[1:-1]
    for seed in range(10):
        histograms = np.random.default_rng(seed).random((3, 2, 7))
        feature_index, is_left = find_best_partition(histograms, minimises_error)
        expected = max(itertools.starmap(compute_gain, itertools.product(histograms, partitions)))
        assert compute_gain(histograms[feature_index], is_left) == pytest.approx(expected)


def test_lbp_search_finds_only_separating_feature():
    rng = np.random.default_rng(0)
    windows = rng.integers(0, 256, (600, 12, 15), np.uint8)
    windows[:300, 5:8, 9:12] = [(255, 0, 255), (255, 128, 0), (0, 0, 255)]
    windows[300:, 5:8, 9:12] = [(0, 255, 0), (0, 128, 255), (255, 255, 0)]
    windows[::2, 5:8, 9:12] //= 8  # this contrast is too low for a feature with larger cells
    search = LbpSplitSearch((15, 12), 1)
    split = search.find_best_split(PatchBuffer(windows), np.arange(600), np.ones(600), 300, False, rng)
    assert split.goes_left.tolist() == [False] * 300 + [True] * 300


def test_empty_lbp_view_accepts_constant_window():
    """LBP has no variance threshold, so constant windows must be mined as negatives."""
    backend = LbpBackend(toy_data.make_tree_config(features="lbp"), 1)
    assert backend.score_windows(backend.create_empty_view(), np.zeros((1, 14, 14), np.uint8)) > REJECTED


@pytest.mark.parametrize("file_name", ["model.xml", "model.json"])
def test_trained_lbp_model_detects_unseen_objects(toy, tmp_path, file_name):
    options = {"features": "lbp", "size": (16, 16), "num_pos": 1500, "num_neg": 600, "stages": 9}
    haarcli.train(toy / "photos", None, tmp_path / file_name, **options)
    detector, rng = haarcli.Detector(tmp_path / file_name, min_score=0), np.random.default_rng(9)
    samples = [toy_data.draw_glyph_image(rng) for _ in range(20)]
    errors = [np.abs(detector.detect(image).boxes[:1] - box).max(axis=1) / box[2] for image, box in samples]
    assert (np.concatenate(errors) < 0.25).sum() >= 18
    assert haarcli.load_model(tmp_path / file_name).view.cascade.is_lbp


def test_lbp_training_rejects_postopt_without_refit(toy):
    with pytest.raises(haarcli.HaarError, match="--no-refit requires --postopt and Haar features"):
        haarcli.train(toy / "photos", features="lbp", postopt=True, refit=False)
