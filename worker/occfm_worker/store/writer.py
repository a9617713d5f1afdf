"""Writes checkpoints on a thread, so that the shard stops only for as long as it takes to copy its state."""

import copy
import dataclasses
import mmap
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.storage.state import State
from occfm_worker.formats.checkpoint import Checkpoint, Manifest
from occfm_worker.formats.errors import NotRemoved, StoreUnavailable, UnsoundState
from occfm_worker.store.store import CheckpointStore

Failure = StoreUnavailable | UnsoundState

_COPIED_AT_ONCE_BYTES = 16 << 20
_ALIGNMENT = 64


class BackgroundWriter:
    """One checkpoint at a time. Call its methods from one thread."""

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "checkpoint", _yield_to_scoring)
        self._room: Future[_Room] | None = None
        self._writing: Future[Manifest] | None = None
        self._pruning: Future[None] | None = None

    @property
    def busy(self) -> bool:
        """From `submit` until `poll` has given the result."""
        return self._writing is not None

    def ready(self, parts: Callable[[], Mapping[str, State]]) -> bool:
        """Whether `submit` would be quick. Ask after each step while a checkpoint is due.

        Getting pages from the system takes up to twenty times as long as copying into them, so the first
        call has the thread get them.
        """
        if self.busy:
            return False
        if self._room is None:
            size = sum(array.nbytes for part in parts().values() for array in part.arrays.values())
            if size <= _COPIED_AT_ONCE_BYTES:
                return True
            self._room = self._thread.submit(_Room, size + size // 32)  # The state grows meanwhile.
        return self._room.done()

    def submit(self, checkpoint: Checkpoint) -> None:
        """The checkpoint may hold views of live memory, which is free to change once this returns."""
        if self.busy:
            raise RuntimeError("a checkpoint is still being written")
        room, self._room = self._room.result() if self._room else _Room(0), None
        parts = {name: room.copy_of(part) for name, part in checkpoint.parts.items()}
        snapshot = dataclasses.replace(checkpoint, values=copy.deepcopy(checkpoint.values), parts=parts)
        self._writing = self._thread.submit(self._store.write, snapshot)

    def prune(self, announced: Manifest) -> None:
        """Prune on the thread. What an outage leaves behind goes the next time."""
        self._pruning = self._thread.submit(self._store.prune, announced)

    def poll(self, timeout_s: float | None = 0) -> Manifest | Failure | None:
        """Each write's manifest or failure, once, or `NotRemoved` from pruning. None if there is no news."""
        try:
            if self._pruning and self._pruning.done():
                pruning, self._pruning = self._pruning, None
                if isinstance(failure := pruning.exception(), StoreUnavailable):
                    raise NotRemoved(str(failure))
                pruning.result()
            if self._writing is None:
                return None
            self._writing.exception(timeout_s)
            writing, self._writing = self._writing, None
            return writing.result()
        except TimeoutError:
            return None
        except (StoreUnavailable, UnsoundState) as failure:
            return type(failure)(str(failure))  # The original's frames would keep the snapshot alive.

    def close(self, *, wait: bool = True) -> None:
        self._room = None
        self._thread.shutdown(wait=wait, cancel_futures=not wait)


def _yield_to_scoring() -> None:
    if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
        os.nice(10)


class _Room:
    """Memory whose pages are already there, handed out from the front."""

    def __init__(self, size: int) -> None:
        self._free = np.empty(size, np.uint8)
        self._free[:: mmap.PAGESIZE] = 0

    def copy_of(self, state: State) -> State:
        arrays = {name: self._copy(array) for name, array in state.arrays.items()}
        return state._replace(values=copy.deepcopy(state.values), arrays=arrays)

    def _copy(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.nbytes >= len(self._free):
            return array.copy()
        target = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        self._free = self._free[array.nbytes + -array.nbytes % _ALIGNMENT :]
        np.copyto(target, array)
        return target
