"""The form in which an event carries the fields of `output.copy`: an Avro map of strings.

fastavro is imported on first use, since most runs copy nothing.
"""

import io

_SCHEMA = {"type": "map", "values": "string"}


def copies_as_bytes(texts: dict[str, str]) -> bytes:
    """An item of `Events.copied`."""
    import fastavro

    out = io.BytesIO()
    fastavro.schemaless_writer(out, _SCHEMA, texts)
    return out.getvalue()


def copies_in(data: bytes) -> dict[str, str]:
    """The inverse of `copies_as_bytes`."""
    import fastavro

    return fastavro.schemaless_reader(io.BytesIO(data), _SCHEMA)  # type: ignore[return-value]
