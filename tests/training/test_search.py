"""The Haar feature pool, split search, weighted resampling, and boosting of Haar and LBP trees."""

import naive
import numpy as np
import pytest
from toy_data import make_tree_config

from haarcli.model import HaarFeaturePool, TreeView, lattices
from haarcli.scan import HaarFeatureEvaluator, PatchBuffer, PatchScorer, compute_feature_values
from haarcli.training.backends.boosting import find_threshold, resample_by_weight
from haarcli.training.backends.haar import HaarSplitSearch
from haarcli.training.backends.registry import create_tree_backend

POSITIVE_COUNT = 200  # the first windows that a booster receives


def make_noise_windows(count, size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size[1], size[0]), np.uint8)


def create_booster(windows, **overrides):
    """Return a booster for `windows`, and its backend."""
    config = make_tree_config(windows.shape[:0:-1], **overrides)
    backend, rng = create_tree_backend(config, 2), np.random.default_rng(0)
    return backend.create_booster(
        windows, POSITIVE_COUNT, np.zeros(len(windows)), config.boosting, rng
    ), backend


def test_basic_pool_size_matches_viola_jones():
    assert len(HaarFeaturePool((24, 24), "basic")) == 162_336


@pytest.mark.parametrize(("feature_set", "prototype_count"), [("basic", 5), ("upright", 8), ("extended", 14)])
def test_pool_enumerates_each_valid_feature_once(feature_set, prototype_count):
    pool = HaarFeaturePool((9, 7), feature_set)
    rows = np.mgrid[:prototype_count, :10, :8, 1:10, 1:8].reshape(5, -1).T
    features = pool.build_features(rows)
    corners = lattices.compute_corners(features.rects[features.starts[:-1]])
    expected = rows[((corners >= 0) & (corners <= (9, 7))).all(axis=(1, 2))]
    assert sorted(pool.sample_features(10**6, np.random.default_rng(0)).tolist()) == expected.tolist()
    weighted_areas = features.weights * lattices.count_pixels(features.rects)
    assert not np.add.reduceat(weighted_areas, features.starts[:-1]).any()


@pytest.mark.parametrize("feature_set", ["upright", "extended"])
@pytest.mark.parametrize("size", [(20, 20), (13, 31), (70, 12)])
def test_feature_values_match_brute_force(feature_set, size):
    rng, pool, windows = (
        np.random.default_rng(1),
        HaarFeaturePool(size, feature_set),
        make_noise_windows(37, size),
    )
    rows = pool.sample_features(300, rng)
    rows = np.concatenate([rows, pool.perturb_features(rows[::10], 5, rng)])
    features = pool.build_features(rows)
    inverse_norms, _ = naive.compute_inverse_norms(windows, lattices.get_inner_rect(*size))
    expected = [
        naive.compute_haar_values(windows, features, index, inverse_norms) for index in range(len(rows))
    ]
    actual = HaarFeatureEvaluator(pool, 2).compute_values(PatchBuffer(windows), np.arange(37), rows)
    np.testing.assert_array_equal(actual[:, :37], expected)
    np.testing.assert_array_equal(compute_feature_values(features, windows), expected)


@pytest.mark.parametrize("seed", range(3))
def test_split_search_approaches_exhaustive_gain(seed):
    rng, windows = np.random.default_rng(seed), make_noise_windows(600, (8, 8), seed)
    windows[:300, 2:5, 3:6] //= 4
    windows[:300, 2:5, 3:6] += 60
    weights = rng.dirichlet(np.full(600, 3.0))
    weighted_labels = weights * np.repeat([1, -1], 300)
    search = HaarSplitSearch((8, 8), "extended", 0, 1)
    values = compute_feature_values(search.build_features(search.pool.sample_features(10**6, rng)), windows)
    order = values.argsort(axis=1)[:, :-1]
    left_sums, left_weights = weighted_labels[order].cumsum(1), weights[order].cumsum(1)
    right_sums = weighted_labels.sum() - left_sums
    best_gain = (left_sums**2 / left_weights + right_sums**2 / (1 - left_weights)).max()
    goes_left = search.find_best_split(
        PatchBuffer(windows), np.arange(600), weights, 300, False, rng
    ).goes_left
    gain = sum(weighted_labels[side].sum() ** 2 / weights[side].sum() for side in (goes_left, ~goes_left))
    assert gain > 0.97 * best_gain


