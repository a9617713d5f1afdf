"""Features of many dictionaries, a field at a time, so that Python's loop over the values runs in C.

It is a faster way to what `named.features_of` defines, and takes only the plain cases of that.
"""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np

from occfm.features.keys import CATEGORY, hash_bytes, tagged
from occfm.features.mapping import FieldNames, MappedField, child_name
from occfm.features.named import Feature, as_text
from occfm.features.rows import LARGEST, Rows
from occfm.kernels.arrays import Bytes, Floats32, Ints, Keys
from occfm.kernels.jit import kernel

_SPARSEST = 8
_TEXTS, _NUMBERS = range(2)

KeysOf = Callable[[str], tuple[int, int] | None]
"""For a name: the seed of its categories' keys, and its key as a number. None if it is to be left out."""


class _NotPlain(Exception):
    """These values must be taken one at a time."""


class Columns:
    """Gathers features, each with its owner, which is the row that it goes to."""

    def __init__(self, keys_of: KeysOf) -> None:
        self._keys_of = keys_of
        self._plan: list[int] = []
        """Each column's kind, its key or seed, and its length."""
        self._owners: list[Ints] = []
        self._texts: list[bytes] = []
        """UTF-8, with a zero byte after each."""
        self._numbers: list[float] = []

    def add_field(self, records: Sequence[dict[Any, Any]], owners: Ints, field: MappedField) -> bool:
        """Whether it was plain. If not, nothing has been added."""
        if field.keyed_by is not None or field.part is not None:
            return False
        lists: tuple[list[Any], ...] = self._plan, self._owners, self._texts, self._numbers
        before = tuple(map(len, lists))
        try:
            self._add(field, field.path[1:], field.name, _entries(records, field.path[0]), owners)
        except (_NotPlain, OverflowError, RecursionError, ValueError):
            for gathered, size in zip(lists, before, strict=True):
                del gathered[size:]
            return False
        return True

    def add_features(self, owner: int, features: list[Feature]) -> None:
        self._owners.append(np.full(len(features), owner))
        for key, _, value in features:
            self._plan += _NUMBERS, key, 1
            self._numbers.append(value)

    def rows(self, count: int) -> Rows:
        plan, owners = (
            np.array(self._plan, np.uint64),
            np.concatenate(self._owners or [np.zeros(0, np.int64)]),
        )
        numbers = np.frombuffer(struct.pack(f"{len(self._numbers)}f", *self._numbers), np.float32)
        return Rows(*_by_owner(plan, owners, np.frombuffer(b"".join(self._texts), np.uint8), numbers, count))

    def _add(self, field: MappedField, path: FieldNames, name: str, values: list[Any], owners: Ints) -> None:
        """`path` is what is left of the field's."""
        kinds = set(map(type, values))
        if not path and kinds <= {int, float} and not field.categorical:
            if not math.hypot(*values) <= LARGEST:  # Which bounds them all, and is NaN if any is.
                raise _NotPlain
            if keys := self._keys_of(name):
                self._plan += _NUMBERS, keys[_NUMBERS], len(values)
                self._owners.append(owners)
                self._numbers += values
        elif not path and kinds == {str}:
            self._add_texts(name, ("\0".join(values) + "\0").encode("utf-8", "surrogatepass"), owners)
        elif not path and kinds == {int}:
            self._add_texts(name, b"%d\0" * len(values) % tuple(values), owners)
        elif NoneType in kinds:
            present = [place for place, value in enumerate(values) if value is not None]
            self._add(field, path, name, [values[place] for place in present], owners[present])
        elif values:
            self._add_nested(field, path, name, values, owners, kinds)

    def _add_nested(
        self,
        field: MappedField,
        path: FieldNames,
        name: str,
        values: list[Any],
        owners: Ints,
        kinds: set[type],
    ) -> None:
        if path:
            if kinds != {dict}:
                raise _NotPlain
            self._add(field, path[1:], name, _entries(values, path[0]), owners)
        elif kinds == {bool}:
            self._add(field, (), name, list(map(as_text, values)), owners)
        elif kinds == {dict}:
            keys = set().union(*values)
            # A record with `scale` may be a decimal.
            if "scale" in keys or not has_regular_keys(values, keys):
                raise _NotPlain
            for key in keys:
                self._add(field, (), child_name(name, key), _entries(values, key), owners)
        elif kinds == {list} and set(map(type, items := list(chain.from_iterable(values)))) <= {str}:
            self._add(field, (), name, items, owners.repeat(list(map(len, values))))
        else:
            raise _NotPlain

    def _add_texts(self, name: str, texts: bytes, owners: Ints) -> None:
        if texts.count(0) != len(owners):
            raise _NotPlain
        if keys := self._keys_of(name):
            self._plan += _TEXTS, keys[_TEXTS], len(owners)
            self._owners.append(owners)
            self._texts.append(texts)


def has_regular_keys(records: Sequence[Any], keys: set[Any]) -> bool:
    """Whether the keys that occur in these records are text, and few enough to make a column of each."""
    is_dense = len(keys) * len(records) <= _SPARSEST * sum(map(len, records))
    return is_dense and set(map(type, keys)) <= {str}


def _entries(records: Sequence[dict[Any, Any]], key: str) -> list[Any]:
    return list(map(dict.get, records, repeat(key)))


@kernel(allocates=True)
def _by_owner(
    plan: Keys, owners: Ints, texts: Bytes, numbers: Floats32, count: int
) -> tuple[Ints, Keys, Floats32]:
    """A counting sort."""
    bounds = np.zeros(count + 2, np.int64)
    keys, values = np.empty(len(owners), np.uint64), np.empty(len(owners), np.float32)
    _place_all(plan, owners, texts, numbers, Rows(bounds, keys, values))
    return bounds[:-1], keys, values


@kernel
def _place_all(plan: Keys, owners: Ints, texts: Bytes, numbers: Floats32, rows: Rows) -> None:
    for owner in owners:
        rows.bounds[owner + 2] += 1
    for row in range(2, len(rows.bounds)):
        rows.bounds[row] += rows.bounds[row - 1]
    at = start = number = 0
    for column in range(0, len(plan), 3):
        kind, key = plan[column], plan[column + 1]
        for _ in range(plan[column + 2]):
            place = rows.bounds[owners[at] + 1]
            rows.bounds[owners[at] + 1], at = place + 1, at + 1
            if kind == _NUMBERS:
                rows.keys[place], rows.values[place], number = key, numbers[number], number + 1
                continue
            stop = start
            while texts[stop] != 0:
                stop += 1
            rows.keys[place], rows.values[place] = tagged(CATEGORY, hash_bytes(key, texts, start, stop)), 1.0
            start = stop + 1
