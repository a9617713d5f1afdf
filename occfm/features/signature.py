"""A model's signature: the fields that its features come from, and how the values of each are read.

A field's kind is settled by its first values, and stays. So a signature only grows as records are read, and a
record that it has once accepted gets the same features from every later form of it. Anything else, such as a
change of the settings, is a **revision**, after which records that are still to be used must be read again.

It holds names and counts, and no value of any field.
"""

import contextlib
import copy
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Self

import numpy as np

from occfm.features.keys import hash_text
from occfm.features.presence import Presence
from occfm.features.rows import Rows
from occfm.storage.checked import require

MOST_IN_A_GROUP = 1024
"""How many fields may lie in one mapped field, such as a map. Its further keys share the entry `NAME.*`."""
MOST_FIELDS = 16_384
EVERY_OTHER = "**"
"""The entry for all further fields, once there are `MOST_FIELDS`."""

_LIKE_A_VALUE = re.compile(r".[@^=]|\.(\d+|[^.]*\d{3}[^.]*)$")
"""Such as `paid.ann@example.org`, `user^ann`, `paid.7` and `paid.user710`."""

hash_of_name = functools.lru_cache(1 << 14)(hash_text)


class Kind(StrEnum):
    """What a field's values are read as."""

    NUMBER = "number"
    CATEGORY = "category"
    BOOLEAN = "boolean"
    TIME = "time"
    """A number in the field's unit."""
    WORDS = "words"
    """Free text, each of whose words is a category."""
    BOTH = "number and category"
    """A table's column of whole numbers that may be amounts or ids. Each value gives both features."""
    ANY = "any"
    """Each value is read by its own type: a number as a number, and all else as a category."""


TEXT, CELL, BYTES, ID, NUMERAL = "text", "cell", "bytes", "id", "numeral"
"""What a category was first given as: text, a table's trimmed text, bytes, whole numbers taken for ids, or a
table's column of fractions."""
TIDIED = (CELL, ID, NUMERAL)
"""The forms whose text is not taken quite as it is written."""


class Field(NamedTuple):
    """One entry of a signature."""

    name: str
    """That of its features. It is not stored for a rare field that may be a value, such as a map's key."""
    kind: Kind
    form: str = ""
    """The unit of a field of times, or one of `TEXT`, `CELL`, `BYTES`, `ID` and `NUMERAL`."""
    is_list: bool = False
    group: str = ""
    """The name of the mapped field that it lies in or, with no mapping, of the top-level entry."""

    @property
    def reading(self) -> tuple[Kind, str, bool]:
        """All that decides what its values become."""
        return self.kind, self.form, self.is_list

    @property
    def is_vector(self) -> bool:
        """Whether its features are named by their positions in a list."""
        return self.is_list and self.kind in (Kind.NUMBER, Kind.TIME)

    @property
    def needs_its_name(self) -> bool:
        """Whether its name is of the mapping's making, or is needed to count a vector."""
        return self.is_wildcard or self.is_vector or self.name == self.group

    @property
    def may_be_a_value(self) -> bool:
        """Whether its name looks like an address or an id, as the key of a map may."""
        return not self.needs_its_name and bool(_LIKE_A_VALUE.search(self.name))

    @property
    def is_wildcard(self) -> bool:
        """Whether it stands for all the further keys of a group."""
        return self.name in (EVERY_OTHER, wildcard_of(self.group))

    def describe(self) -> str:
        """Its kind in words, such as `category`, `time in ms` or `list of numbers`."""
        unit = f" in {self.form}" if self.kind is Kind.TIME else ""
        if not self.is_list:
            return f"{self.kind}{unit}"
        plural = {Kind.CATEGORY: "categories", Kind.WORDS: "texts", Kind.ANY: "anything"}.get(
            self.kind, f"{self.kind}s"
        )
        return f"list of {plural}{unit}"


def wildcard_of(group: str) -> str:
    """The name of the entry that a group's further keys share once it is full."""
    return f"{group}.*" if group else "*"


def prefixes_of(name: str) -> Iterator[str]:
    """The names that a dotted one lies within, such as `a.b` and `a` for `a.b.c`."""
    while name := name.rpartition(".")[0]:
        yield name


