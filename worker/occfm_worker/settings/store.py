"""Where checkpoints go, how often, and how many stay."""

from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from occfm_worker.settings.secret import Secret
from occfm_worker.settings.section import Duration, Section


class CheckpointSettings(Section):
    """`[checkpoint]`: the store, and what is kept in it."""

    store: str = Field("checkpoints", min_length=1)
    """Where checkpoints go: a folder, or an fsspec URL such as `s3://bucket/occfm`. Every worker must reach
    the same one."""
    options: dict[str, Any] = Field(default_factory=dict, repr=False, exclude=True)
    """Options for the store's fsspec file system, such as `endpoint_url`, `key` and `secret`. They are never
    logged. A value may be `{ env = "NAME" }` or `{ file = "PATH" }`."""
    cache: str | None = Field(None, min_length=1)
    """A folder on a local disk, for the [open events](../guides/checkpoints.md#open-events) that do not
    fit in memory. By default the system's temporary folder. Nothing in it needs to survive."""
    interval: Duration = timedelta(minutes=5)
    """The longest time between checkpoints while records flow."""
    max_replay: Duration = timedelta(seconds=10)
    """Limits how long recovery takes: a checkpoint is written early once repeating the steps since the last
    one would take this long."""
    keep: int = Field(5, ge=1)
    """How many complete checkpoints, with their open events, each shard keeps at least."""
    whole_interval: Duration = timedelta(hours=1)
    """A large model's checkpoints are written as [increments](../guides/checkpoints.md#increments) for at
    most this long after a whole one. `0s` makes every one whole."""
    keep_models: Duration = timedelta(days=30)
    """How long [earlier models](../guides/steering.md#going-back) are kept for rollbacks. The older they are,
    the fewer are kept. `0s` keeps none."""

    def revealed_options(self) -> dict[str, Any]:
        """`options` with each secret replaced by its value, to pass to fsspec."""
        return {
            key: value.reveal(f"checkpoint.options.{key}") if isinstance(value, Secret) else value
            for key, value in self.options.items()
        }

    @field_validator("options")
    @classmethod
    def _read_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {key: _option(value) for key, value in options.items()}

    @field_validator("store")
    @classmethod
    def _holds_no_secret(cls, store: str) -> str:
        # The address is announced on a topic and written to logs.
        for link in store.split("::"):
            if "://" in link and ((url := urlsplit(link)).password or url.query):
                raise ValueError("the URL may hold no password or query: put those in checkpoint.options")
        return store


def _option(value: object) -> object:
    if isinstance(value, dict) and set(value) in ({"env"}, {"file"}):
        return Secret.model_validate(value)
    # From a variable or a flag everything arrives as text, and "false" would count as true.
    return value == "true" if value in ("true", "false") else value
