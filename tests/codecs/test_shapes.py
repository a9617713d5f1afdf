"""Topics as companies log them: conditions, lists, ids of several parts, copies and timestamps."""

import io
import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import fastavro
import numpy as np
import pytest
from pydantic import ValidationError

from occfm.features.mapper import RecordMapper
from occfm_worker.codecs.avro.schemas import parsed_schema, schema_text
from occfm_worker.codecs.avro.writer_schema import single_object_frame
from occfm_worker.codecs.encoders import Encoders
from occfm_worker.codecs.mapping import feature_mapping, mapping_digest
from occfm_worker.codecs.rejects import Reason
from occfm_worker.engine.records import Predictions
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.root import Settings
from tests.codecs.topics import (
    LATEST_MS,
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

AD = record("shop.Ad", ad="long", bid="double", shown="boolean")
PAGE = record("shop.Page", request="string", ads=["null", array(AD)], country=["null", "string"])
RANKED = {
    "explode": "ads",
    "id": ["request", "ads.ad"],
    "fields": ["country", "ads.bid"],
    "categorical": ["ads.ad", "@index"],
}
VIEW, BUY = record("shop.View", id="string", price="double"), record("shop.Buy", id="string")


def page(request="r", ads=((7, 0.5), (9, 2.0)), country="NO"):
    items = ads and [{"ad": ad, "bid": bid, "shown": ad != 8} for ad, bid in ads]
    return {"request": request, "ads": None if ads is None else list(items), "country": country}


def sent(schema, *data):
    return [message(written(schema, datum)) for datum in data]


def outcome(decoded):
    return decoded.accepted.tolist(), decoded.skipped.tolist(), [(r.index, r.reason) for r in decoded.rejects]


def test_each_item_is_an_event_with_the_shared_features_and_the_library_agrees(tmp_path):
    decoder = events(schema_file=saved(tmp_path, PAGE), **RANKED)
    pages = (
        page(),
        page("empty", ()),
        page("null", None),
        page("bad", [(1, 1), (2, np.inf)]),
        page("s", [(3, 1)]),
    )
    decoded = decoder.decode(sent(PAGE, *pages), LATEST_MS)

    assert outcome(decoded) == ([0, 0, 4], [1, 2], [(3, Reason.BAD_FEATURE)])
    assert decoded.records.ids.tolist() == [b"r|7", b"r|9", b"s|3"]
    second = {"country=NO": 1, "ads.bid": 2, "ads.ad=9": 1, "@index=1": 1}
    _, keys, values, _ = decoded.records.features.take(np.array([1]))
    assert dict(zip(keys.tolist(), values, strict=True)) == {key_of(n): value for n, value in second.items()}
    assert set(decoded.records.feature_names(1).values()) == set(second)
    assert decoder.slow_records == 0

    mapping = json.loads(json.dumps(feature_mapping(InputSettings(features=RANKED))))
    _, second_features = RecordMapper.of_mapping(mapping).map([page()]).named()
    assert {name: value for _, name, value in second_features} == second


def test_a_batch_of_long_lists_outgrows_the_first_buffers(tmp_path):
    decoder = events(
        schema_file=saved(tmp_path, PAGE), limits={"max_features": 20}, copy=["request"], **RANKED
    )
    pages = [page(f"request-{n:0200}", [(ad, n) for ad in range(300)]) for n in range(5)]
    found = accepted(decoder, *sent(PAGE, *pages))
    assert found.ids.tolist() == [f"request-{n:0200}|{ad}".encode() for n in range(5) for ad in range(300)]
    assert found.features.values.sum() == 300 * sum(3 + n for n in range(5))
    assert found.copied.tolist()[-1] == written(map_of("string"), {"request": pages[-1]["request"]})


@pytest.mark.parametrize(
    ("limits", "items", "cause"),
    [({"max_items": 3}, 3, "limits.max_items = 3"), ({"max_features": 5}, 125, "over 500 features")],
)
def test_a_list_past_a_limit_is_one_dead_letter(tmp_path, limits, items, cause):
    decoder = events(schema_file=saved(tmp_path, PAGE), limits=limits, **RANKED)
    most, more = sent(PAGE, *(page(ads=[(ad, 1) for ad in range(count)]) for count in (items, items + 1)))
    assert len(accepted(decoder, most)) == items
    assert cause in refused(decoder, more).detail


def test_labels_are_exploded_and_a_condition_in_the_list_chooses_items(tmp_path):
    mapping = {
        "explode": "ads",
        "id": ["@key", "@index"],
        "where": {"ads": {"shown": True}},
        "label": "ads.bid",
    }
    decoder = labels("regression", schema_file=saved(tmp_path, PAGE), **mapping)
    pages = page(ads=[(7, 0.5), (8, 1), (9, 3)]), page(ads=[(8, 1)])
    decoded = decoder.decode(sent(PAGE, *pages), LATEST_MS)
    assert outcome(decoded) == ([0, 0], [1], [])
    assert (decoded.records.ids.tolist(), decoded.records.value.tolist()) == ([b"k|0", b"k|2"], [0.5, 3])


def test_different_parts_never_give_one_id(tmp_path):
    schema = record("Pair", a="string", b="string")
    decoder = labels(mode="implicit", schema_file=saved(tmp_path, schema), id=["a", "b"])
    texts = ["x", "|", "\\", "x|", "|x", "x\\", "\\|", "|\\", "\\\\"]
    messages = sent(schema, *({"a": a, "b": b} for a in texts for b in texts))
    ids = accepted(decoder, *messages).ids.tolist()
    assert len(set(ids)) == len(messages)
    assert ids == [decoder.describe(each).id.encode() for each in messages]
    assert "the id (b) is empty" in refused(decoder, *sent(schema, {"a": "x", "b": ""})).detail


def test_an_id_may_take_several_fields_of_an_avro_key(tmp_path):
    key = record("Key", line="int", order="long")
    files = {"schema_file": saved(tmp_path, BUY), "key_schema_file": saved(tmp_path, key, "key.avsc")}
    decoder = labels(mode="implicit", key_format="avro", id=["@key.order", "id", "@key.line"], **files)
    keyed = [message(written(BUY, {"id": "x"}), written(key, {"line": n, "order": 50 + n})) for n in (1, 2)]
    assert accepted(decoder, *keyed).ids.tolist() == [b"51|x|1", b"52|x|2"]
    assert decoder.describe(keyed[0]).id == "51|x|1"


@pytest.mark.parametrize("within", [False, True])
def test_the_type_chooses_among_a_unions_records_and_can_be_the_label(tmp_path, within):
    union = [VIEW, BUY, record("Ping", at="long")]
    at = "payload." if within else ""
    schema = record("Envelope", payload=union) if within else union
    data = [("shop.Buy", {"id": "a"}), ("Ping", {"at": 1}), ("shop.View", {"id": "b", "price": 2})]
    messages = [*sent(schema, *({"payload": datum} if within else datum for datum in data)), message(None)]
    common = {"schema_file": saved(tmp_path, schema), "id": f"{at}id"}

    views = events(where={f"{at}@type": "shop.View"}, fields=[f"{at}price"], **common)
    assert outcome(views.decode(messages, LATEST_MS)) == ([2], [0, 1, 3], [])
    assert_features(views, messages[2], {f"{at}price": 2})
    both = {f"{at}@type": ["shop.View", "shop.Buy"]}
    outcomes = labels(where=both, label=f"{at}@type", positive="shop.Buy", **common)
    assert outcomes.decode(messages, LATEST_MS).records.value.tolist() == [1, 0]
    assert [outcomes.describe(messages[place]).label for place in (0, 2)] == [1, 0]
    assert refused(views, message(messages[0].value() + b"\0")).reason == Reason.TRAILING_BYTES
    with pytest.raises(UsageError, match=r"@type is never Buy; it can be shop\.View, shop\.Buy, Ping"):
        labels(mode="implicit", where={f"{at}@type": "Buy"}, **common)


def test_a_schema_that_the_mapping_does_not_fit_is_a_fault_only_in_records_that_are_kept(tmp_path):
    schemas = (
        record("Ad", kind="string", id="string"),
        record("Log", kind="string"),
        record("Ping", at="long"),
    )
    files = [saved(tmp_path, schema, f"{schema['name']}.avsc") for schema in schemas]
    decoder = labels(
        mode="implicit", framing="single-object", schema_file=files, id="id", where={"kind": "buy"}
    )
    data = (0, {"kind": "buy", "id": "a"}), (1, {"kind": "view"}), (1, {"kind": "buy"}), (2, {"at": 1})
    messages = [message(single_object_frame(schemas[n]) + written(schemas[n], datum)) for n, datum in data]
    assert outcome(decoder.decode(messages, LATEST_MS)) == ([0], [1, 3], [(2, Reason.MAPPING)])
    assert decoder.misfits() == []


def test_a_header_leaves_messages_out_unread(tmp_path):
    decoder = labels(mode="implicit", schema_file=saved(tmp_path, BUY), where={"@header.ce.type": ["buy"]})
    buy, other, value = [("ce.type", b"buy")], [("ce.type", b"view")], written(BUY, {"id": "a"})
    pairs = (b"{json}", other), (value, None), (value, other + buy), (value[:1], buy), (None, other)
    decoded = decoder.decode([message(each, headers=headers) for each, headers in pairs], LATEST_MS)
    assert outcome(decoded) == ([2], [0, 1, 4], [(3, Reason.TRUNCATED)])
    assert outcome(decoder.decode([message(value)], LATEST_MS)) == ([], [0], [])


def test_copies_reach_the_prediction_in_a_schema_that_only_adds_a_field(tmp_path):
    settings = Settings(output={"copy": ["country", "ads.bid", "ads.shown", "@index"]})
    decoder = events(schema_file=saved(tmp_path, PAGE), copy=settings.output.copy, **RANKED)
    found = accepted(decoder, *sent(PAGE, page(ads=[(7, 1 / 3)]), page(ads=[(8, 2)], country=None)))
    assert decoder.slow_records == 0
    predictions = Predictions(found.ids, found.time_ms, np.zeros(2), np.zeros(2, bool), found.copied)
    encoders = Encoders(settings.output, settings.registry, settings.limits, settings.topic_names)
    values = encoders.predictions(predictions, "classification", 1)[1]
    assert [encoders.decode_prediction(value)["copied"] for value in values] == [
        {"country": "NO", "ads.bid": "0.3333333333333333", "ads.shown": "true", "@index": "0"},
        {"ads.bid": "2", "ads.shown": "false", "@index": "0"},
    ]

    usual, longer = (json.loads(schema_text(name)) for name in ("prediction", "prediction_with_copies"))
    assert longer | {"fields": longer["fields"][:-1]} == usual
    assert fastavro.schemaless_reader(io.BytesIO(values[1]), parsed_schema("prediction"))["event_id"] == "r|8"
    assert "output.copy take more" in refused(decoder, *sent(PAGE, page(country="x" * 70_000))).detail
    with pytest.raises(UsageError, match=r"output\.copy: ads is of type record"):
        events(schema_file=saved(tmp_path, PAGE), copy=["ads"], **RANKED)


@pytest.mark.parametrize("zone", ["UTC", "Europe/Oslo", "Asia/Kathmandu", "Australia/Lord_Howe"])
def test_the_parts_of_a_time_are_those_of_its_zone_on_both_sides_of_a_change(tmp_path, zone):
    schema, parts = record("View", at="long"), ["hour", "weekday", "day", "month"]
    decoder = events(
        schema_file=saved(tmp_path, schema), fields=[{"path": "at", "parts": parts, "zone": zone}]
    )
    starts = [(2024, 2, 28), (2024, 3, 31), (2024, 4, 6), (2024, 10, 27), (1999, 12, 31), (2099, 2, 28)]
    steps = [timedelta(minutes=30 * half, seconds=-early) for half in range(96) for early in (0, 1)]
    moments = [datetime(*start, tzinfo=UTC) + step for start in starts for step in steps]
    stamps = ({"at": int(moment.timestamp()) * 1000 ** (n % 4)} for n, moment in enumerate(moments))
    keys = accepted(decoder, *sent(schema, *stamps)).features.keys.reshape(-1, 4).tolist()
    for moment, found in zip((each.astimezone(ZoneInfo(zone)) for each in moments), keys, strict=True):
        values = moment.hour, moment.isoweekday(), moment.day, moment.month
        assert found == [key_of(f"at.{part}={value}") for part, value in zip(parts, values, strict=True)]
    assert decoder.slow_records == 0


def test_a_time_gives_the_same_parts_in_every_form(tmp_path):
    field, schema = {"path": "at", "parts": "hour", "zone": "Europe/Oslo"}, record("V", at=["long", "string"])
    decoder = events(schema_file=saved(tmp_path, schema), fields=[field])
    for value in NOW_MS, "2023-11-14T22:13:20Z", "2023-11-14 17:13:20-05:00":
        assert_features(decoder, *sent(schema, {"at": value}), {"at.hour=23": 1})
    assert_features(decoder, *sent(schema, {"at": 0}), {})
    assert "at is not a time" in refused(decoder, *sent(schema, {"at": 19_675})).detail

    library = RecordMapper.of_mapping(feature_mapping(InputSettings(features={"fields": [field]})))
    ((feature,),) = library.map([{"at": datetime.fromtimestamp(NOW_MS / 1000, UTC)}]).named()
    assert feature.name == "at.hour=23"
    stamped = events(
        schema_file=saved(tmp_path, schema), fields=[field | {"path": "@timestamp", "name": "t"}]
    )
    assert_features(stamped, *sent(schema, {"at": 0}), {"t.hour=23": 1})


def test_debeziums_times_have_their_own_unit(tmp_path):
    schema = record(
        "Row", id="string", at={"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}
    )
    decoder = labels(mode="implicit", schema_file=saved(tmp_path, schema), time="at")
    assert accepted(decoder, *sent(schema, {"id": "a", "at": 1000 * NOW_MS})).time_ms[0] == NOW_MS


def test_the_digest_of_a_released_mapping_stands_and_a_new_part_changes_it():
    def digest(**mapping):
        return mapping_digest(InputSettings(features=mapping))

    assert (digest(), digest(fields=["ad.price", "user"], categorical=["ad.id"])) == (
        "529d0fd319bac361",
        "4fd83bb11ee630a7",
    )
    assert len({digest(fields=[{"path": "at", "parts": parts}]) for parts in ([], ["hour"], ["day"])}) == 3


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ({"explode": "ads", "id": "request"}, r'would all have one id.*\["request", "@index"\]'),
        ({"categorical": ["@index"]}, "needs explode"),
        ({"explode": "page.ads", "id": "page.ads.id", "fields": ["page"]}, "contains page.ads"),
        ({"where": {"kind": []}}, "would keep nothing"),
        ({"where": {"@key": "a"}}, "and not @key"),
        ({"fields": [{"path": "at", "parts": ["hour"], "zone": "Oslo"}]}, "Oslo is no time zone"),
        ({"fields": [{"path": "at", "zone": "Europe/Oslo"}]}, "needs parts"),
        ({"id": ["request"], "fields": ["request"]}, "give the id away"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(mapping, cause):
    with pytest.raises(ValidationError, match=cause):
        InputSettings(features=mapping)
