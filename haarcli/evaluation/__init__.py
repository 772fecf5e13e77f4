"""Measuring a model against labels. `match` and `Curve` also work on detections from any source."""

lazy from haarcli.evaluation.confusion import BACKGROUND, Confusion, ConfusionMatrix, compute_confusion_matrix
lazy from haarcli.evaluation.matching import FALSE_POSITIVE, IGNORED, Matches, Rule, match
lazy from haarcli.evaluation.metrics import ClassResult, Curve, Evaluation
lazy from haarcli.evaluation.reports import (
    AMBER,
    ERROR_MONTAGES,
    GREEN,
    RED,
    Thumbnail,
    check_plot_output,
    draw_titled_rows,
    plot_curves,
)
lazy from haarcli.evaluation.runner import detect_labelled_images, evaluate, pair_classes

__all__ = [
    "AMBER",
    "BACKGROUND",
    "ERROR_MONTAGES",
    "FALSE_POSITIVE",
    "GREEN",
    "IGNORED",
    "RED",
    "ClassResult",
    "Confusion",
    "ConfusionMatrix",
    "Curve",
    "Evaluation",
    "Matches",
    "Rule",
    "Thumbnail",
    "check_plot_output",
    "compute_confusion_matrix",
    "detect_labelled_images",
    "draw_titled_rows",
    "evaluate",
    "match",
    "pair_classes",
    "plot_curves",
]
