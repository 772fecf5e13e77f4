"""`haarcli.postopt`: tune each class of a trained model, and keep what held-out images confirm."""

import logging
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from haarcli.datasets import (
    LabelFilter,
    LabelledImage,
    class_names,
    normalise_name,
    parse_class_names,
    quote_text,
    select_complete_images,
)
from haarcli.errors import HaarError
from haarcli.evaluation import pair_classes
from haarcli.filesystem import PathLike
from haarcli.formatting import format_count
from haarcli.model import FernView, Model, RefinedView, TreeView, View
from haarcli.model.io import (
    ModelSource,
    check_model_output,
    check_model_path,
    list_model_paths,
    load_model,
    save_model,
)
from haarcli.parallel import resolve_thread_count
from haarcli.progress import show_stage_progress
from haarcli.rotation import rotate_view
from haarcli.training.config.options import WINDOW_SIDE_RANGE, TrainingOptions
from haarcli.training.config.trees import MIN_POSTOPT_OBJECT_COUNT
from haarcli.training.data.inputs import Sources, parse_paths, read_inputs
from haarcli.training.postopt.dataset import UnsuitableData, probe_backgrounds
from haarcli.training.postopt.fern_optimiser import FernOptimiser
from haarcli.training.postopt.fine_tuning import FineTuning
from haarcli.training.postopt.optimiser import OptimiserOptions
from haarcli.training.postopt.preparation import prepare_task
from haarcli.training.postopt.refined_optimiser import RefinedOptimiser
from haarcli.training.postopt.results import Change, ClassChange, PostoptResult, StageChange
from haarcli.training.postopt.seen_images import SeenImages, find_seen_images
from haarcli.training.postopt.stagewise import tune_stages
from haarcli.training.postopt.task import PostoptTask
from haarcli.training.postopt.tree_optimiser import TreeOptimiser
from haarcli.training.validation.calibration import select_class_offsets
from haarcli.training.validation.matching import (
    ImageResult,
    collect_false_scores,
    collect_hit_scores,
    compute_metrics,
    get_score_threshold,
    match_classes,
    match_images,
)
lazy from haarcli.model.io import encode_opencv_model

MAX_MISLABELLED_FRACTION = 0.25  # of the backgrounds; more suggest a weak model, not wrong labels
REFINED_HELD_OUT_COUNT = 40  # objects, after which a refiner is tuned for no further fold
MIN_MISLABELLED_LIMIT = 3  # images, however few backgrounds there are

log = logging.getLogger(__name__)


