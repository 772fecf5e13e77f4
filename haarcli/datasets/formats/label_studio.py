"""Label Studio's JSON, JSON-MIN, CSV and TSV: a list of tasks. Shapes are in percent of the image size."""

import csv
import json
import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from haarcli.datasets.common.annotations import Annotation, Box, ImageRecord
from haarcli.datasets.common.parsing import (
    MAX_LABEL_BYTES,
    JsonRecord,
    WarningLimiter,
    find_first_bracket,
    parse_image_size,
    parse_json_records,
    parse_name,
    parse_number,
    quote_text,
    read_json,
    read_lines,
    read_prefix,
)
from haarcli.datasets.common.paths import format_unresolved_path, is_image, resolve_paths
from haarcli.datasets.common.shapes import fit_upright_box, make_centred_box, parse_points
from haarcli.datasets.formats.csv_table import DELIMITERS, MAX_HEADER_LINE
from haarcli.errors import HaarError

SEARCH_DIRECTORIES = ("images", "upload", "media")
UPLOAD_PREFIX = re.compile(r"(?<![^/\\])[0-9a-f]{8}-(?=[^/\\]+$)")


def is_label_studio_json(path: Path) -> bool:
    text = read_prefix(path)
    keys = r'"(result|completions)"\s*:\s*\[|"data"\s*:\s*\{|"(original_width|annotator)"\s*:'
    return find_first_bracket(text) == "[" and bool(re.search(keys, text))


def is_label_studio_table(path: Path) -> bool:
    return _find_table_header(read_prefix(path).splitlines()) is not None


def read_label_studio_json(path: Path) -> list[ImageRecord]:
    return _parse_tasks(parse_json_records(read_json(path), f"{path}, tasks"), path)


def read_label_studio_table(path: Path) -> list[ImageRecord]:
    """A row is a task of JSON-MIN, with each list of regions as JSON in a cell."""
    lines = read_lines(path)
    header_index, delimiter = _find_table_header(lines) or (0, ",")
    csv.field_size_limit(MAX_LABEL_BYTES)  # the default fits about 700 regions
    rows = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    columns = [name.strip().lower() for name in next(rows)]
    tasks = []
    for row in rows:
        origin = f"{path}, line {header_index + rows.line_num}"
        if any(cells := [_parse_cell(cell.strip(), origin) for cell in row]):
            tasks.append((origin, dict(zip(columns, cells, strict=False))))
    return _parse_tasks(tasks, path)


def _find_table_header(lines: list[str]) -> tuple[int, str] | None:
    """Return the line index and the delimiter of the header."""
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        if {"annotation_id", "annotator", "lead_time"} <= set(re.findall(r"\w+", line.lower())):
            return index, max(DELIMITERS, key=line.count)
    return None


