"""What challengers, segments and a dropped feature cost, and how often a comparison and the guard err."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks.measure import cpu_seconds, print_table
from benchmarks.steering_comparison import print_false_alarms, print_gains
from benchmarks.steering_guard import print_launches, print_streams
from occfm.solvers.losses import losses, probabilities
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import shop, table_of, with_late_labels


def _costs(repeats: int) -> Iterator[list[str]]:
    """For each setup: the engine's CPU time for an event, and its ratio to that of the defaults."""
    random = np.random.default_rng(0)
    count = 100_000
    columns = {f"f{field}": random.zipf(1.3, count) % (50 if field < 2 else 5000) for field in range(15)}
    columns |= {f"x{field}": random.lognormal(size=count) for field in range(5)}
    labels = random.random(count) < 0.1 + 0.3 * ((columns["f0"] + columns["f1"]) % 2)
    steps = with_late_labels(table_of(columns, labels), 5000, step=2000)
    cases: dict[str, dict[str, Any]] = {
        "The defaults": {},
        "Without the guard and names": {"guard": {"action": "off"}, "explain": {"names": 0}},
        "Two segments": {"metrics": {"segments": ["f0", "f1"]}},
        "A challenger": {"challengers": {"twin": {}}},
        "A challenger that ignores a field": {"challengers": {"twin": {"ignore": ["f2"]}}},
    }
    # The engines take each step in turn, so that a busy spell of the machine falls on all alike.
    seconds: dict[str, list[float]] = {name: [] for name in (*cases, "The model's own part")}
    for _ in range(repeats + 1):
        engines = {name: Engine(EngineSettings.model_validate(case)) for name, case in cases.items()}
        spent = dict.fromkeys(seconds, 0.0)
        _time_the_model(engines["The defaults"], spent)
        for step in steps:
            for name, engine in engines.items():
                spent[name] += cpu_seconds(partial(engine.step, step)) + cpu_seconds(engine.statistics)
        for name in seconds:
            seconds[name].append(spent[name])
    for name, runs in seconds.items():
        ratios = [run / usual for run, usual in zip(runs[1:], seconds["The defaults"][1:], strict=True)]
        yield [name, f"{median(runs[1:]) / count * 1e6:.2f}", f"{median(ratios):.3f}"]


def _time_the_model(engine: Engine, spent: dict[str, float]) -> None:
    run = engine.learner.run

    def timed(*arguments: Any) -> Any:
        outcomes = []
        spent["The model's own part"] += cpu_seconds(lambda: outcomes.append(run(*arguments)))
        return outcomes[0]

    engine.learner.run = timed  # type: ignore[method-assign, assignment]


def _drop_lines(count: int = 60_000, window: int = 10_000) -> Iterator[list[str]]:
    """`slot` goes for the last `window` events, none of whose labels comes in time to help."""
    columns, labels = shop(count)
    kept = count - window
    rest = {name: column for name, column in columns.items() if name != "slot"}
    last = table_of(rest, labels).slice(kept, count)
    for name, before, ignore in (
        ("Dropped, and refitted", columns, ["slot"]),
        ("Gone from the events, with no refit", columns, []),
        ("Never there", rest, []),
    ):
        engine = Engine(EngineSettings())
        for step in with_late_labels(table_of(before, labels).slice(0, kept), window):
            engine.step(step)
        engine.reconfigure(EngineSettings.model_validate({"model": {"ignore": ignore}}))
        unlabelled = replace(last, label=np.full(window, np.nan))
        scores = engine.step(StepInput({0: unlabelled}, {}, Watermarks(0))).predictions.score
        calibration = probabilities(scores).mean() / last.label.mean()
        loss = losses("classification", scores, last.label).mean()
        yield [name, f"{calibration:.3f}", f"{loss:.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "twins", "gain", "drop", "guard", "launch"])
    parser.add_argument("--runs", type=int, default=200)
    arguments = parser.parse_args()
    if "cost" in arguments.parts:
        print_table(["Engine", "CPU µs for each event", "Ratio"], _costs(5))
    if "twins" in arguments.parts:
        print_false_alarms(arguments.runs)
    if "gain" in arguments.parts:
        print_gains(arguments.runs)
    if "drop" in arguments.parts:
        print_table(["The strongest feature is", "Calibration", "Log loss"], _drop_lines())
    if "guard" in arguments.parts:
        print_streams()
    if "launch" in arguments.parts:
        print_launches(arguments.runs // 10)


if __name__ == "__main__":
    main()
