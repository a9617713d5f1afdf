"""Today's code opens what every release has stored, and goes on from it. `record.py` made the samples."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import occfm
from occfm.solvers.adaptive.bins import QUARTILES, SIXTEENTHS
from occfm.storage.model_file import read_state
from tests.formats import samples
from tests.support.backtests import backtest
from tests.support.fake_kafka import Slot, Transaction
from tests.support.simulation import Simulation

RELEASES = sorted(Path(__file__).parent.glob("v*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    return request.param


since_format_2 = pytest.mark.parametrize(
    "released", RELEASES[1:], ids=lambda folder: folder.name, indirect=True
)


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture
def history(released, tmp_path, monkeypatch):
    def load(name):
        store = shutil.copytree(released / name / "store", tmp_path / "store")
        simulation = Simulation(store, monkeypatch, **samples.HISTORIES[name])
        if (ids := released / name / "ids.json").exists():
            simulation.cluster.name, topic_ids = json.loads(ids.read_text())
            simulation.cluster.topic_ids |= topic_ids
        for line in (released / name / "topics.jsonl").read_text().splitlines():
            # The samples of format 1 have no keys or times.
            topic, partition, offset, value, key, time_ms = [*json.loads(line), None, 0][:6]
            log = simulation.cluster.logs[topic, partition]
            log.start = log.start if log.slots else offset
            log.slots += [Slot(None, Transaction("committed"))] * (offset - len(log.slots))
            record = {"partition": partition, "value": value.encode("latin-1"), "timestamp": time_ms}
            simulation.cluster.append(topic, [record | {"key": key and key.encode("latin-1")}])
        return simulation, expected_in(released / name)

    return load


def assert_recovered(shard, expected):
    """The join must give the release's results. A better learner may score the repeated steps otherwise."""
    totals = samples.totals(shard.state)
    for outcome in {"lost", "not_shown"} - set(expected.get("join", ())):  # Formats 1 and 2 had none.
        assert totals["join"].pop(outcome) == 0
    assert {name: totals[name] for name in expected} == expected | {
        "loss": pytest.approx(expected["loss"], rel=0.25),
    }


def loss(model, rows, targets):
    if hasattr(model, "predict_proba"):
        return -np.log(model.predict_proba(rows)[np.arange(len(rows)), targets]).mean()
    return np.mean((model.predict(rows) - targets) ** 2)


@pytest.mark.parametrize("name", samples.MODELS)
def test_a_model_file_gives_its_scores_and_learns_on(released, name, tmp_path):
    model = occfm.load(released / "models" / f"{name}.safetensors")
    assert samples.scores(model) == pytest.approx(expected_in(released / "models")[name], abs=1e-4)
    model.save(tmp_path / "again")
    assert samples.scores(occfm.load(tmp_path / "again")) == samples.scores(model)

    task = samples.MODELS[name][1]
    held_out = samples.examples(task, 1000, seed=2)
    before = loss(model, *held_out)
    # What it had learned must survive the first new steps, which a wrongly migrated step size would undo.
    for seed, count in ((3, 20), (4, 2000)):
        assert loss(model.partial_fit(*samples.examples(task, count, seed)), *held_out) < 1.15 * before
    assert samples.scores(occfm.load(tmp_path / "again")) != samples.scores(model)


def test_a_pickled_estimator_gives_its_scores_and_learns_on(released):
    model = pickle.loads((released / "models" / f"{samples.PICKLED}.pickle").read_bytes())
    twin = occfm.load(released / "models" / f"{samples.PICKLED}.safetensors")
    assert samples.scores(model) == samples.scores(twin)
    more = samples.examples("classification", 200, seed=3)
    assert samples.scores(model.partial_fit(*more)) == samples.scores(twin.partial_fit(*more))


@since_format_2
def test_a_mapped_model_scores_raw_records_as_it_did(released):
    scorer = occfm.Scorer.load(released / "mapped" / "model.safetensors")
    scores = scorer.score(samples.requests(20, seed=1))
    assert scores.tolist() == pytest.approx(expected_in(released / "mapped"), abs=1e-5)


