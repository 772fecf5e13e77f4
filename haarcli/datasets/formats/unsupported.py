"""Identifying files that cannot be read as labels: unsupported formats, videos, models and results."""

import re
from pathlib import Path

from haarcli.datasets.common.parsing import read_prefix
from haarcli.errors import HaarError
from haarcli.media import VIDEO_SUFFIXES

SUPPORTED_FORMATS = "CSV, info.dat, YOLO, VOC, COCO, CVAT, LabelMe, Label Studio, imglab or DOTA"
CROPS_HINT = "if the images are crops, give a list of them"
KEY_SEARCH_LENGTH = 2**16  # characters; the first box may follow a long header

FORMATS_BY_SUFFIX = {
    ".tfrecord": "TFRecord",
    ".tfrecords": "TFRecord",
    ".record": "TFRecord",
    ".mat": "MATLAB",
    ".odgt": "CrowdHuman",
    ".pts": "landmark (.pts)",
    ".geojson": "GeoJSON",
    ".idl": "IDL",
}
BINARY_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".pkl", ".npy", ".npz")
DOCUMENT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".xml", ".yaml", ".yml")
ROW_SUFFIXES = (".csv", ".tsv", ".dat", ".lst", ".info", ".txt")
LABEL_SUFFIXES = frozenset((*FORMATS_BY_SUFFIX, *BINARY_TABLE_SUFFIXES, *DOCUMENT_SUFFIXES, *ROW_SUFFIXES))

_NUMBER = r"-?\d*+\.?\d*+(?<=\d)(?:[eE][-+]?\d++)?"
_SEPARATOR = r"[ \t,;|()\[\]\"]++"
FORMAT_SIGNATURES = {
    "VGG Image Annotator": r"_via_|shape_attributes",
    "Supervisely": r'"classTitle"\s*:',
    "Create ML": r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',
    "Datumaro": r'"dm_format_version"|"label_groups"',
    "VoTT": r'"asset"\s*:\s*\{',
    "BDD100K": r'"box2d"\s*:',
    "Open Images": r"\AImageID,.*XMin",
    "KITTI": rf"^[A-Za-z_]++(?: {_NUMBER}){{14,15}} *$",
    "WIDER FACE": r"^\S+\.jpg\s*\n\d+\s*\n(?:-?\d+ ){9}",
    "FDDB": rf"^\S+/img_\d+\s*\n\d+\s*\n(?:{_NUMBER} +){{5}}1",
}
BOX_KEY = re.compile(
    r"""(?:["'<]|^[ \t-]*+)(?:b(?:nd|ounding)?[-_]?box(?:es)?|box(?:es)?|x_?min|polygons?|rect(?:angle)?s?"""
    r"""|annotations?|regions|shapes|points|left|x1?)"""
    r"""(?:["']?\s*:|[ >])""",
    re.IGNORECASE | re.MULTILINE,
)
EMBEDDED_BOX_KEY = re.compile(r"""["'](?:bbox|x_?min|x1?|left|points)["']{1,2}\s*:""")  # JSON in a CSV cell
BOX_ROW = re.compile(rf"(?:^|[ \t,;|(\[\"]){_NUMBER}(?:{_SEPARATOR}{_NUMBER}){{3}}", re.MULTILINE)
RESULTS_HEADER = re.compile(r"\s*source\b.*\bscore\b.*\bneighbors\b")
MODEL_OR_RESULTS = re.compile(
    r'\A\s*\{\s*"(format"\s*:\s*"haar|source":.*"detections":|model":.*"objects":)'
    r"|<opencv_storage|\A%YAML[: ]1\.0"
)


def is_model_or_results(path: Path) -> bool:
    """Whether `path` is a model, or the output of `haar detect` or `haar eval`."""
    text = read_prefix(path)
    return bool(MODEL_OR_RESULTS.search(text) or RESULTS_HEADER.match(text))


def identify_format(path: Path) -> str | None:
    """Return the name of the file's format, if it is a known unsupported format."""
    suffix = path.suffix.lower()
    if suffix not in DOCUMENT_SUFFIXES + ROW_SUFFIXES:
        return FORMATS_BY_SUFFIX.get(suffix)
    text = read_prefix(path)
    names = (name for name, pattern in FORMAT_SIGNATURES.items() if re.search(pattern, text, re.MULTILINE))
    return next(names, None)


def is_likely_label_file(path: Path) -> bool:
    """Whether `path` appears to contain boxes, in any format. A binary table is classified by its name."""
    suffix = path.suffix.lower()
    if suffix in BINARY_TABLE_SUFFIXES:
        return bool(re.search("label|annot|box|truth", path.stem.lower()))
    if suffix not in LABEL_SUFFIXES or re.match("readme|licen[cs]e|changelog", path.name.lower()):
        return False
    pattern = BOX_KEY if suffix in DOCUMENT_SUFFIXES else BOX_ROW
    text = read_prefix(path, KEY_SEARCH_LENGTH)
    return bool(identify_format(path) or pattern.search(text) or EMBEDDED_BOX_KEY.search(text))


def reject_video(path: Path) -> None:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        raise HaarError(
            f"{path}: is a video, but images are needed; `haar label VIDEO` and "
            "`haar detect VIDEO --every 25 --labels OUT` save its frames as images with labels"
        )


def make_format_error(path: Path) -> HaarError:
    advice = f"export {SUPPORTED_FORMATS}"
    if name := identify_format(path):
        return HaarError(f"{path}: contains {name} labels, which are not supported; {advice}")
    return HaarError(f"{path}: looks like labels in an unknown format; {advice}, or, {CROPS_HINT}")
