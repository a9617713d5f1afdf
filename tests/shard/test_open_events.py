"""Open events in chunks: on the disk, in the store, and through crashes."""

import contextlib
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from occfm_worker.errors import UsageError
from occfm_worker.formats.errors import ChunksLost
from occfm_worker.kafka.reader import Gap
from occfm_worker.store.folder import Folder
from occfm_worker.store.local_chunks import LocalChunks
from occfm_worker.store.stored_chunks import StoredChunks
from tests.shard import test_resharding as resharding
from tests.shard.test_live import wide_events
from tests.support import messages
from tests.support.chunks import shrink_chunks
from tests.support.simulation import Crash, InlineExecutor, Simulation
from tests.support.streams import EPOCH_MS, fingerprint


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    shrink_chunks(monkeypatch)
    monkeypatch.setattr("occfm_worker.store.stored_chunks.ThreadPoolExecutor", InlineExecutor)

    def simulate(name="", **settings):
        simulation = Simulation(tmp_path / name / "store", monkeypatch, **settings)
        simulation.cache = tmp_path / name / "cache"
        simulation.chunks = tmp_path / name / "store/occfm/shard-0/chunks"
        simulation.change(checkpoint={"cache": str(simulation.cache)})
        return simulation

    return simulate


def send(simulation, role, ids, delay_ms=0):
    records = messages.clicks(len(ids), EPOCH_MS + ids[0] + delay_ms, ids[0])[role == "labels"]
    simulation.cluster.append(
        getattr(simulation.names, role), [each | {"partition": int(each["key"]) % 2} for each in records]
    )


def names_in(folder):
    return {file.name for file in folder.rglob("*") if file.is_file()}


def with_open_events(simulation, count=300):
    """A shard that has stopped with them in a checkpoint."""
    send(simulation, "features", range(count))
    simulation.run(shard := simulation.start())
    shard.finish()
    shard._context.__exit__()
    return shard


def test_a_crash_at_any_point_of_a_chunks_life_leaves_the_state_of_an_uninterrupted_run(
    simulate, monkeypatch
):
    def run(name, at):
        simulation = simulate(name, labels={"window": "120ms"}, model={"solver": "linear"})
        shards = {}
        simulation.change(checkpoint={"keep": 1, "interval": "100ms"})
        send(simulation, "features", range(300))
        send(simulation, "labels", range(300), delay_ms=80)
        watched.at = at
        simulation.survive(shards, 35)
        watched.at = lambda point: None
        assert simulation.predicted_ids() == list(range(300))
        assert shards[0].state.engine.statistics().examples == 300
        # The store is complete, too.
        shutil.rmtree(simulation.cache, ignore_errors=True)
        state = fingerprint(shards[0].state.engine.state())
        assert fingerprint(simulation.start().state.engine.state()) == state
        return state["model"]

    def watched(owner, method, place):
        original = getattr(owner, method)

        def call(self, name, *arguments):
            if place in name:
                watched.at(f"before {owner.__name__}.{method} {place}")
            original(self, name, *arguments)
            if place in name:
                watched.at(f"after {owner.__name__}.{method} {place}")

        monkeypatch.setattr(owner, method, call)

    for method in ("write", "remove"):
        watched(Folder, method, "chunks/")
        watched(Folder, method, "manifest")
    watched(LocalChunks, "_write", "")
    watched(LocalChunks, "_remove", "")
    points = []
    expected = run("clean", points.append)
    assert len(set(points)) == 12
    for name in sorted(set(points)):
        to_pass = [name] * min(points.count(name), 3)  # By its third time, there are checkpoints to lose.

        def crash(point, to_pass=to_pass):
            if point in to_pass and to_pass.pop() and not to_pass:
                raise Crash

        assert run(name, crash) == expected and not to_pass, f"a crash {name}"


@pytest.mark.parametrize("labels", [{}, {"mode": "implicit"}, {"mode": "implicit", "learn": "early"}])
def test_random_crashes_on_machines_that_keep_nothing(simulate, labels):
    simulation = simulate(labels=labels | {"window": "200ms"}, merge={"max_wait": "50ms"})
    shards = {}
    simulation.crash_at_random(seed=len(labels), chance=0.02)
    for first in range(0, 600, 100):
        send(simulation, "features", range(first, first + 100))
        send(simulation, "labels", range(first, first + 60), delay_ms=35)
        for _ in range(6):
            simulation.survive(shards, 1)
            if not shards:
                shutil.rmtree(simulation.cache, ignore_errors=True)
    simulation.calm()
    simulation.survive(shards, 20)
    assert simulation.predicted_ids() == list(range(600))
    assert shards[0].state.engine.statistics().join["matched"] > 200
    simulation.assert_equals_a_clean_rerun(shards[0])


