"""How the topics' bytes are framed, and which of their fields mean what."""

import itertools
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from occfm_worker.settings.secret import Secret
from occfm_worker.settings.section import Duration, Section

Framing = Literal["raw", "confluent", "single-object"]
TimeUnit = Literal["s", "ms", "us", "ns"]

KEY = "@key"
TIMESTAMP = "@timestamp"


def _checked_path(path: str) -> str:
    if "" in path.split("."):
        raise ValueError("a path is field names joined by dots, as in user.country")
    return path


def _listed(given: object) -> object:
    return [given] if isinstance(given, str | Path | int) else given


def _as_text(given: object) -> object:
    return str(given).lower() if isinstance(given, int) else given


def _within(inner: str, outer: str) -> bool:
    return f"{inner}.".startswith(f"{outer}.")


FieldPath = Annotated[str, AfterValidator(_checked_path)]
Files = Annotated[tuple[Path, ...], BeforeValidator(_listed)]


class FeatureField(Section):
    """A field to make features of. A bare path stands for `{ path = ... }`."""

    path: FieldPath
    """Where the field is."""
    name: str | None = None
    """What its features are called, if not by the path. With `""`, a map's keys are the whole names."""
    key: str | None = None
    """For an array of pairs: the field that has each name or index, if not `name`, `index` or `key`."""
    value: str = "value"
    """For an array of pairs: the field that has each value."""
    keyed_by: FieldPath | None = None
    """For an array of values: the path of a parallel array of their indices or names."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: object) -> object:
        return {"path": given} if isinstance(given, str) else given


FeatureFields = Annotated[tuple[FeatureField, ...], BeforeValidator(_listed)]


class TopicInput(Section):
    """In the schemas of `schemas/`, a path that is not set is the field made for that purpose."""

    framing: Framing = "raw"
    """`raw`, `confluent` (Schema Registry, with the id in a prefix or a header) or `single-object`."""
    schema_file: Files = ()
    """The writer's `.avsc` file, if not ours. For `single-object`, a list of every version in the topic."""
    id: FieldPath | None = None
    """The path of the event's id, or `@key` (the default), or `@key.PATH` within an Avro key."""
    key_format: Literal["text", "integer", "avro"] = "text"
    """How a key that holds the id is written: UTF-8, big-endian, or Avro framed like the value."""
    key_schema_file: Files = ()
    """The schema of an Avro key, unless the registry has it."""
    time: FieldPath | None = None
    """The path of the record's time, or `@timestamp` (the default) for Kafka's."""
    time_unit: TimeUnit = "ms"
    """The unit of a time that is a plain number: `s`, `ms`, `us` or `ns`. A logical type has its own."""
    label: FieldPath | None = None
    """The path of the outcome. Events need it in `inline` mode, and labels in `explicit` mode."""
    positive: Annotated[tuple[Annotated[str, BeforeValidator(_as_text)], ...], BeforeValidator(_listed)] = ()
    """The strings, symbols or integers that make the label 1. Any other value then makes it 0."""
    weight: FieldPath | None = None
    """The path of the sample weight."""

    @model_validator(mode="after")
    def _has_one_source_of_schemas(self) -> Self:
        if self.framing == "confluent" and (self.schema_file or self.key_schema_file):
            raise ValueError('with framing = "confluent" schemas come from the registry, not from files')
        if self.framing == "raw" and max(len(self.schema_file), len(self.key_schema_file)) > 1:
            raise ValueError("raw bytes do not say which schema wrote them, so there can be only one file")
        if self.key_format == "avro" and self.framing != "confluent" and not self.key_schema_file:
            raise ValueError('key_format = "avro" needs key_schema_file')
        if self.key_format != "avro" and (self.id or "").startswith(f"{KEY}."):
            raise ValueError(f'id = "{self.id}" needs key_format = "avro"')
        if self.key_format != "text" and not _within(self.id or KEY, KEY):
            raise ValueError(f'key_format has no use unless id is "{KEY}" or a path within it')
        return self


