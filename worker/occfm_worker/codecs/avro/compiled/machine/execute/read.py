"""The instructions that read a value into the registers."""
# ruff: noqa: RET503, since `return halt(...)` returns nothing.

from typing import Any

from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.instructions import (
    Code,
    Instruction,
    Read,
    float_of,
)
from occfm_worker.codecs.avro.compiled.machine import state, texts
from occfm_worker.codecs.avro.compiled.machine.state import (
    PackedBatch,
    Registers,
    defer_unless,
    halt,
    set_text,
)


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
        set_text(registers, span.a, span.b)
    elif opcode == Read.ENUM:
        symbol, registers.position = wire.read_long(data, position)
        if not 0 <= symbol < instruction.b:
            return halt(registers, state.BAD_SYMBOL)
        span = code[unsigned(instruction.a + symbol)]
        set_text(registers, span.a, span.b)
    elif opcode == Read.STRING:
        start, stop = wire.read_span(data, position)
        if not texts.is_utf8(data, start, stop):
            return halt(registers, state.BAD_TEXT)
        set_text(registers, start, stop)
        registers.position = stop
    elif opcode == Read.BYTES:
        start, stop = wire.read_span(data, position)
        set_text(registers, start, stop)
        registers.position = stop
    elif opcode == Read.FIXED:
        size = instruction.a
        if size > len(data) - position:
            return halt(registers, wire.TRUNCATED)
        set_text(registers, position, position + size)
        registers.position += size
    elif opcode == Read.REST:
        set_text(registers, position, len(data))
        registers.position = len(data)
    elif opcode == Read.KAFKA_KEY:
        piece = 1 + batch.fraction_texts + instruction.a * batch.size + registers.message
        start = batch.ends[unsigned(piece - 1)]
        stop = batch.ends[unsigned(piece)]
        set_text(registers, start, stop)
        is_text = start < stop and data[unsigned(start)] != 0 and texts.is_utf8(data, start, stop)
        defer_unless(registers, is_text)
    elif opcode == Read.KAFKA_TIMESTAMP:
        registers.integer = max(registers.timestamp_ms, 0)
    elif opcode == Read.ITEM_INDEX:
        registers.integer = stack[unsigned(registers.depth)].item_index
        registers.number = float(registers.integer)
    elif opcode == Read.POSITION:
        set_text(registers, texts.write_digits(data, stack[unsigned(registers.depth)].item_index), texts.ROOM)
    elif opcode == Read.CONSTANT_NUMBER:
        registers.integer = instruction.a
        registers.number = float(instruction.a)
    elif opcode == Read.CONSTANT_REAL:
        registers.number = float_of(instruction.a)
    elif opcode == Read.CONSTANT_TEXT:
        set_text(registers, instruction.a, instruction.b)
