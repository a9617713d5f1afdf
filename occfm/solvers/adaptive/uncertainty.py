"""How unsure the model is of a score, which is what a ranker explores by.

A weight with the prior variance τ that has met the curvature H has the variance τ / (1 + τH). The members'
priors differ, but a field's scale is learned so that their mix shrinks a rare feature's weight as much as
it should. So τ is the field's scale times the geometric mean of the members' priors, as the mix
weighs them.
"""

from typing import NamedTuple

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.rows import Rows
from occfm.features.scaling import LARGEST, scaled_value
from occfm.features.table import UNSEEN, Index, row_of
from occfm.kernels.arrays import Floats, Floats32, Ints, unsigned
from occfm.kernels.jit import kernel
from occfm.solvers.adaptive.field_priors import OF_WEIGHTS, field_id
from occfm.solvers.adaptive.hyperparameters import LINEAR
from occfm.solvers.adaptive.model import WEIGHT_CURVATURE, Model

_LEAST_SHARE = 1e-6
_CALIBRATION = 0.55
"""On generated streams, this brings τ to the true variance of the ids' effects."""


class FieldVariances(NamedTuple):
    """The prior variance of a weight in each field."""

    ids: Ints
    """(fields,): rising `field_id`s. The first is zero, and stands for every field that is not listed."""
    priors: Floats
    """(fields,): τ, in the members' unit."""
    unit: float


def field_variances(model: Model) -> FieldVariances:
    """The priors as they are now."""
    members, fields = model.members, model.fields
    shares = np.maximum(model.mix["weights"], _LEAST_SHARE)
    prior = _CALIBRATION * np.exp(shares @ np.log(members["weight_prior"]) / shares.sum()) / members["width"]
    order = np.argsort(fields["ids"][: fields["count"] + 1])
    priors = prior * fields["scales"][order, OF_WEIGHTS].astype(np.float64)
    return FieldVariances(fields["ids"][order], priors, float(model.target["unit"]) or 1.0)


def curvatures_of(model: Model) -> Floats32:
    """A view of each feature's H."""
    return model.weights[:, WEIGHT_CURVATURE, LINEAR]


def score_variances(fields: FieldVariances, index: Index, curvatures: Floats32, rows: Rows) -> Floats:
    """Σ x² τ / (1 + τH) over each row's features. `curvatures` has an H for each row of the table."""
    variances = np.zeros(rows.size)
    _add_variances(fields, index, curvatures, rows, variances)
    return variances * fields.unit**2


@kernel
def _add_variances(
    fields: FieldVariances, index: Index, curvatures: Floats32, rows: Rows, variances: Floats
) -> None:
    for row in range(len(variances)):
        for at in range(unsigned(rows.bounds[row]), unsigned(rows.bounds[row + 1])):
            key, raw = rows.keys[at], rows.values[at]
            if raw == 0.0:
                continue
            table_row = row_of(index, key)
            if key >= FIRST_CATEGORY:
                x = min(abs(raw), LARGEST)
            else:
                x = 1.0 if table_row == UNSEEN else scaled_value(index.scales[table_row], raw)
            prior = _prior_of(fields, field_id(key, rows.tags[at]))
            curvature = 0.0 if table_row == UNSEEN else curvatures[table_row]
            variances[row] += x * x * prior / (1.0 + prior * curvature)


@kernel(inline=True)
def _prior_of(fields: FieldVariances, wanted: int) -> float:
    low, high = 0, len(fields.ids)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if fields.ids[middle] <= wanted else (low, middle)
    return float(fields.priors[low if fields.ids[low] == wanted else 0])
