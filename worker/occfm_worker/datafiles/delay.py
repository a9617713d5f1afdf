"""Turning labelled rows into what a live system sees: events now, and their labels later."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.datafiles.batch import TimedEvents
from occfm_worker.engine.records import FOREVER, Events, Labels, StepInput, Watermarks

if TYPE_CHECKING:
    from occfm_worker.settings.engine import LabelSettings

_NO_OUTAGE = "36500d"


class TimeSpan(NamedTuple):
    """What a replay at a file's own times must know before it starts. Only labels that are sent count."""

    events: int
    first_ms: int
    last_ms: int
    """Of any event or label."""
    longest_delay_ms: int
    early_labels: int
    """How many are stamped before their own event. They are taken to come with it."""

    def overrides(self, labels: "LabelSettings") -> list[str]:
        """The settings under which every label is learned, but for those that the user has set."""
        return unset(labels, window_ms=self.longest_delay_ms, pending=2 * self.events)

    def warnings(self) -> list[str]:
        """What the user should know about the file's times."""
        if not self.early_labels:
            return []
        return [f"{self.early_labels:,} labels have a time before their event's, and were given the event's."]


def unset(labels: "LabelSettings", window_ms: int, pending: int) -> list[str]:
    """`--set` overrides for this window and this many open events, but for what the user has set."""
    wanted = {"window": f"{window_ms}ms", "max_pending": max(labels.max_pending, pending)}
    if labels.mode == "implicit":
        # A long gap between a file's labels is no outage of their source.
        wanted["idle"] = _NO_OUTAGE
    given = labels.model_fields_set - {"window"} if labels.window == "auto" else labels.model_fields_set
    return [f"labels.{key}={value}" for key, value in wanted.items() if key not in given]


def are_sent(labels: Floats, mode: str) -> Bools:
    """For each label, whether a live system would send it. In implicit mode, only positives are sent."""
    return labels >= 0.5 if mode == "implicit" else ~np.isnan(labels)


class DelayLine:
    """Holds each label until `delay` more events have passed or, with no `delay`, until its own time.

    Events must come in time order for the latter. A label is due after all the events of its time.
    """

    def __init__(self, delay: int | None, mode: str = "explicit") -> None:
        self._delay = delay
        self._mode = mode
        self._held = Labels.empty()
        """Their times say when they are due, in a count of events if there is a `delay`."""
        self._count = 0
        self._last_stamp: int | None = None

    def push(self, rows: Events, stamps: Ints | None = None) -> tuple[Events, Labels]:
        """The events without their labels, and the labels that fall due among them.

        `stamps` replace the events' times, and each label then takes the stamp of the event that it follows.
        """
        sent = np.flatnonzero(are_sent(rows.label, self._mode))
        if self._delay is None:
            assert isinstance(rows, TimedEvents)
            clock = rows.time_ms
            until = clock[-1]
            due = np.maximum(rows.label_time_ms[sent].astype(np.int64), clock[sent])
        else:
            clock = self._count + np.arange(len(rows))
            until = self._count + len(rows)
            due = clock[sent] + self._delay
        self._count += len(rows)
        fresh = Labels(rows.ids.take(sent), due, rows.label[sent], np.ones(len(sent)))
        self._held = Labels.concat([self._held, fresh])
        labels = self._release(until)
        if stamps is not None:
            events_before = np.searchsorted(clock, labels.time_ms, "right")
            stamps_from_last = np.concatenate([[self._last_stamp or 0], stamps])
            labels = replace(labels, time_ms=stamps_from_last[events_before])
            self._last_stamp = int(stamps[-1])
        times = rows.time_ms if stamps is None else stamps
        columns = {column.name: getattr(rows, column.name) for column in fields(Events)}
        events = replace(Events(**columns), time_ms=times, label=np.full(len(rows), np.nan))
        return events, labels

    def flush(self) -> Labels:
        """The labels still held when the events end."""
        labels = self._release(FOREVER)
        if self._last_stamp is None:
            return labels
        return replace(labels, time_ms=np.full(len(labels), self._last_stamp))

    def _release(self, until: int) -> Labels:
        """Takes out the labels that are due before `until`, in the order in which they are."""
        held = self._held
        is_due = held.time_ms < until
        due = np.flatnonzero(is_due)
        if len(due):
            self._held = held.take(np.flatnonzero(~is_due))
        return held.take(due[np.argsort(held.time_ms[due], kind="stable")])


def delayed(batches: Iterable[Events], delay: int | None, mode: str = "explicit") -> Iterator[StepInput]:
    """Steps for an engine, as `DelayLine` orders them. With a `delay`, events are a millisecond apart."""
    line = DelayLine(delay, mode)
    count = 0
    for batch in batches:
        stamps = None if delay is None else count + 1 + np.arange(len(batch))
        events, labels = line.push(batch, stamps)
        count += len(batch)
        yield StepInput({0: events}, {0: labels}, Watermarks(labels_until_ms=int(events.time_ms[-1])))
    # Nothing more will come, so the last windows close.
    closes = delay is None or mode == "implicit"
    yield StepInput({}, {0: line.flush()}, Watermarks(quiet_until_ms=FOREVER if closes else 0))
