"""YOLO: a text file per image. A line gives a class, then a shape in coordinates normalised to 0 to 1."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.parsing import parse_number, read_data_lines, split_fields
from haarcli.datasets.common.shapes import fit_rotated_box, fit_upright_box, make_centred_box
from haarcli.datasets.formats.yolo_config import YoloConfig, find_yolo_metadata
from haarcli.errors import HaarError
from haarcli.media import read_image_size

MAX_COORDINATE = 1.5  # image sides; allows for a box that overhangs
MAX_KEYPOINT_OFFSET = 0.75  # box sides from the centre; allows for key points slightly outside their box

ShapeType = Literal["pose", "oriented", "polygon"]  # of the rows that have more than four values


class Row(NamedTuple):
    origin: str
    label: str
    values: list[float]


def read_yolo(
    images: Sequence[Path], files: Sequence[Path | None], config: YoloConfig | None = None
) -> list[ImageRecord]:
    """`files` has the label file of each of `images`, or None. Without `config`, the nearest is used."""
    find_metadata = cache(find_yolo_metadata)
    rows_by_file = [[_parse_row(*line) for line in read_data_lines(file)] if file else [] for file in files]
    yaml_config = config
    if config is None or config.file.suffix.lower() == ".data":
        yaml_config = find_metadata(next(filter(None, files)).parent).config
    keypoint_value_count = (yaml_config and yaml_config.keypoint_value_count) or 0
    rows_by_file = _strip_track_ids(rows_by_file, lambda length: length in (5, 5 + keypoint_value_count))
    shape_type = _infer_shape_type(rows_by_file, yaml_config)
    if shape_type == "polygon":  # without key points, only a track id can make a length odd
        rows_by_file = _strip_track_ids(rows_by_file, lambda length: length > 5 and length % 2 == 1)
        shape_type = _infer_shape_type(rows_by_file, yaml_config)
    _check_normalised([row for rows in rows_by_file for row in rows], shape_type)
    records = []
    for image, file, rows in zip(images, files, rows_by_file, strict=True):
        if file is None or not rows:
            records.append(ImageRecord(image, str(file or image), []))
            continue
        size = read_image_size(image)
        names = (config and config.names) or find_metadata(file.parent).names
        annotations = [_convert_row(row, shape_type, size, names) for row in rows]
        records.append(ImageRecord(image, str(file), annotations, size))
    return records


def _parse_row(origin: str, text: str) -> Row:
    label, *fields = split_fields(text) or [""]
    values = [parse_number(field, origin) for field in fields]
    return Row(origin, re.sub(r"(?<=\d)[.,]0*$", "", label), values)


def _strip_track_ids(
    rows_by_file: list[list[Row]], has_extra_value: Callable[[int], bool]
) -> list[list[Row]]:
    """CVAT and Ultralytics end a row with an integer track id. `has_extra_value` takes a row's length."""
    return [
        [
            row._replace(values=row.values[:-1])
            if has_extra_value(len(row.values)) and row.values[-1].is_integer()
            else row
            for row in rows
        ]
        for rows in rows_by_file
    ]


def _check_normalised(rows: list[Row], shape_type: ShapeType) -> None:
    """Raise if the majority of rows are in pixels. A minority is later ignored as outside the image."""
    maxima = [(row.origin, max(row.values[: 4 if shape_type == "pose" else None], default=0)) for row in rows]
    excessive = [(origin, value) for origin, value in maxima if value > MAX_COORDINATE]
    if 2 * len(excessive) > len(rows):
        origin, value = excessive[0]
        raise HaarError(f"{origin}: YOLO coordinates must be from 0 to 1, but this line has {value:g}")


def _infer_shape_type(rows_by_file: list[list[Row]], config: YoloConfig | None) -> ShapeType:
    """A single row cannot distinguish key points or corners from a polygon, so all rows are used."""
    rows = [row for file_rows in rows_by_file for row in file_rows if len(row.values) != 4]
    if config and config.keypoint_value_count:
        length = 4 + config.keypoint_value_count
        if invalid_row := next((row for row in rows if len(row.values) != length), None):
            raise HaarError(
                f"{invalid_row.origin}: has {len(invalid_row.values) + 1} fields, but the kpt_shape of "
                f"{config.file.name} needs {length + 1}"
            )
        return "pose"
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1 or (length := min(lengths)) < 6:
        return "polygon"
    if length == 8:
        return "oriented"
    visibilities = {value for row in rows for value in row.values[6::3]}  # if points are x, y, visibility
    if length % 3 == 1 and visibilities <= {0, 1, 2} and (length % 2 or 2 in visibilities):
        return "pose"
    if config is None and length % 2 == 0 and all(_is_plausible_pose(row.values) for row in rows):
        raise HaarError(
            f"{rows[0].origin}: could be a polygon, or a box and key points; add a data.yaml with 'names', "
            "and with 'kpt_shape' if they are key points"
        )
    return "polygon"


def _is_plausible_pose(values: list[float]) -> bool:
    """Whether the first four values could be a box around the rest. Invisible points are 0 or -1."""
    cx, cy, w, h = values[:4]
    step = 3 if len(values) % 3 == 1 and set(values[6::3]) <= {0, 1} else 2
    max_dx, max_dy = MAX_KEYPOINT_OFFSET * w, MAX_KEYPOINT_OFFSET * h
    points = zip(values[4::step], values[5::step], strict=False)
    return all(max(x, y) <= 0 or (abs(x - cx) <= max_dx and abs(y - cy) <= max_dy) for x, y in points)


def _convert_row(row: Row, shape_type: ShapeType, size: tuple[int, int], names: dict[str, str]) -> Annotation:
    values = row.values[:4] if shape_type == "pose" else row.values
    if len(values) < 4 or len(values) % 2:
        raise HaarError(f"{row.origin}: expected 'class x y w h' or a polygon, not {len(values) + 1} fields")
    points = [(x * size[0], y * size[1]) for x, y in zip(values[::2], values[1::2], strict=True)]
    label = names.get(row.label, row.label)
    if len(points) == 2:
        return Annotation(make_centred_box(*points[0], *points[1]), row.origin, label)
    if shape_type == "oriented":
        return Annotation(fit_rotated_box(points), row.origin, label, has_ambiguous_sides=True)
    return Annotation(fit_upright_box(points), row.origin, label)
