"""A running application is changed and steered, on the simulated cluster, and a clean rerun agrees."""

import json
import logging
import random

import pytest

from occfm.storage.model_file import write_state
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command
from occfm_worker.shard.changes import promoted_tables
from occfm_worker.store.kept import KeptModels, retained_by_age
from tests.support import messages
from tests.support.simulation import Crash
from tests.support.streams import EPOCH_MS

USER, ITEM = ({"path": f"categorical.{name}"} for name in ("user", "item"))
CENSORED = {"model": {"ignore": ["item"]}, "challengers": {"seeing": {"ignore": [], "rank": 4}}}
FAST = {"step": {"max_records": 600, "max_bytes": 10**6}}


def test_the_mapping_and_the_rank_change_and_open_events_are_still_learned(simulate, caplog):
    caplog.set_level(logging.INFO)
    simulation = simulate(input={"features": {"fields": [USER]}})
    simulation.feed(200)
    events, labels = messages.clicks(100, EPOCH_MS + 200, 200)
    simulation.cluster.append(simulation.names.features, [each | {"partition": 0} for each in events])
    simulation.run(shard := simulation.start())
    assert shard.status.statistics.open_events == 100

    simulation.change(input={"features": {"fields": [ITEM]}}, model={"rank": 3})
    simulation.cluster.append(simulation.names.labels, [each | {"partition": 0} for each in labels])
    simulation.feed(100, 300)
    simulation.run(shard := simulation.start())
    assert "mapping adds categorical.item and drops categorical.user" in caplog.text
    assert "[model] now has rank = 3" in caplog.text
    assert shard.status.statistics.model.examples == 400 and simulation.predicted_ids() == list(range(400))
    simulation.assert_equals_a_clean_rerun(shard)
    simulation.assert_equals_a_clean_rerun(simulation.start())

    simulation.change(model={"solver": "linear"})
    with pytest.raises(UsageError, match=r"model\.solver was adaptive and is now linear.*as a challenger"):
        simulation.start()


def test_a_promotion_lasts_whether_or_not_the_file_is_brought_into_line(simulate, caplog):
    simulation = simulate(model={"rank": 2}, challengers={"plain": {"solver": "linear"}})
    simulation.feed(100)
    simulation.command(Command("promote", challenger="plain"))
    simulation.run(shard := simulation.start())

    def solvers():
        simulation.run(shard := simulation.start(), polls=8)
        return {
            name: (each.options.solver, each.summary().examples)
            for name, each in shard.state.engine.learners.items()
        }

    promoted = {"model": ("linear", 100), "linear": ("linear", 100), "plain": ("adaptive", 100)}
    assert solvers() == promoted and "other settings in force" in caplog.text
    lines = promoted_tables(simulation.settings, shard.state.in_force)
    assert lines == ["[model]", 'solver = "linear"', "rank = 2", "[challengers.plain]", 'solver = "adaptive"']

    caplog.clear()
    simulation.change(model={"solver": "linear"}, challengers={"plain": {"solver": "adaptive"}})
    assert solvers() == promoted and "other settings in force" not in caplog.text
    simulation.command(Command("promote", challenger="plain"))
    assert solvers()["model"] == ("adaptive", 100)
    simulation.tree["challengers"] = {}
    simulation.change()
    assert solvers() == {"model": ("adaptive", 100), "linear": ("linear", 100)}


@pytest.mark.parametrize("seed", range(2))
def test_two_shards_promote_a_better_challenger_once_through_crashes(simulate, seed, monkeypatch):
    monkeypatch.setattr("occfm_worker.engine.monitors.comparison._FEWEST_EXAMPLES", 1024)
    challengers = {"seeing": CENSORED["challengers"]["seeing"] | {"promote": "auto"}}
    simulation = simulate(
        seed,
        shards=2,
        sharing={"interval": "100ms", "examples": 100},
        # The stream is periodic, so with either field the model would slowly catch up, by its history.
        model={"ignore": ["item", "user"]},
        challengers=challengers,
        **FAST,
    )
    simulation.cluster.largest_fetch = 2000
    simulation.feed(6000)
    chance = random.Random(seed)
    shards = {}

    def maybe_crash(_):
        if chance.random() < 0.01:
            raise Crash

    for operation in range(120):
        simulation.cluster.at = maybe_crash if operation < 90 else lambda _: None
        try:
            shards[operation % 2] = shards.get(operation % 2) or simulation.start(operation % 2)
            simulation.run(shards[operation % 2], polls=1)
        except Crash:
            shards[operation % 2] = None
    assert simulation.predicted_ids() == list(range(6000))
    assert len({shard.state.exchange.generation for shard in shards.values()}) == 1
    for shard in shards.values():
        assert shard.state.in_force.model.ignore == ()
        assert shard.state.in_force.challengers["seeing"].ignore == ("item", "user")
        simulation.assert_equals_a_clean_rerun(shard)


def test_challengers_merge_as_the_model_does(simulate):
    simulation = simulate(shards=2, sharing={"interval": "100ms", "examples": 50}, challengers={"twin": {}})
    simulation.feed(600)
    simulation.run(*(shards := [simulation.start(0), simulation.start(1)]))
    assert (
        shards[0].status.merges
        and shards[0].state.standings()["twin"].difference == 0 < shards[0].state.standings()["twin"].examples
    )


