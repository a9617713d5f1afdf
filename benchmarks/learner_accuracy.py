"""The default solver with instant and with late labels, beside its baselines and tuned peers."""

import argparse

import numpy as np

from benchmarks.generated_streams import Case, generated
from benchmarks.late_labels import late_by, late_scores, running_constant
from benchmarks.learner_peers import ID_STREAMS, STREAMS, TIMED_STREAMS, read_stream, true_times
from benchmarks.measure import data_folder, print_table
from benchmarks.tuned_peers import lightgbm_scores, lightgbm_with_history_scores, vw_scores
from occfm.kernels.arrays import Ints
from occfm.solvers.learner import Options
from occfm.solvers.registry import new_learner

LATE = 1000
"""A stream shorter than ten times this gets a tenth of its length."""


def line(case: Case, due: Ints, peers: bool) -> list[str]:
    solvers = [new_learner(Options(case.task, solver)) for solver in ("adaptive", "hedged", "linear")]
    figures = [case.loss(late_scores(solver, case.rows, case.labels, due)) for solver in solvers]
    figures.append(case.loss(running_constant(case.task, case.labels, due)))
    for peer in (vw_scores, lightgbm_scores, lightgbm_with_history_scores) if peers else ():
        figures.append(np.nanmin([case.loss(scores) for scores in peer(case, due)]))
    return [f"{figure:.{4 if figure > 0.05 else 5}f}" for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="draws other generated streams")
    parser.add_argument("--only", nargs="*", help="the streams whose names hold any of these words")
    parser.add_argument("--no-peers", action="store_true", help="they take nearly all of the time")
    given = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return not given.only or any(word in name for word in given.only)

    cases = [
        Case(stream.name, stream.task, *read_stream(stream, data_folder() / stream.file), true_times(stream))
        for stream in (*ID_STREAMS, *TIMED_STREAMS, *STREAMS)
        if is_wanted(stream.name)
    ]
    lines = []
    for case in (*cases, *(case for case in generated(given.seed) if is_wanted(case.name))):
        count, late = case.rows.size, min(LATE, case.rows.size // 10)
        arrivals = {"at once": late_by(0, count), f"{late:,} late": late_by(late, count)}
        arrivals |= {} if case.true_times is None else {"true times": case.true_times}
        if case.name == "News":  # A label that came at once would tell of the rest of its list.
            del arrivals["at once"]
        lines += [[case.name, name, *line(case, due, not given.no_peers)] for name, due in arrivals.items()]
    peers = [] if given.no_peers else ["Vowpal Wabbit", "LightGBM", "LightGBM with history"]
    print_table(["Stream", "Labels", "occfm", "`hedged`", "Linear", "Constant", *peers], lines)


if __name__ == "__main__":
    main()
