"""A replacement for OpenCV 4's `cv2.CascadeClassifier`, which reproduces its quirks."""

import json
import logging
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import cv2
import numpy as np

from haarcli.detection import (
    MultiViewSearch,
    OpenCvSearch,
    Options,
    check_scale_factor,
    get_box_columns,
    prepare_pixels,
)
from haarcli.errors import HaarError
from haarcli.filesystem import PathLike
from haarcli.model import OPENCV_SCAN_PARAMS, FernCascade, Model, TreeCascade, TreeView
from haarcli.model.io import ModelSource, check_model_output, load_model, resolve_model, save_model
from haarcli.parallel import MAX_THREADS
from haarcli.pipeline import Request, ScanLimits, create_request

log = logging.getLogger(__name__)

REQUEST_CACHE_SIZE = 256  # sets of arguments; validating one takes as long as scanning a small crop


class OpenCvCompatibleError(HaarError, cv2.error):
    """Invalid input, for code that catches the errors of either library."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.err = self.msg = message


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise each `HaarError` as an error that is also a `cv2.error`."""
    try:
        yield
    except HaarError as error:
        raise OpenCvCompatibleError(str(error)).with_traceback(error.__traceback__) from None


class CascadeClassifier:
    """Returns the same boxes as `cv2.CascadeClassifier`, with its argument names and return types.

    Unlike OpenCV's, it is thread-safe and can be pickled. It follows `cv2.setNumThreads`.

    Args:
        filename: Anything that `load_model` accepts.

    Example:
        >>> classifier = haarcli.CascadeClassifier("frontalface_alt2")
        >>> classifier.detectMultiScale(haarcli.read_image("photo.jpg"), minNeighbors=10).shape
        (1, 4)
    """

    def __init__(self, filename: ModelSource | None = None) -> None:
        self._model: tuple[Model, MultiViewSearch] | None = None
        self._load_error = "no model is loaded"
        if filename is not None:
            self.load(filename)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model[0] if self._model else None,)

    def load(self, filename: ModelSource) -> bool:
        """Return whether the model loaded. If not, the reason is logged, and raised on first use."""
        try:
            model = load_model(filename)
        except HaarError as error:
            self._model, self._load_error = None, str(error)
            log.warning("%s", error)
            return False
        view = model.views[0]
        has_opencv_params = len(model.views) == 1 and view.scan_params == OPENCV_SCAN_PARAMS
        if (
            has_opencv_params
            and isinstance(view, TreeView)
            and not (view.cascade.cumulative or view.rotation)
        ):
            self._model = model, OpenCvSearch(view)
        else:
            self._model = model, MultiViewSearch(model.views, None)
        create = partial(_create_request, self._model[1])
        self._get_request = lru_cache(REQUEST_CACHE_SIZE, typed=True)(create)
        return True

    def read(self, node: cv2.FileNode) -> bool:
        """As `load`, from a node such as that of `cv2.FileStorage.getFirstTopLevelNode`."""
        return self.load(json.dumps({"cascade": _read_node(node)}).encode())

    @staticmethod
    def convert(oldcascade: PathLike, newcascade: PathLike) -> bool:
        """Write a cascade in the new XML layout, and return whether that succeeded. A failure is logged."""
        try:
            source = resolve_model(oldcascade)
            check_model_output(newcascade, [source])
            save_model(load_model(source), newcascade)
        except HaarError as error:
            log.warning("%s", error)
            return False
        return True

    def empty(self) -> bool:
        return self._model is None

    def getOriginalWindowSize(self) -> tuple[int, int]:
        return self._get_cascade().size

    def getFeatureType(self) -> int:
        return int(self._get_cascade().is_lbp)

    def isOldFormatCascade(self) -> bool:
        self._get_model()
        return False

    def detectMultiScale(
        self,
        image: Any,
        scaleFactor: float = 1.1,
        minNeighbors: int = 3,
        flags: int = 0,
        minSize: Any = None,
        maxSize: Any = None,
    ) -> Any:
        """Return int32 (n, 4) boxes of x, y, width and height, or `()` if there are none.

        Args:
            image: A grey, BGR or BGRA array.
            scaleFactor: The ratio between neighbouring object sizes.
            minNeighbors: Keep boxes merged from more raw windows than this; 0 gives the raw windows.
            flags: Has no effect, as in OpenCV.
            minSize, maxSize: Limits on the box, as (width, height).
        """
        records = self._detect_objects(image, scaleFactor, minNeighbors, minSize, maxSize)
        return get_box_columns(records) if len(records) else ()

    def detectMultiScale2(
        self,
        image: Any,
        scaleFactor: float = 1.1,
        minNeighbors: int = 3,
        flags: int = 0,
        minSize: Any = None,
        maxSize: Any = None,
    ) -> tuple[Any, Any]:
        """Return the boxes, and the count of windows that were merged into each."""
        records = self._detect_objects(image, scaleFactor, minNeighbors, minSize, maxSize)
        return (get_box_columns(records), records["window_count"].copy()) if len(records) else ((), ())

    def detectMultiScale3(
        self,
        image: Any,
        scaleFactor: float = 1.1,
        minNeighbors: int = 3,
        flags: int = 0,
        minSize: Any = None,
        maxSize: Any = None,
        outputRejectLevels: bool = False,
    ) -> tuple[Any, Any, Any]:
        """Return the boxes, the stage count for each, and the last stage's sum.

        OpenCV fails unless `outputRejectLevels` is true; here it has no effect.
        """
        records = self._detect_objects(image, scaleFactor, minNeighbors, minSize, maxSize)
        if not len(records):
            return (), (), ()
        cascade: Any = self._get_cascade()
        threshold = cascade.effective_thresholds[-1] if isinstance(self._get_model()[1], OpenCvSearch) else 0
        return (
            get_box_columns(records),
            np.full(len(records), cascade.stage_count, np.int32),
            records["score"] + threshold,
        )

    def _get_model(self) -> tuple[Model, MultiViewSearch]:
        if self._model is None:
            raise OpenCvCompatibleError(f"the classifier is empty: {self._load_error}")
        return self._model

    def _get_cascade(self) -> TreeCascade | FernCascade:
        return self._get_model()[0].views[0].cascade

    def _detect_objects(self, image: Any, *arguments: Any) -> np.ndarray:
        """Return DETECTION records. `arguments` are those of `_create_request`."""
        try:
            search = self._get_model()[1]
            try:
                request = self._get_request(*arguments)
            except TypeError:  # a size may be a list
                request = _create_request(search, *arguments)
            if image is None:
                return np.empty(0)
            pixels = prepare_pixels(image.get() if isinstance(image, cv2.UMat) else image, colour=True)
            return search.pipeline.run_steps(pixels, request, _get_thread_count())[0]
        except HaarError as error:  # `translate_errors` would take as long as scanning a small crop
            raise OpenCvCompatibleError(str(error)).with_traceback(error.__traceback__) from None


