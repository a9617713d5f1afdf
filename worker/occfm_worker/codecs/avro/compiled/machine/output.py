"""The buffers into which the machine writes a row for each record, and how they become `Events`."""

from typing import NamedTuple

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Bytes, Floats, Floats32, Ints, Keys, Tags, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.instructions import (
    INCUMBENT,
    LABEL,
    NUMBER_COLUMNS,
    PROPENSITY,
    WEIGHT,
    Code,
)
from occfm_worker.codecs.avro.compiled.machine.state import (
    TOO_MANY_FEATURES,
    Limits,
    Registers,
    Workspace,
    defer_unless,
    halt,
)
from occfm_worker.codecs.avro.compiled.machine.times import NO_TIME
from occfm_worker.codecs.ids import ID_ESCAPE, ID_SEPARATOR
from occfm_worker.engine.records import Blobs, Events

ENOUGH_ROOM, _SHORT_OF_ROWS, _SHORT_OF_FEATURES, _SHORT_OF_IDS, _SHORT_OF_COPIES, _SHORT_OF_GROUPS = range(6)
_BUFFERS_TO_GROW = {
    _SHORT_OF_ROWS: ("id_bounds", "time_ms", "feature_bounds", "numbers", "copied_bounds", "group_bounds"),
    _SHORT_OF_FEATURES: ("keys", "values", "tags"),
    _SHORT_OF_IDS: ("ids",),
    _SHORT_OF_COPIES: ("copied",),
    _SHORT_OF_GROUPS: ("groups",),
}
_FIRST_ROWS = 256
_EMPTY_SLOT = -1


class OutputBuffers(NamedTuple):
    """The columns of `Events`, with spare room. Row i has `ids[id_bounds[i]:id_bounds[i + 1]]`, and so on.

    How much a batch fills is known only afterwards, so the buffers are kept, and each result is copied out.
    """

    id_bounds: Ints
    ids: Bytes
    time_ms: Ints
    feature_bounds: Ints
    keys: Keys
    values: Floats32
    tags: Tags
    numbers: Floats
    """Shape (rows, `NUMBER_COLUMNS`): the weight, the label, the incumbent and the propensity."""
    copied_bounds: Ints
    copied: Bytes
    group_bounds: Ints
    groups: Bytes

    @classmethod
    def small(cls, limits: Limits) -> "OutputBuffers":
        """Buffers with room for at least one row of the largest size."""
        return cls(
            id_bounds=np.zeros(_FIRST_ROWS + 1, np.int64),
            ids=np.empty(4 * limits.id_bytes, np.uint8),
            time_ms=np.empty(_FIRST_ROWS, np.int64),
            feature_bounds=np.zeros(_FIRST_ROWS + 1, np.int64),
            keys=np.empty(2 * limits.features, np.uint64),
            values=np.empty(2 * limits.features, np.float32),
            tags=np.empty(2 * limits.features, np.uint32),
            numbers=np.empty((_FIRST_ROWS, NUMBER_COLUMNS)),
            copied_bounds=np.zeros(_FIRST_ROWS + 1, np.int64),
            copied=np.empty(2 * limits.copied_bytes, np.uint8),
            group_bounds=np.zeros(_FIRST_ROWS + 1, np.int64),
            groups=np.empty(4 * limits.group_bytes, np.uint8),
        )

    def grown(self, short_of: int) -> "OutputBuffers":
        """With twice the room in the buffers that `shortage` named. Their content is not kept."""
        larger = {}
        for name in _BUFFERS_TO_GROW[short_of]:
            buffer = getattr(self, name)
            larger[name] = np.zeros((2 * len(buffer), *buffer.shape[1:]), buffer.dtype)
        return self._replace(**larger)

    def events(self, rows: int, *, with_propensity: bool) -> Events:
        """A copy of the first rows."""
        bounds = self.feature_bounds[: rows + 1].copy()
        features = bounds[rows]
        numbers = self.numbers[:rows].T.copy()
        return Events(
            ids=_first_blobs(self.id_bounds, self.ids, rows),
            time_ms=self.time_ms[:rows].copy(),
            features=Rows(
                bounds,
                self.keys[:features].copy(),
                self.values[:features].copy(),
                self.tags[:features].copy(),
            ),
            weight=numbers[WEIGHT],
            label=numbers[LABEL],
            incumbent=numbers[INCUMBENT],
            copied=_first_blobs(self.copied_bounds, self.copied, rows) if len(self.copied) else None,
            propensity=numbers[PROPENSITY] if with_propensity else None,
            group=_first_blobs(self.group_bounds, self.groups, rows) if len(self.groups) else None,
        )


