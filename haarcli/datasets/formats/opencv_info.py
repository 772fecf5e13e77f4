"""OpenCV's info list: a line gives an image, a count, and x y width height for each object."""

import re
from itertools import batched
from pathlib import Path

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.parsing import (
    parse_number,
    quote_text,
    read_data_lines,
    read_prefix,
    split_fields,
)
from haarcli.datasets.common.paths import resolve_image_paths
from haarcli.errors import HaarError

# A name may contain spaces and digits, so it ends at the line's last extension.
LINE = re.compile(r"""["']?(?P<name>.*\.[A-Za-z]\w{1,4})["']?(?:[\s,;]+(?P<numbers>.*))?""")


def is_info_file(path: Path) -> bool:
    """Whether a line near the start has a count and a box after an image's name."""
    matches = map(LINE.fullmatch, map(str.strip, read_prefix(path).splitlines()))
    return any(match and re.match(r"0$|\d+[\s,;]+[-\d]", match["numbers"] or "") for match in matches)


def read_info(path: Path) -> list[ImageRecord]:
    lines: list[tuple[str, str, list[str]]] = []
    for origin, text in read_data_lines(path):
        if match := LINE.fullmatch(text):
            lines.append((match["name"], origin, split_fields(match["numbers"] or "")))
        elif lines and re.fullmatch(r"[-\d\s.,;]+", text):  # OpenCV allows continuation lines
            lines[-1][2].extend(split_fields(text))
        else:
            raise HaarError(f"{origin}: expected 'image count x y w h ...', not {quote_text(text)}")
    records = [
        ImageRecord(Path(name), origin, _parse_boxes(fields, origin)) for name, origin, fields in lines
    ]
    return resolve_image_paths(records, path)


def _parse_boxes(fields: list[str], origin: str) -> list[Annotation]:
    if not fields:
        raise HaarError(f"{origin}: the image has no count; write 0 if it has no objects")
    count, *values = (parse_number(field, origin) for field in fields)
    if len(values) != 4 * count or len(values) % 4:
        raise HaarError(
            f"{origin}: a count of {count:g} needs {4 * count:g} numbers, but {len(values)} follow"
        )
    return [Annotation((x, y, w, h, 0), origin) for x, y, w, h in batched(values, 4, strict=True)]
