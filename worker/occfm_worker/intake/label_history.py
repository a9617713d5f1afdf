"""Finds out from the records that the topics already have how late labels come, and whether a 0 is final.

The join would notice both by itself, but only after it had learned some events wrongly.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from confluent_kafka import Consumer

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.codecs.decoder import in_parts
from occfm_worker.engine.join.arrivals import id_hashes
from occfm_worker.engine.join.rules.corrections import are_common
from occfm_worker.engine.join.rules.window import LONGEST_WINDOW_MS, SHORTEST_WINDOW_MS, window_for
from occfm_worker.engine.records import FOREVER, Labels, Watermarks
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.kafka.reader import Gap, TopicReader
from occfm_worker.retrier import Retrier
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.topic_list import TopicList

_NEWEST_LABELS = 50_000
_EVENTS_IN_A_STRETCH = 20_000
_MOST_MESSAGES_AT_ONCE = 500
_MOST_RECORDS_IN_A_MESSAGE = 4
"""A stretch is cut short if its messages have more records than this, on average."""
_PATIENCE_S = 10
"""How long to wait for a fetch. Scoring must not wait without end for a partition that it may not need."""


class StoredRecords(NamedTuple):
    """The offsets that each partition of one role has, and the decoder of each of its topics by name."""

    topics: TopicList
    starts: Mapping[int, int]
    ends: Mapping[int, int]
    decoder_of: Callable[[str], Decode]

    @classmethod
    def of(
        cls,
        consumer: Consumer,
        topics: TopicList,
        counts: Mapping[str, int],
        decoder_of: Callable[[str], Decode],
    ) -> Self:
        """All that the consumer can read now. `counts` has each topic's count of partitions, by its role."""
        offsets = Offsets(consumer)
        numbers = topics.numbers(counts)
        return cls(topics, offsets.starts(topics, numbers), offsets.ends(topics, numbers), decoder_of)


class LabelHistory(NamedTuple):
    """What the newest labels show."""

    window_ms: int = SHORTEST_WINDOW_MS
    """The window that they want, if `labels.window` is `auto`."""
    positives: int = 0
    corrections: int = 0
    """In `explicit` mode: how many of the ids with a positive had a 0 first."""

    @property
    def has_corrections(self) -> bool:
        """Whether those are enough for the join to learn them."""
        return bool(are_common(self.corrections, self.positives))

    def told_in(self, watermarks: Watermarks) -> Watermarks:
        """A step's watermarks, with this for the engine to begin from."""
        return watermarks._replace(history_window_ms=self.window_ms, history_corrects=self.has_corrections)


class _FirstLabels(NamedTuple):
    """Each id's first label and its first positive, by rising hash. Each array has the shape (labels,)."""

    id_hash: Ints
    time_ms: Ints
    is_positive: Bools


def read_label_history(
    consumer: Consumer,
    retrier: Retrier,
    events: StoredRecords,
    labels: StoredRecords,
    settings: LabelSettings,
) -> LabelHistory:
    """Read the newest labels, and look for their events in a sample that reaches back to the oldest."""
    try:
        return _read_history(consumer, retrier, events, labels, settings)
    except (Gap, TimeoutError):  # The records are gone or out of reach, so the join must find out for itself.
        return LabelHistory()


def _read_history(
    consumer: Consumer,
    retrier: Retrier,
    events: StoredRecords,
    labels: StoredRecords,
    settings: LabelSettings,
) -> LabelHistory:
    count = _per_partition(_NEWEST_LABELS, labels)
    parts = list(_read(consumer, retrier, labels, _before_ends(labels, count), labels.ends))
    if not parts:
        return LabelHistory()
    newest = _first_labels(Labels.concat(parts))
    history = LabelHistory(positives=int(newest.is_positive.sum()))
    if settings.mode == "explicit":
        history = history._replace(corrections=len(newest.id_hash) - len(np.unique(newest.id_hash)))
    else:
        positives = newest.is_positive
        newest = _FirstLabels(newest.id_hash[positives], newest.time_ms[positives], positives[positives])
    if not settings.follows_delays or not _may_be_slow(consumer, retrier, events, newest):
        return history

    event_ms, weights = _find_events(consumer, retrier, events, newest.id_hash)
    is_found = weights > 0
    delays_ms = (newest.time_ms - event_ms)[is_found].astype(float)
    window_ms = window_for(delays_ms, newest.is_positive[is_found], weights[is_found])
    return history._replace(window_ms=min(window_ms, LONGEST_WINDOW_MS))


