"""The worker process: it joins the consumer group, and runs each shard that it is assigned on a thread."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import closing, suppress

from occfm_worker.compiling import Compiling, without_solver
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.errors import ChunksLost
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.clients import consumer_config
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.group import GroupMembership, SessionRefused
from occfm_worker.kafka.reader import Gap, tune_garbage_collector
from occfm_worker.kafka.topics import assignment_topic, ensure_topics
from occfm_worker.kafka.transactions import Aborted, Fenced
from occfm_worker.kafka.watch import TopicWatch
from occfm_worker.monitoring.server import serve
from occfm_worker.monitoring.status import STALLED_AFTER_S, FixedSettings, ShardStatus, WorkerStatus
from occfm_worker.retrier import Interrupted, Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.history import GAP_ADVICE
from occfm_worker.shard.shard import Shard
from occfm_worker.shard.warm_up import warm_up, warm_up_solver

log = logging.getLogger(__name__)

_LONGER_SESSIONS_MS = (10_000, 15_000, 30_000, 45_000, 60_000, 120_000)
"""The session timeouts to try in turn if the broker refuses ours. It does not say what its minimum is."""


class ShardThread(threading.Thread):
    """Recovers one shard and runs it, until it is released, is fenced or fails."""

    def __init__(
        self,
        settings: Settings,
        number: int,
        status: ShardStatus,
        partition_counts: Mapping[str, int],
        accept_gap: bool,
        lost_chunks: Collection[str],
    ) -> None:
        super().__init__(name=f"shard-{number}", daemon=True)
        self.failure: BaseException | None = None
        self.checkpoint_failure: str | None = None
        """Why the last checkpoint could not be written."""
        self.partition_counts = partition_counts
        self._settings = settings
        self._number = number
        self._status = status
        self._accept_gap = accept_gap
        self._lost_chunks = lost_chunks
        self._retrier = Retrier()
        self._lost = False

    def release(self, *, lost: bool = False) -> None:
        """Ask the shard to stop. It writes a last checkpoint, unless it is `lost` to another worker."""
        self._lost = lost
        self._retrier.stop.set()

    def run(self) -> None:
        """Run the shard. Whatever it raises is left in `failure`, for the worker's thread to act on."""
        try:
            with (
                ShardContext(
                    self._settings, self._number, retrier=self._retrier, status=self._status
                ) as context,
                closing(self._recover(context)) as shard,
            ):
                shard.run()
                if not self._lost:
                    self.checkpoint_failure = shard.finish()
        except Interrupted:
            if self._status.phase != "recovering" and not self._lost:
                log.warning(
                    "stopped while waiting, so the next start repeats the steps since the last checkpoint",
                    extra={"shard": self._number},
                )
        except ChunksLost as failure:
            self.failure = failure
            self.checkpoint_failure = str(failure)
        except BaseException as failure:
            self.failure = failure

    def _recover(self, context: ShardContext) -> Shard:
        context.store.chunks.lost.update(self._lost_chunks)
        return Shard(context, self.partition_counts, accept_gap=self._accept_gap)


