"""Keeps a run's first events and their labels, to look among them for a feature that gives the label away."""

from collections.abc import Iterator

import numpy as np

from occfm.analysis.leaks import leak_warning, leaking_features
from occfm.features.rows import Rows, concat_rows
from occfm_worker.commands.backtest.source import Names, Step
from occfm_worker.engine.records import StepOutput

_MOST_EVENTS, _MOST_VALUES = 20_000, 100_000


class LeakWatch:
    def __init__(self) -> None:
        self._rows: list[Rows] = []
        self._origins: list[tuple[Names, int, int]] = []
        """For each kept event: its step's names, its partition, and its place there."""
        self._places: dict[int, int] = {}
        """Of the kept events among themselves, by the engine's number for each."""
        self._labels = np.full(_MOST_EVENTS, np.nan)
        self._values = 0
        self._full = False

    def add(self, step: Step, output: StepOutput) -> None:
        if not self._full:
            self._keep(step, output)
        examples = output.examples
        early = examples.number < len(self._places)
        self._labels[[self._places[number] for number in examples.number[early].tolist()]] = examples.label[
            early
        ]

    def warnings(self) -> Iterator[str]:
        labelled = np.flatnonzero(~np.isnan(self._labels))

        def names(row: int) -> dict[int, str]:
            of_step, partition, place = self._origins[labelled[row]]
            return dict(of_step(partition, place))

        if len(labelled) and (
            leaks := leaking_features(concat_rows(self._rows).take(labelled), self._labels[labelled], names)
        ):
            yield f"{leak_warning(leaks)}. If it is not known when an event is scored, leave it out."

    def _keep(self, step: Step, output: StepOutput) -> None:
        """In the engine's order, so that the same events are kept wherever steps are cut."""
        room = _MOST_EVENTS - len(self._places)
        found: dict[bytes, tuple[int, int]] = {}
        for partition, events in step.given.events.items():
            for place, key in enumerate(events.ids.slice(0, min(room, len(events))).tolist()):
                found.setdefault(key, (partition, place))
        taken: dict[int, list[tuple[int, int]]] = {}
        bounds = {partition: events.features.bounds for partition, events in step.given.events.items()}
        scored = output.predictions.ids.slice(0, min(room, len(output.predictions))).tolist()
        for number, key in enumerate(scored, len(self._places)):
            partition, place = found[key]
            taken.setdefault(partition, []).append((number, place))
            self._values += bounds[partition][place + 1] - bounds[partition][place]
            self._full = self._values >= _MOST_VALUES or number + 1 == _MOST_EVENTS
            if self._full:
                break
        for partition, pairs in taken.items():
            self._places |= {number: kept for kept, (number, _) in enumerate(pairs, len(self._origins))}
            self._origins += [(step.names, partition, place) for _, place in pairs]
            self._rows.append(
                step.given.events[partition].features.take(np.array([place for _, place in pairs]))
            )
