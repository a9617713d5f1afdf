"""On a real broker: what shards cost in CPU time, and how long a standby needs to take over."""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.measure import print_table
from benchmarks.traffic import LABEL_DELAY, Traffic
from benchmarks.worker import WARM_UP, cpu_seconds_of, stage
from tests.support.broker import any_broker
from tests.support.deployment import Deployment, RunningWorker, now_ms
from tests.support.waiting import wait_for

SHARDS = 4
_LAYOUTS = ((1, 1), (SHARDS, SHARDS), (SHARDS, 1))
# Checkpoints go by the clock, so shards that outnumber the cores write more of them for each event.
_CHECKPOINTS: dict[str, dict[str, object]] = {"As by default": {}, "None": {"checkpoint.max_replay": "5m"}}


@contextmanager
def workers_on(
    bootstrap: str, settings: dict[str, object], count: int
) -> Iterator[tuple[Deployment, list[RunningWorker]]]:
    """Workers among which the shards have come to rest."""
    with tempfile.TemporaryDirectory() as folder, Deployment(bootstrap, folder, settings) as deployment:
        deployment.create_topics(SHARDS)
        workers = [deployment.start(wait=False) for _ in range(count)]
        shards = deployment.settings.get("shards", 1)

        def is_spread() -> bool:
            replies = [worker.wait_for(lambda w=worker: w.get("/readyz"), "a reply") for worker in workers]
            held = [len(json.loads(body)["shards"]) for status, body in replies if status == 200]
            return len(held) == count and sum(held) == shards and max(held) - min(held) <= 1

        wait_for(is_spread, "the shards to be dealt out", 600, every=0.2)
        yield deployment, workers


def total(workers: list[RunningWorker], metric: str) -> float:
    return float(sum(worker.metric(metric) for worker in workers))


def await_examples(workers: list[RunningWorker], count: int) -> None:
    workers[0].wait_for(lambda: total(workers, "occfm_examples_total") >= count, "the backlog", 900, every=1)


def cpu_cost(
    bootstrap: str, traffic: Traffic, events: int, settings: dict[str, object], shards: int, processes: int
) -> float:
    """Microseconds for each event, over all processes."""
    first_ms = now_ms() - (WARM_UP + events + LABEL_DELAY) // 10
    with workers_on(bootstrap, settings | {"shards": shards}, processes) as (deployment, workers):
        stage(deployment, traffic, range(WARM_UP), first_ms).commit_transaction()
        await_examples(workers, WARM_UP)
        if shards > 1:  # Merging has kernels of its own to load.
            wait_for(lambda: all(worker.metric("occfm_merges_total") for worker in workers), "a merge", 600)
        backlog = stage(deployment, traffic, range(WARM_UP, WARM_UP + events), first_ms)
        merges = total(workers, "occfm_merges_total")
        before = sum(cpu_seconds_of(worker.process.pid) for worker in workers)
        backlog.commit_transaction()
        await_examples(workers, WARM_UP + events)
        seconds = sum(cpu_seconds_of(worker.process.pid) for worker in workers) - before
        if shards > 1 and total(workers, "occfm_merges_total") == merges:
            raise SystemExit("no share was absorbed during the run: give it more --events")
        return 1e6 * seconds / events


def compare_layouts(bootstrap: str, traffic: Traffic, events: int, repeats: int) -> None:
    costs = np.empty((repeats, len(_CHECKPOINTS), len(_LAYOUTS)))
    for repeat, mode, layout in np.ndindex(costs.shape):  # In turns, so that a busy spell falls on all.
        settings = list(_CHECKPOINTS.values())[mode]
        costs[repeat, mode, layout] = cpu_cost(bootstrap, traffic, events, settings, *_LAYOUTS[layout])
    print(f"CPU µs an event, on a backlog of {events:,} generated events.\n")
    print_table(
        ["Checkpoints", *(f"Shards {shards}, workers {workers}" for shards, workers in _LAYOUTS)],
        [
            [name, *(f"{cost:.1f} ({cost / medians[0]:.2f}×)" for cost in medians)]
            for name, medians in zip(_CHECKPOINTS, np.median(costs, axis=0), strict=True)
        ],
    )


def takeover(bootstrap: str, traffic: Traffic, events: int) -> list[str]:
    """With default settings, kill the worker after this many events, and time the next prediction."""
    first_ms = now_ms() - (events + LABEL_DELAY) // 10
    with workers_on(bootstrap, {}, 2) as (deployment, workers):
        standby, active = sorted(workers, key=lambda worker: "standby" not in worker.get("/readyz")[1])
        stage(deployment, traffic, range(events), first_ms).commit_transaction()
        await_examples([active], events)
        saved = active.metric("occfm_checkpoints_total")
        waiting = stage(deployment, traffic, range(events, events + 100), first_ms)
        active.kill()
        killed = time.monotonic()
        waiting.commit_transaction()
        standby.wait_for(lambda: "standby" not in standby.get("/readyz")[1], "the shard", every=0.05)
        assigned_s = time.monotonic() - killed
        standby.wait_for_metric("occfm_predictions_total", 1)
        predicting_s = time.monotonic() - killed
        steps = re.findall(r"after repeating (\d+) steps", standby.log.read_text())[-1]
    return [f"{events:,}", f"{saved:.0f}", steps, f"{assigned_s:.1f} s", f"{predicting_s:.1f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=800_000)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each layout; the median counts")
    parser.add_argument("--only", choices=["cpu", "takeover"])
    arguments = parser.parse_args()
    traffic = Traffic(WARM_UP + arguments.events, indexed=False)
    with any_broker() as bootstrap:
        if arguments.only != "takeover":
            compare_layouts(bootstrap, traffic, arguments.events, arguments.repeats)
        if arguments.only != "cpu":
            print("Time from SIGKILL.\n")
            print_table(
                ["Events before", "Checkpoints before", "Steps repeated", "Shard assigned", "Predicting"],
                [takeover(bootstrap, traffic, events) for events in (1000, arguments.events)],
            )


if __name__ == "__main__":
    main()
