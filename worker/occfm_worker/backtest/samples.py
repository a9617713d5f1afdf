"""The events that a run keeps, with the names of their features: its first ones and its latest ones."""

import functools
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from occfm.features.rows import Rows, concat_rows
from occfm.kernels.arrays import Ints, Keys
from occfm_worker.backtest.source import SourceStep, StepNamer
from occfm_worker.engine.merge import Merger
from occfm_worker.engine.records import Events, Examples, StepInput
from occfm_worker.leaks import LeakSample

_FIRST_EVENTS = 20_000
_FIRST_VALUES = 100_000
_LATEST_EVENTS = 50_000
_LATEST_VALUES = 5_000_000


class FirstEvents:
    """Fills a `LeakSample` from the start of a run, up to a count of events or of feature values.

    Events are added in the engine's order, so an example's number is also its number in the sample.
    """

    def __init__(self) -> None:
        self.sample = LeakSample()
        self._merger = Merger()

    def add(self, step: SourceStep, examples: Examples) -> None:
        """Takes a step's events while there is room, and the labels of the examples that the step gave."""
        if self.sample.events < _FIRST_EVENTS and self.sample.values < _FIRST_VALUES:
            self._keep(step)
        self.sample.set_labels(examples.number, examples.label)

    def _keep(self, step: SourceStep) -> None:
        # Each event's namer goes through the merge with it.
        named = {
            partition: events.named_by(functools.partial(step.names, partition))
            for partition, events in step.inputs.events.items()
        }
        merged = self._merger.merge(StepInput(named, {})).events
        rows = merged.features
        values_before = self.sample.values + rows.bounds[:-1] - rows.bounds[0]
        count = min(_FIRST_EVENTS - self.sample.events, int(np.sum(values_before < _FIRST_VALUES)))
        self.sample.add(rows.slice(0, count), merged.feature_names)


class _NamedRows(NamedTuple):
    """One partition's events of one step."""

    rows: Rows
    names: StepNamer


class LatestEvents:
    """The last events of a run, with an equal share for each partition, wherever steps were cut.

    A model knows its features by key alone, so the report takes their names from here.
    """

    def __init__(self) -> None:
        self._batches: dict[int, deque[_NamedRows]] = {}
        self._sizes: Counter[int] = Counter()
        self._values: Counter[int] = Counter()
        """These three are by partition."""

    def add(self, step: SourceStep) -> None:
        """Keeps a step's events, and drops the oldest batches that are no longer needed."""
        for partition, events in step.inputs.events.items():
            if not len(events):
                continue
            batches = self._batches.setdefault(partition, deque())
            batches.append(_NamedRows(events.features, step.names))
            self._sizes[partition] += len(events)
            self._values[partition] += len(keys_of(events.features))
            while self._is_full_without_oldest(partition):
                oldest = batches.popleft().rows
                self._sizes[partition] -= oldest.size
                self._values[partition] -= len(keys_of(oldest))

    def rows(self) -> Rows:
        """The features of the kept events, one partition after another."""
        parts = [Events.empty().features]
        for partition in sorted(self._batches):
            rows = concat_rows([batch.rows for batch in self._batches[partition]])
            first_by_events = rows.size - self._share(_LATEST_EVENTS)
            first_value = rows.bounds[-1] - self._share(_LATEST_VALUES)
            first_by_values = int(np.searchsorted(rows.bounds, first_value, "right")) - 1
            parts.append(rows.slice(max(0, first_by_events, first_by_values), rows.size))
        return concat_rows(parts)

    def name(self, key: int) -> str:
        """The name of a feature that one of the kept events has. Raises `KeyError` for any other."""
        for partition, batches in self._batches.items():
            for rows, names in batches:
                places = np.flatnonzero(keys_of(rows) == np.uint64(key))
                if len(places):
                    row = int(rows_at(rows, places[:1])[0])
                    return names(partition, row)[key]
        raise KeyError(key)

    def _is_full_without_oldest(self, partition: int) -> bool:
        oldest = self._batches[partition][0].rows
        events = self._sizes[partition] - oldest.size
        values = self._values[partition] - len(keys_of(oldest))
        return events >= self._share(_LATEST_EVENTS) or values >= self._share(_LATEST_VALUES)

    def _share(self, total: int) -> int:
        return max(1, total // len(self._batches))


def keys_of(rows: Rows) -> Keys:
    """The keys of just these rows, which may be a slice of a larger batch."""
    return rows.keys[rows.bounds[0] : rows.bounds[-1]]


def rows_at(rows: Rows, places: Ints) -> Ints:
    """The rows that these places in `keys_of(rows)` belong to."""
    found: Ints = np.searchsorted(rows.bounds, rows.bounds[0] + places, "right") - 1
    return found
