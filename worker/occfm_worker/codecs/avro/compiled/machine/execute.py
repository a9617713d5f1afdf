"""What each instruction does: one kernel for each group of `instructions.py`, with a branch for each opcode.

`data` is the batch's buffer, cut off at the end of the message. All of these kernels are inlined into the
interpreter's loop, so that the registers stay out of memory.
"""
# ruff: noqa: RET503, since `return halt(...)` returns nothing.

from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features import keys
from occfm.features.rows import LARGEST
from occfm.features.timestamps import EARLIEST_MS, LATEST_MS
from occfm.features.words import MOST_WORDS, Letters
from occfm.kernels.arrays import Bytes, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.instructions import (
    INCUMBENT,
    ITEM_SKIPS,
    LABEL,
    Add,
    Code,
    Convert,
    Flow,
    Instruction,
    Name,
    Read,
    Row,
    float_of,
)
from occfm_worker.codecs.avro.compiled.machine import names, output, readings, state, texts, times, words
from occfm_worker.codecs.avro.compiled.machine.output import OutputBuffers
from occfm_worker.codecs.avro.compiled.machine.state import (
    Fractions,
    Limits,
    PackedBatch,
    Registers,
    Workspace,
    defer_unless,
    halt,
)

_REALS = int(readings.Value.REAL) * (1 + (1 << readings.ITEM_SHIFT))
_DECLARED = int(readings.Value.DECLARED) * (1 + (1 << readings.ITEM_SHIFT))
_MOST_ITEMS_PER_BYTE = 3
_MOST_EMPTY_ITEMS = 4096


@kernel(inline=True)
def read(
    instruction: Instruction,
    registers: Registers,
    code: Code,
    data: Bytes,
    batch: PackedBatch,
    stack: NDArray[Any],
) -> None:
    """Executes an instruction of the group `Read`."""
    opcode = instruction.opcode
    position = registers.position
    if opcode == Read.LONG:
        registers.integer, registers.position = wire.read_long(data, position)
        registers.number = float(registers.integer)
    elif opcode == Read.FLOAT:
        registers.number, registers.position = wire.read_float(data, position)
    elif opcode == Read.DOUBLE:
        registers.number, registers.position = wire.read_double(data, position)
    elif opcode == Read.BOOLEAN:
        if position == len(data):
            return halt(registers, wire.TRUNCATED)
        byte = int(data[unsigned(position)])
        if byte > 1:
            return halt(registers, state.BAD_BOOLEAN)
        registers.position += 1
        registers.number = float(byte)
        span = code[unsigned(instruction.a + byte)]
        _set_text(registers, span.a, span.b)
    elif opcode == Read.ENUM:
        symbol, registers.position = wire.read_long(data, position)
        if not 0 <= symbol < instruction.b:
            return halt(registers, state.BAD_SYMBOL)
        span = code[unsigned(instruction.a + symbol)]
        _set_text(registers, span.a, span.b)
    elif opcode == Read.STRING:
        start, stop = wire.read_span(data, position)
        if not texts.is_utf8(data, start, stop):
            return halt(registers, state.BAD_TEXT)
        _set_text(registers, start, stop)
        registers.position = stop
    elif opcode == Read.BYTES:
        start, stop = wire.read_span(data, position)
        _set_text(registers, start, stop)
        registers.position = stop
    elif opcode == Read.FIXED:
        size = instruction.a
        if size > len(data) - position:
            return halt(registers, wire.TRUNCATED)
        _set_text(registers, position, position + size)
        registers.position += size
    elif opcode == Read.REST:
        _set_text(registers, position, len(data))
        registers.position = len(data)
    elif opcode == Read.KAFKA_KEY:
        piece = 1 + batch.fraction_texts + instruction.a * batch.size + registers.message
        start = batch.ends[unsigned(piece - 1)]
        stop = batch.ends[unsigned(piece)]
        _set_text(registers, start, stop)
        is_text = start < stop and data[unsigned(start)] != 0 and texts.is_utf8(data, start, stop)
        defer_unless(registers, is_text)
    elif opcode == Read.KAFKA_TIMESTAMP:
        registers.integer = max(registers.timestamp_ms, 0)
    elif opcode == Read.ITEM_INDEX:
        registers.integer = stack[unsigned(registers.depth)].item_index
        registers.number = float(registers.integer)
    elif opcode == Read.POSITION:
        _set_text(
            registers, texts.write_digits(data, stack[unsigned(registers.depth)].item_index), texts.ROOM
        )
    elif opcode == Read.CONSTANT_NUMBER:
        registers.integer = instruction.a
        registers.number = float(instruction.a)
    elif opcode == Read.CONSTANT_REAL:
        registers.number = float_of(instruction.a)
    elif opcode == Read.CONSTANT_TEXT:
        _set_text(registers, instruction.a, instruction.b)


