"""What a reader hands out: events, and the names behind their feature keys."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import CATEGORY, INDEXED, MAX_INDEX
from occfm.features.rows import bounds_of, concat_bounds, concat_spans
from occfm.kernels.arrays import Floats, Ints, Keys
from occfm_worker.datafiles.cells import Cells
from occfm_worker.engine.records import Blobs, Events, Fields, blobs_of
from occfm_worker.engine.tags import own_tags


class Vocabulary(NamedTuple):
    """Distinct keys in rising order, each with its field and, for a category, its value. No indices."""

    keys: Keys
    fields: Blobs
    values: Blobs

    def only(self, keys: Keys) -> "Vocabulary":
        kept = np.flatnonzero(np.isin(self.keys, keys))
        return Vocabulary(self.keys[kept], self.fields.take(kept), self.values.take(kept))

    def lengths(self, places: Ints) -> Ints:
        """The bytes that the field and the value take together."""
        fields, values = self.fields.bounds, self.values.bounds
        return fields[places + 1] - fields[places] + values[places + 1] - values[places]

    def names(self, keys: Keys) -> dict[int, str]:
        """For those of the keys that are known here, or are indices: `field=value`, `field` or the index."""
        names = {key: str(key & MAX_INDEX) for key in keys.tolist() if key >> 62 == INDEXED}
        places = np.searchsorted(self.keys, keys)
        inside = places < len(self.keys)
        places = places[inside][self.keys[places[inside]] == keys[inside]]
        fields, values = self.fields.take(places).tolist(), self.values.take(places).tolist()
        for key, field, value in zip(self.keys[places].tolist(), fields, values, strict=True):
            names[key] = (field + b"=" + value if key >> 62 == CATEGORY else field).decode(errors="replace")
        return names


def vocabulary_of(entries: Iterable[tuple[int, str, str]]) -> Vocabulary:
    """From distinct (key, field, value)."""
    ordered = sorted(entries)
    return Vocabulary(
        np.array([key for key, _, _ in ordered], np.uint64),
        blobs_of(field.encode(errors="replace") for _, field, _ in ordered),
        blobs_of(value.encode(errors="replace") for _, _, value in ordered),
    )


def no_names() -> Vocabulary:
    return vocabulary_of([])


def merged_vocabulary(parts: Sequence[Vocabulary]) -> Vocabulary:
    if len(parts) <= 1:
        return parts[0] if parts else no_names()
    keys, firsts = np.unique(np.concatenate([part.keys for part in parts]), return_index=True)
    fields, values = _joined([part.fields for part in parts]), _joined([part.values for part in parts])
    return Vocabulary(keys, fields.take(firsts), values.take(firsts))


def _joined(parts: Sequence[Blobs]) -> Blobs:
    bounds = [part.bounds for part in parts]
    return Blobs(concat_bounds(bounds), concat_spans(bounds, [part.data for part in parts]))


@dataclass(frozen=True)
class TimedEvents(Events):
    """The rows of a file that says when each label became known."""

    label_time_ms: Floats
    """NaN where it does not say."""


@dataclass(frozen=True)
class FileBatch:
    events: Events
    """With labels inline. Ids are row numbers from 1; times are the file's own, or else zero."""
    progress: float
    """The share of the file that has been read, from 0 to 1."""
    spell: Callable[[], Vocabulary]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Covers at least these events. It is made on first use, since learning needs only the keys."""
        return self.spell()

    def with_fields(self) -> Events:
        (bounds, keys, _), (known, fields, _) = self.events.features, self.vocabulary
        tags, categories = own_tags(keys), np.flatnonzero(keys >= FIRST_CATEGORY)
        hashes = Cells(fields.data, fields.bounds[:-1], fields.bounds[1:]).hashes()
        tags[categories] = hashes.take(np.searchsorted(known, keys[categories]), mode="clip")
        return replace(self.events, fields=Fields.of(bounds, tags, self.names))

    def names(self, row: int) -> dict[int, str]:
        bounds, keys, _ = self.events.features
        return self.vocabulary.names(keys[bounds[row] : bounds[row + 1]])


def numbered_ids(first: int, count: int, prefix: bytes = b"") -> Blobs:
    """The prefix followed by each of `count` numbers, from `first` on."""
    lengths, texts = [np.empty(0, np.int64)], [np.empty(0, np.uint8)]
    stop = first + count
    while first < stop:
        digits = len(str(first))
        numbers: Ints = np.arange(first, min(stop, 10**digits))
        text = np.empty((len(numbers), len(prefix) + digits), np.uint8)
        text[:, : len(prefix)] = np.frombuffer(prefix, np.uint8)
        for place in range(1, digits + 1):
            tens = numbers // 10
            text[:, -place] = numbers - 10 * tens + ord("0")
            numbers = tens
        lengths.append(np.full(len(text), text.shape[1]))
        texts.append(text.reshape(-1))
        first += len(text)
    return Blobs(bounds_of(np.concatenate(lengths)), np.concatenate(texts))
