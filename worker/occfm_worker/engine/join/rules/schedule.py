"""What the rules decide in a step: which events are scored and learned, in what order, and how many."""

from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bools, Ints, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.open_events.table import (
    AS_NEGATIVE,
    AS_POSITIVE,
    NOT_LEARNED,
    SETTLED,
    drop_label,
    entry_of,
    label_of,
)
from occfm_worker.engine.join.rules.state import JoinRules, JoinState

UPDATE = np.dtype(
    [
        # The event.
        ("serial", "i8"),
        ("id_hash", "i8"),
        ("time_ms", "i8"),
        # Its label, which together with the label's weight makes the outcome.
        ("delay_ms", "i8"),
        ("label", "f8"),
        ("label_weight", "f8"),
        # The weight to learn with, and `Operations.unseen`.
        ("weight", "f8"),
        ("unseen", "f8"),
        # What the event had been learned as before.
        ("learned_as", "i1"),
        # Whether the event's outcome becomes known here. Only early learning makes other updates.
        ("is_final", "?"),
    ],
    align=True,
)
"""An operation that learns from a waiting event. Both weights are yet to be multiplied by the event's own."""

_CLOSINGS_IN_AN_UPDATE = 20
"""So many windows close without an update in about the time that one update takes."""


class Schedule(NamedTuple):
    """The rules' decisions for a whole step, from which `plan.py` makes the learners' operations."""

    serials: Ints
    """Shape (events,): each event's entry, or `NOT_KEPT` or `DUPLICATE`."""
    gets_snapshot: Bools
    """Shape (events,): whether the learners may keep a prediction snapshot of the event."""
    operations: Ints
    """In order: i to score event i, or the count of events plus j for `updates[j]`."""
    updates: RecordArray
    """Of the dtype `UPDATE`."""


@kernel(inline=True)
def schedule_scoring(join: JoinState, event: int) -> None:
    """Score the step's event at this position next."""
    _add_operation(join, event)


@kernel(inline=True)
def schedule_update(join: JoinState, serial: int, label: float, weight: float, unseen: float) -> None:
    """Learn from a waiting event next. The update is final if the entry has been settled."""
    entry = entry_of(join.table, serial)
    held = label_of(join.table, entry)
    update = join.updates[unsigned(join.cursor.updates)]
    update.serial = serial
    update.id_hash = entry.id_hash
    update.time_ms = entry.time_ms
    update.delay_ms = held.delay_ms
    update.label = label
    update.label_weight = held.weight
    update.weight = weight
    update.unseen = unseen
    update.learned_as = entry.learned_as
    update.is_final = entry.kind == SETTLED
    entry.learned_as = AS_POSITIVE if label > 0 else AS_NEGATIVE
    _add_operation(join, len(join.serials) + join.cursor.updates)
    join.cursor.updates += 1


@kernel(inline=True)
def settle(join: JoinState, serial: int) -> None:
    """An event's outcome is known. Its final update has no weight if early learning has done the work."""
    entry = entry_of(join.table, serial)
    held = label_of(join.table, entry)
    entry.kind = SETTLED
    join.progress.open_events -= 1
    is_unlearned = entry.learned_as == NOT_LEARNED or (entry.learned_as == AS_NEGATIVE and held.label > 0)
    weight = held.weight if is_unlearned else 0.0
    schedule_update(join, serial, held.label, weight, 0.0)
    drop_label(join.table, entry)


@kernel(inline=True)
def is_full(join: JoinState) -> bool:
    """Whether the array of updates must grow before the rules can go on."""
    return bool(join.cursor.updates == len(join.updates))


@kernel(inline=True)
def must_stop(join: JoinState, rules: JoinRules) -> bool:
    """Whether closing windows and early learning must stop, for want of room or at `max_updates`."""
    work = join.cursor.closed // _CLOSINGS_IN_AN_UPDATE
    if rules.awaits_positives:
        work += join.cursor.updates
    return bool(is_full(join) or work >= rules.max_updates)


@kernel(inline=True)
def _add_operation(join: JoinState, operation: int) -> None:
    join.operations[unsigned(join.cursor.operations)] = operation
    join.cursor.operations += 1
