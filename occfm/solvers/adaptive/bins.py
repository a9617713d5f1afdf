"""Quantile bins of the most frequent numbers, as further features: one weight and one square are too stiff.

A binned number adds two features to its example: its quartile and its sixteenth. The edges come from a
uniform sample of the values learned so far, so they settle as the stream goes on.
"""

import numpy as np

from occfm.features.example import FIRST_CATEGORY, Example
from occfm.features.keys import bin_key, mix
from occfm.features.table import LIMIT, UNSEEN, FeatureTable, Index, row_of
from occfm.kernels.arrays import Floats32, Ints, Keys, Record, unsigned
from occfm.kernels.jit import kernel
from occfm.solvers.adaptive.model import Model
from occfm.solvers.adaptive.units import MOST_BINNED as MOST_BINNED
from occfm.solvers.adaptive.units import watch_unit
from occfm.solvers.adaptive.window import Frequent

BINS_OF_A_NUMBER = 2
QUARTILES = 4
SIXTEENTHS = 16

_SAMPLE = 1024
_FEWEST_VALUES = 32
_LEAST_FREQUENCY = 0.05
_SIXTEENTH_VALUE = 0.5
"""The value of a sixteenth's feature. It only corrects its quartile, so it needs less of a prior."""
_NO_SLOT = -1

BINS = np.dtype(
    [
        # Each slot's feature, or zero. A feature's entry in the column `bin_slots` is its slot plus one.
        ("keys", "u8", (MOST_BINNED,)),
        # The count of values that each slot's sample is drawn from.
        ("seen", "i8", (MOST_BINNED,)),
        ("has_edges", "i8", (MOST_BINNED,)),
        ("edges", "f4", (MOST_BINNED, SIXTEENTHS - 1)),
        ("sample", "f4", (MOST_BINNED, _SAMPLE)),
        # The count of slots that have a feature.
        ("in_use", "i8"),
    ]
)


@kernel(inline=True)
def add_bins(model: Model, index: Index, example: Example, size: int) -> int:
    """Put the bins in front of the example's features, where their keys belong, and return its new size."""
    if not model.bins.in_use:
        return size
    bin_count = 0
    for at in range(size):
        if _slot_with_edges(model, example.keys[at], example.rows[at]) != _NO_SLOT:
            bin_count += BINS_OF_A_NUMBER
    if bin_count == 0 or size + bin_count > index.counters[LIMIT]:
        return size
    _shift_features(example, size, bin_count)
    added = 0
    for at in range(unsigned(bin_count), unsigned(bin_count + size)):
        slot = _slot_with_edges(model, example.keys[at], example.rows[at])
        if slot == _NO_SLOT:
            continue
        sixteenth = _sixteenth_of(model.bins.edges[unsigned(slot)], example.raw[at])
        quartile = sixteenth // (SIXTEENTHS // QUARTILES)
        tag = example.tags[at]
        _write_bin(index, example, unsigned(added), bin_key(example.keys[at], quartile), 1.0, tag)
        sixteenth_key = bin_key(example.keys[at], QUARTILES + sixteenth)
        _write_bin(index, example, unsigned(added + 1), sixteenth_key, _SIXTEENTH_VALUE, tag)
        added += BINS_OF_A_NUMBER
    example.size[0] = size + bin_count
    return size + bin_count


@kernel(inline=True)
def _slot_with_edges(model: Model, key: np.uint64, row: int) -> int:
    """A feature's slot, or `_NO_SLOT` if it has none or the slot has no edges yet."""
    if key >= FIRST_CATEGORY or row == UNSEEN:
        return _NO_SLOT
    slot = int(np.int64(model.bin_slots[unsigned(row)])) - 1
    return slot if slot >= 0 and model.bins.has_edges[slot] else _NO_SLOT


@kernel(inline=True)
def _shift_features(example: Example, size: int, distance: int) -> None:
    """Move the example's features up by `distance`, the last one first."""
    for at in range(size - 1, -1, -1):
        source, target = unsigned(at), unsigned(at + distance)
        example.keys[target] = example.keys[source]
        example.rows[target] = example.rows[source]
        example.values[target] = example.values[source]
        example.raw[target] = example.raw[source]
        example.tags[target] = example.tags[source]


@kernel(inline=True)
def _sixteenth_of(edges: Floats32, value: float) -> int:
    """The count of the 15 edges that lie below the value, by a binary search without branches."""
    below = 0
    for stride in (8, 4, 2, 1):
        below += stride * (edges[unsigned(below + stride - 1)] < np.float32(value))
    return below


@kernel(inline=True)
def _write_bin(index: Index, example: Example, at: int, key: np.uint64, value: float, tag: np.uint32) -> None:
    example.keys[at] = key
    example.tags[at] = tag
    example.rows[at] = row_of(index, key)
    example.values[at] = example.raw[at] = value


