"""Failures that end a command with one clear line and no traceback."""


class WorkerError(Exception):
    """The work failed: exit status 1."""

    exit_status = 1


class UsageError(WorkerError):
    """A wrong flag, setting or input file: exit status 2."""

    exit_status = 2
