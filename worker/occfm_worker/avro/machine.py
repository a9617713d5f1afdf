"""The kernel that runs plans over a batch of messages.

It has the last word on structure: whatever it passes, fastavro can read in bounded time and memory. About
values it only ever says yes. A value that it doubts, or has no instruction for, defers the record to Python.
"""

from typing import NamedTuple

import numpy as np

from occfm.features.keys import MAX_INDEX, hash_bytes, tagged
from occfm.features.rows import LARGEST
from occfm.kernels.arrays import Bytes, Floats, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm_worker.avro import program as op
from occfm_worker.avro import wire
from occfm_worker.avro.iso_time import read_iso_time
from occfm_worker.avro.names import Names, hash_name, is_new_key, new_names
from occfm_worker.avro.program import Tables
from occfm_worker.avro.record import EARLIEST_MS, LATEST_MS
from occfm_worker.engine.records import Tags

ACCEPTED, DEFERRED, UNKNOWN_FRAME = 0, 1, 2
# The faults carry on from those of `wire`.
BAD_BRANCH, BAD_SYMBOL, BAD_BOOLEAN, BAD_COUNT, TRAILING, TOO_DEEP, TOO_MANY, TOO_LARGE = range(-5, -13, -1)
NO_ROOM_FOR_FEATURES, NO_ROOM_FOR_IDS = -1, -2

_MILLISECOND_NS = 10**6
_EMPTY_ITEMS = 4096
# What the stack has for each level. For a record, the first two are where to return and how far.
_LEFT, _PLACE, _OPENED = range(3)


class Batch(NamedTuple):
    data: Bytes
    """The program's constants, then the keys if any plan needs them, then the payloads."""
    lengths: Ints
    """Of each of those parts."""
    timestamps: Ints
    """Empty unless a plan needs them."""
    latest_ms: int


class Limits(NamedTuple):
    message_bytes: int
    features: int
    id_bytes: int


class Registers(NamedTuple):
    stack: Ints
    queues: Keys
    """Shape (parallel arrays, most features): the names that wait for their values."""
    queued: Ints
    """Shape (parallel arrays, 2): how many have been pushed, and popped."""
    names: Names


class Columns(NamedTuple):
    """`status` has a place for each message. The rest are filled from the start, by accepted records."""

    status: Ints
    id_bounds: Ints
    ids: Bytes
    time_ms: Ints
    feature_bounds: Ints
    keys: Keys
    values: Floats32
    tags: Tags
    numbers: Floats
    """Shape (3, messages): weight, label and incumbent."""


def new_scratch(max_depth: int, max_features: int, parallel_arrays: int) -> Registers:
    return Registers(
        stack=np.zeros((max_depth + 1, 3), np.int64),
        queues=np.zeros((parallel_arrays, max_features), np.uint64),
        queued=np.zeros((parallel_arrays, 2), np.int64),
        names=new_names(max_features),
    )


@kernel
def run_batch(tables: Tables, batch: Batch, limits: Limits, scratch: Registers, out: Columns) -> int:
    """Returns how many messages were accepted, or what `out` might have no room for."""
    count, lengths = len(out.status), batch.lengths
    first_payload = len(lengths) - count
    key_stop = stop = lengths[0]
    for part in range(1, first_payload):
        stop += lengths[part]
    row = entry = out.id_bounds[0] = out.feature_bounds[0] = count - count
    for message in range(count):
        if out.feature_bounds[row] + limits.features > len(out.keys):
            return NO_ROOM_FOR_FEATURES
        if out.id_bounds[row] + limits.id_bytes > len(out.ids):
            return NO_ROOM_FOR_IDS
        start, stop = stop, stop + lengths[first_payload + message]
        key_start, key_stop = key_stop, key_stop + (lengths[1 + message] if first_payload > 1 else 0)
        data = batch.data[:stop]
        found = _entry_of(tables.entries, entry, data, start)
        if stop - start > limits.message_bytes:
            status = TOO_LARGE
        elif found < 0:
            status = UNKNOWN_FRAME
        else:
            entry = found
            body = start + tables.entries[entry, 1] - tables.entries[entry, 0]
            timestamp = batch.timestamps[message] if len(batch.timestamps) else -1
            envelope = (key_start, key_stop, timestamp, batch.latest_ms)
            status = _run(
                tables.code, tables.entries[entry, 2], data, body, envelope, limits, scratch, out, row
            )
        out.status[message] = status
        row += status == ACCEPTED
    return int(row)


