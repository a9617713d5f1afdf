"""The mapper's fast path for flat tables: a column's cells become features with no Python for each row."""

import decimal
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from occfm.features.conforming import PADDING, Misfit, conformed
from occfm.features.keys import CATEGORY, MAX_INDEX, hash_text, numeric_key
from occfm.features.rows import Rows, bounds_of
from occfm.features.signature import CELL, ID, NUMERAL, TIDIED, Field, Kind
from occfm.features.tags import tag_of
from occfm.features.values import is_missing
from occfm.features.words import words_of
from occfm.kernels.arrays import Bools, Floats, Floats32, Ints, Keys, Tags
from occfm.kernels.jit import kernel
from occfm_worker.datafiles.batch import Vocabulary, merged_vocabulary, vocabulary_of
from occfm_worker.datafiles.cells import Cells, cells_of
from occfm_worker.datafiles.inference.numbers import Decimal, read_numbers, readings
from occfm_worker.datafiles.row_groups import Column, Features
from occfm_worker.engine.records import blobs_of

_ADVICE = {
    "guess": "; mend it, or name the column in --categorical or --ignore",
    "flag": "; mend it, or name the column in --categorical or --ignore",
    "mapping": "; mend it, or give the field another kind in input.features",
    "model": "; the model that the backtest starts from has learned the column as that",
}
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d[.,]\d{3,5}E\+(1[1-9]|[2-9]\d)")


Origin = Literal["guess", "flag", "mapping", "model"]
"""What has decided the kind of a column's field."""


class Reading(NamedTuple):
    """How a column becomes features."""

    name: str
    """That of the features. It is not the field's for an entry of a vector, or if that is a wildcard."""
    field: Field
    origin: Origin


class ColumnFeatures(NamedTuple):
    """One column's features, each with the row that it is in."""

    rows: Ints
    keys: Keys
    values: Floats32
    tags: Tags
    spell: Callable[[], Vocabulary]


def column_features(column: Column, reading: Reading, decimal: Decimal | None) -> Iterator[ColumnFeatures]:
    """The column's numbers, its categories, or both."""
    field = reading.field
    if not _is_plain(column, field):
        yield from _conformed_features(column, reading)
        return
    if field.kind is not Kind.CATEGORY:
        yield _numeric(column, reading.name, read_numbers(column, decimal, _ADVICE[reading.origin]))
    if field.kind is not Kind.NUMBER:
        cells = column.cells if field.form == CELL else _plain_numerals(column, reading, decimal)
        yield _categories(column, reading.name, cells, cells.filled())


def _is_plain(column: Column, field: Field) -> bool:
    """Whether the column's cells say all that its field needs to know."""
    if column.stored in ("boolean", "bytes", "time"):
        return False
    if field.kind is Kind.CATEGORY:
        return field.form in TIDIED and column.stored != "fractional"
    return field.kind in (Kind.NUMBER, Kind.BOTH)


def _conformed_features(column: Column, reading: Reading) -> Iterator[ColumnFeatures]:
    """Applies the mapper's own rule, once to each different value."""
    if column.values:
        values, places = column.values()
    else:
        firsts, places = column.cells.distinct()
        values = [text or None for text in column.cells.take(firsts).texts()]
    numbers = np.full(len(values), np.nan)
    texts: list[str | None] = [None] * len(values)
    for place in np.unique(places).tolist():
        try:
            number, texts[place] = _conformed(values[place], reading)
        except Misfit as misfit:
            cause = f"{misfit}{_ADVICE[reading.origin]}"
            raise column.fault(int(np.argmax(places == place)), cause) from None
        if number is not None:
            numbers[place] = number
    if reading.field.kind is Kind.WORDS:
        yield _words(column, reading.name, texts, places)
        return
    yield _numeric(column, reading.name, numbers[places])
    has_text = np.array([text is not None for text in texts], bool)
    cells = cells_of(text or "" for text in texts)
    yield _categories(column, reading.name, cells.take(places), has_text[places])


def _conformed(value: Any, reading: Reading) -> tuple[float | None, str | None]:
    if value is None:
        return None, None
    try:
        return conformed(value, reading.field)
    except Misfit:
        # Only its first cells have shown the column to be boolean, and a third word is a sound category.
        if reading.field.kind is Kind.BOOLEAN and reading.origin in ("guess", "flag"):
            return None, str(value).strip(PADDING).lower()
        raise


def _numeric(column: Column, field: str, numbers: Floats) -> ColumnFeatures:
    present = np.flatnonzero(~np.isnan(numbers))
    key = numeric_key(field)
    return ColumnFeatures(
        _rows_of(column, present),
        np.full(len(present), key, np.uint64),
        numbers[present].astype(np.float32),
        np.full(len(present), tag_of(field), np.uint32),
        lambda: vocabulary_of([(key, field, "")]),
    )


