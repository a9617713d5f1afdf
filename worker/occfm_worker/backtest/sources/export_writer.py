"""Saves the steps of a backtest as an export, whose layout `formats/export.py` describes."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from fastavro.write import Writer

from occfm.features.field_reader import Knows
from occfm.features.rows import Rows
from occfm.features.signature import Signature
from occfm.kernels.arrays import Floats
from occfm_worker.backtest.samples import keys_of, rows_at
from occfm_worker.backtest.source import RecordSource, SourceStep, flat_settings
from occfm_worker.engine.fields import FieldTree
from occfm_worker.engine.lists import list_keys
from occfm_worker.engine.records import Events, Namer, Records, Watermarks, blobs_of
from occfm_worker.formats.export import FIELDS, FORMAT_VERSION, MANIFEST, OPTIONAL_COLUMNS, Record
from occfm_worker.settings.engine import EngineSettings


class ExportingSource:
    """A `RecordSource` that saves the steps of another in a folder as they pass.

    `fields` gives the tree of the engine that takes the steps, which in the end knows the events' fields.
    """

    def __init__(
        self, source: RecordSource, folder: Path, settings: EngineSettings, fields: Callable[[], FieldTree]
    ) -> None:
        self.info = source.info
        self.signature = source.signature
        self._source = source
        self._folder = folder
        self._settings = settings
        self._fields = fields
        self._has_values = settings.explain.names > 0
        self._named_keys: set[int] = set()

    def read_as(self, signature: Signature, knows: Knows) -> None:
        self._source.read_as(signature, knows)

    def steps(self) -> Iterator[SourceStep]:
        self._folder.mkdir(exist_ok=True)
        counts = dict.fromkeys(FIELDS, 0)
        watermarks = Watermarks()
        with ExitStack() as files:
            writers = {part: self._writer(part, files) for part in FIELDS}
            for number, step in enumerate(self._source.steps()):
                for part, record in self._records(number, step):
                    writers[part].write(record)
                    counts[part] += 1
                watermarks = step.inputs.watermarks
                yield step
        manifest = {
            "format": FORMAT_VERSION,
            "settings": flat_settings(self._settings),
            "origin": asdict(self.info if self._has_values else replace(self.info, copies=())),
            "signature": self.signature.stored(),
            "counts": counts,
            "has_values": self._has_values,
            "field_parents": self._fields().parents,
            "closes_until_ms": watermarks.labels_until_ms,
            "history_window_ms": watermarks.history_window_ms,
            "history_corrects": watermarks.history_corrects,
        }
        (self._folder / MANIFEST).write_text(json.dumps(manifest, indent=1))

    def _writer(self, part: str, files: ExitStack) -> Writer:
        fields = [{"name": name, "type": kind} for name, kind in FIELDS[part].items()]
        schema = {"type": "record", "name": f"occfm.export.{part}", "fields": fields}
        file = files.enter_context((self._folder / f"{part}.avro").open("wb"))
        writer = Writer(file, schema, codec="deflate", sync_interval=1 << 18, compression_level=1)
        files.callback(writer.flush)
        return writer

    def _records(self, number: int, step: SourceStep) -> Iterator[tuple[str, Record]]:
        """Each record of the step with this number, after the name of the part that it belongs in."""
        for partition, events in sorted(step.inputs.events.items()):
            saved = events if self._has_values else _without_values(events)
            yield from _as_records("features", number, partition, _event_columns(saved))
            if not self._has_values:
                continue
            for key, name in self._new_names(events.features, functools.partial(step.names, partition)):
                signed_key = key - 2**64 if key >= 2**63 else key
                yield "names", {"key": signed_key, "name": name}
        for partition, labels in sorted(step.inputs.labels.items()):
            columns = _common_columns(labels, labels.weight, labels.value)
            yield from _as_records("labels", number, partition, columns)

    def _new_names(self, rows: Rows, namer: Namer) -> Iterator[tuple[int, str]]:
        """The keys and names that are not saved yet. A namer is slow, so few rows are asked about."""
        keys, first_places = np.unique(keys_of(rows), return_index=True)
        for wanted, row in zip(keys.tolist(), rows_at(rows, first_places).tolist(), strict=True):
            if wanted not in self._named_keys:
                fresh = {key: name for key, name in namer(row).items() if key not in self._named_keys}
                self._named_keys.update(fresh)
                yield from fresh.items()


def _without_values(events: Events) -> Events:
    """A group may be a user's id, and so is hashed like a category. Copied fields are left out."""
    if events.group is None:
        return replace(events, copied=None)
    keys = list_keys(events.group).view(np.uint64).tolist()
    return replace(events, copied=None, group=blobs_of(b"#%016x" % key if key else b"" for key in keys))


def _event_columns(events: Events) -> tuple[Any, ...]:
    rows = events.features
    spans = list(itertools.pairwise(rows.bounds.tolist()))
    signed_keys = rows.keys.view(np.int64)
    signed_tags = rows.tags.view(np.int32)
    return (
        *_common_columns(events, events.weight, events.label),
        _nullable(events.incumbent),
        (signed_keys[start:stop].tolist() for start, stop in spans),
        (rows.values[start:stop].tolist() for start, stop in spans),
        (signed_tags[start:stop].tolist() for start, stop in spans),
        *(_optional(events, name) for name in OPTIONAL_COLUMNS),
    )


def _optional(events: Events, name: str) -> list[Any]:
    column = getattr(events, name)
    if column is None:
        return [None] * len(events)
    values: list[Any] = column.tolist()
    return list(map(bytes.decode, values)) if name == "group" else values


def _common_columns(records: Records, weight: Floats, label: Floats) -> tuple[Any, ...]:
    """The columns that events and labels both have, in the order of `FIELDS`."""
    ids = map(bytes.decode, records.ids.tolist())
    return ids, records.time_ms.tolist(), weight.tolist(), _nullable(label)


def _nullable(column: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in column.tolist()]


def _as_records(
    part: str, step: int, partition: int, columns: tuple[Any, ...]
) -> Iterator[tuple[str, Record]]:
    for values in zip(*columns, strict=True):
        yield part, dict(zip(FIELDS[part], (step, partition, *values), strict=True))
