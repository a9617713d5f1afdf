"""A real shard publishes, and a follower that the test polls by hand must score as the shard's model does."""

import shutil
from collections import defaultdict

import numpy as np
import pytest

from occfm import Scorer
from occfm.features.mapper import RecordMapper
from occfm.scoring.follower import Follower
from occfm.solvers.losses import probabilities
from occfm_worker.formats.command import Command
from occfm_worker.formats.errors import StoreUnavailable
from occfm_worker.store.folder import Folder
from tests.support import messages
from tests.support.simulation import Simulation
from tests.support.streams import EPOCH_MS

RECORDS = [{"categorical": {"user": f"u{n % 7}", "item": f"i{n % 5}"}} for n in range(35)]


class Followed:
    def __init__(self, folder, monkeypatch, **settings):
        self.simulation = Simulation(folder, monkeypatch, publish={"interval": "50ms"}, **settings)
        self.shard = self.simulation.start()
        self.home = folder / "occfm" / "published"
        self.follower = Follower(str(folder), "occfm", {})
        self.scorer = Scorer(self.follower)
        self._fed = 0

    def learn(self, count=20, polls=4):
        self.simulation.feed(count, self._fed)
        self._fed += count
        self.simulation.run(self.shard, polls=polls)

    def assert_current(self, records=RECORDS):
        self.follower.poll()
        assert (self.follower.failure, self.scorer.version) == (None, self.shard.state.version)
        rows = RecordMapper.of_mapping({}).map(records).events.own
        expected = probabilities(self.shard.state.engine.learner.predict(rows))
        np.testing.assert_allclose(self.scorer.score(records), expected, atol=1e-5)
        return expected

    def send(self, records, labels=()):
        """With `labels`, a positive for each true one, as implicit mode has them, or else all of them."""
        first = self._fed
        self._fed = self._fed + len(records)
        names = self.simulation.names
        is_implicit = self.simulation.settings.labels.mode == "implicit"
        events = [messages.event(n, EPOCH_MS + n, **each) for n, each in enumerate(records, first)]
        outcomes = [
            messages.label(n, EPOCH_MS + n + n % 20, float(each))
            for n, each in enumerate(labels, first)
            if each or not is_implicit
        ]
        for topic, some in ((names.features, events), (names.labels, outcomes)):
            self.simulation.cluster.append(topic, [each | {"partition": 0} for each in some])
        self.simulation.run(self.shard, polls=len(records) // 15 + 6)

    def assert_scores_as_published(self, records):
        """Returns the scores."""
        self.send(records)
        self.follower.poll()
        published = self.simulation.read("predictions")[-len(records) :]
        assert self.follower.failure is None and self.scorer.version == self.shard.state.version
        expected = [each["probability"] for each in published]
        np.testing.assert_allclose(self.scorer.score(records), expected, atol=1e-5)
        assert np.ptp(expected) > 0.01
        return np.array(expected)

    def newest(self, kind):
        return max(self.home.rglob(f"*.{kind}.safetensors"))


@pytest.fixture
def followed(tmp_path, monkeypatch):
    return Followed(tmp_path, monkeypatch)


@pytest.mark.parametrize("solver", ["adaptive", "linear"])
def test_it_follows_learning_a_rollback_and_a_new_worker(tmp_path, monkeypatch, solver):
    followed = Followed(tmp_path, monkeypatch, model={"solver": solver})
    simulation = followed.simulation
    for _ in range(12):
        followed.learn()
        before = followed.assert_current()
    simulation.command(Command("rollback", simulation.read("models")[0]["model_version"]))
    simulation.run(followed.shard, polls=4)
    assert abs(followed.assert_current() - before).max() > 0.01
    followed.shard = simulation.start()
    for _ in range(8):
        followed.learn()
        followed.assert_current()
    lineages = [each for each in followed.home.iterdir() if each.is_dir()]
    assert len(lineages) <= 2 and len(list(followed.home.rglob("*.whole.safetensors"))) <= 3
    for lineage in lineages:
        oldest_snapshot = min(lineage.glob("*.whole.safetensors"))
        assert min(lineage.iterdir()).name[:12] == oldest_snapshot.name[:12], "older deltas are removed"


def varied(count, seed):
    """Records with features of every kind, and their labels."""
    random = np.random.default_rng(seed)
    drawn = zip(
        *random.integers([[7], [5], [400]], size=(3, count)), random.lognormal(size=count), strict=True
    )
    records = [
        {
            "categorical": {"user": f"u{user}", "item": f"i{item}", "page.id": f"p{page}"},
            "numeric": {"price": price},
            "indices": [3, 17],
            "values": [item - 2.0, user / 7],
        }
        for user, item, page, price in drawn
    ]
    return records, [(each["values"][0] > 0) != (each["numeric"]["price"] > 1) for each in records]


def test_its_scores_are_the_published_ones_through_every_change_of_the_model(tmp_path, monkeypatch):
    challengers = {"blind": {"ignore": ["page", "17"], "rank": 2}, "plain": {"solver": "linear"}}
    followed = Followed(tmp_path, monkeypatch, model={"max_features": 150}, challengers=challengers)
    simulation = followed.simulation
    (probes, _) = varied(30, 0)
    followed.send(*varied(600, 1))
    scores = followed.assert_scores_as_published(probes)
    assert followed.shard.status.statistics.model.evictions > 100

    def restart(**sections):
        simulation.change(**sections)
        followed.shard = simulation.start()
        simulation.run(followed.shard, polls=3)  # It may publish before the step that makes the change.

    def promote(*names):
        for name in names:
            simulation.command(Command("promote", challenger=name))

    fields = [{"path": "categorical", "name": ""}, {"path": "values", "name": "", "keyed_by": "indices"}]
    changes = [
        lambda: promote("blind"),
        lambda: promote("plain"),
        lambda: promote("plain", "blind"),
        lambda: restart(model={"rank": 1}),
        lambda: restart(model={"rank": 12, "ignore": ["item", "3"]}),
        lambda: restart(input={"features": {"fields": fields}}),
        lambda: simulation.command(Command("rollback", simulation.read("models")[2]["model_version"])),
    ]
    for seed, change in enumerate(changes, 2):
        change()
        simulation.run(followed.shard, polls=4)
        assert abs(followed.assert_scores_as_published(probes) - scores).max() > 1e-3, seed
        followed.send(*varied(100, seed))
        scores = followed.assert_scores_as_published(probes)


@pytest.mark.parametrize("solver", ["adaptive", "linear"])
def test_it_follows_a_model_that_learns_early(tmp_path, monkeypatch, solver):
    labels = {"mode": "implicit", "window": "300ms", "learn": "early"}
    followed = Followed(tmp_path, monkeypatch, partitions=1, labels=labels, model={"solver": solver})
    for _ in range(4):
        records, positives = varied(150, 0)
        followed.send(records, positives)
        assert np.ptp(followed.assert_current(records)) > 0.01


def test_an_idle_worker_writes_no_model_but_keeps_the_follower_young(followed):
    followed.learn(polls=8)
    followed.assert_current()
    files = set(followed.home.rglob("*"))
    then_s = followed.follower.current.time_s
    followed.simulation.run(followed.shard, polls=20)
    followed.assert_current()
    assert set(followed.home.rglob("*")) == files
    assert followed.follower.current.time_s - then_s == pytest.approx(1, abs=0.11)


def test_it_starts_over_when_it_has_fallen_behind(followed):
    followed.learn()
    followed.assert_current()
    first = followed.newest("whole")
    followed.learn(900, polls=40)
    assert not first.exists()
    followed.assert_current()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x55", lambda _: b""])
def test_a_damaged_delta_leaves_the_last_good_model_until_the_next_snapshot(followed, damage, caplog):
    followed.learn(300, polls=20)
    while followed.newest("change").name[:12] != followed.newest("whole").name[:12]:
        followed.learn(1)
    good = followed.assert_current()
    version = followed.scorer.version
    followed.learn(1)
    followed.newest("change").write_bytes(damage(followed.newest("change").read_bytes()))
    for _ in range(3):
        followed.follower.poll()
    assert "is damaged" in followed.follower.failure and caplog.text.count("last good model") == 1
    assert followed.scorer.version == version
    np.testing.assert_allclose(followed.scorer.score(RECORDS), good, atol=1e-5)
    followed.learn(300, polls=20)
    followed.assert_current()


def test_a_new_follower_passes_over_a_damaged_snapshot(followed):
    followed.learn(600, polls=30)
    followed.newest("whole").write_bytes(b"not a model")
    followed.assert_current()


@pytest.mark.parametrize("polls", [5, 100])
def test_both_sides_outlast_an_outage(followed, monkeypatch, polls):
    def refuse(*_, **__):
        raise StoreUnavailable("down")

    followed.learn(100, polls=10)
    good = followed.assert_current()
    away = followed.home.with_name("away")
    with monkeypatch.context() as outage:
        outage.setattr(Folder, "write_state", refuse)
        shutil.move(followed.home, away)
        followed.learn(200, polls)
        followed.follower.poll()
        assert "publish.interval" in followed.follower.failure
        np.testing.assert_allclose(followed.scorer.score(RECORDS), good, atol=1e-5)
        assert "store" in followed.shard.status.outages
    shutil.move(away, followed.home)
    followed.learn(polls=10)
    followed.assert_current()


@pytest.mark.parametrize("lost", ["folder", "whole", "change"])
def test_files_that_the_store_has_lost_are_published_again(followed, lost):
    followed.learn(100, polls=10)
    while followed.newest("change").name[:12] <= followed.newest("whole").name[:12]:
        followed.learn(1)
    if lost == "folder":
        shutil.rmtree(followed.home)
    else:
        followed.newest(lost).unlink()
    followed.simulation.clock.seconds += 10
    followed.simulation.run(followed.shard, polls=3)
    followed.assert_current()
    assert followed.follower.head.sequence == 0


def test_on_google_cloud_storage_no_file_is_written_twice_in_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.protocol", ("file", "gs", "gcs"))
    followed = Followed(tmp_path, monkeypatch, shards=2, sharing={"examples": 10, "interval": "0s"})
    simulation = followed.simulation
    written_s = defaultdict(list)
    writing = Folder._writing
    monkeypatch.setattr(
        Folder,
        "_writing",
        lambda folder, name: written_s[name].append(simulation.clock.seconds) or writing(folder, name),
    )
    simulation.feed(1200)
    simulation.run(followed.shard, simulation.start(1), polls=50)
    pauses_s = {name: min(np.diff(times_s)) for name, times_s in written_s.items() if len(times_s) > 1}
    assert {name.rpartition("/")[2] for name in pauses_s} == {"head.safetensors", "taken.json"}
    assert min(pauses_s.values()) > 0.999


def test_a_worker_that_has_been_replaced_cannot_take_followers_back(followed):
    followed.learn()
    head = followed.home / "head.safetensors"
    stale = head.read_bytes()
    followed.shard = followed.simulation.start()
    followed.learn()
    followed.assert_current()
    head.write_bytes(stale)
    followed.assert_current()


def test_only_the_chosen_shard_publishes_and_merging_reaches_its_followers(tmp_path, monkeypatch):
    followed = Followed(tmp_path, monkeypatch, shards=2, sharing={"examples": 10, "interval": "100ms"})
    peer = followed.simulation.start(1)
    followed.simulation.feed(400)
    followed.simulation.run(followed.shard, peer, polls=40)
    assert followed.shard.state.exchange.merged[1] > 0
    followed.assert_current()
    assert followed.follower.head.shard == 0 and len(list(followed.home.glob("*/"))) == 1
