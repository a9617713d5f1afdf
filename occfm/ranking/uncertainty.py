"""How unsure a model is of the order of some candidates."""

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Floats
from occfm.kernels.jit import kernel

_SHARE_OF_THE_SPREAD = 0.5


def deviations_of(model: object, candidates: Rows, scores: Floats) -> Floats:
    """The standard deviation of each candidate's score, in the unit of `scores`.

    Features that all candidates have, such as the user, move all scores alike, so they do not count.
    A model without a method `variances` is taken to be equally unsure of all, by a share of how far their
    scores lie apart. That does not fade.
    """
    if not len(scores):
        return np.zeros(0)
    variances = getattr(model, "variances", None)
    if variances is None:
        return np.full(len(scores), _SHARE_OF_THE_SPREAD * scores.std())
    deviations: Floats = np.sqrt(variances(candidates.without(_common_to_all(candidates))))
    return deviations


@kernel(allocates=True)
def _common_to_all(rows: Rows) -> Bools:
    """Which features every row has, with the same value. There must be a row."""
    is_common = np.zeros(len(rows.keys), np.bool_)
    found = np.empty(len(rows.bounds) - 1, np.int64)
    for feature in range(rows.bounds[0], rows.bounds[1]):
        row = 0
        while row < len(found):
            found[row] = _find(rows, row, feature)
            if found[row] < 0:
                break
            row += 1
        if row == len(found):
            for at in found:
                is_common[at] = True
    return is_common


@kernel(inline=True)
def _find(rows: Rows, row: int, feature: int) -> int:
    """Where a row has the same key and value as this feature of the first row, or -1."""
    start = rows.bounds[row]
    width = rows.bounds[row + 1] - start
    # Rows mostly have their fields in one order, so the search begins where the first row has it.
    for step in range(width):
        at = start + (feature - rows.bounds[0] + step) % width
        if rows.keys[at] == rows.keys[feature] and rows.values[at] == rows.values[feature]:
            return int(at)
    return -1
