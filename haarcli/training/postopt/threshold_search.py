"""Figure 7 of Lienhart and Maydt.

Move one split threshold at a time, to lower the false alarms at a hit rate.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from haarcli.jit import LANES, Kernel
from haarcli.model import FernCascade, Trees, expand_range_indices, ferns
from haarcli.training.backends.boosting import MIN_ERROR
from haarcli.training.postopt.tree_stage import StageInputs, compute_leaf_ranges, scale_trees

STEP_SIZE = 0.1  # standard deviations of a split's feature
MAX_STEP_COUNT = 8  # in each direction
MAX_MOVE_COUNT = 12  # for stumps; each move tries every split, so more would take longer than training
SINGLE_SWEEP = 0  # in place of a move count: each split in turn makes its best move

_replay_adaboost = Kernel("training.postopt.kernels.replay_adaboost")


class _FixedWeightStage:
    """A stage whose leaf values stay as they are. `outputs` is (weak classifiers, windows)."""

    def __init__(self, outputs: np.ndarray, inputs: StageInputs) -> None:
        self._outputs, self._scores = outputs, inputs.carried_sums.astype(np.float32) + outputs.sum(axis=0)

    def predict_scores(self, index: int, outputs: np.ndarray) -> np.ndarray:
        """Return the stage's scores if the weak classifier at `index` had these `outputs`."""
        return self._scores + (outputs - self._outputs[index])

    def set_outputs(self, index: int, outputs: np.ndarray) -> None:
        self._scores = self.predict_scores(index, outputs)
        self._outputs[index] = outputs


class _DiscreteAdaBoostStage:
    """A change to one tree alters the sample weights and alphas of all that follow it."""

    def __init__(self, trees: Trees, inputs: StageInputs) -> None:
        self.trees = replace(trees, leaf_values=np.sign(trees.leaf_values))
        self._labels = np.where(inputs.is_positive, 1, -1).astype(np.float32)
        self._windows, padding = slice(len(self._labels)), -len(self._labels) % LANES
        self._errors = np.pad(
            inputs.compute_outputs(self.trees) != self._labels, ((0, 0), (0, padding))
        ).astype(np.uint8)
        weights = np.pad(inputs.compute_weights(0.5), (0, padding))
        self._initial_state = np.array([weights, np.zeros_like(weights)])  # weights and margins
        self._alphas, self._round, self._state = np.empty(len(trees)), 0, self._initial_state

    def predict_scores(self, index: int, outputs: np.ndarray) -> np.ndarray:
        if index < self._round:
            self._round, self._state = 0, self._initial_state
        if index > self._round:
            self._round, self._state = index, self._replay_rounds(self._state, self._round, index)
        saved_errors = self._errors[index].copy()
        self._errors[index, self._windows] = outputs != self._labels
        _, margins = self._replay_rounds(self._state, index, len(self.trees))
        self._errors[index] = saved_errors
        return margins[self._windows] * self._labels

    def set_outputs(self, index: int, outputs: np.ndarray) -> None:
        self._errors[index, self._windows] = outputs != self._labels
        self._round, self._state = 0, self._initial_state

    def compute_alphas(self) -> np.ndarray:
        self._replay_rounds(self._initial_state, 0, len(self.trees))
        return self._alphas

    def _replay_rounds(self, state: np.ndarray, start: int, end: int) -> np.ndarray:
        state = state.copy()
        _replay_adaboost(self._errors, state.shape[1], start, end, MIN_ERROR, *state, self._alphas)
        return state


def is_discrete(trees: Trees) -> bool:
    """Discrete AdaBoost gives each tree only the leaf values alpha and -alpha."""
    lowest, highest = compute_leaf_ranges(trees)
    alphas = np.repeat(highest, np.diff(trees.starts) + 1)
    return bool((lowest < 0).all()) and np.allclose(np.abs(trees.leaf_values), alphas, rtol=1e-5, atol=0)


