"""One topic may mix formats."""

import json

import pytest

from tests.codecs.topics import LATEST_MS, array, events, key_of, message, record, written
from tests.support.registry import StandInRegistry

PAGE = record("Page", kind="string", prices=array("double"))


@pytest.fixture
def registry():
    with StandInRegistry() as running:
        yield running


def test_the_registrys_schema_type_chooses_the_format_of_each_message(registry):
    avro_frame = b"\0" + registry.register("avro", PAGE)["id"].to_bytes(4)
    json_frame = b"\0" + registry.register("json", "{}", kind="JSON")["id"].to_bytes(4)

    def in_avro(key, kind, *prices):
        return message(avro_frame + written(PAGE, {"kind": kind, "prices": prices}), key)

    def in_json(key, kind, *prices):
        return message(json_frame + json.dumps({"kind": kind, "prices": prices}).encode(), key)

    decoder = events(
        registry={"url": registry.url},
        limits={"max_message_bytes": 100},
        framing="confluent",
        where={"kind": "view"},
        explode="prices",
        id=["@key", "@index"],
        fields=["prices"],
    )
    batch = [
        in_json(b"a", "view", 1, 2),
        in_avro(b"b", "view", 3),
        in_json(b"c", "ping", 4),
        message(json_frame + b"{"),
        in_json(b"d", "view", *range(100)),
        in_json(b"e", "view", 5),
        in_avro(b"f", "view", 6),
    ]
    decoded = decoder.decode(batch, LATEST_MS)

    assert decoded.records.ids.tolist() == [b"a|0", b"a|1", b"b|0", b"e|0", b"f|0"]
    assert decoded.records.features.values.tolist() == [1, 2, 3, 5, 6]
    assert set(decoded.records.features.keys.tolist()) == {key_of("prices")}
    assert decoded.counts.tolist() == [2, 1, 0, 0, 0, 1, 1]
    assert decoded.skipped.tolist() == [2]
    assert [(reject.index, reject.reason) for reject in decoded.rejects] == [
        (3, "malformed"),
        (4, "too_large"),
    ]
    assert decoder.slow_records == 0
