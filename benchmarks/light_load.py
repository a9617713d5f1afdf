"""The CPU that a small application pays for: one shard at 100 events a second, and with no traffic.

With `--beside`, a checkout of another release runs at the same time, on the same traffic.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.latency import drive
from benchmarks.measure import print_table
from benchmarks.traffic import LABEL_DELAY, Traffic
from benchmarks.worker import cpu_seconds_of, fresh_deployment
from occfm.kernels.arrays import Floats
from tests.support.broker import any_broker
from tests.support.deployment import Deployment, RunningWorker

WARM_UP = 2 * LABEL_DELAY
"""In events. Each later one comes with a label for an earlier one."""
_WARM_UP_RATE = 5000
_SETTLE_S = 5.0


def cores_during(workers: Mapping[str, RunningWorker], work: Callable[[], object]) -> dict[str, float]:
    """The share of a core that each worker uses while `work` runs."""
    before = {name: cpu_seconds_of(worker.process.pid) for name, worker in workers.items()}
    began = time.perf_counter()
    work()
    seconds = time.perf_counter() - began
    return {
        name: (cpu_seconds_of(worker.process.pid) - before[name]) / seconds
        for name, worker in workers.items()
    }


def drive_all(
    deployments: Mapping[str, Deployment], traffic: Traffic, numbers: range, rate: int
) -> dict[str, Floats]:
    """Send the same events to each deployment at once, and return their latencies."""
    with ThreadPoolExecutor(len(deployments)) as pool:
        latencies = pool.map(lambda each: drive(each, traffic, numbers, rate), deployments.values())
        return dict(zip(deployments, latencies, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=100, help="events a second")
    parser.add_argument("--seconds", type=int, default=60, help="of traffic, and then of none")
    parser.add_argument("--beside", type=Path, metavar="FOLDER", help="a checkout of another release")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the workers")
    arguments = parser.parse_args()
    rate, seconds = arguments.rate, arguments.seconds
    releases = {"occfm run": None}
    if arguments.beside:
        releases["The other release"] = arguments.beside.resolve()
    measured = range(WARM_UP, WARM_UP + rate * seconds)
    traffic = Traffic(measured.stop)
    latencies: dict[str, Floats] = {}
    with any_broker() as bootstrap, ExitStack() as stack:
        deployments = {name: stack.enter_context(fresh_deployment(bootstrap)) for name in releases}
        workers = {name: deployments[name].start(*arguments.set, release=releases[name]) for name in releases}
        drive_all(deployments, traffic, range(WARM_UP), _WARM_UP_RATE)
        busy = cores_during(
            workers, lambda: latencies.update(drive_all(deployments, traffic, measured, rate))
        )
        time.sleep(_SETTLE_S)
        idle = cores_during(workers, lambda: time.sleep(seconds))
    print(f"{rate:,} generated events a second for {seconds} s, and then none for as long.\n")
    print_table(
        ["Worker", f"Cores at {rate:,} a second", "Median latency", "p99", "Cores when idle"],
        [
            [
                name,
                f"{busy[name]:.3f}",
                *(f"{1000 * latency:.0f} ms" for latency in np.quantile(latencies[name], [0.5, 0.99])),
                f"{idle[name]:.4f}",
            ]
            for name in releases
        ],
    )


if __name__ == "__main__":
    main()
