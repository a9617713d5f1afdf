"""The same generated records give the same features, with the same tags, by every way in."""

import csv
import io
import json
import random
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from confluent_kafka import Message

import occfm
from occfm.estimators.inputs import InputReader
from occfm.features.mapper import RecordMapper
from occfm.features.rows import concat_rows, rows_of_named
from occfm.features.signature import Signature
from occfm.scoring.follower import Fixed
from occfm.scoring.version import Version
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.mapping import feature_mapping
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.reader import open_data
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.root import Settings
from tests.codecs.topics import LATEST_MS, NOW_MS, written
from tests.support.data_files import as_avro, as_jsonl, as_parquet
from tests.support.plain_features import plain_features
from tests.support.serving import save_with, serving

NAMES = ["Price", "userCountry", "TAG", "f_1", "Größe", "context", "zone", "Shape", "b2"]
WORDS = ["NZ", "nz", "New York", "Köln", "a,b", 'say "hi"', "Y", "N", "x=y", "NA"]
ODD_WORDS = ["", " padded ", "007", "12", "TRUE", "2024-01-31"]
"""A table cannot tell these from no value, a number, a boolean or a date. Nor can a file with no mapping."""


class Shape:
    """A random type: its Avro schema, its Arrow type, and a way to draw its values."""

    def __init__(self, draw, kinds, words, depth=0):
        self._draw, self._words = draw, words
        self.kind = draw.choice(kinds if depth < 2 else kinds[:4])
        plain = {"string": pa.string(), "double": pa.float64(), "long": pa.int64(), "boolean": pa.bool_()}
        if self.kind in plain:
            self.avro, self.arrow = self.kind, plain[self.kind]
        elif self.kind == "record":
            self._record({name: Shape(draw, kinds, words, depth + 1) for name in draw.sample(NAMES, 2)})
        elif self.kind in ("named pair", "indexed pair"):
            key, kind = ("name", "string") if self.kind == "named pair" else ("index", "long")
            value = Shape(draw, ["double"] if key == "index" else kinds[:4], words)
            self._record({key: Shape(draw, [kind], NAMES), "value": value})
            self.avro, self.arrow = {"type": "array", "items": self.avro}, pa.list_(self.arrow)
        else:
            self._item = item = Shape(draw, kinds[:5], words, depth + 1)
            is_map = self.kind == "map"
            self.avro = {"type": self.kind, "values" if is_map else "items": item.avro}
            self.arrow = pa.map_(pa.string(), item.arrow) if is_map else pa.list_(item.arrow)

    def _record(self, children):
        self._children = children
        fields = [
            {"name": name.replace("öß", "oss"), "type": ["null", child.avro]}
            for name, child in children.items()
        ]
        self._children = {
            field["name"]: child for field, child in zip(fields, children.values(), strict=True)
        }
        self.avro = {"type": "record", "name": f"R{self._draw.getrandbits(60)}", "fields": fields}
        self.arrow = pa.struct({name: child.arrow for name, child in self._children.items()})

    def value(self):
        draw, several = self._draw, range(self._draw.randrange(4))
        match self.kind:
            case "string":
                return draw.choice(self._words)
            case "double":
                return draw.randrange(-999, 999) / 8
            case "long":
                return draw.randrange(60)
            case "boolean":
                return draw.random() < 0.5
            case "record":
                return {name: child.maybe() for name, child in self._children.items()}
            case "map":
                return {draw.choice(NAMES): self._item.value() for _ in several}
            case "array":
                return [self._item.value() for _ in several]
        return [{name: child.value() for name, child in self._children.items()} for _ in several]

    def maybe(self):
        return None if self._draw.random() < 0.15 else self.value()


FLAT = ["string", "double", "long", "boolean"]
EVERY = [*FLAT, "record", "map", "array", "named pair", "indexed pair"]


