"""What the final model is made of: its strongest fields, features and pairs by name, and its spectrum."""

from typing import NamedTuple

import numpy as np

from occfm.analysis.explain import field_effects, spectrum, strongest_features, strongest_pairs
from occfm.features.rows import Rows
from occfm.features.tags import field_and_value
from occfm.kernels.arrays import Floats
from occfm.solvers.learner import Learner
from occfm_worker.backtest.samples import LatestEvents

_TERMS_LISTED = 12
_EIGENVALUES = 32
_SAMPLED_VALUES = 50_000


class Term(NamedTuple):
    """A field, a feature or a pair of features, with what it adds to a score."""

    names: list[str]
    weight: float


class ModelStructure(NamedTuple):
    """What the report shows of a model. Each part is in order of size, the largest first."""

    eigenvalues: Floats
    fields: list[Term]
    features: list[Term]
    pairs: list[Term]


def structure_of(learner: Learner, latest: LatestEvents) -> ModelStructure:
    """Ranks only what occurs in the latest events, since most pairs never do, such as two users."""
    factors = learner.factors()
    rows = latest.rows()
    features = strongest_features(factors, _TERMS_LISTED, among=np.unique(rows.keys))
    pairs = strongest_pairs(factors, _TERMS_LISTED, rows)
    return ModelStructure(
        eigenvalues=spectrum(factors, _EIGENVALUES),
        fields=_strongest_fields(learner, latest, rows),
        features=[Term([latest.name(key)], weight) for key, weight in features if weight],
        pairs=[
            Term(sorted([latest.name(first), latest.name(second)]), weight)
            for first, second, weight in pairs
            if weight
        ],
    )


def _strongest_fields(learner: Learner, latest: LatestEvents, rows: Rows) -> list[Term]:
    stride = 1 + int(rows.bounds[-1] - rows.bounds[0]) // _SAMPLED_VALUES
    sample = rows.take(np.arange(0, rows.size, stride))
    terms = []
    for tag, effect in field_effects(learner, sample)[:_TERMS_LISTED]:
        key = int(sample.keys[np.argmax(sample.tags == tag)])
        field, _value = field_and_value(key, latest.name(key))
        terms.append(Term([field], effect))
    return terms
