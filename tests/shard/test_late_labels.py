"""What a live shard makes of labels that are slow, stalled or corrected, through restarts."""

import logging
import random

import pytest

from occfm_worker.formats.journal import Entry
from occfm_worker.intake import label_history
from tests.support import activity, messages
from tests.support.clicks import HOUR, MINUTE, SECOND
from tests.support.streams import EPOCH_MS

LINEAR = {"model": {"solver": "linear"}, "step": {"max_records": 500, "max_bytes": 100_000}}


def send(simulation, events, labels):
    """Each is (id, time) or (id, time, value), and goes to the partition of its id."""
    for topic, make, records in (
        (simulation.names.features, messages.event, events),
        (simulation.names.labels, messages.label, sorted(labels, key=lambda record: record[1])),
    ):
        placed = [make(*record) | {"partition": record[0] % simulation.partitions} for record in records]
        simulation.cluster.append(topic, placed)


def slow_clicks(count, most_delay_ms):
    """An event every 10 s up to the present, and the labels that have come for every third."""
    draw = random.Random(0)
    events = [(n, EPOCH_MS - 10 * SECOND * (count - n)) for n in range(count)]
    labels = [(n, time_ms + draw.randint(0, most_delay_ms), 1.0) for n, time_ms in events[::3]]
    return events, [label for label in labels if label[1] < EPOCH_MS]


@pytest.mark.parametrize("start", ["earliest", "latest"])
def test_every_shard_begins_with_the_window_that_the_history_calls_for(simulate, start, monkeypatch, caplog):
    monkeypatch.setattr(label_history, "_EVENTS_IN_A_STRETCH", 200)
    caplog.set_level(logging.INFO)
    simulation = simulate(shards=2, start=start, labels={"mode": "implicit"}, **LINEAR)
    send(simulation, *slow_clicks(1500, HOUR))
    shards = {}
    simulation.crash_at_random(0)
    simulation.survive(shards, 15)
    simulation.calm()
    simulation.survive(shards, 120 if start == "earliest" else 15)
    assert "labels.window follows the labels' delays" in caplog.text
    for shard in shards.values():
        assert 3600 < shard.status.statistics.window_s < 7200
        join = shard.status.statistics.join
        assert join["unmatched_label"] == join["late_label"] == 0
        assert start == "latest" or join["matched"] > 100
        simulation.assert_equals_a_clean_rerun(shard)


def test_a_window_that_is_no_longer_set_follows_the_history_from_a_journaled_step(simulate):
    """An application of format 2 is in this case, since its journal has the default as if it were set."""
    simulation = simulate(labels={"window": "10m"}, **LINEAR)
    send(simulation, *slow_clicks(1000, HOUR))
    simulation.run(simulation.start(), polls=10)
    simulation.change(labels={"window": "auto"})
    simulation.run(shard := simulation.start(), polls=3)
    windows_ms = [
        Entry.decode(each.value()).window_ms for each in simulation.cluster.read(simulation.names.journal)
    ]
    assert windows_ms[0] == 10 * MINUTE and windows_ms[-1] > HOUR
    simulation.assert_equals_a_clean_rerun(shard)


def test_corrections_in_the_history_are_learned_from_the_first_event_on(simulate):
    simulation = simulate(labels={"window": "1s", "idle": "1s"}, **LINEAR)
    events = [(n, EPOCH_MS + n) for n in range(600)]
    clicks = [(n, time_ms + 500, 1.0) for n, time_ms in events[::3]]
    send(simulation, events, [(*event, 0.0) for event in events] + clicks)
    simulation.run(shard := simulation.start(), polls=120)
    statistics = shard.status.statistics
    assert (statistics.examples, statistics.label_sum, statistics.join["duplicate_label"]) == (600, 200, 0)
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_stalled_partition_of_a_topic_with_both_events_and_labels_loses_nothing(simulate, tmp_path, caplog):
    simulation = simulate(
        input=activity.input_settings(tmp_path),
        topics={"features": "web", "labels": "web"},
        labels={"mode": "implicit", "window": "2s", "idle": "1s"},
        **LINEAR,
    )
    shard = simulation.start()
    held = []
    for request in range(600):
        records = activity.session(request, simulation.clock.now_ms(), simulation.partitions)
        if 200 <= request < 500 and records[0]["partition"] == 1:
            held += records
        else:
            simulation.cluster.append("web", held + records if request == 500 else records)
        if request % 2:
            simulation.run(shard, polls=1)
    simulation.run(shard, polls=200)
    events, labels = activity.counts(range(600))
    join = shard.status.statistics.join
    assert (join["matched"], join["negative"]) == (labels, events - labels)
    assert "topic web, partition 1, has no new labels" in caplog.text
    simulation.assert_equals_a_clean_rerun(shard)


@pytest.mark.parametrize("first", ["labels", "events", "partition 0"])
def test_both_topics_stall_for_longer_than_the_window_and_resume_one_by_one(simulate, first):
    simulation = simulate(labels={"mode": "implicit", "window": "4s", "idle": "3s"}, **LINEAR)
    shard = simulation.start()
    start_ms = simulation.clock.now_ms()
    events = [(n, start_ms + 25 * n) for n in range(600)]
    labels = [(n, time_ms + 500, 1.0) for n, time_ms in events[::3]]
    is_first = {
        "labels": lambda record: len(record) == 3,
        "events": lambda record: len(record) == 2,
        "partition 0": lambda record: record[0] % simulation.partitions == 0,
    }[first]

    def sent_at_s(record):
        if record[1] < start_ms + 4000:
            return 4
        if record[1] > start_ms + 13_000:
            return 16
        return 13 if is_first(record) else 14.5

    for at_s in (4, 11, 13, 14.5, 16, 60):
        simulation.clock.seconds += at_s - (simulation.clock.now_ms() - start_ms) / 1000
        send(simulation, *([each for each in kind if sent_at_s(each) == at_s] for kind in (events, labels)))
        simulation.run(shard, polls=25)
    join = shard.status.statistics.join
    assert (join["matched"], join["negative"]) == (200, 400)


def test_a_history_of_long_lists_is_decoded_in_parts(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr("occfm_worker.codecs.avro.compiled.reader._MOST_OUTPUT_BYTES", 1)
    topics = {"features": "web", "labels": "web"}
    simulation = simulate(
        input=activity.input_settings(tmp_path), topics=topics, labels={"mode": "implicit"}, **LINEAR
    )
    for kind, age_ms, ads in (("list", 2 * HOUR, range(100)), ("click", HOUR, [0])):
        records = [activity.activity(kind, request, EPOCH_MS - age_ms, ads) for request in range(20)]
        simulation.cluster.append("web", records)
    simulation.run(shard := simulation.start(), polls=3)
    assert shard.status.statistics.window_s == 1.5 * 3600