class Stream:
    """Records of random shapes, a mapping for them, and the features that the plain rules give.

    Streams take turns to be flat, nested and exploded. With no mapping, whole numbers are left out, since a
    file's may be taken for ids.
    """

    def __init__(self, seed, is_mapped):
        self._draw = draw = random.Random(seed)
        self.is_flat, self.is_exploded = seed % 3 == 0, is_mapped and seed % 3 == 2
        kinds = [
            kind if is_mapped else kind.replace("long", "double")
            for kind in (FLAT if self.is_flat else EVERY)
        ]
        words = WORDS + ODD_WORDS * (is_mapped and not self.is_flat)
        shapes = {name: Shape(draw, kinds, words) for name in NAMES if name.isascii()}
        self.names = list(shapes)
        self.records = [{name: shape.maybe() for name, shape in shapes.items()} for _ in range(40)]
        self._avro = {name: ["null", shape.avro] for name, shape in shapes.items()}
        self._arrow = {name: shape.arrow for name, shape in shapes.items()}
        self.mapping = self._mapping() if is_mapped else None
        self.labelled = [record | {"label": number % 2} for number, record in enumerate(self.records)]
        self.schema = avro_record("Event", self._avro | {"label": "int"})
        self.table = pa.Table.from_pylist(self.labelled, pa.schema(self._arrow | {"label": pa.int32()}))
        self.events = [event for record in self.records for event in self._events_of(record)]
        self.is_kept = np.array([self._is_kept(event) for event in self.events])
        self.features = [plain_features(event, self.mapping) for event in self.events]
        self.rows = rows_of_named(self.features)

    def _mapping(self):
        draw = self._draw
        entries = [draw.choice([name, name, {"path": name, "name": f"my.{name}"}]) for name in self.names[1:]]
        mapping = {"fields": entries[:4], "categorical": entries[4:]}
        self._add("kind", "string", pa.string(), lambda: draw.choice(["view", "view", "ping"]))
        mapping["where"] = {"kind": ["view"]}
        if draw.random() < 0.5:
            self._add("at", "long", pa.int64(), lambda: NOW_MS - draw.randrange(10**10))
        else:
            self._add("at", "string", pa.string(), self._iso_time)
        zone = draw.choice(["UTC", "Europe/Oslo", "America/St_Johns"])
        mapping["fields"].append({"path": "at", "parts": ["hour", "weekday", "day", "month"], "zone": zone})
        if self.is_exploded:
            self._add_items(mapping)
        return mapping

    def _iso_time(self):
        return datetime.fromtimestamp(NOW_MS // 1000 - self._draw.randrange(10**7), UTC).isoformat()

    def _add(self, name, avro, arrow, make):
        self._avro[name], self._arrow[name] = avro, arrow
        for record in self.records:
            record[name] = make()

    def _add_items(self, mapping):
        draw = self._draw
        price, code = Shape(draw, EVERY, WORDS), Shape(draw, EVERY, WORDS)
        item = avro_record(
            "Ad", {"price": ["null", price.avro], "code": ["null", code.avro], "live": "boolean"}
        )
        arrow = pa.struct({"price": price.arrow, "code": code.arrow, "live": pa.bool_()})

        def items():
            several = range(draw.randrange(4))
            return [
                {"price": price.maybe(), "code": code.maybe(), "live": draw.random() < 0.8} for _ in several
            ]

        self._add("ads", {"type": "array", "items": item}, pa.list_(arrow), items)
        mapping |= {"explode": "ads", "id": ["@key", "@index"]}
        mapping["where"]["ads.live"] = [True]
        mapping["fields"].append("ads.price")
        mapping["categorical"] += ["ads.code", "@index"]

    def _events_of(self, record):
        if not self.is_exploded:
            return [record]
        return [record | {"ads": item, "@index": index} for index, item in enumerate(record["ads"])]

    def _is_kept(self, event):
        return event.get("kind", "view") == "view" and (not self.is_exploded or event["ads"]["live"])


def avro_record(name, types):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in types.items()]}


def sums(rows):
    """Each row's values, by key and tag."""
    found = [Counter() for _ in range(rows.size)]
    for row, counter in enumerate(found):
        for place in range(rows.bounds[row], rows.bounds[row + 1]):
            counter[int(rows.keys[place]), int(rows.tags[place])] += float(rows.values[place])
    return [{key: value for key, value in counter.items() if value} for counter in found]


