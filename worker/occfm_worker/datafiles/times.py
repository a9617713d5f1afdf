"""Times, as numbers in any usual unit or as dates in any usual spelling."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from occfm.kernels.arrays import Floats
from occfm_worker.datafiles.chunks import Column
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.naming import words
from occfm_worker.datafiles.numbers import Decimal, is_missing, read_numbers, readings

_DAY_MS = 86_400_000
_SPREADSHEET_DAYS = (20_000, 80_000)
_SPREADSHEET_EPOCH_MS = -25_569 * _DAY_MS
_UNITS_MS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6, "days": float(_DAY_MS)}
_LATEST_MS = 253_402_300_800_000

ISO = "ISO 8601"
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?[- ][^\W\d]{3,9}[- ]\d\d(\d\d)?"
    r"|[^\W\d]{3,9} \d\d?, \d{4})(?![\d.])(?=$|[T ,])"
)
_DAY_FIRST = [f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in ("%Y", "%y")]
_MONTH_FIRST = [f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]
_NAMED_MONTH = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"]
_DAYS = ["%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", *_DAY_FIRST, *_MONTH_FIRST, *_NAMED_MONTH]
_ORDERS = {"day-first": _DAY_FIRST, "month-first": _MONTH_FIRST}
_CLOCK = re.compile(r"[T ,]*(?:(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([AP]M)?\s*(?:Z|UTC)?)?", re.IGNORECASE)


def is_date(text: str) -> bool:
    return bool(_DATE.match(text))


@dataclass(frozen=True)
class TimeCoding:
    """A time with no zone is taken as UTC, so that a result does not depend on the machine."""

    form: str
    """A unit, `ISO`, or a pattern for strptime."""
    decimal: Decimal | None = None
    day_only: bool = False
    """The pattern covers the day, and any usual time of day may follow."""

    def describe(self) -> str:
        return {"s": "seconds", "days": "spreadsheet days"}.get(self.form, self.form)

    def read(self, column: Column) -> Floats:
        """Milliseconds since 1970, or NaN."""
        if self.form in _UNITS_MS:
            numbers = read_numbers(column, self.decimal, ", as the times before it are")
            times = np.round(numbers * _UNITS_MS[self.form]) + (self.form == "days") * _SPREADSHEET_EPOCH_MS
            if (wild := np.abs(times) > _LATEST_MS).any():
                raise column.fault(
                    int(wild.argmax()), f"is not a time in {self.describe()}, as the others are"
                )
            return times
        if self.form == ISO and (fast := _read_iso(column)) is not None:
            return fast

        def convert(text: str, cell: int) -> float:
            if (time := self.parse(text)) is None:
                raise column.fault(cell, f"is not a time of the form {self.form}; see --time-format")
            return time

        return column.cells.converted(np.arange(column.cells.size), convert)

    def parse(self, text: str) -> float | None:
        if is_missing(text):
            return math.nan
        seconds = 0.0
        if self.day_only:
            day = _DATE.match(text)
            if not day or not (clock := _CLOCK.fullmatch(text, day.end())):
                return None
            text, hour = day[0], int(clock[1] or 0)
            hour = hour % 12 + 12 * (clock[4].upper() == "PM") if clock[4] else hour
            seconds = 3600 * hour + 60 * int(clock[2] or 0) + float(clock[3] or 0)
        try:
            if self.form == ISO:
                moment = datetime.fromisoformat(text.removesuffix(" UTC"))
            else:
                moment = datetime.strptime(text, self.form)
        except (ValueError, re.error):
            return None
        return round(1000 * (moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + seconds))


def _read_iso(column: Column) -> Floats | None:
    import pyarrow

    bounds, data = column.cells.packed()
    texts = pyarrow.LargeStringArray.from_buffers(len(bounds) - 1, *map(pyarrow.py_buffer, (bounds, data)))
    for zone in (None, "UTC"):
        try:
            moments = texts.cast(pyarrow.timestamp("us", zone))
        except pyarrow.ArrowInvalid:
            continue
        return np.round(np.frombuffer(moments.buffers()[1], np.int64, len(moments)) / 1000)
    return None


def find_time_coding(column: Column, given: str | None, decimal: Decimal | None) -> TimeCoding:
    if column.stored == "time":
        return TimeCoding("ms")
    if given and given not in _ORDERS:
        if given not in _UNITS_MS and "%" not in given:
            choices = ", ".join([*_UNITS_MS, *_ORDERS])
            raise BadDataError(f"--time-format must be {choices}, or a pattern such as %Y%m%d%H")
        return TimeCoding(given, decimal)
    cells = column.cells
    filled = np.flatnonzero(cells.filled())
    spread = (
        filled[np.unique(np.linspace(0, len(filled) - 1, 200).astype(np.int64))] if len(filled) else filled
    )
    sample = {cell: text for cell in spread.tolist() if not is_missing(text := cells.text(cell))}
    if 2 * sum(bool(readings(text)) for text in sample.values()) >= len(sample):
        return _numeric_coding(column, decimal)
    codings = [TimeCoding(ISO), *(TimeCoding(day, day_only=True) for day in _ORDERS.get(given or "", _DAYS))]
    first = next((text for text in sample.values() if is_date(text)), "")
    fits = {
        coding: sum(coding.parse(text) is not None for text in sample.values())
        for coding in codings
        if first and coding.parse(first) is not None
    }
    best = [coding for coding, count in fits.items() if count == max(fits.values())]
    if not best:
        raise column.fault(
            next(iter(sample)), "is not a time that can be recognised; give its pattern with --time-format"
        )
    if best[0].form in _DAY_FIRST and best[-1].form in _MONTH_FIRST:
        raise column.fault(
            next(iter(sample)),
            "may have the day or the month first; choose with --time-format day-first or month-first",
        )
    return best[0]


def find_label_time_coding(column: Column | None, events: TimeCoding, given: str | None) -> TimeCoding:
    """That of the events' times if it fits. A delay means nothing between numbers of two guessed units."""
    if column is None:
        return events
    if column.stored != "time":
        with suppress(BadDataError):
            events.read(column)
            return events
    return find_time_coding(column, given if given in _ORDERS else None, events.decimal)


def _numeric_coding(column: Column, decimal: Decimal | None) -> TimeCoding:
    numbers = read_numbers(column, decimal, ", as the other times are")
    known = numbers[~np.isnan(numbers)]
    if not len(known):
        return TimeCoding("s", decimal)
    low, typical, high = known.min(), np.median(known), known.max()
    if _SPREADSHEET_DAYS[0] < low and high < _SPREADSHEET_DAYS[1]:
        return TimeCoding("days", decimal)
    for pattern, scale in (("%Y%m%d", 1), ("%Y%m%d%H%M%S", 10**6)):
        if 19_700_101 * scale <= low and high < 21_000_101 * scale:
            coding = TimeCoding(pattern)
            if all(coding.parse(f"{number:.0f}") is not None for number in known[:100]):
                return coding
    if typical < 1e11:
        return TimeCoding("ms" if "ms" in words(column.name) else "s", decimal)
    return TimeCoding("ms" if typical < 1e14 else "us" if typical < 1e17 else "ns", decimal)
