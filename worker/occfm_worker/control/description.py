"""`occfm model show`: a model's size and spectrum, and its strongest features, fields and pairs by name."""

import math
from typing import Any

import numpy as np

from occfm.analysis.explain import condensed, spectrum, strongest_features, strongest_pairs
from occfm.features.signature import Signature
from occfm.features.tags import field_and_value, tag_of
from occfm.solvers.learner import Learner
from occfm.solvers.refit import known_keys
from occfm_worker.control.models import StoredModel, describe_manifest
from occfm_worker.engine.monitors.names import FeatureNames

_EIGENVALUES = 8
_MOST_FIELDS = 200
"""Each field costs one scoring of the sample."""


def describe_model(model: StoredModel, top: int) -> dict[str, Any]:
    """Describes a model, with the `top` strongest terms of each kind."""
    learner = model.learner()
    summary = learner.summary()._asdict()
    factors = condensed(learner, known_keys(learner))
    names = FeatureNames.restore(model.state.part("names"))
    return {
        **(describe_manifest(model.manifest) if model.manifest else {}),
        "task": learner.options.task,
        "solver": learner.options.solver,
        **{key: value if math.isfinite(value) else None for key, value in summary.items()},
        "eigenvalues": spectrum(factors, _EIGENVALUES).tolist(),
        "signature": Signature.restore(model.state.values.get("signature")).described(),
        "strongest": _strongest_terms(learner, names, top),
    }


def _strongest_terms(learner: Learner, names: FeatureNames, top: int) -> dict[str, list[dict[str, Any]]]:
    """Only features with a stored name are ranked, and only pairs that occur in the stored sample."""
    name_of = names.names
    named_keys = np.array(sorted(name_of), np.uint64)
    factors = learner.factors(named_keys)
    sample = names.sample.rows()
    named_rows = sample.without(~np.isin(sample.keys, named_keys))

    features = strongest_features(factors, top)
    fields = sorted(_field_effects(learner, names).items(), key=lambda item: -item[1])[:top]
    pairs = strongest_pairs(factors, top, named_rows)
    return {
        "features": [{"name": name_of[key], "weight": weight} for key, weight in features if weight],
        "fields": [{"name": field, "effect": effect} for field, effect in fields if effect],
        "pairs": [
            {"names": sorted([name_of[first], name_of[second]]), "weight": weight}
            for first, second, weight in pairs
        ],
    }


def _field_effects(learner: Learner, names: FeatureNames) -> dict[str, float]:
    """For each field, the standard deviation of the change in the sample's scores when it is left out.

    The mean of that change would say nothing, since the bias could have had it.
    """
    sample = names.sample.rows()
    scores = learner.predict(sample)
    if not len(scores):
        return {}
    fields = dict.fromkeys(field_and_value(key, name)[0] for key, name in names.names.items())
    effects = {}
    for field in list(fields)[:_MOST_FIELDS]:
        without_field = sample.without(sample.tags == tag_of(field))
        effects[field] = float(np.std(scores - learner.predict(without_field)))
    return effects
