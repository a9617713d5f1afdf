"""Records a sample of everything that is stored: `python -m tests.formats.record tests/formats/vN`.

Run it once for each format version, at the commit that releases it. An existing folder stands for what users
have: never rewrite it.
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import occfm
from occfm_worker.formats.command import Command
from tests.formats import samples
from tests.shard.test_letters import send_wide
from tests.shard.test_resharding import reshard
from tests.support import messages
from tests.support.backtests import backtest
from tests.support.broker import any_broker
from tests.support.deployment import Deployment
from tests.support.simulation import Simulation
from tests.support.streams import EPOCH_MS


def record_models(folder):
    expected = {}
    for name, (solver, task) in samples.MODELS.items():
        kind = occfm.OCCFMClassifier if task == "classification" else occfm.OCCFMRegressor
        rows, targets = samples.examples(task, 3000, seed=0)
        model = kind(solver=solver).partial_fit(rows, targets)
        assert solver == "linear" or model.factors().u.any(), "it must have learned interactions"
        model.save(folder / f"{name}.safetensors")
        expected[name] = samples.scores(model)
        if name == samples.PICKLED:
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
    return expected


def record_mapped(folder):
    """A model that a backtest learned from nested records, with the mapping that a scorer applies."""
    model = folder / "model.safetensors"
    with tempfile.TemporaryDirectory() as scratch:
        config, data = Path(scratch, "occfm.toml"), Path(scratch, "requests.jsonl")
        config.write_text(samples.MAPPING)
        data.write_text("".join(json.dumps(record) + "\n" for record in samples.requests(1500, seed=0)))
        finished = backtest("--data", data, "--config", config, "--label", "ads.label", "--save-model", model)
    assert finished.status == 0, finished.err
    return occfm.Scorer.load(model).score(samples.requests(20, seed=1)).tolist()


def record_forecasts(folder):
    """A `hedged` model, pickled with the forecasts whose labels it has yet to learn."""
    rows, targets = samples.examples("classification", 1000, seed=0)
    model = occfm.OCCFMClassifier(solver="hedged", rank=2).partial_fit(rows[:900], targets[:900])
    waiting = [
        (model.forecast_one(row), target) for row, target in zip(rows[900:], targets[900:], strict=True)
    ]
    (folder / "waiting.pickle").write_bytes(pickle.dumps((model, waiting)))
    return samples.scores(model)


def record_export(folder):
    rows, targets = samples.examples("classification", 300, seed=0)
    events = [
        messages.event(
            n, EPOCH_MS + n, categorical={"user": row["user"]}, numeric={"price": row["price"]}, incumbent=0.4
        )
        for n, row in enumerate(rows)
    ]
    labels = [
        messages.label(n, EPOCH_MS + n + 20, target, weight=2) for n, target in enumerate(targets[:280])
    ]
    with any_broker() as bootstrap, tempfile.TemporaryDirectory() as scratch:
        deployment = Deployment(bootstrap, scratch, {"labels.window": "50ms"}).create_topics(2)
        deployment.send(events, labels)
        backtest("--config", deployment.config, "--export", folder / "export")
    return backtest("--data", folder / "export", "--json").result


def record_merging(folder, monkeypatch):
    """Two shards. Shard 0's journal has every kind of action, and it has shares yet to absorb."""
    settings = samples.HISTORIES["merging"]
    simulation = Simulation(folder / "store", monkeypatch, **settings)
    rows, targets = samples.examples("classification", 100, seed=0)
    with tempfile.TemporaryDirectory() as scratch:
        occfm.OCCFMClassifier(rank=2).partial_fit(rows, targets).save(start := f"{scratch}/model")
        simulation.change(model={"warm_start": start}, labels={"window": "5m"})
        simulation.feed(100)
        simulation.run(simulation.start(0), simulation.start(1), polls=8)
    simulation.change(model={"warm_start": None}, labels=settings["labels"])
    # Retention takes four events that were never read.
    simulation.feed(100, 100)
    simulation.cluster.delete_before(simulation.names.features, 0, 54)
    shards = [simulation.start(0, accept_gap=True), simulation.start(1)]
    simulation.cluster.append(simulation.names.features, [{"key": b"bad", "value": b"\xff"}])
    simulation.run(*shards, polls=8)
    for action in ("freeze", "resume"):
        simulation.command(Command(action))
        simulation.run(*shards, polls=4)
    simulation.feed(60, 200)
    simulation.run(*shards, polls=8)
    simulation.feed(20, 260, labelled=False)
    simulation.run(*shards, polls=4)
    simulation.feed(60, 280)
    simulation.run(shards[1], polls=8)
    return save_history(folder, simulation, shards)


