"""Compares the kernel with fastavro over random topics. `python -m tests.codecs.agreement FIRST STOP`.

It is a program of its own because numba's bounds checks can be turned on only for a whole process.
"""

import io
import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import fastavro
import numba
import numpy as np
from confluent_kafka import Message

from occfm.features.tags import tag_of_feature
from occfm_worker.codecs.avro.wire import copy_bytes
from occfm_worker.codecs.format import TypedRecord
from occfm_worker.codecs.mapping import event_mapping
from occfm_worker.codecs.record import Envelope, records_of
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.messages import LimitSettings
from tests.codecs.random_topics import RandomTopic, corrupted
from tests.codecs.topics import LATEST_MS, NOW_MS, events, map_of

LIMITS = LimitSettings()
ENVELOPE = Envelope(lambda: ["the key"], NOW_MS, LATEST_MS)
UNREADABLE = {Reason.TRUNCATED, Reason.TRAILING_BYTES, Reason.MALFORMED, Reason.FRAMING}
# fastavro takes a negative branch or symbol from the end, any byte as a boolean, integers of any length,
# and a block of -2^63 items as an empty one.
STRICTER_THAN_FASTAVRO = ("branch", "symbol", "boolean", "64 bits", "negative length", "more items")


def expected_of(payload, schema, mapping):
    """Its records, why their values are wrong, or None if fastavro cannot read exactly these bytes."""
    source = io.BytesIO(payload)
    try:
        decoded = fastavro.schemaless_reader(source, schema, None)
    except (EOFError, IndexError, OverflowError, ValueError):
        return None
    if source.read():
        return None
    try:
        return records_of(TypedRecord(schema["name"], decoded), mapping, LIMITS, ENVELOPE)
    except BadRecord as fault:
        return fault.reason


def assert_same(found, row, record):
    span = slice(*found.features.bounds[row : row + 2])
    features = zip(found.features.keys[span].tolist(), found.features.values[span].tolist(), strict=True)
    assert sorted(features) == sorted((key, float(np.float32(value))) for key, _, value in record.features)
    assert (found.ids.tolist()[row].decode(), found.time_ms[row]) == (record.id, record.time_ms)
    numbers = [found.weight[row], found.label[row], found.incumbent[row]]
    assert np.array_equal(numbers, [record.weight, record.label, record.incumbent], equal_nan=True)
    assert found.propensity is None or np.array_equal(
        found.propensity[row], record.propensity, equal_nan=True
    )
    assert not record.group or found.group.tolist()[row].decode() == record.group
    tags = zip(found.features.keys[span].tolist(), found.features.tags[span].tolist(), strict=True)
    assert set(tags) == {(key, tag_of_feature(key, name)) for key, name, _ in record.features}
    copied = found.copied.tolist()[row] if found.copied else b"\0"
    assert fastavro.schemaless_reader(io.BytesIO(copied), map_of("string"), None) == record.copied


def compare(seed, folder, counts):
    rng = random.Random(seed)
    topic = RandomTopic(rng)
    task = rng.choice(["classification", "regression"])
    (folder / "topic.avsc").write_text(json.dumps(topic.schema))
    settings = InputSettings(features={**topic.settings, "schema_file": folder / "topic.avsc"})
    decoder = events(task, "inline", copy=topic.copy, schema_file=folder / "topic.avsc", **topic.settings)
    # fastavro's own reader of timestamps would raise on a time out of range even if it is not used.
    schema = fastavro.parse_schema(json.loads(json.dumps(topic.schema).replace("timestamp-", "@timestamp-")))
    mapping = replace(
        event_mapping(settings.features, task, "inline", "", topic.copy),
        time_unit=topic.time_unit,
        signature=decoder.signature,
    )

    sound = [topic.message() for _ in range(20)]
    for kind, payloads in ("sound", sound), ("corrupt", [corrupted(payload, rng) for payload in sound * 3]):
        messages = [Message(key=b"the key", value=payload, timestamp=(1, NOW_MS)) for payload in payloads]
        decoder.decode(messages, LATEST_MS)  # It settles the kinds of the new fields.
        before = decoder.slow_records
        decoded = decoder.decode(messages, LATEST_MS)
        counts[f"{kind} by fastavro"] += decoder.slow_records - before
        counts[f"{kind} accepted"] += len(decoded.accepted)
        counts["skipped"] += len(decoded.skipped)
        counts["further items"] += len(decoded.accepted) - len(set(decoded.accepted))
        assert sorted(
            [*set(decoded.accepted), *decoded.skipped, *(reject.index for reject in decoded.rejects)]
        ) == list(range(len(messages)))
        for place in {*decoded.accepted, *decoded.skipped}:
            rows = np.flatnonzero(decoded.accepted == place)
            for row, record in zip(rows, expected_of(payloads[place], schema, mapping), strict=True):
                assert_same(decoded.records, row, record)
        for place, reason, detail in decoded.rejects:
            counts[reason.value] += 1
            expected = expected_of(payloads[place], schema, mapping)
            if kind == "corrupt" and reason in UNREADABLE:
                assert expected is None or any(part in detail for part in STRICTER_THAN_FASTAVRO), detail
            else:
                assert expected == reason, (expected, detail)


@numba.njit
def read_past_the_end(data):
    return copy_bytes(data[:4], 0, 5, data, 0)


def bounds_are_checked():
    try:
        read_past_the_end(np.zeros(8, np.uint8))
    except IndexError:
        return True
    return False


if __name__ == "__main__":
    tally = Counter(bounds_checked=bounds_are_checked())
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                compare(number, Path(scratch), tally)
            except Exception as failure:
                failure.add_note(f"with seed {number}")
                raise
    print(json.dumps(tally))
