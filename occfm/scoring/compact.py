"""One version of a model in the form of `changes.py`. It never changes, so threads share it with no lock.

Versions share the memory of their rows. A change writes to rows that no version in use can reach, and gives
the new version a hash table of its own.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import Example, count_bins, example_for, gather
from occfm.features.rows import Rows
from occfm.features.scaling import SCALE
from occfm.features.table import LIMIT, UNSEEN, Index, row_of, slot_of
from occfm.kernels.arrays import CACHE_LINE, Bytes, Floats, Floats32, Ints, Keys, Record
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch
from occfm.scoring.changes import has_scale
from occfm.scoring.reading import NO_CONTEXT
from occfm.solvers.adaptive.bins import BINS_OF_A_NUMBER, MOST_BINNED, SIXTEENTHS, add_bins
from occfm.solvers.learner import Factors
from occfm.solvers.look_ahead import fetch_likely_row, fetch_slots
from occfm.storage.checked import array_in, count_in, require, value_in
from occfm.storage.state import State

_EDGES = np.dtype(
    [("has_edges", "i8", (MOST_BINNED,)), ("edges", "f4", (MOST_BINNED, SIXTEENTHS - 1)), ("in_use", "i8")]
)
_MOST_BINS = BINS_OF_A_NUMBER * MOST_BINNED
_SUMS, _SQUARES = range(2)
_MEETS_CONTEXT = -1


class _Weights(NamedTuple):
    """`bins` and `bin_slots` are what `add_bins` needs of the solver's model."""

    rows: Floats32
    bias: float
    of_sums: Floats
    of_pairs: Floats
    squares: Floats
    square_slots: Bytes
    """For each row, its z's place in `squares`, whose first is zero."""
    bins: Record
    bin_slots: Bytes


class _Pool:
    """The rows of a line of versions. Only the thread that applies changes calls it."""

    def __init__(self, keys: Keys, scales: NDArray[np.void], rows: Floats32, used: int) -> None:
        self.keys, self.scales, self.rows = keys, scales, rows
        self._free = np.arange(used, len(keys))
        self._retired: deque[tuple[weakref.ref[Any], Ints]] = deque()

    def retire(self, rows: Ints, last_reader: object) -> None:
        """They are free once that version, and all before it, are out of use."""
        self._retired.append((weakref.ref(last_reader), rows))

    def take(self, count: int) -> Ints | None:
        # Used rows go first, so that the pages of the spare ones stay untouched.
        while self._retired and self._retired[0][0]() is None:
            self._free = np.append(self._retired.popleft()[1], self._free)
        if count > len(self._free):
            return None
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def copy(self, chosen: Ints, factors: Floats32, spare: int) -> "_Pool":
        """The chosen rows come first in it, multiplied by `factors`, which may also widen them."""
        size = len(chosen) + spare
        keys, scales = np.zeros(size, np.uint64), np.zeros(size, SCALE)
        rows = np.zeros((size, len(factors)), np.float32)
        keys[: len(chosen)] = self.keys[chosen]
        numeric = np.flatnonzero(has_scale(keys))
        scales[numeric] = self.scales[chosen[numeric]]
        _multiply(self.rows, chosen, factors, rows)
        return _Pool(keys, scales, rows, len(chosen))


