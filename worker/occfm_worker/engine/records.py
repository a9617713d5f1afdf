"""What goes into a step and what comes out, as columns."""

import functools
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from occfm.features.rows import Rows, bounds_of, concat_bounds, concat_rows, concat_spans, take_spans
from occfm.kernels.arrays import Bools, Bytes, Floats, Ints, Tags

FOREVER = 2**62
"""Later than any time, with room to add a window."""

MODEL, BASELINE, FIRST_CANDIDATE = range(3)
"""The columns of an array of scores. The challengers, or a backtest's other candidates, come last."""

LIST_ENDS, LIST_GOES_ON, LIST_MAY_GO_ON = range(3)
"""What a source knows of the rest of an event's list. A message or a file shows where a list ends, but a
list that spans several messages does not."""


class Blobs(NamedTuple):
    """Byte strings: item i is `data[bounds[i]:bounds[i + 1]]`."""

    bounds: Ints
    data: Bytes

    def slice(self, start: int, stop: int) -> "Blobs":
        return Blobs(self.bounds[start : stop + 1], self.data)

    def take(self, chosen: Ints) -> "Blobs":
        return Blobs(*take_spans(self.bounds, self.data, chosen))

    def tolist(self) -> list[bytes]:
        """The items as Python bytes. Both ways of cutting them loop in C."""
        data = self.data[self.bounds[0] : self.bounds[-1]]
        lengths = self.bounds[1:] - self.bounds[:-1]
        items: list[bytes]
        if len(data) and (lengths == lengths[0]).all():
            items = data.view(f"V{lengths[0]}").tolist()
        else:
            items = list(map(io.BytesIO(data.data).read, lengths.tolist()))
        return items


def blobs_of(items: Iterable[bytes]) -> Blobs:
    """These byte strings as one column."""
    listed = list(items)
    lengths = np.fromiter(map(len, listed), np.int64, len(listed))
    # A read-only array is another type to numba, and would compile every kernel twice.
    return Blobs(bounds_of(lengths), np.frombuffer(bytearray().join(listed), np.uint8))


Namer = Callable[[int], dict[int, str]]
"""Gives the names of one row's features, by key. It is slow, so it is asked rarely."""


class Namers(NamedTuple):
    """A way to name the features of each of some rows, which their hashed keys do not tell."""

    of_batch: NDArray[np.object_]
    """Shape (rows,): the `Namer` of the batch that each row was decoded in."""
    places: Ints
    """Shape (rows,): each row's position in that batch."""

    @classmethod
    def of(cls, namer: Namer, count: int) -> "Namers":
        """For a batch of `count` rows that one namer knows by their positions."""
        return cls(np.full(count, namer, object), np.arange(count))

    def slice(self, start: int, stop: int) -> "Namers":
        return Namers(self.of_batch[start:stop], self.places[start:stop])

    def take(self, chosen: Ints) -> "Namers":
        return Namers(self.of_batch[chosen], self.places[chosen])


@dataclass(frozen=True)
class Records:
    """Columns of equal length, with a row for each record. A subclass adds its columns as fields.

    Ids are non-empty UTF-8, and times are milliseconds since 1970.
    """

    ids: Blobs
    time_ms: Ints

    def __len__(self) -> int:
        return len(self.time_ms)

    def slice(self, start: int, stop: int) -> Self:
        """The records `start` to `stop - 1`, as views."""
        if start == 0 and stop == len(self):
            return self
        columns: dict[str, Any] = {
            name: column[start:stop] if isinstance(column, np.ndarray) else column.slice(start, stop)
            for name, column in vars(self).items()
            if column is not None
        }
        return type(self)(**columns)

    def take(self, chosen: Ints) -> Self:
        """Copies of the records at these positions."""
        return type(self)(**{name: column.take(chosen) for name, column in self._columns().items()})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """The records of one or more parts, end to end."""
        # An empty part may lack an optional column that the others have.
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        return cls(**{name: _concat([getattr(part, name) for part in parts]) for name in parts[0]._columns()})

    def _columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if column is not None}


