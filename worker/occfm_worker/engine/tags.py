"""Tags say which field a feature is of, which its key does not.

A tag is the last 32 bits of the hash of the field's name, or of an index. A number's key ends in its tag.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from occfm.features import example
from occfm.features.keys import CATEGORY, category_key, hash_text
from occfm.features.rows import Rows, concat_rows, concat_spans, rows_in, take_spans
from occfm.kernels.arrays import Bools, Ints, Keys
from occfm.storage.checked import array_in
from occfm.storage.state import State
from occfm_worker.engine.records import Events, Tags

UNKNOWN = 2**32 - 1
"""The tag of a category whose field is not known."""


class TaggedRows(NamedTuple):
    rows: Rows
    tags: Tags
    """In the places of `rows.keys`."""

    def take(self, chosen: Ints) -> "TaggedRows":
        return TaggedRows(self.rows.take(chosen), take_spans(self.rows.bounds, self.tags, chosen)[1])

    def without(self, hidden: Bools) -> "TaggedRows":
        """Solvers take a zero for an absent feature."""
        return self._replace(rows=self.rows._replace(values=self.rows.values * ~hidden))

    def state(self) -> State:
        return State({}, self.rows._asdict() | {"tags": self.tags})

    @classmethod
    def restore(cls, state: State) -> "TaggedRows":
        rows = rows_in(state, max(len(array_in(state, "bounds", np.int64, (None,))) - 1, 0))
        return cls(rows, tags_in(state, rows.keys))


def tag_of(name: str) -> int:
    return hash_text(name) & UNKNOWN


def field_and_value(key: int, name: str) -> tuple[str, str]:
    """Of a feature's name. Either side of `country=NZ` may hold a `=` too, but only one split has the key."""
    if key >> 62 != CATEGORY:
        return name, ""
    splits = [(name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == "="] or [(name, "")]
    return next((split for split in splits[1:] if category_key(*split) == key), splits[0])


def tag_of_feature(key: int, name: str) -> int:
    return tag_of(field_and_value(key, name)[0]) if key >> 62 == CATEGORY else key & UNKNOWN


def own_tags(keys: Keys) -> Tags:
    """As far as the keys alone tell."""
    return np.where(keys < example.FIRST_CATEGORY, keys.astype(np.uint32), np.uint32(UNKNOWN))


def tags_in(state: State, keys: Keys) -> Tags:
    """Format 1 has none."""
    return array_in(state, "tags", np.uint32, keys.shape) if state.version > 1 else own_tags(keys)


def tagged_rows(events: Events) -> TaggedRows:
    """With arrays that hold these rows and no more."""
    bounds, keys, values = events.features
    span, fields = slice(bounds[0], bounds[-1]), events.fields
    tags = fields.tags[fields.bounds[0] : fields.bounds[-1]] if fields else own_tags(keys[span])
    return TaggedRows(Rows(bounds - bounds[0], keys[span], values[span]), tags)


def concat_tagged(parts: Sequence[TaggedRows]) -> TaggedRows:
    rows = [part.rows for part in parts]
    return TaggedRows(
        concat_rows(rows), concat_spans([each.bounds for each in rows], [p.tags for p in parts])
    )


def in_key_order(events: Events) -> Events:
    """Sorting once saves every turn of every learner from doing it."""
    if (places := example.key_order(events.features)) is None:
        return events
    (bounds, keys, values), fields = events.features, events.fields
    rows = Rows(bounds - bounds[0], keys.take(places), values.take(places))
    if fields is not None:
        places += fields.bounds[0] - bounds[0]
        fields = fields._replace(bounds=rows.bounds, tags=fields.tags.take(places))
    return replace(events, features=rows, fields=fields)
