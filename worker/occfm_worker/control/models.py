"""Finds, lists, exports and pins the models in the checkpoint store."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from occfm.solvers.learner import Learner
from occfm.solvers.saving import learner_of
from occfm.storage.model_file import ModelFileError, write_state
from occfm.storage.state import State
from occfm_worker.codecs.mapping import mapping_digest
from occfm_worker.engine.learners import with_parts
from occfm_worker.engine.monitors.names import FeatureNames, without_names
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.formats.model_name import check_model_name
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import parse_duration
from occfm_worker.store.kept import KeptModels
from occfm_worker.store.names import version_of
from occfm_worker.store.store import read_model
from occfm_worker.store.versions import OnCorrupt


class StoredModel(NamedTuple):
    """A model that was read from the checkpoint store or from a model file."""

    state: State
    manifest: Manifest | None
    """None for a model file on its own."""

    def learner(self) -> Learner:
        """Builds the learner, or raises `UsageError` if the state is not that of a usable model."""
        try:
            return learner_of(self.state)
        except ModelFileError as error:
            raise UsageError(f"cannot use the model: {error}") from None

    def has_other_mapping(self, settings: Settings) -> bool:
        """Whether the model is known to have been learned under another feature mapping than these."""
        return self.manifest is not None and self.manifest.mapping_digest != mapping_digest(settings.input)

    def export(self, path: Path, *, with_values: bool) -> None:
        """Writes the model as a model file. Any values of fields that it holds stay only `with_values`."""
        check_model_name(path)
        try:
            write_state(self.state if with_values else _without_values(self.state), path)
        except (OSError, ModelFileError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot write {path}: {cause}") from None


def _without_values(model: State) -> State:
    names = FeatureNames.restore(model.part("names"))
    if not names.names:
        return model
    names.forget_values()
    return with_parts(without_names(model), names=names.state())


def store_of(settings: Settings, shard: int) -> KeptModels:
    """One shard's checkpoints and kept models. Raises `UsageError` if there is no such shard."""
    if shard >= settings.shards:
        raise UsageError(f"there is no shard {shard}: shards = {settings.shards}, and they count from 0")
    return KeptModels(settings.checkpoint, settings.application, shard)


def find_version(settings: Settings, which: str, shard: int) -> int:
    """The version that `which` names: by its number, by a duration ago, or by a time."""
    if which.isdecimal():
        return int(which)
    time = _parse_time(which)
    if time is None:
        raise UsageError(f"{which!r} is neither a version, a duration such as 2h, nor a time with its zone")
    return store_of(settings, shard).version_at(int(time.timestamp() * 1000))


def find_model(settings: Settings, which: str | None, shard: int, on_corrupt: OnCorrupt) -> StoredModel:
    """Reads the model that `which` names: a version as for `find_version`, or a model file's path or URL.

    With None it reads the newest sound version, and tells `on_corrupt` of each that it passes over.
    """
    if which is not None and _names_a_file(which):
        return StoredModel(read_model(which, settings.checkpoint), None)
    version = None if which is None else find_version(settings, which, shard)
    manifest, state = store_of(settings, shard).model_at(version, on_corrupt)
    return StoredModel(state, manifest)


def list_models(settings: Settings, only_shard: int | None, on_corrupt: OnCorrupt) -> dict[str, Any]:
    """The checkpoints and the kept models of one shard or of all, each shard's newest first."""
    shards = range(settings.shards) if only_shard is None else [only_shard]
    listing: dict[str, Any] = {"checkpoints": [], "models": []}
    for shard in shards:
        store = store_of(settings, shard)
        pins = store.pins()
        manifests_by_kind = {
            "checkpoints": store.checkpoints.manifests(on_corrupt),
            "models": store.kept_manifests(on_corrupt),
        }
        for kind, manifests in manifests_by_kind.items():
            listing[kind] += [
                {"shard": shard, **describe_manifest(manifest), "pinned": pins.get(manifest.version)}
                for manifest in manifests
            ]
    return listing


def describe_manifest(manifest: Manifest) -> dict[str, Any]:
    """The facts about a stored version that need no reading of its model."""
    created = datetime.fromtimestamp(manifest.time_ms / 1000, UTC)
    return {
        "version": manifest.version,
        "created": f"{created:%Y-%m-%dT%H:%M:%SZ}",
        "examples": manifest.examples,
        "features": manifest.features,
        "bytes": manifest.bytes,
        "model": manifest.whole_model_url,
        **({} if manifest.is_whole else {"builds_on": version_of(manifest.chain[0].name)}),
    }


def pin_version(settings: Settings, which: str, shard: int) -> int:
    """Keeps the model of the version that `which` names until it is unpinned, and returns that version."""
    version = find_version(settings, which, shard)
    store_of(settings, shard).pin(version)
    return version


def unpin_version(settings: Settings, version: int, shard: int) -> None:
    """Lets retention delete this version again. Raises `UsageError` if it is not pinned."""
    store = store_of(settings, shard)
    pins = store.pins()
    if version not in pins:
        pinned = ", ".join(map(str, pins)) or "none"
        raise UsageError(f"version {version} is not pinned; the pins are {pinned}")
    store.unpin(version)


def _names_a_file(which: str) -> bool:
    if which.isdecimal():
        return False
    return Path(which).is_file() or _parse_time(which) is None


def _parse_time(text: str) -> datetime | None:
    """A duration ago, or a time with its zone. None for any other text."""
    with contextlib.suppress(ValueError):
        return datetime.now(UTC) - parse_duration(text)
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(text)
        if time.tzinfo:
            return time
    return None
