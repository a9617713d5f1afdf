"""History in a published model. A snapshot has its table's entries, and a delta those that have changed."""

from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Record
from occfm.solvers.adaptive.history.entries import WORDS, Entries, checked_buckets, new_entries, words_of
from occfm.solvers.adaptive.history.signals import HISTORY, check_history, start_history
from occfm.solvers.adaptive.model import Model
from occfm.storage.checked import array_in, count_in, require_within, value_in
from occfm.storage.records import fill_record, new_record, record_state
from occfm.storage.state import State


class PublishedHistory(NamedTuple):
    """What a version needs to make an event's history feature, and that feature's weight."""

    record: Record
    entries: Entries
    weight: float


def no_history() -> PublishedHistory:
    """What a snapshot builds on, and all that a model of format 1 or 2 has."""
    record = new_record(HISTORY)
    start_history(record)
    return PublishedHistory(record, new_entries(), 0.0)


def history_changes(model: Model, before: Entries) -> State:
    """What turns a follower's table, which is `before`, into the model's. One of another size is replaced."""
    words = words_of(model.entries)
    if len(before) == len(model.entries):
        # An entry's four comparisons, read as one number.
        is_changed = (words != words_of(before)).view(np.uint32).reshape(-1)
    else:
        is_changed = words[:, 0]
    places = np.flatnonzero(is_changed)
    arrays = record_state(model.history).arrays
    arrays.update(places=places.astype(np.int32), words=words[places])
    return State({"size": len(words), "weight": float(model.forms["of_history"])}, arrays)


def history_after(before: PublishedHistory, changes: State) -> PublishedHistory:
    """The inverse of `history_changes`, which leaves `before` as it is. Raises `CorruptFile` if unsound."""
    record = new_record(HISTORY)
    fill_record(record, changes)
    check_history(record)
    size = count_in(changes, "size")
    places = array_in(changes, "places", np.int32, (None,))
    require_within("places", places, 0, size)

    entries = before.entries
    if len(places) or entries.size != size:
        entries = new_entries(checked_buckets(size))
        if before.entries.size == size:
            words_of(entries)[:] = words_of(before.entries)
        words_of(entries)[places] = array_in(changes, "words", np.uint64, (len(places), WORDS))
    return PublishedHistory(record, entries, value_in(changes, "weight", float))