@kernel(inline=True)
def _set_text(registers: Registers, start: int, stop: int) -> None:
    registers.text_start = start
    registers.text_stop = stop


@kernel(inline=True)
def flow(
    instruction: Instruction, registers: Registers, code: Code, data: Bytes, stack: NDArray[Any]
) -> None:
    """Executes an instruction of the group `Flow`."""
    opcode = instruction.opcode
    target = instruction.a
    if opcode == Flow.JUMP:
        registers.address = target
    elif opcode == Flow.UNION:
        branch, registers.position = wire.read_long(data, registers.position)
        if not 0 <= branch < instruction.b:
            return halt(registers, state.BAD_BRANCH)
        registers.address = code[unsigned(registers.address + branch)].a
    elif opcode == Flow.MATCH_NAME:
        registers.address = _matching_target(code, registers.address, instruction.b, registers.name, target)
    elif opcode == Flow.BEGIN_LOOP:
        registers.depth += instruction.b
        if registers.depth >= len(stack):
            return halt(registers, state.TOO_DEEP)
        level = stack[unsigned(registers.depth)]
        level.items_in_block = 0
        level.item_index = -1
        level.start = registers.position
        registers.address = target
    elif opcode == Flow.NEXT_ITEM:
        level = stack[unsigned(registers.depth)]
        items = level.items_in_block
        if items == 0:
            items, registers.position = wire.read_block_count(data, registers.position)
            if not 0 <= items <= registers.items_allowed:
                return halt(registers, state.BAD_COUNT)
            registers.items_allowed -= items
        if items == 0:  # An empty block ends the array or the map.
            registers.depth -= instruction.b
        else:
            level.items_in_block = items - 1
            level.item_index += 1
            registers.address = target
    elif opcode == Flow.CALL:
        depth = registers.depth + instruction.b
        if depth >= len(stack):
            return halt(registers, state.TOO_DEEP)
        level = stack[unsigned(depth)]
        level.return_address = registers.address
        level.return_depth = registers.depth
        registers.address = target
        registers.depth = depth
    elif opcode == Flow.RETURN:
        level = stack[unsigned(registers.depth)]
        registers.address = level.return_address
        registers.depth = level.return_depth
    elif opcode == Flow.MARK:
        registers.mark = registers.position
        registers.items_allowed_at_mark = registers.items_allowed
    elif opcode == Flow.REWIND:
        registers.position = registers.mark
        registers.items_allowed = registers.items_allowed_at_mark
    elif opcode == Flow.RESTART:
        if registers.position < len(data):
            return halt(registers, state.TRAILING_BYTES)
        registers.position = registers.body_start
        registers.items_allowed = most_items(registers, data)
    elif opcode == Flow.CONDITION_MET:
        registers.conditions_met += 1
    elif opcode == Flow.SKIP_UNLESS_MET:
        if registers.conditions_met < instruction.b:
            registers.address = target
        registers.conditions_met = 0
    elif opcode == Flow.DEFER:
        registers.is_deferred = True
    elif opcode == Flow.END:
        halt(registers, state.TRAILING_BYTES if registers.position < len(data) else state.FINISHED)


@kernel(inline=True)
def most_items(registers: Registers, data: Bytes) -> int:
    """How many items all the arrays and maps of a message may have together, which bounds its time.

    An item takes a byte or more, unless it is null or an empty record. The bound is generous for those.
    """
    return _MOST_ITEMS_PER_BYTE * (len(data) - registers.body_start) + _MOST_EMPTY_ITEMS


@kernel(inline=True)
def _matching_target(code: Code, table: int, choices: int, name: np.uint64, otherwise: int) -> int:
    for offset in range(choices):
        choice = code[unsigned(table + offset)]
        if np.uint64(choice.b) == name:
            return int(choice.a)
    return otherwise


