"""Post-optimising a fern view in place: its boxes, its ferns, its rejection thresholds and its size range."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from haarcli.model import COLOUR_IMAGES, GREY_IMAGES, BoxRegressor, FernCascade, FernView, channels, ferns
from haarcli.scan import ChannelWindowBatch, score_channel_windows
from haarcli.training.backends.boosting import Booster
from haarcli.training.backends.box_regression import fit_box_regressor
from haarcli.training.backends.ferns import FernBackend, quantise_thresholds
from haarcli.training.config.base import (
    FLIPPED_ORIENTATION_COUNT,
    MIRRORED_ORIENTATION_COUNT,
    BoostingConfig,
    ViewPlan,
)
from haarcli.training.config.ferns import FernConfig, plan_fern_views
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.augmentation import apply_photometric_jitter
from haarcli.training.data.dataset import BackgroundImage, TrainingSet
from haarcli.training.data.images import are_grey, get_boxes
from haarcli.training.data.inputs import Background
from haarcli.training.postopt.dataset import MIN_OBJECT_COUNT, PostoptDataset
from haarcli.training.postopt.logistic import LeafOperator, fit_suppressing_changes
from haarcli.training.postopt.optimiser import (
    FINE_TUNING_BACKGROUND_DIVISOR,
    RENDERED_WINDOW_COUNT,
    SCANNED_WINDOW_COUNT,
    SEARCH_HIT_RATE,
    OptimiserOptions,
    SoftTargetFit,
    ViewOptimiser,
)
from haarcli.training.postopt.threshold_search import search_fern_thresholds
from haarcli.training.postopt.window_sample import (
    NO_OBJECT,
    WindowSample,
    compute_soft_targets,
    select_boosting_rows,
)
from haarcli.training.validation.calibration import extend_size_prior
from haarcli.training.validation.orientations import select_orientation_count

# Collecting windows
SCANNED_IMAGE_RANGE = (240, 480)
SCANNED_OBJECT_COUNT = 1000  # within that range, as many images are scanned as show this many objects
FULL_EFFORT_OBJECT_COUNT = 60  # fewer objects get a smaller sample and fewer ferns, in proportion
RELAXATION = 0.8  # standard deviations of the positives' sums, by which thresholds fall for the scan
RELAXATION_WINDOW_COUNT = 500
ORIENTATION_IMAGE_COUNT = 32  # scanned for the negatives that select orientations
ORIENTATION_WINDOWS_PER_IMAGE = 30
IMAGE_STRETCH_STD = 0.1  # log of the change in width, and of the inverse change in height
RENDERED_JITTER = 1.3  # factor on shifts and scales, so that some rendered windows are near misses

# Fitting
REFITTED_FERN_COUNT = 1024  # the last ferns, whose leaf values change
SEARCHED_FERN_COUNT = 32  # the last ferns, whose test thresholds change
NEW_FERN_COUNT = 320
BOOSTING = BoostingConfig(learning_rate=0.2, candidate_count=1216, subsample_size=2496)  # as in training
LEAF_L2_REGULARIZATION = 0.02
TRUSTED_OBJECT_COUNT = 100  # with fewer, all changes shrink by the square root of the ratio
BOX_L2_REGULARIZATION = 300.0  # stronger than in training, since it fits residuals
MIN_REGRESSION_IOU = 0.35  # with an object, for a window to train box regression
EARLY_FERN_COUNT = 32  # these take most of the scan's time, so their thresholds may lose more
THRESHOLD_LOSSES = (0.02, 0.002)  # fractions of objects lost at each early and each later threshold
ROTATED_THRESHOLD_LOSSES = (0.08, 0.04)  # where every angle pays for a lower threshold

# Suppression
SUPPRESSION_L2_REGULARIZATIONS = (0.02, 0.1, 0.5, 2.5)  # in the order tried
ANCHORED_FRACTION = 0.85  # of the background windows, which keep their scores
MIN_SCORE_MARGIN = 0.5  # below the threshold, to which false positives are lowered
MAX_SCORE_MARGIN = 4.0
MAX_CROP_SCORE_MARGIN = 2.5  # the surroundings of crops are synthetic, so a larger push rejects real objects


class FernOptimiser(ViewOptimiser[FernView, FernCascade]):
    fine_tunes_with_backgrounds = True
    min_orientation_count = MIRRORED_ORIENTATION_COUNT
    inverse_temperature = 0.25

    backend: FernBackend

    @classmethod
    def create_optimisers(
        cls, views: Sequence[FernView], dataset: PostoptDataset, options: OptimiserOptions
    ) -> dict[int, Self]:
        boxes = np.concatenate([get_boxes(image) for image in dataset.labelled_images])
        plans = {
            index: ViewPlan(create_view_config(view, dataset.seed), _select_objects(view, views, boxes))
            for index, view in enumerate(views)
        }
        plans = {index: plan for index, plan in plans.items() if plan.object_mask.sum() >= MIN_OBJECT_COUNT}
        if not plans:
            return {}
        data = TrainingSet(
            dataset.labelled_images,
            [*map(Background, dataset.backgrounds)],
            [*plans.values()],
            options.threads,
        )
        return {
            index: cls(views[index], FernBackend(plan.config, options.threads), data, crops, dataset, options)
            for (index, plan), crops in zip(plans.items(), data.crops, strict=True)
        }

    @staticmethod
    def get_group_key(view: FernView) -> Hashable:
        return view.label, view.angle, view.image_type

    @staticmethod
    def extend_size_range(view: FernView, boxes: np.ndarray) -> FernView:
        """Add the sizes that training would search for `boxes`. No size loses score."""
        planned = plan_fern_views(TrainingOptions(), view.label, boxes, has_crops=False)[0].config.scan_params
        current = view.scan_params
        if not (current.min_size and planned.min_size and planned.max_size):
            return view
        shape = np.divide(view.box_size, view.object_size)
        min_size, max_size = (
            np.ceil(shape * math.sqrt(math.prod(size))) for size in (planned.min_size, planned.max_size)
        )
        view = view.replace_scan_params(
            min_size=np.minimum(current.min_size, min_size).astype(int).tolist(),
            max_size=current.max_size and np.maximum(current.max_size, max_size).astype(int).tolist(),
        )
        return extend_size_prior(view, np.sqrt(boxes[:, 2] * boxes[:, 3]))

    def fine_tune(self, masks: Sequence[np.ndarray], effort: float = 1.0) -> Iterator[list[FernView]]:
        """`effort` scales the number of new ferns and, for a view with several angles, of scanned images."""
        dataset = self.dataset
        fraction = min(1.0, dataset.object_count / FULL_EFFORT_OBJECT_COUNT)
        image_count = np.clip(
            SCANNED_OBJECT_COUNT / (dataset.object_count / len(dataset.labelled_images)), *SCANNED_IMAGE_RANGE
        )
        image_count = int(image_count * (effort if len(self.backend.config.angles) > 1 else 1))
        self._collect_windows(image_count, fraction, FINE_TUNING_BACKGROUND_DIVISOR)
        trust = min(1.0, math.sqrt(dataset.object_count / TRUSTED_OBJECT_COUNT))
        boosting = replace(
            BOOSTING, depth=self.view.cascade.depth, learning_rate=trust * BOOSTING.learning_rate
        )
        fit = SoftTargetFit(
            boosting, math.ceil(fraction * effort * NEW_FERN_COUNT), LEAF_L2_REGULARIZATION, trust
        )
        yield [self._fine_tune_fold(~mask[self.sample.image_indices], fit) for mask in masks]

    def suppress_false_positives(self, masks: Sequence[np.ndarray]) -> Iterator[list[FernView]]:
        self._collect_windows(SCANNED_IMAGE_RANGE[1], 1.0, 1)
        for l2_regularization in SUPPRESSION_L2_REGULARIZATIONS[: None if self.options.refit else 1]:
            yield [
                self._suppress_in_fold(~mask[self.sample.image_indices], l2_regularization) for mask in masks
            ]

    def _collect_windows(self, image_count: int, fraction: float, background_divisor: int) -> None:
        """Collect `fraction` of a full sample. One scanned image in `background_divisor` is a background."""
        view, rng = self.view, np.random.default_rng(self.dataset.seed)
        self._set_orientation_count(1)
        windows = self.positives.sample_windows(RELAXATION_WINDOW_COUNT, rng).windows
        stds = self.backend.compute_stage_sums(view.cascade, windows).std(axis=1)
        thresholds = quantise_thresholds(view.cascade.stage_thresholds - RELAXATION * stds)
        self.relaxed_view = view.replace_cascade(replace(view.cascade, stage_thresholds=thresholds))
        mirror = self.options.mirror
        self._set_orientation_count(
            self._select_orientation_count(background_divisor) if mirror is None else 1 + mirror
        )

        count = math.ceil(fraction * image_count)
        order = self.dataset.plan_scan_order(count, count // background_divisor)
        scanned = self.scan_images(
            self.relaxed_view, order, SCANNED_WINDOW_COUNT // image_count, SCANNED_WINDOW_COUNT
        )
        # A scan's scores also include the size prior and any proposal's score.
        offsets = (scanned.scores - self.backend.score_windows(self.relaxed_view, scanned.windows))[
            scanned.object_ids >= 0
        ]
        rendered = self.render_positives(fraction * RENDERED_WINDOW_COUNT, rng, RENDERED_JITTER)
        self.sample = WindowSample.concatenate_samples(
            [scanned, self.rescore_sample(rendered, np.median(offsets) if len(offsets) else 0)]
        )

    def _set_orientation_count(self, count: int) -> None:
        is_aligned = self.view.proposer is not None and count == MIRRORED_ORIENTATION_COUNT
        config = self.backend.config.override_fields(orientation_count=count, horizontal_flip=is_aligned)
        self.backend = FernBackend(config, self.options.threads)

    def _select_orientation_count(self, background_divisor: int) -> int:
        """Return in how many orientations the view already accepts the objects."""
        order = self.dataset.plan_scan_order(
            ORIENTATION_IMAGE_COUNT, ORIENTATION_IMAGE_COUNT // background_divisor
        )
        sample = self.scan_images(
            self.view, order, ORIENTATION_WINDOWS_PER_IMAGE, SCANNED_WINDOW_COUNT, favours_scores=False
        )
        if not len(negatives := sample.windows[sample.object_ids == NO_OBJECT]):
            return MIRRORED_ORIENTATION_COUNT
        count = select_orientation_count(self.view.cascade, self.positives, negatives, self.dataset.seed)
        if len(self.backend.config.angles) > 1:
            return min(count, FLIPPED_ORIENTATION_COUNT)
        # Training on few images may flip objects that are always upright. Here the view can unlearn that.
        return MIRRORED_ORIENTATION_COUNT if count == FLIPPED_ORIENTATION_COUNT else count

    def jitter_labelled_image(self, image: BackgroundImage, rng: np.random.Generator) -> BackgroundImage:
        if not self.view.scan_params.angles:  # stretching would shear rotated boxes
            image = _stretch_image(image, math.exp(rng.normal(0, IMAGE_STRETCH_STD)))
        return image._replace(
            pixels=apply_photometric_jitter(image.pixels[None], self.backend.config.augmentation, rng)[0]
        )

    def adjust_scores(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        offsets = np.interp(np.sqrt(boxes[:, 2] * boxes[:, 3]), *self.view.calibration.T)
        return scores + offsets / self.view.scoring.sum_weight

    def _fine_tune_fold(self, mask: np.ndarray, fit: SoftTargetFit) -> FernView:
        """Refit the boxes, then fit each window's score to the quality of its box."""
        view, regressor = self.view, self.view.regressor
        if not mask.any():
            return view
        deltas = None  # a refinement stage's windows lie on boxes that its proposer has already regressed
        if not view.proposer:
            if self.options.refit and not self.dataset.is_realigned:
                regressor = self._refit_regressor(mask, fit.step_size)
            deltas = self._predict_deltas(regressor)
        targets = compute_soft_targets(self.sample.compute_ious(view.box_size, deltas))
        cascade = self.fit_soft_targets(
            view.cascade, self.sample.scores, targets, mask, fit, np.random.default_rng(self.dataset.seed)
        )
        if cascade is None:
            return view
        return replace(
            view, cascade=self._lower_thresholds(cascade, mask & (targets > 0.5)), regressor=regressor
        )

    def _suppress_in_fold(self, mask: np.ndarray, l2_regularization: float) -> FernView:
        """Lower the scores of false positives, and keep all others."""
        self.report("fitting")
        view, sample, rng = self.view, self.sample, np.random.default_rng(self.dataset.seed)
        is_background = sample.image_indices >= self.data.labelled_count
        if not (mask & is_background).any() or not (mask & ~is_background).any():
            return view
        max_margin = MAX_CROP_SCORE_MARGIN if self.dataset.has_crops else MAX_SCORE_MARGIN
        excess = sample.scores - compute_background_score_limit(
            view, sample.scores[mask & is_background], max_margin
        )
        is_false = is_background & (excess > 0)
        if not (is_false & mask).any():
            return view
        rows, positive_count = select_boosting_rows(
            np.where(is_false, 0, np.where(is_background, 0.5, 1)), mask, rng
        )
        cascade, scores = self.search_thresholds(view.cascade, sample.scores, rows, positive_count)
        if self.options.refit:
            leaves, excess = (
                self.compute_leaf_operator(cascade),
                np.where(is_false, excess, 0) + scores - sample.scores,
            )
            changes = fit_suppressing_changes(leaves, excess, is_false, mask, l2_regularization)
            cascade = self.add_leaf_changes(cascade, changes, leaves.leaf_indices[rows[:positive_count]], rng)
        return view.replace_cascade(cascade)

    def _predict_deltas(self, regressor: BoxRegressor) -> np.ndarray:
        values = self.sample.windows.take(regressor.cells, axis=1).astype(np.float32)
        deltas = values @ (regressor.weights * ferns.WEIGHT_UNIT).astype(np.float32) + regressor.intercepts
        deltas[:, ferns.DELTA_ANGLE] *= bool(self.view.scan_params.angles)
        return deltas.clip(-self.view.scoring.max_box_delta, self.view.scoring.max_box_delta)

    @cached_property
    def _original_deltas(self) -> np.ndarray:
        return self._predict_deltas(self.view.regressor)

    def _refit_regressor(self, mask: np.ndarray, step_size: float) -> BoxRegressor:
        """Return the view's regressor, plus `step_size` times a regressor of its residuals."""
        sample, original = self.sample, self.view.regressor
        mask = mask & (sample.compute_ious(self.view.box_size, self._original_deltas) > MIN_REGRESSION_IOU)
        config = self.backend.config.override_fields(l2_regularization=BOX_L2_REGULARIZATION)
        residual = fit_box_regressor(sample.windows, sample.box_deltas - self._original_deltas, mask, config)
        steps = np.full(ferns.DELTA_COUNT, step_size)
        steps[ferns.DELTA_ANGLE] *= bool(self.view.scan_params.angles)  # level labels do not give the angle
        cells, rows = np.unique(np.append(original.cells, residual.cells), return_inverse=True)
        weights = np.zeros((len(cells), ferns.DELTA_COUNT))
        np.add.at(weights, rows, np.concatenate([original.weights, np.rint(residual.weights * steps)]))
        return BoxRegressor(cells, weights, (original.intercepts + residual.intercepts * steps).round(4))

    @cached_property
    def _confounded_cells(self) -> np.ndarray:
        """The colour cells, if only the objects or only the backgrounds are grey. Usually none."""
        labelled, backgrounds = self.dataset.labelled_images, self.dataset.backgrounds
        is_tinted = self.view.image_type == COLOUR_IMAGES
        is_confounded = bool(backgrounds) and are_grey(labelled) != (are_grey(backgrounds) and not is_tinted)
        cell_channels = channels.get_cell_coordinates(*self.view.cascade.size)[0]
        return np.flatnonzero(is_confounded & np.isin(cell_channels, (channels.REDNESS, channels.BLUENESS)))

    def _find_changeable_ferns(self, cascade: FernCascade) -> np.ndarray:
        return ~np.isin(cascade.tests[..., ferns.TEST_FIRST_CELL], self._confounded_cells).any(axis=1)

    def get_boosting_windows(self, rows: np.ndarray) -> np.ndarray:
        windows = self.sample.windows[rows]
        windows[:, self._confounded_cells] = 0
        return windows

    def append_weak_classifiers(
        self, cascade: FernCascade, booster: Booster, scores: np.ndarray
    ) -> tuple[FernCascade, np.ndarray]:
        stage = self.backend.build_stage(booster, {len(booster): -math.inf})
        return cascade.append_stages(stage), scores + score_channel_windows(
            stage, self.sample.windows, self.options.threads
        )

    def search_thresholds(
        self, cascade: FernCascade, scores: np.ndarray, rows: np.ndarray, positive_count: int
    ) -> tuple[FernCascade, np.ndarray]:
        first = max(0, len(cascade) - SEARCHED_FERN_COUNT)
        moved = search_fern_thresholds(
            cascade, first, self.sample.windows[rows], positive_count, scores[rows], SEARCH_HIT_RATE
        )
        moved = replace(
            moved,
            tests=np.where(self._find_changeable_ferns(cascade)[:, None, None], moved.tests, cascade.tests),
        )
        before, after = (
            self.compute_leaf_operator(version, SEARCHED_FERN_COUNT).multiply_coefficients(
                version.leaf_values[first:]
            )
            for version in (cascade, moved)
        )
        return moved, scores + (after - before) * ferns.LEAF_UNIT

    @cached_property
    def _batch(self) -> ChannelWindowBatch:
        return ChannelWindowBatch(self.sample.windows, self.options.threads)

    def compute_leaf_operator(
        self, cascade: FernCascade, fern_count: int = REFITTED_FERN_COUNT
    ) -> LeafOperator:
        """For the last `fern_count` ferns. One that may not change counts as having a single leaf."""
        leaves = self._batch.compute_leaf_indices(cascade.tests[-fern_count:]).T
        leaves = leaves * self._find_changeable_ferns(cascade)[-fern_count:]
        starts = np.arange(leaves.shape[1], dtype=np.int32) << cascade.depth
        return LeafOperator(np.add(leaves, starts, order="C"), cascade.leaf_values[-fern_count:].size)

    def add_leaf_changes(
        self, cascade: FernCascade, changes: np.ndarray, positive_leaves: np.ndarray, rng: np.random.Generator
    ) -> FernCascade:
        """Each fern keeps its mean output on positives, so that the rejection thresholds stay valid."""
        table = (
            changes.reshape(-1, cascade.leaf_values.shape[1])
            - changes[positive_leaves[::4]].mean(axis=0)[:, None]
        )
        table *= self._find_changeable_ferns(cascade)[-len(table) :, None]
        leaf_values = cascade.leaf_values.astype(float)
        leaf_values[-len(table) :] += table / ferns.LEAF_UNIT + rng.random(table.shape)  # stochastic rounding
        return replace(cascade, leaf_values=np.floor(leaf_values).clip(-127, 127))

    def _lower_thresholds(self, cascade: FernCascade, is_positive: np.ndarray) -> FernCascade:
        """Lower each rejection threshold as far as the objects need, and at most to its relaxed value."""
        sample = self.sample.select_rows(is_positive & (self.sample.object_ids >= 0))
        if not len(sample.scores):
            return cascade
        order = np.lexsort((-sample.scores, sample.object_ids))
        best_rows = order[np.unique(sample.object_ids[order], return_index=True)[1]]
        losses = ROTATED_THRESHOLD_LOSSES if len(self.backend.config.angles) > 1 else THRESHOLD_LOSSES
        early, late = np.floor(
            np.quantile(self.backend.compute_stage_sums(cascade, sample.windows[best_rows]), losses, axis=1)
        )
        count, thresholds = self.view.cascade.stage_count, cascade.stage_thresholds.astype(float)
        needed = np.where(cascade.stage_starts[1:] <= EARLY_FERN_COUNT, early, late)[:count]
        thresholds[:count] = needed.clip(self.relaxed_view.cascade.stage_thresholds, thresholds[:count])
        return replace(cascade, stage_thresholds=thresholds)


