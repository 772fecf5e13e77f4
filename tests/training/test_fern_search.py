"""The kernel that selects a fern's tests, against brute force."""

import numpy as np
import pytest

from haarcli.jit import LANES, Kernel
from haarcli.training.backends.kernels.ferns import L2_REGULARISATION

TEST_COUNT = 4 * LANES
WORD_COUNT = 12
WINDOW_COUNT = 32 * WORD_COUNT

select_fern_tests = Kernel("training.backends.kernels.ferns.select_fern_tests")


def pack_bits(bits):
    return np.packbits(bits, axis=-1, bitorder="little").view(np.int32)


def compute_gain(leaf_indices, is_positive):
    positives = np.bincount(leaf_indices[is_positive], minlength=32)
    negatives = np.bincount(leaf_indices[~is_positive], minlength=32)
    negatives = negatives * positives.sum() / negatives.sum()
    return ((positives - negatives) ** 2 / (positives + negatives + L2_REGULARISATION)).sum()


@pytest.mark.parametrize("depth", [1, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_fern_test_selection_matches_brute_force(depth, seed):
    rng, is_positive = np.random.default_rng(seed), np.arange(WINDOW_COUNT) < WINDOW_COUNT // 2
    true_rates = np.where(is_positive, *rng.uniform(0.3, 0.7, (2, TEST_COUNT, 1)))
    results = rng.random((TEST_COUNT, WINDOW_COUNT)) < true_rates
    is_active = rng.random(WINDOW_COUNT) < np.where(is_positive, 0.9, 0.5)
    leaf_masks, selected = np.zeros((2**depth, WORD_COUNT), np.int32), np.zeros(depth, np.int64)
    leaf_masks[0] = pack_bits(is_active)
    interleaved = pack_bits(results).reshape(-1, LANES, WORD_COUNT).transpose(0, 2, 1).copy()
    scratch = np.empty(2**depth, np.int64), np.empty(TEST_COUNT << depth, np.int32)
    select_fern_tests(interleaved, TEST_COUNT, WORD_COUNT, depth, leaf_masks, *scratch, selected)

    results, is_positive = results[:, is_active].astype(int), is_positive[is_active]
    leaf_indices = np.zeros(is_active.sum(), int)
    for level, test in enumerate(selected):
        gains = [compute_gain(leaf_indices + (row << level), is_positive) for row in results]
        assert gains[test] == pytest.approx(max(gains), rel=1e-5)
        leaf_indices += results[test] << level
    leaf_sizes = np.bitwise_count(leaf_masks.view(np.uint32)).sum(axis=1)
    assert leaf_sizes.tolist() == np.bincount(leaf_indices, minlength=2**depth).tolist()
