"""One pass of the engine over a source, and the result of it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numba.core.event import install_timer

from occfm.analysis.regret import RegretReport
from occfm.features.rows import concat_rows
from occfm.solvers.convex.pairs import TooManyPairs
from occfm_worker.backtest.measures.evaluation import Evaluation, Evaluations
from occfm_worker.backtest.measures.judged import JudgedSegment
from occfm_worker.backtest.measures.off_policy import estimate_earnings
from occfm_worker.backtest.result import BacktestResult, ListResult
from occfm_worker.backtest.samples import FirstEvents, LatestEvents
from occfm_worker.backtest.source import RecordSource, SourceInfo
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.monitors.segments import MISSING, OTHER
from occfm_worker.engine.records import Events, Examples, StepInput, StepOutput
from occfm_worker.engine.statistics import Statistics
from occfm_worker.errors import UsageError
from occfm_worker.settings.engine import MODEL, EngineSettings
from occfm_worker.settings.event_types import one_class
from occfm_worker.store.local_chunks import LocalChunks

if TYPE_CHECKING:
    from occfm_worker.shard.admin.warm_start import WarmStart


class Run(Protocol):
    """An engine with the records to drive it: a `SourceRun`, or the `JournalRun` that repeats a live one."""

    info: SourceInfo
    names: list[str]
    """The learners, in the order of the columns of scores."""

    @property
    def engine(self) -> Engine:
        """The engine as it stands after the latest step."""

    def outputs(self, latest: LatestEvents | None) -> Iterator[StepOutput]:
        """Makes the steps, and yields each one's output. The events are also added to `latest`."""

    def statistics(self) -> Statistics:
        """The engine's statistics, less what it had counted before this run."""

    def regret(self, evaluation: Evaluation) -> RegretReport:
        """The model's regret over this run, whose examples `evaluation` has measured."""


class SourceRun:
    """A `Run` of a new engine over the steps of a source.

    `starts` are the warm starts, by learner. With `optimal` it keeps every example, to find the best fixed
    model afterwards. `cache` is the folder for the open events that do not fit in memory. `by` are the
    segments that `--by` has added to the settings.
    """

    def __init__(
        self,
        source: RecordSource,
        settings: EngineSettings,
        *,
        starts: "Mapping[str, WarmStart] | None" = None,
        optimal: bool = False,
        cache: str | None = None,
        by: Sequence[str] = (),
    ) -> None:
        self.info = source.info
        self._source = source
        self._by = by
        self._captured: list[Examples] = []
        self.engine = Engine(settings, capture=optimal, chunk_store=LocalChunks(cache))
        self.engine.ranks_unshown = True
        self.names = list(self.engine.learners)
        self._unchecked_starts: list[WarmStart] = []
        for name, start in (starts or {}).items():
            self.engine.adopt(start.learner, name)
            self._unchecked_starts.append(start)
            source.read_as(start.signature, start.learner.has_feature)
        self._signature_edits = 0

    def outputs(self, latest: LatestEvents | None) -> Iterator[StepOutput]:
        first = FirstEvents()
        for step in self._source.steps():
            if latest:
                latest.add(step)
            if self._unchecked_starts:
                self._check_warm_starts(step.inputs)
            self._follow_signature()
            try:
                output = self.engine.step(step.inputs)
            except TooManyPairs as error:
                raise UsageError(str(error)) from None
            if output.examples.captured is not None:
                self._captured.append(output.examples)
            first.add(step, output.examples)
            yield output

        warnings = self.info.warnings
        if leak := first.sample.warning():
            warnings.append(f"{leak}. If it is not known when an event is scored, leave it out.")
        warnings += self._unknown_fields()
        for alarm in self.engine.monitors.alarms(self.engine.signature):
            warnings.append(
                f"The guard would have tripped after {alarm.good_until:,} {alarm.counted}: {alarm.cause}."
            )

    def statistics(self) -> Statistics:
        return self.engine.statistics()

    def regret(self, evaluation: Evaluation) -> RegretReport:
        report = self.engine.regret()
        if self._captured:
            return report._replace(sums=report.sums | self._optimal_regret())
        return report

    def _follow_signature(self) -> None:
        read_by = self._source.signature
        if read_by.edits != self._signature_edits:
            self._signature_edits = read_by.edits
            self.engine.signature.apply(self.engine.signature.changes_to(read_by))

    def _unknown_fields(self) -> Iterator[str]:
        """Warns of each field that no event had, by the flag or the setting that names it."""
        monitors = self.engine.monitors
        for name in self._by:
            if monitors.segments[name].sums().values == (OTHER, MISSING):
                yield f"--by names {name!r}, but no event has a categorical feature of that name."
        of_flag = tuple(f"metrics.segments has {name!r}" for name in self._by)
        for text in monitors.unknown_fields():
            if not text.startswith(of_flag):
                yield f"The setting {text}."

    def _check_warm_starts(self, inputs: StepInput) -> None:
        """Says how well each warm start suits the events, at the first step that has any."""
        events = Events.concat([Events.empty(), *inputs.events.values()])
        if not events:
            return
        for start in self._unchecked_starts:
            # A range that overlaps a checkpoint has had its warning.
            may_repeat = bool(self.info.topics) and start.setting.endswith("warm_start")
            for is_warning, text in start.findings(events, may_repeat=may_repeat):
                if is_warning:
                    self.info.warnings.append(text)
                else:
                    self.info.facts[start.setting] = text.removeprefix(f"{start.setting} ")
        self._unchecked_starts = []

    def _optimal_regret(self) -> dict[str, float]:
        # It needs scipy's solvers, which are slow to import.
        from occfm.analysis.optimal import optimal_regret

        batches = self._captured
        self._captured = []
        statistics = self.statistics()
        if not statistics.examples:
            return {}
        lower, upper = optimal_regret(
            self.engine.settings.task,
            concat_rows([examples.captured for examples in batches if examples.captured is not None]),
            np.concatenate([examples.label for examples in batches]),
            np.concatenate([examples.weight for examples in batches]),
            statistics.loss[MODEL],
            statistics.model.radius,
            self.engine.learner.factors(),
        )
        return {"optimal_lower": lower, "optimal_upper": upper}


