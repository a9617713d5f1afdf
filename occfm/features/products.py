"""The dot product of two vectors of a record, such as a user's embedding and an item's, as one feature."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from occfm.features.conforming import Misfit, conformed
from occfm.features.defaults import lacks
from occfm.features.flattening import Flattener
from occfm.features.mapping import FieldNames, MappedField
from occfm.features.signature import Field, Kind
from occfm.features.values import ARRAY_TYPES, FeatureError, unwrapped, value_at
from occfm.kernels.arrays import Floats

_AN_ENTRY = Field("", Kind.NUMBER)
_ABSENT = np.empty(0)


def add_products(
    flattener: Flattener, field: MappedField, shared: Sequence[Any], groups: Sequence[Sequence[Any]]
) -> None:
    """Add each event's product. Either vector may be the event's own, or one that its group shares."""
    size = sum(map(len, groups))
    products = np.full(size, math.nan)
    row = 0
    for group, (record, events) in enumerate(zip(shared, groups, strict=True)):
        in_common = [_vector_or_refusal(flattener, size + group, record, path) for path in field.paths]
        for event in events:
            vectors = []
            for path, of_group in zip(field.paths, in_common, strict=True):
                own = _vector_or_refusal(flattener, row, event, path)
                vectors.append(own if len(own) else of_group)
                if not len(vectors[-1]):
                    flattener.may_be_respelt |= lacks(event, path) or lacks(record, path)
            first, second = vectors
            if len(first) and len(first) == len(second):
                products[row] = _product(first, second)
            elif len(first) and len(second):
                problem = f"{field.name} has vectors of {len(first)} and of {len(second)} numbers"
                flattener.refuse(row, problem, field)
            row += 1
    present = np.flatnonzero(~np.isnan(products))
    flattener.add_values(field.name, field, present, products[present].tolist())


def _product(first: Floats, second: Floats) -> float:
    """Summed in order, as the compiled Avro reader does, so that both round alike."""
    with np.errstate(all="ignore"):
        return float(np.cumsum(first * second)[-1])


def _vector_or_refusal(flattener: Flattener, row: int, record: Any, path: FieldNames) -> Floats:
    try:
        return _vector(value_at(record, path))
    except Misfit:
        place = ".".join(path)
        flattener.faults.setdefault(row, FeatureError(f"{place} is not a list of numbers", place))
        return _ABSENT


def _vector(value: Any) -> Floats:
    """An entry that is absent is NaN, and so makes the product absent."""
    if not isinstance(value, ARRAY_TYPES):
        if _entry(value) is not None:
            raise Misfit
        return _ABSENT
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuf":
        return value.astype(np.float64)
    if set(map(type, value)) <= {float}:
        return np.array(value, np.float64)
    return np.array(list(map(_entry, value)), np.float64)


def _entry(value: Any) -> float | None:
    value = unwrapped(value)
    if value is None or isinstance(value, float):
        return None if value is None or math.isnan(value) else value
    number, _ = conformed(value, _AN_ENTRY)
    return number
