"""The memory of `occfm run` while it drains backlogs of very large records."""

import sys

from confluent_kafka import Producer

from benchmarks.measure import print_table
from benchmarks.memory_load import memory_mb
from benchmarks.worker import fresh_deployment
from tests.support import messages
from tests.support.broker import any_broker
from tests.support.deployment import now_ms

_WIDE = {"numeric": {f"feature{number:04}": 1.0 + number % 7 for number in range(9200)}}
_LONG = {"categorical": {"text": "a" * 200_000}}
_TENTHS = (1, 2, 5, 10)
_CASES = {
    "9,200 features, with labels": (_WIDE, True, 30_000),
    "9,200 features, no labels": (_WIDE, False, 30_000),
    "one string of 200 kB, with labels": (_LONG, True, 100_000),
}


def measure(bootstrap: str, fields: dict, labelled: bool, count: int) -> list[str]:
    """Compressed, which is hardest on the client and spares the disk. Ids and times are Kafka's own."""
    event, label = messages.event("", 0, **fields)["value"], messages.label("", 0, 1.0)["value"]
    keyed = [
        f"input.{role}.{key}" for role in ("features", "labels") for key in ("id=@key", "time=@timestamp")
    ]
    with fresh_deployment(bootstrap) as deployment:
        producer, topics = (
            Producer({"bootstrap.servers": bootstrap, "compression.type": "zstd"}),
            deployment.topics,
        )
        first_ms = now_ms() - count - 1000
        for number in range(count):
            producer.produce(topics.features, event, str(number), timestamp=first_ms + number)
            if labelled:
                producer.produce(topics.labels, label, str(number), timestamp=first_ms + number + 5)
            if number % 500 == 0:
                producer.flush()
        producer.flush()
        worker = deployment.start("model.solver=linear", *keyed)
        peaks = []
        for tenths in _TENTHS:
            wanted = count * tenths // 10
            worker.wait_for(
                lambda n=wanted: worker.metric("occfm_predictions_total") >= n, "records", 3600, 1
            )
            peaks.append(f"{memory_mb('VmHWM', worker.process.pid):,.0f}")
            print(f"{wanted:,} records: {peaks[-1]} MB", file=sys.stderr)
        return peaks


def main() -> None:
    with any_broker() as bootstrap:
        rows = [[name, f"{case[2]:,}", *measure(bootstrap, *case)] for name, case in _CASES.items()]
    print_table(["Records", "Backlog", *(f"Peak MB up to {10 * tenths}%" for tenths in _TENTHS)], rows)


if __name__ == "__main__":
    main()
