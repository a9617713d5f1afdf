"""Warns when a loaded model is given other features than it learned from, which would go unnoticed."""

import sys
import warnings

from occfm.features.rows import Rows
from occfm.scoring.version import KnownKeys
from occfm.storage.state import State

_FEWEST, _MOST = 5, 1000
"""The features that it takes to judge, and those after which it stops looking."""
_ALMOST_NONE = 0.1


class MisfitWatch:
    """Compares the first features that a loaded estimator is given with those that it knows."""

    def __init__(self, model: State) -> None:
        self._known = KnownKeys(model)
        self._given = self._recognised = 0

    def is_done_after(self, rows: Rows) -> bool:
        """Look at these rows, and say whether it has warned or has seen enough."""
        given, recognised = self._known.count_in(rows.slice(0, _MOST))
        self._given += given
        self._recognised += recognised
        if self._given < _FEWEST or self._recognised > _ALMOST_NONE * self._given:
            return self._given >= _MOST
        _warn(
            f"the loaded model knows only {self._recognised} of the {self._given} features that it has "
            "been given. Check their names against its signature_"
        )
        return True


def _warn(message: str) -> None:
    """At the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
