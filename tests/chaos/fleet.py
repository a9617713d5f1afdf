"""The workers of one shard, and what can be seen of them from outside: endpoints, the store, the broker."""

import contextlib
import json
import re
import signal
import time
from pathlib import Path

from confluent_kafka import OFFSET_END, Consumer, KafkaException, TopicPartition

from tests.support.waiting import wait_for

WORKERS = 3
"""With two spare, the next fault need not wait for a replacement to start."""


class Fleet:
    def __init__(self, deployment):
        self.deployment = deployment
        self.workers = []
        self.kills = 0
        self._logs = []
        self.checkpoints = Path(
            deployment.settings["checkpoint.store"], deployment.application, "shard-0/checkpoints"
        )
        client = {"bootstrap.servers": deployment.bootstrap, "group.id": "watcher", "log_level": 0}
        self._watchers = [
            deployment.enter_context(contextlib.closing(Consumer(client | {"isolation.level": level})))
            for level in ("read_committed", "read_uncommitted")
        ]

    def wait_for(self, condition, what, every=0.1):
        """Fails at once if a worker has ended by itself."""

        def holds():
            for worker in self.workers:
                worker.wait_for(lambda: True, what)
            return condition()

        return wait_for(holds, what, timeout=300, every=every)

    def replenish(self):
        while len(self.workers) < WORKERS:
            self.workers.append(self.deployment.start(wait=False))
            self._logs.append(self.workers[-1].log)

    def in_state(self, *states, among=None):
        """A worker whose /readyz gives one of these states, or None."""
        for worker in among or self.workers:
            if (body := worker.get("/readyz")[1]) and json.loads(body)["state"] in states:
                return worker
        return None

    def any_reports(self, outage):
        replies = (worker.get("/readyz")[1] for worker in self.workers)
        return any(outage in json.loads(body)["outages"] for body in replies if body)

    def predicting(self, among=None):
        """Waits until a worker commits predictions, and returns it."""
        seen = {}

        def has_moved():
            if worker := self.in_state("running", among=among):
                count = worker.metric("occfm_predictions_total")
                return worker if count > seen.setdefault(worker, count) else None
            return None

        return self.wait_for(has_moved, "a worker to commit predictions")

    def successor(self, among=None):
        """Waits until a worker has been given the shard, and returns it."""
        return self.wait_for(lambda: self.in_state("recovering", "running", among=among), "a successor", 0.01)

    def recoveries(self):
        """For each recovery that was completed, the count of steps that it repeated."""
        return [int(steps) for steps in re.findall(r"after repeating (\d+) steps", self.logs())]

    def logs(self):
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def settle(self):
        """Waits for one worker that predicts and one standby, and returns the first."""
        self.replenish()
        self.wait_for(lambda: self.in_state("standby") and self.in_state("running"), "a worker and a standby")
        return self.predicting()

    def stop(self):
        """The standbys go first, so that none takes over from the worker that lived through the faults."""
        active = self.wait_for(lambda: self.in_state("running"), "a running worker")
        for worker in self.workers:
            if worker is not active:
                worker.kill()
        active.stop()

    def kill(self, worker):
        worker.kill()
        self.kills += 1
        self.workers.remove(worker)
        self.replenish()

    def freeze(self, worker):
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(0.05)  # What it had already sent may still land, and change what we are about to look at.

    def thaw(self, worker):
        worker.process.send_signal(signal.SIGCONT)

    def freeze_when(self, worker, condition, what):
        """Leaves the worker frozen at a moment when the condition holds."""

        def caught():
            if not condition():
                return False
            self.freeze(worker)
            return condition() or self.thaw(worker)

        self.wait_for(caught, what, every=0.001)

    def freeze_mid_step(self, worker):
        self.freeze_when(worker, self._transaction_is_open, "an open transaction")

    def freeze_mid_checkpoint(self, worker):
        earlier = self._unfinished_checkpoint()
        self.freeze_when(worker, lambda: self._unfinished_checkpoint() not in (None, earlier), "a checkpoint")

    def finished_checkpoints(self):
        return sorted(manifest.parent for manifest in self.checkpoints.glob("*/manifest.json"))

    def await_checkpoint(self):
        earlier = set(self.finished_checkpoints())
        self.wait_for(lambda: set(self.finished_checkpoints()) - earlier, "a new checkpoint")

    def _unfinished_checkpoint(self):
        """Only the newest counts: an older one with no manifest is abandoned, or being pruned."""
        newest = max(self.checkpoints.glob("*"), default=None)
        return None if newest is None or (newest / "manifest.json").exists() else newest

    def _transaction_is_open(self):
        journal = TopicPartition(self.deployment.topics.journal, 0, OFFSET_END)
        try:
            # The end first: a transaction that begins between the two questions then does not count.
            end, stable = (w.offsets_for_times([journal], 5)[0].offset for w in reversed(self._watchers))
        except KafkaException:
            return False
        return 0 <= stable < end
