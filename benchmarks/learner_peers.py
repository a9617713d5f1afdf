"""The real streams, and each learner as a child process that goes from a file to a mean loss.

A child first does the whole job on a few rows, and reports the CPU time of the full job alone. So for every
learner alike, starting Python, imports and loading compiled code are left out of that figure.
"""

import functools
import io
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from benchmarks.measure import Cost, data_folder, run_child

if TYPE_CHECKING:  # A peer's process must not pay for occfm's imports.
    from occfm.features.rows import Rows
    from occfm.kernels.arrays import Floats, Ints
    from occfm_worker.datafiles.reader import DataFile


class Stream(NamedTuple):
    name: str
    file: str
    task: Literal["regression", "classification"]
    order: Literal["file", "time"] = "file"
    label_time: str | None = None
    ignore: tuple[str, ...] = ()


STREAMS = [
    Stream("MovieLens-100K", "ml-100k.tsv", "regression"),
    Stream("MovieLens-100K by time", "ml-100k.tsv", "regression", "time"),
    Stream("MovieLens-1M half by time", "ml-1m-half.dat.gz", "regression", "time"),
    Stream("Frappe", "frappe.libfm.gz", "classification"),
    Stream("ijcnn1", "ijcnn1.libsvm.bz2", "classification"),
    Stream("a9a", "a9a.libsvm.gz", "classification"),
    Stream("Criteo", "criteo-10k.tsv.gz", "classification"),
]
TIMED_STREAMS = [
    Stream("Hotels", "hotels.csv.gz", "classification", label_time="label_time"),
    Stream("Flights", "flights.csv.gz", "classification", label_time="label_time"),
    Stream("Electricity", "elec.csv.gz", "classification"),
]
"""These change as they go, so late labels cost much more."""
ID_STREAMS = [
    Stream("Video clicks", "video-clicks.csv.gz", "classification"),
    Stream("Video likes", "video-likes.csv.gz", "classification"),
    Stream("News", "news.csv.gz", "classification", ignore=("request",)),
    Stream("Groceries", "groceries.csv.gz", "regression", ignore=("description",)),
    Stream("Bikes", "bikes.csv.gz", "regression"),
]
"""Their fields differ much in how far they matter, and their ids have a past."""


class Result(NamedTuple):
    loss: float
    """RMSE, or log loss."""
    events: int
    cpu_seconds: float
    process: Cost


def measure(learner: str, stream: Stream, warm_up: Path, file: Path, flags: str = "") -> Result:
    arguments = [learner, stream.task, stream.order, flags, warm_up, file]
    cost = run_child([sys.executable, "-m", "benchmarks.learner_peers", *arguments])
    loss, events, seconds = json.loads(cost.output)
    return Result(loss, events, seconds, cost)


def read_stream(stream: Stream, path: Path) -> "tuple[Rows, Floats]":
    import numpy as np

    from occfm.features.rows import concat_rows

    batches = list(_batches(stream._replace(file=str(path))))
    return concat_rows([rows for rows, _ in batches]), np.concatenate([labels for _, labels in batches])


def true_times(stream: Stream) -> "Ints | None":
    """When each label is due, if the file says."""
    import numpy as np

    from benchmarks.late_labels import at_true_times
    from occfm_worker.datafiles.options import DataOptions
    from occfm_worker.datafiles.reader import open_data

    if stream.label_time is None:
        return None
    data = open_data(data_folder() / stream.file, DataOptions(label_time=stream.label_time))
    times = [(batch.events.time_ms, batch.events.label_time_ms) for batch in data.batches()]
    return at_true_times(*map(np.concatenate, zip(*times, strict=True)))


def vw_lines(task: str, rows: "Rows", labels: "Floats", buckets: bool) -> list[str]:
    """Vowpal Wabbit's format, with short names. Named numbers pass through sign · log1p, or log2 buckets."""
    from occfm.features.keys import NUMERIC

    names: dict[int, int] = {}

    def feature(key: int, value: float) -> str:
        name = names.setdefault(key, len(names))
        if key >> 62 == NUMERIC and buckets:
            return f"f{name}_{int(math.copysign(int(value).bit_length(), value))}"
        if key >> 62 == NUMERIC:
            value = math.copysign(math.log1p(abs(value)), value)
        return f"f{name}" if value == 1 else f"f{name}:{value:.6g}"

    bounds, keys, values, _ = (array.tolist() for array in rows)
    targets = labels if task == "regression" else 2 * labels - 1
    return [
        f"{target:g} |a {' '.join(map(feature, keys[start:stop], values[start:stop]))}\n"
        for start, stop, target in zip(bounds[:-1], bounds[1:], targets.tolist(), strict=True)
    ]


