"""Turning labelled rows into what a live system sees: events now, and their labels some events later."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta

import numpy as np

from occfm_worker.engine.records import Events, Labels, Marks, StepInput


class DelayLine:
    """Holds each label until `delay` more events have passed, then gives it the time of the last of them."""

    def __init__(self, delay: int) -> None:
        self._delay = delay
        self._held = Labels.empty()
        self._last_ms = 0

    def push(self, events: Events) -> tuple[Events, Labels]:
        """The events without their labels, and the labels that fall due among them."""
        if not len(events):
            return events, Labels.empty()
        self._last_ms = int(events.time_ms[-1])
        fresh = Labels(events.ids, events.time_ms, events.label, np.ones(len(events)))
        queue = Labels.concat([self._held, fresh])
        due = max(len(queue) - self._delay, 0)
        self._held = queue.slice(due, len(queue))
        labels = replace(queue.slice(0, due), time_ms=events.time_ms[len(events) - due :])
        return replace(events, label=np.full(len(events), np.nan)), _known(labels)

    def flush(self) -> Labels:
        """The labels still held when the events end, at the time of the last event."""
        held, self._held = self._held, Labels.empty()
        return _known(replace(held, time_ms=np.full(len(held), self._last_ms)))


def _known(labels: Labels) -> Labels:
    unknown = np.isnan(labels.value)
    return labels.take(np.flatnonzero(~unknown)) if unknown.any() else labels


def window_for(delay: int) -> timedelta:
    """A label window in which every label of `delayed` arrives."""
    return timedelta(milliseconds=delay + 2)


def delayed(batches: Iterable[Events], delay: int, start_ms: int = 1) -> Iterator[StepInput]:
    """Steps for an engine in explicit mode. Events are stamped one millisecond apart, from `start_ms` on."""
    line = DelayLine(delay)
    for batch in batches:
        events, labels = line.push(replace(batch, time_ms=start_ms + np.arange(len(batch))))
        start_ms += len(batch)
        yield StepInput({0: events}, {0: labels}, Marks(labels_until_ms=start_ms - 1))
    if len(labels := line.flush()):
        yield StepInput({}, {0: labels})
