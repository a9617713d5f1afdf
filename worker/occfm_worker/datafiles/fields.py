"""A file's signature: the field that each column of features is, so that a model reads its rows alike."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from occfm.features.conforming import Misfit, conformed
from occfm.features.field_reader import FieldReader, Knows
from occfm.features.keys import category_key, numeric_key
from occfm.features.mapping import FieldEntry, MappedField, mapped_fields
from occfm.features.signature import CELL, ID, NUMERAL, TEXT, Field, Kind, Signature
from occfm_worker.datafiles.features import Origin, Reading
from occfm_worker.datafiles.row_groups import Column

EVENT_MAPS = {field.path[0]: field.kind for field in mapped_fields() if field.kind}
"""The maps of `schemas/event.avsc`, whose keys are the whole names of features, with their kinds."""
_VALUES_TO_JUDGE = 5000
_VALUES_TO_LOOK_UP = 20
_NUMBERS = (Kind.NUMBER, Kind.TIME)
_CATEGORIES = (Kind.CATEGORY, Kind.BOOLEAN, Kind.WORDS)


def is_in_event_map(column: str) -> bool:
    """Whether a column lies within one of `EVENT_MAPS`."""
    top_name, dot, _ = column.partition(".")
    return bool(dot) and top_name in EVENT_MAPS


def mapping_of_columns(
    readings: Mapping[str, Reading], indexed_fields: Collection[MappedField], signature: Signature
) -> dict[str, Any] | None:
    """The mapping of a file that was given none, from how its columns were read. The signature has the kinds.

    It is None where a record needs none, and a list of names would leave out some of the model's fields.
    """
    vectors = [field for field in indexed_fields if field.keyed_by]
    top_names = [column.partition(".")[0] for column in readings]
    event_maps = {
        top_name for top_name, column in zip(top_names, readings, strict=True) if is_in_event_map(column)
    }
    is_complete = all(field.name in readings and "." not in field.name for field in signature)
    if not (vectors or event_maps or is_complete):
        return None
    entries: list[FieldEntry] = []
    for name in dict.fromkeys([*top_names, *(field.name for field in indexed_fields if not field.keyed_by)]):
        entries.append({"path": name, "name": "", "kind": EVENT_MAPS[name]} if name in event_maps else name)
    entries += [{"path": ".".join(each.path), "keyed_by": ".".join(each.keyed_by or ())} for each in vectors]
    return {"fields": entries}


class FileFields:
    """Keeps the `signature` of the columns that have been met, and of the models that the file continues."""

    def __init__(self) -> None:
        self.signature = Signature()
        self.inherited = Signature()
        """The fields of those models, whose kinds a guess cannot change."""
        self._models_knows: list[Knows] = []

    def inherit(self, signature: Signature, knows: Knows, fit: Callable[[Field], Field | None]) -> None:
        """Takes in a model's fields, as `Signature.merge` does, and forgets those that columns have given."""
        self.inherited.merge(signature, fit=fit)
        self._models_knows.append(knows)
        self.signature.drop(lambda field: True)
        self.signature.merge(self.inherited)

    def knows(self, key: int) -> bool:
        """Whether one of the models has learned the feature with this key."""
        return any(knows(key) for knows in self._models_knows)

    def as_in_a_topic(self, name: str, column: Column, mapped: MappedField) -> Reading:
        """How a mapped column with declared types is read: by the very rule that reads a topic."""
        reader = FieldReader(self.signature, knows=self.knows)
        field = reader.field_of(name, mapped, _first_values(column))
        self.signature.add(reader.new.values())
        return Reading(name, field, "mapping")

    def settled(
        self, name: str, column: Column, suggested: Field, origin: Origin, *, is_declared: bool
    ) -> Reading:
        """How a column is read. A kind that the user has declared outranks a model's, and that a guess."""
        inherited = self.inherited.get(suggested.name)
        if is_declared and inherited and not _give_the_same(inherited, suggested):
            self.signature.drop(lambda field: field == inherited)
        elif not is_declared and inherited:
            origin = "model"
        elif not is_declared and self._models_knows:
            suggested = self._as_learned(name, column, suggested)

        reader = FieldReader(self.signature)
        field = reader.admitted(suggested)
        self.signature.add(reader.new.values())
        if is_declared and not _give_the_same(field, suggested):
            field = suggested
        elif column.values is None:
            field = _for_cells(field, suggested)
        # A number in a list is named by its position, and a category by the list.
        return Reading(suggested.name if field.kind in _CATEGORIES else name, field, origin)

    def _as_learned(self, name: str, column: Column, suggested: Field) -> Field:
        """A model with no signature shows by its features how it has read a column."""
        if column.of_list:
            return suggested
        is_number = self.knows(numeric_key(name))
        cells = column.cells
        texts = cells.take(np.flatnonzero(cells.filled())[:_VALUES_TO_LOOK_UP]).texts()
        own = [suggested] if suggested.kind in (Kind.CATEGORY, Kind.BOOLEAN) else []
        forms = [*own, *(suggested._replace(kind=Kind.CATEGORY, form=form) for form in (ID, CELL))]
        counts = [sum(self._knows_category(field, text) for text in texts) for field in forms]
        if max(counts):
            return suggested._replace(kind=Kind.BOTH, form="") if is_number else forms[np.argmax(counts)]
        if is_number and suggested.kind not in _NUMBERS:
            return suggested._replace(kind=Kind.NUMBER, form="")
        return suggested

    def _knows_category(self, field: Field, text: str) -> bool:
        try:
            _, category = conformed(text, field)
        except Misfit:
            return False
        return category is not None and self.knows(category_key(field.name, category))


def _first_values(column: Column) -> list[Any]:
    assert column.values
    values, places = column.values()
    sample = (values[place] for place in places.tolist())
    return [value for value in sample if value is not None][:_VALUES_TO_JUDGE]


def _give_the_same(first: Field, second: Field) -> bool:
    """Whether both fields give numbers, both give categories, or both give the two."""
    kinds = {first.kind, second.kind}
    return len(kinds) == 1 or kinds <= set(_NUMBERS) or kinds <= set(_CATEGORIES)


def _for_cells(field: Field, suggested: Field) -> Field:
    """A table's cells have no types. Where a field goes by those, the column's own looks stand in."""
    if field.kind is Kind.ANY:
        return suggested._replace(kind=Kind.NUMBER) if suggested.kind is Kind.BOTH else suggested
    if field.kind is Kind.CATEGORY and field.form == TEXT:
        return field._replace(form=CELL)
    if field.kind is Kind.CATEGORY and not field.form:
        return suggested if suggested.kind in _CATEGORIES else field._replace(form=NUMERAL)
    return field