class Worker:
    """What `occfm run` runs: the metrics endpoint, the group membership, and a thread for each shard."""

    def __init__(self, settings: Settings, *, accept_gap: bool = False) -> None:
        self.status = WorkerStatus()
        self.finished: dict[int, ShardStatus] = {}
        """The last status of each shard that this worker has released."""
        self._settings = settings
        self._accept_gap = accept_gap
        self._threads: dict[int, ShardThread] = {}
        self._restart_after_s: dict[int, float] = {}
        """For each shard that was fenced, when it may be started again."""
        self._lost_chunks: dict[int, Collection[str]] = {}
        """For each shard that was dropped for want of chunks, those that its next recovery is to rebuild."""
        self._failure: BaseException | None = None
        self._aborted_transactions: Counter[int] = Counter()
        self._stalled: set[int] = set()
        self._session_ms = int(consumer_config(settings.kafka, "")["session.timeout.ms"])

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set or a shard fails, release all shards, and raise any failure."""
        settings = self._settings
        retrier = Retrier(stop=stop)
        retrier.on_heartbeat = lambda: self._heartbeat(broker_down="broker" in retrier.outages)
        with serve(settings.metrics, _fixed_settings(settings), self.status), suppress(Interrupted):
            log.info(
                "starting application %s (%s, solver %s, %d shard(s)) on %s, with checkpoints in %s",
                settings.application,
                settings.task,
                settings.model.solver,
                settings.shards,
                settings.kafka.bootstrap_servers,
                settings.checkpoint.store,
            )
            partition_counts = retrier.retry("broker", BrokerUnavailable, self._ensure_topics)
            self._heartbeat(broker_down=False)
            self._load_kernels()
            tune_garbage_collector()
            cluster = Cluster(settings.kafka, settings.application)
            watch = TopicWatch(cluster.admin(), settings.topic_names, settings.shards, partition_counts)
            group_topic = retrier.retry(
                "broker",
                BrokerUnavailable,
                lambda: assignment_topic(cluster.admin(), settings.topic_names, settings.shards),
            )
            while True:
                try:
                    self._run_in_group(cluster, group_topic, watch, stop)
                    break
                except SessionRefused:
                    self._lengthen_session()
        if isinstance(self._failure, Gap):
            raise WorkerError(f"cannot recover exactly: {self._failure}. {GAP_ADVICE}")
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

    def _load_kernels(self) -> None:
        def report(count: int, name: str) -> None:
            self._heartbeat(broker_down=False)
            if count == 1:
                log.info("compiling kernels, which is done once for each machine")
            elif count % 5 == 0:
                log.info("compiling kernel %d, %s", count, name)

        with Compiling(report) as compiling:
            compiling.leave_to_helper(warm_up, without_solver(self._settings))
            warm_up_solver(self._settings.model.options(self._settings.task))
            warm_up(self._settings)

    def _run_in_group(self, cluster: Cluster, topic: str, watch: TopicWatch, stop: threading.Event) -> None:
        """The main loop: keep exactly the assigned shards running. All are released when it ends."""
        with closing(cluster.member(self._session_ms)) as consumer:
            group = GroupMembership(consumer, topic, self._settings.shards, self._release)
            try:
                while not stop.is_set() and self._failure is None:
                    group.poll(0.2)
                    watch.poll()
                    self._heartbeat(broker_down=not watch.reachable)
                    self._release(self._shards_to_restart(watch.counts))
                    self._warn_of_stalls()
                    self._start_shards(group.assigned, watch.counts)
                    self.status.joined = group.joined
                    self.status.inputs_misaligned = watch.misaligned
                log.info("stopping")
            finally:
                threads = dict(self._threads)
                self._release(set(threads))
        for number, thread in threads.items():
            if thread.checkpoint_failure and self._failure is None:
                self._failure = WorkerError(
                    f"the last checkpoint of shard {number} was not written: {thread.checkpoint_failure}. "
                    "Nothing is lost: the next start repeats the steps since the one before, while Kafka "
                    "keeps their records"
                )

    def _lengthen_session(self) -> None:
        refusal = f"the broker refuses a session timeout of {self._session_ms} ms"
        longer_ms = [session_ms for session_ms in _LONGER_SESSIONS_MS if session_ms > self._session_ms]
        if "session.timeout.ms" in self._settings.kafka.client or not longer_ms:
            raise UsageError(
                f"{refusal}: set kafka.client.session.timeout.ms between its group.min.session.timeout.ms "
                "and group.max.session.timeout.ms"
            )
        self._session_ms = longer_ms[0]
        log.warning(
            "%s, so trying %d ms. A takeover after a crash takes that long", refusal, self._session_ms
        )

    def _heartbeat(self, *, broker_down: bool) -> None:
        self.status.heartbeat_s = time.monotonic()
        self.status.broker_down = broker_down

    def _shards_to_restart(self, partition_counts: Mapping[str, int]) -> set[int]:
        """The shards whose thread has ended, or that began before partitions were added."""
        return {
            number
            for number, thread in self._threads.items()
            if not thread.is_alive() or thread.partition_counts != partition_counts
        }

    def _warn_of_stalls(self) -> None:
        stalled = {number for number, status in self.status.shards.items() if status.phase_now == "stalled"}
        for number in stalled - self._stalled:
            outages = sorted(self.status.shards[number].outages - {"store"})
            waiting_for = " and ".join(outages) or "broker's records"
            log.warning(
                "no progress for %.0f s, so not ready: waiting for the %s",
                STALLED_AFTER_S,
                waiting_for,
                extra={"shard": number},
            )
        self._stalled = stalled

    def _start_shards(self, assigned: set[int], partition_counts: Mapping[str, int]) -> None:
        for number in sorted(assigned - set(self._threads)):
            if self._failure is None and time.monotonic() >= self._restart_after_s.get(number, 0.0):
                status = self.status.begin_recovery(number)
                status.aborted_transactions = self._aborted_transactions[number]
                lost_chunks = self._lost_chunks.pop(number, ())
                thread = ShardThread(
                    self._settings, number, status, partition_counts, self._accept_gap, lost_chunks
                )
                self._threads[number] = thread
                thread.start()

    def _release(self, numbers: set[int], lost: bool = False) -> None:
        """Stop these shards, all at once, and wait for them to end."""
        threads = {number: self._threads.pop(number) for number in numbers if number in self._threads}
        for thread in threads.values():
            thread.release(lost=lost)
        for number, thread in threads.items():
            while thread.is_alive():
                self.status.heartbeat_s = time.monotonic()
                thread.join(1.0)
            self.finished[number] = self.status.shards.pop(number)
            self._note_outcome(number, thread, lost=lost)

    def _note_outcome(self, number: int, thread: ShardThread, *, lost: bool) -> None:
        if isinstance(thread.failure, Aborted):
            self._aborted_transactions[number] += 1
        if isinstance(thread.failure, ChunksLost):
            self._lost_chunks[number] = thread.failure.names
        if isinstance(thread.failure, Fenced | ChunksLost):
            log.warning("dropped the shard: %s", thread.failure, extra={"shard": number})
            # Recovering at once would fence the new owner, if there is one. So first poll for a whole
            # session, which is long enough to learn whether the group has given the shard to another worker.
            self._restart_after_s[number] = time.monotonic() + self._session_ms / 1000 + 1
        elif thread.failure:
            self._failure = self._failure or thread.failure
        elif thread.checkpoint_failure:
            log.error(
                "released the shard without a last checkpoint: %s",
                thread.checkpoint_failure,
                extra={"shard": number},
            )
        else:
            log.info("%s the shard", "lost" if lost else "released", extra={"shard": number})


def _fixed_settings(settings: Settings) -> FixedSettings:
    return FixedSettings(
        application=settings.application,
        task=settings.task,
        solver=settings.model.solver,
        shards=settings.shards,
        max_pending=settings.labels.max_pending,
        checkpoint_interval_s=settings.checkpoint.interval.total_seconds(),
    )
