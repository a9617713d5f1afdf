"""Changes to the count of shards, and crashes at every point of one."""

import random
import shutil

import numpy as np
import pytest

from occfm.features.keys import category_key
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.command import Command, packed_keys
from occfm_worker.retrier import Retrier
from occfm_worker.shard.admin import origins
from occfm_worker.shard.admin.resharding import Resharding, present_shards
from occfm_worker.shard.context import ShardContext
from tests.support import messages
from tests.support.simulation import Crash, Simulation
from tests.support.streams import EPOCH_MS

PARTITIONS = 6
SETTINGS = {
    "partitions": PARTITIONS,
    "sharing": {"interval": "0s", "examples": 20},
    "model": {"min_labels": 0},
}


def reshard(simulation, shards, require_stopped=lambda: None):
    def context_of(number, count):
        settings = simulation.settings.model_copy(update={"shards": count})
        return ShardContext(settings, number, cluster=simulation.cluster, retrier=Retrier(simulation.clock))

    counts = dict.fromkeys(simulation.names.by_role, PARTITIONS)
    result = Resharding(context_of, counts, require_stopped).run(
        present_shards(context_of, PARTITIONS), shards
    )
    simulation.change(shards=shards)
    return result


def send(simulation, role, ids, first_ms=EPOCH_MS):
    records = messages.clicks(len(ids), first_ms + ids[0], ids[0])[role == "labels"]
    simulation.cluster.append(
        getattr(simulation.names, role),
        [each | {"partition": int(each["key"]) % PARTITIONS} for each in records],
    )


def run(simulation, polls=25):
    """Ends as a kill would."""
    shards = {}
    simulation.survive(shards, polls)
    return shards


def matched(shards):
    """Since the shards were recovered."""
    statuses = [shard.status for shard in shards.values()]
    return sum(each.statistics.join["matched"] - each.inherited.join["matched"] for each in statuses)


def test_open_events_and_early_labels_meet_their_partners_through_any_counts(simulate, monkeypatch):
    monkeypatch.setattr(origins, "_FIRST_STRETCH", 4)
    simulation = simulate(**SETTINGS)
    first = 0
    run(simulation, 1)
    for shards in (4, 2, 3, 1, 4):
        open_ids = range(first + 60, first + 120)
        early_ids = range(first + 120, first + 150)
        simulation.feed(60, first)
        send(simulation, "features", open_ids)
        send(simulation, "labels", early_ids)
        newest = max(shard.state.version for shard in run(simulation).values())
        result = reshard(simulation, shards)
        assert (result.open_events, result.unplaced, result.version) == (60, 0, newest + 1)

        send(simulation, "labels", open_ids)
        send(simulation, "features", early_ids)
        running = run(simulation)
        assert matched(running) == 90
        assert all(shard.status.statistics.open_events == 0 for shard in running.values())
        versions = [
            each["model_version"]
            for each in simulation.read("predictions")
            if int(each["event_id"]) in early_ids
        ]
        assert min(versions) > result.version
        first += 150
    assert simulation.predicted_ids() == list(range(first))
    simulation.feed(600, first)
    for shard in run(simulation, 40).values():
        assert shard.status.merges
        simulation.assert_equals_a_clean_rerun(shard)


def test_in_implicit_mode_each_open_event_is_learned_once_by_its_own_outcome(simulate):
    simulation = simulate(shards=2, labels={"mode": "implicit", "window": "2s", "idle": "3s"}, **SETTINGS)
    send(simulation, "features", range(120))
    clicks = [
        messages.label(n, EPOCH_MS + n + 5, 1.0) | {"partition": n % PARTITIONS} for n in range(0, 120, 5)
    ]
    simulation.cluster.append(simulation.names.labels, clicks[:12])
    run(simulation, 10)
    reshard(simulation, 3)
    simulation.cluster.append(simulation.names.labels, clicks[12:])
    shards = run(simulation, 80)
    outcomes = [shard.status.statistics.join for shard in shards.values()]
    assert [sum(each[name] for each in outcomes) for name in ("matched", "negative")] == [24, 96]


def test_what_every_shard_learned_carries_over_even_if_it_was_never_merged(simulate):
    simulation = simulate(shards=2, **SETTINGS | {"sharing": {"examples": 10**6}})

    def event(n, time_ms):
        return messages.event(n, time_ms, categorical={"user": f"u{n % 4}"}) | {"partition": n % 2}

    for n in range(400):  # Each shard has two users of its own, one of whom always clicks.
        simulation.cluster.append(simulation.names.features, [event(n, EPOCH_MS + n)])
        label = messages.label(n, EPOCH_MS + n + 1, float(n % 4 >= 2))
        simulation.cluster.append(simulation.names.labels, [label | {"partition": n % 2}])
    run(simulation)
    assert reshard(simulation, 1).merged
    simulation.cluster.append(simulation.names.features, [event(n, EPOCH_MS + 1000) for n in range(400, 404)])
    run(simulation, 10)
    last = sorted(simulation.read("predictions"), key=lambda each: int(each["event_id"]))[400:]
    np.testing.assert_allclose([each["probability"] for each in last], [0, 0, 1, 1], atol=0.2)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_after_a_crash_at_any_point_it_can_be_run_again_or_the_workers_started(
    tmp_path, monkeypatch, before, after
):
    def attempt(fatal, again):
        simulation = Simulation(
            tmp_path / f"{fatal}-{again}",
            monkeypatch,
            shards=before,
            **SETTINGS | {"model": {"solver": "linear"}},
        )
        send(simulation, "features", range(36))
        run(simulation, 4)
        points = []

        def crash(point):
            points.append(point)
            if len(points) == fatal:
                raise Crash

        simulation.cluster.at = crash
        try:
            reshard(simulation, after)
        except Crash:
            simulation.calm()
            if again:
                reshard(simulation, after)
            elif "after commit" in points:
                simulation.change(shards=after)
        simulation.calm()
        send(simulation, "labels", range(36))
        send(simulation, "features", range(36, 48))
        assert matched(run(simulation, 8)) == 36, f"a crash {points[-1]}"
        assert simulation.predicted_ids() == list(range(48))
        return points

    points = attempt(0, False)
    for place, point in enumerate(points):
        if point not in points[:place] or point not in points[place + 1 :]:  # Its first time, and its last.
            attempt(place + 1, again=True)
            attempt(place + 1, again=False)


