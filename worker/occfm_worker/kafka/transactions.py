"""Commits a step's records and offsets together, or not at all."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from operator import length_hint
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from occfm_worker.errors import WorkerError
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.cluster import raise_if_forbidden
from occfm_worker.retrier import Retrier

_CALL_TIMEOUT_S = 5.0
_STUCK_S = 15.0
_NEVER_ACCEPTED = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNSUPPORTED_FEATURE,
)


class Fenced(Exception):
    """The producer is finished, most likely because another worker has taken the shard."""


class Aborted(Fenced):
    """A transaction failed. If its commit had timed out first, only the journal can say whether it counts."""


class _MustAbort(Exception):
    pass


class Outgoing(NamedTuple):
    topic: str
    keys: Sequence[bytes | None]
    values: Sequence[bytes]
    options: Mapping[str, Any] = {}
    """More arguments of `produce` for all of them: `headers`, `partition`."""


class Transactions:
    def __init__(self, producer: Producer, group: object, journal: TopicPartition, retrier: Retrier) -> None:
        """`group` is the metadata of the group that holds the input offsets."""
        self.look_for_other_cause: Callable[[], None] = lambda: None
        """May raise. A record for a topic that is gone waits just as it does in an outage."""
        self._producer = producer
        self._group = group
        self._journal = journal
        self._retrier = retrier
        self._journal_offset = -1

    def fence_predecessor(self) -> None:
        """Returns once the predecessor's last transaction is decided, and it can commit no other."""
        self._call(lambda: self._producer.init_transactions(_CALL_TIMEOUT_S))

    def commit(
        self,
        outgoing: Sequence[Outgoing],
        offsets: list[TopicPartition],
        entry: bytes,
        last_look: Callable[[], None] | None = None,
    ) -> int:
        """Returns the offset of the journal entry. `last_look` may raise, once the brokers have the records.

        A producer whose transaction has failed is finished. An abort can leave it sequence numbers that a
        broker has already seen, and records sent under those would be acknowledged and dropped as duplicates.
        """
        try:
            self._attempt(outgoing, offsets, entry)
            if last_look:
                self._call(self._flush)
                last_look()
            self._call(lambda: self._producer.commit_transaction(_CALL_TIMEOUT_S))
        except (_MustAbort, WorkerError) as cause:
            with suppress(KafkaException):  # Frees the readers sooner than the successor's fence would.
                self._producer.abort_transaction(_CALL_TIMEOUT_S)
            if isinstance(cause, WorkerError):
                raise
            raise Aborted(f"a transaction failed: {cause}") from None
        return self._journal_offset

    def _attempt(self, outgoing: Sequence[Outgoing], offsets: list[TopicPartition], entry: bytes) -> None:
        producer, journal = self._producer, self._journal
        self._call(producer.begin_transaction)
        self._call(
            lambda: producer.produce(
                journal.topic, entry, partition=journal.partition, on_delivery=self._on_entry
            )
        )
        for records in outgoing:
            self._send(records)
        if offsets:
            self._call(lambda: self._send_offsets(offsets))

    def _flush(self) -> None:
        if self._producer.flush(_CALL_TIMEOUT_S):
            raise BrokerUnavailable("the producer's queue is not draining")

    def _send(self, records: Outgoing) -> None:
        produce: Callable[..., None] = self._producer.produce
        topic = records.topic
        if records.options:
            produce = functools.partial(produce, **records.options)
        keys, values = iter(records.keys), iter(records.values)
        while length_hint(values):
            try:
                deque(map(produce, repeat(topic), values, keys), maxlen=0)  # A loop without the interpreter.
            except (BufferError, KafkaException):
                at = len(records.values) - length_hint(values) - 1
                self._call(functools.partial(produce, topic, records.values[at], records.keys[at]))

    def _send_offsets(self, offsets: list[TopicPartition]) -> None:
        """On a thread that can be left behind: after a broker's restart, this call may never return."""
        outcome: SimpleQueue[BaseException | None] = SimpleQueue()

        def send() -> None:
            try:
                self._producer.send_offsets_to_transaction(offsets, self._group, _CALL_TIMEOUT_S)
                outcome.put(None)
            except BaseException as failure:
                outcome.put(failure)

        threading.Thread(target=send, name="offsets", daemon=True).start()
        try:
            failure = outcome.get(timeout=_STUCK_S)
        except Empty:
            raise Fenced(f"the producer took over {_STUCK_S:.0f} s to send the input offsets") from None
        if failure:
            raise failure

    def _on_entry(self, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self._journal_offset = message.offset() or 0

    def _call(self, call: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                self._with_room(call)
            except KafkaException as failure:
                meaning = _meaning(self._first_cause(failure.args[0]))
                if isinstance(meaning, BrokerUnavailable):
                    self.look_for_other_cause()
                raise meaning from None

        self._retrier.retry("broker", BrokerUnavailable, attempt)

    def _first_cause(self, error: KafkaError) -> KafkaError:
        """Once a transaction has failed, most calls say only that the state is wrong. This one says why."""
        if error.code() == KafkaError._STATE:
            try:
                self._producer.begin_transaction()
            except KafkaException as failure:
                error = failure.args[0]
        return error

    def _with_room(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BufferError:
            self._flush()
            call()


def _meaning(error: KafkaError) -> Exception:
    raise_if_forbidden(error, "commit a step")
    if error.code() in _NEVER_ACCEPTED:
        return WorkerError(
            f"the broker cannot accept a step: {error.str()}. `occfm check` names the setting to mend"
        )
    if error.txn_requires_abort() or error.code() == KafkaError._STATE:
        return _MustAbort(error.str())
    if error.retriable():
        return BrokerUnavailable(error.str())
    return Fenced(error.str())