def _concat(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Namers):
        of_batch, places = zip(*parts, strict=True)
        return Namers(np.concatenate(of_batch), np.concatenate(places))
    if isinstance(parts[0], Rows):
        return concat_rows(parts)
    if isinstance(parts[0], Blobs):
        bounds, data = zip(*parts, strict=True)
        return Blobs(concat_bounds(bounds), concat_spans(bounds, data))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Events(Records):
    """Records of features, each of which gets one prediction."""

    features: Rows
    weight: Floats
    label: Floats
    """NaN unless the event carries its own label. For classification it lies in [0, 1]."""
    incumbent: Floats
    """What the model in production predicted (a probability, for classification), or NaN."""
    copied: Blobs | None = field(default=None, kw_only=True)
    """With `output.copy`: what each event's prediction carries, as an Avro map of strings."""
    namers: Namers | None = field(default=None, kw_only=True)
    """None if the source does not name its features."""
    group: Blobs | None = field(default=None, kw_only=True)
    """The name of each event's list, which is empty if it is in none. None if the source has no lists."""
    rest_of_list: Ints | None = field(default=None, kw_only=True)
    """Goes with `group`: `LIST_ENDS`, `LIST_GOES_ON` or `LIST_MAY_GO_ON`."""
    position: Floats | None = field(default=None, kw_only=True)
    """The place in which the item was shown. NaN if it was not, and infinite if the place has no number."""
    position_tag: Tags | None = field(default=None, kw_only=True)
    """Goes with `position`: the tag of the features that tell it."""
    propensity: Floats | None = field(default=None, kw_only=True)
    """The logged chance of the item's being shown, or NaN."""

    @classmethod
    @functools.cache
    def empty(cls) -> "Events":
        features = Rows.unfilled(np.zeros(1, np.int64), 0)
        return cls(blobs_of([]), np.empty(0, np.int64), features, np.empty(0), np.empty(0), np.empty(0))

    @property
    def is_shown(self) -> Bools:
        """For each event, whether its item was shown. Without positions, all were."""
        return np.ones(len(self), bool) if self.position is None else ~np.isnan(self.position)

    def named_by(self, namer: Namer) -> Self:
        """The same events, whose features this namer names by each event's position."""
        return replace(self, namers=Namers.of(namer, len(self)))

    def feature_names(self, row: int) -> dict[int, str]:
        """The names of one event's features, by key. This is slow. Empty if the source gives no names."""
        if self.namers is None:
            return {}
        namer: Namer = self.namers.of_batch[row]
        return namer(int(self.namers.places[row]))


@dataclass(frozen=True)
class Labels(Records):
    """Outcomes, each for the event that has the same id."""

    value: Floats
    weight: Floats
    """Multiplies the event's own weight."""

    @classmethod
    @functools.cache
    def empty(cls) -> "Labels":
        return cls(blobs_of([]), np.empty(0, np.int64), np.empty(0), np.empty(0))


class Watermarks(NamedTuple):
    """What the reader knows of the records that it has not handed over yet, and its limits for one step.

    The journal stores the fields in this order.
    """

    labels_until_ms: int = FOREVER
    """No label from before this time is still to come, nor its event, so windows may close up to here."""
    quiet_until_ms: int = 0
    """Nothing at all from before this time is still to come, so the clock moves on without records."""
    max_pending: int = FOREVER
    """Lowers `labels.max_pending` while the waiting events are too wide for that many to fit in memory."""
    fixed_idle: bool = False
    """The step comes from a journal of format 1, and is repeated under the rules of `join/migrations.py`."""
    max_updates: int = FOREVER
    """In `implicit` mode, windows stop closing once the step has this much to learn. Later steps go on."""
    before_format_3: bool = False
    """The step comes from a journal of format 1 or 2, and is repeated under the rules that it had."""
    history_window_ms: int = 0
    """The window that the topics' older records call for, or zero if the reader has not looked."""
    history_corrects: bool = False
    """Whether those records have positives that follow a 0."""


class StepInput(NamedTuple):
    """The next records of each partition, by partition number and in offset order."""

    events: dict[int, Events]
    labels: dict[int, Labels]
    watermarks: Watermarks = Watermarks()


@dataclass(frozen=True)
class Predictions(Records):
    """The model's answer to each event, under the event's id and time."""

    score: Floats
    """The target's estimate, or the log-odds."""
    warming_up: Bools
    """Whether the model had learned from fewer than `model.min_labels` examples."""
    copied: Blobs | None = None
    """As in `Events`."""


class Examples(NamedTuple):
    """The events whose outcome became known in a step, in that order."""

    number: Ints
    """Each event's position among all the events that the engine has scored, from zero."""
    time_ms: Ints
    label: Floats
    weight: Floats
    delay_ms: Floats
    """From the event to its label. NaN for an implicit negative."""
    scores: Floats
    """Shape (examples, learners): what each learner predicted when the event arrived."""
    incumbent: Floats
    captured: Rows | None
    """Features as the model scaled them, if the engine was asked to keep them."""


class ListedEvents(NamedTuple):
    """A step's events as the items of lists. The columns are as in `Events`."""

    group: Blobs
    keys: Ints
    """A hash of the group, which is zero for an event that is in no list."""
    position: Floats | None
    propensity: Floats | None
    scores: Floats
    """Shape (events, learners): with each item in the first place, if there are positions."""
    incumbent: Floats


class StepOutput(NamedTuple):
    """What a step has predicted, and which outcomes it has come to know."""

    predictions: Predictions
    scores: Floats
    """Shape (predictions, learners). The columns are `MODEL`, `BASELINE`, then any candidates."""
    examples: Examples
    before_learning: int
    """How many of the predictions were made before the step's first example was learned."""
    lists: ListedEvents | None = None
    """None if the step's events are in no lists."""