def _first_blobs(bounds: Ints, data: Bytes, count: int) -> Blobs:
    return Blobs(bounds[: count + 1].copy(), data[: bounds[count]].copy())


@kernel(inline=True)
def shortage(out: OutputBuffers, row: int, limits: Limits) -> int:
    """Which buffers might be too small for this row, or `ENOUGH_ROOM`. No later write checks for room."""
    if row >= len(out.time_ms):
        return _SHORT_OF_ROWS
    if out.feature_bounds[unsigned(row)] + limits.features > len(out.keys):
        return _SHORT_OF_FEATURES
    # Escapes can double an id before it is found to be too long.
    if out.id_bounds[unsigned(row)] + 2 * limits.id_bytes + 2 > len(out.ids):
        return _SHORT_OF_IDS
    if out.copied_bounds[unsigned(row)] + limits.copied_bytes > len(out.copied):
        return _SHORT_OF_COPIES
    if out.group_bounds[unsigned(row)] + limits.group_bytes > len(out.groups):
        return _SHORT_OF_GROUPS
    return ENOUGH_ROOM


@kernel(inline=True)
def begin_message(out: OutputBuffers, registers: Registers, slots: Ints, limits: Limits) -> None:
    """Begins the message's first row, with no features and the default in every other column."""
    registers.row = registers.first_row
    row = unsigned(registers.row)
    out.time_ms[row] = NO_TIME
    out.numbers[row, WEIGHT] = 1.0
    out.numbers[row, LABEL] = np.nan
    out.numbers[row, INCUMBENT] = np.nan
    out.numbers[row, PROPENSITY] = np.nan
    for slot in range(len(slots)):
        slots[slot, 0] = slots[slot, 1] = _EMPTY_SLOT
    registers.next_feature = out.feature_bounds[row]
    registers.feature_limit = registers.next_feature + limits.features


@kernel(inline=True)
def add_feature(
    out: OutputBuffers, registers: Registers, key: np.uint64, value: float, field: np.uint64
) -> None:
    """Appends a feature to the current row. The low bits of `field`, the hash of its name, are its tag."""
    if registers.next_feature == registers.feature_limit:
        halt(registers, TOO_MANY_FEATURES)
        return
    at = unsigned(registers.next_feature)
    out.keys[at] = key
    out.values[at] = value
    out.tags[at] = field
    registers.next_feature += 1


@kernel(inline=True)
def share_row(out: OutputBuffers, registers: Registers, workspace: Workspace) -> None:
    """Saves the first row for `begin_item`. Its features stay in place, since the first item keeps them."""
    row = unsigned(registers.row)
    registers.shared_time_ms = out.time_ms[row]
    registers.shared_features = registers.next_feature - out.feature_bounds[row]
    for column in range(len(workspace.shared_numbers)):
        workspace.shared_numbers[column] = out.numbers[row, column]
    _copy_slots(workspace.slots, workspace.shared_slots)


@kernel(inline=True)
def begin_item(out: OutputBuffers, registers: Registers, workspace: Workspace, limits: Limits) -> None:
    """Begins the current row as a copy of what `share_row` saved."""
    row = unsigned(registers.row)
    out.time_ms[row] = registers.shared_time_ms
    for column in range(len(workspace.shared_numbers)):
        out.numbers[row, column] = workspace.shared_numbers[column]
    _copy_slots(workspace.shared_slots, workspace.slots)

    shared_start = out.feature_bounds[unsigned(registers.first_row)]
    row_start = out.feature_bounds[row]
    for offset in range(registers.shared_features):
        source = unsigned(shared_start + offset)
        target = unsigned(row_start + offset)
        out.keys[target] = out.keys[source]
        out.values[target] = out.values[source]
        out.tags[target] = out.tags[source]
    registers.next_feature = row_start + registers.shared_features
    registers.feature_limit = row_start + limits.features


