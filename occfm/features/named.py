"""Dictionaries of named features, with the keys that the worker gives the same names and values."""

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from occfm.features.keys import category_key, index_key, numeric_key
from occfm.features.rows import LARGEST, Rows, rows_of

Features = Mapping[Any, Any]

_numeric_key = functools.lru_cache(1 << 12)(numeric_key)
_category_key = functools.lru_cache(1 << 16)(category_key)


class Feature(NamedTuple):
    key: int
    name: str
    """`price` for a number, `country=NZ` for a category, `17` for an index."""
    value: float


def named_features(features: Features) -> Iterator[Feature]:
    """A number is numeric, text or a boolean is a category, None is missing, and an integer name is an index.

    A nested dictionary's names are joined with dots. A list holds several categories of one field, or
    numbers that are named by position.
    """
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dictionary of names and values, not {type(features).__name__}")
    for name, value in features.items():
        if isinstance(name, str):
            yield from _flattened(name, value)
        elif not isinstance(name, numbers.Integral):
            raise ValueError(f"a feature's name must be text or an integer index, not {name!r}")
        elif _is_number(value):
            yield Feature(index_key(int(name)), str(name), _checked(name, value))
        elif value is not None:
            raise ValueError(f"the feature with index {name} needs a number, not {value!r}")


def named_rows(examples: Iterable[Features]) -> Rows:
    return rows_of([(key, value) for key, _, value in named_features(example)] for example in examples)


def category_text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _flattened(name: str, value: Any) -> Iterator[Feature]:
    if isinstance(value, str | bool | np.bool_):
        text = category_text(value)
        yield Feature(_category_key(name, text), f"{name}={text}", 1.0)
    elif _is_number(value):
        yield Feature(_numeric_key(name), name, _checked(name, value))
    elif isinstance(value, Mapping):
        for child, item in value.items():
            yield from _flattened(f"{name}.{child}", item)
    elif isinstance(value, list | tuple | np.ndarray):
        for position, item in enumerate(value):
            by_position = _is_number(item) or isinstance(item, list | tuple | np.ndarray)
            yield from _flattened(f"{name}.{position}" if by_position else name, item)
    elif value is not None:
        raise ValueError(f"the feature {name!r} is a {type(value).__name__}: give a number or text")


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int | numbers.Real | Decimal) and not isinstance(value, bool)


def _checked(name: object, number: Any) -> float:
    if number != number or abs(number) > LARGEST:
        raise ValueError(
            f"the feature {name!r} is NaN, infinite, or beyond ±3.4e38: use None if it is missing"
        )
    return float(number)
