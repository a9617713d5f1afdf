"""What the machine works with: its input, registers and workspace, and the reasons for which it stops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from occfm.features.words import Letters, letters
from occfm.kernels.arrays import Bytes, Floats, Ints, Keys
from occfm.kernels.jit import kernel
from occfm_worker.codecs.avro.compiled.instructions import NUMBER_COLUMNS, dtype_of
from occfm_worker.codecs.avro.compiled.machine.names import NameTables
from occfm_worker.codecs.avro.compiled.machine.readings import IS_SPLIT, Readings

# What became of a message. A negative status is a fault, either one of `wire` or one of those below.
ACCEPTED = 0
LEFT_TO_PYTHON = 1
"""The message was deferred, or is too large, or no plan has its frame."""

BAD_TEXT = -9
BAD_BRANCH = -10
BAD_SYMBOL = -11
BAD_BOOLEAN = -12
BAD_COUNT = -13
TRAILING_BYTES = -14
TOO_DEEP = -15
TOO_MANY_FEATURES = -16
TOO_MANY_ITEMS = -17
TOO_MANY_FEATURES_IN_ALL = -18

# Further reasons to halt, which are no faults and never leave the kernel.
FINISHED = -100
OUTPUT_FULL = -101


class PackedBatch(NamedTuple):
    """A batch of messages in one buffer, so that a span can refer to any text that a plan needs."""

    data: Bytes
    """In this order: the program's constants, the texts of `Fractions`, the keys, and the payloads."""
    ends: Ints
    """Where each of those pieces stops. Keys come part by part: every message's first part, then the next."""
    size: int
    """How many messages there are."""
    fraction_texts: int
    """How many texts of fractions there are."""
    timestamps: Ints
    """Shape (messages,), or empty if no plan needs them."""
    latest_ms: int


class Limits(NamedTuple):
    """The limits of the settings, in a form that a kernel can take."""

    message_bytes: int
    features: int
    id_bytes: int
    items: int
    features_of_items: int
    """Over all the items of one message."""
    copied_bytes: int
    """Zero if nothing is copied."""
    group_bytes: int
    """Zero unless a field names the list."""


class Fractions(NamedTuple):
    """The numbers with a fraction that were needed as text, in the order in which they were met.

    Python's shortest digits are not worth compiling. So a first run notes these numbers, Python writes their
    texts into the batch, and a second run takes them from there.
    """

    numbers: Floats
    """As many of them as there is room for."""
    met: Ints
    """Shape (1,): how many there were."""


class Level:
    """One level of the stack: an array or a map that is being read, or a record in a subroutine."""

    items_in_block: int
    """How many items of the current block are still to come."""
    item_index: int
    start: int
    """Where the array or map starts in the buffer."""
    return_address: int
    return_depth: int


class Queue:
    """How far one row of `Workspace.queued_names` has been written, and read."""

    pushed: int
    popped: int


class Workspace(NamedTuple):
    """The machine's memory. It is allocated once, and no result depends on what earlier messages left."""

    stack: NDArray[Any]
    """Shape (max_depth + 1,), with the fields of `Level`."""
    names: NameTables
    queues: NDArray[Any]
    """One for each parallel array and two for each dot product, with the fields of `Queue`."""
    queued_names: Keys
    """Shape (queues, max_features)."""
    slots: Ints
    """Shape (parts of the id + group + copies, 2): the span of each text that the current row holds."""
    shared_slots: Ints
    """The slots as `Row.SHARE` found them."""
    shared_numbers: Floats
    """Shape (`NUMBER_COLUMNS`,): the numbers as `Row.SHARE` found them."""
    fractions: Fractions
    readings: Readings
    letters: Letters
    """Empty unless some field of `readings` is split into words."""


def new_workspace(
    max_depth: int, max_features: int, queues: int, slots: int, readings: Readings
) -> Workspace:
    """A workspace for messages within these limits, with no room for fractions yet."""
    return Workspace(
        stack=np.zeros(max_depth + 1, dtype_of(Level)),
        names=NameTables.empty(max_features, max_depth),
        queues=np.zeros(queues, dtype_of(Queue)),
        queued_names=np.zeros((queues, max_features), np.uint64),
        slots=np.zeros((slots, 2), np.int64),
        shared_slots=np.zeros((slots, 2), np.int64),
        shared_numbers=np.zeros(NUMBER_COLUMNS),
        fractions=Fractions(np.empty(0), np.zeros(1, np.int64)),
        readings=readings,
        letters=letters_for(readings),
    )


def letters_for(readings: Readings) -> Letters:
    """The table that splitting needs. It takes a moment to make, and most topics have no text."""
    return letters() if (readings["bits"] & IS_SPLIT).any() else np.empty(0, np.uint32)


class Registers:
    """The machine's state while it runs one plan over one message. `new_registers` makes them."""

    # Where the machine is.
    address: int
    """Of the next instruction."""
    position: int
    """Of the next byte to read. Once it is negative the machine halts, and it is the reason why."""
    depth: int
    """The level of the stack that is in use."""
    mark: int
    conditions_met: int
    is_deferred: bool

    # The value at hand.
    integer: int
    number: float
    text_start: int
    text_stop: int
    name: np.uint64
    """The hash of a feature's name, or its index."""
    second: int
    """A time in seconds since 1970, whose parts become features."""

    # The message.
    message: int
    """Its index in the batch."""
    body_start: int
    """Where its frame ends."""
    timestamp_ms: int
    items_allowed: int
    """How many more items its arrays and maps may claim to have in this pass."""
    items_allowed_at_mark: int
    map_keys_allowed: int
    """How many more keys `NameTables.seen_keys` has room for."""

    # Its rows in the output.
    first_row: int
    row: int
    next_feature: int
    """Where the next feature goes."""
    feature_limit: int
    """Where a feature would be one too many for the row."""
    shared_time_ms: int
    shared_features: int
    """How many features each item starts with."""


_REGISTERS = numba.from_dtype(dtype_of(Registers))


def _zeroed_registers(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = context.get_value_type(numba.int64)
        word_count = _REGISTERS.size // 8
        with builder.goto_entry_block():
            words = builder.alloca(word, word_count)
        for index in range(word_count):
            builder.store(word(0), builder.gep(words, [word(index)]))
        return builder.bitcast(words, context.get_value_type(_REGISTERS))

    return _REGISTERS(), generate


new_registers: Callable[[], Registers] = intrinsic(_zeroed_registers)
"""Zeroed registers on the stack of the calling kernel, which must not return them.

Kernels pass them by reference, as they do any record. On the stack, unlike in an array, LLVM can keep the
fields in the CPU's registers, provided that each kernel that takes them is inlined.
"""


@kernel(inline=True)
def halt(registers: Registers, reason: int) -> None:
    """Stops the machine after the current instruction. The readers of `wire` do so by their own result."""
    registers.position = reason


@kernel(inline=True)
def defer_unless(registers: Registers, is_sure: bool) -> None:
    """Leaves the message to Python, which accepts it or says what is wrong, unless the machine is sure."""
    registers.is_deferred |= not is_sure


@kernel(inline=True)
def set_text(registers: Registers, start: int, stop: int) -> None:
    """Make this span of the buffer the present text."""
    registers.text_start = start
    registers.text_stop = stop
