"""The disk cache of kernels' object code, which keeps Numba out of a warm process.

Importing Numba and loading its cache takes several times as long as detecting the faces in an image,
and that cache is not invalidated by a change in a function's callees.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import platformdirs
lazy import llvmlite

from haarcli.errors import HaarError
from haarcli.filesystem import write_atomically
from haarcli.jit.target import get_target_cpu

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_SIZE = hashlib.sha256().digest_size  # bytes at the start of a cache file
_KEY_LENGTH = 24  # hexadecimal digits; 96 bits make a collision negligible and keep file names short
# A Python file is a kernel source if its path within the package contains any of these substrings.
# Glob patterns would add 3 ms to every start.
_KERNEL_SOURCE_PATTERNS = (
    "jit/",
    "kernels",
    "layout.py",
    "geometry/formulas.py",
    "geometry/nms.py",
    "model/channels.py",
    "model/ferns.py",
    "model/patches.py",
)
# Numba's environment variables that have no effect on the object code.
_IGNORED_VARIABLES = ("NUMBA_CACHE_DIR", "NUMBA_DISABLE_JIT", "NUMBA_NUM_THREADS")


def load_object_code(name: str, type_codes: str, compile_kernel: Callable[[], bytes]) -> bytes:
    """Return the object code of the kernel `name` for arguments with these `type_codes`.

    If the cache file is missing or corrupt, call `compile_kernel` and store its result.
    """
    path = get_object_path(name, type_codes)
    with suppress(OSError):
        content = path.read_bytes()
        checksum, object_code = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if hashlib.sha256(object_code).digest() == checksum:
            return object_code
    object_code = compile_kernel()
    # After an edit or an upgrade during this process, the code may not be that of the initial sources.
    with suppress(HaarError, OSError):
        if _hash_kernel_sources() == _get_initial_source_hash():
            write_atomically(path, hashlib.sha256(object_code).digest() + object_code)
    return object_code


def get_object_path(name: str, type_codes: str) -> Path:
    key = hashlib.sha256(repr((_get_initial_source_hash(), _describe_toolchain(), type_codes)).encode())
    return _get_cache_directory() / f"{name}-{key.hexdigest()[:_KEY_LENGTH]}.o"


def list_kernel_sources() -> list[str]:
    """Return every file that a kernel may depend on, as sorted POSIX paths within the package."""
    return sorted(
        path for path in _walk_python_files() if any(pattern in path for pattern in _KERNEL_SOURCE_PATTERNS)
    )


def _walk_python_files(prefix: str = "") -> Iterator[str]:
    for entry in os.scandir(f"{_PACKAGE_DIRECTORY}/{prefix}"):
        if entry.name.endswith(".py"):
            yield prefix + entry.name
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _walk_python_files(f"{prefix}{entry.name}/")


def _hash_kernel_sources() -> str:
    digest = hashlib.sha256()
    for path in list_kernel_sources():
        with open(f"{_PACKAGE_DIRECTORY}/{path}", "rb", buffering=0) as file:
            digest.update(os.fsencode(path) + hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


_get_initial_source_hash = cache(_hash_kernel_sources)


def _get_cache_directory() -> Path:
    if numba_directory := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(numba_directory, "haarcli")
    return platformdirs.user_cache_path("haarcli", appauthor=False)


@cache
def _describe_toolchain() -> tuple[object, ...]:
    """Return everything other than the kernel sources that the object code depends on."""
    numba_spec = find_spec("numba")
    assert numba_spec and numba_spec.origin
    numba_version = Path(numba_spec.origin).with_name("_version.py").read_bytes()
    variables = sorted(
        (name, os.environ[name])
        for name in os.environ
        if name.startswith("NUMBA_") and name not in _IGNORED_VARIABLES
    )
    return numba_version, llvmlite.__version__, sys.platform, get_target_cpu(), variables