def search_tree_thresholds(
    trees: Trees, inputs: StageInputs, hit_rate: float, move_count: int = MAX_MOVE_COUNT
) -> Trees:
    """Return `trees` with better split thresholds and, for Discrete AdaBoost, the matching alphas."""
    if trees.splits.ndim > 1:  # an LBP split is a set of codes, which has no order to move along
        return trees
    replays = move_count and is_discrete(trees) and not inputs.carried_sums.any()
    discrete = _DiscreteAdaBoostStage(trees, inputs) if replays else None
    unweighted = discrete.trees if discrete else trees
    splits = _search_thresholds(
        discrete or _FixedWeightStage(inputs.compute_outputs(trees), inputs),
        trees.splits,
        expand_range_indices(trees.starts),
        STEP_SIZE * inputs.values.std(axis=1).astype(float),
        lambda tree, thresholds: inputs.compute_subtree_outputs(unweighted, thresholds, trees.starts[tree]),
        lambda scores: inputs.compute_false_alarm_rate(scores, hit_rate),
        move_count and max(1, move_count * len(trees) // len(trees.splits)),
    )
    moved = replace(unweighted, splits=splits)
    return scale_trees(moved, discrete.compute_alphas()) if discrete else moved


def search_fern_thresholds(
    cascade: FernCascade,
    first_fern: int,
    windows: np.ndarray,
    positive_count: int,
    scores: np.ndarray,
    hit_rate: float,
) -> FernCascade:
    """Return `cascade` with better test thresholds from `first_fern` on. `scores` are those of `windows`."""
    tests, depth = cascade.tests[first_fern:].reshape(-1, 3), cascade.depth
    cells = windows.take(tests[:, : ferns.TEST_THRESHOLD].T.ravel(), axis=1).T.astype(np.int8, order="C")
    first_cells, second_cells = cells.reshape(2, len(tests), -1)
    values = first_cells - second_cells * (tests[:, [ferns.TEST_SECOND_CELL]] != ferns.NO_CELL)
    leaf_values = (cascade.leaf_values[first_fern:] * ferns.LEAF_UNIT).astype(np.float32)
    bit_positions = np.arange(depth, dtype=np.uint8)[:, None]

    def compute_outputs(fern: int, thresholds: np.ndarray) -> np.ndarray:
        rows = slice(fern * depth, (fern + 1) * depth)
        results = values[rows] < thresholds[rows, None].clip(-128, 127).astype(np.int8)
        return leaf_values[fern].take((results.view(np.uint8) << bit_positions).sum(axis=0, dtype=np.uint8))

    outputs = np.array(
        [compute_outputs(fern, tests[:, ferns.TEST_THRESHOLD]) for fern in range(len(leaf_values))]
    )
    inputs = StageInputs(values, positive_count, scores - outputs.sum(axis=0))
    thresholds = _search_thresholds(
        _FixedWeightStage(outputs, inputs),
        tests[:, ferns.TEST_THRESHOLD],
        np.arange(len(tests)) // depth,
        np.ceil(STEP_SIZE * values.std(axis=1)),
        compute_outputs,
        lambda scores: inputs.compute_false_alarm_rate(scores, hit_rate),
        SINGLE_SWEEP,
    )
    moved_tests = cascade.tests.copy()
    moved_tests[first_fern:, :, ferns.TEST_THRESHOLD] = thresholds.clip(-128, 127).reshape(-1, depth)
    return replace(cascade, tests=moved_tests)


def _search_thresholds(
    stage: _FixedWeightStage | _DiscreteAdaBoostStage,
    thresholds: np.ndarray,
    classifier_indices: np.ndarray,
    steps: np.ndarray,
    compute_outputs: Callable[[int, np.ndarray], np.ndarray],
    compute_error: Callable[[np.ndarray], float],
    move_count: int,
) -> np.ndarray:
    """Step 4 of Figure 7. `thresholds`, `classifier_indices` and `steps` have an entry for each node."""
    thresholds, nodes = thresholds.copy(), range(len(thresholds))

    def predict_outputs(node: int, threshold: float) -> np.ndarray:
        moved = thresholds.copy()
        moved[node] = threshold
        return compute_outputs(classifier_indices[node], moved)

    def predict_error(node: int, threshold: float) -> float:
        return compute_error(
            stage.predict_scores(int(classifier_indices[node]), predict_outputs(node, threshold))
        )

    def search_node(node: int, error: float) -> tuple[float, int, float]:
        """Step 4.2.1: go up and then down, for as long as the error does not rise."""
        start = float(thresholds[node])
        best = error, node, start
        for step in (steps[node], -steps[node]):
            previous_error = error
            for threshold in start + step * np.arange(1, MAX_STEP_COUNT + 1):
                if (new_error := predict_error(node, threshold)) > previous_error:
                    break
                previous_error = new_error
                if new_error < best[0]:
                    best = new_error, node, threshold
        return best

    error = predict_error(0, thresholds[0])
    for candidates in (nodes for _ in range(move_count)) if move_count else ([node] for node in nodes):
        if not error:
            break
        best_error, node, threshold = min(search_node(node, error) for node in candidates)
        if best_error < error:
            stage.set_outputs(classifier_indices[node], predict_outputs(node, threshold))
            error, thresholds[node] = best_error, threshold
        elif move_count:
            break
    return thresholds
