"""Load and save models. The content determines the format on loading, and the suffix on saving."""

import codecs
import json
import os
import re
import zlib
from collections.abc import Iterable
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from haarcli.errors import HaarError
from haarcli.filesystem import OutputType, PathLike, check_output, translate_os_errors, write_atomically
from haarcli.model import Model, TreeCascade, TreeView, View, require_condition
from haarcli.model.io.json_format import FORMAT_NAME, decode_json_model, encode_json_model
from haarcli.model.io.registry import derive_label, resolve_model
lazy from haarcli.model.io.file_storage import parse_xml, parse_yaml
lazy from haarcli.model.io.opencv_format import decode_opencv_model, encode_opencv_model

MAX_BYTES = 32 * 2**20  # after decompression; ten times OpenCV's largest cascade
MAX_CONTAINERS = 2_000_000  # JSON lists and objects, or XML elements; each takes about 150 bytes of memory
MAX_CACHED_BYTES = 4 * 2**20  # of a file; all of OpenCV's cascades are smaller
CACHE_SIZE = 8  # models; bounds the memory that the cache retains
SIGNATURE_BYTES = 4096  # at the start of a file; enough to skip an HTML page's leading comment
TRAILER_BYTES = 4096  # at the end of an OpenCV file; enough for the longest label
GZIP_WBITS = 31  # selects zlib's gzip container
SIZE_MESSAGE = f"is over the limit of {MAX_BYTES >> 20} MiB for a model"
SYNTAXES = {".xml": "xml", ".yml": "yaml", ".yaml": "yaml", ".json": "json"}  # by suffix