def test_each_chunk_is_written_once_and_goes_when_no_kept_checkpoint_needs_it(simulate, monkeypatch):
    simulation = simulate(labels={"window": "500ms"}, checkpoint={"keep": 2})
    written = []
    original = Folder.write
    monkeypatch.setattr(
        Folder, "write", lambda *arguments: (written.append(arguments[1]), original(*arguments))
    )
    shard = simulation.start()
    for first in range(0, 2000, 200):
        send(simulation, "features", range(first, first + 200))
        send(simulation, "labels", range(first + 198, first + 200))
        simulation.run(shard, polls=12)
    sent = [Path(name).name for name in written if "/chunks/" in name]
    manifests = shard._context.store.manifests()
    assert len(sent) == len(set(sent)) > 2 * len(names_in(simulation.chunks))
    assert names_in(simulation.chunks) == {name for manifest in manifests for name in manifest.chunks}
    assert names_in(simulation.cache) <= set(shard.state.engine.seal())
    assert manifests[0].chunk_bytes_written < sum(manifests[0].chunks.values()) / 2


def test_a_new_machine_scores_and_learns_before_it_has_fetched_anything(simulate, monkeypatch):
    stopped = with_open_events(simulation := simulate())
    shutil.rmtree(simulation.cache)
    read = []
    original = Folder.read_spans
    monkeypatch.setattr(
        Folder, "read_spans", lambda *arguments: read.extend(arguments[1]) or original(*arguments)
    )
    with monkeypatch.context() as patch:
        patch.setattr(StoredChunks, "prefetch", lambda _: None)
        shard = simulation.start()
    assert shard.status.replayed_steps <= 1
    stored = sum(stopped.state.engine.seal().values())
    assert 0 < sum(stop - start for _, start, stop in read) < stored / 4
    send(simulation, "features", range(300, 305))
    send(simulation, "labels", range(100, 110), delay_ms=200)
    simulation.run(shard, polls=3)
    assert (shard.status.predictions, shard.status.statistics.examples) == (5, 10)
    assert not names_in(simulation.cache)

    shard._context.store.chunks.prefetch()
    assert names_in(simulation.cache) >= set(stopped.state.engine.seal())
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_successor_on_the_same_machine_takes_the_files_over_but_not_a_living_workers(simulate, monkeypatch):
    with_open_events(simulation := simulate())
    left = names_in(simulation.cache)
    monkeypatch.setattr(StoredChunks, "prefetch", lambda _: None)
    first = simulation.start()
    (folder,) = simulation.cache.iterdir()
    assert names_in(folder) == left != set()
    simulation.start()
    assert names_in(folder) == left and first.status.statistics.open_events == 300


def test_a_damaged_file_on_the_disk_is_read_from_the_store(simulate):
    with_open_events(simulation := simulate())
    shard = simulation.start()
    for number, file in enumerate(simulation.cache.glob("*/*")):
        data = file.read_bytes()
        file.write_bytes(data[:100] if number % 2 else data[:99] + bytes([data[99] ^ 1]) + data[100:])
    send(simulation, "labels", range(300), delay_ms=300)
    simulation.run(shard)
    assert shard.status.statistics.learned == 300
    simulation.assert_equals_a_clean_rerun(shard)


def flip(file, *places):
    """Parity mends one flipped byte, but not two that are far apart."""
    data = bytearray(file.read_bytes())
    for at in places:
        data[at] ^= 1
    file.write_bytes(data)


def run_as_a_worker(simulation, shard=None, **options):
    """Recovers the shard again whenever it finds chunks lost."""
    lost = ()
    for _ in range(5):
        try:
            shard = shard or simulation.start(lost_chunks=lost, **options)
            simulation.run(shard)
            return shard
        except ChunksLost as error:
            lost = error.names
            shard = None
    pytest.fail("recovery does not get past the lost chunks")


