"""DOTA: a text file per image. A line gives four corners in pixels, a class and a difficulty."""

import re
from collections.abc import Sequence
from pathlib import Path

from haarcli.datasets.common.annotations import Annotation, ImageRecord
from haarcli.datasets.common.parsing import parse_number, read_data_lines, read_prefix, split_fields
from haarcli.datasets.common.shapes import fit_rotated_box
from haarcli.errors import HaarError

HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)


def is_dota_file(path: Path) -> bool:
    lines = read_prefix(path).strip().splitlines()
    rows = (split_fields(line) for line in lines if not line.startswith("#"))
    return (
        path.parent.name.lower().startswith("labeltxt")
        or any(map(HEADER.match, lines))
        or any(len(row) > 8 and row[0][-1].isdigit() and row[8][0].isalpha() for row in rows)
    )


def read_dota(images: Sequence[Path], files: Sequence[Path | None]) -> list[ImageRecord]:
    """`files` has the label file of each of `images`, or None."""
    records = []
    for image, file in zip(images, files, strict=True):
        lines = read_data_lines(file) if file else ()
        annotations = [_parse_line(text, origin) for origin, text in lines if not HEADER.match(text)]
        records.append(ImageRecord(image, str(file or image), annotations))
    return records


def _parse_line(text: str, origin: str) -> Annotation:
    fields = split_fields(text)
    if len(fields) < 9:
        raise HaarError(f"{origin}: expected 'x1 y1 x2 y2 x3 y3 x4 y4 class', not {len(fields)} fields")
    values, words = [parse_number(field, origin) for field in fields[:8]], fields[8:]
    difficulty = words.pop() if len(words) > 1 and words[-1] in ("0", "1", "2") else "0"
    box = fit_rotated_box(list(zip(values[::2], values[1::2], strict=True)))
    return Annotation(box, origin, " ".join(words), difficulty != "0", has_ambiguous_sides=True)