@kernel(inline=True)
def add(
    instruction: Instruction,
    registers: Registers,
    code: Code,
    data: Bytes,
    table: readings.Readings,
    letters: Letters,
    out: OutputBuffers,
) -> None:
    """Executes an instruction of the group `Add`."""
    opcode = instruction.opcode
    field = np.uint64(instruction.a) if instruction.a else registers.name
    value_type = instruction.b
    if opcode == Add.NUMBER or opcode == Add.ITEM:
        if np.isnan(registers.number):
            return None
        reading = readings.reading_of(table, field, np.uint64(instruction.c))
        defer_unless(registers, reading & value_type != 0)
        if value_type & _DECLARED:
            reading = readings.GIVES_NUMBER
        if reading & readings.GIVES_CATEGORY:
            _add_whole_number_as_category(out, registers, data, field, value_type & _REALS != 0)
            registers.address += ITEM_SKIPS if opcode == Add.ITEM else 0
        if reading & readings.GIVES_NUMBER and opcode == Add.NUMBER:
            _add_number(out, registers, keys.NUMERIC, field)
    elif opcode == Add.PLAIN_NUMBER:
        if not np.isnan(registers.number):
            _add_number(out, registers, instruction.b, field)
    elif opcode == Add.CATEGORY:
        reading = readings.reading_of(table, field, np.uint64(instruction.c))
        defer_unless(registers, reading & value_type != 0)
        if reading & readings.IS_SPLIT and not value_type & _DECLARED:
            return _add_words(out, registers, data, field, letters)
        if reading & readings.IS_TIDIED and not value_type & _DECLARED:
            defer_unless(registers, readings.is_tidy(data, registers.text_start, registers.text_stop))
        bits = keys.hash_bytes(field, data, registers.text_start, registers.text_stop)
        output.add_feature(out, registers, keys.tagged(keys.CATEGORY, bits), 1.0, field)
    elif opcode == Add.TIME_PART:
        zone = code[unsigned(registers.address)]
        registers.address += 1
        if times.FIRST_TABLED_S <= registers.second < times.LAST_TABLED_S:
            defer_unless(registers, readings.reading_of(table, field, field) != 0)
            part = times.local_part(registers.second, instruction.b, code[zone.a : zone.b])
            key = np.uint64(code[unsigned(instruction.c + part)].a)
            output.add_feature(out, registers, key, 1.0, field)
        else:
            defer_unless(registers, registers.second == 0)  # Zero means "never", and gives no feature.


@kernel(inline=True)
def _add_number(out: OutputBuffers, registers: Registers, kind: int, field: np.uint64) -> None:
    defer_unless(registers, abs(registers.number) <= LARGEST)
    output.add_feature(out, registers, keys.tagged(kind, field), registers.number, field)


@kernel(inline=True)
def _add_words(
    out: OutputBuffers, registers: Registers, data: Bytes, field: np.uint64, letters: Letters
) -> None:
    position = registers.text_start
    for _ in range(MOST_WORDS):
        bits, position = words.next_word(letters, field, data, position, registers.text_stop)
        if position == words.NO_WORD:
            break
        output.add_feature(out, registers, keys.tagged(keys.CATEGORY, bits), 1.0, field)


@kernel(inline=True)
def _add_whole_number_as_category(
    out: OutputBuffers, registers: Registers, data: Bytes, field: np.uint64, is_real: bool
) -> None:
    whole = registers.integer
    if is_real:
        is_whole = abs(registers.number) < wire.EXACT_INTEGERS and registers.number == int(registers.number)
        defer_unless(registers, is_whole)
        whole = int(registers.number) if is_whole else 0
    # Another use of the value may have put its text there already, and then this writes the same.
    start = texts.write_digits(data, whole)
    bits = keys.hash_bytes(field, data, start, texts.ROOM)
    output.add_feature(out, registers, keys.tagged(keys.CATEGORY, bits), 1.0, field)


