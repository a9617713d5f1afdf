"""Atoms in three bytes a number, since they are most of what is published.

One member's atoms of one feature share an exponent, and each is a 24-bit integer. The largest of them is
thus within a bit of float32's own precision, and the score depends on the others less.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes, Floats32
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES

MEMBERS = LANES - 1
"""Those with atoms. A row has theirs for the first place, then for the second, and so on."""
_BITS = 23


class PackedAtoms(NamedTuple):
    """Each has a line for each feature that has atoms."""

    exponents: NDArray[np.int8]
    high_bits: NDArray[np.int16]
    low_bits: Bytes


def packed_for(count: int, width: int) -> PackedAtoms:
    shape = count, width
    return PackedAtoms(
        np.empty((count, MEMBERS), np.int8), np.empty(shape, np.int16), np.empty(shape, np.uint8)
    )


@kernel(inline=True)
def pack(atoms: Floats32, packed: PackedAtoms, line: int) -> None:
    for member in range(MEMBERS):
        largest = 0.0
        for column in range(member, len(atoms), MEMBERS):
            largest = max(largest, abs(atoms[column]))
        exponent = max(-128, min(math.frexp(largest)[1], 127))
        packed.exponents[line, member], scale = exponent, math.ldexp(1.0, _BITS - exponent)
        for column in range(member, len(atoms), MEMBERS):
            bits = min(int(np.rint(atoms[column] * scale)), 2**_BITS - 1)
            packed.high_bits[line, column], packed.low_bits[line, column] = bits >> 8, bits & 255


@kernel(inline=True)
def unpack(packed: PackedAtoms, line: int, atoms: Floats32) -> None:
    for member in range(MEMBERS):
        unit = math.ldexp(1.0, int(packed.exponents[line, member]) - _BITS)
        for column in range(member, packed.high_bits.shape[1], MEMBERS):
            atoms[column] = unit * (256.0 * packed.high_bits[line, column] + packed.low_bits[line, column])
