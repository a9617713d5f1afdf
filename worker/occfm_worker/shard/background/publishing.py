"""Publishes a shard's model to the store, for `Scorer.follow` and `occfm serve`.

A lineage begins with a snapshot of the model, and goes on with deltas and an occasional new snapshot. The
shard stops only to copy the rows that go into these, and threads write them.
"""

import math
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from occfm.scoring.publications import Head, Kind
from occfm.scoring.snapshots import DeltaTracker, ensemble_of, model_snapshot
from occfm.solvers.learner import Learner
from occfm.solvers.saving import model_state
from occfm.storage.state import State
from occfm_worker.formats.errors import NotRemoved, StoreUnavailable, UnsoundState
from occfm_worker.settings.section import millis
from occfm_worker.shard.background.checkpointing import report_prune_failure
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState
from occfm_worker.store.folder import Folder
from occfm_worker.store.published import Publications

# A new snapshot is due after this many deltas, or once they add up to this many times its size. That bounds
# the space in the store, and what a new follower has to read.
_MAX_DELTAS = 300
_MAX_DELTA_BYTES_FACTOR = 8
_MAX_COPYING_FRACTION = 0.1
"""The fraction of its time that a shard may spend on copying a model that has no deltas."""
_MAX_ATTEMPTS = 30
"""After this many failures a lineage is given up, or the changes behind a publication would pile up."""
_CHECK_INTERVAL_S = 10.0
"""How often to make sure that the store still has the files that followers need."""


@dataclass
class _Lineage:
    """The publications of one learner, under one feature mapping, by this worker."""

    name: str
    learner: Learner
    feature_settings: dict[str, Any]
    tracker: DeltaTracker | None
    """Makes the deltas. None for a solver that has none, each snapshot of which is a lineage of its own."""
    learning_counts: tuple[int, int]
    """The examples learned and the peers' deltas merged when the lineage began."""
    forget_orders: int
    """A forgotten value must leave the snapshots too, so each order ends the lineage."""
    sequence: int = 0
    snapshots: list[int] = field(default_factory=lambda: [0])
    """The sequence numbers of the last two snapshots that are in the store."""
    snapshot_bytes: int = 0
    deltas_since_snapshot: int = 0
    bytes_since_snapshot: int = 0
    needs_pruning: bool = True
    signature_edits: int = -1
    """Those of the signature when a delta last carried it."""

    def is_snapshot_due(self) -> bool:
        return (
            self.deltas_since_snapshot >= _MAX_DELTAS
            or self.bytes_since_snapshot >= _MAX_DELTA_BYTES_FACTOR * self.snapshot_bytes
        )


@dataclass
class _Publication:
    """What one interval writes: a file if the model has changed, and then the head."""

    head: Head
    file: tuple[Kind, State] | None
    prunes: bool
    checks_files: bool
    attempts: int = 0
    found_files_lost: bool = False


class _SnapshotWrite(NamedTuple):
    lineage: _Lineage
    sequence: int
    future: Future[None]


