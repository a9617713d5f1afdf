"""A shard's checkpoints, and the other files that its recovery needs.

Each shard has a folder `<store>/<application>/shard-<n>/`:

    checkpoints/<version>-<random>/   a file for each part, then manifest.json; see `versions.py`
    chunks/<step>-<random>            open events, which checkpoints have in common; see `stored_chunks.py`
    taken-in/<step>-<random>/         attachments of journal entries
    shares/                           model deltas for the other shards; see `model_deltas.py`
    models/, pins/                    older models; see `kept.py`

An attachment is something that a step needs and that is too large for its journal entry: a model to adopt, a
peer's model delta, or dead letters. The entry holds its name, so that a replay can load it again.

Beside the shards' folders are `clusters/` (`claim.py`), `rollback/` (`kept.py`) and `published/`.
"""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from occfm.solvers.learner import Task
from occfm.storage.model_file import CorruptFile
from occfm.storage.state import FORMAT_VERSION, State
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import MANIFEST_FILE, Checkpoint, Manifest, file_of
from occfm_worker.formats.errors import CorruptCheckpoint
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.claim import Claim
from occfm_worker.store.folder import Folder
from occfm_worker.store.increments import IncrementalWriter
from occfm_worker.store.model_deltas import ModelDeltas
from occfm_worker.store.names import is_versioned, shard_path, unique_name, version_of
from occfm_worker.store.stored_chunks import StoredChunks
from occfm_worker.store.versions import OnCorrupt, VersionFolder


