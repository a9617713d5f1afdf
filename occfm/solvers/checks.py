"""Checks that a solver makes before it changes anything, so that a refused call leaves it untouched."""

import numpy as np

from occfm.features.rows import LARGEST, Rows
from occfm.solvers.learner import NO_RECEIPT, Receipts, Task, Turns


def check_rows(rows: Rows) -> None:
    values = rows.values[rows.bounds[0] : rows.bounds[-1]]
    finite = np.isfinite(values)
    if not finite.all():
        position = int(finite.argmin())
        row = np.searchsorted(rows.bounds, rows.bounds[0] + position, side="right") - 1
        raise ValueError(f"feature values must be finite, but row {row} holds {values[position]}")


def check_turns(task: Task, rows: Rows, turns: Turns) -> None:
    """Raise ValueError unless every turn can be taken."""
    if not len(turns.row) == len(turns.label) == len(turns.weight) == len(turns.capture):
        raise ValueError("there must be one label and one weight for each row")
    if len(turns.unseen) not in (0, len(turns.row)) or not (turns.unseen >= 0).all():
        raise ValueError("each turn must have an unseen share of at least 0, or none may")
    if len(turns.row) == 0:
        return
    if turns.row.min() < 0 or turns.row.max() >= rows.size:
        raise ValueError(f"a turn names a row outside the batch of {rows.size}")
    check_rows(rows)
    # Written so that NaN, which fails every comparison, is refused too.
    sound = (turns.weight >= 0) & (turns.weight <= LARGEST)
    if not sound.all():
        raise ValueError(f"a weight must be between 0 and {LARGEST:.2g}, not {turns.weight[sound.argmin()]}")
    low, high = (0.0, 1.0) if task == "classification" else (-LARGEST, LARGEST)
    sound = ((turns.label >= low) & (turns.label <= high)) | (turns.weight == 0)
    if not sound.all():
        label = turns.label[sound.argmin()]
        raise ValueError(f"a label for {task} must be between {low:.2g} and {high:.2g}, not {label}")


def check_receipts(turns: Turns, receipts: Receipts, receipt_bytes: int) -> None:
    table, of_turn, issues, _ = receipts
    if table.shape[1:] != (receipt_bytes,) or not table.flags.c_contiguous:
        raise ValueError("these receipts are from another solver")
    if not len(turns.row) == len(of_turn) == len(issues):
        raise ValueError("each turn must say which receipt is its own")
    if len(of_turn) and not NO_RECEIPT <= of_turn.min() <= of_turn.max() < len(table):
        raise ValueError(f"a turn names a receipt outside the table of {len(table)}")
