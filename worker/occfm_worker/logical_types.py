"""Logical types that fastavro lacks, or reads otherwise than we need, for topics and data files alike."""

import functools
import io
import math
from decimal import Decimal
from typing import Any
from uuid import UUID

import fastavro
from fastavro.read import LOGICAL_READERS

from occfm.features.timestamps import Moment
from occfm.features.values import decimal_of

TIME_UNITS = {
    "date": "days",
    "time-millis": "ms of the day",
    "time-micros": "us of the day",
    **{
        f"{local}timestamp-{name}": unit
        for name, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
        for local in ("", "local-")
    },
}
"""The unit of each logical type of times. With `@` before its name, fastavro reads one as a `Moment`."""


def add_logical_types() -> None:
    """Has fastavro read big-decimal, a fixed uuid and moments, through its table of logical types."""
    # Its own readers make a datetime, which cannot hold the far-off values that stand for "never".
    for name, unit in TIME_UNITS.items():
        for kind in ("int", "long"):
            LOGICAL_READERS[f"{kind}-@{name}"] = functools.partial(Moment.of, unit)
    LOGICAL_READERS["bytes-big-decimal"] = _big_decimal
    LOGICAL_READERS["fixed-uuid"] = _uuid


def _big_decimal(data: bytes, *_: Any) -> Decimal:
    """The bytes hold the unscaled integer as Avro bytes, then the scale as an int. Otherwise infinite."""
    source = io.BytesIO(data)
    try:
        length: Any = fastavro.schemaless_reader(source, "long", None)
        if not 0 <= length < len(data):
            return Decimal("Infinity")
        unscaled = source.read(length)
        scale: Any = fastavro.schemaless_reader(source, "int", None)
        return Decimal("Infinity") if source.read() else decimal_of(unscaled, scale)
    except (ArithmeticError, ValueError, EOFError, IndexError):
        return Decimal("Infinity")


def is_valid_decimal(node: dict[str, Any]) -> bool:
    """Whether a type that calls itself a decimal is one. Avro has any other read as its plain type."""
    precision = node.get("precision")
    scale = node.get("scale", 0)
    if not (type(precision) is type(scale) is int and precision > 0 and 0 <= scale <= precision):
        return False
    if node.get("type") == "fixed" and type(node.get("size")) is int:
        bits_beside_the_sign = 8 * node["size"] - 1
        return bool(precision <= math.log10(2) * bits_beside_the_sign)
    return node.get("type") == "bytes"


def _uuid(data: bytes, *_: Any) -> UUID | bytes:
    return UUID(bytes=data) if len(data) == 16 else data
