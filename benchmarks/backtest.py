"""What a backtest costs beside its learner alone, with decoding left out, and its memory on a long stream."""

import argparse
import sys
from collections.abc import Iterable, Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import cpu_seconds, data_folder, print_table, run_child
from occfm.analysis.synthetic import ClickStream
from occfm.features.signature import Signature
from occfm.solvers.learner import Task, in_order
from occfm.solvers.registry import new_learner
from occfm_worker.backtest.run import SourceRun, evaluate
from occfm_worker.backtest.source import SourceInfo, SourceStep
from occfm_worker.datafiles.batch import FileBatch, numbered_ids, vocabulary_of
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.reader import open_data
from occfm_worker.engine.records import Events, StepInput
from occfm_worker.settings.engine import EngineSettings

FILES = ("ml-100k.tsv", "ml-1m-half.dat.gz", "frappe.libfm.gz", "a9a.libsvm.gz", "criteo-10k.tsv.gz")
ROUNDS = 4
BATCH = 50_000


class Decoded:
    def __init__(self, batches: Iterable[FileBatch]) -> None:
        self.info = SourceInfo("decoded events")
        self.signature = Signature()
        self._batches = batches

    def steps(self) -> Iterator[SourceStep]:
        for batch in self._batches:
            yield SourceStep(StepInput({0: batch.events}, {}), lambda _, row, batch=batch: batch.names(row))


def settings_for(task: Task) -> EngineSettings:
    return EngineSettings.model_validate({"task": task, "labels": {"mode": "inline", "window": "0s"}})


def learn(task: Task, batches: Iterable[FileBatch]) -> None:
    learner = new_learner(settings_for(task).model.options(task))
    for batch in batches:
        learner.run(batch.events.features, in_order(batch.events.label))


def backtest(task: Task, batches: Iterable[FileBatch]) -> None:
    """All of it: the engine, the linear baseline, regret, the measures and the intervals."""
    evaluate(SourceRun(Decoded(batches), settings_for(task)))


def clicks(count: int) -> Iterator[FileBatch]:
    stream = ClickStream(users=30_000, items=5000)
    vocabulary = vocabulary_of((key, *name.partition("=")[::2]) for key, name in stream.names().items())
    for first in range(0, count, BATCH):
        rows, labels, *_ = stream.take(min(BATCH, count - first))
        times, weights = np.zeros(rows.size, np.int64), np.ones(rows.size)
        ids, unknown = numbered_ids(first, rows.size), np.full(rows.size, np.nan)
        yield FileBatch(Events(ids, times, rows, weights, labels, unknown), 0.0, lambda: vocabulary)


def cost_row(name: str, task: Task, batches: list[FileBatch]) -> list[str]:
    """The two take turns, so that a busy moment of the machine hits both."""
    events = sum(len(batch.events) for batch in batches)
    rounds = [
        (cpu_seconds(lambda: learn(task, batches)), cpu_seconds(lambda: backtest(task, batches)))
        for _ in range(ROUNDS)
    ]
    alone, whole = np.min(rounds, axis=0) / events * 1e6
    return [name, f"{events:,}", f"{alone:.2f}", f"{whole:.2f}", f"{whole / alone:.2f}×"]


def memory_row(count: int) -> list[str]:
    """Classification is the worse case, since the exact AUC keeps every score."""
    cost = run_child([sys.executable, "-m", "benchmarks.backtest", "--only-clicks", str(count)])
    return [f"{count:,}", f"{cost.peak_mib:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-clicks", type=int, metavar="N", help="one backtest on N generated events")
    if count := parser.parse_args().only_clicks:
        backtest("classification", clicks(count))
        return
    files = [open_data(data_folder() / name, DataOptions(order="file")) for name in FILES]
    rows = [cost_row(data.path.name, data.task, list(data.batches())) for data in files]
    rows.append(cost_row("generated clicks", "classification", list(clicks(500_000))))
    print_table(["Data", "Events", "Learner alone, µs", "Backtest, µs", "Ratio"], rows)
    print_table(["Generated events", "Peak MiB"], map(memory_row, (1_000_000, 10_000_000)))


if __name__ == "__main__":
    with threadpool_limits(1):  # As the command does.
        main()
