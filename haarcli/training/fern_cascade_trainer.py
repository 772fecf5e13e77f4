"""The stage rules of ferns: stages have fixed lengths, and their thresholds bound the cost of a scan."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haarcli.model import FernCascade, FernView, ferns
from haarcli.progress import ReportProgress
from haarcli.scan import REJECTED
from haarcli.training.backends.boosting import find_threshold
from haarcli.training.backends.box_regression import fit_box_regressor
from haarcli.training.backends.ferns import FernBackend, quantise_thresholds
from haarcli.training.cascade_trainer import (
    ALL_STAGES_TRAINED,
    NO_POSITIVES_LEFT,
    NO_SEPARATING_FEATURE,
    CascadeState,
    CascadeTrainer,
    StageSample,
    TrainingStopped,
)
from haarcli.training.config.base import (
    get_stage_value,
)
from haarcli.training.config.ferns import FernConfig
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import PositiveCrop
from haarcli.training.data.mining import MiningRequest

INITIAL_SCORE_OFFSET = -2.5  # suits most classes, and stays if nothing can be held out
SUBSAMPLE_MULTIPLE = 64  # the kernel counts bits in whole words
CANDIDATES_PER_POSITIVE = 0.25  # tests
CANDIDATE_RANGE = (512, 16_384)
SUBSAMPLE_PER_POSITIVE = 0.5  # windows
SUBSAMPLE_RANGE = (512, 65_536)  # late ferns gain more from further windows than from further tests
IMAGE_OVERSAMPLING = 1.5  # images scanned at most, over those needed if each gave its quota
MIN_CANDIDATES_PER_WINDOW = 6  # accepted windows for each one mined
CANDIDATES_PER_FERN = 0.25  # more in later stages, whose scores rank them better
FIRST_NOISE_STAGE = 3  # earlier stages are too weak to expose missing labels
NEIGHBOUR_COUNT = 4  # windows of an object, of which only the best must pass
THRESHOLD_OBJECT_RANGE = (50, 2000)  # sampled to set a stage's thresholds
THRESHOLD_GAPS = ((32, 4), (128, 8), (math.inf, 16))  # up to this many ferns, a threshold after this many
REFERENCE_FERN_COUNT = 512  # at which `survivor_range` applies
MAX_PASS_RATE = 0.9  # of a stage's negatives; a looser threshold does not repay its comparison
CHANCE_PASS_RATE = 0.485  # of negatives above the median positive, at which a stage has learnt nothing
MAX_REGRESSION_WINDOW_COUNT = 60_000  # bounds memory


class FernCascadeTrainer(CascadeTrainer[FernView, FernConfig]):
    backend: FernBackend

    def __init__(
        self,
        config: FernConfig,
        crops: Sequence[PositiveCrop],
        backgrounds: BackgroundSampler,
        threads: int,
    ) -> None:
        super().__init__(config, FernBackend(config, threads), crops, backgrounds)
        self.empty_view = self.empty_view.offset_scores(INITIAL_SCORE_OFFSET)

    def find_stop_reason(self, state: CascadeState[FernView]) -> str | None:
        return ALL_STAGES_TRAINED if state.stage_count >= self.config.stage_count else None

    def plan_mining(self, state: CascadeState[FernView], positive_scores: np.ndarray) -> MiningRequest:
        request = self.request_negatives(state, self.config.sampling.negative_count)
        if state.stage_count >= FIRST_NOISE_STAGE:
            return request._replace(max_score=find_threshold(positive_scores, 1 - self.config.noise_quantile))
        return request

    def request_negatives(self, state: CascadeState[FernView], window_count: int) -> MiningRequest:
        windows_per_image = self.config.sampling.get_windows_per_image(state.stage_count)
        candidates_per_window = max(MIN_CANDIDATES_PER_WINDOW, CANDIDATES_PER_FERN * len(state.view.cascade))
        image_count = math.ceil(IMAGE_OVERSAMPLING * window_count / windows_per_image)
        return MiningRequest(
            window_count, windows_per_image, candidates_per_window, image_count, state.stage_count
        )

    def fit_stage(
        self,
        state: CascadeState[FernView],
        sample: StageSample,
        rng: np.random.Generator,
        report: ReportProgress,
    ) -> CascadeState[FernView]:
        config, earlier_count, mined = self.config, state.weak_classifier_count, sample.mined
        stage = self._boost_stage(state, sample, rng, report)
        assert mined.probes is not None
        negative_sums = self._compute_sums(state.view, stage, mined.probes)
        positive_sums = self._sample_best_positive_sums(state.view, stage, rng)
        if np.mean(negative_sums[-1] >= np.median(positive_sums[-1])) > CHANCE_PASS_RATE:
            raise TrainingStopped(NO_SEPARATING_FEATURE)
        survivor_count = mined.acceptance_rate * mined.positions_per_image
        fern_counts = earlier_count + stage.stage_starts[1:]
        thresholds, pass_rate = select_thresholds(
            config, positive_sums, negative_sums, fern_counts, survivor_count
        )
        stage = replace(stage, stage_thresholds=quantise_thresholds(thresholds / ferns.LEAF_UNIT))
        view = self.append_stage(state, stage)
        return CascadeState(
            view, state.stage_count + 1, mined.acceptance_rate * pass_rate, next_image=mined.next_image
        )

    def _boost_stage(
        self,
        state: CascadeState[FernView],
        sample: StageSample,
        rng: np.random.Generator,
        report: ReportProgress,
    ) -> FernCascade:
        """Return a stage whose thresholds reject nothing."""
        config, earlier_count = self.config, state.weak_classifier_count
        candidate_count, subsample_size = (
            int(np.clip(factor * config.sampling.positive_count, *limits))
            // SUBSAMPLE_MULTIPLE
            * SUBSAMPLE_MULTIPLE
            for factor, limits in (
                (CANDIDATES_PER_POSITIVE, CANDIDATE_RANGE),
                (SUBSAMPLE_PER_POSITIVE, SUBSAMPLE_RANGE),
            )
        )
        boosting = replace(
            config.boosting,
            learning_rate=config.boosting.learning_rate
            * (2 if earlier_count < config.fast_fern_count else 1),
            candidate_count=candidate_count,
            subsample_size=subsample_size,
        )
        initial_scores = boosting.carry_factor * sample.scores
        booster = self.backend.create_booster(
            sample.windows, sample.positive_count, initial_scores, boosting, rng
        )
        fern_count = get_stage_value(config.ferns_per_stage, state.stage_count)
        while len(booster) < fern_count:
            booster.run_round()
            report(f"fern {earlier_count + len(booster)}")
        ends = [count for count in range(1, fern_count) if _has_threshold(earlier_count + count)]
        return self.backend.build_stage(booster, dict.fromkeys([*ends, fern_count], -math.inf))

    def _compute_sums(self, view: FernView, stage: FernCascade, windows: np.ndarray) -> np.ndarray:
        """Return the (thresholds, windows) sums through `stage`, or REJECTED where `view` rejects."""
        return (
            self.backend.score_windows(view, windows)
            + self.backend.compute_stage_sums(stage, windows) * ferns.LEAF_UNIT
        )

    def _sample_best_positive_sums(
        self, view: FernView, stage: FernCascade, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (thresholds, objects) sums of each object's best window, if it reaches `stage`."""
        count = int(np.clip(self.config.sampling.positive_count // 8, *THRESHOLD_OBJECT_RANGE))
        windows = self.positives.sample_windows(count, rng, repeat_count=NEIGHBOUR_COUNT).windows
        sums = self._compute_sums(view, stage, windows)
        best = sums[:, np.arange(count) * NEIGHBOUR_COUNT + sums[-1].reshape(count, -1).argmax(axis=1)]
        if not (is_accepted := best[-1] > REJECTED).any():
            raise TrainingStopped(NO_POSITIVES_LEFT)
        return best[:, is_accepted]

    def finish_view(self, state: CascadeState[FernView]) -> FernView:
        """Fit box regression, on windows like those that the scan reports."""
        config, rng = self.config, np.random.default_rng([self.config.seed, state.stage_count])
        choice_count = config.regression_choice_count
        count = min(2 * config.sampling.positive_count, MAX_REGRESSION_WINDOW_COUNT // choice_count)
        windows, deltas = self.positives.sample_windows(
            count, rng, repeat_count=choice_count, jitter=config.regression_jitter
        )
        scores = self.backend.score_windows(state.view, windows).reshape(count, choice_count)
        is_best = (scores > REJECTED) & (scores == scores.max(axis=1, keepdims=True))
        return replace(state.view, regressor=fit_box_regressor(windows, deltas, is_best.ravel(), config))


def _has_threshold(fern_count: int) -> bool:
    return fern_count % next(gap for max_count, gap in THRESHOLD_GAPS if fern_count <= max_count) == 0


def select_thresholds(
    config: FernConfig,
    positive_sums: np.ndarray,
    negative_sums: np.ndarray,
    fern_counts: np.ndarray,
    survivor_count: float,
) -> tuple[np.ndarray, float]:
    """Return a stage's rejection thresholds, and the fraction of negatives that pass them all.

    The sums are (thresholds, windows), after `fern_counts` ferns. `survivor_count` negatives in an image
    reach the stage. Each threshold lies just below the positives that `hit_rate` keeps, within the bounds
    that `survivor_range` sets. Without those, outliers would slow the scan, and a view that has overfitted a
    few objects would reject all new ones.
    """
    is_kept = positive_sums[-1] >= find_threshold(positive_sums[-1], config.hit_rate)
    thresholds = positive_sums[:, is_kept].min(axis=1)
    min_rates, max_rates = (
        np.minimum(
            count * (REFERENCE_FERN_COUNT / fern_counts) ** config.survivor_decay / survivor_count,
            MAX_PASS_RATE,
        )
        for count in config.survivor_range
    )
    is_passing = np.ones(negative_sums.shape[1], bool)
    for index, sums in enumerate(negative_sums):
        ranked = np.sort(sums[is_passing])[::-1]
        upper, lower = (
            ranked[min(int(rates[index] * len(sums)), len(ranked) - 1)] for rates in (min_rates, max_rates)
        )
        lower = lower if max_rates[index] < MAX_PASS_RATE else -math.inf
        thresholds[index] = min(max(thresholds[index], lower), upper)
        is_passing &= sums >= thresholds[index]
    return thresholds, float(is_passing.mean())
