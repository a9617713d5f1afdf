"""The machine's two loops: over the messages of a batch, and over the instructions of a message's plan."""

from occfm.kernels.arrays import Bytes, Ints, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro.compiled.instructions import ADD, CONVERT, FLOW, NAME, ROW, Code, Executable
from occfm_worker.codecs.avro.compiled.machine import output, state
from occfm_worker.codecs.avro.compiled.machine.execute.add import add
from occfm_worker.codecs.avro.compiled.machine.execute.convert import convert
from occfm_worker.codecs.avro.compiled.machine.execute.flow import flow, most_items
from occfm_worker.codecs.avro.compiled.machine.execute.name import name
from occfm_worker.codecs.avro.compiled.machine.execute.read import read
from occfm_worker.codecs.avro.compiled.machine.execute.row import fill_row
from occfm_worker.codecs.avro.compiled.machine.names import forget_keys
from occfm_worker.codecs.avro.compiled.machine.output import OutputBuffers
from occfm_worker.codecs.avro.compiled.machine.state import (
    Limits,
    PackedBatch,
    Registers,
    Workspace,
    new_registers,
)

_NO_ENTRY = -1


@kernel
def run_batch(
    program: Executable,
    batch: PackedBatch,
    limits: Limits,
    workspace: Workspace,
    out: OutputBuffers,
    statuses: Ints,
    row_counts: Ints,
) -> tuple[int, int]:
    """Runs each message through the plan for its frame, and writes the rows of those that are accepted.

    Fills `statuses` and `row_counts`, both of shape (messages,). Returns the number of rows and
    `output.ENOUGH_ROOM`, or else which of the buffers must grow before the batch is run again.
    """
    entries = program.entries
    first_payload = len(batch.ends) - batch.size
    workspace.fractions.met[0] = 0
    row = 0
    last_entry = 0
    for message in range(batch.size):
        shortage = output.shortage(out, row, limits)
        if shortage != output.ENOUGH_ROOM:
            return row, shortage
        start = batch.ends[unsigned(first_payload + message - 1)]
        stop = batch.ends[unsigned(first_payload + message)]
        # With the buffer cut off here, no instruction can read into the next message.
        data = batch.data[:stop]

        statuses[message] = state.LEFT_TO_PYTHON
        row_counts[message] = 0
        entry = _find_entry(entries, last_entry, data, start)
        if entry == _NO_ENTRY or stop - start > limits.message_bytes:
            continue
        last_entry = entry
        frame_length = entries[unsigned(entry), 1] - entries[unsigned(entry), 0]

        registers = new_registers()
        registers.address = entries[unsigned(entry), 2]
        registers.message = message
        registers.body_start = start + frame_length
        registers.first_row = row
        _run_plan(program.code, registers, data, batch, limits, workspace, out)

        reason = registers.position
        if reason == state.OUTPUT_FULL:
            return row, output.shortage(out, registers.row, limits)
        if reason != state.FINISHED:
            statuses[message] = reason
        elif not registers.is_deferred:
            statuses[message] = state.ACCEPTED
            row_counts[message] = registers.row - row
            row = registers.row
    return row, output.ENOUGH_ROOM


@kernel(inline=True)
def _run_plan(
    code: Code,
    registers: Registers,
    data: Bytes,
    batch: PackedBatch,
    limits: Limits,
    workspace: Workspace,
    out: OutputBuffers,
) -> None:
    """Executes instructions until one halts the machine, which leaves the reason in `registers.position`."""
    registers.position = registers.body_start
    registers.timestamp_ms = batch.timestamps[unsigned(registers.message)] if len(batch.timestamps) else -1
    registers.items_allowed = most_items(registers, data)
    registers.map_keys_allowed = forget_keys(workspace.names)
    output.begin_message(out, registers, workspace.slots, limits)

    while registers.position >= 0:
        instruction = code[unsigned(registers.address)]
        registers.address += 1
        opcode = instruction.opcode
        if opcode < FLOW:
            read(instruction, registers, code, data, batch, workspace.stack)
        elif opcode < ADD:
            flow(instruction, registers, code, data, workspace.stack)
        elif opcode < NAME:
            add(instruction, registers, code, data, workspace.readings, workspace.letters, out)
        elif opcode < CONVERT:
            name(instruction, registers, data, workspace)
        elif opcode < ROW:
            convert(instruction, registers, data, batch, workspace.fractions)
        else:
            fill_row(instruction, registers, code, data, batch.latest_ms, limits, workspace, out)


@kernel(inline=True)
def _find_entry(entries: Ints, first_tried: int, data: Bytes, start: int) -> int:
    """The entry whose frame the message starts with. Most messages have the frame of the one before."""
    entry = first_tried
    for _ in range(len(entries)):
        if _has_prefix(data, start, entries[unsigned(entry), 0], entries[unsigned(entry), 1]):
            return entry
        entry = entry + 1 if entry + 1 < len(entries) else 0
    return _NO_ENTRY


@kernel(inline=True)
def _has_prefix(data: Bytes, start: int, prefix_start: int, prefix_stop: int) -> bool:
    length = prefix_stop - prefix_start
    if length > len(data) - start:
        return False
    for offset in range(length):
        if data[unsigned(prefix_start + offset)] != data[unsigned(start + offset)]:
            return False
    return True