def as_csv(records):
    written = io.StringIO()
    table = csv.DictWriter(written, records[0])
    table.writeheader()
    table.writerows(records)
    return written.getvalue()


def rows_from_a_topic(stream, folder):
    (folder / "event.avsc").write_text(json.dumps(stream.schema))
    mapping = (stream.mapping or {"fields": stream.names}) | {"schema_file": folder / "event.avsc"}
    decoder = new_decoder(Settings(task="regression", input={"features": mapping}), "features", "topic")
    messages = [
        Message(key=b"k", value=written(stream.schema, record), timestamp=(1, NOW_MS))
        for record in stream.labelled
    ]
    decoded = decoder.decode(messages, LATEST_MS)
    described = [
        decoder.describe(message, LATEST_MS, item).features
        for message, count in zip(messages, decoded.counts, strict=True)
        for item in range(count)
    ]
    return {
        "compiled Avro": decoded.records.features,
        "fastavro": rows_of_named(described),
    }


def rows_from_files(stream, folder):
    files = {
        "JSON lines": as_jsonl(stream.labelled).encode(),
        "Parquet": as_parquet(stream.table),
        "Avro container": as_avro(stream.labelled, stream.schema),
    }
    if stream.is_flat:
        files["CSV"] = as_csv(stream.labelled).encode()
    rows = {}
    for way, content in files.items():
        (folder / "data").write_bytes(content)
        mapping = stream.mapping and InputSettings(features=stream.mapping)
        data = open_data(folder / "data", DataOptions(order="file"), mapping)
        rows[way] = concat_rows([batch.events.features for batch in data.batches()])
    return rows


def scores_at_request_time(stream, model):
    """These ways show scores and no features, and do not apply `where`."""
    scores = {"Scorer": occfm.Scorer.load(model).score(stream.records)}
    with serving(Settings(), Fixed(Version.at(str(model), {}))) as client:
        scores["occfm serve"] = client.predict(stream.records)[1]["predictions"]
    if stream.mapping is None:
        scores["dictionaries"] = occfm.load(model).predict(stream.records)
    if stream.mapping is None and stream.is_flat:
        scores["data frame"] = occfm.load(model).predict(pd.DataFrame(stream.records))
    return scores


@pytest.mark.parametrize(("seed", "is_mapped"), [(seed, seed < 24) for seed in range(36)])
def test_every_way_in_gives_the_features_of_the_plain_rules(tmp_path, seed, is_mapped):
    stream = Stream(seed, is_mapped)
    reader = InputReader(Signature(), None, {}, None, None, holds_position=False)
    expected = sums(stream.rows.take(np.flatnonzero(stream.is_kept)))
    assert sum(map(len, expected)) > 100
    for way, rows in (rows_from_a_topic(stream, tmp_path) | rows_from_files(stream, tmp_path)).items():
        assert sums(rows) == expected, way

    mapping = stream.mapping and feature_mapping(InputSettings(features=stream.mapping))
    assert sums(RecordMapper.of_mapping(mapping).map(stream.records).events.joined()) == sums(stream.rows)
    if stream.mapping is None:
        assert sums(reader.of_table(stream.records).rows) == expected
    if stream.mapping is None and stream.is_flat:
        assert sums(reader.of_table(pd.DataFrame(stream.records)).rows) == expected
    learner = new_learner(Options("regression"))
    labels = np.random.default_rng(seed).normal(size=stream.rows.size)
    for _ in range(5):
        learner.run(stream.rows, in_order(labels))
    at_first_place = [plain_features(event | {"@index": 0}, stream.mapping) for event in stream.events]
    expected = learner.predict(rows_of_named(at_first_place) if stream.is_exploded else stream.rows)
    assert expected.std() > 0.1, "a wrong feature must show in the score"
    save_with(learner, tmp_path / "model", mapping=mapping)
    for way, scores in scores_at_request_time(stream, tmp_path / "model").items():
        np.testing.assert_allclose(scores, expected, atol=1e-5, err_msg=way)