def open_stream(stream: Stream, path: Path | str) -> "DataFile":
    from occfm_worker.datafiles.options import DataOptions
    from occfm_worker.datafiles.reader import open_data

    return open_data(
        path, DataOptions(task=stream.task, order=stream.order, label_delay=0, ignore=stream.ignore)
    )


def _batches(stream: Stream) -> "Iterator[tuple[Rows, Floats]]":
    for batch in open_stream(stream, stream.file).batches():
        yield batch.events.features, batch.events.label


def _occfm(stream: Stream, flags: str) -> tuple[float, int]:
    from occfm.solvers.learner import Options, in_order
    from occfm.solvers.losses import losses
    from occfm.solvers.registry import new_learner

    learner, total, events = new_learner(Options(stream.task, flags or "adaptive")), 0.0, 0
    for rows, labels in _batches(stream):
        scores = learner.run(rows, in_order(labels)).scores
        total, events = total + float(losses(stream.task, scores, labels).sum()), events + len(labels)
    return total, events


def _backtest(stream: Stream, flags: str) -> tuple[float, int]:
    """The whole command, from its arguments to its printed result."""
    with redirect_stdout(io.StringIO()) as printed:
        flags_of_stream = ["--task", stream.task, "--order", stream.order, "--label-delay", "0"]
        _commands().main(["backtest", stream.file, *flags_of_stream, "--json"], standalone_mode=False)
    report = json.loads(printed.getvalue())
    loss = report["rmse"] ** 2 if stream.task == "regression" else report["log_loss"]
    return loss * report["events"], report["events"]


@functools.cache
def _commands() -> Any:
    from typer.main import get_command

    from occfm_worker.commands.main import app

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As the command's entry point does.
    return get_command(app)


def _vowpal_wabbit(stream: Stream, flags: str) -> tuple[float, int]:
    """Given `-d`, the library runs its own C++ parser and learning loop, as the `vw` command does."""
    from vowpalwabbit import Workspace

    loss = "squared" if stream.task == "regression" else "logistic"
    learner = Workspace(arg_list=["-d", stream.file, "--loss_function", loss, "--quiet", *flags.split()])
    result = learner.get_sum_loss(), int(learner.get_weighted_examples())
    learner.finish()
    return result


def _river(stream: Stream, flags: str) -> tuple[float, int]:
    """River's FM at rank 16, reading the text made for Vowpal Wabbit."""
    from river import facto, optim

    regression = stream.task == "regression"
    model = (facto.FMRegressor if regression else facto.FMClassifier)(
        n_factors=16,
        weight_optimizer=optim.SGD(0.03),
        latent_optimizer=optim.SGD(0.03),
        intercept=3.0 * regression,
        seed=0,
    )
    total, events = 0.0, 0
    with Path(stream.file).open() as text:
        for line in text:
            label, _, *features = line.split()
            x = dict.fromkeys(features, 1.0)
            if regression:
                total += (model.predict_one(x) - float(label)) ** 2
                model.learn_one(x, float(label))
            else:
                total -= math.log(max(model.predict_proba_one(x)[label == "1"], 1e-15))
                model.learn_one(x, label == "1")
            events += 1
    return total, events


_LEARNERS: dict[str, Callable[[Stream, str], tuple[float, int]]] = {
    "occfm": _occfm,
    "backtest": _backtest,
    "vw": _vowpal_wabbit,
    "river": _river,
}


def _load_the_kernel_for_swaps() -> None:
    """A few rows never swap an atom."""
    from occfm.solvers.adaptive.ensemble import Ensemble

    Ensemble(True, 1, 1).sweep()


def _child(learner: str, task: str, order: str, flags: str, warm_up: str, file: str) -> None:
    run, stream = _LEARNERS[learner], Stream("", file, task, order)  # type: ignore[arg-type]
    run(stream._replace(file=warm_up), flags)
    if run in (_occfm, _backtest):
        _load_the_kernel_for_swaps()
    started = time.process_time()
    total, events = run(stream, flags)
    seconds = time.process_time() - started
    print(
        json.dumps([math.sqrt(total / events) if task == "regression" else total / events, events, seconds])
    )


if __name__ == "__main__":
    _child(*sys.argv[1:])
