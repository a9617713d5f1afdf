"""Lets the join go on from what formats 1 and 2 stored: checkpoints, and the steps in a journal."""

from typing import Any

import numpy as np

from occfm.features.rows import rows_in
from occfm.kernels.arrays import Record
from occfm.storage.checked import array_in
from occfm.storage.state import State
from occfm_worker.engine.join.chunks import AMENDMENT, STORED_ENTRY, RecordArray
from occfm_worker.engine.join.open_events.payloads import Payloads, void_snapshots
from occfm_worker.engine.join.open_events.pending import Pending
from occfm_worker.engine.join.open_events.table import EARLY_LABEL
from occfm_worker.engine.join.rules.state import JoinRules
from occfm_worker.engine.records import Watermarks

_ENTRY_OF_FORMAT_1 = np.dtype(
    [
        ("id_hash", "i8"),
        ("time_ms", "i8"),
        ("number", "i8"),
        ("delay_ms", "i8"),
        ("label", "f8"),
        ("weight", "f8"),
        ("kind", "i1"),
    ]
)
_NO_SCORE = np.finfo(np.float64).max
"""Stands for NaN, which a state cannot hold."""
_ENTRIES_AT_ONCE = 1 << 15
_LABELS_REMEMBERED = 100
"""Labels were not counted, and the sums of their gaps stand for about so many."""


def rules_of_its_format(rules: JoinRules, watermarks: Watermarks) -> JoinRules:
    """The rules under which the step with these watermarks was first made.

    Before format 3, any label spoke for all partitions, and an explicit 0 was final. In format 1 the silence
    limit was `labels.idle`, and an event's first label stood in any mode.
    """
    if watermarks.before_format_3:
        rules = rules._replace(judges_paths=False, may_learn_corrections=False)
    if watermarks.fixed_idle:
        rules = rules._replace(usual_gaps_in_a_silence=0, positives_win=False)
    return rules


def progress_from_format_2(stored: dict[str, Any], everyone: Record) -> dict[str, Any]:
    """The join's progress as format 1 or 2 had it, less what this moves to the path of all labels."""
    progress = dict(stored)
    everyone["last_label_ms"] = progress.pop("last_label_ms")
    everyone["labels"] = _LABELS_REMEMBERED
    everyone["gap_sum_ms"] = progress.pop("gap_sum_ms", 0.0)
    everyone["gap_square_sum"] = progress.pop("gap_square_sum", 0.0)
    everyone["usual_gap_ms"] = everyone["gap_square_sum"] / max(everyone["gap_sum_ms"], 1.0)
    everyone["recent_gap_ms"] = everyone["usual_gap_ms"]
    progress["flow_ms"] = progress.pop("unlabelled_flow_ms")
    progress["watermark_ms"] = progress["closed_ms"]
    return progress


def fill_from_format_1(pending: Pending, state: State) -> None:
    """Fill an empty queue from one of format 1, which has plain columns, and no snapshots, tags or chunks."""
    scores = array_in(state, "scores", np.float64, (None, len(pending.snapshot_bytes) + 1))
    count = len(scores)
    entry_bytes = array_in(state, "entries", np.uint8, (count * _ENTRY_OF_FORMAT_1.itemsize,))
    all_entries = entry_bytes.view(_ENTRY_OF_FORMAT_1)
    features = rows_in(state, count)
    for first in range(0, count, _ENTRIES_AT_ONCE):
        chosen = np.arange(first, min(first + _ENTRIES_AT_ONCE, count))
        entries = all_entries[chosen]
        payloads = Payloads(
            number=entries["number"],
            weight=entries["weight"],
            scores=np.where(scores[chosen] == _NO_SCORE, np.nan, scores[chosen]),
            snapshots=void_snapshots(len(chosen), pending.snapshot_bytes),
            features=features.take(chosen),
            listing=np.zeros(len(chosen), np.int64),
        )
        pending.extend(_stored_entries(entries), _amendments(entries), payloads)


def _stored_entries(entries: RecordArray) -> RecordArray:
    stored = np.zeros(len(entries), STORED_ENTRY)
    for name in ("id_hash", "time_ms", "kind"):
        stored[name] = entries[name]
    return stored


def _amendments(entries: RecordArray) -> RecordArray:
    amendments = np.zeros(len(entries), AMENDMENT)
    for name in ("label", "delay_ms", "kind"):
        amendments[name] = entries[name]
    # An event's weight already includes that of its label.
    amendments["weight"] = np.where(entries["kind"] == EARLY_LABEL, entries["weight"], 1.0)
    return amendments
