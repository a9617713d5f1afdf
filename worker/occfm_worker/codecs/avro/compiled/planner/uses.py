"""What a mapping wants of the values in a record, as a list of uses.

The planner walks down the writer's schema with such a list. At each step it keeps the uses whose path goes
that way, and shortens their paths. A use whose path is empty wants the value at hand.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple, get_args

from occfm.features.mapping import FieldNames, MappedField
from occfm_worker.codecs.mapping import Mapping, is_in_key

# The label is last, since matching it against `positive` overwrites the registers.
Column = Literal["time", "weight", "incumbent", "propensity", "label"]


class InRegister(Enum):
    """Stands for a feature's name or index that depends on the data, and is in the register `name`."""

    NAME = auto()
    INDEX = auto()


class SavedParent(NamedTuple):
    """Stands for a name that depends on the data, and that `Name.SAVE_PARENT` has saved at this depth."""

    depth: int


ParentName = str | SavedParent
"""A name that the names of children can be made from."""


@dataclass(frozen=True)
class Use:
    """Something that is wanted of the value at a path."""

    path: FieldNames


@dataclass(frozen=True)
class ColumnUse(Use):
    """A single value, which fills one of the row's columns."""

    column: Column


@dataclass(frozen=True)
class SlotUse(Use):
    """A single value whose text is held until the row is finished: a part of the id, the group or a copy."""

    slot: int


@dataclass(frozen=True)
class WhereUse(Use):
    """A single value whose text must be one of these."""

    values: tuple[str, ...]


@dataclass(frozen=True)
class ExplodeUse(Use):
    """The array whose items each become a row."""


@dataclass(frozen=True)
class FeatureUse(Use):
    """A value of any shape, all of whose single values become features."""

    source: MappedField
    name: ParentName | InRegister
    """The name so far, which grows on the way down: `user`, then `user.age`."""
    is_item: bool = False
    """Whether the value is directly in an array. There a number is named by its index, and a record may be a
    pair such as `{name, value}`."""


@dataclass(frozen=True)
class TimePartUse(Use):
    """A timestamp, one part of which is a feature."""

    source: MappedField


@dataclass(frozen=True)
class KeyUse(Use):
    """A single value that names a feature: a pair's key, or an item of a `KeyArrayUse`."""

    parent: ParentName
    queue: int | None = None
    """Where the name waits for its value. A pair has no queue, since its name is used at once."""


@dataclass(frozen=True)
class KeyArrayUse(Use):
    """The array of `keyed_by`, whose items name those of a parallel array."""

    parent: str
    queue: int


@dataclass(frozen=True)
class ValueArrayUse(Use):
    """The array that is parallel to a `KeyArrayUse`. Each of its items takes the next name from the queue."""

    source: MappedField
    queue: int


@dataclass(frozen=True)
class VectorUse(Use):
    """One of the two arrays of a dot product. Its numbers wait in a queue until the row is finished."""

    queue: int


@dataclass(frozen=True)
class EntryUse(Use):
    """A number in the array of a `VectorUse`."""

    queue: int


def products_of(mapping: Mapping) -> list[tuple[int, MappedField]]:
    """Each dot product, with the first of its two queues. Those of parallel arrays come before."""
    first_queue = sum(1 for source in mapping.sources if source.keyed_by)
    products = [source for source in mapping.sources if source.dot_with]
    return [(first_queue + 2 * number, source) for number, source in enumerate(products)]


def queue_count(mapping: Mapping) -> int:
    """How many queues the machine needs for this mapping."""
    return sum(1 for source in mapping.sources if source.keyed_by) + 2 * len(products_of(mapping))


def uses_of(mapping: Mapping) -> list[Use]:
    """The uses of a record that `where` has kept."""
    uses: list[Use] = []
    for source in mapping.sources:
        if not (source.keyed_by or source.dot_with):
            uses.append(
                TimePartUse(source.path, source)
                if source.part
                else FeatureUse(source.path, source, source.name)
            )

    parallel_arrays = [(source.keyed_by, source) for source in mapping.sources if source.keyed_by]
    for queue, (keys_path, source) in enumerate(parallel_arrays):
        uses.append(KeyArrayUse(keys_path, source.name, queue))
        uses.append(ValueArrayUse(source.path, source, queue))

    for queue, source in products_of(mapping):
        uses += [VectorUse(path, queue + side) for side, path in enumerate(source.paths)]

    group = [mapping.group] if mapping.group else []
    slot_paths = [*mapping.id, *group, *(copy.path for copy in mapping.copy)]
    uses += [SlotUse(path, slot) for slot, path in enumerate(slot_paths) if not is_in_key(path)]

    for column in get_args(Column):
        path = getattr(mapping, column)
        if path is not None:
            uses.append(ColumnUse(path, column))
    return uses
