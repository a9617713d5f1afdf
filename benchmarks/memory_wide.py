"""The memory of `occfm run` on backlogs of very large records, and on ten times as many."""

from confluent_kafka import Producer

from benchmarks.measure import print_table
from benchmarks.memory_load import memory_mb
from benchmarks.worker import fresh_deployment
from tests.support import messages
from tests.support.broker import any_broker
from tests.support.deployment import now_ms

_WIDE = {"numeric": {f"feature{number:04}": 1.0 + number % 7 for number in range(9200)}}
_LONG = {"categorical": {"text": "a" * 200_000}}
_CASES = {
    "9,200 features, with labels": (_WIDE, True, 3000),
    "9,200 features, no labels": (_WIDE, False, 3000),
    "one string of 200 kB, with labels": (_LONG, True, 10_000),
}


def measure(bootstrap: str, fields: dict, labelled: bool, count: int) -> str:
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
        worker.wait_for(
            lambda: worker.metric("occfm_predictions_total") >= count, "the backlog", 3600, every=1
        )
        return f"{memory_mb('VmHWM', worker.process.pid):,.0f}"


def main() -> None:
    with any_broker() as bootstrap:
        rows = [
            [case, f"{count:,}", *(measure(bootstrap, fields, labelled, times * count) for times in (1, 10))]
            for case, (fields, labelled, count) in _CASES.items()
        ]
    print_table(["Records", "Backlog", "Peak MB", "Peak MB at ten times the backlog"], rows)


if __name__ == "__main__":
    main()
