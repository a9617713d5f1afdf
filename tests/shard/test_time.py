"""Nothing closes a window early: no wrong clock, open transaction or new partition."""

import random
import time

import pytest
from confluent_kafka import Producer

from tests.support import messages
from tests.support.backtests import backtest
from tests.support.checkup import lines_at, run_check
from tests.support.deployment import now_ms
from tests.support.fake_kafka import Transaction
from tests.support.streams import EPOCH_MS
from tests.support.topics import add_partitions, unique_name

AHEAD_MS = 240_000
IMPLICIT = {"model.solver": "linear", "labels.mode": "implicit", "labels.window": "1m"}

# Which events and which labels are stamped ahead.
CLOCKS = {
    "one label": (lambda n: False, lambda n: n == 1500),
    "one event": (lambda n: n == 1500, lambda n: False),
    "the first records": (lambda n: n == 0, lambda n: n == 0),
    "a third of the labels": (lambda n: False, lambda n: n % 3 == 0),
    "half of both, in bursts": (lambda n: n > 500 and n // 50 % 2, lambda n: n > 500 and n // 50 % 2),
}


def impressions(count, start_ms, clocks=(lambda n: False,) * 2, step_ms=100, most_delay_ms=40_000):
    """Every fourth is clicked, up to 40 s later. Each record comes with the time at which it is sent."""
    draw = random.Random(0)
    events = []
    labels = []
    for n in range(count):
        time_ms = start_ms + n * step_ms
        events.append(
            (time_ms, messages.event(n, time_ms + AHEAD_MS * clocks[0](n), categorical={"u": str(n % 8)}))
        )
        if n % 4 == 0:
            time_ms += draw.randint(0, most_delay_ms)
            labels.append((time_ms, messages.label(n, time_ms + AHEAD_MS * clocks[1](n), 1.0)))
    return events, sorted(labels, key=lambda pair: pair[0])


def records(timed):
    return [record for _, record in timed]


def assert_nothing_lost(join, closed_at_least):
    assert {name for name, count in join.items() if count} <= {"matched", "negative", "early_label"}
    closed = join["matched"] + join["negative"]
    assert closed >= closed_at_least
    assert join["matched"] == pytest.approx(closed / 4, abs=1)


@pytest.mark.parametrize("clocks", CLOCKS)
def test_a_wrong_clock_in_a_backlog_and_in_its_backtest(deployment, clocks, caplog, tmp_path):
    start_ms = now_ms() - 3_600_000
    events, labels = impressions(3000, start_ms, CLOCKS[clocks])
    deployment.configure(IMPLICIT).create_topics().send(records(events), records(labels))
    result = backtest("--config", deployment.config, "--json", "--export", tmp_path / "export").result
    assert_nothing_lost(result["join"], 2400)
    assert "stamped ahead" in result["warnings"][0]
    assert backtest("--data", tmp_path / "export", "--json").result["join"] == result["join"]

    worker = deployment.start_here()
    worker.wait_for(lambda: worker.total("labels") == 750 and worker.total("events") == 3000, "every record")
    assert_nothing_lost(worker.status.shards[0].statistics.join, 2000)
    worker.wait_for(lambda: "stamped ahead" in caplog.text, "the warning")
    stamped = {
        each["key"].decode(): messages.decode("event", each["value"])["event_time"]
        for each in records(events)
    }
    assert {each["event_id"]: each["event_time"] for each in deployment.predictions(3000)} == stamped


def stream(simulation, shard, events, labels, start_ms, speed):
    """Sends each record when its time comes."""
    due = [(ms, simulation.names.features, each) for ms, each in events]
    due = sorted(due + [(ms, simulation.names.labels, each) for ms, each in labels], key=lambda row: row[0])
    began_s = simulation.clock.seconds
    for time_ms, topic, record in due:
        while time_ms > start_ms + 1000 * speed * (simulation.clock.seconds - began_s):
            simulation.clock.seconds += 0.95 / speed
            simulation.run(shard, polls=1)
        simulation.cluster.append(topic, [record])
    simulation.run(shard, polls=20)


@pytest.mark.parametrize(
    ("clocks", "speed"),
    [("half of both, in bursts", 1), ("all labels", 1), ("one label", 20), ("one event", 20)],
)
def test_a_wrong_clock_in_a_live_stream(simulate, clocks, speed):
    """At a speed of 20 it is an old stream, of which the worker's own clock can say nothing."""
    labels = {"mode": "implicit", "window": "1m"}
    simulation = simulate(
        partitions=1, model={"solver": "linear"}, labels=labels, checkpoint={"interval": "1m"}
    )
    start_ms = simulation.clock.now_ms() if speed == 1 else EPOCH_MS
    wrong = CLOCKS.get(clocks, (lambda n: False, lambda n: True))
    stream(simulation, shard := simulation.start(), *impressions(2400, start_ms, wrong), start_ms, speed)
    assert_nothing_lost(shard.status.statistics.join, 1700)
    assert shard.status.retimed.total() > 0
    simulation.assert_equals_a_clean_rerun(shard)


def test_pauses_stragglers_and_a_clock_that_is_behind_are_left_alone(simulate):
    simulation = simulate(partitions=1, model={"solver": "linear"})
    draw = random.Random(0)
    time_ms = EPOCH_MS - 10**9
    for n in range(1500):
        time_ms += draw.choice([1, 10, 10, 100_000] if n % 100 < 20 else [10])
        behind_ms = AHEAD_MS * (n % 100 > 50 and n % 2) + 10**7 * (n % 37 == 36)
        simulation.cluster.append(simulation.names.features, [messages.event(n, time_ms - behind_ms)])
    simulation.run(shard := simulation.start(), polls=150)
    assert (shard.status.predictions, shard.status.retimed.total()) == (1500, 0)


def test_a_last_label_far_ahead_closes_no_window_of_a_backtest(deployment):
    start_ms = now_ms() - 3_600_000
    events, labels = impressions(400, start_ms, most_delay_ms=0)
    stray = messages.label("stray", start_ms + AHEAD_MS, 1.0)
    deployment.configure(IMPLICIT | {"labels.window": "30s"}).create_topics().send(
        records(events), [*records(labels), stray]
    )
    assert backtest("--config", deployment.config, "--json").result["open_events"] == 301


def test_windows_wait_for_an_open_transaction_on_one_partition(deployment):
    deployment.configure({"model.solver": "linear", "labels.window": "300ms"}).create_topics(
        input_partitions=2
    )
    upstream = Producer({"bootstrap.servers": deployment.bootstrap, "transactional.id": unique_name()})
    upstream.init_transactions(60)
    upstream.begin_transaction()
    worker = deployment.start_here()
    events, labels = messages.clicks(3000, now_ms() - 3000)
    for event in events[::2]:
        upstream.produce(deployment.topics.features, **event, partition=0)
    upstream.flush(60)
    deployment.send([event | {"partition": 1} for event in events[1::2]], labels)
    worker.wait_for_total("labels", 3000)
    time.sleep(1.5)  # Long enough for a step that does nothing but close windows.
    assert worker.total("learned") == 1500
    upstream.commit_transaction(60)
    worker.wait_for_total("events", 3000)
    assert (worker.total("learned"), worker.total("unmatched_label")) == (3000, 0)


def test_windows_go_on_waiting_through_a_change_of_leader(simulate, monkeypatch):
    simulation = simulate(labels={"window": "50ms"})
    upstream = Transaction()
    events, labels = messages.clicks(400, EPOCH_MS)
    simulation.cluster.append(simulation.names.features, events[::2], upstream)
    simulation.cluster.append(simulation.names.features, [each | {"partition": 1} for each in events[1::2]])
    simulation.cluster.append(
        simulation.names.labels, [each | {"partition": n // 2 % 2} for n, each in enumerate(labels)]
    )
    simulation.run(shard := simulation.start(), polls=30)
    with monkeypatch.context() as patch:  # librdkafka keeps the watermarks of a refused fetch too.
        patch.setattr(
            "tests.support.fake_kafka.FakeConsumer.get_watermark_offsets", lambda *_, **__: (-1, -1)
        )
        simulation.run(shard, polls=40)
    upstream.state = "committed"
    simulation.run(shard, polls=30)
    assert (shard.status.statistics.learned, shard.status.statistics.join["unmatched_label"]) == (400, 0)


def test_past_the_limit_windows_close_and_the_loss_is_reported(simulate, caplog):
    simulation = simulate(labels={"window": "50ms"}, merge={"max_open_transaction": "10s"})
    events, labels = messages.clicks(400, EPOCH_MS)
    simulation.cluster.append(simulation.names.features, events[::2], Transaction())
    simulation.cluster.append(simulation.names.features, [each | {"partition": 1} for each in events[1::2]])
    simulation.cluster.append(
        simulation.names.labels, [each | {"partition": n // 2 % 2} for n, each in enumerate(labels)]
    )
    simulation.run(shard := simulation.start(), polls=190)
    assert not shard.status.unlearned_s
    simulation.run(shard, polls=60)
    assert list(shard.status.unlearned_s) == ["unmatched_label"]
    assert "merge.max_open_transaction" in caplog.text and "labels found no event" in caplog.text


def test_partitions_that_are_added_to_one_topic_first(deployment, caplog):
    deployment.configure({"shards": 2, "model.solver": "linear"}).create_topics()
    worker = deployment.start_here()
    topics = deployment.topics
    events, labels = messages.clicks(900, now_ms() - 60_000)
    for third, grown in enumerate((None, topics.features, topics.labels)):
        if grown:
            add_partitions(deployment.bootstrap, grown, 4)
        deployment.send(events[300 * third : 300 * (third + 1)], labels[300 * third : 300 * (third + 1)])
        worker.wait_for(lambda: worker.total("learned") == 300 * (third + 1), "every label")  # noqa: B023
        assert worker.status.inputs_misaligned == (grown == topics.features)
    assert "not partitioned alike" in caplog.text


def test_rare_positives_are_no_silence(deployment):
    """A click about every 20 minutes, with the default `labels.idle` of five, and a window of a week."""
    draw = random.Random(0)
    start_ms = now_ms() - 11 * 86_400_000
    events = [messages.event(n, start_ms + 30_000 * n, categorical={"u": "a"}) for n in range(10 * 2880)]
    clicked = [n for n in range(len(events)) if draw.random() < 1 / 40]
    labels = [messages.label(n, start_ms + 30_000 * n + 1000, 1.0) for n in clicked]
    deployment.configure(IMPLICIT | {"labels.window": "7d"}).create_topics().send(events, labels)
    assert any("is a silence" in line for line in lines_at("ok", run_check(deployment)))
    join = backtest("--config", deployment.config, "--json").result["join"]
    # Only the first gaps, before the rate is known, can pass for silences.
    assert join["silenced"] <= clicked[2] and join["matched"] + join["negative"] > 8000