class ModelPublisher:
    """Publishes the model every `publish.interval`. On any shard but `publish.shard` it does nothing."""

    def __init__(self, context: ShardContext, state: ShardState) -> None:
        settings = context.settings
        self._context = context
        self._state = state
        interval = settings.publish.interval if settings.publish.shard == context.number else None
        self._interval_ms = millis(interval) if interval else 0
        folder = Folder(settings.checkpoint.store, settings.checkpoint.revealed_options())
        self._store = Publications(folder, settings.application)
        # A large snapshot takes several intervals to write, and deltas must not wait behind it.
        self._threads = ThreadPoolExecutor(2, "publishing")
        self._lineage: _Lineage | None = None
        self._unsent: _Publication | None = None
        self._sending: Future[None] | None = None
        self._snapshot_write: _SnapshotWrite | None = None
        self._due_s = -math.inf
        self._check_due_s = context.clock.monotonic_s() + _CHECK_INTERVAL_S

    def poll(self) -> None:
        """Start a publication if one is due. Call it only between steps, when the state is committed."""
        if not self._interval_ms:
            return
        self._collect_snapshot()
        self._collect_publication()
        now_s = self._context.clock.monotonic_s()
        if self._sending is not None or now_s < self._due_s:
            return
        self._due_s = now_s + self._interval_ms / 1000
        if self._unsent is None:  # Otherwise the one that failed is tried again.
            self._unsent = self._next_publication()
        if self._lineage is not None and self._lineage.tracker is None:
            copying_s = self._context.clock.monotonic_s() - now_s
            self._due_s = max(self._due_s, now_s + copying_s / _MAX_COPYING_FRACTION)
        self._sending = self._threads.submit(self._send, self._unsent)

    def close(self) -> None:
        """Stop tracking the model, and end the threads without waiting for them."""
        self._end_lineage()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _next_publication(self) -> _Publication:
        version = self._state.version
        now_ms = self._context.clock.now_ms()
        stamp = {"version": version, "time_ms": now_ms}
        lineage = self._lineage
        file: tuple[Kind, State] | None = None
        if lineage is None or not self._can_continue(lineage):
            lineage = self._start_lineage(now_ms)
            file = ("snapshot", self._take_snapshot(lineage, stamp))
        elif (delta := self._take_delta(lineage, stamp)) is not None:
            file = ("delta", delta)
            if lineage.is_snapshot_due() and self._snapshot_write is None:
                self._start_snapshot_write(lineage, stamp)
        head = Head(
            lineage.name,
            lineage.snapshots,
            lineage.sequence,
            self._context.number,
            version,
            now_ms,
            self._interval_ms,
        )
        now_s = self._context.clock.monotonic_s()
        checks_files = now_s >= self._check_due_s
        if checks_files:
            self._check_due_s = now_s + _CHECK_INTERVAL_S
        publication = _Publication(head, file, prunes=lineage.needs_pruning, checks_files=checks_files)
        lineage.needs_pruning = False
        return publication

    def _can_continue(self, lineage: _Lineage) -> bool:
        """Whether a delta, or nothing at all, can bring the lineage's followers to the present model."""
        learner = self._state.engine.learner
        if learner is not lineage.learner or self._state.feature_settings() != lineage.feature_settings:
            return False
        if self._state.engine.forgotten.orders != lineage.forget_orders:
            return False
        if lineage.tracker is None:
            return self._learning_counts() == lineage.learning_counts
        return ensemble_of(learner) is lineage.tracker.ensemble

    def _start_lineage(self, now_ms: int) -> _Lineage:
        self._end_lineage()
        learner = self._state.engine.learner
        ensemble = ensemble_of(learner)
        self._lineage = _Lineage(
            name=f"{now_ms:015d}-{uuid.uuid4().hex[:12]}",
            learner=learner,
            feature_settings=self._state.feature_settings(),
            tracker=None if ensemble is None else DeltaTracker(ensemble),
            learning_counts=self._learning_counts(),
            forget_orders=self._state.engine.forgotten.orders,
        )
        return self._lineage

    def _end_lineage(self) -> None:
        if self._lineage is not None and self._lineage.tracker is not None:
            self._lineage.tracker.close()
        self._lineage = None

    def _take_delta(self, lineage: _Lineage, stamp: dict[str, int]) -> State | None:
        delta = None if lineage.tracker is None else lineage.tracker.take()
        if delta is None:
            return None
        lineage.sequence += 1
        lineage.deltas_since_snapshot += 1
        lineage.bytes_since_snapshot += _bytes_of(delta)
        values = delta.values | stamp
        signature = self._state.engine.signature
        if signature.edits != lineage.signature_edits:
            lineage.signature_edits = signature.edits
            values["signature"] = signature.stored()
        return delta._replace(values=values)

    def _take_snapshot(self, lineage: _Lineage, stamp: dict[str, int]) -> State:
        if lineage.tracker is None:
            snapshot = model_state(lineage.learner).copy()
        else:
            snapshot = model_snapshot(lineage.tracker.ensemble)
        lineage.snapshot_bytes = _bytes_of(snapshot)
        lineage.deltas_since_snapshot = 0
        lineage.bytes_since_snapshot = 0
        values = snapshot.values | lineage.feature_settings | stamp | {"task": self._state.settings.task}
        return snapshot._replace(values=values | {"signature": self._state.engine.signature.stored()})

    def _start_snapshot_write(self, lineage: _Lineage, stamp: dict[str, int]) -> None:
        snapshot = self._take_snapshot(lineage, stamp)
        future = self._threads.submit(self._store.put, lineage.name, lineage.sequence, "snapshot", snapshot)
        self._snapshot_write = _SnapshotWrite(lineage, lineage.sequence, future)

    def _learning_counts(self) -> tuple[int, int]:
        return self._state.engine.learned, sum(self._state.exchange.merged.values())

    def _send(self, publication: _Publication) -> None:
        """On a thread: write the file, then the head that names it, and then prune."""
        head = publication.head
        if publication.file is not None:
            self._store.put(head.lineage, head.sequence, *publication.file)
        self._store.announce(head)
        if publication.checks_files:
            publication.found_files_lost = not self._store.is_whole(head)
        if publication.prunes:
            try:
                self._store.prune(head)
            except NotRemoved as error:
                report_prune_failure(self._context, error)

    def _collect_snapshot(self) -> None:
        write = self._snapshot_write
        if write is None or not write.future.done():
            return
        self._snapshot_write = None
        if self._has_succeeded(write.future):
            write.lineage.snapshots = [write.lineage.snapshots[-1], write.sequence]
            write.lineage.needs_pruning = True

    def _collect_publication(self) -> None:
        sending = self._sending
        if sending is None or not sending.done():
            return
        self._sending = None
        self._due_s = max(self._due_s, self._context.clock.monotonic_s() + self._store.head_pause_s)
        assert self._unsent is not None
        self._unsent.attempts += 1
        if self._has_succeeded(sending):
            if self._unsent.found_files_lost:
                self._context.log.warning("the store has lost published files, so a new snapshot follows")
                self._end_lineage()
            self._unsent = None
        elif self._unsent.attempts >= _MAX_ATTEMPTS:
            self._unsent = None
            self._end_lineage()

    def _has_succeeded(self, write: Future[None]) -> bool:
        try:
            write.result()
        except StoreUnavailable as error:
            self._context.retrier.failed("store", error)
            return False
        except UnsoundState as error:
            self._context.warn("publishing", f"followers keep the last good model: {error}")
            return False
        self._context.retrier.succeeded("store")
        return True


def _bytes_of(state: State) -> int:
    return sum(array.nbytes for array in state.arrays.values())
