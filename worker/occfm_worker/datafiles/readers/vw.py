"""Vowpal Wabbit text: `[label [weight [base]]] [tag]|namespace[:scale] [name][:value] ... |namespace ...`.

As in Vowpal Wabbit, every feature has a value, which is 1 unless given. It is the numeric feature
`namespace^name`, or just `name` in the unnamed namespace, where a whole number is an index. Nameless
features are numbered from 0 within their namespace, and `name:text` is the feature `name=text`.
"""

from typing import NamedTuple

import numpy as np

from occfm.features.keys import INDEXED, MAX_INDEX, NUMERIC
from occfm.features.rows import LARGEST, Rows
from occfm.kernels.arrays import Bytes, Floats32, Ints, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.datafiles.batch import Vocabulary
from occfm_worker.datafiles.cells import POINT, Cells, byte_at, cells_of, parse_digits, parse_number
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

_BAR, _TICK, _CARET, _EQUALS, _ZERO = b"|'^=0"
_BEGINS_A_NUMBER = np.isin(np.arange(256), list(b"0123456789+-.,"))
_INFINITE = tuple(int.from_bytes(word) for word in (b"inf", b"infinity"))
_MOST_DIGITS = 10
"""In the number of a nameless feature."""

# The tokens that may stand before the first bar.
_LABEL, _WEIGHT, _BASE, _TAG = range(4)
# What can be wrong with a line.
_NO_FAULT, _NO_BAR, _LONG_HEAD, _BAD_VALUE = range(4)


class _Parsed(NamedTuple):
    """Room for a block's rows. Row r has the features `bounds[r]:bounds[r + 1]`."""

    lines: Ints
    """Each row's line within the block, from 0."""
    head_starts: Ints
    """Shape (4, rows): where each row's label, weight, base and tag begin."""
    head_stops: Ints
    bounds: Ints
    namespace_starts: Ints
    """This and the rest have one item for each feature."""
    namespace_stops: Ints
    name_starts: Ints
    name_stops: Ints
    indices: Ints
    """The number of a nameless feature, the name if it is an index, or else -1."""
    values: Floats32


class VowpalWabbit(LineReader):
    """Reads Vowpal Wabbit text with simple labels. Features whose value is zero or NaN are left out."""

    description = "Vowpal Wabbit text"
    tabular = False
    _tags_are_labels: bool | None = None
    """The 1 of `1|a b` is a tag, but surely meant for a label if the first block has no other label."""

    def _read(self, block: Block) -> RowGroup:
        text = encoded(block.text)
        data = writable(text)
        parsed = _room_for(block.lines, features=count_byte(data, " ") + count_byte(data, "\t"))
        count, fault, position = _parse(data, parsed)
        if fault != _NO_FAULT:
            line = block.first_line + text.count(b"\n", 0, position)
            raise BadDataError(_cause(fault, rest_of_line(text, position)), line)

        starts, stops = parsed.head_starts[:, :count], parsed.head_stops[:, :count]
        has_label = stops[_LABEL] > starts[_LABEL]
        if self._tags_are_labels is None and count:
            self._tags_are_labels = not has_label.any()
        if self._tags_are_labels:
            starts[_LABEL] = np.where(has_label, starts[_LABEL], starts[_TAG])
            stops[_LABEL] = np.where(has_label, stops[_LABEL], stops[_TAG])
        lines = block.first_line + parsed.lines[:count]
        columns = {
            name: text_column(name, Cells(data, starts[token], stops[token]), lines)
            for name, token in (("label", _LABEL), ("sample_weight", _WEIGHT), ("base_score", _BASE))
        }
        return RowGroup(lines, columns, block.progress, (_features(data, parsed, count),))


def _room_for(rows: int, features: int) -> _Parsed:
    return _Parsed(
        lines=np.empty(rows, np.int64),
        head_starts=np.zeros((4, rows), np.int64),
        head_stops=np.zeros((4, rows), np.int64),
        bounds=np.zeros(rows + 1, np.int64),
        namespace_starts=np.empty(features, np.int64),
        namespace_stops=np.empty(features, np.int64),
        name_starts=np.empty(features, np.int64),
        name_stops=np.empty(features, np.int64),
        indices=np.empty(features, np.int64),
        values=np.empty(features, np.float32),
    )


