import json
import math
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from occfm_worker.codecs.avro.writer_schema import single_object_frame
from occfm_worker.codecs.mapping import mapping_digest
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import InputSettings
from tests.codecs.topics import (
    NOW_MS,
    accepted,
    array,
    assert_features,
    events,
    key_of,
    labels,
    map_of,
    message,
    record,
    refused,
    saved,
    written,
)
from tests.support.messages import encode
from tests.support.plain_features import mapped_features

ENUM = {"type": "enum", "name": "Kind", "symbols": ["view", "click"]}
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
VARIABLE_SCALE = record("io.debezium.data.VariableScaleDecimal", scale="int", value="bytes")
NAMED = array(record("Pair", name="string", value=["null", "double", "string"]))


def test_the_default_schemas_need_no_settings():
    fields = {"indices": [7, 0], "values": [0.5, 2], "numeric": {"price": 3}, "categorical": {"user": "196"}}
    fields |= {"tags": {"genre": ["war", "noir"]}, "weight": 2, "label": 1, "incumbent": 0.25}
    sent = message(encode("event", {"event_id": "é1", "event_time": NOW_MS - 5, **fields}))
    assert_features(
        events(), sent, {"7": 0.5, "0": 2, "price": 3, "user=196": 1, "genre=war": 1, "genre=noir": 1}
    )

    inline = accepted(events(mode="inline"), sent)
    assert (inline.ids.tolist(), inline.time_ms[0]) == (["é1".encode()], NOW_MS - 5)
    assert (inline.weight[0], inline.label[0], inline.incumbent[0]) == (2, 1, 0.25)
    assert math.isnan(accepted(events(), sent).label[0])
    assert accepted(events(id="@key", time="@timestamp"), sent).time_ms[0] == NOW_MS

    sent = message(encode("label", {"event_id": "a", "label_time": NOW_MS - 1, "label": -4, "weight": 3}))
    late = accepted(labels("regression"), sent)
    assert (late.ids.tolist(), late.time_ms[0], late.value[0], late.weight[0]) == ([b"a"], NOW_MS - 1, -4, 3)


