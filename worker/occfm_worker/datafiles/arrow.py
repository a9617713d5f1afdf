"""Arrow arrays to columns, with no Python work for each value of the usual types."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.chunks import Chunk, Column, Features, Stored
from occfm_worker.datafiles.naming import names_id
from occfm_worker.datafiles.nested import Flattener, child_name, sparse_features, vector_fields


def arrow_chunk(batch: pa.RecordBatch, lines: Ints, progress: float, *, typed: bool) -> Chunk:
    unpacker = _Unpacker(lines, typed)
    unpacker.add_record("", dict(zip(batch.schema.names, batch.columns, strict=True)))
    return Chunk(lines, unpacker.columns, progress, tuple(unpacker.features))


class _Unpacker:
    """Gives what `Flattener` gives, and leaves the rarer shapes to it."""

    def __init__(self, lines: Ints, typed: bool) -> None:
        self._lines = lines
        self._typed = typed
        self.columns: dict[str, Column] = {}
        self.features: list[Features] = []

    def add_record(self, name: str, fields: dict[str, pa.Array]) -> None:
        if "indices" in fields and "values" in fields and _is_list(fields["values"].type):
            self._add_vector(name, fields["indices"], fields["values"])
            fields = {key: array for key, array in fields.items() if key not in vector_fields(name)}
        for key, array in fields.items():
            self._add(child_name(name, key), array)

    def _add(self, name: str, array: pa.Array) -> None:
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        kind = array.type
        if pa.types.is_struct(kind):
            self.add_record(name, dict(zip(kind.names, array.flatten(), strict=True)))
        elif _stored(kind):
            self._add_plain(name, array, None)
        elif not _is_list(kind):
            self._add_slowly(name, array.to_pylist())
        elif _stored(kind.value_type) == "text" or (_stored(kind.value_type) == "whole" and names_id(name)):
            self._add_plain(name, array.flatten(), np.repeat(np.arange(len(array)), _lengths(array)))
        elif _is_number(kind.value_type):
            lengths, items = _lengths(array), array.flatten()
            starts = np.cumsum(lengths) - lengths
            for position in range(lengths.max()):
                rows = np.flatnonzero(lengths > position)
                self._add_plain(child_name(name, position), items.take(starts[rows] + position), rows)
        else:
            self._add_slowly(name, array.to_pylist())

    def _add_plain(self, name: str, array: pa.Array, rows: Ints | None) -> None:
        stored = _stored(array.type)
        if stored == "time":
            array = array.cast(pa.timestamp("ms", getattr(array.type, "tz", None)), safe=False).cast(
                pa.int64()
            )
        numbers = _floats(array) if _is_number(array.type) else None
        lines = self._lines if rows is None else self._lines[rows]
        declared = stored if stored and self._typed else "unknown"
        self.columns[name] = Column(name, lambda: _cells(array), lines, rows, declared, numbers)

    def _add_vector(self, name: str, indices: pa.Array, values: pa.Array) -> None:
        if (
            _is_list(indices.type)
            and pa.types.is_signed_integer(indices.type.value_type)
            and _is_number(values.type.value_type)
            and not indices.flatten().null_count
            and np.array_equal(lengths := _lengths(indices), _lengths(values))
        ):
            whole = _buffer(indices.flatten().cast(pa.int64()), np.int64)
            self.features.append(sparse_features(lengths, whole, _floats(values.flatten()), self._lines))
        else:
            pairs = zip(indices.to_pylist(), values.to_pylist(), strict=True)
            self._add_slowly(name, [{"indices": keys, "values": numbers} for keys, numbers in pairs])

    def _add_slowly(self, name: str, values: list[object]) -> None:
        flattener = Flattener(self._lines, typed=self._typed).add_all(name, values)
        self.columns |= flattener.columns()
        self.features += flattener.features()


def _stored(kind: pa.DataType) -> Stored | None:
    if pa.types.is_integer(kind):
        return "whole"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "fractional"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "time"
    return "text" if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.bool_()) else None


def _is_number(kind: pa.DataType) -> bool:
    return _stored(kind) in ("whole", "fractional")


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


# `to_numpy` and `fill_null` would load pandas, where it is installed, at the cost of many rows.
def _buffer(array: pa.Array, kind: type[np.generic], extra: int = 0) -> np.ndarray:
    size = len(array) + extra
    if not size:
        return np.empty(0, kind)
    return np.frombuffer(array.buffers()[1], kind, array.offset + size)[array.offset :].copy()


def _nulls(array: pa.Array) -> Ints:
    if not array.null_count:
        return np.empty(0, np.int64)
    return np.flatnonzero(_buffer(array.is_null().cast(pa.uint8()), np.uint8))


def _lengths(array: pa.Array) -> Ints:
    lengths: Ints = _buffer(pc.list_value_length(array).cast(pa.int64()), np.int64)
    lengths[_nulls(array)] = 0
    return lengths


def _floats(array: pa.Array) -> Floats:
    numbers: Floats = _buffer(array.cast(pa.float64(), safe=False), np.float64)
    numbers[_nulls(array)] = np.nan
    return numbers


def _cells(array: pa.Array) -> Cells:
    texts = pc.utf8_trim_whitespace(array.cast(pa.large_string()))
    offsets = _buffer(texts, np.int64, extra=1)
    starts, stops = offsets[:-1], offsets[1:].copy()
    stops[_nulls(texts)] = starts[_nulls(texts)]
    return Cells(np.frombuffer(bytearray(texts.buffers()[2] or b" "), np.uint8), starts, stops)
