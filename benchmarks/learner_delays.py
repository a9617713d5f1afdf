"""Whole backtests at four delays, in both modes: the model's loss over that of its better baseline."""

import argparse

from benchmarks.generated_streams import Case
from benchmarks.late_labels import late_by, running_constant
from benchmarks.learner_peers import STREAMS, TIMED_STREAMS, Stream, read_stream
from benchmarks.measure import data_folder, print_table
from occfm_worker.backtest.preparation import prepare
from occfm_worker.backtest.request import BacktestRequest
from occfm_worker.backtest.run import evaluate
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.settings.engine import LINEAR, MODEL

DELAYS = (0, 100, 1000, 10_000)


def ratio(stream: Stream, delay: int, mode: str) -> float:
    options = DataOptions(task=stream.task, order=stream.order, label_delay=delay)
    request = BacktestRequest(data_folder() / stream.file, options, overrides=[f"labels.mode={mode}"])
    measures = evaluate(prepare(request))[0].measures
    # A backtest's own constant is the best in hindsight, which knows labels that have not come.
    case = Case(stream.name, stream.task, *read_stream(stream, data_folder() / stream.file))
    constant = running_constant(case.task, case.labels, late_by(delay, case.rows.size))
    return measures[MODEL].loss / min(measures[LINEAR].loss, case.loss(constant))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delays", type=int, nargs="*", default=DELAYS, help="in events")
    delays = parser.parse_args().delays
    lines = [
        [stream.name, mode, *(f"{ratio(stream, delay, mode):.3f}" for delay in delays)]
        for stream in (*TIMED_STREAMS, *STREAMS)
        for mode in (("explicit", "implicit") if stream.task == "classification" else ("explicit",))
    ]
    print_table(["Stream", "Mode", *(f"{delay:,} late" for delay in delays)], lines)


if __name__ == "__main__":
    main()
