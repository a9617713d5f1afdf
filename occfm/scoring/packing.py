"""Atoms in as few bits as the scores need, since they are most of what is published.

One member's atoms of one feature share an exponent, and each is an integer of up to 24 bits. With all of
those, the largest is within a bit of float32's own precision, and the score depends on the others less.
A feature may also have a finest step, below which its bits are left out.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats32
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES

MEMBERS = LANES - 1
"""Those with atoms. A row has theirs for the first place, then for the second, and so on."""
ALL_BITS = -200
"""As a finest step, it is below any float32."""
_MOST_BITS = 24


class PackedAtoms(NamedTuple):
    """The first two have a line for each feature that has atoms."""

    finest: NDArray[np.int16]
    """The step's logarithm to base 2."""
    exponents: NDArray[np.int8]
    words: NDArray[np.uint32]
    """The integers end to end, from the lowest bit up: by feature, then by member, then by place."""


def packed_for(finest: NDArray[np.int16], width: int) -> PackedAtoms:
    words = np.empty(words_for(len(finest) * width * _MOST_BITS), np.uint32)
    words[:2] = 0
    return PackedAtoms(finest, np.empty((len(finest), MEMBERS), np.int8), words)


def words_for(bits: int) -> int:
    """A reader takes two at a time."""
    return bits // 32 + 2


def bits_in(finest: NDArray[np.int16], exponents: NDArray[np.int8], width: int) -> int:
    each = np.clip(exponents - finest[:, None].astype(np.int32) + 1, 0, _MOST_BITS)
    return int(each.sum()) * (width // MEMBERS)


@kernel(inline=True)
def pack(atoms: Floats32, packed: PackedAtoms, line: int, place: int) -> int:
    """Write from this bit on, and return the next."""
    held = np.int64(packed.words[place >> 5])
    for member in range(MEMBERS):
        largest = 0.0
        for column in range(member, len(atoms), MEMBERS):
            largest = max(largest, abs(atoms[column]))
        packed.exponents[line, member] = max(-128, min(math.frexp(largest)[1], 127)) if largest else -128
        bits, step = _bits_and_step(packed, line, member)
        scale, mask = 1.0 / step, (1 << bits) - 1
        for column in range(member, len(atoms), MEMBERS):
            held |= (min(int(np.rint(atoms[column] * scale)), mask >> 1) & mask) << (place & 31)
            packed.words[place >> 5] = held
            held >>= ((place & 31) + bits) & 32
            place += bits
    packed.words[place >> 5], packed.words[(place >> 5) + 1] = held, 0
    return place


@kernel(inline=True)
def unpack(packed: PackedAtoms, line: int, place: int, atoms: Floats32) -> int:
    """Read from this bit on, and return the next."""
    for member in range(MEMBERS):
        bits, step = _bits_and_step(packed, line, member)
        mask, sign = (1 << bits) - 1, 1 << bits >> 1
        for column in range(member, len(atoms), MEMBERS):
            two = np.int64(packed.words[place >> 5]) | np.int64(packed.words[(place >> 5) + 1]) << 32
            atoms[column] = step * (((two >> (place & 31) & mask) ^ sign) - sign)
            place += bits
    return place


@kernel(inline=True)
def _bits_and_step(packed: PackedAtoms, line: int, member: int) -> tuple[int, float]:
    top = np.int64(packed.exponents[line, member]) + 1
    bits = int(max(0, min(top - packed.finest[line], _MOST_BITS)))
    return bits, math.ldexp(1.0, int(top - bits))
