"""LIBSVM and libFM text: `label index:value index:value ... # comment`."""

from collections.abc import Iterator

import numpy as np

from occfm.features.keys import INDEXED
from occfm.features.rows import Rows
from occfm.kernels.arrays import Bytes, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm_worker.datafiles.cells import POINT, Cells, parse_digits, parse_number
from occfm_worker.datafiles.chunks import Chunk, Features, Layout, text_column
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.numbers import LARGEST
from occfm_worker.datafiles.text import Block, blocks, count_byte, writable

_NEWLINE, _SPACE, _TAB, _COLON, _HASH, _Q, _I, _D = b"\n \t:#qid"
_LOWER_CASE = 0x20
_INDEX_TAG = np.uint64(INDEXED << 62)


class Libsvm(Layout):
    description = "LIBSVM text"

    def chunks(self) -> Iterator[Chunk]:
        return (chunk for chunk in map(_read_block, blocks(self._source)) if len(chunk.lines))


def _read_block(block: Block) -> Chunk:
    text = block.text if block.text.isascii() else block.text.replace("\xa0".encode(), b" ")
    most_rows, most_pairs = count_byte(text, "\n"), count_byte(text, ":")
    labels = Cells(writable(text), np.empty(most_rows, np.int64), np.empty(most_rows, np.int64))
    lines, bounds = np.empty(most_rows, np.int64), np.zeros(most_rows + 1, np.int64)
    keys, values = np.empty(most_pairs, np.uint64), np.empty(most_pairs, np.float32)
    count, fault = _parse(*labels, lines, bounds, keys, values)
    if fault >= 0:
        raise BadDataError(_cause(text, fault), block.first_line + text.count(b"\n", 0, fault))
    lines = lines[:count] + block.first_line
    rows = Rows(bounds[: count + 1], keys[: bounds[count]], values[: bounds[count]])
    label = text_column("label", labels.take(slice(count)), lines)
    return Chunk(lines, {"label": label}, block.progress, (Features(rows),))


def _cause(text: bytes, position: int) -> str:
    token = text[position : text.index(b"\n", position)].replace(b"\t", b" ").split(b" ")[0].decode()
    index, colon, value = token.partition(":")
    if not text[text.rfind(b"\n", 0, position) + 1 : position].strip():
        return f"the line begins with {quoted(token)}, so its label is missing"
    if not colon:
        return f"{quoted(token)} is not index:value; a line of text needs a # before it"
    if ":" in value:
        return f"{quoted(token)} has three parts, as in libffm; LIBSVM has index:value"
    if not (index.isascii() and index.isdigit() and int(index[:20]) < 2**62):
        return f"the index in {quoted(token)} is not a whole number from 0 to 2^62 - 1"
    return f"the value in {quoted(token)} is not a finite number below {LARGEST:.1e}, with a decimal point"


@kernel
def _parse(
    data: Bytes, starts: Ints, stops: Ints, lines: Ints, bounds: Ints, keys: Keys, values: Floats32
) -> tuple[int, int]:
    """The count of rows, and the position of the first bad token or -1. Zeros are left out, being implied."""
    position = row = pair = line = 0
    while position < len(data):
        labelled = False
        while True:
            while data[position] == _SPACE or data[position] == _TAB:
                position += 1
            if data[position] == _NEWLINE or data[position] == _HASH:
                break
            start, colon = position, -1
            while not (
                data[position] == _SPACE
                or data[position] == _NEWLINE
                or data[position] == _TAB
                or data[position] == _HASH
            ):
                colon = position if data[position] == _COLON and colon < 0 else colon
                position += 1
            if labelled != (colon >= 0):
                return row, start
            if not labelled:
                starts[row], stops[row], lines[row], labelled = start, position, line, True
            elif not (colon - start == 3 and _is_query_id(data, start)):
                index = parse_digits(data, start, colon)
                value = parse_number(data, colon + 1, position, POINT)
                if index < 0 or not abs(value) <= LARGEST:
                    return row, start
                keys[pair], values[pair] = _INDEX_TAG | np.uint64(index), value
                pair += value != 0
        while data[position] != _NEWLINE:
            position += 1
        position += 1
        line += 1
        if labelled:
            row += 1
            bounds[row] = pair
    return row, -1


@kernel
def _is_query_id(data: Bytes, start: int) -> bool:
    return bool(
        data[start] | _LOWER_CASE == _Q
        and data[start + 1] | _LOWER_CASE == _I
        and data[start + 2] | _LOWER_CASE == _D
    )
