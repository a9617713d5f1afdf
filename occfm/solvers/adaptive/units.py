"""Follows a number whose unit changes, such as a price that goes from cents to euros.

A number's scale and its bins rest on all its past, so alone they would take as long again to catch up. Each
binned number is therefore watched in blocks of values. A block's **level** is the mean logarithm of its
sizes, and its **spread** is their variance. A new unit moves the level and leaves the spread. When that is
seen, the scale and the bins are multiplied by the jump, and the weights mean what they did.
"""

import math

import numpy as np

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel

MOST_BINNED = 32

_PARTS = (
    # Over the block so far: the count of values, and the sums of their logarithms and of the squares.
    *("count", "total", "squares"),
    # Over the usual blocks: their count, the mean and the variance of their levels, and their mean spread.
    *("blocks", "level", "swing", "spread"),
    # The count of blocks since the last usual one. Over a run of them, the sums of jumps and of spreads.
    *("away", "jumps", "spreads"),
    # The number's scale after the last usual block. Later values have spoiled the table's own.
    *("typical", "tail", "mean", "variance"),
)
UNITS = np.dtype([(name, "f8", (MOST_BINNED,)) for name in _PARTS])
"""Each part has an item for each slot of `bins.py`."""

_BLOCK = 32
_FEWEST_BLOCKS = 8
_MEMORY_IN_BLOCKS = 256.0
_LEAST_JUMP = math.log(1.5)
_SWINGS_IN_A_JUMP = 6.0
_RUN = 8
_LONGEST_AWAY = 64
"""In blocks. Producers may change their unit one by one. After this long, the number itself has changed."""
_LARGEST_SPREAD_RATIO = 2.0


@kernel(inline=True)
def watch_unit(units: Record, slot: int, scale: Record, value: float, is_first: bool) -> float:
    """Take in a value that is not zero, and return the factor by which its unit has changed: nearly always 1.

    `scale` is the number's `SCALE` record, which is moved to the new unit. `is_first` begins a slot anew.
    """
    if is_first:
        units.count[slot] = units.total[slot] = units.squares[slot] = 0.0
        units.blocks[slot] = units.away[slot] = 0.0
    logarithm = math.log(abs(value))
    units.count[slot] += 1.0
    units.total[slot] += logarithm
    units.squares[slot] += logarithm * logarithm
    return _end_block(units, slot, scale) if units.count[slot] >= _BLOCK else 1.0


@kernel
def _end_block(units: Record, slot: int, scale: Record) -> float:
    level = units.total[slot] / _BLOCK
    spread = units.squares[slot] / _BLOCK - level * level
    units.count[slot] = units.total[slot] = units.squares[slot] = 0.0
    if units.away[slot] >= _LONGEST_AWAY:
        units.blocks[slot] = 0.0

    jump = level - units.level[slot]
    least_jump = max(_LEAST_JUMP, _SWINGS_IN_A_JUMP * math.sqrt(units.swing[slot]))
    if units.blocks[slot] < _FEWEST_BLOCKS or abs(jump) < least_jump:
        _add_usual_block(units, slot, scale, jump, spread)
        return 1.0

    # A run's first block may hold values in both units, so it is left out.
    place_in_run = units.away[slot] % _RUN
    units.away[slot] += 1.0
    units.jumps[slot] = units.jumps[slot] + jump if place_in_run else 0.0
    units.spreads[slot] = units.spreads[slot] + spread if place_in_run else 0.0
    if place_in_run < _RUN - 1 or not _is_like(units.spreads[slot] / (_RUN - 1), units.spread[slot]):
        return 1.0
    return _move_to_new_unit(units, slot, scale, units.jumps[slot] / (_RUN - 1))


@kernel(inline=True)
def _add_usual_block(units: Record, slot: int, scale: Record, jump: float, spread: float) -> None:
    units.away[slot] = 0.0
    units.blocks[slot] += 1.0
    rate = 1.0 / min(units.blocks[slot], _MEMORY_IN_BLOCKS)
    units.level[slot] += rate * jump
    units.swing[slot] = (1.0 - rate) * (units.swing[slot] + rate * jump * jump)
    units.spread[slot] += rate * (spread - units.spread[slot])
    units.typical[slot] = scale.typical
    units.tail[slot] = scale.tail
    units.mean[slot] = scale.mean
    units.variance[slot] = scale.variance


@kernel(inline=True)
def _is_like(spread: float, usual: float) -> bool:
    """A number that holds still for long, as a month does, has no spread to know it again by."""
    return usual > 1e-9 and usual / _LARGEST_SPREAD_RATIO < spread < usual * _LARGEST_SPREAD_RATIO


@kernel(inline=True)
def _move_to_new_unit(units: Record, slot: int, scale: Record, jump: float) -> float:
    factor = math.exp(jump)
    units.away[slot] = 0.0
    units.level[slot] += jump
    units.typical[slot] *= factor
    units.mean[slot] *= factor
    units.variance[slot] *= factor * factor
    scale.typical = units.typical[slot]
    scale.tail = units.tail[slot]
    scale.mean = units.mean[slot]
    scale.variance = units.variance[slot]
    return factor
