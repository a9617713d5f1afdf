"""Events with late labels on several partitions, and the steps in which a live shard would take them."""

from dataclasses import replace

import numpy as np

from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import FOREVER, Labels, StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import EPOCH_MS, table_of

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000


def engine_with(task="classification", solver="linear", **labels):
    return Engine(EngineSettings(task=task, model={"solver": solver}, labels=labels))


def outcomes(engine):
    return {name: count for name, count in engine.statistics().join.items() if count}


class Clicks:
    """Events `gap_ms` apart, of which a fraction `rate` get a label of 1, on a partition chosen by their id.

    Times count from zero. `delay_ms` draws so many delays. The label at position i is of the event
    `of_event[i]`, and tests may change any column. A record reaches the worker at its own time, or at its
    `event_held_ms` or `label_held_ms` if that is later.
    """

    def __init__(self, count, gap_ms, delay_ms, rate=0.3, partitions=2, seed=0):
        self.random = np.random.default_rng(seed)
        self.event_ms = np.arange(count) * gap_ms
        self.event_held_ms = np.zeros(count, int)
        self.truth = 1.0 * (self.random.random(count) < rate)
        self.of_event = np.flatnonzero(self.truth)
        self.label_ms = self.event_ms[self.of_event] + delay_ms(self.random, len(self.of_event)).astype(int)
        self.label_held_ms = np.zeros(len(self.of_event), int)
        self.value = np.ones(len(self.of_event))
        self.partition = self.of_event % partitions

    def add_labels(self, of_event, label_ms, value, partition=0):
        columns = (of_event, label_ms, value, partition, 0)
        names = ("of_event", "label_ms", "value", "partition", "label_held_ms")
        for name, column in zip(names, columns, strict=True):
            setattr(self, name, np.append(getattr(self, name), np.broadcast_to(column, len(of_event))))
        return self

    def hold_labels(self, start_ms, stop_ms, partition=None):
        is_held = (start_ms <= self.label_ms) & (self.label_ms < stop_ms)
        if partition is not None:
            is_held &= self.partition == partition
        self.label_held_ms[is_held] = stop_ms
        return is_held

    def hold_events(self, start_ms, stop_ms):
        self.event_held_ms[(start_ms <= self.event_ms) & (self.event_ms < stop_ms)] = stop_ms

    def steps(self, step_ms, end_ms=None):
        """Every partition counts as idle, so only the join's own rules hold a window open."""
        events = table_of({"shop": np.arange(len(self.truth)) % 3}, np.full(len(self.truth), np.nan))
        events = replace(events, time_ms=EPOCH_MS + self.event_ms)
        ids = events.ids.take(self.of_event)
        labels = Labels(ids, EPOCH_MS + self.label_ms, self.value, np.ones(len(self.value)))
        by_time = np.argsort(self.label_ms, kind="stable")
        event_step = np.maximum(self.event_ms, self.event_held_ms) // step_ms
        label_step = np.maximum(self.label_ms, self.label_held_ms)[by_time] // step_ms
        for step in range((end_ms or self.event_ms[-1]) // step_ms + 1):
            due = by_time[label_step == step]
            numbers = np.unique(self.partition[due]).tolist()
            parts = {number: labels.take(due[self.partition[due] == number]) for number in numbers}
            arrived = events.take(np.flatnonzero(event_step == step))
            quiet_ms = 0 if len(arrived) or parts else EPOCH_MS + step * step_ms
            yield StepInput({0: arrived}, parts, Watermarks(FOREVER, quiet_ms))

    def run(self, engine, step_ms, end_ms=None):
        """Returns each event's outcome or NaN, and keeps the `probabilities` and each step's `statistics`."""
        learned = np.full(len(self.truth), np.nan)
        scores = []
        self.statistics = []
        for step in self.steps(step_ms, end_ms):
            output = engine.step(step)
            learned[output.examples.number] = output.examples.label
            scores.append(output.predictions.score)
            self.statistics.append(engine.statistics())
        self.probabilities = 1 / (1 + np.exp(-np.concatenate(scores)))
        return learned

    def false_negatives(self, learned):
        return int(np.sum((learned == 0) & (self.truth == 1)))


def up_to(most_ms):
    return lambda random, count: random.uniform(0, most_ms, count)


def exponential(mean_ms):
    return lambda random, count: random.exponential(mean_ms, count)


def exactly(delay_ms):
    return lambda _, count: np.full(count, delay_ms)
