"""Decides how much of each input partition the next step may take.

A step never runs past a partition that still has unread records, and never waits for one that is caught up.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from occfm_worker.engine.records import FOREVER, Events, Labels, Marks, StepInput
from occfm_worker.formats.journal import InputRole, Span, Spans
from occfm_worker.intake.input_topic import InputTopic
from occfm_worker.intake.partition_buffer import PartitionBuffer, Rejected

_Key = tuple[int, InputRole, int]
"""A place in the merge order: time, role, partition. As text, too, features come before labels."""
_UNBOUNDED: _Key = (FOREVER, "labels", 0)


class Cut(NamedTuple):
    given: StepInput
    spans: Spans
    rejected: list[Rejected]

    @property
    def size(self) -> int:
        return len(self.rejected) + sum(
            span.accepted for spans in self.spans.values() for span in spans.values()
        )


class Intake:
    """With no `max_wait_s` it is strict, as a backtest needs: the order of records is then fixed."""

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
        self._max_records = max_records
        self._max_wait_s = max_wait_s
        self._blocked_since_s: float | None = None

    def cut(self, now_s: float = 0.0) -> Cut:
        """Fetch what has arrived and take what may go. It does not wait, so the cut may be empty."""
        for topic in self.topics.values():
            topic.fill(self._max_records, now_s)
        buffers = list(self.buffers())
        # An open buffer's next record comes no earlier than its last.
        limits = [(buffer.reached_ms, role, n) for role, n, buffer in buffers if self.topics[role].is_open(n)]
        counts = self._counts(min(limits, default=_UNBOUNDED), self._max_records)
        if self._max_wait_s is not None:
            counts |= self._overdue_events(counts, limits, now_s, self._max_wait_s)

        records: dict[InputRole, dict[int, Any]] = {"features": {}, "labels": {}}
        spans: Spans = {role: {} for role in self.topics}
        rejected = []
        for role, number, buffer in buffers:
            position = self.topics[role].reader.positions[number]
            records[role][number], spans[role][number], bad = buffer.take(counts[role, number], position)
            rejected += bad
        marks = Marks() if self._max_wait_s is None else Marks(self._labels_until_ms())
        return Cut(StepInput(records["features"], records["labels"], marks), spans, rejected)

    def nothing(self) -> Cut:
        """A cut that takes no record and closes no window."""
        spans = {
            role: {
                number: Span(buffer.start, buffer.start, 0, []) for number, buffer in topic.buffers.items()
            }
            for role, topic in self.topics.items()
        }
        return Cut(StepInput({}, {}, Marks(0, 0)), spans, [])

    def buffers(self) -> Iterator[tuple[InputRole, int, PartitionBuffer[Any]]]:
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
        return next(
            (buffer.tripped for _, _, buffer in self.buffers() if buffer.tripped and not len(buffer)), None
        )

    def excuse_idle_labels(self, ends: Mapping[int, int], now_s: float, idle_s: float) -> None:
        """`ends` are fresh high watermarks: an EOF alone also shows behind an open upstream transaction."""
        for role, number, buffer in self.buffers():
            if role == "labels":
                if buffer.heard_s is None:
                    buffer.heard_s = now_s
                buffer.excused = now_s - buffer.heard_s >= idle_s and buffer.start >= ends.get(
                    number, FOREVER
                )

    def _counts(
        self, limit: _Key, most: int, only: InputRole | None = None
    ) -> dict[tuple[InputRole, int], int]:
        """How many of each buffer's records are among the first `most` that come no later than `limit`."""
        ready = {}
        for role, number, buffer in self.buffers():
            if only in (None, role):
                side: Literal["left", "right"] = "right" if (role, number) <= limit[1:] else "left"
                ready[role, number] = buffer.merge_ms[: np.searchsorted(buffer.merge_ms, limit[0], side)]
        counts = [len(times) for times in ready.values()]
        if sum(counts) > most:
            first = np.argsort(np.concatenate(list(ready.values())), kind="stable")[:most]
            counts = np.bincount(
                np.repeat(np.arange(len(ready)), counts)[first], minlength=len(ready)
            ).tolist()
        return dict(zip(ready, counts, strict=True))

    def _overdue_events(
        self, counts: dict[tuple[InputRole, int], int], limits: list[_Key], now_s: float, max_wait_s: float
    ) -> dict[tuple[InputRole, int], int]:
        """Events that only labels hold back go after `max_wait`, so that a backfill cannot stop scoring."""
        overdue = {}
        if not any(count for (role, _), count in counts.items() if role == "features"):
            own_limit = min((limit for limit in limits if limit[1] == "features"), default=_UNBOUNDED)
            # A quarter of a step, so that the labels gain on them.
            overdue = self._counts(own_limit, self._max_records // 4 + 1, only="features")
            if not any(overdue.values()) and any(limit[1] == "labels" for limit in limits):
                return {}
        if not any(overdue.values()):
            self._blocked_since_s = None
            return {}
        if self._blocked_since_s is None:
            self._blocked_since_s = now_s
        return overdue if now_s - self._blocked_since_s >= max_wait_s else {}

    def _labels_until_ms(self) -> int:
        """How far the slowest label partition has got."""
        return min(
            (
                int(buffer.merge_ms[0]) if len(buffer.merge_ms) else buffer.reached_ms
                for role, _, buffer in self.buffers()
                if role == "labels" and not buffer.excused
            ),
            default=FOREVER,
        )
