"""Formatting of counts, tables and untrusted text for messages."""

from collections.abc import Sequence


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that a file name cannot send control sequences to the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row. The first column is left-aligned, and the others are right-aligned."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
        for name, *cells in rows
    ]
