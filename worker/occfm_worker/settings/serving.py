"""The settings of publishing the model, and of serving it."""

import re
from datetime import timedelta

from pydantic import Field, field_validator

from occfm.ranking.formula import Formula
from occfm_worker.settings.secret import Secret
from occfm_worker.settings.section import Duration, Section, Texts

APPLICATION_PATTERN = r"^[A-Za-z0-9._-]{1,200}$"


def checked_application(name: str) -> str:
    """The name, unless it cannot be that of an application."""
    if not re.fullmatch(APPLICATION_PATTERN, name):
        raise ValueError(f"{name[:50]!r} cannot be a name: use up to 200 letters, digits, dots, - and _")
    if not name.strip("."):
        raise ValueError("it names a folder in the store, so it cannot be only dots")
    return name


class PublishSettings(Section):
    """`[publish]`: writing the live model to the store, for scoring at request time."""

    interval: Duration | None = Field(None, ge=timedelta(milliseconds=50))
    """How often the worker writes the model's changes to the store, for `Scorer.follow` and `occfm serve` to
    read. If it is not set, the model is not published."""
    shard: int = Field(0, ge=0)
    """The shard whose model is published."""


class ServeSettings(Section):
    """`[serve]`: the HTTP server `occfm serve`."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address that `occfm serve` listens on. `0.0.0.0` or `::` opens it to the network."""
    port: int = Field(8501, ge=0, le=65_535)
    """The port to listen on. With 0 the system chooses one, and the log names it."""
    token: Secret | None = None
    """If set, requests to `/v1/` must carry it as a bearer token."""
    applications: Texts = ()
    """Further applications to follow and serve, which publish to the same `checkpoint.store`."""
    values: dict[str, str] = Field(default_factory=dict)
    """Formulas to [rank by](../guides/serving.md#ranking-by-value), as in `{ revenue = "buy * amount" }`.
    Each is served as a model of that name, and the applications in it are followed too."""
    max_body_bytes: int = Field(2_097_152, ge=1)
    """The largest body of a request."""
    max_instances: int = Field(10_000, ge=1)
    """The most events that one request may ask scores for."""

    @property
    def formulas(self) -> dict[str, Formula]:
        """The setting `values`, parsed."""
        return {name: Formula.parse(text) for name, text in self.values.items()}

    @field_validator("applications")
    @classmethod
    def _are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(checked_application, names))

    @field_validator("values")
    @classmethod
    def _are_formulas(cls, values: dict[str, str]) -> dict[str, str]:
        for name, text in values.items():
            checked_application(name)
            Formula.parse(text)
        return values
