"""The syntaxes of OpenCV's FileStorage. XML, YAML and JSON all parse to nested dicts, lists and scalars.

A sequence of numbers is a list in YAML and JSON, and a string in XML.
`cv2.FileStorage` only writes: its parsers recurse without limit, and indexing a sequence takes linear time.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
lazy from xml.etree.ElementTree import Element, ParseError, fromstring

import numpy as np
lazy import cv2
lazy import yaml

from haarcli.errors import HaarError
from haarcli.model import require_condition
from haarcli.model.validation import compute_range_starts

MAX_NESTING = 20  # levels; twice those of OpenCV's old layout
NESTING_MESSAGE = "is nested too deeply to be a model"
XML_COMMENT = rb"(?s)<!--.*?(?:-->|\Z)"
XML_ITEM_TAG = "_"


def parse_xml(content: bytes) -> Any:
    # OpenCV's stock files have `--` and invalid bytes in comments. Line numbers are kept for error messages.
    content = re.sub(XML_COMMENT, lambda match: b" " + b"\n" * match[0].count(b"\n"), content)
    content = re.sub(rb"\A(\s*)<\?xml[^>]*>", rb"\1", content, count=1)
    require_condition(b"<!DOCTYPE" not in content, "is XML with a DOCTYPE, not an OpenCV cascade")
    try:
        root = fromstring(content)
    except (ParseError, LookupError, ValueError) as error:
        raise HaarError(f"is damaged or incomplete XML: {error}") from error
    require_condition(
        root.tag == "opencv_storage", f"is XML, but not an OpenCV cascade: its root is {root.tag[:40]!r}"
    )
    return _convert_element(root, 0)


def _convert_element(element: Element, depth: int) -> Any:
    if not len(element):
        return element.text or ""
    if depth > MAX_NESTING:
        raise HaarError(NESTING_MESSAGE)
    if element[0].tag == XML_ITEM_TAG:
        return [_convert_element(child, depth + 1) for child in element]
    mapping: dict[str, Any] = {}
    for child in element:
        mapping.setdefault(child.tag, _convert_element(child, depth + 1))
    return mapping


def parse_yaml(content: bytes) -> Any:
    content = content.replace(b"%YAML", b"#", 1)  # OpenCV's `%YAML:1.0` is not valid YAML
    try:
        events = yaml.parse(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        first_event = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
        return _build_yaml_node(first_event, events, 0) if first_event else {}
    except yaml.YAMLError as error:
        raise HaarError(f"is damaged or incomplete YAML: {' '.join(str(error).split())}") from error


def _build_yaml_node(event: yaml.Event, events: Iterator[yaml.Event], depth: int) -> Any:
    """Unlike `yaml.load`, this limits the nesting depth and expands no aliases."""
    if isinstance(event, yaml.ScalarEvent):
        return event.value
    if isinstance(event, yaml.AliasEvent):
        raise HaarError("is YAML with aliases, not an OpenCV cascade")
    if depth > MAX_NESTING:
        raise HaarError(NESTING_MESSAGE)
    items = []
    while not isinstance(item_event := next(events), yaml.CollectionEndEvent):
        items.append(_build_yaml_node(item_event, events, depth + 1))
    if isinstance(event, yaml.SequenceStartEvent):
        return items
    return dict(zip(map(str, items[::2]), items[1::2], strict=True))


def list_items(node: Any) -> list[Any]:
    """Return the items of a sequence or the values of a mapping. A scalar has none."""
    return node if isinstance(node, list) else list(node.values()) if isinstance(node, dict) else []


def concatenate_items(nodes: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the items of all `nodes`, and the offset at which each node's items start."""
    lists = [*map(list_items, nodes)]
    return [*chain.from_iterable(lists)], compute_range_starts([*map(len, lists)])


def get_children(parents: Sequence[Any], key: str) -> list[Any]:
    """Return the child `key` of each mapping in `parents`."""
    try:
        return [parent[key] for parent in parents]
    except (KeyError, TypeError) as error:
        raise HaarError(f"is a damaged cascade: a <{key}> is missing") from error


def read_numbers(nodes: Sequence[Any], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all `nodes`, concatenated, and the count in each node."""
    lists = [
        node.split() if isinstance(node, str) else node if isinstance(node, list) else [node]
        for node in nodes
    ]
    try:
        values = np.fromiter(map(float, chain.from_iterable(lists)), np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        raise HaarError(f"is a damaged cascade: in {name}, {str(error)[:80]}") from error
    return values, np.fromiter(map(len, lists), np.int64)


def read_rows(nodes: Sequence[Any], name: str, row_length: int) -> np.ndarray:
    """Return a row of exactly `row_length` numbers for each node."""
    values, counts = read_numbers(nodes, name)
    expected = "1 number" if row_length == 1 else f"{row_length} numbers"
    require_condition(counts == row_length, f"is a damaged cascade: each {name} must contain {expected}")
    return values.reshape(-1, row_length)


def read_scalars(parents: Sequence[Any], key: str) -> np.ndarray:
    """Return the number `key` of each mapping in `parents`."""
    return read_rows(get_children(parents, key), key, 1)[:, 0]


def read_string(parent: dict[str, Any], key: str) -> str:
    """Return the scalar `key` of `parent` without its quotes, or "" if there is none."""
    node = parent.get(key, "")
    return "" if isinstance(node, dict | list) else str(node).strip().strip('"')


def serialise_cascade(cascade: dict[str, Any], type_name: str, syntax: str) -> bytes:
    """Write nested dicts, lists and tuples as "xml" or "yaml". A tuple of numbers takes a single line."""
    storage = cv2.FileStorage(f".{syntax}", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    flags_by_type: dict[type, int] = {
        dict: cv2.FILE_NODE_MAP,
        list: cv2.FILE_NODE_SEQ,
        tuple: cv2.FILE_NODE_SEQ | cv2.FILE_NODE_FLOW,
    }

    def write_node(name: str, node: Any, type_name: str = "") -> None:
        if type(node) not in flags_by_type:
            storage.write(name, node)
            return
        storage.startWriteStruct(name, flags_by_type[type(node)], type_name)
        for key, child in node.items() if isinstance(node, dict) else (("", item) for item in node):
            write_node(key, child)
        storage.endWriteStruct()

    write_node("cascade", cascade, type_name)
    return storage.releaseAndGetString().encode()
