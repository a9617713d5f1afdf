"""The ways in which stored things fail to be read or written. Each calls for a different reaction."""

from occfm_worker.errors import UsageError, WorkerError


class StoreUnavailable(WorkerError):
    """The store cannot be reached, read or written now: try again."""


class CorruptCheckpoint(WorkerError):
    """A file is damaged or missing: use another."""


class RefusedCheckpoint(UsageError):
    """A sound file does not fit this release or these settings: stop, since an older one would hide that."""


class UnsoundState(WorkerError):
    """A state holds NaN or infinity, and was not written."""
