"""How one value of a record reads: as a number, as text, or as the way to further values."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from occfm.features.mapping import FieldNames
from occfm.features.rows import LARGEST

ARRAY_TYPES = (list, tuple, np.ndarray)
PLAIN_NUMBERS = frozenset({int, float})

_NUMBERS = (numbers.Real, Decimal)
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n", "?", "-"})


class FeatureError(ValueError):
    """A value cannot be a feature. The message never gives the value, so it is safe to log."""

    def __init__(self, problem: str, field: str | None = None) -> None:
        super().__init__(problem)
        self.field = field
        """The path at fault."""


def value_at(record: Any, path: FieldNames) -> Any:
    """The value at the end of a path through nested records and maps, or None if there is none."""
    for name in path:
        record = record.get(name) if isinstance(record, Mapping) else None
    return unwrapped(record)


def array_at(record: Any, path: FieldNames) -> Any:
    """The array at a path, which is empty if absent. Raises `FeatureError` for any other value."""
    array = value_at(record, path)
    if array is None:
        return ()
    if not isinstance(array, ARRAY_TYPES):
        field = ".".join(path)
        raise FeatureError(f"{field} is not an array", field)
    return array


def with_value(record: Any, path: FieldNames, value: Any) -> Any:
    """A shallow copy of a record, with this value at the path."""
    if not path:
        return value
    if not isinstance(record, Mapping):
        record = {}
    # A dictionary's own `copy` keeps what a subclass knows beside its entries, such as `@type`.
    copy = record.copy() if isinstance(record, dict) else dict(record)
    copy[path[0]] = with_value(copy.get(path[0]), path[1:], value)
    return copy


def unwrapped(value: Any) -> Any:
    """The number, if the value is Debezium's variable-scale decimal. Any other value, as it is.

    Such a decimal is known by its shape, an integer `scale` and the bytes `value`, since a dictionary has no
    schema.
    """
    if not isinstance(value, dict) or len(value) != 2:
        return value
    if isinstance(value.get("value"), bytes) and type(value.get("scale")) is int:
        return decimal_of(value["value"], value["scale"])
    return value


def decimal_of(unscaled: bytes, scale: int) -> Decimal:
    """The decimal with this big-endian integer and number of places. Infinite if either is absurdly large."""
    try:
        return Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}")
    except (ArithmeticError, ValueError):
        return Decimal("Infinity")


def is_number(value: Any) -> bool:
    """Whether the value is a real number of any type. A boolean is not."""
    return type(value) in PLAIN_NUMBERS or (isinstance(value, _NUMBERS) and not isinstance(value, bool))


def is_missing(text: str) -> bool:
    """Whether the text is empty, or one of the usual words for "no value" among numbers."""
    return text.strip().lower() in _MISSING


def as_float(number: Any) -> float:
    """The number as a float, or infinity for an integer that is too large for one."""
    try:
        return float(number)
    except OverflowError:
        return math.inf


def as_text(value: Any) -> str | None:
    """How a single value reads as an id or a category. None for anything else."""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, str | int | UUID):
        return str(value)
    if isinstance(value, bytes):
        return value.hex()
    if is_number(value) and abs(as_float(value)) <= LARGEST:
        return str(int(value)) if value == int(value) else repr(float(value))
    return None
