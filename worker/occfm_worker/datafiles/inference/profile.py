"""What a column holds, judged by its first values and its name."""

import re
from enum import StrEnum
from functools import cached_property

import numpy as np

from occfm.features.id_names import names_amount, names_id
from occfm.features.values import is_missing
from occfm.features.words import is_free_text
from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.cells import Cells
from occfm_worker.datafiles.inference.labels import LABEL_PAIRS, LABEL_WORDS
from occfm_worker.datafiles.inference.naming import names_row
from occfm_worker.datafiles.inference.numbers import (
    Decimal,
    ambiguity,
    decimal_shown_by,
    plain_numbers,
    readings,
)
from occfm_worker.datafiles.inference.times import is_date
from occfm_worker.datafiles.row_groups import Column

_SAMPLE_CELLS = 5000
_PROBE_CELLS = 100
_MOST_TEXTS_TRIED = 60
_FEW_TEXTS_TRIED = 12
_FEW_WORDS = 10
_COMMON_CELLS = 3
_COMMON_FRACTION = 0.002
"""Words that reach both of these in a sample are no typing errors."""
_CODE = re.compile(r"(?=.*\d)(?=.*[^\W\d_])[\w./ -]+")
"""Letters with digits, as in 85123A or V45.81."""
_WITH_UNIT = re.compile(
    r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*(?:\s?[%$€£¥°]\w?|\s[^\W\d]{1,4})|\d+[.,]\d+[a-z]+"
)
_THOUSANDS_OR_FRACTION = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_HEXADECIMAL = re.compile(r"[0-9a-f]{6,}", re.IGNORECASE)


class Kind(StrEnum):
    """What a column holds."""

    EMPTY = "empty"
    NUMBER = "number"
    ID = "id"
    """Whole numbers that name things, and do not measure them."""
    WHOLE = "whole"
    """Whole numbers that may do either."""
    TEXT = "text"
    DATE = "date"
    ROW_ID = "row id"


