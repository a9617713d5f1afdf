"""JSON topics, and the worker's outputs in JSON."""

import codecs
import io
import json
import random

import fastavro
import numpy as np
import pytest

from occfm_worker.checks.fields import check_absent_fields
from occfm_worker.codecs.encoders import Encoders, Writer
from occfm_worker.codecs.record import events_of
from occfm_worker.codecs.rejects import BadRecord, Reason, Reject
from occfm_worker.engine.records import Predictions, blobs_of
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import EventInput
from occfm_worker.settings.root import Settings
from tests.codecs.random_topics import RandomTopic
from tests.codecs.topics import LATEST_MS, NOW_MS, accepted, assert_features, events, labels, message, refused
from tests.support.registry import StandInRegistry

VIEW = {
    "id": 2**63 - 1,
    "at": "2023-11-14T22:13:20Z",
    "user": {"id": 7, "age": 30},
    "tags": ["a"],
    "price": None,
}


def sent(record, **options):
    return message(json.dumps(record).encode(), **options)


def views(**mapping):
    return events(framing="json", id="id", time="at", fields=["user", "tags", "price"], **mapping)


def test_a_record_is_mapped_however_it_is_laid_out():
    expected = {"user.id=7": 1, "user.age": 30, "tags=a": 1}
    pretty = codecs.BOM_UTF8 + json.dumps(VIEW, indent=2).replace("\n", "\r\n").encode() + b"\n"
    for each in (sent(VIEW), message(pretty)):
        assert_features(views(), each, expected)
    found = accepted(views(), sent(VIEW))
    assert (found.ids.tolist(), found.time_ms.tolist()) == ([b"9223372036854775807"], [NOW_MS])
    flat = events(framing="json", fields=["user.age"])
    assert_features(flat, sent({"user.age": 30}), {"user.age": 30})


def test_with_no_paths_it_has_the_fields_of_our_own_schemas():
    event = {"event_id": "e1", "event_time": NOW_MS, "numeric": {"price": 2}, "categorical": {"shop": 7}}
    assert_features(events(framing="json"), sent(event), {"price": 2, "shop=7": 1})
    found = accepted(labels(framing="json"), sent({"event_id": "e1", "label": True, "weight": 2}))
    assert (found.ids.tolist(), found.value.tolist(), found.weight.tolist()) == ([b"e1"], [1], [2])


def test_an_id_may_lie_in_a_json_key():
    decoder = events(framing="json", key_format="json", id="@key.order", fields=["price"])
    assert accepted(decoder, sent({"price": 1}, key=b'{"order": 12}')).ids.tolist() == [b"12"]


