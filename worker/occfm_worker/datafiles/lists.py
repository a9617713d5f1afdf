"""The lists in a file: what each row's is called, and how the rows of one are kept together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from occfm.features.values import is_missing
from occfm.kernels.arrays import Bools, Ints
from occfm_worker.datafiles.batch import FileBatch, merged_vocabulary, numbered_ids
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.row_groups import Column, RowGroup
from occfm_worker.engine.lists import list_keys
from occfm_worker.engine.records import LIST_ENDS, LIST_GOES_ON, Blobs, blobs_of

_LONGEST_WORD_FOR_NOTHING = 4


def list_names(group: RowGroup, column: str | None, first_row: int) -> Blobs | None:
    """Each row's value in the column or, with none, the id of the first item of its record.

    None if the file has no lists. `first_row` is the number of the group's first row in the file.
    """
    size = len(group.lines)
    if column is not None:
        found = group.columns.get(column)
        return blobs_of([b""] * size) if found is None else texts_by_row(found, size)
    if not group.is_exploded:
        return None
    starts_record = np.diff(group.lines, prepend=-1) != 0
    return numbered_ids(first_row, size).take(np.flatnonzero(starts_record)[np.cumsum(starts_record) - 1])


def texts_by_row(column: Column, size: int) -> Blobs:
    """The text of a column that has one value a row at most. It is empty for none, and for `NA` or `null`."""
    cells = column.cells
    is_short = cells.stops - cells.starts <= _LONGEST_WORD_FOR_NOTHING
    suspects = np.flatnonzero(is_short & ~cells.all_digits())
    if len(suspects):
        cells = cells.rewritten(suspects, lambda text, _: "" if is_missing(text) else text)
    texts = cells.packed()
    if column.rows is None:
        return texts
    starts, stops = (
        np.nan_to_num(column.by_row(edges.astype(float), size)).astype(np.int64)
        for edges in (texts.bounds[:-1], texts.bounds[1:])
    )
    return Cells(texts.data, starts, stops).packed()


class ListStarts(NamedTuple):
    """Where the lists of a file begin. Each array has the shape (lists,), in the order of the keys."""

    keys: Ints
    times_ms: Ints
    """The earliest of a list's rows."""
    rows: Ints
    """The first of its rows, counted from zero."""
    are_scattered: bool
    """Whether some list has rows that are not next to each other."""
    longest_ms: int
    """The most time between two rows of one list."""

    def of(self, keys: Ints, times_ms: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The first time and the first row of each one's list. A row that is in none keeps its own."""
        if not len(self.keys):
            return times_ms, rows
        found = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        is_listed = self.keys[found] == keys
        return np.where(is_listed, self.times_ms[found], times_ms), np.where(
            is_listed, self.rows[found], rows
        )


class ListSurvey:
    """Watches a whole file to find where its lists begin. It keeps 40 bytes for each run of rows."""

    def __init__(self) -> None:
        self._runs: list[Ints] = []
        """Batches of the shape (5, runs): the key, the first row, the size, and the least and most time."""
        self._rows = 0

    def add(self, names: Blobs, times_ms: Ints) -> None:
        """Takes the next rows."""
        keys = list_keys(names)
        starts = np.flatnonzero(_starts_list(keys))
        sizes = np.diff(starts, append=len(keys))
        earliest, latest = np.minimum.reduceat(times_ms, starts), np.maximum.reduceat(times_ms, starts)
        runs = np.array([keys[starts], self._rows + starts, sizes, earliest, latest])
        self._runs.append(runs[:, runs[0] != 0])
        self._rows += len(keys)

    def starts(self) -> ListStarts | None:
        """None if no rows were added."""
        if not self._runs:
            return None
        runs = np.concatenate(self._runs, axis=1)
        keys, rows, sizes, earliest, latest = runs[:, np.argsort(runs[0], kind="stable")]
        is_first = _starts_list(keys)
        firsts = np.flatnonzero(is_first)
        follows_on = rows == np.roll(rows + sizes, 1)
        first_ms = np.minimum.reduceat(earliest, firsts)
        spans_ms = np.maximum.reduceat(latest, firsts) - first_ms
        are_scattered = not (is_first | follows_on).all()
        return ListStarts(keys[firsts], first_ms, rows[firsts], are_scattered, int(spans_ms.max(initial=0)))


def in_whole_lists(batches: Iterable[FileBatch]) -> Iterator[FileBatch]:
    """The same rows, in which each list's are together, cut between lists and with each list's end marked."""
    held: list[FileBatch] = []
    last_key = 0
    for batch in batches:
        if batch.events.group is None:
            yield batch
            continue
        keys = list_keys(batch.events.group)
        starts = np.flatnonzero(_starts_list(np.append(last_key, keys))[1:])
        last_key = keys[-1]
        if len(starts):
            cut = int(starts[-1])
            if held or cut:
                yield _joined([*held, replace(batch, events=batch.events.slice(0, cut))])
            held = []
            batch = replace(batch, events=batch.events.slice(cut, len(keys)))
        held.append(batch)
    if held:
        yield _joined(held)


def _joined(parts: Sequence[FileBatch]) -> FileBatch:
    events = type(parts[0].events).concat([part.events for part in parts])
    assert events.group is not None
    is_last = np.roll(_starts_list(list_keys(events.group)), -1)
    events = replace(events, rest_of_list=np.where(is_last, LIST_ENDS, LIST_GOES_ON))
    spells = [part.spell for part in parts]
    return FileBatch(events, parts[-1].progress, lambda: merged_vocabulary([spell() for spell in spells]))


def _starts_list(keys: Ints) -> Bools:
    """A row that is in no list stands alone."""
    starts: Bools = (np.diff(keys, prepend=0) != 0) | (keys == 0)
    return starts
