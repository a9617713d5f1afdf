"""Vowpal Wabbit and LightGBM, test-then-train. Each gives one array of scores for each setting tried."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import lightgbm
import numpy as np
from scipy.sparse import csr_matrix, hstack
from vowpalwabbit import Workspace

from benchmarks.generated_streams import Case
from benchmarks.history_columns import history_columns
from benchmarks.late_labels import late_order, running_constant
from benchmarks.learner_peers import vw_lines
from occfm.features.design import design_matrix
from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.losses import losses

RATES = (0.1, 0.25, 0.5, 1, 2, 4, 8)
MOST_LRQ_PAIRS = 5_000_000
"""Past this, a run of `--lrq` takes many seconds, and is left out."""

REFITS, TREES, LEAVES = 20, 80, (7, 31)
FEWEST_TO_FIT = 64
LONG_STREAM = 200_000
"""A longer one gets half the refits, and only the larger trees."""


def vw_scores(case: Case, due: Ints) -> Iterator[Floats]:
    """Linear, `-q` and `--lrq`, each from the rate 1 outwards while the loss falls; then `--coin`."""
    lines = vw_lines(case.task, case.rows, case.labels, buckets=case.name == "Criteo")
    events, learns = late_order(due)
    if (due == np.arange(1, len(due) + 1)).all():  # One line then both tests and trains.
        text, scored = lines, np.ones(len(due), bool)
    else:
        operations = zip(events.tolist(), learns.tolist(), strict=True)
        text, scored = (
            [lines[at] if learn else lines[at].partition(" ")[2] for at, learn in operations],
            ~learns,
        )
    loss = "squared" if case.task == "regression" else "logistic"
    is_wide = (np.diff(case.rows.bounds) ** 2).sum() > MOST_LRQ_PAIRS
    with tempfile.TemporaryDirectory() as folder:
        data, predictions = Path(folder, "stream.vw"), Path(folder, "predictions")
        data.write_text("".join(text))

        def run(flags: str) -> Floats:
            Workspace(f"-d {data} -c -p {predictions} -b 22 --quiet --loss_function {loss} {flags}").finish()
            return np.fromfile(predictions, sep="\n")[scored]

        for model in ("", "-q aa") if is_wide else ("", "-q aa", "--lrq aa8"):
            best = run(f"{model} -l 1")
            for rates in (RATES[2::-1], RATES[4:]):
                for scores in (run(f"{model} -l {rate}") for rate in rates):
                    if (
                        not losses(case.task, scores, case.labels).sum()
                        < losses(case.task, best, case.labels).sum()
                    ):
                        break
                    best = scores
            yield best
        yield from (run("--coin"), run("-q aa --coin"))


def lightgbm_scores(case: Case, due: Ints) -> Iterator[Floats]:
    """On the features as they are."""
    return _refitted_trees(case, due, csr_matrix(design_matrix(case.rows)[1]))


def lightgbm_with_history_scores(case: Case, due: Ints) -> Iterator[Floats]:
    """On the features and `history_columns`."""
    history = csr_matrix(history_columns(case.rows, case.labels, due))
    return _refitted_trees(case, due, csr_matrix(hstack([design_matrix(case.rows)[1], history])))


def _refitted_trees(case: Case, due: Ints, matrix: csr_matrix) -> Iterator[Floats]:
    """Refitted on all the labels known, at even points and at the powers of two before the first."""
    count = case.rows.size
    refits, sizes = (REFITS // 2, LEAVES[1:]) if count > LONG_STREAM else (REFITS, LEAVES)
    even = np.linspace(0, count, refits + 1).astype(int)[1:]
    points = np.append(2 ** np.arange(int(np.log2(even[0])) + 1), even)
    constant = running_constant(case.task, case.labels, due)
    scores = {leaves: constant.copy() for leaves in sizes}
    objective = "regression" if case.task == "regression" else "binary"
    options = {
        "objective": objective,
        "lambda_l2": 5,
        "num_threads": 1,
        "force_row_wise": True,
        "verbose": -1,
    }
    for start, stop in itertools.pairwise(points):
        known = np.flatnonzero(due <= start)
        if len(known) >= FEWEST_TO_FIT and np.ptp(case.labels[known]) > 0 and start < stop:
            data = lightgbm.Dataset(matrix[known], case.labels[known], params=options)
            for leaves in sizes:
                model = lightgbm.train(options | {"num_leaves": leaves}, data, TREES)
                scores[leaves][start:stop] = model.predict(matrix[start:stop], raw_score=True, num_threads=1)
    yield from scores.values()
