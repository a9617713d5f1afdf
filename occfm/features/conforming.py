"""Converts a value to its field's kind where it has one sensible reading there, and otherwise refuses it."""

import contextlib
import datetime
import decimal
import math
import re
from typing import Any

import numpy as np

from occfm.features.rows import LARGEST
from occfm.features.signature import BYTES, CELL, ID, NUMERAL, TEXT, TIDIED, Field, Kind
from occfm.features.timestamps import TIME_TYPES, UNITS, in_unit, unit_of
from occfm.features.values import as_float, as_text, is_missing, is_number

PADDING = " \t\r\n"

_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false"}
_WHOLE_WITH_A_POINT = re.compile(r"(-?\d+)\.0+")
_WITH_AN_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE]\+\d\d?")


class Misfit(ValueError):
    """A value has no reading in its field's kind. The message is a clause, and never gives the value."""


def conformed(value: Any, field: Field) -> tuple[float | None, str | None]:
    """The number and the category that a single value gives in this field. Either may be None, for absent."""
    if is_absent(value):
        return None, None
    match field.kind:
        case Kind.NUMBER:
            return _number(value), None
        case Kind.TIME:
            return _time(value, field.form), None
        case Kind.BOOLEAN:
            return None, _boolean(value)
        case Kind.CATEGORY:
            return None, _category(value, field.form)
        case Kind.WORDS:  # The whole text, which the encoder splits.
            return None, _category(value, TEXT)
        case Kind.BOTH:
            number = _number(value)
            return number, None if number is None else _category(value, NUMERAL)
    if isinstance(value, TIME_TYPES):
        raise _misfit(value, "a number or text")
    return (_number(value), None) if is_number(value) else (None, _category(value, ""))


def is_absent(value: Any) -> bool:
    """Whether a single value is NaN or NaT, which stand for no value."""
    if isinstance(value, np.datetime64):
        return bool(np.isnat(value))
    return is_number(value) and math.isnan(as_float(value))


def number_in(text: str) -> float | None:
    """The number that a text spells as a program would, or None."""
    if text.isascii() and "_" not in text:
        with contextlib.suppress(ValueError):
            return float(text)
    return None


def _number(value: Any) -> float | None:
    if isinstance(value, str) and is_missing(value):
        return None
    number = None
    if isinstance(value, str):
        number = number_in(value)
    elif is_number(value) or isinstance(value, bool | np.bool_):
        number = as_float(value)
    if number is None:
        raise _misfit(value, "a number")
    if not abs(number) <= LARGEST:
        raise Misfit("is infinite, or beyond ±3.4e38")
    return number


def _time(value: Any, unit: str) -> float | None:
    if isinstance(value, str) and is_missing(value):
        return None
    if isinstance(value, str) and (number := number_in(value)) is not None:
        value = number
    return _number(_in_unit(value, unit))


def _in_unit(value: Any, unit: str) -> float:
    try:
        return in_unit(value, unit)
    except (OverflowError, TypeError, ValueError):
        raise _misfit(value, "a time") from None


def _boolean(value: Any) -> str | None:
    if isinstance(value, str) and is_missing(value):
        return None
    text = _BOOLEANS.get((_tidied(as_text(value) or "", ID) or "").lower())
    if text is None or isinstance(value, bytes):
        raise _misfit(value, "true or false")
    return text


def _category(value: Any, form: str) -> str | None:
    if isinstance(value, bytes) and form not in ("", BYTES):
        value = _decoded(value)
    if isinstance(value, str):
        return _tidied(value, form)
    if form in UNITS and unit_of(value):
        return as_text(_in_unit(value, form))
    if type(value) is datetime.date:
        return value.isoformat()
    if is_number(value) and not isinstance(value, int):
        _number(value)
        if form == ID and value != int(value):
            raise Misfit(
                'is a fraction, where its name and first values were those of ids: set its kind to "number"'
            )
    text = as_text(value)
    if text is None:
        raise _misfit(value, "a category")
    return text


def _tidied(text: str, form: str) -> str | None:
    """Tables pad their cells, and write whole numbers as 196.0 or 1e+05 once a column has a gap."""
    if form not in TIDIED:
        return str(text)
    text = text.strip(PADDING)
    if form == CELL:
        return text or None
    if whole := _WHOLE_WITH_A_POINT.fullmatch(text):
        return whole[1]
    if _WITH_AN_EXPONENT.fullmatch(text) and decimal.Decimal(text) == int(decimal.Decimal(text)):
        return str(int(decimal.Decimal(text)))
    if form == NUMERAL and not text.isdecimal() and (number := number_in(text)) is not None:
        return as_text(number)
    return text or None


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Misfit("has bytes that are not UTF-8, where the model reads text") from None


def _misfit(value: Any, wanted: str) -> Misfit:
    what = (
        "text that is not" if isinstance(value, str) else f"a {type(value).__name__} that cannot be read as"
    )
    return Misfit(f"is {what} {wanted}")
