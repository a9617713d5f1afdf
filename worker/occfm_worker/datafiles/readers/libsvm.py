"""LIBSVM and libFM text: `label index:value ... # comment`, and libffm's `label field:index:value ...`."""

from typing import NamedTuple

import numpy as np

from occfm.features.keys import INDEXED
from occfm.features.rows import LARGEST, Rows
from occfm.kernels.arrays import Bytes, Floats32, Ints, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.datafiles.cells import POINT, Cells, byte_at, is_digit, parse_digits, parse_number
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.readers.tokens import (
    COLON,
    HASH,
    LOWER_CASE,
    NEWLINE,
    encoded,
    is_blank,
    is_nan,
    next_line,
    rest_of_line,
    skip_blanks,
)
from occfm_worker.datafiles.row_groups import Features, LineReader, RowGroup, text_column
from occfm_worker.datafiles.text import Block, count_byte, writable

_ZERO, _ONE, _Q, _I, _D = b"01qid"
_QUERY_PREFIX = len("qid:")
_SAFE_DIGITS = 18
"""So many digits cannot reach 2^62."""
_INDEX_TAG = np.uint64(INDEXED << 62)


class _Parsed(NamedTuple):
    """Room for a block's rows. Row r has the entries `bounds[r]:bounds[r + 1]` of `keys` and `values`."""

    lines: Ints
    """Each row's line within the block, from 0."""
    label_starts: Ints
    label_stops: Ints
    query_starts: Ints
    query_stops: Ints
    """The span of what follows `qid:`, which is empty if the row has none."""
    bounds: Ints
    keys: Keys
    values: Floats32


class Libsvm(LineReader):
    """Reads LIBSVM text. Entries whose value is zero or NaN are left out."""

    description = "LIBSVM text"
    tabular = False
    no_features = ("qid",)
    _entry = "index:value"

    def _read(self, block: Block) -> RowGroup:
        text = encoded(block.text)
        data = writable(text)
        most_entries = count_byte(data, ":")
        parsed = _Parsed(
            lines=np.empty(block.lines, np.int64),
            label_starts=np.empty(block.lines, np.int64),
            label_stops=np.empty(block.lines, np.int64),
            query_starts=np.zeros(block.lines, np.int64),
            query_stops=np.zeros(block.lines, np.int64),
            bounds=np.zeros(block.lines + 1, np.int64),
            keys=np.empty(most_entries, np.uint64),
            values=np.empty(most_entries, np.float32),
        )
        count, bad_token = _parse(data, parsed, isinstance(self, Libffm))
        if bad_token >= 0:
            raise BadDataError(
                self._cause(text, bad_token), block.first_line + text.count(b"\n", 0, bad_token)
            )
        lines = block.first_line + parsed.lines[:count]
        labels = Cells(data, parsed.label_starts[:count], parsed.label_stops[:count])
        entries = parsed.bounds[count]
        rows = Rows.of_keys(parsed.bounds[: count + 1], parsed.keys[:entries], parsed.values[:entries])
        columns = {"label": text_column("label", labels, lines)}
        queries = Cells(data, parsed.query_starts[:count], parsed.query_stops[:count])
        if queries.filled().any():
            columns["qid"] = text_column("qid", queries, lines)
        return RowGroup(lines, columns, block.progress, (Features(rows),))

    def _cause(self, text: bytes, position: int) -> str:
        """What is wrong with the token at this position."""
        token = rest_of_line(text, position).replace("\t", " ").split(" ")[0]
        line_start = text.rfind(b"\n", 0, position) + 1
        if not text[line_start:position].strip():
            return f"the line begins with {quoted(token)}, so its label is missing"
        *indices, _ = token.split(":")
        if not indices:
            return f"{quoted(token)} is not {self._entry}; a line of text needs a # before it"
        if len(indices) != self._entry.count(":"):
            return (
                f"{quoted(token)} is not {self._entry}; LIBSVM's entries have two parts, and libffm's three"
            )
        if not all(index.isascii() and index.isdigit() and int(index[:20]) < 2**62 for index in indices):
            return f"the index in {quoted(token)} is not a whole number from 0 to 2^62 - 1"
        return (
            f"the value in {quoted(token)} is not a finite number below {LARGEST:.1e}, with a decimal point"
        )


