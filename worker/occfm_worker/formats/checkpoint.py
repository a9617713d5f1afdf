"""A checkpoint in memory, and the manifest whose presence makes a stored one complete."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from occfm.solvers.learner import Task
from occfm.storage.state import State
from occfm_worker.formats.errors import CorruptCheckpoint, RefusedCheckpoint, UnsoundState

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    """A shard's whole state after the committed step `version`."""

    version: int
    journal_offset: int
    """Of that step's entry."""
    values: dict[str, Any]
    """What the shard needs beside the engine, as JSON. Most of it is a `Progress`."""
    task: Task
    mapping_digest: str
    parts: dict[str, State]
    """Each is a file of its own. The part `model` is a model file."""
    examples: int = 0
    features: int = 0
    """With `examples`: the model's size, so that a listing need not load it."""
    chunks: dict[str, int] = field(default_factory=dict)
    """The chunks of open events that the engine's part names, with their bytes."""
    manifest: "Manifest | None" = field(default=None, compare=False)
    """Set on a checkpoint that was loaded."""


class Link(NamedTuple):
    """One of the checkpoints whose files a restore reads, by its name and `Manifest.files`."""

    name: str
    files: dict[str, dict[str, Any]]

    @property
    def bytes(self) -> int:
        return sum(file["bytes"] for file in self.files.values())


@dataclass(frozen=True)
class Manifest:
    """Describes a stored checkpoint: the fields of `Checkpoint`, with its files in place of its parts."""

    name: str
    """The checkpoint's folder: its version, and a random part."""
    url: str
    """Where that folder is now. Not stored, so that a store can be moved."""
    version: int
    journal_offset: int
    values: dict[str, Any]
    task: Task
    mapping_digest: str
    examples: int
    features: int
    time_ms: int
    files: dict[str, dict[str, Any]]
    """For each part, its file's `bytes` and `sha256`."""
    chunks: dict[str, int] = field(default_factory=dict)
    chunk_bytes_written: int = 0
    """Of the chunks that no earlier checkpoint had written."""
    builds_on: list[Link] = field(default_factory=list)
    """If its files are increments: the last whole checkpoint, and the increments since."""

    @property
    def is_whole(self) -> bool:
        """Whether its parts need no files of earlier checkpoints."""
        return not self.builds_on

    @property
    def chain(self) -> list[Link]:
        """All that it builds on, and then itself."""
        return [*self.builds_on, Link(self.name, self.files)]

    @property
    def bytes_written(self) -> int:
        """What this checkpoint added to the store."""
        return self.chain[-1].bytes + self.chunk_bytes_written

    @property
    def bytes(self) -> int:
        """Its whole size, with the chunks and the files that it shares with other checkpoints."""
        return sum(link.bytes for link in self.chain) + sum(self.chunks.values())

    @property
    def model_url(self) -> str:
        """Of its model's file. Unless that is whole, only `read_model` can read it."""
        return f"{self.url}/{file_of('model', whole=self.is_whole)}"

    @property
    def whole_model_url(self) -> str:
        """Of the model file that it has, or else builds on."""
        return f"{self.url.rpartition('/')[0]}/{self.chain[0].name}/{file_of('model')}"

    def require(self, task: Task) -> None:
        """Refuse a checkpoint that is for another task."""
        if task != self.task:
            raise RefusedCheckpoint(
                f"the checkpoint {self.url} is for the task {self.task}, but `task` is {task}. Restore the "
                "setting, or start a new model under another `application`"
            )


def file_of(part: str, *, whole: bool = True) -> str:
    """The name of a part's file in a checkpoint's folder."""
    return f"{part}.safetensors" if whole else f"{part}.increment.safetensors"


def encode_manifest(manifest: Manifest) -> bytes:
    """The manifest's file: JSON, with the format version and a checksum."""
    fields = {"format": FORMAT_VERSION} | asdict(manifest)
    del fields["name"], fields["url"]
    try:
        # The checksum must see the keys as a reader will.
        fields = json.loads(json.dumps(fields, allow_nan=False))
    except ValueError as error:
        raise UnsoundState(f"the checkpoint {manifest.url} would hold NaN or infinity") from error
    return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode()


def decode_manifest(data: bytes, name: str, url: str) -> Manifest:
    """Read the manifest of the checkpoint with this folder name and URL."""
    # Every format keeps this checksum, which tells a newer format from a damaged number.
    try:
        fields = json.loads(data)
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("it fails its checksum")
        written_as = fields.pop("format")
        if written_as <= FORMAT_VERSION:
            builds_on = [Link(*link) for link in fields.pop("builds_on", [])]
            return Manifest(name, url, **fields, builds_on=builds_on)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CorruptCheckpoint(f"{url}/{MANIFEST_FILE} is damaged: {error}") from error
    raise RefusedCheckpoint(
        f"the checkpoint {url} has format version {written_as}, and this release reads up to "
        f"{FORMAT_VERSION}: upgrade occfm"
    )


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
