"""Parquet files. Columns of single values are read without a step of Python for each row."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from occfm.features.conforming import PADDING
from occfm.features.mapping import child_name
from occfm.features.timestamps import Moment
from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.faults import BadDataError, quoted
from occfm_worker.datafiles.nested import NestedColumns, vector_fields
from occfm_worker.datafiles.row_groups import Column, FileReader, RowGroup, Stored

_VALUES_IN_A_GROUP = 300_000


class Parquet(FileReader):
    """Reads a Parquet file, a bounded number of values at a time."""

    description = "Parquet"
    unit = "row"

    def row_groups(self) -> Iterator[RowGroup]:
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
                for batch in file.iter_batches(_rows_in_a_group(groups), use_threads=False) if total else ():
                    rows = done + 1 + np.arange(batch.num_rows)
                    done += batch.num_rows
                    if len(rows):
                        yield _row_group(batch, rows, done / total)
        except (pa.ArrowException, OSError, OverflowError) as error:
            cause = f"the Parquet file is cut short or damaged ({str(error).splitlines()[0]})"
            raise BadDataError(cause, done + 1 if done else None) from None


def _rows_in_a_group(groups: list[pyarrow.parquet.RowGroupMetaData]) -> int:
    group = max(groups, key=lambda group: group.num_rows)
    values = sum(group.column(place).num_values for place in range(group.num_columns))
    return int(np.clip(_VALUES_IN_A_GROUP * group.num_rows // max(values, 1), 1000, 65_536))


def _row_group(batch: pa.RecordBatch, lines: Ints, progress: float) -> RowGroup:
    """Single values stay in Arrow's columns. Lists, maps and the like are taken apart as any record is."""
    columns, collections = {}, []
    nested = NestedColumns(lines, typed=True)
    for name, array in _fields_of("", batch.to_struct_array()):
        if stored := _stored(array.type):
            columns[name] = _column(name, array, stored, lines)
        else:
            collections.append(name)
            nested.add(name, _listed(array))

    def records(names: Collection[str]) -> list[dict[str, Any]]:
        return _listed(batch.select([name for name in batch.schema.names if name in names]))

    group = nested.row_group(progress)
    return group._replace(columns=columns | group.columns, records=records, collections=collections)


def _fields_of(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The arrays within structs, by name. A decimal and a sparse vector each stay in one piece."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if not pa.types.is_struct(array.type) or (name and _is_decimal(array.type)):
        yield name, array
        return
    fields = dict(zip(array.type.names, array.flatten(), strict=True))
    if {"indices", "values"} <= fields.keys() and not _stored(fields["values"].type):
        yield name, pa.StructArray.from_arrays([fields["indices"], fields["values"]], ["indices", "values"])
        fields = {key: child for key, child in fields.items() if key not in vector_fields(name)}
    for key, child in fields.items():
        yield from _fields_of(child_name(name, key), child)


def _is_decimal(kind: pa.DataType) -> bool:
    """Debezium's, with a variable scale."""
    is_struct = pa.types.is_struct(kind) and set(kind.names) == {"scale", "value"}
    return is_struct and kind["value"].type in (pa.binary(), pa.large_binary())


def _listed(array: pa.Array | pa.RecordBatch) -> list[Any]:
    return list(array.to_pylist(maps_as_pydicts="lossy"))


def _stored(kind: pa.DataType) -> Stored | None:
    if pa.types.is_integer(kind):
        return "whole"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "fractional"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "time"
    if pa.types.is_boolean(kind):
        return "boolean"
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return "text"
    return None


def _column(name: str, array: pa.Array, stored: Stored, lines: Ints) -> Column:
    plain = array
    if stored == "time":
        plain = array.cast(pa.timestamp("ms", getattr(array.type, "tz", None)), safe=False).cast(pa.int64())
    numbers = None if stored in ("text", "boolean") else _floats(plain)
    return Column(name, lambda: _cells(plain), lines, None, stored, numbers, values=lambda: _values(array))


# `to_numpy` and `fill_null` would load pandas, where it is installed, at the cost of many rows.
def _buffer(array: pa.Array, kind: type[np.generic], extra: int = 0) -> np.ndarray:
    whole = np.frombuffer(array.buffers()[1] or b"", kind, array.offset + len(array) + extra)
    return whole[array.offset :].copy()


def _nulls(array: pa.Array) -> Ints:
    return np.flatnonzero(_buffer(array.is_null().cast(pa.uint8()), np.uint8))


def _floats(array: pa.Array) -> Floats:
    numbers: Floats = _buffer(array.cast(pa.float64(), safe=False), np.float64)
    numbers[_nulls(array)] = np.nan
    return numbers


def _cells(array: pa.Array) -> Cells:
    texts = pc.utf8_trim(array.cast(pa.large_string()), PADDING)
    offsets, nulls = _buffer(texts, np.int64, extra=1), _nulls(texts)
    starts, stops = offsets[:-1], offsets[1:].copy()
    stops[nulls] = starts[nulls]
    return Cells(np.frombuffer(bytearray(texts.buffers()[2] or b" "), np.uint8), starts, stops)


def _values(array: pa.Array) -> tuple[list[Any], Ints]:
    """Times stay whole numbers with a unit, since a datetime cannot hold those that stand for "never"."""
    unit = ""
    if pa.types.is_date(array.type):
        unit = "days"
        array = array.cast(pa.date32(), safe=False).cast(pa.int32())
    elif pa.types.is_timestamp(array.type):
        unit = array.type.unit
        array = array.cast(pa.int64())
    encoded = array.dictionary_encode(null_encoding="encode")
    distinct = encoded.dictionary.to_pylist()
    if unit:
        distinct = [None if stored is None else Moment.of(unit, stored) for stored in distinct]
    return distinct, _buffer(encoded.indices, np.int32)
