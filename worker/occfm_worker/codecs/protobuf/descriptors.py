"""The descriptors of `.proto` files: from a descriptor set, or from Schema Registry."""

import base64
import contextlib
import functools
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from occfm_worker.codecs.format import BadSchema
from occfm_worker.codecs.registry import RegisteredSchema

# Schemas import these without a reference, since every registry has them.
_GOOGLE_PROTOBUF = (
    "any api descriptor duration empty field_mask source_context struct timestamp type wrappers"
)
_GOOGLE_TYPE = (
    "calendar_period color date datetime dayofweek decimal expr fraction interval latlng money month"
)
_MORE_GOOGLE_TYPES = "phone_number postal_address quaternion timeofday"
_BUILT_IN_MODULES = (
    *(f"google.protobuf.{name}_pb2" for name in _GOOGLE_PROTOBUF.split()),
    *(f"google.type.{name}_pb2" for name in f"{_GOOGLE_TYPE} {_MORE_GOOGLE_TYPES}".split()),
    "confluent_kafka.schema_registry.confluent.meta_pb2",
    "confluent_kafka.schema_registry.confluent.type.decimal_pb2",
)
_OWN_NAME = "occfm/registered.proto"

Files = dict[str, FileDescriptorProto]


def messages_in_set(path: Path) -> list[Descriptor]:
    """The types in the files of a descriptor set that no other imports. Raises `BadSchema`."""
    try:
        files = {file.name: file for file in FileDescriptorSet.FromString(path.read_bytes()).file}
    except OSError as error:
        raise BadSchema(error.strerror or str(error)) from None
    except DecodeError:
        files = {}
    if not files:
        raise BadSchema(
            "it is no descriptor set: make one with protoc --include_imports --descriptor_set_out"
        )
    pool = _pool_of(files)
    imported = {name for file in files.values() for name in file.dependency}
    return [each for name in files if name not in imported for each in messages_in(pool.FindFileByName(name))]


def registered_file(registered: RegisteredSchema) -> FileDescriptor:
    """A registry's schema, with all that it refers to. Raises `BadSchema`."""
    files: Files = {}
    for name, each in {**registered.references, _OWN_NAME: registered}.items():
        files[name] = _serialized(each.text) or _compiled(each.text, (_built_in() | files).values())
        files[name].name = name
    return _pool_of(files).FindFileByName(_OWN_NAME)


def messages_in(file: FileDescriptor) -> Iterator[Descriptor]:
    """A file's message types, each before those nested in it."""

    def with_nested(message: Descriptor) -> Iterator[Descriptor]:
        if not message.GetOptions().map_entry:
            yield message
            for nested in message.nested_types:
                yield from with_nested(nested)

    for message in FileDescriptorProto.FromString(file.serialized_pb).message_type:
        yield from with_nested(file.message_types_by_name[message.name])


@functools.cache
def _built_in() -> Files:
    modules = map(importlib.import_module, _BUILT_IN_MODULES)
    files = (FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) for module in modules)
    return {file.name: file for file in files}


def _pool_of(files: Files) -> DescriptorPool:
    available = _built_in() | files
    pool = DescriptorPool()
    added = set()

    def add(name: str) -> None:
        if name not in available:
            raise BadSchema(f"it imports {name}, which is not there")
        if name not in added:
            added.add(name)
            for imported in available[name].dependency:
                add(imported)
            pool.Add(available[name])

    try:
        for name in files:
            add(name)
    except TypeError as error:
        raise BadSchema(f"it is not sound Protobuf: {error}") from None
    return pool


def _serialized(text: str) -> FileDescriptorProto | None:
    """Confluent's Python client registers a descriptor in base64, which some registries keep as it is."""
    with contextlib.suppress(ValueError, DecodeError):
        return FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    return None


def _compiled(text: str, importable: Iterable[FileDescriptorProto]) -> FileDescriptorProto:
    imports = FileDescriptorSet(file=importable).SerializeToString(deterministic=True)
    return FileDescriptorSet.FromString(_protoc(text, imports)).file[0]


@functools.lru_cache(256)
def _protoc(text: str, imports: bytes) -> bytes:
    with tempfile.TemporaryDirectory(prefix="occfm-protoc-") as name:
        folder = Path(name)
        (folder / "occfm-schema.proto").write_bytes(text.encode())
        (folder / "imports").write_bytes(imports)
        flags = ["--proto_path=.", "--descriptor_set_in=imports", "--descriptor_set_out=compiled"]
        command = [sys.executable, "-m", "grpc_tools.protoc", *flags, "occfm-schema.proto"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if finished.returncode:
            raise BadSchema(f"protoc refuses it: {' '.join(finished.stderr.split())}")
        return (folder / "compiled").read_bytes()
