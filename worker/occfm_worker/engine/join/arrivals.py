"""A step's records as the join's rules take them, with a hash in place of each id."""

import numpy as np

from occfm.features.keys import hash_bytes
from occfm.kernels.arrays import Bytes, Ints
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.rules.state import Arrivals
from occfm_worker.engine.merge import Merged
from occfm_worker.engine.records import Blobs, Records


def arrivals_of(merged: Merged, label_paths: Ints) -> tuple[Arrivals, Arrivals]:
    """The step's events and its labels. `label_paths` has each label's row in `LabelPaths`."""
    events, event_merge_ms, labels, label_merge_ms, _ = merged
    no_numbers = label_paths[:0]
    no_flags = np.empty(0, bool)
    of_events = (id_hashes(events), events.time_ms, event_merge_ms, events.label, events.weight)
    of_labels = (id_hashes(labels), labels.time_ms, label_merge_ms, labels.value, labels.weight)
    is_shown = no_flags if events.position is None else events.is_shown
    rest_of_list = no_numbers if events.rest_of_list is None else events.rest_of_list
    return (
        Arrivals(*of_events, no_numbers, is_shown, rest_of_list),
        Arrivals(*of_labels, label_paths, no_flags, no_numbers),
    )


def id_hashes(records: Records) -> Ints:
    """The 64-bit hash of each record's id, which is all that the join keeps of an id."""
    return hashes_of(records.ids)


def hashes_of(texts: Blobs) -> Ints:
    """The 64-bit hash of each text."""
    hashes = np.empty(len(texts.bounds) - 1, np.int64)
    _hash_ids(texts.bounds, texts.data, hashes)
    return hashes


@kernel
def _hash_ids(bounds: Ints, data: Bytes, hashes: Ints) -> None:
    for item in range(len(hashes)):
        hashes[item] = np.int64(hash_bytes(np.uint64(0), data, bounds[item], bounds[item + 1]))
