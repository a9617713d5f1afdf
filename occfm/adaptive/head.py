"""A full covariance over the bias, the first frequent features and their squares, shared by all members.

It gives these terms Newton steps, which a curvature for each feature alone cannot when they are correlated.
"""

import numpy as np
from numpy.typing import NDArray

from occfm.adaptive.lanes import LANES, Lanes, accumulate, load, splat, store
from occfm.adaptive.model import WEIGHT, WEIGHT_CURVATURE, Record, inner
from occfm.arrays import Floats32, Ints
from occfm.example import Example
from occfm.table import UNSEEN

SEATS = 128
SQUARES = 32

HEAD = np.dtype(
    [
        # Seat 0 is the bias. Any other belongs to a feature's weight, or to its square's.
        ("covariance", "f8", (SEATS, SEATS)),
        ("rows", "i8", (SEATS,)),
        ("is_square", "i8", (SEATS,)),
        # For a weight's seat, the seat of its square, or zero.
        ("square_seat", "i8", (SEATS,)),
        ("squares", "f4", (SEATS, LANES)),
        # The covariance times the latest example.
        ("direction", "f8", (SEATS,)),
        ("term_seats", "i8", (SEATS,)),
        ("term_values", "f8", (SEATS,)),
        ("size", "i8"),
        ("square_count", "i8"),
        # Leverage that the covariance has not yet taken in.
        ("owed", "f8"),
    ]
)

Seats = NDArray[np.int16]
"""For each feature: its seat if positive, else minus the times that it has been seen."""

_SIGHTINGS = 5
_BIAS_PRIOR = 4.0


def open_head(head: Record) -> None:
    head["size"] = 1
    head["covariance"][0, 0] = _BIAS_PRIOR


@inner
def find_direction(head: Record, seats: Seats, example: Example, size: int) -> float:
    """Set `direction` to Σx, and return xᵀΣx."""
    head.term_seats[0], head.term_values[0] = 0, 1.0
    terms = 1
    for at in range(size):
        seat, value = seats[example.rows[at]], example.values[at]
        if seat:
            head.term_seats[terms], head.term_values[terms] = seat, value
            terms += 1
            if head.square_seat[seat]:
                head.term_seats[terms], head.term_values[terms] = head.square_seat[seat], value * value
                terms += 1
    direction = head.direction
    for seat in range(head.size):
        direction[seat] = 0.0
    for term in range(terms):
        line, value = head.covariance[head.term_seats[term]], head.term_values[term]
        for seat in range(head.size):
            direction[seat] += value * line[seat]
    spread = 0.0
    for term in range(terms):
        spread += head.term_values[term] * direction[head.term_seats[term]]
    return max(spread, 0.0)


@inner
def move_head(head: Record, members: Record, cells: Floats32, step: Lanes) -> None:
    """Move each seated weight by `step` times its part of `direction`."""
    store(members.bias, load(members.bias) + step * head.direction[0])
    growth = splat(0.0)
    for seat in range(1, head.size):
        change = step * head.direction[seat]
        if head.is_square[seat]:
            store(head.squares, seat, load(head.squares, seat) + change)
        else:
            old = load(cells, head.rows[seat], WEIGHT)
            new = old + change
            store(cells, head.rows[seat], WEIGHT, new)
            growth += (new - old) * (new + old)
    accumulate(members.weight_square, growth)


@inner
def narrow(head: Record, members: Record, spread: float, curvature: float) -> None:
    """Take an example's curvature into the covariance.

    That costs seats², so examples of little leverage are sampled: one stands in for those before it.
    """
    head.owed += curvature * spread
    if head.owed < members.knobs[4] or spread == 0.0:
        return
    share = head.owed / (1.0 + head.owed) / spread
    head.owed = 0.0
    direction = head.direction
    for seat in range(head.size):
        line, factor = head.covariance[seat], share * direction[seat]
        for other in range(head.size):
            line[other] -= factor * direction[other]


def reseat(head: Record, members, cells, seats: Seats, rows, values, examples: int) -> None:
    K = members["knobs"]
    known = rows != UNSEEN
    rows, places, counts = np.unique(rows[known], return_inverse=True, return_counts=True)
    varied = np.bincount(places, values[known] != 1.0, len(rows)) > 0.5 * counts
    merit = counts * np.where(seats[rows] > 0, 2.0, 1.0)
    best = np.argsort(-merit, kind="stable")[: SEATS - 1]
    best = best[(merit[best] >= K[0] * examples) & (counts[best] >= min(0.5 * examples, K[29]))]
    numeric = best[varied[best]][:SQUARES]
    # A square keeps its seat, since its weight has no other home.
    squared = np.union1d(head["rows"][np.flatnonzero(head["is_square"])], rows[numeric][: SQUARES - head["square_count"]])
    others = rows[best][~np.isin(rows[best], squared)][: SEATS - 1 - 2 * len(squared)]
    wanted = np.append(squared, others)
    _keep(head, seats, np.isin(head["rows"], wanted))
    width = max(members["width"], 1.0)
    prior = K[1] / width ** K[2]
    fresh = wanted[seats[wanted] == 0]
    seats[fresh] = _add(head, fresh, prior / (1 + prior * cells[fresh, WEIGHT_CURVATURE, 0]))
    fresh = squared[head["square_seat"][seats[squared]] == 0]
    places = _add(head, fresh, K[3] / width)
    head["square_seat"][seats[fresh]], head["is_square"][places] = places, 1
    head["square_count"] = len(squared)


def _add(head, rows, variances):
    places = head["size"] + np.arange(len(rows))
    head["rows"][places], head["covariance"][places, places] = rows, variances
    head["size"] += len(rows)
    return places


def follow_eviction(head: Record, seats: Seats, moves: Ints) -> None:
    size = head["size"]
    head["rows"][1:size] = moves[head["rows"][1:size]]
    _keep(head, seats, head["rows"] != UNSEEN)


def _keep(head, seats, keep) -> None:
    """Give up the other seats, and close the ranks."""
    size = head["size"]
    kept = np.append(0, 1 + np.flatnonzero(keep[1:size]))
    if len(kept) == size:
        return
    renumbered = np.zeros(SEATS, np.int64)
    renumbered[kept] = np.arange(len(kept))
    rows = head["rows"][1:size]
    rows = rows[rows != UNSEEN]
    seats[rows] = renumbered[seats[rows]]
    head["square_seat"] = renumbered[head["square_seat"]]
    for name in ("rows", "is_square", "square_seat", "squares"):
        head[name][: len(kept)] = head[name][kept]
        head[name][len(kept) :] = 0
    remaining = head["covariance"][np.ix_(kept, kept)]
    head["covariance"] = 0
    head["covariance"][: len(kept), : len(kept)] = remaining
    head["size"], head["square_count"] = len(kept), head["is_square"].sum()
