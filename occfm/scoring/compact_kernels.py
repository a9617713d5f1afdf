"""The kernels that score a request by a `CompactModel`, with the formula of `snapshots.py`."""

from typing import Any, NamedTuple

import numpy as np

from occfm.features.example import Example, count_bins, gather
from occfm.features.keys import FIRST_GIVEN
from occfm.features.rows import Rows
from occfm.features.table import LIMIT, UNSEEN, Index
from occfm.kernels.arrays import CACHE_LINE, Bytes, Floats, Floats32, Keys, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, Lanes, load, splat, store
from occfm.kernels.prefetch import prefetch
from occfm.scoring.published_history import PublishedHistory
from occfm.solvers.adaptive.bins import BINS_OF_A_NUMBER, MOST_BINNED, add_bins
from occfm.solvers.adaptive.history.signals import (
    IDS,
    KEYS,
    SIGNALS,
    Signals,
    complete_keys,
    feature_value,
    find_keys,
    read_signals,
)
from occfm.solvers.look_ahead import fetch_likely_row, fetch_slots

MOST_BINS = BINS_OF_A_NUMBER * MOST_BINNED
NOT_APART = -1
"""What `score_rows` returns if the rows and their context cannot be scored apart."""

_SUMS, _SQUARES = range(2)


class Weights(NamedTuple):
    """A model as the kernels see it. `bins` and `bin_slots` stand in for the solver's, in `add_bins`."""

    rows: Floats32
    """(rows, lines, 2, lanes): padded with zeros to whole cache lines."""
    bias: float
    lowest: float
    """No score is below this."""
    unit: float
    of_sums: Floats32
    of_pairs: Floats32
    """These two have the shape of a row, and are in `unit`, which keeps their terms within float32."""
    squares: Floats
    square_slots: Bytes
    """For each row, its z's place in `squares`, whose first is zero."""
    bins: Record
    bin_slots: Bytes
    history: PublishedHistory


@kernel(allocates=True)
def score_rows(weights: Weights, index: Index, rows: Rows, context: Rows, scores: Floats) -> int:
    """Makes the scratch space, which would take Python longer than the scoring of a small request."""
    widest = 0
    for row in range(len(scores)):
        widest = max(widest, rows.bounds[row + 1] - rows.bounds[row])
    example = _new_example(widest)
    shared = _new_example(context.bounds[1] - context.bounds[0])
    if context.bounds[1] > context.bounds[0] and len(example.keys) + len(shared.keys) > index.counters[LIMIT]:
        return NOT_APART
    sums = np.zeros((2, weights.rows.shape[1] + 1, 2, 2, LANES), np.float32)
    floats = np.zeros((3, SIGNALS), np.float32)
    signals = Signals(np.zeros(KEYS, np.uint64), floats[0], floats[1], floats[2])
    shared_keys = np.zeros(KEYS, np.uint64)
    return _score_all(weights, index, rows, context, example, shared, sums, signals, shared_keys, scores)


@kernel(allocates=True)
def _new_example(width: int) -> Example:
    width += MOST_BINS
    keys = np.empty(width, np.uint64)
    places = np.empty(width, np.int64)
    tags = np.empty(width, np.uint32)
    return Example(keys, places, np.empty(width), np.empty(width), tags, np.zeros(1, np.int64))


@kernel
def _score_all(
    weights: Weights,
    index: Index,
    rows: Rows,
    context: Rows,
    example: Example,
    shared: Example,
    sums: Floats32,
    signals: Signals,
    shared_keys: Keys,
    scores: Floats,
) -> int:
    """Fill `scores`, and return the count of unknown features, or `NOT_APART`.

    The context's sums are made once, in `sums[1]`, and each row's are added to them in `sums[0]`.
    """
    open_row(weights, index, context, 0, shared)
    _, shared_squares, unknown = _add_features(weights, shared, sums[0], sums[1])
    unknown *= len(scores)
    history = weights.history
    find_keys(history.record, history.entries, context, 0, shared_keys)
    for row in range(len(scores)):
        if row + 2 < len(scores):
            _look_ahead(weights, index, rows, row)
        if history.record.is_tracking:
            for key in range(IDS):
                signals.keys[key] = shared_keys[key]
            complete_keys(history.record, history.entries, rows, row, signals.keys)
        add_bins(weights, index, example, gather(index, rows, row, example, False))  # type: ignore[arg-type]
        if _have_a_key_in_common(example, shared):
            return NOT_APART
        terms, squares, missing = _add_features(weights, example, sums[1], sums[0])
        terms += history.weight * _history_feature(history, signals)
        scores[row] = max(weights.bias + terms + squares + shared_squares, weights.lowest)
        unknown += missing
    return unknown