class CheckpointStore:
    """Writes, loads and prunes the checkpoints of one shard, with their chunks and attachments.

    Every method may raise `StoreUnavailable`, and may then be called again.
    """

    def __init__(self, settings: CheckpointSettings, application: str, shard: int) -> None:
        path = shard_path(application, shard)
        self._keep = settings.keep
        self._application = application
        self._folder = Folder(settings.store, settings.revealed_options())
        self._checkpoints = VersionFolder(self._folder, f"{path}/checkpoints")
        self._writer = IncrementalWriter(self._checkpoints, settings)
        self._attachments_path = f"{path}/taken-in"
        self._chunks_path = f"{path}/chunks"
        self.url = self._folder.url(path)
        self.deltas = ModelDeltas(self._folder, application, shard)
        self.claim = Claim(self._folder, application)
        self.chunks = StoredChunks(settings.cache, f"{application}-{shard}", self._folder, self._chunks_path)

    def write(self, checkpoint: Checkpoint) -> Manifest:
        """Save a checkpoint: first those of its chunks that are new, which `self.chunks` must hold."""
        self.claim.make()
        chunk_bytes_written = self.chunks.upload(checkpoint.chunks)
        return self._writer.write(checkpoint, chunk_bytes_written)

    def manifests(self, on_corrupt: OnCorrupt | None = None) -> list[Manifest]:
        """The manifests of the complete checkpoints, newest first."""
        return self._checkpoints.manifests(on_corrupt)

    def load(self, manifest: Manifest) -> Checkpoint:
        """Read every part of a checkpoint. Its chunks are read later, as they are needed."""
        return Checkpoint(
            version=manifest.version,
            journal_offset=manifest.journal_offset,
            values=manifest.values,
            task=manifest.task,
            mapping_digest=manifest.mapping_digest,
            parts={part: self.load_part(manifest, part) for part in manifest.files},
            examples=manifest.examples,
            features=manifest.features,
            chunks=manifest.chunks,
            manifest=manifest,
        )

    def load_part(self, manifest: Manifest, part: str) -> State:
        """Read one part of a checkpoint, such as `model`. Raises `CorruptCheckpoint` if it is damaged."""
        return self._checkpoints.load_part(manifest, part)

    def newest_sound(
        self,
        task: Task,
        on_corrupt: OnCorrupt,
        restore: Callable[[Checkpoint], None] = lambda _: None,
    ) -> Checkpoint | None:
        """The newest checkpoint that loads and that `restore` accepts, or None if there is no such one.

        Corrupt checkpoints, and those that need a lost chunk, are reported and skipped. `restore` raises
        `CorruptFile` if it finds the arrays inconsistent although their checksums are right. A checkpoint of
        another task or of a later format raises `RefusedCheckpoint`.
        """
        for manifest in self._checkpoints.iter_manifests(on_corrupt):
            manifest.require(task)
            try:
                self._require_chunks(manifest)
                checkpoint = self.load(manifest)
                restore(checkpoint)
                return checkpoint
            except CorruptCheckpoint as error:
                on_corrupt(error)
            except CorruptFile as error:
                on_corrupt(CorruptCheckpoint(f"{manifest.url} is damaged: {error}"))
            self._checkpoints.corrupt.add(manifest.name)
        return None

    def prune(self, announced: Manifest) -> None:
        """Keep `checkpoint.keep` versions up to the announced one, and remove what only older ones need.

        Increments need the whole checkpoint before them, and if that is damaged they are all lost. So with a
        `keep` of two or more, two whole ones stay. Anything newer than the announced checkpoint may be a
        successor's, and stays too.
        """
        files = set(self._checkpoints.files())
        names = self._checkpoints.names()

        def usable_versions(*, whole: bool) -> set[int]:
            needed_files = [MANIFEST_FILE, *(file_of(part, whole=whole) for part in announced.files)]
            return {
                version_of(name)
                for name in names - self._checkpoints.corrupt
                if version_of(name) <= announced.version
                and all(f"{name}/{file}" in files for file in needed_files)
            }

        wholes = sorted(usable_versions(whole=True))
        if not wholes:
            return
        kept_versions = sorted({*wholes, *usable_versions(whole=False)})[-self._keep :]
        wanted_wholes = min(self._keep, 2)
        oldest_wanted = min(kept_versions[0], *wholes[-wanted_wholes:])
        oldest_kept = max((version for version in wholes if version <= oldest_wanted), default=wholes[0])
        # Newest first, so that no increment outlasts what it builds on.
        for name in sorted(names, reverse=True):
            is_finished = f"{name}/{MANIFEST_FILE}" in files
            first_to_stay = oldest_kept if is_finished else announced.version
            if version_of(name) < first_to_stay:
                self._checkpoints.remove(name)
        # With fewer checkpoints than that, recovery can still fall back on a replay from the first step.
        if len(kept_versions) == self._keep and len(wholes) >= wanted_wholes:
            self._prune_attachments(oldest_kept)
            self._prune_chunks(oldest_kept)

    def attach(self, step: int, state: State) -> str:
        """Save an attachment for a step that is about to be made. Returns the name for its journal entry."""
        name = unique_name(step)
        self._folder.write_state(self._attachment_file(name), state, hashed=False)
        return name

    def attach_delta(
        self, step: int, peer: int, generation: int, sequence: int, format_version: int = FORMAT_VERSION
    ) -> tuple[str, State] | None:
        """Copy a peer's model delta as an attachment, since the peer will remove the original.

        Returns the attachment's name and the delta, or None if the peer has no such file.
        """
        name = unique_name(step)
        delta = self.deltas.copy_from(peer, generation, sequence, format_version, self._attachment_file(name))
        return None if delta is None else (name, delta)

    def deltas_by_shard(self) -> dict[int, ModelDeltas]:
        """The model deltas of each shard that has a folder, even if resharding has removed the shard."""
        suffixes = [name.removeprefix("shard-") for name in self._folder.subfolders(self._application)]
        numbers = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
        return {number: ModelDeltas(self._folder, self._application, number) for number in numbers}

    def attachment(self, name: str) -> State:
        """Load an attachment. Raises `CorruptCheckpoint` if it is damaged or missing."""
        if not is_versioned(name):  # The name comes from the journal, to which others may be able to write.
            raise CorruptCheckpoint(
                f"a step to repeat took in {name!r}, which no file of the store is called"
            )
        try:
            return self._folder.read_state(self._attachment_file(name))
        except FileNotFoundError as error:
            raise CorruptCheckpoint(f"a step to repeat took in a model, but {error}") from None

    def check_access(self) -> None:
        """Write, copy, read and delete a small file, to show that a worker will be able to."""
        self._folder.require_bucket()
        path = f"{self._application}/check-{uuid.uuid4().hex[:12]}"
        self._folder.write(f"{path}/written", b"occfm check")
        try:
            self._folder.copy(f"{path}/written", f"{path}/copied")
            self._folder.read(f"{path}/copied")
        finally:
            self._folder.remove(path)

    def _require_chunks(self, manifest: Manifest) -> None:
        lost = self.chunks.lost & manifest.chunks.keys()
        if lost and not self.chunks.accepts_loss:
            raise CorruptCheckpoint(f"{manifest.url} needs the lost chunk {min(lost)}")

    def _prune_attachments(self, oldest_kept: int) -> None:
        for name in self._folder.subfolders(self._attachments_path):
            if is_versioned(name) and version_of(name) <= oldest_kept:
                self._folder.remove(f"{self._attachments_path}/{name}")

    def _prune_chunks(self, oldest_kept: int) -> None:
        # A newer chunk that no manifest names may belong to a checkpoint that is still being written.
        stored = self.chunks.stored()
        self._folder.remove_abandoned(self._chunks_path, stored)
        older = [name for name in stored if is_versioned(name) and version_of(name) < oldest_kept]
        if not older:
            return
        needed = {name for manifest in self._checkpoints.manifests() for name in manifest.chunks}
        for name in older:
            if name not in needed:
                self.chunks.remove_stored(name)

    def _attachment_file(self, name: str) -> str:
        return f"{self._attachments_path}/{name}/{file_of('model')}"


def read_model(source: str, settings: CheckpointSettings) -> State:
    """Read the model file at a path or URL, with the store's options if the URL has the store's scheme.

    It may also be a checkpoint's increment, in its place in a store.
    """
    scheme, separator, _ = source.partition("://")
    is_url = bool(separator)
    if not is_url and Path(source).is_dir():
        raise UsageError(f"{source} is a folder; a checkpoint's model is its {file_of('model')}")
    has_store_scheme = is_url and scheme == settings.store.partition("://")[0]
    options = settings.revealed_options() if has_store_scheme else {}
    try:
        if source.endswith(file_of("model", whole=False)):
            return _model_of_increment(source, options)
        return Folder(source, options).read_state("")
    except (FileNotFoundError, CorruptCheckpoint) as error:
        raise UsageError(f"cannot use the model file: {error}") from None


def _model_of_increment(source: str, options: Mapping[str, Any]) -> State:
    shard_folder, _, file = source.rpartition("checkpoints/")
    name = file.partition("/")[0]
    if is_versioned(name):
        checkpoints = VersionFolder(Folder(shard_folder or ".", options), "checkpoints")
        for manifest in checkpoints.iter_manifests():
            if manifest.name == name:
                return checkpoints.load_part(manifest, "model")
    raise FileNotFoundError(
        "an increment needs its checkpoint in the store; `occfm model export` gives a file"
    )
