"""A model that a backtest saves reads the file's rows as the backtest did, by every way in."""

import csv
import io
import json
import random
from datetime import UTC, date, datetime, timedelta

import fastavro
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import occfm
from occfm.features.signature import MOST_IN_A_GROUP, Signature
from occfm.storage.model_file import read_state, write_state
from tests.support.backtests import backtest, write_csv
from tests.support.data_files import as_avro, as_jsonl, as_parquet

LEARNED, SCORED = 200, 40
MAY_DAY = datetime(2024, 5, 1, tzinfo=UTC)


def array_of(items):
    return {"type": "array", "items": items}


def record_of(name, **types):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in types.items()]}


# Each field has its Avro type and a few values to draw from.
FLAT = {
    "balance": ("double", [0.0, 0.0, 1.5, -2.25, 1e5]),
    "visits": ("long", [0, 1, 2, 30]),
    "floor": ("long", [0, 3, 4, 7, 9]),
    "user_id": ("long", [1, 7, 196, 100_000]),
    "city": ("string", [" Köln ", "Köln", "New York", "a,b\n", "13"]),
    "member": ("boolean", [True, False]),
    "stars_given": ("double", [1.0, 1.125, 2.0, 2.5]),
    "slot": ("long", [1, 2, 3]),
}
NESTED = {
    "shopper": (
        record_of("shop.Shopper", age="long", zip="long"),
        [{"age": a, "zip": 3 * a} for a in (0, 5, 9)],
    ),
    "item_ids": (array_of("long"), [[], [4], [4, 17], [9, 17, 23]]),
    "sizes": (array_of("long"), [[3, 5], [0, 9], [7]]),
    "codes": (array_of("string"), [["1.5", "7"], ["8"], ["7", "9.5"]]),
    "counts": ({"type": "map", "values": "double"}, [{"a": 0.0}, {"a": 2.5, "b": 1.5}, {"b": 0.0}]),
}
SPARSE = {
    "words": (
        record_of("shop.Vector", indices=array_of("long"), values=array_of("double")),
        [{"indices": [3], "values": [1.5]}, {"indices": [3, 8], "values": [0.5, 2.0]}],
    ),
    "numeric": ({"type": "map", "values": "double"}, [{"x": 0.0}, {"x": 2.5, "y": 1.5}]),
    "categorical": ({"type": "map", "values": "string"}, [{"c": " a"}, {"c": "a"}, {"c": "1.0"}]),
}
TYPED = {
    "token": ("bytes", [b"\x0a\xff", b"ab", b"\x12"]),
    "seen": (
        {"type": "long", "logicalType": "timestamp-micros"},
        [MAY_DAY + timedelta(d) for d in (0, 9, 90)],
    ),
    "born": ({"type": "int", "logicalType": "date"}, [date(1990, 1, 2), date(2001, 5, 6), date(1980, 3, 3)]),
}
FIELDS = {"csv": FLAT, "jsonl": FLAT | NESTED, "unions": FLAT | NESTED}
FIELDS |= dict.fromkeys(("parquet", "avro"), FLAT | NESTED | TYPED)


def drawn_records(fields, seed):
    """Every value moves the label. The last records repeat the first, with no label and at the first slot."""
    draw = random.Random(seed)
    effects = {name: [draw.gauss(0, 1) for _ in values] for name, (_, values) in fields.items()}
    records = []
    for row in range(LEARNED):
        places = {name: draw.randrange(len(effects[name])) for name in fields if draw.random() < 0.8}
        record = dict.fromkeys(fields) | {name: fields[name][1][place] for name, place in places.items()}
        label = sum(effects[name][place] for name, place in places.items())
        records.append(record | {"timestamp": 1_700_000_000 + row, "label": label})
    last = {"slot": 1, "timestamp": 1_800_000_000, "label": None}
    return records + [record | last for record in records[:SCORED]]


def write_and_read_back(path, file_format, fields, records):
    """The last rows of the file, as each of its usual readers gives them."""
    types = {name: ["null", avro] for name, (avro, _) in fields.items()}
    schema = record_of("Event", **types, timestamp="long", label=["null", "double"])
    if file_format == "csv":
        pd.DataFrame(records).to_csv(path, index=False)
        with path.open(newline="", encoding="utf-8") as file:
            return {"cells": list(csv.DictReader(file)), "frame": pd.read_csv(path)}
    if file_format == "parquet":
        path.write_bytes(as_parquet(pa.Table.from_pylist(records)))
        return {"dictionaries": pyarrow.parquet.read_table(path).to_pylist(), "frame": pd.read_parquet(path)}
    if file_format == "avro":
        path.write_bytes(as_avro(records, schema))
        return {"dictionaries": list(fastavro.reader(io.BytesIO(path.read_bytes())))}
    with path.open("w", encoding="utf-8") as file:
        if file_format == "unions":
            fastavro.json_writer(file, schema, records)
        else:
            file.write(as_jsonl(records))
    return {"dictionaries": list(map(json.loads, path.read_text("utf-8").splitlines()))}


def learn(path, *flags):
    """Saves the model beside the file, and returns its path and the backtest's predictions."""
    model, table = path.with_suffix(".model"), path.with_suffix(".scores.csv")
    done = backtest("--data", path, "--save-model", model, "--predictions", table, *flags)
    assert done.status == 0, done.err
    return model, pd.read_csv(table)["model"].to_numpy()


def kinds_of(model):
    return {field["name"]: field["kind"] for field in occfm.Scorer.load(model).signature}


