"""Labelled objects whose sizes the detector did not search, and the option that would include them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from haarcli.datasets import LabelledImage
from haarcli.detection import Options, SizeRange, compute_search_range
from haarcli.evaluation.matching import Matches
from haarcli.model import Size, View

LIMIT_MARGIN = 1.25  # between a suggested limit and the objects' sides, since detected boxes vary in size


class SizedObject(NamedTuple):
    image: LabelledImage
    image_size: Size
    class_name: str
    sides: tuple[float, float]
    is_missed: bool
    searched: SizeRange  # for its class, in its image

    @property
    def size(self) -> float:
        return math.sqrt(math.prod(self.sides))


@dataclass(frozen=True, eq=False)
class UnsearchedObjects:
    """The objects below the searched range of sizes, or those above it."""

    option: str  # "min_size" or "max_size"
    objects: Sequence[SizedObject]
    suggested_side: int  # pixels; a value for `option`
    reachable_count: int  # of `objects` that lie in the range with that value

    def create_record(self) -> dict[str, Any]:
        """Return the record of `haar eval --format json`. The range is that of the most extreme object."""
        select = min if self.option == "min_size" else max
        extreme = select(self.objects, key=lambda item: item.size)
        return {
            "option": self.option,
            "objects": len(self.objects),
            "missed": sum(item.is_missed for item in self.objects),
            "suggested": self.suggested_side if self.reachable_count else None,
            "reachable": self.reachable_count,
            "extreme": {
                "image": str(extreme.image.path),
                "label": extreme.class_name,
                "size": round(extreme.size, 1),
                "searched": None
                if extreme.searched.is_empty
                else [round(size, 1) for size in extreme.searched],
            },
        }


def find_unsearched_objects(
    images: Sequence[LabelledImage],
    image_sizes: Sequence[Size],
    matches_by_class: Mapping[str, Sequence[Matches]],
    views_by_class: Mapping[str, Sequence[View]],
    options: Options,
) -> list[UnsearchedObjects]:
    """Return the objects that are too small, then those that are too large. An empty group is omitted."""

    @cache
    def get_range(class_name: str, image_size: Size, options: Options) -> SizeRange:
        return compute_search_range(views_by_class[class_name], image_size, options)

    def create_group(option: str, objects: list[SizedObject], side: int) -> UnsearchedObjects:
        limits: dict[str, Any] = {"min_size": None, "max_size": None, option: (side, side)}
        relaxed = replace(options, **limits)
        ranges = (get_range(item.class_name, item.image_size, relaxed) for item in objects)
        count = sum(low <= item.size <= high for item, (low, high) in zip(objects, ranges, strict=True))
        return UnsearchedObjects(option, objects, side, count)

    too_small, too_large = [], []
    for class_name, class_matches in matches_by_class.items():
        for image, image_size, matches in zip(images, image_sizes, class_matches, strict=True):
            hit_indices = set(matches.matched.tolist())
            for index, (width, height) in enumerate(matches.objects[:, 2:4].tolist()):
                searched = get_range(class_name, image_size, options)
                item = SizedObject(
                    image, image_size, class_name, (width, height), index not in hit_indices, searched
                )
                if item.size > searched.maximum:
                    too_large.append(item)
                elif item.size < searched.minimum:
                    too_small.append(item)
    groups = []
    if too_small:
        min_side = min(min(item.sides) for item in too_small)
        groups.append(create_group("min_size", too_small, max(math.floor(min_side / LIMIT_MARGIN), 1)))
    if too_large:
        max_side = max(max(item.sides) for item in too_large)
        groups.append(create_group("max_size", too_large, math.ceil(max_side * LIMIT_MARGIN)))
    return groups
