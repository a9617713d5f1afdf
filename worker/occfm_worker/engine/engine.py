"""The engine that live runs, recovery, backtests and the demo all drive."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from occfm.analysis.regret import Regret, RegretReport
from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Ints
from occfm.solvers.learner import Learner, Options, Turns
from occfm.solvers.registry import new_learner, restore_learner
from occfm.solvers.saving import learner_of, model_state
from occfm.storage.state import State, nest
from occfm_worker.engine.delays import quantiles_s
from occfm_worker.engine.join import LabelJoin, Plan, Waiting
from occfm_worker.engine.merge import Merger
from occfm_worker.engine.records import (
    BASELINE,
    FIRST_CANDIDATE,
    MODEL,
    Examples,
    Predictions,
    StepInput,
    StepOutput,
)
from occfm_worker.engine.scoreboard import Scoreboard
from occfm_worker.engine.statistics import Join, Statistics
from occfm_worker.engine.tags import in_key_order
from occfm_worker.settings.engine import EngineSettings

_INCUMBENT = -1
"""Its column of scores follows those of the learners."""


class Engine:
    """Its results depend on the ordered records and the marks alone, not on where steps are cut.

    `candidates` see the same turns as the model. With `capture`, each step returns its examples' features.
    """

    def __init__(
        self,
        settings: EngineSettings,
        *,
        learner: Learner | None = None,
        candidates: Sequence[Learner] = (),
        capture: bool = False,
    ) -> None:
        self.settings = settings
        self.learner = learner or new_learner(settings.model.options(settings.task))
        self.frozen = False
        self.merger = Merger()
        self._baseline = new_learner(_baseline_options(settings))
        self._candidates = candidates
        self._capture = capture
        self._join = LabelJoin(
            FIRST_CANDIDATE + len(candidates) + 1, [each.receipt_bytes for each in self._learners()]
        )
        self._regret = Regret(settings.task)
        self._scoreboard = Scoreboard(settings.task == "classification")
        self._labels = 0
        self.learned = 0

    def step(self, given: StepInput) -> StepOutput:
        merged = self.merger.merge(given)
        events = in_key_order(merged.events)
        plan = self._join.plan(merged._replace(events=events), given.marks, self.settings.labels)
        outcomes = plan.outcomes
        wanted = self._regret.wanted(len(outcomes.label))
        turns = plan.turns
        turns.capture[plan.example_turns] = wanted | self._capture
        model_turns = turns._replace(weight=np.zeros(len(turns.row))) if self.frozen else turns
        warming_up = self._warming_up(plan, model_turns)

        scores = np.empty((len(events), FIRST_CANDIDATE + len(self._candidates) + 1))
        receipts = None if self.frozen else plan.receipts[MODEL]
        model_scores, captured = self.learner.run(plan.features.rows, model_turns, receipts)
        scores[:, MODEL] = model_scores[plan.event_turns]
        uncaptured = turns._replace(capture=np.zeros(len(turns.row), bool))
        for column, learner in enumerate(self._learners()[BASELINE:], BASELINE):
            outcome = learner.run(plan.features.rows, uncaptured, plan.receipts[column])
            scores[:, column] = outcome.scores[plan.event_turns]
        scores[:, _INCUMBENT] = events.incumbent

        published = plan.finish(scores)
        examples = Examples(
            *outcomes[:5],
            published[:, :_INCUMBENT],
            published[:, _INCUMBENT],
            captured if self._capture else None,
        )
        self._evaluate(examples, captured.take(np.flatnonzero(wanted)) if self._capture else captured)
        self._labels += len(merged.labels)
        self.learned += 0 if self.frozen else plan.learned
        predictions = Predictions(
            events.ids, events.time_ms, scores[:, MODEL].copy(), warming_up, events.copied
        )
        taught = (
            np.flatnonzero(turns.weight) if turns.unseen.size else plan.example_turns[outcomes.weight > 0]
        )
        before = int(np.searchsorted(plan.event_turns, taught[0], "right")) if len(taught) else len(events)
        return StepOutput(predictions, scores[:, :_INCUMBENT], examples, before)

    def _learners(self) -> list[Learner]:
        """In the order of their columns."""
        return [self.learner, self._baseline, *self._candidates]

    def _warming_up(self, plan: Plan, turns: Turns) -> Bools:
        missing = self.settings.model.min_labels - self.learner.summary().examples
        if missing <= 0:
            return np.zeros(len(plan.event_turns), bool)
        learns = turns.weight > 0
        learned_before: Ints = np.cumsum(learns) - learns
        return learned_before[plan.event_turns] < missing

    def _evaluate(self, examples: Examples, captured: Rows) -> None:
        model, linear = examples.scores[:, MODEL].copy(), examples.scores[:, BASELINE].copy()
        self._regret.update(examples.label, examples.weight, model, linear, captured)
        self._scoreboard.update(examples)

    def next_close_ms(self) -> int | None:
        return self._join.next_close_ms(self.settings.labels)

    def waiting(self) -> Waiting:
        return self._join.waiting()

    def take_over(self, sources: Sequence[tuple["Engine", Ints]]) -> None:
        """Replace what waits in the join by the entries at these rising places of other engines' joins."""
        self._join.take_over([(source._join, places) for source, places in sources])
        for learner in self._learners():
            learner.void_receipts()

    def regret(self) -> RegretReport:
        return self._regret.report(self.learner)

    def statistics(self) -> Statistics:
        label_sum, prediction_sum, delay_sum_s = self._scoreboard.sums()
        return Statistics(
            events=int(self._join.progress["events"][0]),
            labels=self._labels,
            examples=self._scoreboard.examples,
            learned=self.learned,
            join={outcome.name.lower(): int(self._join.counts[outcome]) for outcome in Join},
            pending=len(self._join.pending),
            open_events=int(self._join.progress["open_events"][0]),
            labels_silent=self._join.labels_silent(self.settings.labels),
            silence_limit_s=self._join.silence_limit_ms(self.settings.labels) / 1000,
            pending_features=self._join.pending.held_features,
            frozen=self.frozen,
            weight=self._regret.weight,
            loss=dict(self._regret.loss),
            label_sum=label_sum,
            prediction_sum=prediction_sum,
            recent_auc=self._scoreboard.recent_auc(),
            label_delay_counts=self._scoreboard.tallies.delays.copy(),
            label_delay_sum_s=delay_sum_s,
            recent_calibration=self._scoreboard.recent_calibration(),
            model=self.learner.summary(),
            learned_delay_s=quantiles_s(self._join.delays) if self.settings.labels.learns_early else None,
        )

    def state(self) -> dict[str, State]:
        """The model apart from the rest, so that it can be handed out without the pending events."""
        totals = {
            "frozen": self.frozen,
            "labels": self._labels,
            "learned": self.learned,
            "event_reached_ms": sorted(map(list, self.merger.event_reached_ms.items())),
            "label_reached_ms": sorted(map(list, self.merger.label_reached_ms.items())),
        }
        rest = nest(
            totals=State(totals, {}),
            baseline=model_state(self._baseline),
            join=self._join.state(),
            regret=self._regret.state(),
            scoreboard=self._scoreboard.state(),
        )
        return {"model": model_state(self.learner), "engine": rest}

    @classmethod
    def restore(cls, settings: EngineSettings, parts: Mapping[str, State]) -> Self:
        engine = cls(settings, learner=learner_of(parts["model"]))
        rest = parts["engine"]
        totals = rest.part("totals").values
        engine.frozen, engine._labels, engine.learned = totals["frozen"], totals["labels"], totals["learned"]
        engine.merger.event_reached_ms = dict(totals["event_reached_ms"])
        engine.merger.label_reached_ms = dict(totals["label_reached_ms"])
        engine._baseline = learner_of(rest.part("baseline"))
        engine._regret = Regret.restore(settings.task, rest.part("regret"))
        engine._join.restore(rest.part("join"))
        engine._scoreboard.restore(rest.part("scoreboard"))
        return engine

    def reconfigure(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.learner = _with_options(self.learner, settings.model.options(settings.task))
        self._baseline = _with_options(self._baseline, _baseline_options(settings))

    def adopt(self, learner: Learner) -> None:
        """Go on with another model, under the settings in force."""
        self.learner = _with_options(learner, self.settings.model.options(self.settings.task))
        # What its predecessor said of the open events is no evidence about this one.
        self.learner.void_receipts()
        self._join.pending.receipts(MODEL)[:] = 0


def _with_options(learner: Learner, options: Options) -> Learner:
    return learner if learner.options == options else restore_learner(options, learner.state())


def _baseline_options(settings: EngineSettings) -> Options:
    return Options(settings.task, solver="linear", max_features=settings.model.max_features)
