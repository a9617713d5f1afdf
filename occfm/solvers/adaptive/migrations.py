"""Brings the default solver's states and model deltas from released formats to today's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.ensemble import Ensemble
from occfm.solvers.adaptive.history.entries import WORDS
from occfm.solvers.adaptive.hyperparameters import LINEAR
from occfm.solvers.adaptive.model import WEIGHT, WEIGHT_CURVATURE
from occfm.solvers.adaptive.snapshot import HISTORY_BYTES, SNAPSHOT
from occfm.solvers.adaptive.target import NEVER
from occfm.solvers.adaptive.weighting import NEAR_ONE
from occfm.solvers.baselines.linear import CURVATURE, VALUE
from occfm.solvers.targets import new_targets
from occfm.storage.checked import array_in, require, require_within
from occfm.storage.state import State

SNAPSHOT_BYTES_IN_FORMAT_2 = (64, 96)
"""Of `adaptive` and of `hedged`."""

_RENAMED_IN_FORMAT_2 = {
    "head/square_seat": "dense/square_slot",
    "head/term_seats": "dense/term_slots",
    "table/columns/seats": "table/columns/dense_slots",
    "head": "dense",
    "watch": "drift",
}
_ADDED_IN_FORMAT_2 = ("bins/", "blend/", "forms/", "experts/", "members/bin", "members/linear_square")
_ADDED_IN_FORMAT_3 = (
    "weighting/",
    "units/",
    "target/tilt",
    "forms/has_floor",
    "forms/of_history",
    "fields/",
    "history/",
    "history_fit/",
    "entries/",
)
"""The beginnings of the names of arrays that can start as a new model's do."""

_LABELS_BEFORE_A_FLOOR = 1000
"""Format 2 does not say whether a label was ever negative, so this many more must show that none is."""

_WEIGHT_PARTS_IN_A_FORMAT_1_DELTA = [0, 1, 2, 6]


def upgraded_model(state: State, logistic: bool) -> State:
    """The solver's state in today's format. Raises `CorruptFile` if an older one is unsound."""
    version = state.version
    if version == 1:
        # Format 1 has no bins, linear expert, blend or hedge, and published the mix as it was.
        state = _with_format_2_names(state)
        state = _with_weights_apart_from_cells(state)
        state = _with_new_parts(state, logistic)
        state = _with_linear_expert(state, logistic)
    if version <= 2:
        state = _with_parts_of_format_3(state, logistic)
    return state


def upgraded_delta(delta: State) -> State:
    """A peer's model delta in today's format. Raises `CorruptFile` if an older one is unsound."""
    if delta.version >= 3:
        return delta
    no_history = {"history": np.zeros((0, WORDS), np.uint64)}
    if delta.version == 2:
        return State(delta.values, delta.arrays | no_history)
    # Its sender had no bins, and a cell for every feature, with the weight's parts among the atoms'.
    whole = array_in(delta, "cells", np.float32, (None, None, None))
    require(whole.shape[1] >= 7, f"the model delta's cells have the shape {whole.shape}")
    changed: dict[str, NDArray[Any]] = {
        "binned": np.zeros(0, np.uint64),
        "edges": np.zeros((0, 15), np.float32),
        "has_cell": np.ones(len(whole), np.uint8),
        "weights": whole[:, _WEIGHT_PARTS_IN_A_FORMAT_1_DELTA],
        "cells": np.delete(whole, _WEIGHT_PARTS_IN_A_FORMAT_1_DELTA, axis=1),
    }
    return State(delta.values, delta.arrays | changed | no_history)


def upgraded_snapshot_bytes(size: int) -> int:
    """The size that a prediction snapshot of any format has today."""
    return size + HISTORY_BYTES if size in SNAPSHOT_BYTES_IN_FORMAT_2 else size


def upgraded_snapshots(snapshots: Bytes) -> Bytes:
    """Prediction snapshots of format 2, of `adaptive` or `hedged`, with room for a history that is empty."""
    room = np.zeros((len(snapshots), HISTORY_BYTES), np.uint8)
    end = SNAPSHOT.itemsize - HISTORY_BYTES
    return np.hstack([snapshots[:, :end], room, snapshots[:, end:]])


def _with_format_2_names(state: State) -> State:
    values = {_renamed(name): value for name, value in state.values.items()}
    schedule = values.get("schedule", {})
    values["schedule"] = {name.replace("seating", "assignment"): due for name, due in schedule.items()}
    return State(values, {_renamed(name): array for name, array in state.arrays.items()})


def _renamed(name: str) -> str:
    if name in _RENAMED_IN_FORMAT_2:
        return _RENAMED_IN_FORMAT_2[name]
    part, slash, rest = name.partition("/")
    return _RENAMED_IN_FORMAT_2.get(part, part) + slash + rest


