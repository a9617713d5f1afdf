"""The schema that a message was written with."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import fastavro
from fastavro.repository.base import AbstractSchemaRepository, SchemaRepositoryError
from fastavro.schema import (
    SchemaParseException,
    UnknownType,
    fingerprint,
    load_schema,
    to_parsing_canonical_form,
)

from occfm_worker.avro.rejects import BadRecord, Reason

Node = Any
"""A part of a parsed schema: a type's name, a union's list, or a dict."""

SINGLE_OBJECT_MARKER = b"\xc3\x01"

_STRUCTURAL = {
    "type",
    "name",
    "namespace",
    "fields",
    "items",
    "values",
    "symbols",
    "size",
    "precision",
    "scale",
}
_NOT_A_SCHEMA = (SchemaParseException, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class BadSchema(ValueError):
    pass


class WriterSchema:
    def __init__(self, definition: Any, references: Iterable[Any] = ()) -> None:
        """From parsed JSON. Each of `references` may use the types of those before it."""
        self._named: dict[str, Node] = {}
        try:
            for reference in references:
                fastavro.parse_schema(_bare(reference), self._named)
            # fastavro remembers named types only for a record, and a record of one field adds no bytes.
            envelope = {
                "type": "record",
                "name": "OccfmEnvelope",
                "fields": [{"name": "it", "type": definition}],
            }
            parsed: Node = fastavro.parse_schema(_bare(envelope), self._named)
        except UnknownType as error:
            raise BadSchema(f"it uses the undefined type {error.name}") from None
        except _NOT_A_SCHEMA as error:
            raise BadSchema(f"it is not a valid Avro schema ({type(error).__name__}: {error})") from None
        for named in self._named.values():
            _check_definition(named)
        self._envelope: Node = parsed
        self.root: Node = self.resolve(self._envelope["fields"][0]["type"])
        self.name: str = self.root["name"] if kind_of(self.root) == "record" else kind_of(self.root)

    @classmethod
    def from_file(cls, path: Path) -> "WriterSchema":
        """A type that the file does not define is looked for beside it, in `<full name>.avsc`."""
        try:
            return cls(load_schema(path.name, repo=_Folder(path)))
        except UnknownType as error:
            raise BadSchema(f"it uses the type {error.name}, and no {error.name}.avsc is beside it") from None
        except (BadSchema, SchemaRepositoryError) as error:
            raise BadSchema(str(error)) from None
        except _NOT_A_SCHEMA as error:
            raise BadSchema(f"it is not a valid Avro schema ({type(error).__name__}: {error})") from None

    def resolve(self, node: Node) -> Node:
        return self._named.get(node, node) if isinstance(node, str) else node

    def branches(self, node: Node) -> list[Node]:
        """Each type that a value of `node` may have."""
        return [self.resolve(branch) for branch in (node if isinstance(node, list) else [node])]

    def read(self, body: bytes) -> Any:
        """fastavro believes any length or depth, so `body` must have passed the kernel's checks first."""
        try:
            envelope: Any = fastavro.schemaless_reader(io.BytesIO(body), self._envelope, None)
        except (ArithmeticError, ValueError, EOFError, IndexError) as error:
            raise BadRecord(Reason.MALFORMED, f"a value cannot be read ({type(error).__name__})") from None
        return envelope["it"]


def kind_of(node: Node) -> str:
    if isinstance(node, list):
        return "union"
    kind: str = node if isinstance(node, str) else node["type"]
    return "record" if kind == "error" else kind


def logical_type(node: Node) -> str:
    return node.get("meaning", "") if isinstance(node, dict) else ""


def single_object_frame(definition: Node) -> bytes:
    return SINGLE_OBJECT_MARKER + bytes.fromhex(
        fingerprint(to_parsing_canonical_form(definition), "CRC-64-AVRO")
    )


def _bare(node: Any) -> Any:
    """Only what decides the bytes.

    Writers' defaults are often invalid and never needed. Logical types, decimals apart, are hidden from
    fastavro under another attribute, since it would raise on a time that Python cannot represent.
    """
    if isinstance(node, list):
        return [_bare(item) for item in node]
    if not isinstance(node, dict):
        return node
    bare = {name: _bare(part) for name, part in node.items() if name in _STRUCTURAL}
    meaning = node.get("logicalType", node.get("meaning"))
    if meaning == "decimal" and _is_valid_decimal(node):
        bare["logicalType"] = bare["meaning"] = meaning
    elif meaning and meaning != "decimal":
        bare["meaning"] = str(meaning)
    return bare


def _check_definition(named: Node) -> None:
    """What fastavro lets through, but a plan relies on."""
    if kind_of(named) == "fixed" and not (type(named.get("size")) is int and 0 <= named["size"] < 2**31):
        raise BadSchema(f"the size of {named['name']} is not a number of bytes")
    names = [field["name"] for field in named["fields"]] if kind_of(named) == "record" else []
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise BadSchema(f"the fields of {named['name']} do not all have names of their own")


def _is_valid_decimal(node: dict[str, Any]) -> bool:
    """The specification has an invalid one read as plain bytes."""
    precision, scale = node.get("precision"), node.get("scale", 0)
    if node.get("type") not in ("bytes", "fixed") or type(precision) is not int or type(scale) is not int:
        return False
    return precision > 0 and 0 <= scale <= precision


class _Folder(AbstractSchemaRepository):
    def __init__(self, first: Path) -> None:
        self._first = first

    def load(self, name: str) -> Any:
        path = self._first if name == self._first.name else self._first.parent / f"{name}.avsc"
        try:
            return _bare(json.loads(path.read_text("utf-8-sig")))
        except OSError as error:
            raise SchemaRepositoryError(f"it cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise BadSchema(f"{path.name} is not JSON: {error}") from None
