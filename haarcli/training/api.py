"""`haarcli.train`: read the labels, train each class, and save the model."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from haarcli.datasets import DEFAULT_CLASS, LabelFilter, LabelledImage, class_names, parse_class_names
from haarcli.errors import HaarError, check_keywords
from haarcli.filesystem import REPORT, PathLike, check_output
from haarcli.media import write_image
from haarcli.model import Model, create_empty_record
from haarcli.model.io import check_model_output, check_model_path, save_model
from haarcli.parallel import resolve_thread_count
from haarcli.training.checkpoint import CheckpointStore
from haarcli.training.class_trainer import ClassTrainer
from haarcli.training.config.base import serialise_config
from haarcli.training.config.model_type import log_model_type
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.inputs import JobInputs, Sources, parse_paths, read_inputs
from haarcli.training.results import TrainingResult, draw_held_out_montage
from haarcli.training.validation.fingerprints import compute_background_fingerprints, compute_fingerprints
from haarcli.training.validation.similarity import group_similar_images, read_thumbnails
lazy from haarcli.training.fern_class_trainer import FernClassTrainer
lazy from haarcli.training.partial_labels import (
    DRAFT_EFFORT,
    ROUND_COUNT,
    check_single_image,
    complete_labels,
    train_draft,
)
lazy from haarcli.training.refined_trainer import RefinedTrainer
lazy from haarcli.training.tree_class_trainer import TreeClassTrainer
lazy from haarcli.training.two_stage_trainer import TwoStageTrainer, suits_two_stage_views

log = logging.getLogger(__name__)


def train(
    pos: Sources,
    neg: Sources = None,
    output: PathLike | None = None,
    *,
    neg_turned: Sources = None,
    label: LabelFilter = None,
    partial: bool = False,
    threads: int | None = None,
    progress: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> TrainingResult:
    """Train a detector, as `haar train` does. The `haarcli` logger says which model type, and why.

    Args:
        pos: Labelled images, a directory of crops or a `.vec` file; or a list of these.
        neg: Images without the object, as a directory, a list or a video. Crops require them.
        output: Where to save the model. `.json` selects ferns, and `.xml` a hard Haar cascade. Without it
            nothing is saved, and the model is a hard Haar cascade unless `features="planes"` or `soft=True`.
        neg_turned: Backgrounds that contain upright objects. They are used only rotated.
        label: The class or classes to train. The default is all.
        partial: Whether objects may lack a box in every labelled image. A COCO file can mark single images.
        threads: The default is all cores.
        progress: Whether to show a progress bar on a terminal.
        overwrite: Whether to replace a file that haar did not write.
        options: The other options of `haar train`, with underscores. `size` is (width, height), `--hard` is
            `soft=False`, and `--no-augment` is `augment=False`.

    Example:
        >>> result = haarcli.train("labelled", output="badge.json", stages=2, num_pos=500, num_neg=500)
        >>> result.model.labels
        ('badge',)
    """
    start_time, threads = time.perf_counter(), resolve_thread_count(threads)
    parsed, output_path = parse_options(options, output), None if output is None else Path(output)
    if output_path:
        check_model_output(output_path, parse_paths(pos), overwrite)
    inputs = read_inputs(pos, neg, neg_turned, label=label, size=parsed.size, is_multiclass=parsed.uses_ferns)
    if output_path:
        inputs.check_output(output_path, overwrite)
    labels = list(parse_class_names(label)) or class_names(inputs.images) or [get_default_label(output_path)]
    inputs.check_classes(labels)
    parsed.check_refinement_options(has_crops=inputs.has_crops)
    log_model_type(parsed, options, has_output=output is not None, has_crops=inputs.has_crops)
    completed = complete_labels(inputs.mark_partial() if partial else inputs, labels, parsed, threads)
    inputs = completed.inputs
    trainers = create_trainers(inputs, labels, parsed, threads, progress)
    montage_path = None
    if output_path and trainers[0].validates_full_images:
        montage_path = output_path.with_name(f"{output_path.name}.held-out.jpg")
        check_output(montage_path, REPORT, inputs.paths, overwrite)

    configs = [config for trainer in trainers for config in trainer.list_configs()]
    description = "".join(map(serialise_config, (parsed, *configs))) + repr(labels) + inputs.compute_digest()
    store = CheckpointStore(output_path, description)
    with store.explain_interruption():
        thumbnails = read_thumbnails(inputs.images, threads)
        record = create_empty_record(is_complete=True).add_fingerprints(
            compute_fingerprints(thumbnails),
            compute_background_fingerprints([background.image for background in inputs.backgrounds], threads),
        )
        groups = group_similar_images(inputs.images, thumbnails, threads)
        classes = [trained for trainer in trainers for trained in trainer.train_classes(store, groups)]
    views = [view for trained in classes for view in trained.views]
    model = Model(completed.calibrate_views(views, threads), record)
    if output_path:
        save_model(model, output_path, overwrite=overwrite)
    store.remove_file()
    if not any(trained.results for trained in classes):
        montage_path = None
    if montage_path:
        write_image(montage_path, draw_held_out_montage(classes), REPORT)
    notes = completed.list_notes()
    if parsed.uses_ferns:
        notes += check_single_image(inputs, labels, parsed, threads)
    return TrainingResult(model, classes, montage_path, time.perf_counter() - start_time, notes)


def create_trainers(
    inputs: JobInputs, labels: list[str], options: TrainingOptions, threads: int, shows_progress: bool
) -> list[ClassTrainer]:
    """Return one trainer for all `labels` if they get a refinement stage, and otherwise one for each."""
    arguments = inputs, options, threads, shows_progress
    if not options.uses_ferns:
        return [TreeClassTrainer(label, *arguments) for label in labels]
    if options.find_refinement_obstacle(has_crops=inputs.has_crops):
        return [FernClassTrainer(label, *arguments) for label in labels]
    if len(labels) == 1 and suits_two_stage_views(options, [image.only(*labels) for image in inputs.images]):
        log.info("The set is large and has one class, so a second cascade replaces the refinement stage.")
        return [TwoStageTrainer(labels[0], *arguments)]
    return [RefinedTrainer(labels, *arguments)]


def train_draft_model(
    images: Sequence[LabelledImage], *, effort: float = 0, threads: int | None = None
) -> Model:
    """Train a model that suggests boxes, without validation. `effort` is from 0 to 1, a full training."""
    inputs = JobInputs(list(images), [], [], "the labels")
    if not any(image.labels for image in images):
        raise HaarError("the labels have no object")
    labels, options = class_names(images) or [get_default_label(None)], TrainingOptions(soft=True)
    inputs.check_classes(labels)
    threads = resolve_thread_count(threads)
    completed = complete_labels(inputs, labels, options, threads, ROUND_COUNT if effort else 1)
    views = train_draft(completed.inputs, labels, options, threads, max(effort, DRAFT_EFFORT))
    return Model(completed.calibrate_views(views, threads))


def parse_options(options: dict[str, Any], output: PathLike | None) -> TrainingOptions:
    """Validate `options`.

    Unless they say otherwise, the format of `output` decides whether the cascade is soft.
    """
    check_keywords(
        options, [field.name for field in fields(TrainingOptions)] + list(train.__kwdefaults__ or ())
    )
    is_json = output is not None and check_model_path(output) == "json"
    given = {name: value for name, value in options.items() if value is not None}
    given.setdefault("soft", is_json or (output is None and given.get("features") == "planes"))
    parsed = TrainingOptions(**given)
    if parsed.soft and output is not None and not is_json:
        raise HaarError(f"{output}: OpenCV's format cannot store a soft cascade; name the output .json")
    return parsed


def get_default_label(output: Path | None) -> str:
    """Return the label of objects that have no class."""
    return re.sub(r"(\.\w+)(\.gz)?$", "", output.name, flags=re.I) if output else DEFAULT_CLASS
