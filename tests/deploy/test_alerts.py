"""Each story runs through `promtool test rules`, and ends with exactly the alerts named firing."""

import json
import re

import pytest
import yaml

from deploy.generate import ROOT
from tests.deploy.fleet import Fleet
from tests.support.prometheus import run_tool

RULES_FILE = ROOT / "deploy/prometheus/alerts.yml"
RULES = [rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]]
IDLE = {"events": 0, "labels": 0, "examples": 0, "checkpoints": False}


def lose(fleet, *names):
    fleet.run(5).unreachable.update(names)
    return fleet


def scale_to_zero(fleet):
    fleet.run(5).workers.clear()
    return fleet


def drop_shard(fleet):
    fleet.run(5).workers["a"].shards.clear()
    return fleet


def lose_broker(fleet):
    fleet.workers["b"].broker_down = True
    return fleet


def stall(fleet):
    fleet.stuck_since = fleet.minute
    return fleet


def starve(fleet):
    fleet.stalled = True
    return fleet


def misalign(fleet):
    fleet.workers["b"].inputs_misaligned = True
    return fleet


def crash(fleet, times):
    for _ in range(times):
        fleet.run(3).start("a")
        fleet.recover("a")
    return fleet


def lag(seconds):
    return {"lag_s": {"features": 0.0, "labels": seconds}}


# For each alert: a story in which it fires, then those that come close and leave everything quiet.
STORIES = {
    "OccfmNoWorkers": (lambda f: scale_to_zero(f).run(4), lambda f: scale_to_zero(f).run(2)),
    "OccfmWorkerDown": (
        lambda f: lose(f.recover("b"), "a").run(7),
        lambda f: lose(f.recover("b"), "a").run(4),
    ),
    "OccfmShardUnassigned": (
        lambda f: drop_shard(f).run(4),
        lambda f: drop_shard(f).run(2).recover("b").run(2),
    ),
    "OccfmBreakerTripped": (
        lambda f: f.run(5).set(phase="paused").run(3),
        lambda f: f.run(5).set(phase="paused").run(3).recover("a").run(1),
    ),
    "OccfmNoProgress": (lambda f: starve(f).run(4), lambda f: starve(f).run(2)),
    "OccfmOutage": (lambda f: f.set(outages={"store"}).run(4), lambda f: lose_broker(f).run(2)),
    "OccfmWorkerStalled": (lambda f: stall(f).run(6), lambda f: stall(f).run(2)),
    "OccfmRecoverySlow": (
        lambda f: f.run(5).recover("a", finish=False).run(6).recover("b", finish=False).run(6),
        lambda f: f.run(5).recover("b", finish=False).run(9),
    ),
    "OccfmShardFlapping": (lambda f: crash(f, 8).run(2), lambda f: crash(f, 4).run(2)),
    "OccfmLagging": (
        lambda f: f.set(**lag(90)).run(12),
        lambda f: f.set(**lag(50)).run(12),
        lambda f: f.set(**lag(900)).run(8),
    ),
    "OccfmNoPredictions": (lambda f: f.run(5).run(25, **IDLE), lambda f: f.run(5).run(12, **IDLE)),
    "OccfmDeadLetters": (lambda f: f.run(15, dead_letters=150), lambda f: f.run(15, dead_letters=100)),
    "OccfmLabelsSilent": (
        lambda f: f.run(5).run(8, labels=0, labels_silent=True),
        lambda f: f.run(25, labels=0),  # Inline mode has examples, and no label records.
        lambda f: f.run(25, examples=0),  # Implicit mode, before the first window has closed.
        lambda f: f.run(25, labels=0, examples=0, silence_limit_s=7200),  # Rare positives.
    ),
    "OccfmUnlearned": (
        lambda f: f.run(5).set(unlearned_s={"late_event": 300}).run(1),
        lambda f: f.run(5).set(unlearned_s={"late_event": 300}).run(17),
    ),
    "OccfmWrongClock": (lambda f: f.run(5, retimed=50), lambda f: f.run(15, retimed=5)),
    "OccfmInputsMisaligned": (lambda f: misalign(f).run(3), lambda f: misalign(f.run(2)).run(1)),
    "OccfmLabelsUnmatched": (
        lambda f: f.run(20, join={"unmatched_label": 400, "late_label": 400}),
        lambda f: f.run(20, join={"unmatched_label": 400, "early_label": 3000}),
    ),
    "OccfmShedding": (
        lambda f: f.run(15, join={"shed_event": 1}),
        lambda f: f.run(5).run(2, join={"shed_event": 5000}).run(8),
    ),
    "OccfmWorseThanLinear": (
        lambda f: f.run(35, loss=0.52),
        lambda f: f.run(35, loss=0.505),
        lambda f: f.run(35, loss=0.9, examples=10),
    ),
    "OccfmWorseThanConstant": (
        lambda f: f.run(35, constant_regret=0.01),
        lambda f: f.run(35, constant_regret=0.01, examples=10),
    ),
    "OccfmMiscalibrated": (
        lambda f: f.run(35, predicted=0.33),
        lambda f: f.run(35, predicted=0.29),
        lambda f: f.run(35, predicted=0.0004, observed=0.0001),
        lambda _: Fleet("regression").run(35, predicted=0.33),
    ),
    "OccfmRangeMiscalibrated": (
        lambda f: f.run(35, lowest_range=(50_000, 150, 250)),
        lambda f: f.run(35, lowest_range=(50_000, 250, 350)),
        lambda f: f.run(35, lowest_range=(50_000, 20, 60)),
    ),
    "OccfmSegmentMiscalibrated": (
        lambda f: f.run(40, segment=(1000, 300, 72, 100)),
        lambda f: f.run(40, segment=(1000, 300, 85, 100)),
        lambda f: f.run(40, segment=(10, 3, 0.5, 1)),
    ),
    "OccfmGuardTripped": (
        lambda f: f.run(2, guard_tripped=True),
        lambda f: f.run(2, guard_tripped=True).run(2),
    ),
    "OccfmModelFrozen": (lambda f: f.run(365, frozen=True), lambda f: f.run(30, frozen=True)),
    "OccfmCheckpointStale": (
        lambda f: f.run(6).run(25, checkpoints=False),
        lambda f: f.run(6).run(15, checkpoints=False),
        lambda f: f.run(6).run(16, checkpoints=False).recover("b").run(10, checkpoints=False),
    ),
    "OccfmStoreNotPruned": (
        lambda f: f.run(5, prune_failures=1),
        lambda f: f.run(1, prune_failures=1).run(9),
    ),
    "OccfmCheckpointCorrupt": (
        lambda f: f.run(5).recover("b").set(corrupt_checkpoints=1).run(2),
        lambda f: f.set(corrupt_checkpoints=1).run(62),
    ),
    "OccfmReplayMismatch": (
        lambda f: f.run(5).recover("b").set(digest_mismatches=3).run(2),
        lambda f: f.set(digest_mismatches=3).run(62),
    ),
    "OccfmServedModelStale": (
        lambda f: f.serve(70).run(5),
        lambda f: f.serve(70).run(3),
        lambda f: f.serve(200, interval_s=60).run(5),
        lambda f: f.serve(10**6, interval_s=None).run(5),
    ),
}

