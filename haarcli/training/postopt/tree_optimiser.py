"""Post-optimising a view of Haar or LBP trees by a final stage, which starts as a copy of its last trees.

The earlier stages keep their splits and leaf values, so they reject what they did before, in any image.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.geometry import apply_box_deltas
from haarcli.media import extract_box
from haarcli.model import HaarFeatures, Size, TreeCascade, TreeView, join_stages, lattices, split_stages
from haarcli.scan import PatchScorer
from haarcli.training.backends.boosting import Booster, find_threshold
from haarcli.training.backends.registry import create_tree_backend
from haarcli.training.backends.trees import TreeBackend
from haarcli.training.config.base import ViewPlan
from haarcli.training.config.trees import TREE_BOOSTING, TreeConfig, create_tree_config
from haarcli.training.data.augmentation import apply_photometric_jitter
from haarcli.training.data.dataset import BackgroundImage, TrainingSet
from haarcli.training.data.inputs import Background
from haarcli.training.data.positives import estimate_orientation_count
from haarcli.training.postopt.dataset import CAMERA_AUGMENTATION, PostoptDataset
from haarcli.training.postopt.logistic import LeafOperator, fit_score_scale
from haarcli.training.postopt.optimiser import (
    FINE_TUNING_BACKGROUND_DIVISOR,
    RENDERED_WINDOW_COUNT,
    SCANNED_WINDOW_COUNT,
    SEARCH_HIT_RATE,
    OptimiserOptions,
    SoftTargetFit,
    ViewOptimiser,
)
from haarcli.training.postopt.threshold_search import SINGLE_SWEEP, search_tree_thresholds
from haarcli.training.postopt.tree_stage import StageInputs
from haarcli.training.postopt.window_sample import MIN_POSITIVE_TARGET, WindowSample, compute_soft_targets

SCANNED_IMAGE_COUNT = 320
WINDOWS_PER_IMAGE = 45  # so that those images can give SCANNED_WINDOW_COUNT
FALSE_WINDOW_COUNT = 4000  # collected for suppression
OBJECT_SCAN_COUNT = 2500  # scans of the objects' own images, for suppression
WINDOWS_PER_OBJECT_SCAN = 4
MAX_PART_BYTES = (1 << 27) // 3  # for each of the three parts of the sample
MAX_UPRIGHT_ANGLE = 20  # degrees, beyond which an object is neither a positive nor background
RELAXATION_WINDOW_COUNT = 1000
RELAXED_STAGE_LOSS = 0.005  # for fine-tuning, a threshold falls until it loses this fraction of positives
MAX_RELAXATION = 0.6  # standard deviations of the positives' sums
COPIED_NODE_COUNT = 600  # about as many as a large cascade's last three stages have
OPEN_THRESHOLD = -1e9  # rejects nothing
SCORE_DOMINANCE = 3.0  # standard deviation of the final stage's sum over that of all earlier margins

BOOSTING = replace(TREE_BOOSTING, learning_rate=0.5, carry_factor=0.5)
FINE_TUNING_FIT = SoftTargetFit(BOOSTING, round_count=48, l2_regularization=0.005)
SUPPRESSION_FIT = FINE_TUNING_FIT._replace(
    round_count=100, min_negative_count=1
)  # nearly every positive must pass
# Fractions of held-out positive windows that pass the final stage, in the order tried.
FINE_TUNING_HIT_RATES = (0.8, 0.6, 0.4)
SUPPRESSION_HIT_RATES = (0.99, 0.994, 0.998)


class TreeOptimiser(ViewOptimiser[TreeView, TreeCascade]):
    fine_tunes_with_backgrounds = False
    scan_budget = 1e6

    backend: TreeBackend

    @classmethod
    def create_optimisers(
        cls, views: Sequence[TreeView], dataset: PostoptDataset, options: OptimiserOptions
    ) -> dict[int, Self]:
        [view] = views
        config = _create_config(view, dataset.seed).override_fields(refit=options.refit)
        plan = ViewPlan(config, np.ones(dataset.object_count, bool))
        data = TrainingSet(
            dataset.labelled_images, [*map(Background, dataset.backgrounds)], [plan], options.threads
        )
        count = estimate_orientation_count(data.crops[0]) if options.mirror is None else 1 + options.mirror
        backend = create_tree_backend(config.replace_orientation_count(count), options.threads)
        return {0: cls(view, backend, data, data.crops[0], dataset, options)}

    @staticmethod
    def get_group_key(view: TreeView) -> Hashable:
        return object()

    @staticmethod
    def get_sample_size(view: TreeView) -> Size:
        return view.cascade.size

    @staticmethod
    def prefers_labelled_boxes(
        view: TreeView, images: Sequence[LabelledImage], box_deltas: np.ndarray
    ) -> bool:
        """A weak cascade's merged boxes are too large, even on the objects that it was trained on."""
        if view.rotation or view.scan_params.context != 1:
            return False
        pairs = []
        for image in images:
            assert image.boxes is not None
            pixels, boxes = (
                image.load(),
                (image.boxes[0], apply_box_deltas(image.boxes, box_deltas[None])[0]),
            )
            pairs.append([extract_box(pixels, box, view.cascade.size) for box in boxes])
        scorer = PatchScorer(view)
        labelled_count, moved_count = (
            len(scorer.filter_accepted_patches(np.array(windows))) for windows in zip(*pairs, strict=True)
        )
        return labelled_count > moved_count

    def fine_tune(self, masks: Sequence[np.ndarray]) -> Iterator[list[TreeView]]:
        rendered = self._render_positives(np.random.default_rng(self.dataset.seed))
        self.relaxed_view = self._relax_view(
            rendered.windows[:: len(rendered.windows) // RELAXATION_WINDOW_COUNT + 1]
        )
        order = self.dataset.plan_scan_order(
            SCANNED_IMAGE_COUNT, SCANNED_IMAGE_COUNT // FINE_TUNING_BACKGROUND_DIVISOR
        )
        scanned = self._scan_relaxed_view(order, WINDOWS_PER_IMAGE, SCANNED_WINDOW_COUNT)
        self.sample = self.rescore_sample(WindowSample.concatenate_samples([rendered, scanned]))
        return self._generate_candidates(masks, FINE_TUNING_FIT, FINE_TUNING_HIT_RATES, sets_scores=True)

    def suppress_false_positives(self, masks: Sequence[np.ndarray]) -> Iterator[list[TreeView]]:
        rng, self.relaxed_view = np.random.default_rng(self.dataset.seed), self.view
        rendered = self._render_positives(rng)
        order = self.dataset.plan_scan_order(SCANNED_IMAGE_COUNT, SCANNED_IMAGE_COUNT)
        false_positives = self._scan_relaxed_view(order, WINDOWS_PER_IMAGE, FALSE_WINDOW_COUNT)
        # Positives must also come from the scan, or the fit would learn how the two were resampled.
        order = np.resize(rng.permutation(self.data.labelled_count), OBJECT_SCAN_COUNT).tolist()
        positives = self._scan_relaxed_view(order, WINDOWS_PER_OBJECT_SCAN, SCANNED_WINDOW_COUNT)
        positives = positives.select_rows(self._compute_targets(positives) > MIN_POSITIVE_TARGET)
        self.sample = self.rescore_sample(
            WindowSample.concatenate_samples([rendered, false_positives, positives])
        )
        return self._generate_candidates(
            masks, SUPPRESSION_FIT, SUPPRESSION_HIT_RATES, sets_scores=self.view.cascade.cumulative
        )

    def _limit_count(self, count: int) -> int:
        return min(count, MAX_PART_BYTES // math.prod(self.view.cascade.size))

    def _render_positives(self, rng: np.random.Generator) -> WindowSample:
        sample = self.render_positives(self._limit_count(RENDERED_WINDOW_COUNT), rng)
        return sample._replace(windows=self.backend.occlude_positives(sample.windows, rng))

    def _scan_relaxed_view(self, order: list[int], windows_per_image: int, max_count: int) -> WindowSample:
        return self.scan_images(self.relaxed_view, order, windows_per_image, self._limit_count(max_count))

    def _compute_targets(self, sample: WindowSample) -> np.ndarray:
        return compute_soft_targets(sample.compute_ious(self.view.box_size))

    def _compute_inputs(
        self, stage: TreeCascade, windows: np.ndarray, positive_count: int = 0
    ) -> StageInputs:
        return StageInputs(
            self.backend.compute_node_values(stage, windows), positive_count, np.zeros(len(windows))
        )

    def _compute_sums(self, stage: TreeCascade, windows: np.ndarray) -> np.ndarray:
        return self._compute_inputs(stage, windows).compute_scores(stage.trees)

    def _relax_view(self, positives: np.ndarray) -> TreeView:
        cascade = self.view.cascade
        sums = np.array([self._compute_sums(stage, positives) for stage in split_stages(cascade)])
        sums = sums.cumsum(axis=0) if cascade.cumulative else sums
        lowest = cascade.stage_thresholds - MAX_RELAXATION * sums.std(axis=1)
        thresholds = np.quantile(sums, RELAXED_STAGE_LOSS, axis=1).clip(lowest, cascade.stage_thresholds)
        return self.view.replace_cascade(replace(cascade, stage_thresholds=thresholds))

    def jitter_labelled_image(self, image: BackgroundImage, rng: np.random.Generator) -> BackgroundImage:
        is_upright = np.abs((image.objects[:, 4] + 180) % 360 - 180) <= MAX_UPRIGHT_ANGLE
        pixels = apply_photometric_jitter(image.pixels[None], CAMERA_AUGMENTATION, rng)[0]
        ignored = np.concatenate([image.ignored, image.objects[~is_upright]])
        return BackgroundImage(
            pixels, image.downscale, image.objects[is_upright] * (1, 1, 1, 1, 0), ignored
        )  # trees do not regress the angle

    def _generate_candidates(
        self,
        masks: Sequence[np.ndarray],
        fit: SoftTargetFit,
        hit_rates: Sequence[float],
        *,
        sets_scores: bool,
    ) -> Iterator[list[TreeView]]:
        """The final stage's threshold comes from held-out positives, pooled over the folds."""
        sample, targets = self.sample, self._compute_targets(self.sample)
        copy = _copy_last_trees(self.view.cascade)
        copy_sums, positives = self._compute_sums(copy, sample.windows), sample.select_rows(targets > 0.5)
        stages, means, margins = [], [], []
        for mask in masks:
            stage = self._fit_final_stage(
                copy, copy_sums, targets, ~mask[sample.image_indices], fit, sets_scores
            )
            if stage is None:
                return
            view, is_held_out = self._append_final_stage(stage, OPEN_THRESHOLD), mask[positives.image_indices]
            sums = (
                self.backend.score_windows(view, positives.windows)
                + view.cascade.effective_thresholds[-1]
                - positives.scores
            )
            stages.append(stage)
            means.append(sums[~is_held_out].mean())
            margins.append(sums[is_held_out] - means[-1])
        held_out_margins = np.concatenate(margins)
        for hit_rate in hit_rates if len(held_out_margins) else ():
            margin = find_threshold(held_out_margins, hit_rate)
            yield [
                self._append_final_stage(stage, mean + margin)
                for stage, mean in zip(stages, means, strict=True)
            ]

    def _append_final_stage(self, stage: TreeCascade, threshold: float) -> TreeView:
        stage = replace(stage, stage_thresholds=np.array([threshold]))
        return self.view.replace_cascade(join_stages([self.relaxed_view.cascade, stage]))

    def _fit_final_stage(
        self,
        copy: TreeCascade,
        sums: np.ndarray,
        targets: np.ndarray,
        mask: np.ndarray,
        fit: SoftTargetFit,
        sets_scores: bool,
    ) -> TreeCascade | None:
        """If the stage `sets_scores`, it is scaled to dominate a window's score."""
        if not mask.any():
            return None
        slope = fit_score_scale(sums, targets, mask)[0]  # to logits, the units of newly boosted trees
        rng = np.random.default_rng(self.dataset.seed)
        stage = self.fit_soft_targets(_scale_stage(copy, slope), slope * sums, targets, mask, fit, rng)
        if stage is None or not sets_scores:
            return stage and _scale_stage(stage, 1 / slope)
        positives = self.sample.select_rows(mask & (targets > MIN_POSITIVE_TARGET))
        std = self._compute_sums(stage, positives.windows).std() + 1e-6
        return _scale_stage(stage, SCORE_DOMINANCE * positives.scores.std() / std)

    def append_weak_classifiers(
        self, cascade: TreeCascade, booster: Booster, scores: np.ndarray
    ) -> tuple[TreeCascade, np.ndarray]:
        added = self.backend.build_stage(booster, {len(booster): OPEN_THRESHOLD})
        joined = join_stages([cascade, added])
        merged = replace(
            joined, stage_starts=joined.stage_starts[[0, -1]], stage_thresholds=cascade.stage_thresholds
        )
        return merged, scores + self._compute_sums(added, self.sample.windows)

    def search_thresholds(
        self, cascade: TreeCascade, scores: np.ndarray, rows: np.ndarray, positive_count: int
    ) -> tuple[TreeCascade, np.ndarray]:
        inputs = self._compute_inputs(cascade, self.sample.windows[rows[::2]], math.ceil(positive_count / 2))
        moved = replace(
            cascade, trees=search_tree_thresholds(cascade.trees, inputs, SEARCH_HIT_RATE, SINGLE_SWEEP)
        )
        return moved, self._compute_sums(moved, self.sample.windows)

    def compute_leaf_operator(self, cascade: TreeCascade) -> LeafOperator:
        leaf_indices = self._compute_inputs(cascade, self.sample.windows).compute_leaf_indices(cascade.trees)
        return LeafOperator(leaf_indices, len(cascade.trees.leaf_values))

    def add_leaf_changes(
        self, cascade: TreeCascade, changes: np.ndarray, positive_leaves: np.ndarray, rng: np.random.Generator
    ) -> TreeCascade:
        return replace(cascade, trees=replace(cascade.trees, leaf_values=cascade.trees.leaf_values + changes))


def _create_config(view: TreeView, seed: int) -> TreeConfig:
    """New trees use no type of feature whose integral image the view does not scan already."""
    cascade, features = view.cascade, "lbp"
    if isinstance(cascade.features, HaarFeatures):
        features = "extended" if (cascade.features.rects[:, 0] != lattices.UPRIGHT).any() else "upright"
    scan_params = replace(
        view.scan_params, angles=None, min_size=None
    )  # the sampler scans upright, at all sizes
    config = create_tree_config(view.label, cascade.size, scan_params, seed)
    return config.override_fields(features=features, is_cumulative=cascade.cumulative)


def _copy_last_trees(cascade: TreeCascade) -> TreeCascade:
    """Return them as one stage that rejects nothing."""
    starts, tree_count = cascade.trees.starts, len(cascade.trees)
    ends = np.unique(
        [0, min(int(starts.searchsorted(starts[-1] - COPIED_NODE_COUNT)), tree_count - 1), tree_count]
    )
    return split_stages(
        replace(cascade, stage_starts=ends, stage_thresholds=np.full(len(ends) - 1, OPEN_THRESHOLD))
    )[-1]


def _scale_stage(stage: TreeCascade, factor: float) -> TreeCascade:
    return replace(stage, trees=replace(stage.trees, leaf_values=stage.trees.leaf_values * factor))