def evaluate(
    run: Run, latest: LatestEvents | None = None, listeners: Sequence[Callable[[StepOutput], None]] = ()
) -> tuple[BacktestResult, Evaluations]:
    """Drives a run to its end, and measures every candidate. Each listener is shown each step's output."""
    task = run.engine.settings.task
    began_s = time.perf_counter()
    before = run.engine.statistics()
    evaluations = Evaluations(task, run.names, before)
    run.engine.monitors.segments = {name: JudgedSegment(name, before) for name in before.segments}
    compiling_s: list[float] = []
    with install_timer("numba:compiler_lock", compiling_s.append):
        for output in run.outputs(latest):
            evaluations.add(output)
            for listener in listeners:
                listener(output)
    seconds = time.perf_counter() - began_s - sum(compiling_s)

    every, judged = evaluations.every, evaluations.judged
    statistics = run.statistics()
    regret = run.regret(every)
    one_class_warnings = _one_class_warnings(every, run.engine.settings, run.info)
    every_list, judged_lists = evaluations.within_lists(are_named=run.info.names_lists)
    helped_by_position = _helped_by_position(run)
    result = BacktestResult(
        task=task,
        statistics=statistics,
        measures=every.measures(),
        regret=regret.sums,
        seconds=seconds,
        dead_letters=run.info.dead_letters,
        hindsight_error=regret.hindsight_error,
        differences=every.differences(),
        warnings=[
            *run.info.warnings,
            *one_class_warnings,
            *_join_warnings(statistics, run.info),
            *_list_warnings(statistics, judged_lists, helped_by_position),
        ],
        notes=run.info.notes,
        compile_seconds=sum(compiling_s),
        one_class=bool(one_class_warnings),
        several_types=run.info.several_types,
        lists=every_list,
        off_policy=estimate_earnings(evaluations.lists) if evaluations.lists else None,
        helped_by_position=helped_by_position,
    )
    judged_result = replace(
        result,
        measures=judged.measures(),
        differences=judged.differences(),
        left_out=every.examples - judged.examples,
        lists=judged_lists,
    )
    return replace(result, judged=judged_result), evaluations


def _one_class_warnings(evaluation: Evaluation, settings: EngineSettings, info: SourceInfo) -> list[str]:
    """One warning if every example was positive or none was."""
    buckets = evaluation.overall.sums.buckets
    weight = buckets.weight.sum()
    positive_weight = buckets.label.sum()
    if settings.task != "classification" or not weight or 0 < positive_weight < weight:
        return []
    mode = settings.labels.mode
    warning = one_class("example", mode, info.label_values, is_positive=positive_weight > 0)
    if info.own_ids:
        advice = "check --label and --positive"
        if mode == "implicit" and not positive_weight:
            advice += ", and that labels.window is long enough"
        warning = warning._replace(advice=advice)
    return [str(warning)]


def _helped_by_position(run: Run) -> tuple[str, ...]:
    """The learners that see the position, if the model ignores it."""
    engine = run.engine
    blind = [
        name
        for name in run.names
        if engine.monitors.fields.covers(engine.learners.ignored_by(name), engine.first_place.tags).any()
    ]
    return tuple(name for name in run.names if name not in blind) if MODEL in blind else ()


def _list_warnings(statistics: Statistics, lists: ListResult | None, helped: Sequence[str]) -> Iterator[str]:
    if statistics.join["not_shown"] == statistics.events > 0:
        yield "No event has a position, so none counts as shown, and nothing was learned."
    elif lists and lists.is_ranked and not lists.decides:
        yield "No list has two items with different outcomes, so nothing is measured within lists."
    if helped and not (lists and lists.decides):
        yield (
            f"The model ignores the position, and {', '.join(helped)} can see it. That lowers the loss "
            "without ranking any better. To compare them, name lists with --group or input.features.group."
        )


def _join_warnings(statistics: Statistics, info: SourceInfo) -> Iterator[str]:
    """Warns of whatever made the examples an unfair sample of the events."""
    join = statistics.join
    missed = join["unmatched_label"] + join["late_label"]
    if missed > statistics.labels / 10:
        or_ids = "" if info.own_ids else ", or do the two topics spell ids differently"
        yield (
            f"{missed:,} of {statistics.labels:,} labels met no event within labels.window. "
            f"Is it too short{or_ids}?"
        )
    if join["shed_event"]:
        yield f"{join['shed_event']:,} events were left out, because labels.max_pending was near."
    if statistics.labels_silent and statistics.open_events:
        yield f"{statistics.open_events:,} events were still open at the end, as their labels had stopped."
    if join["silenced"]:
        yield f"{join['silenced']:,} events were left out, as labels paused for more than labels.idle."
