"""Which fields lie within which, so that a name such as `user` covers `user.country` too."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import NUMERIC
from occfm.features.rows import Rows
from occfm.features.tags import UNKNOWN, field_and_value, tag_of
from occfm.kernels.arrays import Bools, Ints, Keys, Tags, unsigned
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in
from occfm.storage.state import State
from occfm_worker.engine.records import Events

MOST_FIELDS = 16_384
"""The size of the tree. A later field is matched by its own whole name only."""

_FIRST_NAMED = np.uint64(NUMERIC << 62)
"""Lower keys are indices, which have no name."""
_CACHE_SLOTS = 4 * MOST_FIELDS


Declared = bool | str
"""The kind that the settings give a field: True for a category, False for none, and otherwise its name."""


class MappingChange(NamedTuple):
    """The mapped fields before and after a change: their names, each with its `Declared` kind."""

    before: frozenset[tuple[str, Declared]]
    now: frozenset[tuple[str, Declared]]

    @property
    def retyped(self) -> dict[str, Declared]:
        """The fields that stay with another kind, and their new kinds."""
        former_names = {name for name, _ in self.before}
        return {name: kind for name, kind in self.now - self.before if name in former_names}

    def describe(self) -> str:
        """Such as `adds price and drops slot`. Empty if the features are the same."""
        changes = {"adds": self.now - self.before, "drops": self.before - self.now}
        return " and ".join(f"{verb} {_listed(fields)}" for verb, fields in changes.items() if fields)


def _listed(fields: frozenset[tuple[str, Declared]]) -> str:
    texts = []
    for name, kind in fields:
        text = name or "fields without a name"
        if kind:
            text += " (categorical)" if kind is True else f" ({kind})"
        texts.append(text)
    return ", ".join(sorted(texts))


class FieldTree:
    """The fields that events have had, each with its parent. It keeps only their tags, since the keys of a
    map may be private."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._seen_lately = np.full(_CACHE_SLOTS, UNKNOWN, np.uint32)
        """A direct-mapped cache of tags, so that only new ones are looked up in `_parents`."""
        self._covered: dict[tuple[str, ...], Tags] = {}

    def note(self, events: Events) -> None:
        """Add the fields of these events that are new."""
        if events.namers is None or self._is_full():
            return
        bounds, keys, _, tags = events.features.trimmed()
        positions = np.empty(len(tags), np.int64)
        count = _find_cache_misses(self._seen_lately, keys, tags, positions)
        if not count:
            return
        misses = positions[:count]
        _, first_of_each_tag = np.unique(tags[misses], return_index=True)
        for position in np.sort(misses[first_of_each_tag]).tolist():
            if int(tags[position]) in self._parents or self._is_full():
                continue
            row = int(np.searchsorted(bounds, position, "right")) - 1
            for key, name in events.feature_names(row).items():
                field, _value = field_and_value(key, name)
                self._add(field)

    @property
    def parents(self) -> Mapping[int, int]:
        """For each field's tag, the tag of the field that it lies within."""
        return self._parents

    def take_in(self, parents: Mapping[int, int]) -> None:
        """Add the `parents` of another tree, for events that cannot name all their fields."""
        self._parents |= parents
        self._covered.clear()

    def knows(self, name: str) -> bool:
        """Whether an event may have had such a field. False means that surely none has."""
        return tag_of(name) in self._parents or name.isdecimal() or self._is_full()

    def covers(self, names: Iterable[str], tags: Tags) -> Bools:
        """Which tags are of these fields, or of fields within them. Digits name an index too."""
        listed = tuple(names)
        if listed not in self._covered:
            self._covered[listed] = self._tags_within(listed)
        return np.isin(tags, self._covered[listed], kind="sort")

    def hide(self, names: Iterable[str], features: Rows) -> Rows:
        """The rows as a learner sees them that ignores these fields."""
        if not names:
            return features
        return features.without(self.covers(names, features.tags))

    def dropped(self, change: MappingChange, keys: Keys, tags: Tags) -> Bools:
        """Which features the new mapping would not give, as far as their names tell."""
        before = dict(change.before)
        now = dict(change.now)
        gone = sorted(before.keys() - now.keys())
        # The empty name stands for fields whose features have no prefix, and so could be any.
        dropped = (tags != UNKNOWN) if "" in gone else self.covers(gone, tags)
        dropped &= ~self.covers(sorted(now.keys() - {""}), tags)
        is_category = keys >= FIRST_CATEGORY
        for name, kind in change.retyped.items():
            if kind in (True, "boolean"):
                dropped |= self.covers([name], tags) & ~is_category
            elif kind in ("number", "time") or before[name] is True:
                dropped |= self.covers([name], tags) & is_category
        return dropped

    def state(self) -> State:
        return State({}, {"parents": np.array(sorted(self._parents.items()), np.uint32).reshape(-1, 2)})

    def restore(self, state: State) -> None:
        self._parents = dict(array_in(state, "parents", np.uint32, (None, 2)).tolist())

    def _is_full(self) -> bool:
        return len(self._parents) >= MOST_FIELDS

    def _add(self, name: str) -> None:
        """Add a field and those that it lies within."""
        while name and tag_of(name) not in self._parents:
            parent = name.rpartition(".")[0]
            self._parents[tag_of(name)] = tag_of(parent)
            self._covered.clear()
            name = parent

    def _tags_within(self, names: tuple[str, ...]) -> Tags:
        found = {tag_of(name) for name in names} | {int(name) & UNKNOWN for name in names if name.isdecimal()}
        while children := {tag for tag, parent in self._parents.items() if parent in found} - found:
            found |= children
        return np.array(sorted(found), np.uint32)


@kernel
def _find_cache_misses(seen_lately: Tags, keys: Keys, tags: Tags, positions: Ints) -> int:
    """Fill `positions` with the named features whose tags are not in the cache, and return their count."""
    count = 0
    for at in range(len(tags)):
        slot = tags[at] & np.uint32(_CACHE_SLOTS - 1)
        if seen_lately[slot] != tags[at] and keys[at] >= _FIRST_NAMED:
            seen_lately[slot] = tags[at]
            positions[unsigned(count)] = at
            count += 1
    return count
