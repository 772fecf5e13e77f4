"""The stage rules of Haar and LBP trees, after Viola and Jones.

A stage grows until it reaches its target rates.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from haarcli.formatting import format_count
from haarcli.model import TreeCascade, TreeView
from haarcli.progress import ReportProgress
from haarcli.scan import REJECTED
from haarcli.training.backends.boosting import Booster, compute_pass_rate, find_threshold
from haarcli.training.backends.registry import create_tree_backend
from haarcli.training.backends.trees import TreeBackend
from haarcli.training.cascade_trainer import (
    ALL_STAGES_TRAINED,
    NO_SEPARATING_FEATURE,
    CascadeState,
    CascadeTrainer,
    StageSample,
    TrainingStopped,
)
from haarcli.training.config.trees import TreeConfig
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import PositiveCrop
from haarcli.training.data.mining import MiningRequest, plan_uniform_mining
from haarcli.training.data.positives import stack_labelled_windows
from haarcli.training.postopt.stage_tuning import StageTuner, run_published_postopt
from haarcli.training.validation.calibration import (
    IMAGES_PER_FALSE_POSITIVE,
    MIN_BACKGROUND_PIXELS,
)
from haarcli.training.validation.matching import Metrics

# Fractions of background windows accepted.
STOP_ACCEPTANCE_RATE = 2.5e-6  # mining takes too long below this
VALIDATION_ACCEPTANCE_RATE = 2e-5  # above this, a cascade is too weak to be worth validating
UNPROVEN_ACCEPTANCE_RATE = 1e-5  # the stop when there are too few held-out backgrounds
TRUSTED_ACCEPTANCE_RATE = 1e-3  # below this, a soft cascade treats its best negatives as label noise

NEGATIVE_NOISE_QUANTILE = 0.98  # of the negatives' scores, below which none counts as noise
MIN_RECALL = 0.95  # held out
TOLERABLE_FALSE_PER_IMAGE = 0.25  # at which training stops to keep MIN_RECALL
MAX_STAGE_COUNT = 40  # unless more are requested
MAX_PLATEAU_COUNT = 3  # consecutive stages
MIN_THRESHOLD_GAP = 2  # trees between the rejection thresholds of a soft cascade
THRESHOLD_GAP_DIVISOR = 8  # or the trees so far over this, since few windows reach late thresholds
MAX_POSITIVE_DRAW_COUNT = 8  # attempts to replace rejected positives
POSITIVE_OVERSAMPLING = 1.05  # factor on each draw, so that a second is rare
MIN_EXTRA_POSITIVE_COUNT = 16  # windows
MIN_POSITIVE_PASS_RATE = 0.5  # bounds the size of a draw
MINED_IMAGE_COUNT = 200  # a stage's negatives come from at least this many images, for variety
TUNING_NEGATIVE_COUNT = 4000  # mined anew for post-optimisation

log = logging.getLogger(__name__)


class TreeCascadeTrainer(CascadeTrainer[TreeView, TreeConfig]):
    backend: TreeBackend

    def __init__(
        self,
        config: TreeConfig,
        crops: Sequence[PositiveCrop],
        backgrounds: BackgroundSampler,
        validate_view: Callable[[TreeView], Metrics],
        threads: int,
    ) -> None:
        super().__init__(config, create_tree_backend(config, threads), crops, backgrounds)
        self._validate_view = validate_view
        negative_count = config.sampling.negative_count
        if (position_count := backgrounds.count_window_positions(negative_count)) < negative_count:
            log.warning(
                "The backgrounds have only %s at their own scale, and a stage needs %s; the rest are flipped "
                "or rescaled copies. Give more backgrounds, or larger ones.",
                format_count(position_count, "distinct window"),
                f"{negative_count:,}",
            )

    def find_stop_reason(self, state: CascadeState[TreeView]) -> str | None:
        return find_stop_reason(state, self.config, self._validate_view)

    def describe_positive_exhaustion(self) -> str:
        min_contrast = self.config.scan_params.min_contrast
        return f"no positive is left with a contrast (standard deviation) above {min_contrast:g}"

    def sample_positives(self, view: TreeView, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rejected windows are replaced, since a stage's hit rate is measured on those that reach it."""
        augmentation, missing_count = self.config.augmentation, self.config.sampling.positive_count
        parts, pass_rate = [], 1.0
        for _ in range(MAX_POSITIVE_DRAW_COUNT if augmentation.is_enabled else 1):
            if augmentation.is_enabled:
                count = int(missing_count / pass_rate * POSITIVE_OVERSAMPLING) + MIN_EXTRA_POSITIVE_COUNT
                windows = self.positives.sample_windows(count, rng).windows
            else:
                windows = self._labelled_windows
            scores = self.backend.score_windows(view, windows)
            indices = np.flatnonzero(scores > REJECTED)
            pass_rate, indices = (
                max(len(indices) / len(windows), MIN_POSITIVE_PASS_RATE),
                indices[:missing_count],
            )
            parts.append((windows[indices], scores[indices]))
            if not (missing_count := missing_count - len(indices)):
                break
        windows, scores = map(np.concatenate, zip(*parts, strict=True))
        return windows, scores

    @cached_property
    def _labelled_windows(self) -> np.ndarray:
        windows = stack_labelled_windows(self.crops)
        return np.concatenate([windows, windows[..., ::-1]][: self.config.augmentation.orientation_count])

    def plan_mining(self, state: CascadeState[TreeView], positive_scores: np.ndarray) -> MiningRequest:
        return self._plan_mining(state, self.config.sampling.negative_count)

    def _plan_mining(self, state: CascadeState[TreeView], window_count: int) -> MiningRequest:
        return plan_uniform_mining(window_count, MINED_IMAGE_COUNT, len(self.backgrounds), state.stage_count)

    def fit_stage(
        self,
        state: CascadeState[TreeView],
        sample: StageSample,
        rng: np.random.Generator,
        report: ReportProgress,
    ) -> CascadeState[TreeView]:
        config = self.config.resolve_stage(state.stage_count)
        config = config.resolve_final_stage() if has_reached_plateau(state, config) else config
        windows, initial_scores = self._compute_initial_scores(state, sample)
        positives, negatives = np.split(windows, [sample.positive_count])
        booster = self.backend.create_booster(windows, len(positives), initial_scores, config.boosting, rng)
        stage = self.backend.build_stage(
            booster, boost_to_target(booster, config, state.weak_classifier_count, report)
        )
        state = replace(
            state, next_image=sample.mined.next_image, acceptance_rate=sample.mined.acceptance_rate
        )
        if config.postopt and config.refit:
            state, stage = self._tune_stage(state, stage, report)
        elif config.postopt:
            stage = run_published_postopt(
                self.backend, state.view, stage, positives, negatives, config.hit_rate
            )

        view = self.append_stage(state, stage)
        survivors = negatives[self.backend.score_windows(view, negatives) > REJECTED]
        plateau_count = count_plateau_stages(state, config, len(booster), len(survivors) / len(negatives))
        if plateau_count == MAX_PLATEAU_COUNT:
            log.warning("Training has reached a plateau: %s.", describe_plateau(config))
        return replace(
            state,
            view=view,
            stage_count=state.stage_count + 1,
            acceptance_rate=state.acceptance_rate * max(len(survivors), 1) / len(negatives),
            plateau_count=plateau_count,
            negatives=survivors,
        )

    def _compute_initial_scores(
        self, state: CascadeState[TreeView], sample: StageSample
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows to boost on, and the sums that they bring to the stage."""
        if not (self.config.is_cumulative and state.stage_count):
            return sample.windows, np.zeros(len(sample.windows))
        is_kept = np.ones(len(sample.windows), bool)
        if state.acceptance_rate < TRUSTED_ACCEPTANCE_RATE:  # these are probably objects without labels
            positive_scores, negative_scores = np.split(sample.scores, [sample.positive_count])
            max_score = max(np.median(positive_scores), np.quantile(negative_scores, NEGATIVE_NOISE_QUANTILE))
            is_kept[sample.positive_count :] = negative_scores <= max_score
        return sample.windows[is_kept], sample.scores[is_kept] + state.view.cascade.effective_thresholds[-1]

    @cached_property
    def _tuner(self) -> StageTuner:
        return StageTuner(self.backend, self.positives)

    def _tune_stage(
        self, state: CascadeState[TreeView], stage: TreeCascade, report: ReportProgress
    ) -> tuple[CascadeState[TreeView], TreeCascade]:
        """Post-optimise `stage` on negatives that boosting has not seen."""
        request = self._plan_mining(state, TUNING_NEGATIVE_COUNT)
        mined = self.mine_negatives(replace(state, negatives=None), request, report)
        stage = self._tuner.tune_stage(state.view, stage, mined.windows[:TUNING_NEGATIVE_COUNT])[0]
        return replace(state, next_image=mined.next_image, acceptance_rate=mined.acceptance_rate), stage


def boost_to_target(
    booster: Booster, config: TreeConfig, earlier_count: int, report: ReportProgress
) -> dict[int, float]:
    """Add trees until the stage meets its false-alarm rate. Return its thresholds, by number of trees.

    A soft stage also gets intermediate thresholds, each just below every positive that passes the whole
    stage. They thin out with `earlier_count`, the number of trees before the stage.
    """
    intermediate_scores = dict[int, np.ndarray]()
    positive_scores, negative_scores = np.split(booster.scores, [booster.positive_count])  # updated in place
    threshold, pass_rate = 0.0, 1.0
    while (
        pass_rate > config.false_alarm_rate and len(booster) < config.max_tree_count and booster.run_round()
    ):
        threshold = find_threshold(positive_scores, config.hit_rate)
        pass_rate = compute_pass_rate(negative_scores, threshold)
        gap = max(MIN_THRESHOLD_GAP, (earlier_count + len(booster)) // THRESHOLD_GAP_DIVISOR)
        if config.is_cumulative and len(booster) - max(intermediate_scores, default=0) >= gap:
            intermediate_scores[len(booster)] = positive_scores.copy()
        report(f"boosting tree {len(booster)}; the stage still passes {pass_rate:.0%} of the background")
    if pass_rate == 1:
        raise TrainingStopped(NO_SEPARATING_FEATURE)
    is_passing = positive_scores >= threshold
    thresholds = {count: float(scores[is_passing].min()) for count, scores in intermediate_scores.items()}
    return thresholds | {len(booster): threshold}


def count_plateau_stages(state: CascadeState, config: TreeConfig, tree_count: int, pass_rate: float) -> int:
    """A stage is on a plateau if it is full, and two like it would still miss the target of one."""
    is_plateau = tree_count >= config.max_tree_count and pass_rate**2 > config.false_alarm_rate
    return state.plateau_count + 1 if is_plateau or has_reached_plateau(state, config) else 0


def has_reached_plateau(state: CascadeState, config: TreeConfig) -> bool:
    """Whether a plateau has been reached, so that only final stages follow."""
    return state.plateau_count >= MAX_PLATEAU_COUNT and not config.stage_count


def describe_plateau(config: TreeConfig) -> str:
    return (
        f"{MAX_PLATEAU_COUNT} consecutive stages filled their {format_count(config.max_tree_count, 'tree')} "
        f"(--max-trees) and still passed far more than {config.false_alarm_rate:.0%} of the background "
        "windows. These features cannot separate the objects from the background: the objects vary too "
        "much, are boxed loosely, or lie unlabelled in the backgrounds. A fern model, the default for a "
        ".json output, is more accurate"
    )


def find_stop_reason(
    state: CascadeState, config: TreeConfig, validate_view: Callable[[TreeView], Metrics]
) -> str | None:
    if config.stage_count:
        return ALL_STAGES_TRAINED if state.stage_count >= config.stage_count else None
    if state.acceptance_rate < STOP_ACCEPTANCE_RATE:
        return f"fewer than one background window in {1 / STOP_ACCEPTANCE_RATE:,.0f} passes"
    is_selective = state.acceptance_rate < VALIDATION_ACCEPTANCE_RATE
    if has_reached_plateau(state, config) and (
        is_selective or state.plateau_count >= MAX_PLATEAU_COUNT + config.final_stage_count
    ):
        return f"it reached a plateau: {describe_plateau(config)}"
    if state.stage_count >= MAX_STAGE_COUNT:
        return f"it has {MAX_STAGE_COUNT} stages, the limit unless --stages requests more"
    if not is_selective or config.is_cumulative:  # a score ranks what passes, so more stages lose little
        return None
    metrics = validate_view(state.view)
    is_proven = metrics.background_pixel_count >= MIN_BACKGROUND_PIXELS
    false_per_image = metrics.false_per_image if is_proven else None
    if false_per_image is not None and false_per_image <= 1 / IMAGES_PER_FALSE_POSITIVE:
        return "the held-out backgrounds give almost no false alarms"
    has_low_recall = metrics.recall is not None and metrics.recall < MIN_RECALL
    if has_low_recall and (false_per_image or 0) <= TOLERABLE_FALSE_PER_IMAGE:
        return f"held-out recall fell below {MIN_RECALL:.0%}; more objects would help"
    if not is_proven and state.acceptance_rate < UNPROVEN_ACCEPTANCE_RATE:
        return "the held-out backgrounds are too few to show whether more stages would remove false alarms"
    return None
