"""Which fields lie within which, so that a name such as `user` covers `user.country` too."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import NUMERIC
from occfm.kernels.arrays import Bools, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in
from occfm.storage.state import State
from occfm_worker.engine.records import Events, Tags
from occfm_worker.engine.tags import UNKNOWN, field_and_value, tag_of, tagged_rows

MOST_FIELDS = 16_384
"""Later ones are known by their own whole name only."""

_FIRST_NAMED = np.uint64(NUMERIC << 62)
_SLOTS = 4 * MOST_FIELDS


class MappingChange(NamedTuple):
    """The names of the mapped fields, each with whether it is listed as `categorical`."""

    before: frozenset[tuple[str, bool]]
    now: frozenset[tuple[str, bool]]

    def describe(self) -> str:
        """Empty if the features are the same."""

        def listed(fields: frozenset[tuple[str, bool]]) -> str:
            return ", ".join(
                f"{name or 'fields without a name'}{' (categorical)' * categorical}"
                for name, categorical in sorted(fields)
            )

        changes = (("adds", self.now - self.before), ("drops", self.before - self.now))
        return " and ".join(f"{verb} {listed(fields)}" for verb, fields in changes if fields)


class FieldTree:
    """It holds hashes alone, since a map's keys may be private."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._lately = np.full(_SLOTS, UNKNOWN, np.uint32)
        """Spares all but new tags a look in the dictionary."""
        self._covered: dict[tuple[str, ...], Tags] = {}

    def note(self, events: Events) -> None:
        if events.fields is None or len(self._parents) >= MOST_FIELDS:
            return
        (bounds, keys, _), tags = tagged_rows(events)
        places = np.empty(len(tags), np.int64)
        if not len(places := places[: _find_unusual(self._lately, keys, tags, places)]):
            return
        for place in np.sort(places[np.unique(tags[places], return_index=True)[1]]).tolist():
            if int(tags[place]) not in self._parents and len(self._parents) < MOST_FIELDS:
                for key, name in events.fields.names(
                    int(np.searchsorted(bounds, place, "right")) - 1
                ).items():
                    self._add(field_and_value(key, name)[0])

    def knows(self, name: str) -> bool:
        """False if it is sure that no event so far has had such a field."""
        return tag_of(name) in self._parents or name.isdecimal() or len(self._parents) >= MOST_FIELDS

    def covers(self, names: Iterable[str], tags: Tags) -> Bools:
        """Which tags are of these fields, or of fields within them. Digits name an index too."""
        if (listed := tuple(names)) not in self._covered:
            found = {*map(tag_of, listed), *(int(name) & UNKNOWN for name in listed if name.isdecimal())}
            while within := {tag for tag, parent in self._parents.items() if parent in found} - found:
                found |= within
            self._covered[listed] = np.array(sorted(found), np.uint32)
        return np.isin(tags, self._covered[listed], kind="sort")

    def dropped(self, change: MappingChange, keys: Keys, tags: Tags) -> Bools:
        """Which features the new mapping would not give, as far as their names tell."""
        before, now = dict(change.before), dict(change.now)
        gone = sorted(before.keys() - now.keys())
        dropped = (tags != UNKNOWN) if "" in gone else self.covers(gone, tags)
        dropped &= ~self.covers(sorted(now.keys() - {""}), tags)
        for name, categorical in sorted(change.before - change.now):
            if name in now:
                dropped |= self.covers([name], tags) & ((keys >= FIRST_CATEGORY) == categorical)
        return dropped

    def state(self) -> State:
        return State({}, {"parents": np.array(sorted(self._parents.items()), np.uint32).reshape(-1, 2)})

    def restore(self, state: State) -> None:
        self._parents = dict(array_in(state, "parents", np.uint32, (None, 2)).tolist())

    def _add(self, name: str) -> None:
        while name and (tag := tag_of(name)) not in self._parents:
            name = name.rpartition(".")[0]
            self._parents[tag] = tag_of(name)
            self._covered.clear()


@kernel
def _find_unusual(lately: Tags, keys: Keys, tags: Tags, places: Ints) -> int:
    """Lists the named features whose tags have not been seen lately, and returns their count."""
    count = 0
    for at in range(len(tags)):
        slot = tags[at] & np.uint32(_SLOTS - 1)
        if lately[slot] != tags[at] and keys[at] >= _FIRST_NAMED:
            lately[slot], places[count] = tags[at], at
            count += 1
    return count
