"""Labels in any common spelling, and the task that they imply."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from occfm.features.values import is_missing
from occfm.kernels.arrays import Bools, Floats
from occfm.solvers.learner import Task
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.inference.numbers import Decimal, plain_numbers, read_numbers
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.row_groups import Column

LABEL_WORDS = {
    **dict.fromkeys(("true", "yes", "t", "y", "wahr", "vrai"), "1"),
    **dict.fromkeys(("false", "no", "f", "n", "falsch", "faux"), "0"),
}
LABEL_PAIRS = ((0.0, 1.0), (-1.0, 1.0), (1.0, 2.0))
"""The usual numbers for two classes, the negative one first."""
ANY_OF = "\0"
"""Joins the several positive classes that a mapping may name. No flag can hold it."""
_MANY_LABELS = 10
_MIXED_CHANGES = 20
"""So many rises and falls show that the labels are not sorted."""
_ADVICE = "; for two classes of other names, give the positive one with --positive"
_NOT_TWO_CLASSES = "use --task regression, or name the positive class with --positive"


@dataclass(frozen=True)
class LabelCoding:
    """How a file spells its labels, and the task that they are for."""

    task: Task
    decimal: Decimal | None
    pair: tuple[float, float] | None = None
    """The negative and the positive label. None for regression, and for fractions between 0 and 1."""
    positive: str | None = None
    """The one text that is positive, if the user named it."""

    def describe(self) -> str:
        """The task and, unless they are 0 and 1, the classes, in words."""
        if self.positive is not None:
            return f"{self.task}, {' or '.join(map(quoted, self.positive.split(ANY_OF)))} is positive"
        if self.pair and self.pair != LABEL_PAIRS[0]:
            return f"{self.task}, {self.pair[0]:g} is negative and {self.pair[1]:g} positive"
        return self.task

    def read(self, column: Column) -> Floats:
        """Each cell's label: from 0 to 1 for classification, and NaN where there is none."""
        if self.positive is not None:
            return matches(column, self.positive)
        values = _values(column, self.decimal)
        if self.task == "regression":
            return values
        if self.pair is None:
            wrong = (values < 0) | (values > 1)
            cause = "is not between 0 and 1"
        else:
            negative, positive = self.pair
            wrong = _outside(self.pair, values)
            cause = f"is a third label, after {negative:g} and {positive:g}"
            values = (values - negative) / (positive - negative)
        if wrong.any():
            raise column.fault(int(wrong.argmax()), f"{cause}; {_NOT_TWO_CLASSES}")
        return values


def find_coding(columns: Iterable[Column], options: DataOptions, decimal: Decimal | None) -> LabelCoding:
    """The coding of the labels, given their column in each row group."""
    if options.positive is not None:
        return _coding_with_positive(columns, options.positive, options.task, decimal)
    counts, first_cells = _first_labels(columns, decimal)
    if not counts:
        raise BadDataError("no row has a label; name the label's column with --label")
    seen = sorted(counts)
    if options.task == "regression":
        return LabelCoding("regression", decimal)
    if options.task == "classification" and seen[0] >= 0 and seen[-1] <= 1:
        return LabelCoding("classification", decimal)
    for pair in LABEL_PAIRS:
        if counts.keys() <= set(pair):
            return LabelCoding("classification", decimal, pair)

    usual = _nearly_a_pair(counts)
    if usual and options.task:
        return LabelCoding("classification", decimal, usual)
    if not usual and not options.task:
        return LabelCoding("regression", decimal)
    column, cell = next(place for label, place in first_cells.items() if label not in (usual or (0, 1)))
    if usual:
        cause = f"stands among labels {usual[0]:g} and {usual[1]:g}; mend it, or use --task regression"
        raise column.fault(cell, cause)
    raise BadDataError(
        f"column {quoted(column.name)} holds {listed([f'{value:g}' for value in seen[:1000]], 5)}, but "
        f"classification needs 0/1, -1/1, 1/2, true/false or yes/no; {_NOT_TWO_CLASSES}",
        column.lines[cell],
    )


