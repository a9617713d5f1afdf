"""The AUC within lists: how often the better of two items in one list has the higher score."""

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm.storage.checked import array_in, count_in
from occfm.storage.state import State
from occfm_worker.engine.monitors.scoreboard import RECENT_EXAMPLES

_LONGEST_STRIDE = 8192
_KEPT = RECENT_EXAMPLES + _LONGEST_STRIDE
_HALF_WORD = 32


def auc_of_lists(lists: Ints, count: int, scores: Floats, labels: Floats, weights: Floats) -> Floats:
    """The AUC of each of `count` lists, or NaN if its labels are all alike. `lists` numbers each item's list.

    A pair of items with different labels weighs the product of their weights, and a tie in score is half
    right. For labels other than 0 and 1, this is the concordance index.
    """
    right = np.zeros(count)
    pairs = np.zeros(count)
    grades = _grades(lists, labels)
    # Two grades first differ at one bit, so each pair is met once, as a negative and a positive.
    for bit in range(int(grades.max(initial=0)).bit_length()):
        higher_bits = grades >> (bit + 1)
        order = np.lexsort((scores, higher_bits, lists))
        positive = np.where(grades >> bit & 1, weights, 0.0)[order]
        negative = weights[order] - positive
        starts_part = starts_run(lists[order]) | starts_run(higher_bits[order])
        starts_tie = starts_part | starts_run(scores[order])

        negative_before = np.append(0.0, np.cumsum(negative))
        part_start, part_stop = (negative_before[edge] for edge in run_edges(starts_part))
        tie_start, tie_stop = (negative_before[edge] for edge in run_edges(starts_tie))
        beaten = (tie_start + tie_stop) / 2 - part_start
        right += np.bincount(lists[order], positive * beaten, count)
        pairs += np.bincount(lists[order], positive * (part_stop - part_start), count)
    auc: Floats = np.divide(right, pairs, out=np.full(count, np.nan), where=pairs > 0)
    return auc


def run_edges(starts: Bools) -> tuple[Ints, Ints]:
    """For each item, where its run starts and where it stops, given whether each item starts one."""
    edges = np.append(np.flatnonzero(starts), len(starts))
    run = np.cumsum(starts) - 1
    return edges[run], edges[run + 1]


def starts_run(values: Ints | Floats) -> Bools:
    """Whether each value differs from the one before. The first does."""
    return np.append(np.ones(min(len(values), 1), bool), values[1:] != values[:-1])


def _grades(lists: Ints, labels: Floats) -> Ints:
    """For each item, how many different labels of its list are lower than its own."""
    if np.isin(labels, (0, 1)).all():
        return labels.astype(np.int64)
    order = np.lexsort((labels, lists))
    rises = np.cumsum(starts_run(labels[order]))
    list_start, _ = run_edges(starts_run(lists[order]))
    grades = np.empty(len(labels), np.int64)
    grades[order] = rises - rises[list_start]
    return grades


def listings_of(keys: Ints, scores: Floats) -> Ints:
    """One word for each event to keep while it waits: half of its list's key, and its score as a float32."""
    with np.errstate(over="ignore"):
        score_bits = scores.astype(np.float32).view(np.uint32)
    return np.where(keys != 0, keys << _HALF_WORD | score_bits, 0)


class RecentLists:
    """Keeps the latest examples that are in lists, to give the mean of those lists' AUCs.

    That takes a sort, so it is done only at round counts of examples, which step cuts do not move.
    """

    def __init__(self) -> None:
        self._examples = 0
        self._listings = np.zeros(0, np.int64)
        self._outcomes = np.zeros((0, 2))
        """The label and the weight of each."""
        self._measured_at = 0
        self._auc: float | None = None

    def add(self, listings: Ints, labels: Floats, weights: Floats) -> None:
        """Take a step's examples. Those whose listing is zero are in no list."""
        listed = np.flatnonzero(listings)
        if len(listed):
            self._examples += len(listed)
            self._listings = np.append(self._listings, listings[listed])[-_KEPT:]
            outcomes = np.column_stack([labels[listed], weights[listed]])
            self._outcomes = np.concatenate([self._outcomes, outcomes])[-_KEPT:]

    def auc(self) -> float | None:
        """None until some list has had different labels."""
        stride = min(1 << max(self._examples.bit_length() - 6, 0), _LONGEST_STRIDE)
        left_out = self._examples % stride
        if self._measured_at != self._examples - left_out:
            self._measured_at = self._examples - left_out
            stop = len(self._listings) - left_out
            self._auc = self._auc_of(slice(max(stop - RECENT_EXAMPLES, 0), stop))
        return self._auc

    def state(self) -> State:
        return State({"examples": self._examples}, {"listings": self._listings, "outcomes": self._outcomes})

    def restore(self, state: State) -> None:
        self._examples = count_in(state, "examples")
        count = min(self._examples, _KEPT)
        self._listings = array_in(state, "listings", np.int64, (count,))
        self._outcomes = array_in(state, "outcomes", np.float64, (count, 2))

    def _auc_of(self, chosen: slice) -> float | None:
        listings = self._listings[chosen]
        labels, weights = self._outcomes[chosen].T
        distinct, lists = np.unique(listings >> _HALF_WORD, return_inverse=True)
        scores = listings.astype(np.uint32).view(np.float32).astype(np.float64)
        aucs = auc_of_lists(lists, len(distinct), scores, labels, weights)
        measured = aucs[~np.isnan(aucs)]
        return float(measured.mean()) if len(measured) else None
