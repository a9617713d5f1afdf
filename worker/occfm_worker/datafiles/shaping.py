"""A topic's `where` and `explode`, applied to the rows of a file."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from occfm.features.mapper import RecordMapper
from occfm.features.values import FeatureError
from occfm.kernels.arrays import Bools, Ints
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.inference.labels import ANY_OF, matches
from occfm_worker.datafiles.nested import row_group_of
from occfm_worker.datafiles.row_groups import Column, FileReader, RowGroup, column_at, text_column
from occfm_worker.settings.event_types import EventTypes
from occfm_worker.settings.input import TYPE, EventInput


class Shaper:
    """Explodes and filters row groups, which may leave one empty. `reader.skipped` counts the losses."""

    def __init__(self, settings: EventInput) -> None:
        self._settings = settings
        self.types = EventTypes(settings)
        self._unknown: set[str] = set()
        """The paths of conditions that only a topic can answer."""

    def start_pass(self) -> None:
        """Forgets the types that were counted, since the same rows will come again."""
        self.types = EventTypes(self._settings)

    def exploded(self, group: RowGroup, reader: FileReader) -> RowGroup:
        """A row for each item of the exploded array. A table has no array, so its rows are the items."""
        if not (self._settings.explode and group.records):
            return group
        mapper = RecordMapper((), tuple(self._settings.explode.split(".")))
        names = {*group.columns, *group.collections}
        records = group.records(names | {name.partition(".")[0] for name in names})
        items: list[dict[str, Any]] = []
        counts = []
        for record, line in zip(records, group.lines, strict=True):
            try:
                found = list(mapper.events_of(record))
            except FeatureError as error:
                raise BadDataError(f"{error}, which input.features.explode needs", line) from None
            items += found
            counts.append(len(found))
        reader.skipped["with no item to explode"] += counts.count(0)
        rows = np.arange(len(counts)).repeat(counts)
        exploded = row_group_of(items, group.lines[rows], group.progress, typed=reader.format != "jsonl")
        return exploded._replace(types=group.types and group.types.take(rows), is_exploded=True)

    def filtered(self, group: RowGroup, reader: FileReader) -> RowGroup:
        """The rows that meet `where`."""
        if not (reader.tabular and reader.named and len(group.lines)):
            return group
        kept = np.ones(len(group.lines), bool)
        for path, values in self._settings.where.items():
            kept &= self._meets(group, reader, path, values)
        if not kept.all():
            reader.skipped["left out by where"] += int(np.count_nonzero(~kept))
            group = _rows_of(group, kept)
        if self._settings.fields or self._settings.categorical:
            self._count_types(group)
        return group

    def warnings(self) -> list[str]:
        """Of conditions that no file can meet, and of mixed event types. Complete once the file is read."""
        warnings = []
        if unknown := sorted(self._unknown):
            warnings.append(f"The file does not keep {listed(unknown)}, so where goes without it.")
        return warnings + list(map(str, self.types.warnings()))

    def _meets(self, group: RowGroup, reader: FileReader, path: str, values: tuple[str, ...]) -> Bools:
        size = len(group.lines)
        if column := column_at(_with_types(group), path):
            return np.equal(column.by_row(matches(column, ANY_OF.join(values)), size), 1)
        if "@" in path:
            self._unknown.add(path)
            return np.ones(size, bool)
        if not (reader.nested or self._settings.is_of_item(path)):
            raise BadDataError(
                f"there is no column {quoted(path)}, which input.features.where names; if the rows are "
                "chosen already, use --set input.features.where={}"
            )
        return np.zeros(size, bool)

    def _count_types(self, group: RowGroup) -> None:
        for name, column in _with_types(group).items():
            if column.numbers is None and self.types.may_tell_type(name):
                for value, count in Counter(filter(None, column.cells.take(slice(1000)).texts())).items():
                    self.types.add(name, value, count)


def _with_types(group: RowGroup) -> dict[str, Column]:
    return group.columns | ({TYPE: text_column(TYPE, group.types, group.lines)} if group.types else {})


def _rows_of(group: RowGroup, kept: Bools) -> RowGroup:
    rows = np.flatnonzero(kept)
    records = group.records

    def kept_records(names: Collection[str]) -> list[dict[str, Any]]:
        assert records
        every = records(names)
        return [every[row] for row in rows.tolist()]

    columns = {name: _cells_of(column, kept) for name, column in group.columns.items()}
    return group._replace(
        lines=group.lines[rows],
        # The fields that only the other types have are gone with them.
        columns={name: column for name, column in columns.items() if len(column.lines)},
        features=tuple(each._replace(rows=each.rows.take(rows)) for each in group.features),
        records=records and kept_records,
        types=group.types and group.types.take(rows),
    )


def _cells_of(column: Column, kept: Bools) -> Column:
    new_rows = np.cumsum(kept) - 1
    all_values = column.values
    cells = kept if column.rows is None else kept[column.rows]

    def values() -> tuple[list[Any], Ints]:
        assert all_values
        distinct, places = all_values()
        return distinct, places[cells]

    return replace(
        column,
        spell=lambda: column.cells.take(cells),
        lines=column.lines[cells],
        rows=None if column.rows is None else new_rows[column.rows[cells]],
        numbers=None if column.numbers is None else column.numbers[cells],
        values=all_values and values,
    )
