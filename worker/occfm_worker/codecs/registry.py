"""Schema Registry: the schemas of input topics, and the ids of our own. An outage is never a reject."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from occfm_worker.codecs.avro.schemas import SchemaName, schema_path, schema_text
from occfm_worker.codecs.format import BadSchema
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.settings.registry import RegistrySettings

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

T = TypeVar("T")

# No such subject, version or schema. A 404 without one of these comes from a proxy or a wrong URL.
_NOT_FOUND = (40401, 40402, 40403)
_REFUSED_SCHEMA = (409, 422)
_REFUSED_CREDENTIALS = (401, 403)
_NO_SUCH_ID = 2**31 - 1
_CONTEXT_MARK = ":."


class RegistryUnavailable(WorkerError):
    """The registry gave no answer about the schema. That is no fault of the record, so try it again."""


class _NoSuchRoute(RegistryUnavailable):
    """A 404 that is not about a schema."""


class _Refused(RegistryUnavailable):
    """The credentials are wrong, or have lapsed."""


class RegisteredSchema(NamedTuple):
    """A schema as the registry has it, in any format."""

    type: str
    """`AVRO`, `JSON` or `PROTOBUF`."""
    text: str
    references: dict[str, "RegisteredSchema"]
    """By name, all that it refers to, directly or not. Each comes after those that it refers to itself."""


class Registry:
    """A client of Schema Registry. Any method raises `RegistryUnavailable` if it gets no usable answer."""

    def __init__(self, settings: RegistrySettings) -> None:
        if settings.url is None:
            raise UsageError('framing = "confluent" needs registry.url')
        self._settings = settings
        _client(settings)  # Wrong settings are an error now, and later only an outage.

    def schema(self, schema_id: int | str, subject: str) -> RegisteredSchema:
        """The schema with an id or GUID. Raises `BadRecord` if there is none, or `BadSchema` if incomplete.

        `subject` is the topic's own. Each context counts its own ids, and the subject tells them apart.
        """
        found = self._by_id(schema_id, subject) if isinstance(schema_id, int) else self._by_guid(schema_id)
        if found is None:
            raise BadRecord(Reason.UNKNOWN_SCHEMA, f"the registry has no schema {schema_id}")
        context = ""
        if found.references and isinstance(schema_id, int):
            context = self._context(schema_id, subject)
        return self._with_references(found, context)

    def versions(self, subject: str) -> list[RegisteredSchema]:
        """Every version of a subject whose references the registry has."""
        schemas = []
        for number in self._ask(lambda client: client.get_versions(subject)) or []:
            with contextlib.suppress(BadSchema):
                schemas.append(self._with_references(self._version(subject, number), context=""))
        return schemas

    def newest(self, subject: str) -> RegisteredSchema | None:
        """The latest version of a subject. None if it has none, or if we may not list its versions."""
        try:
            numbers = self._ask(lambda client: client.get_versions(subject))
            return (
                self._with_references(self._version(subject, max(numbers)), context="") if numbers else None
            )
        except (BadSchema, _NoSuchRoute, _Refused):
            return None

    def own_frame(self, name: SchemaName, topic: str) -> bytes:
        """The frame for one of our own schemas in a topic. It registers the schema if the settings allow."""
        from confluent_kafka.schema_registry import Schema

        subject = f"{topic}-value"
        schema = Schema(schema_text(name), "AVRO")

        def known_or_registered() -> int | None:
            if found := self._ask(lambda client: client.lookup_schema(subject, schema)):
                return found.schema_id
            if not self._settings.auto_register:
                return None
            return self._ask(lambda client: client.register_schema(subject, schema), registering=True)

        try:
            number = known_or_registered()
        except UsageError:  # Of two shards that create a subject at once, Apicurio refuses one.
            number = known_or_registered()
        if number is None:
            raise UsageError(
                f"the registry's subject {subject} lacks our schema: "
                f"register {schema_path(name)} under it, or set registry.auto_register = true"
            )
        return b"\0" + int(number).to_bytes(4)

    def subjects(self) -> list[str]:
        """The names of all subjects. Asking for them shows that the address and the credentials work."""
        return self._ask(lambda client: client.get_subjects()) or []

    def _by_id(self, number: int, subject: str) -> "Schema | None":
        found = self._ask(lambda client: _complete(client.get_schema(number, subject)))
        # Some registries look only within the subject, and producers may name subjects after their records.
        return found or self._ask(lambda client: _complete(client.get_schema(number)))

    def _by_guid(self, guid: str) -> "Schema | None":
        """Only Confluent's registry has GUIDs, from version 8. Elsewhere, these are just stray bytes."""

        def request(client: "SchemaRegistryClient") -> "Schema":
            return _complete(client.get_schema_by_guid(guid))

        with contextlib.suppress(_NoSuchRoute):
            return self._ask(request)
        # A proxy or a wrong URL gives the same 404, but then a question about an id fails too.
        self._ask(lambda client: _complete(client.get_schema(_NO_SUCH_ID)))
        with contextlib.suppress(_NoSuchRoute):
            return self._ask(request)
        raise BadRecord(
            Reason.FRAMING,
            "the message starts with byte 1, as a schema's GUID does, but the registry has no GUIDs",
        )

    def _context(self, number: int, subject: str) -> str:
        """The prefix of the context that a schema is in, where its references lie too."""
        with contextlib.suppress(_NoSuchRoute):
            versions = self._ask(lambda client: client.get_schema_versions(number, subject, True))
            if versions:
                return _context_of(versions[0].subject or "")
        return ""

    def _version(self, subject: str, number: int) -> "Schema":
        # Old records may use a version that has since been soft-deleted.
        found = self._ask(lambda client: _complete(client.get_version(subject, number, deleted=True).schema))
        if found is None:
            raise BadSchema(f"it refers to version {number} of {subject}, which the registry lacks")
        return found

    def _with_references(self, schema: "Schema", context: str) -> RegisteredSchema:
        """As in Confluent's own client, references go by name, and the first of each name wins."""
        seen_names: set[str] = set()
        references: dict[str, RegisteredSchema] = {}

        def gather(parent: "Schema", context: str) -> None:
            for reference in parent.references or []:
                name = reference.name or ""
                if name in seen_names:
                    continue
                seen_names.add(name)
                subject = reference.subject or ""
                if not subject.startswith(_CONTEXT_MARK):
                    subject = context + subject
                found = self._version(subject, reference.version or 0)
                gather(found, _context_of(subject))
                references[name] = _registered(found, {})

        gather(schema, context)
        return _registered(schema, references)

    def _ask(self, request: "Callable[[SchemaRegistryClient], T]", registering: bool = False) -> T | None:
        """Makes a request, twice if the credentials are refused. None if the registry has no such thing."""
        with contextlib.suppress(_Refused):
            return self._ask_once(request, registering)
        return self._ask_once(request, registering)

    def _ask_once(self, request: "Callable[[SchemaRegistryClient], T]", registering: bool) -> T | None:
        """After a failure there is a new client, which reads the secrets again and gets a new token."""
        from confluent_kafka.schema_registry.error import OAuthTokenError, SchemaRegistryError

        where = f"Schema Registry at {self._settings.url}"
        failure: WorkerError
        # No body is quoted, since a proxy may echo the credentials in it.
        try:
            return request(_client(self._settings))
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status == 404 and error.error_code in _NOT_FOUND:
                return None
            if status == 404:
                raise _NoSuchRoute(f"{where} failed (HTTP 404): is that its whole address?") from None
            if registering and status in _REFUSED_SCHEMA and error.error_code != -1:
                raise UsageError(f"{where} refused our schema: {error.error_message}") from None
            failure = RegistryUnavailable(f"{where} failed (HTTP {status})")
            if status in _REFUSED_CREDENTIALS:
                failure = _Refused(f"{where} refused the credentials (HTTP {status})")
        except OAuthTokenError:
            failure = RegistryUnavailable(
                f"{self._settings.oauth_url} gave no token for {where}: check the registry.oauth_* settings"
            )
        except UsageError as error:  # A secret's file may be missing for a moment while it is replaced.
            failure = RegistryUnavailable(str(error))
        except Exception as error:  # The client passes on whatever its HTTP library or JSON parser raises.
            cause = str(error) if type(error).__name__ == "ConnectError" else type(error).__name__
            failure = RegistryUnavailable(f"{where} gave no usable answer ({cause})")
        _client.cache_clear()
        raise failure


