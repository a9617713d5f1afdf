"""The committed dashboard's queries, on a real Prometheus that scrapes a real worker."""

import json
import math
import re
from typing import NamedTuple

import numpy as np
import pytest

from deploy.generate import ROOT, TABLES
from occfm import Scorer
from occfm_worker.settings.root import load_settings
from tests.support.deployment import Deployment, RunningWorker, now_ms
from tests.support.messages import event, label
from tests.support.prometheus import Prometheus, prometheus, run_tool
from tests.support.serving import serving
from tests.support.waiting import free_port

DASHBOARD = json.loads((ROOT / "deploy/grafana/occfm.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
ROUNDS = 8
EVENTS_A_ROUND = 1000
SETTINGS = {"checkpoint.interval": "1s", "metrics.segments": ["user"], "challengers.blind.ignore": ["item"]}
SETTINGS |= {"publish.interval": "500ms", "input.features.group": "categorical.user"}
EVENTS = ROUNDS * EVENTS_A_ROUND


class Watched(NamedTuple):
    deployment: Deployment
    worker: RunningWorker
    prometheus: Prometheus

    def query(self, expression):
        variables = {"application": self.deployment.application, "shard": ".*", "window": "1h"}
        variables |= {"__rate_interval": "1h", "__interval": "1s"}
        return self.prometheus.query(re.sub(r"\$(\w+)", lambda name: variables[name[1]], expression))

    def panel(self, title, by):
        (target,) = PANELS[title]["targets"]
        return {labels[by]: value for labels, value in self.query(target["expr"])}


def stream(deployment, worker, server):
    """Events and labels take turns, so that the worker sees them in the order that a backtest does."""
    random = np.random.default_rng(7)
    time_ms = now_ms() - 4000 * ROUNDS
    for first in range(0, EVENTS, EVENTS_A_ROUND):
        ids = range(first, first + EVENTS_A_ROUND)
        users, items = random.integers(12, size=(2, EVENTS_A_ROUND))
        clicks = random.random(EVENTS_A_ROUND) < np.where((users + items) % 2, 0.8, 0.1)
        rows = [{"user": str(user), "item": str(item)} for user, item in zip(users, items, strict=True)]
        time_ms += 2000
        deployment.send(events=[event(n, time_ms, categorical=row) for n, row in zip(ids, rows, strict=True)])
        worker.wait_for_metric("occfm_predictions_total", ids.stop)
        # A segment's series begin with its first event, and a rate counts only from their first scrape.
        worker.wait_for(lambda: server.value('count(occfm_segment_weight_total{value="0"})'), "a segment")
        time_ms += 2000
        deployment.send(labels=[label(n, time_ms, float(y)) for n, y in zip(ids, clicks, strict=True)])
        worker.wait_for_metric("occfm_examples_total", ids.stop)
    deployment.send(events=[{"value": b"\xff"}])
    worker.wait_for_metric("occfm_dead_letters_total", 1)


def scraping(folder, *ports):
    job = {"job_name": "occfm", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]}
    return prometheus(folder, {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})


@pytest.fixture(scope="module")
def watched(bootstrap, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with Deployment(bootstrap, folder, SETTINGS).create_topics() as deployment:
        worker = deployment.start()
        settings = load_settings(deployment.config)
        scorer = Scorer.follow(settings.checkpoint.store, settings.application, timeout=300)
        client = deployment.enter_context(serving(settings, deployment.enter_context(scorer)._source))
        with scraping(folder, worker.port, client.port) as server:
            first = "sum(occfm_predictions_total) + sum(occfm_serve_requests_total)"
            worker.wait_for(lambda: server.value(first) == 0, "a scrape before any event")
            stream(deployment, worker, server)
            client.predict([{"categorical": {"user": "1", "item": "new"}}])
            done = "sum(occfm_dead_letters_total) * sum(occfm_checkpoints_total) * count(occfm_regret)"
            done += " * sum(occfm_serve_requests_total)"
            worker.wait_for(lambda: server.value(done), "a scrape of the end, with a checkpoint")
            yield Watched(deployment, worker, server)


def assert_finite(result):
    assert result, "no series, which is also what a misspelt name gives"
    assert all(math.isfinite(value) for _, value in result), result


@pytest.mark.parametrize("title", sorted(PANELS.keys() - {"Learned delay"}))
def test_every_query_gives_finite_series_that_its_legend_tells_apart(watched, title):
    for target in PANELS[title]["targets"]:
        result = watched.query(target["expr"])
        assert_finite(result)
        named = re.findall(r"{{(\w+)}}", target["legendFormat"])
        assert len({tuple(labels[name] for name in named) for labels, _ in result}) == len(result)


def test_the_loss_panel_equals_the_backtest(watched):
    done = watched.deployment.occfm("backtest", "--json")
    assert done.returncode == 0, done.stderr
    backtest = json.loads(done.stdout)
    assert backtest["examples"] == EVENTS
    loss = watched.panel("Loss", "predictor")
    assert loss["model"] == pytest.approx(backtest["log_loss"], rel=1e-9)
    assert loss["model"] < loss["linear"]
    assert loss["blind"] == pytest.approx(backtest["candidates"]["blind"]["log_loss"], rel=1e-9)
    # A backtest's segments leave out the first round, whose predictions were all one half.
    judged = {row["value"]: row for row in backtest["segments"]["user"]}
    weights = watched.query('sum by (value) (occfm_segment_weight_total{segment="user"})')
    weights = {labels["value"]: weight for labels, weight in weights}
    shown = watched.panel("Loss by segment", "value")
    assert len(shown) == 10
    for user, user_loss in shown.items():
        judged_share = judged[user]["weight"] / weights[user]
        expected = judged_share * judged[user]["loss"] + (1 - judged_share) * math.log(2)
        assert user_loss == pytest.approx(expected, rel=0.02)

    def regret_is_the_same():
        expected = {name: backtest["regret"][name] / EVENTS for name in ("constant", "linear", "hindsight")}
        return watched.panel("Regret for each example", "comparator") == pytest.approx(expected, rel=1e-6)

    watched.worker.wait_for(regret_is_the_same, "the worker to refresh its regret", timeout=60, every=0.5)


def test_the_learned_delay_is_shown_and_recovered(deployment):
    deployment.configure({"labels": {"mode": "implicit", "window": "1d", "learn": "early", "idle": "1d"}})
    random = np.random.default_rng(0)
    end_ms = now_ms()
    port = free_port()
    times = end_ms - 10_000 * np.arange(3000, 0, -1)
    due = np.where(random.random(3000) < 0.5, times + random.exponential(1_000_000, 3000), np.inf)
    deployment.create_topics().send(
        [event(n, int(time_ms), categorical={"user": str(n % 3)}) for n, time_ms in enumerate(times)],
        [label(n, int(due[n]), 1.0) for n in np.argsort(due) if due[n] < end_ms],
    )
    first = deployment.start_here("step.max_records=500")
    first.wait_for_total("labels", np.sum(due < end_ms))
    first.wait_for_total("events", 3000)
    shard = first.status.shards[0]
    first.stop()
    learned = shard.statistics.learned_delay_s
    assert learned[0.5] == pytest.approx(1000 * math.log(2), rel=0.15)
    second = deployment.start_here("metrics.enabled=true", f"metrics.port={port}")
    with scraping(deployment.folder, port) as server:
        shown = second.wait_for(
            lambda: Watched(deployment, second, server).panel("Learned delay", "share"), "a scrape"
        )
    assert shown == {f"{fraction:g}": age_s for fraction, age_s in learned.items()}


def test_the_first_figure_says_running(watched):
    assert watched.query(PANELS["Shards running"]["targets"][0]["expr"]) == [({}, 1)]


def test_the_served_model_knows_one_of_the_two_features_it_was_asked_about(watched):
    assert watched.query(PANELS["Unknown features"]["targets"][0]["expr"]) == [({}, pytest.approx(0.5))]


def test_the_variables_find_the_application_and_its_shards(watched):
    found = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, name = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            found[variable["name"]] = [labels[name] for labels, _ in watched.query(selector)]
    assert found == {"application": [watched.deployment.application], "shard": ["0"]}


def test_the_queries_in_the_manual_work(watched):
    section = (
        (ROOT / "docs/reference/monitoring.md")
        .read_text()
        .partition("## Queries")[2]
        .partition("## Metrics")[0]
    )
    queries = re.findall(r"\| `(.*)` \|$", section, re.MULTILINE)
    assert len(queries) > 5
    for query in queries:
        assert_finite(watched.query(query))


def test_the_real_endpoint_has_the_whole_catalogue_and_passes_the_linter(watched):
    run_tool("promtool", "check", "metrics", input=watched.worker.get("/metrics")[1])
    stored = set(watched.prometheus.api("label/__name__/values"))
    for metric in (metric for table in TABLES.values() for metric in table):
        is_there = metric.name + ("_bucket" if metric.kind == "histogram" else "") in stored
        assert is_there != (metric.name == "occfm_learned_delay_seconds"), metric.name


def test_panels_are_described_and_do_not_overlap():
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS.values())
    boxes = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
    assert len(cells) == len(set(cells)) == 24 * (1 + max(y for _, y in cells))