@kernel(inline=True)
def sample_values(model: Model, index: Index, example: Example, first: int, size: int) -> None:
    """Watch the units of the example's binned numbers, from its feature `first` on, and sample their values.

    The sampling is Vitter's reservoir algorithm R, with a hash of the count in place of a random draw.
    """
    bins = model.bins
    if not bins.in_use:
        return
    for at in range(unsigned(first), unsigned(size)):
        row = unsigned(example.rows[at])
        if example.keys[at] >= FIRST_CATEGORY or model.bin_slots[row] == 0:
            continue
        slot = unsigned(model.bin_slots[row] - 1)
        position = bins.seen[slot]
        factor = watch_unit(model.units, slot, index.scales[row], example.raw[at], position == 0)
        if factor != 1.0:
            _multiply(bins.edges[slot], factor)
            _multiply(bins.sample[slot], factor)
        if model.units.away[slot]:  # Until it is known which unit the value is in.
            continue
        if position >= _SAMPLE:
            uniform = (mix(np.uint64(position)) >> np.uint64(11)) * 2.0**-53
            position = int(uniform * (position + 1))
        if position < _SAMPLE:
            bins.sample[slot, position] = _within_float32(example.raw[at])
        bins.seen[slot] += 1


@kernel
def _multiply(values: Floats32, factor: float) -> None:
    for at in range(len(values)):
        values[at] = _within_float32(values[at] * factor)


@kernel(inline=True)
def _within_float32(value: float) -> float:
    return max(-3e38, min(value, 3e38))


def renew_edges(bins: Record) -> None:
    """Move the edges to the samples' quantiles."""
    for slot in np.flatnonzero(bins["seen"] >= _FEWEST_VALUES):
        values = np.sort(bins["sample"][slot, : bins["seen"][slot]])
        if values[0] < values[-1]:
            bins["edges"][slot] = values[np.arange(1, SIXTEENTHS) * len(values) // SIXTEENTHS]
            bins["has_edges"][slot] = 1


def choose_binned(bins: Record, table: FeatureTable, frequent: Frequent) -> None:
    """Give slots to the most frequent numbers without one, and first to those that have varied."""
    keys = table.keys[frequent.rows]
    scales = table.index.scales[frequent.rows]
    is_number = (scales["count"] > 0) & ((scales["variance"] > 0) | (scales["mean"] != 1))
    wanted = is_number & (frequent.counts >= _LEAST_FREQUENCY * frequent.examples)
    order = np.lexsort((keys, -frequent.counts, scales["variance"] == 0))
    _give_slots(bins, table, keys[order[wanted[order]]], keep=keys[scales["variance"] > 0])


def adopt_edges(bins: Record, table: FeatureTable, keys: Keys, edges: Floats32) -> None:
    """Use a peer's edges where this shard has none yet. Without them, the peer's weights would lie idle.

    `edges` has the shape (keys, 15).
    """
    _give_slots(bins, table, keys[table.rows_of(keys) != UNSEEN], keep=bins["keys"])
    for slot in np.flatnonzero(np.isin(bins["keys"], keys) & (bins["has_edges"] == 0)):
        bins["edges"][slot] = edges[(keys == bins["keys"][slot]).argmax()]
        bins["has_edges"][slot] = 1


def mark_slots(bins: Record, table: FeatureTable) -> None:
    """Free the slots of evicted features, and note each other slot in its feature's row."""
    rows = table.rows_of(bins["keys"])
    is_known = rows != UNSEEN
    _clear_slots(bins, np.flatnonzero(~is_known))
    table.columns["bin_slots"][rows[is_known]] = 1 + np.flatnonzero(is_known)
    bins["in_use"] = np.count_nonzero(bins["keys"])


def _give_slots(bins: Record, table: FeatureTable, keys: Keys, keep: Keys) -> None:
    """Give slots to the keys that lack one: free slots first, then those of features not in `keep`."""
    newcomers = keys[~np.isin(keys, bins["keys"])]
    is_free = bins["keys"] == 0
    is_dispensable = ~is_free & ~np.isin(bins["keys"], keep)
    slots = np.append(np.flatnonzero(is_free), np.flatnonzero(is_dispensable))[: len(newcomers)]
    if len(slots) == 0:
        return
    displaced = bins["keys"][slots[~is_free[slots]]]
    table.columns["bin_slots"][table.rows_of(displaced)] = 0
    _clear_slots(bins, slots)
    bins["keys"][slots] = newcomers[: len(slots)]
    mark_slots(bins, table)


def _clear_slots(bins: Record, slots: Ints) -> None:
    for name in ("keys", "seen", "has_edges", "edges", "sample"):
        bins[name][slots] = 0
