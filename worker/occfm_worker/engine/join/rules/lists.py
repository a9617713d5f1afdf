"""Holds back the labels of a list until all its items have been scored.

A ranker scores a whole list before anything is clicked. A model that had learned one item's label would know
something of the others': if the first was not clicked, one of the rest probably was.
"""

from occfm.kernels.jit import kernel
from occfm_worker.engine.join.open_events.table import LABELLED, entry_of
from occfm_worker.engine.join.rules.outages import kind_of
from occfm_worker.engine.join.rules.schedule import is_full, settle
from occfm_worker.engine.join.rules.state import JoinRules, JoinState
from occfm_worker.engine.records import FOREVER, LIST_ENDS, LIST_GOES_ON
from occfm_worker.engine.statistics import JoinOutcome

LONGEST_LIST_MS = 1000
LONGEST_LIST = 1000
"""Where nothing shows a list's end, an item is held for this long, or until so many entries follow it."""


@kernel(inline=True)
def hold_next_entry(join: JoinState, rest_of_list: int) -> None:
    """Note that an item of a list has been scored, before it gets its entry."""
    join.progress.held_from = min(join.progress.held_from, join.table.header.tail)
    join.progress.rest_of_list = rest_of_list


@kernel
def release_lists(join: JoinState, rules: JoinRules, now_ms: int) -> None:
    """Let go of the entries whose lists are over, and learn those whose labels have waited for that."""
    progress = join.progress
    tail = join.table.header.tail
    while progress.held_from < tail:
        serial = progress.held_from
        if is_full(join) or not _is_over(join, serial, now_ms):
            return
        if not rules.awaits_positives and kind_of(join, serial) == LABELLED:
            join.counts[JoinOutcome.MATCHED.value] += 1
            settle(join, serial)
        progress.held_from += 1
    progress.held_from = FOREVER


@kernel(inline=True)
def _is_over(join: JoinState, serial: int, now_ms: int) -> bool:
    if join.progress.rest_of_list == LIST_ENDS:
        return True
    if join.progress.rest_of_list == LIST_GOES_ON:
        return False
    age_ms = now_ms - entry_of(join.table, serial).time_ms
    return bool(age_ms > LONGEST_LIST_MS or join.table.header.tail - serial > LONGEST_LIST)
