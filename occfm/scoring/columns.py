"""Features of many dictionaries, a field at a time, so that Python's loop over the values runs in C.

It is a faster way to what `named.features_of` defines, and takes only the plain cases of that.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np

from occfm.features.keys import CATEGORY, hash_bytes, hash_text, numeric_key, tagged
from occfm.features.mapping import FieldNames, MappedField, child_name
from occfm.features.named import Feature, as_text
from occfm.features.rows import LARGEST, Rows
from occfm.kernels.arrays import Bytes, Floats, Ints, Keys
from occfm.kernels.jit import kernel

_SPARSEST = 8

_seed_of = functools.lru_cache(1 << 12)(lambda name: np.uint64(hash_text(name)))
_key_of = functools.lru_cache(1 << 12)(lambda name: np.uint64(numeric_key(name)))


class NotPlain(Exception):
    """These values must be taken one at a time."""


class Columns:
    """Gathers features. Each comes with its owner, the place of its record."""

    def __init__(self, records: int, is_ignored: Callable[[str], bool]) -> None:
        self._everyone = np.arange(records)
        self._is_ignored = is_ignored
        self._parts: list[tuple[Ints, Keys, Floats]] = []

    def add_field(self, records: Sequence[dict[Any, Any]], field: MappedField) -> bool:
        """Whether it was plain. If not, nothing has been added."""
        if field.keyed_by is not None or field.part is not None:
            return False
        before = len(self._parts)
        try:
            self._add(field, field.path[1:], field.name, _entries(records, field.path[0]), self._everyone)
        except (NotPlain, RecursionError):
            del self._parts[before:]
            return False
        return True

    def add_features(self, owners: list[int], features: list[Feature]) -> None:
        keys = np.array([feature.key for feature in features], np.uint64)
        self._parts.append((np.array(owners, np.int64), keys, np.array([each.value for each in features])))

    def rows(self) -> Rows:
        if not self._parts:
            self.add_features([], [])
        owners, keys, values = map(np.concatenate, zip(*self._parts, strict=True))
        bounds = np.zeros(len(self._everyone) + 2, np.int64)
        _group(owners, keys, values, bounds, *(grouped := (np.empty_like(keys), np.empty(len(keys), "f4"))))
        return Rows(bounds[:-1], *grouped)

    def _add(self, field: MappedField, path: FieldNames, name: str, values: list[Any], owners: Ints) -> None:
        """`path` is what is left of the field's."""
        if not path and self._add_texts(name, values, owners):
            return
        kinds = set(map(type, values))
        if NoneType in kinds:
            present = [place for place, value in enumerate(values) if value is not None]
            self._add(field, path, name, [values[place] for place in present], owners[present])
        elif kinds == {dict} and path:
            self._add(field, path[1:], name, _entries(values, path[0]), owners)
        elif kinds == {dict}:
            keys = set().union(*values)
            # A record with `scale` may be a decimal.
            if "scale" in keys or not has_regular_keys(values, keys):
                raise NotPlain
            for key in keys:
                self._add(field, (), child_name(name, key), _entries(values, key), owners)
        elif not values:
            return
        elif path:
            raise NotPlain
        elif kinds == {list}:
            items, owners = list(chain.from_iterable(values)), np.repeat(owners, list(map(len, values)))
            if not self._add_texts(name, items, owners):
                raise NotPlain
        elif kinds == {bool} or (kinds == {int} and field.categorical):
            self._add_texts(name, list(map(as_text if bool in kinds else repr, values)), owners)
        elif kinds <= {int, float} and not field.categorical:
            self._add_numbers(name, values, owners)
        else:
            raise NotPlain

    def _add_texts(self, name: str, texts: list[Any], owners: Ints) -> bool:
        """Whether they were all text."""
        try:
            data = "\0".join(texts).encode("utf-8", "surrogatepass")
        except TypeError:
            return False
        if texts and not self._is_ignored(name):
            keys, ones = np.empty(len(texts), np.uint64), np.empty(len(texts))
            if not _hash_texts(_seed_of(name), np.frombuffer(data, np.uint8), keys, ones):
                raise NotPlain
            self._parts.append((owners, keys, ones))
        return True

    def _add_numbers(self, name: str, numbers: list[Any], owners: Ints) -> None:
        try:
            values = np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))
        except (OverflowError, struct.error):
            raise NotPlain from None
        if not _fill_if_sound(keys := np.empty(len(values), np.uint64), _key_of(name), values):
            raise NotPlain
        if not self._is_ignored(name):
            self._parts.append((owners, keys, values))


def has_regular_keys(records: Sequence[Any], keys: set[Any]) -> bool:
    """Whether the keys that occur in these records are text, and few enough to make a column of each."""
    is_dense = len(keys) * len(records) <= _SPARSEST * sum(map(len, records))
    return is_dense and set(map(type, keys)) <= {str}


def _entries(records: Sequence[dict[Any, Any]], key: str) -> list[Any]:
    return list(map(dict.get, records, repeat(key)))


@kernel
def _hash_texts(seed: np.uint64, data: Bytes, keys: Keys, values: Floats) -> bool:
    """The texts have a zero byte between them. False if one of them holds such a byte itself."""
    start = count = 0
    for stop in range(len(data) + 1):
        if stop == len(data) or data[stop] == 0:
            if count == len(keys):
                return False
            keys[count], values[count] = tagged(CATEGORY, hash_bytes(seed, data, start, stop)), 1.0
            start, count = stop + 1, count + 1
    return True


@kernel
def _fill_if_sound(keys: Keys, key: np.uint64, values: Floats) -> bool:
    sound = True
    for at in range(len(values)):
        keys[at] = key
        sound &= abs(values[at]) <= LARGEST
    return sound


@kernel
def _group(
    owners: Ints, keys: Keys, values: Floats, bounds: Ints, new_keys: Keys, new_values: Floats
) -> None:
    """A counting sort by owner. `bounds` starts as zeros, and has one place to spare."""
    for owner in owners:
        bounds[owner + 2] += 1
    for place in range(2, len(bounds)):
        bounds[place] += bounds[place - 1]
    for at in range(len(owners)):
        place = bounds[owners[at] + 1]
        new_keys[place], new_values[place], bounds[owners[at] + 1] = keys[at], values[at], place + 1
