"""`occfm model freeze`, `resume` and `rollback`, against a running worker on the real broker."""

import json
import re

import pytest

from tests.support import messages
from tests.support.deployment import Deployment, now_ms


class Operated:
    """Sends traffic, and reads the model's state from its score for one event that gets no label."""

    def __init__(self, deployment):
        self.deployment, self.sent, self.versions = deployment, 0, []

    def learn_and_probe(self, worker, count):
        examples = worker.metric("occfm_lifetime_weight")
        self.deployment.send(*messages.clicks(count, now_ms() - count, self.sent))
        worker.wait_for_metric("occfm_lifetime_weight", examples + count)
        name = f"probe-{self.sent}"
        self.deployment.send([messages.event(name, now_ms(), categorical={"user": "u1", "item": "i2"})])
        self.sent += count + 1
        probe = next(p for p in self.deployment.predictions(at_least=self.sent) if p["event_id"] == name)
        self.versions.append(probe["model_version"])
        return probe["score"]

    def command(self, *arguments):
        done = self.deployment.occfm("model", *arguments)
        assert done.returncode == 0, done.stderr
        if applied := re.search(r"from version (\d+)", done.stdout):
            self.versions.append(int(applied[1]))
        return done.stdout


def test_commands_take_effect_in_order_and_survive_a_kill(bootstrap, tmp_path):
    with Deployment(bootstrap, tmp_path, {"checkpoint.interval": "1h"}).create_topics() as deployment:
        operated = Operated(deployment)
        worker = deployment.start()
        early = operated.learn_and_probe(worker, 200)
        worker.stop()
        [saved] = json.loads(operated.command("list", "--json"))["checkpoints"]

        unanswered = deployment.occfm("model", "resume", "--wait", "200ms")
        assert unanswered.returncode == 1 and "no answer from shard 0" in unanswered.stderr

        worker = deployment.start()
        later = operated.learn_and_probe(worker, 200)
        assert later != early
        assert "Shard 0: frozen" in operated.command("freeze")
        assert operated.learn_and_probe(worker, 200) == later
        assert "Shard 0: rolled back" in operated.command("rollback", saved["version"])
        assert operated.learn_and_probe(worker, 200) == early

        worker.kill()
        worker = deployment.start()
        worker.wait_for_metric("occfm_model_frozen", 1)
        assert operated.learn_and_probe(worker, 200) == early
        assert "Shard 0: learning" in operated.command("resume")
        assert operated.learn_and_probe(worker, 200) != early
        assert operated.versions == sorted(set(operated.versions))
        assert len(deployment.predictions()) == operated.sent

        forgotten = operated.command("forget", "user=u3", "user=nobody")
        assert "has learned 1 of the 2 values" in forgotten and "Shard 0: forgotten" in forgotten
        operated.command("checkpoint")
        explained = json.loads(operated.command("explain", '{"categorical": {"user": "u3"}}', "--json"))
        assert explained["score"] == pytest.approx(explained["bias"], abs=1e-5)
