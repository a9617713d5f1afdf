"""The instructions that add a feature to the row."""
# ruff: noqa: RET503, since `return halt(...)` returns nothing.

import numpy as np

from occfm.features import keys
from occfm.features.rows import LARGEST
from occfm.features.words import MOST_WORDS, Letters
from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.instructions import (
    ITEM_SKIPS,
    Add,
    Code,
    Instruction,
)
from occfm_worker.codecs.avro.compiled.machine import output, readings, texts, times, words
from occfm_worker.codecs.avro.compiled.machine.output import OutputBuffers
from occfm_worker.codecs.avro.compiled.machine.state import (
    Registers,
    defer_unless,
)

_REALS = int(readings.Value.REAL) * (1 + (1 << readings.ITEM_SHIFT))
_DECLARED = int(readings.Value.DECLARED) * (1 + (1 << readings.ITEM_SHIFT))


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
