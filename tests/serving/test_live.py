"""A follower and `occfm serve`, behind a real worker on a real broker."""

import re
import subprocess

import numpy as np

import occfm
from tests.support.deployment import OCCFM, now_ms
from tests.support.messages import clicks
from tests.support.serving import Client
from tests.support.waiting import wait_for

RECORDS = [{"categorical": {"user": f"u{n % 7}", "item": f"i{n % 5}"}} for n in range(35)]


def test_both_score_as_the_worker_publishes_and_outlive_it(deployment):
    deployment.configure({"publish.interval": "100ms"}).create_topics()
    log, store = deployment.folder / "serve.log", deployment.settings["checkpoint.store"]
    command = [*OCCFM, "serve", "--config", deployment.config, "--port", "0"]
    server = deployment.enter_context(
        subprocess.Popen(command, stderr=deployment.enter_context(log.open("w")))
    )
    deployment.callback(server.kill)
    worker = deployment.start_here()
    scorer = deployment.enter_context(
        occfm.Scorer.follow(store, application=deployment.application, timeout=600)
    )
    port = wait_for(lambda: re.search(r"127.0.0.1:(\d+)", log.read_text()), "the server", timeout=300)[1]
    client, start_ms = Client(int(port), deployment.application), now_ms() - 60_000

    def served():
        """All the records' scores, once both have the worker's present model."""
        version = worker.status.shards[0].version
        worker.wait_for(lambda: scorer.version >= version, "the follower")
        worker.wait_for(lambda: client.ask(client.model)[1].get("model_version", 0) >= version, "the server")
        scores = scorer.score(RECORDS)
        np.testing.assert_allclose(client.predict(RECORDS)[1]["predictions"], scores, atol=1e-5)
        return scores

    for first in (0, 735):
        deployment.send(*clicks(700, start_ms + 2 * first, first))
        worker.wait_for_total("examples", 700 + first // 735 * 700)
        # Each event changes the history, so a scorer's scores hold for the next event only.
        for number in range(first + 700, first + 735, 9):
            expected = served()[number % 35]
            events = worker.total("events")
            deployment.send(clicks(1, start_ms + first + number + 300, number)[0])
            worker.wait_for_total("events", events + 1)
            published = {each["event_id"]: each["probability"] for each in deployment.predictions(events + 1)}
            np.testing.assert_allclose(published[str(number)], expected, atol=1e-5)
    expected, version = served(), scorer.version
    assert np.ptp(expected) > 0.5

    worker.stop()
    exported = occfm.Scorer.load(max(deployment.folder.rglob("checkpoints/*/model.safetensors")))
    assert exported.version >= version
    np.testing.assert_allclose(exported.score(RECORDS), expected, atol=1e-5)
    wait_for(lambda: scorer.age > 0.5, "the follower to age")
    _, answer = client.predict([{"categorical": {"item": "i0"}}], context={"categorical": {"user": "u0"}})
    np.testing.assert_allclose(answer["predictions"], expected[:1], atol=1e-5)
    server.terminate()
    assert server.wait(120) == 0 and "Traceback" not in log.read_text()
