"""What an operator can tell a running model, as it travels on the commands topic."""

import base64
import json
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, Self, get_args

FORMAT_VERSION = 1
MOST_KEYS = 20_000
"""In one command, so that it and its journal entry fit in a message."""

CommandAction = Literal["freeze", "resume", "rollback", "promote", "checkpoint", "replay", "forget"]


@dataclass(frozen=True)
class Command:
    """An operator's order to a running application. Every shard applies every command."""

    action: CommandAction
    version: int | None = None
    """For a rollback: the checkpoint whose model takes over."""
    shard: int = 0
    """Whose checkpoint that is, since each shard counts its own steps."""
    challenger: str | None = None
    """For a promotion."""
    generation: int | None = None
    """For one that a worker has asked for: it lapses once another generation of the model has begun."""
    keys: str = ""
    """For `forget`: the features' keys, as `packed_keys` gives them."""
    until_ms: int = 0
    """For `forget`: no event up to this time may teach them again."""

    def __post_init__(self) -> None:
        if self.action not in get_args(CommandAction):
            raise ValueError(f"unknown action {self.action!r}")
        version_fits = _is_count(self.version) if self.action == "rollback" else self.version is None
        if not version_fits:
            raise ValueError("a rollback, and nothing else, takes a version: a whole number from 0")
        if isinstance(self.challenger, str) != (self.action == "promote"):
            raise ValueError("a promotion, and nothing else, takes a challenger's name")
        if not _is_count(self.shard):
            raise ValueError("a shard is a whole number from 0")
        if (0 < len(unpacked_keys(self.keys)) <= MOST_KEYS) != (self.action == "forget"):
            raise ValueError(f"forgetting, and nothing else, takes 1 to {MOST_KEYS} keys")
        if not (_is_count(self.until_ms) and self.until_ms < 2**63):
            raise ValueError("a time is a whole number from 0")

    def encode(self) -> bytes:
        fields = asdict(self)
        if not self.keys:  # A worker of an earlier release would refuse any command that had these.
            del fields["keys"], fields["until_ms"]
        return json.dumps({"format": FORMAT_VERSION} | fields).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> Self:
        """Read a message of the commands topic. Raises ValueError if this release cannot apply it."""
        try:
            fields = json.loads(data or b"")
            written_as = fields.pop("format")
            if written_as != FORMAT_VERSION:
                raise ValueError(f"its format is {written_as!r}, and this release reads {FORMAT_VERSION}")
            return cls(**fields)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"not a command: {error}") from error


def packed_keys(keys: Sequence[int]) -> str:
    """Feature keys as text, for a command or the journal."""
    return base64.b64encode(struct.pack(f"<{len(keys)}Q", *keys)).decode()


def unpacked_keys(text: str) -> list[int]:
    """The inverse of `packed_keys`. Raises ValueError if the text is not of its making."""
    data = base64.b64decode(text, validate=True)
    if len(data) % 8:
        raise ValueError("a key has eight bytes")
    return [key for (key,) in struct.iter_unpack("<Q", data)]


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
