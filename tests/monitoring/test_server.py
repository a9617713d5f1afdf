import json
import math
import socket
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from occfm_worker.engine.statistics import SegmentSums
from occfm_worker.errors import UsageError
from occfm_worker.monitoring.catalogue import OUTCOME, REASON, SEGMENT, SHARD_METRICS
from occfm_worker.monitoring.server import serve
from occfm_worker.monitoring.status import WorkerStatus
from occfm_worker.settings.monitoring import MetricsSettings
from tests.support.prometheus import get, reading, run_tool, samples
from tests.support.statuses import FIXED, statistics

ANY_PORT = MetricsSettings(port=0)


@pytest.fixture
def status():
    return WorkerStatus()


@pytest.fixture
def url(status):
    with serve(ANY_PORT, FIXED, status) as url:
        yield url


def probe(url, path):
    code, body = get(f"{url}/{path}")
    return code, json.loads(body)["state"]


def test_it_listens_on_loopback_unless_told_otherwise(url):
    assert url.startswith("http://127.0.0.1:")


def test_readyz_tells_the_states_apart(url, status):
    assert probe(url, "readyz") == (503, "starting")
    status.joined = True
    assert probe(url, "readyz") == (200, "standby")
    status.broker_down = True
    assert probe(url, "readyz") == (503, "starting")
    status.begin_recovery(0).recovered(statistics())
    assert probe(url, "readyz") == (200, "running")
    second = status.begin_recovery(1)
    assert probe(url, "readyz") == (503, "recovering")
    second.phase = "paused"
    assert json.loads(get(f"{url}/readyz?verbose")[1])["shards"] == {"0": "running", "1": "paused"}
    assert probe(url, "readyz") == (503, "paused")
    assert reading(url, "occfm_worker_state", state="paused") == reading(url, "occfm_worker_state") == 1


def test_healthz_follows_every_loop_and_ignores_outages(url, status):
    shard = status.begin_recovery(0)
    status.broker_down = True
    shard.outages = {"store"}
    assert probe(url, "healthz") == (200, "alive")
    assert json.loads(get(f"{url}/readyz")[1])["outages"] == ["broker", "store"]
    for loop in (status, shard):
        loop.heartbeat_s = time.monotonic() - 301
        assert probe(url, "healthz") == (503, "stalled")
        loop.heartbeat_s = time.monotonic()
        assert probe(url, "healthz") == (200, "alive")


def test_counters_start_at_zero_and_gauges_wait_for_recovery(url, status):
    status.begin_recovery(1)
    counters = [
        metric.name for metric in SHARD_METRICS if metric.kind == "counter" and metric.label != SEGMENT
    ]
    assert {reading(url, name, application="ads", shard="1") for name in counters} == {0}
    found = samples(url)
    for name, label in (("occfm_join_outcomes_total", OUTCOME), ("occfm_dead_letters_total", REASON)):
        assert tuple(each.labels[label.name] for each in found if each.name == name) == label.values
    assert reading(url, "occfm_lifetime_weight") is None
    assert [reading(url, "occfm_shard_assigned", shard=shard) for shard in "01"] == [0, 1]


def test_counters_leave_out_what_the_shard_inherited(url, status):
    shard = status.begin_recovery(0)
    shard.recovered(statistics(1000))
    shard.statistics = statistics(1040)
    assert reading(url, "occfm_examples_total") == 40
    assert reading(url, "occfm_join_outcomes_total", outcome="matched") == 40
    assert reading(url, "occfm_loss_total", predictor="model") == 10
    assert reading(url, "occfm_lifetime_loss", predictor="model") == 260
    delays = [reading(url, "occfm_label_delay_seconds_bucket", le=le) for le in ("0.1", "1.0", "+Inf")]
    assert delays == [0, 40, 40]
    assert reading(url, "occfm_label_delay_seconds_sum") == 20


def test_data_cannot_add_a_label_value(url, status):
    shard = status.begin_recovery(0)
    before = len(samples(url))
    shard.dead_letters["something from a record"] += 1
    assert len(samples(url)) == before


def test_the_values_of_segments_stay_text(url, status):
    values = ('a"} 1\nforged_total{b="', "back\\slash\\", "<b>=1+1", "\x1b\x00\r", "ø😀", "")
    shard = status.begin_recovery(0)
    shard.recovered(statistics())
    shard.statistics = statistics(segments={'land"\n': SegmentSums(values, np.ones((len(values), 4)))})
    found = [each.labels for each in samples(url) if each.name == "occfm_segment_weight_total"]
    assert [(each["segment"], each["value"]) for each in found] == [('land"\n', value) for value in values]


def test_a_segments_error_may_be_negative_and_moves_with_the_shard(url, status):
    sums = SegmentSums(("NO",), np.array([[10.0, 1.0, -7.0, -4.0]]))
    status.begin_recovery(0).recovered(statistics(segments={"land": sums}))
    assert reading(url, "occfm_lifetime_segment_error", value="NO") == -3


def test_ranking_and_calibration_are_for_classification(url, status):
    table = np.arange(84.0).reshape(28, 3)
    status.begin_recovery(0).recovered(statistics(recent_calibration=table))
    assert math.isnan(reading(url, "occfm_recent_auc"))
    columns = ("weight", "predicted", "observed")
    assert [reading(url, f"occfm_recent_{column}", bin="0.2-0.3") for column in columns] == [33, 34, 35]
    assert reading(url, "occfm_recent_weight", bin="0.0-0.1", range="0.01-0.02") == 21
    with serve(ANY_PORT, replace(FIXED, task="regression"), status) as other:
        assert reading(other, "occfm_model_rank") == 2
        assert not [each for each in samples(other) if each.name.startswith("occfm_recent")]


def test_promtool_finds_nothing_to_lint(url, status):
    status.begin_recovery(0).recovered(statistics(10))
    status.shards[0].regret = {"constant": -1.0}
    text = get(f"{url}/metrics")[1]
    assert "occfm_regret{" in text
    run_tool("promtool", "check", "metrics", input=text)


def test_scrapes_succeed_while_shards_come_and_go(url, status):
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            status.begin_recovery(0).recovered(statistics(5))
            status.shards[0].outages.add("store")
            del status.shards[0]

    thread = threading.Thread(target=churn)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        assert {get(f"{url}/{path}")[0] for path in ("metrics", "healthz") * 25} == {200}
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_a_silent_client_holds_up_neither_others_nor_the_end(status):
    with socket.socket() as silent:
        with serve(ANY_PORT, FIXED, status) as url:
            silent.connect(("127.0.0.1", int(url.rpartition(":")[2])))
            assert get(f"{url}/healthz")[0] == 200
            assert get(f"{url}/other") == (404, "Try /metrics, /healthz or /readyz.\n")
        assert get(f"{url}/healthz")[0] is None


def test_a_port_in_use_is_named_with_the_way_out(url, status):
    port = int(url.rpartition(":")[2])
    with (
        pytest.raises(UsageError, match=rf"port {port}: Address already in use.*metrics\.port"),
        serve(MetricsSettings(port=port), FIXED, status),
    ):
        pass
    with serve(MetricsSettings(port=port, enabled=False), FIXED, status) as nothing:
        assert nothing is None


def test_a_default_port_that_is_taken_gives_way_to_the_next(url, status, caplog):
    port = int(url.rpartition(":")[2])
    with serve(MetricsSettings.model_construct(set(), port=port), FIXED, status) as second:
        assert port < int(second.rpartition(":")[2]) < port + 16
        assert get(f"{second}/healthz")[0] == 200
    assert f"port {port} is taken" in caplog.text