def postopt(
    model: ModelSource,
    pos: Sources,
    neg: Sources = None,
    output: PathLike | None = None,
    *,
    hit_rate: float | None = None,
    refit: bool = True,
    force: bool = False,
    label: LabelFilter = None,
    mirror: bool | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: bool = False,
    overwrite: bool = False,
) -> PostoptResult:
    """Fine-tune a model, or suppress its false positives, as `haar postopt` does.

    Args:
        model: Anything that `load_model` accepts.
        pos: Labelled images to fine-tune on, best with those that the model was trained on.
            With `neg`, any objects that the model must keep finding.
        neg: Images without the object, on which the model gives false positives.
        output: Where to save the result too.
        hit_rate: The fraction of positives that each stage of a hard cascade keeps.
        refit: If false, only the procedure of Lienhart and Maydt runs.
        force: Whether to keep a tuned class that is no better on held-out images.
        label: The classes to tune. The default is all that have labels.
        mirror: Whether objects are also mirrored. The default is decided from the data.
        seed: The random seed.
        threads: The default is all cores.
        progress: Whether to show a progress bar on a terminal.
        overwrite: Whether to replace a file that haar did not write.

    Returns:
        A result with the new `model`, `accepted`, each class's rates in `classes`, and `summary()`.

    Example:
        >>> haarcli.postopt("model.json", "labelled", output="tuned.json").model.labels
        ('model',)
    """
    start_time, threads, original = time.perf_counter(), resolve_thread_count(threads), load_model(model)
    model_paths = list_model_paths(model)
    TrainingOptions(hit_rate=hit_rate, mirror=mirror, seed=seed)  # validates them
    _check_model(original, str(model) if model_paths else "the model", output, hit_rate)
    if output is not None:
        check_model_output(output, model_paths + parse_paths(pos), overwrite)
    size = get_optimiser_type(original.views[0]).get_sample_size(original.views[0])
    inputs = read_inputs(
        pos, neg, label=label, size=size, is_multiclass=len(original.labels) > 1 or not label
    )
    if output is not None:
        inputs.check_output(output, overwrite)
    inputs = replace(inputs, images=select_complete_images(inputs.images))
    classes = _map_labels_to_classes(inputs.images, original.labels, label)
    backgrounds = [background.image for background in inputs.backgrounds]
    seen_images = find_seen_images(original.training_record, inputs.images, backgrounds, threads)
    backgrounds, is_varied = probe_backgrounds(backgrounds, seed, threads)

    views, changes, groups = list(original.views), [], _group_views(original.views)
    with show_stage_progress(0, len(groups), progress) as (bar, report):
        job = _Job(
            backgrounds,
            is_varied,
            seen_images,
            hit_rate,
            force,
            seed,
            OptimiserOptions(refit, mirror, threads, report),
        )
        for indices in groups:
            # A refiner's other classes keep it as it is, since their objects may be unlabelled here.
            reason = "was not requested" if label else "has no labels here"
            skipped = {
                views[index].label: views[index] for index in indices if views[index].label not in classes
            }
            changes += [ClassChange(name, view.image_type, reason) for name, view in skipped.items()]
            if indices := [index for index in indices if views[index].label in classes]:
                group, group_changes = job.tune_classes(
                    [views[index] for index in indices], views, inputs.images, classes
                )
                for index, view in zip(indices, group, strict=True):
                    views[index] = view
                changes += group_changes
            bar.update()
    changes.sort(key=lambda change: original.labels.index(change.label))
    if all(change.skipped for change in changes):
        change = next(change for change in changes if change.label in classes)
        raise HaarError(
            f"{inputs.source_names}: {quote_text(change.label)} cannot be post-optimised; it {change.skipped}"
        )
    is_changed = any(change.accepted for change in changes)
    tuned = Model(tuple(views), seen_images.updated_record) if is_changed else original
    if output is not None:
        save_model(tuned, output, overwrite=overwrite)
    return PostoptResult(tuned, changes, time.perf_counter() - start_time)


def get_optimiser_type(view: View) -> Any:
    return {TreeView: TreeOptimiser, FernView: FernOptimiser, RefinedView: RefinedOptimiser}[type(view)]


def _check_model(model: Model, name: str, output: PathLike | None, hit_rate: float | None) -> None:
    sides = [side for view in model.views for side in get_optimiser_type(view).get_sample_size(view) or ()]
    if not all(map(WINDOW_SIDE_RANGE.contains_value, sides)):
        minimum, maximum, _ = WINDOW_SIDE_RANGE
        raise HaarError(f"{name}: post-optimisation needs a window with sides from {minimum} to {maximum}")
    if hit_rate and any(view.cascade.cumulative for view in model.views):
        raise HaarError(
            f"{name}: is a soft cascade, and --hit-rate is for a hard one's stages; "
            "trade hits for false boxes with --min-score when you detect"
        )
    if output is not None and (syntax := check_model_path(output)) != "json":
        try:  # fail now, and not after the work
            encode_opencv_model(model, syntax, False)
        except HaarError as error:
            raise HaarError(f"{output}: {error}") from error


def _map_labels_to_classes(
    images: Sequence[LabelledImage], labels: Sequence[str], requested: LabelFilter
) -> dict[str, str]:
    """Map each of the model's `labels` that has objects in `images` to their class."""
    pairs, classes = pair_classes(images, labels, requested), class_names(images)
    paired = set(map(normalise_name, pairs.values()))
    unknown = ", ".join(quote_text(name) for name in classes if normalise_name(name) not in paired)
    if unknown and not parse_class_names(requested):
        log.warning("The model has no class %s, so those boxes count as background.", unknown)
    present = set(map(normalise_name, classes))
    return {
        label: name
        for label, name in pairs.items()
        if not classes or requested or normalise_name(name) in present
    }


def _group_views(views: Sequence[View]) -> list[list[int]]:
    """Return the indices of the views that are tuned together."""
    groups: dict[Hashable, list[int]] = {}
    for index, view in enumerate(views):
        groups.setdefault(get_optimiser_type(view).get_group_key(view), []).append(index)
    return list(groups.values())