def _features(data: Bytes, parsed: _Parsed, rows: int) -> Features:
    """The parsed features, with keys."""
    count = parsed.bounds[rows]
    indices = parsed.indices[:count]
    namespace_lengths = parsed.namespace_stops[:count] - parsed.namespace_starts[:count]
    name_lengths = parsed.name_stops[:count] - parsed.name_starts[:count]
    nameless = np.count_nonzero(name_lengths == 0)
    room = namespace_lengths.sum() + count + name_lengths.sum() + _MOST_DIGITS * nameless
    name_bounds = np.zeros(count + 1, np.int64)
    names = Cells(np.empty(room, np.uint8), name_bounds[:-1], name_bounds[1:])
    _write_full_names(data, parsed, names.data, name_bounds)

    is_named = (indices < 0) | (namespace_lengths > 0)
    named_keys = names.hashes() & np.uint64(MAX_INDEX) | np.uint64(NUMERIC << 62)
    indexed_keys = indices.view(np.uint64) | np.uint64(INDEXED << 62)
    keys = np.where(is_named, named_keys, indexed_keys)

    def spell() -> Vocabulary:
        named = np.flatnonzero(is_named)
        distinct, firsts = np.unique(keys[named], return_index=True)
        no_values = cells_of([""]).take(np.zeros(len(distinct), np.int64))
        return Vocabulary(distinct, names.take(named[firsts]).packed(), no_values.packed())

    return Features(Rows.of_keys(parsed.bounds[: rows + 1], keys, parsed.values[:count]), spell)


def _cause(fault: int, rest: str) -> str:
    """The message for a fault, given the rest of its line."""
    if fault == _NO_BAR:
        return f"{quoted(rest)} has no | before its features; a line of text needs a # before it"
    token = quoted(rest.replace("|", " ").split()[0])
    if fault == _LONG_HEAD:
        return f"{token} follows the label, the weight and the base, where only a 'tag may stand"
    return f"the value in {token} is not a finite number below {LARGEST:.1e}, with a decimal point"


@kernel
def _parse(data: Bytes, out: _Parsed) -> tuple[int, int, int]:
    """Fills `out`. Returns the count of rows, then the kind of the first fault and its position."""
    position = row = feature = line = 0
    while position < len(data):
        fault, position = _read_head(data, position, out, row)
        if fault == _NO_FAULT and byte_at(data, position) == _BAR:
            fault, position, feature = _read_features(data, position, out, feature)
            out.lines[row] = line
            row += 1
            out.bounds[row] = feature
        if fault != _NO_FAULT:
            return row, fault, position
        position = next_line(data, position)
        line += 1
    return row, _NO_FAULT, position


@kernel(inline=True)
def _read_head(data: Bytes, line_start: int, out: _Parsed, row: int) -> tuple[int, int]:
    """Notes the tokens before a line's first bar. Returns any fault, and where the reading stopped."""
    position = line_start
    numbers = 0
    while True:
        start = skip_blanks(data, position)
        first = byte_at(data, start)
        if first == _BAR or (numbers == 0 and first in (NEWLINE, HASH)):
            return _NO_FAULT, start
        if first == NEWLINE:
            return _NO_BAR, line_start
        position, _ = _scan_token(data, start)
        if first == _TICK:
            continue
        if byte_at(data, position) == _BAR:
            token = _TAG
        elif numbers <= _BASE:
            token = numbers
            numbers += 1
        elif _has_bar(data, position):
            return _LONG_HEAD, start
        else:
            return _NO_BAR, line_start
        out.head_starts[token, row] = start
        out.head_stops[token, row] = position


