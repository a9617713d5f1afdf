"""What an operator can tell a running model, as it travels on the commands topic."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self, get_args

FORMAT_VERSION = 1

Action = Literal["freeze", "resume", "rollback"]


@dataclass(frozen=True)
class Command:
    """Every shard applies every command."""

    action: Action
    version: int | None = None
    """For a rollback: the checkpoint whose model takes over."""
    shard: int = 0
    """Whose checkpoint that is, since each shard counts its own steps."""

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise ValueError(f"unknown action {self.action!r}")
        if not (_is_count(self.version) if self.action == "rollback" else self.version is None):
            raise ValueError("a rollback, and nothing else, takes a version: a whole number from 0")
        if not _is_count(self.shard):
            raise ValueError("a shard is a whole number from 0")

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT_VERSION} | asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> Self:
        """Raises ValueError for anything that this release cannot apply."""
        try:
            fields = json.loads(data or b"")
            if (written_as := fields.pop("format")) != FORMAT_VERSION:
                raise ValueError(f"its format is {written_as!r}, and this release reads {FORMAT_VERSION}")
            return cls(**fields)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"not a command: {error}") from error


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
