"""An item's position: read from its features, and held at the first place.

Every way in turns the position into a feature. Reading it back from there gives all of them one rule for what
counts as null.
"""

import functools
from dataclasses import replace
from typing import TypeVar

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import category_key
from occfm.features.mapper import EventRows
from occfm.features.rows import Rows, bounds_of, concat_rows, rows_in, rows_of
from occfm.features.tags import tag_of
from occfm.kernels.arrays import Bools, Floats, Ints, Keys, Tags
from occfm.storage.state import State
from occfm_worker.engine.records import Events

E = TypeVar("E", bound=Events)

UNNUMBERED = np.inf
"""The position of an item that was shown in a place such as `sidebar`, or in one that was not logged."""
_MOST_PLACES = 2000


def with_positions(events: E, name: str, may_be_null: Bools | bool) -> E:
    """The events with the positions that their features of this name tell.

    Where the position `may_be_null`, an event without such a feature was not shown.
    """
    rows = events.features.trimmed()
    tag = np.uint32(tag_of(name))
    found = np.flatnonzero(rows.tags == tag)
    keys = rows.keys[found]
    places = np.where(keys >= FIRST_CATEGORY, _places_of(keys, name), rows.values[found])
    position = np.where(np.broadcast_to(may_be_null, len(events)), np.nan, UNNUMBERED)
    position[np.searchsorted(rows.bounds, found, "right") - 1] = places
    return replace(events, position=position, position_tag=np.full(len(events), tag))


def without_field(events: E, name: str) -> E:
    """The events without their features of this name. Zeros would not do, since a zero can be a feature."""
    rows = events.features.trimmed()
    return replace(events, features=_only(rows, rows.tags != tag_of(name)))


def _places_of(keys: Keys, name: str) -> Floats:
    known_keys, places = _numbered_places(name)
    nearest = np.minimum(np.searchsorted(known_keys, keys), len(known_keys) - 1)
    return np.where(known_keys[nearest] == keys, places[nearest], UNNUMBERED)


@functools.cache
def _numbered_places(name: str) -> tuple[Keys, Ints]:
    """The rising keys of the categories `name=0`, `name=1` and so on, and the number in each."""
    keys = np.array([category_key(name, str(place)) for place in range(_MOST_PLACES)], np.uint64)
    order = np.argsort(keys)
    return keys[order], order


def _only(rows: Rows, is_kept: Bools) -> Rows:
    """Rows that fill their arrays, with only these of their features."""
    bounds = bounds_of(is_kept.astype(np.int64))[rows.bounds]
    return Rows(bounds, rows.keys[is_kept], rows.values[is_kept], rows.tags[is_kept])


def placed(rows: Rows, tag: np.uint32, places: Rows) -> Rows:
    """Each row with the features of its row in `places`, in place of its own with this tag."""
    rows = rows.trimmed()
    return EventRows(_only(rows, rows.tags != tag), places, np.ones(rows.size, np.int64)).joined()


class FirstPlace:
    """The features of the lowest position so far, which is where a `Scorer` puts every item too."""

    def __init__(self) -> None:
        self._position = np.nan
        self._features = rows_of([[]])

    @property
    def tags(self) -> Tags:
        """Those of the position's features. Empty until an item has been shown."""
        return self._features.tags

    def follow(self, events: Events) -> Rows:
        """Take the next events, which have positions. Returns the first place's features as of each one."""
        assert events.position is not None
        assert events.position_tag is not None
        tag = events.position_tag[0]
        if (self._features.tags != tag).any():  # The settings name another field now.
            self._position = np.nan
            self._features = rows_of([[]])
        lowest = np.fmin.accumulate(np.append(self._position, events.position))
        is_lower = events.is_shown & ~(lowest[:-1] <= events.position)
        lower = events.features.take(np.flatnonzero(is_lower))
        choices = concat_rows([self._features, _only(lower, lower.tags == tag)])
        self._position = lowest[-1]
        self._features = choices.take(np.array([lower.size]))
        return choices.take(np.cumsum(is_lower))

    def state(self) -> State:
        """JSON has neither NaN nor infinity, so the position is saved as text."""
        return self._features.state()._replace(values={"position": str(float(self._position))})

    def restore(self, state: State) -> None:
        self._position = float(state.values["position"])
        self._features = rows_in(state, 1)
