"""What used to stall or end a worker after `occfm check` had passed, on the real broker."""

import shutil

import pytest

from occfm_worker.errors import UsageError
from occfm_worker.monitoring.views import WorkerView
from tests.support.checkup import lines_at, run_check
from tests.support.deployment import now_ms
from tests.support.messages import clicks, event
from tests.support.registry import StandInRegistry
from tests.support.statuses import FIXED
from tests.support.topics import create_topics


@pytest.fixture
def linear(deployment):
    return deployment.configure({"model.solver": "linear", "kafka.create_topics": True})


@pytest.mark.parametrize("most_bytes", [262_144, 20_000])
def test_a_backlog_and_a_predictions_topic_that_takes_only_small_messages(linear, most_bytes):
    topics = linear.topics
    create_topics(linear.bootstrap, {topics.predictions: 1}, {"max.message.bytes": most_bytes})
    create_topics(linear.bootstrap, {topics.features: 1, topics.labels: 1})
    linear.send([event(f"{n:0100}", now_ms(), categorical={"a": "b"}) for n in range(10_000)])
    if most_bytes == 20_000:
        assert "set kafka.client.batch.size = 20000" in run_check(linear)
        assert "`occfm check` names the setting" in str(linear.start_here().failure())
        linear.configure({"kafka.client": {"batch.size": 20_000}})
    assert lines_at("FAILED", run_check(linear)) == []
    linear.start_here().wait_for_total("events", 10_000)


def test_a_shard_that_waits_for_the_registry_is_not_ready(linear, monkeypatch, caplog):
    monkeypatch.setattr("occfm_worker.monitoring.status.STALLED_AFTER_S", 1.0)
    with StandInRegistry() as registry:
        linear.configure({"input.features.framing": "confluent", "registry.url": registry.url})
        worker = linear.create_topics().start_here()
        worker.wait_for(lambda: WorkerView(FIXED, worker.status).state == "running", "the shard")
        registry.outage = (503, b"")
        linear.send([{"value": b"\0\0\0\0\1 a record"}])
        worker.wait_for(lambda: "not ready: waiting for the registry" in caplog.text, "a warning")
        assert WorkerView(FIXED, worker.status).state == "stalled"


def test_a_store_that_is_a_file_is_a_wrong_setting(linear):
    failure = linear.start_here(f"checkpoint.store={linear.config}").failure()
    assert isinstance(failure, UsageError) and "Set checkpoint.store to a folder" in str(failure)


def test_a_stop_whose_last_checkpoint_fails_says_so(linear):
    linear.create_topics().send(*clicks(50, now_ms()))
    worker = linear.start_here()
    worker.wait_for_total("learned", 50)
    shutil.rmtree(store := linear.folder / "checkpoints")
    store.touch()
    failure = worker.end()
    assert failure.exit_status == 1 and "the last checkpoint of shard 0 was not written" in str(failure)


def test_check_reads_the_records_that_the_worker_would_begin_with(linear):
    events, labels = clicks(1000, now_ms() - 60_000)
    linear.create_topics().send([{"value": b"\xff"}] * 600 + events, labels)
    assert "the worker would pause" in lines_at("FAILED", run_check(linear))[0]
    assert lines_at("FAILED", run_check(linear, "start=latest")) == []


def test_check_refuses_what_recovery_would(linear):
    linear.create_topics().send(*clicks(50, now_ms()))
    worker = linear.start_here()
    worker.wait_for_total("learned", 50)
    assert "shard 0 goes on from version" in run_check(linear)
    assert "model.solver was linear" in lines_at("FAILED", run_check(linear, "model.solver=fm"))[0]
    too_long = run_check(linear, "kafka.client.transaction.timeout.ms=7200000")
    assert lines_at("FAILED", too_long) == ["the broker refuses the transactions' timeout"]
    linear.send(*clicks(50, now_ms(), 50))
    worker.wait_for_total("learned", 100)
    assert worker.status.recoveries == 1, "the check disturbed the worker"
