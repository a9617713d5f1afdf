"""An open event's payload: what is needed of it only when it is learned.

A payload is written once, in 64-bit words:

    serial number
    header            count of features << 24 | words in the fixed part << 1 | whether the form is long
    fixed part        the event's number, weight and scores, the prediction snapshots, and any listing
    keys              a word for each feature
    tags and values   in half words

The long form has every tag and then every value. The short form has one half word for each feature: a
category's tag, since its value is 1, or a number's value, since its key ends in its tag.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import FIRST_CATEGORY
from occfm.features.rows import Rows, bounds_of, concat_rows
from occfm.kernels.arrays import Bools, Bytes, Floats, Ints, Keys, Tags, unsigned
from occfm.kernels.jit import kernel
from occfm.solvers.adaptive.migrations import upgraded_snapshots
from occfm.storage.checked import require
from occfm_worker.engine.fields import MappingChange
from occfm_worker.engine.join.chunks import WORD_BYTES

Dropped = Callable[[MappingChange, Keys, Tags], Bools]
"""Says which of some features a change of the mapping drops."""

HalfWords = NDArray[np.uint32]

MISSING = -1
"""In place of the word at which a payload starts: the entry has none, or its chunk is lost."""

_HEADER, _FIXED_PART = 1, 2
"""Words from the start of a payload."""
_NUMBER, _WEIGHT, _FIRST_SCORE = range(3)
"""Words from the start of the fixed part."""
_FEWEST_WORDS = _FIXED_PART + _FIRST_SCORE
_COUNT_SHIFT = 24
_BITS_OF_ONE = int(np.float32(1).view(np.uint32))
_LOW_HALF = 2**32 - 1


class Payloads(NamedTuple):
    """The payloads of some events, as columns with a row for each."""

    number: Ints
    """The event's position among all that the engine has scored."""
    weight: Floats
    scores: Floats
    """Shape (events, learners + 1): what each learner predicted, and then the incumbent."""
    snapshots: Sequence[Bytes]
    """For each learner, its prediction snapshots, of shape (events, `Learner.snapshot_bytes`)."""
    features: Rows
    listing: Ints
    """What the measure within lists keeps of the event. Zero, which need not be written, if it is in none."""

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        number, weight, scores, snapshots, features, listing = zip(*parts, strict=True)
        return cls(
            np.concatenate(number),
            np.concatenate(weight),
            np.concatenate(scores),
            [np.concatenate(tables) for tables in zip(*snapshots, strict=True)],
            concat_rows(features),
            np.concatenate(listing),
        )

    def take(self, rows: Ints) -> "Payloads":
        return Payloads(
            self.number[rows],
            self.weight[rows],
            self.scores[rows],
            [table[rows] for table in self.snapshots],
            self.features.take(rows),
            self.listing[rows],
        )


def void_snapshots(events: int, snapshot_bytes: Sequence[int]) -> list[Bytes]:
    """A table of prediction snapshots for each learner. They are zeros, which a learner ignores."""
    return [np.zeros((events, size), np.uint8) for size in snapshot_bytes]


class LayoutVersion(NamedTuple):
    """How the payloads from one serial number on were written, and what has changed since.

    Payloads are never rewritten. When the learners or the mapping change, a new version begins, and the older
    ones translate their payloads as they are read. Checkpoints store the fields in this order.
    """

    first: int
    snapshot_bytes: list[int]
    """Of each learner of that time."""
    columns: list[int]
    """For each of today's columns of scores, the column that was written."""
    snapshot_sources: list[int | None]
    """For each of today's learners, the learner of that time whose snapshots it inherits, if any."""
    mapping_changes: list[list[list[Any]]]
    """Each later `MappingChange`, in a form that JSON can hold."""

    @classmethod
    def beginning(cls, first: int, snapshot_bytes: Sequence[int]) -> Self:
        """A version that begins at this serial number, with today's learners and mapping."""
        learners = len(snapshot_bytes)
        return cls(first, list(snapshot_bytes), list(range(learners + 1)), list(range(learners)), [])

    def regrouped(self, columns: Sequence[int], snapshot_sources: Sequence[int | None]) -> Self:
        """This version after a change of learners. The arguments are those of `Pending.regroup`."""
        return self._replace(
            columns=[self.columns[column] for column in columns],
            snapshot_sources=[
                None if source is None else self.snapshot_sources[source] for source in snapshot_sources
            ],
        )

    def remapped(self, change: MappingChange) -> Self:
        """This version after a change of the mapping."""
        as_lists = [sorted(map(list, fields)) for fields in change]
        return self._replace(mapping_changes=[*self.mapping_changes, as_lists])

    def unpack(self, words: Ints, starts: Ints, snapshot_bytes: Sequence[int], dropped: Dropped) -> Payloads:
        """The payloads that start at these words, translated for today's learners and mapping.

        `snapshot_bytes` is of today's learners. A `MISSING` payload has no weight and no features.
        """
        offsets = _snapshot_offsets(len(self.snapshot_bytes) + 1, self.snapshot_bytes)
        fixed, features = _read(words, starts, offsets[-1] + 1)
        for as_lists in self.mapping_changes:
            change = MappingChange(*(frozenset(map(tuple, fields)) for fields in as_lists))
            features = features.without(dropped(change, features.keys, features.tags))

        snapshots = []
        for source, size in zip(self.snapshot_sources, snapshot_bytes, strict=True):
            if source is None:
                snapshots.append(np.zeros((len(starts), size), np.uint8))
            else:
                written = _snapshots_in(fixed, offsets[source], self.snapshot_bytes[source])
                snapshots.append(written if written.shape[1] == size else upgraded_snapshots(written))
        floats = fixed.view(np.float64)
        scores = floats[:, _FIRST_SCORE:].take(self.columns, axis=1)
        return Payloads(fixed[:, _NUMBER], floats[:, _WEIGHT], scores, snapshots, features, fixed[:, -1])


