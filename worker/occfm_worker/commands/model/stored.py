"""Finds the checkpoints and models that an operator names."""

import sys
from typing import NamedTuple

from occfm.solvers.learner import Learner
from occfm.solvers.saving import learner_of
from occfm.storage.model_file import ModelFileError
from occfm.storage.state import State
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.formats.errors import CorruptCheckpoint
from occfm_worker.settings.root import Settings
from occfm_worker.store.store import CheckpointStore, read_model


class StoredModel(NamedTuple):
    state: State
    manifest: Manifest | None
    """None for a model file on its own."""

    def learner(self) -> Learner:
        try:
            return learner_of(self.state)
        except ModelFileError as error:
            raise UsageError(f"cannot use the model: {error}") from None


def store_of(settings: Settings, shard: int) -> CheckpointStore:
    if shard >= settings.shards:
        raise UsageError(f"there is no shard {shard}: shards = {settings.shards}, and they count from 0")
    return CheckpointStore(settings.checkpoint, settings.application, shard)


def find_model(settings: Settings, which: str | None, shard: int) -> StoredModel:
    """`which` is a version, a model file's path or URL, or None for the newest version."""
    if which is not None and not which.isdecimal():
        return StoredModel(read_model(which, settings.checkpoint), None)
    manifest, state = store_of(settings, shard).model_at(None if which is None else int(which), warn)
    return StoredModel(state, manifest)


def warn(error: CorruptCheckpoint) -> None:
    print(f"occfm: passing over a corrupt checkpoint: {error}", file=sys.stderr)
