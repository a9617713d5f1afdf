"""Lists of topics, one topic in both roles, and messages that give no record or many."""

from collections import defaultdict

import pytest

from occfm_worker.checks.records import decode_now, newest_records
from occfm_worker.codecs.avro.compiled.reader import CompiledReader
from occfm_worker.codecs.batches import AnyFormatReader
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.topic_decoder import TopicDecoder
from occfm_worker.control.dead_letters import count_letters
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.kafka.sampler import TopicSampler
from tests.support import activity, messages
from tests.support.fake_kafka import FakeConsumer
from tests.support.streams import EPOCH_MS


@pytest.fixture
def mixed(simulate, tmp_path):
    def make(seed=0, **settings):
        chosen = {
            "input": activity.input_settings(tmp_path),
            "topics": {"features": ["web", "app"], "labels": ["app", "web"]},
            "labels": {"mode": "implicit", "window": "2s", "idle": "5s"},
        }
        return simulate(seed, **chosen | settings)

    return make


def send_sessions(simulation, requests, start_ms=EPOCH_MS):
    for request in requests:
        records = activity.session(request, start_ms + request, simulation.partitions)
        simulation.cluster.append("web" if request % 3 else "app", records)


def total(shards, name):
    every = [shard.state.engine.statistics() for shard in shards.values()]
    return sum(each.join[name] if name in each.join else getattr(each, name) for each in every)


@pytest.mark.parametrize("seed", range(4))
def test_each_item_is_scored_once_with_its_list_through_crashes(mixed, seed):
    simulation = mixed(seed, shards=1 + seed % 2, step={"max_records": 10})
    shards = {}
    simulation.crash_at_random(seed)
    for start in range(0, 120, 30):
        send_sessions(simulation, range(start, start + 30))
        simulation.cluster.append("web", [{"value": b"\xff garbage %d" % start}])
        simulation.survive(shards, 10)
    simulation.calm()
    simulation.survive(shards, 60)
    simulation.clock.seconds += 10
    simulation.survive(shards, 45)

    events, labels = activity.counts(range(120))
    predictions = simulation.read("predictions")
    versions = defaultdict(set)
    for prediction in predictions:
        versions[prediction["event_time"]].add(prediction["model_version"])
    assert len(predictions) == len({each["event_id"] for each in predictions}) == events
    assert set(map(len, versions.values())) == {1}
    assert sorted(each["value"] for each in simulation.read("dead_letters")) == [
        b"\xff garbage %d" % start for start in range(0, 120, 30)
    ]
    assert (total(shards, "matched"), total(shards, "negative")) == (labels, events - labels)
    for shard in shards.values():
        simulation.assert_equals_a_clean_rerun(shard)


def test_skipped_records_are_counted_and_neither_trip_the_breaker_nor_stay_in_memory(mixed):
    simulation = mixed(breaker={"window": 10})
    views = [activity.activity("view", 0, EPOCH_MS)] * 1500
    simulation.cluster.append("web", [activity.activity("list", 0, EPOCH_MS, [1]), *views])
    simulation.cluster.append("web", [activity.activity("list", 2, EPOCH_MS + 1, [1])])
    shard = simulation.start()
    simulation.run(shard, polls=80)
    assert (shard.status.phase, len(simulation.read("predictions"))) == ("running", 2)
    assert shard.status.skipped == {"features": 1500, "labels": 1502}
    assert not simulation.read("dead_letters")
    assert simulation.cluster.offsets["web", 0].offset == 1502
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_prediction_carries_its_copied_values_even_from_a_replayed_letter(mixed):
    simulation = mixed(output={"copy": ["user", "items.ad"]}, limits={"max_items": 1})
    simulation.cluster.append("web", [activity.activity("list", n, EPOCH_MS, range(n)) for n in (1, 2)])
    simulation.run(simulation.start(), polls=5)
    simulation.change(limits={"max_items": 2})
    simulation.command(Command("replay"))
    simulation.run(simulation.start(), polls=10)
    published = simulation.cluster.read(simulation.names.predictions)
    assert [messages.decode("prediction_with_copies", each.value())["copied"] for each in published] == [
        {"user": f"u{request}", "items.ad": f"a{ad}"} for request, ad in ((1, 0), (2, 0), (2, 1))
    ]


@pytest.mark.parametrize("by", ["topic", "dead letters", "slow path", "batches"])
def test_long_lists_after_short_ones_are_decoded_a_few_at_a_time(mixed, monkeypatch, by):
    monkeypatch.setattr("occfm_worker.codecs.avro.compiled.reader._MOST_OUTPUT_BYTES", 1)
    monkeypatch.setattr("occfm_worker.codecs.topic_decoder._MOST_SLOW_FEATURES", 600)
    monkeypatch.setattr("occfm_worker.codecs.batches._MOST_FEATURES", 400)
    if passed_over := {"slow path": AnyFormatReader, "batches": CompiledReader}.get(by):
        monkeypatch.setattr(passed_over, "add_schema", lambda *_: False)
    decode = TopicDecoder.decode
    sizes = []

    def watched_decode(*arguments):
        sizes.append(len((decoded := decode(*arguments)).records))
        return decoded

    monkeypatch.setattr(TopicDecoder, "decode", watched_decode)
    limits = {"max_items": 1 if by == "dead letters" else 100}
    simulation = mixed(limits=limits, step={"max_records": 1000, "max_bytes": 10**6})
    for request in range(80):
        ads = range(1 if request < 40 else 100)
        topic = "web" if request % 3 else "app"
        simulation.cluster.append(topic, [activity.activity("list", request, EPOCH_MS + request, ads, 2)])
    simulation.run(shard := simulation.start(), polls=20)
    if by == "dead letters":
        simulation.change(limits={"max_items": 100})
        assert count_letters(simulation.context)["readable"] == 40
        simulation.command(Command("replay"))
        simulation.run(shard := simulation.start(), polls=45)
    ids = [each["event_id"] for each in simulation.read("predictions")]
    assert len(ids) == len(set(ids)) == 4040
    simulation.assert_equals_a_clean_rerun(shard)
    assert max(sizes) <= 400


