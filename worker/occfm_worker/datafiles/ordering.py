"""Putting a file's rows in order, in bounded memory: sorted runs go to a temporary file, and are merged."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Ints
from occfm_worker.datafiles.batch import FileBatch, TimedEvents, Vocabulary, merged_vocabulary
from occfm_worker.datafiles.inference.order import RowOrder
from occfm_worker.datafiles.lists import ListStarts
from occfm_worker.engine.lists import list_keys
from occfm_worker.engine.records import Blobs, Events, blobs_of
from occfm_worker.errors import UsageError

RUN_SIZE = 3_000_000
"""How much is sorted in memory at once, counted as `_size` does. That takes about 100 MB."""
_PIECES_A_RUN = 64
_BATCH_SIZE = 200_000
_SHUFFLE_SEED = 0
_FIRST_UNLABELLED_RANK = 2**62
_BITS_WITHIN_A_LIST = 16
_OPTIONAL_TEXTS = ("group", "copied")


class _Ranked(NamedTuple):
    """Rows with what they are sorted by: first `times`, then `ranks`, which only the rows of a list share."""

    batch: FileBatch
    times: Ints
    ranks: Ints

    def slice(self, start: int, stop: int) -> "_Ranked":
        batch = replace(self.batch, events=self.batch.events.slice(start, stop))
        return _Ranked(batch, self.times[start:stop], self.ranks[start:stop])

    def count_up_to(self, time: int, rank: int) -> int:
        """How many of these sorted rows are not after this time and rank."""
        first, stop = np.searchsorted(self.times, [time, time + 1])
        return int(first + np.searchsorted(self.ranks[first:stop], rank, "right"))


def _size(events: Events) -> int:
    """The count of features, and four more for what else each event has."""
    return 4 * len(events) + int(events.features.bounds[-1] - events.features.bounds[0])


def in_order(
    batches: Iterable[FileBatch], order: RowOrder, lists: ListStarts | None = None
) -> Iterator[FileBatch]:
    """The events of a file, given as they stand, in this order. It does not depend on how they are cut.

    With `lists`, the rows of each list go together, at the time and the place of its first.
    """
    if not (order.needs_sort or lists):
        yield from batches
        return
    try:
        with tempfile.TemporaryFile(prefix="occfm-") as spill:
            yield from _sorted_through(_ranked(batches, order, lists), spill)
    except OSError as error:
        raise UsageError(
            f"cannot sort the rows in {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a folder "
            "with more room, or give --order file"
        ) from None


def _ranked(batches: Iterable[FileBatch], order: RowOrder, lists: ListStarts | None) -> Iterator[_Ranked]:
    # A generator's raw bits are the same in every version of numpy.
    random = np.random.PCG64(_SHUFFLE_SEED)
    rows_before = 0
    for batch in batches:
        events = batch.events
        ranks = rows_before + np.arange(len(events))
        rows_before += len(events)
        keys = np.zeros_like(ranks) if events.group is None else list_keys(events.group)
        if lists:
            times_ms, ranks = lists.of(keys, events.time_ms, ranks)
            events = replace(events, time_ms=times_ms)
        if order.ties == "reversed":
            ranks = -ranks
        elif order.ties == "shuffled":
            drawn = (random.random_raw(len(events)) >> np.uint64(2)).astype(np.int64)
            # Rows that are only to be scored should meet the model that has learned the others.
            ranks = np.where(np.isnan(events.label), _FIRST_UNLABELLED_RANK + ranks, drawn)
            ranks = np.where(keys == 0, ranks, _shuffled_within_lists(keys, drawn))
        times = events.time_ms if order.by_time else np.zeros_like(ranks)
        yield _Ranked(replace(batch, events=events), times, ranks)


def _shuffled_within_lists(keys: Ints, drawn: Ints) -> Ints:
    """Ranks whose upper bits come from the list's key, which is a hash, and whose lower bits are drawn."""
    within = (1 << _BITS_WITHIN_A_LIST) - 1
    mixed = (keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(2)).astype(np.int64)
    return mixed & ~within | drawn & within


