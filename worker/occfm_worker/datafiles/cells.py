"""A column of texts that are never made into Python strings, and the kernels that read them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from occfm.features.keys import ROOT, hash_bytes
from occfm.kernels.arrays import Bools, Bytes, Floats, Ints, Keys
from occfm.kernels.jit import kernel
from occfm_worker.engine.records import Blobs, blobs_of

POINT, COMMA = np.uint8(ord(".")), np.uint8(ord(","))
"""Not plain integers, for each of which numba would compile `parse_number` again."""
_ZERO, _NINE, _PLUS, _MINUS, _LOWER_E, _UPPER_E = b"09+-eE"
_POWERS_OF_TEN = np.array([float(10**power) for power in range(309)])
_FULL_MANTISSA = 10**17


class Cells(NamedTuple):
    """Cell i is the UTF-8 text `data[starts[i]:stops[i]]`."""

    data: Bytes
    starts: Ints
    stops: Ints

    @property
    def size(self) -> int:
        return len(self.starts)

    def filled(self) -> Bools:
        return self.stops > self.starts

    def take(self, chosen: Ints | Bools | slice) -> "Cells":
        return Cells(self.data, self.starts[chosen], self.stops[chosen])

    def text(self, cell: int) -> str:
        return self.data[self.starts[cell] : self.stops[cell]].tobytes().decode(errors="replace")

    def texts(self) -> list[str]:
        data, spans = self.data.data, zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [str(data[start:stop], "utf-8", "replace") for start, stop in spans]

    def packed(self) -> Blobs:
        edges = np.stack([self.starts, self.stops], axis=1).reshape(-1)
        return Blobs(edges, self.data).take(np.arange(0, len(edges), 2))

    def hashes(self, seed: np.uint64 = ROOT) -> Keys:
        hashes = np.empty(self.size, np.uint64)
        _hash_cells(seed, self.data, self.starts, self.stops, hashes)
        return hashes

    def numbers(self, decimal_mark: np.uint8 = POINT) -> Floats:
        """NaN wherever the text is not a plain number."""
        numbers = np.empty(self.size)
        _parse_cells(self.data, self.starts, self.stops, decimal_mark, numbers)
        return numbers

    def all_digits(self) -> Bools:
        found = np.empty(self.size, np.bool_)
        _find_all_digits(self.data, self.starts, self.stops, found)
        return found

    def distinct(self) -> tuple[Ints, Ints]:
        """The first cell of each different text, in order, and each cell's place among those."""
        _, firsts, places = np.unique(self.hashes(), return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        return firsts[order], np.argsort(order)[places]

    def converted(self, chosen: Ints, convert: Callable[[str, int], float]) -> Floats:
        """The slow path: `convert(text, cell)` for the chosen cells, called once for each different text."""
        firsts, places = self.take(chosen).distinct()
        texts = self.take(chosen[firsts]).texts()
        return np.array(list(map(convert, texts, chosen[firsts].tolist())), np.float64)[places]

    def rewritten(self, chosen: Ints, rewrite: Callable[[str, int], str]) -> "Cells":
        """As `converted`, but gives all the cells, with new texts in the chosen ones."""
        firsts, places = self.take(chosen).distinct()
        new = cells_of(map(rewrite, self.take(chosen[firsts]).texts(), chosen[firsts].tolist()))
        old = self.packed()
        starts, stops = old.bounds[:-1].copy(), old.bounds[1:].copy()
        starts[chosen], stops[chosen] = new.starts[places] + len(old.data), new.stops[places] + len(old.data)
        return Cells(np.concatenate([old.data, new.data]), starts, stops)


def cells_of(texts: Iterable[str]) -> Cells:
    bounds, data = blobs_of(text.encode(errors="replace") for text in texts)
    return Cells(data, bounds[:-1], bounds[1:])


@kernel(inline=True)
def parse_number(data: Bytes, start: int, stop: int, decimal_mark: np.uint8) -> float:
    """A number like -12.5e3, or NaN. Exact up to 15 digits, and within a few last bits beyond."""
    sign = 1.0
    if start < stop and (data[start] == _MINUS or data[start] == _PLUS):
        sign = -1.0 if data[start] == _MINUS else 1.0
        start += 1
    mantissa, exponent, digits, in_fraction = 0, 0, 0, 0
    while start < stop:
        byte = data[start]
        if _ZERO <= byte <= _NINE:
            digits += 1
            if mantissa < _FULL_MANTISSA:
                mantissa = mantissa * 10 + (byte - _ZERO)
                exponent -= in_fraction
            else:
                exponent += 1 - in_fraction
        elif byte == decimal_mark and not in_fraction:
            in_fraction = 1
        else:
            break
        start += 1
    if digits == 0:
        return np.nan
    if start < stop:
        if data[start] != _LOWER_E and data[start] != _UPPER_E:
            return np.nan
        start += 1
        direction = -1 if start < stop and data[start] == _MINUS else 1
        start += start < stop and (data[start] == _MINUS or data[start] == _PLUS)
        # No real exponent has four digits, and hexadecimal ids such as 12e45678 are not numbers.
        written = parse_digits(data, start, stop) if stop - start <= 3 else -1
        if written < 0:
            return np.nan
        exponent += direction * written
    # Padded as 3.000000000000000000e+00, a number must still be the same number.
    while mantissa > 2**53 and mantissa % 10 == 0:
        mantissa //= 10
        exponent += 1
    scale: float = _POWERS_OF_TEN[abs(exponent) if abs(exponent) < 308 else 308]
    return sign * mantissa / scale if exponent < 0 else sign * mantissa * scale


@kernel
def parse_digits(data: Bytes, start: int, stop: int) -> int:
    """A whole number below 2^62, or -1."""
    number = 0 if start < stop else -1
    for position in range(start, stop):
        if not _ZERO <= data[position] <= _NINE or number > 2**62 // 10:
            return -1
        number = number * 10 + (data[position] - _ZERO)
    return number if number < 2**62 else -1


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
        while position < stops[cell] and _ZERO <= data[position] <= _NINE:
            position += 1
        found[cell] = position == stops[cell]
