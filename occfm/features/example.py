"""One row of a batch as a solver sees it: in key order, without repeats or zeros, looked up and scaled.

A solver's kernel runs each operation like this:

    size = gather(index, rows, operations.row[operation], example, prescaled)
    if learning and not has_room(index, example, size):
        return operation            # The caller runs `table.make_room(example.rows_in_use())` and comes back.
    ...                             # Score, skipping rows that are UNSEEN.
    if operations.capture[operation]:
        capture(captured, example, size)
    if learning:
        admit(index, example, size)
        ...                         # Learn. Every feature has a row now.
"""

import math
from typing import NamedTuple

import numpy as np

from occfm.features.keys import CATEGORY, FIRST_GIVEN
from occfm.features.rows import Rows
from occfm.features.scaling import LARGEST, observe_value, scaled_value
from occfm.features.table import CLOCK, COUNT, LIMIT, ROOM, UNSEEN, Index, insert, row_of
from occfm.features.tags import UNKNOWN
from occfm.kernels.arrays import Floats, Floats32, Ints, Keys, Tags, unsigned
from occfm.kernels.jit import kernel

FIRST_CATEGORY = np.uint64(CATEGORY << 62)
"""Keys below this have numeric values, which are scaled."""

_WIDEST_RANK_SORT = 96
_LARGEST_EXACT_FLOAT32 = 1 << 24


class Example(NamedTuple):
    """Scratch space for one example. The first `size[0]` items of each other array are in use."""

    keys: Keys
    rows: Ints
    """Each feature's row of the table, or `UNSEEN`."""
    values: Floats
    """After scaling, and rounded to float32, so that a captured example scores as the original did."""
    raw: Floats
    """Before scaling."""
    tags: Tags
    """Each feature's field. See `tags.py`."""
    size: Ints

    def rows_in_use(self) -> Ints:
        """A view of the table's rows for the example that was last gathered."""
        return self.rows[: self.size[0]]


class Captured(NamedTuple):
    """Room for copies of examples as the model saw them. `taken[0]` of the rows are filled."""

    rows: Rows
    taken: Ints

    def filled(self) -> Rows:
        """A view of the examples captured so far."""
        return self.rows.slice(0, self.taken[0]).trimmed()


def example_for(rows: Rows, spare: int = 0) -> Example:
    """Scratch space that fits any of these rows, with `spare` more features."""
    width = spare + int((rows.bounds[1:] - rows.bounds[:-1]).max(initial=0))
    return Example(
        keys=np.empty(width, np.uint64),
        rows=np.empty(width, np.int64),
        values=np.empty(width),
        raw=np.empty(width),
        tags=np.empty(width, np.uint32),
        size=np.zeros(1, np.int64),
    )


def captured_for(rows: Rows, chosen: Ints, spare: int = 0) -> Captured:
    """Room to capture the rows with the `chosen` indices, each with `spare` more features."""
    total = int((rows.bounds[chosen + 1] - rows.bounds[chosen] + spare).sum())
    room = Rows.unfilled(np.zeros(len(chosen) + 1, np.int64), total)
    return Captured(room, np.zeros(1, np.int64))


def scaled_rows(index: Index, rows: Rows) -> Rows:
    """The rows as a model with this table would see them now."""
    captured = captured_for(rows, np.arange(rows.size))
    _capture_all(index, rows, example_for(rows), captured)
    return captured.filled()


def key_order(rows: Rows) -> Ints | None:
    """The indices into `rows.keys` that put each row in key order. None if they are in it already."""
    entries = rows.bounds[-1] - rows.bounds[0]
    if _are_all_rising(rows):
        return None
    scratch = example_for(rows)
    numbering = np.arange(1, len(scratch.keys) + 1, dtype=np.float32)
    order = np.empty(entries, np.int64)
    _order_all(rows, numbering, scratch, order)
    return order


@kernel(inline=True)
def gather(index: Index, rows: Rows, row: int, example: Example, prescaled: bool) -> int:
    """Fill `example` from one row, changing nothing else, and return its size.

    An example with more features than the table can hold is cut short.
    """
    start, stop = rows.bounds[unsigned(row)], rows.bounds[unsigned(row + 1)]
    _sort(rows.keys[start:stop], rows.values[start:stop], rows.tags[start:stop], example)
    size = 0
    for at in range(stop - start):
        key, raw = example.keys[at], example.raw[at]
        if raw == 0.0 or size == index.counters[LIMIT]:
            continue
        table_row = row_of(index, key)
        if prescaled:
            value = raw
        elif key >= FIRST_CATEGORY:
            value = max(-LARGEST, min(raw, LARGEST))
        elif table_row == UNSEEN:
            value = math.copysign(1.0, raw)
        else:
            value = scaled_value(index.scales[unsigned(table_row)], raw)
        kept = unsigned(size)
        example.keys[kept] = key
        example.rows[kept] = table_row
        example.raw[kept] = raw
        example.tags[kept] = example.tags[at]
        example.values[kept] = np.float32(value)
        size += 1
    example.size[0] = size
    return size


@kernel(inline=True)
def count_bins(example: Example) -> int:
    """The count of the example's features that are bins. They have the lowest keys, so they come first."""
    count = 0
    while count < example.size[0] and example.keys[count] < FIRST_GIVEN:
        count += 1
    return count


