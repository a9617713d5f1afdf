"""Holds the join's chunks in the checkpoint store, with the copies on this machine as a cache."""

import contextlib
import errno
import logging
import shutil
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm_worker.engine.join.chunks import ChunkRequest, spans_of
from occfm_worker.errors import UsageError
from occfm_worker.formats.errors import ChunksLost, CorruptCheckpoint, StoreUnavailable
from occfm_worker.store.folder import Folder
from occfm_worker.store.local_chunks import MEMORY_BYTES, LocalChunks
from occfm_worker.store.names import is_versioned
from occfm_worker.store.parity import chunk_in, with_parity

log = logging.getLogger(__name__)

_SPARE_BYTES = 8 * MEMORY_BYTES
"""Downloading leaves this much of the disk to new chunks, which cannot do without it."""
_RETRY_S = 5.0


class StoredChunks(LocalChunks):
    """A `ChunkStore` whose chunks are each uploaded once, by the first checkpoint that needs them.

    A chunk that this machine lacks is read from the store a few blocks at a time, so a recovered shard need
    not wait for `prefetch` to finish. Damage in the store is mended by parity if it is in one place, and
    otherwise raises `ChunksLost`.
    """

    def __init__(self, cache: str | None, owner: str, store: Folder, home: str) -> None:
        super().__init__(cache, owner)
        self.lost: set[str] = set()
        """The chunks that recovery knows to have no sound copy."""
        self.accepts_loss = False
        """Whether the engine is to go on without what is damaged in those."""
        self.with_retries: Callable[[Callable[[], Any]], Any] = lambda ask: ask()
        """Makes each read from the store, and may repeat it during an outage."""
        self._store = store
        self._home = home
        self._cache_is_set = cache is not None
        self._downloader: ThreadPoolExecutor | None = None
        self._stop_downloading = threading.Event()

    def go_live(self) -> None:
        """Call in the worker that runs the shard, and not in a command that only reads it.

        From now on `prefetch` works, `keep` reuses the chunks that a predecessor left on this machine, and
        the caller must call `make_room` before each step.
        """
        self.waits_for_room = True
        self._downloader = ThreadPoolExecutor(1, "chunks")
        try:
            if self._cache_is_set:
                self._ensure_folder()
        except OSError as error:
            # A full disk is no wrong setting: the shard pauses when it needs the room.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(f"cannot use checkpoint.cache, {self._root}: {error.strerror}") from None

    def is_written_off(self, name: str) -> bool:
        """Whether the operator has accepted the loss of whatever is damaged in this chunk."""
        return self.accepts_loss and name in self.lost

    def keep(self, names: Sequence[str]) -> None:
        """Declare which chunks a restored engine uses. Raises `CorruptCheckpoint` for an impossible name."""
        if foreign := [name for name in names if not is_versioned(name)]:
            raise CorruptCheckpoint(f"a checkpoint names the chunk {foreign[0]!r}, and no file is called so")
        super().keep(names)
        if self._downloader:
            self._remove_abandoned_folders(self._prefix, self._in_use)

    def read(self, requests: Sequence[ChunkRequest]) -> list[Bytes | None]:
        """The requested spans of each chunk, joined, or None for a chunk that is written off."""
        on_disk = len(self._on_disk)
        found = self._read_local(requests)
        if len(self._on_disk) < on_disk:  # Files have been damaged or removed.
            self.prefetch()
        remote = {index: request for index, request in enumerate(requests) if found[index] is None}
        spans = [
            (self._stored_path(request.name), start, stop)
            for request in remote.values()
            for start, stop in request.spans
        ]
        parts = iter(self.with_retries(lambda: self._store.read_spans(spans)))
        for index, request in remote.items():
            own_parts = [next(parts) for _ in request.spans]
            data = np.frombuffer(bytearray().join(own_parts), np.uint8)
            found[index] = data if request.is_sound(data) else self._read_mended(request)
        unread = {request.name for index, request in remote.items() if found[index] is None}
        if lost := sorted(name for name in unread if not self.is_written_off(name)):
            raise self._loss_of(lost)
        return found

    def prefetch(self) -> None:
        """Begin to download, on a thread, the chunks in use that are only in the store."""
        if self._downloader and not self._stop_downloading.is_set():
            self._downloader.submit(self._download_all, list(self._in_use))

    def upload(self, names: Collection[str]) -> int:
        """Write to the store those of the chunks that it lacks, and return their bytes in all."""
        if not names:
            return 0
        stored = set(self.stored())
        bytes_written = 0
        for name in names:
            if name not in stored:
                data = self.content(name)
                if data is None:
                    raise self._loss_of([name])
                self._store.write(self._stored_path(name), with_parity(data).data)
                bytes_written += len(data)
        return bytes_written

    def stored(self) -> list[str]:
        """The names of all the shard's chunks in the store."""
        return self._store.names(self._home)

    def remove_stored(self, name: str) -> None:
        """Remove a chunk from the store."""
        self._store.remove(self._stored_path(name))

    def close(self) -> None:
        """Stop downloading. The local chunks stay for the next worker only if `checkpoint.cache` is set."""
        self._stop_downloading.set()
        if self._downloader is None:
            return
        self._downloader.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            if self._folder:
                if self._cache_is_set and self._on_disk:
                    self._remove_folder.detach()
                self._remove_folder()
                self._unlock()

    def _download_all(self, names: list[str]) -> None:
        # From both ends inward: windows close on the oldest chunks, and most labels are for the newest.
        for index in sorted(range(len(names)), key=lambda index: min(index, len(names) - index)):
            while not self._stop_downloading.is_set():
                try:
                    self._download(names[index])
                    break
                except (StoreUnavailable, FileNotFoundError):  # The latter if the cache has just been wiped.
                    self._stop_downloading.wait(_RETRY_S)
                except OSError as error:
                    log.warning(
                        "open events will be read from the store, since %s has no room: %s", self._root, error
                    )
                    self._stop_downloading.set()

    def _download(self, name: str) -> None:
        if name not in self._in_use or name in self._in_memory or name in self._on_disk:
            return
        free_bytes = shutil.disk_usage(self._ensure_folder()).free
        if free_bytes < _SPARE_BYTES:
            raise OSError(f"{free_bytes // 10**6} MB are free")
        chunk = self._fetch(name)
        if chunk is not None:  # Otherwise a read will say so, if it is still needed.
            self._write(name, chunk)
            self._on_disk[name] = None
            self._discard([name])  # In case it was released during the download.

    def _read_mended(self, request: ChunkRequest) -> Bytes | None:
        chunk = self.with_retries(lambda: self._fetch(request.name))
        if chunk is None:
            return None
        data = spans_of(chunk, request.spans)
        if not request.is_sound(data):
            return None
        self._in_memory[request.name] = chunk
        return data

    def _fetch(self, name: str) -> Bytes | None:
        """A whole chunk from the store, mended as far as parity goes. None if the store lacks it."""
        path = self._stored_path(name)
        try:
            chunk, was_mended = chunk_in(np.frombuffer(bytearray(self._store.read(path)), np.uint8))
        except FileNotFoundError:
            return None
        if was_mended:
            log.warning("%s was damaged, and has been mended from its parity", self._store.url(path))
            if self._downloader:  # A command only reads.
                with contextlib.suppress(StoreUnavailable):
                    self._store.write(path, with_parity(chunk).data)
        return chunk

    def _loss_of(self, names: Sequence[str]) -> ChunksLost:
        url = self._store.url(self._stored_path(names[0]))
        return ChunksLost(
            f"the open events in {url} are damaged or missing, and {self._root} has no sound copy", names
        )

    def _stored_path(self, name: str) -> str:
        return f"{self._home}/{name}"