# Other ways into an alert.
FIRING = [
    *((alert, stories[0]) for alert, stories in STORIES.items()),
    ("OccfmOutage", lambda f: lose_broker(f).run(4)),
    ("OccfmOutage", lambda f: starve(f).set(outages={"registry"}).run(4)),
    ("OccfmUnlearned", lambda f: f.set(unlearned_s={"gap": 1}).run(1)),
    ("OccfmLabelsSilent", lambda f: f.run(5).run(23, labels=0, examples=0)),
    ("OccfmMiscalibrated", lambda f: f.run(35, predicted=0.19)),
    ("OccfmMiscalibrated", lambda f: f.run(35, observed=0)),
    ("OccfmRangeMiscalibrated", lambda f: f.run(35, lowest_range=(50_000, 250, 0))),
    ("OccfmCheckpointStale", lambda f: f.run(25, checkpoints=False)),
    ("OccfmServedModelStale", lambda f: f.serve(None, interval_s=None).run(5)),
]
QUIET = [(alert, story) for alert, stories in STORIES.items() for story in stories[1:]]


def expect(folder, fleet, expression, samples):
    """`samples` maps labels to the value that the expression must have in the fleet's last minute."""
    check = {
        "expr": expression,
        "eval_time": f"{fleet.minute - 1}m",
        "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
    }
    case = {"interval": "1m", "input_series": fleet.input_series(), "promql_expr_test": [check]}
    (folder / "case.yml").write_text(json.dumps({"rule_files": [str(RULES_FILE)], "tests": [case]}))
    run_tool("promtool", "test", "rules", folder / "case.yml")


def expect_firing(folder, fleet, *alerts):
    samples = {f'{{alertname="{alert}"}}': 1 for alert in alerts}
    expect(folder, fleet, 'count by (alertname) (ALERTS{alertstate="firing"})', samples)


@pytest.mark.parametrize(("alert", "story"), FIRING, ids=[alert for alert, _ in FIRING])
def test_fires_alone(tmp_path, alert, story):
    expect_firing(tmp_path, story(Fleet()), alert)


@pytest.mark.parametrize(("alert", "story"), QUIET, ids=[alert for alert, _ in QUIET])
def test_stays_quiet(tmp_path, alert, story):
    expect_firing(tmp_path, story(Fleet()))


def test_a_shard_that_moves_away_and_back_is_never_counted_twice(tmp_path):
    fleet = Fleet().run(10).recover("b").run(10).recover("a").run(10)
    # 6,000 a minute, less the one minute before each of the two moves, which no scrape saw.
    committed = "sum(increase(occfm_examples_total[29m30s]))"
    expect(tmp_path, fleet, f"{26 * 6000} <= bool {committed} and {committed} <= {30 * 6000}", {"{}": 1})
    expect_firing(tmp_path, fleet)


def test_a_shard_that_rewinds_shows_no_spike(tmp_path):
    fleet = Fleet()
    checkpoint = fleet.run(5).history
    fleet.run(5).history = checkpoint
    fleet.recover("a").run(5)
    expect(tmp_path, fleet, "round(max_over_time(sum(rate(occfm_examples_total[3m]))[12m:1m]))", {"{}": 100})


def test_every_alert_has_stories_and_a_runbook_entry():
    alerts = [rule["alert"] for rule in RULES]
    assert list(STORIES) == alerts
    assert re.findall(r"^### (\w+)$", (ROOT / "docs/guides/runbook.md").read_text(), re.MULTILINE) == alerts
    for rule in RULES:
        assert rule["annotations"]["runbook"] == f"docs/guides/runbook.md#{rule['alert'].lower()}"


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules found" in run_tool("promtool", "check", "rules", "--lint-fatal", RULES_FILE)
