"""Times, as numbers in any usual unit or as dates in any usual spelling."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from occfm.features.id_names import words
from occfm.features.values import is_missing
from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.inference.numbers import Decimal, read_numbers, readings
from occfm_worker.datafiles.row_groups import Column

_DAY_MS = 86_400_000
_SPREADSHEET_DAYS = (20_000, 80_000)
"""The day numbers of spreadsheets from 1954 to 2119."""
_LAST_SPREADSHEET_DAY = 2_958_465
"""The end of the year 9999."""
_SPREADSHEET_EPOCH_MS = -25_569 * _DAY_MS
_UNITS_MS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6, "days": float(_DAY_MS)}
_YEAR_9999_MS = (253_370_764_800_000, 253_402_387_200_000)
_FAR_OFF_MS = 9_223_286_400_000
"""The last day that 64 bits of nanoseconds hold, in 2262. From then on, a date stands for "never"."""
_LARGEST_INT64 = 9.2e18
"""Rounded down. Some systems write it for "never"."""
_SAMPLE_CELLS = 200
_COMPACT = {
    6: ["%Y%m"],
    8: ["%Y%m%d", "%y%m%d%H"],
    10: ["%Y%m%d%H"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
    17: ["%Y%m%d%H%M%S%f"],
}
"""Dates without marks, by their count of digits."""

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
    """Whether the text begins with a date in one of the usual spellings."""
    return bool(_DATE.match(text))


@dataclass(frozen=True)
class TimeCoding:
    """How a column spells its times. One with no zone is UTC, so that no result depends on the machine."""

    form: str
    """A unit, `ISO`, or a pattern for strptime."""
    decimal: Decimal | None = None
    day_only: bool = False
    """The pattern covers the day, and any usual time of day may follow."""

    def describe(self) -> str:
        """The unit or the pattern, for the user."""
        return {"s": "seconds", "days": "spreadsheet days"}.get(self.form, self.form)

    def read(self, column: Column) -> Floats:
        """Milliseconds since 1970. NaN for an empty cell, and infinity for a time that stands for "never"."""
        times = self._read(column)
        far_off = np.abs(times) >= _FAR_OFF_MS
        if self.form in _UNITS_MS and column.stored != "time" and far_off.any():
            # Any far-off number but the two usual ways to say "never" is most likely in another unit.
            is_largest = np.abs(read_numbers(column, self.decimal)) >= _LARGEST_INT64
            in_year_9999 = (_YEAR_9999_MS[0] <= times) & (times < _YEAR_9999_MS[1])
            wrong = far_off & ~is_largest & ~in_year_9999
            if wrong.any():
                cause = f"is not a time in {self.describe()}, as the others are"
                raise column.fault(int(wrong.argmax()), cause)
        return np.where(far_off, np.inf, times)

    def _read(self, column: Column) -> Floats:
        if column.stored == "time":
            return read_numbers(column, None)
        if self.form in _UNITS_MS:
            numbers = read_numbers(column, self.decimal, ", as the times before it are")
            epoch_ms = _SPREADSHEET_EPOCH_MS if self.form == "days" else 0
            return np.round(numbers * _UNITS_MS[self.form]) + epoch_ms
        if self.form == ISO and (fast := _read_iso(column)) is not None:
            return fast

        def convert(text: str, cell: int) -> float:
            time = self.parse(text)
            if time is None:
                raise column.fault(cell, f"is not a time of the form {self.form}; see --time-format")
            return time

        return column.cells.converted(np.arange(column.cells.size), convert)

    def parse(self, text: str) -> float | None:
        """One date as milliseconds since 1970. NaN for "no value", and None if the text does not fit."""
        if is_missing(text):
            return math.nan
        seconds = 0.0
        if self.day_only:
            day = _DATE.match(text)
            clock = day and _CLOCK.fullmatch(text, day.end())
            if not (day and clock):
                return None
            text = day[0]
            seconds = _seconds_of_day(clock)
        try:
            if self.form == ISO:
                moment = datetime.fromisoformat(text.removesuffix(" UTC"))
            else:
                moment = datetime.strptime(text, self.form)
        except (ValueError, re.error):
            return None
        return round(1000 * (moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + seconds))


def _seconds_of_day(clock: re.Match[str]) -> float:
    hour_text, minute, second, half_of_day = clock.groups(default="")
    hour = int(hour_text or 0)
    if half_of_day:
        hour = hour % 12 + (12 if half_of_day.upper() == "PM" else 0)
    return 3600 * hour + 60 * int(minute or 0) + float(second or 0)


def _read_iso(column: Column) -> Floats | None:
    """The whole column at once. None unless every cell is a time, and all or none of them have a zone."""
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
    """The coding of a column of times. `given` is what --time-format says."""
    if column.stored == "time":
        return TimeCoding("ms")
    if given and given not in _ORDERS:
        if given not in _UNITS_MS and "%" not in given:
            choices = ", ".join([*_UNITS_MS, *_ORDERS])
            raise BadDataError(f"--time-format must be {choices}, or a pattern such as %Y%m%d%H")
        return TimeCoding(given, decimal)
    places = _spread_sample(column.cells)
    spread = column.cells.take(places)
    if not np.isnan(spread.numbers()).any():
        return _numeric_coding(column, decimal)
    sample = {
        cell: text for cell, text in zip(places.tolist(), spread.texts(), strict=True) if not is_missing(text)
    }
    if 2 * sum(bool(readings(text)) for text in sample.values()) >= len(sample):
        return _numeric_coding(column, decimal)

    best = _best_date_codings(list(sample.values()), _ORDERS.get(given or "", _DAYS))
    first_cell = next(iter(sample))
    if not best:
        raise column.fault(
            first_cell, "is not a time that can be recognised; give its pattern with --time-format"
        )
    if best[0].form in _DAY_FIRST and best[-1].form in _MONTH_FIRST:
        raise column.fault(
            first_cell,
            "may have the day or the month first; choose with --time-format day-first or month-first",
        )
    return best[0]


def _spread_sample(cells: Cells) -> Ints:
    """The places of some filled cells, evenly spread, since the first few may all be of one day."""
    filled = np.flatnonzero(cells.filled())
    if not len(filled):
        return filled
    return filled[np.unique(np.linspace(0, len(filled) - 1, _SAMPLE_CELLS).astype(np.int64))]


def _best_date_codings(texts: list[str], day_patterns: list[str]) -> list[TimeCoding]:
    """Of the codings that read the first date, those that read the most texts, in order of preference."""
    first_date = next(filter(is_date, texts), None)
    if first_date is None:
        return []
    iso = TimeCoding(ISO)
    if all(iso.parse(text) is not None for text in texts):
        return [iso]
    codings = [iso, *(TimeCoding(pattern, day_only=True) for pattern in day_patterns)]
    fits = {
        coding: sum(coding.parse(text) is not None for text in texts)
        for coding in codings
        if coding.parse(first_date) is not None
    }
    return [coding for coding, count in fits.items() if count == max(fits.values())]


def find_label_time_coding(column: Column, events: TimeCoding, given: str | None) -> TimeCoding:
    """The coding of labels' times: the events' if it fits, since two guessed units make a delay nonsense."""
    if column.stored != "time":
        with suppress(BadDataError):
            events.read(column)
            return events
    return find_time_coding(column, given if given in _ORDERS else None, events.decimal)


def run_one_way(times: Floats) -> bool:
    """Whether times nearly always rise, or nearly always fall, as a clock's do and durations do not."""
    steps = np.sign(np.diff(times))
    return bool(min(np.sum(steps > 0), np.sum(steps < 0)) <= 0.1 * np.count_nonzero(steps))


