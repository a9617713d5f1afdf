"""The health that shards journal, and what `occfm status` makes of it. `test_week.py` runs the command."""

import logging
import math
from dataclasses import replace

import numpy as np
import pytest

from occfm_worker.commands.status.printing import status_printer
from occfm_worker.control.diagnosis import ShardFacts, find_problems, verdict
from occfm_worker.control.status import unknown_status
from occfm_worker.engine.records import Watermarks
from occfm_worker.formats.health import Counts, Health, OutcomeSums
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.backlog import Backlog
from occfm_worker.monitoring.figures import accuracy
from occfm_worker.settings.root import Settings
from tests.support.simulation import Simulation

NOW_MS = 10**12
RECENT = OutcomeSums(20_000, 20_000.0, 8000.0, 9000.0, 10_000.0, 4000.0, 4100.0)
HEALTH = Health(
    period_s=300.0,
    counts=Counts(events=20_000, labels=20_000, matched=20_000),
    recent=RECENT,
    lifetime=RECENT._replace(examples=100_000),
    open_events=1000,
    checkpoint_ms=NOW_MS,
    paused=False,
    frozen=False,
    labels_silent=False,
    alarms=[],
    unlearned=[],
)
WORSE = RECENT._replace(model_loss=9500.0)


def shard(state="running", backlogs=(), **changes):
    entry = Entry(1, "build", NOW_MS, {}, Watermarks(), 0, health=HEALTH._replace(**changes))
    return ShardFacts(0, state, "host", entry, list(backlogs), NOW_MS)


def last_health(simulation):
    return Entry.decode(simulation.cluster.read(simulation.names.journal)[-1].value()).health


def test_a_shard_journals_and_logs_its_last_five_minutes(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    simulation = Simulation(tmp_path, monkeypatch, partitions=1)
    simulation.feed(100)
    running = simulation.start()
    simulation.run(running)
    for _ in range(6):
        simulation.clock.seconds += 60
        simulation.run(running, polls=1)
    assert caplog.text.count("events/s") == 6 and "last 5m: 0.0 events/s" in caplog.text

    before = running.status.statistics
    simulation.cluster.append(simulation.names.features, [{"value": b"\xff"}])
    simulation.feed(40, 100)
    simulation.run(running)
    health = last_health(simulation)
    assert health.counts == Counts(events=40, labels=40, matched=40, dead_letters=1)
    assert 300 <= health.period_s < 365 and health.lifetime.examples == 140 and health.checkpoint_ms
    loss = running.status.statistics.loss["model"] - before.loss["model"]
    assert health.recent.model_loss == pytest.approx(loss, rel=1e-5)
    rate = health.lifetime.observed / 140
    entropy = -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)
    assert accuracy(health.lifetime, "classification")["loss"]["constant"] == pytest.approx(entropy, rel=1e-5)


def test_a_pause_is_journaled_at_once(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path, monkeypatch, partitions=1, breaker={"window": 20})
    simulation.change(checkpoint={"interval": "1h"})
    simulation.feed(10)
    running = simulation.start()
    simulation.run(running)
    assert not last_health(simulation).paused
    simulation.cluster.append(simulation.names.features, [{"value": b"\xff"}] * 500)
    simulation.run(running)
    assert last_health(simulation).paused


PROBLEMS = {
    "has no worker": shard("stopped", labels_silent=True),
    "has paused": shard("paused"),
    "is 7 records and 2m behind": shard(backlogs=[Backlog(7, NOW_MS - 120_000, 0)]),
    "has not read 3 records that Kafka has deleted": shard(backlogs=[Backlog(0, None, 3)]),
    "gets events but no labels": shard(labels_silent=True),
    "none has met its event": shard(counts=Counts(events=2000, labels=2000)),
    "has rejected 50 records": shard(counts=Counts(events=2000, dead_letters=50), unlearned=["dead_letter"]),
    "many labels came after": shard(unlearned=["late_label"]),
    "failed to write a checkpoint": shard(counts=Counts(events=1, checkpoint_failures=1)),
    "No event has been scored for 5m": shard(counts=Counts()),
    "worse than those of the linear baseline": shard(recent=WORSE),
    "predicted 3,000 positives, and 4,100 came": shard(recent=RECENT._replace(predicted=3000.0)),
}


@pytest.mark.parametrize("text", PROBLEMS)
def test_each_problem_is_named_alone(text):
    [problem] = find_problems([PROBLEMS[text]], Settings())
    assert text in problem


VERDICTS = {
    "is 20.0% below a constant's": shard(backlogs=[Backlog(900, NOW_MS - 500, 0)]),
    "learns nothing until": shard(frozen=True),
    "waiting for outcomes": shard(recent=OutcomeSums(), counts=Counts(), period_s=20.0),
    "no better than a constant": shard(recent=WORSE._replace(model_loss=14_000.0), open_events=90_000),
    "an older release": shard()._replace(entry=replace(shard().entry, health=None)),
}


@pytest.mark.parametrize("text", VERDICTS)
def test_what_needs_no_attention_is_still_told(text):
    assert not find_problems([VERDICTS[text]], Settings())
    assert text in verdict([VERDICTS[text]], [], Settings())


def test_regression_has_root_mean_squares_and_no_figure_that_json_lacks():
    figures = accuracy(OutcomeSums(4, 4.0, 16.0, np.inf, 36.0, -1.0, -2.0), "regression")
    assert figures["loss"] == {"model": 2.0, "linear": None, "constant": 3.0}
    assert (figures["observed"], figures["calibration"]) == (-0.5, None)


def test_an_outage_is_shown_as_a_problem_and_its_text_stays_text(capsys):
    with status_printer(watch=True, as_json=False) as show:
        show(unknown_status(Settings(), BrokerUnavailable("[red]\x1b[2J")))
    printed = capsys.readouterr().out
    assert r"cannot be reached: [red]\x1b[2J" in printed and "needs attention" in printed