class Libffm(Libsvm):
    """Reads libffm text. As there, the index alone names a feature. This model has no use for the field."""

    description = "libffm text"
    _entry = "field:index:value"


@kernel
def _parse(data: Bytes, out: _Parsed, has_fields: bool) -> tuple[int, int]:
    """Fills `out`. Returns the count of rows, and the position of the first bad token or -1."""
    position = row = entry = line = 0
    while position < len(data):
        position = skip_blanks(data, position)
        if not _ends_row(byte_at(data, position)):
            label_stop = _end_of_token(data, position)
            for within_label in range(position, label_stop):
                if byte_at(data, within_label) == COLON:
                    return row, position
            out.lines[row] = line
            out.label_starts[row] = position
            out.label_stops[row] = label_stop
            position, entry = _read_entries(data, label_stop, out, row, entry, has_fields)
            if not _ends_row(byte_at(data, position)):
                return row, position
            row += 1
            out.bounds[row] = entry
        position = next_line(data, position)
        line += 1
    return row, -1


@kernel(inline=True)
def _read_entries(
    data: Bytes, position: int, out: _Parsed, row: int, entry: int, has_fields: bool
) -> tuple[int, int]:
    """Appends entries up to the row's end or a bad token. Returns that position, and the next free entry."""
    while True:
        start = skip_blanks(data, position)
        index, position = _read_index(data, start)
        if has_fields and index >= 0:
            index, position = _read_index(data, position)
        if index < 0:
            if not _is_query_id(data, start):
                return start, entry
            position = _end_of_token(data, start)
            out.query_starts[row] = start + _QUERY_PREFIX
            out.query_stops[row] = position
            continue
        # Most files have no other value than 1.
        if byte_at(data, position) == _ONE and _ends_token(byte_at(data, position + 1)):
            value = 1.0
            position += 1
        else:
            stop = _end_of_token(data, position)
            value = parse_number(data, position, stop, POINT)
            if not abs(value) <= LARGEST:
                if not is_nan(data, position, stop):
                    return start, entry
                value = 0.0
            position = stop
        out.keys[unsigned(entry)] = _INDEX_TAG | np.uint64(index)
        out.values[unsigned(entry)] = value
        if value != 0:
            entry += 1


@kernel(inline=True)
def _read_index(data: Bytes, start: int) -> tuple[int, int]:
    """The whole number that stands here before a colon, or -1, and the position after the colon."""
    index = 0
    position = start
    while is_digit(byte_at(data, position)):
        index = index * 10 + int(byte_at(data, position) - _ZERO)
        position += 1
    if position == start or byte_at(data, position) != COLON:
        return -1, position
    if position - start > _SAFE_DIGITS:
        index = parse_digits(data, start, position)
    return index, position + 1


@kernel(inline=True)
def _end_of_token(data: Bytes, position: int) -> int:
    while not _ends_token(byte_at(data, position)):
        position += 1
    return position


@kernel(inline=True)
def _ends_token(byte: np.uint8) -> bool:
    return is_blank(byte) | _ends_row(byte)


@kernel(inline=True)
def _ends_row(byte: np.uint8) -> bool:
    return bool((byte == NEWLINE) | (byte == HASH))


@kernel(inline=True)
def _is_query_id(data: Bytes, start: int) -> bool:
    """Whether the token begins with `qid:`, in any letter case."""
    return bool(
        byte_at(data, start) | LOWER_CASE == _Q
        and byte_at(data, start + 1) | LOWER_CASE == _I
        and byte_at(data, start + 2) | LOWER_CASE == _D
        and byte_at(data, start + 3) == COLON
    )
