import contextlib
import json
import os
import pty
import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from occfm.solvers.saving import load_model
from tests.support.backtests import backtest, click_columns, write_csv
from tests.support.deployment import OCCFM
from tests.support.java import CHECKOUT


@pytest.mark.parametrize(("solver", "most"), [("adaptive", 0.96), ("ocg", 1.06)])
def test_movielens(data_folder, solver, most):
    data = data_folder / "ml-100k.tsv"
    found = backtest(
        "--data", data, "--order", "file", "--task", "regression", "--set", f"model.solver={solver}", "--json"
    ).result
    assert (found["events"], found["predictions"], found["examples"]) == (100_000,) * 3
    assert found["rmse"] < most
    linear = found["candidates"]["linear"]["rmse"]
    assert found["regret"]["linear"] == pytest.approx(100_000 * (found["rmse"] ** 2 - linear**2))


def test_a_terminal_sees_progress_while_standard_output_holds_only_json(clicks):
    ours, theirs = pty.openpty()
    command = [*OCCFM, "backtest", *clicks, "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        command, cwd=CHECKOUT, env=environment, stdout=subprocess.PIPE, stderr=theirs
    ) as child:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
        found = json.load(child.stdout)
    assert child.returncode == 0
    assert re.search(r"100%.*8,000 events, [\d,]+/s, time left", shown.decode())
    assert b"The model beats the linear baseline" in shown
    assert {"events_per_second", "dead_letters", "log_loss", "auc"} <= found.keys()
    assert found["regret"].keys() == {"constant", "linear", "hindsight"}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_figures_follow_from_the_predictions_that_it_writes(clicks_file, tmp_path, suffix):
    path = tmp_path / f"predictions.{suffix}"
    flags = ("--incumbent", "truth", "--label-delay", 300, "--compare", "fm", "--predictions", path)
    found = backtest("--data", clicks_file, *flags, "--json").result
    table = pd.read_csv(path) if suffix == "csv" else pd.read_parquet(path)
    assert table["id"].astype(int).tolist() == list(range(1, 8001))
    assert table["label"].tolist() == pd.read_csv(clicks_file)["label"].tolist()
    for name in ("model", "linear", "fm", "incumbent"):
        expected = (
            metrics.log_loss(table["label"], table[name]),
            metrics.roc_auc_score(table["label"], table[name]),
        )
        assert (found["candidates"][name]["log_loss"], found["candidates"][name]["auc"]) == pytest.approx(
            expected
        )
    assert [item.name for item in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("delay", [0, 50])
def test_no_label_is_known_before_its_time(tmp_path, delay):
    columns, scores = click_columns(1000, users=3, items=3), []
    for label in (0, 1):
        columns["label"][499] = label
        data = write_csv(tmp_path / "data.csv", columns)
        done = backtest("--data", data, "--label-delay", delay, "--predictions", tmp_path / "out.parquet")
        assert done.status == 0, done.err
        scores.append(pd.read_parquet(tmp_path / "out.parquet")["model"])
    assert np.flatnonzero(scores[0] != scores[1])[0] == 500 + delay


def test_a_candidate_scores_as_it_would_alone(clicks):
    grid = ("--sweep", "model.solver=adaptive,fm", "--sweep", "model.rank=1,4")
    together = backtest(*clicks, "--compare", "linear,fm", *grid, "--json").result
    assert len(together["candidates"]) == 8
    assert len(together["differences"]) == 28
    alone = backtest(*clicks, "--set", "model.solver=fm", "--set", "model.rank=4", "--json").result
    assert together["candidates"]["solver=fm,rank=4"] == alone["candidates"]["model"]
    assert together["candidates"]["model"] == backtest(*clicks, "--json").result["candidates"]["model"]


def test_regret_against_the_optimum_is_at_least_that_against_todays_model(tmp_path):
    data = write_csv(tmp_path / "data.csv", click_columns(1500, users=6, items=5))
    regret = backtest("--data", data, "--set", "model.radius=8", "--optimal", "--json").result["regret"]
    assert regret["hindsight"] < regret["optimal_lower"] <= regret["optimal_upper"]
    assert regret["constant"] < regret["optimal_lower"]


def test_the_gate(clicks, clicks_file, tmp_path):
    assert backtest(*clicks, "--fail-if-worse-than", "linear", "--fail-if-worse-than", "constant").status == 0
    flags = ("--fail-if-worse-than", "incumbent", "--report", tmp_path / "report.html", "--json")
    failed = backtest("--data", clicks_file, "--incumbent", "truth", *flags)
    assert failed.status == 1
    assert "occfm: The model is worse than the incumbent" in failed.err
    assert failed.json["events"] == 8000
    assert (tmp_path / "report.html").exists()
    unknown = backtest(*clicks, "--fail-if-worse-than", "incumbent")
    assert unknown.status == 1
    assert "No example has both" in unknown.err


def test_a_saved_model_carries_on_where_it_stopped(clicks, tmp_path):
    columns = click_columns(8000, users=12, items=10)
    del columns["truth"]
    first, second = (
        write_csv(
            tmp_path / f"{start}.csv",
            {name: column[start : start + 4000] for name, column in columns.items()},
        )
        for start in (0, 4000)
    )
    model = tmp_path / "model.safetensors"
    before = backtest("--data", first, "--save-model", model, "--json").result
    assert load_model(model).summary().examples == 4000
    after = backtest("--data", second, "--set", f"model.warm_start={model}", "--json").result
    whole = backtest(*clicks, "--json").result
    assert (before["log_loss"] + after["log_loss"]) / 2 == pytest.approx(whole["log_loss"], rel=1e-12)
    misfit = backtest("--data", second, "--set", f"model.warm_start={model}", "--set", "model.solver=fm")
    assert (misfit.status, "has solver = adaptive" in misfit.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--compare xgboost", "no solver 'xgboost'"),
        ("--sweep model.rank", "has no values"),
        ("--sweep model.rank=2,many", "model.rank"),
        ("--sweep labels.window=1m,2m", "cannot vary labels.window"),
        ("--fail-if-worse-than ocg", "--compare adds a solver"),
        ("--from 1h", "--from is for topics"),
        ("--shard 1", "needs --journal or --checkpoint"),
        ("--set labels.window=1h", "--label-delay"),
        ("--set model.rnak=3", "did you mean model.rank"),
        ("--set model.solver=ocg --set model.max_pairs=10", "max_pairs"),
        ("--set model.warm_start=absent.safetensors", "cannot use the model file"),
        ("--predictions out.xlsx", ".csv or a .parquet"),
        ("--predictions {data}", "would overwrite"),
        ("--report nowhere/report.html", "no folder nowhere"),
        ("--save-model .", "is a folder"),
        ("--save-model m.PKL", "not as .PKL. Name it m.safetensors"),
    ],
)
def test_wrong_usage_gets_one_line(clicks, clicks_file, flags, message):
    done = backtest(*clicks, *flags.format(data=clicks_file).split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err.splitlines()[-1]


def test_it_needs_a_source_and_no_flag_of_another(tmp_path):
    assert "give --data FILE" in backtest().err
    assert "--label is for data files" in backtest("--config", tmp_path / "a.toml", "--label", "y").err
    assert "with --journal" in backtest("--config", tmp_path / "a.toml", "--journal", "--compare", "fm").err


def test_a_columns_name_is_neither_markup_nor_a_command_to_the_terminal(tmp_path):
    columns = {"[/bold]a": ["x", "y"] * 5, "b\x1b[2J": ["p", "q"] * 5, "label": [0, 1] * 5}
    done = backtest("--data", write_csv(tmp_path / "[red].csv", columns), "--header", 1)
    assert done.status == 0
    assert "[/bold]a" in done.err and "[red].csv" in done.err
    assert "\x1b" not in done.err
