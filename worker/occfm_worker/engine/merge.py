"""The one order in which the records of all partitions are handled.

A record's merge time is the running maximum of event time in its partition, so each partition keeps its
own order. Ties go to events before labels, then to the lower partition, then to the lower offset.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from occfm.kernels.arrays import Ints
from occfm_worker.engine.records import Events, Labels, StepInput

R = TypeVar("R", Events, Labels)


class Merged(NamedTuple):
    """A step's events and its labels, each in merge order with its merge times. The join interleaves them."""

    events: Events
    event_merge_ms: Ints
    labels: Labels
    label_merge_ms: Ints
    label_partitions: Ints
    """The number of each label's partition."""


def merge_times(times_ms: Ints, reached_ms: int) -> Ints:
    """The merge times of a partition's next records, where its last record had `reached_ms`."""
    return np.maximum(np.maximum.accumulate(times_ms), reached_ms)


class Merger:
    """Merges each step's partitions, and remembers the merge time that each partition has reached."""

    def __init__(self) -> None:
        self.event_reached_ms: dict[int, int] = {}
        self.label_reached_ms: dict[int, int] = {}

    def merge(self, inputs: StepInput) -> Merged:
        events, event_merge_ms, _ = _merge_partitions(Events, inputs.events, self.event_reached_ms)
        return Merged(
            events, event_merge_ms, *_merge_partitions(Labels, inputs.labels, self.label_reached_ms)
        )


def _merge_partitions(
    kind: type[R], parts: Mapping[int, R], reached_ms: dict[int, int]
) -> tuple[R, Ints, Ints]:
    """The records in merge order, with the merge time and the partition of each."""
    numbers = [number for number in sorted(parts) if len(parts[number])]
    if not numbers:
        return kind.empty(), np.empty(0, np.int64), np.empty(0, np.int64)
    batches = [parts[number] for number in numbers]
    times = []
    for number, records in zip(numbers, batches, strict=True):
        times.append(merge_times(records.time_ms, reached_ms.get(number, 0)))
        reached_ms[number] = int(times[-1][-1])
    partitions = np.repeat(numbers, list(map(len, batches)))
    if len(batches) == 1:
        return batches[0], times[0], partitions
    merge_ms = np.concatenate(times)
    order = np.argsort(merge_ms, kind="stable")
    return kind.concat(batches).take(order), merge_ms[order], partitions[order]
