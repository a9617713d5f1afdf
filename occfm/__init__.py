"""The Online Compact Convexified Factorization Machine.

These five names are the public interface. They are imported on first use, so that the worker and a scorer do
not wait for scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from occfm.estimators.classifier import OCCFMClassifier
    from occfm.estimators.loading import load
    from occfm.estimators.regressor import OCCFMRegressor
    from occfm.scoring.scorer import Scorer
    from occfm.scoring.value import ValueScorer

__all__ = ["OCCFMClassifier", "OCCFMRegressor", "Scorer", "ValueScorer", "load"]

_MODULES = {
    "OCCFMClassifier": "estimators.classifier",
    "OCCFMRegressor": "estimators.regressor",
    "Scorer": "scoring.scorer",
    "ValueScorer": "scoring.value",
    "load": "estimators.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'occfm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"occfm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
