"""Decides how much of each input partition the next step may take.

A step never runs past a partition that still has unread records, and never waits for one that is caught up.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Floats
from occfm_worker.engine.records import FOREVER, Events, Labels, StepInput, Watermarks
from occfm_worker.formats.journal import InputRole, Span, Spans
from occfm_worker.formats.letters import Roles
from occfm_worker.intake.input_topic import InputTopic, Now
from occfm_worker.intake.partition_buffer import PartitionBuffer, Rejected

_Counts = dict[tuple[InputRole, int], int]
"""How many records to take, by role and partition."""


class _MergeKey(NamedTuple):
    """A position in the order of `engine/merge.py`. As text, too, features come before labels."""

    time_ms: int
    role: InputRole
    partition: int


_UNBOUNDED = _MergeKey(FOREVER, "labels", 0)


class Batch(NamedTuple):
    """All that one step takes from the input topics."""

    inputs: StepInput
    """The records have the times that they came with, and `spans` has any corrections."""
    spans: Spans
    letters: dict[Roles, list[Rejected]]
    """The dead letters, by what they could not be read as."""
    messages: dict[int, list[Message]]
    """The message of each event, by partition."""
    records: int
    """The count of records, with the bad ones."""
    skipped: dict[str, int]
    """By role: how many messages gave no record, and are no dead letters."""
    fullness: float
    """The fraction of a step that the batch fills."""

    @property
    def rejected(self) -> list[Rejected]:
        """All the dead letters."""
        return [bad for letters in self.letters.values() for bad in letters]

    @property
    def size(self) -> int:
        """The count of records and skipped messages."""
        return self.records + sum(self.skipped.values())


class Intake:
    """Cuts the input topics into batches, one for each step. The caller adds the watermarks.

    A live intake has a `max_wait_s`, after which events stop waiting for older labels. It never splits a
    message's records between steps, since the journal knows only offsets. With no `max_wait_s` the intake is
    strict, as a backtest needs: the order of records is then fixed.
    """

    def __init__(
        self,
        events: InputTopic[Events],
        labels: InputTopic[Labels] | None,
        max_records: int,
        max_wait_s: float | None = None,
    ) -> None:
        self.topics: dict[InputRole, InputTopic[Any]] = {"features": events}
        if labels:
            self.topics["labels"] = labels
        self.label_load = 1.0
        """How many records a label counts for at least. Learning it may bring a wide event from the disk."""
        self._max_records = max_records
        self._max_wait_s = max_wait_s
        self._blocked_since_s: float | None = None

    def batch(self, now: Now | None = None) -> Batch:
        """Fetch what has arrived and take what may go. It does not wait, so the batch may be empty."""
        self.fill(now)
        # An open partition's next record comes no earlier than its last, so the step may go up to there.
        limits = [
            _MergeKey(buffer.reached_ms, role, number)
            for role, number, buffer in self.buffers()
            if self.topics[role].is_open(number)
        ]
        counts = self._counts(min(limits, default=_UNBOUNDED), self._max_records)
        if now and self._max_wait_s is not None:
            counts |= self._overdue_events(counts, limits, now.monotonic_s, self._max_wait_s)
            for role, number, buffer in self.buffers():
                counts[role, number] = buffer.to_end_of_message(counts[role, number])
        return self._take(counts)

    def empty_batch(self) -> Batch:
        """A batch that takes no record and closes no window."""
        spans: Spans = {role: {} for role in self.topics}
        for role, number, buffer in self.buffers():
            spans[role][number] = Span(buffer.start, buffer.start, 0, [])
        inputs = StepInput({}, {}, Watermarks(labels_until_ms=0, quiet_until_ms=0))
        return Batch(inputs, spans, letters={}, messages={}, records=0, skipped={}, fullness=0.0)

    def buffers(self) -> Iterator[tuple[InputRole, int, PartitionBuffer[Any]]]:
        """Each partition's role, number and buffer, in the order that breaks ties in the merge."""
        for role, topic in self.topics.items():
            for number, buffer in topic.buffers.items():
                yield role, number, buffer

    def is_drained(self) -> bool:
        """Whether every partition is caught up and every record taken. A strict intake has then ended."""
        return not any(
            len(buffer) or self.topics[role].is_open(number) for role, number, buffer in self.buffers()
        )

    def tripped(self) -> Rejected | None:
        """The record at which a breaker stopped a buffer, once all that came before it is taken."""
        for _, _, buffer in self.buffers():
            if buffer.tripped and not len(buffer):
                return buffer.tripped
        return None

    def fill(self, now: Now | None) -> None:
        """Fetch and decode about a step's worth of what has arrived. `batch` does this too."""
        for role, topic in self.topics.items():
            if now is None:
                topic.fill(None)
                continue
            # Times that outrun the clock are no fault while the other topic agrees with them.
            others_ms = [buffer.reached_ms for other, _, buffer in self.buffers() if other != role]
            topic.fill(now._replace(clock_ms=max([now.clock_ms, *others_ms])))

    def _counts(self, limit: _MergeKey, most_load: int, only: InputRole | None = None) -> _Counts:
        """The first records in merge order that fit in `most_load`, up to `limit`, and of one role or all."""
        counts: _Counts = {}
        offers = []
        for role, number, buffer in self.buffers():
            if only in (None, role):
                count = buffer.ready
                if count and limit is not _UNBOUNDED:
                    wins_ties = (role, number) <= (limit.role, limit.partition)
                    count = int(buffer.merge_ms.searchsorted(limit.time_ms, "right" if wins_ties else "left"))
                counts[role, number] = count
                if count:
                    offers.append((role, buffer, count))
        if not offers:
            return counts
        load = np.concatenate([self._loads(*each) for each in offers])
        if load.sum() <= most_load:
            return counts

        times_ms = [buffer.merge_ms[:count] for _, buffer, count in offers]
        order = np.argsort(np.concatenate(times_ms), kind="stable")
        fitting = int(np.searchsorted(np.cumsum(load[order]), most_load, "right"))
        chosen = order[: max(fitting, 1)]  # A record that is larger than a step must go too.
        buffer_of_record = np.repeat(np.arange(len(counts)), list(counts.values()))
        chosen_counts = np.bincount(buffer_of_record[chosen], minlength=len(counts))
        return dict(zip(counts, chosen_counts.tolist(), strict=True))

    def _loads(self, role: InputRole, buffer: PartitionBuffer[Any], count: int) -> Floats:
        """How many of a step's `max_records` each of a buffer's first records counts for."""
        least = self.label_load if role == "labels" else 1.0
        return np.maximum(buffer.step_fractions[:count] * self._max_records, least)

    def _overdue_events(
        self, counts: _Counts, limits: list[_MergeKey], now_s: float, max_wait_s: float
    ) -> _Counts:
        """Events that only labels hold back go after `max_wait`, so that a backfill cannot stop scoring."""
        if any(count for (role, _), count in counts.items() if role == "features"):
            self._blocked_since_s = None
            return {}
        events_limit = min((limit for limit in limits if limit.role == "features"), default=_UNBOUNDED)
        # A quarter of a step, so that the labels gain on them.
        blocked = self._counts(events_limit, self._max_records // 4 + 1, only="features")
        if not any(blocked.values()):
            labels_lag = any(limit.role == "labels" for limit in limits)
            if not labels_lag:  # While they do, the next events need not wait all over again.
                self._blocked_since_s = None
            return {}
        if self._blocked_since_s is None:
            self._blocked_since_s = now_s
        return blocked if now_s - self._blocked_since_s >= max_wait_s else {}

    def _take(self, counts: _Counts) -> Batch:
        records: dict[InputRole, dict[int, Any]] = {"features": {}, "labels": {}}
        spans: Spans = {role: {} for role in self.topics}
        letters: dict[Roles, list[Rejected]] = {}
        messages: dict[int, list[Message]] = {}
        skipped: dict[str, int] = dict.fromkeys(self.topics, 0)
        record_count = 0
        load = 0.0
        for role, number, buffer in self.buffers():
            count = counts[role, number]
            if count:
                load += self._loads(role, buffer, count).sum()
            taken = buffer.take(count, self.topics[role].reader.positions[number])
            record_count += count + len(taken.rejected)
            load += len(taken.rejected) + taken.skipped
            records[role][number] = taken.records
            spans[role][number] = taken.span
            skipped[role] += taken.skipped
            for roles, bad in self._dead_letters(role, taken.rejected):
                letters.setdefault(roles, []).append(bad)
            if role == "features":
                messages[number] = taken.messages
        inputs = StepInput(records["features"], records["labels"])
        return Batch(inputs, spans, letters, messages, record_count, skipped, load / self._max_records)

    def _dead_letters(self, role: InputRole, rejected: list[Rejected]) -> Iterator[tuple[Roles, Rejected]]:
        """A message that fails alike as an event and as a label becomes one letter, when its event is due."""
        if not rejected:
            return
        other: InputRole = "labels" if role == "features" else "features"
        alike = self.topics[other].rejects_too(rejected) if other in self.topics else [False] * len(rejected)
        for bad, fails_as_both in zip(rejected, alike, strict=True):
            if not fails_as_both:
                yield (role,), bad
            elif role == "features":
                yield (role, other), bad
