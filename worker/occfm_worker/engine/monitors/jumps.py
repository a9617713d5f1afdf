"""Finds sudden, large and lasting changes in a signal, from the means of its blocks of values.

Slow drift is no jump: following that is the model's business.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel

SIGNAL = np.dtype(
    [
        # Of the values in the block that is filling.
        ("count", "f8"),
        ("sum", "f8"),
        ("square", "f8"),
        # The last two blocks' means, oldest first, and the variance that chance alone gives each. They are
        # learned from only once it is clear that no jump began in them.
        ("held", "f8", (2,)),
        ("held_noise", "f8", (2,)),
        ("blocks", "i8"),
        # What is usual: the level, the blocks' variance around it, and the part of that which is chance.
        ("level", "f8"),
        ("variance", "f8"),
        ("noise", "f8"),
        # The first alarm: when it came, or zero, and the level before and after.
        ("alarm_at", "i8"),
        ("before", "f8"),
        ("after", "f8"),
        # 1 from an alarm until a jump back to `before`, which is a recovery and no cause for another alarm.
        ("away", "i8"),
    ]
)
"""One watched quantity. Checkpoints store its bytes."""

NEVER, FALLS, RISES = 0, 1, 2
"""Flags for the directions in which a jump raises an alarm."""

BLOCK = 250
"""The shortest block, in events or examples."""
BLOCKS_OF_A_JUMP = 3
"""Two whole blocks must be off, and the jump may have begun in the one before."""

_DEVIATIONS = 5.0
_HELD_BLOCKS = 2
_FEWEST_BLOCKS = 6
_LEVEL_MEMORY = 16
_VARIANCE_MEMORY = 256


class Alarm(NamedTuple):
    """Why the guard has tripped, and since when the stream is suspect."""

    cause: str
    counted: str
    """`events` or `examples`."""
    good_until: int
    """Up to this many of those, all was well."""


def alarm_of(signal: Record, cause: str, counted: str, block: int) -> Alarm:
    """The alarm that a signal with blocks of this size has raised."""
    return Alarm(cause, counted, int(signal["alarm_at"]) - BLOCKS_OF_A_JUMP * block)


def clear_alarms(signals: NDArray[Any]) -> None:
    """Clear the signals' alarms, and drop the blocks that have not been learned from yet."""
    signals["alarm_at"] = 0
    signals["count"] = signals["sum"] = signals["square"] = 0
    signals["held"] = signals["level"][..., None]


def start_afresh(signals: NDArray[Any]) -> None:
    """Make signals forget what is usual. One that has raised an alarm stays until that is cleared."""
    signals[signals["alarm_at"] == 0] = 0


@kernel(inline=True)
def add_value(signal: Record, value: float) -> None:
    """Add a value to the block that is filling."""
    signal.count += 1.0
    signal.sum += value
    signal.square += value * value


@kernel(inline=True)
def clear_block(signal: Record) -> None:
    """Forget the values of the block that is filling."""
    signal.count = signal.sum = signal.square = 0.0


@kernel
def close_block(signal: Record, least_fall: float, least_rise: float, alarms_on: int, now: int) -> float:
    """End the block that is filling, and test it and the one before for a jump of at least these sizes.

    A jump always sets a new level. If `alarms_on` has its direction, it also raises an alarm dated `now`.
    Returns the jump's size, or zero if there was none or it was a recovery.
    """
    mean = signal.sum / signal.count
    noise = max(signal.square / signal.count - mean * mean, 0.0) / signal.count
    clear_block(signal)

    jump = 0.0
    learned_blocks = signal.blocks - _HELD_BLOCKS
    if learned_blocks >= _FEWEST_BLOCKS:
        # A block's own noise counts too: a few wild values do not make a jump.
        margin = _DEVIATIONS * math.sqrt(max(signal.variance, signal.noise, noise, signal.held_noise[1]))
        rose = min(mean, signal.held[1]) - signal.level > max(margin, least_rise)
        fell = signal.level - max(mean, signal.held[1]) > max(margin, least_fall)
        if rose or fell:
            direction = RISES if rose else FALLS
            jump = _jump_to(signal, mean, margin, (alarms_on & direction) != 0, now)
    if learned_blocks >= 0:
        _learn_oldest_held(signal, learned_blocks)

    signal.held[0] = signal.held[1]
    signal.held[1] = mean
    signal.held_noise[0] = signal.held_noise[1]
    signal.held_noise[1] = noise
    signal.blocks += 1
    return jump


@kernel(inline=True)
def learn_jump(signal: Record, size: float) -> None:
    """Widen a signal's limits after a jump, since a stream that has jumped once may well do so by nature.

    The jump counts as one block, and as no more than twice the margin, so that a bug cannot blind the guard.
    """
    twice_the_margin = 2.0 * _DEVIATIONS * math.sqrt(max(signal.variance, signal.noise))
    signal.variance += min(size, twice_the_margin) ** 2 / min(signal.blocks, _VARIANCE_MEMORY)


@kernel(inline=True)
def _jump_to(signal: Record, level: float, margin: float, is_alarming: bool, now: int) -> float:
    size = abs(level - signal.level)
    if signal.away and abs(level - signal.before) <= margin:
        signal.away = 0
        size = 0.0
    elif is_alarming and signal.alarm_at == 0:
        signal.alarm_at = now
        signal.before = signal.level
        signal.after = level
        signal.away = 1
    signal.level = signal.held[0] = signal.held[1] = level
    return float(size)


@kernel(inline=True)
def _learn_oldest_held(signal: Record, learned_blocks: int) -> None:
    """Running means, which become exponential ones once their memory is full."""
    if learned_blocks == 0:
        signal.level = signal.held[0]
        signal.noise = signal.held_noise[0]
        return
    surprise = signal.held[0] - signal.level
    rate = 1.0 / min(learned_blocks, _VARIANCE_MEMORY)
    signal.level += surprise / min(learned_blocks + 1, _LEVEL_MEMORY)
    signal.variance += rate * (surprise * surprise - signal.variance)
    signal.noise += rate * (signal.held_noise[0] - signal.noise)
