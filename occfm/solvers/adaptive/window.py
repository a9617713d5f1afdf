"""The latest examples, kept for linear steps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import Example
from occfm.features.keys import FIRST_GIVEN
from occfm.features.table import UNSEEN, Moves
from occfm.kernels.arrays import Bools, Floats, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, require, require_within
from occfm.storage.state import State

EXAMPLES = 1 << 14
ENTRIES = 1 << 16
"""Together these bound the work of a linear step, whatever the width of the examples."""

OLDEST, NEXT, NEXT_ENTRY = range(3)


_RAREST = 0.005


class Frequent(NamedTuple):
    """The features that are common in some recent examples. Bins are left out."""

    rows: NDArray[np.int32]
    counts: Ints
    numeric: Bools
    """Whether most of its values are not 1."""
    examples: int


class Window(NamedTuple):
    """Two rings. Positions only rise, and are taken modulo a ring's length."""

    starts: Ints
    labels: Floats
    weights: Floats32
    rows: NDArray[np.int32]
    values: Floats32
    positions: Ints

    @property
    def size(self) -> int:
        return int(self.positions[NEXT] - self.positions[OLDEST])

    @property
    def entries(self) -> int:
        return int(self.positions[NEXT_ENTRY] - self.starts[self.positions[OLDEST] % EXAMPLES])

    def filled(self) -> dict[str, NDArray[Any]]:
        """The arrays, without the parts never written."""
        examples, entries = self.positions[NEXT], self.positions[NEXT_ENTRY]
        lengths = (examples, examples, examples, entries, entries, None)
        return {
            name: getattr(self, name)[:length] for name, length in zip(self._fields, lengths, strict=True)
        }

    def ending(self, entries: int) -> "Window":
        """A view of the last examples that hold about this many entries."""
        view = self._replace(positions=self.positions.copy())
        view.keep_latest(self.size * entries // max(self.entries, 1))
        return view

    def frequent(self, examples: int, keys: Keys) -> Frequent:
        """Among the last examples. `keys` has the key of each row of the table."""
        start = self.starts[(self.positions[NEXT] - examples) % EXAMPLES]
        places = np.arange(start, self.positions[NEXT_ENTRY]) & (ENTRIES - 1)
        entries, values = self.rows[places], self.values[places]
        rows, counts = np.unique(entries[entries != UNSEEN], return_counts=True)
        common = (counts >= _RAREST * examples) & (keys[rows] >= FIRST_GIVEN)
        rows, counts, varied = rows[common], counts[common], np.sort(entries[values != 1.0])
        not_ones = np.searchsorted(varied, rows, "right") - np.searchsorted(varied, rows)
        return Frequent(rows, counts, not_ones > 0.5 * counts, examples)

    def take_up(self, state: State, features: int) -> None:
        """Fill an empty window from what `filled` gave, for a table with this many rows."""
        self.positions[:] = array_in(state, "positions", np.int64, (3,))
        require_within("positions", self.positions, 0, 2**62)
        require(0 <= self.size <= EXAMPLES, "the window has more examples than room")
        for name, part in self.filled().items():
            part[:] = array_in(state, name, part.dtype, part.shape)
        require_within("rows", self.filled()["rows"], UNSEEN, features)
        starts = self.starts[np.arange(self.positions[OLDEST], self.positions[NEXT]) % EXAMPLES]
        end = self.positions[NEXT_ENTRY]
        require_within("starts", starts, max(end - ENTRIES, 0), end + 1)
        require((starts[1:] >= starts[:-1]).all(), "the window's examples are out of order")

    def distinct_rows(self) -> tuple[Ints, Ints]:
        """Those in the ring, and how often each is."""
        rows = self.rows[: self.positions[NEXT_ENTRY]]
        return np.unique(rows[rows != UNSEEN].astype(np.int64), return_counts=True)

    def keep_latest(self, count: int) -> None:
        self.positions[OLDEST] = max(self.positions[OLDEST], self.positions[NEXT] - max(count, 1))

    def follow_eviction(self, moves: Moves) -> None:
        rows = self.rows[: self.positions[NEXT_ENTRY]]
        rows[:] = moves.of(rows)


def new_window() -> Window:
    return Window(
        np.zeros(EXAMPLES, np.int64),
        np.zeros(EXAMPLES),
        np.zeros(EXAMPLES, np.float32),
        np.zeros(ENTRIES, np.int32),
        np.zeros(ENTRIES, np.float32),
        np.zeros(3, np.int64),
    )


@kernel(inline=True)
def remember(window: Window, example: Example, size: int, label: float, weight: float) -> None:
    positions, size = window.positions, min(size, ENTRIES)
    start, place = positions[NEXT_ENTRY], positions[NEXT] & (EXAMPLES - 1)
    for at in range(size):
        window.rows[(start + at) & (ENTRIES - 1)] = example.rows[at]
        window.values[(start + at) & (ENTRIES - 1)] = example.values[at]
    window.starts[place], window.labels[place], window.weights[place] = start, label, weight
    positions[NEXT] += 1
    positions[NEXT_ENTRY] += size
    oldest = max(positions[OLDEST], positions[NEXT] - EXAMPLES)
    while window.starts[oldest & (EXAMPLES - 1)] < start + size - ENTRIES:
        oldest += 1
    positions[OLDEST] = oldest


@kernel(inline=True)
def span_of(window: Window, position: int) -> tuple[int, int]:
    """The positions of an example's entries."""
    last = position + 1 == window.positions[NEXT]
    stop = window.positions[NEXT_ENTRY] if last else window.starts[(position + 1) & (EXAMPLES - 1)]
    return window.starts[position & (EXAMPLES - 1)], stop
