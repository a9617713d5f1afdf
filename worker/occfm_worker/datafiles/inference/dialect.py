"""One look at a table's first lines, to find its separator, its header, and the titles above that.

A header is known by contrast: it has words where the rows far below it have values.
"""

import re
from collections import Counter
from itertools import filterfalse, islice
from typing import NamedTuple

from occfm.features.values import is_missing
from occfm_worker.datafiles.faults import BadDataError, NoRowsError, quoted
from occfm_worker.datafiles.inference.labels import LABEL_WORDS
from occfm_worker.datafiles.inference.naming import label_rank
from occfm_worker.datafiles.inference.numbers import SPREADSHEET_ERRORS
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.quoting import BLANKS, MISQUOTED, CsvSyntax

_SEPARATORS = {"tab": "\t", "::": "::", "semicolon": ";", "comma": ",", "pipe": "|", "space": BLANKS}
_OFTEN_UNQUOTED = ("\t", "::")
_SAMPLE_ROWS = 120
_MOST_TITLES = 50
_CELLS_JUDGED = 16
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_BEGINS_AS_A_NUMBER = re.compile(r"[-+]?[$€£]?[.,]?\d")
_REMARK = re.compile(r"#([ #]|$)")


class TableRow(NamedTuple):
    """A record that is not blank: its line, its text as it was written, and its cells."""

    line: int
    text: str
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many of the cells are not empty."""
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        """How many cells there are, up to the last that is not empty."""
        return max(place + 1 for place, cell in enumerate(self.cells) if cell)

    @property
    def has_only_values(self) -> bool:
        return all(_is_value(cell) for cell in self.cells if cell)


class TableBody:
    """What rows of data look like, judged by the later half of a sample, which lies below any title."""

    def __init__(self, sample: list[TableRow]) -> None:
        later = sample[len(sample) // 2 :]
        self.width = Counter(len(row.cells) for row in later).most_common(1)[0][0]
        typical = [row for row in later if len(row.cells) == self.width]
        self.reach = max(row.reach for row in typical)
        columns = [list(filter(None, column)) for column in zip(*(row.cells for row in typical), strict=True)]
        self._seen = [set(column) for column in columns]
        self._used_columns = sum(map(bool, columns))
        self._value_columns = {place for place, column in enumerate(columns) if _holds_values(column)}

    def is_comment(self, row: TableRow, width: int) -> bool:
        """Whether a line that begins with # is a comment. It is a row if its cells suit all the columns."""
        if len(row.cells) < width or row.reach > width:
            return True
        if row.cells[0].upper() in SPREADSHEET_ERRORS:
            return False
        return 0 in self._value_columns or not self._is_data(row)

    def is_caption(self, row: TableRow) -> bool:
        """Whether a row has words alone where there should be several values, as a row of units does."""
        words_alone = not (any(map(_is_value, row.cells)) or self._repeats_a_cell(row))
        return len(self._value_columns) > 1 and words_alone and not row.cells[0].startswith("#")

    def header_among(self, rows: list[TableRow]) -> TableRow | None:
        """The likeliest of the rows above the data that name nearly every column."""
        candidates = []
        for row in rows:
            if self._is_data(row) and not _numbers_the_columns(row):
                # A title may hold a date or a number too, but leaves most of its cells empty.
                if row.filled > max(self._used_columns / 2, 2) or row.filled >= self._used_columns:
                    break
                continue
            is_comment = row.cells[0].startswith("#") and len(row.cells) != self.width
            if row.filled >= max(self._used_columns - 1, 2) and not is_comment:
                candidates.append(row)
        return max(candidates, key=self._merit_as_header, default=None)

    def first_line(self, rows: list[TableRow]) -> int:
        """Where data with no header begins. A doubtful row is data, to be reported if it is bad."""
        for row in rows:
            if row.cells[0].startswith("#") and self.is_comment(row, self.width):
                continue
            begins_as_data = 0 in self._value_columns and _is_value(row.cells[0])
            well_filled = row.filled > min(self._used_columns / 2, 2) or begins_as_data
            if (len(row.cells) == self.width and well_filled) or row.has_only_values:
                return row.line
        return rows[0].line

    def _is_data(self, row: TableRow) -> bool:
        """Whether the row has values in at least half of the places where the body has."""
        if not self._value_columns:
            return self._repeats_a_cell(row)
        fits = [
            self._fits(place, cell)
            for place, cell in enumerate(row.cells)
            if cell and place in self._value_columns
        ]
        return 2 * sum(fits) >= max(len(fits), 1)

    def _fits(self, place: int, cell: str) -> bool:
        if cell.lower() not in LABEL_WORDS:
            return _is_value(cell) or is_missing(cell)
        # `y` is a value above `y` and `n`, but a name above numbers, or above `yes` and `no`.
        return any(
            seen.lower() in LABEL_WORDS and (len(seen) == 1) == (len(cell) == 1) for seen in self._seen[place]
        )

    def _repeats_a_cell(self, row: TableRow) -> bool:
        return any(cell in seen for cell, seen in zip(row.cells, self._seen, strict=False))

    def _merit_as_header(self, row: TableRow) -> tuple[bool, bool, bool, int]:
        names = list(filter(None, row.cells))
        spans_the_body = self.reach <= len(row.cells) and row.reach <= self.width
        are_distinct = len(set(names)) == len(names)
        return spans_the_body, are_distinct, _names_a_label(row), len(names)


