"""Time from an event to its readable prediction, at a steady rate on a real broker.

An event's clock starts when it is due, even if the sender is late, and stops when a `read_committed`
consumer has its prediction. The peer answers with a constant, so its time is that of Kafka's transactions.
"""

import argparse
import subprocess
import time

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks import worker_peers
from benchmarks.measure import ROOT, print_table
from benchmarks.traffic import LABEL_DELAY, Traffic
from benchmarks.worker import cpu_seconds_of, fresh_deployment
from occfm.kernels.arrays import Floats
from occfm_worker.kafka.clients import consumer_config, producer_config
from occfm_worker.settings.kafka import KafkaSettings
from tests.support.broker import any_broker
from tests.support.deployment import Deployment, now_ms

WARM_UP_S = 10


def drive(deployment: Deployment, traffic: Traffic, numbers: range, rate: int) -> Floats:
    """Sends these events on schedule, and returns each one's latency in seconds."""
    kafka, topics = KafkaSettings(bootstrap_servers=deployment.bootstrap), deployment.topics
    producer = Producer(producer_config(kafka) | {"queue.buffering.max.messages": 0})
    consumer = Consumer(
        consumer_config(kafka, "latency") | {"enable.partition.eof": False, "fetch.min.bytes": 1}
    )
    predictions = TopicPartition(topics.predictions, 0, OFFSET_BEGINNING)
    predictions.offset = consumer.get_watermark_offsets(predictions, timeout=60)[1]
    consumer.assign([predictions])
    for topic in (topics.features, topics.labels):
        producer.list_topics(topic, timeout=60)
    producer.poll(1)  # An idempotent producer needs a moment to get its id.

    arrivals = np.full(len(numbers), np.nan)
    started, first_ms = time.perf_counter(), now_ms()
    sent = received = 0
    while received < len(numbers):
        elapsed = time.perf_counter() - started
        if elapsed > len(numbers) / rate + 300:
            raise SystemExit(f"{len(numbers) - received} predictions never came")
        due = min(int(elapsed * rate) + 1, len(numbers))
        for place in range(sent, due):
            time_ms = first_ms + 1000 * place // rate
            traffic.send_event(producer, topics, numbers[place], time_ms)
            if numbers[place] >= LABEL_DELAY:
                traffic.send_label(producer, topics, numbers[place] - LABEL_DELAY, time_ms)
        sent = due
        producer.poll(0)
        places = [int(message.key()) - numbers.start for message in consumer.consume(10_000, 0.001)]
        arrivals[places] = time.perf_counter() - started
        received += len(places)
    producer.flush()
    consumer.close()
    return arrivals - np.arange(len(numbers)) / rate


def measure(deployment: Deployment, pid: int, traffic: Traffic, rate: int, seconds: int) -> list[str]:
    warm_up = rate * WARM_UP_S
    drive(deployment, traffic, range(warm_up), rate)
    before = cpu_seconds_of(pid)
    latencies = drive(deployment, traffic, range(warm_up, warm_up + rate * seconds), rate)
    cores = (cpu_seconds_of(pid) - before) / seconds
    quantiles = np.quantile(latencies, [0.5, 0.99, 0.999, 1.0])
    return [*(f"{1000 * quantile:.0f} ms" for quantile in quantiles), f"{cores:.2f}"]


def measure_peer(bootstrap: str, traffic: Traffic, rate: int, seconds: int) -> list[str]:
    with fresh_deployment(bootstrap) as deployment:
        # It expects one record more than will come, and so stays alive to be measured.
        records = 2 * rate * (WARM_UP_S + seconds) + 1
        command = worker_peers.command("constant", bootstrap, deployment.application, records)
        peer = deployment.enter_context(subprocess.Popen(command, cwd=ROOT))
        deployment.callback(peer.kill)
        return measure(deployment, peer.pid, traffic, rate, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=10_000, help="events a second")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the worker")
    arguments = parser.parse_args()
    rate, seconds = arguments.rate, arguments.seconds
    traffic = Traffic(rate * (WARM_UP_S + seconds))
    with any_broker() as bootstrap:
        measure_peer(bootstrap, traffic, rate, seconds)  # A new broker is slow, whichever loop comes first.
        with fresh_deployment(bootstrap) as deployment:
            # By default no checkpoint might fall within so short a run.
            worker = deployment.start("checkpoint.interval=10s", *arguments.set)
            ours = measure(deployment, worker.process.pid, traffic, rate, seconds)
        theirs = measure_peer(bootstrap, traffic, rate, seconds)
    print(f"{rate:,} generated events a second for {seconds} s, each with 20 named features and a label.\n")
    print_table(
        ["Loop", "Median", "p99", "p99.9", "Worst", "Cores used"],
        [["occfm run, with a checkpoint every 10 s", *ours], ["Produce a constant", *theirs]],
    )


if __name__ == "__main__":
    main()