class EventInput(TopicInput):
    fields: FeatureFields = ()
    """The features. Numbers are numeric; strings, enums, booleans and bytes are categories."""
    categorical: FeatureFields = ()
    """More features, whose numbers are categories too."""
    incumbent: FieldPath | None = None
    """The path of another model's logged prediction, which backtests compare with."""

    @model_validator(mode="after")
    def _lists_each_feature_once(self) -> Self:
        paths = [field.path for field in self.fields + self.categorical]
        paths += [field.keyed_by for field in self.fields + self.categorical if field.keyed_by]
        for inner, outer in itertools.permutations(paths, 2):
            if inner == outer:
                raise ValueError(f"{inner} is listed twice among fields and categorical")
            if _within(inner, outer):
                raise ValueError(f"{inner} is listed, and so is {outer}, which contains it")
        for role, path in itertools.product(("id", "label"), paths):
            if _within(getattr(self, role) or "", path):
                raise ValueError(f"the feature {path} would give the {role} away to the model")
        return self


class InputSettings(Section):
    features: EventInput = EventInput()
    labels: TopicInput = TopicInput()


class OutputSettings(Section):
    framing: Framing = "raw"
    """How predictions, dead letters and announcements are framed: `raw`, `confluent` or `single-object`."""


class RegistrySettings(Section):
    url: str | None = None
    """Schema Registry's address, or several with commas between them."""
    username: str | None = None
    """For basic authentication; on Confluent Cloud, the API key."""
    password: Secret | None = None
    """The password or API secret."""
    token: Secret | None = None
    """A bearer token, in place of a user name and password. Its file is read again when it is refused."""
    oauth_url: str | None = None
    """The token endpoint, to sign in by OAuth's client credentials grant."""
    oauth_client_id: str | None = None
    """The client's id at that endpoint."""
    oauth_client_secret: Secret | None = None
    """The client's secret."""
    oauth_scope: str | None = None
    """The scope to ask for."""
    logical_cluster: str | None = None
    """With a token or OAuth on Confluent Cloud: the registry's id, as in `lsrc-123`."""
    identity_pool: str | None = None
    """Likewise: the identity pool's id."""
    ca_file: Path | None = None
    """The certificates (PEM) to trust, for a private CA."""
    certificate_file: Path | None = None
    """The client's certificate (PEM), for mutual TLS."""
    key_file: Path | None = None
    """The client's private key (PEM)."""
    key_password: Secret | None = None
    """The password of that key."""
    timeout: Duration = timedelta(seconds=5)
    """How long one request may take."""
    auto_register: bool = False
    """Whether the worker may register the schemas of its outputs. Otherwise it only looks them up."""

    @field_validator("url", "oauth_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        for address in [] if url is None else url.split(","):
            if "@" in address:
                raise ValueError(
                    "an address is logged, so give the username and password in their own settings"
                )
            parts = urlsplit(address.strip())
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("an address starts with http:// or https:// and names a host")
        return url

    @model_validator(mode="after")
    def _has_whole_credentials(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password go together")
        oauth = [self.oauth_url, self.oauth_client_id, self.oauth_client_secret]
        if any([*oauth, self.oauth_scope]) and not all(oauth):
            raise ValueError("oauth_url, oauth_client_id and oauth_client_secret go together")
        if sum(map(bool, (self.token, self.password, self.oauth_url))) > 1:
            raise ValueError("give either a token or a password or the oauth settings")
        if (self.key_file or self.key_password) and not self.certificate_file:
            raise ValueError("a key needs its certificate_file")
        return self


class LimitSettings(Section):
    """A record past a limit is a dead letter."""

    max_message_bytes: int = Field(4_194_304, ge=1)
    """The largest value of an input record."""
    max_features: int = Field(10_000, ge=1, le=1_000_000)
    """The most features in one event."""
    max_id_bytes: int = Field(1024, ge=1)
    """The longest id."""
    max_depth: int = Field(64, ge=4, le=128)
    """How deeply records, arrays and maps may lie within each other."""
    max_dead_letter_bytes: int = Field(500_000, ge=4096)
    """A dead letter that would be larger is truncated. Keep it under the topic's `max.message.bytes`."""
