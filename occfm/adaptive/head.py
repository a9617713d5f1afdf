"""A full covariance over the bias, the first frequent features and their squares, shared by all members.

It gives these terms Newton steps, which a curvature for each feature alone cannot when they are correlated.
"""

import numpy as np
from numpy.typing import NDArray

from occfm.adaptive.lanes import LANES, Lanes, accumulate, load, splat, store
from occfm.adaptive.model import WEIGHT, Record, inner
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
def _new_seat(head: Record, row: int, prior: float) -> int:
    seat: int = head.size
    head.size += 1
    head.rows[seat] = row
    head.covariance[seat, seat] = prior
    return seat


@inner
def find_direction(head: Record, members: Record, seats: Seats, example: Example, size: int) -> float:
    """Seat the features that have earned it, set `direction` to Σx, and return xᵀΣx."""
    head.term_seats[0], head.term_values[0] = 0, 1.0
    terms = 1
    for at in range(size):
        row, value = example.rows[at], example.values[at]
        if seats[row] <= 0 and head.size < SEATS:
            seats[row] -= 1
            if seats[row] <= -members.knobs[0]:
                seats[row] = _new_seat(head, row, members.knobs[1] / members.width**members.knobs[2])
        seat = seats[row]
        if seat <= 0:
            continue
        head.term_seats[terms], head.term_values[terms] = seat, value
        terms += 1
        if value != 1.0 and head.square_seat[seat] == 0 and head.size < SEATS and head.square_count < SQUARES:
            head.square_seat[seat] = _new_seat(head, row, members.knobs[3] / members.width)
            head.is_square[head.square_seat[seat]] = 1
            head.square_count += 1
        if head.square_seat[seat] != 0:
            head.term_seats[terms], head.term_values[terms] = head.square_seat[seat], value * value
            terms += 1
    direction = head.direction
    for seat in range(SEATS):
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


def follow_eviction(head: Record, seats: Seats, moves: Ints) -> None:
    """Give up the seats of evicted features, and close the ranks."""
    size = head["size"]
    rows = np.append(0, moves[head["rows"][1:size]])
    kept = np.flatnonzero(rows != UNSEEN)
    renumbered = np.zeros(SEATS, np.int64)
    renumbered[kept] = np.arange(len(kept))
    head["rows"][:size] = rows
    head["square_seat"] = renumbered[head["square_seat"]]
    for name in ("rows", "is_square", "square_seat", "squares"):
        head[name][: len(kept)] = head[name][kept]
        head[name][len(kept) :] = 0
    head["covariance"] = np.pad(head["covariance"][np.ix_(kept, kept)], (0, SEATS - len(kept)))
    head["size"], head["square_count"] = len(kept), head["is_square"].sum()
    weights = 1 + np.flatnonzero(head["is_square"][1 : len(kept)] == 0)
    seats[head["rows"][weights]] = weights