def test_split_search_reuses_screening_only_in_late_rounds_of_a_stage(monkeypatch):
    rng, search, candidate_counts = np.random.default_rng(0), HaarSplitSearch((8, 8), "basic", 0, 1), []
    screen_features = search._screen_features

    def record_screening(samples, count, rng):
        candidate_counts.append(count)
        return screen_features(samples, count, rng)

    monkeypatch.setattr(search, "_screen_features", record_screening)
    for seed, round_count in enumerate((33, 1)):
        windows = make_noise_windows(200, (8, 8), seed)
        patches = PatchBuffer(windows)
        for _ in range(round_count):
            split = search.find_best_split(patches, np.arange(200), rng.random(200), 100, False, rng)
            values = compute_feature_values(search.build_features(split.feature[None]), windows)
            assert np.array_equal(values[0] < split.threshold, split.goes_left)
    assert candidate_counts == [32] * 24 + [96] * 3 + [32]


@pytest.mark.parametrize(("sample_counts", "boundaries"), [([100], []), ([16, 300], [30])])
@pytest.mark.parametrize("seed", range(3))
def test_resampling_repeats_indices_in_proportion_to_weight(sample_counts, boundaries, seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(50) ** 4 * (np.arange(50) % 10 > 0)
    indices = resample_by_weight(weights, sample_counts, rng, boundaries)
    assert indices.tolist() == sorted(indices)
    repeat_counts = np.split(np.bincount(indices, minlength=50), boundaries)
    for actual, stratum, count in zip(
        repeat_counts, np.split(weights, boundaries), sample_counts, strict=True
    ):
        assert actual.sum() == count
        assert np.abs(actual - count * stratum / stratum.sum()).max() < 1


@pytest.mark.parametrize(
    ("features", "algorithm"),
    [("extended", "gentle"), ("extended", "discrete"), ("extended", "real"), ("lbp", "gentle")],
)
@pytest.mark.parametrize("depth", [1, 3])
def test_scan_scores_match_booster_scores(features, algorithm, depth):
    windows = make_noise_windows(500, (12, 10))
    windows[:POSITIVE_COUNT, :5] //= 2
    windows[:POSITIVE_COUNT, :5] += 50
    booster, backend = create_booster(windows, features=features, algorithm=algorithm, depth=depth)
    assert all(booster.run_round() for _ in range(8))
    stage = backend.build_stage(booster, {8: -100})
    assert stage.trees.depths.max() == depth - 1
    scores = PatchScorer(TreeView(stage)).score_patches(windows) + stage.effective_thresholds
    np.testing.assert_allclose(scores, booster.scores, atol=1e-4)
    assert np.mean((booster.scores > 0) == (np.arange(500) < POSITIVE_COUNT)) > 0.8


def test_discrete_adaboost_derives_alpha_from_weighted_error():
    booster, _ = create_booster(make_noise_windows(400, (8, 8)), algorithm="discrete", features="basic")
    labels, weights = np.repeat([1, -1], POSITIVE_COUNT), np.full(400, 1 / 400)
    for _ in range(4):
        previous_scores = booster.scores.copy()
        booster.run_round()
        outputs = booster.scores - previous_scores
        is_error = outputs * labels < 0
        alpha = np.log((1 - weights[is_error].sum()) / weights[is_error].sum())
        np.testing.assert_allclose(np.abs(outputs), alpha, rtol=1e-4)
        weights *= np.exp(alpha * is_error)
        weights /= weights.sum()


@pytest.mark.parametrize(("hit_rate", "expected"), [(1, 0), (0.998, 2), (0.9985, 1), (0.5, 500)])
def test_stage_threshold_achieves_hit_rate(hit_rate, expected):
    assert find_threshold(np.arange(1000.0)[::-1], hit_rate) == expected
