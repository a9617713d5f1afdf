"""Numbers as people write them: decimal commas, marks between thousands, words for "no value"."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np

from occfm.features.rows import LARGEST
from occfm.features.values import is_missing
from occfm.kernels.arrays import Floats
from occfm_worker.datafiles.cells import COMMA, POINT, Cells
from occfm_worker.datafiles.row_groups import Column

Decimal = Literal["point", "comma"]
"""The mark that parts a number's whole from its fraction."""

SPREADSHEET_ERRORS = frozenset({"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"})

_NO_NUMBER_HAS = re.compile("[a-df-zA-DF-Z]")
_INFINITE = frozenset({"inf", "infinity"})


def _pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{thousands_mark} '’])\d{{3}}(?:(?P=mark)\d{{3}})*"
    unsigned = rf"(?:{grouped}|\d+)(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return re.compile(rf"[-+]?(?:{unsigned})(?:[eE][-+]?\d{{1,3}})?", re.ASCII)


_PATTERNS: dict[Decimal, re.Pattern[str]] = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def readings(text: str) -> dict[Decimal, float]:
    """The text's value under each decimal mark with which it is a number."""
    if _NO_NUMBER_HAS.search(text) and "inf" not in text.lower():
        return {}
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    if text.lower().lstrip("+-") in _INFINITE:
        return dict.fromkeys(_PATTERNS, math.inf)
    values: dict[Decimal, float] = {}
    for decimal, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            ungrouped = text.replace(match["mark"], "") if match["mark"] else text
            values[decimal] = float(ungrouped.replace(",", "."))
    return values


def decimal_shown_by(texts: Iterable[str]) -> Decimal | None:
    """The mark of the first text that can be read in one way only: 12,5 or 1,234.5, but not 1,234."""
    for text in texts:
        marks = list(readings(text)) if "," in text or "." in text else []
        if len(marks) == 1:
            return marks[0]
    return None


def plain_numbers(cells: Cells, decimal: Decimal | None) -> Floats:
    """Each cell's value, or NaN where it is empty or needs `readings`, which is far slower."""
    return cells.numbers(COMMA if decimal == "comma" else POINT)


def ambiguity(values: dict[Decimal, float]) -> str:
    """The end of a message about a number that has these two `readings`."""
    return (
        f"may mean {values['point']:g} or {values['comma']:g}; choose with --decimal point or --decimal comma"
    )


def read_numbers(column: Column, decimal: Decimal | None, advice: str = "") -> Floats:
    """A column's numbers, with NaN for absent ones. `advice` ends the message about any other text.

    With no known decimal mark, a point is one, and a comma must show that it is.
    """
    if column.numbers is not None:
        numbers = column.numbers
    else:
        cells = column.cells
        numbers = plain_numbers(cells, decimal)
        odd = np.flatnonzero(np.isnan(numbers) & cells.filled())
        if len(odd):
            numbers[odd] = cells.converted(odd, lambda text, cell: _read(text, cell, column, decimal, advice))
    too_large = np.abs(numbers) > LARGEST
    if too_large.any():
        raise column.fault(int(too_large.argmax()), f"is infinite or too large (the limit is {LARGEST:.1e})")
    return numbers


def _read(text: str, cell: int, column: Column, decimal: Decimal | None, advice: str) -> float:
    if is_missing(text):
        return math.nan
    values = readings(text)
    if not values:
        raise column.fault(cell, f"is not a number{advice}")
    if decimal is None:
        if len(set(values.values())) > 1 and "," in text:
            raise column.fault(cell, ambiguity(values))
        return next(iter(values.values()))
    if decimal not in values:
        raise column.fault(cell, f"does not fit the decimal {decimal} that the other numbers have")
    return values[decimal]
