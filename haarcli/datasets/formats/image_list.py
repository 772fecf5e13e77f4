"""Plain text lists, with an image path on each line."""

import logging
from pathlib import Path

from haarcli.datasets.common.parsing import WarningLimiter, quote_text, read_data_lines, read_prefix
from haarcli.datasets.common.paths import format_unresolved_path, is_image, list_children, resolve_paths
from haarcli.datasets.common.splits import infer_split
from haarcli.errors import HaarError

log = logging.getLogger(__name__)


def find_split_lists(directory: Path) -> dict[str, Path]:
    """Return lists such as train.txt and test.txt, by split. A train list alone defines no splits."""
    lists: dict[str, Path] = {}
    for path in sorted(list_children(directory), key=lambda path: len(path.name)):
        if path.suffix.lower() == ".txt" and (split := infer_split(path.stem)) and path.is_file():
            lines = (line.strip().strip("\"'") for line in read_prefix(path).splitlines())
            if is_image(Path(next((line for line in lines if line and line[0] != "#"), ""))):
                lists.setdefault(split, path)
    return lists if lists.keys() - {"train"} else {}


def read_image_list(path: Path) -> list[Path]:
    """Return the distinct listed images. A line that names no existing image is skipped with a warning."""
    lines = [(origin, text.strip("\"'")) for origin, text in read_data_lines(path)]
    images, errors = [], []
    for (origin, name), image in zip(lines, resolve_paths([name for _, name in lines], path), strict=True):
        if not is_image(Path(name)):
            errors.append(f"{origin}: {quote_text(name)} is not the name of an image")
        elif image is None:
            errors.append(format_unresolved_path(name, origin))
        else:
            images.append(image)
    if errors and not images:
        raise HaarError(f"{errors[0]}; no other line gives an image either")
    warnings = WarningLimiter(path)
    for error in errors:
        warnings.log_warning(f"{error}; skipped")
    if len(errors) > 1:
        log.warning("%s: skipped %d of %d lines", path, len(errors), len(lines))
    return list(dict.fromkeys(images))