class Dialect(NamedTuple):
    """How one table is written."""

    syntax: CsvSyntax
    header: TableRow | None
    first_line: int
    """Where the data begins. All before it is title, comment or header."""
    body: TableBody

    @property
    def width(self) -> int:
        """How many columns the table has."""
        return len(self.header.cells) if self.header else self.body.width

    @property
    def written_width(self) -> int:
        """How many cells most rows have. Some exports add empty ones beyond the header."""
        return max(self.width, self.body.width)

    @property
    def title_lines(self) -> int:
        """How many lines stand above the header, or above the data if there is none."""
        return (self.header.line if self.header else self.first_line) - 1

    def is_comment(self, record: str) -> bool:
        """Whether a record that begins with # is a comment, and not a row."""
        return self.body.is_comment(TableRow(0, record, self.syntax.cells(record)), self.width)

    def describe(self) -> str:
        """The dialect in words, such as "a table separated by tabs, no header"."""
        plurals = {separator: f"{name}s" for name, separator in _SEPARATORS.items() if name.isalpha()}
        table = f"a table separated by {plurals.get(self.syntax.separator, repr(self.syntax.separator))}"
        if self.header:
            return f"{table}, header on line {self.header.line}"
        if self.first_line > 1:
            return f"{table}, no header, data from line {self.first_line}"
        return f"{table}, no header"


def find_dialect(text: str, options: DataOptions, expected_names: list[str]) -> Dialect:
    """The dialect of the table that begins with `text`, as far as `options` leave it open.

    `expected_names` are the columns of the first file, if this is a later one of several.
    """
    hint = _EXCEL_HINT.match(text)
    if hint:
        text = _blank_above(text, 2)
    if options.header:
        text = _blank_above(text, options.header)
    separator = _given_separator(options) or (hint[1] if hint else _best_separator(text))
    syntax = CsvSyntax(separator, quotes=separator not in _OFTEN_UNQUOTED or _quotes_pair_up(text, separator))

    rows, remarks = _sample(text, syntax)
    if not rows:
        raise NoRowsError("there are no rows of data")
    if len(rows) == 1 and syntax.is_misquoted(rows[0].text):
        raise BadDataError(MISQUOTED, rows[0].line)
    if len(rows) == 1 and _is_lone_header(rows[0], expected_names):
        raise NoRowsError("there is a header, but no rows of data")
    body = TableBody(rows)
    first_line = body.first_line(sorted(rows + remarks))

    if options.header is None:
        header = (
            _row_naming(options.label, rows[:_MOST_TITLES])
            or body.header_among(rows[:_MOST_TITLES])
            or _commented_header(text, first_line - 1, separator, body.width)
        )
    else:
        header = _uncommented_row(text, options.header, separator)
    if header is None:
        return Dialect(syntax, None, first_line, body)

    header = header._replace(cells=header.cells[: max(header.reach, body.reach)])
    first_line = header.line + header.text.count("\n") + 1
    below = next((row for row in rows if row.line >= first_line), None)
    if below and below.text != header.text and body.is_caption(below):
        raise BadDataError(
            "this looks like a row of units or a second header, not data; remove it", below.line
        )
    return Dialect(syntax, header, first_line, body)


def _sample(text: str, syntax: CsvSyntax) -> tuple[list[TableRow], list[TableRow]]:
    """The first rows that are not blank and, apart from those, the remarks: lines like `# text`."""
    records = syntax.records(text, 1, 1 + text.count("\n"))
    # A row whose quote is never closed is still a row, or its file would pass for one with only a header.
    texts = [*records.texts, records.unfinished.partition("\n")[0]]
    rows: list[TableRow] = []
    remarks: list[TableRow] = []
    for line, record in zip([*records.lines.tolist(), records.next_line], texts, strict=True):
        cells = syntax.cells(record)
        if any(cells):
            (remarks if _REMARK.match(record) else rows).append(TableRow(line, record, cells))
        if len(rows) == _SAMPLE_ROWS:
            break
    if len(rows) == 1:
        # The one row may be the header of a table whose first column holds texts like `# 1`.
        header = rows[0]
        rows += [row for row in remarks if row.line > header.line and len(row.cells) == len(header.cells)]
    return rows[:_SAMPLE_ROWS], remarks[:_SAMPLE_ROWS]


def _blank_above(text: str, line: int) -> str:
    """The text with the lines above this one emptied, so that the others keep their numbers."""
    pieces = text.split("\n", line - 1)
    return "\n" * (line - 1) + "".join(pieces[line - 1 :])


