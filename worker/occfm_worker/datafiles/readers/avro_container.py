"""Avro container files, in our own event schema or in any other record schema."""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import fastavro
import numpy as np

from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.nested import row_group_of
from occfm_worker.datafiles.row_groups import FileReader, RowGroup
from occfm_worker.logical_types import add_logical_types, is_valid_decimal

_ROWS_A_GROUP = 8192
_TIME_TYPE = re.compile(r'("logicalType"\s*:\s*")((?:local-)?timestamp-(?:millis|micros|nanos)|date)"')

add_logical_types()


class AvroContainer(FileReader):
    """Reads the records of an Avro container file, with the name of each one's type."""

    description = "an Avro container"
    unit = "row"
    nested = True

    def row_groups(self) -> Iterator[RowGroup]:
        done = 0
        with self._source.open() as (data, progress):
            records = _records(data)
            while batch := list(islice(records, _ROWS_A_GROUP)):
                rows = done + 1 + np.arange(len(batch))
                done += len(batch)
                group = row_group_of([record for _, record in batch], rows, progress(), typed=True)
                yield group._replace(types=cells_of(name for name, _ in batch))


_HEADER = {
    "type": "record",
    "name": "Header",
    "fields": [
        {"name": "magic", "type": {"type": "fixed", "name": "Magic", "size": 4}},
        {"name": "meta", "type": {"type": "map", "values": "bytes"}},
        {"name": "sync", "type": {"type": "fixed", "name": "Sync", "size": 16}},
    ],
}


class _Rejoined:
    """A file whose header has been replaced, with as much of a file's interface as fastavro uses."""

    def __init__(self, header: bytes, rest: IO[bytes]) -> None:
        self._header = io.BytesIO(header)
        self._rest = rest
        self.tell = rest.tell

    def read(self, size: int) -> bytes:
        return self._header.read(size) or self._rest.read(size)


def _schema_and_blocks(data: IO[bytes]) -> tuple[str, Any]:
    """fastavro is not shown the file's schema, since it refuses some that Avro allows."""
    header: Any = fastavro.schemaless_reader(data, _HEADER, None)
    schema_text = header["meta"]["avro.schema"].decode()
    header["meta"]["avro.schema"] = b'"null"'
    written = io.BytesIO()
    fastavro.schemaless_writer(written, _HEADER, header)
    rejoined: Any = _Rejoined(written.getvalue(), data)
    return schema_text, fastavro.block_reader(rejoined)


def _without_invalid_parts(node: dict[str, Any]) -> dict[str, Any]:
    """An invalid decimal is read as its plain type. Defaults are often invalid, and are never needed."""
    if node.get("logicalType") == "decimal" and not is_valid_decimal(node):
        del node["logicalType"]
    node.pop("default", None)
    return node


def _next_type(schema: Any, data: IO[bytes]) -> str:
    if isinstance(schema, list):
        start = data.tell()
        branch: Any = fastavro.schemaless_reader(data, "long", None)
        schema = schema[branch]
        data.seek(start)
    return str(schema.get("name", "") if isinstance(schema, dict) else schema)


def _records(data: IO[bytes]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, with its full name."""
    row = 1
    try:
        schema_text, blocks = _schema_and_blocks(data)
        schema: Any = fastavro.parse_schema(
            json.loads(_TIME_TYPE.sub(r'\1@\2"', schema_text), object_hook=_without_invalid_parts)
        )
        for block in blocks:
            for _ in range(block.num_records):
                name = _next_type(schema, block.bytes_)
                record = fastavro.schemaless_reader(block.bytes_, schema, None)
                if not isinstance(record, dict):
                    raise BadDataError("the container holds plain values, not records with fields", row)
                yield name, record
                row += 1
    except BadDataError:
        raise
    except Exception as error:  # fastavro and each codec's library raise whatever the damage leads them to.
        reason = str(error) or type(error).__name__
        raise BadDataError(f"the Avro container cannot be read from here on ({reason})", row) from None
