"""A challenger's loss less the model's, with an interval that may be looked at after every example.

The interval is a confidence sequence with a normal mixture boundary (Robbins 1970; Waudby-Smith and others
2024). Its variance comes from the means of blocks that grow with the stream, so examples may be correlated.
There is no interval until the stream is long enough to show such a correlation.
"""

import math
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm.storage.checked import array_in, count_in, require
from occfm.storage.state import State

_BLOCKS = 64
_FIRST_BLOCK_SIZE = 32
"""In examples. When all blocks are full, neighbours are joined, and the size doubles."""
_WEIGHT, _MODEL_LOSS, _DIFFERENCE = range(3)
_TIGHTEST_AT = 5000.0
"""In examples. The boundary is narrowest at about ten times this."""
_MOST_CORRELATION = 0.9
_FEWEST_DEGREES = 4.0
_FEWEST_EXAMPLES = 20_000
"""Until a passing effect has been seen to pass, it looks just like a lasting gain, whatever the test."""
_LARGEST_LOSS = 1e100


class Standing(NamedTuple):
    """How a challenger compares with the model, over the examples that both have scored since either last
    changed. The journal stores the fields in this order."""

    examples: int
    weight: float
    model_loss: float
    difference: float
    """The challenger's mean loss less the model's, so a negative one favours the challenger."""
    standard_error: float | None
    """None while there are too few examples."""
    degrees: float
    """The degrees of freedom of the standard error."""

    def radius(self, error_rate: float = 0.05) -> float | None:
        """Half the width of the interval around `difference`, which ever misses with this chance."""
        if self.standard_error is None:
            return None
        growth = self.examples / _TIGHTEST_AT
        square = (1 + 1 / growth) * math.log((1 + growth) / error_rate**2)
        # The variance is an estimate, so the tails are Student's.
        return self.standard_error * math.sqrt(self.degrees * math.expm1(square / (self.degrees - 1)))


class Comparison:
    """Collects a challenger's and the model's losses, from the event with the number `first_event` on."""

    def __init__(self, first_event: int) -> None:
        self.loss = np.zeros(1)
        """The challenger's total, over every example since there has been a challenger of this name."""
        self.restart(first_event)

    def restart(self, first_event: int) -> None:
        """Begin again, since one of the two has changed. Earlier events will not count."""
        self._first_event = first_event
        self._examples = 0
        self._block_size = _FIRST_BLOCK_SIZE
        self._sums = np.zeros((3, _BLOCKS))

    def update(self, numbers: Ints, weights: Floats, model_losses: Floats, losses: Floats) -> None:
        """Add examples, with their events' numbers. Each array has the shape (examples,)."""
        model_losses = np.fmin(model_losses, _LARGEST_LOSS)
        losses = np.fmin(losses, _LARGEST_LOSS)
        # `add.at` sums in order, so the result does not depend on where steps are cut.
        np.add.at(self.loss, np.zeros(len(losses), np.intp), weights * losses)
        terms = np.array([weights, weights * model_losses, weights * (losses - model_losses)])
        terms = terms[:, (numbers >= self._first_event) & (weights > 0)]
        while terms.shape[1]:
            room = _BLOCKS * self._block_size - self._examples
            self._add_to_blocks(terms[:, :room])
            terms = terms[:, room:]

    def standing(self) -> Standing:
        """The comparison so far."""
        weight, model_loss, difference = self._sums.sum(axis=1).tolist()
        mean_loss = model_loss / (weight or 1)
        mean_difference = difference / (weight or 1)
        if self._examples < _FEWEST_EXAMPLES:
            return Standing(self._examples, weight, mean_loss, mean_difference, None, 0.0)

        full_blocks = self._examples // self._block_size
        residuals = (self._sums[_DIFFERENCE] - mean_difference * self._sums[_WEIGHT]) / weight
        variance = float(np.sum(residuals**2))
        # Neighbouring blocks may still be alike. Their sample correlation is too low by about (1 + 3r) / n.
        correlation = float(np.sum(residuals[1:] * residuals[:-1])) / (variance or 1)
        correlation += (1 + 3 * correlation) / full_blocks
        correlation = min(max(correlation, 0.0), _MOST_CORRELATION)
        inflation = (1 + correlation) / (1 - correlation)
        standard_error = math.sqrt(variance * inflation * full_blocks / (full_blocks - 1))
        # Noise hides a part of a long correlation, so the more of it shows, the less the estimate is trusted.
        degrees = max(full_blocks / inflation**2, _FEWEST_DEGREES)
        return Standing(self._examples, weight, mean_loss, mean_difference, standard_error, degrees)

    def state(self) -> State:
        counts = {"first_event": self._first_event, "examples": self._examples, "block": self._block_size}
        return State(counts, {"loss": self.loss, "sums": self._sums})

    def restore(self, state: State) -> None:
        self._first_event = count_in(state, "first_event")
        self._examples = count_in(state, "examples")
        self._block_size = count_in(state, "block")
        require(self._examples < _BLOCKS * self._block_size, "a comparison has more examples than room")
        self.loss = array_in(state, "loss", np.float64, (1,))
        self._sums = array_in(state, "sums", np.float64, self._sums.shape)

    def _add_to_blocks(self, terms: Floats) -> None:
        """`terms` has the shape (3, examples), and fits into the blocks."""
        count = terms.shape[1]
        blocks = np.arange(self._examples, self._examples + count) // self._block_size
        for sums, added in zip(self._sums, terms, strict=True):
            np.add.at(sums, blocks, added)
        self._examples += count
        if self._examples == _BLOCKS * self._block_size:
            joined = self._sums[:, ::2] + self._sums[:, 1::2]
            self._sums = np.hstack([joined, np.zeros_like(joined)])
            self._block_size *= 2
