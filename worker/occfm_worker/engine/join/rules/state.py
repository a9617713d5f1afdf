"""The types that the rules work on: their settings, the records that they take, and all that they change."""

from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints, Record
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.open_events.table import Table

EXPLICIT, IMPLICIT, INLINE = range(3)
"""The values of `labels.mode`."""

NEAR_THE_CAP = 0.8
"""The fraction of `max_pending` from which records are shed."""

NOT_KEPT, DUPLICATE = -1, -2
"""In place of the serial number of an event that got no entry: it was not shown, late or shed, or its id had
one."""

PROGRESS = np.dtype(
    [
        ("events", "i8"),
        ("open_events", "i8"),
        ("clock_ms", "i8"),  # The latest merge time.
        ("watermark_ms", "i8"),  # How far the reader has allowed windows to close.
        ("closed_ms", "i8"),  # How far they have closed.
        ("censored_ms", "i8"),  # The latest outage censors events up to this time.
        ("last_event_ms", "i8"),
        ("flow_ms", "i8"),  # For how long events have flowed: a clock that stops when they pause.
        ("offered", "f8"),  # How many records have asked for an entry in about the last window.
        ("positives", "f8"),  # Fading counts of positive labels, and of those that followed a 0.
        ("corrections", "f8"),
        ("learns_corrections", "i8"),
        ("has_history", "i8"),  # Whether a step has told what the topics' history shows.
        ("held_from", "i8"),  # The first entry whose list may have more items to score, or `FOREVER`.
        ("rest_of_list", "i8"),  # That of the last event.
    ]
)
"""How far the stream has got. Checkpoints store these under their names."""

CURSOR = np.dtype(
    [
        # The next event and the next label to take.
        ("event", "i8"),
        ("label", "i8"),
        # How many windows the step has closed.
        ("closed", "i8"),
        # How many paths are not dormant, and the row of the one among those whose last label is oldest.
        ("live_paths", "i8"),
        ("slowest_path", "i8"),
        # How much of the `JoinState`'s array of the same name is filled.
        ("outages", "i8"),
        ("changes", "i8"),
        ("operations", "i8"),
        ("updates", "i8"),
    ]
)
"""How far one step has got."""


class JoinRules(NamedTuple):
    """The settings and limits in force. They change within a step if the labels call for it."""

    mode: int
    window_ms: int
    window_is_auto: bool
    idle_ms: int
    max_pending: int
    max_updates: int
    awaits_positives: bool
    """Whether an event's outcome is known only when its window closes, since a positive may yet come."""
    may_learn_corrections: bool
    """Whether `progress.learns_corrections` decides that."""
    learns_early: bool
    judges_paths: bool
    """Whether windows wait for each partition of labels. Otherwise any label speaks for all."""
    usual_gaps_in_a_silence: int
    """Labels are silent after so many of their usual gaps, if that is longer than `idle_ms`."""
    positives_win: bool
    """Whether a positive label replaces a negative one of the same event. Otherwise the first stands."""


class Arrivals(NamedTuple):
    """A step's events, or its labels, in merge order. Each array has the shape (records,)."""

    id_hash: Ints
    time_ms: Ints
    merge_ms: Ints
    label: Floats
    weight: Floats
    path: Ints
    """For labels: the row of each one's partition in `JoinState.paths`."""
    is_shown: Bools
    """For events, as is the next. Each is empty if the source does not say."""
    rest_of_list: Ints


class JoinState(NamedTuple):
    """All that the rules change: the join's lasting state, and then their decisions in this step."""

    table: Table
    progress: Record
    """Of the dtype `PROGRESS`."""
    counts: Ints
    """One for each member of `statistics.JoinOutcome`."""
    delays: Record
    """Of the dtype `delays.DELAYS`."""
    window: Record
    """Of the dtype `window.WINDOW`."""
    closed_ids: RecordArray
    """Shape `window.SAMPLE_SHAPE`, of the dtype `window.CLOSED_ID`."""
    paths: RecordArray
    """Of the dtype `paths.PATH`: all labels together, and then each partition that has had one."""
    stage_heads: Ints
    """Shape (`STAGES`,): for each stage, a serial number before which all entries have passed it."""
    outages: Ints
    """Shape (room, 3), with the columns of `outages.py`."""

    cursor: Record
    """Of the dtype `CURSOR`."""
    serials: Ints
    """Shape (events,): each event's entry, or `NOT_KEPT` or `DUPLICATE`."""
    gets_snapshot: Bools
    """Shape (events,): whether the learners may keep a prediction snapshot of the event."""
    changes: Ints
    """The serial numbers of the entries that a record has changed."""
    operations: Ints
    """As `schedule.Schedule.operations`."""
    updates: RecordArray
    """Of the dtype `schedule.UPDATE`."""
