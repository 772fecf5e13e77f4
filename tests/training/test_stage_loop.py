"""The booster, the stage loop on synthetic windows, and the rules for thresholds and for stopping."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from toy_data import make_tree_config

from haarcli.model import FERN_SCAN_PARAMS, SOFT_TREE_SCAN_PARAMS
from haarcli.progress import ignore_progress, show_stage_progress
from haarcli.scan import REJECTED, PatchScorer
from haarcli.training.backends.boosting import Booster, WeakClassifier
from haarcli.training.cascade_trainer import CascadeState
from haarcli.training.config.ferns import FernConfig
from haarcli.training.data.mining import MinedNegatives
from haarcli.training.fern_cascade_trainer import REFERENCE_FERN_COUNT, select_thresholds
from haarcli.training.tree_cascade_trainer import (
    MAX_PLATEAU_COUNT,
    TRUSTED_ACCEPTANCE_RATE,
    TreeCascadeTrainer,
    boost_to_target,
    count_plateau_stages,
    find_stop_reason,
)
from haarcli.training.validation.matching import Metrics

SOFT_CONFIG = make_tree_config(
    (8, 8),
    SOFT_TREE_SCAN_PARAMS,
    stage_count=3,
    is_cumulative=True,
    hit_rate=0.95,
    false_alarm_rate=0.3,
    occlusion_probability=0.0,
)
PLATEAU_CONFIG = SOFT_CONFIG.override_fields(
    stage_count=None,
    is_cumulative=False,
    hit_rate=0.998,
    false_alarm_rate=0.01,
    max_tree_count=8,
    positive_count=200,
    negative_count=200,
)


class FixedLearner:
    def __init__(self, leaf_indices):
        self._classifier = WeakClassifier("splits", leaf_indices, 4)

    def fit_weak_classifier(self, weights, rng):
        return self._classifier


@pytest.mark.parametrize("learning_rate", [1, 0.25])
def test_booster_assigns_gentle_leaf_values_for_any_learner(learning_rate):
    config, learner = (
        make_tree_config(learning_rate=learning_rate),
        FixedLearner(np.repeat([0, 1, 1, 2], [300, 100, 200, 200])),
    )
    booster = Booster(learner, config.boosting, 400, np.zeros(800), np.random.default_rng(0))
    thresholds = boost_to_target(booster, config, 0, ignore_progress)
    [leaf_values] = booster.leaf_values
    expected = learning_rate * np.array([300 / 301, -100 / 301, -200 / 201, 0])
    np.testing.assert_allclose(leaf_values, expected, rtol=1e-6)
    assert (booster.splits, thresholds) == (["splits"], {1: leaf_values[1]})


class StubBackgrounds:
    def __len__(self):
        return 1

    def count_window_positions(self, max_count):
        return max_count


class NoiseTrainer(TreeCascadeTrainer):
    """Its windows are noise, in which positives have a faint bright patch. It keeps the latest of each class.

    The first `unlabelled_count` negatives are copies of the best positives.
    """

    def __init__(self, config, unlabelled_count=0):
        super().__init__(config, [], StubBackgrounds(), None, 1)
        self._unlabelled_count = unlabelled_count

    def sample_accepted_windows(self, view, count, brightness, rng):
        windows = np.empty((0, 8, 8), np.uint8)
        while len(windows) < count:
            batch = rng.integers(0, 150, (10 * count, 8, 8), np.uint8)
            batch[:, 2:6, 2:6] += np.uint8(brightness)
            windows = np.concatenate([windows, PatchScorer(view).filter_accepted_patches(batch)])
        return windows[:count]

    def sample_positives(self, view, rng):
        self.last_positives = self.sample_accepted_windows(view, self.config.sampling.positive_count, 18, rng)
        return self.last_positives, PatchScorer(view).score_patches(self.last_positives)

    def mine_negatives(self, state, request, report):
        rng, count = np.random.default_rng(state.next_image + 100), self._unlabelled_count
        self.last_negatives = self.sample_accepted_windows(state.view, request.window_count, 0, rng)
        ranking = np.argsort(-PatchScorer(state.view).score_patches(self.last_positives))
        self.last_negatives[:count] = self.last_positives[ranking[:count]]
        return MinedNegatives(self.last_negatives, state.next_image + 1, state.acceptance_rate)

    def collect_states(self, state=None):
        states = []
        self.train_cascade(state, states.append, "")
        return states


def test_soft_stage_meets_its_rates_and_has_intermediate_thresholds():
    trainer = NoiseTrainer(SOFT_CONFIG)
    state = trainer.collect_states()[-1]
    hit_rate, false_alarm_rate = (
        np.mean(PatchScorer(state.view).score_patches(windows) > REJECTED)
        for windows in (trainer.last_positives, trainer.last_negatives)
    )
    assert hit_rate == pytest.approx(0.95, abs=0.005)
    assert 0.2 < false_alarm_rate <= 0.3
    assert state.view.cascade.stage_count > state.stage_count == 3


@pytest.mark.parametrize(("acceptance_rate", "kept_count"), [(1, 5), (TRUSTED_ACCEPTANCE_RATE / 2, 0)])
def test_selective_soft_cascade_drops_negatives_that_outscore_positives(acceptance_rate, kept_count):
    config = SOFT_CONFIG.override_fields(stage_count=2, false_alarm_rate=0.05)  # enough trees to rank windows
    first = NoiseTrainer(config.override_fields(stage_count=1)).collect_states()[0]
    trainer, boosted = NoiseTrainer(config, unlabelled_count=5), []
    create_booster = trainer.backend.create_booster

    def record_negatives(windows, positive_count, *arguments):
        boosted.extend(window.tobytes() for window in windows[positive_count:])
        return create_booster(windows, positive_count, *arguments)

    trainer.backend.create_booster = record_negatives
    trainer.collect_states(replace(first, acceptance_rate=acceptance_rate))
    assert len(boosted) >= 390
    assert sum(window.tobytes() in boosted for window in trainer.last_negatives[:5]) == kept_count


@pytest.mark.parametrize("final_stage_count", [0, 2])
def test_plateau_ends_training_with_explanation(caplog, final_stage_count):
    state = NoiseTrainer(
        PLATEAU_CONFIG.override_fields(final_stage_count=final_stage_count)
    ).collect_states()[-1]
    assert state.stage_count == state.view.cascade.stage_count == MAX_PLATEAU_COUNT + final_stage_count
    assert all(phrase in state.stop_reason for phrase in ("plateau", "filled their 8 trees", "unlabelled"))
    assert caplog.text.count("Training has reached a plateau") == 1


def test_final_stages_reject_more_negatives_and_resume_identically():
    config = PLATEAU_CONFIG.override_fields(final_stage_count=2)
    *states, last = NoiseTrainer(config).collect_states()
    resumed = NoiseTrainer(config).collect_states(states[MAX_PLATEAU_COUNT - 2])[-1]
    assert (resumed.stage_count, resumed.acceptance_rate) == (last.stage_count, last.acceptance_rate)
    log_pass_rates = np.diff(np.log([1, *(state.acceptance_rate for state in states)]))
    assert log_pass_rates[MAX_PLATEAU_COUNT:].max() < log_pass_rates[:MAX_PLATEAU_COUNT].min()


def test_requested_stages_continue_after_plateau(caplog):
    state = NoiseTrainer(PLATEAU_CONFIG.override_fields(stage_count=MAX_PLATEAU_COUNT + 2)).collect_states()[
        -1
    ]
    assert state.stage_count == MAX_PLATEAU_COUNT + 2
    assert caplog.text.count("Training has reached a plateau") == 1


@pytest.mark.parametrize(
    ("tree_count", "pass_rate", "expected"), [(200, 0.9, 2), (200, 0.55, 0), (199, 0.9, 0)]
)
def test_plateau_requires_full_stage_far_from_target(tree_count, pass_rate, expected):
    state = CascadeState(None, 5, plateau_count=1)
    assert count_plateau_stages(state, make_tree_config(), tree_count, pass_rate) == expected


def make_metrics(hit_count=100, false_count=0, pixel_count=10**7):
    """On 100 objects and 60 backgrounds."""
    return Metrics(0, 0, 100, hit_count, false_count, false_count, 60, pixel_count)


@pytest.mark.parametrize(
    ("stage_count", "acceptance_rate", "metrics", "expected"),
    [
        (1, 0.5, make_metrics(), None),
        (39, 1e-4, make_metrics(), None),
        (40, 1e-4, make_metrics(), "40 stages"),
        (9, 2e-6, make_metrics(false_count=500), "one background window in 400,000"),
        (9, 1.5e-5, make_metrics(false_count=2), "almost no false alarms"),
        (9, 1.5e-5, make_metrics(false_count=3), None),
        (9, 1.5e-5, make_metrics(94, 15), "recall fell below 95%"),
        (9, 1.5e-5, make_metrics(94, 16), None),
        (9, 1.5e-5, make_metrics(pixel_count=10**6), None),
        (9, 9e-6, make_metrics(pixel_count=10**6), "too few"),
    ],
)
def test_stop_reason_depends_on_acceptance_rate_and_metrics(stage_count, acceptance_rate, metrics, expected):
    hard, soft, fixed = (
        find_stop_reason(
            CascadeState(None, stage_count, acceptance_rate), make_tree_config(**changes), lambda _: metrics
        )
        for changes in ({}, {"is_cumulative": True}, {"stage_count": stage_count + 1})
    )
    assert hard is None if expected is None else expected in hard
    # A soft cascade ignores the metrics, and a requested stage count overrides every rule.
    assert soft == (hard if stage_count == 40 or acceptance_rate < 2.5e-6 else None)
    assert fixed is None


@pytest.mark.parametrize(("positive_sum", "expected"), [(0, 700), (800, 800), (5000, 939)])
def test_fern_threshold_follows_positives_within_survivor_range(positive_sum, expected):
    config = FernConfig("a", (16, 16), (12, 12), FERN_SCAN_PARAMS, 0, survivor_range=(60.5, 299.5))
    positive_sums, negative_sums = np.full((1, 50), float(positive_sum)), np.arange(1000.0)[None]
    [threshold], pass_rate = select_thresholds(
        config, positive_sums, negative_sums, np.array([REFERENCE_FERN_COUNT]), 1000
    )
    assert (threshold, pass_rate) == (expected, (1000 - expected) / 1000)


@pytest.mark.parametrize("total", [None, 5])
def test_progress_bar_shows_activity_within_later_stage(capsys, monkeypatch, total):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_stage_progress(0, total, True) as (bar, report):
        bar.mininterval = 0
        bar.update()
        report("found 7 negatives")
        assert "found 7 negatives" in capsys.readouterr().err