def _context_of(subject: str) -> str:
    """The subject's prefix, as in `:.staging:`. The default context has none."""
    return subject[: subject.find(":", 1) + 1] if subject.startswith(_CONTEXT_MARK) else ""


def _complete(schema: "Schema") -> "Schema":
    """Refuses an answer without a schema, since the client takes any JSON object for one."""
    if schema.schema_str is None:
        raise KeyError("schema")
    return schema


def _registered(schema: "Schema", references: dict[str, RegisteredSchema]) -> RegisteredSchema:
    return RegisteredSchema(schema.schema_type or "AVRO", schema.schema_str or "", references)


@functools.lru_cache(maxsize=1)
def _client(settings: RegistrySettings) -> "SchemaRegistryClient":
    """One client for all threads. A new one can take half a second to load the trusted certificates."""
    # Importing the client takes a third of a second, which raw topics need not pay.
    from confluent_kafka.schema_registry import SchemaRegistryClient

    try:
        return SchemaRegistryClient(_client_config(settings))
    except OSError as error:
        raise UsageError(f"registry: the TLS files or the key's password are wrong: {error}") from None


def _client_config(settings: RegistrySettings) -> dict[str, Any]:
    # The shard retries by itself, so that an outage shows in the metrics at once.
    config: dict[str, Any] = {
        "url": settings.url,
        "timeout": settings.timeout.total_seconds(),
        "max.retries": 0,
    }
    if "https:" not in (settings.url or "").lower():
        config["ssl.ca.location"] = False  # Nothing to verify, so nothing to load.
    return config | _credentials_config(settings) | _tls_config(settings)