@pytest.mark.parametrize("shape", ["plain", "sparse", "mapped"])
@pytest.mark.parametrize("file_format", FIELDS)
def test_a_saved_model_scores_its_own_rows_as_the_backtest_did(tmp_path, file_format, shape):
    fields = FIELDS[file_format] | (SPARSE if shape == "sparse" and file_format != "csv" else {})
    records = drawn_records(fields, f"{file_format} {shape}")
    ways = write_and_read_back(tmp_path / "data", file_format, fields, records)
    flags = ["--position", "slot"]
    if shape == "mapped":
        flags += ["--set", f"input.features.fields={json.dumps([name for name in fields if name != 'slot'])}"]
    else:
        flags += ["--categorical", "stars_given"]
    if shape != "mapped" and "seen" in fields:
        flags += ["--numeric", "seen", "--categorical", "born"]
    model, scores = learn(tmp_path / "data", *flags)

    kinds = kinds_of(model)
    assert [kinds[name] for name in ("balance", "user_id", "member")] == ["number", "category", "boolean"]
    assert shape == "mapped" or file_format == "parquet" or kinds["floor"] == "number and category"
    assert scores[LEARNED:].std() > 0.5, "a wrong feature must show in the score"
    for way, rows in ways.items():
        # The records at the start are those at the end, but at other slots.
        for scored in (
            occfm.Scorer.load(model).score(rows[:SCORED]),
            occfm.load(model).predict(rows[:SCORED]),
        ):
            np.testing.assert_allclose(scored, scores[LEARNED:], atol=1e-5, err_msg=way)


def test_a_zero_differs_from_an_empty_cell(tmp_path):
    balances = np.random.default_rng(0).choice(["", "0", "0.5", "1.5"], 1500)
    labels = [*(balances == "").astype(int), "", ""]
    columns = {"shop": ["a"] * 1502, "balance": [*balances, "", "0"], "label": labels}
    _, scores = learn(write_csv(tmp_path / "data", columns))
    assert scores[-2] > 0.9 and scores[-1] < 0.1


@pytest.mark.parametrize("has_signature", [True, False])
def test_a_backtest_that_continues_a_model_reads_columns_as_that_does(tmp_path, has_signature):
    random = np.random.default_rng(0)
    columns = {name: random.integers(3, 9, 300) for name in ("price", "user", "floor", "slot")}
    columns["label"] = sum(columns.values()) + 0.5
    flags = ("--categorical", "price", "--numeric", "user", "--position", "slot")
    first, _ = learn(write_csv(tmp_path / "first", columns), *flags)
    kinds = kinds_of(first)
    if not has_signature:
        state = read_state(first)
        state.values["signature"] = Signature().stored()
        write_state(state, first)

    start = ("--set", f"model.warm_start={first}")
    path = write_csv(tmp_path / "second", columns)
    _, expected = learn(path, *start, *flags)
    second, scores = learn(path, *start)
    assert scores.tolist() == expected.tolist() and kinds_of(second) == kinds
    assert "categorical: price" in backtest("--data", path, *start).err
    assert np.ptp(occfm.Scorer.load(second).score([{"price": 4, "slot": slot} for slot in (3, 8)])) == 0
    assert kinds_of(learn(path, *start, "--numeric", "price")[0])["price"] == "number"


@pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet"])
def test_the_kinds_of_a_mapping_apply_to_files(tmp_path, file_format):
    fields = {
        "store": ("long", [3, 4]),
        "member": ("long", [0, 1]),
        "since": ("string", ["2024-01-31T08:00:00", "2023-05-01"]),
        "title": ("string", ["Big sale!", "a big, big dog", "12"]),
    }
    kinds = {"store": "number", "member": "boolean", "since": "time"}
    entries = ", ".join(f'{{path = "{name}", kind = "{kind}"}}' for name, kind in kinds.items())
    entries += ', {path = "title", tokens = "words"}'
    kinds["title"] = "words"
    if file_format != "csv":
        fields |= dict.fromkeys("uv", (array_of("double"), [[1.0, 2.0], [0.5, -1.0]]))
        entries += ', {dot = ["u", "v"], name = "match"}'
        kinds["match"] = "number"
    records = drawn_records(fields | {"slot": FLAT["slot"]}, 0)
    flags = ("--set", f"input.features.fields=[{entries}]", "--set", "input.features.position=slot")
    path = tmp_path / "data"
    write_and_read_back(path, file_format, fields, records)
    model, scores = learn(path, *flags)
    assert kinds_of(model) == kinds | {"slot": "category"}
    np.testing.assert_allclose(occfm.Scorer.load(model).score(records[:SCORED]), scores[LEARNED:], atol=1e-5)

    assert "no flag can" in backtest("--data", path, *flags, "--categorical", "store").err
    records[50]["member"] = 2
    write_and_read_back(path, file_format, fields, records)
    refusal = backtest("--data", path, *flags).err
    assert "member" in refusal and "true or false" in refusal


def test_a_map_with_unbounded_keys_leaves_a_bounded_signature_without_its_rare_keys(tmp_path):
    keys = [f"person{number}" for number in range(MOST_IN_A_GROUP + 50)]
    records = [{"met": {key: 1.5}, "label": float(row % 5)} for row, key in enumerate(keys)]
    (tmp_path / "data").write_text(as_jsonl([*records, {"met": {keys[-1]: 1.5}}]))
    model, scores = learn(tmp_path / "data", "--set", "explain.names=0")
    assert kinds_of(model) == {"met.*": "number"} and b"person" not in model.read_bytes()
    assert occfm.Scorer.load(model).score(records[-1:]) == pytest.approx(scores[-1], abs=1e-5)
