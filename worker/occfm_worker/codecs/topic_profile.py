"""Looks at a sample of a topic's messages for what decodes without an error and cannot have been meant."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm.features.mapper import RecordMapper
from occfm.features.values import as_text, value_at
from occfm_worker.codecs.decoder import Decoded, Decoder, DecodingSettings
from occfm_worker.codecs.format import TypedRecord
from occfm_worker.codecs.headers import headers_of
from occfm_worker.engine.records import Events, Labels
from occfm_worker.settings.event_types import DataWarning, EventTypes, describe_fractions, one_class
from occfm_worker.settings.input import HEADER, TYPE, TopicInput

_FIRST_SAMPLE = 1000
"""How many messages of the first batches are parsed whole."""
_LATER_FRACTION = 0.005
"""The fraction of the messages after those that are parsed whole."""
_FEWEST_LABELS = 100
_MOST_LABEL_VALUES = 1000


class TopicProfile:
    """Wraps a decoder, to notice a topic that mixes event types, or whose labels are all of one class."""

    def __init__(self, decoder: Decoder[Any], role: str, settings: DecodingSettings) -> None:
        self._decoder = decoder
        self._settings = settings
        self._input: TopicInput = getattr(settings.input, role)
        self.types = EventTypes(self._input)
        role_with_labels = "features" if settings.labels.mode == "inline" else "labels"
        self._has_labels = role == role_with_labels
        self._random = np.random.default_rng(0)
        self._sampled = 0
        self._labels = 0
        self._positives = 0
        self._negatives = 0
        self._label_values: Counter[str] = Counter()

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[Any]:
        """Decodes a batch as the decoder does, counts its labels, and looks into a sample of its messages."""
        decoded = self._decoder.decode(messages, latest_ms)
        self._count_labels(decoded.records)
        first_rows = np.flatnonzero(np.diff(decoded.accepted, prepend=-1))
        still_wanted = _FIRST_SAMPLE - self._sampled
        fraction = max(still_wanted / max(len(first_rows), 1), _LATER_FRACTION)
        # At random, since event types often alternate.
        is_sampled = self._random.random(len(first_rows)) < fraction
        for row in first_rows[is_sampled].tolist():
            self._look_into(messages[decoded.accepted[row]], _feature_count(decoded.records, row))
        return decoded

    def label_values(self) -> str:
        """The values that `positive` was compared with, as a remark in brackets. Empty without `positive`."""
        if not self._label_values:
            return ""
        return f" ({self._input.label} is {describe_fractions(self._label_values)})"

    def warnings(self) -> Iterator[DataWarning]:
        """What looks wrong in the messages so far."""
        yield from self.types.warnings()
        if not self._has_labels or self._settings.task != "classification" or self._labels < _FEWEST_LABELS:
            return
        mode = self._settings.labels.mode
        if not self._positives:
            yield one_class("label", mode, self.label_values(), is_positive=False)
        elif not self._negatives and mode != "implicit":
            yield one_class("label", mode, self.label_values(), is_positive=True)

    def _count_labels(self, records: Events | Labels) -> None:
        labels = records.label if isinstance(records, Events) else records.value
        self._labels += int(np.count_nonzero(~np.isnan(labels)))
        self._positives += int(np.count_nonzero(labels > 0))
        self._negatives += int(np.count_nonzero(labels < 1))

    def _look_into(self, message: Message, features: int) -> None:
        record = self._decoder.value(message)
        for path, value in (*_texts(record), *_headers(message)):
            if self.types.may_tell_type(path):
                self.types.add(path, value, features=features)
        if self._input.positive and self._input.label and len(self._label_values) < _MOST_LABEL_VALUES:
            self._label_values.update(_values(record, self._input.label, self._input))
        self._sampled += 1


def values_seen(
    decoder: Decoder[Any], messages: Iterable[Message], path: str, settings: TopicInput
) -> Counter[str]:
    """Counts the values at one of the paths of `where`, in messages of which none is a reject."""
    if path.startswith(f"{HEADER}."):
        return Counter(dict(_headers(message)).get(path, "absent") for message in messages)
    records = filter(None, map(decoder.value, messages))
    return Counter(value for record in records for value in _values(record, path, settings))


def _feature_count(records: Events | Labels, row: int) -> int:
    if not isinstance(records, Events):
        return 0
    bounds = records.features.bounds
    return int(bounds[row + 1] - bounds[row])


def _values(record: Any, path: str, settings: TopicInput) -> Iterator[str]:
    """The text at a path: one, or one for each item if the path leads into the exploded array."""
    items: Iterable[Any] = [record]
    if settings.explode and settings.is_of_item(path):
        explode = tuple(settings.explode.split("."))
        if isinstance(value_at(record, explode), list):
            items = RecordMapper((), explode).events_of(record)
    for item in items:
        yield as_text(value_at(item, tuple(path.split(".")))) or "absent"


def _texts(record: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The type and the strings of a record, and of the records within it, each with its path."""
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