def _credentials_config(settings: RegistrySettings) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if settings.password:
        password = settings.password.reveal("registry.password")
        config["basic.auth.user.info"] = f"{settings.username}:{password}"
    if settings.token:
        config["bearer.auth.credentials.source"] = "STATIC_TOKEN"
        config["bearer.auth.token"] = settings.token.reveal("registry.token")
    if settings.oauth_client_secret:
        config["bearer.auth.credentials.source"] = "OAUTHBEARER"
        config["bearer.auth.issuer.endpoint.url"] = settings.oauth_url
        config["bearer.auth.client.id"] = settings.oauth_client_id
        config["bearer.auth.client.secret"] = settings.oauth_client_secret.reveal(
            "registry.oauth_client_secret"
        )
        config["bearer.auth.scope"] = settings.oauth_scope or ""
    if settings.token or settings.oauth_client_secret:
        config["bearer.auth.logical.cluster"] = settings.logical_cluster or ""
        config["bearer.auth.identity.pool.id"] = settings.identity_pool
    return config


def _tls_config(settings: RegistrySettings) -> dict[str, Any]:
    config = {}
    for option, name in (("ca", "ca_file"), ("certificate", "certificate_file"), ("key", "key_file")):
        path = getattr(settings, name)
        if path is not None:
            if not path.exists():
                raise UsageError(f"registry.{name}: {path} does not exist")
            config[f"ssl.{option}.location"] = str(path)
    if settings.certificate_file:
        # Given no password at all, OpenSSL would ask for one on the terminal.
        password = settings.key_password
        config["ssl.key.password"] = password.reveal("registry.key_password") if password else ""
    return config