@pytest.mark.parametrize("needed_by", ["a checkpoint", "a label"])
@pytest.mark.parametrize("loss", ["damage", "file", "folder"])
def test_what_the_disk_loses_before_it_is_uploaded_is_rebuilt(simulate, loss, needed_by):
    simulation = simulate(checkpoint={"interval": "1h"})
    send(simulation, "features", range(300))
    simulation.run(shard := simulation.start())
    file = min(simulation.cache.glob("*/*"))
    if loss == "damage":
        flip(file, 0)
    elif loss == "file":
        file.unlink()
    else:
        shutil.rmtree(simulation.cache)
    if needed_by == "a checkpoint":
        simulation.clock.seconds += 3600
        shard = run_as_a_worker(simulation, shard)
        assert shard.status.checkpoints == 1 and file.name not in names_in(simulation.chunks)
    send(simulation, "labels", range(300), delay_ms=300)
    shard = run_as_a_worker(simulation, shard)
    statistics = shard.status.statistics
    assert statistics.learned + statistics.join["expired"] == 300 and not shard.status.outages
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_cache_that_is_wiped_under_a_shard_is_filled_again_without_a_pause(simulate):
    with_open_events(simulation := simulate())
    shard = simulation.start()
    shutil.rmtree(simulation.cache)
    send(simulation, "features", range(300, 600))
    send(simulation, "labels", range(600), delay_ms=600)
    simulation.run(shard, polls=50)
    assert shard.status.statistics.learned == 600 and names_in(simulation.cache)
    simulation.assert_equals_a_clean_rerun(shard)


def damage_the_oldest_chunk(simulation, damage):
    file = min(simulation.chunks.iterdir())
    extent = simulation.start().state.engine._join.pending._chunks[0].extent
    shutil.rmtree(simulation.cache)
    payloads_end = extent.part_ends[0]
    places = {"byte": [9], "index byte": [payloads_end], "block": [9, 400], "index": [9, payloads_end]}
    if damage == "file":
        file.unlink()
    else:
        flip(file, *places[damage])
    return file, extent


@pytest.mark.parametrize("damage", ["byte", "index byte"])
def test_one_damaged_place_in_a_stored_chunk_is_mended_without_kafka(simulate, damage):
    with_open_events(simulation := simulate(checkpoint={"keep": 1}))
    sound = min(simulation.chunks.iterdir()).read_bytes()
    file, _ = damage_the_oldest_chunk(simulation, damage)
    simulation.cluster.delete_before(simulation.names.features, 0, 100)
    send(simulation, "labels", range(300), delay_ms=300)
    simulation.run(shard := simulation.start())
    assert shard.status.statistics.learned == 300 and file.read_bytes() == sound


@pytest.mark.parametrize("accept_gap", [False, True])
@pytest.mark.parametrize("damage", ["block", "index", "file"])
def test_wider_damage_is_rebuilt_from_kafka_even_if_a_gap_would_be_accepted(simulate, damage, accept_gap):
    with_open_events(simulation := simulate(checkpoint={"keep": 1}))
    file, _ = damage_the_oldest_chunk(simulation, damage)
    send(simulation, "labels", range(300), delay_ms=300)
    shard = run_as_a_worker(simulation, accept_gap=accept_gap)
    assert shard.status.statistics.learned == 300
    assert file.name not in shard._context.store.manifests()[0].chunks
    simulation.assert_equals_a_clean_rerun(shard)


@pytest.mark.parametrize("mode", ["explicit", "implicit"])
@pytest.mark.parametrize("damage", ["block", "index", "file"])
def test_without_kafka_it_is_a_gap_that_costs_only_the_damaged_events(simulate, damage, mode):
    simulation = simulate(checkpoint={"keep": 1}, labels={"mode": mode, "window": "10s", "idle": "1h"})
    with_open_events(simulation)
    _, extent = damage_the_oldest_chunk(simulation, damage)
    simulation.cluster.delete_before(simulation.names.features, 0, 100)
    send(simulation, "labels", range(300), delay_ms=300)
    for role in ("features", "labels"):  # These close the windows of all others.
        send(simulation, role, range(300, 340), delay_ms=15_000)
    with pytest.raises(Gap, match=r"chunk .* cannot be rebuilt, since step . took"):
        run_as_a_worker(simulation)

    shard = run_as_a_worker(simulation, accept_gap=True)
    statistics = shard.status.statistics
    lost = statistics.join["lost"]
    assert 0 < lost <= 4 if damage == "block" else lost == extent.payloads
    assert lost + statistics.learned + statistics.open_events == 340 and statistics.open_events <= 40
    assert statistics.examples == statistics.weight == statistics.learned
    assert shard.status.inherited.join["lost"] == 0, "the metric shows them"
    assert shard.finish() is None
    shutil.rmtree(simulation.cache, ignore_errors=True)
    assert simulation.start().status.statistics.join == statistics.join