@pytest.mark.parametrize(
    ("node", "datum", "mapping", "expected"),
    [
        ("int", 196, {}, {"f": 196}),
        ("long", -196, {"categorical": ["f"]}, {"f=-196": 1}),
        (["null", "float"], 1.5, {}, {"f": 1.5}),
        (["string", "null"], "NZ", {}, {"f=NZ": 1}),
        (["string", "null"], None, {}, {}),
        ("boolean", False, {}, {"f=false": 1}),
        (ENUM, "click", {}, {"f=click": 1}),
        ("bytes", b"\x01\xfe", {}, {"f=01fe": 1}),
        (MONEY, Decimal("-12.34"), {}, {"f": -12.34}),
        (array("string"), ["a", "b"], {}, {"f=a": 1, "f=b": 1}),
        (array(["null", "float"]), [1, None, 3], {}, {"f.0": 1, "f.2": 3}),
        (array("int"), [4, 9], {"categorical": ["f"]}, {"f=4": 1, "f=9": 1}),
        (map_of(["double", "string"]), {"a": 2.0, "b": "x"}, {}, {"f.a": 2, "f.b=x": 1}),
        (map_of("int"), {"a": 2, "b": 3}, {"fields": ["f.b"]}, {"f.b": 3}),
        (map_of("int"), {"a": 2}, {"fields": [{"path": "f", "name": ""}]}, {"a": 2}),
        (record("User", age="int", id="long"), {"age": 30, "id": 8}, {}, {"f.age": 30, "f.id=8": 1}),
        (
            map_of(map_of("int")),
            {"a": {"x": 1, "y": 2}, "": {"x": 3}},
            {},
            {"f.a.x": 1, "f.a.y": 2, "f..x": 3},
        ),
        (map_of(map_of("int")), {"": {"x": 3}}, {"fields": [{"path": "f", "name": ""}]}, {"x": 3}),
        (
            map_of(record("Stats", n="int", tags=array("string"), trend=array("float"))),
            {"a": {"n": 1, "tags": ["x", "y"], "trend": [4, 5]}},
            {},
            {"f.a.n": 1, "f.a.tags=x": 1, "f.a.tags=y": 1, "f.a.trend.0": 4, "f.a.trend.1": 5},
        ),
        (array(array("int")), [[1], [2, 3]], {}, {"f.0.0": 1, "f.1.0": 2, "f.1.1": 3}),
        (array(map_of("int")), [{"a": 1}, {"b": 2}], {}, {"f.a": 1, "f.b": 2}),
        (array("double"), [0.1 + 0.2, 7.0], {"categorical": ["f"]}, {"f=0.30000000000000004": 1, "f=7": 1}),
        (["null", VARIABLE_SCALE], {"scale": 2, "value": b"\xfb\x2e"}, {}, {"f": -12.34}),
        (array(VARIABLE_SCALE), [{"scale": -1, "value": b"\x07"}], {}, {"f.0": 70}),
        (VARIABLE_SCALE, {"scale": 0, "value": b"\x07"}, {"categorical": ["f"]}, {"f=7": 1}),
        (
            record("User", age="int", id="long"),
            {"age": 30, "id": 8},
            {"categorical": [{"path": "f.id", "name": "user"}]},
            {"user=8": 1},
        ),
        (
            array(record("Item", sku="string", n="int")),
            [{"sku": "s", "n": 1}],
            {"fields": ["f.sku"]},
            {"f.sku=s": 1},
        ),
        (
            NAMED,
            [{"name": "a", "value": 2.0}, {"name": "b", "value": "x"}, {"name": "c", "value": None}],
            {},
            {"f.a": 2, "f.b=x": 1},
        ),
        (array(record("Pair", value="float", index="int")), [{"index": 9, "value": 2}], {}, {"9": 2}),
        (
            array(record("Pair", k=ENUM, v="int")),
            [{"k": "view", "v": 2}],
            {"fields": [{"path": "f", "key": "k", "value": "v"}]},
            {"f.view": 2},
        ),
        (
            record("Sparse", v=array("double"), i=array("int")),
            {"v": [5, 6], "i": [2, 1]},
            {"fields": [{"path": "f.v", "keyed_by": "f.i"}]},
            {"2": 5, "1": 6},
        ),
    ],
)
def test_each_kind_of_field_becomes_features_in_the_kernel(tmp_path, node, datum, mapping, expected):
    schema, mapping = record("View", unlisted="string", f=node), mapping or {"fields": ["f"]}
    sent = message(written(schema, {"unlisted": "secret", "f": datum}))
    assert_features(events(schema_file=saved(tmp_path, schema), **mapping), sent, expected)
    assert {name for _, name, _ in mapped_features({"f": datum}, **mapping)} == set(expected)


@pytest.mark.parametrize(("precision", "expected"), [(4, {"f": 2.58}), (5, {"f=0102": 1})])
def test_a_decimal_too_precise_for_its_size_is_plain_bytes(tmp_path, precision, expected):
    node = MONEY | {"type": "fixed", "name": "Price", "size": 2, "precision": precision}
    decoder = events(schema_file=saved(tmp_path, record("View", f=node)), fields=["f"])
    assert_features(decoder, message(b"\1\2"), expected)


def test_an_id_that_turns_into_text_keeps_its_features(tmp_path):
    schema = record("E", user_id=["long", "string"])
    decoder = events(schema_file=saved(tmp_path, schema), fields=["user_id"])
    ids = [100_000, "100000", " 100000", "100000.0", "1e+05"]
    for user_id in ids:
        rows = accepted(decoder, message(written(schema, {"user_id": user_id}))).features
        assert rows.keys.tolist() == [key_of("user_id=100000")], user_id


def test_names_that_differ_in_one_byte_or_in_length_stay_apart(tmp_path):
    names = {"a" * at + other + "a" * rest for at in range(18) for rest in range(18) for other in "\0ab"}
    values = {name: number for number, name in enumerate(sorted(names))}
    schema = record("View", f=map_of("int"), g=map_of("int"))
    decoder = events(schema_file=saved(tmp_path, schema), fields=["f", "g"])
    expected = {f"{field}.{name}": value for field in "fg" for name, value in values.items()}
    for _ in range(2):
        assert_features(decoder, message(written(schema, {"f": values, "g": values})), expected)


