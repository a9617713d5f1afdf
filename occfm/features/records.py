"""From a record in the shape of the features topic to the features of its events."""

from collections.abc import Iterator, Mapping
from typing import Any

from occfm.features.mapping import INDEX, FieldNames, is_of_item, mapped_fields
from occfm.features.named import Feature, array_at, features_of


class RecordFeatures:
    """Takes `fields`, `categorical` and `explode` of `[input.features]`, as plain data."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self.explode: FieldNames = tuple(mapping["explode"].split(".")) if mapping.get("explode") else ()
        fields = mapped_fields(mapping.get("fields", ()), mapping.get("categorical", ()))
        self.of_item = [field for field in fields if is_of_item(field.path, self.explode)]
        """The fields that `features_of` must be given one of `items_of` for."""
        self.shared = [field for field in fields if field not in self.of_item]

    def of(self, record: Mapping[str, Any]) -> list[list[Feature]]:
        """A list for the record or, with `explode`, one for each item. Raises `FeatureError`."""
        shared = list(features_of(record, self.shared))
        return [[*shared, *features_of(item, self.of_item)] for item in items_of(record, self.explode)]


def items_of(record: Any, explode: FieldNames) -> Iterator[Any]:
    """The record once for each item of that array, with the item in the array's place. With no path, once."""
    if not explode:
        yield record
        return
    for index, item in enumerate(array_at(record, explode)):
        exploded = _with(record, explode, item)
        exploded[INDEX] = index
        yield exploded


def _with(record: Any, path: FieldNames, value: Any) -> Any:
    if not path:
        return value
    # A dictionary's own `copy` keeps what a subclass knows beside its entries.
    copy = record.copy() if isinstance(record, dict) else dict(record)
    copy[path[0]] = _with(record[path[0]], path[1:], value)
    return copy
