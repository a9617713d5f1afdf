"""The base class of every table of settings, and the kinds of value that they have in common."""

import re
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

_UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_TERM = r"(\d+(?:\.\d+)?)\s*(ms|[smhd])\s*"


class Section(BaseModel):
    """A table of the settings file. The docstring under a field is its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        validate_default=True,
    )


def parse_duration(text: object) -> timedelta:
    """Read a duration such as `250ms` or `1h30m`. Raises ValueError for anything else."""
    if isinstance(text, timedelta):
        return text
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_TERM})+", text):
        raise ValueError("a duration needs a unit, as in 250ms, 30s, 10m, 1h30m or 7d")
    total_ms = sum(float(number) * _UNIT_MS[unit] for number, unit in re.findall(_TERM, text))
    if total_ms > 36_500 * _UNIT_MS["d"]:
        raise ValueError("a duration may be 100 years at most")
    return timedelta(milliseconds=round(total_ms))


def format_duration(duration: timedelta) -> str:
    """Write a duration exactly, in the largest unit that divides it, as in `90m`."""
    total = millis(duration)
    return next(f"{total // size}{unit}" for unit, size in _UNIT_MS.items() if total % size == 0)


def rough_duration(duration_ms: float) -> str:
    """Write a duration for people to read, to one decimal, as in `1.5h`."""
    for unit in ("d", "h", "m", "s"):
        if abs(duration_ms) >= _UNIT_MS[unit]:
            return f"{round(duration_ms / _UNIT_MS[unit], 1):g}{unit}"
    return f"{duration_ms:.0f}ms"


def millis(duration: timedelta) -> int:
    """A duration in whole milliseconds."""
    return duration // timedelta(milliseconds=1)


Duration = Annotated[timedelta, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
DurationOrAuto = Annotated[
    timedelta | Literal["auto"],
    BeforeValidator(lambda raw: raw if raw == "auto" else parse_duration(raw)),
    PlainSerializer(lambda value: value if value == "auto" else format_duration(value)),
]


Texts = Annotated[tuple[str, ...], BeforeValidator(lambda raw: [raw] if isinstance(raw, str) else raw)]
"""A list of strings. A single string may be written without the brackets."""
