"""Replays an export, whose layout `formats/export.py` describes."""

import functools
import heapq
import itertools
import json
import operator
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import fastavro
import numpy as np
from numpy.typing import DTypeLike, NDArray

from occfm.features.field_reader import Knows
from occfm.features.rows import Rows, bounds_of
from occfm.features.signature import Signature
from occfm.features.tags import tag_of_feature
from occfm.kernels.arrays import Floats, Ints, Keys, Tags
from occfm_worker.backtest.source import SourceInfo, SourceStep
from occfm_worker.engine.fields import FieldTree
from occfm_worker.engine.monitors.field_names import field_names, hashed_name
from occfm_worker.engine.records import FOREVER, Blobs, Events, Labels, StepInput, Watermarks, blobs_of
from occfm_worker.errors import UsageError
from occfm_worker.formats.export import FORMAT_VERSION, MANIFEST, OPTIONAL_COLUMNS, Record


class ExportSource:
    """A `RecordSource` that gives the steps of the backtest that made an export, exactly as they were."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT_VERSION:
                raise UsageError(f"{folder} is in export format {manifest['format']}: upgrade occfm")
            self.settings: dict[str, str] = dict(manifest["settings"])
            self.info = replace(SourceInfo(**manifest["origin"]), title=str(folder), progress=0.0)
            self.signature = Signature.restore(manifest.get("signature"))
            self._counts: dict[str, int] = manifest["counts"]
            self.has_values: bool = manifest.get("has_values", True)
            self._field_names = field_names(self.signature, self.info.mapping)
            self._parents = {
                int(tag): int(parent) for tag, parent in manifest.get("field_parents", {}).items()
            }
            self._watermarks = Watermarks(
                int(manifest.get("closes_until_ms", FOREVER)),
                history_window_ms=int(manifest.get("history_window_ms", 0)),
                history_corrects=bool(manifest.get("history_corrects")),
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"cannot read {folder / MANIFEST}: {' '.join(str(error).split())}") from None

    def overrides(self) -> list[str]:
        """The settings of the backtest that made the export, in the form of `--set`."""
        return [f"{key}={value}" for key, value in self.settings.items()]

    def read_as(self, signature: Signature, knows: Knows) -> None:
        """An export holds features, so its fields have been read already."""

    def fill(self, fields: FieldTree) -> None:
        """Tell a replay which fields lie within which, since the export does not name them all."""
        fields.take_in(self._parents)

    def steps(self) -> Iterator[SourceStep]:
        step_of = operator.itemgetter("step")
        records_read = 0
        merged = heapq.merge(self._read("features"), self._read("labels"), key=step_of)
        for _, records in itertools.groupby(merged, step_of):
            inputs = StepInput({}, {}, self._watermarks)
            for (is_event, partition), group in itertools.groupby(records, _kind_and_partition):
                listed = list(group)
                if is_event:
                    inputs.events[partition] = self._events_of(listed)
                else:
                    inputs.labels[partition] = _labels_of(listed)
                records_read += len(listed)
            self.info.progress = records_read / (self._counts["features"] + self._counts["labels"])
            yield SourceStep(inputs, functools.partial(_names_in_step, inputs))
        if self.info.names_lists:  # The range ended with a step that had no records.
            yield SourceStep(
                StepInput({}, {}, self._watermarks._replace(quiet_until_ms=FOREVER)), lambda *_: {}
            )

    def _events_of(self, records: list[Record]) -> Events:
        lengths = np.array([len(record["keys"]) for record in records], np.int64)
        keys = _joined(records, "keys", np.int64).view(np.uint64)
        rows = Rows(
            bounds_of(lengths), keys, _joined(records, "values", np.float32), self._tags_of(records, keys)
        )
        events = Events(
            ids=_ids_of(records),
            time_ms=_times_of(records),
            features=rows,
            weight=_floats_of(records, "weight"),
            label=_floats_of(records, "label"),
            incumbent=_floats_of(records, "incumbent"),
            **{name: _optional(records, name) for name in OPTIONAL_COLUMNS},
        )

        def names_in(row: int) -> dict[int, str]:
            event = rows.slice(row, row + 1).trimmed()
            features = zip(event.keys.tolist(), event.tags.tolist(), strict=True)
            return {
                key: self._names.get(key) or hashed_name(key, tag, self._field_names) for key, tag in features
            }

        return events.named_by(names_in)

    def _tags_of(self, records: list[Record], keys: Keys) -> Tags:
        """Formats 1 and 2 store no tags, so there each feature's field is found from its name."""
        if "tags" in records[0]:
            return _joined(records, "tags", np.int32).view(np.uint32)
        distinct_keys, places = np.unique(keys, return_inverse=True)
        distinct_tags = [tag_of_feature(key, self._names[key]) for key in distinct_keys.tolist()]
        return np.array(distinct_tags, np.uint32)[places]

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        """The stored names of features, by key. Keys are stored as Avro's signed longs."""
        return {record["key"] % 2**64: record["name"] for record in self._read("names")}

    def _read(self, part: str) -> Iterator[Any]:
        path = self._folder / f"{part}.avro"
        count = 0
        try:
            with path.open("rb") as file:
                for record in fastavro.reader(file):
                    count += 1
                    yield record
        except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
            raise UsageError(f"cannot read {path} after record {count:,}: {error}") from None
        if count != self._counts[part]:
            raise UsageError(f"{path} has {count:,} records, but {self._counts[part]:,} were exported")


def _names_in_step(inputs: StepInput, partition: int, row: int) -> dict[int, str]:
    return inputs.events[partition].feature_names(row)


def _kind_and_partition(record: Record) -> tuple[bool, int]:
    is_event = "keys" in record
    return is_event, record["partition"]


def _joined(records: list[Record], name: str, dtype: DTypeLike) -> NDArray[Any]:
    """The records' arrays of this name, end to end."""
    return np.array([item for record in records for item in record[name]], dtype)


def _labels_of(records: list[Record]) -> Labels:
    return Labels(
        ids=_ids_of(records),
        time_ms=_times_of(records),
        value=_floats_of(records, "label"),
        weight=_floats_of(records, "weight"),
    )


def _optional(records: list[Record], name: str) -> Any:
    values = [record.get(name) for record in records]
    if values[0] is None:
        return None
    if isinstance(values[0], str | bytes):
        return blobs_of(value.encode() if isinstance(value, str) else value for value in values)  # type: ignore[misc]
    return np.array(values, np.uint32 if name == "position_tag" else None)


def _ids_of(records: list[Record]) -> Blobs:
    return blobs_of(record["id"].encode() for record in records)


def _times_of(records: list[Record]) -> Ints:
    return np.array([record["time_ms"] for record in records], np.int64)


def _floats_of(records: list[Record], name: str) -> Floats:
    """A null becomes NaN."""
    return np.array([record[name] for record in records], np.float64)
