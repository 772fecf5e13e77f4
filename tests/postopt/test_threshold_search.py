"""The threshold search against a literal Figure 7 of Lienhart and Maydt, and the refit of tree weights."""

import math
from dataclasses import replace

import numpy as np
import pytest

from haarcli.model import FernCascade, Trees
from haarcli.scan import score_channel_windows
from haarcli.training.postopt.threshold_search import (
    MAX_MOVE_COUNT,
    MAX_STEP_COUNT,
    STEP_SIZE,
    is_discrete,
    search_fern_thresholds,
    search_tree_thresholds,
)
from haarcli.training.postopt.tree_stage import StageInputs, refit_tree_weights

POSITIVE_COUNT = 150
NEGATIVE_COUNT = 203  # so that the total is not a multiple of the vector width
LABELS = [1] * POSITIVE_COUNT + [-1] * NEGATIVE_COUNT


def make_stage(seed, count, node_count, discrete):
    """Return trees with poor split thresholds, and inputs whose values are larger for positives."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count * node_count, len(LABELS))) + 0.4 * np.array(LABELS)
    children = {1: [[0, -1]], 2: [[0, 1], [-1, -2]]}[node_count] * count
    sizes = (
        np.repeat(rng.uniform(0.3, 1, count), node_count + 1)
        if discrete
        else rng.uniform(0.3, 1, len(children) + count)
    )
    leaves = sizes * np.tile([-1] * node_count + [1], count)
    splits = rng.normal(0, 0.4, count * node_count)
    trees = Trees(np.arange(count + 1) * node_count, np.arange(count * node_count), children, splits, leaves)
    return trees, StageInputs(values.astype(np.float32), POSITIVE_COUNT, np.zeros(len(LABELS)))


def evaluate_tree(trees, splits, values, tree, window):
    first, node = trees.starts[tree], 0
    while True:
        goes_left = values[first + node][window] < splits[first + node]
        node = trees.children[first + node][0 if goes_left else 1]
        if node <= 0:
            return float(trees.leaf_values[first + tree - node])


def compute_reference_error(trees, splits, values, hit_rate, discrete):
    """Return the false-alarm rate at the best offset b, and the alphas by the AdaBoost rule."""
    weights = [0.5 / POSITIVE_COUNT] * POSITIVE_COUNT + [0.5 / NEGATIVE_COUNT] * NEGATIVE_COUNT
    sums, alphas = [0.0] * len(LABELS), []
    for tree in range(len(trees)):
        outputs, alpha = [evaluate_tree(trees, splits, values, tree, i) for i in range(len(LABELS))], 1
        if discrete:
            outputs = [math.copysign(1, output) for output in outputs]
            errors = [output != label for output, label in zip(outputs, LABELS, strict=True)]
            error = sum(w for w, is_error in zip(weights, errors, strict=True) if is_error) / sum(weights)
            alpha = math.log((1 - error) / error)
            weights = [w * math.exp(alpha * is_error) for w, is_error in zip(weights, errors, strict=True)]
        sums = [total + alpha * output for total, output in zip(sums, outputs, strict=True)]
        alphas.append(alpha)
    offset = -sorted(sums[:POSITIVE_COUNT], reverse=True)[math.ceil(hit_rate * POSITIVE_COUNT) - 1]
    return sum(total + offset >= 0 for total in sums[POSITIVE_COUNT:]) / NEGATIVE_COUNT, alphas


def run_reference_search(trees, values, hit_rate, discrete):
    def compute_error(node, split):
        return compute_reference_error(
            trees, [*splits[:node], split, *splits[node + 1 :]], values, hit_rate, discrete
        )[0]

    splits, move_count = list(trees.splits), 0
    error = compute_error(0, splits[0])  # 3.1
    old_error = error + 1  # 3.2
    while error < old_error:  # 4
        old_error, candidates = error, []
        for node, start in enumerate(splits):  # 4.2
            best = old_error, node, start
            for direction in (1, -1):  # 4.2.1
                last_error = old_error
                for count in range(1, MAX_STEP_COUNT + 1):
                    split = np.float32(
                        float(start) + direction * count * STEP_SIZE * float(values[node].std())
                    )
                    trial_error = compute_error(node, split)
                    if trial_error > last_error:
                        break
                    last_error, best = (
                        trial_error,
                        (trial_error, node, split) if trial_error < best[0] else best,
                    )
            candidates.append(best)
        error, node, split = min(candidates)  # 4.3
        splits[node] = split  # 4.4
        move_count += error < old_error
    return splits, move_count


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize(("count", "node_count"), [(6, 1), (3, 2)])
@pytest.mark.parametrize("discrete", [True, False])
def test_threshold_search_matches_reference_implementation(seed, count, node_count, discrete):
    trees, inputs = make_stage(seed, count, node_count, discrete)
    splits, move_count = run_reference_search(trees, inputs.values, 0.95, discrete)
    error, alphas = compute_reference_error(trees, splits, inputs.values, 0.95, discrete)
    assert 0 < move_count <= MAX_MOVE_COUNT // node_count

    searched = search_tree_thresholds(trees, inputs, 0.95)
    assert searched.splits.tolist() == pytest.approx(splits, abs=1e-6)
    leaves = np.sign(trees.leaf_values) * np.repeat(alphas, node_count + 1) if discrete else trees.leaf_values
    assert searched.leaf_values == pytest.approx(leaves, abs=1e-5)
    assert inputs.compute_false_alarm_rate(inputs.compute_scores(searched), 0.95) == error


def test_discrete_stage_is_recognised_by_leaf_values():
    trees, _ = make_stage(0, 4, 2, discrete=True)
    assert is_discrete(trees)
    assert not is_discrete(replace(trees, leaf_values=trees.leaf_values + 0.01))
    assert not is_discrete(replace(trees, leaf_values=np.abs(trees.leaf_values)))


def test_refit_recovers_true_log_odds():
    """Independent stumps with accuracies p of 60%, 75% and 90% have optimal weights log(p / (1 - p))."""
    rng, accuracies = np.random.default_rng(0), np.array([0.6, 0.75, 0.9])
    labels = np.repeat([1, -1], 50_000)
    values = np.where(rng.random((3, len(labels))) < accuracies[:, None], labels, -labels).astype(np.float32)
    inputs = StageInputs(values, 50_000, np.zeros(len(labels)))
    trees = Trees(np.arange(4), np.arange(3), [[0, -1]] * 3, np.zeros(3), [-1, 1] * 3)
    refitted, odds = refit_tree_weights(trees, inputs), np.log(accuracies / (1 - accuracies))
    assert refitted.leaf_values[1::2] / refitted.leaf_values[-1] == pytest.approx(odds / odds[-1], abs=0.02)
    assert inputs.compute_scores(refitted).std() == pytest.approx(
        inputs.compute_scores(trees).std(), rel=1e-3
    )
    assert is_discrete(refitted)


@pytest.mark.parametrize("seed", range(3))
def test_refit_corrects_inverted_trees(seed):
    rng, labels = np.random.default_rng(seed), np.repeat([1, -1], 4000)
    values = (rng.normal(size=(20, len(labels))) + 0.5 * labels).astype(np.float32)
    inputs = StageInputs(values, 4000, np.zeros(len(labels)))
    leaves = np.outer(rng.uniform(-1, 0.5, 20), [-1, 1]).ravel()
    trees = Trees(np.arange(21), np.arange(20), [[0, -1]] * 20, rng.normal(0, 1, 20), leaves)
    assert inputs.compute_false_alarm_rate(inputs.compute_scores(trees), 0.95) > 0.9
    assert (
        inputs.compute_false_alarm_rate(inputs.compute_scores(refit_tree_weights(trees, inputs)), 0.95) < 0.1
    )


def test_constant_features_leave_stage_unchanged():
    trees, inputs = make_stage(0, 3, 1, discrete=False)
    flat = replace(inputs, values=np.zeros_like(inputs.values))
    result = refit_tree_weights(search_tree_thresholds(trees, flat, 0.95), flat)
    assert result.splits.tolist() == trees.splits.tolist()
    assert result.leaf_values == pytest.approx(trees.leaf_values, rel=1e-3)


def test_fern_search_moves_threshold_between_classes():
    rng = np.random.default_rng(0)
    windows = rng.integers(128, size=(600, 320)).astype(np.uint8)
    windows[:, 7] = rng.integers(20, 40, 600)
    windows[:, 5] = windows[:, 7] + np.append(rng.integers(30, 60, 300), rng.integers(0, 30, 300))
    cascade = FernCascade(8, 8, [[[5, 7, 22], [9, -1, 0]]], [[64, -64, 0, 0]], [0, 1], [-(2**15)])
    moved = search_fern_thresholds(cascade, 0, windows, 300, score_channel_windows(cascade, windows), 0.99)
    assert moved.tests.tolist() == [[[5, 7, 30], [9, -1, 0]]]
