"""One version of a model in the form of `snapshots.py`. It never changes, so threads share it with no lock.

Versions share the memory of their rows. A delta writes to rows that no version in use can reach, and gives
the new version a hash table of its own.
"""

import math
import weakref
from collections import deque
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import example_for
from occfm.features.keys import HISTORY_KEY
from occfm.features.rows import Rows, rows_of
from occfm.features.scaling import SCALE
from occfm.features.slots import Slots, place_in, put, slot_of
from occfm.features.table import LIMIT, UNSEEN, Index, row_of
from occfm.features.tags import UNKNOWN
from occfm.kernels.arrays import CACHE_LINE, Bytes, Floats, Floats32, Ints, Keys, Record, aligned_zeros
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES
from occfm.scoring.compact_kernels import MOST_BINS, NOT_APART, Weights, history_of, open_row, score_rows
from occfm.scoring.packing import MEMBERS, PackedAtoms, bits_in, unpack, words_for
from occfm.scoring.published_history import PublishedHistory, history_after, no_history
from occfm.scoring.snapshots import FIRST_ATOM, has_scale
from occfm.solvers.adaptive.bins import MOST_BINNED, SIXTEENTHS
from occfm.solvers.adaptive.history.signals import (
    new_signals,
)
from occfm.solvers.adaptive.uncertainty import FieldVariances, score_variances
from occfm.solvers.learner import Factors
from occfm.storage.checked import array_in, count_in, require, value_in
from occfm.storage.state import State

NO_CONTEXT = rows_of([[]])
"""One row with no features."""

_EDGES = np.dtype(
    [("has_edges", "i8", (MOST_BINNED,)), ("edges", "f4", (MOST_BINNED, SIXTEENTHS - 1)), ("in_use", "i8")]
)
_FLOATS_IN_A_LINE = CACHE_LINE // 4
_PRIOR_IN_FORMAT_2 = 0.01


class _Pool:
    """The rows that successive versions share. Only the thread that applies deltas calls it."""

    def __init__(self, used: int, spare: int, width: int) -> None:
        self.keys = np.zeros(used + spare, np.uint64)
        self.scales = np.zeros(used + spare, SCALE)
        self.curvatures = np.zeros(used + spare, np.float32)
        self.rows = aligned_zeros((used + spare, width + -width % _FLOATS_IN_A_LINE), np.float32)
        self._free = np.arange(used, used + spare)
        self._retired: deque[tuple[weakref.ref[Any], Ints]] = deque()

    def retire(self, rows: Ints, last_reader: object) -> None:
        """Free these rows once that version, and all before it, are out of use."""
        self._retired.append((weakref.ref(last_reader), rows))

    def take(self, count: int) -> Ints | None:
        """This many free rows, or None if there are too few."""
        # Used rows go first, so that the pages of the spare ones stay untouched.
        while self._retired and self._retired[0][0]() is None:
            self._free = np.append(self._retired.popleft()[1], self._free)
        if count > len(self._free):
            return None
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def copy(self, chosen: Ints, factors: Floats32, spare: int) -> "_Pool":
        """A pool that begins with the chosen rows, multiplied by `factors`, which may also widen them."""
        pool = _Pool(len(chosen), spare, len(factors))
        pool.keys[: len(chosen)] = self.keys[chosen]
        pool.curvatures[: len(chosen)] = self.curvatures[chosen]
        numeric = np.flatnonzero(has_scale(pool.keys))
        pool.scales[numeric] = self.scales[chosen[numeric]]
        _multiply(self.rows, chosen, factors, pool.rows)
        return pool

    def write(self, places: Ints, state: State) -> None:
        """Put the rows of a snapshot or a delta in these places."""
        given = state.arrays
        self.keys[places] = given["keys"]
        self.scales[places[has_scale(given["keys"])]] = given["scales"].view(SCALE)
        self.curvatures[places] = given["curvatures"]
        atoms = PackedAtoms(*(given[name] for name in PackedAtoms._fields))
        width = len(given["factors"])
        _fill(self.rows, width, places, given["weights"], given["has_atoms"].view(np.uint8), atoms)