@kernel(inline=True)
def name(instruction: Instruction, registers: Registers, data: Bytes, workspace: Workspace) -> None:
    """Executes an instruction of the group `Name`."""
    opcode = instruction.opcode
    tables = workspace.names
    index = unsigned(instruction.a)  # A depth, or a queue.
    if opcode == Name.FROM_TEXT or opcode == Name.FROM_PARENT:
        if opcode == Name.FROM_TEXT:
            seed = np.uint64(instruction.a)
        else:
            seed = names.child_seed(tables.parents[index])
        registers.name = names.hash_name(tables.recent, seed, data, registers.text_start, registers.text_stop)
        if instruction.b:
            # Only the last value of a repeated key counts, and the first has already been added.
            map_id = workspace.stack[unsigned(registers.depth)].start + instruction.b
            registers.map_keys_allowed -= 1
            is_new = registers.map_keys_allowed >= 0 and names.is_new_key(tables, registers.name, map_id)
            defer_unless(registers, is_new)
    elif opcode == Name.FROM_INDEX:
        registers.name = np.uint64(registers.integer)
        defer_unless(registers, 0 <= registers.integer <= keys.MAX_INDEX)
    elif opcode == Name.SAVE_PARENT:
        tables.parents[index] = registers.name
    elif opcode == Name.LOAD_PARENT:
        registers.name = tables.parents[index]
    elif opcode == Name.CLEAR_QUEUE:
        workspace.queues[index].pushed = 0
        workspace.queues[index].popped = 0
    elif opcode == Name.REWIND_QUEUE:
        workspace.queues[index].popped = 0
    elif opcode == Name.PUSH or opcode == Name.PUSH_NUMBER:
        queue = workspace.queues[index]
        if queue.pushed == workspace.queued_names.shape[1]:
            return halt(registers, state.TOO_MANY_FEATURES)
        bits = registers.name if opcode == Name.PUSH else np.float64(registers.number).view(np.uint64)
        workspace.queued_names[index, unsigned(queue.pushed)] = bits
        queue.pushed += 1
    elif opcode == Name.POP:
        queue = workspace.queues[index]
        if queue.popped < queue.pushed:
            registers.name = workspace.queued_names[index, unsigned(queue.popped)]
            queue.popped += 1
        else:
            registers.is_deferred = True
    elif opcode == Name.CHECK_QUEUE:
        queue = workspace.queues[index]
        defer_unless(registers, queue.popped == queue.pushed)
    elif opcode == Name.PRODUCT:
        other = unsigned(instruction.a + 1)
        length = min(workspace.queues[index].pushed, workspace.queues[other].pushed)
        defer_unless(
            registers, length == 0 or workspace.queues[index].pushed == workspace.queues[other].pushed
        )
        registers.number = _product(workspace.queued_names, instruction.a, length)


@kernel
def _product(queued: Keys, queue: int, length: int) -> float:
    total = 0.0 if length else np.nan
    for place in range(length):
        first = np.uint64(queued[unsigned(queue), unsigned(place)]).view(np.float64)
        second = np.uint64(queued[unsigned(queue + 1), unsigned(place)]).view(np.float64)
        total += first * second
    return total


@kernel(inline=True)
def convert(
    instruction: Instruction, registers: Registers, data: Bytes, batch: PackedBatch, fractions: Fractions
) -> None:
    """Executes an instruction of the group `Convert`."""
    opcode = instruction.opcode
    number = registers.number
    start, stop = registers.text_start, registers.text_stop
    if opcode == Convert.INTEGER_TO_TEXT:
        _set_text(registers, texts.write_digits(data, registers.integer), texts.ROOM)
    elif opcode == Convert.NUMBER_TO_TEXT:
        if not abs(number) < wire.EXACT_INTEGERS:
            registers.is_deferred = True
        elif number == int(number):
            _set_text(registers, texts.write_digits(data, int(number)), texts.ROOM)
        elif instruction.a:
            registers.text_start, registers.text_stop = _text_of_fraction(number, batch, fractions)
        else:
            registers.is_deferred = True
    elif opcode == Convert.BYTES_TO_HEX:
        if 2 * (stop - start) <= texts.ROOM:
            _set_text(registers, 0, texts.write_hex(data, start, stop, instruction.a != 0))
        else:
            registers.is_deferred = True
    elif opcode == Convert.DECIMAL_TO_NUMBER:
        _set_decimal(registers, wire.read_decimal(data, start, stop, instruction.a) / float_of(instruction.b))
    elif opcode == Convert.SCALED_DECIMAL_TO_NUMBER:
        _set_decimal(registers, wire.read_scaled_decimal(data, start, stop, registers.integer))
    elif opcode == Convert.BIG_DECIMAL_TO_NUMBER:
        _set_decimal(registers, wire.read_big_decimal(data[:stop], start))
    elif opcode == Convert.INTEGER_TO_SECOND:
        registers.second = times.seconds_of(registers.integer)
    elif opcode == Convert.NUMBER_TO_SECOND:
        fits_an_integer = 0 <= number < 9e18
        registers.second = times.seconds_of(int(number)) if fits_an_integer else times.NO_TIME
    elif opcode == Convert.TEXT_TO_SECOND:
        registers.second = times.read_iso_time(data, start, stop) // 1000