def compute_background_score_limit(view: FernView, background_scores: np.ndarray, max_margin: float) -> float:
    """Return the window score above which a background window is a false positive.

    It is the ANCHORED_FRACTION quantile of `background_scores`, clipped to between `max_margin` and
    MIN_SCORE_MARGIN below the view's threshold, because NMS adds up several windows. The windows below it
    anchor the fit, which would otherwise lower objects unlike those given.
    """
    threshold = view.scan_params.min_score or 0
    lowest, highest = (
        (threshold - margin) / view.scoring.sum_weight for margin in (max_margin, MIN_SCORE_MARGIN)
    )
    return float(np.quantile(background_scores, ANCHORED_FRACTION).clip(lowest, highest))


def create_view_config(view: FernView, seed: int) -> FernConfig:
    config = FernConfig(view.label, view.cascade.size, view.box_size, view.scan_params, seed)
    config = config.override_fields(limits_upscaling=view.proposer is None)
    return config.override_fields(grey_probability=1.0) if view.image_type == GREY_IMAGES else config


def _select_objects(view: FernView, views: Sequence[FernView], boxes: np.ndarray) -> np.ndarray:
    """Return a mask of the `boxes` that are large enough for `view`, and nearest to it in aspect ratio."""

    def measure_aspect_distances(candidate: FernView) -> np.ndarray:
        return np.abs(np.log(boxes[:, 2] / boxes[:, 3] * candidate.box_size[1] / candidate.box_size[0]))

    nearest = np.min(
        [measure_aspect_distances(other) for other in views if other.size_range == view.size_range], axis=0
    )
    is_large = np.sqrt(boxes[:, 2] * boxes[:, 3]) * view.scan_params.scale_factor > view.size_range[0]
    return is_large & (measure_aspect_distances(view) <= nearest)


def _stretch_image(image: BackgroundImage, factor: float) -> BackgroundImage:
    size = np.array(image.pixels.shape[1::-1])
    new_size = np.ceil(size * (factor, 1 / factor)).astype(int)
    scales = np.append(np.tile(new_size / size, 2), 1)
    return BackgroundImage(
        cv2.resize(image.pixels, new_size.tolist()),
        image.downscale,
        image.objects * scales,
        image.ignored * scales,
    )