def _parse_cell(cell: str, origin: str) -> Any:
    if not re.match(r"\[\s*\{", cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise HaarError(f"{origin}: {quote_text(cell)} is not valid JSON: {error}") from None


def _parse_tasks(tasks: list[JsonRecord], path: Path) -> list[ImageRecord]:
    warnings, records = WarningLimiter(path), []
    last_rows: dict[str, JsonRecord] = {}  # JSON-MIN and CSV repeat a task for each of its annotations
    for origin, task in tasks:
        has_ids = {"id", "annotation_id"} <= task.keys()
        key = f"{task['id']} {_parse_image_name(task, origin)}" if has_ids else origin
        if key in last_rows:
            warnings.log_warning(
                f"{origin}: annotates the same task as {last_rows[key][0]}; the last is used"
            )
        last_rows[key] = origin, task
    for origin, task in last_rows.values():
        is_nested = isinstance(task.get("data"), dict)
        regions = (
            _list_nested_regions(task, origin, warnings) if is_nested else _list_flat_regions(task, origin)
        )
        if regions is None:
            warnings.log_warning(f"{path}: tasks without an annotation are skipped")
            continue
        annotations, size = [], None
        for region_origin, region in regions:
            if annotation := _parse_region(region, region_origin, warnings):
                annotations.append(annotation)
                size = _parse_original_size(region, region_origin)
        name = _parse_image_name(task["data"] if is_nested else task, origin)
        records.append(ImageRecord(Path(name), origin, annotations, size))
    return _resolve_uploaded_paths(records, path)


def _list_nested_regions(
    task: dict[str, Any], origin: str, warnings: WarningLimiter
) -> list[JsonRecord] | None:
    """Return the regions of the task's last annotation, flattened as in JSON-MIN, or None if it has none."""
    items = task.get("annotations") or task.get("completions") or []
    annotations = parse_json_records(items, f"{origin}.annotations")
    if not (completed := [record for record in annotations if not record[1].get("was_cancelled")]):
        return None
    completed = [record for record in completed if record[1].get("ground_truth")] or completed
    if len(completed) > 1:
        warnings.log_warning(f"{origin}: has {len(completed)} annotations; the last is used")
    annotation_origin, annotation = completed[-1]
    results = parse_json_records(annotation.get("result") or [], f"{annotation_origin}.result")
    regions: dict[str, JsonRecord] = {}
    for result_origin, result in results:
        if isinstance(result.get("value"), dict):  # a shape and its class may be two results with equal ids
            _, region = regions.setdefault(str(result.get("id") or result_origin), (result_origin, {}))
            region.update(result | result["value"])
    return list(regions.values())


def _list_flat_regions(task: dict[str, Any], origin: str) -> list[JsonRecord] | None:
    """Return the regions of a JSON-MIN task, or None if it has no annotation."""
    if not task.get("annotation_id", True):
        return None
    return [
        (f"{origin}, region {index}", item)
        for value in task.values()
        if isinstance(value, list)
        for index, item in enumerate(value)
        if isinstance(item, dict)
    ]


def _parse_region(region: dict[str, Any], origin: str, warnings: WarningLimiter) -> Annotation | None:
    if "rle" in region or "sequence" in region:
        raise HaarError(f"{origin}: Label Studio's brush masks and video tracks are not supported")
    if not region.keys() & {"height", "radiusX", "points"}:
        if "x" in region:
            warnings.log_warning(f"{warnings.source}: key points give no box; skipped")
        return None
    names = next((v for key, v in region.items() if key.endswith("labels") and isinstance(v, list) and v), [])
    return Annotation(_parse_box(region, origin), origin, parse_name(names[0]) if names else None)


def _parse_original_size(region: dict[str, Any], origin: str) -> tuple[int, int]:
    if size := parse_image_size(region.get("original_width"), region.get("original_height"), origin):
        return size
    raise HaarError(f"{origin}: has no 'original_width' and 'original_height'")


def _parse_box(region: dict[str, Any], origin: str) -> Box:
    x_scale, y_scale = (side / 100 for side in _parse_original_size(region, origin))
    if "points" in region:
        return fit_upright_box(
            [(x * x_scale, y * y_scale) for x, y in parse_points(region["points"], origin)]
        )

    def convert_to_pixels(x_key: str, y_key: str) -> tuple[float, float]:
        if missing := [key for key in (x_key, y_key) if key not in region]:
            raise HaarError(f"{origin}: has no '{missing[0]}'")
        return parse_number(region[x_key], origin) * x_scale, parse_number(region[y_key], origin) * y_scale

    (x, y), rotation = convert_to_pixels("x", "y"), parse_number(region.get("rotation") or 0, origin)
    if "radiusX" in region:
        rx, ry = convert_to_pixels("radiusX", "radiusY")
        return make_centred_box(x, y, 2 * rx, 2 * ry, rotation)
    w, h = convert_to_pixels("width", "height")
    cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
    # A rectangle rotates about its first corner.
    return make_centred_box(x + (w * cos - h * sin) / 2, y + (w * sin + h * cos) / 2, w, h, rotation)


def _parse_image_name(data: Any, origin: str) -> str:
    """Return the path in the image's URL. Nothing is downloaded."""
    urls = [data.get("image"), *data.values()] if isinstance(data, dict) else []
    for url in urls:
        if isinstance(url, str):
            name = re.sub(r"^/data/local-files/?\?d=|^\w+://[^/]*", "/", url.strip())
            if is_image(Path(name := unquote(name.partition("?")[0]))):
                return name
    raise HaarError(f"{origin}: names no image")


def _resolve_uploaded_paths(records: list[ImageRecord], source: Path) -> list[ImageRecord]:
    """Uploading adds a random prefix to a file name, which the original file lacks."""
    names = [str(record.path) for record in records]
    paths = resolve_paths(names, source, SEARCH_DIRECTORIES)
    if None in paths:
        originals = resolve_paths([UPLOAD_PREFIX.sub("", name) for name in names], source, SEARCH_DIRECTORIES)
        paths = [path or original for path, original in zip(paths, originals, strict=True)]
    resolved: dict[Path, ImageRecord] = {}
    for record, path in zip(records, paths, strict=True):
        if path is None:
            raise HaarError(format_unresolved_path(str(record.path), record.origin))
        if path in resolved:
            raise HaarError(f"{record.origin}: is a second task for {quote_text(path.name)}; remove either")
        resolved[path] = record._replace(path=path)
    return list(resolved.values())
