"""The allowed range of a numeric parameter."""

from numbers import Integral, Real
from typing import Any, NamedTuple

from haarcli.errors import HaarError


class Range(NamedTuple):
    """A closed interval."""

    minimum: float
    maximum: float
    is_integer: bool = False

    def contains_value(self, value: Any) -> bool:
        number: Any = value
        if self.is_integer and isinstance(value, bool):  # NumPy would take it as a mask, not an index
            return False
        return isinstance(value, Integral if self.is_integer else Real) and bool(
            self.minimum <= number <= self.maximum
        )

    def check_value(self, name: str, value: Any) -> None:
        """Raise a `HaarError` that names the parameter `name` if `value` is outside the range."""
        if not self.contains_value(value):
            expected_type = "an integer" if self.is_integer else "a number"
            raise HaarError(
                f"{name} must be {expected_type} from {self.minimum:,} to {self.maximum:,}, not {value!r:.40}"
            )
