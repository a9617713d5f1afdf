"""The work that is done in Python between examples, and when it is due.

Everything is scheduled by the count of examples learned and never by the clock, so a replay repeats it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.bins import choose_binned, renew_edges
from occfm.solvers.adaptive.dense_covariance import assign_slots
from occfm.solvers.adaptive.drift import DIVERGED, has_drifted
from occfm.solvers.adaptive.ensemble import Ensemble
from occfm.solvers.adaptive.history.choice import FEWEST_EXAMPLES, choose_tracked
from occfm.solvers.adaptive.hyperparameters import KEEPS_ATOMS, LINEAR
from occfm.solvers.adaptive.linear_step import propose_atoms
from occfm.solvers.adaptive.merging import ShardRole
from occfm.solvers.adaptive.mix import start_mix
from occfm.solvers.adaptive.target import FIRST_LABELS, start_from, unit_is_stale
from occfm.storage.checked import count_in, require
from occfm.storage.state import State

# The examples between linear steps grow slowly while the steps find atoms, and fast while they do not.
_FIRST_BLOCK = 64
_BUSY_GROWTH = 1.3
_LONGEST_BUSY_BLOCK = 8192
_IDLE_GROWTH = 4.0
_LONGEST_IDLE_BLOCK = 65536
_BETWEEN_SWEEPS = 2048

_ASSIGNMENT_SAMPLE = 2048
_MOST_BETWEEN_ASSIGNMENTS = 32768
_FEWEST_BETWEEN_EDGES = 32
_MOST_BETWEEN_EDGES = 4096
_SMALLEST_TABLE_FOR_BINS = 2000
"""Bins take up to 640 rows, and would crowd the user's features out of a smaller table."""


@dataclass
class Schedule:
    """The counts of examples at which each task is next due. The fields' names are stored keys."""

    block: float = _FIRST_BLOCK
    """The examples between linear steps."""
    next_step: int = _FIRST_BLOCK
    next_assignment: int = 1
    restarts: int = 0
    """How often the atoms have been dropped for drift."""
    next_edges: int = 0

    @classmethod
    def restore(cls, state: State) -> Self:
        """Raises `CorruptFile` if the state is unsound."""
        block = state.values.get("block")
        require(isinstance(block, int | float) and block >= 1, f"the block is {block!r}")
        return cls(
            block=state.values["block"],
            next_step=count_in(state, "next_step"),
            next_assignment=count_in(state, "next_assignment"),
            restarts=count_in(state, "restarts"),
            next_edges=count_in(state, "next_edges"),
        )


def maintain(ensemble: Ensemble, schedule: Schedule, role: ShardRole) -> None:
    """Do every task that is due, and tell the compiled loop when to stop for the next."""
    model = ensemble.model
    examples = ensemble.examples
    _follow_labels(ensemble)
    _reset_diverged_members(ensemble)
    if has_drifted(model.drift):
        restart(ensemble, schedule)
    if examples >= schedule.next_assignment:
        _assign_slots_and_bins(ensemble)
        if examples >= FEWEST_EXAMPLES and not ensemble.is_shuffled:
            choose_tracked(model.history, model.history_fit, model.fields, int(model.blend["clock"]))
        schedule.next_assignment = examples + min(2 * examples, _MOST_BETWEEN_ASSIGNMENTS)
    if model.bins["in_use"] and examples >= schedule.next_edges:
        renew_edges(model.bins)
        schedule.next_edges = examples + min(max(examples // 4, _FEWEST_BETWEEN_EDGES), _MOST_BETWEEN_EDGES)
    if examples >= schedule.next_step:
        if ensemble.retiring.any():
            ensemble.sweep()
        if not ensemble.retiring.any():
            _take_linear_step(ensemble, schedule, role)
    if ensemble.retiring.any():
        schedule.next_step = examples + _BETWEEN_SWEEPS
    model.drift["due"] = _next_due(ensemble, schedule)


def restart(ensemble: Ensemble, schedule: Schedule) -> None:
    """Drop interactions that have come to do harm, and learn anew from the examples since they began to."""
    model = ensemble.model
    members = np.arange(LANES) != KEEPS_ATOMS
    ensemble.drop_atoms(np.broadcast_to(members, model.signs.shape))
    ensemble.window.keep_latest(int(model.drift["harm_length"]))
    start_mix(model.mix)
    model.drift["harm"] = model.drift["lead"] = 0
    schedule.block = _FIRST_BLOCK
    schedule.next_step = ensemble.examples
    schedule.restarts += 1


def _next_due(ensemble: Ensemble, schedule: Schedule) -> int:
    model = ensemble.model
    if not model.target["logistic"] and ensemble.examples < FIRST_LABELS:
        return 0  # `_follow_labels` has work after each of a regression's first labels.
    due = min(schedule.next_step, schedule.next_assignment)
    return min(due, schedule.next_edges) if model.bins["in_use"] else due


def _follow_labels(ensemble: Ensemble) -> None:
    """Keep a regression's offset and unit near the labels' mean and spread."""
    target, window = ensemble.model.target, ensemble.window
    examples = ensemble.examples
    if not target["logistic"] and examples <= FIRST_LABELS:
        start_from(target, window.labels[:examples], window.weights[:examples].astype(np.float64))
    elif unit_is_stale(target):
        ensemble.renew_unit()


def _reset_diverged_members(ensemble: Ensemble) -> None:
    """They start again, with half the learning rate for atoms."""
    model = ensemble.model
    diverged = model.drift["excess"] > DIVERGED
    if diverged.any():
        ensemble.reset_members(diverged)
        model.members["atom_prior"][diverged] *= 0.5
        model.drift["excess"][diverged] = 0


def _assign_slots_and_bins(ensemble: Ensemble) -> None:
    """Choose, among the recently frequent features, those for the dense covariance and those to bin."""
    model, window, table = ensemble.model, ensemble.window, ensemble.table
    frequent = window.frequent(min(window.size, _ASSIGNMENT_SAMPLE), table.keys)
    assign_slots(model, frequent)
    ensemble.note_edited(model.dense["rows"][1 : model.dense["size"]])
    if table.limit >= _SMALLEST_TABLE_FOR_BINS:
        choose_binned(model.bins, table, frequent)


def _take_linear_step(ensemble: Ensemble, schedule: Schedule, role: ShardRole) -> None:
    """Look for new atoms for the members that this shard chooses for, and schedule the next search."""
    model = ensemble.model
    standing_in = role.stood_in_for()
    choosing = role.chosen_by(role.shard) | standing_in
    choosing[LINEAR] = False
    was_full = model.signs[:, choosing].all()
    proposals = []
    if model.signs[:, choosing].size:
        proposals = propose_atoms(model, ensemble.window, ensemble.table.keys, choosing)
    if proposals:
        ensemble.add_atoms(proposals, standing_in)
        role.mark_changed(ensemble.table, ensemble.window.size)

    has_just_filled = not was_full and model.signs[:, choosing].all()
    if proposals and not has_just_filled:
        schedule.block = min(schedule.block * _BUSY_GROWTH, _LONGEST_BUSY_BLOCK)
    else:
        schedule.block = min(schedule.block * _IDLE_GROWTH, _LONGEST_IDLE_BLOCK)
    interval = int(schedule.block)
    if proposals and was_full:
        # A swap passes over every cell, which a large model must not pay for often.
        interval = max(interval, ensemble.cell_count)
    schedule.next_step = ensemble.examples + interval
