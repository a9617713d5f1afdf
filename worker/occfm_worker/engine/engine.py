"""The engine that live runs, recovery, backtests and the demo all drive."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

from occfm.analysis.regret import Regret, RegretReport, Review
from occfm.features.rows import Rows
from occfm.features.signature import Signature
from occfm.kernels.arrays import Ints, Keys
from occfm.solvers.learner import Learner
from occfm.solvers.saving import model_state
from occfm.storage.state import State, nest
from occfm_worker.engine.execution import INCUMBENT, Execution, Scored, in_key_order
from occfm_worker.engine.fields import MappingChange
from occfm_worker.engine.forgotten import Forgotten, without_keys
from occfm_worker.engine.join.chunks import ChunkStore, MemoryChunkStore
from occfm_worker.engine.join.handover import Waiting, waiting_in
from occfm_worker.engine.join.label_join import LabelJoin
from occfm_worker.engine.join.open_events.pending import Pending
from occfm_worker.engine.join.plan import Plan
from occfm_worker.engine.learners import Learners, SnapshotSources, with_parts
from occfm_worker.engine.lists import ListPlan, plan_lists, with_unshown_first, without_lists
from occfm_worker.engine.merge import Merger
from occfm_worker.engine.monitors.group_auc import RecentLists, listings_of
from occfm_worker.engine.monitors.monitors import Monitors
from occfm_worker.engine.monitors.scoreboard import Scoreboard
from occfm_worker.engine.positions import FirstPlace
from occfm_worker.engine.records import (
    BASELINE,
    MODEL,
    Events,
    Examples,
    Predictions,
    StepInput,
    StepOutput,
)
from occfm_worker.engine.statistics import Statistics
from occfm_worker.settings.engine import EngineSettings


class Engine:
    """Joins, scores, learns and measures a stream, one step at a time.

    Its results depend on the ordered records and the watermarks alone, not on where steps are cut.

    With `capture`, each step returns its examples' features. Without a `chunk_store`, all open events stay in
    memory.
    """

    def __init__(
        self,
        settings: EngineSettings,
        shard: int = 0,
        shards: int = 1,
        *,
        capture: bool = False,
        chunk_store: ChunkStore | None = None,
    ) -> None:
        self.merger = Merger()
        self.signature = Signature()
        """The fields that the events are read by. The caller keeps it up with that of its decoders."""
        self.learners = Learners(settings, shard, shards)
        self.monitors = Monitors(settings)
        self.forgotten = Forgotten()
        self.frozen = False
        """While it is set, neither the model nor its challengers learn."""
        self.stop_at: bytes | None = None
        """The id of an event at which a step is to raise `EventReached`."""
        self.ranks_unshown = False
        """Whether candidates that were not shown are scored with the rest of their list, for a backtest."""
        self.learned = 0
        """How many events the model has learned from."""
        self._labels = 0
        self._execution = Execution(self.learners, self.monitors.fields, capture=capture)
        chunk_store = chunk_store or MemoryChunkStore()
        pending = Pending(self.learners.snapshot_bytes, self.monitors.fields.dropped, chunk_store)
        self._join = LabelJoin(pending, is_classification=settings.task == "classification")
        self._regret = Regret(settings.task)
        self._scoreboard = Scoreboard(settings.task == "classification")
        self.first_place = FirstPlace()
        self._recent_lists = RecentLists()

    @property
    def settings(self) -> EngineSettings:
        """The settings in force, as promotions have left them."""
        return self.learners.settings

    @property
    def learner(self) -> Learner:
        """The model, whose scores are published."""
        return self.learners["model"]

    @property
    def events(self) -> int:
        """How many events have been scored."""
        return self._join.events

    @property
    def examples(self) -> int:
        """How many events have a known outcome."""
        return self._scoreboard.examples

    @property
    def lost_in_restore(self) -> int:
        """How many open events `restore` had to do without, since their chunks were written off."""
        return self._join.lost_in_restore

    def step(self, inputs: StepInput, on_planned: Callable[[], None] = lambda: None) -> StepOutput:
        """Score a step's events, and learn from those whose outcome has become known.

        The stages are numbered as in docs/design/architecture.md. `on_planned` is called before the fourth,
        which is the longest and needs no GIL: the time to start work on another thread.
        """
        # 1. The caller's intake has chosen the records.
        first_event = self.events

        # 2. Merge the partitions into one order.
        merged = self.merger.merge(inputs)
        events = without_lists(merged.events) if inputs.watermarks.before_format_3 else merged.events
        events = replace(events, features=self.signature.observe(events.features))
        first_place = None if events.position is None else self.first_place.follow(events)
        if first_place is not None:
            events = with_unshown_first(events, first_place)
        features = self.forgotten.removed_from(events.features, events.time_ms)
        events = in_key_order(replace(events, features=features))
        self.monitors.fields.note(events)

        # 3. Join labels with events, which gives a plan of what to score and to learn.
        plan = self._join.plan(merged._replace(events=events), inputs.watermarks, self.settings.labels)
        listed = None
        if events.group is not None:
            listed = plan_lists(plan, events, first_place, with_unshown=self.ranks_unshown)
            plan = listed.plan

        # 4. Let each learner carry out the plan. The events that stay open then wait with their scores.
        on_planned()
        scored = self._run_learners(events, plan, listed)
        examples = self._finish_join(plan, scored)

        # 5. Show the results to what measures them, and changes no score.
        published = scored.scores[:, MODEL].copy()
        self.monitors.see_events(events, first_event)
        self.monitors.see_examples(
            events, plan, published, examples, self.examples, self.learners.comparisons
        )
        self._measure(examples, scored.regret_rows)
        self._labels += len(merged.labels)

        # 6. The caller commits the output.
        predictions = Predictions(events.ids, events.time_ms, published, scored.warming_up, events.copied)
        scores = scored.scores[:, :INCUMBENT]
        return StepOutput(predictions, scores, examples, plan.events_before_learning(), scored.lists)

    def _run_learners(self, events: Events, plan: Plan, listed: ListPlan | None) -> Scored:
        is_for_regret = self._regret.wanted(len(plan.example_operations))
        rows = self.forgotten.removed_from(plan.features, plan.time_ms)
        if self.stop_at is not None:
            self._execution.stop_if_reached(self.stop_at, events, plan, rows, frozen=self.frozen)
        scored = self._execution.run(events, plan, rows, listed, is_for_regret, frozen=self.frozen)
        if not self.frozen:
            self.learned += plan.learned
        return scored

    def _finish_join(self, plan: Plan, scored: Scored) -> Examples:
        """An example is judged by the scores that its event got when it came, which the join has kept."""
        if plan.unfinished:
            listings = plan.unfinished.payloads.listing
            if scored.lists:
                listings[: len(scored.scores)] = listings_of(scored.lists.keys, scored.lists.scores[:, MODEL])
            example_rows = plan.operations.row[plan.example_operations]
            self._recent_lists.add(listings[example_rows], plan.outcomes.label, plan.outcomes.weight)
        scores = self._join.finish(plan, scored.scores)
        return Examples(
            *plan.outcomes,
            scores=scores[:, :INCUMBENT],
            incumbent=scores[:, INCUMBENT],
            captured=scored.example_rows,
        )

    def _measure(self, examples: Examples, regret_rows: Rows) -> None:
        model_scores = examples.scores[:, MODEL].copy()
        baseline_scores = examples.scores[:, BASELINE].copy()
        self._regret.update(examples.label, examples.weight, model_scores, baseline_scores, regret_rows)
        self._scoreboard.update(examples)

    def needs_history(self, settings: EngineSettings) -> bool:
        """Whether a step under these settings should say what the topics' history shows of the labels."""
        return self._join.needs_history(settings.labels)

    def window_ms(self) -> int:
        """How long an event waits for its label now."""
        return self._join.window_ms(self.settings.labels)

    def next_close_ms(self) -> int | None:
        """The earliest event time at which a window can close, if anything waits."""
        return self._join.next_close_ms(self.settings.labels)

    def waiting(self) -> Waiting:
        """All that waits in the join, oldest first."""
        return waiting_in(self._join.pending)

    def regret(self) -> RegretReport:
        """The loss of the published scores beside that of the comparators."""
        return self._regret.report(self.learner)

    def review(self) -> Review:
        """The same report as of now, in a form that can be worked out a part at a time between steps."""
        return self._regret.review()

    def statistics(self, summaries_of: Statistics | None = None) -> Statistics:
        """The counts and sums as they are now. Later steps do not change the result.

        The model's summary and its recent AUC take longest, and can be kept from earlier statistics.
        """
        join = self._join
        label_sum, prediction_sum, delay_sum_s = self._scoreboard.sums()
        return Statistics(
            events=self.events,
            labels=self._labels,
            examples=self.examples,
            learned=self.learned,
            join=join.counts_by_name(),
            pending=len(join.pending),
            open_events=join.open_events,
            **join.label_flow(self.settings.labels)._asdict(),
            pending_features=round(join.open_events * join.pending.mean_features),
            frozen=self.frozen,
            weight=self._regret.weight,
            loss=dict(self._regret.loss),
            constant_loss=self._regret.constant_loss,
            label_sum=label_sum,
            prediction_sum=prediction_sum,
            recent_auc=summaries_of.recent_auc if summaries_of else self._scoreboard.recent_auc(),
            label_delay_counts=self._scoreboard.tallies.delays.copy(),
            label_delay_sum_s=delay_sum_s,
            recent_calibration=self._scoreboard.recent_calibration(),
            model=summaries_of.model if summaries_of else self.learner.summary(),
            challenger_loss={name: float(each.loss[0]) for name, each in self.learners.comparisons.items()},
            segments={name: segment.sums() for name, segment in self.monitors.segments.items()},
            guard_tripped=self.monitors.guard.tripped,
            recent_group_auc=self._recent_lists.auc(),
        )

    def seal(self) -> dict[str, int]:
        """Move the open events into chunks, ahead of a checkpoint. Returns every chunk's bytes, by name."""
        self._join.pending.seal()
        return self._join.pending.chunk_sizes()

    def state(self, *, self_contained: bool = True) -> dict[str, State]:
        """The parts of a checkpoint. The model is one by itself, so that it can be handed out alone.

        Unless it is `self_contained`, the state only names the join's chunks, whose store `restore` needs.
        """
        totals = {
            "frozen": self.frozen,
            "labels": self._labels,
            "learned": self.learned,
            "event_reached_ms": sorted(map(list, self.merger.event_reached_ms.items())),
            "label_reached_ms": sorted(map(list, self.merger.label_reached_ms.items())),
        }
        rest = nest(
            totals=State(totals, {}),
            **self.learners.state(),
            observers=self.monitors.state(),
            join=self._join.state(self_contained=self_contained),
            regret=self._regret.state(),
            forgotten=self.forgotten.state(),
            scoreboard=self._scoreboard.state(),
            first_place=self.first_place.state(),
            recent_lists=self._recent_lists.state(),
        )
        return {"model": self.model_state(), "engine": rest}

    def model_state(self, topics: Sequence[str] = ()) -> State:
        """The model, with its features' names, and how far it has seen the events of these topics."""
        origin = {"topics": list(topics), "until_ms": max(self.merger.event_reached_ms.values(), default=0)}
        return with_parts(
            model_state(self.learner),
            names=self.monitors.names.state(),
            origin=State(origin, {}),
            signature=State(self.signature.stored(), {}),
        )

    @classmethod
    def restore(
        cls,
        settings: EngineSettings,
        parts: Mapping[str, State],
        shard: int = 0,
        shards: int = 1,
        chunk_store: ChunkStore | None = None,
    ) -> Self:
        """An engine from the parts that `state` gave, and the settings that were in force then."""
        engine = cls(settings, shard, shards, chunk_store=chunk_store)
        model, rest = parts["model"], parts["engine"]
        engine.signature = Signature.restore(model.values.get("signature"))
        engine.learners.restore(model, rest)
        engine.monitors.restore(rest.part("observers"), model.part("names"))
        totals = rest.part("totals").values
        engine.frozen = totals["frozen"]
        engine._labels = totals["labels"]
        engine.learned = totals["learned"]
        engine.merger.event_reached_ms = dict(totals["event_reached_ms"])
        engine.merger.label_reached_ms = dict(totals["label_reached_ms"])
        engine.forgotten = Forgotten.restore(rest.part("forgotten"))
        engine._regret = Regret.restore(settings.task, rest.part("regret"))
        engine._join.restore(rest.part("join"))
        engine._scoreboard.restore(rest.part("scoreboard"))
        if rest.version > 2:
            engine.first_place.restore(rest.part("first_place"))
            engine._recent_lists.restore(rest.part("recent_lists"))
        return engine

    def reconfigure(self, settings: EngineSettings, mapping: MappingChange | None = None) -> None:
        """Go on under other settings, and perhaps with another mapping of fields to features."""
        monitors = self.monitors
        former_learners = list(self.learners)
        model_changes = self.settings.model.learning() != settings.model.learning()
        former_events = monitors.recent.rows()

        def former_sample(ignored: Iterable[str]) -> Rows:
            return monitors.fields.hide(ignored, former_events)

        if mapping and mapping.describe():
            self._join.pending.remap(mapping)
            monitors.remap(mapping)
        sources = self.learners.reconfigure(settings, former_sample, self._sample, self.events)
        self._regroup(former_learners, sources)
        monitors.reconfigure(settings)
        if model_changes:
            monitors.guard.expect_other_losses()

    def adopt(self, learner: Learner, name: str = "model") -> None:
        """Replace the model or a challenger, as a warm start or a rollback does. The settings stay."""
        learner.forget(self.forgotten.keys_since(0))
        sources = self.learners.adopt(name, learner, self._sample, self.events)
        self._regroup(list(self.learners), sources)
        if name == "model":
            self.monitors.guard.acknowledge()
            self.monitors.guard.expect_other_losses()

    def promote(self, name: str) -> None:
        """Let this challenger and the model change places."""
        sources = self.learners.promote(name, self._sample, self.events)
        self._regroup(list(self.learners), sources)
        self.monitors.guard.expect_other_losses()

    def forget(self, keys: Keys, until_ms: int) -> None:
        """Erase these features. No event that has come, or is from before `until_ms`, teaches them again."""
        self.forgotten.add(keys, max([until_ms, *self.merger.event_reached_ms.values()]))
        self.learners.forget(keys)
        self.monitors.forget(keys)
        self._regret.edit_sample(lambda rows: without_keys(rows, keys))

    def take_delta(self) -> State:
        """What the learners have learned since the last call, for the other shards."""
        delta = self.learners.take_delta()
        delta.values.update(signature=self.signature.stored(), forget_orders=self.forgotten.orders)
        return delta

    def merge(self, peer: int, delta: State) -> None:
        """Take in a peer's delta, but for the features that the peer had yet to forget."""
        self.learners.merge(peer, delta)
        self.learners.forget(self.forgotten.keys_since(delta.values.get("forget_orders", 0)))

    def take_over(
        self, sources: Sequence[tuple["Engine", Ints]], chunk_store: ChunkStore | None = None
    ) -> None:
        """Replace what waits in the join by entries of other engines, as resharding needs.

        Each source comes with the rising positions, in its `waiting()`, of the entries to take.
        The merger must already have this engine's partitions.
        """
        joins = [(source._join, positions) for source, positions in sources]
        self._join.take_over(joins, chunk_store or MemoryChunkStore(), self.merger.label_reached_ms)
        for learner in self.learners.values():
            learner.void_snapshots()

    def _sample(self, ignored: Iterable[str]) -> Rows:
        return self.monitors.fields.hide(ignored, self.monitors.recent.rows())

    def _regroup(self, former: list[str], sources: SnapshotSources) -> None:
        """Fit the open events to a change of learners.

        Scores stay with their names, since the model's were published. A new challenger gets the model's.
        """
        self._execution.note_other_learners()
        columns = [former.index(name) if name in former else MODEL for name in sources]
        snapshot_sources = [None if source is None else former.index(source) for source in sources.values()]
        unchanged = list(range(len(former)))
        if columns != unchanged or snapshot_sources != unchanged:
            incumbent_column = len(former)
            self._join.pending.regroup(
                [*columns, incumbent_column], snapshot_sources, self.learners.snapshot_bytes
            )
