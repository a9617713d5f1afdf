"""The `adaptive` solver: what it does between examples, and when."""

from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from occfm.features.example import captured_for, example_for, scaled_rows
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.dense_covariance import assign_slots
from occfm.solvers.adaptive.drift import DIVERGED, has_drifted
from occfm.solvers.adaptive.ensemble import Ensemble
from occfm.solvers.adaptive.linear_step import propose_atoms
from occfm.solvers.adaptive.mix import publish, start_mix
from occfm.solvers.adaptive.model import scratch_for
from occfm.solvers.adaptive.recipes import KEEPER, LINEAR
from occfm.solvers.adaptive.sharing import ShardRole, absorb_share, join, make_share
from occfm.solvers.adaptive.target import FIRST_LABELS, start_from, unit_is_stale
from occfm.solvers.adaptive.turns import FINISHED, NEEDS_ROOM, Work, take_turns
from occfm.solvers.checks import check_rows, check_turns
from occfm.solvers.learner import Factors, Options, Outcome, Summary, Turns
from occfm.storage.state import State

DEFAULT_RANK = 16

# Examples between linear steps: they grow slowly while the steps find atoms, and fast while they do not.
_FIRST_BLOCK, _LONGEST_BUSY_BLOCK, _LONGEST_IDLE_BLOCK = 64, 8192, 65536
_BUSY_GROWTH, _IDLE_GROWTH = 1.3, 4.0
_ASSIGNMENT_SAMPLE, _LONGEST_ASSIGNMENT = 2048, 32768


@dataclass
class Schedule:
    """In examples learned. Nothing goes by the clock, so a replay repeats every step."""

    block: float = _FIRST_BLOCK
    next_step: int = _FIRST_BLOCK
    next_assignment: int = 1
    restarts: int = 0