def test_fastavro_takes_what_has_no_plan_and_the_order_is_kept(tmp_path):
    schema = record("View", f=["double", array(map_of(["string", "int"]))])
    decoder = events(schema_file=saved(tmp_path, schema), fields=["f"])
    sent = [message(written(schema, {"f": datum})) for datum in (1.0, [{"name": "a.b", "value": 2}], 3.0)]
    assert_features(decoder, sent[1], {"f.a.b": 2}, compiled=False)
    assert accepted(decoder, *sent).features.values.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("node", "datum", "unit"),
    [
        (
            {"type": "long", "logicalType": "timestamp-micros"},
            datetime.fromtimestamp(1_699_999_999.25, UTC),
            "s",
        ),
        (["null", {"type": "long", "logicalType": "local-timestamp-nanos"}], 1_699_999_999_250_000_001, "ms"),
        ("long", 1_699_999_999_250_999, "us"),
        ("double", 1_699_999_999.25, "s"),
        ("string", "2023-11-15T00:13:19.250+02:00", "ms"),
    ],
)
def test_times_in_any_unit(tmp_path, node, datum, unit):
    schema = record("View", x="int", at=node)
    decoder = events(schema_file=saved(tmp_path, schema), fields=["x"], time="at", time_unit=unit)
    assert accepted(decoder, message(written(schema, {"x": 1, "at": datum}))).time_ms[0] == NOW_MS - 750
    assert decoder.slow_records == 0


def test_another_schema_gives_only_what_is_asked_for(tmp_path):
    schema = record("Parcel", event_id="string", weight="double", x="int")
    decoder = events(schema_file=saved(tmp_path, schema), fields=["x"])
    value = written(schema, {"event_id": "no", "weight": 70, "x": 1})
    found = accepted(decoder, message(value, b"key", NOW_MS - 9))
    assert (found.ids.tolist(), found.time_ms[0], found.weight[0]) == ([b"key"], NOW_MS - 9, 1)
    assert refused(decoder, message(value, None)).reason == "bad_id"
    assert "key_format" in refused(decoder, message(value, (5).to_bytes(8))).detail
    assert "no timestamp" in refused(decoder, message(value, timestamp=-1)).detail


def test_ids_from_integer_and_avro_keys(tmp_path):
    schema, key_schema = record("View", x="int"), record("Key", shop="string", order="long")
    value, own = written(schema, {"x": 1}), {"schema_file": saved(tmp_path, schema), "fields": ["x"]}
    integers = events(**own, key_format="integer")
    sent = message(value, (2**40).to_bytes(8)), message(value, (-7).to_bytes(4, signed=True))
    assert accepted(integers, *sent).ids.tolist() == [b"1099511627776", b"-7"]
    assert "4 or 8 bytes" in refused(integers, message(value, b"abc")).detail

    avro = events(
        **own, key_format="avro", id="@key.order", key_schema_file=saved(tmp_path, key_schema, "key")
    )
    key = written(key_schema, {"shop": "s", "order": 12})
    decoded = avro.decode([message(value, key[:-1]), message(value, key), message(value, None)], NOW_MS)
    assert decoded.records.ids.tolist() == [b"12"]
    assert [reject.reason for reject in decoded.rejects] == ["truncated", "bad_id"]
    assert decoded.rejects[0].detail.startswith("in the key")


