"""What an operator can tell a running model, as it travels on the commands topic."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self, get_args

FORMAT_VERSION = 1

Action = Literal["freeze", "resume", "rollback", "promote", "checkpoint", "replay"]


@dataclass(frozen=True)
class Command:
    """Every shard applies every command."""

    action: Action
    version: int | None = None
    """For a rollback: the checkpoint whose model takes over."""
    shard: int = 0
    """Whose checkpoint that is, since each shard counts its own steps."""
    challenger: str | None = None
    """For a promotion."""
    generation: int | None = None
    """For one that a worker has asked for: it lapses once another generation of the model has begun."""

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise ValueError(f"unknown action {self.action!r}")
        if not (_is_count(self.version) if self.action == "rollback" else self.version is None):
            raise ValueError("a rollback, and nothing else, takes a version: a whole number from 0")
        if isinstance(self.challenger, str) != (self.action == "promote"):
            raise ValueError("a promotion, and nothing else, takes a challenger's name")
        if not _is_count(self.shard):
            raise ValueError("a shard is a whole number from 0")

    def encode(self) -> bytes:
        """Without the keys that it has no use for, which a worker of an earlier release would refuse."""
        fields = {key: value for key, value in asdict(self).items() if value is not None or key == "version"}
        return json.dumps({"format": FORMAT_VERSION} | fields).encode()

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
