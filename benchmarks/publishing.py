"""A follower's age, and the bytes published, behind a real worker with a million features."""

import argparse
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import fastavro
import numpy as np
from confluent_kafka import Producer

import occfm
from benchmarks import ranking
from benchmarks.measure import print_table
from benchmarks.traffic import encode
from benchmarks.worker import cpu_seconds_of, fresh_deployment
from occfm.solvers.saving import save_model
from tests.support.broker import any_broker
from tests.support.deployment import Deployment

INTERVAL_S = 2
_DISTINCT_EVENTS = 200_000
"""They come round again, but not within ten intervals."""
_SAMPLES_IN_A_SECOND = 20
_KINDS = ("published", "change"), ("published", "whole"), ("checkpoints", "model"), ("checkpoints", "engine")


def configure(deployment: Deployment) -> None:
    schema, model = deployment.folder / "impression.avsc", deployment.folder / "model.safetensors"
    schema.write_text(json.dumps(ranking.SCHEMA))
    save_model(ranking.trained(), model)
    features = ranking.MAPPING | {"schema_file": schema, "label": "clicked"}
    deployment.configure(
        {"input.features": features, "labels.mode": "inline", "model.warm_start": model}
        | {"publish.interval": f"{INTERVAL_S}s", "checkpoint.interval": "30s", "checkpoint.keep": 2}
    )


def note_sizes(store: Path, sizes: dict[Path, int]) -> None:
    for folder, _, files in os.walk(store):
        for path in (Path(folder, name) for name in files if name.endswith(".safetensors")):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=10_000, help="events a second")
    parser.add_argument("--seconds", type=int, default=180, help="enough for two more whole models")
    arguments = parser.parse_args()
    schema = fastavro.parse_schema(ranking.SCHEMA)
    events = [encode(schema, each) for each in ranking.impressions(_DISTINCT_EVENTS, seed=2)]
    with any_broker() as bootstrap, fresh_deployment(bootstrap) as deployment:
        configure(deployment)
        worker, store = deployment.start(), Path(deployment.settings["checkpoint.store"])
        scorer = deployment.enter_context(occfm.Scorer.follow(store, deployment.application, timeout=300))
        producer = Producer({"bootstrap.servers": bootstrap, "queue.buffering.max.messages": 0})
        ages, sizes, sent = [], dict[Path, int](), 0
        note_sizes(store, first := dict[Path, int]())
        began, busy_s = time.perf_counter(), cpu_seconds_of(worker.process.pid)
        while (elapsed := time.perf_counter() - began) < arguments.seconds:
            for number in range(sent, sent := int(elapsed * arguments.rate)):
                producer.produce(deployment.topics.features, events[number % len(events)], str(number))
            producer.poll(0)
            ages.append(scorer.age)
            note_sizes(store, sizes)
            time.sleep(1 / _SAMPLES_IN_A_SECOND)
        learned, busy_s = worker.metric("occfm_examples_total"), cpu_seconds_of(worker.process.pid) - busy_s
        producer.flush()
    sizes = {path: size for path, size in sizes.items() if path not in first}
    changes, wholes, models, engines = (
        [size for path, size in sizes.items() if folder == path.parts[-3] and name in path.name]
        for folder, name in _KINDS
    )
    each = (sum(changes) + sum(wholes)) / (elapsed / INTERVAL_S)
    checkpoint = np.mean(models) + np.mean(engines)
    print(f"{learned / elapsed:,.0f} events learned a second, on {busy_s / elapsed:.2f} cores.\n")
    quantiles = np.quantile(ages, [0.5, 0.99, 1])
    print_table(
        ["Follower's age", "Median", "p99", "Worst"], [["Seconds", *(f"{age:.1f}" for age in quantiles)]]
    )
    print_table(
        [f"Every {INTERVAL_S} s", "MB", "Ratio"],
        [
            [
                f"Published, with {len(wholes)} whole of {np.mean(wholes) / 1e6:.0f} MB",
                f"{each / 1e6:.1f}",
                "1",
            ],
            ["A checkpoint, on average", f"{checkpoint / 1e6:,.0f}", f"{checkpoint / each:.1f}"],
        ],
    )


if __name__ == "__main__":
    main()
