"""The text files of an export, and writing an export's directory."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from haarcli.errors import HaarError
from haarcli.exporting.targets import Target
from haarcli.filesystem import OutputType, PathLike, check_output, write_atomically

# It holds a checksum of each exported file. A tag in the file would remain after a user's edit.
MANIFEST_NAME = ".haar-export.json"
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_template(file_name: str, name: str, /, **values: object) -> str:
    """Replace the prefix `haar` by `name`, and each `$key` by its value."""
    text = (_TEMPLATE_DIRECTORY / file_name).read_text(encoding="utf-8")
    replacements = {"haar": name, "HAAR": name.upper(), "$name": name} | {
        f"${key}": value for key, value in values.items()
    }
    return re.sub(r"haar(?=[_.])|HAAR|\$\w+", lambda match: str(replacements[match[0]]), text)


def render_text_files(target: Target, target_name: str, name: str, label_count: int) -> dict[str, bytes]:
    """Return the content by file name. Class names are only in the library, so none needs escaping."""
    templates = {
        "README.md": "README-library.md",
        f"{name}.h": "haar.h",
        "example.c": "example.c",
        f"{name}.py": "haar.py.txt",
    }
    if target.is_web:
        templates = {"README.md": "README-web.md", f"{name}.mjs": "haar.mjs", "index.html": "index.html"}
    values = {"target": target_name, "library": target.format_library_name(name), "label_count": label_count}
    return {
        file_name: render_template(template, name, **values).encode()
        for file_name, template in templates.items()
    }


def check_directory(
    directory: Path, file_names: Iterable[str], inputs: Sequence[PathLike], overwrite: bool
) -> None:
    """Raise unless each file is absent, or as an earlier export wrote it."""
    if directory.exists() and not directory.is_dir():
        raise HaarError(f"{directory}: is a file, but a directory is required")
    checksums = _read_manifest(directory)
    exported = OutputType(
        "file of an export", lambda path: _compute_checksum(path.read_bytes()) == checksums.get(path.name)
    )
    for file_name in file_names:
        check_output(directory / file_name, exported, inputs, overwrite)
    check_output(
        directory / MANIFEST_NAME, OutputType("manifest", lambda _: bool(checksums)), inputs, overwrite
    )


def write_directory(directory: Path, contents: dict[str, bytes]) -> None:
    checksums = _read_manifest(directory)
    for file_name, content in contents.items():
        write_atomically(directory / file_name, content)
        checksums[file_name] = _compute_checksum(content)
        write_atomically(directory / MANIFEST_NAME, json.dumps({"sha256": checksums}, indent=1).encode())


def _read_manifest(directory: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads((directory / MANIFEST_NAME).read_bytes())["sha256"])
    return {}


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
