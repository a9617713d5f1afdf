"""What the solver keeps, laid out for kernels.

A member is a CCFM, with a bias b, weights w, atoms u_j with signs s_j, and weights z for a few squares:

    f = b + wᵀx + ½ Σ_j s_j [(u_jᵀx)² − Σ_i u_ij² x_i²] + Σ_i z_i x_i²

Member k lives in lane k of every array. Its score is offset + unit · f_k.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats, Floats32, Ints, Keys, Record, aligned_zeros
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.blend import BLEND_SCRATCH
from occfm.solvers.adaptive.history.entries import Entries
from occfm.solvers.adaptive.history.signals import KEYS, Signals, new_signals
from occfm.solvers.adaptive.hyperparameters import Hyperparameters
from occfm.solvers.adaptive.snapshot import SNAPSHOT
from occfm.solvers.baselines.linear import LinearModel

WEIGHT, WEIGHT_CURVATURE = range(2)
"""The parts of a feature's weights: w_i, and the sum of the curvature that it has met."""

ATOM_CURVATURE, SELF, ATOMS = range(3)
"""The parts of a cell: the curvature sum of u_i, the feature's product with itself Σ_j s_j u_ij², and from
`ATOMS` on the entries u_ij. For a feature without a cell, u_i is zero."""

GAIN_PARTS = 5

MEMBERS = np.dtype(
    [
        *((name, "f4", (LANES,)) for name in Hyperparameters._fields),
        ("bias", "f4", (LANES,)),
        ("bias_curvature", "f4", (LANES,)),
        # Sums for the nuclear norm: ‖w‖², Σ_i (‖u_i‖² + |Σ_j s_j u_ij²|), and the linear expert's ‖w‖².
        ("weight_square", "f8", (LANES,)),
        ("atom_mass", "f8", (LANES,)),
        ("linear_square", "f8"),
        # The mean of ‖x‖², which is at least 1, and what bins add to it.
        ("width", "f8"),
        ("bin_width", "f8"),
        # No member has an atom with this index or a higher one.
        ("rank", "i8"),
        # The cells in use, and how many of them, from the first, may still hold atoms that are retiring.
        ("cell_count", "i8"),
        ("cells_to_sweep", "i8"),
    ]
)


class Model(NamedTuple):
    """Everything that the solver has learned.

    The layout of each record is the constant of the same name, such as `MIX` in `mix.py`. An array with an
    axis of features has a row for each row of the feature table.
    """

    members: Record
    dense: Record
    mix: Record
    target: Record
    weighting: Record
    drift: Record
    bins: Record
    units: Record
    blend: Record
    forms: Record
    fields: Record
    history: Record
    history_fit: Record
    entries: Entries
    """The table of history."""
    hedge: Floats
    """(4, experts), as `solvers/hedge.py` lays it out."""
    linear: LinearModel
    """The linear expert."""
    weights: Floats32
    """(features, 2, lanes)."""
    learned_under: Floats32
    """(features, 2): the scales of the feature's field at its last step. They are zero before its first."""
    cell_of: NDArray[np.int32]
    """(features,): the feature's cell plus one, or minus the times that it was learned from without one."""
    cells: Floats32
    """(cells, 2 + rank, lanes)."""
    owners: NDArray[np.int32]
    """(cells,): the row of the cell's feature."""
    dense_slots: NDArray[np.uint8]
    """(features,): the feature's slot in the dense covariance, or zero."""
    bin_slots: NDArray[np.uint8]
    """(features,): the feature's slot in `bins` plus one, or zero."""
    signs: Floats32
    """(rank, lanes): ±1, or 0 where a member has no atom."""
    live_signs: Floats32
    """The same, but 0 for an atom that is retiring: it learns no more, and is being swept from the cells."""


class Scratch(NamedTuple):
    """What the passes over one example hand to each other. `width` is the most features in an example."""

    scores: Floats32
    """(lanes,): each member's f."""
    sums: Floats32
    """(rank, lanes): u_jᵀx."""
    cells: Ints
    """(width,): the cells of those features that have one."""
    values: Floats32
    """(width,): the values of the same features."""
    fields: Ints
    """(width,): the number of each feature's field."""
    gains: Floats32
    """(width, `GAIN_PARTS`, lanes): what `members.py` works out for each feature before it moves any."""
    norms: Floats32
    """(lanes,): each member's nuclear norm."""
    snapshot: Record
    """The prediction snapshot of an example whose label comes at once."""
    blend: Record
    signals: Signals
    upcoming_rows: Ints
    """(width,): the table's rows for an example that is still to come, whose cells are to be prefetched."""
    upcoming_keys: Keys
    """The keys in the history of the next operation."""


def scratch_for(model: Model, width: int, learns: bool = True) -> Scratch:
    """Scratch space for examples of up to `width` features. It is smaller if they are only scored."""
    first_gain = 2 + len(model.signs)
    gain_count = GAIN_PARTS * width if learns else 0
    lanes = aligned_zeros((first_gain + gain_count, LANES), np.float32)
    return Scratch(
        scores=lanes[0],
        norms=lanes[1],
        sums=lanes[2:first_gain],
        gains=lanes[first_gain:].reshape(-1, GAIN_PARTS, LANES),
        cells=np.empty(width, np.int64),
        values=np.empty(width, np.float32),
        snapshot=np.zeros(1, SNAPSHOT)[0],
        blend=np.empty(1, BLEND_SCRATCH)[0],
        fields=np.empty(width, np.int64),
        signals=new_signals(),
        upcoming_rows=np.empty(width, np.int64),
        upcoming_keys=np.empty(KEYS, np.uint64),
    )
