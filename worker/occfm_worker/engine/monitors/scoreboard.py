"""Calibration, recent AUC and label delay, summed one example at a time so that batch cuts do not matter."""

import math
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Floats, Ints, unsigned
from occfm.kernels.jit import kernel
from occfm.solvers.losses import probabilities
from occfm.storage.checked import array_in, count_in
from occfm.storage.state import State
from occfm_worker.engine.records import MODEL, Examples
from occfm_worker.engine.statistics import CALIBRATION_EDGES, LABEL_DELAY_BOUNDS_S

RECENT_EXAMPLES = 50_000
"""Recent means the block of this many examples that is filling, and the full one before it."""

_SCORE_BINS = 1024
_SCORE_LIMIT = 12.0
"""The bins cover the log-odds from minus this to plus this."""
_EDGES = np.array(CALIBRATION_EDGES)
_LABEL, _PREDICTION, _DELAY = range(3)


class Tallies(NamedTuple):
    """A scoreboard's arrays. Checkpoints store them under these names."""

    sums: Floats
    """Shape (3,): of weighted labels, of weighted predictions, and of label delays in seconds."""
    delays: Ints
    """A histogram, as in `Statistics.label_delay_counts`."""
    by_score: Floats
    """Shape (2 blocks, bins of log-odds, 2): the weight of negatives and of positives."""
    by_range: Floats
    """Shape (2 blocks, ranges of probability, 3): weight, Σ probability and Σ label."""


class Scoreboard:
    """Measures the model's published scores against the outcomes."""

    def __init__(self, classification: bool) -> None:
        self._classification = classification
        self.examples = 0
        self.tallies = Tallies(
            np.zeros(3),
            np.zeros(len(LABEL_DELAY_BOUNDS_S) + 1, np.int64),
            np.zeros((2, _SCORE_BINS, 2)),
            np.zeros((2, len(CALIBRATION_EDGES) + 1, 3)),
        )

    def update(self, examples: Examples) -> None:
        """Add a step's examples."""
        scores = examples.scores[:, MODEL].copy()
        labels, weights = examples.label, examples.weight
        _tally(self.tallies, self._classification, self.examples, scores, labels, weights, examples.delay_ms)
        self.examples += len(scores)

    def sums(self) -> tuple[float, float, float]:
        """The sums of labels, of predictions, and of label delays in seconds."""
        labels, predictions, delays = self.tallies.sums.tolist()
        return labels, predictions, delays

    def recent_auc(self) -> float | None:
        """The AUC of recent examples, with a tie within each bin. None until both classes have come."""
        negatives, positives = (self.tallies.by_score[0] + self.tallies.by_score[1]).T
        pairs = negatives.sum() * positives.sum()
        if not pairs:
            return None
        negatives_below = np.cumsum(negatives) - negatives / 2
        return float((positives * negatives_below).sum() / pairs)

    def recent_calibration(self) -> Floats | None:
        """As in `Statistics.recent_calibration`. None for regression."""
        return self.tallies.by_range.sum(axis=0) if self._classification else None

    def state(self) -> State:
        return State({"examples": self.examples}, self.tallies._asdict())

    def restore(self, state: State) -> None:
        self.examples = count_in(state, "examples")
        if state.version < 3:
            by_score = array_in(state, "by_score", np.float64, self.tallies.by_score.shape)
            state = state._replace(arrays=state.arrays | {"by_range": _ranges_from_scores(by_score)})
        for name, tally in self.tallies._asdict().items():
            tally[:] = array_in(state, name, tally.dtype, tally.shape)


def _ranges_from_scores(by_score: Floats) -> Floats:
    """`Tallies.by_range` for formats 1 and 2, which had only tenths of probability.

    Each example is taken to lie in the middle of its bin of log-odds, which is off by at most 1.2%.
    """
    middles = (np.arange(_SCORE_BINS) + 0.5) / _SCORE_BINS
    probability = probabilities((2 * middles - 1) * _SCORE_LIMIT)
    weight = by_score.sum(axis=2)
    terms = np.stack([weight, weight * probability, by_score[:, :, 1]], axis=2)
    is_in_range = np.searchsorted(_EDGES, probability, "right") == np.arange(len(_EDGES) + 1)[:, None]
    by_range: Floats = is_in_range @ terms
    return by_range


@kernel
def _tally(
    tallies: Tallies,
    classification: bool,
    seen: int,
    scores: Floats,
    labels: Floats,
    weights: Floats,
    delay_ms: Floats,
) -> None:
    """Add examples, after `seen` earlier ones. The last four arrays have the shape (examples,)."""
    for example in range(len(scores)):
        score, label, weight = scores[example], labels[example], weights[example]
        prediction = score
        if classification:
            prediction = 1 / (1 + math.exp(-score))
            _tally_recent(tallies, seen + example, score, prediction, label, weight)
        tallies.sums[_LABEL] += weight * label
        tallies.sums[_PREDICTION] += weight * prediction
        if not math.isnan(delay_ms[example]):
            _tally_delay(tallies, max(0.0, delay_ms[example] / 1000))


@kernel(inline=True)
def _tally_recent(
    tallies: Tallies, number: int, score: float, probability: float, label: float, weight: float
) -> None:
    block = number // RECENT_EXAMPLES % 2
    if number % RECENT_EXAMPLES == 0:
        tallies.by_score[block].fill(0.0)
        tallies.by_range[block].fill(0.0)
    score_bin = unsigned(_bin_of((score / _SCORE_LIMIT + 1) / 2, _SCORE_BINS))
    tallies.by_score[block, score_bin, 0] += weight * (1 - label)
    tallies.by_score[block, score_bin, 1] += weight * label
    range_number = unsigned(_range_of(probability))
    tallies.by_range[block, range_number, 0] += weight
    tallies.by_range[block, range_number, 1] += weight * probability
    tallies.by_range[block, range_number, 2] += weight * label


@kernel(inline=True)
def _bin_of(fraction: float, bins: int) -> int:
    """Among equal bins from 0 to 1. Anything else, NaN too, goes to the first or the last."""
    position = fraction * bins
    return int(min(position, bins - 1.0)) if position > 0.0 else 0


@kernel(inline=True)
def _range_of(probability: float) -> int:
    """Counts the edges below, which is quicker than a search whose branches cannot be predicted."""
    edges_passed = 0
    for edge in _EDGES:
        edges_passed += probability >= edge
    return edges_passed


@kernel(inline=True)
def _tally_delay(tallies: Tallies, delay_s: float) -> None:
    bucket = 0
    while bucket < len(LABEL_DELAY_BOUNDS_S) and delay_s > LABEL_DELAY_BOUNDS_S[bucket]:
        bucket += 1
    tallies.delays[bucket] += 1
    tallies.sums[_DELAY] += delay_s
