"""Short ways to describe a topic and read its messages."""

import io
import json

import fastavro
import numpy as np
import pytest
from confluent_kafka import Message

from occfm.features.keys import category_key, index_key, numeric_key
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.settings.root import Settings

NOW_MS = 1_700_000_000_000
LATEST_MS = NOW_MS + 60_000


def record(record_name, /, **fields):
    return {
        "type": "record",
        "name": record_name,
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }


def array(items):
    return {"type": "array", "items": items}


def map_of(values):
    return {"type": "map", "values": values}


def saved(folder, schema, name="schema.avsc"):
    (folder / name).write_text(json.dumps(schema))
    return folder / name


def written(schema, datum):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, datum)
    return out.getvalue()


def message(value, key=b"k", timestamp=NOW_MS, headers=None):
    return Message("topic", 3, 41, key, value, headers, timestamp=(1, timestamp))


def events(
    task="classification", mode="explicit", registry=None, limits=None, topic="topic", copy=(), **mapping
):
    settings = Settings(
        task=task,
        labels={"mode": mode},
        input={"features": mapping},
        registry=registry or {},
        limits=limits or {},
        output={"copy": copy},
    )
    return new_decoder(settings, "features", topic, with_copies=True)


def labels(task="classification", mode="explicit", **mapping):
    settings = Settings(task=task, labels={"mode": mode}, input={"labels": mapping})
    return new_decoder(settings, "labels", "topic")


def accepted(decoder, *messages):
    decoded = decoder.decode(messages, LATEST_MS)
    assert decoded.rejects == []
    return decoded.records


def refused(decoder, bad):
    (reject,) = decoder.decode([bad], LATEST_MS).rejects
    return reject


def key_of(name):
    if "=" in name:
        return category_key(*name.split("=", 1))
    return index_key(int(name)) if name.isdigit() else numeric_key(name)


def assert_features(decoder, sent, expected, compiled=True):
    """Both the columns and the description have exactly these features, by name."""
    for _ in ("with new fields", "with known ones"):
        rows = accepted(decoder, sent).features
        found = sorted(zip(rows.keys.tolist(), rows.values.tolist(), strict=True))
        assert found == sorted((key_of(name), float(np.float32(value))) for name, value in expected.items())
    assert (decoder.slow_records == 0) == compiled
    assert {name: value for _, name, value in decoder.describe(sent).features} == pytest.approx(expected)
