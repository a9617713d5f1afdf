"""A live shard's checkpoint, as the start of a backtest."""

from collections.abc import Mapping
from datetime import UTC, datetime

from occfm.storage.state import State
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.settings.root import Settings
from occfm_worker.settings.topic_list import as_list
from occfm_worker.store.store import CheckpointStore


def find_checkpoint(store: CheckpointStore, wanted: str) -> Manifest:
    """The checkpoint that `--checkpoint` names: a version, `oldest` or `latest`."""
    manifests = store.manifests()
    if not manifests:
        raise UsageError(f"--checkpoint: there is none in {store.url}")
    choices = {str(manifest.version): manifest for manifest in reversed(manifests)}
    choices |= {"oldest": manifests[-1], "latest": manifests[0]}
    if wanted not in choices:
        raise UsageError(f"--checkpoint: {store.url} has no {wanted!r}; choose from {', '.join(choices)}")
    return choices[wanted]


def checkpoint_model(settings: Settings, shard: int, wanted: str) -> tuple[Manifest, State]:
    """The manifest and the model of that checkpoint of a shard, which must be for the settings' task."""
    store = CheckpointStore(settings.checkpoint, settings.application, shard)
    manifest = find_checkpoint(store, wanted)
    manifest.require(settings.task)
    return manifest, store.load_part(manifest, "model")


def first_unseen(manifest: Manifest, settings: Settings) -> str | None:
    """The value of `--from` that leaves out the events which a checkpoint has seen, if it has seen any."""
    topic = str(settings.inputs["features"])
    if not _has_read(manifest, topic):
        return None
    if settings.shards > 1 or len(as_list(topic).names) > 1:
        # Offsets cannot name several topics, and the checkpoint lacks those of the shards that it has merged.
        return datetime.fromtimestamp(manifest.time_ms / 1000, UTC).isoformat()
    positions = manifest.values["positions"]["features"]
    return ",".join(f"{partition}:{next_offset}" for partition, next_offset, *_ in positions) or None


def has_seen(manifest: Manifest, topic: str, starts: Mapping[int, int], ends: Mapping[int, int]) -> bool:
    """Whether the checkpoint's shard had read any event of this range of offsets, given by partition."""
    if not _has_read(manifest, topic):
        return False
    positions = manifest.values["positions"]["features"]
    for partition, next_offset, *_ in positions:
        if partition in starts and starts[partition] < min(next_offset, ends[partition]):
            return True
    return False


def _has_read(manifest: Manifest, topic: str) -> bool:
    """Whether the checkpoint's shard read its events from this topic, or from any of this list."""
    stored = manifest.values["settings"]["topics"]["features"]
    names = [stored] if isinstance(stored, str) else stored
    return not set(names).isdisjoint(as_list(topic).names)
