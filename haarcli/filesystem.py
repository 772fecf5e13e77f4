"""Atomic writes, and the rule for which files an output may replace.

Call `check_output` before computing an output. Store the `OutputType.tag` in the file's metadata, so that a
later run can identify the file and replace it.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from haarcli.errors import HaarError

if sys.platform != "win32":  # on Windows, an open file cannot be deleted, so it needs no lock
    import fcntl

PathLike = str | os.PathLike[str]

TAG_SEARCH_SIZE = (
    1 << 16
)  # bytes searched for a tag at each end of a file; small, because listings read every file
MAX_TAG_SEARCH_SIZE = 1 << 23  # the same before a file is replaced; a large ICC profile may precede the tag
_TEMPORARY_NAME = re.compile(r"(\.haar-[0-9a-f]{12})(\.[^.]*)?")


@contextmanager
def translate_os_errors(path: PathLike) -> Iterator[None]:
    """Convert an `OSError` into a `HaarError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise HaarError(f"{path}: {error.strerror or error}") from error


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    target = Path(path)
    with translate_os_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_files(os.path.abspath(target.parent))
        with _reserve_temporary_name(target.parent) as name:
            temporary_path = target.with_name(name + target.suffix)
            try:
                yield temporary_path
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)


@contextmanager
def _reserve_temporary_name(directory: Path) -> Iterator[str]:
    """Yield a unique file stem, and hold its lock file. The kernel releases the lock if the process dies.

    The lock is on a separate file because SMB locks are mandatory, and would block the encoder's writes.
    """
    while True:
        name = f".haar-{os.urandom(6).hex()}"
        lock_path = directory / f"{name}.haar-lock"
        try:
            with open(lock_path, "xb", buffering=0) as lock_file:
                if sys.platform != "win32":
                    with suppress(OSError):  # a file system without locks also fails `_remove_stale_files`
                        fcntl.flock(lock_file, fcntl.LOCK_EX)
                if lock_path.exists():  # another process may have removed it before it was locked
                    yield name
                    return
        finally:
            with suppress(OSError):
                lock_path.unlink()


@cache  # each directory is scanned once, not once per output file
def _remove_stale_files(directory: str) -> None:
    """Delete the temporary files in `directory` whose lock no process holds."""
    with suppress(OSError):
        for match in filter(None, map(_TEMPORARY_NAME.fullmatch, os.listdir(directory))):
            lock_path = Path(directory, f"{match[1]}.haar-lock")
            with suppress(OSError), ExitStack() as stack:
                if sys.platform != "win32":
                    fcntl.flock(stack.enter_context(open(lock_path, "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock_path.unlink(missing_ok=True)
                os.unlink(os.path.join(directory, match[0]))


def write_atomically(path: PathLike, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def find_common_directory(directories: Iterable[str]) -> str:
    """Return the deepest common ancestor of the absolute `directories`, or "" if their drives differ."""
    try:
        return os.path.commonpath(list(directories))
    except ValueError:
        return ""


def get_relative_path(path: PathLike, root: str) -> str:
    """Return `path` relative to `root`. If `root` is empty, the drive becomes the first directory."""
    if root:
        return os.path.relpath(path, root)
    drive, tail = os.path.splitdrive(os.path.abspath(path))
    return os.path.join(*re.findall(r"[\w-]+", drive), tail.lstrip(os.sep))


@dataclass(frozen=True)
class OutputType:
    """A category of output file. `recognise` identifies the files of a format that cannot store a tag."""

    name: str  # stored in files as part of `tag`, so it must not change
    recognise_file: Callable[[Path], bool] | None = None
    empty_is_data: bool = False  # otherwise an empty file, such as `mktemp` creates, may be replaced

    @property
    def tag(self) -> str:
        return f"haarcli output: {self.name}."

    def matches_file(self, path: PathLike) -> bool:
        """Return whether haar wrote `path` as this type of output."""
        if self.recognise_file is None:
            return read_output_type(path, MAX_TAG_SEARCH_SIZE) == self
        with suppress(OSError, ValueError):
            return os.path.isfile(path) and self.recognise_file(Path(path))
        return False


BLURRED = OutputType("blurred picture")
DRAWN = OutputType("drawn picture")
REPORT = OutputType("report")  # plots, montages and diagrams
EDITED = OutputType("frame file")  # written by `write_frames`
CROP = OutputType("crop")
FRAME = OutputType("video frame")  # saved beside its labels
SAMPLE = OutputType("sample")
ANNOTATED_OUTPUT_TYPES = frozenset(
    {BLURRED, DRAWN, REPORT}
)  # annotated images, which directory listings exclude


def read_output_type(path: PathLike, search_size: int = TAG_SEARCH_SIZE) -> OutputType | None:
    """Return the type whose tag is within `search_size` bytes of either end, where formats store metadata."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            head = file.read(search_size)
            file.seek(max(len(head), os.fstat(file.fileno()).st_size - search_size))
            if tag := re.search(rb"haarcli output: ([a-z ]+)\.", head + file.read()):
                return OutputType(tag[1].decode())
    return None


class InputFiles:
    """A set of files, compared by device and inode so that links and alternative paths match."""

    def __init__(self, paths: Iterable[PathLike]) -> None:
        self._file_ids = set(map(_read_file_id, paths)) - {None}

    def __contains__(self, path: PathLike) -> bool:
        return _read_file_id(path) in self._file_ids


def _read_file_id(path: PathLike) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


def check_output(
    path: PathLike,
    output_type: OutputType,
    inputs: Iterable[PathLike] | InputFiles = (),
    overwrite: bool = False,
) -> None:
    """Create the parent directories of `path`, and raise unless it may be written.

    A file in `inputs` is never replaced. Any other file is replaced only if it matches `output_type`,
    or if `overwrite` is set.
    """
    with translate_os_errors(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)  # first, so that new/../a.jpg resolves
    if os.path.exists(path):
        if not os.path.isfile(path):
            file_type = "directory" if os.path.isdir(path) else "device or pipe"
            raise HaarError(f"{path}: is a {file_type}; specify a file")
        if path in (inputs if isinstance(inputs, InputFiles) else InputFiles(inputs)):
            raise HaarError(f"{path}: is also an input; choose another output")
        if not (
            overwrite
            or output_type.matches_file(path)
            or not (os.path.getsize(path) or output_type.empty_is_data)
        ):
            raise HaarError(
                f"{path}: exists, and is not a {output_type.name} as haar wrote it; "
                "choose another name, or replace it with --overwrite"
            )
    if not os.access(Path(path).parent, os.W_OK):
        raise HaarError(f"{path}: its directory is not writable")