def _sorted_through(parts: Iterable[_Ranked], spill: IO[bytes]) -> Iterator[FileBatch]:
    runs: list[_Run] = []
    held: list[_Ranked] = []
    size = total = 0
    for part in parts:
        if size >= RUN_SIZE:
            runs.append(_spilled(_sorted(held), spill))
            held = []
            size = 0
        held.append(part)
        size += _size(part.batch.events)
        total += len(part.ranks)
    if not held:
        return
    if runs:
        runs.append(_spilled(_sorted(held), spill))
        ordered = _merged(runs, spill)
    else:
        ordered = _cut(_sorted(held), 1 + size // _BATCH_SIZE)
    held.clear()
    done = 0
    for part in ordered:
        done += len(part.ranks)
        yield replace(part.batch, progress=done / total)


def _sorted(parts: list[_Ranked]) -> _Ranked:
    events = type(parts[0].batch.events).concat([part.batch.events for part in parts])
    times = np.concatenate([part.times for part in parts])
    ranks = np.concatenate([part.ranks for part in parts])
    order = np.lexsort((ranks, times))
    spells = [part.batch.spell for part in parts]
    spell = cache(lambda: merged_vocabulary([spell() for spell in spells]))
    return _Ranked(FileBatch(events.take(order), 0.0, spell), times[order], ranks[order])


def _cut(rows: _Ranked, pieces: int) -> Iterator[_Ranked]:
    count = len(rows.ranks)
    step = math.ceil(count / pieces)
    for start in range(0, count, step):
        yield rows.slice(start, min(start + step, count))


@dataclass
class _Run:
    """Sorted events in the temporary file, which are read back a piece at a time."""

    offsets: list[int]
    """Where its unread pieces lie in the temporary file, the next one last."""
    head: _Ranked | None = None
    """What is left of the piece that was read last."""


def _spilled(run: _Ranked, spill: IO[bytes]) -> _Run:
    """Writes a sorted batch in pieces, each with the names of its own features."""
    offsets = []
    for piece in _cut(run, _PIECES_A_RUN):
        offsets.append(spill.tell())
        # A slice still holds the arrays of the whole run, and a copy does not.
        events = piece.batch.events.take(np.arange(len(piece.ranks)))
        keys, fields, values = run.batch.vocabulary.only(events.features.keys)
        numbers = [events.weight, events.label, events.incumbent]
        if isinstance(events, TimedEvents):
            numbers.append(events.label_time_ms)
        for array in (*events.ids, *events.features, events.time_ms, numbers, keys, *fields, *values):
            np.save(spill, array)
        np.save(spill, [piece.times, piece.ranks])
        np.save(spill, np.zeros(0) if events.propensity is None else events.propensity)
        for name in _OPTIONAL_TEXTS:
            for array in getattr(events, name) or blobs_of([]):
                np.save(spill, array)
    return _Run(offsets[::-1])


def _loaded(spill: IO[bytes], offset: int) -> _Ranked:
    """Reads one piece, in the order in which `_spilled` wrote its arrays."""
    spill.seek(offset)
    ids = Blobs(np.load(spill), np.load(spill))
    features = Rows(np.load(spill), np.load(spill), np.load(spill), np.load(spill))
    time_ms = np.load(spill)
    numbers = np.load(spill)
    keys = np.load(spill)
    fields = Blobs(np.load(spill), np.load(spill))
    values = Blobs(np.load(spill), np.load(spill))
    vocabulary = Vocabulary(keys, fields, values)
    kind = Events if len(numbers) == 3 else TimedEvents
    times, ranks = np.load(spill)
    propensity = np.load(spill)
    optional: dict[str, Any] = {"propensity": propensity if len(propensity) else None}
    for name in _OPTIONAL_TEXTS:
        texts = Blobs(np.load(spill), np.load(spill))
        optional[name] = texts if len(texts.bounds) > 1 else None
    events = kind(ids, time_ms, features, *numbers, **optional)
    return _Ranked(FileBatch(events, 0.0, lambda: vocabulary), times, ranks)


def _merged(runs: list[_Run], spill: IO[bytes]) -> Iterator[_Ranked]:
    """The events of all the runs in order, with one piece of each in memory."""
    while runs:
        heads = [run.head or _loaded(spill, run.offsets.pop()) for run in runs]
        # Nothing unread can come before the end of the piece that ends first.
        limit = min((head.times[-1], head.ranks[-1]) for head in heads)
        ready = []
        for run, head in zip(runs, heads, strict=True):
            count = head.count_up_to(*limit)
            if count:
                ready.append(head.slice(0, count))
            run.head = head.slice(count, len(head.ranks)) if count < len(head.ranks) else None
        yield _sorted(ready)
        runs = [run for run in runs if run.head or run.offsets]
