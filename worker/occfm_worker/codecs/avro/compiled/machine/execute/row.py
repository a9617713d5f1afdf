"""The instructions that fill a row's other columns, and begin and finish it."""
# ruff: noqa: RET503, since `return halt(...)` returns nothing.

import numpy as np

from occfm.features.timestamps import EARLIEST_MS, LATEST_MS
from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro.compiled.instructions import (
    INCUMBENT,
    LABEL,
    Code,
    Instruction,
    Row,
    float_of,
)
from occfm_worker.codecs.avro.compiled.machine import names, output, state, texts, times
from occfm_worker.codecs.avro.compiled.machine.output import OutputBuffers
from occfm_worker.codecs.avro.compiled.machine.state import (
    Limits,
    Registers,
    Workspace,
    defer_unless,
    halt,
)


@kernel(inline=True)
def fill_row(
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