def like_dates(name: str, numbers: Floats) -> bool:
    """Whether the numbers of a column of this name read as dates of our age."""
    like_days = words(name) != ("time",) and _SPREADSHEET_DAYS[0] < np.median(numbers) < _SPREADSHEET_DAYS[1]
    low, high = np.quantile(numbers, [0.25, 0.75])
    like_unix_times = low >= 3e8 and high < 3 * low
    return bool(like_days or like_unix_times or _compact_coding(numbers))


def _compact_coding(numbers: Floats) -> TimeCoding | None:
    """The coding of dates like 20240131. Few other numbers make a date, so nine in ten leave no doubt."""
    distinct = np.unique(numbers)
    texts = [f"{number:.0f}" for number in distinct[:: 1 + len(distinct) // 100]]
    for pattern in _COMPACT.get(len(f"{np.median(numbers):.0f}"), []):
        times = [TimeCoding(pattern).parse(text) for text in texts if not text.startswith("9999")]
        from_1970_to_2100 = sum(time is not None and 0 <= time < 4.1e12 for time in times)
        if from_1970_to_2100 >= max(0.9 * len(times), 1):
            return TimeCoding(pattern)
    return None


def _numeric_coding(column: Column, decimal: Decimal | None) -> TimeCoding:
    """The coding under which the column's numbers are times of our age."""
    numbers = read_numbers(column, decimal, ", as the other times are")
    known = numbers[np.abs(numbers) < _LARGEST_INT64]
    if not len(known):
        return TimeCoding("s", decimal)
    latest = known[known != _LAST_SPREADSHEET_DAY].max(initial=0)
    if _SPREADSHEET_DAYS[0] < known.min() and latest < _SPREADSHEET_DAYS[1]:
        return TimeCoding("days", decimal)
    if compact := _compact_coding(known):
        return compact
    typical = np.median(known)
    if typical < 1e11 and "ms" not in words(column.name):
        return TimeCoding("s", decimal)
    if typical < 1e14:
        return TimeCoding("ms", decimal)
    return TimeCoding("us" if typical < 1e17 else "ns", decimal)
