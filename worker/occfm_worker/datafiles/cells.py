"""A column of texts that are never made into Python strings, and the kernels that read them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from occfm.features.conforming import PADDING
from occfm.features.keys import ROOT, hash_bytes
from occfm.kernels.arrays import Bools, Bytes, Floats, Ints, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.records import Blobs, blobs_of

POINT, COMMA = np.uint8(ord(".")), np.uint8(ord(","))
"""The decimal marks. For each plain integer, numba would compile `parse_number` again."""
_ZERO, _NINE, _PLUS, _MINUS, _LOWER_E, _UPPER_E, _SPACE = b"09+-eE "
_PADDING = tuple(f"{PADDING}\0".encode())
_LARGEST_POWER = 308
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_LARGEST_POWER + 1)])
_FULL_MANTISSA = 10**17
_LONGEST_EXPONENT = 3
"""No real exponent has four digits, and hexadecimal ids such as 12e45678 are not numbers."""


class Cells(NamedTuple):
    """Texts in one buffer: cell i is the UTF-8 text `data[starts[i]:stops[i]]`."""

    data: Bytes
    starts: Ints
    stops: Ints

    @property
    def size(self) -> int:
        return len(self.starts)

    def filled(self) -> Bools:
        """For each cell, whether it holds any text."""
        return self.stops > self.starts

    def take(self, chosen: Ints | Bools | slice) -> "Cells":
        """Some of the cells, in the same buffer."""
        return Cells(self.data, self.starts[chosen], self.stops[chosen])

    def trimmed(self) -> "Cells":
        """The cells without the white space and NULs at their ends."""
        if self.data.min(initial=255) > _SPACE:
            return self
        trimmed = Cells(self.data, self.starts.copy(), self.stops.copy())
        _trim_cells(*trimmed)
        return trimmed

    def text(self, cell: int) -> str:
        """One cell as a Python string."""
        return self.data[self.starts[cell] : self.stops[cell]].tobytes().decode(errors="replace")

    def texts(self) -> list[str]:
        """Every cell as a Python string."""
        buffer = self.data.data
        spans = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [str(buffer[start:stop], "utf-8", "replace") for start, stop in spans]

    def packed(self) -> Blobs:
        """A copy in which each cell begins where the one before it ends."""
        edges = np.stack([self.starts, self.stops], axis=1).reshape(-1)
        # As blobs, the cells alternate with the gaps between them.
        return Blobs(edges, self.data).take(np.arange(0, len(edges), 2))

    def hashes(self, seed: np.uint64 = ROOT) -> Keys:
        """Each cell's hash, as the keys of features use it."""
        hashes = np.empty(self.size, np.uint64)
        _hash_cells(seed, self.data, self.starts, self.stops, hashes)
        return hashes

    def numbers(self, decimal_mark: np.uint8 = POINT) -> Floats:
        """Each cell's value, or NaN where its text is not a plain number."""
        numbers = np.empty(self.size)
        _parse_cells(self.data, self.starts, self.stops, decimal_mark, numbers)
        return numbers

    def all_digits(self) -> Bools:
        """For each cell, whether it holds nothing but digits. That is so of an empty one."""
        found = np.empty(self.size, np.bool_)
        _find_all_digits(self.data, self.starts, self.stops, found)
        return found

    def distinct(self) -> tuple[Ints, Ints]:
        """The first cell of each different text, in order, and each cell's place among those."""
        _, firsts, places = np.unique(self.hashes(), return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        return firsts[order], np.argsort(order)[places]

    def converted(self, chosen: Ints, convert: Callable[[str, int], float]) -> Floats:
        """`convert(text, cell)` for the chosen cells. It is called once for each different text."""
        firsts, places = self.take(chosen).distinct()
        examples = chosen[firsts]
        values = list(map(convert, self.take(examples).texts(), examples.tolist()))
        return np.array(values, np.float64)[places]

    def rewritten(self, chosen: Ints, rewrite: Callable[[str, int], str]) -> "Cells":
        """All the cells, with the chosen ones replaced by `rewrite(text, cell)`, called as in `converted`."""
        firsts, places = self.take(chosen).distinct()
        examples = chosen[firsts]
        new = cells_of(map(rewrite, self.take(examples).texts(), examples.tolist()))
        old = self.packed()
        starts, stops = old.bounds[:-1].copy(), old.bounds[1:].copy()
        starts[chosen] = len(old.data) + new.starts[places]
        stops[chosen] = len(old.data) + new.stops[places]
        return Cells(np.concatenate([old.data, new.data]), starts, stops)


def cells_of(texts: Iterable[str]) -> Cells:
    """Python strings as cells."""
    bounds, data = blobs_of(text.encode(errors="replace") for text in texts)
    return Cells(data, bounds[:-1], bounds[1:])


@kernel(inline=True)
def byte_at(data: Bytes, position: int) -> np.uint8:
    """`data[position]`, without numba's test for an index that counts from the end."""
    byte: np.uint8 = data[unsigned(position)]
    return byte


@kernel(inline=True)
def is_digit(byte: np.uint8) -> bool:
    """Whether the byte is one of ASCII's 0 to 9."""
    return bool(_ZERO <= byte <= _NINE)


@kernel(inline=True)
def parse_number(data: Bytes, start: int, stop: int, decimal_mark: np.uint8) -> float:
    """`data[start:stop]` as a number like -12.5e3, or NaN.

    The value is exact up to 15 digits, and within a few last bits beyond.
    """
    sign, position = _read_sign(data, start, stop)
    mantissa = exponent = digits = 0
    in_fraction = False
    while position < stop:
        byte = byte_at(data, position)
        if is_digit(byte):
            digits += 1
            if mantissa < _FULL_MANTISSA:
                mantissa = mantissa * 10 + int(byte - _ZERO)
            else:
                exponent += 1
            if in_fraction:
                exponent -= 1
        elif byte == decimal_mark and not in_fraction:
            in_fraction = True
        else:
            break
        position += 1
    if digits == 0:
        return np.nan

    if position < stop:
        byte = byte_at(data, position)
        direction, position = _read_sign(data, position + 1, stop)
        if (byte != _LOWER_E and byte != _UPPER_E) or stop - position > _LONGEST_EXPONENT:
            return np.nan
        written = parse_digits(data, position, stop)
        if written < 0:
            return np.nan
        exponent += direction * written

    # Padded as 3.000000000000000000e+00, a number must still be the same number.
    while mantissa > 2**53 and mantissa % 10 == 0:
        mantissa //= 10
        exponent += 1
    scale: float = _POWERS_OF_TEN[unsigned(min(abs(exponent), _LARGEST_POWER))]
    signed = float(sign) * mantissa
    return signed / scale if exponent < 0 else signed * scale


@kernel
def parse_digits(data: Bytes, start: int, stop: int) -> int:
    """`data[start:stop]` as a whole number below 2^62, or -1."""
    number = 0 if start < stop else -1
    for position in range(start, stop):
        byte = byte_at(data, position)
        if not is_digit(byte) or number > 2**62 // 10:
            return -1
        number = number * 10 + int(byte - _ZERO)
    return number if number < 2**62 else -1


@kernel(inline=True)
def _read_sign(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """-1 or 1, and the position after any sign."""
    if position < stop and byte_at(data, position) == _MINUS:
        return -1, position + 1
    if position < stop and byte_at(data, position) == _PLUS:
        return 1, position + 1
    return 1, position


@kernel(inline=True)
def _is_padding(byte: np.uint8) -> bool:
    return bool(byte <= _SPACE and byte in _PADDING)


@kernel
def _trim_cells(data: Bytes, starts: Ints, stops: Ints) -> None:
    for cell in range(len(starts)):
        while starts[cell] < stops[cell] and _is_padding(byte_at(data, starts[cell])):
            starts[cell] += 1
        while starts[cell] < stops[cell] and _is_padding(byte_at(data, stops[cell] - 1)):
            stops[cell] -= 1


@kernel
def _parse_cells(data: Bytes, starts: Ints, stops: Ints, decimal_mark: np.uint8, numbers: Floats) -> None:
    for cell in range(len(starts)):
        numbers[cell] = parse_number(data, starts[cell], stops[cell], decimal_mark)


@kernel
def _hash_cells(seed: np.uint64, data: Bytes, starts: Ints, stops: Ints, hashes: Keys) -> None:
    for cell in range(len(starts)):
        hashes[cell] = hash_bytes(seed, data, starts[cell], stops[cell])


@kernel
def _find_all_digits(data: Bytes, starts: Ints, stops: Ints, found: Bools) -> None:
    for cell in range(len(starts)):
        position = starts[cell]
        while position < stops[cell] and is_digit(byte_at(data, position)):
            position += 1
        found[cell] = position == stops[cell]
