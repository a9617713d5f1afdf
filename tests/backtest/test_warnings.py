"""Mistakes in the settings or in a file that would give a confident wrong answer."""

import numpy as np
import pytest

from tests.codecs.topics import record, saved, written
from tests.support.backtests import backtest, click_columns, write_csv
from tests.support.checkup import run_check
from tests.support.deployment import Deployment, now_ms

COUNT, START_MS = 1000, now_ms() - 3_600_000
LOG = [record("shop.View", id="string", noise="double"), record("shop.Ping", id="string")]
ACTION = record("Action", id="string", action="string")
VIEWS_ONLY = 'input.features.where={"@type"=["shop.View"]}'
BUYS = np.random.default_rng(0).random(COUNT) < 0.3


@pytest.fixture(scope="module")
def shop(bootstrap, tmp_path_factory):
    """Every view is clicked, and chance alone decides which are then bought. Pings share their topic."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(1)

    def logged(schema, n, delay_ms, datum):
        return {"key": str(n), "value": written(schema, datum), "timestamp": START_MS + 1000 * n + delay_ms}

    events, actions = [], []
    for n, buys in enumerate(BUYS):
        events.append(logged(LOG, n, 0, ("shop.View", {"id": str(n), "noise": random.normal()})))
        events.append(logged(LOG, n, 1, ("shop.Ping", {"id": f"p{n}"})))
        for delay_ms, action in enumerate(["click", "purchase"][: 1 + buys], 100):
            actions.append(logged(ACTION, n, delay_ms, {"id": str(n), "action": action}))
    labels = {"id": "id", "label": "action", "positive": ["purchase"]}
    settings = {
        "labels": {"mode": "implicit", "window": "5s"},
        "input.features": {"schema_file": saved(folder, LOG), "id": "id", "fields": ["noise"]},
        "input.labels": {"schema_file": saved(tmp_path_factory.mktemp("labels"), ACTION), **labels},
    }
    with Deployment(bootstrap, folder, settings).create_topics() as deployment:
        deployment.send(events, actions)
        yield deployment


def run(shop, *overrides, flags=()):
    return backtest("--config", shop.config, "--json", *flags, *(f"--set={each}" for each in overrides))


def test_a_purchase_counts_after_a_click_and_noise_is_not_learned(shop):
    found = run(shop, VIEWS_ONLY).result
    assert found["warnings"] == []
    assert found["join"]["matched"] >= BUYS[:-10].sum()
    assert found["judged"]["auc"] == pytest.approx(0.5, abs=0.06)


def test_several_types_put_the_verdict_in_doubt(shop):
    advice = 'input.features.where, as in { "@type" = ["shop.View"] }'
    worker = shop.start_here()
    worker.wait_for_total("events", 2 * COUNT)
    worker.stop()
    for flags in (), ("--journal",):
        done = run(shop, flags=flags)
        assert advice in " ".join(done.result["warnings"]) and "In doubt. " in done.err
    assert advice in run_check(shop)


@pytest.mark.parametrize(
    ("positive", "cause", "advice"),
    [
        ('["buy"]', "positive (action is click in", "mean yes in input.labels.positive"),
        ('["click", "purchase"]', "is positive", "keep only the positives with input.labels.where"),
    ],
)
def test_a_class_that_never_occurs_leaves_nothing_to_judge(shop, positive, cause, advice):
    overrides = VIEWS_ONLY, f"input.labels.positive={positive}"
    done = run(shop, *overrides, flags=["--fail-if-worse-than=linear"])
    assert done.status == 1 and "Nothing to judge" in done.err
    for said in " ".join(done.json["warnings"]), run_check(shop, *overrides):
        assert cause in said and advice in said


def test_noise_that_is_sorted_by_its_label_shows_no_skill(tmp_path):
    columns = {"shop": np.random.default_rng(0).choice(list("abcde"), 2000), "label": np.arange(2000) // 1600}
    path = write_csv(tmp_path / "sorted.csv", columns)
    done = backtest("--data", path, "--json", "--report", tmp_path / "report.html")
    assert done.result["auc"] == pytest.approx(0.5, abs=0.06)
    assert done.result["data"]["order"] == "shuffled"
    for shown in done.err, (tmp_path / "report.html").read_text("utf-8"):
        assert "shuffled with a fixed seed" in shown


def test_segments_leave_out_what_the_verdict_does_and_a_wrong_name_is_the_flags(tmp_path):
    path = write_csv(tmp_path / "data.csv", click_columns(2000, users=3, items=3))
    flags = ("--label-delay", 700, "--by", "user", "--by", "usr", "--by", "truth")
    found = backtest("--data", path, *flags, "--json").result
    rows, judged = found["segments"]["user"], found["judged"]
    assert sum(row["weight"] for row in rows) == judged["examples"] == 2000 - 701
    assert sum(row["weight"] * row["loss"] for row in rows) == pytest.approx(1299 * judged["log_loss"])
    assert [warning.split(",")[0] for warning in found["warnings"]] == [
        "--by names 'usr'",
        "--by names 'truth'",
    ]


def test_a_file_gets_the_same_warnings(tmp_path):
    columns = click_columns(1000, users=3, items=3)
    ones = write_csv(tmp_path / "ones.csv", columns | {"label": np.ones(1000, int)})
    done = backtest("--data", ones, "--task", "classification", "--incumbent", "truth")
    assert "Every example is positive" in done.out and "Nothing to judge" in done.out
    mixed = write_csv(tmp_path / "mixed.csv", columns | {"kind": ["view", "ping"] * 500})
    done = backtest("--data", mixed, "--set", 'input.features.fields=["item"]')
    assert "input.features.where" in done.out and "In doubt. " in done.out
