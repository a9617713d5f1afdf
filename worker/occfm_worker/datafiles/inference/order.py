"""The order in which to take a file's rows, so that no row is scored with knowledge of later ones.

An online learner follows the recent labels. On a file that is grouped by its label, that alone looks like
nearly perfect skill.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from occfm.kernels.arrays import Floats, Ints

_FEWEST_ROWS = 20
_LONG_RUN = 50
"""In rows. The runs of labels in real streams are several times shorter on average."""
_RUN_FOR_EACH_STRETCH = 5
"""A few sorted stretches are no chance even if they are short: each may be this many times their number."""
_LABELS_COUNTED = 16
"""Of each row group's labels, so many of the commonest are counted."""
_SORTED_PAIRS = 0.95
"""Two classes are sorted if, in this fraction of the pairs with a row of each, the same class comes first."""
_LOPSIDED = 10


class RowOrder(NamedTuple):
    """How a file's rows are put in order."""

    by_time: bool
    ties: Literal["kept", "reversed", "shuffled"] = "kept"
    """What becomes of the file's order among rows of equal time. Unless `by_time`, that is all rows."""
    needs_sort: bool = False
    """Whether this differs from the file's order."""
    gathers_lists: bool = False
    """Whether the rows of some lists lie apart in the file."""

    @property
    def name(self) -> str:
        """`time`, `shuffled` or `file`."""
        if self.by_time:
            return "time"
        return "shuffled" if self.ties == "shuffled" else "file"

    def describe(self) -> str:
        """A sentence or two for the user."""
        gathered = (
            " The rows of each list are brought together where it begins." if self.gathers_lists else ""
        )
        return self._of_rows() + gathered

    def _of_rows(self) -> str:
        if not self.needs_sort:
            return f"Rows are taken in the file's order{', which is by time' if self.by_time else ''}."
        if not self.by_time:
            done = "The file is sorted by its label, so the rows are shuffled with a fixed seed"
        elif self.ties == "shuffled":
            done = "The file is sorted by its label, so rows go by time, and those of equal time are shuffled"
        elif self.ties == "reversed":
            done = "The file is newest first, so the rows are sorted by time"
        else:
            done = "The rows are sorted by time"
        return f"{done}. --order file keeps the file's order."


@dataclass
class _Steps:
    """How often a series has risen, and how often it has fallen."""

    rises: int = 0
    falls: int = 0

    def add(self, differences: Floats | Ints) -> None:
        self.rises += int(np.count_nonzero(differences > 0))
        self.falls += int(np.count_nonzero(differences < 0))

    @property
    def fewer(self) -> int:
        return min(self.rises, self.falls)

    @property
    def is_one_way(self) -> bool:
        return max(self.rises, self.falls) >= _LOPSIDED * max(self.fewer, 1)


class LabelRuns:
    """Watches a stream's labels in bounded memory, to tell whether they are grouped by value."""

    def __init__(self) -> None:
        self._rows = 0
        self._steps = _Steps()
        self._counts: Counter[float] = Counter()
        self._longest_runs: Counter[float] = Counter()
        """By label, where it is a long one."""
        self._positions_of_ones = 0
        self._last_label = np.nan
        self._last_run = 0

    def add(self, labels: Floats) -> None:
        """Takes the next rows' labels, with NaN for none."""
        labels = labels[~np.isnan(labels)]
        if not len(labels):
            return
        self._positions_of_ones += int(np.sum(self._rows + np.flatnonzero(labels == 1)))
        self._rows += len(labels)
        differences = np.diff(labels, prepend=self._last_label)
        self._steps.add(differences)

        values, counts = np.unique(labels, return_counts=True)
        commonest = np.argsort(-counts)[:_LABELS_COUNTED]
        self._counts.update(dict(zip(values[commonest].tolist(), counts[commonest].tolist(), strict=True)))

        run_ends = np.append(np.flatnonzero(differences[1:]), len(labels) - 1)
        rows_carried = self._last_run if differences[0] == 0 else 0
        lengths = np.diff(run_ends, prepend=-1 - rows_carried)
        is_long = lengths >= _LONG_RUN
        for label, length in zip(labels[run_ends[is_long]].tolist(), lengths[is_long].tolist(), strict=True):
            self._longest_runs[label] = max(self._longest_runs[label], length)
        self._last_label = labels[-1]
        self._last_run = int(lengths[-1])

    @property
    def are_grouped(self) -> bool:
        """Whether the rows so far are sorted or grouped by their labels, beyond what streams are."""
        if self._rows < _FEWEST_ROWS:
            return False
        return self._has_long_stretches() or self._has_dominant_run() or self._is_nearly_sorted()

    def _has_long_stretches(self) -> bool:
        """Whether the labels only rise, or only fall, within stretches that are long on average."""
        # A common label has long runs by chance, so only the rows of the others count.
        telling_rows = self._rows - max(self._counts.values())
        stretches = self._steps.fewer + 1
        return telling_rows / stretches >= min(_LONG_RUN, _RUN_FOR_EACH_STRETCH * stretches)

    def _has_dominant_run(self) -> bool:
        """Whether one run has half of a label's rows, as when a class was oversampled and appended."""
        return any(
            2 * run >= self._counts[label] and self._rows - self._counts[label] >= _LONG_RUN
            for label, run in self._longest_runs.items()
        )

    def _is_nearly_sorted(self) -> bool:
        """Whether two classes are sorted but for scattered rows, as when some labels were corrected later."""
        zeros, ones = self._counts[0], self._counts[1]
        if zeros + ones < self._rows or min(zeros, ones) < _FEWEST_ROWS:
            return False
        pairs_with_zero_first = self._positions_of_ones - ones * (ones - 1) // 2
        fraction = pairs_with_zero_first / (zeros * ones)
        return max(fraction, 1 - fraction) >= _SORTED_PAIRS


class OrderSurvey:
    """Watches the times and the labels of a whole file, to choose the order of its rows."""

    def __init__(self) -> None:
        self._labels = LabelRuns()
        self._times = _Steps()
        self._has_ties = False
        self._labels_in_ties = _Steps()
        """Between neighbours of equal time."""
        self._last_times = np.empty(0, np.int64)
        self._last_labels = np.empty(0)

    def add(self, times: Ints, labels: Floats) -> None:
        """Takes the next rows' times in milliseconds, and their labels."""
        self._labels.add(labels)
        time_steps = np.diff(np.concatenate([self._last_times, times]))
        label_steps = np.diff(np.concatenate([self._last_labels, labels]))
        self._times.add(time_steps)
        self._has_ties |= not time_steps.all()
        self._labels_in_ties.add(label_steps[time_steps == 0])
        self._last_times = times[-1:]
        self._last_labels = labels[-1:]

    @property
    def is_in_time_order(self) -> bool:
        """Whether no row is older than the one before it."""
        return not self._times.falls

    def order(self, *, by_time: bool) -> RowOrder:
        """The order in which the rows would have come, as far as the file shows it."""
        if by_time and self.is_in_time_order and not self._has_ties:
            return RowOrder(by_time)
        if self._labels.are_grouped or (by_time and self._labels_in_ties.is_one_way):
            return RowOrder(by_time, "shuffled", needs_sort=True)
        if not by_time or self.is_in_time_order:
            return RowOrder(by_time)
        is_newest_first = self._times.falls > _LOPSIDED * self._times.rises
        return RowOrder(by_time, "reversed" if is_newest_first else "kept", needs_sort=True)
