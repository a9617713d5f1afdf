"""The newest payloads, which stay in memory until they are sealed into a chunk."""

import numpy as np

from occfm.features.rows import take_spans
from occfm.kernels.arrays import Ints
from occfm_worker.engine.join.open_events.buffers import ArrayQueue
from occfm_worker.engine.join.open_events.payloads import (
    MISSING,
    feature_counts,
)


class UnsealedPayloads:
    """The packed payloads that are in no chunk yet, oldest first."""

    def __init__(self) -> None:
        self.features = 0
        self._words = ArrayQueue()
        self._serials = ArrayQueue()
        self._starts = ArrayQueue()
        """They count the dropped words too, and so never need an update."""
        self._dropped_words = 0

    def __len__(self) -> int:
        return len(self._serials)

    @property
    def words(self) -> Ints:
        return self._words.items

    def append(self, words: Ints, bounds: Ints) -> None:
        starts = bounds[:-1]
        self._serials.append(words[starts])
        self._starts.append(starts + self._dropped_words + len(self._words))
        self._words.append(words)
        self.features += int(feature_counts(words, starts).sum())

    def starts_of(self, serials: Ints) -> Ints:
        """Where the payload of each serial number starts in `words`, or `MISSING`."""
        return find_starts(serials, self._serials.items, self._starts.items, self._dropped_words)

    def take(self, starts: Ints) -> Ints:
        """The words of the payloads with these starts."""
        bounds = np.append(self._starts.items - self._dropped_words, len(self._words))
        taken: Ints = take_spans(bounds, self.words, np.searchsorted(bounds, starts))[1]
        return taken

    def drop_before(self, serial: int) -> None:
        count = int(np.searchsorted(self._serials.items, serial))
        if not count:
            return
        starts = self._starts.items[: count + 1] - self._dropped_words
        length = int(starts[count]) if count < len(self) else len(self._words)
        self.features -= int(feature_counts(self.words, starts[:count]).sum())
        self._dropped_words += length
        self._words.drop(length)
        self._serials.drop(count)
        self._starts.drop(count)


def find_starts(wanted: Ints, serials: Ints, starts: Ints, origin: int = 0) -> Ints:
    """Look the wanted serial numbers up among rising ones. Returns starts from `origin`, or `MISSING`."""
    if not len(serials):
        return np.full(len(wanted), MISSING)
    nearest = np.minimum(np.searchsorted(serials, wanted), len(serials) - 1)
    return np.where(serials[nearest] == wanted, starts[nearest] - origin, MISSING)
