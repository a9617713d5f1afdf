"""What four shards gain by merging, and what it costs, in one process. Events go to shards at random."""

import math
import time
from typing import NamedTuple

import numpy as np

from benchmarks.learner_peers import STREAMS, read_stream
from benchmarks.measure import data_folder, print_table
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options, Task, Turns
from occfm.solvers.losses import losses


class Run(NamedTuple):
    loss: float
    learning_seconds: float
    merging_seconds: float


def run_shards(task: Task, rows: Rows, labels: Floats, shards: int, every: int | None, late: int = 0) -> Run:
    """Shards share after `every` events in all, or never. Shares arrive `late` rounds afterwards."""
    learners = [Adaptive(Options(task)) for _ in range(shards)]
    for shard, learner in enumerate(learners if every else []):
        learner.join_shards(shard, shards)
    owners, scores = np.random.default_rng(0).integers(0, shards, rows.size), np.empty(rows.size)
    rounds, learning, merging, length = [], 0.0, 0.0, every or 4000
    for start in range(0, rows.size, length):
        started = time.process_time()
        for shard, learner in enumerate(learners):
            own = start + np.flatnonzero(owners[start : start + length] == shard)
            scores[own] = learner.run(rows, Turns(own, labels[own], np.ones(len(own)), own < 0)).scores
        learned = time.process_time()
        if every:
            rounds.append([learner.share() for learner in learners])
            for peer, share in enumerate(rounds.pop(0) if len(rounds) > late else []):
                for learner in learners[:peer] + learners[peer + 1 :]:
                    learner.absorb(peer, share)
        learning, merging = learning + learned - started, merging + time.process_time() - learned
    loss = float(losses(task, scores, labels).mean())
    return Run(math.sqrt(loss) if task == "regression" else loss, learning, merging)


def main() -> None:
    lines = []
    for stream in STREAMS:
        if stream.name not in ("MovieLens-100K", "MovieLens-100K by time", "Frappe"):
            continue
        data = stream.task, *read_stream(stream, data_folder() / stream.file)
        run_shards(*data, 2, 20_000)  # Compiles or loads the kernels.
        one, apart = run_shards(*data, 1, None), run_shards(*data, 4, None)
        for every, late in (4000, 0), (4000, 1), (1000, 1):
            merged = run_shards(*data, 4, every, late)
            closed = (apart.loss - merged.loss) / (apart.loss - one.loss)
            figures = [f"{run.loss:.4f}" for run in (one, apart, merged)]
            cost = merged.merging_seconds / len(data[2]) * 1e6
            lines.append([stream.name, f"{every:,}", late, *figures, f"{closed:.0%}", f"{cost:.2f}"])
    header = ["Stream", "Events a round", "Rounds late", "One", "Four apart", "Four merging", "Gap closed"]
    print_table([*header, "Merging, µs an event"], lines)


if __name__ == "__main__":
    main()
