"""What a mapping wants of the values in a record.

The planner walks down the writer's schema with a list of uses. At each step it keeps those whose path goes
that way, and shortens their paths. A use whose path is empty wants the node at hand.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, get_args

from occfm.features.mapping import FieldNames, MappedField
from occfm_worker.avro.mapping import Mapping

# The label is last, since matching it against `positive` overwrites the registers.
Column = Literal["id", "time", "weight", "incumbent", "label"]


class InRegister(Enum):
    """A feature's name that depends on the data, so that only the machine's `name` register has it."""

    NAME = auto()
    INDEX = auto()


@dataclass(frozen=True)
class Use:
    path: FieldNames


@dataclass(frozen=True)
class ColumnUse(Use):
    """A single value, which fills one of the record's columns."""

    column: Column


@dataclass(frozen=True)
class FeatureUse(Use):
    """A value of any shape, all of whose parts become features."""

    source: MappedField
    name: str | InRegister
    """It grows on the way down: `user`, then `user.age`."""
    is_item: bool = False
    """Whether the node is directly in an array. There a number is named by its place, and a record may be a
    pair such as `{name, value}`."""


@dataclass(frozen=True)
class KeyUse(Use):
    """A single value that names a feature: a pair's key, or an item of `KeysUse`."""

    prefix: str
    queue: int | None = None
    """Where the name waits for its value. A pair's is used at once."""


@dataclass(frozen=True)
class KeysUse(Use):
    """The array that names the items of a parallel array."""

    prefix: str
    queue: int


@dataclass(frozen=True)
class ValuesUse(Use):
    """That parallel array. Each item takes the next name from the queue."""

    source: MappedField
    queue: int


def uses_of(mapping: Mapping) -> list[Use]:
    """The uses of a whole record."""
    uses: list[Use] = [
        FeatureUse(each.path, each, each.name) for each in mapping.sources if not each.keyed_by
    ]
    parallel = [(each.keyed_by, each) for each in mapping.sources if each.keyed_by]
    for queue, (keys_path, source) in enumerate(parallel):
        uses += [KeysUse(keys_path, source.name, queue), ValuesUse(source.path, source, queue)]
    for column in get_args(Column):
        if (path := getattr(mapping, column)) is not None:
            uses.append(ColumnUse(path, column))
    return uses
