"""Links an object file with Zig, which brings the C library's interface for every target."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from haarcli.errors import HaarError
from haarcli.exporting.targets import Target

OBJECT_NAME = "detector.o"
ENTRY_FUNCTIONS = ("detect", "get_label", "get_workspace_size")


def check_linker() -> None:
    if not find_spec("ziglang"):
        raise HaarError(
            'exporting needs the linker of the extra "export"; install it with `pip install ziglang`'
        )


def list_link_commands(target: Target, name: str) -> dict[str, list[str]]:
    """Return the arguments of Zig that make each file from OBJECT_NAME."""
    library, archive = target.format_library_name(name), f"lib{name}.a"
    link = ["cc", "-target", target.linker_target, "-O2", "-s", OBJECT_NAME, "-o", library]
    if target.is_web:
        exports = [f"-Wl,--export={name}_{function}" for function in ENTRY_FUNCTIONS]
        return {library: [*link, "-mexec-model=reactor", *exports]}
    return {library: [*link, "-shared"], archive: ["ar", "rcsD", archive, OBJECT_NAME]}


def run_linker(arguments: list[str], directory: Path) -> None:
    result = subprocess.run(
        [sys.executable, "-P", "-m", "ziglang", *arguments], cwd=directory, capture_output=True
    )
    check_process("linking", result.returncode, result.stderr)


def check_process(action: str, status: int, error_output: bytes) -> None:
    """Raise with the most specific line of a failed process's `error_output`."""
    if status:
        lines = error_output.decode(errors="replace").strip().splitlines() or [f"exit status {status}"]
        cause = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
        raise HaarError(f"{action} failed: {cause[:500]}")
