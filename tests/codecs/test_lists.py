"""Groups, positions and propensities come out the same in every format and by every path."""

import json

import numpy as np
import pytest
from pydantic import ValidationError

from occfm.features.tags import tag_of
from occfm_worker.codecs.avro.format import AvroSchema
from occfm_worker.codecs.record import events_of
from occfm_worker.engine.records import LIST_ENDS, LIST_GOES_ON, LIST_MAY_GO_ON
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import EventInput
from tests.codecs.topics import LATEST_MS, accepted, array, events, message, record, refused, saved, written
from tests.support.protos import compile_protos

ITEM = record("Item", ad="string", place=["null", "int"], chance=["null", "double"])
PAGE = record("Page", request="long", session=["null", "string"], items=array(ITEM))
PROTO = """syntax = "proto3";
message Item { string ad = 1; optional int32 place = 2; optional double chance = 3; }
message Page { int64 request = 1; optional string session = 2; repeated Item items = 3; }"""
MAPPING = {
    "explode": "items",
    "id": ["request", "items.ad"],
    "fields": ["items"],
    "position": "items.place",
    "propensity": "items.chance",
}


def page(request, session, *items):
    items = [dict(zip(("ad", "place", "chance"), item, strict=True)) for item in items]
    return {"request": request, "session": session, "items": items}


PAGES = [page(1, "s", ("a", 1, 0.25), ("b", None, None), ("c", 0, 1.0)), page(2, None, ("a", 0, None))]


@pytest.fixture(params=["avro", "json", "protobuf"])
def topic(request, tmp_path):
    """What makes a decoder, and what makes a message."""
    if request.param == "avro":
        options, encode = {"schema_file": saved(tmp_path, PAGE)}, lambda each: written(PAGE, each)
    elif request.param == "json":
        options, encode = {"framing": "json"}, lambda each: json.dumps(each).encode()
    else:
        kind = compile_protos(tmp_path, {"page.proto": PROTO})("Page")
        options = {"framing": "protobuf", "schema_file": tmp_path / "set.desc", "message_type": "Page"}
        encode = lambda each: kind(**each).SerializeToString()  # noqa: E731
    return lambda **mapping: events(**options, **MAPPING | mapping), encode


def test_an_exploded_message_is_a_list(topic):
    decoder_of, encode = topic
    decoder = decoder_of()
    for _ in ("one by one, while the fields are new", "by the fast path"):
        found = accepted(decoder, *(message(encode(each)) for each in PAGES))
        assert found.group.tolist() == [b"1|a", b"1|a", b"1|a", b"2|a"]
        assert found.rest_of_list.tolist() == [LIST_GOES_ON, LIST_GOES_ON, LIST_ENDS, LIST_ENDS]
        np.testing.assert_array_equal(found.position, [1, np.nan, 0, 0])
        np.testing.assert_array_equal(found.propensity, [0.25, np.nan, 1, np.nan])
        assert set(found.features.tags) == {tag_of("items.ad"), tag_of("items.place")}
    assert decoder.slow_records == 0


def test_a_field_or_the_key_names_the_list(topic):
    decoder_of, encode = topic
    messages = [message(encode(each), key) for each, key in zip(PAGES, (b"k", b"\xff\0"), strict=True)]
    decoder = decoder_of(group="session", copy=["request"])
    for _ in ("one by one", "by the fast path"):
        found = accepted(decoder, *messages)
        assert found.group.tolist() == [b"s", b"s", b"s", b""]
        assert (found.rest_of_list == LIST_MAY_GO_ON).all()
    singly = [each for sent in messages for each in decoder._records_of_accepted(sent, slice(None))]
    assert events_of(singly, decoder._mapping).copied.tolist() == found.copied.tolist()
    assert accepted(decoder_of(group="request"), *messages).group.tolist() == [b"1", b"1", b"1", b"2"]
    assert accepted(decoder_of(group="@key"), *messages).group.tolist() == [b"k", b"k", b"k", b"ff00"]


def test_bad_values_make_dead_letters(topic):
    decoder_of, encode = topic
    decoder = decoder_of(group="session")
    decoder.decode([message(encode(PAGES[0]))], LATEST_MS)
    reject = refused(decoder, message(encode(page(1, "s", ("a", 0, 25.0)))))
    assert (reject.reason, reject.detail) == ("bad_propensity", "the propensity is 25, outside 0 to 1")
    assert (
        "the group is longer" in refused(decoder, message(encode(page(1, "s" * 2000, ("a", 0, 1.0))))).detail
    )


def test_records_from_before_positions_were_logged_count_as_shown(tmp_path):
    old = record("Page", request="long", items=array(record("Item", ad="string")))
    files = [saved(tmp_path, old, "old.avsc"), saved(tmp_path, PAGE)]
    decoder = events(framing="single-object", schema_file=files, **MAPPING)
    frames = [AvroSchema.from_file(file).single_object_frame() for file in files]
    sent = [
        message(frame + written(schema, PAGES[0])) for frame, schema in zip(frames, (old, PAGE), strict=True)
    ]
    np.testing.assert_array_equal(accepted(decoder, *sent).position, [np.inf] * 3 + [1, np.nan, 0])


def test_a_misspelt_position_stops_the_start(tmp_path):
    with pytest.raises(UsageError, match=r"input\.features\.position: the schema has no field items\.plaice"):
        events(schema_file=saved(tmp_path, PAGE), **MAPPING | {"position": "items.plaice"})


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"fields": ["chance"], "propensity": "chance"}, "it is no feature"),
        ({"position": "place", "propensity": "place"}, "both the propensity and the position"),
        ({"id": "request", "group": "request"}, "lists of one item"),
        ({"group": "@header.request"}, "takes a field's path or @key"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(settings, complaint):
    with pytest.raises(ValidationError, match=complaint):
        EventInput(**settings)
