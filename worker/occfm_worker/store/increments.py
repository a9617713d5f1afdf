"""Decides whether a checkpoint is written whole, or as an increment on the one before."""

import time
from dataclasses import replace
from typing import NamedTuple

from occfm_worker.formats.checkpoint import Checkpoint, Manifest
from occfm_worker.formats.increment import Changes, Digests, digests_of
from occfm_worker.settings.section import millis
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.versions import VersionFolder

SMALLEST_BYTES = 16 << 20
"""A smaller checkpoint is always whole."""
LARGEST_FRACTION = 0.25
"""Of the whole state: more changes than this are not worth an increment."""
_MOST_IN_A_ROW = 15
"""With the whole one, they must all be read to restore the last."""


class _Written(NamedTuple):
    manifest: Manifest
    digests: dict[str, Digests]
    """By part."""


class IncrementalWriter:
    """Writes one process's checkpoints. The first is whole, since there are no digests to compare it with."""

    def __init__(self, checkpoints: VersionFolder, settings: CheckpointSettings) -> None:
        self._checkpoints = checkpoints
        self._whole_interval_ms = millis(settings.whole_interval)
        self._previous: _Written | None = None

    def write(self, checkpoint: Checkpoint, chunk_bytes_written: int) -> Manifest:
        """Save a checkpoint, as `VersionFolder.write` does."""
        size = sum(array.nbytes for part in checkpoint.parts.values() for array in part.arrays.values())
        if size < SMALLEST_BYTES or not self._whole_interval_ms:
            self._previous = None
            return self._checkpoints.write(checkpoint, chunk_bytes_written)

        digests = {name: digests_of(part) for name, part in checkpoint.parts.items()}
        previous = self._previous
        builds_on = None
        if previous and previous.digests.keys() == digests.keys():
            changes = {
                name: Changes(part, digests[name], previous.digests[name])
                for name, part in checkpoint.parts.items()
            }
            is_small = sum(each.bytes for each in changes.values()) <= LARGEST_FRACTION * size
            if is_small and self._may_build_on(previous.manifest, checkpoint):
                builds_on = previous.manifest
                increments = {name: each.increment() for name, each in changes.items()}
                checkpoint = replace(checkpoint, parts=increments)
        manifest = self._checkpoints.write(checkpoint, chunk_bytes_written, builds_on)
        self._previous = _Written(manifest, digests)
        return manifest

    def _may_build_on(self, previous: Manifest, checkpoint: Checkpoint) -> bool:
        whole, *increments = previous.chain
        if len(increments) >= _MOST_IN_A_ROW or sum(link.bytes for link in increments) > whole.bytes:
            return False
        if not self._checkpoints.has_files_of(previous):
            return False
        wholes = [manifest for manifest in self._checkpoints.manifests() if manifest.is_whole]
        written_ms = {manifest.name: manifest.time_ms for manifest in wholes}.get(whole.name)
        if written_ms is None or time.time_ns() // 1_000_000 - written_ms >= self._whole_interval_ms:
            return False
        # The newest two whole ones are never pruned, so both must be replaced for erased features to go.
        erasures = checkpoint.values.get("erasures", 0)
        return all(manifest.values.get("erasures", 0) == erasures for manifest in wholes[:2])
