import io
import json
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from occfm_worker.commands.demo.ranking_display import RankingDisplay
from occfm_worker.demo.ranking import RankingDemo
from occfm_worker.demo.settings import demo_settings
from occfm_worker.errors import UsageError
from occfm_worker.settings.root import Settings, load_settings
from tests.support.backtests import backtest, occfm, timed_columns, write_csv
from tests.support.deployment import OCCFM
from tests.support.java import CHECKOUT


@pytest.fixture
def demo(tmp_path):
    def run(*arguments, status=0):
        env = os.environ | {"TMPDIR": str(tmp_path), "COLUMNS": "200"}
        command = [*OCCFM, "demo", *map(str, arguments)]
        done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_movielens_goes_through_whole_and_is_learned(demo, data_folder):
    flags = ("--order", "file", "--task", "regression", "--json")
    report = json.loads(demo("--data", data_folder / "ml-100k.tsv", *flags).stdout)
    assert (report["predictions"], report["examples"], report["dead_letters"]) == (100_000, 100_000, 0)
    assert report["rmse"] < 0.97
    assert set(report["regret"]) == {"constant", "linear", "hindsight"}
    assert any(Path(report["checkpoint"]).iterdir())


def test_the_generated_stream_says_so_and_the_model_beats_the_linear_one(demo):
    done = demo("--events", 50_000)
    assert "50,000 generated" in done.stderr
    assert "50,000 predictions were read back" in done.stdout
    assert "below that of a linear model" in done.stdout


def test_events_so_wide_that_a_few_hundred_fill_the_mock_are_not_lost(demo, tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text("text,label\n" + "".join(f"{'abc'[n % 3] * 40_000},{n % 2}\n" for n in range(900)))
    report = json.loads(demo("--data", path, "--json").stdout)
    assert (report["predictions"], report["examples"]) == (900, 900)


def test_a_fault_deep_in_the_file_ends_the_demo_with_its_line(demo, tmp_path):
    path = tmp_path / "cut.libsvm"
    path.write_text(("1 3:1 #" + "x" * 1000 + "\n0 4:1\n") * 1500 + "1 3:")
    done = demo("--data", path, "--json", status=2)
    assert not done.stdout and "line 3001: the value in '3:'" in done.stderr.splitlines()[-1]


def test_the_environment_cannot_point_the_demo_at_a_real_system(monkeypatch):
    monkeypatch.setenv("OCCFM_TOPICS__PREDICTIONS", "production")
    monkeypatch.setenv("OCCFM_CHECKPOINT__STORE", "production")
    assert load_settings().topics.predictions == "production"
    settings = demo_settings("regression", 100, ["model.solver=ocg"])
    assert settings.topics == Settings().topics and "occfm-demo" in settings.checkpoint.store
    assert settings.model.solver == "ocg"
    with pytest.raises(UsageError, match="the demo sets `topics` itself"):
        demo_settings("regression", 100, ["topics.predictions=production"])


@pytest.mark.parametrize("mode", ["explicit", "implicit"])
def test_labels_at_their_own_times_all_count(demo, tmp_path, mode):
    columns = timed_columns(3000)
    has_time = (columns["label"] == 1) | (mode == "explicit")
    columns["label_time"] = np.where(has_time, columns.pop("known").astype(str), "")
    path = write_csv(tmp_path / "timed.csv", {name: column[::-1] for name, column in columns.items()})
    report = json.loads(demo("--data", path, "--json").stdout)
    backtested = backtest("--data", path, "--json").result
    assert report["data"] == backtested["data"] and report["data"]["label_mode"] == mode
    if mode == "explicit":  # Events of equal time lie in several partitions, and so may change places.
        assert report["log_loss"] == pytest.approx(backtested["log_loss"], rel=0.005)
    else:  # A window also waits for the next label of each partition, which are few and far between.
        later = backtest("--data", path, "--set", "labels.window=3h", "--json").result
        assert backtested["log_loss"] < report["log_loss"] < later["log_loss"]
    sent = 3000 if mode == "explicit" else columns["label"].sum()
    assert (report["examples"], report["labels"], report["join"]["matched"]) == (3000, sent, sent)
    assert (report["events"], report["predictions"], report["open_events"]) == (3000, 3000, 0)


def test_rankers_learn_through_their_workers_from_what_they_show(caplog):
    session = RankingDemo(12_000, [])
    console = Console(file=io.StringIO(), width=200)
    with RankingDisplay(console, session) as display:
        session.run(display.update, threading.Event())
    display.print_outcome(console)
    report = json.loads(json.dumps(session.to_json()))
    assert f"explores earned {report['rankers']['exploring']['clicks']} clicks" in console.file.getvalue()
    late = {name: sum(ranker["clicks_by_round"][15:]) for name, ranker in report["rankers"].items()}
    assert report["requests"] == 3000 and "waiting for a model" not in caplog.text
    assert 1.2 * late["random"] < late["exploring"] < late["best possible"]
    assert 1.2 * late["random"] < late["greedy"] != late["exploring"]


def test_the_ranking_demo_takes_no_file():
    refused = occfm("demo", "--ranking", "--data", "clicks.csv")
    assert refused.status == 2 and "takes no data file" in refused.err
