"""Finding a table's separator, its header and the titles above it, from its first lines."""

import re
from collections import Counter
from itertools import filterfalse, islice, pairwise
from typing import NamedTuple

from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.labels import LABEL_WORDS
from occfm_worker.datafiles.naming import label_rank
from occfm_worker.datafiles.numbers import is_missing
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.splitting import BLANKS, split_records

SEPARATORS = {"tab": "\t", "::": "::", "semicolon": ";", "comma": ",", "pipe": "|", "space": BLANKS}

_SAMPLE_RECORDS = 120
_CELLS_JUDGED = 16
_MOST_TITLES = 50
_VALUE_LIKE = re.compile(r"[-+]?[$€£]?[.,]?\d")
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?\n', re.IGNORECASE)


class Dialect(NamedTuple):
    separator: str
    quotes: bool
    """False where a quote is an ordinary character, as in many files that are separated by tabs."""
    names: list[str] | None
    width: int
    header_line: int
    first_line: int
    """Where the data begins. All before it is title, comment or header."""
    first_column_is_text: bool
    hash_rows: int
    """How many full rows of the sample begin with #."""


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        return max(place + 1 for place, cell in enumerate(self.cells) if cell)


def find_dialect(text: bytes, options: DataOptions) -> Dialect:
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() - 1 :]
    if options.header:
        text = b"\n" * (options.header - 1) + b"".join(text.splitlines(True)[options.header - 1 :])
    separator = _given_separator(options) or (hint[1].decode() if hint else _best_separator(text))
    whole = split_records(text, 1, separator)
    quotes = separator not in ("\t", "::") or not (whole.stray_quote_line or _opens_only(text, separator))
    rows = _rows(text, separator, quotes)
    if not rows:
        raise BadDataError("there are no rows of data")
    if len(rows) == 1 and not any(map(_VALUE_LIKE.match, rows[0].cells)):
        raise BadDataError("there is a header, but no rows of data")
    shape = _Shape(rows)
    header = None
    if options.header:
        header = _uncommented(text, options.header, separator)
    elif options.header is None:
        header = (
            _naming_the_label(rows, options.label)
            or shape.header(rows)
            or _commented_header(text, shape.first_data(rows), separator, shape)
        )
    if header:
        names = header.cells[: max(header.reach, shape.reach)]
        width, header_line, first_line = len(names), header.line, header.line + 1
        first_line += sum(name.count("\n") for name in names)
        below = next((row for row in rows if row.line >= first_line), None)
        if below and shape.is_caption(below):
            raise BadDataError(
                "this looks like a row of units or a second header, not data; remove it", below.line
            )
    else:
        names, width, header_line, first_line = None, shape.width, 0, shape.first_data(rows)
    hash_rows = sum(row.cells[0].startswith("#") and len(row.cells) == width for row in rows if row != header)
    return Dialect(separator, quotes, names, width, header_line, first_line, 0 not in shape.typed, hash_rows)


def _given_separator(options: DataOptions) -> str | None:
    if options.separator is None:
        return None
    separator = SEPARATORS.get(options.separator.lower(), options.separator).replace("\\t", "\t")
    if not re.fullmatch(r'\t| |[^\s"]+', separator):
        raise BadDataError(f"--separator {quoted(separator)} cannot separate cells")
    return separator


def _opens_only(text: bytes, separator: str) -> bool:
    """Whether some cell begins with a quote, while none ends with one."""
    return b'"' in text and b'"\n' not in text and b'"' + separator.encode() not in text


def _rows(text: bytes, separator: str, quotes: bool) -> list[_Row]:
    records = split_records(text, 1, separator, quotes=quotes)
    bounds = records.bounds[: _SAMPLE_RECORDS + 1].tolist()
    texts = records.cells.take(slice(bounds[-1])).texts()
    return [
        _Row(line, texts[start:stop])
        for line, (start, stop) in zip(records.lines.tolist(), pairwise(bounds), strict=False)
    ]


def _best_separator(text: bytes) -> str:
    """Of those that cut nearly the most lines into one number of cells, the one that gives the most cells."""
    fits: dict[str, tuple[int, int]] = {}
    for separator in (mark for mark in SEPARATORS.values() if mark == BLANKS or mark.encode() in text):
        for quotes in (True, False) if separator in ("\t", "::") and b'"' in text else (True,):
            bounds = split_records(text, 1, separator, quotes=quotes).bounds[: _SAMPLE_RECORDS + 1]
            widths = Counter(width for width in (bounds[1:] - bounds[:-1]).tolist() if width > 1)
            if widths:
                fit = max((count, width) for width, count in widths.items())
                fits[separator] = max(fit, fits.get(separator, fit))
    if not fits:
        raise BadDataError("no separator cuts the lines into columns; name it with --separator")
    # Spaces and commas also occur inside dates, texts and numbers, so they must fit better to be chosen.
    spaced_rows, _ = fits.pop(BLANKS, (0, 0))
    most_rows = max((count for count, _ in fits.values()), default=0)
    if spaced_rows > 2 * most_rows + 2 or not fits:
        return BLANKS
    likely = [separator for separator, (count, _) in fits.items() if count >= 0.8 * most_rows]
    return max(likely, key=lambda mark: (fits[mark][1] - (mark == ","), fits[mark][0]))


