"""The `adaptive` solver."""

import math
from typing import Self

import numpy as np

from occfm.adaptive import head as heads
from occfm.adaptive.lanes import LANES
from occfm.adaptive.linear_step import CANDIDATES, find_candidates, set_atoms
from occfm.adaptive.members import rescale_rows
from occfm.adaptive.mix import MIX, open_mix, publish
from occfm.adaptive.model import (
    ATOM_CURVATURE,
    ATOMS,
    MEMBERS,
    WEIGHT,
    Scratch,
    fields_of,
    fill_record,
    new_record,
)
from occfm.adaptive.target import FIRST_LABELS, TARGET, start_from
from occfm.adaptive.turns import FINISHED, NEEDS_ROOM, Model, take_turns
from occfm.adaptive.watch import DIVERGED, WATCH
from occfm.adaptive.window import new_window
from occfm.arrays import Floats
from occfm.checks import check_turns
from occfm.example import captured_for, example_for, scaled_rows
from occfm.learner import Factors, Options, Outcome, Summary, Turns
from occfm.rows import Rows
from occfm.state import State, nest
from occfm.table import FeatureTable

RECIPES = dict(
    weight_prior=[1.5, 1, 0.4, 8, 20, 6, 2, 4],
    atom_prior=[0, 0.1, 0.4, 1.5, 6, 1.5, 0.5, 3],
    atom_thinning=[0, 1, 0, 0, 0, 0, 0.5, 0.5],
    weight_boldness=[0, 0, 0, 0, 0, 0.4, 0.4, 0],
    atom_boldness=[0, 0, 0, 0, 0, 0.4, 0.4, 0],
    pace=[0, 2, 2, 2, 2, 2, 2, 2],
    seed=[0.5] * 8,
    memory=[1, 1, 1, 1, 1, 1, 1, 1],
    joint=[1, 1, 0, 0, 0, 0, 1, 1],
    apart=[0, 0, 1, 1, 1, 1, 0.1, 0],
    bias_prior=[0, 0, 4, 4, 4, 4, 0.1, 0],
)
KNOBS = np.zeros(48)
KNOBS[:35] = [0.01, 1.5, 1, 0.2, 0.05, 0.6, 0.02, 0.02, 1e-7, 5, 6, 1, 0.5, 0.5, 0.1, 1e-3, 0.01, 1, 60, 200, 0.02,
  64, 1.3, 65536, 0.2, 0.3, 0.5, 1, 4, 3, 262144, 16, 2, 1e9, 10]
KNOBS[[5, 6, 7, 8, 13, 12, 1, 3, 4, 34]] = 0.5, 0.08, 0.05, 5e-7, 0, 0.25, 3, 0.1, 0.1, 6
_RECORDS = {"members": MEMBERS, "head": heads.HEAD, "mix": MIX, "target": TARGET, "watch": WATCH}


