"""The exploration policy: an order drawn at random, with the exact chance of each choice.

A candidate's **merit** is its score plus a bonus for its uncertainty. Places are filled from the first, each
by a softmax over the merits of the candidates that are left (the Plackett-Luce model). The bonus decides
what is worth trying. The softmax spreads the trials while their labels are on the way, and lets the logs
judge other rankers. Both are in units of the model's uncertainty, so both fade as evidence grows.
"""

import math
import numbers
from typing import Any, NamedTuple, Self

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm.kernels.jit import kernel

BONUS = 2.2
"""The standard deviations that are added to a score, at a strength of 1."""
TEMPERATURE = 0.4
"""The softmax's temperature at a strength of 1, in standard deviations."""

_MOST_LEADERS = 10
STRONGEST = 1000
_COLDEST = 1e-9
"""The least temperature, as a share of the range of the merits. Rounding would swallow the noise below it."""
_NEGLIGIBLE = 1e-17


class Ranking(NamedTuple):
    """What `rerank` returns."""

    order: Ints
    """The indices of the records to show, from the first place on."""
    scores: Floats
    """The probability or estimate of each record, in the records' own order. Exploring does not change it."""
    propensities: Floats
    """For each entry of `order`, the chance that this record got this place. Log it with the place."""


class Policy(NamedTuple):
    """How one request is to be ranked. Make one with `of`."""

    k: int | None
    strength: float
    seed: int | None

    @classmethod
    def of(cls, k: Any = None, explore: Any = True, seed: Any = None) -> Self:
        """From the arguments of `rerank`. Raises ValueError, which names the one that is wrong."""
        is_number = isinstance(explore, numbers.Real | np.bool_)
        if not (is_number and 0 <= explore <= STRONGEST):
            raise ValueError(f"explore must be true, false, or a strength from 0 to {STRONGEST}")
        return cls(_whole_or_none("k", k), float(explore), _whole_or_none("seed", seed))

    def draw(self, scores: Floats, deviations: Floats) -> tuple[Ints, Floats]:
        """The indices of the candidates to show, in order, and the propensity of each.

        `deviations` are the scores' standard deviations. The two may be in any one unit, such as log-odds.
        """
        places = len(scores) if self.k is None else min(self.k, len(scores))
        if not self.strength or not places:
            return np.argsort(-scores, kind="stable")[:places], np.ones(places)
        logits = self.logits(scores, deviations)
        # Sorting with Gumbel noise is the same as drawing from the softmax again and again.
        noise = np.random.default_rng(self.seed).gumbel(size=len(logits))
        order = np.argsort(-(logits + noise))
        return order[:places], _propensities(logits[order], places)

    def logits(self, scores: Floats, deviations: Floats) -> Floats:
        """The logarithm of each candidate's weight in the softmax.

        The **leaders** are those that their merit would get shown, and share one temperature. An outsider
        of which the model is less sure has a higher one of its own, as it would under Thompson sampling.
        So the trials go to new items, and not to those that are known to be second best.
        """
        merits = scores + self.strength * BONUS * deviations
        leaders = np.argsort(merits)[-min(self.k or _MOST_LEADERS, _MOST_LEADERS) :]
        leads = merits - merits[leaders[0]]
        of_leaders = deviations[leaders].sum() / len(leaders)
        doubts = np.where(leads < 0, np.maximum(deviations, of_leaders), of_leaders)
        coldest = _COLDEST * (leads[leaders[-1]] - leads.min()) or 1.0
        logits: Floats = leads / np.maximum(self.strength * TEMPERATURE * doubts, coldest)
        return logits


def _whole_or_none(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise ValueError(f"{name} must be a whole number of at least 0")
    return int(value)


@kernel(allocates=True)
def _propensities(logits: Floats, places: int) -> Floats:
    """For each of the first places, its item's chance of it, given the order of all the other items.

    `logits` are in the order that was drawn. With w for weights, and S_l for the sum of those from place l
    on, the item at place j was passed over j times and then picked:

        p_j = Π_{l<j} (1 − w_j / S_l) · w_j / S_j

    The plain chance of an item at a place is a sum over all orders. This one has that as its mean, and
    serves as well: whether an item got a place, over this chance, is 1 on average.
    """
    picked = np.empty(len(logits))  # w_l / S_l
    kept = np.empty(len(logits))  # S_{l+1} / S_l
    log_rest = -math.inf
    for place in range(len(logits) - 1, -1, -1):
        log_sum = np.logaddexp(logits[place], log_rest)
        picked[place] = math.exp(logits[place] - log_sum)
        kept[place] = math.exp(log_rest - log_sum)
        log_rest = log_sum

    propensities = picked[:places].copy()
    for place in range(places):
        share = chance = picked[place]
        for earlier in range(place - 1, -1, -1):
            share *= kept[earlier]
            if share < _NEGLIGIBLE:
                break
            chance *= 1 - share
        propensities[place] = chance
    return propensities
