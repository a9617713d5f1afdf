"""The instructions that turn the value in the registers into another type."""

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.instructions import (
    Convert,
    Instruction,
    float_of,
)
from occfm_worker.codecs.avro.compiled.machine import texts, times
from occfm_worker.codecs.avro.compiled.machine.state import (
    Fractions,
    PackedBatch,
    Registers,
    defer_unless,
    set_text,
)


@kernel(inline=True)
def convert(
    instruction: Instruction, registers: Registers, data: Bytes, batch: PackedBatch, fractions: Fractions
) -> None:
    """Executes an instruction of the group `Convert`."""
    opcode = instruction.opcode
    number = registers.number
    start, stop = registers.text_start, registers.text_stop
    if opcode == Convert.INTEGER_TO_TEXT:
        set_text(registers, texts.write_digits(data, registers.integer), texts.ROOM)
    elif opcode == Convert.NUMBER_TO_TEXT:
        if not abs(number) < wire.EXACT_INTEGERS:
            registers.is_deferred = True
        elif number == int(number):
            set_text(registers, texts.write_digits(data, int(number)), texts.ROOM)
        elif instruction.a:
            registers.text_start, registers.text_stop = _text_of_fraction(number, batch, fractions)
        else:
            registers.is_deferred = True
    elif opcode == Convert.BYTES_TO_HEX:
        if 2 * (stop - start) <= texts.ROOM:
            set_text(registers, 0, texts.write_hex(data, start, stop, instruction.a != 0))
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