CHECKPOINT_SIGNATURE = rb"(?s)PK\x03\x04.{26}progress\.npy"  # a zip archive, by the name of its first entry
# OpenCV's trainers write no label, and `encode_opencv_model` writes it last.
LABEL_TRAILER = rb"(</label>\s*</cascade>\s*</opencv_storage>|\n   label:\s[^:]*)\s*\Z"
NON_MODEL_SIGNATURES = (
    (rb"\Z", "is empty"),
    (
        rb'(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype html|html|head|body)\b|\{"payload":',
        "is a saved web page, not a model; download the raw file instead",
    ),
    (
        rb"XML Parsing Error|This XML file does not|This page contains the following error|40\d:? ",
        "is a message from a browser or web server, not a model; download the raw file instead",
    ),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the model itself; run `git lfs pull`"),
    (rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|BM....\0\0|RIFF....WEBP", "is an image, not a model"),
    (CHECKPOINT_SIGNATURE, "is a checkpoint of training; `haar convert` makes a model of it"),
    (rb"PK\x03\x04", "is a zip archive; unpack the model first"),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text; save it as UTF-8"),
)

ModelSource = PathLike | bytes | Model | View | TreeCascade


def load_model(model: ModelSource = "face") -> Model:
    """Return a `Model`.

    Args:
        model: A path, the name of a bundled or installed model, a file's content as bytes, or a `Model`.

    Example:
        >>> haarcli.load_model("face").labels
        ('face',)
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, View | TreeCascade):
        return Model((TreeView(model) if isinstance(model, TreeCascade) else model,))
    if isinstance(model, bytes | bytearray | memoryview):
        source_name, default_label, content = "model bytes", "object", bytes(model)
    else:
        path = resolve_model(model)
        source_name, default_label, content = str(path), derive_label(path), _read_file(path)
    try:
        if len(content) > MAX_CACHED_BYTES:
            return _decode_model(content, default_label)
        # Views are compared by identity, so each call returns new instances.
        cached = _decode_cached_model(content, default_label)
        return Model(tuple(map(copy, cached.views)), cached.training_record)
    except HaarError as error:
        raise HaarError(f"{source_name}: {error}") from error


def _read_file(path: Path) -> bytes:
    """Read up to `MAX_BYTES + 1` bytes, without allocating that many for a small file."""
    with translate_os_errors(path), path.open("rb") as file:
        size = min(os.fstat(file.fileno()).st_size or MAX_BYTES, MAX_BYTES)  # a pipe reports 0
        content = file.read(size + 1)
        return content + file.read(MAX_BYTES - size) if len(content) > size else content


def _extract_text(content: bytes) -> bytes:
    """Decompress gzip, and strip a byte order mark and a C string's terminator."""
    require_condition(len(content) <= MAX_BYTES, SIZE_MESSAGE)
    if content.startswith(b"\x1f\x8b"):
        stream = zlib.decompressobj(wbits=GZIP_WBITS)
        try:
            content = stream.decompress(content, MAX_BYTES + 1)
        except zlib.error as error:
            raise HaarError("is a damaged gzip file") from error
        require_condition(len(content) <= MAX_BYTES, f"decompressed, it {SIZE_MESSAGE}")
        require_condition(stream.eof, "is a truncated gzip file")
    return content.removeprefix(codecs.BOM_UTF8).rstrip(b"\0")


def _decode_model(content: bytes, default_label: str) -> Model:
    content = _extract_text(content)
    if len(content) > MAX_CONTAINERS:  # a shorter file cannot exceed the limit
        container_count = sum(map(content.count, (b"[", b"{", b"<"))) - content.count(b"</")
        require_condition(container_count <= MAX_CONTAINERS, "has too many elements to be a model")
    prefix = content.lstrip()[:SIGNATURE_BYTES]
    root = _parse_json(content) if prefix.startswith(b"{") else None
    if root is not None and ("format" in root or "version" in root):
        return decode_json_model(root)

    for signature, message in NON_MODEL_SIGNATURES:
        require_condition(not re.match(signature, prefix), message)
    if prefix.startswith(b"<"):
        root = parse_xml(content)
    elif prefix.startswith(b"%YAML"):
        root = parse_yaml(content)
    elif root is None:
        raise HaarError("is not a model: expected XML, YAML or JSON")
    return decode_opencv_model(root, default_label)


# The key is the entire content, so a modified file is never stale. Models are immutable.
_decode_cached_model = lru_cache(CACHE_SIZE)(_decode_model)


def _parse_json(content: bytes) -> dict[str, Any]:
    # OpenCV writes comments into JSON. Base64 can contain "//" too, but never at the start of a line.
    if b"//" in content:
        content = b"\n".join(
            b"" if line.lstrip().startswith(b"//") else line for line in content.split(b"\n")
        )
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise HaarError(f"is damaged or incomplete JSON: {error}") from error


def is_checkpoint(path: Path) -> bool:
    """A pipe is not inspected, since it can be read only once."""
    if not path.is_file():
        return False
    with translate_os_errors(path), path.open("rb") as file:
        return re.match(CHECKPOINT_SIGNATURE, file.read(SIGNATURE_BYTES)) is not None


def _is_saved_model(path: Path) -> bool:
    """Return whether `save_model` wrote the file."""
    content = _extract_text(_read_file(path))
    if content.lstrip().startswith(b"{"):
        return FORMAT_NAME.encode() in content and json.loads(content).get("format") == FORMAT_NAME
    return b"stages" in content and re.search(LABEL_TRAILER, content[-TRAILER_BYTES:]) is not None


MODEL_OUTPUT = OutputType("model", _is_saved_model)


def check_model_path(path: PathLike) -> str:
    """Return the syntax that `path` selects: "xml" or "yaml" (OpenCV's format), or "json" (the project's)."""
    suffix = Path(Path(path).name.lower().removesuffix(".gz")).suffix
    if suffix not in SYNTAXES:
        raise HaarError(f"{path}: a model's name must end in .xml, .yml, .yaml or .json, with or without .gz")
    if suffix != ".json" and Path(path).suffix in (".GZ", ".Gz", ".gZ"):
        raise HaarError(f"{path}: OpenCV decompresses a file only if its name ends in lower-case .gz")
    return SYNTAXES[suffix]


def check_model_output(path: PathLike, inputs: Iterable[PathLike] = (), overwrite: bool = False) -> None:
    """Raise `HaarError` if a model cannot be saved at `path`. Call this before computing the model."""
    check_model_path(path)
    check_output(path, MODEL_OUTPUT, inputs, overwrite)


def save_model(
    model: Model | TreeView | TreeCascade,
    path: PathLike,
    *,
    old_layout: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a model atomically. Raise `HaarError` if the format cannot store all of its views.

    Args:
        model: A `Model`.
        path: `.json` for haar's format, or `.xml` or `.yml` for OpenCV's. Add `.gz` to compress it.
        old_layout: Whether to write the XML layout of OpenCV 1.
        overwrite: Whether to replace a file other than a model that haar wrote.

    Example:
        >>> haarcli.save_model(haarcli.load_model("face-haar"), "copy.json.gz")
    """
    syntax = check_model_path(path)
    try:
        if syntax == "json":
            require_condition(not old_layout, "the old layout is OpenCV's; write it as .xml or .yml")
            content = encode_json_model(load_model(model))
        else:
            content = encode_opencv_model(load_model(model), syntax, old_layout)
        require_condition(len(content) <= MAX_BYTES, f"the file {SIZE_MESSAGE}")
    except HaarError as error:
        raise HaarError(f"{path}: {error}") from error
    check_output(path, MODEL_OUTPUT, overwrite=overwrite)
    is_compressed = Path(path).suffix.lower() == ".gz"
    write_atomically(path, zlib.compress(content, wbits=GZIP_WBITS) if is_compressed else content)
