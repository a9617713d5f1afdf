"""Holds the join's chunks of open events on this machine: the newest in memory, and the rest on disk.

No file is synced, and none needs to survive a crash, since the store and Kafka can restore them all. The
folder may even be removed while it is in use.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm_worker.engine.join.chunks import ChunkRequest, spans_of
from occfm_worker.errors import WorkerError
from occfm_worker.store.names import unique_name

MEMORY_BYTES = 128 << 20
_PREFIX = "occfm-chunks-"
_MIN_SPANS_TO_PREFETCH = 8


class DiskFull(WorkerError):
    """The local disk has no room for a chunk, or cannot be written to for another reason."""


class LocalChunks:
    """A `ChunkStore` that moves its oldest chunks to a temporary folder once memory holds over
    `MEMORY_BYTES`.

    The folder is made within `cache`, or else within the system's temporary folder, and has `owner` in its
    name. A backtest has no owner.
    """

    def __init__(self, cache: str | None, owner: str = "") -> None:
        self.version = 0
        """The current step, which goes into the names of new chunks."""
        self.waits_for_room = False
        """Whether the owner calls `make_room` before each step. Otherwise `put` does."""
        self._root = Path(cache or tempfile.gettempdir())
        self._prefix = f"{_PREFIX}{owner}."
        self._folder: Path | None = None
        self._unlock: weakref.finalize[..., Any]
        self._remove_folder: weakref.finalize[..., Any]
        self._lock = threading.RLock()
        self._in_memory: dict[str, Bytes] = {}
        self._on_disk: dict[str, int | None] = {}
        """The checksum of each chunk on disk, or None if this process did not make the chunk."""
        self._in_use: dict[str, None] = {}
        """The chunks that the engine uses, as an ordered set, oldest first."""
        self._held: Collection[str] = ()

    def put(self, data: Bytes) -> str:
        """Take a new chunk, and return its name."""
        name = unique_name(self.version)
        self._in_use[name] = None
        self._in_memory[name] = data
        if not self.waits_for_room:
            self.make_room()
        return name

    def make_room(self) -> None:
        """Move the oldest chunks from memory to the disk, until the rest fit in `MEMORY_BYTES`.

        Raises `DiskFull`. Nothing is lost then, and it may be called again.
        """
        while sum(map(len, self._in_memory.values())) > MEMORY_BYTES:
            name, data = next(iter(self._in_memory.items()))
            if self._folder is None:
                self._remove_abandoned_folders(f"{_PREFIX}.")  # Those of backtests that were killed.
            try:
                self._write(name, data)
            except OSError as error:
                if self._remove_abandoned_folders(_PREFIX):
                    continue
                raise DiskFull(
                    f"cannot keep open events in {self._root}: {error.strerror or error}. Free or add space "
                    "there, set checkpoint.cache to another folder, or shorten labels.window"
                ) from None
            self._on_disk[name] = _checksum(data)
            del self._in_memory[name]

    def read(self, requests: Sequence[ChunkRequest]) -> list[Bytes | None]:
        """The requested spans of each chunk, joined. Raises `WorkerError` if any is damaged or missing."""
        found = self._read_local(requests)
        if any(data is None for data in found):
            raise WorkerError(f"open events in {self._root} are damaged, or have been removed")
        return found

    def is_written_off(self, name: str) -> bool:
        """Never: only a worker's operator can accept a loss."""
        return False

    def keep(self, names: Sequence[str]) -> None:
        """Declare which chunks the engine uses, and discard all others."""
        self._in_use = dict.fromkeys(names)
        self._discard([*self._in_memory, *list(self._on_disk)])

    def release(self, name: str) -> None:
        """Discard a chunk that the engine no longer uses, as soon as no checkpoint holds it."""
        self._in_use.pop(name, None)
        self._discard([name])

    def hold(self, names: Collection[str]) -> None:
        """Keep these chunks even if they are released, until the next call, for a checkpoint to write."""
        before = self._held
        self._held = names
        self._discard(list(before))

    def content(self, name: str) -> Bytes | None:
        """All the bytes of a chunk, or None if this machine has no sound copy. Any thread may call it."""
        data = self._in_memory.get(name)
        if data is not None:
            return data
        try:
            expected = self._on_disk[name]
            data = np.fromfile(self._path(name), np.uint8)
        except (OSError, KeyError):
            return None
        return data if expected in (None, _checksum(data)) else None

    def _read_local(self, requests: Sequence[ChunkRequest]) -> list[Bytes | None]:
        """Like `read`, but with None for each chunk of which this machine has no sound copy."""
        on_disk = [request for request in requests if request.name in self._on_disk]
        spans_on_disk = sum(len(request.spans) for request in on_disk)
        if spans_on_disk > _MIN_SPANS_TO_PREFETCH and hasattr(os, "posix_fadvise"):
            for request in on_disk:  # So that the disk works on all at once.
                with contextlib.suppress(OSError), _opened(self._path(request.name)) as file:
                    for start, stop in request.spans:
                        os.posix_fadvise(file, start, stop - start, os.POSIX_FADV_WILLNEED)
        return [self._read_one(request) for request in requests]

    def _read_one(self, request: ChunkRequest) -> Bytes | None:
        name, spans = request.name, request.spans
        if name in self._in_memory:
            return spans_of(self._in_memory[name], spans)
        if name not in self._on_disk:
            return None
        data = np.empty(sum(stop - start for start, stop in spans), np.uint8)
        filled = 0
        with contextlib.suppress(OSError), _opened(self._path(name)) as file:
            buffer = data.data
            for start, stop in spans:
                filled += os.preadv(file, [buffer[filled : filled + stop - start]], start)
            if filled == len(data) and request.is_sound(data):
                return data
        self._remove(name)
        return None

    def _write(self, name: str, data: Bytes) -> None:
        path = self._ensure_folder() / name
        try:
            path.write_bytes(data.data)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _discard(self, names: list[str]) -> None:
        with self._lock:
            for name in names:
                if name not in self._in_use and name not in self._held:
                    self._in_memory.pop(name, None)
                    self._remove(name)

    def _remove(self, name: str) -> None:
        if name in self._on_disk:
            self._on_disk.pop(name, None)
            with contextlib.suppress(OSError):
                self._path(name).unlink()

    def _path(self, name: str) -> Path:
        if self._folder is None:
            raise FileNotFoundError(name)
        return self._folder / name

    def _ensure_folder(self) -> Path:
        """Make the folder if there is none. It stays locked, so an unlocked one is known to be abandoned."""
        with self._lock:
            if self._folder and not self._folder.is_dir():
                self._remove_folder.detach()
                self._unlock()
                self._folder = None
                self._on_disk.clear()
            while self._folder is None:
                self._root.mkdir(parents=True, exist_ok=True)
                folder = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._root))
                lock = _try_lock(folder)
                if lock is None:  # Another process has just taken it for abandoned.
                    continue
                self._folder = folder
                self._unlock = weakref.finalize(self, os.close, lock)
                self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            return self._folder

    def _remove_abandoned_folders(self, prefix: str, wanted: Collection[str] = ()) -> bool:
        """Remove the chunk folders with this prefix that no process has locked, and say if there were any.

        The `wanted` chunks are first moved from them into this object's own folder.
        """
        found = False
        for folder in self._root.glob(f"{glob.escape(prefix)}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as unlocking:
                if folder.lstat().st_uid != os.geteuid():
                    continue
                lock = _try_lock(folder)
                if lock is None:
                    continue
                unlocking.callback(os.close, lock)
                for file in [each for each in folder.iterdir() if each.name in wanted]:
                    file.replace(self._ensure_folder() / file.name)
                    self._on_disk.setdefault(file.name, None)
                shutil.rmtree(folder)
                found = True
        return found


def _try_lock(folder: Path) -> int | None:
    """Lock a folder, and return the descriptor that holds the lock. None if it is locked or gone."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.stat()  # It may have been removed by whoever had the lock.
        return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError:
        os.close(descriptor)
        raise
    os.close(descriptor)
    return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _checksum(data: Bytes) -> int:
    """A plain sum: fast, and enough to keep a chunk that the disk has damaged out of the store."""
    words_end = len(data) // 8 * 8
    words = data[:words_end].view(np.uint64)
    return int(words.sum()) + int(data[words_end:].sum()) + len(data)
