"""The columns that a team would give a tree model: each id's counts, and its recent rates of labels."""

import itertools

import numba
import numpy as np

from benchmarks.late_labels import late_order
from occfm.features.keys import CATEGORY
from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Floats, Floats32, Ints

FIELDS, PAIRED = 6, 4
LABELS_REMEMBERED = (2.0, 10.0, np.inf)
EVENTS_REMEMBERED = 1000.0
STREAM_LABELS_REMEMBERED = (10.0, 100.0, 1000.0, 10_000.0)


def history_columns(rows: Rows, labels: Floats, due: Ints) -> Floats32:
    """Six columns for each id field and pair of them, and four running means of all labels."""
    fields = _id_fields(rows)[:FIELDS]
    pairs = [
        np.unique(first * rows.size + second, return_inverse=True)[1]
        for first, second in itertools.combinations(fields[:PAIRED], 2)
    ]
    order = late_order(due)
    columns = [_of_ids(ids, labels, *order, LABELS_REMEMBERED) for ids in fields + pairs]
    of_stream = _of_ids(np.zeros(rows.size, np.int64), labels, *order, STREAM_LABELS_REMEMBERED)
    return np.hstack([*columns, of_stream[:, 3:]])


def _id_fields(rows: Rows) -> list[Ints]:
    """Each categorical field's values as numbers from 1, or 0 where absent. The most varied come first."""
    events = np.repeat(np.arange(rows.size), np.diff(rows.bounds))
    is_category = rows.keys >> np.uint64(62) == CATEGORY
    fields = []
    for tag in np.unique(rows.tags[is_category]):
        chosen = is_category & (rows.tags == tag)
        ids = np.zeros(rows.size, np.int64)
        ids[events[chosen]] = 1 + np.unique(rows.keys[chosen], return_inverse=True)[1]
        fields.append(ids)
    return sorted(fields, key=lambda ids: -ids.max())


@numba.njit
def _of_ids(ids: Ints, labels: Floats, events: Ints, learns: Bools, memories: tuple[float, ...]) -> Floats32:
    """An id's count, the events since it was seen, its mean label lately, and that over each memory."""
    columns = np.full((len(ids), 3 + len(memories)), np.nan, np.float32)
    seen, seen_at, labelled_at = np.zeros((3, ids.max() + 1))
    sums, counts = np.zeros((2, ids.max() + 1, 1 + len(memories)))
    now = 0
    for event, is_label in zip(events, learns):  # noqa: B905 (numba has no `strict`)
        own = ids[event]
        if is_label:
            for mean in range(1 + len(memories)):
                idle = now - labelled_at[own]
                kept = 1 - 1 / memories[mean - 1] if mean else np.exp(-idle / EVENTS_REMEMBERED)
                sums[own, mean] = kept * sums[own, mean] + labels[event]
                counts[own, mean] = kept * counts[own, mean] + 1
            labelled_at[own] = now
            continue
        now += 1
        columns[event, 0] = seen[own]
        if seen[own]:
            columns[event, 1] = now - seen_at[own]
        if counts[own, 0]:
            columns[event, 2:] = sums[own] / counts[own]
        seen[own] += 1
        seen_at[own] = now
    return columns