class Signature:
    """The fields of one model, by the hashes of their names, with how often each has been present."""

    def __init__(self) -> None:
        self.fields: dict[int, Field] = {}
        self.group_sizes: Counter[str] = Counter()
        self.parents: set[str] = set()
        """The names that fields lie within, such as `user` for `user.age`."""
        self.presence = Presence()
        self.defaults: dict[str, Any] = {}
        """For each input, the defaults of its newest schema, with those of features under `paths`."""
        self.edits = 0
        """Rises with every change to `fields`, or to which of them are optional."""
        self.revisions = 0
        """Rises with every change that may give a record other features than it has had."""

    @classmethod
    def by_type(cls) -> Self:
        """One that reads every value by its own type and never grows, as releases without signatures did."""
        signature = cls()
        signature.add([Field(EVERY_OTHER, Kind.ANY)])
        return signature

    def __len__(self) -> int:
        return len(self.fields)

    def __iter__(self) -> Iterator[Field]:
        return iter(self.fields.values())

    def get(self, name: str) -> Field | None:
        """The field of exactly this name."""
        return self.fields.get(hash_of_name(name))

    def add(self, fields: Iterable[Field]) -> None:
        """Take in new fields. One whose name it has already keeps its reading."""
        for field in fields:
            if hash_of_name(field.name) not in self.fields:
                self._set(hash_of_name(field.name), field)

    def merge(
        self,
        other: "Signature",
        *,
        yields: bool = False,
        fit: Callable[[Field], Field | None] = lambda field: field,
    ) -> None:
        """Take in the fields of another model. Where the two differ, this one `yields` or keeps its own.

        `fit` gives each field as it is to be here, or None to leave it out.
        """
        full_groups = {field.group for field in self if field.is_wildcard}
        is_full = self.get(EVERY_OTHER) is not None
        for name_hash, given in other.fields.items():
            theirs = fit(given)
            if theirs is None:
                continue
            ours = self.fields.get(name_hash)
            # A name that a wildcard has stood for must go on being read by it.
            is_new = ours is None and not is_full and theirs.group not in full_groups
            if is_new or (ours is not None and yields and ours.reading != theirs.reading):
                self._set(name_hash, theirs)
            self._fill_in_name(name_hash, theirs.name)
            if name_hash in self.fields and other.presence.is_optional(name_hash):
                self._make_optional(name_hash)

    def set_defaults(self, topic: str, defaults: dict[str, Any]) -> None:
        """Replace what a topic's newest schema gives to the fields that a record lacks."""
        if self.defaults.get(topic, {}) != defaults:
            self.defaults = self.defaults | {topic: defaults}
            self.edits += 1
            self.revisions += 1

    def drop(self, is_unwanted: Callable[[Field], bool]) -> None:
        """Forget some fields, whose kinds are then settled afresh."""
        self._remove([name_hash for name_hash, field in self.fields.items() if is_unwanted(field)])

    def changes_to(self, later: "Signature") -> dict[str, Any]:
        """What turns these fields into those of `later`, as JSON for `apply`. Empty if they are the same.

        A name that may be a value is left out, until its field has turned out to be usual here.
        """
        changed = []
        for name_hash, field in later.fields.items():
            ours = self.fields.get(name_hash)
            is_usual = ours is not None and self.presence.is_usual(name_hash)
            name = field.name if is_usual or not field.may_be_a_value else ""
            if (
                ours is None
                or ours.reading != field.reading
                or (name and not ours.name)
                or later.presence.is_optional(name_hash) > self.presence.is_optional(name_hash)
            ):
                changed.append(later._row(name_hash, name))
        dropped = [name_hash for name_hash in self.fields if name_hash not in later.fields]
        defaults = {topic: each for topic, each in later.defaults.items() if self.defaults.get(topic) != each}
        changes = {"drop": dropped, "set": changed, "defaults": defaults}
        return {key: listed for key, listed in changes.items() if listed}

    def apply(self, changes: dict[str, Any]) -> None:
        """Make the changes that `changes_to` has listed. Making them a second time changes nothing."""
        self._remove([name_hash for name_hash in changes.get("drop", ()) if name_hash in self.fields])
        for row in changes.get("set", ()):
            self._set_row(row)
        for topic, defaults in changes.get("defaults", {}).items():
            self.set_defaults(topic, defaults)

    def observe(self, rows: Rows) -> Rows:
        """Count which fields these events have, and return them with the zeros of optional numbers marked."""
        optional_before = self.presence.optional_count
        marked = self.presence.observe(rows)
        self.edits += self.presence.optional_count != optional_before
        return marked

    @contextlib.contextmanager
    def taken_back_on_failure(self) -> Iterator[None]:
        """If the block raises, forget the fields that it has added and the events that it has counted."""
        count = len(self.fields)
        counts = self.presence.saved()
        try:
            yield
        except BaseException:
            self._remove(list(self.fields)[count:])
            self.presence.go_back_to(counts)
            raise

    def named(self) -> list[Field]:
        """The fields whose names may be shown, by name."""
        return sorted(field for name_hash, field in self.fields.items() if self._public_name(name_hash))

    def is_usual(self, field: Field) -> bool:
        """Whether most events have had the field."""
        return self.presence.is_usual(hash_of_name(field.name))

    def described(self) -> list[dict[str, Any]]:
        """The named fields, as `occfm model show --json` and the HTTP routes give them."""
        return [
            {
                "name": field.name,
                "kind": str(field.kind),
                "unit": field.form if field.kind is Kind.TIME else None,
                "list": field.is_list,
                "usually_present": self.is_usual(field),
            }
            for field in self.named()
        ]

    def copy(self) -> "Signature":
        """A signature with the same fields and counts, which changes by itself."""
        return copy.deepcopy(self)

    def stored(self) -> dict[str, Any]:
        """The signature as JSON, as model files keep it."""
        rows = [
            [*self._row(name_hash, self._public_name(name_hash)), *self.presence.counts_of(name_hash)]
            for name_hash in self.fields
        ]
        return {"events": self.presence.events, "fields": rows, "defaults": self.defaults}

    @classmethod
    def restore(cls, stored: dict[str, Any] | None) -> Self:
        """From what `stored` gave, or from None for a model that has no signature. Raises `CorruptFile`."""
        signature = cls()
        try:
            for *row, present, since in stored["fields"] if stored else ():
                name_hash = signature._set_row(row)
                signature.presence.set_counts(name_hash, present, since)
            signature.presence.events = int(stored["events"]) if stored else 0
            signature.defaults = dict(stored["defaults"]) if stored else {}
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            require(False, f"its signature is unsound: {error!r}")
        return signature

    def _row(self, name_hash: int, name: str) -> list[Any]:
        _, kind, form, is_list, group = self.fields[name_hash]
        return [name_hash, name, str(kind), form, is_list, group, self.presence.is_optional(name_hash)]

    def _set_row(self, row: list[Any]) -> int:
        name_hash, name, kind, form, is_list, group, is_optional = row
        name_hash = int(np.uint64(name_hash))
        field = Field(str(name), Kind(kind), str(form), bool(is_list), str(group))
        if name_hash not in self.fields or self.fields[name_hash].reading != field.reading:
            self._set(name_hash, field)
        self._fill_in_name(name_hash, field.name)
        if is_optional:
            self._make_optional(name_hash)
        return name_hash

    def _set(self, name_hash: int, field: Field) -> None:
        if former := self.fields.get(name_hash):
            self.group_sizes[former.group] -= 1
            self.revisions += 1
        self.fields[name_hash] = field
        self.group_sizes[field.group] += 1
        self.parents.update(prefixes_of(field.name))
        self.edits += 1
        # A vector's features are named by position, so it counts as present when its first entry is.
        counted = hash_of_name(f"{field.name}.0") if field.is_vector else name_hash
        self.presence.watch(name_hash, counted, marks_zeros=not field.is_vector)

    def _fill_in_name(self, name_hash: int, name: str) -> None:
        field = self.fields.get(name_hash)
        if field and name and not field.name:
            self.fields[name_hash] = field._replace(name=name)
            self.parents.update(prefixes_of(name))
            self.edits += 1

    def _make_optional(self, name_hash: int) -> None:
        if not self.presence.is_optional(name_hash):
            self.presence.make_optional(name_hash)
            self.edits += 1

    def _remove(self, name_hashes: Sequence[int]) -> None:
        for name_hash in name_hashes:
            self.group_sizes[self.fields.pop(name_hash).group] -= 1
            self.presence.forget(name_hash)
            self.edits += 1
            self.revisions += 1
        if name_hashes:
            self.parents = {prefix for field in self for prefix in prefixes_of(field.name)}

    def _has_room_for(self, field: Field) -> bool:
        return self.get(wildcard_of(field.group)) is None and self.get(EVERY_OTHER) is None

    def _public_name(self, name_hash: int) -> str:
        """Empty for a rare field that may be a value: a key of a full map, or one that looks like an id."""
        field = self.fields[name_hash]
        if field.needs_its_name or self.presence.is_usual(name_hash):
            return field.name
        return field.name if self._has_room_for(field) and not field.may_be_a_value else ""
