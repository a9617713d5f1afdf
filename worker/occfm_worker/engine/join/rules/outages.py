"""Keeps events from being learned if their labels may have been lost in an outage.

An event with no positive is a negative, so an outage would turn positives into negatives. The events that it
may have affected are therefore *censored*: they expire unlearned. Marking each of them would stop the shard
for long, so the outage is recorded once, and `kind_of` applies it when asked.
"""

from occfm.kernels.arrays import Ints, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.open_events.table import CENSORED, LABELLED, entry_of
from occfm_worker.engine.join.rules.state import JoinState

STOP_SERIAL, AFTER_MS, BEFORE_MS = range(3)
"""An outage's columns. It censors the open events before a serial number whose times lie between two."""
OUTAGE_COLUMNS = 3


@kernel(inline=True)
def record_outage(join: JoinState, after_ms: int, before_ms: int) -> None:
    """Censor the open events whose times lie between these two."""
    outage = join.outages[join.cursor.outages]
    outage[STOP_SERIAL] = join.table.header.tail
    outage[AFTER_MS] = after_ms
    outage[BEFORE_MS] = before_ms
    join.cursor.outages += 1
    join.progress.censored_ms = max(join.progress.censored_ms, before_ms)


@kernel(inline=True)
def kind_of(join: JoinState, serial: int) -> int:
    """An entry's kind, with the recorded outages applied."""
    entry = entry_of(join.table, serial)
    if entry.kind <= LABELLED:
        for newest_first in range(join.cursor.outages - 1, -1, -1):
            outage = join.outages[unsigned(newest_first)]
            if serial >= outage[STOP_SERIAL]:
                break
            if outage[AFTER_MS] < entry.time_ms < outage[BEFORE_MS]:
                return CENSORED
    return int(entry.kind)


def censor(amendments: RecordArray, times_ms: Ints, outages: Ints) -> None:
    """Apply outages to the amendments of entries that move to another join, which will not know of them."""
    for stop_serial, after_ms, before_ms in outages:
        was_open = (amendments["kind"] <= LABELLED) & (amendments["serial"] < stop_serial)
        overlaps = (after_ms < times_ms) & (times_ms < before_ms)
        amendments["kind"][was_open & overlaps] = CENSORED
