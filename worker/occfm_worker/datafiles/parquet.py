"""Parquet files. Columns of single values take no step of Python for each; lists and maps do."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from occfm.features.named import as_text, child_name
from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.cells import Cells, cells_of
from occfm_worker.datafiles.chunks import Chunk, Column, Layout, Stored
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.nested import Flattener

_VALUES_A_CHUNK = 300_000


class Parquet(Layout):
    description = "Parquet"
    unit = "row"

    def chunks(self) -> Iterator[Chunk]:
        done, path = 0, self._source.plain_path()
        try:
            # Without a buffer size, Arrow reads a whole row group at a time, which may be the whole file.
            # In nanoseconds, Spark's INT96 times would wrap around past the year 2262.
            with pyarrow.parquet.ParquetFile(
                path, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="ms"
            ) as file:
                names = file.schema_arrow.names
                if repeated := [name for place, name in enumerate(names) if name in names[:place]]:
                    raise BadDataError(f"more than one column is named {quoted(repeated[0])}")
                # Some writers leave the footer's own count of rows at zero.
                groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
                total = sum(group.num_rows for group in groups)
                for batch in file.iter_batches(_rows_a_chunk(groups), use_threads=False) if total else ():
                    rows = np.arange(done, done := done + batch.num_rows) + 1
                    if len(rows):
                        yield _chunk(batch, rows, done / total)
        except (pa.ArrowException, OSError, OverflowError) as error:
            cause = f"the Parquet file is cut short or damaged ({str(error).splitlines()[0]})"
            raise BadDataError(cause, done + 1 if done else None) from None


def _rows_a_chunk(groups: list[pyarrow.parquet.RowGroupMetaData]) -> int:
    group = max(groups, key=lambda group: group.num_rows)
    values = sum(group.column(place).num_values for place in range(group.num_columns))
    return int(np.clip(_VALUES_A_CHUNK * group.num_rows // max(values, 1), 1000, 65_536))


def _chunk(batch: pa.RecordBatch, lines: Ints, progress: float) -> Chunk:
    columns: dict[str, Column] = {}
    flattener = Flattener(lines, typed=True)

    def add(name: str, array: pa.Array) -> None:
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if stored := _stored(array.type):
            columns[name] = _column(name, array, stored, lines)
        elif not pa.types.is_struct(array.type):
            flattener.add(name, _listed(array))
        else:
            fields = dict(zip(array.type.names, array.flatten(), strict=True))
            if {"indices", "values"} <= fields.keys() and not _stored(fields["values"].type):
                vector = [
                    key
                    for key in fields
                    if key in ("indices", "values") or (name and key in ("type", "size"))
                ]
                flattener.add(
                    name, _listed(pa.StructArray.from_arrays([fields.pop(key) for key in vector], vector))
                )
            for key, child in fields.items():
                add(child_name(name, key), child)

    def records(names: Collection[str]) -> list[dict[str, Any]]:
        return _listed(batch.select([name for name in batch.schema.names if name in names]))

    add("", batch.to_struct_array())
    return Chunk(
        lines, columns | flattener.columns(), progress, flattener.features(), records, flattener.added
    )


def _listed(array: pa.Array | pa.RecordBatch) -> list[Any]:
    return list(array.to_pylist(maps_as_pydicts="lossy"))


def _stored(kind: pa.DataType) -> Stored | None:
    if pa.types.is_integer(kind):
        return "whole"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "fractional"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "time"
    return (
        "text" if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.bool_(), pa.null()) else None
    )


def _column(name: str, array: pa.Array, stored: Stored, lines: Ints) -> Column:
    if stored == "time":
        array = array.cast(pa.timestamp("ms", getattr(array.type, "tz", None)), safe=False).cast(pa.int64())
    numbers = None if stored == "text" else _floats(array)
    return Column(
        name, lambda: _cells(array), lines, None, stored, numbers, categories=lambda: _categories(array)
    )


# `to_numpy` and `fill_null` would load pandas, where it is installed, at the cost of many rows.
def _buffer(array: pa.Array, kind: type[np.generic], extra: int = 0) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], kind, array.offset + len(array) + extra)[array.offset :].copy()


def _nulls(array: pa.Array) -> Ints:
    return np.flatnonzero(_buffer(array.is_null().cast(pa.uint8()), np.uint8))


def _floats(array: pa.Array) -> Floats:
    numbers: Floats = _buffer(array.cast(pa.float64(), safe=False), np.float64)
    numbers[_nulls(array)] = np.nan
    return numbers


def _cells(array: pa.Array) -> Cells:
    texts = pc.utf8_trim_whitespace(array.cast(pa.large_string()))
    offsets, nulls = _buffer(texts, np.int64, extra=1), _nulls(texts)
    starts, stops = offsets[:-1], offsets[1:].copy()
    stops[nulls] = starts[nulls]
    return Cells(np.frombuffer(bytearray(texts.buffers()[2] or b" "), np.uint8), starts, stops)


def _categories(array: pa.Array) -> tuple[Ints, Cells]:
    encoded = array.dictionary_encode(null_encoding="encode")
    texts, codes = list(map(as_text, encoded.dictionary.to_pylist())), _buffer(encoded.indices, np.int32)
    rows = np.flatnonzero(np.array([text is not None for text in texts])[codes])
    return rows, cells_of(text or "" for text in texts).take(codes[rows])
