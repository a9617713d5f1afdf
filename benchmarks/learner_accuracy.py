"""The default solver, untuned, beside the best of 23 Vowpal Wabbit runs on each stream.

The generated streams stand for what the real ones show least. `--seed` draws new ones.
"""

import argparse
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from vowpalwabbit import Workspace

from benchmarks.learner_peers import STREAMS, read_stream, write_vw_text
from benchmarks.measure import data_folder, print_table
from occfm.features.keys import index_key
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.learner import Options, Task, in_order
from occfm.solvers.losses import losses, probabilities
from occfm.solvers.registry import new_learner

RATES = [f"-l {rate}" for rate in (0.1, 0.25, 0.5, 1, 2, 4, 8)]
VW_RUNS = [f"{model}{rate}" for model in ("", "-q aa ", "--lrq aa8 ") for rate in RATES]
VW_RUNS += ["--coin", "-q aa --coin"]
MOST_LRQ_PAIRS = 5_000_000
"""Without `--all`, `--lrq` is skipped on streams where it would take seconds a run."""


class Case(NamedTuple):
    name: str
    task: Task
    rows: Rows
    labels: Floats


def table_rows(indices: Ints, values: Floats) -> Rows:
    count, width = values.shape
    keys = np.broadcast_to(indices, values.shape).astype(np.uint64) + np.uint64(index_key(0))
    return Rows(np.arange(count + 1) * width, keys.ravel(), values.astype(np.float32).ravel())


def dense(name: str, task: Task, values: Floats, labels: Floats) -> Case:
    return Case(name, task, table_rows(np.arange(values.shape[1]), values), labels.astype(np.float64))


def clicks(name: str, rng: np.random.Generator, count: int, sizes: Ints, base: float, pairs: int) -> Case:
    """Categorical fields with skewed popularity, some pairs of which interact at rank 4."""
    chosen = (rng.random((count, len(sizes))) ** 3 * sizes).astype(np.int64) + np.cumsum(sizes) - sizes
    odds = base + rng.normal(0, 1.3 / math.sqrt(len(sizes)), sizes.sum())[chosen].sum(axis=1)
    tastes = rng.normal(size=(sizes.sum(), 4))
    for _ in range(pairs):
        first, second = rng.choice(len(sizes), 2, replace=False)
        odds += 0.25 * (tastes[chosen[:, first]] * tastes[chosen[:, second]]).sum(axis=1)
    labels = (rng.random(count) < probabilities(odds)).astype(np.float64)
    return Case(name, "classification", table_rows(chosen, np.ones(chosen.shape)), labels)


def generated(seed: int) -> Iterator[Case]:
    from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

    rng = np.random.default_rng(seed)
    yield clicks("generated: rare positives", rng, 80_000, np.array([4, 20, 50, 200, 3000]), -6.5, 3)
    yield clicks("generated: short and wide", rng, 6000, np.geomspace(3, 30_000, 30).astype(int), -1.5, 6)
    x = rng.normal(size=(10_000, 4)) @ rng.normal(size=(4, 24)) / 2 + 0.4 * rng.normal(size=(10_000, 24))
    truth = x @ rng.normal(0, 0.5, 24) + (x @ rng.normal(0, 0.2, 24)) * (x @ rng.normal(0, 0.2, 24))
    units, noise = rng.lognormal(0, 2, 24), rng.normal(0, 0.5, len(x))
    yield dense(
        "generated: correlated", "classification", x * units, rng.random(len(x)) < probabilities(truth)
    )
    yield dense("generated: dense regression", "regression", (x + 3) * units, 10 + truth + noise)
    chosen = rng.integers(0, 40, (40_000, 3)) + np.arange(3) * 40
    effects = np.cumsum(rng.normal(0, 0.1, (200, 120)), axis=0)
    odds = effects[np.arange(len(chosen))[:, None] // 200, chosen].sum(axis=1)
    labels = (rng.random(len(odds)) < probabilities(odds)).astype(np.float64)
    yield Case("generated: slow drift", "classification", table_rows(chosen, np.ones(chosen.shape)), labels)
    for name, load in (
        ("breast cancer", load_breast_cancer),
        ("digits", load_digits),
        ("diabetes", load_diabetes),
    ):
        x, y = load(return_X_y=True)
        task: Task = "regression" if name == "diabetes" else "classification"
        order = rng.permutation(len(y))
        yield dense(
            f"scikit-learn: {name}", task, x[order], y[order] if task == "regression" else y[order] % 2
        )


def reported(task: Task, mean_loss: float) -> float:
    return math.sqrt(mean_loss) if task == "regression" else mean_loss


def best_of_vw(case: Case, every_run: bool) -> tuple[float, str]:
    results, loss = [], "squared" if case.task == "regression" else "logistic"
    slow = (np.diff(case.rows.bounds) ** 2).sum() > MOST_LRQ_PAIRS
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "stream.vw")
        write_vw_text(case.task, case.rows, case.labels, text)
        for flags in VW_RUNS:
            if every_run or not (slow and "lrq" in flags):
                learner = Workspace(f"-d {text} -c -b 22 --quiet --loss_function {loss} {flags}")
                results.append((reported(case.task, learner.get_sum_loss() / case.rows.size), flags))
                learner.finish()
    return min(result for result in results if math.isfinite(result[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--all", action="store_true", help="run --lrq on the wide streams too")
    parser.add_argument("--only", choices=["real", "other"], help="one of the two groups of streams")
    given = parser.parse_args()
    cases = [] if given.only == "real" else list(generated(given.seed))
    if given.only != "other":
        cases[:0] = [Case(s.name, s.task, *read_stream(s, data_folder() / s.file)) for s in STREAMS]
    lines = []
    for case in cases:
        scores = new_learner(Options(case.task)).run(case.rows, in_order(case.labels)).scores
        ours = reported(case.task, losses(case.task, scores, case.labels).mean())
        theirs, flags = best_of_vw(case, given.all)
        measure = "RMSE" if case.task == "regression" else "log loss"
        lines.append(
            [case.name, f"{case.rows.size:,}", measure, f"{ours:.4f}", f"{theirs:.4f}", f"`{flags}`"]
        )
    print_table(["Stream", "Events", "Measure", "occfm", "Vowpal Wabbit", "Its best run"], lines)


if __name__ == "__main__":
    main()
