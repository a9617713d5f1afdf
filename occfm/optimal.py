"""The paper's regret: against the best fixed matrix in the ball, chosen in hindsight."""

from occfm.arrays import Floats
from occfm.batch.solver import solve
from occfm.learner import Factors, Task
from occfm.rows import Rows


def optimal_regret(
    task: Task, rows: Rows, labels: Floats, weights: Floats, online_loss: float, radius: float, start: Factors
) -> tuple[float, float]:
    """A lower and an upper bound, given every example's features as they were scaled at the time.

    `start` is today's model, so the lower bound is never less than the regret against that.
    """
    solution = solve(task, rows, labels, radius, weights=weights, start=start)
    return online_loss - solution.loss, online_loss - solution.bound
