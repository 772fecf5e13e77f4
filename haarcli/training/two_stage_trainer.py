"""Training a class as two-stage views: a first cascade, then a second on the proposals of the first."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import FernView, ferns
from haarcli.progress import ReportProgress, ignore_progress
from haarcli.scan import ChannelWindowSampler
from haarcli.training.backends.boosting import MAX_QUANTISED_LEAF
from haarcli.training.backends.ferns import quantise_thresholds
from haarcli.training.backends.pose_alignment import MAX_NEGATIVE_COUNT, align_crops
from haarcli.training.cascade_trainer import CascadeState
from haarcli.training.class_trainer import Fold
from haarcli.training.config.base import ViewPlan
from haarcli.training.config.ferns import FernConfig
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.refinement import is_large_set
from haarcli.training.config.two_stage import SCORING, plan_two_stage_views
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import PositiveCrop
from haarcli.training.data.images import get_boxes
from haarcli.training.data.mining import MinedNegatives, MiningRequest, mine_negatives
from haarcli.training.data.positives import PositiveSampler
from haarcli.training.fern_cascade_trainer import FernCascadeTrainer
from haarcli.training.fern_class_trainer import FernClassTrainer
from haarcli.training.validation.matching import ImageResult

# Degrees. Backgrounds are rotated by right angles, so a scan at one of those could see an upright object.
DIAGONAL_ANGLES = (45.0, 135.0, -135.0, -45.0)


def suits_two_stage_views(options: TrainingOptions, images: Sequence[LabelledImage]) -> bool:
    """Whether `images` of one class are a large set with level boxes, and no option needs a refiner."""
    if options.rounds or options.any_angle or options.postopt or options.size:
        return False
    boxes = np.concatenate([*map(get_boxes, images)])
    return is_large_set(len(images), len(boxes)) and not boxes[:, 4].any()


class TwoStageTrainer(FernClassTrainer):
    def plan_boxes(self, boxes: np.ndarray, *, has_crops: bool) -> list[ViewPlan[FernConfig]]:
        return plan_two_stage_views(self.options, self.label, boxes)

    def count_views(self) -> int:
        return len(self.plans) // 2

    def select_threshold(self, results: Sequence[ImageResult], default: float) -> float:
        """Return the break-even score. Small objects would lower F1's, until large boxes are mostly false."""
        return 0.0 if self.count_views() > 1 else super().select_threshold(results, default)

    def train_view(
        self, name: str, index: int, configs: list[FernConfig], fold: Fold, *, is_final: bool
    ) -> CascadeState[FernView]:
        first_index, config = index + self.count_views(), configs[index]
        first_stage = super().train_view(f"{name}, first stage", first_index, configs, fold, is_final=False)
        crops, backgrounds = self.select_training_data(index, config, fold)
        trainer = SecondStageTrainer(config, crops, backgrounds, self.threads, first_stage.view)
        return self.run_trainer(name, index, trainer, logs_stages=is_final)


class SecondStageTrainer(FernCascadeTrainer):
    def __init__(
        self,
        config: FernConfig,
        crops: Sequence[PositiveCrop],
        backgrounds: BackgroundSampler,
        threads: int,
        first_stage: FernView,
    ) -> None:
        super().__init__(config, crops, backgrounds, threads)
        # A proposal needs a score of 0, which every window that passes the first stage then has.
        min_score = SCORING.sum_weight * ferns.LEAF_UNIT * int(first_stage.cascade.stage_thresholds[-1])
        proposer = replace(first_stage, calibration=np.array([[1, math.ceil(-100 * min_score) / 100]]))
        self.empty_view = replace(self.empty_view, proposer=proposer, scoring=SCORING)

    def sample_positives(self, view: FernView, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rotate the negatives' fraction, or the cascade would learn to reject diagonal windows."""
        config, count = self.config, self.config.sampling.positive_count
        rotated_count = round(config.rotated_fraction * count)
        rotated = PositiveSampler(
            self.positives.crops,
            replace(config, scan_params=replace(config.scan_params, angles=DIAGONAL_ANGLES)),
            ChannelWindowSampler(self.empty_view, DIAGONAL_ANGLES),
            self.backend.threads,
        )
        samples = (self.positives, count - rotated_count), (rotated, rotated_count)
        windows = np.concatenate([sampler.sample_windows(size, rng).windows for sampler, size in samples])
        return windows, self.backend.score_windows(view, windows)

    def mine_negatives(
        self, state: CascadeState[FernView], request: MiningRequest, report: ReportProgress
    ) -> MinedNegatives:
        """Add negatives from rotated proposals, so that a search at all angles has few false positives."""
        rotated_count = round(self.config.rotated_fraction * request.window_count)
        mined = super().mine_negatives(
            state, request._replace(window_count=request.window_count - rotated_count), report
        )
        rotated = mine_negatives(
            ChannelWindowSampler(state.view, DIAGONAL_ANGLES),
            self.backgrounds,
            self.config,
            request._replace(window_count=rotated_count),
            MinedNegatives(mined.windows[:0], mined.next_image, mined.acceptance_rate),
            self.backend.threads,
            report,
        )
        windows = np.concatenate([rotated.windows[:rotated_count], mined.windows])
        return mined._replace(windows=windows, next_image=rotated.next_image)

    def finish_view(self, state: CascadeState[FernView]) -> FernView:
        view, gain = super().finish_view(state), float(self.config.leaf_gain)
        leaf_values = (gain * view.cascade.leaf_values).clip(-MAX_QUANTISED_LEAF, MAX_QUANTISED_LEAF)
        thresholds = quantise_thresholds(gain * view.cascade.stage_thresholds)
        return view.replace_cascade(
            replace(view.cascade, leaf_values=leaf_values, stage_thresholds=thresholds)
        )

    @cached_property
    def positives(self) -> PositiveSampler:
        config, crops, state = self.config, self.crops, CascadeState(self.empty_view)
        window_sampler = self.backend.create_window_sampler(self.empty_view)
        if config.horizontal_flip:
            request = self.request_negatives(state, min(config.sampling.negative_count, MAX_NEGATIVE_COUNT))
            negatives = self.mine_negatives(state, request, ignore_progress).windows
            crops = align_crops(crops, negatives, self.backend, window_sampler)
        return PositiveSampler(crops, config, window_sampler, self.backend.threads)
