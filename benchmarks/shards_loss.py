"""On a real broker: how much of the gap in loss between isolated shards and one learner merging closes."""

import argparse
import itertools
import math
import time

from confluent_kafka import Producer

from benchmarks.measure import data_folder, print_table
from benchmarks.shards import SHARDS, await_examples, total, workers_on
from tests.support import messages
from tests.support.broker import any_broker
from tests.support.deployment import now_ms
from tests.support.stream import frappe, movielens

Examples = list[tuple[list[int], float]]


def mean_loss(
    bootstrap: str, examples: Examples, task: str, shards: int, rate: int | None, delay: int
) -> float:
    """With labels `delay` events late. Given a `rate`, events come that fast and the shards merge."""
    settings = {
        "task": task,
        "labels.mode": "explicit" if delay else "inline",
        "shards": shards,
        "sharing.enabled": rate is not None,
    }
    # The same 4,000 events between two merges, however fast the run.
    settings |= {"sharing.interval": f"{4_000_000 // rate}ms", "sharing.examples": 500} if rate else {}
    with workers_on(bootstrap, settings, min(shards, 2)) as (deployment, workers):
        producer = Producer(
            {"bootstrap.servers": bootstrap, "enable.idempotence": True, "queue.buffering.max.messages": 0}
        )
        first_ms, began = now_ms() - len(examples) - delay, time.monotonic()

        def send_label(number: int) -> None:
            label = messages.label(number, first_ms + number + delay, examples[number][1])
            producer.produce(deployment.topics.labels, partition=number % shards, **label)

        for number, (indices, label) in enumerate(examples):
            fields = {"indices": indices, "values": [1.0] * len(indices), "label": None if delay else label}
            event = messages.event(number, first_ms + number, **fields)
            producer.produce(deployment.topics.features, partition=number % shards, **event)
            if 0 < delay <= number:
                send_label(number - delay)
            if rate and number % 100 == 0:
                time.sleep(max(0.0, began + number / rate - time.monotonic()))
        for number in range(len(examples) - delay, len(examples)):
            send_label(number)
        producer.flush()
        await_examples(workers, len(examples))
        loss = sum(worker.metric("occfm_loss_total", predictor="model") for worker in workers)
        loss /= total(workers, "occfm_example_weight_total")
    return math.sqrt(loss) if task == "regression" else float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=5000, help="events a second while merging")
    rate, folder = parser.parse_args().rate, data_folder()
    streams = {
        "MovieLens-100K, file order (RMSE)": (movielens(folder), "regression"),
        "MovieLens-100K, time order (RMSE)": (movielens(folder, in_time_order=True), "regression"),
        "Frappe (log loss)": (frappe(folder), "classification"),
    }
    rows = []
    with any_broker() as bootstrap:
        for (name, stream), delay in itertools.product(streams.items(), (0, 1000)):
            one, isolated, merging = (
                mean_loss(bootstrap, *stream, *layout, delay)
                for layout in ((1, None), (SHARDS, None), (SHARDS, rate))
            )
            closed = (isolated - merging) / (isolated - one)
            rows.append(
                [name, f"{delay:,}", f"{one:.4f}", f"{isolated:.4f}", f"{merging:.4f}", f"{closed:.0%}"]
            )
    print_table(["Stream", "Labels late", "One learner", "Four isolated", "Four merging", "Gap closed"], rows)


if __name__ == "__main__":
    main()