def _is_value(cell: str) -> bool:
    return bool(_VALUE_LIKE.match(cell)) or cell.lower() in LABEL_WORDS


class _Shape:
    """What the rows of data look like, judged by the later rows of the sample."""

    def __init__(self, rows: list[_Row]) -> None:
        later = rows[len(rows) // 2 :]
        self.width = Counter(len(row.cells) for row in later).most_common(1)[0][0]
        later = [row for row in later if len(row.cells) == self.width]
        self.reach = max(row.reach for row in later)
        columns = [
            [cell for cell in column if cell] for column in zip(*(r.cells for r in later), strict=True)
        ]
        self.used = sum(map(bool, columns))
        self._values = [set(column) for column in columns]
        present = [list(islice(filterfalse(is_missing, column), _CELLS_JUDGED)) for column in columns]
        self.typed = {
            place for place, cells in enumerate(present) if sum(map(_is_value, cells)) > 0.8 * len(cells)
        }

    def is_data(self, row: _Row) -> bool:
        if not self.typed:
            return self._shares_a_word(row)
        judged = [
            self._conforms(place, cell)
            for place, cell in enumerate(row.cells)
            if place in self.typed and cell
        ]
        return 2 * sum(judged) >= max(len(judged), 1)

    def _conforms(self, place: int, cell: str) -> bool:
        if cell.lower() not in LABEL_WORDS:
            return _is_value(cell) or is_missing(cell)
        # Above numbers, or above yes and no, `y` is a name.
        lengths = {len(value) == 1 for value in self._values[place] if value.lower() in LABEL_WORDS}
        return (len(cell) == 1) in lengths

    def is_caption(self, row: _Row) -> bool:
        return (
            len(self.typed) > 1
            and not row.cells[0].startswith("#")
            and not (any(map(_is_value, row.cells)) or self._shares_a_word(row))
        )

    def _shares_a_word(self, row: _Row) -> bool:
        return any(cell in values for cell, values in zip(row.cells, self._values, strict=False))

    def header(self, rows: list[_Row]) -> _Row | None:
        candidates = []
        for row in rows[:_MOST_TITLES]:
            # pandas numbers the columns that have no names.
            numbered = row.filled >= 4 and [c for c in row.cells if c] == list(map(str, range(row.filled)))
            if numbered or not self.is_data(row):
                if row.filled >= max(self.used - 1, 2) and not self._is_comment(row):
                    candidates.append(row)
            elif row.filled > max(self.used / 2, 2) or row.filled >= self.used:
                break
        return max(candidates, key=self._header_merit, default=None)

    def _is_comment(self, row: _Row) -> bool:
        return row.cells[0].startswith("#") and len(row.cells) != self.width

    def _header_merit(self, row: _Row) -> tuple[bool, bool, bool, int]:
        names = [cell for cell in row.cells if cell]
        has_label = any(label_rank(name) is not None for name in names)
        fits = self.reach <= len(row.cells) and row.reach <= self.width
        return fits, len(set(names)) == len(names), has_label, len(names)

    def first_data(self, rows: list[_Row]) -> int:
        """Only what is clearly a title is passed over. A doubtful row stays, and is reported if it is bad."""
        for row in rows:
            begins_as_data = 0 in self.typed and _is_value(row.cells[0])
            full = len(row.cells) == self.width and (row.filled > min(self.used / 2, 2) or begins_as_data)
            if full or all(_is_value(cell) for cell in row.cells if cell):
                return row.line
        return rows[0].line


def _naming_the_label(rows: list[_Row], label: str | None) -> _Row | None:
    if label is None or label.isdecimal():
        return None
    named = (row for row in rows[:_MOST_TITLES] if row.filled > 1)
    return next((row for row in named if label.lower() in map(str.lower, row.cells)), None)


def _uncommented(text: bytes, line: int, separator: str) -> _Row | None:
    rest = b"".join(text.splitlines(True)[line - 1 :])
    rows = _rows(re.sub(rb"^#+ +", b"", rest), separator, quotes=True)
    return _Row(line, rows[0].cells) if rows and rows[0].line == 1 else None


def _commented_header(text: bytes, first_data: int, separator: str, shape: _Shape) -> _Row | None:
    """numpy writes a header as `# user,item,label`."""
    row = _uncommented(text, first_data - 1, separator) if first_data > 1 else None
    if row is None or len(row.cells) != shape.width or not any(label_rank(c) is not None for c in row.cells):
        return None
    return row if all(re.fullmatch(r"[^\W\d][\w.-]*", cell) for cell in row.cells) else None