class _FeatureBits(NamedTuple):
    """`Rows`, viewed as the integers that a payload holds."""

    bounds: Ints
    keys: Ints
    values: HalfWords
    tags: Tags

    @classmethod
    def of(cls, features: Rows) -> Self:
        bounds, keys, values, tags = features
        return cls(bounds, keys.view(np.int64), values.view(np.uint32), tags)


def pack(payloads: Payloads, rows: Ints, serials: Ints) -> tuple[Ints, Ints]:
    """Write the payloads in these rows under these serial numbers. Returns the words and their bounds."""
    fixed = _fixed_parts(payloads, rows)
    features = _FeatureBits.of(payloads.features)
    feature_count = int((features.bounds[rows + 1] - features.bounds[rows]).sum())
    words = np.empty(len(rows) * _FIXED_PART + fixed.size + 2 * feature_count, np.int64)
    bounds = np.zeros(len(rows) + 1, np.int64)
    _pack(serials, fixed, rows, features, words, words.view(np.uint32), bounds)
    return words[: bounds[-1]], bounds


def bounds_in(words: Ints) -> Ints:
    """The bounds of the payloads that lie end to end in these words, which may come from a file."""
    bounds = np.zeros(len(words) // _FEWEST_WORDS + 2, np.int64)
    count = _find_bounds(words, bounds)
    require(bounds[count] == len(words), "an open event is cut short")
    return bounds[: count + 1]


def feature_counts(words: Ints, starts: Ints) -> Ints:
    """How many features each of the payloads that start at these words has."""
    return words[starts + _HEADER] >> _COUNT_SHIFT


def _snapshot_offsets(score_columns: int, snapshot_bytes: Sequence[int]) -> list[int]:
    """The word of the fixed part at which each learner's snapshot starts, and then the part's length."""
    snapshot_words = (-(-size // WORD_BYTES) for size in snapshot_bytes)
    return list(itertools.accumulate(snapshot_words, initial=_FIRST_SCORE + score_columns))


def _snapshots_in(fixed: Ints, offset: int, size: int) -> Bytes:
    """A view of one learner's snapshots within the fixed parts."""
    start = WORD_BYTES * offset
    return fixed.view(np.uint8)[:, start : start + size]


def _fixed_parts(payloads: Payloads, rows: Ints) -> Ints:
    """Shape (rows, words in a fixed part)."""
    offsets = _snapshot_offsets(payloads.scores.shape[1], [table.shape[1] for table in payloads.snapshots])
    listing = payloads.listing[rows]
    has_listing = bool(listing.any())
    fixed = np.zeros((len(rows), offsets[-1] + has_listing), np.int64)
    if has_listing:
        fixed[:, -1] = listing
    floats = fixed.view(np.float64)
    fixed[:, _NUMBER] = payloads.number[rows]
    floats[:, _WEIGHT] = payloads.weight[rows]
    floats[:, _FIRST_SCORE : offsets[0]] = payloads.scores.take(rows, axis=0)
    for table, offset in zip(payloads.snapshots, offsets, strict=False):
        _snapshots_in(fixed, offset, table.shape[1])[:] = table.take(rows, axis=0)
    return fixed


def _read(words: Ints, starts: Ints, fixed_words: int) -> tuple[Ints, Rows]:
    """The fixed parts and the features of the payloads that start at these words."""
    is_present = starts != MISSING
    counts = np.zeros(len(starts), np.int64)
    counts[is_present] = feature_counts(words, starts[is_present])
    bounds = bounds_of(counts)
    features = Rows.unfilled(bounds, bounds[-1])
    fixed = np.zeros((len(starts), fixed_words), np.int64)
    _unpack(words, words.view(np.uint32), starts, fixed, _FeatureBits.of(features))
    return fixed, features


@kernel(inline=True)
def _read_header(header: int) -> tuple[int, int, int]:
    """The count of features, the words in the fixed part, and 1 if the form is long."""
    count = header >> _COUNT_SHIFT
    fixed_words = (header & ((1 << _COUNT_SHIFT) - 1)) >> 1
    return count, fixed_words, header & 1


@kernel(inline=True)
def _length(header: int) -> int:
    """The words in the whole payload."""
    count, fixed_words, is_long = _read_header(header)
    half_words = 2 * count if is_long else count
    return _FIXED_PART + fixed_words + count + ((half_words + 1) >> 1)


@kernel(inline=True)
def _is_category(key: np.int64) -> bool:
    return bool(np.uint64(key) >= FIRST_CATEGORY)


@kernel(inline=True)
def _needs_long_form(keys: Ints, values: HalfWords, tags: Tags) -> bool:
    is_long = False
    for n in range(len(keys)):
        if _is_category(keys[n]):
            is_long |= values[n] != _BITS_OF_ONE
        else:
            is_long |= tags[n] != (keys[n] & _LOW_HALF)
    return is_long


@kernel
def _find_bounds(words: Ints, bounds: Ints) -> int:
    """Fill `bounds` up to the end of the words or an impossible header. Returns the count of payloads."""
    count = start = 0
    while start + _HEADER < len(words):
        header = words[unsigned(start + _HEADER)]
        if header < 0 or _length(header) < _FEWEST_WORDS:
            break
        start += _length(header)
        count += 1
        bounds[unsigned(count)] = start
    return count


@kernel
def _pack(
    serials: Ints,
    fixed: Ints,
    rows: Ints,
    features: _FeatureBits,
    words: Ints,
    halves: HalfWords,
    bounds: Ints,
) -> None:
    """Write payload i from `serials[i]`, `fixed[i]` and the features of `rows[i]`. `halves` views `words`."""
    fixed_words = fixed.shape[1]
    for payload in range(len(rows)):
        row = rows[payload]
        span = slice(features.bounds[row], features.bounds[row + 1])
        keys, values, tags = features.keys[span], features.values[span], features.tags[span]
        count = len(keys)
        is_long = _needs_long_form(keys, values, tags)
        header = count << _COUNT_SHIFT | fixed_words << 1 | int(is_long)

        start = bounds[payload]
        stop = start + _length(header)
        bounds[payload + 1] = stop
        words[stop - 1] = 0  # Its upper half may stay unused.
        words[start] = serials[payload]
        words[start + _HEADER] = header
        for n in range(fixed_words):
            words[unsigned(start + _FIXED_PART + n)] = fixed[payload, n]

        first_key = start + _FIXED_PART + fixed_words
        packed_keys = words[first_key:]
        packed_halves = halves[2 * (first_key + count) :]
        for n in range(count):
            packed_keys[n] = keys[n]
            packed_halves[n] = tags[n] if is_long or _is_category(keys[n]) else values[n]
        if is_long:
            for n in range(count):
                packed_halves[unsigned(count + n)] = values[n]


@kernel
def _unpack(words: Ints, halves: HalfWords, starts: Ints, fixed: Ints, features: _FeatureBits) -> None:
    """Read the payload at `starts[i]` into `fixed[i]` and row i of `features`. `halves` views `words`."""
    for payload in range(len(starts)):
        start = starts[payload]
        if start == MISSING:
            continue
        count, fixed_words, is_long = _read_header(words[start + _HEADER])
        for n in range(min(fixed_words, fixed.shape[1])):
            fixed[payload, n] = words[unsigned(start + _FIXED_PART + n)]

        first_key = start + _FIXED_PART + fixed_words
        packed_keys = words[first_key:]
        packed_halves = halves[2 * (first_key + count) :]
        first = features.bounds[payload]
        keys, values, tags = features.keys[first:], features.values[first:], features.tags[first:]
        for n in range(count):
            key = packed_keys[n]
            keys[n] = key
            tags[n] = packed_halves[n] if is_long or _is_category(key) else np.uint32(key)
            values[n] = np.uint32(_BITS_OF_ONE) if _is_category(key) else packed_halves[n]
        if is_long:
            for n in range(count):
                values[n] = packed_halves[unsigned(count + n)]