@kernel(inline=True)
def _entry_of(entries: Ints, entry: int, data: Bytes, start: int) -> int:
    """The entry whose frame the message starts with, trying the last message's first."""
    for _ in range(len(entries)):
        frame, length = entries[entry, 0], entries[entry, 1] - entries[entry, 0]
        matched = 0
        if length <= len(data) - start:
            while matched < length and data[frame + matched] == data[start + matched]:
                matched += 1
        if matched == length:
            return entry
        entry = entry + 1 if entry + 1 < len(entries) else 0
    return -1


@kernel(internal=True)
def _run(
    code: Ints,
    address: int,
    data: Bytes,
    position: int,
    envelope: tuple[int, int, int, int],
    limits: Limits,
    scratch: Registers,
    out: Columns,
    row: int,
) -> int:
    """One message into one row. It is a single function so that the machine's registers stay in the CPU's."""
    key_start, key_stop, timestamp, latest_ms = envelope
    stack, queued = scratch.stack, scratch.queued
    _reset(scratch, out, row)
    filled = out.feature_bounds[row]
    full = filled + limits.features
    # An item takes a byte or more, unless it is null or an empty record. REWIND may read it three times.
    items_left = 3 * (len(data) - position) + _EMPTY_ITEMS
    map_keys_left = len(scratch.names.seen) // 2
    # A literal zero would have numba compile every callee a second time, for that one value.
    integer = start = stop = depth = mark = row - row
    number, name, sound = 0.0, np.uint64(0), True

    while position >= 0:
        at = np.uint64(address)
        operation, a = code[at, 0], code[at, 1]
        address += 1
        if operation == op.LONG:
            integer, position = wire.read_long(data, position)
            number = float(integer)
        elif operation == op.FLOAT:
            number, position = wire.read_float(data, position)
        elif operation == op.DOUBLE:
            number, position = wire.read_double(data, position)
        elif operation == op.BOOLEAN:
            if position == len(data):
                return wire.TRUNCATED
            integer, position = int(data[position]), position + 1
            if integer > 1:
                return BAD_BOOLEAN
            number, start, stop = float(integer), code[a + integer, 1], code[a + integer, 2]
        elif operation == op.ENUM:
            integer, position = wire.read_long(data, position)
            if not 0 <= integer < code[at, 2]:
                return BAD_SYMBOL
            start, stop = code[a + integer, 1], code[a + integer, 2]
        elif operation == op.STRING:
            start, stop = wire.read_span(data, position)
            position = stop if wire.is_utf8(data, start, stop) else wire.BAD_TEXT
        elif operation == op.BYTES:
            start, stop = wire.read_span(data, position)
            position = stop
        elif operation == op.FIXED:
            start, stop = position, position + a if a >= 0 else len(data)
            position = stop if a <= len(data) - start else wire.TRUNCATED
        elif operation == op.MESSAGE_KEY:
            start, stop = key_start, key_stop
            sound &= start < stop and data[start] != 0 and wire.is_utf8(data, start, stop)

        elif operation == op.UNION:
            branch, position = wire.read_long(data, position)
            if not 0 <= branch < a:
                return BAD_BRANCH
            address = code[np.uint64(address + branch), 1]
        elif operation == op.SELECT:
            address = _selected(code, address, a, name, code[at, 2])
        elif operation == op.JUMP:
            address = a
        elif operation == op.OPEN:
            depth += code[at, 2]
            if depth >= len(stack):
                return TOO_DEEP
            stack[depth, _LEFT], stack[depth, _PLACE], stack[depth, _OPENED] = 0, -1, position
            address = a
        elif operation == op.NEXT:
            level = np.uint64(depth)
            left = stack[level, _LEFT]
            if left == 0:
                left, position = wire.read_block_count(data, position)
                if not 0 <= left <= items_left:
                    return BAD_COUNT
                items_left -= left
            if left == 0:
                depth -= code[at, 2]
            else:
                stack[level, _LEFT] = left - 1
                stack[level, _PLACE] += 1
                address = a
        elif operation == op.CALL:
            depth += code[at, 2]
            if depth >= len(stack):
                return TOO_DEEP
            stack[depth, 0], stack[depth, 1] = address, code[at, 2]
            address = a
        elif operation == op.RETURN:
            address, depth = stack[depth, 0], depth - stack[depth, 1]
        elif operation == op.MARK:
            mark = position
        elif operation == op.REWIND:
            position = mark
        elif operation == op.END:
            if position < len(data):
                return TRAILING
            out.feature_bounds[row + 1] = filled
            return ACCEPTED if sound and out.id_bounds[row + 1] > out.id_bounds[row] else DEFERRED

        elif operation == op.DIGITS:
            start, stop = wire.write_digits(data, integer), wire.TEXT_ROOM
        elif operation == op.HEX:
            if 2 * (stop - start) <= wire.TEXT_ROOM:
                start, stop = 0, wire.write_hex(data, start, stop, a != 0)
            else:
                sound = False
        elif operation == op.DECIMAL:
            if code[at, 3]:
                number = wire.read_big_decimal(data[:stop], start, a)
            else:
                number = wire.read_decimal(data, start, stop, a, _real(code[at, 2]))
            sound &= number == number
        elif operation == op.CONSTANT:
            number = float(a)
        elif operation == op.POSITION:
            integer = stack[depth, _PLACE]

        elif operation == op.NAME:
            name = hash_name(scratch.names, np.uint64(a), data, start, stop)
            if code[at, 2]:
                # Readers keep only the last value of a repeated key, and Python does just that.
                map_keys_left -= 1
                sound &= map_keys_left >= 0 and is_new_key(
                    scratch.names, name, stack[np.uint64(depth), _OPENED]
                )
        elif operation == op.INDEX:
            name = np.uint64(integer)
            sound &= 0 <= integer <= MAX_INDEX
        elif operation == op.CLEAR:
            queued[a, 0] = queued[a, 1] = 0
        elif operation == op.PUSH:
            queue = np.uint64(a)
            if queued[queue, 0] == limits.features:
                return TOO_MANY
            scratch.queues[queue, np.uint64(queued[queue, 0])] = name
            queued[queue, 0] += 1
        elif operation == op.POP:
            queue = np.uint64(a)
            if queued[queue, 1] < queued[queue, 0]:
                name = scratch.queues[queue, np.uint64(queued[queue, 1])]
                queued[queue, 1] += 1
            else:
                sound = False

        elif operation == op.NUMERIC:
            if filled == full:
                return TOO_MANY
            out.keys[np.uint64(filled)] = tagged(code[at, 2], np.uint64(a) if a else name)
            out.values[np.uint64(filled)] = number
            out.tags[np.uint64(filled)] = np.uint64(a) if a else name
            filled += 1
            sound &= abs(number) <= LARGEST
        elif operation == op.CATEGORY:
            if filled == full:
                return TOO_MANY
            bits = hash_bytes(np.uint64(a) if a else name, data, start, stop)
            out.keys[np.uint64(filled)] = tagged(code[at, 2], bits)
            out.values[np.uint64(filled)] = 1.0
            out.tags[np.uint64(filled)] = np.uint64(a) if a else name
            filled += 1
        elif operation == op.ID:
            if stop - start <= limits.id_bytes:
                out.id_bounds[row + 1] = wire.copy_bytes(data, start, stop, out.ids, out.id_bounds[row])
        elif operation == op.TIME:
            out.time_ms[row] = _milliseconds(integer, a)
        elif operation == op.REAL_TIME:
            time_ms = number * (a / _MILLISECOND_NS)
            out.time_ms[row] = int(time_ms) if 0 <= time_ms <= LATEST_MS else -1
        elif operation == op.TEXT_TIME:
            out.time_ms[row] = read_iso_time(data, start, stop)
        elif operation == op.MESSAGE_TIME:
            out.time_ms[row] = timestamp
        elif operation == op.STORE:
            out.numbers[a, row] = number
            in_range = _real(code[at, 2]) <= number <= _real(code[at, 3])
            sound &= in_range or (a == op.INCUMBENT and number != number)

        elif operation == op.NEED_TIME:
            sound &= EARLIEST_MS <= out.time_ms[row] <= min(latest_ms, LATEST_MS)
        elif operation == op.NEED_LABEL:
            sound &= out.numbers[op.LABEL, row] == out.numbers[op.LABEL, row]
        elif operation == op.NEED_BALANCE:
            sound &= queued[a, 0] == queued[a, 1]
        else:
            sound = False
    return position


@kernel(inline=True)
def _reset(scratch: Registers, out: Columns, row: int) -> None:
    scratch.names.clock[0] += np.uint64(1)
    out.id_bounds[row + 1] = out.id_bounds[row]
    out.time_ms[row] = -1
    out.numbers[op.WEIGHT, row] = 1.0
    out.numbers[op.LABEL, row] = out.numbers[op.INCUMBENT, row] = np.nan


@kernel(inline=True)
def _selected(code: Ints, first: int, count: int, name: np.uint64, otherwise: int) -> int:
    for choice in range(first, first + count):
        if np.uint64(code[choice, 2]) == name:
            return int(code[choice, 1])
    return otherwise


@kernel(inline=True)
def _milliseconds(count: int, unit_ns: int) -> int:
    if not 0 <= count <= LATEST_MS and unit_ns >= _MILLISECOND_NS:
        return -1
    return (
        count * (unit_ns // _MILLISECOND_NS)
        if unit_ns >= _MILLISECOND_NS
        else count // (_MILLISECOND_NS // unit_ns)
    )


@kernel(inline=True)
def _real(operand: int) -> float:
    return np.int64(operand).view(np.float64)
