import pytest

from occfm.solvers.saving import load_model
from occfm_worker.formats.command import Command
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.store import CheckpointStore
from tests.support import messages
from tests.support.backtests import backtest
from tests.support.deployment import Deployment, now_ms
from tests.support.topics import drop_before, new_topic, produce, read_topic
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def live(bootstrap, tmp_path_factory):
    """A real run of 3,000 events, with a dead letter, a restart, and a freeze for the last third."""
    settings = {"step.max_records": 300, "checkpoint.interval": "1h", "checkpoint.max_replay": "1h"}
    with Deployment(bootstrap, tmp_path_factory.mktemp("live"), settings) as deployment:
        start_ms = now_ms() - 60_000
        deployment.create_topics(2).send([{"key": b"bad", "value": b"\xff"}])
        deployment.send(*messages.clicks(1000, start_ms))
        worker = deployment.start()
        deployment.predictions(1000)
        worker.stop()
        worker = deployment.start()
        deployment.send(*messages.clicks(1000, start_ms + 2000, first_id=1000))
        deployment.predictions(2000)
        produce(bootstrap, deployment.topics.commands, [{"value": Command("freeze").encode()}])
        wait_for(lambda: "applies the command freeze" in worker.log.read_text(), "the freeze")
        deployment.send(*messages.clicks(1000, start_ms + 4000, first_id=2000))
        deployment.predictions(3000)
        worker.stop()
        yield deployment


def run(deployment, *flags):
    return backtest("--config", deployment.config, *flags, "--json")


def republished(live, change):
    """The flag for a copy of the predictions topic, after `change` has had the list of its records."""
    records = [
        messages.decode("prediction", m.value()) for m in read_topic(live.bootstrap, live.topics.predictions)
    ]
    records.sort(key=lambda record: record["model_version"])
    change(records)
    topic = new_topic(live.bootstrap)
    produce(live.bootstrap, topic, [{"value": messages.encode("prediction", record)} for record in records])
    return topic


def test_it_repeats_the_run_and_finds_every_prediction(live, tmp_path):
    model, report = tmp_path / "model.safetensors", tmp_path / "report.html"
    done = run(live, "--journal", "--save-model", model, "--report", report)
    found = done.result
    assert "published predictions: 3,000 identical" in done.err
    assert (found["events"], found["journal"]["identical"], found["dead_letters"]) == (3000, 3000, 1)
    assert found["examples"] <= 2000 < found["candidates"]["model"]["examples"]
    store = CheckpointStore(CheckpointSettings(store=live.settings["checkpoint.store"]), live.application, 0)
    kept, repeated = store.load_part(store.manifests()[0], "model").part("learner"), load_model(model).state()
    assert {name: a.tobytes() for name, a in kept.arrays.items()} == {
        name: a.tobytes() for name, a in repeated.arrays.items()
    }
    assert "3,000 identical" in report.read_text() and "user=u" in report.read_text()


def test_it_can_begin_at_a_checkpoint(live, tmp_path):
    found = run(live, "--journal", "--checkpoint", "oldest", "--predictions", tmp_path / "out.csv").result
    assert (found["events"], found["journal"]["identical"]) == (2000, 2000)
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 2001
    model, linear = (found["candidates"][name] for name in ("model", "linear"))
    assert found["regret"]["linear"] == pytest.approx(
        model["examples"] * (model["log_loss"] - linear["log_loss"])
    )


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("different", lambda records: records[1500].update(score=records[1500]["score"] + 1e-12)),
        ("missing", lambda records: records.pop(1500)),
        ("unexpected", lambda records: records.insert(1500, records[1500])),
    ],
)
def test_one_wrong_prediction_fails_it(live, kind, change):
    done = run(live, "--journal", "--set", f"topics.predictions={republished(live, change)}")
    assert done.status == 1
    faults = {name: done.json["journal"][name] for name in ("different", "missing", "unexpected")}
    assert faults == dict.fromkeys(faults, 0) | {kind: 1}
    assert "are not the repeated ones: in step" in done.err


def test_predictions_that_retention_removed_are_no_fault(live):
    topic = republished(live, lambda records: None)
    drop_before(live.bootstrap, topic, 700)
    found = run(live, "--journal", "--set", f"topics.predictions={topic}").result
    assert (found["journal"]["expired"], found["journal"]["identical"]) == (700, 2300)


def test_a_journal_without_its_start_points_to_the_checkpoints(live):
    topic = new_topic(live.bootstrap)
    produce(
        live.bootstrap, topic, [{"value": m.value()} for m in read_topic(live.bootstrap, live.topics.journal)]
    )
    drop_before(live.bootstrap, topic, 2)
    done = run(live, "--journal", "--set", f"topics.journal={topic}")
    assert (done.status, "Try --checkpoint oldest" in done.err) == (1, True)


def test_a_range_can_start_from_a_checkpoint_and_warns_if_that_has_seen_it(live):
    by_default = run(live, "--checkpoint", "oldest").result
    assert by_default["events"] == 2000 and not any(
        "has already seen" in each for each in by_default["warnings"]
    )
    seen = run(live, "--checkpoint", "oldest", "--from", "0").result
    assert "has already seen" in seen["warnings"][0]
    assert seen["log_loss"] < run(live).result["log_loss"]
    unseen = run(live, "--checkpoint", "oldest", "--from", "700").result
    assert unseen["events"] > 0
    assert not any("has already seen" in warning for warning in unseen["warnings"])
    assert "choose from" in run(live, "--checkpoint", "99999").err
