"""Parsing text, JSON and XML label files.

An `origin` is a location for messages: a file and a line, or a file and a JSON index.
"""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from haarcli.errors import HaarError
from haarcli.filesystem import translate_os_errors

MAX_LABEL_BYTES = 2**30  # a label file is parsed in memory
PREFIX_LENGTH = 4096  # characters; enough to identify a format, and cheap to read from thousands of files
MAX_NUMBER = 1e7  # absolute value; above any pixel coordinate, and far from overflow
MAX_QUOTED_LENGTH = 200  # characters; fits a long path, and keeps a message readable
MAX_WARNING_COUNT = 10  # per source; more would hide the command's output

log = logging.getLogger(__name__)

JsonRecord = tuple[str, dict[str, Any]]  # origin and object


class WarningLimiter:
    """Logs the first `MAX_WARNING_COUNT` distinct warnings about a source."""

    def __init__(self, source: Path | str) -> None:
        self.source = source
        self._logged: set[str] = set()

    def log_warning(self, message: str) -> None:
        if message in self._logged or len(self._logged) > MAX_WARNING_COUNT:
            return
        self._logged.add(message)
        is_over_limit = len(self._logged) > MAX_WARNING_COUNT
        log.warning("%s", f"{self.source}: further warnings are not shown" if is_over_limit else message)


def normalise_name(name: str) -> str:
    """Remove the differences of case and Unicode form that Windows and macOS ignore."""
    return unicodedata.normalize("NFKC", name).casefold()


def quote_text(value: object) -> str:
    """Quote a value from a label file, truncated and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[:MAX_QUOTED_LENGTH] + "...")


def read_bytes(path: Path) -> bytes:
    with translate_os_errors(path):
        if path.stat().st_size > MAX_LABEL_BYTES:
            raise HaarError(f"{path}: is over the limit of {MAX_LABEL_BYTES >> 30} GB for a label file")
        return path.read_bytes()


def read_prefix(path: Path, length: int = PREFIX_LENGTH) -> str:
    """Return up to `length` characters for format detection, without undecodable bytes or NULs."""
    with translate_os_errors(path), path.open(encoding="utf-8-sig", errors="ignore") as file:
        return file.read(min(length, path.stat().st_size)).replace("\0", "")


def read_lines(path: Path) -> list[str]:
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise HaarError(f"{path}, line {line_number}: is not UTF-8 text; save the file as UTF-8") from None
    return re.split(r"\r\n?|\n", text)


def read_data_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the origin and stripped text of each line that is neither blank nor a `#` comment."""
    for line_number, line in enumerate(read_lines(path), 1):
        if (text := line.strip()) and not text.startswith("#"):
            yield f"{path}, line {line_number}", text


def split_fields(text: str) -> list[str]:
    """Split at whitespace and semicolons, or, without those, at commas. Other commas are decimal."""
    fields = [field.strip(",") for field in re.split(r"[\s;]+", text.strip())]
    if len(fields) == 1:
        fields = fields[0].split(",")
    return [field for field in fields if field]


def parse_number(value: object, origin: str) -> float:
    """Parse a number that has a decimal point or a decimal comma."""
    try:
        number = float(str(value).replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        raise HaarError(f"{origin}: {quote_text(value)} is not a number") from None
    if not abs(number) <= MAX_NUMBER:
        raise HaarError(f"{origin}: {quote_text(value)} is out of range")
    return number


def parse_image_size(width: object, height: object, origin: str) -> tuple[int, int] | None:
    """Return None if a side is absent or 0."""
    width, height = (round(parse_number(str(side or "").strip() or 0, origin)) for side in (width, height))
    return (width, height) if width and height else None


def parse_name(value: object) -> str:
    return "" if value is None else str(value).strip()


def is_true(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true")


def read_json(path: Path) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise HaarError(f"{path}, line {error.lineno}: is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise HaarError(f"{path}: is not valid JSON: {error}") from None


def parse_json_records(items: Any, origin: str, *required_keys: str) -> list[JsonRecord]:
    """Check that `items` is a list of objects that have `required_keys`, and give each an origin."""
    if not isinstance(items, list):
        raise HaarError(f"{origin}: expected a list")
    records = [(f"{origin}[{index}]", item) for index, item in enumerate(items)]
    for item_origin, item in records:
        if not isinstance(item, dict):
            raise HaarError(f"{item_origin}: expected an object, not {quote_text(item)}")
        if missing := [key for key in required_keys if key not in item]:
            raise HaarError(f"{item_origin}: has no '{missing[0]}'")
    return records


def find_first_bracket(text: str) -> str:
    """Return `{` for a JSON object and `[` for a list, skipping any invalid text before it."""
    return next((character for character in text if character in "{["), "")


def read_root_tag(path: Path) -> str:
    """Return the lower-case name of the first XML element, without parsing the file."""
    match = re.search(r"<([\w-]+)", re.sub(r"<!--.*?(-->|$)", "", read_prefix(path), flags=re.DOTALL))
    return match[1].lower() if match else ""


def read_xml(path: Path) -> Element:
    """Return the root element. Names are in lower case, and each element gains the attribute `origin`."""
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        attributes = {name.lower(): value for name, value in attributes.items()}
        builder.start(tag.lower(), attributes | {"origin": f"{path}, line {parser.CurrentLineNumber}"})

    parser.StartElementHandler, parser.CharacterDataHandler = start_element, builder.data
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    content = read_bytes(path)
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # an unknown encoding is no ExpatError
        raise HaarError(
            f"{path}, line {parser.CurrentLineNumber}: is not valid XML: {error!s:.{MAX_QUOTED_LENGTH}}"
        ) from None
    return builder.close()


def get_required_attribute(element: Element, name: str) -> str:
    if not (value := element.get(name, "").strip()):
        raise HaarError(f"{element.attrib['origin']}: <{element.tag}> has no '{name}'")
    return value


def parse_numeric_attributes(element: Element, *names: str) -> list[float]:
    return [parse_number(get_required_attribute(element, name), element.attrib["origin"]) for name in names]
