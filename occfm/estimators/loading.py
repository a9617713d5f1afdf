"""Model files, as estimators."""

from occfm.estimators.classifier import OCCFMClassifier
from occfm.estimators.regressor import OCCFMRegressor
from occfm.solvers.saving import options_of
from occfm.storage.model_file import FilePath, read_state


def load(path: FilePath) -> OCCFMRegressor | OCCFMClassifier:
    """Open a model file from an estimator's `save`, a backtest or a worker, to predict or to go on learning.

    Raises ValueError if the file is damaged, is not a model, or comes from a later release.
    """
    state = read_state(path)
    if options_of(state).task == "regression":
        return OCCFMRegressor._from_state(state)
    return OCCFMClassifier._from_state(state)
