"""The sections of `haar eval` after its table: the confusion matrix, and sizes that were not searched."""

from typing import Any

from haarcli.formatting import escape_control_characters, format_count, format_table
lazy from haarcli.evaluation import BACKGROUND, ConfusionMatrix

MAX_LINE_WIDTH = 100  # characters; a wider matrix is replaced by its largest entries
MAX_CONFUSION_ROWS = 10
MAX_BACKGROUND_ROWS = 5  # for missed objects, and for false detections
BACKGROUND_NAME = "(background)"
_SIZE_TERMS = {  # by option: the comparative, the superlative, and the remedy if the option has no effect
    "min_size": ("smaller", "smallest", "enlarge the images, or train on smaller objects"),
    "max_size": ("larger", "largest", "shrink or pad the images"),
}


def format_confusion_matrix(matrix: ConfusionMatrix) -> list[str]:
    """Return the matrix with named columns, or else numbered ones, or else a list of its largest entries."""
    names = [*map(escape_control_characters, matrix.classes), BACKGROUND_NAME]
    cells = [[str(count) if count else "." for count in row] for row in matrix.counts.tolist()]
    numbers = [*(f"#{number}" for number in range(1, len(names))), BACKGROUND_NAME]
    numbered_names = [*map(" ".join, zip(numbers[:-1], names, strict=False)), BACKGROUND_NAME]
    for row_titles, column_titles in ((names, names), (numbered_names, numbers)):
        rows = ([title, *row] for title, row in zip(row_titles, cells, strict=True))
        lines = format_table([["", *column_titles], *rows])
        if len(lines[0]) <= MAX_LINE_WIDTH:
            return ["Rows are labelled classes, and columns are detected classes.", *lines]
    return _format_largest_entries(matrix, names)


def _format_largest_entries(matrix: ConfusionMatrix, names: list[str]) -> list[str]:
    confusions = [
        (escape_control_characters(f"{labelled} -> {detected}"), count)
        for labelled, detected, count in matrix.list_confusions()
    ]
    missed, false = (
        sorted(zip(names, counts.tolist(), strict=True), key=lambda entry: -entry[1])
        for counts in (matrix.counts[:, BACKGROUND], matrix.counts[BACKGROUND])
    )
    rows = [["Detected as the labelled class", str(matrix.counts.trace())]]
    for title, entries, row_count in (
        ("Detected as another class (labelled -> detected)", confusions, MAX_CONFUSION_ROWS),
        ("Not detected", missed, MAX_BACKGROUND_ROWS),
        ("Detections of background", false, MAX_BACKGROUND_ROWS),
    ):
        rows.append([title, str(sum(count for _, count in entries))])
        rows += [[f"  {name}", str(count)] for name, count in entries[:row_count] if count]
        if others := [count for _, count in entries[row_count:] if count]:
            rows.append([f"  ({len(others)} more)", str(sum(others))])
    return ["These are the largest entries; --format json has the whole matrix.", *format_table(rows)]


def format_unsearched_objects(record: dict[str, Any], total_count: int) -> list[str]:
    """Describe a record of `outside_size_range`, among `total_count` labelled objects."""
    comparative, superlative, remedy = _SIZE_TERMS[record["option"]]
    count, extreme, option = record["objects"], record["extreme"], "--" + record["option"].replace("_", "-")
    searched = "{:g} to {:g} px".format(*extreme["searched"]) if extreme["searched"] else "no size"
    lines = [
        f"{comparative.capitalize()} than the sizes searched: {count:,} of "
        f"{format_count(total_count, 'labelled object')}, with {record['missed']:,} missed.",
        f"The {superlative} is {extreme['size']:g} px (the square root of its area), in {extreme['image']}.",
        f"There the search for {extreme['label']} covered {searched}.",
    ]
    if reachable_count := record["reachable"]:
        share = "all" if reachable_count == count else f"{reachable_count:,}"
        lines.append(f"{option} {record['suggested']} extends the search to {share} of them.")
    if reachable_count < count:
        lines.append(f"No {option} reaches {'the others' if reachable_count else 'them'}; {remedy}.")
    return [lines[0], *(f"  {escape_control_characters(line)}" for line in lines[1:])]
