"""Looks at a sample of a topic's messages for what decodes without an error and cannot have been meant."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm.features.named import as_text, value_at
from occfm.features.records import items_of
from occfm_worker.avro.decoder import Decoded, Decoder
from occfm_worker.avro.framing import headers_of
from occfm_worker.avro.writer_schema import TypedRecord
from occfm_worker.engine.records import Events
from occfm_worker.settings.avro import HEADER, TYPE, TopicInput
from occfm_worker.settings.event_types import Doubt, EventTypes, shares
from occfm_worker.settings.root import Settings

_FIRST_SAMPLE, _LATER_SAMPLE = 1000, 10
"""Messages read whole from the first batches, and then from each."""
_FEWEST_LABELS = 100
_MOST_VALUES = 1000


class Census:
    """It decodes as the decoder does, and takes note of what it sees."""

    def __init__(self, decoder: Decoder[Any], role: str, settings: Settings) -> None:
        self._decoder, self._section, self._settings = decoder, f"input.{role}", settings
        self._own: TopicInput = getattr(settings.input, role)
        self._types = EventTypes(self._own)
        self._has_labels = (role == "features") == (settings.labels.mode == "inline")
        self._sampled = self._labels = self._positives = self._negatives = 0
        self._label_values: Counter[str] = Counter()

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[Any]:
        decoded = self._decoder.decode(messages, latest_ms)
        records = decoded.records
        labels = records.label if isinstance(records, Events) else records.value
        self._labels += int(np.count_nonzero(labels == labels))
        self._positives += int(np.count_nonzero(labels > 0))
        self._negatives += int(np.count_nonzero(labels < 1))
        places, rows = np.unique(decoded.accepted, return_index=True)
        sizes = np.diff(records.features.bounds)[rows] if isinstance(records, Events) else np.zeros_like(rows)
        # At random, since types often take turns.
        wanted = min(len(places), max(_FIRST_SAMPLE - self._sampled, _LATER_SAMPLE))
        for chosen in np.random.default_rng(self._sampled).choice(len(places), wanted, replace=False):
            self._note(messages[places[chosen]], int(sizes[chosen]))
        self._sampled += wanted
        return decoded

    def doubts(self) -> Iterator[Doubt]:
        yield from self._types.doubts()
        section, settings = self._section, self._settings
        if not self._has_labels or settings.task != "classification" or self._labels < _FEWEST_LABELS:
            return
        seen = f" ({self._own.label} is {shares(self._label_values)})" if self._label_values else ""
        if not self._positives:
            yield Doubt(
                f"no label is positive{seen}, so the model would learn to say no",
                f"list the values that mean yes in {section}.positive, and check {section}.label and where",
            )
        elif not self._negatives and settings.labels.mode != "implicit":
            yield Doubt(
                f"every label is positive{seen}, so the model would learn to say yes",
                'if only positives are sent, set labels.mode = "implicit"',
            )

    def _note(self, message: Message, features: int) -> None:
        record = self._decoder.value(message)
        for path, value in (*_texts(record), *_headers(message)):
            if self._types.may_tell_type(path):
                self._types.add(path, value, features=features)
        if self._own.positive and self._own.label and len(self._label_values) < _MOST_VALUES:
            self._label_values.update(_values(record, self._own.label, self._own))


def values_seen(
    decoder: Decoder[Any], messages: Iterable[Message], path: str, own: TopicInput
) -> Counter[str]:
    """At one of the paths of `where`, in messages that were no rejects."""
    if path.startswith(f"{HEADER}."):
        return Counter(dict(_headers(message)).get(path, "absent") for message in messages)
    records = filter(None, map(decoder.value, messages))
    return Counter(value for record in records for value in _values(record, path, own))


def _values(record: Any, path: str, own: TopicInput) -> Iterator[str]:
    explode = tuple(own.explode.split(".")) if own.explode and own.is_of_item(path) else ()
    for item in items_of(record, explode if isinstance(value_at(record, explode), list) else ()):
        yield as_text(value_at(item, tuple(path.split(".")))) or "absent"


def _texts(record: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The type and the strings of a record, and of the records within it."""
    if isinstance(record, TypedRecord):
        yield prefix + TYPE, record.name
        for name, value in record.items():
            if isinstance(value, str):
                yield prefix + name, value
            else:
                yield from _texts(value, f"{prefix}{name}.")


def _headers(message: Message) -> Iterator[tuple[str, str]]:
    for name, value in headers_of([message])[0] or ():
        yield f"{HEADER}.{name}", (value or b"").decode(errors="replace")
