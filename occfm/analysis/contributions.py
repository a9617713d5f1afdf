"""An explanation by name, as `occfm model explain --json` and the route `:explain` give it."""

from collections.abc import Mapping
from typing import Any

from occfm.analysis.explain import Explainable, explain, named
from occfm.features.rows import Rows


def contributions(model: Explainable, row: Rows, names: Mapping[int, str]) -> dict[str, Any]:
    """One example's `score`, its `bias`, and the `contributions` of its features and pairs, largest first."""
    explanation = named(explain(model, row), names)
    terms = [([name], amount) for name, amount in explanation.features]
    terms += [([first, second], amount) for first, second, amount in explanation.pairs]
    terms.sort(key=lambda term: -abs(term[1]))
    return {
        "score": explanation.score,
        "bias": explanation.bias,
        "contributions": [{"features": features, "contribution": amount} for features, amount in terms],
    }
