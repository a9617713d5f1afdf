"""How each member learns.

The best gains differ a hundredfold between streams, so the members span them and the mix finds out which to
believe. These were picked greedily from a hundred candidates, for the loss of their mix on 22 streams.
"""

from typing import NamedTuple


class Recipe(NamedTuple):
    """With m the mean of ‖x‖² and H a curvature sum, a gain is p / (1 + pH)^(1 − boldness) + floor · p."""

    weight_prior: float
    """A weight's p is this over m."""
    atom_prior: float
    """An atom's p is this over m^(1 + thinning)."""
    thinning: float = 0.0
    weight_boldness: float = 0.0
    atom_boldness: float = 0.0
    floor: float = 0.0
    """Above zero, the member never stops learning, and so follows slow drift."""
    joint: float = 0.0
    """1 if the dense covariance steers the bias and the features in its slots, 0 if their own gains do."""


RECIPES = [
    Recipe(1.5, 0.0, joint=1),
    Recipe(0.15, 1.5, thinning=0.5, weight_boldness=0.4, atom_boldness=0.2, joint=1),
    Recipe(0.3, 0.4, thinning=0.5, atom_boldness=0.2, floor=0.01),
    Recipe(6.0, 9.0, joint=1),
    Recipe(0.15, 5.0, weight_boldness=0.4),
    Recipe(1.0, 1.0, thinning=1.0, weight_boldness=0.4, atom_boldness=0.2),
    Recipe(9.0, 0.5, atom_boldness=0.4, floor=0.015),
    Recipe(10.0, 0.2, weight_boldness=0.4, joint=1),
]

LINEAR = 0
"""The member that never has atoms. It is the yardstick for drift, and the fallback for a small radius."""

KEEPER = 2
"""The member that keeps its atoms at a restart, so that a false alarm does not lose every interaction."""
