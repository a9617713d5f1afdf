"""Early learning: the updates that learn from an event while it is still open.

A positive is learned at the end of the stage that it came in. Each event also draws a delay from the
positives' distribution, and is learned as a negative if it has no positive at that age. So both classes are
equally late, and come mixed as their events did. docs/design/algorithm.md has the argument.
"""

import numpy as np

from occfm.kernels.arrays import unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.open_events.table import (
    AS_POSITIVE,
    LABELLED,
    NOT_LEARNED,
    OPEN,
    STAGE_ENDS,
    STAGES,
    entry_of,
    label_of,
)
from occfm_worker.engine.join.rules.delays import note_positive
from occfm_worker.engine.join.rules.outages import kind_of
from occfm_worker.engine.join.rules.paths import flowing_until_ms
from occfm_worker.engine.join.rules.schedule import must_stop, schedule_update
from occfm_worker.engine.join.rules.state import IMPLICIT, JoinRules, JoinState

_DRAW_FACTOR = 0xD1342543DE82EF95
"""An odd factor, which decouples the draw of a delay from those that admit events and sample negatives."""


@kernel
def learn_early(join: JoinState, rules: JoinRules, until_ms: int) -> None:
    """Bring each open event, oldest first, to the end of the last stage that it has lived through."""
    table = join.table
    progress = join.progress
    until_ms = min(until_ms, flowing_until_ms(join))
    if not join.delays.is_known:
        join.delays.events_before_known = progress.events + 1

    serial = table.header.head
    tail = min(table.header.tail, progress.held_from)
    for stage in range(STAGES - 2, -1, -1):  # The last stage ends when the window closes.
        at = unsigned(stage)
        serial = max(serial, join.stage_heads[at])
        while serial < tail:
            entry = entry_of(table, serial)
            if entry.stages <= stage:
                if until_ms - entry.time_ms <= STAGE_ENDS[at] * join.delays.window_ms:
                    break
                if must_stop(join, rules):
                    join.stage_heads[at] = serial
                    return
                _end_stage(join, rules, serial, stage)
            serial += 1
        join.stage_heads[at] = serial


@kernel(inline=True)
def _end_stage(join: JoinState, rules: JoinRules, serial: int, stage: int) -> None:
    """Learn an event as a positive if one has come, or as a negative if its drawn delay has passed."""
    entry = entry_of(join.table, serial)
    held = label_of(join.table, entry)
    if pass_stages(join, rules, serial, stage + 1):
        schedule_update(join, serial, held.label, held.weight, 0.0)
        return
    arrived = join.delays.arrived[unsigned(stage)]
    is_due = entry.learned_as == NOT_LEARNED and _draw(entry.id_hash) < arrived
    if not is_due:
        return
    kind = kind_of(join, serial)
    if kind == LABELLED or (kind == OPEN and rules.mode == IMPLICIT):
        # A learner's odds count each positive by its label's weight, and the fraction still to come must not.
        unseen = (1.0 - arrived) / max(join.delays.mean_label_weight, 1e-6)
        weight = 1.0 if held.label > 0 else held.weight  # At this age, a later positive is not known yet.
        schedule_update(join, serial, 0.0, weight, unseen)


@kernel(inline=True)
def pass_stages(join: JoinState, rules: JoinRules, serial: int, stages: int) -> bool:
    """Count an entry in the delays up to so many stages. Returns whether it has a new positive in them."""
    delays = join.delays
    entry = entry_of(join.table, serial)
    passed_before = entry.stages
    entry.stages = stages
    if kind_of(join, serial) > LABELLED:
        return False
    for stage in range(passed_before, stages):
        delays.events[unsigned(stage)] += 1.0

    age_ms = min(int(STAGE_ENDS[unsigned(stages - 1)] * delays.window_ms), rules.window_ms)
    held = label_of(join.table, entry)
    if held.label <= 0 or held.delay_ms > age_ms or entry.learned_as == AS_POSITIVE:
        return False
    note_positive(delays, held.delay_ms, held.label * held.weight, entry.time_ms + age_ms, rules.window_ms)
    return True


@kernel(inline=True)
def _draw(id_hash: int) -> float:
    """The quantile of the delay that an event draws: uniform in [0, 1), and fixed by its id."""
    bits = np.uint64(id_hash) * np.uint64(_DRAW_FACTOR)
    return float((bits >> np.uint64(11)) * 2.0**-53)
