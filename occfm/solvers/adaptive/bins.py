"""Quantile bins of the most frequent numbers, as further features: one weight and one square are too stiff.

A binned number adds two features to its example: its quartile and its sixteenth. The edges come from a
uniform sample of the values learned so far, so they settle as the stream goes on.
"""

import numpy as np

from occfm.features.example import FIRST_CATEGORY, Example
from occfm.features.keys import bin_key, mix
from occfm.features.table import LIMIT, UNSEEN, FeatureTable, Index, row_of
from occfm.kernels.arrays import Floats32, Keys, Record
from occfm.kernels.jit import kernel
from occfm.solvers.adaptive.model import Model
from occfm.solvers.adaptive.window import Frequent

MOST_BINNED = 32
BINS_OF_A_NUMBER = 2
QUARTILES, SIXTEENTHS = 4, 16

_SAMPLE = 1024
_FEWEST_VALUES = 32
_LEAST_FREQUENCY = 0.05
_SIXTEENTH_VALUE = 0.5
"""It only corrects its quartile, so it needs less of a prior."""

BINS = np.dtype(
    [
        # Each slot's feature, or zero. A feature's entry in the column `bin_slots` is its slot plus one.
        ("keys", "u8", (MOST_BINNED,)),
        ("seen", "i8", (MOST_BINNED,)),
        ("has_edges", "i8", (MOST_BINNED,)),
        ("edges", "f4", (MOST_BINNED, SIXTEENTHS - 1)),
        ("sample", "f4", (MOST_BINNED, _SAMPLE)),
        ("in_use", "i8"),
    ]
)


@kernel(inline=True)
def add_bins(model: Model, index: Index, example: Example, size: int) -> int:
    """Put the bins in front of the example's features, where their keys belong, and return its new size."""
    extra = 0
    for at in range(size if model.bins.in_use else 0):
        extra += BINS_OF_A_NUMBER * (_slot_with_edges(model, example, at) >= 0)
    if extra == 0 or size + extra > index.counters[LIMIT]:
        return size
    for at in range(size - 1, -1, -1):
        example.keys[at + extra], example.rows[at + extra] = example.keys[at], example.rows[at]
        example.values[at + extra], example.raw[at + extra] = example.values[at], example.raw[at]
    place = 0
    for at in range(extra, extra + size):
        slot = _slot_with_edges(model, example, at)
        if slot < 0:
            continue
        sixteenth, value = 0, np.float32(example.raw[at])
        for stride in (8, 4, 2, 1):  # A binary search, without branches.
            sixteenth += stride * (model.bins.edges[slot, sixteenth + stride - 1] < value)
        for number in (sixteenth // (SIXTEENTHS // QUARTILES), QUARTILES + sixteenth):
            example.keys[place] = key = bin_key(example.keys[at], number)
            example.rows[place] = row_of(index, key)
            example.values[place] = example.raw[place] = 1.0 if number < QUARTILES else _SIXTEENTH_VALUE
            place += 1
    example.size[0] = size + extra
    return size + extra


@kernel(inline=True)
def _slot_with_edges(model: Model, example: Example, at: int) -> int:
    if example.keys[at] >= FIRST_CATEGORY or example.rows[at] == UNSEEN:
        return -1
    slot = np.int64(model.bin_slots[example.rows[at]]) - 1
    return int(slot) if slot >= 0 and model.bins.has_edges[slot] else -1


@kernel(inline=True)
def sample_values(model: Model, example: Example, first: int, size: int) -> None:
    """Vitter's algorithm R, with a hash of the count in place of a random draw."""
    bins = model.bins
    for at in range(first, size if bins.in_use else 0):
        if example.keys[at] < FIRST_CATEGORY and model.bin_slots[example.rows[at]]:
            slot = np.int64(model.bin_slots[example.rows[at]]) - 1
            place = bins.seen[slot]
            if place >= _SAMPLE:
                place = int((mix(np.uint64(place)) >> np.uint64(11)) * 2.0**-53 * (place + 1))
            if place < _SAMPLE:
                bins.sample[slot, place] = max(-3e38, min(example.raw[at], 3e38))
            bins.seen[slot] += 1


def renew_edges(bins: Record) -> None:
    """Move the edges to the samples' quantiles."""
    for slot in np.flatnonzero(bins["seen"] >= _FEWEST_VALUES):
        values = np.sort(bins["sample"][slot, : bins["seen"][slot]])
        if values[0] < values[-1]:
            bins["edges"][slot] = values[np.arange(1, SIXTEENTHS) * len(values) // SIXTEENTHS]
            bins["has_edges"][slot] = 1


def choose_binned(bins: Record, table: FeatureTable, frequent: Frequent) -> None:
    """Give slots to the most frequent numbers without one, and first to those that have varied."""
    keys, scales = table.keys[frequent.rows], table.index.scales[frequent.rows]
    is_number = (scales["count"] > 0) & ((scales["variance"] > 0) | (scales["mean"] != 1))
    wanted = is_number & (frequent.counts >= _LEAST_FREQUENCY * frequent.examples)
    order = np.lexsort((keys, -frequent.counts, scales["variance"] == 0))
    _give_slots(bins, table, keys[order[wanted[order]]], keep=keys[scales["variance"] > 0])


def adopt_edges(bins: Record, table: FeatureTable, keys: Keys, edges: Floats32) -> None:
    """Use a peer's edges where this shard has none yet. Without them, the peer's weights would lie idle."""
    _give_slots(bins, table, keys[table.rows_of(keys) != UNSEEN], keep=bins["keys"])
    for slot in np.flatnonzero(np.isin(bins["keys"], keys) & (bins["has_edges"] == 0)):
        bins["edges"][slot], bins["has_edges"][slot] = edges[(keys == bins["keys"][slot]).argmax()], 1


def mark_slots(bins: Record, table: FeatureTable) -> None:
    """Free the slots of evicted features, and note each other one in its feature's row."""
    rows = table.rows_of(bins["keys"])
    _free(bins, np.flatnonzero(rows == UNSEEN))
    table.columns["bin_slots"][rows[rows != UNSEEN]] = 1 + np.flatnonzero(rows != UNSEEN)
    bins["in_use"] = np.count_nonzero(bins["keys"])


def _give_slots(bins: Record, table: FeatureTable, keys: Keys, keep: Keys) -> None:
    """Free slots go first, then those of features that are not in `keep`."""
    keys, free = keys[~np.isin(keys, bins["keys"])], bins["keys"] == 0
    slots = np.append(np.flatnonzero(free), np.flatnonzero(~free & ~np.isin(bins["keys"], keep)))[: len(keys)]
    if len(slots):
        table.columns["bin_slots"][table.rows_of(bins["keys"][slots[~free[slots]]])] = 0
        _free(bins, slots)
        bins["keys"][slots] = keys[: len(slots)]
        mark_slots(bins, table)


def _free(bins: Record, slots: np.ndarray) -> None:
    for name in ("keys", "seen", "has_edges", "edges", "sample"):
        bins[name][slots] = 0