def _with_weights_apart_from_cells(state: State) -> State:
    """In format 1 every feature had a cell, with its weights as the first two parts."""
    arrays = dict(state.arrays)
    count = len(array_in(state, "table/columns/cells", np.float32, (None, None, None)))
    for old, weights, cells in (("cells", "weights", "own"), ("base", "base", "base")):
        whole = arrays.pop(f"table/columns/{old}", None)
        if whole is not None:
            require(whole.ndim == 3, f"the array {old!r} has the shape {whole.shape}")
            arrays[f"table/columns/{weights}"] = whole[:, :2]
            arrays[f"cells/{cells}"] = whole[:, 2:]
    arrays["table/columns/cell_of"] = np.arange(1, count + 1, dtype=np.int32)
    arrays["members/cell_count"] = np.array([count])
    arrays["members/cells_to_sweep"] = np.array([0])
    return State(state.values, arrays)


def _as_in_a_new_model(beginnings: tuple[str, ...], logistic: bool) -> dict[str, NDArray[Any]]:
    fresh = Ensemble(logistic, rank=0, max_features=1).state().arrays
    return {name: array for name, array in fresh.items() if name.startswith(beginnings)}


def _with_new_parts(state: State, logistic: bool) -> State:
    """Add what format 1 lacks, with the values that leave every score as it was."""
    added = _as_in_a_new_model(_ADDED_IN_FORMAT_2, logistic)
    features = len(array_in(state, "table/keys", np.uint64, (None,)))
    added["table/columns/bin_slots"] = np.zeros(features, np.uint8)
    added["members/bias_prior"] = np.full(LANES, 0.1, np.float32)
    added["members/own_level"] = np.zeros(LANES, np.float32)
    added["atoms/live_signs"] = array_in(state, "atoms/signs", np.float32, (None, None))
    added["forms/radius"] = array_in(state, "mix/radius", np.float64, (1,))
    values = state.values | {
        "schedule": state.values["schedule"] | {"next_edges": 0},
        "shard": {"heard": []} | state.values.get("shard", {}),
    }
    return State(values, state.arrays | added)


def _with_linear_expert(state: State, logistic: bool) -> State:
    """Start it from the linear member, so that the blend never leans on an expert that knows nothing."""

    def number(name: str) -> np.float64:
        return np.float64(array_in(state, name, np.float64, (1,))[0])

    def of_linear_member(name: str) -> np.float32:
        return np.float32(array_in(state, name, np.float32, (LANES,))[LINEAR])

    unit = number("target/unit")
    noise = 1.0 if logistic else number("target/noise")
    member = array_in(state, "table/columns/weights", np.float32, (None, 2, LANES))[:, :, LINEAR]
    weights = np.empty((len(member), 2))
    weights[:, VALUE] = unit * member[:, WEIGHT]
    weights[:, CURVATURE] = noise * member[:, WEIGHT_CURVATURE]
    bias = number("target/offset") + unit * of_linear_member("members/bias")
    bias_curvature = noise * of_linear_member("members/bias_curvature")
    added: dict[str, NDArray[Any]] = {
        "table/columns/linear": weights,
        "experts/bias": np.array([bias, bias_curvature, number("members/width")], np.float64),
        "members/linear_square": np.array([np.square(weights[:, VALUE]).sum()]),
    }
    if array_in(state, "target/count", np.int64, (1,))[0]:
        added["experts/targets"] = new_targets(6 * unit, number("target/mean"))
    return State(state.values, state.arrays | added)


def _with_parts_of_format_3(state: State, logistic: bool) -> State:
    """Add what format 2 lacks, with the values that leave every score as it was."""
    added = _as_in_a_new_model(_ADDED_IN_FORMAT_3, logistic)
    labels = array_in(state, "window/labels", np.float64, (None,))
    weights = array_in(state, "window/weights", np.float32, labels.shape)
    require((weights > 0).all(), "an example in the window has no weight")
    count = array_in(state, "target/count", np.int64, (1,))
    require_within("count", count, 0, NEVER)
    added["target/floor_from"] = np.where((labels < 0).any(), NEVER, count + _LABELS_BEFORE_A_FLOOR)

    is_positive = logistic & (labels > 0.5)
    classes = [part for part in (weights[is_positive], weights[~is_positive]) if len(part)]
    lighter = min((float(np.log(part).mean()) for part in classes), default=0.0)
    added["weighting/level"][:] = lighter if lighter > NEAR_ONE else 0.0

    features = len(array_in(state, "table/keys", np.uint64, (None,)))
    added["table/columns/learned_under"] = np.zeros((features, 2), np.float32)
    shard = state.part("shard").values | {"history_shared_at": 0}
    return State(state.values | {"shard": shard}, state.arrays | added)
