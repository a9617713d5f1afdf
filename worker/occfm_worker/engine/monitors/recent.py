"""The features of the latest few events."""

from collections import deque

import numpy as np

from occfm.features.rows import Rows, concat_rows, rows_of

_FEATURES_FOR_EACH_EVENT = 16


class RecentEvents:
    """Keeps the last `most` events, or fewer if they are wide. Where steps are cut makes no difference."""

    def __init__(self, most: int) -> None:
        self._most_events = most
        self._most_features = most * _FEATURES_FOR_EACH_EVENT
        self.replace(rows_of([]))

    def replace(self, features: Rows) -> None:
        """Keep these rows in place of all that are held."""
        self._batches = deque([features])
        self._events = features.size
        self._features = len(features.tags)

    def add(self, features: Rows) -> None:
        """Keep these rows without a copy. They must fill their arrays, and must not change afterwards."""
        if features.size:
            self._batches.append(features)
            self._events += features.size
            self._features += len(features.tags)
        while len(self._batches) > 1:
            oldest = self._batches[0]
            later_events = self._events - oldest.size
            later_features = self._features - len(oldest.tags)
            if later_events < self._most_events and later_features <= self._most_features:
                return  # Some of the oldest batch is still needed.
            self._batches.popleft()
            self._events = later_events
            self._features = later_features

    def rows(self) -> Rows:
        """A copy of the events, oldest first."""
        held = concat_rows(list(self._batches))
        bounds = held.bounds
        first_that_fits = int(np.searchsorted(bounds, bounds[-1] - self._most_features))
        first = max(first_that_fits, held.size - self._most_events)
        return held.take(np.arange(first, held.size))
