"""Learning from a file, and going on with that model: on the same file, or live on topics."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.codecs.topics import record, written
from tests.support.backtests import backtest, click_columns, write_csv
from tests.support.data_files import as_parquet
from tests.support.deployment import now_ms
from tests.support.java import CHECKOUT

RELEASED = CHECKOUT / "tests/formats/v1/capitals"
"""A model that release 0.1.0 learned from `capitals_table`, and the scores that it then gave those rows."""

MAPPING = {
    "input.features.id": "request",
    "input.features.time": "shownAt",
    "input.features.incumbent": "oldScore",
    "input.features.fields": ["user.Segment", "Price"],
    "input.features.categorical": ["adNumber"],
    "input.labels.label": "won",
}


def capitals_table(path):
    rows = np.arange(120)
    columns = {
        "userName": [f"U{n % 5}" for n in rows],
        "Member": np.where(rows % 3, "Y", "N"),
        "C1": rows % 7,
        "Unit  Price": rows % 11 + 0.5,
        "Label": (rows % 5 + rows % 7 + 3 * (rows % 3 == 0) + rows % 11 > 11).astype(int),
    }
    return write_csv(path, columns)


def scores_of(data, model, tmp_path, *flags):
    """With every label held back, they are those of the model as it was saved."""
    out = tmp_path / "scores.csv"
    done = backtest(
        "--data",
        data,
        "--set",
        f"model.warm_start={model}",
        "--label-delay",
        10**5,
        "--predictions",
        out,
        *flags,
    )
    assert done.status == 0, done.err
    return pd.read_csv(out)["model"].tolist(), done.err + done.out


def test_a_released_model_keeps_its_scores_under_the_names_it_learned_and_so_does_one_saved_from_it(tmp_path):
    # That release read a table's names, and its yes and no, in lower case.
    data = capitals_table(tmp_path / "data.csv")
    table = pd.read_csv(data).rename(columns=str.lower)
    table.assign(member=table["member"].str.lower()).to_csv(data, index=False)
    released, saved = RELEASED / "model.safetensors", tmp_path / "next"
    rank = ("--set", "model.rank=2")
    scores, printed = scores_of(data, released, tmp_path, "--save-model", saved, *rank)
    assert scores == pytest.approx(json.loads((RELEASED / "scores.json").read_text()), abs=1e-5)
    assert "Warning: model.warm_start" not in printed
    assert (
        "model.warm_start: knows 100% of 480 sampled features" in scores_of(data, saved, tmp_path, *rank)[1]
    )


def test_a_model_that_knows_none_of_a_files_features_gets_a_warning(tmp_path):
    data = capitals_table(tmp_path / "data.csv")
    _, printed = scores_of(data, RELEASED / "model.safetensors", tmp_path, "--set", "model.rank=2")
    assert "Warning: model.warm_start knows 0% of 600 sampled features" in printed


def history(count):
    clicks = click_columns(count, users=6, items=5)
    return [
        {
            "request": f"r{n}",
            "shownAt": now_ms() - 10**6 + n,
            "user": {"Segment": str(clicks["user"][n])},
            "adNumber": sorted(set(clicks["item"])).index(clicks["item"][n]),
            "Price": n % 9 + 0.5,
            "oldScore": float(clicks["truth"][n]),
            "won": int(clicks["label"][n]),
        }
        for n in range(count)
    ]


def test_bootstrap_from_history_and_go_live(deployment, tmp_path):
    records, model = history(1000), tmp_path / "model.safetensors"
    kinds = {
        "request": "string",
        "shownAt": "long",
        "adNumber": "int",
        "Price": "double",
        "oldScore": "double",
    }
    schema = record("View", **kinds, user=record("User", Segment="string"))
    (tmp_path / "view.avsc").write_text(json.dumps(schema))
    (tmp_path / "won.avsc").write_text(json.dumps(record("Outcome", won="int")))
    files = {
        "input.features.schema_file": str(tmp_path / "view.avsc"),
        "input.labels.schema_file": str(tmp_path / "won.avsc"),
    }
    config = ("--config", deployment.configure(MAPPING | files).config)
    (data := tmp_path / "history.parquet").write_bytes(as_parquet(records))

    done = backtest("--data", data, *config, "--save-model", model, "--json")
    assert (done.result["candidates"]["incumbent"]["examples"], done.result["warnings"]) == (1000, [])
    assert "ignored: request" in done.err
    expected = scores_of(data, model, tmp_path, *config)[0][:50]

    flat = pd.json_normalize(records).rename(columns=str.upper)
    flat.to_csv(tmp_path / "history.csv", index=False)
    assert scores_of(tmp_path / "history.csv", model, tmp_path, *config)[0][:50] == expected

    deployment.configure({"model.warm_start": str(model)}).create_topics()
    deployment.send([{"key": b"k", "value": written(schema, row)} for row in records[:50]])
    deployment.start()
    assert [found["probability"] for found in deployment.predictions(50)] == pytest.approx(expected)
    assert len(set(expected)) > 30


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ('--set input.features.fields=["a","gone"]', 0, "no value for gone"),
        ('--set input.features.fields=["floor"]', 0, "read as numbers: floor"),
        ('--set input.features.fields=["floor"] --categorical floor', 0, "categorical: floor"),
        ('--set input.features.fields=["gone"]', 2, "none of the fields of input.features"),
        ('--set input.features.fields=["a"] --numeric floor', 2, "no flag can"),
        ("--set input.features.weight=gone", 0, "has no gone"),
        (
            '--set input.features.fields=["floor"] --set input.features.label=a '
            '--set input.features.positive=["x","y"]',
            0,
            "'x' or 'y' is positive",
        ),
    ],
)
def test_a_mapping_that_does_not_quite_fit_the_file(tmp_path, flags, status, words):
    data = write_csv(
        tmp_path / "data.csv", {"a": list("xyz"), "floor": [10115, 80331, 50667], "label": [0, 1, 0]}
    )
    done = backtest("--data", data, *flags.split())
    assert done.status == status and words in done.err + done.out
