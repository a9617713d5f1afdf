"""A full covariance over the bias, the most frequent features and their squares, shared by the members.

It gives these terms Newton steps, which a curvature for each feature alone cannot when they are correlated.
"""

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import Example
from occfm.features.table import UNSEEN
from occfm.kernels.arrays import Bools, Floats, Floats32, Ints
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, Lanes, accumulate, load, splat, store
from occfm.solvers.adaptive.model import WEIGHT, WEIGHT_CURVATURE, Model, Record
from occfm.solvers.adaptive.recipes import LINEAR

SEATS = 128

HEAD = np.dtype(
    [
        # Seat 0 is the bias. Any other belongs to a feature's weight, or to its square's.
        ("covariance", "f8", (SEATS, SEATS)),
        ("rows", "i8", (SEATS,)),
        ("is_square", "i8", (SEATS,)),
        # For a weight's seat, the seat of its square, or zero.
        ("square_seat", "i8", (SEATS,)),
        # z, which is zero at other seats.
        ("squares", "f4", (SEATS, LANES)),
        # The latest example's terms, and the covariance times them.
        ("term_seats", "i8", (SEATS,)),
        ("term_values", "f8", (SEATS,)),
        ("direction", "f8", (SEATS,)),
        ("size", "i8"),
        ("square_count", "i8"),
        # Leverage that the covariance has not yet taken in.
        ("owed", "f8"),
    ]
)

BIAS_PRIOR = 4.0
# Like the members' priors, these are shared out over ‖x‖².
_INDICATOR_PRIOR, _NUMBER_PRIOR, _SQUARE_PRIOR = 1.5, 3.0, 0.1
_MOST_SQUARES = 32
_LEAST_FREQUENCY = 0.01
_LEAST_SIGHTINGS = 3
_LEVERAGE_PER_UPDATE = 0.1


def open_head(head: Record) -> None:
    head["size"] = 1
    head["covariance"][0, 0] = BIAS_PRIOR


@kernel(inline=True)
def find_direction(model: Model, example: Example, size: int) -> float:
    """Set `direction` to Σx, and return xᵀΣx."""
    head, terms = model.head, 0
    for at in range(size):
        seat, value = model.seats[example.rows[at]], example.values[at]
        head.term_seats[terms], head.term_values[terms] = seat, value
        terms += seat != 0
        if head.square_seat[seat]:
            head.term_seats[terms], head.term_values[terms] = head.square_seat[seat], value * value
            terms += 1
    direction = head.direction
    for seat in range(head.size):
        direction[seat] = head.covariance[0, seat]
    for term in range(terms):
        line, value = head.covariance[head.term_seats[term]], head.term_values[term]
        for seat in range(head.size):
            direction[seat] += value * line[seat]
    spread: float = direction[0]
    for term in range(terms):
        spread += head.term_values[term] * direction[head.term_seats[term]]
    return max(spread, 0.0)


@kernel(inline=True)
def move_head(model: Model, step: Lanes) -> None:
    """Move each seated weight by `step` times its part of `direction`."""
    head, members, cells = model.head, model.members, model.cells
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


@kernel(inline=True)
def narrow(head: Record, spread: float, curvature: float) -> None:
    """Take an example's curvature into the covariance.

    That costs seats², so examples are sampled by their leverage: one stands in for those since the last.
    """
    head.owed += curvature * spread
    if head.owed < _LEVERAGE_PER_UPDATE or spread == 0.0:
        return
    share = head.owed / (1.0 + head.owed) / spread
    head.owed = 0.0
    direction = head.direction
    for seat in range(head.size):
        line, factor = head.covariance[seat], share * direction[seat]
        for other in range(head.size):
            line[other] -= factor * direction[other]


def reseat(model: Model, entries: NDArray[np.int32], values: Floats32, examples: int) -> None:
    """Seat the features that are most frequent among the entries of some recent examples."""
    head, seats, width = model.head, model.seats, model.members["width"]
    known = entries != UNSEEN
    rows, counts = np.unique(entries[known], return_counts=True)
    frequent = counts >= 0.5 * _LEAST_FREQUENCY * examples
    rows, counts = rows[frequent], counts[frequent]
    varied = np.sort(entries[values != 1.0])
    numeric = np.searchsorted(varied, rows, "right") - np.searchsorted(varied, rows) > 0.5 * counts
    merit = counts * np.where(seats[rows] > 0, 2.0, 1.0)  # Leaving forfeits what the covariance knew.
    best = np.argsort(-merit, kind="stable")[: SEATS - 1]
    best = best[merit[best] >= max(_LEAST_FREQUENCY * examples, min(0.5 * examples, _LEAST_SIGHTINGS))]
    # A square keeps its seat, since its weight has no other home.
    squared = head["rows"][head["is_square"] == 1]
    newly = rows[best[numeric[best]]]
    squared = np.append(squared, newly[~np.isin(newly, squared)])[:_MOST_SQUARES]
    wanted = np.append(squared, rows[best][~np.isin(rows[best], squared)])[: SEATS - 1 - len(squared)]
    _keep(model, np.isin(head["rows"], wanted))

    fresh = wanted[seats[wanted] == 0]
    prior = np.where(np.isin(fresh, rows[numeric]), _NUMBER_PRIOR, _INDICATOR_PRIOR) / width
    seats[fresh] = _add(head, fresh, prior / (1 + prior * model.cells[fresh, WEIGHT_CURVATURE, LINEAR]))
    fresh = squared[head["square_seat"][seats[squared]] == 0]
    added = _add(head, fresh, np.full(len(fresh), _SQUARE_PRIOR / width))
    head["square_seat"][seats[fresh]], head["is_square"][added] = added, 1
    head["square_count"] = len(squared)


def unseat_evicted(model: Model, moves: Ints) -> None:
    rows = model.head["rows"][1 : model.head["size"]]
    rows[:] = moves[rows]
    _keep(model, model.head["rows"] != UNSEEN)


def _add(head: Record, rows: Ints, variances: Floats) -> Ints:
    places: Ints = head["size"] + np.arange(len(rows))
    head["rows"][places], head["covariance"][places, places] = rows, variances
    head["size"] += len(rows)
    return places


def _keep(model: Model, keep: Bools) -> None:
    """Give up the other seats, and close the ranks."""
    head, size = model.head, model.head["size"]
    kept = np.append(0, 1 + np.flatnonzero(keep[1:size]))
    if len(kept) == size:
        return
    renumbered = np.zeros(SEATS, np.int64)
    renumbered[kept] = np.arange(len(kept))
    rows = head["rows"][1:size]
    rows = rows[rows != UNSEEN]
    model.seats[rows] = renumbered[model.seats[rows]]
    head["square_seat"] = renumbered[head["square_seat"]]
    for name in ("rows", "is_square", "square_seat", "squares"):
        head[name][: len(kept)] = head[name][kept]
        head[name][len(kept) :] = 0
    remaining = head["covariance"][np.ix_(kept, kept)]
    head["covariance"] = 0
    head["covariance"][: len(kept), : len(kept)] = remaining
    head["size"], head["square_count"] = len(kept), head["is_square"].sum()
