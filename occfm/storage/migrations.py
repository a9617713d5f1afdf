"""Brings the library's states from released formats to today's.

What a later format has added to a solver starts afresh, from the values that the solver itself gives it.
"""

import numpy as np

from occfm.storage.state import State

_ADAPTIVE_NAMES = {
    "head/square_seat": "dense/square_slot",
    "head/term_seats": "dense/term_slots",
    "table/columns/seats": "table/columns/dense_slots",
    "head": "dense",
    "watch": "drift",
}


def adaptive_from_format_1(state: State) -> State:
    """Format 1 has no bins, linear expert, blend or hedge, and published the mix as it was."""
    values = {_renamed(name): value for name, value in state.values.items()}
    schedule = values.get("schedule", {})
    values["schedule"] = {name.replace("seating", "assignment"): due for name, due in schedule.items()}
    values["schedule"]["next_edges"] = 0
    values["shard"] = {"heard": []} | values.get("shard", {})
    return State(values, {_renamed(name): array for name, array in state.arrays.items()})


def share_from_format_1(share: State) -> State:
    """Its sender had no bins."""
    binned, edges = np.zeros(0, np.uint64), np.zeros((0, 15), np.float32)
    return State(share.values, {**share.arrays, "binned": binned, "edges": edges})


def _renamed(name: str) -> str:
    part, slash, rest = name.partition("/")
    return _ADAPTIVE_NAMES.get(name) or _ADAPTIVE_NAMES.get(part, part) + slash + rest
