"""Reads chosen partitions of a topic, or of a list of topics, and knows which of them are caught up."""

import gc
import logging
import zlib
from collections import deque
from collections.abc import Mapping
from itertools import filterfalse, pairwise
from typing import NamedTuple

import numpy as np
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from occfm.kernels.arrays import Bools, Ints
from occfm_worker.errors import WorkerError
from occfm_worker.formats.journal import RecordId
from occfm_worker.kafka.cluster import raise_if_forbidden
from occfm_worker.settings.topic_list import Topics, as_list

log = logging.getLogger(__name__)

FETCH_RECORDS = 10_000
FETCH_BYTES = 4_000_000
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)
_ANCHOR_EVERY = 512
_ANCHORS = 256


def tune_garbage_collector() -> None:
    """Make Python's garbage collector run rarely, and skip all that exists now. Call it after start-up.

    Each message counts toward a collection, and a full collection would walk all of numba's objects.
    """
    gc.freeze()
    gc.set_threshold(25 * FETCH_RECORDS)


class Gap(WorkerError):
    """Records that the shard needs are gone, or are not what they were."""


class Fetched(NamedTuple):
    """Messages, with an array of shape (messages,) for each of their partitions, offsets and sizes."""

    messages: list[Message]
    partitions: Ints
    offsets: Ints
    sizes: Ints
    """The bytes of each value."""

    def only(self, keep: Bools) -> "Fetched":
        """The messages for which `keep` is true."""
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def take(self, chosen: Ints) -> "Fetched":
        """The messages at these indices."""
        messages: list[Message] = []
        if len(chosen):
            # Indices mostly come in long runs, and slicing a list is much faster than indexing it.
            breaks = (chosen[1:] != chosen[:-1] + 1).nonzero()[0] + 1
            for start, stop in pairwise([0, *breaks.tolist(), len(chosen)]):
                first = int(chosen[start])
                messages += self.messages[first : first + stop - start]
        return Fetched(messages, self.partitions[chosen], self.offsets[chosen], self.sizes[chosen])


_NOTHING = Fetched([], *np.zeros((3, 0), np.int64))


def record_id(message: Message) -> RecordId:
    """What identifies a message, even if another later takes its offset."""
    epoch = message.leader_epoch()
    _, timestamp_ms = message.timestamp()
    checksum = zlib.crc32(message.key() or b"", timestamp_ms)
    checksum = zlib.crc32(message.value() or b"", checksum)
    return RecordId(message.offset() or 0, -1 if epoch is None else epoch, checksum)


