"""Regression under squared loss."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from occfm.estimators.base import OnlineEstimator, target_column
from occfm.estimators.forecast import Forecast
from occfm.estimators.locking import exclusive
from occfm.estimators.river_bases import Regressor
from occfm.features.mapper import Record
from occfm.kernels.arrays import Floats


class OCCFMRegressor(RegressorMixin, OnlineEstimator, Regressor):  # type: ignore[misc]
    """An online convex factorization machine for regression (Lin, Zhang, Zhang et al., WWW 2018).

    X is an array, a sparse matrix, a data frame or a list of dictionaries. It needs no scaling, and in the
    last two, text needs no encoding.

    Parameters
    ----------
    solver : {"adaptive", "hedged", "ocg", "ogd", "ftrl", "fm", "linear"}
        `hedged` is the default with a regret bound, and `ocg` the published algorithm.
        The last four are baselines.
    radius : float or "auto"
        The bound on the nuclear norm of the model's matrix.
    rank, eta, block : optional
        The most factors, the learning rate and the examples for each step, for solvers that have them.
    max_features : int
        Past this many features, those unused for longest are evicted.
    max_pairs : int
        `ocg`, `ogd` and `ftrl` stop with an error past this many pairs of features.
    epochs : int
        The passes that `fit` makes.
    kinds : dict, optional
        The kinds of some fields by name, such as `{"zone": "category", "user_id": "number"}`. Any other
        field's kind is settled by its name and its first values.
    position : str, optional
        The field that holds the place in which an item was shown. It is learned from, and predictions hold
        it at the first place.

    Examples
    --------
    >>> model = OCCFMRegressor()
    >>> for _ in range(100):
    ...     model.learn_one({"user": "ann", "film": "Alien"}, 5)
    ...     model.learn_one({"user": "bob", "film": "Alien"}, 2)
    >>> round(model.predict_one({"user": "ann", "film": "Alien"}))
    5
    """

    _TASK = "regression"

    @exclusive
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Start afresh, and learn from the rows in an order that does not depend on the one given."""
        self._fit(X, _targets(y), sample_weight)
        return self

    @exclusive
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Go on learning from the rows, once each and in order."""
        self._partial_fit(X, _targets(y), sample_weight)
        return self

    @exclusive
    def predict(self, X: Any) -> Floats:
        """The estimate for each row."""
        return self._scores(X)

    @exclusive
    def learn_one(self, x: Record, y: float, w: float = 1.0) -> None:
        """Learn from one dictionary of features, with its target and its weight."""
        self._learn_one(x, y, w)

    @exclusive
    def predict_one(self, x: Record) -> float:
        """The estimate for one dictionary of features. It works before any learning."""
        return self._score_one(x)

    @exclusive
    def forecast_one(self, x: Record) -> Forecast:
        """Predict an event whose label will come later. Keep the result for `learn_from`."""
        return self._forecast_one(x)

    @exclusive
    def learn_from(self, forecast: Forecast, y: float, w: float = 1.0) -> None:
        """Learn a late label, and from how good the forecast was, what to trust when labels are this late."""
        self._learn_from(forecast, y, w)


def _targets(y: Any) -> Floats:
    return np.array(target_column(y), np.float64)
