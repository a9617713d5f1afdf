import itertools
import math

import pytest

from occfm_worker.codecs.rejects import BadRecord
from tests.codecs.random_topics import long, text
from tests.codecs.topics import (
    LATEST_MS,
    NOW_MS,
    accepted,
    array,
    events,
    labels,
    message,
    record,
    refused,
    saved,
    written,
)
from tests.support.messages import encode


def event(**fields):
    return encode("event", {"event_id": "e", "event_time": NOW_MS, "numeric": {"x": 1}, **fields})


GOOD = event()
HEAD = text("e") + long(NOW_MS)

BAD_EVENTS = {
    "tombstone": (None, "tombstone", "no value"),
    "no bytes": (b"", "truncated", "end in the middle"),
    "registry framing": (b"\0\0\0\0\7" + GOOD, "framing", 'framing = "confluent"'),
    "single-object framing": (b"\xc3\x01" + bytes(8) + GOOD, "framing", 'framing = "single-object"'),
    "JSON": (b'{"event_id": "e"}', "framing", "JSON"),
    "truncated": (GOOD[:-5], "truncated", "end in the middle"),
    "trailing": (GOOD + b"\0", "trailing_bytes", "left over"),
    "branch too high": (GOOD[:-1] + long(2), "malformed", "branch"),
    "negative branch": (GOOD[:-1] + long(-1) + bytes(8), "malformed", "branch"),
    "absurd array": (HEAD + long(2**60) + bytes(50), "malformed", "more items"),
    "absurd string": (long(2**60) + GOOD, "truncated", "end in the middle"),
    "endless integer": (text("e") + b"\xff" * 30, "malformed", "64 bits"),
    "not UTF-8": (text(b"\xff") + GOOD[2:], "malformed", "UTF-8"),
    "more indices": (
        event(indices=[1, 2], values=[1]),
        "bad_feature",
        "indices has 2 items but values has 1",
    ),
    "more values": (event(indices=[], values=[1]), "bad_feature", "indices has 0 items but values has 1"),
    "negative index": (event(indices=[-1], values=[1]), "bad_feature", "outside 0"),
    "huge index": (event(indices=[2**62], values=[1]), "bad_feature", "outside 0"),
    "-inf": (event(numeric={"price": -math.inf}), "bad_feature", "price is infinite"),
    "infinity": (event(indices=[5], values=[-math.inf]), "bad_feature", "feature 5"),
    "beyond float32": (event(numeric={"price": 1e39}), "bad_feature", "price"),
    "label too high": (event(label=2), "bad_label", "is 2, outside 0 to 1"),
    "NaN label": (event(label=math.nan), "bad_label", "is nan"),
    "negative weight": (event(weight=-1), "bad_weight", "is -1"),
    "infinite weight": (event(weight=math.inf), "bad_weight", "is inf"),
    "incumbent's log-odds": (event(incumbent=-3), "bad_incumbent", "outside 0 to 1"),
    "empty id": (event(event_id=""), "bad_id", "empty"),
    "long id": (event(event_id="é" * 513), "bad_id", "limits.max_id_bytes"),
    "seconds": (event(event_time=NOW_MS // 1000), "bad_time", "another unit"),
    "microseconds": (event(event_time=NOW_MS * 1000), "bad_time", "another unit"),
    "future": (event(event_time=LATEST_MS + 1), "bad_time", "future"),
    "too large": (bytes(4 * 2**20 + 1), "too_large", "limits.max_message_bytes"),
    "too wide": (event(tags={"t": ["x"] * 10_000}), "too_many_features", "limits.max_features"),
}


@pytest.fixture(scope="module")
def decoder():
    return events(mode="inline")


@pytest.mark.parametrize("case", BAD_EVENTS)
def test_a_bad_event_is_refused_with_its_cause_and_its_neighbours_go_on(decoder, case):
    value, reason, words = BAD_EVENTS[case]
    before, after = event(event_id="before"), event(event_id="after", numeric={"x": 2})
    decoded = decoder.decode([message(before), message(value), message(after)], LATEST_MS)

    ((index, found, detail),) = decoded.rejects
    assert (index, found) == (1, reason)
    assert words in detail
    assert decoded.accepted.tolist() == [0, 2]
    assert decoded.records.ids.tolist() == [b"before", b"after"]
    assert decoded.records.features.values.tolist() == [1, 2]
    with pytest.raises(BadRecord) as raised:
        decoder.describe(message(value), LATEST_MS)
    assert (raised.value.reason, raised.value.detail) == (reason, detail)


def test_a_result_does_not_depend_on_the_batch_or_on_what_came_before(decoder):
    repeats_a_key = HEAD + bytes(3) + long(2) + text("c") + text("x") + text("c") + text("y") + bytes(12)
    good = itertools.cycle([GOOD, repeats_a_key, event(indices=[3], values=[4])])
    messages = [message(value) for bad, _, _ in BAD_EVENTS.values() for value in (bad, next(good))]

    def outcomes(reader, batch):
        decoded = reader.decode(batch, LATEST_MS)
        rows = decoded.records.features
        found = {index: (reason, detail) for index, reason, detail in decoded.rejects}
        for row, index in enumerate(decoded.accepted):
            found[index] = rows.keys[rows.bounds[row] : rows.bounds[row + 1]].tolist()
        return [found[index] for index in range(len(batch))]

    assert outcomes(decoder, messages) == [outcomes(events(mode="inline"), [one])[0] for one in messages]
    assert [feature.name for feature in decoder.describe(message(repeats_a_key)).features] == ["c=y"]


def test_what_is_just_within_the_limits_is_accepted(decoder):
    widest = event(event_id="é" * 512, event_time=LATEST_MS, tags={"t": ["x"] * 9999}, weight=0, label=1)
    records = accepted(decoder, *[message(widest)] * 5)
    assert records.features.bounds.tolist() == list(range(0, 50_001, 10_000))
    assert records.ids.tolist() == [("é" * 512).encode()] * 5
    assert len(accepted(decoder)) == 0


def test_records_keep_their_values_when_the_next_batch_is_decoded(decoder):
    first = accepted(decoder, message(event(event_id="a", numeric={"x": 5})))
    accepted(decoder, message(event(event_id="b", numeric={"y": 6})))
    assert (first.ids.tolist(), first.features.values.tolist()) == ([b"a"], [5])


def test_nesting_stops_at_the_limit_however_deep_it_goes(tmp_path):
    schema = record("Chain", x="int", rest=["null", "Chain"])
    decoder = events(schema_file=saved(tmp_path, schema), fields=["x"])

    def chain(depth):
        return message((long(1) + long(1)) * (depth - 1) + long(1) + long(0))

    assert len(accepted(decoder, chain(64))) == 1
    assert refused(decoder, chain(65)).reason == refused(decoder, chain(1_000_000)).reason == "too_deep"


def test_items_that_take_no_bytes_cannot_be_endless(tmp_path):
    schema = record("Nulls", x="int", nothing=array(array("null")))
    decoder = events(schema_file=saved(tmp_path, schema), fields=["x"])
    assert len(accepted(decoder, message(written(schema, {"x": 1, "nothing": [[None] * 100]})))) == 1
    many = long(1) + long(1000) + (long(4000) + long(0)) * 1000 + long(0)
    assert refused(decoder, message(many)).reason == "malformed"


def test_text_is_utf8_exactly_when_python_says_so():
    edges = [
        0x00,
        0x7F,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC1,
        0xC2,
        0xDF,
        0xE0,
        0xED,
        0xEF,
        0xF0,
        0xF4,
        0xF5,
    ]
    tails = itertools.product(edges, edges, [0x41, 0x80, 0xC0], [0x41, 0xBF])
    ids = [b"ascii-ascii"[: 1 + n % 11] + bytes(tail[: 1 + n % 7]) for n, tail in enumerate(list(tails) * 5)]
    decoded = events().decode([message(text(one) + GOOD[2:]) for one in ids], LATEST_MS)
    assert decoded.records.ids.tolist() == [one for one in ids if one.decode(errors="ignore").encode() == one]


@pytest.mark.parametrize(
    ("task", "fields", "reason"),
    [
        ("classification", {"label": -1}, "bad_label"),
        ("regression", {"label": math.inf}, "bad_label"),
        ("regression", {"label": math.nan}, "bad_label"),
        ("regression", {"weight": -0.1}, "bad_weight"),
        ("regression", {"event_id": ""}, "bad_id"),
        ("regression", {"label_time": NOW_MS * 10**6}, "bad_time"),
    ],
)
def test_a_bad_label_is_refused(task, fields, reason):
    value = encode("label", {"event_id": "e", "label_time": NOW_MS, "label": 1, **fields})
    assert refused(labels(task), message(value)).reason == reason


def test_a_detail_stays_short_whatever_the_record_holds(decoder):
    assert len(refused(decoder, message(event(numeric={"n" * 100_000: math.inf}))).detail) < 1000