@dataclass(frozen=True)
class _Job:
    backgrounds: list[LabelledImage]
    has_varied_backgrounds: bool
    seen_images: SeenImages
    hit_rate: float | None
    force: bool
    seed: int
    options: OptimiserOptions

    def tune_classes(
        self, group: list[View], all_views: list[View], images: list[LabelledImage], classes: dict[str, str]
    ) -> tuple[list[View], list[ClassChange]]:
        """Tune one group of `all_views`. `classes` maps their labels to those of `images`."""
        first, labels = group[0], list(dict.fromkeys(view.label for view in group))
        peer_count = sum(view.label in labels and view.image_type == first.image_type for view in all_views)
        images = [image.only(*(classes[label] for label in labels)) for image in images]
        try:
            if len(labels) > 1 and any(image.boxes is None or None in image.labels for image in images):
                raise UnsuitableData("shares the objects that have no class; choose one with --label")
            group, changes = self.tune_group(group, images, shares_objects=peer_count > len(group))
        except UnsuitableData as reason:
            changes = [ClassChange(label, skipped=str(reason)) for label in labels]
        return group, [replace(change, image_type=first.image_type) for change in changes]

    def tune_group(
        self, views: list[View], images: list[LabelledImage], *, shares_objects: bool
    ) -> tuple[list[View], list[ClassChange]]:
        """Rotated views are tuned upright, and rotated again."""
        angle, threads = views[0].angle, self.options.threads
        upright = [rotate_view(view, -angle) if angle else view for view in views]
        optimiser_type = get_optimiser_type(views[0])
        task = prepare_task(
            upright,
            optimiser_type,
            angle,
            images,
            self.backgrounds,
            self.seen_images,
            has_varied_backgrounds=self.has_varied_backgrounds,
            shares_objects=shares_objects,
            seed=self.seed,
            threads=threads,
        )
        if is_stagewise := self._should_tune_stages(upright[0], task):
            task = replace(task, dataset=replace(task.dataset, folds=task.dataset.folds[:1]))
        elif views[0].get_refiner():  # each fold repeats the whole training of its ferns
            task = replace(task, dataset=task.dataset.limit_folds(REFINED_HELD_OUT_COUNT))
        images_by_fold = [task.sample_validation_images(index) for index in range(len(task.dataset.folds))]
        before = _match_labels(upright, [image for images in images_by_fold for image in images], threads)
        if mislabelled_paths := find_mislabelled_backgrounds(self.backgrounds, before):
            action = (
                "It is left out."
                if task.drops_mislabelled_backgrounds
                else "If it is an object, leave the image out."
            )
            message = "%s: is given as background, but a box there outscores most objects (%s in all). %s"
            log.warning(
                message, mislabelled_paths[0], format_count(len(mislabelled_paths), "such image"), action
            )
            if task.drops_mislabelled_backgrounds:
                backgrounds = [image for image in self.backgrounds if image.path not in mislabelled_paths]
                return replace(self, backgrounds=backgrounds).tune_group(
                    views, images, shares_objects=shares_objects
                )

        threshold = get_score_threshold(upright)
        changes = _measure_changes(upright, task, before, before, threshold)
        is_retrained = isinstance(task, FineTuning) and optimiser_type.should_retrain(upright, task.dataset)
        for (*views_by_fold, final), stages in self._generate_candidates(upright, task, is_stagewise):
            if final == upright:
                break
            self.options.report("validating")
            pairs = zip(views_by_fold, images_by_fold, strict=True)
            after = [
                result
                for fold_views, fold_images in pairs
                for result in _match_labels(fold_views, fold_images, threads)
            ]
            offset = task.compute_score_offset(before, after, threshold) if threshold > -math.inf else 0.0
            after = [result.offset_scores(offset) for result in after]
            is_accepted = self.force or self._is_accepted(task, before, after, threshold)
            class_offsets = dict.fromkeys((view.label for view in upright), 0.0)
            if is_retrained and len(class_offsets) > 1 and threshold > -math.inf:
                # After the decision, since an offset for each class would overfit the held-out images.
                class_offsets, after = _calibrate_classes(list(class_offsets), after, threshold)
            changes = [
                replace(change, stages=stages, changed=True, accepted=is_accepted, retrained=is_retrained)
                for change in _measure_changes(upright, task, before, after, threshold)
            ]
            if is_accepted:
                final = [view.offset_scores(offset + class_offsets[view.label]) for view in final]
                return [rotate_view(view, angle) if angle else view for view in final], changes
        return views, changes

    def _should_tune_stages(self, view: View, task: PostoptTask) -> bool:
        has_enough_data = (
            self.has_varied_backgrounds and task.dataset.object_count >= MIN_POSTOPT_OBJECT_COUNT
        )
        return not view.cascade.cumulative and bool(
            has_enough_data or self.hit_rate or not self.options.refit
        )

    def _generate_candidates(
        self, views: list[Any], task: PostoptTask, is_stagewise: bool
    ) -> Iterator[tuple[list[list[Any]], list[StageChange]]]:
        if is_stagewise:
            optimiser = TreeOptimiser.create_optimisers(views, task.dataset, self.options)[0]
            return (([[view], [view]], stages) for view, stages in tune_stages(optimiser, self.hit_rate))
        if views[0].get_refiner():
            refined = RefinedOptimiser(views, task.dataset, self.options)
            candidates = (
                refined.fine_tune() if isinstance(task, FineTuning) else refined.suppress_false_positives()
            )
            return ((candidate, []) for candidate in candidates)
        return (
            (candidate, [])
            for candidate in task.generate_candidates(views, get_optimiser_type(views[0]), self.options)
        )

    def _is_accepted(
        self, task: PostoptTask, before: list[ImageResult], after: list[ImageResult], threshold: float
    ) -> bool:
        """A `hit_rate` requests a trade between hits and false alarms, so a gain in either suffices."""
        if self.hit_rate is None:
            return task.is_improvement(before, after, threshold)
        old, new = compute_metrics(before, threshold), compute_metrics(after, threshold)
        return new.hit_count > old.hit_count or new.false_window_count < old.false_window_count


