"""The exception for invalid input."""

from collections.abc import Collection, Iterable


class HaarError(ValueError):
    """Invalid input. The message is a single line that names the cause and the file, if any."""


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    """Raise a `HaarError` for the first keyword in `given` that is not in `known`."""
    for name in given:
        if name not in known:
            raise HaarError(f"there is no option {name!r}; the options are {', '.join(sorted(known))}")
