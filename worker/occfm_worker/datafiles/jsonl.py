"""JSON Lines: one object on each line."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from occfm.kernels.arrays import Ints
from occfm_worker.datafiles.arrow import arrow_chunk
from occfm_worker.datafiles.chunks import Chunk, Layout
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.nested import Flattener
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.datafiles.text import Block, blocks

_PROBE_LINES = 50
_MOST_BRACKETS = 2000


class JsonLines(Layout):
    description = "JSON Lines"
    nested = True

    def __init__(self, source: FileBytes) -> None:
        super().__init__(source)
        self._text_fields: dict[str, pa.DataType] = {}

    def chunks(self) -> Iterator[Chunk]:
        for block in blocks(self._source):
            text, lines = _without_blanks(block)
            if not len(lines):
                continue
            if (batch := self._by_arrow(text, lines)) is not None:
                yield arrow_chunk(batch, lines, block.progress, typed=False)
            else:
                flattener = _by_python(text.split(b"\n")[:-1], lines)
                yield Chunk(lines, flattener.columns(), block.progress, flattener.features())

    def _by_arrow(self, text: bytes, lines: Ints) -> pa.RecordBatch | None:
        """None wherever Arrow would fail, or would not give just what is written."""
        if not _regular(text, lines):
            return None
        try:
            table = self._table(text)
            # Arrow takes some strings for times, and would do so in one block but not in the next.
            if dated := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
                self._text_fields |= dict.fromkeys(dated, pa.string())
                table = self._table(text).select(table.schema.names)
        except pa.ArrowException:
            return None
        if table.num_rows != len(lines) or not table.num_columns:
            return None
        batch = table.combine_chunks().to_batches()[0]
        return batch if all(map(_faithful, batch.columns)) else None

    def _table(self, text: bytes) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=pa.schema(self._text_fields)),
        )


def _line_starts(text: bytes) -> Ints:
    return np.concatenate([[0], np.flatnonzero(np.frombuffer(text, np.uint8)[:-1] == ord("\n")) + 1])


def _without_blanks(block: Block) -> tuple[bytes, Ints]:
    """The lines that are neither blank nor comments, and their numbers."""
    starts = _line_starts(block.text)
    if (np.frombuffer(block.text, np.uint8)[starts] == ord("{")).all():
        return block.text, block.first_line + np.arange(len(starts))
    stripped = enumerate((line.strip() for line in block.text.split(b"\n")), block.first_line)
    kept = {number: line + b"\n" for number, line in stripped if line and not line.startswith((b"#", b"//"))}
    return b"".join(kept.values()), np.array(list(kept), np.int64)


def _regular(text: bytes, lines: Ints) -> bool:
    """Whether keys recur and nesting is modest. Arrow gives each key a column, and has no depth limit."""
    data, starts = np.frombuffer(text, np.uint8), _line_starts(text)
    brackets = np.flatnonzero((data == ord("{")) | (data == ord("[")))
    if (data[starts] != ord("{")).any():
        return False
    if np.diff(np.searchsorted(brackets, starts), append=len(brackets)).max() > _MOST_BRACKETS:
        return False
    probe = text.split(b"\n", _PROBE_LINES)[:-1]
    columns = _by_python(probe, lines[: len(probe)]).columns().values()
    return sum(column.cells.size == 1 for column in columns) < _PROBE_LINES / 2


def _faithful(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return all(map(_faithful, array.flatten()))
    if pa.types.is_list(array.type):
        return _faithful(array.flatten())
    if pa.types.is_floating(array.type):
        # A whole number that fits no int64 becomes a float, and an id would lose its last digits.
        extremes = pc.min_max(array).as_py().values()
        return not any(value is not None and abs(value) >= 2**53 for value in extremes)
    return not pa.types.is_timestamp(array.type)


def _by_python(texts: list[bytes], lines: Ints) -> Flattener:
    return Flattener(lines, typed=False).add_all("", list(map(_parsed, texts, lines.tolist())))


def _parsed(text: bytes, line: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(text.decode())
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg.lower()}, at character {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        advice = ""
        if text.strip() in (b"[", b"{") or text.startswith(b"["):
            advice = "; JSON Lines has one whole object on each line, which `jq -c` can write"
        raise BadDataError(f"this is not valid JSON ({cause}){advice}", line) from None
    if not isinstance(record, dict):
        raise BadDataError("this is not an object; `jq -c '.[]'` turns an array of objects into lines", line)
    return record


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(
            f"the key {quoted(Counter(key for key, _ in pairs).most_common(1)[0][0])} is repeated"
        )
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_record)
