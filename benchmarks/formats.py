"""Events per CPU second of `occfm run` on a real broker, for the same events in Avro, JSON and Protobuf."""

import argparse
import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import fastavro
from confluent_kafka import Producer

from benchmarks.measure import print_table
from benchmarks.traffic import Traffic
from benchmarks.worker import WARM_UP, measure_worker
from occfm_worker.codecs.avro.schemas import parsed_schema
from occfm_worker.settings.kafka import TopicNames
from tests.support.broker import any_broker
from tests.support.protos import compile_protos

Encode = Callable[[dict[str, Any]], bytes]


class Transcoded(Traffic):
    """The named traffic as flat records, in another format."""

    def __init__(self, count: int, encode_event: Encode, encode_label: Encode) -> None:
        super().__init__(count)
        self._encode_event = encode_event
        self._encode_label = encode_label

    def send_event(self, producer: Producer, topics: TopicNames, number: int, time_ms: int) -> None:
        event_id = f"{number:012d}"
        record = {"id": event_id, "time": time_ms} | self.features(number)
        producer.produce(topics.features, self._encode_event(record), event_id)

    def send_label(self, producer: Producer, topics: TopicNames, number: int, time_ms: int) -> None:
        event_id = f"{number:012d}"
        record = {"id": event_id, "time": time_ms, "label": self._labels[number]}
        producer.produce(topics.labels, self._encode_label(record), event_id)

    def features(self, number: int) -> dict[str, Any]:
        no_id_or_time = b"\0\0"
        event: Any = fastavro.schemaless_reader(
            io.BytesIO(no_id_or_time + self._bodies[number]), parsed_schema("event"), None
        )
        return dict(event["categorical"] | event["numeric"])


def _as_json(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()


def _protobuf_encoders(folder: Path, features: dict[str, Any]) -> tuple[Encode, Encode]:
    types = {name: "string" if isinstance(value, str) else "double" for name, value in features.items()}
    fields = "".join(f"{kind} {name} = {3 + place};" for place, (name, kind) in enumerate(types.items()))
    head = "string id = 1; int64 time = 2;"
    text = f'syntax = "proto3"; message Event {{{head}{fields}}} message Label {{{head} double label = 3;}}'
    event, label = map(compile_protos(folder, {"traffic.proto": text}), ("Event", "Label"))
    return (
        lambda record: event(**record).SerializeToString(),
        lambda record: label(**record).SerializeToString(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300_000)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each format; the median counts")
    arguments = parser.parse_args()
    count = WARM_UP + arguments.events
    in_json = Transcoded(count, _as_json, _as_json)
    features = in_json.features(0)

    def settings(framing: str, **more: str) -> list[str]:
        both = {"framing": framing, "id": "id", "time": "time", **more}
        shared = [
            f"input.{role}.{key}={value}" for role in ("features", "labels") for key, value in both.items()
        ]
        return [*shared, f"input.features.fields={json.dumps(list(features))}", "input.labels.label=label"]

    with tempfile.TemporaryDirectory() as folder, any_broker() as bootstrap:
        types = ["input.features.message_type=Event", "input.labels.message_type=Label"]
        in_protobuf = Transcoded(count, *_protobuf_encoders(Path(folder), features))
        runs = {
            "Avro": (Traffic(count), []),
            "JSON": (in_json, settings("json")),
            "Protobuf": (in_protobuf, settings("protobuf", schema_file=f"{folder}/set.desc") + types),
        }
        rates: dict[str, list[float]] = defaultdict(list)
        for _ in range(arguments.repeats):
            for name, (traffic, overrides) in runs.items():
                run = measure_worker(bootstrap, traffic, arguments.events, overrides)
                rates[name].append(run.per_cpu_second)
    avro = median(rates["Avro"])
    rows = [(name, f"{median(each):,.0f}", f"{median(each) / avro:.2f}×") for name, each in rates.items()]
    print_table(["Format", "Events per CPU second", "Beside Avro"], rows)


if __name__ == "__main__":
    main()