@kernel(inline=True)
def _read_features(data: Bytes, position: int, out: _Parsed, feature: int) -> tuple[int, int, int]:
    """Appends a line's features. Returns any fault, where the reading stopped, and the next free feature."""
    namespace_start = namespace_stop = nameless = 0
    scale = 1.0
    while True:
        start = skip_blanks(data, position)
        if byte_at(data, start) == NEWLINE:
            return _NO_FAULT, start, feature
        opens_namespace = byte_at(data, start) == _BAR
        if opens_namespace:
            start += 1
        position, name_stop = _scan_token(data, start)
        value = parse_number(data, name_stop + 1, position, POINT) if name_stop < position else 1.0

        if opens_namespace:
            if not abs(value) <= LARGEST:
                return _BAD_VALUE, start, feature
            namespace_start, namespace_stop = start, name_stop
            scale = value
            nameless = 0
            continue
        if np.isnan(value) and is_nan(data, name_stop + 1, position):
            value = 0.0
        elif np.isnan(value) and _is_text(data, name_stop + 1, position):
            data[name_stop] = _EQUALS
            name_stop = position
            value = 1.0
        if not abs(value * scale) <= LARGEST:
            return _BAD_VALUE, start, feature

        index = -1
        if start == name_stop:
            index = nameless
            nameless += 1
        elif namespace_start == namespace_stop:
            index = parse_digits(data, start, name_stop)
        if value != 0:
            place = unsigned(feature)
            out.namespace_starts[place], out.namespace_stops[place] = namespace_start, namespace_stop
            out.name_starts[place], out.name_stops[place] = start, name_stop
            out.indices[place] = index
            out.values[place] = value * scale
            feature += 1


@kernel(inline=True)
def _scan_token(data: Bytes, position: int) -> tuple[int, int]:
    """Where the token ends, and where its name does: at its first colon, if it has one."""
    while not _ends_token(byte_at(data, position)) and byte_at(data, position) != COLON:
        position += 1
    name_stop = position
    while not _ends_token(byte_at(data, position)):
        position += 1
    return position, name_stop


@kernel(inline=True)
def _ends_token(byte: np.uint8) -> bool:
    return bool(is_blank(byte) | (byte == NEWLINE) | (byte == _BAR))


@kernel
def _is_text(data: Bytes, start: int, stop: int) -> bool:
    """Whether a value is none that Vowpal Wabbit would read, in whole or in part, as a number."""
    word = 0
    for position in range(start, min(stop, start + 8)):
        word = word << 8 | data[position] | LOWER_CASE
    return start < stop and not _BEGINS_A_NUMBER[data[start]] and word not in _INFINITE


@kernel
def _has_bar(data: Bytes, position: int) -> bool:
    while data[position] != NEWLINE and data[position] != _BAR:
        position += 1
    return bool(data[position] == _BAR)


@kernel
def _write_full_names(data: Bytes, parsed: _Parsed, names: Bytes, bounds: Ints) -> None:
    """Writes feature f's `namespace^name` to `names[bounds[f]:bounds[f + 1]]`."""
    end = 0
    for feature in range(len(bounds) - 1):
        if parsed.namespace_stops[feature] > parsed.namespace_starts[feature]:
            end = _append(data, parsed.namespace_starts[feature], parsed.namespace_stops[feature], names, end)
            names[unsigned(end)] = _CARET
            end += 1
        if parsed.name_stops[feature] > parsed.name_starts[feature]:
            end = _append(data, parsed.name_starts[feature], parsed.name_stops[feature], names, end)
        else:
            end = _append_digits(parsed.indices[feature], names, end)
        bounds[feature + 1] = end


@kernel(inline=True)
def _append(data: Bytes, start: int, stop: int, names: Bytes, end: int) -> int:
    for position in range(start, stop):
        names[unsigned(end)] = byte_at(data, position)
        end += 1
    return end


@kernel(inline=True)
def _append_digits(number: int, names: Bytes, end: int) -> int:
    unit = 1
    while unit * 10 <= number:
        unit *= 10
    while unit:
        names[end] = _ZERO + number // unit % 10
        end += 1
        unit //= 10
    return end
