"""The workers, and what can be seen of them from outside: their endpoints, the store, the brokers."""

import contextlib
import json
import re
import signal
import time
from pathlib import Path

from confluent_kafka import OFFSET_END, Consumer, KafkaException, TopicPartition

from tests.chaos.forked import ForkedWorker
from tests.support.waiting import wait_for

_MISALIGNED = "give both the same count"
"""How a worker ends that starts while only one input topic has grown."""


class Fleet:
    """One worker for each shard, and a standby."""

    def __init__(self, deployment):
        self.deployment = deployment
        self.shards = range(deployment.settings["shards"])
        self.workers = []
        self.kills = 0
        self._frozen = set()
        client = {"bootstrap.servers": deployment.bootstrap, "group.id": "watcher", "log_level": 0}
        self._watchers = [
            deployment.enter_context(contextlib.closing(Consumer(client | {"isolation.level": level})))
            for level in ("read_committed", "read_uncommitted")
        ]

    def wait_for(self, condition, what, every=0.15):
        """Fails at once if a worker has ended by itself, unless it rightly refused to start."""

        def holds():
            for worker in list(self.workers):
                if worker.process.poll() is None:
                    continue
                log = worker.log.read_text(errors="replace")
                assert _MISALIGNED in log.rstrip().rpartition("\n")[2], f"a worker ended:\n{log[-4000:]}"
                time.sleep(1)
                self.replace(worker)
            return condition()

        return wait_for(holds, what, timeout=300, every=every)

    def start(self, *flags):
        """A worker that is not one of the fleet, and so may end."""
        worker = ForkedWorker(self.deployment.config, *flags)
        self.deployment.callback(worker.kill)
        return worker

    def replenish(self, *flags):
        while len(self.workers) <= len(self.shards):
            self.workers.append(self.start(*flags))

    def holder(self, shard, *phases):
        """A worker whose /readyz shows the shard in one of these phases, or None."""
        return next((w for w, ready in self._readiness() if ready["shards"].get(str(shard)) in phases), None)

    def any_reports(self, outage):
        return any(outage in ready["outages"] for _, ready in self._readiness())

    def predicting(self, *shards):
        """Waits until each of the shards commits predictions, and returns the worker of the first."""
        seen = {}
        moved = {}

        def have_moved():
            for shard in set(shards) - moved.keys():
                if worker := self.holder(shard, "running"):
                    count = worker.metric("occfm_predictions_total", shard=str(shard))
                    if count > seen.get((worker, shard), count):
                        moved[shard] = worker
                    seen[worker, shard] = count  # It starts again from zero with each recovery.
            return len(moved) == len(shards) and moved[shards[0]]

        return self.wait_for(have_moved, f"shards {shards} to commit predictions", every=0.3)

    def await_merges(self):
        """Waits until each shard has merged a delta since its last recovery."""

        def has_merged(shard):
            worker = self.holder(shard, "running")
            return worker and worker.metric("occfm_merges_total", shard=str(shard))

        self.wait_for(lambda: all(map(has_merged, self.shards)), "every shard to merge", every=0.3)

    def successor(self, shard):
        """Waits until a worker has been given the shard, and returns it."""
        return self.wait_for(lambda: self.holder(shard, "recovering", "running"), "a successor", 0.03)

    def settle(self, predicting=True):
        """Waits until each shard predicts on a worker of its own, beside a standby."""
        self.replenish()

        def is_even():
            states = sorted(ready["state"] for _, ready in self._readiness())
            return states == ["running"] * len(self.shards) + ["standby"]

        self.wait_for(is_even, "a worker for each shard, and a standby")
        if predicting:
            self.predicting(*self.shards)

    def recoveries(self, worker=None):
        """For each recovery that was completed, the count of steps that it repeated."""
        text = worker.log.read_text(errors="replace") if worker else self.logs()
        return [int(steps) for steps in re.findall(r"after repeating (\d+) steps", text)]

    def logs(self):
        return "".join(log.read_text(errors="replace") for log in self.deployment.folder.glob("worker-*.log"))

    def stop(self):
        """The standby goes first, so that it takes over from nobody."""
        holders = [self.successor(shard) for shard in self.shards]
        for worker in set(self.workers) - set(holders):
            worker.kill()
            self.workers.remove(worker)
        for worker in self.workers:
            worker.process.send_signal(signal.SIGTERM)
        while self.workers:
            worker = self.workers.pop()
            assert worker.process.wait(120) == 0, worker.log.read_text()[-3000:]

    def kill(self, worker):
        worker.kill()
        self.kills += 1
        self.replace(worker)

    def replace(self, ended):
        self.workers.remove(ended)
        self.replenish()

    def freeze(self, worker):
        self._frozen.add(worker)
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(0.05)  # What it had already sent may still land, and change what we are about to look at.

    def thaw(self, worker):
        worker.process.send_signal(signal.SIGCONT)
        self._frozen.discard(worker)

    def freeze_anywhere(self, shard):
        """This and the two below leave the shard's worker frozen, and return it."""
        return self._freeze_when(shard, lambda: True, "a running shard")

    def freeze_mid_step(self, shard):
        return self._freeze_when(shard, lambda: self._transaction_is_open(shard), "an open transaction")

    def freeze_mid_checkpoint(self, shard):
        earlier = self._unfinished_checkpoint(shard)
        return self._freeze_when(
            shard, lambda: self._unfinished_checkpoint(shard) not in (None, earlier), "a checkpoint"
        )

    def finished_checkpoints(self, shard):
        return sorted(manifest.parent for manifest in self._checkpoints(shard).glob("*/manifest.json"))

    def await_checkpoint(self, *shards):
        earlier = {shard: set(self.finished_checkpoints(shard)) for shard in shards}
        self.wait_for(
            lambda: all(set(self.finished_checkpoints(shard)) - earlier[shard] for shard in shards),
            "a new checkpoint",
        )

    def _readiness(self):
        for worker in self.workers:
            if worker not in self._frozen and (body := worker.get("/readyz")[1]):
                yield worker, json.loads(body)

    def _freeze_when(self, shard, condition, what):
        worker = None

        def caught():
            nonlocal worker
            worker = worker or self.holder(shard, "running")
            if not (worker and condition()):
                return None
            self.freeze(worker)
            if condition():
                return worker
            self.thaw(worker)
            worker = None  # The shard may have moved.
            return None

        return self.wait_for(caught, what, every=0.003)

    def _checkpoints(self, shard):
        deployment = self.deployment
        return Path(
            deployment.settings["checkpoint.store"], deployment.application, f"shard-{shard}/checkpoints"
        )

    def _unfinished_checkpoint(self, shard):
        """Only the newest counts: an older one with no manifest is abandoned, or being pruned."""
        newest = max(self._checkpoints(shard).glob("*"), default=None)
        return None if newest is None or (newest / "manifest.json").exists() else newest

    def _transaction_is_open(self, shard):
        journal = TopicPartition(self.deployment.topics.journal, shard, OFFSET_END)
        try:
            # The end first: a transaction that begins between the two questions then does not count.
            end, stable = (w.offsets_for_times([journal], 1)[0].offset for w in reversed(self._watchers))
        except KafkaException:
            for watcher in self._watchers:  # Nothing else makes them look for a new leader.
                with contextlib.suppress(KafkaException):
                    watcher.list_topics(journal.topic, 1)
            return False
        return 0 <= stable < end
