"""Protobuf topics: with a descriptor set, and with Confluent's own serializers on a real registry."""

import json

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from occfm_worker.errors import UsageError
from tests.codecs.topics import NOW_MS, accepted, assert_features, events, labels, message, refused
from tests.support.backtests import backtest
from tests.support.deployment import now_ms
from tests.support.protos import compile_protos
from tests.support.registry import StandInRegistry
from tests.support.topics import read_topic

USER = 'syntax = "proto3"; package shop; message User { int32 age = 1; string country = 2; User friend = 3; }'
VIEW = """syntax = "proto3"; package shop;
import "user.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
message Ping { string note = 1; }
message View {
    enum Device { PHONE = 0; TV = 1; }
    message Outcome { uint64 id = 1; bool clicked = 2; }
    uint64 id = 1; google.protobuf.Timestamp at = 2; User user = 3; Device device = 4; double price = 5;
    optional double discount = 6; google.protobuf.DoubleValue rating = 7; repeated string tags = 8;
    map<int32, float> stock = 9;
}"""
FIELDS = ["user", "device", "price", "discount", "rating", "tags", "stock"]
LARGEST_ID = 2**64 - 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("protos")


@pytest.fixture(scope="module")
def type_of(folder):
    return compile_protos(folder, {"user.proto": USER, "view.proto": VIEW})


@pytest.fixture
def views(folder, type_of):
    options = {"framing": "protobuf", "schema_file": folder / "set.desc", "message_type": "shop.View"}
    return lambda **mapping: events(**options | {"id": "id", "time": "at", "fields": FIELDS} | mapping)


def test_every_type_is_read_as_its_value(views, type_of):
    at = {"seconds": NOW_MS // 1000 - 5, "nanos": 250_000_000}
    full = {"user": {"age": 30, "country": "NZ"}, "device": 1, "tags": ["a", "b"], "stock": {3: 1.5}}
    view = type_of("shop.View")(id=LARGEST_ID, at=at, price=2, discount=0, rating={"value": 4}, **full)
    sent = message(view.SerializeToString())
    categories = dict.fromkeys(["user.country=NZ", "device=TV", "tags=a", "tags=b"], 1)
    assert_features(
        views(), sent, categories | {"user.age": 30, "price": 2, "discount": 0, "rating": 4, "stock.3": 1.5}
    )
    found = accepted(views(), sent)
    assert (found.ids.tolist(), found.time_ms.tolist()) == ([str(LARGEST_ID).encode()], [NOW_MS - 4750])


def test_a_zero_that_is_not_on_the_wire_is_zero_unless_its_field_may_be_unset(views, type_of, folder):
    assert_features(views(), message(b""), {"device=PHONE": 1, "price": 0})
    outcomes = labels(
        framing="protobuf", schema_file=folder / "set.desc", message_type="Outcome", id="id", label="clicked"
    )
    not_clicked = message(type_of("shop.View.Outcome")(id=5).SerializeToString())
    assert accepted(outcomes, not_clicked).value.tolist() == [0]


def test_bad_messages_and_settings_are_named(views, type_of, folder):
    assert "no shop.View" in refused(views(), message(b"\xff\xff")).detail
    far_off = type_of("shop.View")(at={"seconds": 2**60})
    assert "out of range" in refused(views(), message(far_off.SerializeToString())).detail
    deep = type_of("shop.View")()
    user = deep.user
    for _ in range(70):
        user = user.friend
    user.age = 1
    assert refused(views(), message(deep.SerializeToString())).reason == "too_deep"
    for mapping, cause in [
        ({"fields": ["price", "user.aeg"]}, "shop.User has the fields age, country"),
        ({"message_type": None}, "message_type to one of shop.Ping, shop.View"),
        ({"schema_file": folder / "view.proto"}, "no descriptor set"),
    ]:
        with pytest.raises(UsageError, match=cause):
            views(**mapping)


def test_message_indexes_choose_the_type_in_a_registered_text_with_references(type_of):
    with StandInRegistry() as registry:
        registry.register("user.proto", USER, kind="PROTOBUF")
        references = [{"name": "user.proto", "subject": "user.proto", "version": 1}]
        frame = b"\0" + registry.register("topic-value", VIEW, references, kind="PROTOBUF")["id"].to_bytes(4)
        decoder = events(
            registry={"url": registry.url},
            framing="confluent",
            where={"@type": "shop.View"},
            fields=["user.age"],
        )
        view = type_of("shop.View")(user={"age": 30}).SerializeToString()
        assert_features(decoder, message(frame + b"\2\2" + view), {"user.age": 30})
        assert_features(
            decoder, message(view, headers=[("__value_schema_id", frame + b"\2\2")]), {"user.age": 30}
        )
        others = [message(frame + b"\0"), message(frame + b"\4\2\0")]
        assert decoder.decode(others, NOW_MS).skipped.tolist() == [0, 1]
        for indexes in (b"", b"\2\x08", b"\2\1", b"\1"):
            assert "message indexes" in refused(decoder, message(frame + indexes)).detail


def test_a_worker_learns_from_confluents_serializers_and_writes_json(deployment, apicurio, type_of):
    topics, client = deployment.topics, SchemaRegistryClient({"url": apicurio.url})
    by_topic = {"subject.name.strategy.type": "TOPIC"}
    write_view = ProtobufSerializer(type_of("shop.View"), client, by_topic)
    click_schema = {"title": "Click", "type": "object", "properties": {"view": {}, "clicked": {}}}
    write_click = JSONSerializer(json.dumps(click_schema), client, conf=by_topic)
    deployment.configure(
        {
            "registry.url": apicurio.url,
            "input.features": {"framing": "confluent", "id": "id", "fields": ["user", "device"]},
            "input.labels": {"framing": "confluent", "id": "view", "label": "clicked"},
            "output.framing": "json",
        }
    ).create_topics()
    start_ms = now_ms() - 10_000
    sent_views, sent_clicks = [], []
    for n in range(300):
        view = type_of("shop.View")(id=LARGEST_ID - n, device=n % 2, user={"age": 30})
        value = write_view(view, SerializationContext(topics.features, MessageField.VALUE))
        sent_views.append({"value": value, "timestamp": start_ms + n})
        click = {"view": view.id, "clicked": n % 2 == 1}
        value = write_click(click, SerializationContext(topics.labels, MessageField.VALUE))
        sent_clicks.append({"value": value, "timestamp": start_ms + n + 1})
    deployment.send(sent_views, sent_clicks)

    worker = deployment.start_here()
    worker.wait_for_total("matched", 300)
    last = [json.loads(each.value()) for each in read_topic(deployment.bootstrap, topics.predictions, 300)][
        -2:
    ]
    chances = {each["event_id"]: each["probability"] for each in last}
    assert chances[str(LARGEST_ID - 298)] < 0.2 and chances[str(LARGEST_ID - 299)] > 0.8
    worker.stop()
    repeated = backtest("--config", deployment.config, "--journal", "--json").result
    assert repeated["journal"]["identical"] == 300