def _is_plainly_text(cells: Cells) -> bool:
    """Whether a closer look is needless. In a wide file, that costs more than reading thousands of rows."""
    if cells.size < _PROBE_CELLS or np.isnan(cells.numbers()).mean() < 0.8:
        return False
    texts = map(cells.text, range(0, cells.size, cells.size // 4))
    return not any(is_missing(text) or readings(text) for text in texts)


class ColumnProfile:
    """Facts about the first filled cells of a column, from which its role is decided."""

    def __init__(self, column: Column, decimal: Decimal | None = None) -> None:
        self.column = column
        filled = np.flatnonzero(column.cells.filled())
        probe = column.cells.take(filled[:_PROBE_CELLS])
        plainly_text = not names_row(column.name) and _is_plainly_text(probe)
        self._places = filled[: _PROBE_CELLS if plainly_text else _SAMPLE_CELLS]
        """Where the sample's cells are in the column."""
        self._cells = column.cells.take(self._places)
        self._numbers = plain_numbers(self._cells, decimal)
        self._odd_texts: list[str] = []
        """The first different texts that are not plain numbers."""
        self._words: list[str] = []
        """Those of them that are neither numbers in another spelling, nor spellings of "no value"."""
        self._word_fraction = 0.0
        odd = np.flatnonzero(np.isnan(self._numbers))
        if len(odd):
            self._read_odd(odd, _FEW_TEXTS_TRIED if plainly_text else _MOST_TEXTS_TRIED, decimal or "point")
        self.values: Floats = self._numbers[~np.isnan(self._numbers)]
        """The sample's numbers, in the file's order."""

    def _read_odd(self, odd: Ints, most_texts: int, decimal: Decimal) -> None:
        """Tries the first different texts among the cells that are not plain numbers."""
        firsts, text_of_cell = self._cells.take(odd).distinct()
        self._odd_texts = self._cells.take(odd[firsts[:most_texts]]).texts()
        numbers = np.full(len(self._odd_texts), np.nan)
        is_word = np.zeros(len(self._odd_texts), bool)
        for place, text in enumerate(self._odd_texts):
            if values := readings(text):
                numbers[place] = values[decimal] if decimal in values else next(iter(values.values()))
            elif not is_missing(text):
                is_word[place] = True
                self._words.append(text)
        tried = text_of_cell < len(self._odd_texts)
        self._numbers[odd[tried]] = numbers[text_of_cell[tried]]
        self._word_fraction = is_word[text_of_cell[tried]].mean() * len(odd) / self._cells.size

    @cached_property
    def decimal(self) -> Decimal | None:
        """The decimal mark that the column's own numbers show, if any does."""
        if self.column.stored not in ("unknown", "quoted") or self._word_fraction > 0.5:
            return None
        digits = self._cells.all_digits()
        if digits.all():
            return None
        fractions = np.flatnonzero(~digits)[:_MOST_TEXTS_TRIED]
        return decimal_shown_by([*self._odd_texts, *self._cells.take(fractions).texts()])

    @cached_property
    def whole(self) -> bool:
        """Whether there are numbers, and all are whole."""
        return bool(len(self.values) and (self.values == np.floor(self.values)).all())

    @property
    def binary(self) -> bool:
        """Whether the values are those of two classes, such as 0 and 1, or yes and no."""
        if not self.numeric:
            return bool(self._words) and all(word.lower() in LABEL_WORDS for word in self._words)
        # A stray value among many must not hide the labels, or it could not be reported with its line.
        strays = len(self.values) // 50
        return any(np.count_nonzero(~np.isin(self.values, pair)) <= strays for pair in LABEL_PAIRS)

    @property
    def classes(self) -> set[float | str]:
        """The first few different values."""
        if self.numeric:
            return set(np.unique(self.values)[:9].tolist())
        return set(map(str.lower, self._words))

    @property
    def like_outcomes(self) -> bool:
        """Whether the values may be what a regression predicts: fractions, or a few stars."""
        return self.numeric and (not self.whole or (self.classes <= set(range(6)) and len(self.classes) > 3))

    @property
    def like_free_text(self) -> bool:
        """Whether the values are sentences that seldom repeat."""
        return self.kind == Kind.TEXT and is_free_text(self._cells.texts()[:_PROBE_CELLS])

    @property
    def like_ratings(self) -> bool:
        """Whether nearly all values are halves or wholes from 0 to 10."""
        return self.numeric and bool(np.isin(self.values, np.arange(21) / 2).mean() > 0.9)

    @property
    def like_unix_times(self) -> bool:
        """Whether the median is a time from about 1980 to 2100, in any usual unit."""
        return self.numeric and any(3e8 <= self._median / unit < 4e9 for unit in (1, 1e3, 1e6, 1e9))

    @cached_property
    def _median(self) -> float:
        ordered = np.sort(self.values)  # Several times faster than `np.median`, where values repeat.
        return float(ordered[len(ordered) // 2] / 2 + ordered[(len(ordered) - 1) // 2] / 2)

    @cached_property
    def numeric(self) -> bool:
        """Whether the column holds numbers. A few words among many numbers are faults to report later."""
        if not len(self.values) or self._word_fraction > 0.2:
            return False
        if not self._words:
            return True
        are_hashes = all(map(_HEXADECIMAL.fullmatch, self._words))
        return not are_hashes and len(np.unique(self.values)) >= 2 * len(self._words)

    @cached_property
    def mixed_codes(self) -> bool:
        """Whether the column holds codes that mostly look like numbers, as 71053 beside 85123A or POST does.

        In a column of amounts, a word such as `unknown` is a fault however common it is.
        """
        if not self.numeric or names_amount(self.column.name) or any(map(_WITH_UNIT.fullmatch, self._words)):
            return False
        word_cells = round(self._word_fraction * self._cells.size)
        if word_cells < _COMMON_CELLS or self._word_fraction < _COMMON_FRACTION:
            return False
        if names_id(self.column.name) or 2 * sum(map(bool, map(_CODE.fullmatch, self._words))) > len(
            self._words
        ):
            return True
        return self.whole and (self.binary or self._kind_of_whole() != Kind.NUMBER)

    @cached_property
    def kind(self) -> Kind:
        """What the column holds, by its declared type, its name and its values."""
        if not len(self.values) and not self._words:
            return Kind.EMPTY
        if self.column.stored == "time":
            return Kind.DATE
        if 2 * sum(map(is_date, self._words)) > len(self._words):
            return Kind.NUMBER if self.numeric else Kind.DATE
        if self._numbers_the_rows():
            return Kind.ROW_ID
        if not self.numeric or self.mixed_codes:
            return Kind.TEXT
        return self._kind_of_whole() if self.whole else Kind.NUMBER

    def refuse_units(self) -> None:
        """Refuses amounts such as `12.5 kg`, which would otherwise become one category each."""
        if len(self._words) > _FEW_WORDS and all(map(_WITH_UNIT.fullmatch, self._words)):
            cell = self._places[np.isnan(self._numbers).argmax()]
            raise self.column.fault(
                cell,
                "is a number with a unit; remove the unit, or name the column in --categorical or --ignore",
            )

    def refuse_thousands_points(self) -> None:
        """Refuses numbers like 1.250 among 7, 950 and 12, where the point may well part thousands."""
        is_fraction = ~np.isnan(self._numbers) & (self._numbers != np.floor(self._numbers))
        fractions = np.flatnonzero(is_fraction)[:_MOST_TEXTS_TRIED]
        if not len(fractions):
            return
        unmarked = self._numbers[self._cells.all_digits()]
        if not len(unmarked) or unmarked.max() >= 1000:
            return
        texts = self._cells.take(fractions).texts()
        if all(map(_THOUSANDS_OR_FRACTION.fullmatch, texts)):
            raise self.column.fault(self._places[fractions[0]], ambiguity(readings(texts[0])))

    @property
    def all_distinct(self) -> bool:
        """Whether no value of the sample comes twice."""
        return len(np.unique(self._cells.hashes())) == self._cells.size

    def _numbers_the_rows(self) -> bool:
        """Whether each row has its own id here, or this is the nameless index that pandas writes."""
        if self._cells.size < 3:
            return False
        if names_row(self.column.name):
            return self.all_distinct
        unnamed = self.column.name == "column1" and self.whole and len(self.values) == self._cells.size
        return unnamed and self.values[0] <= 1 and bool((np.diff(self.values) == 1).all())

    @cached_property
    def padded(self) -> bool:
        """Whether a number has leading zeros, as postal codes do."""
        data, starts, stops = self._cells
        has_leading_zero = (data[starts] == ord("0")) & (stops - starts > 1)
        return bool((has_leading_zero & self._cells.all_digits()).any())

    def _kind_of_whole(self) -> Kind:
        name, stored = self.column.name, self.column.stored
        if stored in ("text", "bytes") or names_id(name):
            return Kind.ID
        if names_amount(name) or stored == "fractional":
            return Kind.WHOLE if stored == "quoted" else Kind.NUMBER
        if stored == "quoted" or self.padded:
            return Kind.ID
        distinct = np.unique(self.values)
        if distinct[0] >= 2**24 and not self.like_unix_times:
            # No amount that large comes twice, and none has more digits than a float keeps.
            return Kind.ID if len(distinct) < 0.9 * len(self.values) or distinct[-1] > 2**53 else Kind.NUMBER
        is_amount = distinct[0] < -1 or self.like_unix_times or self.binary or self._like_counts()
        return Kind.NUMBER if is_amount else Kind.WHOLE

    def _like_counts(self) -> bool:
        """Counts crowd near zero and thin out smoothly. Ids fill their range, or have favourites in it."""
        distinct, counts = np.unique(self.values, return_counts=True)
        thin_tail = distinct[-1] > max(1.5 * len(distinct), 10 * self._median)
        count_of_one_less = np.append(0, np.where(np.diff(distinct) == 1, counts[:-1], 0))
        favourites = (distinct > 3) & (counts > 3 * count_of_one_less + 10)
        return bool(distinct[0] <= 0 and thin_tail and counts[favourites].sum() < 0.1 * len(self.values))
