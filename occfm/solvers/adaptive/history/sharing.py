"""History between shards. Each keeps its own, and takes a peer's entry where the peer knows the key better.

An id whose events all go to one shard thus becomes known to all, and so to the model that is published.
For an id that every shard sees, each has a fair sample of its own.
"""

import numpy as np

from occfm.kernels.arrays import Keys
from occfm.solvers.adaptive.ensemble import Ensemble
from occfm.solvers.adaptive.history.entries import ENTRY, is_crowded, take_in, words_of

_STAMPS = ("seen_at", "labelled_at")


def entries_since(ensemble: Ensemble, since: int) -> Keys:
    """The entries that were seen or labelled from this clock on, as words, with ages in place of stamps."""
    clock = int(ensemble.model.history["clock"])
    now = np.uint32(clock % 2**32)
    entries = ensemble.model.entries.reshape(-1)
    least_age = np.minimum(now - entries["seen_at"], now - entries["labelled_at"])
    changed = entries[(entries["key"] != 0) & (least_age <= clock - since)]
    for stamp in _STAMPS:
        changed[stamp] = now - changed[stamp]
    return words_of(changed)


def merge_entries(ensemble: Ensemble, words: Keys, since: int) -> None:
    """Take in a peer's `entries_since`. They are dated before the clock `since`, so are not sent on."""
    history = ensemble.model.history
    clock = int(history["clock"])
    given = words.reshape(-1).view(ENTRY).copy()
    for stamp in _STAMPS:
        ages = np.maximum(given[stamp].astype(np.int64), clock - since + 1)
        given[stamp] = (clock - ages) % 2**32
    while is_crowded(ensemble.model.entries, max(history["filled"], len(given)), ensemble.table.limit):
        ensemble.resize_history(2 * len(ensemble.model.entries))
    take_in(ensemble.model.entries, given, clock)
    history["filled"] = np.count_nonzero(ensemble.model.entries["key"])
