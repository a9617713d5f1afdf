"""What a running worker shows of itself. The shards write it, and the metrics endpoint reads it."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from occfm.kernels.arrays import Ints
from occfm.solvers.learner import Task
from occfm_worker.engine.statistics import Statistics
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.retrier import System

LATENCY_BOUNDS_S = (0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0)

Phase = Literal["recovering", "running", "paused", "stalled"]
Cause = Literal[
    "expired",
    "unmatched_label",
    "late_label",
    "late_event",
    "silenced",
    "duplicate_event",
    "duplicate_label",
    "shed_event",
    "shed_label",
    "dead_letter",
    "gap",
]
"""Why records went unlearned."""

STALLED_AFTER_S = 15.0


@dataclass(frozen=True)
class FixedSettings:
    """The settings that the metrics report, so that alerts can compare against them."""

    application: str
    task: Task
    solver: str
    shards: int
    max_pending: int
    checkpoint_interval_s: float


@dataclass
class ShardStatus:
    """A shard on one worker, from a recovery until it is dropped. It describes committed steps only.

    Counts here, unlike those in `statistics`, start with that recovery.
    """

    phase: Phase = "recovering"
    """`paused` means that the breaker has tripped, or the disk is full. Only `phase_now` is ever `stalled`.
    """
    version: int = 0
    statistics: Statistics | None = None
    """None until the shard has recovered. Replaced whole, so a reader sees the figures of one step."""
    inherited: Statistics | None = None
    """The statistics as recovery left them. Counters are exported as the growth since then."""
    started_s: float = field(default_factory=time.time)
    regret: dict[str, float] = field(default_factory=dict)
    hindsight_error: float = 0.0
    predictions: int = 0
    dead_letters: Counter[str] = field(default_factory=Counter)
    """By reason."""
    retimed: Counter[str] = field(default_factory=Counter)
    """For `features` and `labels`: records that were stamped ahead of the rest."""
    skipped: Counter[str] = field(default_factory=Counter)
    """For `features` and `labels`: messages that gave no record, and are no dead letters."""
    unlearned_s: dict[Cause, float] = field(default_factory=dict)
    """When records last went unlearned in bulk."""
    lag_records: dict[str, int] = field(default_factory=dict)
    """For `features` and `labels`: offsets on the broker that no committed step has taken."""
    lag_s: dict[str, float] = field(default_factory=dict)
    """For `features` and `labels`: the age of the oldest such record, or zero."""
    latency_counts: Ints = field(default_factory=lambda: np.zeros(len(LATENCY_BOUNDS_S) + 1, np.int64))
    """From event time to the commit of the prediction. Not cumulative; the last is the overflow."""
    latency_sum_s: float = 0.0
    checkpoint_time_s: float | None = None
    checkpoint_bytes: int = 0
    checkpoint_path: str | None = None
    checkpoints: int = 0
    checkpoint_failures: int = 0
    prune_failures: int = 0
    corrupt_checkpoints: int = 0
    lost_in_recovery: int = 0
    """Open events that recovery did without. The counter of lost events starts with these."""
    replayed_steps: int = 0
    digest_mismatches: int = 0
    aborted_transactions: int = 0
    merges: int = 0
    outages: set[System] = field(default_factory=set)
    retries: Counter[System] = field(default_factory=Counter)
    heartbeat_s: float = field(default_factory=time.monotonic)
    """When the shard last showed that it is not hung, which it also does while it waits out an outage."""
    progress_s: float = field(default_factory=time.monotonic)
    """When the shard last committed records, or found that there were none to take."""

    @property
    def phase_now(self) -> Phase:
        """`phase`, or `stalled` if the shard is running and has made no progress for too long."""
        is_stalled = self.phase == "running" and time.monotonic() - self.progress_s > STALLED_AFTER_S
        return "stalled" if is_stalled else self.phase

    def recovered(self, statistics: Statistics) -> None:
        """Mark the shard as running, with these statistics as the zero of its counters."""
        lost_before = statistics.join["lost"] - self.lost_in_recovery
        self.inherited = replace(statistics, join=statistics.join | {"lost": lost_before})
        self.statistics = statistics
        self.phase = "running"

    def show_checkpoint(self, manifest: Manifest) -> None:
        """Describe a checkpoint that has just been written or loaded as the newest."""
        self.checkpoint_time_s = manifest.time_ms / 1000
        self.checkpoint_bytes = manifest.bytes
        self.checkpoint_path = manifest.url


@dataclass
class WorkerStatus:
    """A worker's own state, and the status of each of its shards."""

    shards: dict[int, ShardStatus] = field(default_factory=dict)
    """The shards that this worker runs now. A standby has none."""
    joined: bool = False
    """Whether the consumer group has answered, even if with no shard."""
    broker_down: bool = False
    inputs_misaligned: bool = False
    recoveries: int = 0
    heartbeat_s: float = field(default_factory=time.monotonic)

    def begin_recovery(self, shard: int) -> ShardStatus:
        """Give a shard a fresh status. The caller removes it from `shards` when the shard is dropped."""
        self.recoveries += 1
        self.shards[shard] = status = ShardStatus()
        return status
