"""The ways in which stored things fail to be read or written. Each calls for a different reaction."""

from collections.abc import Iterable

from occfm_worker.errors import UsageError, WorkerError


class StoreUnavailable(WorkerError):
    """The store cannot be reached, read or written now: try again."""


class NoSuchStore(StoreUnavailable):
    """The store is a file, or its bucket does not exist. At the start, that is a wrong setting."""


class NotRemoved(StoreUnavailable):
    """Files that are no longer needed stay in the store. Nothing is lost, but it fills up."""


class CorruptCheckpoint(WorkerError):
    """A file is damaged or missing: use another."""


class ChunksLost(WorkerError):
    """These chunks of open events have no sound copy: recover the shard again, which rebuilds them."""

    def __init__(self, message: str, names: Iterable[str]) -> None:
        super().__init__(message)
        self.names = frozenset(names)


class RefusedCheckpoint(UsageError):
    """A sound file does not fit this release or these settings: stop, since an older one would hide that."""


class UnsoundState(WorkerError):
    """A state holds NaN or infinity, and was not written."""