def test_shards_that_are_restarted_one_by_one_with_another_rank_merge_again(simulate, caplog):
    simulation = simulate(shards=2, sharing={"interval": "100ms", "examples": 50})
    shards = [simulation.start(0), simulation.start(1)]
    simulation.change(model={"rank": 3})
    for number in (0, 1):
        caplog.clear()
        simulation.run(*shards)
        shards[number] = simulation.start(number)
        simulation.feed(400, 400 * number)
        simulation.run(*shards)
        assert number == 1 or "cannot merge" in caplog.text
    caplog.clear()
    merges = shards[0].status.merges
    simulation.feed(400, 800)
    simulation.run(*shards)
    assert shards[0].status.merges > merges and "cannot merge" not in caplog.text
    simulation.assert_equals_a_clean_rerun(shards[0])


def test_the_guard_freezes_pins_and_is_cleared_by_a_rollback_to_its_pin(simulate, caplog):
    simulation = simulate(guard={"action": "freeze"}, checkpoint={"interval": "1h"}, partitions=1, **FAST)
    simulation.cluster.largest_fetch = 2000
    shard = simulation.start()
    sent = 0

    def feed(count, rate):
        nonlocal sent
        events, _ = messages.clicks(count, EPOCH_MS + sent, sent)
        chance = random.Random(sent)
        labels = [
            messages.label(n, EPOCH_MS + n + 5, float(chance.random() < rate))
            for n in range(sent, sent + count)
        ]
        simulation.cluster.append(simulation.names.features, events)
        simulation.cluster.append(simulation.names.labels, labels)
        sent += count
        simulation.run(shard, polls=count // 100)
        simulation.clock.seconds += 60
        simulation.run(shard, polls=2)
        return shard.state.version

    feed(3000, 0.1)
    feed(1000, 0.1)
    feed(2000, 0.9)
    statistics = shard.status.statistics
    store = KeptModels(simulation.settings.checkpoint, "occfm", 0)
    assert statistics.guard_tripped and statistics.frozen and 4000 < statistics.learned <= 5000
    [(version, who)] = store.pins().items()
    assert who == "guard" and 3000 <= store.model_at(version)[0].examples <= 4000
    assert "the rate of positives went from 0.1" in caplog.text and f"rollback {version}" in caplog.text

    shard = simulation.start()
    assert shard.status.statistics.guard_tripped and store.pins() == {version: "guard"}
    feed(1000, 0.1)
    simulation.command(Command("rollback", version))
    simulation.command(Command("resume"))
    feed(2000, 0.1)
    assert not shard.status.statistics.guard_tripped and not shard.status.statistics.frozen
    simulation.assert_equals_a_clean_rerun(shard)


def test_few_models_are_retained_however_long_the_application_runs():
    minute_ms = 60_000
    times = {}
    for minute in [*range(0, 40 * 1440, 20), *range(40 * 1440, 40 * 1440 + 90)]:
        times[f"{minute:09}"] = now_ms = minute * minute_ms
        kept = retained_by_age(times, now_ms, 30 * 1440 * minute_ms)
        times = {name: time_ms for name, time_ms in times.items() if name in kept}
    ages = [(now_ms - time_ms) / minute_ms for time_ms in times.values()]
    counts = [sum(low <= age < high for age in ages) for low, high in ((0, 60), (60, 1440), (1440, 10**6))]
    assert counts == [60, 23, 29] or counts == [60, 23, 30]


def test_a_pin_outlives_its_checkpoint_and_pruning(simulate):
    simulation = simulate(checkpoint={"keep": 1, "keep_models": "1ms"})
    store = KeptModels(simulation.settings.checkpoint, "occfm", 0)
    shard = simulation.start()

    def go_on(first):
        for round in range(first, first + 6):
            simulation.feed(20, 20 * round)
            simulation.clock.seconds += 60
            simulation.run(shard, polls=5)
        return {manifest.version for manifest in store.manifests()}

    simulation.feed(20, 1000)
    simulation.run(shard, polls=10)
    [checkpoint] = store.manifests()
    store.pin(checkpoint.version)
    assert checkpoint.version in go_on(0) and store.model_at(checkpoint.version)[0].examples == 20
    assert store.version_at(checkpoint.time_ms) == checkpoint.version
    with pytest.raises(UsageError, match="that old"):
        store.version_at(checkpoint.time_ms - 1)
    with pytest.raises(UsageError, match="version 999 is not in"):
        store.pin(999)
    store.unpin(checkpoint.version)
    assert checkpoint.version not in go_on(6) and not store.pins()


def test_a_warm_start_may_differ_in_rank_and_says_how_well_it_suits(simulate, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    teacher = simulate()
    teacher.feed(300)
    teacher.run(shard := teacher.start())
    write_state(shard.state.model_part()["model"], file := tmp_path / "model.safetensors")

    def pupil(application, first, **settings):
        caplog.clear()
        topics = {"features": teacher.names.features, "labels": teacher.names.labels}
        simulation = simulate(application=application, topics=topics, **settings)
        simulation.feed(100, first)
        simulation.run(shard := simulation.start())
        simulation.assert_equals_a_clean_rerun(shard)
        warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
        return {
            name: each.summary().examples for name, each in shard.state.engine.learners.items()
        }, json.dumps(warnings)

    warm = {"warm_start": str(file), "rank": 5}
    examples, warnings = pupil(
        "later", 300, model=warm, challengers={"copy": {}, "cold": {"from": "scratch"}}
    )
    assert examples == {"model": 400, "linear": 100, "copy": 400, "cold": 100}
    assert "knows 100% of" in caplog.text and warnings == "[]"
    examples, warnings = pupil("again", 0, challengers={"old": warm})
    assert (examples["model"], examples["old"]) == (100, 400) and "learned a second time" in warnings
    assert "knows 0%" in pupil("other", 300, model=warm, input={"features": {"fields": [USER]}})[1]
