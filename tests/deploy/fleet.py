"""Two workers and two shards, minute by minute, as the series that the real collector makes of them."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

from occfm_worker.engine.statistics import CALIBRATION_EDGES, SegmentSums
from occfm_worker.monitoring.collector import StatusCollector
from occfm_worker.monitoring.status import WorkerStatus
from occfm_worker.serving.measures import EveryApplication, Measures
from tests.support.statuses import FIXED, statistics


@dataclass
class Traffic:
    """What shard 0 gets in one minute. Losses, regret and sums are for each example."""

    events: int = 6000
    labels: int = 6000
    examples: int = 6000
    loss: float = 0.25
    constant_regret: float = -0.1
    predicted: float = 0.25
    observed: float = 0.25
    join: dict = field(default_factory=dict)
    dead_letters: int = 0
    checkpoints: bool = True
    labels_silent: bool = False
    silence_limit_s: float = 300.0
    retimed: int = 0
    prune_failures: int = 0
    frozen: bool = False
    guard_tripped: bool = False
    segment: tuple = ()
    """The weight, loss, predicted and observed of one value."""
    lowest_range: tuple = ()
    """The weight, predicted and observed of the recent examples in one range of probability."""


class Fleet:
    """Worker `a` begins with shard 0, which has a long history. Worker `b` has shard 1, which is idle."""

    def __init__(self, task="classification"):
        self.fixed = replace(FIXED, task=task)
        self.minute = 0
        self.workers = {}
        self.unreachable = set()
        self.stuck_since = None
        self.stalled = False
        self.server = None
        self.history = statistics(10**9)
        self.regret = -1e8
        self.checkpoint_time_s = None
        self._samples = defaultdict(dict)
        for name, shard in (("a", 0), ("b", 1)):
            self.start(name)
            self.recover(name, shard)

    @property
    def shard(self):
        return next((worker.shards[0] for worker in self.workers.values() if 0 in worker.shards), None)

    def start(self, name):
        self.workers[name] = WorkerStatus(joined=True)

    def recover(self, name, shard=0, finish=True):
        for worker in self.workers.values():
            worker.shards.pop(shard, None)
        status = self.workers[name].begin_recovery(shard)
        status.started_s = 60 * self.minute
        if finish:
            status.recovered(self.history if shard == 0 else statistics())
        return self

    def serve(self, age_s, interval_s=2):
        """With no age there is no model, and with no interval it is from a file."""
        current = age_s and SimpleNamespace(number=1, age_s=age_s)
        head = interval_s and SimpleNamespace(interval_ms=1000 * interval_s)
        self.server = Measures(
            self.fixed.application, SimpleNamespace(current=current, head=head, failures=0)
        )
        return self

    def set(self, **fields):
        vars(self.shard).update(fields)
        return self

    def run(self, minutes, **traffic):
        for _ in range(minutes):
            self._scrape()
            self.minute += 1
            if self.shard and self.shard.phase == "running":
                self._step(Traffic(**traffic))
        return self

    def input_series(self):
        def values(by_minute):
            for minute in range(self.minute):
                yield repr(by_minute[minute]) if minute in by_minute else gap(minute - 1 in by_minute)

        def gap(just_began):
            return "stale" if just_began else "_"

        return [{"series": name, "values": " ".join(values(known))} for name, known in self._samples.items()]

    def _step(self, traffic):
        old = self.history
        examples = traffic.examples
        calibration = None
        if traffic.lowest_range:
            calibration = np.zeros((len(CALIBRATION_EDGES) + 1, 3))
            calibration[0] = traffic.lowest_range
        self.history = replace(
            old,
            events=old.events + traffic.events,
            labels=old.labels + traffic.labels,
            examples=old.examples + examples,
            weight=old.weight + examples,
            loss=dict(Counter(old.loss) + Counter(model=traffic.loss * examples, linear=0.5 * examples)),
            label_sum=old.label_sum + traffic.observed * examples,
            prediction_sum=old.prediction_sum + traffic.predicted * examples,
            join={outcome: count + traffic.join.get(outcome, 0) for outcome, count in old.join.items()},
            labels_silent=traffic.labels_silent,
            silence_limit_s=traffic.silence_limit_s,
            recent_calibration=calibration,
            recent_group_auc=0.7,
            frozen=traffic.frozen,
            guard_tripped=traffic.guard_tripped,
            segments={"country": SegmentSums(("NO",), self.minute * np.array([traffic.segment]))}
            if traffic.segment
            else {},
        )
        self.regret += traffic.constant_regret * examples
        if traffic.checkpoints and self.minute % 5 == 0:
            self.checkpoint_time_s = 60 * self.minute
        shard = self.shard
        shard.statistics = self.history
        shard.regret = {"constant": self.regret}
        shard.checkpoint_time_s = self.checkpoint_time_s
        shard.retimed["labels"] += traffic.retimed
        shard.prune_failures += traffic.prune_failures
        shard.predictions += traffic.events
        shard.dead_letters["malformed"] += traffic.dead_letters

    def _scrape(self):
        for name, worker in self.workers.items():
            target = {"job": "occfm", "instance": name}
            self._record("up", target, name not in self.unreachable)
            if name in self.unreachable:
                continue
            for loop in (worker, *worker.shards.values()):
                loop.progress_s = time.monotonic() - 60 * (loop is self.shard and self.stalled)
                stuck = loop is self.shard and self.stuck_since is not None
                loop.heartbeat_s = time.monotonic() - (60 * (self.minute - self.stuck_since) if stuck else 0)
            self._collect(StatusCollector(self.fixed, worker), target)
        if self.server:
            self._collect(EveryApplication([self.server]), {"job": "occfm-serve", "instance": "server"})

    def _collect(self, collector, target):
        for family in collector.collect():
            if family.type != "histogram" and family.name != "occfm_recent_auc":
                for sample in family.samples:
                    self._record(sample.name, sample.labels | target, sample.value)

    def _record(self, name, labels, value):
        selector = ",".join(f'{label}="{text}"' for label, text in labels.items())
        self._samples[f"{name}{{{selector}}}"][self.minute] = float(value)