@kernel(inline=True)
def _set_decimal(registers: Registers, number: float) -> None:
    registers.number = number
    defer_unless(registers, not np.isnan(number))


@kernel(inline=True)
def _text_of_fraction(number: float, batch: PackedBatch, fractions: Fractions) -> tuple[int, int]:
    """The span of the text that Python wrote for this number. In the first run it is empty."""
    index = fractions.met[0]
    fractions.met[0] += 1
    if index < len(fractions.numbers):
        fractions.numbers[index] = number
    if index < batch.fraction_texts:
        return batch.ends[index], batch.ends[index + 1]
    return 0, 0


@kernel(inline=True)
def row(
    instruction: Instruction,
    registers: Registers,
    code: Code,
    data: Bytes,
    latest_ms: int,
    limits: Limits,
    workspace: Workspace,
    out: OutputBuffers,
) -> None:
    """Executes an instruction of the group `Row`."""
    opcode = instruction.opcode
    at = unsigned(registers.row)
    if opcode == Row.HOLD_TEXT:
        texts.hold(data, registers.text_start, registers.text_stop, workspace.slots, instruction.a)
    elif opcode == Row.TIME_FROM_INTEGER:
        out.time_ms[at] = times.milliseconds_of_integer(registers.integer, instruction.a)
    elif opcode == Row.TIME_FROM_NUMBER:
        out.time_ms[at] = times.milliseconds_of_number(registers.number, instruction.a)
    elif opcode == Row.TIME_FROM_TEXT:
        out.time_ms[at] = times.read_iso_time(data, registers.text_start, registers.text_stop)
    elif opcode == Row.TIME_FROM_KAFKA:
        out.time_ms[at] = registers.timestamp_ms
    elif opcode == Row.SET_NUMBER:
        column = instruction.a
        out.numbers[at, unsigned(column)] = registers.number
        is_in_range = float_of(instruction.b) <= registers.number <= float_of(instruction.c)
        may_be_nan = column >= INCUMBENT
        defer_unless(registers, is_in_range or (may_be_nan and np.isnan(registers.number)))
    elif opcode == Row.SHARE:
        output.share_row(out, registers, workspace)
    elif opcode == Row.BEGIN_ITEM:
        if workspace.stack[unsigned(registers.depth)].item_index == limits.items:
            return halt(registers, state.TOO_MANY_ITEMS)
        if output.shortage(out, registers.row, limits) != output.ENOUGH_ROOM:
            return halt(registers, state.OUTPUT_FULL)
        output.begin_item(out, registers, workspace, limits)
        if instruction.a:
            registers.map_keys_allowed = names.forget_keys(workspace.names)
    elif opcode == Row.CHECK_TIME:
        defer_unless(registers, EARLIEST_MS <= out.time_ms[at] <= min(latest_ms, LATEST_MS))
    elif opcode == Row.CHECK_LABEL:
        defer_unless(registers, not np.isnan(out.numbers[at, LABEL]))
    elif opcode == Row.FINISH:
        features_of_message = registers.next_feature - out.feature_bounds[unsigned(registers.first_row)]
        if features_of_message > limits.features_of_items:
            return halt(registers, state.TOO_MANY_FEATURES_IN_ALL)
        id_parts = instruction.a
        copy_names = code[instruction.b : instruction.b + instruction.c]
        output.finish_row(out, registers, data, workspace.slots, id_parts, copy_names, limits)