@kernel(inline=True)
def _copy_slots(source: Ints, target: Ints) -> None:
    for slot in range(len(source)):
        target[slot, 0] = source[slot, 0]
        target[slot, 1] = source[slot, 1]


@kernel(inline=True)
def finish_row(
    out: OutputBuffers,
    registers: Registers,
    data: Bytes,
    slots: Ints,
    id_parts: int,
    copy_names: Code,
    limits: Limits,
) -> None:
    """Writes the id, the group and the copies from the slots, and moves on to the next row.

    `copy_names` is a table of spans, with one line for each slot after those of the id and the group.
    """
    row = unsigned(registers.row)
    next_row = unsigned(registers.row + 1)
    out.feature_bounds[next_row] = registers.next_feature

    id_start = out.id_bounds[row]
    id_stop = _write_id(out.ids, id_start, data, slots[:id_parts], limits.id_bytes)
    out.id_bounds[next_row] = id_stop
    defer_unless(registers, id_stop > id_start)

    first_copy = id_parts
    if limits.group_bytes:
        first_copy += 1
        start, stop = slots[unsigned(id_parts), 0], slots[unsigned(id_parts), 1]
        fits = stop - start <= limits.group_bytes
        defer_unless(registers, fits)
        stop = stop if fits else start
        out.group_bounds[next_row] = wire.copy_bytes(data, start, stop, out.groups, out.group_bounds[row])

    if limits.copied_bytes:
        copies_start = out.copied_bounds[row]
        copies_stop = _write_copies(
            out.copied, copies_start, data, slots[first_copy:], copy_names, limits.copied_bytes
        )
        out.copied_bounds[next_row] = copies_stop
        defer_unless(registers, copies_stop > copies_start)
    registers.row += 1


@kernel(inline=True)
def _write_id(ids: Bytes, id_start: int, data: Bytes, parts: Ints, most_bytes: int) -> int:
    """Returns where the id stops. That is where it starts if a part is empty, or the whole is too long."""
    position = id_start
    for part in range(len(parts)):
        start, stop = parts[part, 0], parts[part, 1]
        if start == stop or (position - id_start) + (stop - start) > most_bytes:
            return id_start
        if len(parts) == 1:
            return wire.copy_bytes(data, start, stop, ids, position)
        if part > 0:
            ids[unsigned(position)] = ID_SEPARATOR
            position += 1
        position = _copy_escaped(data, start, stop, ids, position)
    return position if position - id_start <= most_bytes else id_start


@kernel
def _copy_escaped(data: Bytes, start: int, stop: int, ids: Bytes, position: int) -> int:
    for source in range(start, stop):
        byte = data[unsigned(source)]
        if byte == ID_SEPARATOR or byte == ID_ESCAPE:  # noqa: SIM109, since numba would loop over a tuple.
            ids[unsigned(position)] = ID_ESCAPE
            position += 1
        ids[unsigned(position)] = byte
        position += 1
    return position


@kernel
def _write_copies(
    copied: Bytes, position: int, data: Bytes, slots: Ints, names: Code, most_bytes: int
) -> int:
    """Writes an Avro map of the slots that hold text, unless it may not fit. Returns where it stops."""
    entries = 0
    largest_size = 2 * wire.LONGEST_LONG
    for slot in range(len(names)):
        if slots[slot, 0] != _EMPTY_SLOT:
            entries += 1
        name_size = names[slot].b - names[slot].a
        text_size = slots[slot, 1] - slots[slot, 0]
        largest_size += name_size + text_size + 2 * wire.LONGEST_LONG
    if largest_size > most_bytes:
        return position

    if entries:
        position = wire.write_long(copied, position, entries)
    for slot in range(len(names)):
        if slots[slot, 0] != _EMPTY_SLOT:
            position = wire.write_bytes(data, names[slot].a, names[slot].b, copied, position)
            position = wire.write_bytes(data, slots[slot, 0], slots[slot, 1], copied, position)
    return wire.write_long(copied, position, 0)
