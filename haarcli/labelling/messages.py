"""Validating the JSON bodies of requests, and formatting an edit as one."""

from typing import Any

from haarcli.datasets import quote_text
from haarcli.errors import HaarError, check_keywords
from haarcli.labelling.labels import Box, Edit, create_box

MAX_COORDINATE = 1e7  # pixels or degrees
BOX_LIST_KEYS = ("add", "remove", "reject", "unreject")


def parse_edit(body: Any) -> Edit:
    check_keywords(_require_object(body, "an edit"), (*BOX_LIST_KEYS, "is_complete"))
    add, remove, reject, unreject = (
        tuple(map(_parse_box, get_field(body, key, list) or ())) for key in BOX_LIST_KEYS
    )
    return Edit(add, remove, reject, unreject, get_field(body, "is_complete", bool))


def format_edit(edit: Edit) -> dict[str, Any]:
    """The inverse of `parse_edit`."""
    lists = {key: [box._asdict() for box in getattr(edit, key)] for key in BOX_LIST_KEYS}
    return lists | {"is_complete": edit.is_complete}


def get_field[Value](body: Any, key: str, value_type: type[Value]) -> Value | None:
    """Return None if `key` is absent or null."""
    value = _require_object(body, "the body").get(key)
    if value is not None and type(value) is not value_type:
        raise HaarError(f"{key} must be of type {value_type.__name__}, not {quote_text(value)}")
    return value


def parse_class_name(body: Any, key: str) -> str | None:
    """Surrounding white space is removed, as the label readers do."""
    name = get_field(body, key, str)
    return name and name.strip()


def _parse_box(value: Any) -> Box:
    fields = {"angle": 0} | _require_object(value, "a box")
    for key in Box._fields[:5]:
        if type(fields.get(key)) not in (int, float) or not abs(fields[key]) <= MAX_COORDINATE:
            raise HaarError(f"a box's {key} must be a finite number, not {quote_text(fields.get(key))}")
    label, is_ignored = parse_class_name(value, "label"), get_field(value, "is_ignored", bool)
    box = create_box((fields[key] for key in Box._fields[:5]), label or "", bool(is_ignored))
    if min(box.w, box.h) <= 0:
        raise HaarError(f"a box is {box.w:g} wide and {box.h:g} high; both must be positive")
    return box


def _require_object(value: Any, subject: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise HaarError(f"{subject} must be a JSON object, not {quote_text(value)}")
    return value