def _categories(column: Column, field: str, cells: Cells, is_present: Bools) -> ColumnFeatures:
    present = np.flatnonzero(is_present)
    if len(present) < cells.size:
        cells = cells.take(present)
    return categorical(field, _rows_of(column, present), cells)


def _words(column: Column, field: str, texts: list[str | None], places: Ints) -> ColumnFeatures:
    """Each word of each cell, whose text is at its place in `texts`."""
    words_of_text = [words_of(text or "") for text in texts]
    words_of_cell = [words_of_text[place] for place in places.tolist()]
    cells = np.arange(len(places)).repeat(list(map(len, words_of_cell)))
    return categorical(field, _rows_of(column, cells), cells_of(chain.from_iterable(words_of_cell)))


def _rows_of(column: Column, cells: Ints) -> Ints:
    return cells if column.rows is None else column.rows[cells]


def categorical(field: str, rows: Ints, cells: Cells) -> ColumnFeatures:
    """The categories `field=cell`, each in its row."""
    keys = cells.hashes(np.uint64(hash_text(field)))
    keys &= np.uint64(MAX_INDEX)
    keys |= np.uint64(CATEGORY << 62)

    def spell() -> Vocabulary:
        distinct, firsts = np.unique(keys, return_index=True)
        fields = blobs_of([field.encode(errors="replace")]).take(np.zeros(len(distinct), np.int64))
        return Vocabulary(distinct, fields, cells.take(firsts).packed())

    tags = np.full(len(keys), tag_of(field), np.uint32)
    return ColumnFeatures(rows, keys, np.ones(len(keys), np.float32), tags, spell)


def _plain_numerals(column: Column, reading: Reading, mark: Decimal | None) -> Cells:
    """196.0 and 1.96e2 are the id 196: tools write whole numbers so once a column has a gap."""
    is_of_ids = reading.field.form == ID
    has_decimal_point = mark == "point" or (mark is None and not is_of_ids)
    numerals = Field(reading.name, Kind.CATEGORY, ID if is_of_ids else NUMERAL)

    def rewrite(text: str, cell: int) -> str:
        if is_missing(text):
            return ""
        if _ROUNDED_BY_A_SPREADSHEET.fullmatch(text):
            raise column.fault(cell, "is an id that a spreadsheet has rounded; export that column as text")
        values = readings(text)
        if has_decimal_point and "," not in text:
            values.pop("comma", None)  # Then 1.125 is no 1125.
        whole = [value for value in values.values() if value.is_integer()]
        if values and not whole and is_of_ids and reading.origin == "guess":
            raise column.fault(
                cell,
                "is a fraction among what looked like ids; name the column in --numeric or --categorical",
            )
        if not whole:
            return conformed(text, numerals)[1] or ""
        # 1,000 is a thousand, and a long id has more digits than a float keeps.
        largest = max(whole, key=abs) if "," in text else whole[0]
        exact = abs(largest) >= 2**53 and re.fullmatch(r"[-+\d]+(\.\d*)?([eE][-+]?\d+)?", text)
        return str(int(decimal.Decimal(text) if exact else largest))

    cells = column.cells
    odd = np.flatnonzero(~cells.all_digits())
    return cells.rewritten(odd, rewrite) if len(odd) else cells


def gathered(size: int, ready: Sequence[Features], columns: Sequence[ColumnFeatures]) -> Features:
    """Each row's features from every source, in the order of the sources."""
    if len(ready) == 1 and not columns:
        return ready[0]
    parts = [*(_entries_of(features) for features in ready), *columns]
    lengths = np.zeros(size, np.int64)
    for part in parts:
        lengths += np.bincount(part.rows, minlength=size)
    bounds = bounds_of(lengths)
    rows = Rows.unfilled(bounds, bounds[-1])
    ends = bounds[:-1].copy()
    for part in parts:
        _append(part.rows, part.keys, part.values, part.tags, ends, rows)
    spells = [part.spell for part in parts]
    return Features(rows, lambda: merged_vocabulary([spell() for spell in spells]))


def _entries_of(features: Features) -> ColumnFeatures:
    bounds, keys, values, tags = features.rows.trimmed()
    rows = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    return ColumnFeatures(rows, keys, values, tags, features.spell)


@kernel
def _append(rows: Ints, keys: Keys, values: Floats32, tags: Tags, ends: Ints, target: Rows) -> None:
    """Put each feature at its row's end, which `ends` (rows,) keeps track of."""
    for entry in range(len(rows)):
        row = np.uint64(rows[entry])
        place = np.uint64(ends[row])
        target.keys[place] = keys[entry]
        target.values[place] = values[entry]
        target.tags[place] = tags[entry]
        ends[row] += 1