def test_resharding_rebuilds_a_damaged_chunk(simulate):
    simulation = simulate(**resharding.SETTINGS, checkpoint={"keep": 1})
    resharding.send(simulation, "features", range(400))
    resharding.run(simulation)
    damage_the_oldest_chunk(simulation, "block")
    assert resharding.reshard(simulation, 2).open_events == 400
    resharding.send(simulation, "labels", range(400))
    assert resharding.matched(resharding.run(simulation)) == 400


@contextlib.contextmanager
def no_file_may_grow():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_pauses_the_shard_until_there_is_room(simulate, monkeypatch, caplog):
    simulation = simulate()
    original = LocalChunks._write

    def write(*arguments):
        with no_file_may_grow():
            original(*arguments)

    send(simulation, "features", range(400))
    with monkeypatch.context() as patch:
        patch.setattr(LocalChunks, "_write", write)
        simulation.run(shard := simulation.start(), polls=100)
    assert shard.status.phase == "paused" and 0 < shard.status.predictions < 200
    assert caplog.text.count(f"paused: cannot keep open events in {simulation.cache}: File too large") == 1
    assert not names_in(simulation.cache)

    send(simulation, "labels", range(400), delay_ms=400)
    simulation.run(shard, polls=80)
    assert shard.status.phase == "running" and shard.status.statistics.learned == 400
    assert simulation.predicted_ids() == list(range(400))


def test_a_lull_in_the_traffic_closes_its_windows_over_several_steps(simulate, monkeypatch):
    monkeypatch.setattr("occfm_worker.shard.inputs._MIN_EVENTS_TO_CLOSE", 1)
    simulation = simulate(labels={"mode": "implicit", "window": "1s", "idle": "2s"})
    send(simulation, "features", range(400))
    send(simulation, "labels", range(398, 400))
    shard = simulation.start()
    examples = [0]
    for _ in range(250):
        simulation.run(shard, polls=1)
        examples.append(shard.status.statistics.examples)
    assert examples[-1] == 400 and max(np.diff(examples)) <= 1.5 * simulation.settings.step.max_records
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_backlog_of_labels_brings_wide_events_back_a_few_at_a_time(simulate):
    simulation = simulate(partitions=1, model={"solver": "linear"}, step={"max_features": 300})
    simulation.cluster.append(simulation.names.features, wide_events(60, 100))
    simulation.run(shard := simulation.start(), polls=40)
    simulation.cluster.append(simulation.names.labels, messages.clicks(60, EPOCH_MS + 100)[1])
    examples = [0]
    for _ in range(10):
        simulation.run(shard, polls=1)
        examples.append(shard.status.statistics.examples)
    assert examples[-1] == 60 and max(np.diff(examples)) == 4 * 300 // 100


def test_a_cache_that_cannot_be_a_folder_is_refused_at_the_start(simulate):
    (simulation := simulate()).cache.touch()
    with pytest.raises(UsageError, match=r"cannot use checkpoint\.cache"):
        simulation.start()


def test_open_events_in_chunks_follow_their_partitions_to_other_shards(simulate):
    simulation = simulate(**resharding.SETTINGS, checkpoint={"keep": 1})
    resharding.send(simulation, "features", range(400))
    resharding.run(simulation)
    for shards in (3, 2):
        assert resharding.reshard(simulation, shards).open_events == 400
        shutil.rmtree(simulation.cache)
        resharding.run(simulation, 10)
    assert names_in(simulation.chunks.parent.with_name("shard-1") / "chunks")
    resharding.send(simulation, "labels", range(400))
    assert resharding.matched(resharding.run(simulation)) == 400