@pytest.mark.parametrize(
    ("value", "reason", "cause"),
    [
        (b"", "malformed", "not JSON"),
        (b'{"id": 1', "malformed", "not JSON"),
        (b'{"id": "\xff"}', "malformed", "not JSON"),
        (b"[1]", "malformed", "not an object"),
        (b"\0\0\0\0\x01{}", "framing", 'framing = "confluent"'),
        (b'{"user":' * 65 + b"1" + b"}" * 65, "too_deep", "max_depth"),
        (b"[" * 100_000, "too_deep", "max_depth"),
        (None, "tombstone", "no value"),
        (VIEW | {"id": None}, "bad_id", "missing"),
        (VIEW | {"at": "soon"}, "bad_time", "ISO 8601"),
        (VIEW | {"user": {"age": "old"}}, "bad_feature", "user.age"),
        (VIEW | {"tags": ["a"] * 10_001}, "too_many_features", "max_features"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_message_is_refused_with_its_cause_and_its_neighbours_go_on(value, reason, cause):
    bad = sent(value) if isinstance(value, dict) else message(value)
    decoded = views().decode([sent(VIEW), bad, sent(VIEW)], LATEST_MS)
    ((index, found, detail),) = decoded.rejects
    assert (index, found, decoded.accepted.tolist()) == (1, reason, [0, 2]) and cause in detail


def test_check_names_a_path_that_never_has_a_value():
    fields = ["user", "tags", "prise"]
    found = accepted(events(framing="json", fields=fields), sent(VIEW))
    (finding,) = check_absent_fields(EventInput(framing="json", fields=fields), found)
    assert finding.text.endswith("a value for prise")


def test_json_read_as_avro_is_told_its_framing():
    assert 'framing = "json"' in refused(events(), sent(VIEW)).detail


@pytest.mark.parametrize("seed", range(30))
def test_a_batch_gives_what_its_messages_give_one_by_one(seed):
    topic = RandomTopic(random.Random(seed))
    schema = fastavro.parse_schema(json.loads(json.dumps(topic.schema).replace("logicalType", "unused")))
    records = [fastavro.schemaless_reader(io.BytesIO(topic.message()), schema, None) for _ in range(20)]
    batch = [message(json.dumps(record, default=bytes.hex).encode()) for record in records]
    decoder = events("regression", "inline", copy=topic.copy, framing="json", **topic.settings)
    decoder.decode(batch, LATEST_MS)  # It settles the kinds of the new fields.
    decoded = decoder.decode(batch, LATEST_MS)

    expected, rejected = [], []
    for index, each in enumerate(batch):
        try:
            expected += decoder._parse_and_map(each, each.value(), LATEST_MS, slice(None))
        except BadRecord:
            rejected.append(index)
    found, singly = decoded.records, events_of(expected, decoder._mapping)
    assert [reject.index for reject in decoded.rejects] == rejected and decoder.slow_records == 0
    assert found.ids.tolist() == singly.ids.tolist()
    assert not topic.copy or found.copied.tolist() == singly.copied.tolist()
    assert not singly.group or found.group.tolist() == singly.group.tolist()
    for column in ("time_ms", "weight", "label", "incumbent", "propensity"):
        np.testing.assert_array_equal(getattr(found, column), getattr(singly, column))
    for row in range(len(found)):
        ours, theirs = (each.features.slice(row, row + 1).trimmed() for each in (found, singly))
        assert sorted(zip(*ours[1:], strict=True)) == sorted(zip(*theirs[1:], strict=True))


def test_a_path_that_the_json_schema_lacks_stops_the_start():
    schema = {"title": "View", "properties": {"price": {}, "user": {"properties": {"age": {}}}, "more": {}}}
    with StandInRegistry() as registry:
        registry.register("topic-value", schema, kind="JSON")
        options = {"registry": {"url": registry.url}, "framing": "confluent"}
        events(fields=["price", "user.age", "more.anything"], **options)
        with pytest.raises(UsageError, match=r"no field user\.aeg; user has the fields age"):
            events(fields=["price", "user.aeg"], **options)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_outputs_say_in_json_what_they_say_in_avro(task):
    def encoders(framing):
        settings = Settings(
            output={"framing": framing, "copy": ["ad"]}, limits={"max_dead_letter_bytes": 4096}
        )
        return Encoders(settings.output, settings.registry, settings.limits, settings.topic_names, shard=2)

    in_json, in_avro = encoders("json"), encoders("raw")
    ids = blobs_of(['é"1'.encode()])
    batch = Predictions(
        ids, np.array([NOW_MS]), np.array([-0.3]), np.array([True]), blobs_of([b"\2\4ad\2x\0"])
    )
    (text,), (avro,) = (each.predictions(batch, task, 7)[1] for each in (in_json, in_avro))
    assert in_json.decode_prediction(text) == in_avro.decode_prediction(avro)
    assert (
        json.loads(text).items() >= {"event_id": 'é"1', "event_time": NOW_MS, "copied": {"ad": "x"}}.items()
    )

    reader = Writer("dead_letter", "json", "", None)
    for size in (100, 10_000):
        bad = message(b"\xff" * size, headers=[("h", b"\0")])
        text = in_json.dead_letter(bad, Reject(0, Reason.MALFORMED, "why"), 7)
        letter = reader.decode(text)
        assert len(text) <= 4096 and letter["truncated"] == (size > 100)
        assert letter["value"].startswith(b"\xff" * 100) and letter["headers"] == [
            {"name": "h", "value": b"\0"}
        ]
