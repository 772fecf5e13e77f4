"""Binds steps to their arguments and runs them: in one native call, unless a step needs several threads."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from haarcli.errors import HaarError
from haarcli.jit import (
    BOUNDS_CHECKED,
    ERROR_RESULT,
    Kernel,
    PackedArguments,
    create_records,
    get_address,
    load_addresses,
)
from haarcli.parallel import run_concurrently
from haarcli.pipeline import layout
from haarcli.pipeline.layout import Context
from haarcli.pipeline.requests import DEFAULT_REQUEST, Request
from haarcli.pipeline.workspace import ScratchPool, Workspace

MAX_RAW_WINDOWS = 20_000_000  # hits per scan; bounds the memory that a very weak model can take
# A run that needs more than this initial size is repeated with a larger workspace.
MIN_WORKSPACE_SIZE = 20 << 20
WORKSPACE_BYTES_PER_PIXEL = 3  # the octaves take 2, and the grey image 1
BYTES_PER_HIT = 640  # the most that an accepted window takes, from the scan to NMS
MAX_POOLED_SIZE = 64 << 20  # a larger workspace is not retained for later runs

_run_steps = Kernel("pipeline.kernels.run_steps")
_pack_image_words = struct.Struct("5q").pack
_pack_range = struct.Struct("2q").pack
_workspace_pool = ScratchPool(lambda: Workspace(MIN_WORKSPACE_SIZE))


class Step(NamedTuple):
    """The call `kernel(context, *constants, *allocate_scratch())`."""

    kernel: Kernel
    constants: tuple[Any, ...] = ()
    # Called once for each thread. Steps with the same function share its result. An array in it is
    # either all zero or never written.
    allocate_scratch: Callable[[], tuple[Any, ...]] = tuple
    # Whether several threads may divide the step. They do not wait between consecutive parallel steps.
    is_parallel: bool = False


class _Call(NamedTuple):
    image: np.ndarray
    request: Request
    workspace: Workspace

    def create_context(self, threads: int) -> Context:
        image = self.image
        channel_count = image.shape[2] if image.ndim == 3 else 1
        other_values: tuple[Any, ...] = *self.request.values, *self.workspace.arguments.values
        return Context(image, image.shape[1], len(image), channel_count, threads, *other_values)


class _BoundSteps:
    """Steps with the scratch memory of one thread, as the table that `kernels.run_steps` reads."""

    def __init__(self, steps: Sequence[Step]) -> None:
        get_scratch = cache(lambda allocate: allocate())
        self._steps = steps
        self._arguments = [(*step.constants, *get_scratch(step.allocate_scratch)) for step in steps]
        if BOUNDS_CHECKED:
            return
        context = create_placeholder_context()
        calls = [PackedArguments(context, *arguments) for arguments in self._arguments]
        table = create_records(
            layout.STEP,
            function=load_addresses([(step.kernel, call) for step, call in zip(steps, calls, strict=True)]),
            first_word=[0, *accumulate(len(call.type_codes) for call in calls[:-1])],
            is_parallel=[step.is_parallel for step in steps],
        )
        words = np.frombuffer(bytearray().join(call.words for call in calls), np.int64)
        self._table = PackedArguments(table, words)
        self._function = _run_steps.load_function(PackedArguments(context, self._table, 0, 0))

    def run_range(
        self, image: np.ndarray, request: Request, workspace: Workspace, threads: int, first: int, end: int
    ) -> int:
        """Call `kernels.run_steps`. The words are packed here, since this is most of a small call's time."""
        if BOUNDS_CHECKED:
            return self._run_checked(_Call(image, request, workspace).create_context(threads), first, end)
        shape = image.shape
        return self._function(
            _pack_image_words(
                get_address(image), shape[1], shape[0], shape[2] if len(shape) == 3 else 1, threads
            )
            + request.words
            + workspace.arguments.words
            + self._table.words
            + _pack_range(first, end)
        )

    def _run_checked(self, context: Context, first: int, end: int) -> int:
        """Kernels with bounds checks have no address, so Python calls them."""
        for index in range(first, end):
            if (
                self._steps[index].is_parallel
                and min(context.max_threads, context.state["useful_threads"]) > 1
            ):
                return index
            try:
                self._steps[index].kernel(context, *self._arguments[index])
            except OverflowError:
                return ERROR_RESULT
        return end


