"""The worker: joins the group, and runs the shards that it is given, each on a thread."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress

from occfm_worker.errors import WorkerError
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.clients import consumer_config
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.group import GroupMembership
from occfm_worker.kafka.reader import Gap, calm_collector
from occfm_worker.kafka.topics import ensure_topics
from occfm_worker.kafka.transactions import Fenced
from occfm_worker.kafka.watch import TopicWatch
from occfm_worker.monitoring.server import serve
from occfm_worker.monitoring.status import FixedSettings, ShardStatus, WorkerStatus
from occfm_worker.retrier import Interrupted, Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.shard import Shard
from occfm_worker.shard.warm_up import warm_up

log = logging.getLogger(__name__)


class ShardThread(threading.Thread):
    """One shard, from a recovery until it is released, fenced or broken."""

    def __init__(
        self,
        settings: Settings,
        number: int,
        status: ShardStatus,
        partition_counts: Mapping[str, int],
        accept_gap: bool,
    ) -> None:
        super().__init__(name=f"shard-{number}", daemon=True)
        self.failure: BaseException | None = None
        self.partition_counts = partition_counts
        self._settings, self._number, self._status, self._accept_gap = settings, number, status, accept_gap
        self._retrier = Retrier()
        self._lost = False

    def release(self, *, lost: bool = False) -> None:
        self._lost = lost
        self._retrier.stop.set()

    def run(self) -> None:
        try:
            with (
                suppress(Interrupted),
                ShardContext(
                    self._settings, self._number, retrier=self._retrier, status=self._status
                ) as context,
                closing(Shard(context, self.partition_counts, accept_gap=self._accept_gap)) as shard,
            ):
                shard.run()
                if not self._lost:
                    shard.finish()
        except BaseException as failure:
            self.failure = failure


class Worker:
    def __init__(self, settings: Settings, *, accept_gap: bool = False) -> None:
        self.status = WorkerStatus()
        self.finished: dict[int, ShardStatus] = {}
        """The last status of each shard that this worker has released."""
        self._settings = settings
        self._accept_gap = accept_gap
        self._threads: dict[int, ShardThread] = {}
        self._not_before_s: dict[int, float] = {}
        self._failure: BaseException | None = None

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set, and then each shard writes a last checkpoint. Raises a shard's failure."""
        settings, retrier = self._settings, Retrier(stop=stop)
        retrier.on_beat = lambda: self._beat("broker" in retrier.outages)
        with serve(settings.metrics, _fixed_settings(settings), self.status), suppress(Interrupted):
            log.info(
                "starting application %s (%s, solver %s, %d shard(s)) on %s, with checkpoints in %s",
                *(settings.application, settings.task, settings.model.solver, settings.shards),
                *(settings.kafka.bootstrap_servers, settings.checkpoint.store),
            )
            counts = retrier.retry("broker", BrokerUnavailable, self._ensure_topics)
            self._beat(False)
            log.info("loading kernels; the first start on a machine compiles them, in about half a minute")
            warm_up(settings)
            calm_collector()
            with closing(Cluster(settings.kafka, settings.application).member()) as consumer:
                group = GroupMembership(
                    consumer, settings.topic_names.journal, settings.shards, self._release
                )
                watch = TopicWatch(consumer, settings.topic_names, settings.shards, counts)
                try:
                    while not stop.is_set() and self._failure is None:
                        group.poll(0.1)
                        self._beat(not watch.poll())
                        self._supervise(group.assigned, watch.counts)
                        self.status.joined = group.joined
                finally:
                    log.info("stopping")
                    self._release(set(self._threads), False)
        if isinstance(self._failure, Gap):
            raise WorkerError(
                f"cannot recover exactly: {self._failure}. To go on from the last committed offsets "
                "without what is missing, run once with --accept-gap"
            )
        if self._failure:
            raise self._failure

    def _ensure_topics(self) -> dict[str, int]:
        settings = self._settings
        return ensure_topics(
            settings.kafka,
            settings.topic_names,
            settings.shards,
            labels=settings.labels.mode != "inline",
            checkpoint_span=settings.checkpoint.keep * settings.checkpoint.interval,
        )

    def _beat(self, broker_down: bool) -> None:
        self.status.beat_s, self.status.broker_down = time.monotonic(), broker_down

    def _supervise(self, assigned: set[int], counts: Mapping[str, int]) -> None:
        ended = {
            n
            for n, thread in self._threads.items()
            if not thread.is_alive() or thread.partition_counts != counts
        }
        self._release(ended, False)
        for number in sorted(assigned - set(self._threads)):
            if self._failure is None and time.monotonic() >= self._not_before_s.get(number, 0.0):
                status = self.status.begin_recovery(number)
                self._threads[number] = ShardThread(self._settings, number, status, counts, self._accept_gap)
                self._threads[number].start()

    def _release(self, numbers: set[int], lost: bool) -> None:
        threads = {number: self._threads.pop(number) for number in numbers if number in self._threads}
        for thread in threads.values():
            thread.release(lost=lost)
        for number, thread in threads.items():
            while thread.is_alive():
                self.status.beat_s = time.monotonic()
                thread.join(1.0)
            self.finished[number] = self.status.shards.pop(number)
            if isinstance(thread.failure, Fenced):
                log.warning("dropped the shard: %s", thread.failure, extra={"shard": number})
                # Recovering fences in turn, and always wins. So first poll for a whole session, which is long
                # enough to learn whether the group has given the shard to another worker.
                session_ms = int(consumer_config(self._settings.kafka, "")["session.timeout.ms"])
                self._not_before_s[number] = time.monotonic() + session_ms / 1000 + 1
            elif thread.failure:
                self._failure = self._failure or thread.failure
            else:
                log.info("%s the shard", "lost" if lost else "released", extra={"shard": number})


def _fixed_settings(settings: Settings) -> FixedSettings:
    return FixedSettings(
        settings.application,
        settings.task,
        settings.model.solver,
        settings.shards,
        settings.labels.max_pending,
        settings.checkpoint.interval.total_seconds(),
    )
