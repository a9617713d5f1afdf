"""Cutting delimited text into records and cells."""

from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bytes, Ints
from occfm.kernels.jit import kernel
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.text import count_byte, writable

BLANKS = " "
"""The separator that stands for any run of spaces and tabs."""

_NEWLINE, _SPACE, _TAB, _QUOTE, _HASH = b'\n \t"#'


class SplitRecords(NamedTuple):
    """Record r holds cells `bounds[r]:bounds[r + 1]`. Blank records and plain comments are left out."""

    cells: Cells
    bounds: Ints
    lines: Ints
    used_bytes: int
    """Short of the whole text if a quote is still open at its end."""
    next_line: int
    stray_quote_line: int
    """The first line on which text follows a closing quote, or zero."""


def split_records(text: bytes, first_line: int, separator: str, *, quotes: bool = True) -> SplitRecords:
    lines = count_byte(text, "\n")
    most = lines + count_byte(text, separator[0]) + (count_byte(text, "\t") if separator == BLANKS else 0)
    cells = Cells(writable(text), np.empty(most, np.int64), np.empty(most, np.int64))
    bounds, numbers = np.zeros(lines + 1, np.int64), np.empty(lines, np.int64)
    mark = writable(separator.encode())
    count, used, line, stray = _split(*cells, bounds, numbers, mark, _QUOTE if quotes else -1, first_line)
    return SplitRecords(
        cells.take(slice(bounds[count])), bounds[: count + 1], numbers[:count], used, line, stray
    )


@kernel
def _split(
    data: Bytes, starts: Ints, stops: Ints, bounds: Ints, lines: Ints, mark: Bytes, quote: int, line: int
) -> tuple[int, int, int, int]:
    """Cells lose the blanks around them. Doubled quotes are undone in place. The text ends with a newline."""
    lead, runs = mark[0], mark[0] == _SPACE
    other_lead = _TAB if runs else lead
    padding = _SPACE if lead == _TAB else _TAB
    position = record = stray = 0
    while position < len(data):
        record_start, cell, filled, inner_lines = position, bounds[record], False, 0
        comment = data[position] == _HASH and (
            data[position + 1] == _SPACE or data[position + 1] == _HASH or data[position + 1] == _NEWLINE
        )
        while not comment:
            while data[position] == _SPACE or data[position] == padding:
                position += 1
            start, closed_at = position, -1
            if data[position] == quote:
                start += 1
                position, closed_at, newlines = _unquote(data, start)
                if position < 0:
                    return record, record_start, line, stray
                inner_lines += newlines
            tail = position
            while data[position] != _NEWLINE and not (
                (data[position] == lead or data[position] == other_lead)
                and (len(mark) == 1 or _begins_with(data, position, mark))
            ):
                position += 1
            stop = position
            while stop > tail and (data[stop - 1] == _SPACE or data[stop - 1] == _TAB):
                stop -= 1
            if closed_at >= 0:
                stray = line if stop > tail and stray == 0 else stray
                stop = closed_at
                while stop > start and data[stop - 1] == _SPACE:
                    stop -= 1
                while stop > start and data[start] == _SPACE:
                    start += 1
            if stop > start or closed_at >= 0 or not runs:
                starts[cell], stops[cell] = start, stop
                cell += 1
                filled |= stop > start
            if data[position] == _NEWLINE:
                break
            position += len(mark)
        while data[position] != _NEWLINE:
            position += 1
        if filled:
            lines[record], bounds[record + 1] = line, cell
            record += 1
        position += 1
        line += 1 + inner_lines
    return record, position, line, stray


@kernel
def _begins_with(data: Bytes, position: int, mark: Bytes) -> bool:
    matched = 0
    while matched < len(mark) and data[position + matched] == mark[matched]:
        matched += 1
    return matched == len(mark)


@kernel
def _unquote(data: Bytes, position: int) -> tuple[int, int, int]:
    """The position after the closing quote (or -1), the end of the unescaped text, and its line breaks."""
    written, newlines = position, 0
    while position < len(data):
        if data[position] == _QUOTE:
            position += 1
            if data[position] != _QUOTE:
                return position, written, newlines
        newlines += data[position] == _NEWLINE
        data[written] = data[position]
        written += 1
        position += 1
    return -1, written, newlines
