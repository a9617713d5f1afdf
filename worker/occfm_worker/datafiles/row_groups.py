"""What every format is read into, before its columns are given a meaning."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from occfm.features.mapping import MappedField
from occfm.features.rows import Rows
from occfm.features.signature import Field
from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.datafiles.batch import Vocabulary, no_names
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.options import Format
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.datafiles.text import Block, blocks

Stored = Literal["unknown", "quoted", "text", "boolean", "bytes", "whole", "fractional", "time"]
"""`quoted` is JSON's text, which is often a number all the same."""


@dataclass(frozen=True)
class Column:
    """A column's values in one row group. An empty cell is an absent value."""

    name: str
    spell: Callable[[], Cells]
    """Makes the values' text, which a column of stored numbers may never need."""
    lines: Ints
    """The line of each cell."""
    rows: Ints | None = None
    """The row of each cell, never falling. None if there is exactly one cell for each row."""
    stored: Stored = "unknown"
    """The type that the file declares. A `time` is spelt in milliseconds."""
    numbers: Floats | None = None
    """The values, with NaN for absent ones, if the file stores numbers and so nothing needs parsing."""
    flat: bool = True
    """False if it was gathered from nested records, which a mapping must then take apart itself."""
    values: Callable[[], tuple[list[Any], Ints]] | None = None
    """Unless the file holds only text: Python's values, None among them, and the place of each cell's."""
    of_list: Field | None = None
    """The list that the values are items of, with the kind that they have there."""

    @cached_property
    def cells(self) -> Cells:
        """The values as text."""
        return self.spell()

    def fault(self, cell: int, cause: str) -> BadDataError:
        """An error that shows one cell, and says what is wrong with it."""
        text = self.cells.text(cell)
        return BadDataError(f"{quoted(text)} in column {quoted(self.name)} {cause}", self.lines[cell])

    def refuse(self, wrong: Bools, cause: str) -> None:
        """Raise the fault of the first cell that is wrong, if any is."""
        if wrong.any():
            raise self.fault(int(wrong.argmax()), cause)

    def by_row(self, values: Floats, size: int) -> Floats:
        """For a column that may have one value a row at most: its values, with NaN in the other rows."""
        if self.rows is None:
            return values
        self.refuse(np.diff(self.rows, prepend=-1) == 0, "is a second value, where one is expected")
        spread = np.full(size, np.nan)
        spread[self.rows] = values
        return spread


class Features(NamedTuple):
    """The features of a row group, and a way to get their names."""

    rows: Rows
    spell: Callable[[], Vocabulary] = no_names


class RowGroup(NamedTuple):
    """Consecutive rows of a file, as columns."""

    lines: Ints
    """The line of each row. In a format without lines, the row's own number."""
    columns: dict[str, Column]
    progress: float
    features: tuple[Features, ...] = ()
    """Those that the format itself defines, so that they need no role."""
    records: Callable[[Collection[str]], list[dict[str, Any]]] | None = None
    """In a format that nests: the rows, with at least these of their top-level fields."""
    collections: Collection[str] = ()
    """The names of Parquet's lists and maps, which may have no column in this group."""
    types: Cells | None = None
    """In an Avro container: the full name of each row's record."""
    indexed_fields: Collection[MappedField] = ()
    """In a format that nests: what a mapping must list to find the `features`."""
    is_exploded: bool = False
    """Whether the rows are the items of records. Those of one record have the same line."""

    def refuse(self, wrong: Bools, cause: str) -> None:
        """Raise a fault at the first row that is wrong, if any is."""
        if wrong.any():
            raise BadDataError(cause, self.lines[wrong.argmax()])


class FileReader(ABC):
    """Reads one file in one format, and holds all that was detected about its use of that format."""

    format: Format
    description: str
    is_guessed = False
    """Whether neither a flag nor a binary file's first bytes gave the format."""
    unit = "line"
    """What a position in the file is called."""
    named = True
    """Whether the columns have names of their own."""
    tabular = True
    """Whether features come from columns, so that a mapping can choose among them."""
    nested = False
    """Whether records may differ in their fields."""
    localised = False
    """Whether the file may come from a spreadsheet in a country that writes 1.234 for 1,234."""
    no_features: Collection[str] = ()
    """The columns that the format has for another purpose."""

    def __init__(self, source: FileBytes) -> None:
        self._source = source
        self.compression = source.compression
        self.skipped: Counter[str] = Counter()
        """Lines that were not rows, by reason."""

    @abstractmethod
    def row_groups(self) -> Iterator[RowGroup]:
        """The file's rows, from its start at each call. No group is empty."""


class LineReader(FileReader):
    """A text format whose rows take one line each."""

    def row_groups(self) -> Iterator[RowGroup]:
        for block in blocks(self._source):
            group = self._read(block)
            if skipped := block.lines - len(group.lines):
                blank = len(re.findall(r"^[^\S\n]*\n", block.text, re.MULTILINE))
                self.skipped.update(blank=blank, comment=skipped - blank)
            if len(group.lines):
                yield group

    @abstractmethod
    def _read(self, block: Block) -> RowGroup: ...


def column_at(columns: dict[str, Column], path: str) -> Column | None:
    """The column of a mapping's path, in any letter case, since databases export names in capitals."""
    alike = (column for name, column in columns.items() if name.casefold() == path.casefold())
    return columns.get(path) or next(alike, None)


def text_column(name: str, cells: Cells, lines: Ints, rows: Ints | None = None) -> Column:
    """A column whose text is at hand."""
    return Column(name, lambda: cells, lines, rows)