def _first_labels(labels: Labels) -> _FirstLabels:
    hashes = id_hashes(labels)
    by_id = np.lexsort((labels.time_ms, hashes))
    firsts = by_id[np.unique(hashes[by_id], return_index=True)[1]]
    positives = by_id[labels.value[by_id] > 0]
    first_positives = positives[np.unique(hashes[positives], return_index=True)[1]]
    chosen = np.union1d(firsts, first_positives)
    chosen = chosen[np.argsort(hashes[chosen])]
    return _FirstLabels(hashes[chosen], labels.time_ms[chosen], labels.value[chosen] > 0)


def _may_be_slow(consumer: Consumer, retrier: Retrier, events: StoredRecords, newest: _FirstLabels) -> bool:
    """Whether the oldest events are old enough for any label to want more than the shortest window."""
    ends = {number: min(start + 10, events.ends[number]) for number, start in events.starts.items()}
    firsts = _read(consumer, retrier, events, events.starts, ends)
    oldest_ms = min((int(records.time_ms.min()) for records in firsts), default=0)
    return bool(newest.time_ms.max(initial=0) - oldest_ms > SHORTEST_WINDOW_MS // 2)


def _find_events(
    consumer: Consumer, retrier: Retrier, events: StoredRecords, hashes: Ints
) -> tuple[Ints, Floats]:
    """For each of these ids, its event's time, and how many events that one stands for. Zero if not found.

    Going back from the end, each stretch that is read stands for twice as many offsets as the one before.
    """
    time_ms = np.full(len(hashes), FOREVER)
    weights = np.zeros(len(hashes))
    count = _per_partition(_EVENTS_IN_A_STRETCH, events)
    stands_for = 1
    ends = dict(events.ends)
    while ends != events.starts:
        # The stretch lies at the older end of what it stands for, so the oldest events are among them.
        starts = _before_ends(events._replace(ends=ends), stands_for * count)
        stops = {number: min(start + count, ends[number]) for number, start in starts.items()}
        weight = _size(starts, ends) / _size(starts, stops)
        for records in _read(consumer, retrier, events, starts, stops):
            found = id_hashes(records)
            order = np.argsort(found)
            nearest = order.take(np.searchsorted(found, hashes, sorter=order), mode="clip")
            is_earlier = (found[nearest] == hashes) & (records.time_ms[nearest] < time_ms)
            time_ms[is_earlier] = records.time_ms[nearest[is_earlier]]
            weights[is_earlier] = weight
        ends = starts
        stands_for *= 2
    return time_ms, weights


def _per_partition(count: int, stored: StoredRecords) -> int:
    in_use = sum(stored.ends[number] > start for number, start in stored.starts.items())
    return count // max(in_use, 1) + 1


def _before_ends(stored: StoredRecords, count: int) -> dict[int, int]:
    return {number: max(start, stored.ends[number] - count) for number, start in stored.starts.items()}


def _size(starts: Mapping[int, int], ends: Mapping[int, int]) -> int:
    return sum(ends[number] - start for number, start in starts.items())


def _read(
    consumer: Consumer,
    retrier: Retrier,
    stored: StoredRecords,
    starts: Mapping[int, int],
    ends: Mapping[int, int],
) -> Iterator[Any]:
    """The records between these offsets, a few at a time, and in no order."""
    room = _MOST_RECORDS_IN_A_MESSAGE * max(_size(starts, ends), _EVENTS_IN_A_STRETCH)
    reader = TopicReader(consumer, stored.topics, starts, ends)
    decoder_of = functools.cache(stored.decoder_of)
    fetched_s = retrier.clock.monotonic_s()
    while room > 0 and not all(map(reader.caught_up, starts)):
        retrier.heartbeat()
        reader.throttle(dict.fromkeys(starts, 0.0))
        messages = reader.fetch(_MOST_MESSAGES_AT_ONCE).messages
        if messages:
            fetched_s = retrier.clock.monotonic_s()
        elif retrier.clock.monotonic_s() - fetched_s > _PATIENCE_S:
            raise TimeoutError
        else:
            retrier.sleep(0.002)
        for topic in stored.topics.names:
            of_topic = [message for message in messages if message.topic() == topic]
            if not of_topic:
                continue
            for _, decoded in in_parts(of_topic, decoder_of(topic)):
                room -= len(decoded.records)
                if len(decoded.records):
                    yield decoded.records