class Adaptive:
    trace = np.zeros((0, 2, 8), np.float32)

    def __init__(self, options: Options) -> None:
        self.options = options
        rank = int(KNOBS[31]) if options.rank is None else options.rank
        columns = {"cells": (np.float32, (ATOMS + rank, LANES)), "seats": (np.int16, ())}
        self.table = FeatureTable(options.max_features, columns)
        self.window = new_window()
        records = {name: new_record(dtype) for name, dtype in _RECORDS.items()}
        self.model = m = Model(**records, **self.table.columns, signs=np.zeros((rank, LANES), np.float32))
        for name, values in RECIPES.items():
            m.members[name] = values
        m.members["knobs"] = KNOBS
        heads.open_head(m.head)
        open_mix(m.mix, KNOBS)
        m.mix["radius_is_fixed"] = options.radius != "auto"
        m.mix["radius"] = 1.0 if options.radius == "auto" else options.radius
        m.target["logistic"] = m.target["unit"] = options.task == "classification"
        m.target["noise"] = 1
        m.watch["next_step"] = m.watch["block"] = KNOBS[21]
        self.log = []
        self.added = False

    def run(self, rows: Rows, turns: Turns) -> Outcome:
        check_turns(self.options.task, rows, turns)
        return self._run(rows, turns, False)

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        nothing = np.zeros(rows.size)
        turns = Turns(np.arange(rows.size), nothing, nothing, np.zeros(rows.size, bool))
        check_turns(self.options.task, rows, turns)
        return self._run(rows, turns, scaled).scores

    def scale(self, rows: Rows) -> Rows:
        return scaled_rows(self.table.index, rows)

    def _run(self, rows: Rows, turns: Turns, prescaled: bool) -> Outcome:
        example, captured = example_for(rows), captured_for(rows, turns.row[turns.capture])
        scratch = Scratch(np.empty_like(self.model.signs), self.trace, np.empty((len(example.keys), 3, LANES), np.float32))
        scores, turn = np.empty(len(turns.row)), 0
        while True:
            turn, reason = take_turns(
                self.model, self.table.index, self.window, rows, turns, example, scratch, captured, scores, turn, prescaled
            )
            if reason == FINISHED:
                return Outcome(scores, captured.filled())
            if reason == NEEDS_ROOM:
                self._make_room(example.seen())
            else:
                self._upkeep()

    def _make_room(self, rows) -> None:
        moves = self.table.make_room(rows)
        self.model = m = self.model._replace(**self.table.columns)
        if moves is not None:
            self.window.follow_eviction(moves)
            heads.follow_eviction(m.head, m.seats, moves)
            self._rescale(self._ones())

    def _ones(self):
        return np.ones(self.model.cells.shape[1:], np.float32)

    def _rescale(self, factors) -> None:
        m = self.model
        rescale_rows(m.members, self.table.column("cells"), m.signs, factors)

    def _upkeep(self) -> None:
        m = self.model
        K = KNOBS
        members, head, mix, target, watch, cells, seats, signs = m
        examples = int(members["examples"])
        if not target["logistic"]:
            if examples <= FIRST_LABELS:
                start_from(target, self.window.labels[:examples], self.window.weights[:examples].astype(float))
            elif not target["unit"] ** 2 / 1.25**2 <= target["variance"] <= target["unit"] ** 2 * 1.25**2:
                unit = math.sqrt(target["variance"])
                ratio = target["unit"] / unit
                factors = self._ones()
                factors[WEIGHT], factors[ATOMS:] = ratio, math.sqrt(ratio)
                self._rescale(factors)
                head["squares"] *= ratio
                members["bias"] = members["bias"] * ratio + (target["offset"] - target["mean"]) / unit
                target["unit"], target["offset"] = unit, target["mean"]
                target["noise"] *= ratio**2
        diverged = watch["excess"] > DIVERGED
        if diverged.any():
            self.log.append(("div", examples, np.flatnonzero(diverged).tolist()))
            factors = self._ones()
            factors[:, diverged] = 0
            signs[:, diverged] = 0
            self._rescale(factors)
            head["squares"][:, diverged] = 0
            for name in ("bias", "bias_curvature"):
                members[name][diverged] = 0
            members["atom_prior"][diverged] *= 0.5
            watch["excess"][diverged] = 0
        if watch["harm"] > K[18] + K[19] * max(watch["lead"], 0):
            self.log.append(("drift", examples))
            factors = self._ones()
            factors[ATOM_CURVATURE:] = 0
            signs[:] = 0
            self._rescale(factors)
            members["rank"] = 0
            self.window.keep_latest(int(watch["harm_length"]))
            watch["harm"] = watch["lead"] = 0
            watch["block"], watch["next_step"] = K[21], examples
            open_mix(mix, K)
        if examples >= watch["next_seating"]:
            count = min(self.window.size, 2048)
            heads.reseat(head, members, cells, seats, *self.window.latest(count), count)
            watch["next_seating"] = min(2 * examples, examples + 32768)
        if examples >= watch["next_step"]:
            self.window.keep_latest(int(K[30] / max(members["width"], 1)))
            self._linear_step()
            watch["block"] = min(watch["block"] * (K[22] if not signs[:, 1:].all() and self.added else K[28]), K[23])
            watch["next_step"] = examples + int(watch["block"])
        watch["due"] = examples + 1 if examples < FIRST_LABELS and not target["logistic"] else min(watch["next_step"], watch["next_seating"])
        publish(mix, members, head, target)

    def _linear_step(self) -> None:
        K = KNOBS
        members, head, mix, target, watch, cells, seats, signs = self.model
        if not len(signs) or (K[33] < 1 and signs[:, 1:].all()):
            return
        width = max(members["width"], 1.0)
        prior = members["atom_prior"] / width ** (1 + members["atom_thinning"])
        largest = members["seed"] * np.minimum(min(K[24], K[25] / math.sqrt(width)), np.sqrt(prior))
        precision = 1.0 if target["logistic"] else (target["noise"] + K[16]) ** -K[17]
        found = find_candidates((members, head, target, cells, seats, signs), self.window, self.table.keys, largest, precision)
        costs = np.where(signs == 0, -np.inf, found.costs * K[27])
        lanes = np.arange(LANES)
        factors, plan = self._ones(), []
        for candidate in range(int(K[32])):
            places = costs.argmin(axis=0)
            taken = found.gains[candidate] > np.where(signs[places, lanes] == 0, 0, np.maximum(costs[places, lanes], 0) + K[34])
            taken &= candidate < members["pace"]
            where = places[taken], lanes[taken]
            factors[ATOMS:][where] = signs[where] == 0
            signs[where], costs[where] = found.signs[candidate, taken], np.inf
            plan.append(np.where(taken, places, -1))
        self.added = np.max(plan) >= 0
        self.log.append(("step", int(members["examples"]), int((factors == 0).sum())))
        if not factors.all():
            self._rescale(factors)
        members["rank"] = max(members["rank"], np.max(plan) + 1)
        for candidate, places in enumerate(plan):
            set_atoms(members, cells, signs, found.rows, found.atoms[candidate], places)

    def factors(self) -> Factors:
        members, head, mix, _, _, _, _, signs = self.model
        cells, weights = self.table.column("cells"), mix["published"]
        atoms, lanes = np.nonzero(signs * weights)
        u = cells[:, ATOMS + atoms, lanes] * np.sqrt(np.abs(weights[lanes]))
        mixed_signs = signs[atoms, lanes] * np.sign(weights[lanes])
        diagonal = -np.einsum("ij,ij,j->i", u, u, mixed_signs)
        squares = np.flatnonzero(head["is_square"])
        diagonal[head["rows"][squares]] += 2 * head["squares"][squares] @ weights
        w0 = float(mix["offset"] + members["bias"] @ weights)
        return Factors(self.table.keys.copy(), w0, cells[:, WEIGHT] @ weights, u, mixed_signs, diagonal)

    def summary(self) -> Summary:
        m = self.model
        rank = int(np.count_nonzero(m.signs * m.mix["published"]))
        return Summary(int(m.members["examples"]), self.table.count, self.table.evictions, rank, float(m.mix["norm"]), float(m.mix["radius"]))

    def state(self) -> State:
        records = {name: State({}, fields_of(getattr(self.model, name))) for name in _RECORDS}
        for name in ("scores",):
            records["members"].arrays[name][:] = 0
        return nest(table=self.table.state(), window=State({}, self.window.filled()), atoms=State({}, {"signs": self.model.signs}), **records)

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        learner = cls(options)
        learner.table = FeatureTable.restore(options.max_features, state.part("table"))
        for name in _RECORDS:
            fill_record(getattr(learner.model, name), state.part(name).arrays)
        for name, array in state.part("window").arrays.items():
            getattr(learner.window, name)[: len(array)] = array
        learner.model = learner.model._replace(**learner.table.columns, signs=state.arrays["atoms/signs"].copy())
        return learner
