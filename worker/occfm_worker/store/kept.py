"""The earlier models of a shard, which an operator can inspect, export or roll back to.

Every checkpoint has a model, but checkpoints are large, so few are kept. Models alone, without the open
events, are saved more often and stay longer:

    shard-<n>/models/<version>-<random>/   the model's file, then manifest.json
    shard-<n>/pins/<version>.<who>         an empty file, which keeps that version from being pruned
    rollback/<command>/                    the model of the latest rollback, for all shards
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, cast, get_args

from occfm.storage.state import State
from occfm_worker.engine.monitors.names import without_names
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Checkpoint, Manifest, file_of
from occfm_worker.formats.errors import CorruptCheckpoint, NotRemoved
from occfm_worker.settings.section import millis
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.claim import Claim
from occfm_worker.store.folder import Folder
from occfm_worker.store.names import shard_path, version_of
from occfm_worker.store.versions import OnCorrupt, VersionFolder

PinnedBy = Literal["operator", "guard"]

_MINUTE_MS = 60_000
_HOUR_MS = 60 * _MINUTE_MS
_DAY_MS = 24 * _HOUR_MS
_NEWEST_ALWAYS_KEPT = 3
_MAX_GUARD_PINS = 5
_VERSIONS_IN_AN_ERROR = 10


class KeptModels:
    """Finds a shard's models by version or time, and writes, pins and prunes those that stand alone.

    The models within checkpoints are found too, but checkpoints are never changed here. Every method may
    raise `StoreUnavailable`, and may then be called again.
    """

    def __init__(
        self, settings: CheckpointSettings, application: str, shard: int, claim: Claim | None = None
    ) -> None:
        """A worker passes its `claim` on the store, which is then made before a model is written."""
        path = shard_path(application, shard)
        self._folder = Folder(settings.store, settings.revealed_options())
        self._claim = claim
        self._max_age_ms = millis(settings.keep_models)
        self._models = VersionFolder(self._folder, f"{path}/models")
        self._pins_path = f"{path}/pins"
        self._rollback_path = f"{application}/rollback"
        self._written_ms: dict[str, int] = {}
        """When each model was written, by name, so that pruning need not read every manifest each time."""
        self.checkpoints = VersionFolder(self._folder, f"{path}/checkpoints")
        self.url = self._folder.url(path)

    def write(self, checkpoint: Checkpoint) -> Manifest:
        """Save a checkpoint that holds only the model."""
        if self._claim:
            self._claim.make()
        return self._models.write(checkpoint)

    def manifests(self, on_corrupt: OnCorrupt | None = None) -> list[Manifest]:
        """The manifests of checkpoints and kept models together, newest first."""
        both = [*self.checkpoints.manifests(on_corrupt), *self.kept_manifests(on_corrupt)]
        return sorted(both, key=lambda manifest: -manifest.version)

    def kept_manifests(self, on_corrupt: OnCorrupt | None = None) -> list[Manifest]:
        """The manifests of the models that stand alone, newest first."""
        return self._models.manifests(on_corrupt)

    def version_at(self, time_ms: int) -> int:
        """The newest version that had been written by a given time."""
        manifests = self.manifests()
        for manifest in manifests:
            if manifest.time_ms <= time_ms:
                return manifest.version
        oldest = f": the oldest is version {manifests[-1].version}" if manifests else ""
        raise UsageError(f"no model in {self.url} is that old{oldest}")

    def model_at(self, version: int | None, on_corrupt: OnCorrupt | None = None) -> tuple[Manifest, State]:
        """Load the model of a version, or with None the newest that is not damaged.

        Raises `UsageError` if the store has no such version, and `CorruptCheckpoint` if it is damaged.
        """
        manifests = self.manifests(on_corrupt)
        if not manifests:
            raise UsageError(f"there is no checkpoint in {self.url}")
        damage = None
        for manifest in manifests:
            if version not in (None, manifest.version):
                continue
            versions = self._models if self._models.holds(manifest) else self.checkpoints
            try:
                return manifest, versions.load_part(manifest, "model")
            except CorruptCheckpoint as error:
                damage = error
                if on_corrupt and version is None:
                    on_corrupt(error)
        if damage:
            raise damage
        nearest = _list_versions_near(version or 0, manifests)
        raise UsageError(f"version {version} is not in {self.url}, which has {nearest}")

    def rollback_model(self, version: int, command_id: str) -> State:
        """Load the model that a rollback command asks for. Later commands have greater ids.

        The first shard to ask leaves a copy for the others. So either all shards can follow the command or
        none can, even if the version is pruned meanwhile.
        """
        copy = f"{self._rollback_path}/{command_id}/{file_of('model')}"
        with contextlib.suppress(FileNotFoundError, CorruptCheckpoint):
            return self._folder.read_state(copy)
        _, stored = self.model_at(version)
        model = without_names(stored)
        self._folder.write_state(copy, model, hashed=False)
        with contextlib.suppress(NotRemoved):
            for other_id in self._folder.subfolders(self._rollback_path):
                if other_id < command_id:
                    self._folder.remove(f"{self._rollback_path}/{other_id}")
        return model

    def pins(self) -> dict[int, PinnedBy]:
        """Who has pinned each pinned version, oldest version first."""
        pins = {}
        for name in self._folder.names(self._pins_path):
            version, _, who = name.partition(".")
            if version.isdecimal() and who in get_args(PinnedBy):
                pins[int(version)] = cast(PinnedBy, who)
        return pins

    def pin(self, version: int, who: PinnedBy = "operator") -> None:
        """Keep a version's model until it is unpinned. Of the guard's pins, only the newest few stay."""
        was_pinned = version in self.pins()
        # The pin is written first, so that the model cannot be pruned between finding it and pinning it.
        self._folder.write(self._pin_file(version, who), b"")
        try:
            if not any(manifest.version == version for manifest in self.kept_manifests()):
                self._copy_from_checkpoint(version)
        except BaseException:
            if not was_pinned:
                self._folder.remove(self._pin_file(version, who))
            raise
        pinned_by_guard = [pinned for pinned, by in self.pins().items() if by == "guard"]
        for older in pinned_by_guard[:-_MAX_GUARD_PINS]:
            self.unpin(older)

    def unpin(self, version: int) -> None:
        """Let a version be pruned again, whoever pinned it."""
        for who in get_args(PinnedBy):
            self._folder.remove(self._pin_file(version, who))

    def prune(self, newest: Manifest) -> None:
        """Remove the models before `newest` that are neither pinned nor chosen by `retained_by_age`."""
        names = sorted(self._models.names())
        written_ms = self._written_ms | {newest.name: newest.time_ms}
        if not written_ms.keys() >= set(names):
            written_ms |= {manifest.name: manifest.time_ms for manifest in self.kept_manifests()}
        self._written_ms = {name: written_ms[name] for name in names if name in written_ms}
        retained = retained_by_age(self._written_ms, newest.time_ms, self._max_age_ms)
        pins = self.pins()
        for name in names:
            version = version_of(name)
            if name not in retained and version < newest.version and version not in pins:
                self._models.remove(name)

    def _copy_from_checkpoint(self, version: int) -> None:
        manifest, model = self.model_at(version)
        source = f"{self.checkpoints.path_of(manifest.name)}/{file_of('model')}"
        target = f"{self._models.path_of(manifest.name)}/{file_of('model')}"
        if manifest.is_whole:
            fingerprint = manifest.files["model"]
            try:
                self._folder.copy(source, target)
            except FileNotFoundError:
                raise UsageError(f"version {version} has just been pruned") from None
        else:
            fingerprint = self._folder.write_state(target, model)
        self._models.write_manifest(
            replace(manifest, files={"model": fingerprint}, chunks={}, chunk_bytes_written=0, builds_on=[])
        )

    def _pin_file(self, version: int, who: PinnedBy) -> str:
        return f"{self._pins_path}/{version:012d}.{who}"


def retained_by_age(written_ms: Mapping[str, int], now_ms: int, max_age_ms: int) -> set[str]:
    """Choose the models to keep, given when each was written, oldest first.

    Those are the first of each minute for an hour, the first of each hour for a day, and the first of each
    day up to `max_age_ms`. The newest three are always kept.
    """
    first_of_period: dict[tuple[int, int], str] = {}
    for name, time_ms in written_ms.items():
        age_ms = now_ms - time_ms
        if age_ms <= max_age_ms:
            period_ms = _period_at(age_ms)
            first_of_period.setdefault((period_ms, time_ms // period_ms), name)
    newest = list(written_ms)[-_NEWEST_ALWAYS_KEPT:]
    return {*first_of_period.values(), *newest}


def _period_at(age_ms: int) -> int:
    if age_ms < _HOUR_MS:
        return _MINUTE_MS
    return _HOUR_MS if age_ms < _DAY_MS else _DAY_MS


def _list_versions_near(wanted: int, manifests: list[Manifest]) -> str:
    versions = {manifest.version for manifest in manifests}
    nearest = sorted(versions, key=lambda version: abs(version - wanted))[:_VERSIONS_IN_AN_ERROR]
    listed = ", ".join(map(str, sorted(nearest)))
    return f"{listed} and more" if len(versions) > len(nearest) else listed
