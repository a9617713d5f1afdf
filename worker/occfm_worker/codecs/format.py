"""What a format, such as Avro, provides to `TopicDecoder`.

A format is one class that implements `Schema`, and that `factory.py` names. Framing, conditions, tombstones,
keys, the size limit, the mapper and rejects are the same for all. Avro has a fast path of its own, and the
other formats share that of `batches.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from confluent_kafka import Message

from occfm.kernels.arrays import Ints
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.rejects import BadRecord
from occfm_worker.engine.records import Events
from occfm_worker.settings.input import TYPE

Defaults = dict[str, Any]
"""A schema's defaults as JSON. Under `paths` are their values by dotted path, the rest is the format's."""


class BadSchema(ValueError):
    """A schema cannot be used. The message is a clause about it, such as "it is not JSON"."""


class Required(NamedTuple):
    """What the mapping must give for a topic's role and label mode, beside an id."""

    features: bool = False
    label: bool = False


@dataclass(frozen=True)
class BoundMapping:
    """A mapping as it applies to the records of one schema."""

    mapping: Mapping
    """With that schema's own names for the fields, and its unit of time."""
    missing: dict[str, str] = field(default_factory=dict)
    """By path, a message for each field that the schema lacks but can do without, as an older one may."""
    excluded: str | None = None
    """If no record of the schema can meet `where`, why not. They are skipped unread."""
    fault: str | None = None
    """If a record that meets `where` cannot be used, why not."""


class TypedRecord(dict[str, Any]):
    """A parsed record that also answers to `@type`, which is none of its entries."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.name = name

    def get(self, key: str, default: Any = None, /) -> Any:
        return self.name if key == TYPE else super().get(key, default)

    def copy(self) -> "TypedRecord":
        return TypedRecord(self.name, self)


class Schema(Protocol):
    """The schema that some messages were written with, in any format."""

    @property
    def name(self) -> str:
        """The full name of the type of its records. Our own schemas are known by theirs."""

    def defaults(self) -> Defaults:
        """What this schema gives to the fields that the records of older ones lack. Empty if nothing."""

    def bind(
        self,
        mapping: Mapping,
        required: Required,
        versions: Callable[[], Iterable["Schema"]],
        defaults: Defaults,
    ) -> BoundMapping:
        """Checks a mapping against this schema. Raises `BadRecord` if every record would be a reject.

        `versions` gives all of the topic's schemas, for which it may ask the registry. From now on, records
        are parsed with these `defaults`.
        """

    def parse(self, body: bytes, typed: bool) -> Any:
        """The bytes after a frame, as dictionaries, lists and single values. Raises `BadRecord`.

        With `typed`, each record is a `TypedRecord`.
        """


class FastResult(NamedTuple):
    """What a fast path made of a batch. A message that is in neither `left` nor `faults` is settled."""

    events: Events
    counts: Ints
    """Shape (messages,): how many of the events each message gave."""
    left: list[int]
    """The rising indices of the messages that it left to the slow path."""
    faults: dict[int, BadRecord]
    """By index, the messages that it found to be unusable."""


class FastPath(Protocol):
    """Decodes whole batches, with the result that `Schema.parse` and `record.records_of` would give."""

    def add_schema(self, frame: bytes, schema: Schema, bound: BoundMapping) -> bool:
        """Offers it a new schema. Returns whether it will read the messages with this frame."""

    def read(self, messages: Sequence[Message], payloads: list[bytes], latest_ms: int) -> FastResult:
        """Decodes a batch. It leaves each payload that is too large, or has a frame that it does not read."""
