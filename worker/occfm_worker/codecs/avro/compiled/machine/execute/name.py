"""The instructions that work out a feature's name, and keep the queues of parallel arrays."""
# ruff: noqa: RET503, since `return halt(...)` returns nothing.

import numpy as np

from occfm.features import keys
from occfm.kernels.arrays import Bytes, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro.compiled.instructions import (
    Instruction,
    Name,
)
from occfm_worker.codecs.avro.compiled.machine import names, state
from occfm_worker.codecs.avro.compiled.machine.state import (
    Registers,
    Workspace,
    defer_unless,
    halt,
)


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
