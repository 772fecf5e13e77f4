"""The message that says which type of model is trained, and why."""

import logging
from collections.abc import Mapping
from typing import Any

from haarcli.training.config.options import TrainingOptions

log = logging.getLogger(__name__)


def log_model_type(
    options: TrainingOptions, given: Mapping[str, Any], *, has_output: bool, has_crops: bool
) -> None:
    """Log the model type. `given` holds the caller's keyword arguments, from which `options` were resolved.

    It is a warning if the caller asked for trees by neither an option nor the output's format, so that a
    program without a logging configuration shows it too.
    """
    level = logging.INFO
    if options.features:
        reason = f"--features is {options.features}"
    elif options.uses_ferns:
        reason = "that is the default. For the papers' Haar cascade, add --features extended"
    elif options.soft:
        level = logging.WARNING
        reason = f"{options.find_tree_only_option()} applies only to trees. Omit it for the default, ferns"
    elif given.get("soft") is not None:
        reason = "--hard is given, and ferns are always soft"
    elif has_output:
        reason = "the output is in OpenCV's format. A .json output gives ferns, which are more accurate"
    else:
        level = logging.WARNING
        reason = 'there is no output. Pass features="planes" for ferns, or soft=False to confirm this type'
    log.log(level, "Training %s, because %s.", describe_model_type(options), reason)
    if options.uses_ferns and (obstacle := options.find_refinement_obstacle(has_crops=has_crops)):
        log.info("The model has no refinement stage, because %s.", obstacle)


def describe_model_type(options: TrainingOptions) -> str:
    if options.uses_ferns:
        return "a fern model (boosted ferns on colour and gradient channels)"
    features = "LBP" if options.features == "lbp" else "Haar"
    cascade_type = "soft" if options.soft else "hard"
    return f"a {cascade_type} {features} cascade (boosted trees on grey {features} features)"