def record_implicit(folder, monkeypatch):
    """The checkpoint has open and clicked events. After it comes a label that is stamped far ahead."""
    simulation = Simulation(folder / "store", monkeypatch, **samples.HISTORIES["implicit"])

    def feed(first_id, shard, ahead_ms=0):
        numbers = range(first_id, first_id + 100)
        events = [messages.event(n, EPOCH_MS + 10 * n, categorical={"user": f"u{n % 7}"}) for n in numbers]
        clicks = [(n, EPOCH_MS + 10 * n + 30 + ahead_ms * (n % 100 == 60)) for n in numbers if n % 4 == 0]
        simulation.cluster.append(simulation.names.features, events)
        simulation.cluster.append(simulation.names.labels, [messages.label(n, ms, 1.0) for n, ms in clicks])
        simulation.run(shard, polls=8)

    feed(0, shard := simulation.start())
    shard.finish()
    feed(100, shard := simulation.start())
    feed(200, shard, ahead_ms=240_000)
    feed(300, shard)
    return save_history(folder, simulation, [shard])


def record_rollback(folder, monkeypatch):
    """The rollback and the freeze come after the last checkpoint."""
    simulation = Simulation(folder / "store", monkeypatch, checkpoint={"interval": "1h"})
    simulation.feed(100)
    simulation.run(shard := simulation.start(), polls=8)
    shard.finish()
    good = int(Path(shard.status.checkpoint_path).name.partition("-")[0])
    simulation.feed(80, 100)
    simulation.run(shard := simulation.start(), polls=8)
    simulation.command(Command("rollback", good))
    simulation.command(Command("freeze"))
    simulation.feed(60, 180, labelled=False)
    simulation.run(shard, polls=8)
    return save_history(folder, simulation, [shard])[0]


def record_steering(folder, monkeypatch):
    """Two shards become one. It changes its mapping, replays dead letters, promotes and publishes."""
    settings = samples.HISTORIES["steering"]
    monkeypatch.setattr("occfm_worker.engine.join.open_events.pending.SMALLEST_CHUNK_BYTES", 1024)
    narrow = {"features": {"fields": [{"path": "categorical.user"}, {"path": "categorical.item"}]}}
    simulation = Simulation(folder / "store", monkeypatch, **settings | {"shards": 2, "input": narrow})
    simulation.feed(300)
    simulation.survive({}, 12)
    reshard(simulation, 1)
    simulation.change(input=settings["input"], limits={"max_features": 4})
    send_wide(simulation, range(300, 310), EPOCH_MS + 300)
    simulation.feed(100, 310)
    simulation.run(shard := simulation.start(), polls=8)
    shard.finish()
    simulation.change(limits=settings["limits"])
    shard = simulation.start()
    for first, command in ((410, Command("replay")), (610, Command("promote", challenger="seeing"))):
        simulation.command(command)
        simulation.feed(200, first)
        simulation.run(shard, polls=12)
    assert simulation.predicted_ids() == list(range(810))
    scorer = occfm.Scorer.follow(str(folder / "store"), application="occfm")
    scores = scorer.score(samples.RECORDS).tolist()
    scorer.close()
    return {"totals": save_history(folder, simulation, [shard])[0], "scores": scores}


def save_history(folder, simulation, shards):
    names = simulation.names
    with (folder / "topics.jsonl").open("w") as lines:
        for topic in (names.features, names.labels, names.commands, names.journal, names.dead_letters):
            for message in simulation.cluster.read(topic):
                value, key = (each and each.decode("latin-1") for each in (message.value(), message.key()))
                line = [topic, message.partition(), message.offset(), value, key, message.timestamp()[1]]
                print(json.dumps(line), file=lines)
    (folder / "ids.json").write_text(json.dumps([simulation.cluster.name, simulation.cluster.topic_ids]))
    return [samples.totals(shard.state) for shard in shards]


def record(target, monkeypatch):
    for name, recorder in (
        ("models", record_models),
        ("mapped", record_mapped),
        ("forecasts", record_forecasts),
        ("backtest", record_export),
        ("merging", lambda folder: record_merging(folder, monkeypatch)),
        ("rollback", lambda folder: record_rollback(folder, monkeypatch)),
        ("implicit", lambda folder: record_implicit(folder, monkeypatch)),
        ("steering", lambda folder: record_steering(folder, monkeypatch)),
    ):
        (folder := target / name).mkdir(parents=True)
        (folder / "expected.json").write_text(json.dumps(recorder(folder), indent=1) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    try:
        with pytest.MonkeyPatch.context() as patch:
            # No later checkout is the build that wrote it.
            patch.setattr("occfm_worker.shard.shard.build_name", lambda: "recorded")
            record(target, patch)
    except BaseException:
        shutil.rmtree(target)
        raise