class Adaptive:
    """Conditional gradient with local refinement, for eight members whose weighted sum is one CCFM.

    Linear steps add rank-one atoms, and each example refines the entries that it touches. That refinement is
    not convex, so the regret bound of `ocg` does not cover this solver.
    """

    def __init__(self, options: Options, ensemble: Ensemble | None = None) -> None:
        self.options = options
        rank = DEFAULT_RANK if options.rank is None else options.rank
        self.ensemble = ensemble or Ensemble(options.task == "classification", rank, options.max_features)
        self.schedule = Schedule()
        self._role = ShardRole()
        mix = self.ensemble.model.mix
        mix["radius_is_fixed"] = options.radius != "auto"
        if options.radius != "auto":
            mix["radius"] = options.radius
        publish(self.ensemble.model)

    def run(self, rows: Rows, turns: Turns) -> Outcome:
        check_turns(self.options.task, rows, turns)
        return self._run(rows, turns, prescaled=False)

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        check_rows(rows)
        nothing = np.zeros(rows.size)
        return self._run(rows, Turns(np.arange(rows.size), nothing, nothing, nothing > 0), scaled).scores

    def scale(self, rows: Rows) -> Rows:
        return scaled_rows(self.ensemble.table.index, rows)

    def factors(self) -> Factors:
        return self.ensemble.factors()

    def summary(self) -> Summary:
        table, mix = self.ensemble.table, self.ensemble.model.mix
        rank = int(np.count_nonzero(self.ensemble.model.signs * mix["published"]))
        norm, radius = float(mix["norm"]), float(mix["radius"])
        return Summary(self.ensemble.examples, table.count, table.evictions, rank, norm, radius)

    def state(self) -> State:
        values, arrays, _ = self.ensemble.state()
        return State(values | {"schedule": asdict(self.schedule), "shard": asdict(self._role)}, arrays)

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        """A changed `radius` or `max_features` takes effect at once. The rank stays as it was saved."""
        learner = cls(options, Ensemble.restore(options.max_features, state))
        learner.schedule = Schedule(**state.values["schedule"])
        learner._role = ShardRole(**state.values["shard"])
        return learner

    def join_shards(self, shard: int, shards: int) -> None:
        """Become one of several models that merge. What this one has learned so far counts as common."""
        self._role = join(self.ensemble, shard, shards)

    def share(self) -> State:
        """What this shard has learned from its own examples since its last share."""
        return make_share(self.ensemble, self._role)

    def absorb(self, peer: int, share: State) -> None:
        """Merge a peer's share. Each peer's must come in order and at most once, but may come late."""
        absorb_share(self.ensemble, self._role, peer, share)
        publish(self.ensemble.model)

    def _run(self, rows: Rows, turns: Turns, prescaled: bool) -> Outcome:
        ensemble, example = self.ensemble, example_for(rows)
        scratch = scratch_for(ensemble.model, len(example.keys))
        captured = captured_for(rows, turns.row[turns.capture])
        work, turn = Work(rows, turns, prescaled, example, scratch, captured, np.empty(len(turns.row))), 0
        while True:
            turn, reason = take_turns(ensemble.model, ensemble.table.index, ensemble.window, work, turn)
            if reason == FINISHED:
                return Outcome(work.scores, captured.filled())
            if reason == NEEDS_ROOM:
                ensemble.make_room(example.seen())
            else:
                self._upkeep()

    def _upkeep(self) -> None:
        ensemble, schedule = self.ensemble, self.schedule
        model, window, examples = ensemble.model, ensemble.window, ensemble.examples
        regression = not model.target["logistic"]
        if regression and examples <= FIRST_LABELS:
            start_from(model.target, window.labels[:examples], window.weights[:examples].astype(np.float64))
        elif unit_is_stale(model.target):
            ensemble.renew_unit()
        if (diverged := model.drift["excess"] > DIVERGED).any():
            ensemble.reset_members(diverged)
            model.members["atom_prior"][diverged] *= 0.5
            model.drift["excess"][diverged] = 0
        if has_drifted(model.drift):
            self._restart()
        if examples >= schedule.next_assignment:
            sample = min(window.size, _ASSIGNMENT_SAMPLE)
            assign_slots(model, *window.latest(sample), sample)
            schedule.next_assignment = examples + min(2 * examples, _LONGEST_ASSIGNMENT)
        if examples >= schedule.next_step:
            self._take_linear_step()
        starting = regression and examples < FIRST_LABELS
        model.drift["due"] = 0 if starting else min(schedule.next_step, schedule.next_assignment)
        publish(model)

    def _restart(self) -> None:
        """The interactions have come to do harm: learn them anew, from the examples since they began to."""
        ensemble, model = self.ensemble, self.ensemble.model
        ensemble.drop_atoms(np.broadcast_to(np.arange(LANES) != KEEPER, model.signs.shape))
        ensemble.window.keep_latest(int(model.drift["harm_length"]))
        start_mix(model.mix)
        model.drift["harm"] = model.drift["lead"] = 0
        self.schedule.block, self.schedule.next_step = _FIRST_BLOCK, ensemble.examples
        self.schedule.restarts += 1

    def _take_linear_step(self) -> None:
        ensemble, schedule, model = self.ensemble, self.schedule, self.ensemble.model
        standing_in = self._role.stood_in_for()
        choosing = self._role.chosen_by(self._role.shard) | standing_in
        choosing[LINEAR] = False
        swapping = model.signs[:, choosing].all()
        proposals = []
        if model.signs[:, choosing].size:
            proposals = propose_atoms(model, ensemble.window, ensemble.table.keys, choosing)
        if proposals:
            ensemble.add_atoms(proposals, standing_in)
            self._role.mark_changed(ensemble.table, ensemble.window.size)
        if proposals and (swapping or not model.signs[:, choosing].all()):
            schedule.block = min(schedule.block * _BUSY_GROWTH, _LONGEST_BUSY_BLOCK)
        else:
            schedule.block = min(schedule.block * _IDLE_GROWTH, _LONGEST_IDLE_BLOCK)
        # A swap passes over every feature, which a large table must not pay for often.
        rest = ensemble.table.count if proposals and swapping else 0
        schedule.next_step = ensemble.examples + max(int(schedule.block), rest)