class CompactModel:
    """Scores rows by one version. Make one with `of`, and each later one with `after`.

    Both check what they are given first, and raise `CorruptFile` if it is unsound.
    """

    def __init__(self, state: State, pool: _Pool, slots: Slots, history: PublishedHistory) -> None:
        arrays = state.arrays
        self._pool = pool
        self._width = len(arrays["factors"])
        counters = np.zeros(LIMIT + 1, np.int64)
        counters[LIMIT] = state.values["max_features"]
        self._index = Index(slots, pool.keys, np.zeros(0, np.int64), pool.scales, counters)
        self._of_sums = _padded(arrays["of_sums"])
        self._of_pairs = _padded(arrays["of_pairs"])
        unit = float(np.abs(self._of_sums).max(initial=1.0))
        row_shape = pool.rows.shape[1] // _FLOATS_IN_A_LINE, 2, LANES
        self._weights = Weights(
            rows=pool.rows.reshape(len(pool.rows), *row_shape),
            bias=state.values["bias"],
            lowest=0.0 if state.values["has_floor"] else -math.inf,
            unit=unit,
            of_sums=(self._of_sums / unit).astype(np.float32).reshape(row_shape),
            of_pairs=(self._of_pairs / unit).astype(np.float32).reshape(row_shape),
            squares=np.append(0.0, arrays["squares"]),
            square_slots=self._numbered(arrays["squared"]),
            bins=_bins_with(arrays["edges"]),
            bin_slots=self._numbered(arrays["binned"]),
            history=history,
        )
        self._fields = FieldVariances(arrays["field_ids"], arrays["field_priors"], state.values["unit"])

    @classmethod
    def of(cls, snapshot: State) -> Self:
        """The version that a snapshot holds."""
        history = _history_in(snapshot, no_history())
        snapshot = _checked(snapshot)
        count = len(snapshot.arrays["keys"])
        pool = _Pool(used=count, spare=count // 2, width=len(snapshot.arrays["factors"]))
        places = np.arange(count)
        pool.write(places, snapshot)
        return cls(snapshot, pool, _slots_for(pool.keys, places, count), history)

    def after(self, delta: State) -> Self:
        """The next version. Call it on the newest only."""
        history = _history_in(delta, self._weights.history)
        delta = _checked(delta)
        require(len(delta.arrays["factors"]) >= self._width, "its rows are narrower than those before")
        pool, slots, places = self._room_for(delta)
        pool.write(places, delta)
        replaced = np.empty(len(places), np.int64)
        _point(slots, pool.keys, places, replaced)
        pool.retire(replaced[replaced != UNSEEN], self)
        return type(self)(delta, pool, slots, history)

    def score(self, rows: Rows, context: Rows) -> tuple[Floats, int] | None:
        """Each row's score with the one row of `context`, and how many features were unknown in all.

        None if the two cannot be scored apart: they share a feature, or may be too many for the table.
        """
        scores = np.empty(rows.size)
        unknown = score_rows(self._weights, self._index, rows, context, scores)
        return None if unknown == NOT_APART else (scores, unknown)

    def predict(self, rows: Rows) -> Floats:
        """Each row's score, with no context."""
        scored = self.score(rows, NO_CONTEXT)
        assert scored is not None
        return scored[0]

    def variances(self, rows: Rows) -> Floats:
        """The variance of each row's score, from the weights of its own features."""
        return score_variances(self._fields, self._index, self._pool.curvatures, rows)

    def scale(self, row: Rows) -> Rows:
        """One row as the model sees it."""
        example = example_for(row, MOST_BINS + 1)
        size = open_row(self._weights, self._index, row, 0, example)
        history = history_of(self._weights.history, row, new_signals())
        example.keys[size], example.values[size], example.tags[size] = HISTORY_KEY, history, UNKNOWN
        size += history != 0.0
        values = example.values[:size].astype(np.float32)
        return Rows(np.array([0, size]), example.keys[:size], values, example.tags[:size])

    def has_feature(self, key: int) -> bool:
        """Whether the model knows the feature with this key."""
        return bool(self._rows_of(np.array([key], np.uint64))[0] != UNSEEN)

    def factors(self, among: Keys) -> Factors:
        """The model's matrix for these keys, in their order."""
        weights = self._weights
        places = self._rows_of(among)
        known = places != UNSEEN
        rows = np.zeros((len(among), len(self._of_sums)))
        squares = np.zeros(len(among))
        rows[known] = self._pool.rows[places[known]]
        squares[known] = weights.squares[weights.square_slots[places[known]]]
        u = rows * np.sqrt(np.abs(self._of_pairs))
        signs = np.sign(self._of_pairs)
        w = rows @ self._of_sums + weights.history.weight * (among == HISTORY_KEY)
        return Factors(among, weights.bias, w, u, signs, 2 * squares - u**2 @ signs)

    def _room_for(self, delta: State) -> tuple[_Pool, Slots, Ints]:
        """The next version's pool, its hash table less what the delta evicts, and places for its rows."""
        keys, factors = delta.arrays["keys"], delta.arrays["factors"]
        evicted = self._rows_of(delta.arrays["evicted"])
        evicted = evicted[evicted != UNSEEN]
        added = np.count_nonzero(self._rows_of(keys) == UNSEEN)
        needed = int(np.count_nonzero(self._index.slots) + added) - len(evicted)
        keeps_rows = len(factors) == self._width and (factors == 1).all()
        places = self._pool.take(len(keys)) if keeps_rows else None
        if places is None:
            kept = self._rows_but(evicted)
            pool = self._pool.copy(kept, factors, spare=len(kept) // 2 + 3 * len(keys))
            places = pool.take(len(keys))
            assert places is not None
            return pool, _slots_for(pool.keys, np.arange(len(kept)), needed), places
        if not len(evicted) and 2 * needed <= len(self._index.slots):
            return self._pool, self._index.slots.copy(), places
        slots = _slots_for(self._pool.keys, self._rows_but(evicted), needed)
        self._pool.retire(evicted, self)
        return self._pool, slots, places

    def _rows_of(self, keys: Keys) -> Ints:
        rows = np.empty(len(keys), np.int64)
        _find(self._index, keys, rows)
        return rows

    def _rows_but(self, lost: Ints) -> Ints:
        kept = np.zeros(1 + len(self._pool.keys), bool)
        # A slot's low bits hold one more than its row, or zero if it is empty.
        kept[self._index.slots & (len(self._index.slots) - 1)] = True
        kept[lost + 1] = False
        return np.flatnonzero(kept[1:])

    def _numbered(self, keys: Keys) -> Bytes:
        """For each row, one more than its key's place among these, or zero."""
        numbers = np.full(len(self._pool.keys), 0, np.uint8)
        rows = self._rows_of(keys)
        numbers[rows[rows != UNSEEN]] = 1 + np.flatnonzero(rows != UNSEEN)
        return numbers


def _history_in(state: State, before: PublishedHistory) -> PublishedHistory:
    return history_after(before, state.part("history")) if state.version >= 3 else before


def _upgraded(state: State) -> State:
    """Format 2 has no floor, and does not say how sure it is of any weight."""
    if state.version >= 3:
        return state
    count = len(array_in(state, "keys", np.uint64, (None,)))
    added: dict[str, NDArray[Any]] = {
        "curvatures": np.zeros(count, np.float32),
        "field_ids": np.zeros(1, np.int64),
        "field_priors": np.array([_PRIOR_IN_FORMAT_2]),
    }
    return State(state.values | {"has_floor": False, "unit": 1.0}, state.arrays | added)


def _checked(state: State) -> State:
    """The snapshot or delta, once every array has the type and shape that the kernels rely on."""
    state = _upgraded(state)
    keys = array_in(state, "keys", np.uint64, (None,))
    fields = len(array_in(state, "field_ids", np.int64, (None,)))
    require(fields > 0, "it has no prior for its fields")
    width = len(array_in(state, "factors", "f4", (None,)))
    squared = len(array_in(state, "squared", np.uint64, (None,)))
    binned = len(array_in(state, "binned", np.uint64, (None,)))
    with_atoms = int(np.count_nonzero(array_in(state, "has_atoms", bool, (len(keys),))))
    require(width >= FIRST_ATOM and (width - FIRST_ATOM) % MEMBERS == 0, "its rows have no possible width")
    finest = array_in(state, "finest", np.int16, (with_atoms,))
    bits = bits_in(finest, array_in(state, "exponents", np.int8, (with_atoms, MEMBERS)), width - FIRST_ATOM)
    require(squared < 256 and binned <= MOST_BINNED, "it has too many squares or bins")
    layout: dict[str, tuple[str, tuple[int | None, ...]]] = {
        "weights": ("f4", (len(keys), FIRST_ATOM)),
        "curvatures": ("f4", (len(keys),)),
        "field_ids": ("i8", (fields,)),
        "field_priors": ("f8", (fields,)),
        "has_atoms": ("?", (len(keys),)),
        "words": ("u4", (words_for(bits),)),
        "scales": ("f8", (int(has_scale(keys).sum()) * SCALE.itemsize // 8,)),
        "evicted": ("u8", (None,)),
        "of_sums": ("f8", (width,)),
        "of_pairs": ("f8", (width,)),
        "squares": ("f8", (squared,)),
        "edges": ("f4", (binned, SIXTEENTHS - 1)),
    }
    values = {
        "bias": value_in(state, "bias", float),
        "has_floor": value_in(state, "has_floor", bool),
        "unit": value_in(state, "unit", float),
        "max_features": count_in(state, "max_features"),
    }
    return State(values, state.arrays | {name: array_in(state, name, *kind) for name, kind in layout.items()})


def _bins_with(edges: Floats32) -> Record:
    bins = np.zeros(1, _EDGES)[0]
    bins["in_use"] = len(edges)
    bins["has_edges"] = 1
    bins["edges"][: len(edges)] = edges
    return bins


def _padded(row: NDArray[Any]) -> NDArray[Any]:
    return np.pad(row, (0, -len(row) % _FLOATS_IN_A_LINE))


def _slots_for(keys: Keys, rows: Ints, needed: int) -> Slots:
    """A hash table of these rows, with room for `needed`. A slot must be able to name any row of the pool."""
    slots = np.zeros(2 << max(needed, len(rows), len(keys) // 2).bit_length(), np.uint32)
    _point(slots, keys, rows, np.empty(len(rows), np.int64))
    return slots


@kernel
def _point(slots: Slots, keys: Keys, rows: Ints, replaced: Ints) -> None:
    """Make each of these rows the one that its key finds."""
    for at in range(len(rows)):
        slot = slot_of(slots, keys, keys[rows[at]])
        replaced[at] = place_in(slots, slot)
        put(slots, slot, keys[rows[at]], rows[at])


@kernel
def _find(index: Index, keys: Keys, rows: Ints) -> None:
    for at in range(len(keys)):
        rows[at] = row_of(index, keys[at])


@kernel
def _fill(
    rows: Floats32, width: int, places: Ints, weights: Floats32, has_atoms: Bytes, atoms: PackedAtoms
) -> None:
    """Write each feature's weights (features, FIRST_ATOM), and its atoms or else zeros, to its place."""
    taken = bit = 0
    for at in range(len(places)):
        row = rows[places[at]]
        rest = row[FIRST_ATOM:width]
        for column in range(FIRST_ATOM):
            row[column] = weights[at, column]
        if has_atoms[at]:
            bit = unpack(atoms, taken, bit, rest)
            taken += 1
        else:
            for column in range(len(rest)):
                rest[column] = 0.0


@kernel
def _multiply(rows: Floats32, chosen: Ints, factors: Floats32, products: Floats32) -> None:
    for at in range(len(chosen)):
        row, product = rows[chosen[at]], products[at]
        for column in range(min(len(row), len(factors))):
            product[column] = row[column] * factors[column]
