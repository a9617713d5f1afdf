"""Times as features: as a number in some unit, or as a part such as the hour in some zone."""

import math
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

import numpy as np

TimePart = Literal["hour", "weekday", "day", "month"]

EARLIEST_MS, LATEST_MS = 10**11, 10**14
"""1973 and 5138. They are a factor of 1,000 apart, so the size of a time between them tells its unit."""

UNITS = {
    "days": 86_400 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
    "ms of the day": 10**6,
    "us of the day": 10**3,
}
"""The nanoseconds in each unit that a field of times may have."""
TIME_TYPES = (date, time, np.datetime64)

_FIRST_NS, _LAST_NS = EARLIEST_MS * UNITS["ms"], 230 * 365 * UNITS["days"]
_EPOCH = datetime.fromtimestamp(0, UTC)
_PARTS: dict[TimePart, Callable[[datetime], int]] = {
    "hour": lambda local: local.hour,
    "weekday": datetime.isoweekday,
    "day": lambda local: local.day,
    "month": lambda local: local.month,
}


class Moment(int):
    """A time as its schema stores it: a whole number, which knows its unit."""

    unit: str

    @classmethod
    def of(cls, unit: str, stored: int, *_: object) -> Self:
        """With its unit bound, this serves fastavro as the reader of a logical type."""
        moment = cls(stored)
        moment.unit = unit
        return moment


def milliseconds_of(moment: datetime) -> int:
    """The milliseconds since 1970. A time without a zone is in UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)


def part_of(value: datetime | str | float, part: TimePart, zone: str) -> int | None:
    """One part of a time, which is a datetime, ISO 8601 text, or a number in any unit.

    It is None for the time 0, which producers write for "never". Raises ValueError if the value is no time.
    """
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        seconds = milliseconds_of(value) // 1000
    else:
        seconds = math.floor(value) if math.isfinite(value) else -1
        for _ in ("ms", "us", "ns"):
            seconds //= 1000 if seconds >= LATEST_MS // 1000 else 1
    if seconds == 0:
        return None
    if not EARLIEST_MS <= 1000 * seconds < LATEST_MS:
        raise ValueError("it is out of range")
    local = (_EPOCH + timedelta(seconds=seconds)).astimezone(ZoneInfo(zone))
    return _PARTS[part](local)


def unit_of(value: object) -> str:
    """The unit in which a field that begins with this value keeps its times. Empty if it is no time."""
    if isinstance(value, Moment):
        return value.unit
    if isinstance(value, datetime | np.datetime64):
        return "ms"
    if isinstance(value, date):
        return "days"
    return "us of the day" if isinstance(value, time) else ""


def in_unit(value: Any, unit: str) -> int | float:
    """A time as a number in one of `UNITS`. Raises ValueError or TypeError if the value is no such time.

    A plain number is in the unit that puts it between 1973 and 2200, if any does, and otherwise in `unit`.
    """
    is_of_the_day = unit.endswith("of the day")
    if isinstance(value, str):
        value = time.fromisoformat(value) if is_of_the_day else datetime.fromisoformat(value)
    if unit_of(value):
        if unit_of(value).endswith("of the day") != is_of_the_day:
            raise ValueError("one is a time of the day, and the other a point in time")
        return _nanoseconds_of(value) // UNITS[unit]
    if isinstance(value, bool | bytes):
        raise TypeError("it is no time")
    number = int(value) if value == int(value) else float(value)
    own_unit = unit if is_of_the_day else _unit_by_size(number) or unit
    return number if own_unit == unit else int(number * UNITS[own_unit]) // UNITS[unit]


def _unit_by_size(number: float) -> str:
    fitting = (
        unit for unit in ("days", "s", "ms", "us", "ns") if _FIRST_NS <= number * UNITS[unit] < _LAST_NS
    )
    return next(fitting, "")


def _nanoseconds_of(value: Any) -> int:
    """Since 1970 or, for a time of the day, since midnight."""
    if isinstance(value, Moment):
        return value * UNITS[value.unit]
    if isinstance(value, np.datetime64):
        is_fine = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
        unit = "ns" if is_fine else "us"  # Nanoseconds reach only from 1678 to 2262.
        return int(value.astype(f"datetime64[{unit}]").astype(np.int64)) * UNITS[unit]
    if isinstance(value, time):
        value = datetime.combine(_EPOCH.date(), value, UTC)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    since_1970 = value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH
    return int(since_1970 // timedelta(microseconds=1)) * UNITS["us"]
