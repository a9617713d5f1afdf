"""A sample of records as columns, by path."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from occfm.features.mapping import INDEX, FieldNames
from occfm.features.timestamps import EARLIEST_MS, in_unit, unit_of
from occfm.features.values import as_text, is_number, unwrapped, value_at, with_value
from occfm_worker.codecs.format import TypedRecord
from occfm_worker.codecs.key_ids import TextKeys
from occfm_worker.codecs.rejects import BadRecord
from occfm_worker.drafting.sampling import Sampled
from occfm_worker.settings.input import KEY, TYPE

_MOST_FIELDS_OF_A_RECORD = 200
"""An object with more keys than this over the sample is a map, whose keys are data."""
_LAST_MS = 4_102_444_800_000
_DEEPEST = 8

Column = dict[int, Any]
"""The values that are not null, by row."""


class Table:
    """A row for each record or, with `explode`, for each item of that array.

    `columns` go down through records, and end at single values, lists and maps.
    """

    def __init__(self, sample: list[Sampled], explode: str | None = None) -> None:
        self.sample = sample
        self.explode = explode
        self.columns: dict[str, Column] = {}
        self.sources: list[Sampled] = []
        """For each row, what it came from."""
        rows = []
        positions = []
        path = tuple(explode.split(".")) if explode else ()
        for each in sample:
            items = value_at(each.record, path) if explode else [each.record]
            for position, item in enumerate(items if isinstance(items, list) else ()):
                rows.append(with_value(each.record, path, item))
                positions.append(position)
                self.sources.append(each)
        self._add_records((), dict(enumerate(rows)))
        if explode:
            self.columns[INDEX] = dict(enumerate(positions))
        if keys := {row: key for row, each in enumerate(self.sources) if (key := _text_key(each))}:
            self.columns[KEY] = keys
        self.timestamps_ms = [each.message.timestamp()[1] for each in self.sources]
        self.texts = functools.cache(self._texts)
        self.times_ms = functools.cache(self._times_ms)

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def fields(self) -> list[str]:
        """The paths that are in the records themselves."""
        return [path for path in self.columns if not path.rpartition(".")[2].startswith("@")]

    def where(self, conditions: Mapping[str, Any]) -> "Table":
        """The records that meet these conditions. Those on headers are taken to be met."""
        kept = [
            each
            for each in self.sample
            if all(
                path.startswith("@header") or as_text(value_at(each.record, tuple(path.split(".")))) in values
                for path, values in conditions.items()
            )
        ]
        return Table(kept, self.explode)

    def counts(self, path: str) -> Counter[str]:
        """How often each single value occurs, as text."""
        return Counter(self.texts(path).values())

    def lists_of_records(self) -> list[str]:
        """The paths of the arrays whose items are records."""
        return [
            path
            for path, column in self.columns.items()
            if any(
                isinstance(value, list) and value and isinstance(value[0], dict) for value in column.values()
            )
        ]

    def is_of_item(self, path: str) -> bool:
        """Whether each item of the exploded array has its own value here."""
        return self.explode is not None and (path == INDEX or f"{path}.".startswith(f"{self.explode}."))

    def _texts(self, path: str) -> dict[int, str]:
        texts = {row: as_text(value) for row, value in self.columns.get(path, {}).items()}
        return {row: text for row, text in texts.items() if text is not None}

    def _times_ms(self, path: str) -> dict[int, int]:
        """Empty unless every value is a time between 1973 and 2100, in any form."""
        times = {}
        for row, value in self.columns[path].items():
            time_ms = _time_ms(value)
            if time_ms is None:
                return {}
            times[row] = time_ms
        return times

    def _add_records(self, path: FieldNames, records: Column) -> None:
        by_key: dict[str, Column] = defaultdict(dict)
        for row, record in records.items():
            if isinstance(record, TypedRecord):
                by_key[TYPE][row] = record.name
            for key, value in record.items():
                if value is not None:
                    by_key[key][row] = unwrapped(value)
        has_odd_keys = any("." in key or not key for key in by_key) or all(map(str.isdecimal, by_key))
        if path and (has_odd_keys or len(by_key) > _MOST_FIELDS_OF_A_RECORD or len(path) > _DEEPEST):
            self.columns[".".join(path)] = records
            return
        for key, column in by_key.items():
            if all(isinstance(value, dict) for value in column.values()):
                self._add_records((*path, key), column)
            elif "" not in key.split("."):
                self.columns[".".join((*path, key))] = column


def _text_key(sampled: Sampled) -> str:
    with contextlib.suppress(BadRecord):
        return TextKeys().of_message(sampled.message)
    return ""


def _time_ms(value: Any) -> int | None:
    is_long_text = isinstance(value, str) and len(value) > len("YYYY-MM-DD") and not value.isdecimal()
    is_large = is_number(value) and value > EARLIEST_MS / 1000
    if not (is_long_text or is_large or isinstance(value, datetime)) or unit_of(value).endswith("of the day"):
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        time_ms = int(in_unit(value, "ms"))
        return time_ms if EARLIEST_MS <= time_ms < _LAST_MS else None
    return None
