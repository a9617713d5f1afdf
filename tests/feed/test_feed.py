import json
import signal
import subprocess
from collections import Counter

import pytest

from occfm_worker.codecs.factory import new_decoder
from occfm_worker.datafiles.reader import open_data
from occfm_worker.engine.records import Events
from occfm_worker.feed.encoding import encode_events
from occfm_worker.feed.streams import GeneratedClicks
from occfm_worker.settings.root import load_settings
from tests.support import messages
from tests.support.backtests import timed_columns, write_csv
from tests.support.data_files import sales, table_of
from tests.support.deployment import OCCFM, now_ms
from tests.support.java import CHECKOUT
from tests.support.plain_features import mapped_features
from tests.support.topics import Reader, read_topic
from tests.support.waiting import wait_for

SALES = sales(300)
FILES = {
    "table": table_of(SALES) + ",,,0,,1\n",
    "libsvm": "1 3:0.5 4611686018427387903:2\n0\n",
    "vw": "1 2 |words the cat the:2 | 7\n-1 |words\n",
    "jsonl": "".join(
        json.dumps(
            {"genre": ["a", "b", "c"][:n], "é": "ü", "cast": ["x", "y"], "size": n + 0.5, "label": n % 2}
        )
        + "\n"
        for n in range(4)
    ),
}


def features_by_row(rows):
    sums = [Counter() for _ in range(rows.size)]
    for row, counter in enumerate(sums):
        for place in range(rows.bounds[row], rows.bounds[row + 1]):
            counter[int(rows.keys[place])] += float(rows.values[place])
    return sums


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "sales.csv"
    path.write_text(table_of(SALES), "utf-8")
    return path


def fed(deployment, *arguments):
    done = deployment.occfm("feed", *arguments)
    assert done.returncode == 0, done.stderr


def records(deployment, role):
    found = read_topic(deployment.bootstrap, getattr(deployment.topics, role))
    schema = "event" if role == "features" else "label"
    decoded = [
        messages.decode(schema, message.value()) | {"partition": message.partition()} for message in found
    ]
    assert [message.key().decode() for message in found] == [record["event_id"] for record in decoded]
    return sorted(decoded, key=lambda record: int(record["event_id"].split("-")[1]))


@pytest.mark.parametrize("form", FILES)
def test_fastavro_reads_the_features_that_the_file_gave(tmp_path, form):
    (tmp_path / "data").write_text(FILES[form], "utf-8")
    (batch,) = open_data(tmp_path / "data").batches()
    events = batch.events
    payloads = encode_events(events, batch.vocabulary, b"").tolist()
    decoded = [messages.decode("event", payload) for payload in payloads]
    assert [messages.encode("event", record) for record in decoded] == payloads
    found = [{f.key: f.value for f in mapped_features(record)} for record in decoded]
    assert found == features_by_row(events.features)
    assert [(record["label"], record["weight"]) for record in decoded] == list(
        zip(events.label, events.weight, strict=True)
    )


def test_a_file_fed_twice_gives_events_and_late_labels_with_ids_of_their_own(deployment, file):
    deployment.create_topics(input_partitions=3)
    began_ms = now_ms()
    fed(deployment, file, "--label-delay", 20, "--rate", 2000)
    events, labels = records(deployment, "features"), records(deployment, "labels")
    assert [label["label"] for label in labels] == [record["clicked"] for record in SALES]
    assert {event["label"] for event in events} == {None}
    assert [(r["event_id"], r["partition"]) for r in labels] == [
        (r["event_id"], r["partition"]) for r in events
    ]
    times = [event["event_time"] for event in events]
    assert times == sorted(times) and began_ms <= 1000 * times[0].timestamp() <= now_ms()
    assert [label["label_time"] for label in labels] == times[20:] + times[-1:] * 20
    fed(deployment, file)
    assert len({event["event_id"] for event in records(deployment, "features")}) == 600


def test_the_workers_decoder_finds_the_keys_that_a_backtest_finds(deployment, file):
    framed = {"labels.mode": "inline", "input.features.framing": "single-object", "kafka.create_topics": True}
    fed(deployment.configure(framed), file)
    settings, topic = load_settings(deployment.config), deployment.topics.features
    decoder = new_decoder(settings, "features", topic)
    decoded = decoder.decode(read_topic(deployment.bootstrap, topic), now_ms()).records
    direct = Events.concat([batch.events for batch in open_data(file).batches()])
    assert features_by_row(decoded.features) == features_by_row(direct.features)
    assert decoded.label.tolist() == direct.label.tolist()


def test_generated_clicks_flow_until_sigterm_and_implicit_mode_sends_only_positives(deployment):
    deployment.configure({"labels.mode": "implicit"}).create_topics()
    command = [*OCCFM, "feed", "--config", deployment.config, "--rate", "2000"]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as feeder:
        try:
            with Reader(deployment.bootstrap) as reader:  # A topic that keeps growing has no end to read to.
                (partition,) = reader.partitions(deployment.topics.features)
                wait_for(lambda: reader.consumer.get_watermark_offsets(partition, 60)[1] >= 500, "events")
            feeder.send_signal(signal.SIGTERM)
            summary = feeder.communicate(timeout=120)[0]
        finally:
            feeder.kill()
    events, labels = records(deployment, "features"), records(deployment, "labels")
    assert feeder.returncode == 0 and f"Published {len(events):,} events" in summary
    (made,) = GeneratedClicks(min(len(events), 10_000)).batches()
    clicked = [event["event_id"] for event, label in zip(events, made.events.label, strict=False) if label]
    assert [label["event_id"] for label in labels][: len(clicked)] == clicked
    assert {label["label"] for label in labels} == {1}


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({}, ["--task", "regression"], "the worker's task is classification"),
        ({}, ["--rate", "0"], "--rate must be"),
        ({}, ["--rate", "0.1"], "would miss labels.window"),
        ({"input.features.fields": ["basket"]}, [], "input settings do not fit"),
        ({}, [], "does not exist"),
    ],
)
def test_what_the_worker_could_not_use_is_refused(deployment, file, settings, flags, cause):
    done = deployment.configure(settings).occfm("feed", file, *flags)
    assert done.returncode == 2 and cause in done.stderr.splitlines()[-1]


def test_label_times_that_no_flag_names_decide_only_the_order(deployment, tmp_path):
    columns = timed_columns(300)
    columns["label_time"] = columns.pop("known")
    deployment.configure({"labels.window": "1h"}).create_topics()
    began_ms = now_ms()
    fed(deployment, write_csv(tmp_path / "timed.csv", {name: each[::-1] for name, each in columns.items()}))
    assert 1000 * records(deployment, "features")[0]["event_time"].timestamp() >= began_ms
    sent = [
        int(m.key().split(b"-")[1]) - 1 for m in read_topic(deployment.bootstrap, deployment.topics.labels)
    ]
    assert columns["label_time"][sent].tolist() == sorted(columns["label_time"])


def test_label_times_are_kept_under_a_window_that_is_set(deployment, tmp_path):
    columns = timed_columns(300)
    deployment.configure({"labels.window": "1h"}).create_topics()
    fed(deployment, write_csv(tmp_path / "timed.csv", columns), "--label-time", "known")
    assert [r["event_time"].timestamp() for r in records(deployment, "features")] == columns["time"].tolist()
    assert [r["label_time"].timestamp() for r in records(deployment, "labels")] == columns["known"].tolist()
    sent = [
        messages.decode("label", m.value())
        for m in read_topic(deployment.bootstrap, deployment.topics.labels)
    ]
    assert [label["label_time"].timestamp() for label in sent] == sorted(columns["known"])
