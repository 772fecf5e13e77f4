"""The public detector: its models, its options, and the search within another model's boxes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from haarcli.detection.detections import Detections, argsort_by_score
from haarcli.detection.images import ImageLike, load_pixels, prepare_pixels
from haarcli.detection.options import Angles, Options
from haarcli.detection.regions import crop_regions, map_to_image
from haarcli.detection.search import Candidates, MultiViewSearch
from haarcli.errors import HaarError, check_keywords
from haarcli.model import View
from haarcli.model.io import ModelSource, load_model

SEARCH_CACHE_SIZE = 4  # sets of angles; each keeps its rotated views and scan buffers in memory

_State = tuple[tuple[View, ...], Options, tuple[View, ...]]  # the last item is the views of `within`


class Detector:
    """Finds objects with one or more models. It can be shared between threads, and pickled.

    An option that is not given takes the value that each model stores.

    Args:
        model: A path, the name of a bundled or installed cascade, a file's bytes, a `Model`, or a
            list of these.
        scale_factor: The ratio between neighbouring object sizes.
        min_neighbors: Keep boxes merged from more raw windows than this; 0 gives the raw windows.
        min_score: Keep boxes that score at least this; `-math.inf` keeps all.
        min_size, max_size: Limits on the box, as (width, height); (0, 0) is no limit.
        angles: "all", a range such as "-45:45", or degrees counter-clockwise.
        threads: The threads for one image. The default is all cores, within the container's CPU quota.
        within: A label, or a model. The other models search only inside its boxes, rotated to be upright,
            and the sizes and angles apply to it alone.

    Attributes:
        labels: The classes that it detects.
        needs_colour: Whether a model reads colour.

    Example:
        >>> detector = haarcli.Detector("face", min_size=(40, 40))
        >>> detector.detect("photo.jpg").boxes.shape
        (1, 4)
    """

    def __init__(
        self,
        model: ModelSource | Sequence[ModelSource] = "face",
        *,
        scale_factor: float | None = None,
        min_neighbors: int | None = None,
        min_score: float | None = None,
        min_size: tuple[int, int] | None = None,
        max_size: tuple[int, int] | None = None,
        angles: Angles = None,
        threads: int | None = None,
        within: ModelSource | None = None,
    ) -> None:
        options = Options(scale_factor, min_neighbors, min_score, min_size, max_size, angles, threads)
        sources: Any = model if isinstance(model, list | tuple) else [model]
        if not sources:
            raise HaarError("a detector needs at least one model")
        views = tuple(view for source in sources for view in load_model(source).views)
        region_views = tuple(view for view in views if isinstance(within, str) and view.label == within)
        if len(region_views) == len(views):
            raise HaarError(f"there is no other model to search with inside each {within!r}")
        if within is not None and not region_views:
            region_views = load_model(within).views
        self.__setstate__((views, options, region_views))

    def __getstate__(self) -> _State:
        return self.views, self.options, self._region_detector.views if self._region_detector else ()

    def __setstate__(self, state: _State) -> None:
        self.views, self.options, region_views = state
        self.labels = tuple(dict.fromkeys(view.label for view in self.views))
        self.needs_colour = any(view.needs_colour for view in (*self.views, *region_views))
        self._region_detector = Detector(list(region_views), **vars(self.options)) if region_views else None
        self._reports_regions = any(view in region_views for view in self.views)
        searched_views = [view for view in self.views if view not in region_views]
        self._get_search = lru_cache(SEARCH_CACHE_SIZE)(partial(MultiViewSearch, searched_views))
        self._get_search(self._resolve_options({}).angles)  # raises now if a view cannot be rotated

    def min_scores(self, **options: Any) -> dict[str, float]:
        """Return, for each label, the minimum score that `detect` reports with these options."""
        resolved = self._resolve_options(options)
        thresholds = self._region_detector.min_scores(**options) if self._region_detector else {}
        thresholds |= self._get_search(resolved.angles).compute_min_scores(resolved)
        return {label: thresholds[label] for label in self.labels}

    def detect(self, image: ImageLike, **options: Any) -> Detections:
        """Return the `Detections` in one image.

        Args:
            image: A path, an encoded image's bytes, a Pillow image, a `Frame`, or a uint8 or uint16 array of
                shape (height, width), (height, width, 3) in BGR order or (height, width, 4) in BGRA order,
                with any strides. Files and Pillow images are rotated as their EXIF says.
            options: The detector's options but `within`, for this call only.
        """
        resolved = self._resolve_options(options)
        search = self._get_search(resolved.angles)
        if self._region_detector is None:
            return search.detect_objects(np.ascontiguousarray(load_pixels(image)), resolved)
        pixels = prepare_pixels(load_pixels(image), self.needs_colour)
        regions = self._region_detector.detect(pixels, **options)
        parts = [search.detect_objects(crop, resolved) for crop in crop_regions(pixels, regions)]
        inner, is_kept = map_to_image(parts, regions)
        detections = Detections.concatenate_rows([regions] * self._reports_regions + [inner[is_kept]])
        return detections[argsort_by_score(detections)]

    def _resolve_options(self, overrides: dict[str, Any]) -> Options:
        """Return the options of this detector's search, which exclude those of the region detector."""
        check_keywords(overrides, vars(self.options))
        if self._region_detector:
            overrides = overrides | {"min_size": None, "max_size": None, "angles": None}
        return replace(self.options, **overrides) if overrides else self.options

    # The remaining methods serve `redaction`, and are internal to this package.

    def _find_candidates(
        self, pixels: np.ndarray, relaxation: float, max_deficit: float = 0, **options: Any
    ) -> Candidates:
        """Apply `MultiViewSearch.find_candidates` as `detect` applies the search. `pixels` are validated."""
        resolved = self._resolve_options(options)
        search = self._get_search(resolved.angles)
        if self._region_detector is None:
            return search.find_candidates(pixels, resolved, relaxation, max_deficit)
        outer = self._region_detector._find_candidates(pixels, relaxation, max_deficit, **options)
        accepted = outer.detections[outer.is_fully_merged & (outer.margins >= 0)]
        regions = Detections.concatenate_rows([self._region_detector.detect(pixels, **options), accepted])
        crops = crop_regions(pixels, regions)
        parts = [search.find_candidates(crop, resolved, relaxation, max_deficit) for crop in crops]
        mapped, is_kept = map_to_image([part.detections for part in parts], regions)
        inner = Candidates.concatenate_rows(parts)._replace(detections=mapped).select_rows(is_kept)
        candidates = Candidates.concatenate_rows([outer] * self._reports_regions + [inner])
        return candidates.select_rows(argsort_by_score(candidates.detections))

    def _transform_views(self, transform: Callable[[View], View | None], **options: Any) -> Detector | None:
        """Return a copy with `options` replaced, and `transform` applied to the views that scan the image.

        A view for which `transform` returns None is removed. Returns None if all of them are.
        """
        views, _, region_views = self.__getstate__()
        transformed = {view: transform(view) for view in region_views or views}
        if not any(transformed.values()):
            return None
        views, region_views = (
            tuple(filter(None, (transformed.get(view, view) for view in originals)))
            for originals in (views, region_views)
        )
        copy = Detector.__new__(Detector)
        copy.__setstate__((views, replace(self.options, **options), region_views))
        return copy