def _given_separator(options: DataOptions) -> str | None:
    if options.separator is None:
        return None
    separator = _SEPARATORS.get(options.separator.lower(), options.separator).replace("\\t", "\t")
    if not re.fullmatch(r'\t| |[^\s"]+', separator):
        raise BadDataError(f"--separator {quoted(separator)} cannot separate cells")
    return separator


class _Fit(NamedTuple):
    """A separator cuts this many of the sample's rows into the same number of cells."""

    rows: int
    width: int


def _best_separator(text: str) -> str:
    """Of those that cut nearly the most lines into one number of cells, the one that gives the most cells."""
    tried = {separator: _fit(text, separator) for separator in _SEPARATORS.values() if separator != BLANKS}
    fits = {separator: fit for separator, fit in tried.items() if fit.rows}
    most_rows = max((fit.rows for fit in fits.values()), default=0)
    # Spaces and commas also occur inside dates, texts and numbers, so they must fit better to be chosen.
    rows_to_beat = 2 * most_rows + 2 if fits else 0
    if rows_to_beat < _SAMPLE_ROWS and _fit(text, BLANKS).rows > rows_to_beat:
        return BLANKS
    if not fits:
        raise BadDataError(
            "no separator cuts the lines into columns; name it with --separator, or give --format"
        )

    def merit(separator: str) -> tuple[int, int]:
        handicap = 1 if separator == "," else 0
        return fits[separator].width - handicap, fits[separator].rows

    return max((separator for separator, fit in fits.items() if fit.rows >= 0.8 * most_rows), key=merit)


def _fit(text: str, separator: str) -> _Fit:
    best = _Fit(0, 0)
    if separator != BLANKS and separator not in text:
        return best
    # A quote that is never closed hides the rows below it, and with them the evidence for this separator.
    quote_count = text.count('"')
    quotes_in_doubt = quote_count % 2 == 1 or (quote_count > 0 and separator in _OFTEN_UNQUOTED)
    for quotes in (True, False) if quotes_in_doubt else (True,):
        rows, _ = _sample(text, CsvSyntax(separator, quotes=quotes))
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        best = max([best, *(_Fit(count, width) for width, count in widths.items())])
    return best


def _quotes_pair_up(text: str, separator: str) -> bool:
    """Whether quotes enclose cells. In many files with tabs, they are characters like any other."""
    if '"' not in text:
        return True
    if '"\n' not in text and f'"{separator}' not in text:
        return False
    syntax = CsvSyntax(separator)
    records = syntax.records(text, 1, 1 + text.count("\n"))
    unchecked = (records.texts[place] for place in records.unchecked)
    return not any(syntax.is_misquoted(record) for record in unchecked if not record.startswith("#"))


def _is_lone_header(row: TableRow, expected_names: list[str]) -> bool:
    """Whether the only row of a file is no data."""
    if any(_is_value(cell) and not cell.isalpha() for cell in row.cells):
        return False
    has_every_column = len(row.cells) == len(expected_names)
    names_most_columns = 2 * len(set(row.cells) & set(expected_names)) >= len(expected_names)
    return names_most_columns or not has_every_column


def _row_naming(label: str | None, rows: list[TableRow]) -> TableRow | None:
    """The first row that holds the name that --label gives."""
    if label is None or label.isdecimal():
        return None
    return next((row for row in rows if row.filled > 1 and label.lower() in map(str.lower, row.cells)), None)


def _uncommented_row(text: str, line: int, separator: str) -> TableRow | None:
    """The row that begins on this line, without any `# ` before it. There is none on line 0."""
    if line == 0:
        return None
    from_line = re.sub(r"^(\n*)#+ +", r"\1", _blank_above(text, line))
    rows, _ = _sample(from_line, CsvSyntax(separator))
    return rows[0] if rows and rows[0].line == line else None


def _commented_header(text: str, line: int, separator: str, width: int) -> TableRow | None:
    """numpy writes a header as `# user,item,label`."""
    row = _uncommented_row(text, line, separator)
    if row is None or len(row.cells) != width or not _names_a_label(row):
        return None
    return row if all(re.fullmatch(r"[^\W\d][\w.-]*", cell) for cell in row.cells) else None


def _names_a_label(row: TableRow) -> bool:
    return any(label_rank(cell) is not None for cell in row.cells)


def _numbers_the_columns(row: TableRow) -> bool:
    """pandas writes 0, 1, 2 and so on above columns that have no names."""
    return row.filled >= 4 and list(filter(None, row.cells)) == list(map(str, range(row.filled)))


def _is_value(cell: str) -> bool:
    """A number, a date, or a word such as `yes`: what a column is seldom called."""
    return bool(_BEGINS_AS_A_NUMBER.match(cell)) or cell.lower() in LABEL_WORDS


def _holds_values(cells: list[str]) -> bool:
    judged = list(islice(filterfalse(is_missing, cells), _CELLS_JUDGED))
    return sum(map(_is_value, judged)) > 0.8 * len(judged)
