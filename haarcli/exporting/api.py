"""`haarcli.export`."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from haarcli.detection import Detector, Options
from haarcli.errors import HaarError, check_keywords
from haarcli.exporting.compiler import compile_detector
from haarcli.exporting.files import check_directory, render_text_files, write_directory
from haarcli.exporting.linker import OBJECT_NAME, check_linker, check_process, list_link_commands, run_linker
from haarcli.exporting.targets import NATIVE, TARGET_NAMES, Target, get_target
from haarcli.filesystem import PathLike
from haarcli.jit import TARGET_VARIABLE
from haarcli.model.io import ModelSource, list_model_paths
from haarcli.parallel import start_process


def export(
    model: ModelSource | Sequence[ModelSource],
    output: PathLike,
    *,
    target: str = NATIVE,
    name: str = "haar",
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Compile a model to a C library or WebAssembly, as `haar export` does, and return the files' paths.

    Args:
        model: Anything that `Detector` accepts.
        output: The directory to write to.
        target: "native", "x86_64-linux", "aarch64-linux", "armv7-linux", "x86_64-windows", "aarch64-macos" or
            "wasm32".
        name: The prefix of the files and functions.
        overwrite: Whether to replace a file that haar did not write, or that was edited.
        options: Those of `Detector` but `threads` and `within`. They are compiled in.

    Example:
        >>> haarcli.export("face-haar", "web", target="wasm32")[0].name
        'haar.wasm'
    """
    check_keywords(options, vars(Options()).keys() - {"threads"})
    if target not in TARGET_NAMES:
        raise HaarError(f"there is no target {target!r}; the targets are {', '.join(TARGET_NAMES)}")
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,39}", name)):
        raise HaarError(
            f"the name must be a C identifier of up to 40 characters that starts with a letter, not {name!r}"
        )
    check_linker()
    detector, platform, directory = Detector(model, **options), get_target(target), Path(output)
    if label := next((label for label in detector.labels if "\0" in label), None):
        raise HaarError(f"the class name {label!r} has a null character, which a C string cannot hold")
    sources: Any = model if isinstance(model, list | tuple) else [model]
    inputs = list_model_paths(*sources)
    commands, texts = (
        list_link_commands(platform, name),
        render_text_files(platform, target, name, len(detector.labels)),
    )
    check_directory(directory, [*commands, *texts], inputs, overwrite)
    with TemporaryDirectory() as build_directory:
        _compile_in_process(detector, platform, name, Path(build_directory, OBJECT_NAME))
        for arguments in commands.values():
            run_linker(arguments, Path(build_directory))
        contents = {
            file_name: Path(build_directory, file_name).read_bytes() for file_name in commands
        } | texts
    write_directory(directory, contents)
    return [directory / file_name for file_name in contents]


def _compile_in_process(detector: Detector, target: Target, name: str, path: Path) -> None:
    """Kernels read the target when they are imported, and an error in LLVM aborts its process."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment[TARGET_VARIABLE] = " ".join(target[:3])
    with start_process(
        compile_detector, (detector, target, name, path), subprocess.PIPE, environment
    ) as process:
        error_output = process.stderr.read() if process.stderr else b""
        check_process(f"compiling for {target.triple}", process.wait(), error_output)
