"""The Avro schema that a message was written with: its types for the planner, and parsing by fastavro."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import fastavro
from fastavro.schema import SchemaParseException, fingerprint, to_parsing_canonical_form

from occfm_worker.charset import read_text
from occfm_worker.codecs.format import BadSchema, TypedRecord
from occfm_worker.codecs.framing import SINGLE_OBJECT_MARKER
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.logical_types import TIME_UNITS, add_logical_types, is_valid_decimal

Node = Any
"""A part of a parsed schema: a type's name, a union's list, or a dict."""

_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_ENVELOPE = "OccfmEnvelope"
_NAMED = ("record", "error", "enum", "fixed")
_DEBEZIUM_TIMES = {
    "io.debezium.time.Timestamp": "timestamp-millis",
    "io.debezium.time.MicroTimestamp": "timestamp-micros",
    "io.debezium.time.NanoTimestamp": "timestamp-nanos",
}
_NOT_A_SCHEMA = (SchemaParseException, ValueError, KeyError, TypeError, AttributeError, RecursionError)

add_logical_types()


class WriterSchema:
    """A checked schema, in the form that `_Normalizer` describes. Making one may raise `BadSchema`."""

    def __init__(
        self,
        definition: Any,
        references: Iterable[Any] = (),
        *,
        folder: Path | None = None,
        from_registry: bool = False,
    ) -> None:
        """`definition` is parsed JSON. Each of `references` may use the types of those before it.

        A type that none of them defines is looked for in `folder`, in `<full name>.avsc`.
        """
        self._named: dict[str, Node] = {}
        normalizer = _Normalizer(folder)
        try:
            for reference in references:
                fastavro.parse_schema(normalizer.normalize(reference), self._named)
            # fastavro remembers named types only for a record, and a record of one field adds no bytes.
            fields = [{"name": "value", "type": normalizer.normalize(definition)}]
            envelope = {"type": "record", "name": _ENVELOPE, "fields": fields}
            parsed: Node = fastavro.parse_schema(envelope, self._named)
        except BadSchema:
            raise
        except _NOT_A_SCHEMA as error:
            raise BadSchema(f"it is not a valid Avro schema ({type(error).__name__}: {error})") from None
        for named in self._named.values():
            _check_definition(named)
        self._envelope = parsed
        self.root: Node = self.resolve(parsed["fields"][0]["type"])
        """The type of a whole message."""
        self.name = full_name(self.root) if type_of(self.root) == "record" else type_of(self.root)
        self.lacks_length = from_registry and type_of(self.root) == "bytes"
        """Confluent's serializers write a message of plain bytes as it is, with no length before it."""

    @classmethod
    def from_file(cls, path: Path) -> "WriterSchema":
        """Reads an `.avsc` file, and those beside it that define the types that it uses."""
        return cls(_read_json(path), folder=path.parent)

    def resolve(self, node: Node) -> Node:
        """The definition that a type's name stands for. Any other node is returned as it is."""
        # fastavro keeps two copies of a record's definition, of which only one is given its constants.
        name = node.get("name") if isinstance(node, dict) else node
        return self._named.get(name, node) if isinstance(name, str) else node

    def branches(self, node: Node) -> list[Node]:
        """Each type that a value of `node` may have."""
        return [self.resolve(branch) for branch in (node if isinstance(node, list) else [node])]

    def records(self) -> list[Node]:
        """The definition of each type of record in the schema."""
        return [
            node
            for node in self._named.values()
            if type_of(node) == "record" and node is not self._named[_ENVELOPE]
        ]

    def read(self, body: bytes, typed: bool = False) -> Any:
        """Parses a message's body. With `typed`, each record is a `TypedRecord`.

        fastavro believes any length or depth, so `body` must have passed the compiled reader's checks first.
        """
        typed = typed or any(record.get("constants") for record in self.records())
        source = io.BytesIO(body)
        if self.lacks_length:
            fastavro.schemaless_writer(source, "bytes", body)
            source.seek(0)
        try:
            envelope: Any = fastavro.schemaless_reader(source, self._envelope, None, return_record_name=typed)
        except (ArithmeticError, ValueError, EOFError, IndexError) as error:
            raise BadRecord(Reason.MALFORMED, f"a value cannot be read ({type(error).__name__})") from None
        return self._typed(self.root, envelope["value"]) if typed else envelope["value"]

    def _typed(self, node: Node, value: Any) -> Any:
        if isinstance(value, tuple):  # A union's named branch, and its value.
            node, value = value
        if not isinstance(value, dict | list):
            return value
        nodes = {type_of(branch): branch for branch in self.branches(node)}
        if isinstance(value, list):
            return [self._typed(nodes["array"]["items"], item) for item in value]
        if "map" in nodes:
            return {key: self._typed(nodes["map"]["values"], item) for key, item in value.items()}
        record = nodes["record"]
        fields = {each["name"]: self._typed(each["type"], value[each["name"]]) for each in record["fields"]}
        return TypedRecord(full_name(record), fields | record.get("constants", {}))


def fields_of(record: Node) -> list[Node]:
    """A record's fields, and then those that take no bytes, since they are a newer schema's defaults."""
    constants = record.get("constants", {})
    return [
        *record["fields"],
        *({"name": name, "type": _type_for(constants[name]), "aliases": []} for name in constants),
    ]