def test_labels_from_symbols_booleans_and_mere_presence(tmp_path):
    schema = record("Action", kind=ENUM, bought=["null", "boolean"])
    file = saved(tmp_path, schema)
    sent = [message(written(schema, {"kind": kind, "bought": kind == "view"})) for kind in ("view", "click")]
    assert accepted(labels(schema_file=file, label="kind", positive="click"), *sent).value.tolist() == [0, 1]
    assert accepted(labels(schema_file=file, label="bought"), *sent).value.tolist() == [1, 0]
    assert accepted(labels(mode="implicit", schema_file=file), *sent).value.tolist() == [1, 1]
    unknown = message(written(schema, {"kind": "view"}))
    assert refused(labels(schema_file=file, label="bought"), unknown).detail == "the label is missing"


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        (
            {"fields": ["price", "user.contry"]},
            "fields: the schema has no field user.contry; user has the fields age, country",
        ),
        (
            {"fields": ["price"], "id": "uid"},
            "id: the schema has no field uid; View has the fields price, user, kind",
        ),
        ({"fields": ["price"], "weight": "w"}, "weight: the schema has no field w"),
        ({"fields": ["price.amount"]}, "price is of type double"),
        (
            {"fields": ["price"], "time": "user"},
            "time: user is of type null or record; it has the fields age, country",
        ),
        ({"fields": ["price"], "label": "kind", "mode": "inline"}, "input.features.positive must list"),
        ({"fields": ["price"], "mode": "inline"}, "label must give the label's path"),
        ({"fields": [{"path": "price", "keyed_by": "kind"}]}, "price is of type double, but must be array"),
        ({}, "fields must list the features; View has the fields price, user, kind"),
    ],
)
def test_a_mapping_that_does_not_fit_says_what_is_there(tmp_path, mapping, words):
    schema = record(
        "View", price="double", user=["null", record("User", age="int", country="string")], kind=ENUM
    )
    with pytest.raises(UsageError) as raised:
        events(schema_file=saved(tmp_path, schema), **mapping)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        ("{", "is not JSON"),
        ("[[", "is not JSON"),
        ("42", "schema.avsc"),
        ('{"type": "record"}', "not a valid Avro schema"),
        ('{"type": "record", "name": "A", "fields": [{"name": "b", "type": "x.B"}]}', "x.B.avsc"),
        (
            json.dumps(record("A", x={"type": "fixed", "name": "F", "size": -4})),
            "size",
        ),
    ],
)
def test_a_schema_file_that_is_wrong(tmp_path, content, words):
    if content is not None:
        (tmp_path / "schema.avsc").write_text(content)
    with pytest.raises(UsageError, match=r"input\.features\.schema_file") as raised:
        events(schema_file=tmp_path / "schema.avsc", fields=["x"])
    assert words in str(raised.value)


def test_a_schema_file_may_use_its_neighbours_and_have_invalid_defaults(tmp_path):
    saved(tmp_path, record("shop.User", age="int"), "shop.User.avsc")
    schema = record("shop.View", user="User")
    schema["fields"][0]["default"] = "nobody"
    decoder = events(schema_file=saved(tmp_path, schema), fields=["user.age"])
    assert_features(decoder, message(written("int", 30)), {"user.age": 30})


def test_json_that_cannot_be_a_feature_is_a_value_error():
    for datum in (math.inf, 10**400, [{"index": 1, "value": "text"}], [{"name": None, "value": 1}]):
        with pytest.raises(ValueError, match=r"\bf\b"):
            mapped_features({"f": datum}, fields=["f"])


def test_the_digest_follows_names_and_kinds_alone():
    def digest(**mapping):
        return mapping_digest(InputSettings(features=mapping))

    moved = digest(fields=["b", {"path": "new.a", "name": "a"}], framing="confluent", id="x")
    assert digest(fields=["a", "b"]) == moved
    assert len({digest(), digest(fields=["a"]), digest(categorical=["a"]), moved}) == 4


def renamed_view():
    item = {
        "type": "record",
        "name": "Item",
        "fields": [{"name": "cost", "type": "float", "aliases": ["price"]}],
    }
    return {
        "type": "record",
        "name": "View",
        "fields": [{"name": "basket", "type": array(item), "aliases": ["items"]}],
    }


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (["items.price"], "items.price"),
        (["basket.cost"], "basket.cost"),
        (["items.price", {"path": "basket.cost", "name": "items.price"}], "items.price"),
    ],
)
def test_aliases_join_the_versions_of_a_field_and_it_counts_once(tmp_path, fields, name):
    old, new = record("View", items=array(record("Item", price="float"))), renamed_view()
    files = [saved(tmp_path, old, "old.avsc"), saved(tmp_path, new, "new.avsc")]
    decoder = events(framing="single-object", schema_file=files, fields=fields)
    for schema, datum in (old, {"items": [{"price": 2}]}), (new, {"basket": [{"cost": 2}]}):
        assert_features(decoder, message(single_object_frame(schema) + written(schema, datum)), {name: 2})
