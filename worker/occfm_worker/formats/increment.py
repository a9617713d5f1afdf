"""An increment: a state, stored as what has changed in it since an earlier one.

Every array is taken as bytes, and cut into blocks. A block has changed if its digest has, so the earlier
state need not stay in memory, and nothing here knows what an array means. For each array, an increment has:

    <name>/numbers   which blocks have changed, among those that both states have in full
    <name>/blocks    those blocks
    <name>/rest      all that follows the blocks that both have
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, require, require_within, value_in
from occfm.storage.state import State

BLOCK_BYTES = 128
"""About a feature's row. Smaller blocks would save little more, and there would be more digests to hold."""

_BLOCK_WORDS = BLOCK_BYTES // 8
_PLACE_STEP, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_NO_DIGESTS = np.zeros(0, np.uint64)

Digests = Mapping[str, Keys]
"""For each array of a state, a 64-bit hash of each full block."""


def digests_of(state: State) -> Digests:
    """What a later state is compared with. They take a sixteenth of the state's size."""
    return {name: _digests(array) for name, array in state.arrays.items()}


class Changes:
    """Where a state differs from an earlier one, given the digests of both."""

    def __init__(self, state: State, digests: Digests, earlier: Digests) -> None:
        self._state = state
        self._common: dict[str, int] = {}
        """For each array, how many blocks both states have."""
        self._changed: dict[str, Ints] = {}
        for name, now in digests.items():
            before = earlier.get(name, _NO_DIGESTS)
            common = self._common[name] = min(len(now), len(before))
            self._changed[name] = np.flatnonzero(now[:common] != before[:common])

    @property
    def bytes(self) -> int:
        """About the size of the increment."""
        unchanged_blocks = sum(self._common.values()) - sum(map(len, self._changed.values()))
        return sum(array.nbytes for array in self._state.arrays.values()) - unchanged_blocks * BLOCK_BYTES

    def increment(self) -> State:
        """The form to store. Its arrays keep their types, so that writing it still finds any NaN."""
        layout = {}
        arrays: dict[str, NDArray[Any]] = {}
        for name, array in self._state.arrays.items():
            flat = _flat(array)
            block_items = BLOCK_BYTES // flat.itemsize
            common, rest = np.split(flat, [self._common[name] * block_items])
            layout[name] = {"shape": array.shape, "common": self._common[name], "checksum": _checksum(flat)}
            arrays[f"{name}/numbers"] = self._changed[name].astype(np.uint32)
            arrays[f"{name}/blocks"] = common.reshape(-1, block_items)[self._changed[name]]
            arrays[f"{name}/rest"] = rest
        return State({"values": self._state.values, "layout": layout}, arrays, self._state.version)


def with_increments(whole: State, earlier: Iterable[State], last: State) -> State:
    """The state of the `last` increment, which follows a whole state and the `earlier` increments, in order.

    It takes over the arrays of `whole`. Raises `CorruptFile` unless the result is the state that was saved.
    """
    layout = value_in(last, "layout", dict)
    arrays = {}
    for name, facts in layout.items():
        dtype = last.arrays[f"{name}/rest"].dtype
        arrays[name] = _resized(whole.arrays.pop(name, None), facts["shape"], dtype)
    for increment in earlier:
        _apply(increment, arrays)
    _apply(last, arrays)
    for name, array in arrays.items():
        require(_checksum(array) == layout[name]["checksum"], f"the array {name!r} fails its checksum")
    return State(last.values["values"], arrays, last.version)


def _apply(increment: State, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The arrays have their final sizes, and whatever lies beyond those is left out."""
    for name, facts in value_in(increment, "layout", dict).items():
        if name not in arrays:
            continue
        target = _bytes_of(arrays[name])
        full_blocks, spare_bytes = divmod(len(target), BLOCK_BYTES)
        numbers = array_in(increment, f"{name}/numbers", np.uint32, (None,))
        require_within("numbers", numbers, 0, facts["common"])
        fitting = int(np.searchsorted(numbers, full_blocks))
        blocks = _bytes_of(increment.arrays[f"{name}/blocks"]).reshape(-1, BLOCK_BYTES)
        target[: len(target) - spare_bytes].reshape(-1, BLOCK_BYTES)[numbers[:fitting]] = blocks[:fitting]

        target_rest = target[facts["common"] * BLOCK_BYTES :]
        rest = _bytes_of(increment.arrays[f"{name}/rest"])[: len(target_rest)]
        target_rest[: len(rest)] = rest


def _resized(array: NDArray[Any] | None, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array of this shape and type that begins with the bytes of another, which it may be a view of."""
    held = np.zeros(0, np.uint8) if array is None else _bytes_of(array)
    if len(held) == math.prod(shape) * dtype.itemsize:
        return held.view(dtype).reshape(shape)
    resized = np.zeros(shape, dtype)
    size = min(len(held), resized.nbytes)
    _bytes_of(resized)[:size] = held[:size]
    return resized


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(array).reshape(-1)


def _bytes_of(array: NDArray[Any]) -> Bytes:
    return _flat(array).view(np.uint8)


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(_bytes_of(array).data)


def _digests(array: NDArray[Any]) -> Keys:
    data = _bytes_of(array)
    digests = np.empty(len(data) // BLOCK_BYTES, np.uint64)
    words = data[: len(digests) * BLOCK_BYTES].view(np.uint64)
    # numba would compile the kernel again for an array that is read-only or not aligned.
    _hash_blocks(np.require(words, requirements=["ALIGNED", "WRITEABLE"]), digests)
    return digests


@kernel
def _hash_blocks(words: Keys, digests: Keys) -> None:
    """Each word is mixed with its place by SplitMix64's invertible finalizer, and the results are added."""
    for block in range(len(digests)):
        block_words = words[block * _BLOCK_WORDS :]
        total = np.uint64(0)
        for place in range(_BLOCK_WORDS):
            mixed = block_words[place] + np.uint64(place) * np.uint64(_PLACE_STEP)
            mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(_FIRST_FACTOR)
            mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(_SECOND_FACTOR)
            total += mixed ^ mixed >> np.uint64(31)
        digests[block] = total
