"""The steps that scan an image with views of any type. This is the only module that selects a backend."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from haarcli.model import ANY_IMAGES, COLOUR_IMAGES, GREY_IMAGES, FernView, RefinedView, Size, TreeView, View
from haarcli.pipeline import ScanLimits, Step
from haarcli.pipeline.layout import COLOUR_IMAGE, GREY_IMAGE
from haarcli.scan.colour import CLASSIFY_IMAGE
from haarcli.scan.common.layout import ALL_IMAGE_TYPES
from haarcli.scan.common.scanner import Scanner
lazy from haarcli.scan.channels.refinement import create_refined_scanners
lazy from haarcli.scan.channels.two_stage import create_fern_scanners
lazy from haarcli.scan.integral.scanner import create_tree_scanners

type ScannerFactory = Callable[[Sequence[Any]], Iterable[tuple[Scanner, Sequence[int]]]]


def list_scan_steps(views: Sequence[View]) -> list[Step]:
    """Return the steps that write the windows that `views` accept to `windows`, with their views' indices."""
    steps, depends_on_colour = [], False
    for view_type in (TreeView, FernView, RefinedView):
        on_grey, on_colour = (_select_views(views, view_type, name) for name in (GREY_IMAGES, COLOUR_IMAGES))
        selections = [(on_grey, GREY_IMAGE), (on_colour, COLOUR_IMAGE)]
        if on_grey == on_colour:
            selections = [(on_grey, ALL_IMAGE_TYPES)] if on_grey else []
        depends_on_colour |= on_grey != on_colour
        for indices, image_types in selections:
            for scanner, group in _create_scanners([views[index] for index in indices]):
                steps += scanner.list_steps([indices[index] for index in group], image_types)
    return [CLASSIFY_IMAGE] * depends_on_colour + steps


def list_box_sizes(view: View, size: Size, limits: ScanLimits) -> np.ndarray:
    """Return the (width, height) of `view`'s box at each level that is scanned in an image of `size`."""
    return np.concatenate([scanner.list_box_sizes(size, limits) for scanner, _ in _create_scanners([view])])


def _select_views(views: Sequence[View], view_type: type[View], image_type: str) -> list[int]:
    """Return the indices of the views to run on `image_type`. A label with none for it uses all its views."""
    candidates = {index: view for index, view in enumerate(views) if isinstance(view, view_type)}
    matching = {index for index, view in candidates.items() if view.image_type in (ANY_IMAGES, image_type)}
    matched_labels = {views[index].label for index in matching}
    return [index for index in candidates if index in matching or views[index].label not in matched_labels]


def _create_scanners(views: Sequence[View]) -> Iterable[tuple[Scanner, Sequence[int]]]:
    """Group `views`, which have the same type, and return each group's scanner with its indices."""
    # Each entry is a function, so that only the selected backend is imported.
    factories: dict[type[View], Callable[[], ScannerFactory]] = {
        TreeView: lambda: create_tree_scanners,
        FernView: lambda: create_fern_scanners,
        RefinedView: lambda: create_refined_scanners,
    }
    return factories[type(views[0])]()(views)
