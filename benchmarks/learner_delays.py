"""Whole backtests at four delays, in both modes: the model's loss over that of its better baseline."""

from benchmarks.learner_peers import STREAMS, TIMED_STREAMS, Stream
from benchmarks.measure import data_folder, print_table
from occfm_worker.commands.backtest.command import evaluate
from occfm_worker.commands.backtest.preparation import prepare
from occfm_worker.commands.backtest.request import Request
from occfm_worker.commands.backtest.result import CONSTANT, LINEAR, MODEL
from occfm_worker.datafiles.options import DataOptions

DELAYS = (0, 100, 1000, 10_000)


def ratio(stream: Stream, delay: int, mode: str) -> float:
    options = DataOptions(task=stream.task, order=stream.order)
    request = Request(data_folder() / stream.file, options, delay, overrides=[f"labels.mode={mode}"])
    measures = evaluate(prepare(request))[0].measures
    return measures[MODEL].loss / min(measures[LINEAR].loss, measures[CONSTANT].loss)


def main() -> None:
    lines = [
        [stream.name, mode, *(f"{ratio(stream, delay, mode):.3f}" for delay in DELAYS)]
        for stream in (*TIMED_STREAMS, *STREAMS)
        for mode in (("explicit", "implicit") if stream.task == "classification" else ("explicit",))
    ]
    print_table(["Stream", "Mode", *(f"{delay:,} late" for delay in DELAYS)], lines)


if __name__ == "__main__":
    main()