@kernel(inline=True)
def has_room(index: Index, example: Example, size: int) -> bool:
    """Whether the example's new features fit in the table as it is."""
    new_features = 0
    for at in range(size):
        new_features += example.rows[at] == UNSEEN
    return new_features == 0 or bool(index.counters[COUNT] + new_features <= index.counters[ROOM])


@kernel(inline=True)
def admit(index: Index, example: Example, size: int) -> None:
    """Give the example's new features rows, mark all as used, and update their scales."""
    index.counters[CLOCK] += 1
    clock = index.counters[CLOCK]
    for at in range(size):
        if example.rows[at] == UNSEEN:
            example.rows[at] = insert(index, example.keys[at])
        row = unsigned(example.rows[at])
        if example.keys[at] < FIRST_CATEGORY:
            absences = clock - index.used[row] - 1
            observe_value(index.scales[row], example.raw[at], absences)
        index.used[row] = clock


@kernel
def capture(captured: Captured, example: Example, size: int) -> None:
    """Append the example's keys, scaled values and tags to the captured rows."""
    start = captured.rows.bounds[captured.taken[0]]
    for at in range(size):
        captured.rows.keys[unsigned(start + at)] = example.keys[at]
        captured.rows.values[unsigned(start + at)] = example.values[at]
        captured.rows.tags[unsigned(start + at)] = example.tags[at]
    captured.taken[0] += 1
    captured.rows.bounds[captured.taken[0]] = start + size


@kernel
def capture_one_more(captured: Captured, key: np.uint64, value: float) -> None:
    """Append a feature of no field to the example that was just captured, unless its value is zero."""
    if value != 0.0:
        at = captured.rows.bounds[captured.taken[0]]
        captured.rows.keys[at], captured.rows.values[at], captured.rows.tags[at] = key, value, UNKNOWN
        captured.rows.bounds[captured.taken[0]] = at + 1


@kernel
def _capture_all(index: Index, rows: Rows, example: Example, captured: Captured) -> None:
    for row in range(len(rows.bounds) - 1):
        size = gather(index, rows, row, example, False)
        capture(captured, example, size)


@kernel
def _are_all_rising(rows: Rows) -> bool:
    for row in range(len(rows.bounds) - 1):
        if not _is_rising(rows.keys[rows.bounds[row] : rows.bounds[row + 1]]):
            return False
    return True


@kernel
def _is_rising(keys: Keys) -> bool:
    rising = True
    for at in range(1, len(keys)):
        rising &= keys[unsigned(at - 1)] < keys[unsigned(at)]
    return rising


@kernel
def _order_all(rows: Rows, numbering: Floats32, scratch: Example, order: Ints) -> None:
    """Sort each row with the numbers 1, 2, 3… as its values, which then say where each key came from."""
    for row in range(len(rows.bounds) - 1):
        start, stop = rows.bounds[row], rows.bounds[row + 1]
        size = stop - start
        _sort(rows.keys[start:stop], numbering, rows.tags[start:stop], scratch)
        # A row with a repeat stays as it is, and so does one too wide for float32 to number.
        stays = size > _LARGEST_EXACT_FLOAT32
        for at in range(size):
            stays |= scratch.raw[at] == 0.0
        of_row = order[start - rows.bounds[0] :]
        for at in range(size):
            of_row[at] = start + (at if stays else np.int32(scratch.raw[at]) - 1)


@kernel(inline=True)
def _sort(keys: Keys, values: Floats32, tags: Tags, example: Example) -> None:
    """Fill the example's keys, raw values and tags in key order, so that the order given changes no bit.

    Repeats add up and leave zeros behind.
    """
    sorted_keys, sums, sorted_tags = example.keys, example.raw, example.tags
    size = len(keys)
    for at in range(size):
        sorted_keys[at] = keys[at]
        sums[at] = values[at]
        sorted_tags[at] = tags[at]
    if _is_rising(keys):
        return
    if size > _WIDEST_RANK_SORT:
        _shell_sort(sorted_keys, sums, sorted_tags, size)
        return
    for at in range(size):
        sums[at] = 0.0
    # A key's rank is the count of smaller ones. That is quadratic, but vectorised and free of branches.
    for at in range(size):
        key = keys[at]
        rank = 0
        for other in range(size):
            rank += keys[other] < key
        sorted_keys[unsigned(rank)] = key
        sums[unsigned(rank)] += values[at]
        sorted_tags[unsigned(rank)] = tags[at]


@kernel
def _shell_sort(keys: Keys, values: Floats, tags: Tags, size: int) -> None:
    """Sort in place. The values of a repeated key end up summed at its last copy."""
    gap = size
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for at in range(gap, size):
            key, value, tag = keys[unsigned(at)], values[unsigned(at)], tags[unsigned(at)]
            hole = at
            while hole >= gap and keys[unsigned(hole - gap)] > key:
                keys[unsigned(hole)] = keys[unsigned(hole - gap)]
                values[unsigned(hole)] = values[unsigned(hole - gap)]
                tags[unsigned(hole)] = tags[unsigned(hole - gap)]
                hole -= gap
            keys[unsigned(hole)] = key
            values[unsigned(hole)] = value
            tags[unsigned(hole)] = tag
    for at in range(1, size):
        if keys[at] == keys[at - 1]:
            values[at] += values[at - 1]
            values[at - 1] = 0.0