@kernel
def history_of(history: PublishedHistory, row: Rows, signals: Signals) -> float:
    """The history feature of one row that has no context."""
    find_keys(history.record, history.entries, row, 0, signals.keys)
    return _history_feature(history, signals)


@kernel(inline=True)
def _history_feature(history: PublishedHistory, signals: Signals) -> float:
    if not history.record.is_tracking:
        return 0.0
    read_signals(history.record, history.entries, signals)
    return feature_value(history.record, signals.z)


@kernel
def open_row(weights: Any, index: Index, rows: Rows, row: int, example: Example) -> int:
    """Fill `example` from one row, with the bins of its numbers, and return its size."""
    return add_bins(weights, index, example, gather(index, rows, row, example, False))


@kernel(inline=True)
def _add_features(
    weights: Weights, example: Example, before: Floats32, after: Floats32
) -> tuple[float, float, int]:
    """Add the example to s and q, of shape (lines + 1, 2, 2, lanes). Only its keys stay as they were.

    Returns the score's terms in s and q, the example's Σ z_i x_i², and how many of its features are unknown.
    """
    squares = 0.0
    known = unknown = 0
    for at in range(example.size[0]):
        row, x = example.rows[at], example.values[at]
        if row == UNSEEN:
            unknown += example.keys[at] >= FIRST_GIVEN
        else:
            squares += weights.squares[weights.square_slots[np.uint64(row)]] * x * x
            example.rows[known] = row
            example.values[known] = x
            known += 1
    terms = splat(0.0)
    # A cache line at a time, so that an addition need not wait for the one before.
    for line in range(np.uint64(weights.rows.shape[1])):
        s, q = load(before, line, 0, _SUMS), load(before, line, 0, _SQUARES)
        next_s, next_q = load(before, line, 1, _SUMS), load(before, line, 1, _SQUARES)
        for at in range(np.uint64(known)):
            x = splat(example.values[at])
            row = np.uint64(example.rows[at])
            term = x * load(weights.rows, row, line, 0)
            s = s + term
            q = q + term * term
            term = x * load(weights.rows, row, line, 1)
            next_s = next_s + term
            next_q = next_q + term * term
        terms += _close(weights, after, line, 0, s, q) + _close(weights, after, line, 1, next_s, next_q)
    store(after, len(after) - 1, 0, 0, terms)
    total = 0.0
    for lane in range(LANES):
        total += after[len(after) - 1, 0, 0, lane]
    return weights.unit * total, squares, unknown


@kernel(inline=True)
def _close(weights: Weights, sums: Floats32, line: int, half: int, s: Lanes, q: Lanes) -> Lanes:
    """Keep s and q of half a line, and return their terms of the score."""
    store(sums, line, half, _SUMS, s)
    store(sums, line, half, _SQUARES, q)
    return load(weights.of_sums, line, half) * s + load(weights.of_pairs, line, half) * (0.5 * (s * s - q))


@kernel(inline=True)
def _have_a_key_in_common(first: Example, second: Example) -> bool:
    found = 0
    for at in range(count_bins(first), first.size[0]):  # Quadratic, but vectorised and free of branches.
        key = first.keys[at]
        for other in range(np.uint64(second.size[0])):
            found += key == second.keys[other]
    return found > 0


@kernel(inline=True)
def _look_ahead(weights: Weights, index: Index, rows: Rows, row: int) -> None:
    """Start to fetch the slots of the row after next, and the weights of the next."""
    fetch_slots(index, rows, row + 2)
    for at in range(rows.bounds[row + 1], rows.bounds[row + 2]):
        likely = fetch_likely_row(index, rows.keys[at], False)
        if likely >= 0:
            prefetch(weights.square_slots, likely, 0)
            for line in range(weights.rows.strides[0] // CACHE_LINE):
                prefetch(weights.rows, likely, line)