class CompactModel:
    """Whatever it is made from is checked first, and raises `CorruptFile` if unsound."""

    def __init__(self, state: State, pool: _Pool, slots: NDArray[np.int32]) -> None:
        self._pool = pool
        counters, given = np.zeros(LIMIT + 1, np.int64), state.arrays
        counters[LIMIT] = self._limit = state.values["max_features"]
        self._index = Index(slots, pool.keys, np.zeros(0, np.int64), pool.scales, counters)
        bins, binned = np.zeros(1, _EDGES)[0], len(given["binned"])
        bins["in_use"], bins["has_edges"], bins["edges"][:binned] = binned, 1, given["edges"]
        self._weights = _Weights(
            pool.rows,
            state.values["bias"],
            given["of_sums"],
            given["of_pairs"],
            np.append(0.0, given["squares"]),
            self._numbered(given["squared"]),
            bins,
            self._numbered(given["binned"]),
        )

    @classmethod
    def of(cls, whole: State) -> Self:
        whole = _checked(whole)
        keys = whole.arrays["keys"]
        scales = np.zeros(len(keys), SCALE)
        scales[has_scale(keys)] = whole.arrays["scales"].view(SCALE)
        pool = _Pool(keys, scales, whole.arrays["rows"], len(keys))
        return cls(whole, pool, _slots_for(keys, np.arange(len(keys)), len(keys)))

    def after(self, change: State) -> Self:
        """The next version. Call it on the newest only."""
        change = _checked(change)
        keys, factors, evicted = (change.arrays[name] for name in ("keys", "factors", "evicted"))
        pool, slots = self._pool, self._index.slots
        require(len(factors) >= pool.rows.shape[1], "its rows are narrower than those before")
        lost = self._rows_of(evicted)
        lost = lost[lost != UNSEEN]
        needed = int(np.count_nonzero(slots) + np.count_nonzero(self._rows_of(keys) == UNSEEN)) - len(lost)
        keeps_rows = len(factors) == pool.rows.shape[1] and (factors == 1).all()
        places = pool.take(len(keys)) if keeps_rows else None
        if places is None:
            kept = self._rows_but(lost)
            pool = pool.copy(kept, factors, spare=len(kept) // 2 + 3 * len(keys))
            slots, places = _slots_for(pool.keys, np.arange(len(kept)), needed), pool.take(len(keys))
            assert places is not None
        elif len(lost) or 2 * needed > len(slots):
            slots = _slots_for(pool.keys, self._rows_but(lost), needed)
            pool.retire(lost, self)
        else:
            slots = slots.copy()
        pool.keys[places], pool.rows[places] = keys, change.arrays["rows"]
        pool.scales[places[has_scale(keys)]] = change.arrays["scales"].view(SCALE)
        replaced = np.empty(len(keys), np.int64)
        _point(slots, pool.keys, places, replaced)
        pool.retire(replaced[replaced != UNSEEN], self)
        return type(self)(change, pool, slots)

    def score(self, rows: Rows, context: Rows) -> tuple[Floats, int] | None:
        """Each row's score with the one row of `context`, and how many features were unknown in all.

        None if the two cannot be scored apart: they share a feature, or may be too many for the table.
        """
        example, shared = example_for(rows, _MOST_BINS), example_for(context, _MOST_BINS)
        if len(context.keys) and len(example.keys) + len(shared.keys) > self._limit:
            return None
        scores, sums = np.empty(rows.size), np.empty((2, 2, self._pool.rows.shape[1]), np.float32)
        unknown = _score_all(self._weights, self._index, rows, context, example, shared, sums, scores)
        return None if unknown == _MEETS_CONTEXT else (scores, unknown)

    def predict(self, rows: Rows) -> Floats:
        scored = self.score(rows, NO_CONTEXT)
        assert scored is not None
        return scored[0]

    def scale(self, row: Rows) -> Rows:
        """One row as the model sees it."""
        example = example_for(row, _MOST_BINS)
        size = _open(self._weights, self._index, row, 0, example)
        return Rows(np.array([0, size]), example.keys[:size], example.values[:size].astype(np.float32))

    def factors(self, among: Keys) -> Factors:
        weights, places = self._weights, self._rows_of(among)
        known = places != UNSEEN
        rows, squares = np.zeros((len(among), len(weights.of_sums))), np.zeros(len(among))
        rows[known] = weights.rows[places[known]]
        squares[known] = weights.squares[weights.square_slots[places[known]]]
        u, signs = rows * np.sqrt(np.abs(weights.of_pairs)), np.sign(weights.of_pairs)
        return Factors(among, weights.bias, rows @ weights.of_sums, u, signs, 2 * squares - u**2 @ signs)

    def _rows_of(self, keys: Keys) -> Ints:
        rows = np.empty(len(keys), np.int64)
        _find(self._index, keys, rows)
        return rows

    def _rows_but(self, lost: Ints) -> Ints:
        kept = np.zeros(1 + len(self._pool.keys), bool)
        kept[self._index.slots], kept[lost + 1] = True, False
        return np.flatnonzero(kept[1:])

    def _numbered(self, keys: Keys) -> Bytes:
        """For each row, one more than its key's place among these, or zero."""
        numbers, rows = np.full(len(self._pool.keys), 0, np.uint8), self._rows_of(keys)
        numbers[rows[rows != UNSEEN]] = 1 + np.flatnonzero(rows != UNSEEN)
        return numbers


def _checked(state: State) -> State:
    keys, width = array_in(state, "keys", np.uint64, (None,)), len(array_in(state, "factors", "f4", (None,)))
    squared, binned = (len(array_in(state, name, np.uint64, (None,))) for name in ("squared", "binned"))
    require(squared < 256 and binned <= MOST_BINNED, "it has too many squares or bins")
    layout: dict[str, tuple[str, tuple[int | None, ...]]] = {
        "rows": ("f4", (len(keys), width)),
        "scales": ("f8", (int(has_scale(keys).sum()) * SCALE.itemsize // 8,)),
        "evicted": ("u8", (None,)),
        "of_sums": ("f8", (width,)),
        "of_pairs": ("f8", (width,)),
        "squares": ("f8", (squared,)),
        "edges": ("f4", (binned, SIXTEENTHS - 1)),
    }
    values = {"bias": value_in(state, "bias", float), "max_features": count_in(state, "max_features")}
    return State(values, state.arrays | {name: array_in(state, name, *kind) for name, kind in layout.items()})


def _slots_for(keys: Keys, rows: Ints, needed: int) -> NDArray[np.int32]:
    slots = np.zeros(2 << max(needed, len(rows)).bit_length(), np.int32)
    _point(slots, keys, rows, np.empty(len(rows), np.int64))
    return slots


@kernel
def _point(slots: NDArray[np.int32], keys: Keys, rows: Ints, replaced: Ints) -> None:
    """Make each of these rows the one that its key finds."""
    for at in range(len(rows)):
        slot = slot_of(slots, keys, keys[rows[at]])
        replaced[at], slots[slot] = slots[slot] - 1, rows[at] + 1


@kernel
def _find(index: Index, keys: Keys, rows: Ints) -> None:
    for at in range(len(keys)):
        rows[at] = row_of(index, keys[at])


@kernel
def _multiply(rows: Floats32, chosen: Ints, factors: Floats32, products: Floats32) -> None:
    for at in range(len(chosen)):
        row, product = rows[chosen[at]], products[at]
        for column in range(len(row)):
            product[column] = row[column] * factors[column]


@kernel
def _score_all(
    weights: _Weights,
    index: Index,
    rows: Rows,
    context: Rows,
    example: Example,
    shared: Example,
    sums: Floats32,
    scores: Floats,
) -> int:
    """`sums` is scratch space of shape (2, 2, width). Returns the unknown features, or `_MEETS_CONTEXT`."""
    of_context, of_both = sums[0], sums[1]
    for column in range(sums.shape[2]):
        of_context[_SUMS, column] = of_context[_SQUARES, column] = 0.0
    _open(weights, index, context, 0, shared)
    shared_part, unknown = _add_features(weights, shared, of_context)
    unknown *= len(scores)
    for row in range(len(scores)):
        if row + 2 < len(scores):
            _look_ahead(weights, index, rows, row)
        _open(weights, index, rows, row, example)
        if _have_a_key_in_common(example, shared):
            return _MEETS_CONTEXT
        for column in range(sums.shape[2]):
            of_both[_SUMS, column] = of_context[_SUMS, column]
            of_both[_SQUARES, column] = of_context[_SQUARES, column]
        own_part, missing = _add_features(weights, example, of_both)
        scores[row] = weights.bias + shared_part + own_part + _total(weights, of_both)
        unknown += missing
    return unknown


@kernel
def _open(weights: Any, index: Index, rows: Rows, row: int, example: Example) -> int:
    return add_bins(weights, index, example, gather(index, rows, row, example, False))


@kernel(inline=True)
def _add_features(weights: _Weights, example: Example, sums: Floats32) -> tuple[float, int]:
    """Add to s and q. Returns Σ z_i x_i², and how many of the record's own features are unknown."""
    squares, unknown, bins = 0.0, 0, count_bins(example)
    for at in range(example.size[0]):
        if example.rows[at] == UNSEEN:
            unknown += at >= bins
            continue
        row, x = weights.rows[example.rows[at]], np.float32(example.values[at])
        squares += weights.squares[weights.square_slots[example.rows[at]]] * x * x
        for column in range(len(row)):
            term = x * row[column]
            sums[_SUMS, column] += term
            sums[_SQUARES, column] += term * term
    return squares, unknown


@kernel(internal=True, reorder_sums=True)
def _total(weights: _Weights, sums: Floats32) -> float:
    total = 0.0
    for column in range(sums.shape[1]):
        s = np.float64(sums[_SUMS, column])
        total += weights.of_sums[column] * s + 0.5 * weights.of_pairs[column] * (
            s * s - sums[_SQUARES, column]
        )
    return total


@kernel(inline=True)
def _have_a_key_in_common(first: Example, second: Example) -> bool:
    """Both are in key order."""
    at, other = count_bins(first), count_bins(second)
    while at < first.size[0] and other < second.size[0]:
        if first.keys[at] == second.keys[other]:
            return True
        is_behind = first.keys[at] < second.keys[other]
        at, other = at + is_behind, other + 1 - is_behind
    return False


@kernel(inline=True)
def _look_ahead(weights: _Weights, index: Index, rows: Rows, row: int) -> None:
    fetch_slots(index, rows, row + 2)
    for at in range(rows.bounds[row + 1], rows.bounds[row + 2]):
        likely = fetch_likely_row(index, rows.keys[at])
        if likely >= 0:
            prefetch(weights.square_slots, likely, 0)
            for line in range(weights.rows.strides[0] // CACHE_LINE + 2):
                prefetch(weights.rows, likely, line)
