"""CSV with a header: a row gives an image and a box, or empty fields for an image without objects."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.parsing import PREFIX_LENGTH, parse_number, quote_text, read_lines, read_prefix
from haarcli.datasets.common.paths import resolve_image_paths
from haarcli.errors import HaarError

# In order of preference, in lower case and without punctuation.
COLUMN_ALIASES = {
    "image": ("image", "filename", "file", "path", "imagepath", "filepath", "imagename", "source", "img"),
    "x": ("x", "xmin", "x1", "left", "bboxx"),
    "y": ("y", "ymin", "y1", "top", "bboxy"),
    "right": ("xmax", "x2", "right"),
    "bottom": ("ymax", "y2", "bottom"),
    "w": ("w", "bboxwidth", "width"),
    "h": ("h", "bboxheight", "height"),
    "angle": ("angle",),
    "split": ("split", "subset", "set"),
    "class": ("class", "label", "classname", "labelname", "category", "classid"),
}
XYXY_COLUMNS = ("x", "y", "right", "bottom")  # preferred: with these, width and height are the image's
XYWH_COLUMNS = ("x", "y", "w", "h")
MISSING_VALUES = ("", "na", "n/a", "nan", "null", "none", "-")
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # line number; a spreadsheet may have title rows above the header


class Header(NamedTuple):
    line_number: int
    delimiter: str
    column_count: int
    column_indices: dict[str, int]  # by key of COLUMN_ALIASES
    box_columns: tuple[str, ...]


def is_table_file(path: Path) -> bool:
    return _find_header(read_prefix(path).splitlines()) is not None


def read_table(path: Path) -> list[ImageRecord]:
    lines = read_lines(path)
    header = _find_header(lines)
    if header is None:
        raise HaarError(f"{path}, line 1: needs a header with image,x,y,w,h or image,xmin,ymin,xmax,ymax")
    offset = header.line_number
    rows = csv.reader(lines[offset:], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    records = []
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
                records.append(_parse_row(cells, header, f"{path}, line {offset + rows.line_num}"))
    except csv.Error as error:
        raise HaarError(f"{path}, line {offset + rows.line_num}: {error}") from None
    return resolve_image_paths(records, path)


def _find_header(lines: list[str]) -> Header | None:
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:PREFIX_LENGTH]], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub(r"\(.*?\)|[\W_]", "", cell).lower() for cell in cells]
            indices = {
                column: names.index(present[0])
                for column, aliases in COLUMN_ALIASES.items()
                if (present := [alias for alias in aliases if alias in names])
            }
            for box_columns in (XYXY_COLUMNS, XYWH_COLUMNS):
                if {"image", *box_columns} <= indices.keys():
                    return Header(line_number, delimiter, len(names), indices, box_columns)
    return None


def _parse_row(cells: list[str], header: Header, origin: str) -> ImageRecord:
    if any(cells[header.column_count :]):
        raise HaarError(f"{origin}: has {len(cells)} fields, but the header has {header.column_count}")
    row = {key: cells[index] if index < len(cells) else "" for key, index in header.column_indices.items()}
    if not row["image"]:
        raise HaarError(f"{origin}: names no image")
    record = ImageRecord(Path(row["image"]), origin, [], split_name=row.get("split", ""))
    missing = [column for column in header.box_columns if row[column].lower() in MISSING_VALUES]
    if len(missing) == len(header.box_columns):
        return record
    if missing:
        raise HaarError(f"{origin}: the box has no {missing[0]}")
    fields = [row[column] for column in header.box_columns]
    _reject_thousands_separators(fields, header.delimiter, origin)
    x, y, w, h, angle = (parse_number(field, origin) for field in (*fields, row.get("angle") or "0"))
    if header.box_columns == XYXY_COLUMNS:
        w, h = w - x, h - y
    return record._replace(annotations=[Annotation((x, y, w, h, angle), origin, row.get("class"))])


def _reject_thousands_separators(fields: list[str], delimiter: str, origin: str) -> None:
    """A spreadsheet may write 1100 as 1,100 or 1.100. The delimiter and the row imply the decimal mark."""
    for separator, other_separator, usual_delimiter in ((".", ",", ","), (",", ".", ";")):
        separated = [field for field in fields if separator in field]
        is_unusual = delimiter != usual_delimiter or other_separator in "".join(fields)
        if separated and is_unusual and all(re.fullmatch(r"[1-9][.,]\d{3}", field) for field in separated):
            raise HaarError(
                f"{origin}: {quote_text(separated[0])} is ambiguous; save without thousands separators"
            )
