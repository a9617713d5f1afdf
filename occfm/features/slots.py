"""A hash table from keys to their places in an array: open addressing with linear probing.

A slot holds zero, or a place plus one, which must be less than the count of slots. The bits that no place
needs hold more of the key's hash, so that a search seldom looks at another key, which would be a cache miss.
"""

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Ints, Keys
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch

Slots = NDArray[np.uint32]

_FETCH_AHEAD = 16


def slots_for(keys: int) -> Slots:
    """Empty ones, of which these keys fill at most half."""
    return np.zeros(1 << (2 * keys - 1).bit_length(), np.uint32)


@kernel(inline=True)
def _hash(key: np.uint64) -> int:
    # Indexed keys are not hashes, so spread them.
    return int((key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))


@kernel(inline=True)
def home_slot(slots: Slots, key: np.uint64) -> int:
    return int(np.int64(_hash(key)) & (len(slots) - 1))


@kernel(inline=True)
def place_in(slots: Slots, slot: int) -> int:
    """Or -1."""
    return int(np.int64(slots[slot]) & (len(slots) - 1)) - 1


@kernel(inline=True)
def put(slots: Slots, slot: int, key: np.uint64, place: int) -> None:
    slots[slot] = np.int64(_hash(key)) & -len(slots) | place + 1


@kernel(inline=True)
def _likely_slot(slots: Slots, key: np.uint64, slot: int) -> int:
    """From this slot on, the first that is empty or may hold the key."""
    while slots[slot] != 0 and np.int64(slots[slot]) ^ np.int64(_hash(key)) >= len(slots):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel(inline=True)
def likely_place(slots: Slots, key: np.uint64) -> int:
    """Found without a look at any key, so nearly always the key's own, or -1."""
    return place_in(slots, _likely_slot(slots, key, home_slot(slots, key)))


@kernel(inline=True)
def slot_of(slots: Slots, keys: Keys, key: np.uint64) -> int:
    """The slot that holds the key, or the empty one where it belongs."""
    slot = _likely_slot(slots, key, home_slot(slots, key))
    while slots[slot] != 0 and keys[place_in(slots, slot)] != key:
        slot = _likely_slot(slots, key, (slot + 1) & (len(slots) - 1))
    return slot


@kernel
def fill_slots(slots: Slots, keys: Keys, start: int, stop: int) -> None:
    for place in range(start, stop):
        prefetch(slots, home_slot(slots, keys[min(place + _FETCH_AHEAD, stop - 1)]), 0)
        put(slots, slot_of(slots, keys, keys[place]), keys[place], place)


@kernel
def move_keys(slots: Slots, keys: Keys, old: Ints, new: Ints) -> None:
    """Point the keys at the `old` places to `new` ones. Those with a negative one leave, and come first."""
    mask = len(slots) - 1
    for at in range(len(old)):
        prefetch(slots, home_slot(slots, keys[old[min(at + _FETCH_AHEAD, len(old) - 1)]]), 0)
        gap = slot_of(slots, keys, keys[old[at]])
        if new[at] >= 0:
            put(slots, gap, keys[old[at]], new[at])
            continue
        slot = (gap + 1) & mask
        # Knuth's algorithm R: later keys of the run close the gap, unless that is before their home.
        while slots[slot]:
            if (slot - home_slot(slots, keys[place_in(slots, slot)])) & mask >= (slot - gap) & mask:
                slots[gap] = slots[slot]
                gap = slot
            slot = (slot + 1) & mask
        slots[gap] = 0
