"""Runs the settings and the commands of docs/getting-started/week.md, in order, on the real broker."""

import json
import random
import re
import shlex
import tomllib

import pytest
from typer.testing import CliRunner

from occfm_worker.commands.main import app
from tests.support import messages
from tests.support.deployment import Deployment, now_ms
from tests.support.java import CHECKOUT

PAGE = (CHECKOUT / "docs/getting-started/week.md").read_text("utf-8")
DAYS = dict(re.findall(r"(?ms)^## (\w+):(.*?)(?=^## |\Z)", PAGE))
COUNTRIES = ["NO", "SE", '<b>"=1+1']


class Week:
    def __init__(self, deployment):
        self.deployment, self.worker, self.sent = deployment, None, 0
        self.random, self.names = random.Random(0), {}
        self.start_ms = now_ms() - 60_000

    def send(self, count, inverted=False):
        events, labels = [], []
        for number in range(self.sent, self.sent + count):
            country, placement = self.random.randrange(3), self.random.randrange(2)
            features = {
                "country": COUNTRIES[country],
                "placement": str(placement),
                "browser": str(number % 4),
            }
            clicked = self.random.random() < 0.03 + 0.05 * country + 0.35 * placement
            events.append(messages.event(number, self.start_ms + number, categorical=features))
            labels.append(messages.label(number, self.start_ms + number + 5, float(clicked != inverted)))
        self.deployment.send(events, labels)
        self.sent += count
        self.worker.wait_for_total("examples", self.sent)

    def live(self, day, events=3):
        """Returns what each command printed. Traffic follows each change of the settings."""
        printed = {}
        for kind, block in re.findall(r"(?s)```(\w+)\n(.*?)```", DAYS[day]):
            if kind == "toml":
                self.restart(tomllib.loads(block))
                for _ in range(events):
                    self.send(1000)
            for line in block.splitlines() if kind == "sh" else ():
                if "reshard" in line:
                    self.worker.stop()
                printed[line] = self.occfm(*(self.names.get(word, word) for word in shlex.split(line)[1:]))
        return printed

    def restart(self, tables):
        if self.worker:
            self.worker.stop()
        self.deployment.configure(tables)
        self.worker = self.deployment.start_here()

    def occfm(self, *arguments, exit_code=0):
        done = CliRunner().invoke(
            app, [*arguments, "--config", str(self.deployment.config)], catch_exceptions=False
        )
        assert done.exit_code == exit_code, done.output
        return done.stdout

    def json(self, *arguments, exit_code=0):
        return json.loads(self.occfm(*arguments, "--json", exit_code=exit_code))


def test_a_week(bootstrap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Deployment(bootstrap, tmp_path, {"checkpoint.keep": 20}).create_topics(2) as deployment:
        week = Week(deployment)
        monday = week.live("Monday")
        assert f"categorical.country={COUNTRIES[2]}" in monday["occfm model show"]
        assert "is learning" in monday["occfm status"] and "3,000" in monday["occfm status"]
        assert "published the same score" in monday["occfm model explain --event-id 1500"]
        assert "By categorical.browser" in monday["occfm backtest --by categorical.browser"]
        explained = week.json("model", "explain", "--event-id", "1500")
        total = explained["bias"] + sum(term["contribution"] for term in explained["contributions"])
        assert total == pytest.approx(explained["published"], abs=1e-5) and explained["published"] != 0

        assert "better" in week.live("Tuesday", 20)["occfm model compare"]
        [(name, standing)] = week.json("model", "compare")["challengers"].items()
        assert (name, standing["examples"]) == ("placement", 20_000) and standing["interval"][1] < 0
        status = week.json("status")
        assert status["challengers"] == {name: standing}
        assert (status["recent"]["examples"], status["lifetime"]["examples"]) == (20_000, 23_000)
        [shard] = status["shards"]
        assert (shard["state"], shard["lag_records"], shard["labelled"]) == ("running", 0, 1.0)

        wednesday = week.live("Wednesday")
        assert (
            '[challengers.placement]\nignore = ["categorical.placement"]'
            in wednesday["occfm model promote placement"]
        )
        week.occfm("model", "checkpoint")
        fields = [field["name"] for field in week.json("model", "show")["strongest"]["fields"]]
        assert fields == ["categorical.placement", "categorical.country", "categorical.browser"]

        week.live("Thursday")
        week.occfm("model", "checkpoint")
        week.send(1000)
        week.send(1000, inverted=True)
        # The pin shows on its checkpoint a moment before the model has been copied from that.
        [pin] = week.worker.wait_for(
            lambda: [each for each in week.json("model", "list")["models"] if each["pinned"] == "guard"],
            "the guard's pin",
        )
        assert "Shard 0 has tripped the guard: the rate of positives" in week.occfm("status", exit_code=1)
        assert "guard's pin" in week.occfm("model", "list")
        assert pin["examples"] <= week.sent - 1000 and week.worker.total("frozen")
        week.send(1000)
        week.names["4211"] = str(pin["version"])
        week.live("Friday")
        week.send(1000)
        assert not week.worker.total("guard_tripped") and (tmp_path / "before-the-bug.safetensors").exists()
        assert week.worker.status.shards[0].statistics.model.examples == pin["examples"] + 1000

        deployment.send([{"value": b"\xff"}])
        week.worker.wait_for(lambda: week.worker.status.shards[0].dead_letters, "a dead letter")
        assert "truncated" in week.live("Saturday")["occfm dead-letters list"]
        week.live("Sunday", 1)
        predictions = deployment.predictions(at_least=week.sent)
        assert sorted(int(each["event_id"]) for each in predictions) == list(range(week.sent))
        assert {each["shard"] for each in predictions} == {0, 1}

        week.worker.stop()
        deployment.send([messages.event(number, now_ms()) for number in range(7)])
        status = week.json("status", exit_code=1)
        assert [shard["state"] for shard in status["shards"]] == ["stopped", "stopped"]
        assert sum(shard["lag_records"] for shard in status["shards"]) == 7