def _type_for(constant: Any) -> Node:
    if isinstance(constant, dict):
        return {"type": "record", "name": "a default", "fields": [], "constants": constant}
    if isinstance(constant, list):
        return {"type": "array", "items": [_type_for(item) for item in constant]}
    return {bool: "boolean", int: "long", float: "double", str: "string"}.get(type(constant), "null")


def full_name(named: Node) -> str:
    """The name of a record, enum or fixed type with its namespace, as users write it."""
    return str(named["name"].lstrip("."))


def type_of(node: Node) -> str:
    """Avro's word for a resolved node's type, such as "long", "record" or "union"."""
    if isinstance(node, list):
        return "union"
    kind: str = node if isinstance(node, str) else node["type"]
    return "record" if kind == "error" else kind


def logical_type(node: Node) -> str:
    """The node's logical type, such as "decimal" or "timestamp-micros". Empty if it has no valid one."""
    return node.get("meaning", "") if isinstance(node, dict) else ""


def single_object_frame(definition: Node) -> bytes:
    """The marker and the fingerprint that Avro's single-object encoding puts before a record."""
    canonical = to_parsing_canonical_form(definition).replace('".', '"')  # The dots that `_Normalizer` adds.
    return SINGLE_OBJECT_MARKER + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))


class _Normalizer:
    """Keeps only what decides the bytes and their meaning, in the one spelling that fastavro gets right.

    Every name is written in full, and one without a namespace starts with a dot: fastavro would put it in the
    enclosing namespace. A default becomes `fallback`, since fastavro would refuse the many invalid ones.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._defined: set[str] = set()

    def normalize(self, node: Any, namespace: str = "") -> Node:
        if isinstance(node, list):
            return [self.normalize(branch, namespace) for branch in node]
        if isinstance(node, str):
            return node if node in _PRIMITIVES else self._reference(node, namespace)
        kind = node["type"]
        if kind not in (*_PRIMITIVES, *_NAMED, "array", "map"):
            return self.normalize(kind, namespace)
        normal = {key: node[key] for key in ("type", "symbols", "size") if key in node} | _meaning(node)
        if kind in _NAMED:
            own_namespace = node.get("namespace")
            normal["name"] = _full_name(node["name"], namespace if own_namespace is None else own_namespace)
            namespace = normal["name"].rpartition(".")[0]
            self._defined.add(normal["name"])
        if kind in ("record", "error"):
            normal["fields"] = [self._field(field, namespace) for field in node.get("fields", [])]
        elif kind == "array":
            normal["items"] = self.normalize(node["items"], namespace)
        elif kind == "map":
            normal["values"] = self.normalize(node["values"], namespace)
        return normal

    def _field(self, field: Any, namespace: str) -> Node:
        aliases = field.get("aliases")
        return {
            "name": field["name"],
            "type": self.normalize(field["type"], namespace),
            "aliases": list(map(str, aliases)) if isinstance(aliases, list) else [],
            "fallback": field.get("default"),
        }

    def _reference(self, name: str, namespace: str) -> Node:
        """As in Java, a short name that its namespace lacks may be that of a type with no namespace."""
        candidates = [_full_name(name, namespace), _full_name(name, "")]
        for candidate in candidates:
            if candidate in self._defined:
                return candidate
        wanted = candidates[0].lstrip(".")
        if self._folder is None:
            raise BadSchema(f"it uses the undefined type {wanted}")
        for candidate in candidates:
            file = self._folder / f"{candidate.lstrip('.')}.avsc"
            if file.is_file():
                return self.normalize(_read_json(file))
        raise BadSchema(f"it uses the type {wanted}, and no {wanted}.avsc is beside it")


def _full_name(name: str, namespace: str) -> str:
    return name if "." in name else f"{namespace}.{name}"


def _meaning(node: dict[str, Any]) -> dict[str, Any]:
    """The logical type, as `meaning`. The specification has an invalid one ignored."""
    meaning = node.get("logicalType") or _DEBEZIUM_TIMES.get(str(node.get("connect.name")))
    converted = {"meaning": meaning, "logicalType": meaning}
    if meaning == "decimal":
        digits = {"precision": node.get("precision"), "scale": node.get("scale", 0)}
        return converted | digits if is_valid_decimal(node) else {}
    if meaning == "big-decimal":
        return converted if node["type"] == "bytes" else {}
    if meaning == "uuid":  # One that is a string needs no converting.
        return converted if node["type"] == "fixed" and node.get("size") == 16 else {}
    if isinstance(meaning, str) and meaning in TIME_UNITS:
        return {"meaning": meaning, "logicalType": f"@{meaning}"} if node["type"] in ("int", "long") else {}
    return {"meaning": str(meaning)} if meaning else {}


def _check_definition(named: Node) -> None:
    """Refuses what fastavro lets through, but a plan relies on."""
    name = full_name(named)
    if type_of(named) == "fixed":
        size = named.get("size")
        if not (type(size) is int and 0 <= size < 2**31):
            raise BadSchema(f"the size of {name} is not a number of bytes")
    if type_of(named) == "record":
        field_names = [field["name"] for field in named["fields"]]
        are_texts = all(isinstance(each, str) for each in field_names)
        if not are_texts or len(set(field_names)) < len(field_names):
            raise BadSchema(f"the fields of {name} do not all have names of their own")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except OSError as error:
        raise BadSchema(f"it cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadSchema(f"{path.name} is not JSON: {error}") from None
