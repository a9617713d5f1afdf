"""What a model keeps so that its features, which it knows by their hashes alone, can be shown by name."""

from typing import Self

import numpy as np

from occfm.features.rows import Rows, rows_in
from occfm.kernels.arrays import Ints, Keys
from occfm.storage.checked import array_in, require, value_in
from occfm.storage.state import State, nest
from occfm_worker.engine.monitors.recent import RecentEvents
from occfm_worker.engine.records import Events

LONGEST_NAME = 200

_SAMPLE_EVENTS = 512
_FIRST_EVENTS = 128
_WIDEST_STRIDE = 1024
_MOST_KEYS_OF_AN_EVENT = 256


class FeatureNames:
    """Looks at a sparse sample of the events, for `occfm model show`.

    `sample` has the latest of the sampled events. `names` has the names of the most frequent features, by
    key. Those hold values, so there are none unless `explain.names` asks for them.
    """

    def __init__(self) -> None:
        self.sample = RecentEvents(_SAMPLE_EVENTS)
        self.names: dict[int, str] = {}
        self._counts: dict[int, int] = {}

    def note(self, events: Events, first_number: int, most: int) -> None:
        """Take a step's events, the first of which has this number, and keep at most `most` names."""
        if events.namers is None:
            return
        chosen = _sampled_rows(first_number, len(events))
        if not len(chosen):
            return
        sampled = events.features.take(chosen)
        self.sample.add(sampled)
        if not most:
            return
        keys_by_row = np.split(sampled.keys, sampled.bounds[1:-1])
        for row, keys in zip(chosen.tolist(), keys_by_row, strict=True):
            self._count(keys, events, row)
            if len(self._counts) > 4 * most or len(self.names) > most:
                self._keep_most_frequent(most * 3 // 4)

    def forget(self, keys: Keys) -> None:
        """Drop the names and the counts of these features."""
        for key in keys.tolist():
            self.names.pop(key, None)
            self._counts.pop(key, None)

    def forget_values(self) -> None:
        """Drop the names of features."""
        self.names = {}
        self._counts = {}

    def state(self) -> State:
        """The part `names` of a model. Models are handed out, so one with no values has no real event."""
        keys = list(self._counts)
        counts = {"keys": np.array(keys, np.uint64), "counts": np.array([*self._counts.values()], np.int64)}
        sample = self.sample.rows() if self.names else _shuffled_by_field(self.sample.rows())
        return nest(
            table=State({"names": [self.names.get(key) for key in keys]}, counts),
            sample=sample.state(),
        )

    @classmethod
    def restore(cls, state: State) -> Self:
        """From the part `names` of a model's state. A model without that part gives no names."""
        restored = cls()
        table = state.part("table")
        if not table.values:
            return restored
        names = value_in(table, "names", list)
        require(all(isinstance(name, str | None) for name in names), "a feature's name is not text")
        keys = array_in(table, "keys", np.uint64, (len(names),)).tolist()
        counts = array_in(table, "counts", np.int64, (len(names),)).tolist()
        restored._counts = dict(zip(keys, counts, strict=True))
        restored.names = {key: name for key, name in zip(keys, names, strict=True) if name is not None}
        restored.sample.add(rows_in(state.part("sample")))
        return restored

    def _count(self, row_keys: Keys, events: Events, row: int) -> None:
        stride = len(row_keys) // _MOST_KEYS_OF_AN_EVENT + 1
        keys = row_keys[::stride].tolist()
        # A feature that is seen only once is not worth a name.
        unnamed = [key for key in keys if key in self._counts and key not in self.names]
        if unnamed:
            found = events.feature_names(row)
            self.names |= {key: found[key][:LONGEST_NAME] for key in unnamed if key in found}
        self._counts |= {key: self._counts.get(key, 0) + 1 for key in keys}

    def _keep_most_frequent(self, kept: int) -> None:
        """Their counts fade, so that the table follows a stream that changes."""
        frequent = sorted(self._counts.items(), key=lambda entry: -entry[1])[:kept]
        self._counts = {key: count - count // 8 for key, count in frequent}
        self.names = {key: name for key, name in self.names.items() if key in self._counts}


def _sampled_rows(first_number: int, count: int) -> Ints:
    """Naming is slow, so the rate of sampling halves each time that the count of events doubles."""
    numbers = np.arange(first_number, first_number + count)
    _, doublings = np.frexp(numbers // _FIRST_EVENTS)
    strides = np.minimum(1 << doublings.astype(np.int64), _WIDEST_STRIDE)
    return np.flatnonzero(numbers & (strides - 1) == 0)


def _shuffled_by_field(rows: Rows) -> Rows:
    """The rows with each field's values dealt out anew, so that nothing shows which of them came together.

    The values are sorted first, so even someone who knows the seed cannot undo this.
    """
    draws = np.random.default_rng(0).permutation(len(rows.keys))
    places = np.lexsort((draws, rows.tags))
    sources = np.empty_like(places)
    sources[places] = np.lexsort((rows.values, rows.keys, rows.tags))
    return rows._replace(keys=rows.keys[sources], values=rows.values[sources])


def without_names(model: State) -> State:
    """A model without its part `names`, which is of no use to one that only learns on from it."""
    values = {key: value for key, value in model.values.items() if key != "names"}
    arrays = {key: array for key, array in model.arrays.items() if not key.startswith("names/")}
    return model._replace(values=values, arrays=arrays)
