"""A tiny backtest, which a second process runs to compile the kernels that a real one needs later."""

from collections.abc import Iterator

import numpy as np

from occfm.analysis.synthetic import ClickStream
from occfm.features.field_reader import Knows
from occfm.features.signature import Field, Kind, Signature
from occfm.solvers.adaptive.precompile import compile_maintenance_kernels
from occfm_worker.backtest.result import BacktestResult
from occfm_worker.backtest.run import SourceRun, evaluate
from occfm_worker.backtest.source import SourceInfo, SourceStep
from occfm_worker.compiling import without_solver
from occfm_worker.datafiles.batch import numbered_ids
from occfm_worker.engine.records import FOREVER, Events, Labels, StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings

_EVENTS = 100


class _GeneratedSource:
    """A few generated events in one step, and their labels in the next, unless they are inline."""

    def __init__(self, mode: str) -> None:
        self.info = SourceInfo("generated clicks")
        self.signature = Signature()
        self.signature.add([Field("price", Kind.NUMBER)])
        self._is_inline = mode == "inline"

    def read_as(self, signature: Signature, knows: Knows) -> None:
        """It has no warm start."""

    def steps(self) -> Iterator[SourceStep]:
        stream = ClickStream(users=10, items=10)
        clicks = stream.take(_EVENTS)
        ids = numbered_ids(0, _EVENTS)
        times_ms = np.arange(_EVENTS)
        weights = np.ones(_EVENTS)
        unknown = np.full(_EVENTS, np.nan)
        inline_labels = clicks.labels if self._is_inline else unknown
        events = Events(ids, times_ms, clicks.rows, weights, inline_labels, unknown)
        labels = {} if self._is_inline else {0: Labels(ids, times_ms, clicks.labels, weights)}
        yield SourceStep(StepInput({0: events}, {}), lambda *_: stream.names())
        yield SourceStep(StepInput({}, labels, Watermarks(quiet_until_ms=FOREVER)), lambda *_: {})


def precompile(settings: EngineSettings) -> BacktestResult:
    """Fills the kernel cache with what a backtest under these settings needs beside its solver's step."""
    result, _ = evaluate(SourceRun(_GeneratedSource(settings.labels.mode), without_solver(settings)))
    if settings.model.solver in ("adaptive", "hedged"):
        compile_maintenance_kernels()
    return result
