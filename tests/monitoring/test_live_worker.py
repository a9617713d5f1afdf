"""What a real worker shows of itself, through a kill and a run of bad records."""

import json

from tests.support.deployment import now_ms
from tests.support.messages import clicks, event


def test_counters_restart_lifetime_sums_go_on_and_logs_hold_no_features(deployment):
    deployment.configure({"log.level": "debug", "log.format": "json"}).create_topics()
    deployment.send(*clicks(500, now_ms()))
    first = deployment.start()
    first.wait_for_metric("occfm_examples_total", 500)
    loss = first.metric("occfm_loss_total", predictor="model")
    first.kill()

    second = deployment.start()
    second.wait_for_metric("occfm_shard_phase", 1, phase="running")
    assert second.metric("occfm_replayed_steps_total") > 0
    assert second.metric("occfm_predictions_total") == second.metric("occfm_loss_total") == 0
    assert second.metric("occfm_lifetime_loss", predictor="model") == loss > 0
    deployment.send(*clicks(200, now_ms(), first_id=500))
    second.wait_for_metric("occfm_lifetime_weight", 700)
    assert second.metric("occfm_examples_total") == 200

    private = {"categorical": {"email": "ann@example.org"}, "numeric": {"age": float("inf")}}
    deployment.send([event(number, now_ms(), **private) for number in range(1000, 3000)])
    second.wait_for_metric("occfm_shard_phase", 1, phase="paused")
    second.wait_for_metric("occfm_lag_records", 1000, input="features")
    assert (second.get("/readyz")[0], second.get("/healthz")[0]) == (503, 200)
    second.stop()

    log = second.log.read_text()
    assert any("bad_feature" in json.loads(line)["message"] for line in log.splitlines())
    assert "ann@example.org" not in log