class TopicReader:
    """Fetches the messages of some partitions, each from its offset in `starts`, without joining a group.

    Partitions go by their numbers in the `TopicList`. With `ends`, a partition stops before that offset, and
    is caught up only once it has got there.
    """

    def __init__(
        self,
        consumer: Consumer,
        topic: Topics,
        starts: Mapping[int, int],
        ends: Mapping[int, int] | None = None,
    ) -> None:
        self.topics = as_list(topic)
        self.topic = str(topic)
        self.positions = dict(starts)
        """The next offset of each partition. It also moves past transaction markers and aborted records."""
        self.drained = False
        """Whether the last fetch emptied the client's queue."""
        self.new_leaders: dict[int, Message] = {}
        """For each partition whose leader has changed, the last message from the old leader. The new
        leader's log may differ, so the caller checks that it has this message too, and removes the item."""
        self._consumer = consumer
        self._places = {number: TopicPartition(*self.topics.locate(number)) for number in starts}
        self._last_message: dict[int, Message] = {}
        self._anchors: deque[Message] = deque(maxlen=_ANCHORS)
        """A few of the latest messages. Python gives back each megabyte in which nothing lives, and without
        these every step would pay page faults for the memory of its messages."""
        self._fetch_limit = 16
        """How many messages should come to `FETCH_BYTES`, judging by the last fetch."""
        self._ends = ends
        self._at_eof: set[int] = set()
        self._last_eof: dict[int, Message] = {}
        self._given_back: dict[int, list[Message]] = {}
        """By partition, what is to be fetched again before anything more from the client."""
        self._paused: set[int] = set()
        self._is_suspended = False
        self._assigned = {number for number in starts if ends is None or starts[number] < ends[number]}
        assignment = [
            TopicPartition(*self.topics.locate(number), starts[number]) for number in self._assigned
        ]
        # An earlier reader's pause outlives its assignment. It must be lifted first: `assign` finishes on the
        # client's own thread, and a `resume` that overlaps it can leave a partition that is never fetched.
        consumer.resume(assignment)
        consumer.assign(assignment)

    def fetch(self, most: int = FETCH_RECORDS) -> Fetched:
        """Return up to `most` of the messages that have arrived. Raises `Gap` if an offset is gone."""
        messages = self._consume(min(most, self._fetch_limit))
        if not messages:
            return _NOTHING
        self._anchors += messages[_ANCHOR_EVERY::_ANCHOR_EVERY]
        events = []
        if any(map(Message.error, messages)):
            events = list(filter(Message.error, messages))
            messages = list(filterfalse(Message.error, messages))
        fetched = self._advance(messages)
        if messages:
            fetched_bytes = max(int(fetched.sizes.sum()), 1)
            self._fetch_limit = max(1, FETCH_BYTES * len(messages) // fetched_bytes)
        for event in events:
            self._on_event(event)
        return fetched if self._ends is None else self._within(fetched, self._ends)

    def give_back(self, fetched: Fetched) -> None:
        """Undo the last fetch for the partitions of these messages, which must be all that it had of them."""
        for number in np.unique(fetched.partitions).tolist():
            own = fetched.only(fetched.partitions == number)
            eof = [self._last_eof[number]] if number in self._at_eof else []
            self._given_back[number] = own.messages + eof + self._given_back.get(number, [])
            self.positions[number] = int(own.offsets[0])
            self._at_eof.discard(number)
            self.drained = False

    def caught_up(self, partition: int) -> bool:
        """Whether the broker, when last heard from, had nothing more that can be read."""
        if self._ends is not None:
            return self.positions[partition] >= self._ends[partition]
        if self.drained and partition in self._at_eof:
            return True
        # Under steady traffic no fetch comes back empty, so there is never an EOF.
        return self._is_at_cached_end(partition)

    def cached_end(self, partition: int) -> int:
        """The high watermark that came with the last fetch.

        It is negative before the first fetch, and after a refused one, as at a change of leader.
        """
        if self._is_suspended:
            return self.positions[partition]
        return self._consumer.get_watermark_offsets(self._places[partition], cached=True)[1]

    def is_held_back(self, partition: int) -> bool:
        """Whether the partition may have more records, behind a transaction that is still open."""
        return partition in self._at_eof and not self._is_at_cached_end(partition)

    def is_at_end(self) -> bool:
        """Whether every partition had nothing more when last heard of, not even in an open transaction."""
        return not (self._paused or self._given_back) and all(map(self._is_at_cached_end, self._assigned))

    def next_offsets(self) -> list[TopicPartition]:
        """Each partition with its position."""
        return [TopicPartition(*self.topics.locate(number), at) for number, at in self.positions.items()]

    def suspend(self) -> None:
        """Stop asking the broker until `wake`. The reader must be at its end, and stays there."""
        self._is_suspended = True
        self._consumer.assign([])  # After a `pause`, the client would take up to a second to fetch again.

    def wake(self) -> None:
        """Undo `suspend`."""
        self._is_suspended = False
        self._consumer.assign(self.next_offsets())

    def throttle(self, fullness: Mapping[int, float]) -> None:
        """Pause the partitions whose buffers are over full, so that waiting for another takes bounded memory.

        `fullness` is 1 for a full buffer. A paused partition is resumed once its buffer is half empty.
        """
        paused = set()
        for number in self._assigned:
            limit = 0.5 if number in self._paused else 1
            has_ended = self._ends is not None and self.caught_up(number)
            if fullness[number] > limit or has_ended:
                paused.add(number)
        if to_pause := paused - self._paused:
            self._consumer.pause([self._places[number] for number in to_pause])
        if to_resume := self._paused - paused:
            self._consumer.resume([self._places[number] for number in to_resume])
        self._at_eof -= paused
        for number in paused & self._given_back.keys():  # An end that was seen before a pause is out of date.
            self._given_back[number] = list(filterfalse(Message.error, self._given_back[number]))
        self._paused = paused

    def _consume(self, most: int) -> list[Message]:
        for number, waiting in self._given_back.items():
            if number not in self._paused:
                messages = waiting[:most]
                del waiting[:most]
                if not waiting:
                    del self._given_back[number]
                self.drained = False
                return messages
        # No waiting: `consume` would use up its whole timeout whenever it has fewer than `most`.
        messages = self._consumer.consume(most, 0)
        self.drained = len(messages) < most
        return messages

    def _is_at_cached_end(self, partition: int) -> bool:
        return 0 <= self.cached_end(partition) <= self.positions[partition]

    def _advance(self, messages: list[Message]) -> Fetched:
        """Move the positions past these messages, and return them with their columns."""
        offsets = np.fromiter(map(Message.offset, messages), np.int64, len(messages))
        sizes = np.fromiter(map(len, messages), np.int64, len(messages))
        partitions = self._partition_numbers(messages)
        if messages:
            # Messages come in runs from one partition.
            breaks = (partitions[1:] != partitions[:-1]).nonzero()[0].tolist()
            first = 0
            for last in [*breaks, len(messages) - 1]:
                number = int(partitions[last])
                self.positions[number] = int(offsets[last]) + 1
                self._at_eof.discard(number)
                self._note_leader(number, messages, range(first, last + 1))
                first = last + 1
        return Fetched(messages, partitions, offsets, sizes)

    def _partition_numbers(self, messages: list[Message]) -> Ints:
        if len(self.positions) == 1:
            return np.full(len(messages), next(iter(self.positions)))
        numbers = np.fromiter(map(Message.partition, messages), np.int64, len(messages))
        if len(self.topics.names) > 1:
            first_numbers: dict[str | None, int] = {
                name: self.topics.number(name, 0) for name in self.topics.names
            }
            numbers += np.array([first_numbers[message.topic()] for message in messages], np.int64)
        return numbers

    def _note_leader(self, partition: int, messages: list[Message], run: range) -> None:
        """Add to `new_leaders` if the epoch changes before or within a run of one partition's messages."""
        previous = self._last_message.get(partition, messages[run[0]])
        newest = messages[run[-1]]
        self._last_message[partition] = newest
        old_epoch = previous.leader_epoch()
        if newest.leader_epoch() != old_epoch:
            of_old_epoch = [messages[index] for index in run if messages[index].leader_epoch() == old_epoch]
            self.new_leaders.setdefault(partition, of_old_epoch[-1] if of_old_epoch else previous)

    def _on_event(self, event: Message) -> None:
        """Handle a message that is no record: the end of a partition, or an error."""
        error = event.error()
        assert error is not None
        number, offset = event.partition(), event.offset()
        if number is not None and len(self.topics.names) > 1:
            number = self.topics.number(event.topic(), number) if event.topic() else None
        if error.code() == KafkaError._PARTITION_EOF and number is not None and offset is not None:
            if offset >= self.positions[number]:
                self.positions[number] = offset
                self._at_eof.add(number)
                self._last_eof[number] = event
        elif error.code() in _OUT_OF_RANGE and number is not None:
            raise Gap(
                f"{self.topics.place(number)}, no longer has offset {self.positions[number]}: "
                "retention has removed it, or the log was truncated"
            )
        elif error.fatal():
            raise WorkerError(f"cannot read topic {self.topic}: {error.str()}")
        else:
            raise_if_forbidden(error, f"read topic {self.topic}")
            log.warning("reading topic %s: %s", self.topic, error.str())

    def _within(self, fetched: Fetched, ends: Mapping[int, int]) -> Fetched:
        """Drop the messages that lie beyond `ends`."""
        keep = np.ones(len(fetched.offsets), bool)
        for number, end in ends.items():
            if self.positions[number] > end:
                self.positions[number] = end
                keep &= (fetched.partitions != number) | (fetched.offsets < end)
        return fetched.only(keep)
