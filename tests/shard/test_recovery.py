"""One test for each failure in docs/reference/guarantees.md, and for changes of settings."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from occfm.solvers.saving import save_model
from occfm_worker.codecs.avro.schemas import schema_text
from occfm_worker.errors import UsageError
from occfm_worker.kafka.reader import Gap
from occfm_worker.kafka.transactions import Aborted, Fenced
from occfm_worker.shard.build import build_name
from tests.support import messages
from tests.support.streams import EPOCH_MS, fingerprint, model_of

RARELY = {"interval": "1h"}


def after_a_crash(simulate, **settings):
    simulation = simulate(**{"checkpoint": RARELY} | settings)
    simulation.feed(200)
    shard = simulation.start()
    simulation.run(shard)
    assert simulation.predicted_ids() == list(range(200))
    return simulation, shard


def rewrite_journal(simulation, **fields):
    for slot in simulation.cluster.logs[simulation.names.journal, 0].slots:
        if slot.fields:
            slot.fields["value"] = json.dumps(json.loads(slot.fields["value"]) | fields).encode()


def test_an_aborted_step_is_left_to_a_new_producer(simulate):
    simulation, shard = after_a_crash(simulate)
    failures = [KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT, txn_requires_abort=True))]

    def fail_once(point):
        if point == "before commit" and failures:
            raise failures.pop()

    simulation.cluster.at = fail_once
    simulation.feed(50, 200)
    with pytest.raises(Aborted):
        simulation.run(shard)
    simulation.run(simulation.start())
    assert simulation.predicted_ids() == list(range(250))


def test_a_zombie_publishes_nothing(simulate):
    simulation, zombie = after_a_crash(simulate)
    successor = simulation.start()
    simulation.feed(50, 200)
    with pytest.raises(Fenced):
        simulation.run(zombie)
    simulation.run(successor)
    assert simulation.predicted_ids() == list(range(250))


def test_another_digest_is_fatal_on_the_same_build(simulate):
    simulation, _ = after_a_crash(simulate)
    rewrite_journal(simulation, digest=1)
    with pytest.raises(Gap, match="step 1 gave other scores"):
        simulation.start()


def test_another_digest_is_counted_on_another_build_and_followed_by_a_checkpoint(simulate):
    simulation, crashed = after_a_crash(simulate)
    rewrite_journal(simulation, digest=1, build="older")
    shard = simulation.start()
    assert shard.status.digest_mismatches == crashed.state.version
    simulation.run(shard)
    assert len(simulation.read("models")) == 1


def test_a_journal_from_a_later_release_is_refused(simulate):
    simulation, _ = after_a_crash(simulate)
    rewrite_journal(simulation, format=99)
    with pytest.raises(UsageError, match="format version 99"):
        simulation.start()


def compact(simulation):
    simulation.cluster.logs[simulation.names.labels, 1].slots[7].fields = None


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (
            lambda s: s.cluster.delete_before(s.names.features, 0, 30),
            "from topic occfm.features, partition 0",
        ),
        (compact, "from topic occfm.labels, partition 1"),
        (lambda s: s.cluster.delete_before(s.names.journal, 0, 4), "step 0 is followed by step 3"),
        (lambda s: s.cluster.logs.pop((s.names.journal, 0)), "was committed, but the journal"),
    ],
)
def test_a_gap_stops_the_shard_until_it_is_accepted(simulate, damage, named):
    simulation, crashed = after_a_crash(simulate)
    damage(simulation)
    simulation.feed(50, 200)
    with pytest.raises(Gap, match=named):
        simulation.start()
    shard = simulation.start(accept_gap=True)
    simulation.run(shard)
    assert simulation.predicted_ids() == list(range(250))
    assert simulation.read("predictions")[-1]["model_version"] > crashed.state.version
    assert fingerprint(simulation.start().state.engine.state()) == fingerprint(shard.state.engine.state())


def test_unread_records_lost_to_retention_are_a_gap(simulate):
    simulation, shard = after_a_crash(simulate)
    shard.finish()
    simulation.feed(50, 200)
    simulation.cluster.delete_before(simulation.names.features, 0, 110)
    with pytest.raises(Gap, match="runs from offset 110 to 125, and the next record to read was at 100"):
        simulation.start()
    simulation.run(simulation.start(accept_gap=True))
    assert simulation.predicted_ids() == [n for n in range(250) if n not in range(200, 220, 2)]


@pytest.mark.parametrize(
    ("start", "first"),
    [("earliest", 0), ("latest", 20), (datetime.fromtimestamp(EPOCH_MS / 1000 + 5, UTC), 5)],
)
def test_a_shard_with_no_history_begins_where_start_says(simulate, start, first):
    simulation = simulate(partitions=1, start=start)
    events, _ = messages.clicks(20, EPOCH_MS)
    simulation.cluster.append(
        simulation.names.features, [e | {"timestamp": EPOCH_MS + 1000 * n} for n, e in enumerate(events)]
    )
    simulation.run(simulation.start(), polls=1)
    simulation.feed(10, 20)
    simulation.run(simulation.start())
    assert simulation.predicted_ids() == list(range(first, 30))


def test_an_oversized_dead_letter_is_truncated(simulate):
    simulation = simulate()
    simulation.cluster.append(simulation.names.features, [{"value": b"\xff" * 900_000}])
    simulation.run(simulation.start())
    (letter,) = simulation.read("dead_letters")
    assert len(letter["value"]) < 500_000 < letter["value_length"] == 900_000


def test_a_clean_stop_announces_a_checkpoint_and_leaves_no_records_to_repeat(simulate):
    simulation, shard = after_a_crash(simulate)
    shard.finish()
    (announced,) = simulation.read("models")
    assert announced["model_version"] == shard.state.version - 1
    assert Path(announced["model"]).is_file()
    for topic in (simulation.names.features, simulation.names.labels):
        simulation.cluster.delete_before(topic, 0, 100)
    assert fingerprint(simulation.start().state.engine.state()) == fingerprint(shard.state.engine.state())


def test_a_corrupt_checkpoint_is_passed_over_for_the_one_before(simulate, caplog):
    simulation, crashed = after_a_crash(simulate, checkpoint={"interval": "100ms"})
    newest = Path(simulation.read("models")[-1]["model"])
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    shard = simulation.start()
    assert shard.status.corrupt_checkpoints == 1
    assert "passing over a corrupt checkpoint" in caplog.text
    assert fingerprint(shard.state.engine.state()) == fingerprint(crashed.state.engine.state())


def test_steps_are_repeated_under_the_settings_of_their_time(simulate):
    simulation, crashed = after_a_crash(simulate)
    simulation.change(
        labels={"negative_rate": 0.5, "window": "20ms"}, model={"radius": 0.5, "max_features": 16}
    )
    shard = simulation.start()
    assert fingerprint(shard.state.engine.state()) == fingerprint(crashed.state.engine.state())
    simulation.feed(200, 200)
    simulation.run(shard)
    statistics = shard.state.engine.statistics()
    assert statistics.learned < statistics.examples == 400
    assert statistics.model.nuclear_norm <= statistics.model.radius == 0.5
    simulation.assert_equals_a_clean_rerun(shard)


@pytest.mark.parametrize("stopped_cleanly", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": {"solver": "linear"}}, "model.solver was adaptive and is now linear"),
        ({"labels": {"mode": "implicit"}}, "labels.mode was explicit"),
        ({"task": "regression"}, "task"),
        ({"shards": 2}, "has shards = 1"),
    ],
)
def test_settings_that_would_change_the_meaning_of_the_state_are_refused(
    simulate, change, named, stopped_cleanly
):
    simulation, shard = after_a_crash(simulate)
    if stopped_cleanly:
        shard.finish()
    simulation.change(**change)
    with pytest.raises(UsageError, match=named):
        simulation.start()


def test_a_warm_start_survives_the_loss_of_its_file(simulate, tmp_path):
    simulation, teacher = after_a_crash(simulate)
    save_model(teacher.state.engine.learner, file := tmp_path / "model.safetensors")
    simulation.cluster = type(simulation.cluster)()
    simulation.change(application="pupil", model={"warm_start": str(file), "solver": "fm"})
    with pytest.raises(UsageError, match="warm_start has solver = adaptive, but the settings say fm"):
        simulation.start()
    simulation.change(model={"solver": "adaptive"})
    simulation.run(simulation.start(), polls=1)
    file.unlink()
    teacher.state.engine.learner.void_snapshots()
    assert model_of(simulation.start().state.engine) == model_of(teacher.state.engine)


def test_added_partitions_are_read_from_their_beginning(simulate):
    simulation, _ = after_a_crash(simulate)
    simulation.partitions = 3
    simulation.change(start="latest")
    simulation.feed(60, 200)
    simulation.run(shard := simulation.start())
    assert simulation.predicted_ids() == list(range(260))
    simulation.assert_equals_a_clean_rerun(shard)


def own_schema(simulation, path):
    path.write_text(schema_text("event"))
    simulation.change(input={"features": {"schema_file": str(path)}})


@pytest.mark.parametrize("written_as", [1, 2])
def test_a_schema_file_that_was_renamed_is_not_needed(simulate, tmp_path, written_as):
    simulation = simulate(checkpoint=RARELY)
    own_schema(simulation, tmp_path / "first.avsc")
    simulation.feed(200)
    simulation.run(crashed := simulation.start())
    (tmp_path / "first.avsc").unlink()
    own_schema(simulation, renamed := tmp_path / "second.avsc")
    if written_as == 1:
        rewrite_journal(simulation, settings=crashed.state.values()["settings"] | {"schemas": ""})
    else:  # With the text in the journal, the producers may even have moved on to another layout.
        schema = json.loads(renamed.read_text())
        renamed.write_text(json.dumps(schema | {"fields": schema["fields"][::-1]}))
    assert fingerprint(simulation.start().state.engine.state()) == fingerprint(crashed.state.engine.state())


def test_an_unknown_setting_in_the_journal_is_named(simulate):
    simulation, crashed = after_a_crash(simulate)
    settings = crashed.state.values()["settings"]
    rewrite_journal(simulation, settings=settings | {"labels": settings["labels"] | {"patience": 3}})
    with pytest.raises(UsageError, match=r"step 1 .* labels\.patience, which this release does not have"):
        simulation.start()


def test_no_name_leads_out_of_the_store(simulate, tmp_path):
    simulation, crashed = after_a_crash(simulate)
    save_model(crashed.state.engine.learner, tmp_path / "model.safetensors")
    rewrite_journal(simulation, actions=[{"do": "adopt", "name": "../../../.."}])
    with pytest.raises(Gap, match="no file of the store is called"):
        simulation.start()
    with pytest.raises(ValueError, match="cannot be only dots"):
        simulation.change(application="..")


def test_a_bugs_value_error_is_not_taken_for_bad_input(simulate, monkeypatch):
    simulation, shard = after_a_crash(simulate)
    monkeypatch.setattr(shard.state.engine, "step", lambda *_: int("a bug"))
    simulation.feed(10, 200)
    with pytest.raises(ValueError, match="a bug"):
        simulation.run(shard)


def test_the_build_is_named_for_the_features_that_numba_compiles_for(monkeypatch):
    usual = build_name.__wrapped__()
    monkeypatch.setattr("numba.config.CPU_FEATURES", "-avx2")
    assert build_name.__wrapped__() != usual


@pytest.mark.parametrize("state", ["running", "crashed", "stopped"])
@pytest.mark.parametrize("regrown", [0, 20, 50, 150])
def test_after_a_truncation_each_event_gets_one_prediction(simulate, state, regrown):
    simulation, shard = after_a_crash(simulate, partitions=1)
    if state == "stopped":
        shard.finish()
    simulation.cluster.truncate(simulation.names.features, 0, 150)
    simulation.feed(regrown, 200)
    with pytest.raises(Gap):
        if state == "running":
            simulation.run(shard)  # Grown back to the very same offset, it shows with the next record.
            simulation.feed(1, 200 + regrown)
            regrown += 1
            simulation.run(shard)
        else:
            simulation.start()
    simulation.run(shard := simulation.start(accept_gap=True))
    assert simulation.predicted_ids() == list(range(200 + regrown))
    assert shard.status.statistics.join["duplicate_event"] == 0
    assert simulation.start().state.positions == shard.state.positions


def test_a_journal_that_is_created_again_leaves_the_offsets_to_go_by(simulate):
    simulation, _ = after_a_crash(simulate, checkpoint={"interval": "200ms"})
    simulation.cluster.recreate(simulation.names.journal)
    simulation.feed(50, 200)
    with pytest.raises(Gap, match=r"occfm\.journal was deleted and created again"):
        simulation.start()
    simulation.run(simulation.start(accept_gap=True))
    assert simulation.predicted_ids() == list(range(250))


def test_a_journal_that_is_truncated_under_a_running_shard_is_made_good_by_a_checkpoint(simulate):
    simulation, shard = after_a_crash(simulate)
    simulation.cluster.truncate(simulation.names.journal, 0, 2)
    simulation.feed(50, 200)
    simulation.run(shard)
    assert fingerprint(simulation.start().state.engine.state()) == fingerprint(shard.state.engine.state())


def test_with_neither_journal_nor_offsets_the_operator_must_say_where_to_go_on(simulate):
    simulation, shard = after_a_crash(simulate)
    shard.finish()
    simulation.feed(50, 200)
    simulation.run(simulation.start())
    cluster = simulation.cluster
    journal = simulation.names.journal
    cluster.delete_before(journal, 0, len(cluster.logs[journal, 0].slots))
    chosen = {place: TopicPartition(*place, each.offset) for place, each in cluster.offsets.items()}
    cluster.offsets = {}
    with pytest.raises(UsageError, match="could repeat predictions"):
        simulation.start(accept_gap=True)
    cluster.offsets = chosen
    simulation.feed(50, 250)
    simulation.run(simulation.start(accept_gap=True))
    assert simulation.predicted_ids() == list(range(300))


@pytest.mark.parametrize("same_id", [False, True])
def test_no_flag_lets_another_cluster_use_the_store(simulate, same_id):
    simulation, shard = after_a_crash(simulate)
    if same_id:
        shard.finish()
    first = simulation.cluster
    simulation.cluster = type(simulation.cluster)()
    if same_id:
        simulation.cluster.name = first.name
    with pytest.raises(UsageError, match="Give each cluster its own"):
        simulation.start(accept_gap=True)


def test_a_checkpoint_and_a_delta_with_right_checksums_and_a_short_array_are_passed_over(simulate, caplog):
    def shortened(state):
        name = next(name for name in state.arrays if name.endswith("weights"))
        return state._replace(arrays=state.arrays | {name: state.arrays[name][:-1]})

    simulation = simulate(shards=2, checkpoint=RARELY, sharing={"examples": 10**6})
    simulation.feed(200)
    simulation.run(crashed := simulation.start(0), peer := simulation.start(1))
    checkpoint = crashed.state.checkpoint()
    parts = checkpoint.parts | {"model": shortened(checkpoint.parts["model"])}
    simulation.context(0).store.write(replace(checkpoint, parts=parts))
    simulation.context(1).store.deltas.put(0, 0, shortened(peer.state.engine.learner.take_delta()))
    simulation.run(shard := simulation.start(0))
    assert shard.status.corrupt_checkpoints == 1
    assert "of shard 1, for model: the stored state is unsound" in caplog.text
    assert fingerprint(shard.state.engine.state()) == fingerprint(crashed.state.engine.state())