def _first_labels(
    columns: Iterable[Column], decimal: Decimal | None
) -> tuple[Counter[float], dict[float, tuple[Column, int]]]:
    """How often each label occurs at the start of the file, and the first cell of the first few labels.

    It reads on until the labels are mixed or many, since ratings that are sorted begin like two classes.
    """
    counts: Counter[float] = Counter()
    first_cells: dict[float, tuple[Column, int]] = {}
    rises = falls = 0
    for column in columns:
        values = _values(column, decimal)
        cells = np.flatnonzero(~np.isnan(values))
        labels, firsts, sizes = np.unique(values[cells], return_index=True, return_counts=True)
        counts.update(dict(zip(labels.tolist(), sizes.tolist(), strict=True)))
        for cell in np.sort(cells[firsts])[:_MANY_LABELS].tolist():
            first_cells.setdefault(float(values[cell]), (column, cell))
        steps = np.diff(values[cells])
        rises += int(np.count_nonzero(steps > 0))
        falls += int(np.count_nonzero(steps < 0))
        if len(counts) >= _MANY_LABELS or min(rises, falls) >= _MIXED_CHANGES:
            break
    return counts, first_cells


def _coding_with_positive(
    columns: Iterable[Column], positive: str, task: Task | None, decimal: Decimal | None
) -> LabelCoding:
    if task == "regression":
        raise BadDataError("--positive names a class, so it does not go with --task regression")
    if not any((matches(column, positive) == 1).any() for column in columns):
        raise BadDataError(f"no label is {quoted(positive.replace(ANY_OF, ' or '))}, which --positive names")
    return LabelCoding("classification", decimal, positive=positive)


def _outside(pair: tuple[float, float], values: Floats) -> Bools:
    """For each value, whether it is a label other than these two."""
    outside: Bools = ~np.isnan(values) & (values != pair[0]) & (values != pair[1])
    return outside


def _nearly_a_pair(counts: Counter[float]) -> tuple[float, float] | None:
    """The pair that nearly all labels are. One typing error must not make the task regression unnoticed."""
    total = counts.total()
    for negative, positive in LABEL_PAIRS:
        strays = total - counts[negative] - counts[positive]
        if total >= 20 and strays <= max(1, 0.01 * total) and counts[negative] and counts[positive]:
            return negative, positive
    # -1, 0 and 1 together are most often two files of different spellings, joined.
    return LABEL_PAIRS[0] if counts.keys() == {-1, 0, 1} else None


def _values(column: Column, decimal: Decimal | None) -> Floats:
    """The labels as numbers, with 1 and 0 for words such as yes and no."""
    if column.numbers is not None:
        return read_numbers(column, decimal)
    cells = column.cells
    numbers = plain_numbers(cells, decimal)
    odd = np.flatnonzero(np.isnan(numbers) & cells.filled())
    if not len(odd):
        return read_numbers(Column(column.name, lambda: cells, column.lines, numbers=numbers), decimal)
    as_digits = cells.rewritten(odd, lambda text, _: LABEL_WORDS.get(text.strip().lower(), text))
    advice = _ADVICE if np.isnan(numbers).all() else ""
    return read_numbers(Column(column.name, lambda: as_digits, column.lines), decimal, advice)


def matches(column: Column, positive: str) -> Floats:
    """1 where a cell is the positive class, as a number or in any letter case. Else 0, or NaN if absent."""

    def comparable(text: str) -> str | float:
        try:
            return float(text)
        except ValueError:
            return text.strip().casefold()

    wanted = set(map(comparable, positive.split(ANY_OF)))

    def label_of(text: str, _: int) -> float:
        if comparable(text) in wanted:
            return 1.0
        return math.nan if is_missing(text) else 0.0

    return column.cells.converted(np.arange(column.cells.size), label_of)
