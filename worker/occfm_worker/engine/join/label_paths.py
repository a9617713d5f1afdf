"""Keeps the rows that `rules/paths.py` works on: between steps, in checkpoints, and through a reshard."""

from collections.abc import Container, Sequence

import numpy as np

from occfm.kernels.arrays import Floats, Ints, Record
from occfm.storage.checked import array_in, require
from occfm.storage.state import State
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.rules.paths import ALL, DORMANT, PATH, WATCHED, silent_rows
from occfm_worker.engine.join.rules.state import JoinRules

_FIELDS = PATH.names or ()


class LabelPaths:
    """A row for all labels together, and then one for each partition that has had a label, in their order."""

    def __init__(self) -> None:
        self.rows: RecordArray = np.zeros(1, PATH)
        self.rows["partition"][ALL] = -1

    def rows_of(self, partitions: Ints) -> Ints:
        """The row of each label's partition, which is added if it is new. A negative number stands for no
        partition, as for a replayed dead letter, and gets `ALL`."""
        partitions = np.maximum(partitions, -1)
        rows = np.searchsorted(self.rows["partition"], partitions)
        is_new = self.rows["partition"].take(rows, mode="clip") != partitions
        if not is_new.any():
            return rows
        numbers = np.unique(partitions[is_new])
        added = np.zeros(len(numbers), PATH)
        added["partition"] = numbers
        self._set(np.concatenate([self.rows, added]))
        return np.searchsorted(self.rows["partition"], partitions)

    def forget_partitions(self) -> None:
        """Let each partition begin anew, as when other labels begin to count."""
        self.rows["status"] = DORMANT

    def silent(self, progress: Record, rules: JoinRules) -> tuple[bool, tuple[int, ...]]:
        """Whether all labels together are silent, and the watched partitions that are."""
        is_silent = np.empty(len(self.rows), bool)
        silent_rows(self.rows, progress, rules, is_silent)
        partitions = self.rows["partition"][is_silent & (self.rows["status"] == WATCHED)]
        return bool(is_silent[ALL]), tuple(partitions.tolist())

    def inherit(
        self, sources: Sequence[tuple["LabelPaths", int]], fractions: Floats, partitions: Container[int]
    ) -> None:
        """Take these partitions' rows from other joins, of each of which this one gets a fraction.

        Each source comes with its `flow_ms`. This join's is to start from zero.
        """
        theirs = np.array([paths.rows[ALL] for paths, _ in sources])
        # A part of a stream has longer gaps between labels, which must not pass for an outage.
        for name in ("gap_sum_ms", "usual_gap_ms", "recent_gap_ms"):
            theirs[name] /= fractions
        theirs["gap_square_sum"] /= fractions**2
        everyone = theirs[[np.argmax(theirs["usual_gap_ms"])]]
        started = theirs[theirs["last_label_ms"] > 0]
        everyone["last_label_ms"] = min(started["last_label_ms"], default=0)
        everyone["flow_ms"] = 0

        inherited = [everyone]
        for paths, flow_ms in sources:
            own = paths.rows[[number in partitions and number >= 0 for number in paths.rows["partition"]]]
            own["flow_ms"] -= flow_ms
            inherited.append(own)
        self._set(np.concatenate(inherited))

    def state(self) -> State:
        return State({}, {name: self.rows[name].copy() for name in _FIELDS})

    def restore(self, state: State) -> None:
        count = len(array_in(state, "partition", np.int64, (None,)))
        require(count > 0, "there is no row for all labels together")
        self.rows = np.zeros(count, PATH)
        for name in _FIELDS:
            self.rows[name] = array_in(state, name, PATH[name], (count,))

    def _set(self, rows: RecordArray) -> None:
        self.rows = rows[np.argsort(rows["partition"])]
