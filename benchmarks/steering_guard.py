"""How often the guard trips on sound streams, and how soon on broken ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from benchmarks.learner_peers import STREAMS, TIMED_STREAMS, Stream, open_stream
from benchmarks.measure import data_folder, print_table
from occfm.features.signature import Field, Kind, Signature
from occfm.features.tags import field_and_value
from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.learner import Task
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.monitors.jumps import BLOCK, Alarm
from occfm_worker.engine.records import Events, Labels, StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import EPOCH_MS, table_of

Trips = list[tuple[int, list[Alarm]]]
"""Each time that the guard trips: after how many events, and why."""
Labelling = Literal["inline", "late", "late negatives", "implicit"]
"""Labels come with their events, or all `DELAY` events late, or positives come after a tenth of that. The
negatives then come `DELAY` events late, or in implicit mode not at all."""

DELAY = 2000
_STREAMS = (
    *STREAMS,
    *TIMED_STREAMS,
    Stream("Video clicks", "video-clicks.csv.gz", "classification"),
    Stream("Video likes", "video-likes.csv.gz", "classification"),
    Stream("News", "news.csv.gz", "classification"),
    Stream("Groceries", "groceries.csv.gz", "regression"),
    Stream("Bikes", "bikes.csv.gz", "regression"),
)
_LONGEST_WAIT = 20_000


def guard_trips(
    events: Events, task: Task, labelling: Labelling = "inline", *, format_2: bool = False
) -> Trips:
    """Run events that carry their labels through an engine, and clear the guard whenever it trips."""
    labels = {
        "inline": {"mode": "inline", "window": "0s"},
        "implicit": {"mode": "implicit", "window": f"{DELAY}ms"},
    }.get(labelling, {"window": "1h"})
    engine = Engine(EngineSettings.model_validate({"task": task, "labels": labels}))
    engine.monitors.guard.repeats_format_2 = format_2
    trips = []
    for step in _steps(events, labelling):
        engine.step(step)
        if engine.monitors.guard.tripped:
            trips.append((engine.events, engine.monitors.alarms(_fields_of(events))))
            engine.monitors.guard.acknowledge()
    return trips


def _fields_of(events: Events) -> Signature:
    """No decoder has read these events, so the first one gives the names of the fields."""
    names = events.feature_names(0) if events.namers else {}
    signature = Signature()
    signature.add(Field(field_and_value(key, name)[0], Kind.ANY) for key, name in names.items())
    return signature


def _steps(events: Events, labelling: Labelling) -> Iterator[StepInput]:
    """Steps of one block each. The events come a millisecond apart."""
    count = len(events)
    events = replace(events, time_ms=EPOCH_MS + np.arange(count))
    labels = Labels.empty()
    if labelling != "inline":
        labels = _late_labels(events, labelling)
        events = replace(events, label=np.full(count, np.nan))
    for start in range(0, count, BLOCK):
        stop = min(start + BLOCK, count)
        first, last = np.searchsorted(labels.time_ms, [EPOCH_MS + start, EPOCH_MS + stop]).tolist()
        watermarks = Watermarks(labels_until_ms=EPOCH_MS + stop)
        yield StepInput({0: events.slice(start, stop)}, {0: labels.slice(first, last)}, watermarks)


def _late_labels(events: Events, labelling: Labelling) -> Labels:
    delays: Ints = np.full(len(events), DELAY)
    is_positive = events.label == 1
    if labelling != "late":
        # They speed up by degrees, since a model that begins on positives alone is slow to learn anything.
        delays[is_positive] = np.maximum(DELAY - np.flatnonzero(is_positive) // 5, DELAY // 10)
    labels = Labels(events.ids, events.time_ms + delays, events.label, events.weight)
    order = np.argsort(labels.time_ms, kind="stable")
    return labels.take(order[is_positive[order]] if labelling == "implicit" else order)


def launch(seed: int, rate: float, count: int, *, foreseeable: bool = True) -> Events:
    """Clicks whose rate triples after three fifths of the events.

    One item in five suits a user, and is clicked six times as often. With the launch, only those are shown.
    If it is not `foreseeable`, the same items are shown as before, and the labels alone change.
    """
    random = np.random.default_rng(seed)
    users, items = random.integers(5, size=(2, count))
    is_after = np.arange(count) >= count * 3 // 5
    launched_items = np.where(is_after, users, items)
    chances = np.where(users == launched_items, 3 * rate, rate / 2)
    columns = {"user": users, "item": launched_items if foreseeable else items}
    columns["device"] = random.integers(3, size=count)
    return table_of(columns, random.random(count) < chances)


def _launch_lines(runs: int) -> Iterator[list[str]]:
    labellings: tuple[Labelling, ...] = ("inline", "late", "late negatives", "implicit")
    for rate, count in ((0.1, 50_000), (0.02, 100_000)):
        for labelling in labellings:
            line = [f"{rate:.0%} to {3 * rate:.0%}", labelling]
            for foreseeable in (True, False):
                streams = (launch(seed, rate, count, foreseeable=foreseeable) for seed in range(runs))
                tripped = sum(bool(guard_trips(each, "classification", labelling)) for each in streams)
                line.append(f"{tripped} of {runs}")
            yield line


def _stream_lines() -> Iterator[list[str]]:
    for stream in _STREAMS:
        batches = open_stream(stream, data_folder() / stream.file).batches()
        events = Events.concat([batch.named_events() for batch in batches])
        at_once = guard_trips(events, stream.task)
        late = guard_trips(events, stream.task, "late")
        yield [
            stream.name,
            f"{len(events):,}",
            str(len(at_once)),
            str(len(late)),
            _labels_to_see(_inverted, events, stream.task, "inline"),
            _labels_to_see(_inverted, events, stream.task, "late"),
            _labels_to_see(np.zeros_like, events, stream.task, "inline"),
            _labels_to_see(np.random.default_rng(0).permutation, events, stream.task, "inline"),
            _subjects([*at_once, *late]),
        ]


def _inverted(labels: Floats) -> Floats:
    inverted: Floats = labels.min() + labels.max() - labels
    return inverted


def _labels_to_see(bug: Callable[[Floats], Floats], events: Events, task: Task, labelling: Labelling) -> str:
    """How many labels the guard needs to see a bug that begins in the middle of the stream."""
    half = len(events) // 2
    labels = np.concatenate([events.label[:half], bug(events.label[half:])])
    broken = replace(events, label=labels).slice(0, min(half + _LONGEST_WAIT, len(events)))
    first_broken = half if labelling == "inline" else half + DELAY
    for at, alarms in guard_trips(broken, task, labelling):
        if at > first_broken and any(alarm.counted == "examples" for alarm in alarms):
            return f"{at - first_broken:,}"
    return "missed"


def _subjects(trips: Iterable[tuple[int, list[Alarm]]]) -> str:
    causes = (alarm.cause for _, alarms in trips for alarm in alarms)
    return ", ".join(sorted({cause.partition(" went")[0].partition(" may")[0] for cause in causes}))


def print_streams() -> None:
    """Print the guard's false trips on the public streams, and how soon it sees each of three bugs."""
    bugs = ["Inverted", "Inverted, late", "All zero", "Shuffled"]
    print_table(["Stream", "Events", "Trips", "Trips, late", *bugs, "Causes of the trips"], _stream_lines())


def print_launches(runs: int) -> None:
    """Print how often the guard trips when a launch triples the click rate, and when a bug does."""
    print_table(["Click rate", "Labels", "A launch trips it", "A bug trips it"], _launch_lines(runs))
