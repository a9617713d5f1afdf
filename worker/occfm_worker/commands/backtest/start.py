"""The model that a backtest begins with: a file from `model.warm_start`, or a live shard's checkpoint."""

from collections.abc import Mapping

from occfm.solvers.learner import Learner
from occfm_worker.avro.mapping import mapping_digest
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.settings.root import Settings
from occfm_worker.shard.operator import fitting_learner
from occfm_worker.store.store import CheckpointStore, read_model


def find_checkpoint(store: CheckpointStore, wanted: str) -> Manifest:
    manifests = store.manifests()
    if not manifests:
        raise UsageError(f"--checkpoint: there is none in {store.url}")
    choices = {str(each.version): each for each in reversed(manifests)}
    choices |= {"oldest": manifests[-1], "latest": manifests[0]}
    if wanted not in choices:
        raise UsageError(f"--checkpoint: {store.url} has no {wanted!r}; choose from {', '.join(choices)}")
    return choices[wanted]


def checkpoint_model(
    settings: Settings, shard: int, wanted: str, *, same_input: bool
) -> tuple[Manifest, Learner]:
    """`same_input` says that events come through the settings' field mapping, as the checkpoint's did."""
    store = CheckpointStore(settings.checkpoint, settings.application, shard)
    manifest = find_checkpoint(store, wanted)
    manifest.require(settings.task, mapping_digest(settings.input) if same_input else manifest.mapping_digest)
    return manifest, fitting_learner(store.load_part(manifest, "model"), settings, "the checkpoint")


def warm_start_model(settings: Settings, source: str) -> Learner:
    return fitting_learner(read_model(source, settings.checkpoint), settings, "model.warm_start")


def has_seen(manifest: Manifest, topic: str, starts: Mapping[int, int], ends: Mapping[int, int]) -> bool:
    """Whether the shard had got past the start of this range of events."""
    if manifest.values["settings"]["topics"]["features"] != topic:
        return False
    positions = manifest.values["positions"]["features"]
    return any(
        number in starts and starts[number] < min(offset, ends[number]) for number, offset, *_ in positions
    )
