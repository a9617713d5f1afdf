"""The signature as the machine sees it: for each field, which Avro values it may read without Python.

A value is accepted only if `occfm/features/conforming.py` would give it the same features by plain means.
Any other value defers its message, and so does a field that the signature lacks.
"""

from enum import IntFlag, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features.signature import BYTES, EVERY_OTHER, NUMERAL, TIDIED, Field, Kind, Signature, hash_of_name
from occfm.features.timestamps import UNITS
from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel

Readings = NDArray[Any]
"""A hash table with linear probing. The cell after its end has the bits for `EVERY_OTHER`."""


class Value(IntFlag):
    """The types of single values. A time has the bit `time_value(unit)`."""

    WHOLE = auto()
    REAL = auto()
    BOOLEAN = auto()
    TEXT = auto()
    BYTES = auto()
    DECLARED = auto()
    """Any value whose reading the mapping has settled, so that its field need only be known."""


ITEM_SHIFT = 16
"""A value that is directly in an array has its bit this much higher."""
GIVES_NUMBER, GIVES_CATEGORY = 1 << 32, 1 << 33
"""What a number gives in a field."""
IS_TIDIED, IS_SPLIT = 1 << 34, 1 << 35
"""Whether the field's text is tidied, or is split into words."""

_READING = np.dtype([("name", "u8"), ("bits", "i8")])
_SPACE, _POINT, _PLUS, _ZERO = b" .+0"
_LONGEST_EXPONENT = len("+05")


def time_value(unit: str) -> int:
    """The bit of a logical type of times."""
    return int(Value.DECLARED) << (1 + list(UNITS).index(unit))


_TIMES = sum(map(time_value, UNITS))
_NUMBERS = Value.WHOLE | Value.REAL


def readings_of(signature: Signature) -> Readings:
    """The table for a signature as it is now."""
    cells = 4 << len(signature).bit_length()
    table = np.zeros(cells + 1, _READING)
    names = table["name"]
    for name_hash, field in signature.fields.items():
        cell = name_hash % cells
        while names[cell]:
            cell = (cell + 1) % cells
        table[cell] = name_hash, _bits_of(field)
    if every_other := signature.fields.get(hash_of_name(EVERY_OTHER)):
        table["bits"][cells] = _bits_of(every_other)
    return table


def _bits_of(field: Field) -> int:
    accepted, flags = _plain_values(field)
    is_amount = field.kind in (Kind.NUMBER, Kind.TIME, Kind.BOTH)
    as_single = 0 if is_amount and field.is_list else accepted
    as_item = 0 if is_amount and not field.is_list else accepted
    return int(as_single | Value.DECLARED) | int(as_item | Value.DECLARED) << ITEM_SHIFT | flags


def _plain_values(field: Field) -> tuple[int, int]:
    match field.kind:
        case Kind.NUMBER:
            return int(_NUMBERS) | _TIMES, GIVES_NUMBER
        case Kind.TIME:
            return time_value(field.form), GIVES_NUMBER
        case Kind.BOOLEAN:
            return Value.BOOLEAN, 0
        case Kind.WORDS:
            return Value.TEXT, IS_SPLIT
        case Kind.BOTH:
            return _NUMBERS, GIVES_NUMBER | GIVES_CATEGORY
        case Kind.ANY:
            return int(_NUMBERS | Value.BOOLEAN | Value.TEXT | Value.BYTES) | _TIMES, GIVES_NUMBER
    accepted = int(_NUMBERS | Value.BOOLEAN)
    if field.form != NUMERAL:
        accepted |= int(Value.TEXT)
    accepted |= time_value(field.form) if field.form in UNITS else _TIMES
    if field.form in ("", BYTES):
        accepted |= int(Value.BYTES)
    return accepted, GIVES_CATEGORY | (IS_TIDIED if field.form in TIDIED else 0)


@kernel(inline=True)
def reading_of(table: Readings, name: np.uint64, wildcard: np.uint64) -> int:
    """The bits of the field that reads a name, which may be its group's wildcard. Zero if there is none."""
    bits = _find(table, name)
    if bits == 0:
        bits = _find(table, wildcard)
    return bits if bits else int(table[unsigned(len(table) - 1)].bits)


@kernel(inline=True)
def _find(table: Readings, name: np.uint64) -> int:
    mask = np.uint64(len(table) - 2)
    cell = name & mask
    while table[cell].name != name and table[cell].name != 0:
        cell = (cell + np.uint64(1)) & mask
    return int(table[cell].bits)


@kernel(inline=True)
def is_tidy(data: Bytes, start: int, stop: int) -> bool:
    """Whether a text surely has no padding, and is no whole number such as 196.0 or 1e+05."""
    if start == stop or data[unsigned(start)] <= _SPACE or data[unsigned(stop - 1)] <= _SPACE:
        return False
    for at in range(max(start, stop - _LONGEST_EXPONENT), stop):
        if data[unsigned(at)] == _PLUS:
            return False
    last = stop - 1
    while last > start and data[unsigned(last)] == _ZERO:
        last -= 1
    return bool(data[unsigned(last)] != _POINT)
