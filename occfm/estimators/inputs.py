"""Arrays, sparse matrices, data frames and lists of dictionaries, as rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.utils import check_array

from occfm.features.field_reader import Knows
from occfm.features.keys import index_key, numeric_key
from occfm.features.mapper import MappedRecords, Record, RecordMapper
from occfm.features.mapping import MappedField
from occfm.features.rows import Rows, concat_rows
from occfm.features.signature import Field, Kind, Signature
from occfm.features.values import as_text, value_at
from occfm.kernels.arrays import Keys
from occfm.scoring.requests import map_request, require_dictionaries

_CELLS_AT_ONCE = 1 << 18
"""A table's cells become Python's objects on their way to features, which takes 32 bytes for each."""


class Inputs(NamedTuple):
    """The features of X, and the fields that the model's signature lacks."""

    rows: Rows
    new_fields: list[Field]


class InputReader:
    """Reads an estimator's inputs by its signature. Raises ValueError for a value that does not conform.

    `mapping` is that of a model that a worker or a backtest saved. With `holds_position`, every row is given
    the first position.
    """

    def __init__(
        self,
        signature: Signature,
        mapping: Mapping[str, Any] | None,
        kinds: Mapping[str, Kind],
        position: str | None,
        knows: Knows | None,
        *,
        holds_position: bool,
    ) -> None:
        self._signature = signature
        self._holds_position = holds_position
        self._mapped = None
        if mapping is not None:
            self._mapped = RecordMapper.of_mapping(mapping, signature=signature, kinds=kinds, knows=knows)
            position = position or self._mapped.position
        self._options: dict[str, Any] = {"position": position, "kinds": kinds, "knows": knows}

    def of_records(self, records: Sequence[Record]) -> MappedRecords:
        """Dictionaries have either features by name or, for a model with a mapping, the topic's shape."""
        for record in records:
            if not isinstance(record, Mapping):
                given = type(record).__name__
                raise TypeError(f"features must be a dictionary of names and values, not {given}")
        mapper = RecordMapper(signature=self._signature, **self._options)
        if self._mapped is not None and _need_the_mapping(records, self._mapped):
            mapper = self._mapped
        if self._mapped is not None and (completed := self._mapped.with_defaults(records)):
            records, _ = completed
        return mapper.map(records, holds_position=self._holds_position).checked()

    def of_request(self, records: Sequence[Record], context: Record | None) -> MappedRecords:
        """Candidates and their context, which are read and checked as by a `Scorer`."""
        require_dictionaries(records, context)
        mapper = self._mapped
        if mapper is None or not (
            mapper.explode
            or _need_the_mapping([*records, context or {}], mapper)
            or mapper.with_defaults(records, context)
        ):
            mapper = RecordMapper(signature=self._signature, **self._options)
        return map_request(mapper, records, context)

    def of_table(self, table: Any, names: Sequence[str] | None = None) -> Inputs:
        """A frame's columns are named fields. So are an array's if `names` fits it, or else indices."""
        if is_records(table):
            mapped = self.of_records(table)
            return Inputs(mapped.events.joined(), mapped.new_fields)
        columns = list(getattr(table, "columns", ()))
        if columns and all(isinstance(column, str) for column in columns):
            names = columns
        elif names is not None and not issparse(table):
            table = np.asarray(table, None if hasattr(table, "dtype") else object)
        if names is not None and table.ndim == 2 and table.shape[1] == len(names) and table.shape[0]:
            return self._of_columns(table, names)
        if self._options["position"] is not None and self._mapped is None:
            raise ValueError("position names a column, so X must be a data frame or a list of dictionaries")
        return Inputs(_indexed_rows(table), [])

    def _of_columns(self, table: Any, names: Sequence[str]) -> Inputs:
        if hasattr(table, "iloc") and self._mapped is not None:
            sample = table.iloc[:100].to_dict("records")
            if _need_the_mapping(sample, self._mapped) or self._mapped.with_defaults(sample):
                return self.of_table(table.to_dict("records"))
        size, stride = table.shape[0], max(_CELLS_AT_ONCE // len(names), 1)
        # Each part must be read by the fields that the parts before it have added.
        signature = self._signature.copy() if size > stride else self._signature
        mapper = RecordMapper(signature=signature, **self._options)
        parts = []
        new_fields: list[Field] = []
        for start in range(0, size, stride):
            stop = min(start + stride, size)
            signature.add(new_fields)
            columns = dict(zip(names, _columns_of(table, start, stop), strict=True))
            mapped = mapper.map_columns(columns, stop - start, holds_position=self._holds_position).checked()
            parts.append(mapped.events.joined())
            new_fields += mapped.new_fields
        return Inputs(concat_rows(parts), new_fields)


def is_records(table: Any) -> bool:
    """Whether X is a list of dictionaries."""
    return isinstance(table, list | tuple) and len(table) > 0 and isinstance(table[0], Mapping)


def column_keys(count: int, names: Sequence[str] | None) -> Keys:
    """The keys of the numeric columns of an X: by name, or with no names as indices."""
    if names is None:
        return np.arange(count, dtype=np.uint64) | np.uint64(index_key(0))
    return np.array([numeric_key(name) for name in names], np.uint64)


def _need_the_mapping(records: Sequence[Record], mapper: RecordMapper) -> bool:
    """Whether some record has a value whose features would get other names without the mapping."""
    paths = [field.path for field in mapper.fields or () if _renames(field)]
    if mapper.explode and any(isinstance(value_at(record, mapper.explode), list) for record in records):
        return True
    return any(_has_value_at(record, path) for path in paths for record in records)


def _renames(field: MappedField) -> bool:
    return field._replace(kind=None) != MappedField(field.path, ".".join(field.path))


def _has_value_at(record: Any, path: Sequence[str]) -> bool:
    if not path:
        return record is not None
    if isinstance(record, list | tuple):
        return any(_has_value_at(item, path) for item in record)
    if not isinstance(record, Mapping):
        return False
    return record.get(".".join(path)) is not None or _has_value_at(record.get(path[0]), path[1:])


def _columns_of(table: Any, start: int, stop: int) -> Iterator[list[Any]]:
    """The values of each column in these rows."""
    if hasattr(table, "iloc"):
        for _, column in table.iloc[start:stop].items():
            yield _categories_of(column) if column.dtype.name == "category" else column.tolist()
    elif issparse(table):
        yield from csr_array(table)[start:stop].toarray().T.tolist()
    elif hasattr(table, "iter_columns"):  # Polars.
        yield from (column.to_list() for column in table[start:stop].iter_columns())
    else:
        yield from np.asarray(table)[start:stop].T.tolist()


def _categories_of(column: Any) -> list[str | None]:
    """As text, which says that they are categories. An empty cell has the code -1, which picks None."""
    texts = [as_text(category) or str(category) for category in column.cat.categories]
    return list(np.array([*texts, None], object)[column.cat.codes])


def _indexed_rows(table: Any) -> Rows:
    with np.errstate(over="ignore"):  # The check itself reports a value that is too large.
        numbers = check_array(
            table, accept_sparse="csr", dtype=np.float32, ensure_all_finite="allow-nan", input_name="X"
        )
    matrix = csr_array(numbers)
    keys = matrix.indices.astype(np.uint64) | np.uint64(index_key(0))
    return Rows.of_keys(matrix.indptr.astype(np.int64), keys, np.nan_to_num(matrix.data))
