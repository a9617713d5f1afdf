"""What the worker asks of Schema Registry."""

import functools
import json
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from occfm_worker.avro.rejects import BadRecord, Reason
from occfm_worker.avro.schemas import SchemaName, schema_path, schema_text
from occfm_worker.avro.writer_schema import BadSchema, WriterSchema
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.settings.avro import RegistrySettings

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema

T = TypeVar("T")
_Version = tuple[str, int]

# No such subject, version or schema. A 404 without one of these comes from a proxy or a wrong URL.
_NOT_FOUND = (40401, 40402, 40403)
_REFUSED_SCHEMA = (409, 422)


class RegistryUnavailable(WorkerError):
    """The registry gave no answer about the schema. That is no fault of the record, so try it again."""


class Registry:
    def __init__(self, settings: RegistrySettings) -> None:
        # Importing the client takes a third of a second, which raw topics need not pay.
        from confluent_kafka.schema_registry import SchemaRegistryClient

        if settings.url is None:
            raise UsageError('framing = "confluent" needs registry.url')
        self._settings = settings
        try:
            self._client = SchemaRegistryClient(_client_config(settings))
        except OSError as error:
            raise UsageError(f"registry: the TLS files or the key's password are wrong: {error}") from None

    def writer_schema(self, frame: bytes) -> WriterSchema:
        wanted = schema_id(frame)
        name, found = f"schema {wanted}", self._ask(functools.partial(self._fetch, wanted))
        if found is None:
            raise BadRecord(Reason.UNKNOWN_SCHEMA, f"the registry has no {name}")
        try:
            references: dict[_Version, Any] = {}
            self._gather_references(found, references)
            return WriterSchema(_definition(found), references.values())
        except BadSchema as error:
            raise BadRecord(Reason.UNKNOWN_SCHEMA, f"{name} cannot be used: {error}") from None

    def own_frame(self, name: SchemaName, topic: str) -> bytes:
        """The prefix for one of our schemas in a topic."""
        from confluent_kafka.schema_registry import Schema

        subject, schema = f"{topic}-value", Schema(schema_text(name), "AVRO")
        found = self._ask(lambda: self._client.lookup_schema(subject, schema))
        number = None if found is None else found.schema_id
        if number is None and self._settings.auto_register:
            number = self._ask(lambda: self._client.register_schema(subject, schema), registering=True)
        if number is None:
            raise UsageError(
                f"the registry's subject {subject} lacks our schema: "
                f"register {schema_path(name)} under it, or set registry.auto_register = true"
            )
        return b"\0" + int(number).to_bytes(4)

    def subjects(self) -> list[str]:
        """Shows that the address and the credentials work."""
        return self._ask(self._client.get_subjects) or []

    def _fetch(self, wanted: int | str) -> "Schema":
        client = self._client
        schema = client.get_schema(wanted) if isinstance(wanted, int) else client.get_schema_by_guid(wanted)
        if schema.schema_str is None:
            # The client takes any JSON object for an answer, and would keep it.
            client.clear_caches()  # type: ignore[no-untyped-call]
            raise KeyError("schema")
        return schema

    def _gather_references(
        self, schema: "Schema", gathered: dict[_Version, Any], within: tuple[_Version, ...] = ()
    ) -> None:
        """Each after those that it uses, and once."""
        for reference in schema.references or []:
            subject, version = place = (reference.subject or "", reference.version or 0)
            if place in within:
                raise BadSchema(f"version {version} of {subject} refers to itself")
            if place in gathered:
                continue
            # Old records may use a version that has since been soft-deleted.
            found = self._ask(functools.partial(self._client.get_version, subject, version, deleted=True))
            if found is None:
                raise BadSchema(f"it refers to version {version} of {subject}, which the registry lacks")
            self._gather_references(found.schema, gathered, (*within, place))
            gathered[place] = _definition(found.schema)

    def _ask(self, request: Callable[[], T], registering: bool = False) -> T | None:
        """None only if the registry itself says that there is no such thing."""
        from confluent_kafka.schema_registry.error import SchemaRegistryError

        where = f"Schema Registry at {self._settings.url}"
        try:
            return request()
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status == 404 and error.error_code in _NOT_FOUND:
                return None
            if registering and status in _REFUSED_SCHEMA and error.error_code != -1:
                raise UsageError(f"{where} refused our schema: {error.error_message}") from None
            # The body stays out of the message, since a proxy may echo the credentials in it.
            outcome = "refused the credentials" if status in (401, 403) else "failed"
            raise RegistryUnavailable(f"{where} {outcome} (HTTP {status})") from None
        except Exception as error:  # The client passes on whatever its HTTP library or JSON parser raises.
            cause = str(error) if type(error).__name__ == "ConnectError" else type(error).__name__
            raise RegistryUnavailable(f"{where} gave no usable answer ({cause})") from None


def schema_id(frame: bytes) -> int | str:
    """A frame is byte 0 and a 4-byte id, or byte 1 and a GUID."""
    return int.from_bytes(frame[1:], signed=True) if frame[0] == 0 else str(uuid.UUID(bytes=frame[1:]))


def _definition(schema: "Schema") -> Any:
    if (schema.schema_type or "AVRO") != "AVRO":
        raise BadSchema(f"it is {schema.schema_type}, not Avro")
    try:
        return json.loads(schema.schema_str or "")
    except (ValueError, RecursionError):
        raise BadSchema("it is not JSON") from None


def _client_config(settings: RegistrySettings) -> dict[str, Any]:
    # The shard retries by itself, so that an outage shows in the metrics at once.
    config: dict[str, Any] = {
        "url": settings.url,
        "timeout": settings.timeout.total_seconds(),
        "max.retries": 0,
    }
    if settings.password:
        config["basic.auth.user.info"] = (
            f"{settings.username}:{settings.password.reveal('registry.password')}"
        )
    if settings.token:
        config["bearer.auth.credentials.source"] = "STATIC_TOKEN"
        config["bearer.auth.token"] = settings.token.reveal("registry.token")
        config["bearer.auth.logical.cluster"] = ""
    for option, name in (("ca", "ca_file"), ("certificate", "certificate_file"), ("key", "key_file")):
        if (path := getattr(settings, name)) is not None:
            if not path.exists():
                raise UsageError(f"registry.{name}: {path} does not exist")
            config[f"ssl.{option}.location"] = str(path)
    if settings.certificate_file:
        # Given no password at all, OpenSSL would ask for one on the terminal.
        password = settings.key_password
        config["ssl.key.password"] = password.reveal("registry.key_password") if password else ""
    return config