def _create_request(
    search: MultiViewSearch, scale_factor: Any, min_neighbors: Any, min_size: Any, max_size: Any
) -> Request:
    scale_factor = 1.1 if scale_factor is None else scale_factor
    min_neighbors = 3 if min_neighbors is None else min_neighbors
    check_scale_factor(scale_factor)
    if not isinstance(min_neighbors, int | np.integer):
        raise HaarError(f"minNeighbors must be an integer, not {min_neighbors!r}")
    min_size, max_size = _parse_size("minSize", min_size), _parse_size("maxSize", max_size)
    sizes = min_size if any(min_size) else None, max_size if all(max_size) else None
    if isinstance(search, OpenCvSearch):  # OpenCV accepts sizes that `Options` rejects
        return create_request(ScanLimits(scale_factor, *sizes), [max(int(min_neighbors), 0)])
    return search.get_request(Options(scale_factor, max(int(min_neighbors), 0), None, *sizes))


def _get_thread_count() -> int:
    return min(max(cv2.getNumThreads(), 1), MAX_THREADS)


def _read_node(node: cv2.FileNode) -> Any:
    if node.isMap():
        keys = node.keys()
        return {key: _read_node(node.getNode(key)) for key in keys}
    if node.isSeq():
        return [_read_node(node.at(index)) for index in range(node.size())]
    return node.real() if node.isInt() or node.isReal() else node.string()


def _parse_size(name: str, size: Any) -> tuple[int, int]:
    try:
        width, height = (0, 0) if size is None else map(operator.index, size)
    except TypeError, ValueError:
        raise HaarError(f"{name} must be (width, height) in integer pixels, not {size!r}") from None
    return width, height
