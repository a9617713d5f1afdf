"""The values that operators have had the model forget, kept as keys so that nothing old brings them back."""

from typing import Self

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Ints, Keys
from occfm.storage.checked import array_in, count_in, require
from occfm.storage.state import State

_ENTRY = np.dtype([("key", "u8"), ("until_ms", "i8"), ("order", "i8")])
_NAMES = ("key", "until_ms", "order")


class Forgotten:
    """Each key has the event time up to which it is forgotten, and the number of the order that named it.

    Every shard gets the same orders in the same sequence, so their numbers mean the same to all.
    """

    def __init__(self) -> None:
        self.orders = 0
        self._entries = np.zeros(0, _ENTRY)
        """By rising key."""
        self._latest_ms = 0

    def add(self, keys: Keys, until_ms: int) -> None:
        """Take one more order."""
        self._latest_ms = max(self._latest_ms, until_ms)
        added = np.zeros(len(keys), _ENTRY)
        added["key"] = keys
        added["until_ms"] = self._latest_ms
        added["order"] = self.orders
        newest_first = np.concatenate([added, self._entries])
        _, firsts = np.unique(newest_first["key"], return_index=True)
        self._entries = newest_first[firsts]
        self.orders += 1

    def keys_since(self, order: int) -> Keys:
        """The keys that a model may still have, if it has carried out only so many orders."""
        keys: Keys = self._entries["key"][self._entries["order"] >= order]
        return keys

    def removed_from(self, rows: Rows, time_ms: Ints) -> Rows:
        """The rows of events with these times, without the features that were forgotten after them."""
        if not len(self._entries) or not len(time_ms) or time_ms.min() > self._latest_ms:
            return rows
        rows = rows.trimmed()
        places = np.searchsorted(self._entries["key"], rows.keys).clip(max=len(self._entries) - 1)
        entries = self._entries[places]
        is_old = time_ms.repeat(np.diff(rows.bounds)) <= entries["until_ms"]
        return _removed(rows, (entries["key"] == rows.keys) & is_old)

    def state(self) -> State:
        return State({"orders": self.orders}, {name: self._entries[name].copy() for name in _NAMES})

    @classmethod
    def restore(cls, state: State) -> Self:
        """Raises `CorruptFile` if the state is unsound. Before format 3 it is empty."""
        forgotten = cls()
        if not state.values:
            return forgotten
        forgotten.orders = count_in(state, "orders")
        entries = np.zeros(len(array_in(state, "key", np.uint64, (None,))), _ENTRY)
        for name in _NAMES:
            entries[name] = array_in(state, name, _ENTRY[name], entries.shape)
        require((entries["key"][1:] > entries["key"][:-1]).all(), "the forgotten keys are out of order")
        forgotten._entries = entries
        forgotten._latest_ms = int(entries["until_ms"].max(initial=0))
        return forgotten


def without_keys(rows: Rows, keys: Keys) -> Rows:
    """The rows with no trace of these features."""
    rows = rows.trimmed()
    return _removed(rows, np.isin(rows.keys, keys))


def _removed(rows: Rows, is_gone: Bools) -> Rows:
    kept = ~is_gone
    kept_before = np.append(0, np.cumsum(kept))
    return Rows(kept_before[rows.bounds], rows.keys[kept], rows.values[kept], rows.tags[kept])
