import csv
import shutil
from datetime import UTC, datetime

import fastavro
import numpy as np
import pandas as pd
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from tests.support.backtests import backtest, click_columns
from tests.support.deployment import Deployment, now_ms
from tests.support.messages import event, label
from tests.support.topics import create_topics, drop_before, produce, read_topic, unique_name
from tests.support.waiting import wait_for

EVENTS = 3000
START_MS = now_ms() // 1000 * 1000 - 3_600_000


def at(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat()


def stamped(make, number, time_ms, *arguments, **fields):
    return make(number, time_ms, *arguments, **fields) | {"timestamp": time_ms}


def plain_events(numbers):
    return [stamped(event, n, START_MS + 10 * n, categorical={"user": f"u{n % 3}"}) for n in numbers]


def plain_labels(numbers):
    return [stamped(label, n, START_MS + 10 * n + 5, float(n % 2)) for n in numbers]


def run(deployment, *flags):
    return backtest("--config", deployment.config, *flags, "--json")


@pytest.fixture(scope="module")
def recorded(bootstrap, tmp_path_factory):
    """Ten events share each time. Labels take up to 3 s, a few come first, and every tenth never comes."""
    columns = click_columns(EVENTS, users=12, items=10)
    times = START_MS + np.arange(EVENTS) // 10 * 100
    due = times + np.random.default_rng(0).integers(-50, 3000, EVENTS)
    events = [
        stamped(
            event,
            n,
            int(times[n]),
            categorical={field: str(columns[field][n]) for field in ("user", "item")},
            numeric={"price": float(columns["price"][n])},
            incumbent=float(columns["truth"][n]),
        )
        for n in range(EVENTS)
    ]
    events.insert(1000, {"key": b"bad", "value": b"\xff", "timestamp": int(times[1000])})
    labels = [
        stamped(label, n, int(due[n]), float(columns["label"][n])) | {"partition": int(n % 2)}
        for n in np.argsort(due)
        if n % 10
    ]
    with Deployment(bootstrap, tmp_path_factory.mktemp("recorded"), {"labels.window": "5s"}) as deployment:
        create_topics(bootstrap, {deployment.topics.features: 3, deployment.topics.labels: 2})
        deployment.send(events, labels)
        deployment.times, deployment.due = times, due
        yield deployment


def test_the_whole_range_and_no_trace_of_it(recorded):
    found = run(recorded).result
    assert (found["events"], found["examples"], found["dead_letters"]) == (EVENTS, EVENTS * 9 // 10, 1)
    numbers = np.arange(EVENTS)
    slowest_ms = min(recorded.due[(numbers % 10 > 0) & (numbers % 2 == each)].max() for each in (0, 1))
    still_open = np.count_nonzero(recorded.times[::10] + 5000 >= slowest_ms)
    assert (found["open_events"], found["join"]["expired"]) == (still_open, EVENTS // 10 - still_open)
    assert found["candidates"]["incumbent"]["examples"] == found["examples"]
    admin = AdminClient({"bootstrap.servers": recorded.bootstrap})
    topics = [name for name in admin.list_topics(timeout=60).topics if name.startswith(recorded.application)]
    assert sorted(topics) == [recorded.topics.features, recorded.topics.labels]
    groups = admin.list_consumer_groups().result().valid
    assert not [group for group in groups if group.group_id.startswith(recorded.application)]
    assert list(recorded.folder.iterdir()) == [recorded.config]


@pytest.mark.parametrize("mode", ["explicit", "implicit"])
def test_batch_size_changes_nothing(recorded, mode):
    flags = ("--set", f"labels.mode={mode}", "--compare", "fm")
    results = [
        run(recorded, *flags, "--set", f"step.max_records={size}").result for size in (37, 1000, 50_000)
    ]
    assert results[0]["examples"] > 2000
    assert results[0] == results[1] == results[2]


def test_a_range_of_time_knows_no_label_from_beyond_it(recorded):
    start, end = START_MS + 5000, START_MS + 20_000
    found = run(recorded, "--from", at(start), "--to", at(end)).result
    inside = (start <= recorded.times) & (recorded.times < end)
    labelled = inside & (np.arange(EVENTS) % 10 > 0) & (start <= recorded.due) & (recorded.due < end)
    assert (found["events"], found["examples"]) == (inside.sum(), labelled.sum())
    assert found["open_events"] == inside.sum() - labelled.sum() - found["join"]["expired"] > 100
    assert run(recorded, "--from", "2h").result == run(recorded).result
    assert run(recorded, "--from", "1m").result["events"] == 0


def test_a_label_counts_from_the_time_that_it_came(deployment, tmp_path):
    deployment.create_topics(1).send(plain_events(range(10)), [stamped(label, 0, START_MS + 65, 1.0)])
    assert run(deployment, "--predictions", tmp_path / "out.parquet").status == 0
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert (table["linear"] > 0.5).tolist() == [False] * 7 + [True] * 3
    assert table["label"].isna().tolist() == [False] + [True] * 9
    assert table["time"][0].timestamp() == START_MS / 1000


def test_labels_follow_the_events_offsets_unless_given_their_own(deployment):
    deployment.create_topics(1).send(plain_events(range(100)), plain_labels(range(100)))
    found = run(deployment, "--from", "20", "--to", "0:70").result
    assert (found["events"], found["labels"], found["examples"], found["warnings"]) == (50, 50, 50, [])
    found = run(deployment, "--from", "20,labels:30", "--to", "70,labels:60").result
    assert (found["events"], found["examples"], found["open_events"]) == (50, 30, 20)
    assert "If you meant a time" in run(deployment, "--from", START_MS).result["warnings"][0]
    assert "has no partition 4" in run(deployment, "--to", "4:70").err


def test_it_warns_when_retention_has_cut_the_range(deployment):
    deployment.create_topics(1).send(plain_events(range(100)), plain_labels(range(100)))
    drop_before(deployment.bootstrap, deployment.topics.labels, 40)
    for flags in ([], ["--from", "2h"], ["--from", "10"], ["--from", "labels:10"]):
        (warning,) = run(deployment, *flags).result["warnings"]
        assert f"cut the start of the range from topic {deployment.topics.labels}" in warning
    assert run(deployment, "--from", at(START_MS + 500)).result["warnings"] == []


def test_it_ends_on_transactions_and_on_empty_partitions(deployment, tmp_path):
    deployment.create_topics(3)
    assert run(deployment, "--report", tmp_path / "empty.html").result["events"] == 0
    assert "Nothing to judge" in (tmp_path / "empty.html").read_text()
    producer = Producer({"bootstrap.servers": deployment.bootstrap, "transactional.id": unique_name()})
    producer.init_transactions()
    endings = [producer.commit_transaction, producer.abort_transaction] * 2 + [producer.flush]
    for batch, end in enumerate(endings):
        producer.begin_transaction()
        for record in plain_events(range(10 * batch, 10 * batch + 10)):
            producer.produce(deployment.topics.features, partition=1, **record)
        producer.flush()
        end()
    found = run(deployment).result
    assert (found["events"], found["open_events"]) == (20, 20)
    assert "a transaction that may still be open" in found["warnings"][0]
    producer.abort_transaction()
    assert run(deployment).result["events"] == 20


def test_it_ends_where_compaction_has_removed_the_last_offsets_of_the_range(deployment):
    topic, config = deployment.topics.features, {"cleanup.policy": "compact", "segment.ms": "1000"}
    create_topics(deployment.bootstrap, {topic: 1}, config | {"min.cleanable.dirty.ratio": "0"})
    for seconds, numbers in enumerate([range(20), range(10, 20), [99]]):
        # A segment rolls by its records' timestamps, and only a closed one is compacted.
        records = [record | {"timestamp": START_MS + 2000 * seconds} for record in plain_events(numbers)]
        produce(deployment.bootstrap, topic, records)
    wait_for(lambda: len(read_topic(deployment.bootstrap, topic)) == 21, "compaction", every=0.5)
    inline = ("--set", "labels.mode=inline")
    assert run(deployment, *inline, "--to", "15").result["events"] == 10
    assert run(deployment, *inline).result["events"] == 21


def test_a_missing_topic_is_named(deployment):
    done = run(deployment)
    assert (done.status, f"there is no topic {deployment.topics.features}" in done.err) == (2, True)


def test_a_topic_of_which_nothing_decodes_is_a_failure(deployment):
    deployment.create_topics(1).send(plain_events(range(5)))
    done = run(deployment, "--set", "input.features.framing=single-object")
    assert (done.status, done.json["dead_letters"]) == (1, 5)
    assert f"5 framing. The first is in topic {deployment.topics.features}, partition 0, offset 0" in done.err


def test_an_id_is_no_formula_in_a_csv(deployment, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "+x", "-2+3", "\t=1", 'a,"b"\nc', "-17", "é"]
    deployment.create_topics(1).send([event(text, START_MS) for text in ids])
    for name in ("out.csv", "out.parquet"):
        assert run(deployment, "--predictions", tmp_path / name).status == 0
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        assert [row["id"] for row in csv.DictReader(file)] == [f"'{text}" for text in ids[:5]] + ids[5:]
    assert pd.read_parquet(tmp_path / "out.parquet")["id"].tolist() == ids


@pytest.mark.parametrize("mode", ["explicit", "implicit"])
def test_an_export_replays_to_the_same_result_and_report(recorded, tmp_path, mode):
    export, pages = tmp_path / "export", [tmp_path / "topics.html", tmp_path / "export.html"]
    flags = ("--from", at(START_MS + 1000), "--set", f"labels.mode={mode}", "--set", "step.max_records=500")
    flags += ("--set", "model.rank=3", "--set", "explain.names=2000")
    live = run(recorded, *flags, "--export", export, "--report", pages[0]).result
    assert backtest("--data", export, "--report", pages[1], "--json").result == live
    first, second = (page.read_text().partition("<h1>")[2] for page in pages)
    assert first == second
    assert 'id="delays"' in first and "user=u" in first
    assert recorded.bootstrap not in first + (export / "export.json").read_text()
    with (export / "features.avro").open("rb") as file:
        assert len(list(fastavro.reader(file))) == live["events"]
    shorter = backtest("--data", export / "features.avro", "--set", "labels.window=1s", "--json").result
    assert shorter["join"]["matched"] < live["join"]["matched"] / 2


def test_a_damaged_export_is_refused(recorded, tmp_path):
    export = tmp_path / "export"
    assert run(recorded, "--export", export).status == 0
    assert "new or empty folder" in run(recorded, "--export", export).err
    damages = {
        "features.avro": lambda data: data[:-100],
        "labels.avro": lambda data: data[: data.index(data[-16:]) + 16],
        "export.json": lambda data: data.replace(b'"format": ', b'"format": 9'),
    }
    for name, damage in damages.items():
        copy = shutil.copytree(export, tmp_path / name.replace(".", "-"))
        assert backtest("--data", copy).status == 0
        (copy / name).write_bytes(damage((export / name).read_bytes()))
        done = backtest("--data", copy)
        assert (done.status, str(copy) in done.err.splitlines()[-1]) == (2, True)
