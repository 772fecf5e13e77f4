"""Markdown table output, for the benchmarks."""

from collections.abc import Sequence


def format_cell(cell: object) -> str:
    """Group the digits of a number, and round a float to one decimal."""
    if isinstance(cell, str):
        return cell
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.1f}"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(format_cell, cells)), "|", flush=True)


def print_header(text_columns: Sequence[str], number_columns: Sequence[str] = ()) -> None:
    """Start a table. `number_columns` follow `text_columns`, and are right-aligned."""
    print()
    print_row(*text_columns, *number_columns)
    print("|---" * len(text_columns) + "|--:" * len(number_columns) + "|")
