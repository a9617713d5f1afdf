"""How regret against the best fixed matrix grows with T, for the published solver and the default one.

Writes docs/regret.svg. Regret is taken at its upper bound, so no error of the batch solver flatters it.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measure import ROOT, print_table
from occfm.analysis.best_fixed.solver import solve
from occfm.analysis.synthetic import ClickStream
from occfm.kernels.arrays import Floats
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import losses
from occfm.solvers.registry import new_learner

HORIZONS = 2 ** np.arange(8, 16)
FITTED = HORIZONS >= 2**11
RADII = (10.0, 100.0)
"""The stream's true model lies far outside the first ball, and inside the second."""
COLOURS = {"ocg": "#c2410c", "adaptive": "#1d4ed8"}


def regret_bounds(solver: str, radius: float, seed: int) -> Floats:
    """The lower and the upper bound at each horizon."""
    clicks = ClickStream(seed, users=10, items=8).take(HORIZONS[-1])
    turns = in_order(clicks.labels)
    learner = new_learner(Options("classification", solver, radius=radius, block=1))
    scores, scaled = learner.run(clicks.rows, turns._replace(capture=~turns.capture))
    online = losses("classification", scores, clicks.labels).cumsum()
    bounds, best = [], None
    for horizon in HORIZONS.tolist():
        rows, labels = scaled.slice(0, horizon), clicks.labels[:horizon]
        best, loss, bound = solve("classification", rows, labels, radius, start=best, iterations=200)
        bounds.append((online[horizon - 1] - loss, online[horizon - 1] - bound))
    return np.array(bounds)


def exponent(regrets: Floats) -> float:
    return float(np.polyfit(np.log(HORIZONS[FITTED]), np.log(regrets[FITTED]), 1)[0])


def plot(curves: dict[tuple[float, str], Floats], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(RADII), sharey=True)
    for radius, panel in zip(RADII, panels, strict=True):
        for solver, colour in COLOURS.items():
            upper = curves[radius, solver]
            panel.loglog(
                HORIZONS, upper, "o-", color=colour, label=f"{solver}: exponent {exponent(upper):.2f}"
            )
        anchor = curves[radius, "ocg"][FITTED][0]
        guide = anchor * (HORIZONS[FITTED] / HORIZONS[FITTED][0]) ** 0.75
        panel.loglog(HORIZONS[FITTED], guide, "--", color="gray", label="$T^{3/4}$")
        panel.set(title=f"radius {radius:g}", xlabel="examples, T")
        panel.legend(frameon=False, loc="upper left")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("regret against the best fixed matrix")
    with rc_context({"svg.hashsalt": "occfm"}):  # So that equal figures give an equal file.
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="how many streams to average over")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "regret.svg")
    arguments = parser.parse_args()
    curves, table = {}, []
    for radius, solver in itertools.product(RADII, COLOURS):
        runs = np.array([regret_bounds(solver, radius, seed) for seed in range(arguments.seeds)])
        lower, upper = runs.mean(axis=0).T
        curves[radius, solver] = upper
        table.append(
            (f"{radius:g}", solver, f"{lower[-1]:,.0f} to {upper[-1]:,.0f}", f"{exponent(upper):.2f}")
        )
    print_table(("Radius", "Solver", f"Regret at T = {HORIZONS[-1]:,}", "Exponent"), table)
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
