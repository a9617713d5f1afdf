"""Says how the values of each name are read: as the signature has it or, for a new field, as they suggest."""

import datetime
import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np

from occfm.features.conforming import is_absent, number_in
from occfm.features.id_names import names_id, says_id
from occfm.features.keys import category_key, numeric_key
from occfm.features.mapping import MappedField
from occfm.features.signature import (
    BYTES,
    EVERY_OTHER,
    ID,
    MOST_FIELDS,
    MOST_IN_A_GROUP,
    TEXT,
    TIDIED,
    Field,
    Kind,
    Signature,
    wildcard_of,
)
from occfm.features.timestamps import unit_of
from occfm.features.values import PLAIN_NUMBERS, as_float, as_text, is_missing, is_number

Knows = Callable[[int], bool]
"""Whether a model has learned the feature with this key."""

_FLOATS_TO_JUDGE = 20
"""An amount such as 1.0 is often whole by chance, so it takes this many floats to show an id."""
_VALUES_TO_LOOK_UP = 8


class FieldReader:
    """Reads one batch. It leaves the signature as it is, and collects the new fields in `new`.

    kinds: what the user has said of some names, which overrides what their first values suggest.
    knows: lets a model that was learned before it had a signature keep its way of reading a field.
    """

    def __init__(
        self, signature: Signature, kinds: Mapping[str, Kind] | None = None, knows: Knows | None = None
    ) -> None:
        self.is_table = False
        """Whether the top-level names are a table's columns, of which there are only so many."""
        self.signature = signature
        self.new: dict[str, Field] = {}
        self._kinds = kinds or {}
        self._knows = knows
        self._new_in_group: Counter[str] = Counter()

    def known(self, name: str) -> Field | None:
        """The field of exactly this name, if there is one so far."""
        return self.signature.get(name) or self.new.get(name)

    def is_new(self, name: str, mapped: MappedField) -> bool:
        """Whether a value of this name would add a field to the signature."""
        return not (self.known(name) or self._stand_in(name, mapped.name))

    def field_of(
        self, name: str, mapped: MappedField, values: Sequence[Any], *, is_list: bool = False
    ) -> Field:
        """The field that reads these single values, or these items of lists, which lie in `mapped`."""
        field = (
            self.known(name) or self._stand_in(name, mapped.name) or self._new(name, mapped, values, is_list)
        )
        if mapped.kind is None or mapped.kind not in (Kind.NUMBER, Kind.CATEGORY):
            return field
        # The settings have the last word, also where one name is both a number and a category.
        if field.kind is not mapped.kind or field.form in TIDIED:
            form = TEXT if field.kind is mapped.kind else ""
            return Field(name, mapped.kind, form, is_list, mapped.name)
        return field if field.is_list == is_list else field._replace(is_list=is_list)

    def admitted(self, field: Field) -> Field:
        """The entry that reads a field whose kind was chosen elsewhere: itself, unless one is there first."""
        return self.known(field.name) or self._stand_in(field.name, field.group) or self._added(field)

    def _stand_in(self, name: str, group: str) -> Field | None:
        """The list that a name such as `scores.0` is a position of, or else the wildcard of a full group."""
        parent, _, position = name.rpartition(".")
        vector = self.known(parent) if position.isdecimal() else None
        if vector and vector.is_vector:
            return vector._replace(is_list=False)
        return self.known(wildcard_of(group)) or self.known(EVERY_OTHER)

    def _new(self, name: str, mapped: MappedField, values: Sequence[Any], is_list: bool) -> Field:
        group = mapped.name
        present = _present(values)
        if not present:
            return Field(name, Kind.ANY, "", is_list, group)
        kind = mapped.kind or self._kinds.get(name) or self._kinds.get(group)
        reading = _declared(kind, present[0]) if kind else self._inferred(name, present, is_list)
        return self._added(Field(name, *reading, is_list, group))

    def _added(self, field: Field) -> Field:
        """Collect a new field or, if there is no room for it, the wildcard that stands for it."""
        if len(self.signature) + len(self.new) >= MOST_FIELDS:
            field = Field(EVERY_OTHER, Kind.ANY)
        elif self._is_full(field.group):
            field = self._wildcard(field.group)
        self.new[field.name] = field
        self._new_in_group[field.group] += 1
        return field

    def _is_full(self, group: str) -> bool:
        size = self.signature.group_sizes[group] + self._new_in_group[group]
        return size >= MOST_IN_A_GROUP and not (self.is_table and not group)

    def _wildcard(self, group: str) -> Field:
        """Further keys are numbers if all so far are, and are otherwise read by their types."""
        members = [field for field in (*self.signature, *self.new.values()) if field.group == group]
        are_numbers = all(field.kind is Kind.NUMBER and not field.is_list for field in members)
        return Field(wildcard_of(group), Kind.NUMBER if are_numbers and group else Kind.ANY, group=group)

    def _inferred(self, name: str, values: list[Any], is_list: bool) -> tuple[Kind, str]:
        first = values[0]
        if unit := unit_of(first):
            return Kind.TIME, unit
        if self._knows and self._knows(numeric_key(f"{name}.0" if is_list else name)):
            return Kind.NUMBER if is_number(first) else Kind.ANY, ""
        if is_list and len({is_number(value) for value in values}) > 1:
            return Kind.ANY, ""
        if isinstance(first, bool | np.bool_):
            return Kind.BOOLEAN, ""
        if not is_number(first):
            return _declared(Kind.CATEGORY, first)
        amounts = values if PLAIN_NUMBERS.issuperset(map(type, values)) else list(filter(is_number, values))
        if self._knows_as_categories(name, amounts):
            return Kind.CATEGORY, ""
        if not all(map(_is_whole, amounts)):
            return Kind.NUMBER, ""
        if any(map(_is_word, values)):
            return Kind.CATEGORY, TEXT
        return (Kind.CATEGORY, ID) if _are_ids(name, amounts) else (Kind.NUMBER, "")

    def _knows_as_categories(self, name: str, amounts: list[Any]) -> bool:
        texts = filter(None, map(as_text, amounts[:_VALUES_TO_LOOK_UP]))
        return self._knows is not None and any(self._knows(category_key(name, text)) for text in texts)


def _present(values: Sequence[Any]) -> list[Any]:
    """A model of format 1 or 2 has no signature, so its scorer comes here for each field of each request."""
    types = set(map(type, values))
    if types <= {str, int, bool}:
        return list(values)
    return list(filterfalse(math.isnan if types == {float} else is_absent, values))


def _declared(kind: Kind, first: Any) -> tuple[Kind, str]:
    """The form of a field whose kind is given."""
    if kind is Kind.TIME:
        return kind, unit_of(first) or "ms"
    if kind is not Kind.CATEGORY:
        return kind, ""
    if isinstance(first, str | bytes):
        return kind, TEXT if isinstance(first, str) else BYTES
    # A date is its own category, as 2024-01-31 is in a table.
    return kind, "" if type(first) is datetime.date else unit_of(first)


def _are_ids(name: str, whole_numbers: list[Any]) -> bool:
    if isinstance(whole_numbers[0], numbers.Integral) or len(whole_numbers) >= _FLOATS_TO_JUDGE:
        return names_id(name)
    return says_id(name)


def _is_whole(number: Any) -> bool:
    return isinstance(number, numbers.Integral) or as_float(number).is_integer()


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and not is_missing(value) and number_in(value) is None
