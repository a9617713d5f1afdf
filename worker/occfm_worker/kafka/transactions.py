"""Commits a step's records and offsets together, or not at all."""

import functools
import threading
import weakref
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

_Outcome = SimpleQueue[BaseException | None]
_Calls = SimpleQueue[tuple[Callable[[], object], _Outcome] | None]


class Fenced(Exception):
    """The producer is finished, most likely because another worker has taken the shard."""


class Aborted(Fenced):
    """A transaction failed. If its commit had timed out first, only the journal can say whether it counts."""


class _MustAbort(Exception):
    """The open transaction cannot be committed."""


class Outgoing(NamedTuple):
    """Records to write to one topic."""

    topic: str
    keys: Sequence[bytes | None]
    values: Sequence[bytes]
    options: Mapping[str, Any] = {}
    """More arguments of `produce` for all of them: `headers`, `partition`."""


class Transactions:
    """The transactional producer of one shard. It waits out outages, and raises `Fenced` if it must end."""

    def __init__(self, producer: Producer, group: object, journal: TopicPartition, retrier: Retrier) -> None:
        """`group` is the metadata of the group that holds the input offsets."""
        self.diagnose_outage: Callable[[], None] = lambda: None
        """Is called during an outage, and may raise a better error: a deleted topic looks the same."""
        self._producer = producer
        self._group = group
        self._journal = journal
        self._retrier = retrier
        self._journal_offset = -1
        self._offset_calls: _Calls = SimpleQueue()
        threading.Thread(target=_make_calls, args=[self._offset_calls], name="offsets", daemon=True).start()
        weakref.finalize(self, self._offset_calls.put, None)

    def fence_predecessor(self) -> None:
        """Returns once the predecessor's last transaction is decided, and it can commit no other."""
        self._call(lambda: self._producer.init_transactions(_CALL_TIMEOUT_S))

    def commit(
        self,
        outgoing: Sequence[Outgoing],
        offsets: list[TopicPartition],
        entry: bytes,
        before_commit: Callable[[], None] | None = None,
    ) -> int:
        """Commit records, input offsets and a journal entry atomically, and return the entry's offset.

        `before_commit` is called once the brokers have the records, and may raise `WorkerError` to abort.

        After a failed transaction this raises `Aborted`, and the producer must not be used again. An abort
        can leave it with sequence numbers that a broker has already seen, and records sent under those would
        be acknowledged and dropped as duplicates.
        """
        try:
            self._send_all(outgoing, offsets, entry)
            if before_commit:
                self._call(self._flush)
                before_commit()
            self._call(lambda: self._producer.commit_transaction(_CALL_TIMEOUT_S))
        except (_MustAbort, WorkerError) as cause:
            with suppress(KafkaException):  # Frees the readers sooner than the successor's fence would.
                self._producer.abort_transaction(_CALL_TIMEOUT_S)
            if isinstance(cause, WorkerError):
                raise
            raise Aborted(f"a transaction failed: {cause}") from None
        return self._journal_offset

    def _send_all(self, outgoing: Sequence[Outgoing], offsets: list[TopicPartition], entry: bytes) -> None:
        producer = self._producer
        journal = self._journal
        self._call(producer.begin_transaction)
        self._call(
            lambda: producer.produce(
                journal.topic, entry, partition=journal.partition, on_delivery=self._on_entry_delivered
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
        keys = iter(records.keys)
        values = iter(records.values)
        while length_hint(values):
            try:
                # This calls `produce` for each record left, with no interpreter overhead between the calls.
                deque(map(produce, repeat(topic), values, keys), maxlen=0)
            except (BufferError, KafkaException):
                # Repeat the record that failed with full error handling, then go on from the next.
                failed = len(records.values) - length_hint(values) - 1
                self._call(functools.partial(produce, topic, records.values[failed], records.keys[failed]))

    def _send_offsets(self, offsets: list[TopicPartition]) -> None:
        """Add the offsets on a thread that can be abandoned: after a broker restart this may never return."""
        send = self._producer.send_offsets_to_transaction
        outcome: _Outcome = SimpleQueue()
        self._offset_calls.put((functools.partial(send, offsets, self._group, _CALL_TIMEOUT_S), outcome))
        try:
            failure = outcome.get(timeout=_STUCK_S)
        except Empty:
            raise Fenced(f"the producer took over {_STUCK_S:.0f} s to send the input offsets") from None
        if failure:
            raise failure

    def _on_entry_delivered(self, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self._journal_offset = message.offset() or 0

    def _call(self, call: Callable[[], object]) -> None:
        """Call the producer, wait out an outage, and raise any other failure as one of our exceptions."""

        def attempt() -> None:
            try:
                self._call_with_queue_space(call)
            except KafkaException as failure:
                exception = _exception_for(self._root_cause(failure.args[0]))
                if isinstance(exception, BrokerUnavailable):
                    self.diagnose_outage()
                raise exception from None

        self._retrier.retry("broker", BrokerUnavailable, attempt)

    def _root_cause(self, error: KafkaError) -> KafkaError:
        """After a failure most calls say only that the state is wrong, but `begin_transaction` says why."""
        if error.code() == KafkaError._STATE:
            try:
                self._producer.begin_transaction()
            except KafkaException as failure:
                error = failure.args[0]
        return error

    def _call_with_queue_space(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BufferError:
            self._flush()
            call()


def _make_calls(calls: _Calls) -> None:
    """Make each call, and put its failure or None into the queue that came with it. None ends this."""
    for call, outcome in iter(calls.get, None):
        try:
            call()
            outcome.put(None)
        except BaseException as failure:
            outcome.put(failure)


def _exception_for(error: KafkaError) -> Exception:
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
