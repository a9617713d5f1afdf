"""Events per CPU second of `occfm run` on a real broker, beside three loops written by hand.

Each drains a backlog of the same bytes, with one label for each event, and commits transactions. CPU time
counts every thread, librdkafka's too, and leaves out start-up.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import psutil
from confluent_kafka import Producer

from benchmarks import worker_peers
from benchmarks.measure import print_table, run_child
from benchmarks.traffic import LABEL_DELAY, PARTITIONS, Traffic
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.clients import producer_config
from occfm_worker.settings.kafka import KafkaSettings
from tests.support.broker import any_broker
from tests.support.deployment import Deployment, RunningWorker, now_ms
from tests.support.topics import read_topic

WARM_UP = 20_000
_EVENTS_PER_MS = 10

# Each peer with its title, and the share of the events that it gets, which makes all take about as long.
_PEERS = {
    "constant": ("Consume both topics, produce a constant", 1.0),
    "fastavro": ("confluent-kafka and fastavro, no learner", 0.2),
    "river": ("The same with River's FM, 8 factors", 0.002),
}


@contextmanager
def fresh_deployment(bootstrap: str) -> Iterator[Deployment]:
    with tempfile.TemporaryDirectory() as folder, Deployment(bootstrap, folder) as deployment:
        # A killed worker would leave its cache in the temporary folder.
        yield deployment.configure({"checkpoint.cache": f"{folder}/cache"}).create_topics(PARTITIONS)


def cpu_seconds_of(pid: int) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def stage(deployment: Deployment, traffic: Traffic, numbers: range, first_ms: int) -> Producer:
    """Sends events and labels in an open transaction, whose commit then reveals the whole backlog at once."""
    kafka = KafkaSettings(bootstrap_servers=deployment.bootstrap)
    patient = {"queue.buffering.max.messages": 0, "transaction.timeout.ms": 900_000}
    producer = Producer(producer_config(kafka, f"{deployment.application}-traffic") | patient)
    producer.init_transactions()
    producer.begin_transaction()
    for number in numbers:
        traffic.send_event(producer, deployment.topics, number, first_ms + number // _EVENTS_PER_MS)
        label_ms = first_ms + (number + LABEL_DELAY) // _EVENTS_PER_MS
        traffic.send_label(producer, deployment.topics, number, label_ms)
    producer.flush()
    return producer


class Run(NamedTuple):
    """How the worker drained a backlog."""

    per_cpu_second: float
    per_second: float
    """By the clock."""
    resident_bytes: int


def await_examples(worker: RunningWorker, count: int) -> None:
    # The worker pays for each scrape, so they are few.
    worker.wait_for(lambda: worker.metric("occfm_examples_total") == count, "the backlog", 900, every=0.5)


def last_step_ms(deployment: Deployment) -> int:
    """When the last step that took records had been computed. Polling the metrics would be too coarse."""
    times_ms = []
    for message in read_topic(deployment.bootstrap, deployment.topics.journal):
        spans = Entry.decode(message.value()).spans
        if any(span.accepted for of_role in spans.values() for span in of_role.values()):
            times_ms.append(int(message.timestamp()[1]))
    return max(times_ms)


def measure_worker(bootstrap: str, traffic: Traffic, events: int, overrides: list[str]) -> Run:
    total = WARM_UP + events
    first_ms = now_ms() - (total + LABEL_DELAY) // _EVENTS_PER_MS
    with fresh_deployment(bootstrap) as deployment:
        stage(deployment, traffic, range(WARM_UP), first_ms).commit_transaction()
        worker = deployment.start(*overrides)
        await_examples(worker, WARM_UP)
        backlog = stage(deployment, traffic, range(WARM_UP, total), first_ms)
        before = cpu_seconds_of(worker.process.pid)
        began_ms = now_ms()
        backlog.commit_transaction()
        await_examples(worker, total)
        seconds = cpu_seconds_of(worker.process.pid) - before
        if worker.metric("occfm_predictions_total") != total:
            raise SystemExit("the worker did not predict each event once")
        wall_seconds = (last_step_ms(deployment) - began_ms) / 1000
        resident_bytes = psutil.Process(worker.process.pid).memory_info().rss
        return Run(events / seconds, events / wall_seconds, resident_bytes)


def measure_peer(bootstrap: str, traffic: Traffic, events: int, peer: str) -> float:
    with fresh_deployment(bootstrap) as deployment:
        stage(deployment, traffic, range(events), now_ms()).commit_transaction()
        cost = run_child(worker_peers.command(peer, bootstrap, deployment.application, 2 * events))
        return events / float(cost.output)


def compare(bootstrap: str, shape: str, events: int, repeats: int, overrides: list[str]) -> None:
    traffic = Traffic(WARM_UP + events, indexed=shape == "indexed")
    rates: dict[str, list[float]] = defaultdict(list)
    runs = []
    for _ in range(repeats):  # In turns, so that a busy spell of the machine falls on all alike.
        runs.append(measure_worker(bootstrap, traffic, events, overrides))
        rates["occfm run"].append(runs[-1].per_cpu_second)
        for peer, (title, share) in _PEERS.items():
            rates[title].append(measure_peer(bootstrap, traffic, max(round(events * share), 500), peer))
    print(
        f"{events:,} generated events, each with 20 {shape} features in "
        f"{traffic.bytes_per_event:.0f} bytes. The worker ended at {runs[-1].resident_bytes / 2**20:.0f} MiB."
    )
    overlap = median(run.per_second / run.per_cpu_second for run in runs)
    print(
        f"By the clock it took {median(run.per_second for run in runs):,.0f} events a second, which is "
        f"{overlap:.2f} times its rate for each CPU second.\n"
    )
    ours = median(rates["occfm run"])
    print_table(
        ["Loop", "Events per CPU second", "Range", "occfm, as a ratio"],
        [
            (
                title,
                f"{median(each):,.0f}",
                f"{min(each):,.0f} to {max(each):,.0f}",
                f"{ours / median(each):.2f}×",
            )
            for title, each in rates.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each loop; the median counts")
    parser.add_argument("--features", choices=["named", "indexed"], action="append", help="default: both")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the worker")
    arguments = parser.parse_args()
    with any_broker() as bootstrap:
        for shape in arguments.features or ["named", "indexed"]:
            compare(bootstrap, shape, arguments.events, arguments.repeats, arguments.set)


if __name__ == "__main__":
    main()
