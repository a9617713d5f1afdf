"""CSV, TSV and their kin, MovieLens's `::` included."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from occfm.kernels.arrays import Bools, Ints
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.chunks import Chunk, Layout, text_column
from occfm_worker.datafiles.dialect import SEPARATORS, Dialect, find_dialect
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.numbers import SPREADSHEET_ERRORS
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.datafiles.splitting import SplitRecords, split_records
from occfm_worker.datafiles.text import MAX_RECORD_BYTES, blocks

_ROWS_THAT_SHOW_HASH_IS_DATA = 3
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean|summe|gesamt|totaal|totale)\s?:?", re.IGNORECASE)


class Delimited(Layout):
    def __init__(self, source: FileBytes, opening: bytes, options: DataOptions) -> None:
        super().__init__(source)
        self._dialect = dialect = find_dialect(opening, options)
        self._names = _column_names(dialect)
        self.named = dialect.names is not None
        self.localised = dialect.separator in (";", "\t")
        spelt = {mark: name for name, mark in SEPARATORS.items() if name.isalpha()}.get(dialect.separator)
        self.description = f"a table separated by {spelt + 's' if spelt else repr(dialect.separator)}, "
        self.description += f"header on line {dialect.header_line}" if self.named else "no header"
        if not self.named and dialect.first_line > 1:
            self.description += f", data from line {dialect.first_line}"

    def chunks(self) -> Iterator[Chunk]:
        dialect, rest, line = self._dialect, b"", self._dialect.first_line
        last: Chunk | None = None
        for block in blocks(self._source):
            titles = dialect.first_line - block.first_line
            text = rest + (block.text.split(b"\n", titles)[-1] if titles > 0 else block.text)
            records = split_records(text, line, dialect.separator, quotes=dialect.quotes)
            if records.stray_quote_line:
                raise BadDataError(
                    "text follows a closing quote, or a quote is not closed; "
                    'inside a quoted cell, write a quote as ""',
                    records.stray_quote_line,
                )
            rest, line = text[records.used_bytes :], records.next_line
            if len(rest) > MAX_RECORD_BYTES:
                break
            if len(kept := self._data_records(records)):
                firsts, lines = records.bounds[kept], records.lines[kept]
                data, starts, stops = records.cells
                starts, stops = (_by_column(edges, firsts, dialect.width) for edges in (starts, stops))
                columns = {
                    name: text_column(name, Cells(data, starts[place], stops[place]), lines)
                    for place, name in enumerate(self._names)
                }
                if last:
                    yield last
                last = Chunk(lines, columns, block.progress)
        if rest:
            raise BadDataError("a quote is opened and never closed", line)
        if last:
            _refuse_total(last)
            yield last

    def _data_records(self, records: SplitRecords) -> Ints:
        width, widths = self._dialect.width, np.diff(records.bounds)
        kept = ~self._comments(records, widths)
        wrong = kept & (widths < width)
        if (widths > width).any():
            filled_before = np.concatenate([[0], np.cumsum(records.cells.filled())])
            extras = np.minimum(records.bounds[:-1] + width, records.bounds[1:])
            wrong |= kept & (filled_before[records.bounds[1:]] > filled_before[extras])
        if wrong.any():
            record = int(wrong.argmax())
            cause = f"the row has {widths[record]} cell{'s' if widths[record] > 1 else ''}, "
            cause += f"but {'the header has' if self.named else 'most rows have'} {width}"
            if widths[record] > width:
                cause += f"; a value that holds {self._dialect.separator!r} needs quotes"
            raise BadDataError(cause, records.lines[record])
        return np.flatnonzero(kept)

    def _comments(self, records: SplitRecords, widths: Ints) -> Bools:
        """A line like `#ff0000,3,1` may be a comment or a row. The rest of the first column decides."""
        dialect, firsts = self._dialect, records.cells.take(records.bounds[:-1])
        hashed: Bools = firsts.data[firsts.starts] == ord("#")
        hashed &= firsts.data[firsts.starts - 1] != ord('"')
        full = np.flatnonzero(hashed & (widths == dialect.width))
        if dialect.first_column_is_text and dialect.hash_rows >= _ROWS_THAT_SHOW_HASH_IS_DATA:
            hashed[full] = False
            return hashed
        for record in full.tolist():
            if firsts.text(record).upper() in SPREADSHEET_ERRORS:
                hashed[record] = False
            elif dialect.first_column_is_text:
                raise BadDataError(
                    f"{quoted(firsts.text(record))} may begin a comment or a row; "
                    "put a space after the # of a comment, or quotes around a value",
                    records.lines[record],
                )
        return hashed


def _by_column(edges: Ints, firsts: Ints, width: int) -> Ints:
    """Shape (width, rows), from one value for each cell and the first cell of each row."""
    regular = len(edges) == len(firsts) * width
    return (edges.reshape(-1, width) if regular else edges[firsts[:, None] + np.arange(width)]).T.copy()


def _refuse_total(last: Chunk) -> None:
    column = next(iter(last.columns.values()))
    if _TOTAL.fullmatch(column.cells.text(-1)):
        hashes = column.cells.hashes()
        if np.count_nonzero(hashes == hashes[-1]) == 1:
            raise column.fault(-1, "begins what looks like a row of totals; remove that row")


def _column_names(dialect: Dialect) -> list[str]:
    """In lower case, so that a header's spelling does not change the features."""
    given = dialect.names or [""] * dialect.width
    names = [" ".join(name.lower().split()) or f"column{place}" for place, name in enumerate(given, 1)]
    if dialect.names and len(names[0]) > 1:
        names[0] = names[0].removeprefix("#")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise BadDataError(
            f"{count} columns are named {quoted(name)}; rename them, or find the header with --header",
            dialect.header_line,
        )
    return names