def test_a_check_samples_fewer_long_lists_and_decodes_any_number_in_parts(mixed, monkeypatch):
    monkeypatch.setattr("occfm_worker.codecs.avro.compiled.reader._MOST_OUTPUT_BYTES", 1)
    simulation = mixed()
    for request in range(40):
        listed = activity.activity("list", request, EPOCH_MS + request, range(100))
        click = activity.activity("click", request, EPOCH_MS + request, [0])
        simulation.cluster.append("web", [listed, click, {"value": b"\xff", "partition": 0}])
    settings = simulation.settings
    decoder = new_decoder(settings, "features", "web")
    sampler = TopicSampler(simulation.cluster, settings.topic_names.by_role["features"], [0])
    assert 0 < len(newest_records(sampler, decoder, settings)) < 120

    decoded = decode_now(decoder, sampler.newest(120), settings)
    assert decoded.counts.tolist() == [100, 0, 0] * 40 and len(decoded.records) == 4000
    assert decoded.skipped.tolist() == list(range(1, 120, 3))
    assert [reject.index for reject in decoded.rejects] == list(range(2, 120, 3))


def test_a_steady_flow_of_skipped_records_holds_back_neither_events_nor_windows(mixed, monkeypatch):
    """Another always arrives just after a fetch, so no partition is ever at its end."""
    simulation = mixed(topics={"features": "web", "labels": "web"})
    shard = simulation.start()
    fetch = TopicReader.fetch

    def fetch_and_fall_behind(reader, *most):
        fetched = fetch(reader, *most)
        if reader.topic == "web":
            simulation.cluster.append("web", [activity.activity("view", n, EPOCH_MS, [], 2) for n in (0, 1)])
        return fetched

    monkeypatch.setattr(TopicReader, "fetch", fetch_and_fall_behind)
    monkeypatch.setattr(
        FakeConsumer,
        "get_watermark_offsets",
        lambda _, asked, cached: (0, len(simulation.cluster.logs[asked.topic, asked.partition].slots)),
    )
    simulation.run(shard, polls=5)
    now_ms = simulation.clock.now_ms()
    simulation.cluster.append("web", activity.session(3, now_ms))
    simulation.run(shard, polls=20)
    assert len(simulation.read("predictions")) == 3
    simulation.run(shard, polls=250)
    assert (total({0: shard}, "matched"), total({0: shard}, "negative")) == (2, 1)


def test_a_record_that_fails_in_one_role_is_a_letter_of_that_role(mixed):
    simulation = mixed()
    simulation.cluster.append("app", [activity.activity("click", 0, 2**50, [1]), {"value": b"\xff"}])
    simulation.run(simulation.start())
    letters = simulation.cluster.read(simulation.names.dead_letters)
    found = {
        messages.decode("dead_letter", m.value())["offset"]: dict(m.headers())["occfm.roles"] for m in letters
    }
    assert (len(letters), found) == (2, {0: b"labels", 1: b"features,labels"})


def test_without_a_journal_each_role_of_a_topic_goes_on_from_its_own_offset(mixed):
    simulation = mixed(
        topics={"features": "web", "labels": "web"}, partitions=1, checkpoint={"interval": "1h"}
    )
    for request in range(200):
        simulation.cluster.append("web", activity.session(request, EPOCH_MS + request))
    shard = simulation.start()
    while not all(shard.state.positions[role][0].offset for role in ("features", "labels")):
        simulation.run(shard, polls=1)
    offsets = {role: positions[0].offset for role, positions in shard.state.positions.items()}
    assert offsets["features"] != offsets["labels"]
    simulation.cluster.recreate(simulation.names.journal)
    successor = simulation.start(accept_gap=True)
    assert {role: positions[0].offset for role, positions in successor.state.positions.items()} == offsets


def test_a_topic_can_be_added_at_the_end_of_a_list_and_begins_where_start_says(mixed):
    simulation = mixed(topics={"features": "web", "labels": "web"})
    send_sessions(simulation, range(30))
    simulation.run(simulation.start())
    simulation.change(topics={"features": ["web", "app"]}, start="latest")
    shard = simulation.start()
    send_sessions(simulation, range(30, 60))
    simulation.run(shard)
    read = [request for request in range(60) if request % 3 or request >= 30]
    assert len(simulation.read("predictions")) == activity.counts(read)[0]
    simulation.assert_equals_a_clean_rerun(shard)

    simulation.change(topics={"features": ["app", "web"]})
    with pytest.raises(UsageError, match=r"was web, app and is now app, web\. Topics can only be added"):
        simulation.start()