def find_mislabelled_backgrounds(
    backgrounds: Sequence[LabelledImage], results: Sequence[ImageResult]
) -> list[Path]:
    """Return the paths of backgrounds with a box that outscores most objects, and so may be one."""
    hit_scores, paths = collect_hit_scores(results), {image.path for image in backgrounds}
    median_score = np.median(hit_scores) if len(hit_scores) else math.inf
    mislabelled_paths = dict.fromkeys(
        result.image.path
        for result in results
        if result.image.path in paths and (collect_false_scores([result]) > median_score).any()
    )
    return (
        list(mislabelled_paths)
        if len(mislabelled_paths) <= max(MIN_MISLABELLED_LIMIT, MAX_MISLABELLED_FRACTION * len(paths))
        else []
    )


def _match_labels(views: list[View], images: list[LabelledImage], threads: int) -> list[ImageResult]:
    """Return a result for each image and, within it, for each label of `views`."""
    if len({view.label for view in views}) == 1:
        return match_images(views, images, threads)
    return [
        result for results in zip(*match_classes(views, images, threads), strict=True) for result in results
    ]


def _calibrate_classes(
    labels: list[str], results: list[ImageResult], threshold: float
) -> tuple[dict[str, float], list[ImageResult]]:
    """Return each label's score offset, and the `results` of `_match_labels` with those offsets."""
    offsets = select_class_offsets([results[index :: len(labels)] for index in range(len(labels))], threshold)
    calibrated = [result.offset_scores(offset) for result, offset in zip(results, cycle(offsets))]
    return dict(zip(labels, offsets, strict=True)), calibrated


def _measure_changes(
    views: list[View],
    task: PostoptTask,
    before: list[ImageResult],
    after: list[ImageResult],
    threshold: float,
) -> list[ClassChange]:
    labels = list(dict.fromkeys(view.label for view in views))
    return [
        _measure_change(label, task, before[index :: len(labels)], after[index :: len(labels)], threshold)
        for index, label in enumerate(labels)
    ]


def _measure_change(
    label: str, task: PostoptTask, before: list[ImageResult], after: list[ImageResult], threshold: float
) -> ClassChange:
    old, new, dataset = compute_metrics(before, threshold), compute_metrics(after, threshold), task.dataset

    def compare_rates(old_count: int, new_count: int, total: int) -> Change:
        return Change(old_count / max(total, 1), new_count / max(total, 1), total)

    average_precision = Change(old.average_precision, new.average_precision, old.object_count)
    return ClassChange(
        label,
        average_precision=average_precision if task.measures_average_precision else None,
        recall=compare_rates(old.hit_count, new.hit_count, old.object_count),
        false_boxes=compare_rates(old.false_box_count, new.false_box_count, old.background_count),
        false_per_image=compare_rates(old.false_window_count, new.false_window_count, old.background_count),
        fold_count=len(dataset.folds),
        held_out_images=dataset.held_out_images,
        reframed=dataset.is_realigned,
        has_jittered_backgrounds=bool(dataset.backgrounds) and not dataset.has_varied_backgrounds,
    )
