"""Compiles a detector to one object file. This runs in a process whose kernels are set up for the target."""

from pathlib import Path

import numpy as np

from haarcli.detection import Detector, MultiViewSearch
from haarcli.exporting import layout
from haarcli.exporting.files import render_template
from haarcli.exporting.linker import ENTRY_FUNCTIONS
from haarcli.exporting.program import Program
from haarcli.exporting.targets import Target
from haarcli.jit import CACHE_LINE_BYTES
from haarcli.media import MAX_PIXEL_COUNT
lazy from haarcli.jit import compile_library

# The workspace holds a packed copy of the image, its grey copy and its octaves. The rest is for windows.
WORKSPACE_BYTES_PER_PIXEL = 12
MIN_MEMORY_SIZE = 4 << 20
MAX_32_BIT_WORKSPACE_SIZE = 2**31 - 1
FIRST_CONSTANT_WORD = 10  # `program`, among the arguments of `kernels.detect_objects`


def compile_detector(detector: Detector, target: Target, name: str, path: Path) -> None:
    """Write an object file that exports the ENTRY_FUNCTIONS, with `name` as their prefix."""
    search = MultiViewSearch(detector.views, detector.options.angles)
    program = Program(search.pipeline.steps)
    labels = np.array([detector.labels.index(label) for label in search.group_labels], np.int64)
    constants = program.record, program.relocations, *search.get_request(detector.options).values, labels
    pixels, results = np.empty(0, np.uint8), np.empty(0, layout.C_DETECTION)
    entry_arguments = pixels, 0, 0, 0, 0, pixels, 0, results, 0, labels, *constants
    calls = {f"step{index}": call for index, call in enumerate(program.kernels)}
    entry_ir = _render_entry_ir(program, constants, detector.labels, target, name)
    calls["detect_objects"] = "exporting.kernels.detect_objects", entry_arguments
    path.write_bytes(compile_library(calls, entry_ir, [f"{name}_{function}" for function in ENTRY_FUNCTIONS]))


def _render_entry_ir(
    program: Program, constants: tuple[np.ndarray, ...], labels: tuple[str, ...], target: Target, name: str
) -> str:
    encoded_labels = [np.frombuffer(label.encode(errors="replace") + b"\0", np.uint8) for label in labels]
    label_offsets = program.add_data(np.array([*map(program.add_data, encoded_labels)], np.int32))
    constant_offsets = [*map(program.add_data, constants)]
    functions = [f"@step{index}" for index in range(len(program.kernels))]
    fixed_size = CACHE_LINE_BYTES + program.fixed_size + MIN_MEMORY_SIZE
    is_32_bit = target.triple.startswith(("wasm32", "armv7"))
    max_pixel_count = (MAX_32_BIT_WORKSPACE_SIZE - fixed_size) // WORKSPACE_BYTES_PER_PIXEL
    return render_template(
        "entry.ll",
        name,
        size_type="i32" if is_32_bit else "i64",
        max_pixel_count=max_pixel_count if is_32_bit else MAX_PIXEL_COUNT,
        bytes_per_pixel=WORKSPACE_BYTES_PER_PIXEL,
        fixed_size=fixed_size,
        label_count=len(labels),
        label_offsets=label_offsets,
        base_count=layout.FIRST_FUNCTION_BASE + len(functions),
        declarations="\n".join(f"declare i64 {function}(ptr)" for function in functions),
        function_stores=_format_stores("bases", layout.FIRST_FUNCTION_BASE, functions),
        constant_stores=_format_stores(
            "words",
            FIRST_CONSTANT_WORD,
            [f"getelementptr (i8, ptr @data, i32 {offset})" for offset in constant_offsets],
        ),
        processor_check=render_template("avx2_check.ll" if target.checks_for_avx2 else "no_check.ll", name),
        data_size=len(program.data),
        data="\\" + program.data.hex("\\"),
    )


def _format_stores(array: str, first_index: int, pointers: list[str]) -> str:
    """Return the instructions that store constant `pointers` in the words of the local variable `array`."""
    return "\n".join(
        f"  call void @store_pointer(ptr %{array}, i32 {index}, ptr {pointer})"
        for index, pointer in enumerate(pointers, first_index)
    )
