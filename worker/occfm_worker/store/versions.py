"""A folder of saved versions of a shard. Checkpoints and kept models are both stored this way."""

import contextlib
import time
from collections.abc import Callable, Iterator

from occfm.storage.model_file import CorruptFile
from occfm.storage.state import State
from occfm_worker.formats.checkpoint import (
    MANIFEST_FILE,
    Checkpoint,
    Link,
    Manifest,
    decode_manifest,
    encode_manifest,
    file_of,
)
from occfm_worker.formats.errors import CorruptCheckpoint, StoreUnavailable, UnsoundState
from occfm_worker.formats.increment import with_increments
from occfm_worker.store.folder import Folder
from occfm_worker.store.names import is_versioned, unique_name

OnCorrupt = Callable[[CorruptCheckpoint], None]
"""Is told of each damaged version that is skipped."""


class VersionFolder:
    """Each version is a subfolder `<version>-<random>/` with a file for each part, and a manifest.

    The manifest is written last and removed first, so a version that has one is complete.
    """

    def __init__(self, folder: Folder, path: str) -> None:
        self.corrupt: set[str] = set()
        """The names of the versions that have been found damaged."""
        self._folder = folder
        self._path = path

    def write(
        self, checkpoint: Checkpoint, chunk_bytes_written: int = 0, builds_on: Manifest | None = None
    ) -> Manifest:
        """Save a checkpoint's parts as a new version. Its chunks must be in the store already.

        With `builds_on`, the parts are increments on that version's.
        """
        name = unique_name(checkpoint.version)
        path = self.path_of(name)
        try:
            files = {
                part: self._folder.write_state(f"{path}/{file_of(part, whole=builds_on is None)}", state)
                for part, state in checkpoint.parts.items()
            }
            manifest = Manifest(
                name=name,
                url=self._folder.url(path),
                version=checkpoint.version,
                journal_offset=checkpoint.journal_offset,
                values=checkpoint.values,
                task=checkpoint.task,
                mapping_digest=checkpoint.mapping_digest,
                examples=checkpoint.examples,
                features=checkpoint.features,
                time_ms=time.time_ns() // 1_000_000,
                files=files,
                chunks=checkpoint.chunks,
                chunk_bytes_written=chunk_bytes_written,
                builds_on=builds_on.chain if builds_on else [],
            )
            # If this process was suspended for long, a successor may have pruned the files as abandoned.
            if not self.has_files_of(manifest):
                raise StoreUnavailable(f"{manifest.url} was removed while it was being written")
            self.write_manifest(manifest)
        except (StoreUnavailable, UnsoundState):
            with contextlib.suppress(StoreUnavailable):  # On a full disk, leftovers would keep it full.
                self._folder.remove(path)
            raise
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        """Complete a version whose parts have been written."""
        self._folder.write(f"{self.path_of(manifest.name)}/{MANIFEST_FILE}", encode_manifest(manifest))

    def manifests(self, on_corrupt: OnCorrupt | None = None) -> list[Manifest]:
        """The manifests of all complete versions, newest first."""
        return list(self.iter_manifests(on_corrupt))

    def iter_manifests(self, on_corrupt: OnCorrupt | None = None) -> Iterator[Manifest]:
        """Like `manifests`, but reads each one only when it is asked for."""
        for file in reversed(self.files()):
            name, _, file_name = file.partition("/")
            if file_name != MANIFEST_FILE or not is_versioned(name):
                continue
            path = self.path_of(name)
            try:
                data = self._folder.read(f"{path}/{MANIFEST_FILE}")
                yield decode_manifest(data, name, self._folder.url(path))
            except FileNotFoundError:  # Pruned since the listing.
                continue
            except CorruptCheckpoint as error:
                self.corrupt.add(name)
                if on_corrupt:
                    on_corrupt(error)

    def load_part(self, manifest: Manifest, part: str) -> State:
        """Read one part of a version. Raises `CorruptCheckpoint` if a file of it is damaged or missing."""
        first, *increments = manifest.chain
        whole = self._read(first, part, whole=True)
        if not increments:
            return whole
        *earlier, last = increments
        try:
            earlier_states = (self._read(link, part, whole=False) for link in earlier)
            return with_increments(whole, earlier_states, self._read(last, part, whole=False))
        except CorruptFile as error:
            raise CorruptCheckpoint(f"{manifest.url} is damaged: {error}") from None

    def has_files_of(self, manifest: Manifest) -> bool:
        """Whether the files of a version's parts are there, with those that they build on."""
        for position, link in enumerate(manifest.chain):
            needed = {file_of(part, whole=position == 0) for part in link.files}
            if not needed <= set(self._folder.names(self.path_of(link.name))):
                return False
        return True

    def holds(self, manifest: Manifest) -> bool:
        """Whether a manifest was read from this folder."""
        return manifest.url == self._folder.url(self.path_of(manifest.name))

    def names(self) -> set[str]:
        """The names of all versions, complete or not."""
        return set(filter(is_versioned, self._folder.subfolders(self._path)))

    def files(self) -> list[str]:
        """Every file of every version, as `<name>/<file>`, in order."""
        return self._folder.names(self._path)

    def remove(self, name: str) -> None:
        """Remove a version. If this is interrupted, what is left looks unfinished and not corrupt."""
        self._folder.remove(f"{self.path_of(name)}/{MANIFEST_FILE}")
        self._folder.remove(self.path_of(name))

    def path_of(self, name: str) -> str:
        """The subfolder of a version, relative to the store."""
        return f"{self._path}/{name}"

    def _read(self, link: Link, part: str, *, whole: bool) -> State:
        path = f"{self.path_of(link.name)}/{file_of(part, whole=whole)}"
        try:
            return self._folder.read_state(path, link.files[part])
        except FileNotFoundError as error:
            raise CorruptCheckpoint(str(error)) from None