@pytest.mark.parametrize(("bad", "after", "frozen"), [(1, 1, [True]), (0, 6, [True, False] * 3)])
def test_the_guards_freeze_follows_its_partitions_and_no_old_delta_stays(
    simulate, tmp_path, bad, after, frozen
):
    step = {"max_records": 1000, "max_bytes": 10**6}
    simulation = simulate(
        shards=2, labels={"mode": "inline"}, guard={"action": "freeze"}, step=step, **SETTINGS
    )
    simulation.cluster.largest_fetch = 2000
    chance = random.Random(1)
    events = []
    for n in range(9000):
        rate = 0.9 if n > 7000 and n % 2 == bad else 0.1
        event = messages.event(n, EPOCH_MS + n, label=float(chance.random() < rate))
        events.append(event | {"partition": n % PARTITIONS})
    simulation.cluster.append(simulation.names.features, events)
    assert [shard.state.engine.frozen for shard in run(simulation, 15).values()] == [bad == 0, bad == 1]
    assert list(tmp_path.rglob("shares/*/*.safetensors"))

    reshard(simulation, after)
    assert not list(tmp_path.rglob("shares/*/*.safetensors"))
    statistics = [shard.status.statistics for shard in run(simulation, 1).values()]
    assert [each.frozen for each in statistics] == [each.guard_tripped for each in statistics] == frozen


def test_workers_with_the_old_count_are_refused_even_once_the_offsets_have_expired(simulate):
    simulation = simulate(shards=3, **SETTINGS)
    simulation.feed(30)
    run(simulation, 5)
    reshard(simulation, 2)
    simulation.change(shards=3)
    simulation.cluster.offsets.clear()
    for number in range(3):
        with pytest.raises(UsageError, match=r"has shards = 2.*occfm reshard 3"):
            simulation.start(number)


def test_a_worker_that_runs_meanwhile_undoes_the_change(simulate):
    simulation = simulate(shards=2, **SETTINGS)
    simulation.feed(30)
    run(simulation, 5)
    simulation.feed(30, 30)

    def start_a_worker(point):
        if point == "before begin":
            simulation.calm()
            simulation.run(simulation.start(1), polls=5)

    simulation.cluster.at = start_a_worker
    with pytest.raises(WorkerError, match="a worker has run meanwhile"):
        reshard(simulation, 3)
    run(simulation, 10)
    assert simulation.predicted_ids() == list(range(60))


def test_a_shard_comes_back_although_all_of_its_former_life_is_gone(simulate, tmp_path):
    simulation = simulate(shards=2, **SETTINGS)
    simulation.feed(60)
    run(simulation, 10)
    reshard(simulation, 1)
    simulation.feed(60, 60)
    run(simulation, 10)[0].finish()
    shutil.rmtree(tmp_path / "store" / "occfm" / "shard-1")
    for number in range(PARTITIONS):
        simulation.cluster.delete_before(simulation.names.features, number, 20)
    assert reshard(simulation, 2).unplaced == 0
    simulation.feed(60, 120)
    assert matched(run(simulation, 10)) == 60


def test_open_events_that_their_topic_has_lost_are_counted(simulate):
    simulation = simulate(**SETTINGS)
    send(simulation, "features", range(60))
    run(simulation, 10)[0].finish()
    simulation.cluster.delete_before(simulation.names.features, 1, 4)
    assert reshard(simulation, 2).unplaced == 4


def test_a_replay_of_letters_neither_repeats_nor_loses_any_across_a_change(simulate):
    simulation = simulate(shards=2, limits={"max_features": 1}, **SETTINGS)
    simulation.feed(300)
    run(simulation)
    simulation.change(limits={"max_features": 10})
    simulation.command(Command("replay"))
    shard = simulation.start(1)
    while not simulation.read("predictions"):
        simulation.run(shard, polls=1)
    simulation.run(simulation.start(0), polls=1)
    assert len(simulation.read("predictions")) < 300
    reshard(simulation, 3)
    run(simulation)
    assert simulation.predicted_ids() == list(range(300))


def test_what_only_one_shard_has_forgotten_so_far_stays_forgotten(simulate):
    simulation = simulate(shards=2, **SETTINGS)
    simulation.feed(120)
    send(simulation, "features", range(120, 180))
    shards = run(simulation)
    gone, stays = (category_key("user", user) for user in ("u3", "u4"))
    simulation.command(Command("forget", keys=packed_keys([gone]), until_ms=EPOCH_MS + 179))
    simulation.run(shards[1], polls=3)

    reshard(simulation, 3)
    send(simulation, "labels", range(120, 180))
    shards = run(simulation)
    assert matched(shards) == 60
    for shard in shards.values():
        model = shard.state.engine.learner
        assert model.has_feature(stays) and not model.has_feature(gone)
