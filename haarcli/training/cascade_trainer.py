"""The stage loop of one view: sample positives, mine negatives, boost a stage, set its thresholds."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from haarcli.formatting import format_count
from haarcli.model import View
from haarcli.progress import ReportProgress, show_stage_progress
from haarcli.scan import REJECTED
from haarcli.training.backends.base import FeatureBackend
from haarcli.training.config.base import TrainingConfig
from haarcli.training.data.augmentation import occlude_windows
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import PositiveCrop
from haarcli.training.data.mining import MinedNegatives, MiningRequest, mine_negatives
from haarcli.training.data.positives import PositiveSampler

MIN_NEGATIVE_COUNT = 30  # for any stage but the first; fewer cannot measure a pass rate
MIN_NEGATIVE_FRACTION = 0.02  # of the requested negatives; a stage would overfit fewer
ALL_STAGES_TRAINED = "all requested stages are trained"
NO_POSITIVES_LEFT = "no positive window is left"
NO_SEPARATING_FEATURE = "no feature separates the remaining negatives from the positives"

log = logging.getLogger(__name__)


class TrainingStopped(Exception):
    """No further stage can be trained. The message is the reason."""


@dataclass(frozen=True)
class CascadeState[ViewType: View]:
    """All that the next stage depends on, so that a resumed job gives the same model."""

    view: ViewType
    stage_count: int = 0  # of training; a soft cascade has several rejection thresholds in each
    acceptance_rate: float = 1.0  # the fraction of background windows that the view accepts
    stop_reason: str = ""  # empty until the view is finished
    next_image: int = 0  # position in the background sequence
    plateau_count: int = 0  # consecutive stages that missed their target
    negatives: np.ndarray | None = None  # mined windows that the view still accepts, if they are reused

    @property
    def weak_classifier_count(self) -> int:
        return int(self.view.cascade.stage_starts[-1]) if self.stage_count else 0


@dataclass(frozen=True)
class StageSample:
    """The windows that reach a stage, positives first."""

    windows: np.ndarray
    scores: np.ndarray
    positive_count: int
    mined: MinedNegatives  # without its windows


class CascadeTrainer[ViewType: View, Config: TrainingConfig](ABC):
    """Subclasses supply the stopping rule, the length of a stage and its thresholds."""

    def __init__(
        self,
        config: Config,
        backend: FeatureBackend[ViewType, Any],
        crops: Sequence[PositiveCrop],
        backgrounds: BackgroundSampler,
    ) -> None:
        self.config, self.backend, self.crops, self.backgrounds = config, backend, crops, backgrounds
        self.empty_view = backend.create_empty_view()

    @abstractmethod
    def find_stop_reason(self, state: CascadeState[ViewType]) -> str | None: ...

    @abstractmethod
    def plan_mining(self, state: CascadeState[ViewType], positive_scores: np.ndarray) -> MiningRequest: ...

    @abstractmethod
    def fit_stage(
        self,
        state: CascadeState[ViewType],
        sample: StageSample,
        rng: np.random.Generator,
        report: ReportProgress,
    ) -> CascadeState[ViewType]:
        """Return the state after one more stage, or raise `TrainingStopped`."""

    def finish_view(self, state: CascadeState[ViewType]) -> ViewType:
        return state.view

    @cached_property
    def positives(self) -> PositiveSampler:
        window_sampler = self.backend.create_window_sampler(self.empty_view)
        return PositiveSampler(self.crops, self.config, window_sampler, self.backend.threads)

    def sample_positives(self, view: ViewType, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the positive windows of one stage, and their scores."""
        windows = self.positives.sample_windows(self.config.sampling.positive_count, rng).windows
        return windows, self.backend.score_windows(view, windows)

    def mine_negatives(
        self, state: CascadeState[ViewType], request: MiningRequest, report: ReportProgress
    ) -> MinedNegatives:
        sampler = self.backend.create_window_sampler(state.view)
        known = np.empty((0, *sampler.window_shape), np.uint8) if state.negatives is None else state.negatives
        start = MinedNegatives(known, state.next_image, state.acceptance_rate)
        return mine_negatives(
            sampler, self.backgrounds, self.config, request, start, self.backend.threads, report
        )

    def append_stage(self, state: CascadeState[ViewType], stage: Any) -> ViewType:
        """The first stage replaces the placeholder of the empty view."""
        cascade = self.backend.append_stage(state.view.cascade, stage) if state.stage_count else stage
        return state.view.replace_cascade(cascade)

    def train_cascade(
        self,
        state: CascadeState[ViewType] | None,
        save_state: Callable[[CascadeState[ViewType]], None],
        description: str,
        *,
        shows_progress: bool = False,
        logs_stages: bool = False,
    ) -> CascadeState[ViewType]:
        """Add stages to `state`, or to an empty view, until there is a reason to stop."""
        state = state or CascadeState(self.empty_view)
        with show_stage_progress(state.stage_count, self.config.stage_count, shows_progress, description) as (
            bar,
            report,
        ):
            while not state.stop_reason:
                try:
                    state = self._train_stage(state, report)
                except TrainingStopped as stop:
                    if not state.stage_count:
                        return replace(state, stop_reason=str(stop))
                    state = replace(
                        state, view=self.finish_view(state), stop_reason=str(stop), negatives=None
                    )
                save_state(state)
                if not state.stop_reason:
                    bar.update()
                    log.log(
                        logging.INFO if logs_stages else logging.DEBUG,
                        "Stage %d: the cascade has %s in all, and 1 in %s background windows passes it.",
                        state.stage_count,
                        format_count(state.weak_classifier_count, "weak classifier"),
                        f"{1 / state.acceptance_rate:,.0f}",
                    )
        return state

    def _train_stage(self, state: CascadeState[ViewType], report: ReportProgress) -> CascadeState[ViewType]:
        if reason := self.find_stop_reason(state):
            raise TrainingStopped(reason)
        rng = np.random.default_rng([self.config.seed, state.stage_count])
        return self.fit_stage(state, self._sample_stage(state, rng, report), rng, report)

    def _sample_stage(
        self, state: CascadeState[ViewType], rng: np.random.Generator, report: ReportProgress
    ) -> StageSample:
        report("sampling positives")
        positives, positive_scores = self.sample_positives(state.view, rng)
        if not (positive_scores > REJECTED).any():
            raise TrainingStopped(self.describe_positive_exhaustion())
        request = self.plan_mining(state, positive_scores)
        mined = self.mine_negatives(state, request, report)
        negatives = mined.windows[: request.window_count]
        if len(negatives) < request.window_count:
            shortfall = f"only {len(negatives):,} distinct windows of the {request.window_count:,} requested"
            min_count = min(
                max(MIN_NEGATIVE_COUNT, MIN_NEGATIVE_FRACTION * request.window_count), request.window_count
            )
            if len(negatives) < (min_count if state.stage_count else 1):
                raise TrainingStopped(f"the backgrounds ran out of negatives, with {shortfall}")
            log.debug("Stage %d: the backgrounds gave %s.", state.stage_count + 1, shortfall)

        windows, positive_count = np.concatenate([positives, negatives]), len(positives)
        mined = mined._replace(windows=negatives[:0].copy())
        del positives, negatives  # a large job has memory for only two copies
        channels = self.backend.reshape_to_channels(windows)
        probability = self.config.augmentation.occlusion_probability
        occlude_windows(channels[:positive_count], channels[positive_count:], probability, rng)
        scores = self.backend.score_windows(state.view, windows)
        is_accepted = scores > REJECTED
        if not is_accepted[:positive_count].any():
            raise TrainingStopped(self.describe_positive_exhaustion())
        if not is_accepted[positive_count:].any():
            raise TrainingStopped("the backgrounds ran out of negatives")
        return StageSample(
            windows[is_accepted], scores[is_accepted], int(is_accepted[:positive_count].sum()), mined
        )

    def describe_positive_exhaustion(self) -> str:
        return NO_POSITIVES_LEFT
