"""Real shards and a real store folder, on a fake Kafka and a fake clock, all on one thread."""

import random
from concurrent.futures import Future

from occfm_worker.kafka.transactions import Fenced
from occfm_worker.retrier import Clock, Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.replay import Replay
from occfm_worker.shard.shard import Shard
from occfm_worker.store.folder import Folder
from tests.support import messages
from tests.support.fake_kafka import FakeCluster
from tests.support.streams import EPOCH_MS, fingerprint


class Crash(BaseException):
    """Stands for SIGKILL: nothing in the product catches it."""


class FakeClock(Clock):
    """Time that passes only when a test moves `seconds`, or when the product sleeps."""

    def __init__(self):
        self.seconds = 0.0

    def now_ms(self):
        return EPOCH_MS + 3_600_000 + int(self.seconds * 1000)

    def monotonic_s(self):
        return self.seconds

    def sleep(self, seconds, wake):
        self.seconds += seconds
        assert self.seconds < 100_000, "the simulation is stuck"


class InlineExecutor:
    """Stands for a thread pool, and does each job at once, so that a run can be repeated exactly."""

    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self, **_):
        pass


class Simulation:
    """One application. Start shards with `start`, give them records with `feed`, and poll them with `run`.

    Each call to Kafka's transactions and to the store first calls `cluster.at(point)`, where a test can
    crash.
    """

    def __init__(self, folder, monkeypatch, seed=0, partitions=2, **settings):
        self.cluster = FakeCluster(seed)
        self.clock = FakeClock()
        self.partitions = partitions
        self.tree = {
            "checkpoint": {"store": str(folder), "interval": "300ms", "keep": 1000},
            "step": {"max_records": 60, "max_bytes": 10_000},
            "merge": {"max_wait": "1h"},
        }
        self.change(**settings)
        monkeypatch.setattr("os.fsync", lambda _: None)  # Only the process crashes here, not the machine.
        for module in ("store.writer", "shard.background.merging", "shard.background.publishing"):
            monkeypatch.setattr(f"occfm_worker.{module}.ThreadPoolExecutor", InlineExecutor)
        for method in ("write", "write_state", "copy", "remove"):
            monkeypatch.setattr(Folder, method, self._watched(method))

    def _watched(self, method):
        original = getattr(Folder, method)
        original = getattr(original, "original", original)

        def watched(*arguments, **options):
            self.cluster.at(f"before the store's {method}")
            result = original(*arguments, **options)
            self.cluster.at(f"after the store's {method}")
            return result

        watched.original = original
        return watched

    def change(self, **sections):
        """Edit the settings, for the shards that start afterwards."""
        for name, value in sections.items():
            self.tree[name] = self.tree.get(name, {}) | value if isinstance(value, dict) else value
        self.settings = Settings.model_validate(self.tree)
        self.names = self.settings.topic_names

    def context(self, number=0):
        return ShardContext(self.settings, number, cluster=self.cluster, retrier=Retrier(self.clock))

    def start(self, number=0, lost_chunks=(), **options):
        """Recover a shard. It gets an attribute `status`, for the test to read."""
        context = self.context(number)
        context.store.chunks.lost.update(lost_chunks)
        shard = Shard(context, dict.fromkeys(self.names.by_role, self.partitions), **options)
        shard.status = context.status
        return shard

    def feed(self, count, first_id=0, labelled=True):
        """Clicks, with each event and its label on the same partition."""
        events, labels = messages.clicks(count, EPOCH_MS + first_id, first_id)
        for topic, records in ((self.names.features, events), (self.names.labels, labels * labelled)):
            self.cluster.append(
                topic, [each | {"partition": int(each["key"]) % self.partitions} for each in records]
            )

    def command(self, command):
        self.cluster.append(self.names.commands, [{"value": command.encode()}])

    def run(self, *shards, polls=30):
        """Poll the shards in turn, 50 ms apart."""
        for _ in range(polls):
            self.clock.seconds += 0.05
            for shard in shards:
                shard.poll()

    def survive(self, shards, polls):
        """Runs every shard, and recovers those that crash. `shards` has the running ones, by number."""
        for _ in range(polls):
            for number in range(self.settings.shards):
                try:
                    shards[number] = shards.get(number) or self.start(number)
                    self.run(shards[number], polls=1)
                except (Crash, Fenced):
                    shards.pop(number, None)

    def crash_at_random(self, seed, chance=0.04):
        """From now on, crash at each point with this chance."""
        draw = random.Random(seed).random

        def at(point):
            if draw() < chance:
                raise Crash

        self.cluster.at = at

    def calm(self):
        """Stop crashing."""
        self.cluster.at = lambda point: None

    def read(self, role):
        """The decoded records that have been committed to one of the worker's output topics."""
        schema = {"predictions": "prediction", "dead_letters": "dead_letter", "models": "announcement"}[role]
        return [
            messages.decode(schema, each.value()) for each in self.cluster.read(getattr(self.names, role))
        ]

    def predicted_ids(self):
        return sorted(int(prediction["event_id"]) for prediction in self.read("predictions"))

    def assert_equals_a_clean_rerun(self, shard):
        """Repeat the shard's whole journal with no checkpoint, and expect the same scores and state."""
        replay = Replay(self.context(shard.state.number))
        assert all(repeated.matches for repeated in replay)
        assert (
            replay.state.checkpoint(model_only=True).values == shard.state.checkpoint(model_only=True).values
        )
        assert fingerprint(replay.state.engine.state()) == fingerprint(shard.state.engine.state())
