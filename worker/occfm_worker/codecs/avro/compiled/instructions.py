"""The instruction set: all that the planner and the machine must agree on.

An instruction is an opcode and three integer operands, `a`, `b` and `c`. The opcodes come in groups, each of
which is one enum here and one module in `machine/execute/`. Below, `integer`, `number`, `text`, `name`
and `second` are the machine's registers. An address is an index into the program, and a span is the start
and the stop of some bytes in the batch's buffer.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple, get_type_hints

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Ints
from occfm.kernels.jit import kernel

READ, FLOW, ADD, NAME, CONVERT, ROW = range(0, 600, 100)
"""The first opcode of each group."""

ITEM_SKIPS = 3

DATA = -1
"""In the place of an opcode: this is a line of a table that some instruction refers to, and is never run."""


class Read(IntEnum):
    """Puts a value in the registers. Those that are named after an Avro type take it from the message."""

    LONG = READ
    """An int or a long, into `integer` and `number`."""
    FLOAT = auto()
    """Into `number`."""
    DOUBLE = auto()
    """Into `number`."""
    BOOLEAN = auto()
    """Into `number` and `text`. The table at `a` has the spans of "false" and "true"."""
    ENUM = auto()
    """Into `text`. The table at `a` has the spans of the `b` symbols."""
    STRING = auto()
    """Into `text`."""
    BYTES = auto()
    """Into `text`."""
    FIXED = auto()
    """`a` bytes, into `text`."""
    REST = auto()
    """All the bytes that are left, into `text`."""
    KAFKA_KEY = auto()
    """Of the id's parts that come from the message's key, part `a`, into `text`."""
    KAFKA_TIMESTAMP = auto()
    """The message's timestamp, or zero if it has none, into `integer`."""
    ITEM_INDEX = auto()
    """The index of the current item in its array, into `integer` and `number`."""
    POSITION = auto()
    """The digits of that index, into `text`."""
    CONSTANT_NUMBER = auto()
    """`a`, into `integer` and `number`."""
    CONSTANT_REAL = auto()
    """The float `a`, into `number`."""
    CONSTANT_TEXT = auto()
    """The span from `a` to `b`, into `text`."""


class Flow(IntEnum):
    """Chooses the next instruction, or moves back in the message. The target of a jump is always `a`."""

    JUMP = FLOW
    UNION = auto()
    """Reads a union's branch, and jumps by the table of `b` targets that follows."""
    MATCH_NAME = auto()
    """Jumps by the table of `b` targets and names that follows, or to `a` if `name` is none of them."""
    BEGIN_LOOP = auto()
    """Enters an array or a map, which is `b` levels deeper, and jumps to its `NEXT_ITEM` at `a`."""
    NEXT_ITEM = auto()
    """Jumps to the loop's body at `a` if there is another item. Otherwise comes `b` levels back up."""
    CALL = auto()
    """Runs the subroutine at `a`, which passes over a record that is `b` levels deeper."""
    RETURN = auto()
    MARK = auto()
    """Remembers the position in the message."""
    REWIND = auto()
    """Goes back to the mark, to read bytes again now that what follows them is known."""
    RESTART = auto()
    """Goes from the end of the message back to its start, for another pass."""
    CONDITION_MET = auto()
    """Counts one condition of `where` as met."""
    SKIP_UNLESS_MET = auto()
    """Jumps to `a` unless `b` conditions have been met, and resets the count."""
    DEFER = auto()
    """Leaves the message to Python. The plan still runs to its end, to check the message's structure."""
    END = auto()


class Add(IntEnum):
    """Adds features to the row, as the signature reads their field. A number that is NaN adds none.

    `a` is the hash of the field's name, or zero to take that from `name`. `b` is the value's bit in
    `readings.Value`, and `c` the hash of the wildcard that may stand for the name.
    """

    NUMBER = ADD
    """`number`, as a number, as a category, or as both."""
    ITEM = auto()
    """`number`, in an array. In a field of categories, it skips the next `ITEM_SKIPS` instructions.
    Otherwise it adds nothing, and those name the number by its position."""
    PLAIN_NUMBER = auto()
    """`number`, with a key of kind `b` and the name `name`. The signature has no say."""
    CATEGORY = auto()
    """`text` or, in a field of words, each of those."""
    TIME_PART = auto()
    """Part `b` of `second`, as a category. Here the table at `c` has a key for each value of the part.

    One line of data follows, with the first and the stop address of the table of the zone's offsets.
    """