@since_format_2
def test_pickled_forecasts_are_learned_from_when_their_labels_come(released):
    model, waiting = pickle.loads((released / "forecasts" / "waiting.pickle").read_bytes())
    assert samples.scores(model) == pytest.approx(expected_in(released / "forecasts"), abs=1e-4)
    held_out = samples.examples("classification", 1000, seed=2)
    before = loss(model, *held_out)
    for forecast, label in waiting:
        model.learn_from(forecast, label)
    assert before != loss(model, *held_out) < 1.15 * before


def test_an_export_replays(released):
    result, expected = (
        backtest("--data", released / "backtest" / "export", "--json").result,
        expected_in(released / "backtest"),
    )
    for key in ("events", "predictions", "labels", "examples", "open_events"):
        assert result[key] == expected[key]
    assert result["join"].items() >= expected["join"].items()
    bins = (QUARTILES + SIXTEENTHS) * (released.name == "v1")
    assert result["model"]["features"] == expected["model"]["features"] + bins
    for name in ("incumbent", "constant"):
        assert result["candidates"][name]["log_loss"] == pytest.approx(
            expected["candidates"][name]["log_loss"]
        )


def test_a_shard_recovers_through_a_rollback_and_a_freeze(history):
    simulation, expected = history("rollback")
    shard = simulation.start()
    assert shard.status.checkpoint_path and 0 < shard.status.replayed_steps < expected["version"]
    assert_recovered(shard, expected)
    simulation.feed(20, first_id=240)
    simulation.run(shard)
    assert simulation.predicted_ids() == list(range(240, 260))


@pytest.mark.parametrize("checkpoints", [True, False])
def test_windows_close_in_a_replay_as_they_did_live(history, checkpoints, tmp_path):
    simulation, (expected,) = history("implicit")
    if not checkpoints:
        shutil.rmtree(tmp_path / "store")
    shard = simulation.start()
    assert (shard.status.replayed_steps < expected["version"]) == checkpoints
    assert_recovered(shard, expected)


@pytest.mark.parametrize("checkpoints", [True, False])
def test_merging_shards_recover_and_absorb_the_shares_that_were_waiting(history, checkpoints, tmp_path):
    simulation, expected = history("merging")
    waiting = sorted(tmp_path.glob("store/occfm/shard-1/shares/0/*.safetensors"))
    assert len(read_state(waiting[-1]).arrays["keys"])
    for folder in [] if checkpoints else tmp_path.glob("store/*/*/checkpoints"):
        shutil.rmtree(folder)
    # Shard 0's first steps took records that retention has since removed.
    shards = [simulation.start(0, accept_gap=not checkpoints), simulation.start(1)]
    for shard, totals in zip(shards, expected, strict=True):
        assert_recovered(shard, totals)
    assert expected[0]["absorbed"] < expected[1]["shared"]

    simulation.feed(100, first_id=340)
    simulation.run(*shards)
    assert simulation.predicted_ids() == [*range(280, 340, 2), *range(340, 440)]
    first, second = (samples.totals(shard.state) for shard in shards)
    assert first["absorbed"] == second["shared"] and second["absorbed"] == first["shared"]
    assert first["learned"] + second["learned"] == sum(each["learned"] for each in expected) + 130
    assert first["loss"] - expected[0]["loss"] < 80 * np.log(2), "the merged model knows the clicks"


@since_format_2
def test_a_steered_application_is_followed_and_recovered(history, tmp_path):
    simulation, expected = history("steering")
    scorer = occfm.Scorer.follow(str(tmp_path / "store"), application="occfm")
    assert scorer.score(samples.RECORDS).tolist() == pytest.approx(expected["scores"], abs=1e-5)
    scorer.close()
    shard = simulation.start()
    assert shard.status.replayed_steps and shard.state.in_force.model.ignore == ()
    assert_recovered(shard, expected["totals"])
    simulation.feed(1000, first_id=810)
    simulation.run(shard, polls=60)
    assert simulation.predicted_ids() == list(range(810, 1810))
    assert shard.status.statistics.examples > 810, "the events that were open have been closed"
