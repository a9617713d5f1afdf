"""The instructions that branch, loop and call."""
# ruff: noqa: RET503, since `return halt(...)` returns nothing.

from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bytes, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.instructions import (
    Code,
    Flow,
    Instruction,
)
from occfm_worker.codecs.avro.compiled.machine import state
from occfm_worker.codecs.avro.compiled.machine.state import (
    Registers,
    halt,
)

_MOST_ITEMS_PER_BYTE = 3
_MOST_EMPTY_ITEMS = 4096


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
