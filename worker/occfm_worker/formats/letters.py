"""What a dead letter says in its Kafka headers, which its published schema has no field for."""

from occfm_worker.formats.journal import InputRole

Roles = tuple[InputRole, ...]
"""What a message could not be read as. A topic can have both roles."""

_APPLICATION, _ROLES = "occfm.application", "occfm.roles"


def letter_headers(application: str, roles: Roles) -> list[tuple[str, bytes]]:
    return [(_APPLICATION, application.encode()), (_ROLES, ",".join(roles).encode())]