class Name(IntEnum):
    """Works out the hash of a name that depends on the data, such as that of a map's entry."""

    FROM_TEXT = NAME
    """`name` = the hash of `text` with the seed `a`. Unless `b` is zero, `text` is a map's key that must not
    repeat, and `b` tells this pass over the map from any other."""
    FROM_PARENT = auto()
    """Like `FROM_TEXT`, for a child of the name that was saved at depth `a`."""
    FROM_INDEX = auto()
    """`name` = `integer`, which is a sparse feature's index."""
    SAVE_PARENT = auto()
    """Saves `name` as that of the record, array or map at depth `a`."""
    LOAD_PARENT = auto()
    """`name` = what was saved at depth `a`."""
    CLEAR_QUEUE = auto()
    """Empties queue `a`, in which the keys of a parallel array wait for their values."""
    REWIND_QUEUE = auto()
    """Goes back to the first name in queue `a`."""
    PUSH = auto()
    """Appends `name` to queue `a`."""
    POP = auto()
    """`name` = the next one in queue `a`."""
    CHECK_QUEUE = auto()
    """Defers unless every name in queue `a` has had its value."""
    PUSH_NUMBER = auto()
    """Appends the bits of `number` to queue `a`, which then holds a vector."""
    PRODUCT = auto()
    """`number` = the dot product of the vectors in queues `a` and `a + 1`, or NaN if either is empty."""


class Convert(IntEnum):
    """Fills one register from another. Each defers the message if it cannot match Python's result exactly."""

    INTEGER_TO_TEXT = CONVERT
    NUMBER_TO_TEXT = auto()
    """A number with a fraction is deferred unless `a` is set."""
    BYTES_TO_HEX = auto()
    """`text` to its hexadecimal. If `a` is set, it is a UUID and gets its hyphens."""
    DECIMAL_TO_NUMBER = auto()
    """`text` is the unscaled integer, which must be under `a` in size, and the float `b` divides it."""
    SCALED_DECIMAL_TO_NUMBER = auto()
    """`text` is the unscaled integer, and `integer` is the scale."""
    BIG_DECIMAL_TO_NUMBER = auto()
    """`text` holds both the unscaled integer and the scale."""
    INTEGER_TO_SECOND = auto()
    """The size of the integer tells its unit."""
    NUMBER_TO_SECOND = auto()
    """The size of the number tells its unit."""
    TEXT_TO_SECOND = auto()
    """From ISO 8601."""


class Row(IntEnum):
    """Fills the rest of the row, which becomes one event or label."""

    HOLD_TEXT = ROW
    """Keeps `text` in slot `a` until the row is finished. The id's parts come first, then any group, and
    then the copies."""
    TIME_FROM_INTEGER = auto()
    """The unit is `a` nanoseconds."""
    TIME_FROM_NUMBER = auto()
    """The unit is `a` nanoseconds."""
    TIME_FROM_TEXT = auto()
    TIME_FROM_KAFKA = auto()
    SET_NUMBER = auto()
    """Column `a` = `number`, which must lie between the floats `b` and `c`."""
    SHARE = auto()
    """Keeps the row so far as what each item of the exploded array starts from."""
    BEGIN_ITEM = auto()
    """Begins a row from what is shared. If `a` is set, no map is open, so map keys can be forgotten."""
    CHECK_TIME = auto()
    """Defers unless the row has a time within the allowed range."""
    CHECK_LABEL = auto()
    """Defers unless the row has a label."""
    FINISH = auto()
    """The first `a` slots make the id. There are `c` copies, with their names in the table at `b`."""


NUMBER_COLUMNS = 4
WEIGHT, LABEL, INCUMBENT, PROPENSITY = range(NUMBER_COLUMNS)
"""The columns of `Row.SET_NUMBER`."""


@dataclass(slots=True)
class Instruction:
    """One line of a program. The machine sees it as an element of a structured array with these fields."""

    opcode: int
    a: int = 0
    b: int = 0
    c: int = 0


Code = NDArray[Any]
"""Shape (addresses,), with the fields of `Instruction`."""


class Executable(NamedTuple):
    """A program in the form that the machine runs."""

    code: Code
    entries: Ints
    """Shape (schemas, 3): the start and the stop of each schema's frame, and the address of its plan."""


def dtype_of(fields: type) -> np.dtype[Any]:
    """The structured type that has the annotated fields of a class."""
    return np.dtype(list(get_type_hints(fields).items()), align=True)


def float_operand(number: float) -> int:
    """The bits of a float, as an operand."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


@kernel(inline=True)
def float_of(operand: int) -> float:
    """The inverse of `float_operand`."""
    return np.int64(operand).view(np.float64)


def hash_operand(bits: int) -> int:
    """The bits of an unsigned 64-bit hash, as an operand."""
    return bits - 2**64 if bits >= 2**63 else bits
