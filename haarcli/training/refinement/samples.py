"""Sampling and labelling boxes in scenes, for the refinement stage."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haarcli.geometry import apply_box_deltas, compute_box_centres, compute_box_deltas, estimate_overlaps
from haarcli.model import Refiner, ferns
from haarcli.scan import BoxProposer, BoxRefiner, PatchExtractor, PatchSource
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.data.backgrounds import BackgroundSampler, reorient_image
from haarcli.training.data.mining import MAX_IGNORED_FRACTION, map_in_batches
from haarcli.training.refinement.sample_buffer import BoxSamples, SampleBuffer
from haarcli.training.refinement.scenes import (
    ObjectScene,
    Scene,
    augment_scene,
    clip_objects,
    crop_to_first_object,
    truncate_first_object,
)

OBJECT_BATCH_SIZE = 256  # scenes whose samples are in memory twice
IMAGE_BATCH_SIZE = 50
INVERSE_TEMPERATURE = 0.5  # a proposal's odds of being mined are exp(this * score)
ANGLE_JITTER = 1.5  # radians, over the jitter of the other deltas
SIZE_JITTER = 1.3  # likewise, for the logs of the sides
LOGIT_NOISE = 1.2  # scale of the Gumbel noise on the logits that select samples; keeps some easy ones
PASS_MIN_LOGITS = (-1.0, -3.0, -2.0)  # for each pass; below it, a box's odds of being sampled fall
MAX_ASPECT_SHRINKAGE = 0.8  # of a jittered box's log aspect ratio, towards the typical one
CORRECTED_JITTER = 0.02  # of a corrected proposal, so that a memorised object still varies
# With an `angle_tolerance`, a box is ignored if its angle differs from its object's by this many degrees,
# since level labels omit an object's own tilt. Beyond that it is a negative.
AMBIGUOUS_ANGLES = (45.0, 85.0)


class BoxSampler:
    """Samples boxes for further ferns of `refiner`.

    If its logits include the proposal's score, every sample needs such a score. Each scene is then scanned,
    the logits select among its proposals, and only jittered boxes train the regressor.
    Each random choice depends only on the seed and on a scene's position in its sequence.
    """

    def __init__(self, config: RefinementConfig, refiner: Refiner, has_angles: bool, threads: int) -> None:
        self._config, self._extractor, self._threads = config, PatchExtractor(refiner.layout), threads
        self._class_count, self._has_angles = refiner.classifier.output_count, has_angles
        self._offset_weight = refiner.proposal_logit_weight
        self.set_refiner(refiner)
        boxes_per_object = config.proposals_per_scene if self._offset_weight else len(config.jitters)
        capacity = (
            config.object_scene_count * boxes_per_object
            + config.image_scene_count * config.proposals_per_scene
        )
        self.buffer = SampleBuffer(
            int(min(capacity, config.max_sample_count)),
            self._extractor.row_size,
            self._class_count,
            config.min_regression_iou,
        )

    def set_refiner(self, refiner: Refiner) -> None:
        """Use its proposers, and correct their boxes with one of its passes."""
        angles = refiner.proposers[0].scan_params.angles or (0.0,)
        self._proposer = BoxProposer(
            refiner.proposers, angles, self._has_angles and not refiner.angle_tolerance
        )
        width, height = refiner.proposers[0].box_size
        self._typical_aspect = width / height
        returns_logits = replace(refiner, logit_weight=1.0, competition_weight=0.0, proposal_weight=0.0)
        self._refiner = BoxRefiner(replace(returns_logits, pass_count=1))

    def sample_objects(self, scenes: Sequence[ObjectScene]) -> None:
        """Add boxes round the objects. Rare classes are sampled more often than they occur."""
        config, classes = self._config, np.array([scene.classes[0] for scene in scenes])
        count = config.object_scene_count
        weights = np.bincount(classes)[classes] ** -config.balance_power
        indices = (weights.cumsum() / weights.sum()).searchsorted((np.arange(count) + 0.5) / count)
        may_crop = not self._has_angles or config.angle_tolerance

        def sample_scene(position: int) -> BoxSamples:
            rng, source = np.random.default_rng([config.seed, 0, position]), scenes[indices[position]]
            image = reorient_image(source.image, int(rng.integers(config.augmentation.orientation_count)))
            scene = Scene.convert_image(image, source.classes)
            if may_crop and (draw := rng.random()) < config.truncation_probability:
                is_tight = draw < config.tight_crop_probability
                scene = (crop_to_first_object if is_tight else truncate_first_object)(scene, rng)
            scene = augment_scene(scene, config, self._has_angles, rng)
            centre = scene.objects[:1]
            if not self._has_angles:
                scene = clip_objects(scene)
                centre = scene.objects[:1] if len(scene.objects) else centre
            if self._offset_weight:
                return self._mine_scene(scene, rng)[0]
            boxes = self._jitter_boxes(centre.repeat(len(config.jitters), axis=0), config.jitters, rng)
            return self._label_boxes(scene, self._create_patch_source(scene, rng), boxes)

        for _, parts in map_in_batches(sample_scene, range(count), self._threads, OBJECT_BATCH_SIZE):
            self.buffer.add_samples(parts)

    def sample_proposals(
        self, backgrounds: BackgroundSampler, classes_by_image: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, int, int]:
        """Add proposals from whole images, until the buffer is full.

        Return the scores of all proposals in those scenes, and the numbers of scenes and of objects in them.
        """
        config = self._config
        rotating_config = replace(
            config, warp_probability=1.0, augmentation=replace(config.augmentation, max_rotation=180.0)
        )

        def sample_scene(position: int) -> tuple[BoxSamples, np.ndarray, int] | None:
            rng = np.random.default_rng([config.seed, 1, position])
            if (image := backgrounds.sample_image(position, rng)) is None or min(image.pixels.shape[:2]) < 2:
                return None
            index = backgrounds.get_image_index(position)
            classes = classes_by_image[index] if index < len(classes_by_image) else np.empty(0, int)
            # A rotated scene shows the upright scan what a scan at another angle sees. A background that is
            # used only rotated contains objects, which a further rotation might turn upright.
            may_rotate = config.angle_tolerance and not backgrounds.must_rotate(position)
            is_rotated = may_rotate and rng.random() < config.full_rotation_probability
            scene = augment_scene(
                Scene.convert_image(image, classes),
                rotating_config if is_rotated else config,
                self._has_angles,
                rng,
            )
            scene = scene if self._has_angles else clip_objects(scene)
            return *self._mine_scene(scene, rng), len(scene.objects)

        scores, object_count = [], 0
        positions = range(config.first_image, config.first_image + config.image_scene_count)
        for _, results in map_in_batches(sample_scene, positions, self._threads, IMAGE_BATCH_SIZE):
            self.buffer.add_samples([samples for samples, *_ in results])
            scores += [scene_scores for _, scene_scores, _ in results]
            object_count += sum(count for *_, count in results)
            if self.buffer.is_full:
                break
        return np.concatenate([[], *scores]), len(scores), object_count

    def _mine_scene(self, scene: Scene, rng: np.random.Generator) -> tuple[BoxSamples, np.ndarray]:
        """Return samples of the proposals, most of them corrected, and the scores of all proposals."""
        config, source = self._config, self._create_patch_source(scene, rng)
        boxes, scores = self._proposer.propose_boxes(scene.pixels, scene.downscale)
        ranking = np.argsort(-INVERSE_TEMPERATURE * scores - rng.gumbel(size=len(scores)))
        rows = ranking[: config.proposals_per_scene]
        if self._offset_weight:
            parts = (
                self._select_by_logit(scene, source, boxes[rows], scores[rows], rng),
                self._jitter_objects(scene, source, boxes, scores, rng),
            )
            return BoxSamples.concatenate_rows(parts), scores
        boxes, is_corrected = boxes[rows], rng.random(len(rows)) >= config.raw_fraction
        boxes[is_corrected] = self._refiner.refine_boxes(source, boxes[is_corrected])[0]
        return self._label_boxes(scene, source, boxes), scores

    def _select_by_logit(
        self,
        scene: Scene,
        source: PatchSource,
        boxes: np.ndarray,
        scores: np.ndarray,
        rng: np.random.Generator,
    ) -> BoxSamples:
        """Return the likely proposals as each of three passes sees them, for the classifier alone.

        The selection ignores the labels, so it leaves the probability of an object at each box unbiased.
        """
        corrected, logits = self._refiner.refine_boxes(source, boxes, scores)
        noise = LOGIT_NOISE * rng.gumbel(size=(len(PASS_MIN_LOGITS), len(boxes)))
        masks = logits.max(axis=1) + noise > np.array(PASS_MIN_LOGITS)[:, None]
        later = [corrected[masks[1]], self._refiner.refine_boxes(source, corrected[masks[2]])[0]]
        boxes = np.concatenate(
            [boxes[masks[0]], self._jitter_boxes(np.vstack(later), [CORRECTED_JITTER], rng)]
        )
        samples = self._label_boxes(scene, source, boxes, scores[masks.nonzero()[1]])
        samples.deltas[:] = np.nan
        return samples

    def _jitter_objects(
        self,
        scene: Scene,
        source: PatchSource,
        boxes: np.ndarray,
        scores: np.ndarray,
        rng: np.random.Generator,
    ) -> BoxSamples:
        """Return boxes round the larger objects, each with the score of its object's best proposal."""
        jitters, objects = self._config.jitters, scene.objects
        sizes = np.sqrt(objects[:, 2] * objects[:, 3]) * scene.downscale
        centres = compute_box_centres(objects)
        is_visible = ((centres >= 0) & (centres <= scene.pixels.shape[1::-1])).all(axis=1)
        objects = objects[is_visible & (rng.random(len(sizes)) < (sizes / self._extractor.box_side) ** 2)]
        is_near = estimate_overlaps(objects, boxes)[0] >= self._config.target_ious[0]
        best_scores = np.where(is_near, scores, 0).max(axis=1, initial=0).repeat(len(jitters))
        jittered = self._jitter_boxes(objects.repeat(len(jitters), axis=0), jitters * len(objects), rng)
        # Like a proposal, a box starts nearer to the typical shape than its object is, and often level.
        log_aspects = np.log(jittered[:, 2] / jittered[:, 3] / self._typical_aspect)
        deltas = np.outer(
            log_aspects * rng.uniform(0, MAX_ASPECT_SHRINKAGE, len(jittered)), (0, 0, -0.5, 0.5, 0)
        )
        jittered = apply_box_deltas(jittered, deltas)
        if self._config.angle_tolerance:
            jittered[::2, 4] *= np.abs(jittered[::2, 4]) > AMBIGUOUS_ANGLES[0]
        return self._label_boxes(scene, source, jittered, best_scores)

    def _jitter_boxes(self, boxes: np.ndarray, stds: Sequence[float], rng: np.random.Generator) -> np.ndarray:
        """`stds` has a value for each box, or one for all."""
        spreads = np.outer(stds, (1, 1, SIZE_JITTER, SIZE_JITTER, ANGLE_JITTER * self._has_angles))
        return apply_box_deltas(boxes, rng.normal(0, spreads, boxes.shape))

    def _create_patch_source(self, scene: Scene, rng: np.random.Generator) -> PatchSource:
        noise_stds = self._config.size_noise_stds
        size_factor = scene.downscale * math.exp(rng.normal(0, noise_stds[rng.integers(len(noise_stds))]))
        return PatchSource(scene.pixels, size_factor)

    def _label_boxes(
        self, scene: Scene, source: PatchSource, boxes: np.ndarray, scores: np.ndarray | float = 0
    ) -> BoxSamples:
        """A box that lies in an ignored region, and on no object, is dropped. `scores` are of proposals."""
        object_count, min_iou = len(scene.objects), self._config.target_ious[0]
        ious, deltas = (
            np.zeros((self._class_count, len(boxes)), np.float32),
            np.zeros((len(boxes), ferns.DELTA_COUNT)),
        )
        overlaps, inside_fractions = estimate_overlaps(boxes, np.concatenate([scene.objects, scene.ignored]))
        overlaps = overlaps[:, :object_count]
        is_ignored = (inside_fractions[:, object_count:] >= MAX_IGNORED_FRACTION).any(axis=1)
        if self._config.angle_tolerance:
            errors = np.abs((boxes[:, 4:] - scene.objects[:, 4] + 180) % 360 - 180)
            is_ignored |= ((overlaps >= min_iou) & (errors < AMBIGUOUS_ANGLES[1])).any(axis=1)
            overlaps = overlaps * (errors < AMBIGUOUS_ANGLES[0])
        if object_count:
            np.maximum.at(ious, scene.classes, overlaps.T)
            deltas = compute_box_deltas(boxes, scene.objects[overlaps.argmax(axis=1)])
        features = self._extractor.extract_features(source, boxes)
        offsets = np.full(len(boxes), self._offset_weight * scores, np.float32)
        samples = BoxSamples(features, ious.T, deltas, offsets)
        return samples.select_rows(~is_ignored | (ious.max(axis=0) >= min_iou))
