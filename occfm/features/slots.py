"""A hash table from keys to their places in an array: open addressing with linear probing.

A slot holds a place plus one, or zero.
"""

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Ints, Keys
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch

Slots = NDArray[np.int32]

_FETCH_AHEAD = 16


def slots_for(keys: int) -> Slots:
    """Empty ones, of which these keys fill at most half."""
    return np.zeros(1 << (2 * keys - 1).bit_length(), np.int32)


@kernel
def home_slot(slots: Slots, key: np.uint64) -> np.uint64:
    # Indexed keys are not hashes, so spread them.
    spread = (key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (spread >> np.uint64(32)) & np.uint64(len(slots) - 1)


@kernel
def slot_of(slots: Slots, keys: Keys, key: np.uint64) -> np.uint64:
    """The slot that holds the key, or the empty one where it belongs."""
    slot = home_slot(slots, key)
    while slots[slot] != 0 and keys[np.uint64(slots[slot] - 1)] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@kernel
def fill_slots(slots: Slots, keys: Keys, start: int, stop: int) -> None:
    for place in range(start, stop):
        prefetch(slots, home_slot(slots, keys[min(place + _FETCH_AHEAD, stop - 1)]), 0)
        slots[slot_of(slots, keys, keys[place])] = place + 1


@kernel
def move_keys(slots: Slots, keys: Keys, old: Ints, new: Ints) -> None:
    """Point the keys at the `old` places to `new` ones. Those with a negative one leave, and come first."""
    mask = len(slots) - 1
    for at in range(len(old)):
        prefetch(slots, home_slot(slots, keys[old[min(at + _FETCH_AHEAD, len(old) - 1)]]), 0)
        gap = np.int64(slot_of(slots, keys, keys[old[at]]))
        slot = (gap + 1) & mask
        # Knuth's algorithm R: later keys of the run close the gap, unless that is before their home.
        while new[at] < 0 and slots[slot]:
            home = np.int64(home_slot(slots, keys[slots[slot] - 1]))
            if (slot - home) & mask >= (slot - gap) & mask:
                slots[gap] = slots[slot]
                gap = slot
            slot = (slot + 1) & mask
        slots[gap] = new[at] + 1
