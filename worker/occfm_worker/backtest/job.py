"""One backtest from start to end: the run, the files that were asked for, and the reasons to fail."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from occfm.storage.model_file import write_state
from occfm_worker.backtest.measures.evaluation import Evaluations
from occfm_worker.backtest.preparation import prepare
from occfm_worker.backtest.request import BacktestRequest
from occfm_worker.backtest.result import CONSTANT, INCUMBENT, BacktestResult
from occfm_worker.backtest.run import evaluate
from occfm_worker.backtest.samples import LatestEvents
from occfm_worker.backtest.verdict import gate_failures
from occfm_worker.engine.records import StepOutput
from occfm_worker.errors import UsageError

if TYPE_CHECKING:
    from occfm_worker.backtest.predictions import PredictionTable


class BacktestJob:
    """Carries out a request: call `evaluate`, then `write_files` and `failures`.

    Building one opens the source, and raises `UsageError` for whatever can be refused before the first step.
    The libraries for the table of predictions and for the report are imported only if those are asked for.
    """

    def __init__(self, request: BacktestRequest) -> None:
        self._request = request
        self.run = prepare(request)
        rivals = [*self.run.names[1:], INCUMBENT, CONSTANT]
        for name in request.fail_if_worse_than:
            if name not in rivals:
                raise UsageError(
                    f"--fail-if-worse-than: {name!r} is none of {', '.join(rivals)}; --compare adds a solver"
                )
        self._latest = LatestEvents() if request.report else None
        self._table: PredictionTable | None = None
        self._result: BacktestResult
        self._evaluations: Evaluations

    def evaluate(self, on_step: Callable[[StepOutput], None]) -> BacktestResult:
        """Makes the one pass over the records, and shows each step's output to `on_step`."""
        listeners = [on_step]
        if self._request.predictions:
            from occfm_worker.backtest.predictions import PredictionTable

            self._table = PredictionTable(self._request.predictions, self.run)
            listeners.append(self._table.add)
        self._result, self._evaluations = evaluate(self.run, self._latest, listeners)
        return self._result

    def write_files(self) -> list[Path]:
        """Writes the files that were asked for, and returns their paths. An export is already written."""
        request = self._request
        if self._table:
            self._table.write()
        if request.save_model:
            self._save_model(request.save_model)
        if request.report and self._latest:
            self._write_report(request.report, self._latest)
        paths = (request.export, request.predictions, request.save_model, request.report)
        return [path for path in paths if path]

    def failures(self) -> list[str]:
        """A sentence for each reason why the command should exit with status 1."""
        result = self._result.judged or self._result
        return self.run.info.failures + gate_failures(result, self._request.fail_if_worse_than)

    def _save_model(self, path: Path) -> None:
        engine, info = self.run.engine, self.run.info
        model = engine.model_state(info.topics)
        model.values.update(mapping=info.mapping, ignore=list(engine.settings.model.ignore))
        if info.position and info.mapping is None:
            model.values["position"] = info.position
        elif info.position and info.mapping:
            model.values["mapping"] = {"position": info.position} | info.mapping
        write_state(model, path)

    def _write_report(self, path: Path, latest: LatestEvents) -> None:
        from occfm_worker.backtest.report.page import render_report
        from occfm_worker.backtest.report.structure import structure_of

        engine = self.run.engine
        result = self._result.judged or self._result
        structure = structure_of(engine.learner, latest)
        page = render_report(result, self._evaluations, self.run.info, structure, engine.settings)
        path.write_text(page, "utf-8")
