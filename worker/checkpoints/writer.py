"""Writes checkpoints on a thread, so that the shard stops only for as long as it takes to copy its state."""

import copy
import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor

from occfm.state import State
from worker.checkpoints.errors import StoreUnavailable, UnsoundState
from worker.checkpoints.manifest import Checkpoint, Manifest
from worker.checkpoints.store import CheckpointStore

Failure = StoreUnavailable | UnsoundState


class BackgroundWriter:
    """One checkpoint at a time. Call its methods from one thread."""

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[Manifest] | None = None
        self._pruning: Future[None] | None = None

    @property
    def busy(self) -> bool:
        """From `submit` until `poll` has given the result."""
        return self._writing is not None

    def submit(self, checkpoint: Checkpoint) -> None:
        """The checkpoint may hold views of live memory, which is free to change once this returns."""
        if self.busy:
            raise RuntimeError("a checkpoint is still being written")
        parts = {
            name: State(copy.deepcopy(part.values), part.copy().arrays)
            for name, part in checkpoint.parts.items()
        }
        snapshot = dataclasses.replace(checkpoint, values=copy.deepcopy(checkpoint.values), parts=parts)
        self._writing = self._thread.submit(self._store.write, snapshot)

    def prune(self, announced: Manifest) -> None:
        """Prune on the thread. What an outage leaves behind goes the next time."""
        self._pruning = self._thread.submit(self._store.prune, announced)

    def poll(self, timeout_s: float | None = 0) -> Manifest | Failure | None:
        """Each write's manifest or failure, once, and any failure to prune. None if there is no news."""
        try:
            if self._pruning and self._pruning.done():
                pruning, self._pruning = self._pruning, None
                pruning.result()
            if self._writing is None:
                return None
            self._writing.exception(timeout_s)
            writing, self._writing = self._writing, None
            return writing.result()
        except TimeoutError:
            return None
        except (StoreUnavailable, UnsoundState) as failure:
            return failure.with_traceback(None)  # Its frames hold the snapshot.

    def close(self, *, wait: bool = True) -> None:
        self._thread.shutdown(wait=wait, cancel_futures=not wait)