class Pipeline:
    """`steps`, and the spans of the state that are their `outputs`. Any number of threads may run it."""

    def __init__(self, steps: Sequence[Step], **outputs: DTypeLike) -> None:
        self.steps = steps
        self._outputs = [(name, np.dtype(dtype)) for name, dtype in outputs.items()]
        self._bound_pool = ScratchPool(partial(_BoundSteps, steps))
        self._hit_count = 0  # of the last run, so that a similar image needs no repeat

    def run_steps(
        self,
        image: np.ndarray,
        request: Request = DEFAULT_REQUEST,
        threads: int = 1,
        inputs: Mapping[str, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Return the flat outputs for a contiguous grey or BGR `image`. `inputs` are spans of the state."""
        size = image.shape[0] * image.shape[1] * WORKSPACE_BYTES_PER_PIXEL + self._hit_count * BYTES_PER_HIT
        if inputs:
            size += 2 * sum(array.nbytes for array in inputs.values())
        workspace = _workspace_pool.acquire_scratch()
        if workspace.size < size + MIN_WORKSPACE_SIZE // 2:
            workspace = Workspace(size + MIN_WORKSPACE_SIZE)
        while True:
            workspace.reset_state()
            if inputs:
                for name, array in inputs.items():
                    workspace.write_array(name, array)
            if self._try_steps(image, request, workspace, threads):
                break
            workspace = Workspace(_compute_retry_size(workspace, request))
        self._hit_count = workspace.read_integer("hit_count")
        outputs = [workspace.read_array(name, dtype) for name, dtype in self._outputs]
        if workspace.size <= MAX_POOLED_SIZE:
            _workspace_pool.release_scratch(workspace)
        return outputs

    def _try_steps(self, image: np.ndarray, request: Request, workspace: Workspace, threads: int) -> bool:
        """Return whether all steps succeeded."""
        index, end = 0, len(self.steps)
        while True:
            index = self._run_range(image, request, workspace, threads, index, end)
            if index in (end, ERROR_RESULT):
                return index == end
            first = index
            while index < end and self.steps[index].is_parallel:
                index += 1
            if not self._run_in_parallel(_Call(image, request, workspace), threads, first, index):
                return False

    def _run_in_parallel(self, call: _Call, threads: int, first: int, end: int) -> bool:
        results: list[int] = []
        threads = min(threads, call.workspace.read_integer("useful_threads"))
        run_concurrently(lambda: results.append(self._run_range(*call, 1, first, end)), threads)
        return ERROR_RESULT not in results

    def _run_range(
        self, image: np.ndarray, request: Request, workspace: Workspace, threads: int, first: int, end: int
    ) -> int:
        bound = self._bound_pool.acquire_scratch()
        index = bound.run_range(image, request, workspace, threads, first, end)
        self._bound_pool.release_scratch(bound)
        return index


def create_placeholder_image(size: tuple[int, int]) -> np.ndarray:
    """Return an image of (width, height) `size` without channels, for steps that read no pixel."""
    return np.empty((size[1], size[0], 0), np.uint8)


def create_placeholder_context() -> Context:
    """Return a context that only gives its types to the compiler."""
    return _Call(create_placeholder_image((0, 0)), DEFAULT_REQUEST, Workspace(0)).create_context(1)


def _compute_retry_size(workspace: Workspace, request: Request) -> int:
    """Return a size that overcomes the failure in `workspace`, or raise the error that no size does."""
    value = workspace.read_integer("error_value")
    match workspace.read_integer("error"):
        case layout.OUT_OF_MEMORY:
            return max(2 * value, workspace.size + workspace.read_integer("hit_count") * BYTES_PER_HIT)
        case layout.TOO_MANY_HITS if value <= MAX_RAW_WINDOWS:
            return workspace.size + value * BYTES_PER_HIT
        case layout.TOO_MANY_HITS:
            raise HaarError(f"the model accepts {value:,} windows here; the limit is {MAX_RAW_WINDOWS:,}")
        case layout.TOO_MANY_SCALES:
            raise HaarError(
                f"the scale factor makes more than {layout.MAX_SCALES} scales; "
                "use a larger one, or limit the sizes"
            )
        case layout.SCALE_FACTOR_TOO_FINE:
            scale_factor = request.value["scale_factor"]
            raise HaarError(
                f"a scale factor of {scale_factor} is too fine for an image this size; use a larger one"
            )
    raise RuntimeError("a step of the pipeline raised an exception; set NUMBA_BOUNDSCHECK=1 to see it")
