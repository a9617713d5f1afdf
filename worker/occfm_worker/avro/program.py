"""The instructions that plans are made of, and the table that holds them.

An instruction is a row of four integers: the operation and its operands a, b and c. A read leaves its value
in the registers `integer`, `number` and `text`, and the instructions after it say what the value is for.
"""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from occfm.features.keys import hash_text
from occfm.kernels.arrays import Ints
from occfm_worker.avro.wire import TEXT_ROOM

# Reading.
LONG = 0  # Into integer and number.
FLOAT = 1
DOUBLE = 2
BOOLEAN = 3  # Into number and text. Rows a and a + 1 have the spans of "false" and "true".
ENUM = 4  # Rows from a have the spans of its b symbols.
STRING = 5
BYTES = 6
FIXED = 7  # Of a bytes, or if a is negative, of all that are left.
MESSAGE_KEY = 8
# Going on elsewhere.
UNION = 9  # The next a rows have each branch's address.
SELECT = 10  # The next a rows have an address and a name each. With none of these names, go to b.
JUMP = 11  # To a.
OPEN = 12  # Begin an array or a map, b levels deeper, at the NEXT in row a.
NEXT = 13  # Go to a if there is another item. If not, come b levels back up.
CALL = 14  # The record at a, b levels deeper.
RETURN = 15
MARK = 16
REWIND = 17  # To the mark, to read bytes again once what follows them is known.
END = 18
# Converting.
DIGITS = 19  # integer to text.
HEX = 20  # text to its hexadecimal. If a, it is a UUID and gets its hyphens.
DECIMAL = 21  # text to number: under a in size, and divided by the real b. If c, text has the scale.
CONSTANT = 22  # number = a.
POSITION = 23  # integer = the item's place in its array.
# Naming a feature.
NAME = 24  # name = the hash of text with seed a. If b, text is a map's key and must not repeat.
INDEX = 25  # name = integer.
CLEAR = 26  # Empty the queue of names for the parallel array a.
PUSH = 27  # Add name to that queue.
POP = 28
# Keeping.
NUMERIC = 29  # A feature of kind b, called a, or by name if a is zero.
CATEGORY = 30  # Likewise.
ID = 31
TIME = 32  # From integer, in units of a nanoseconds.
REAL_TIME = 33  # From number, likewise.
TEXT_TIME = 34
MESSAGE_TIME = 35
STORE = 36  # number to column a. It must lie between the reals b and c.
# Leaving a record to Python, which then accepts it or says what is wrong.
DEFER = 37
NEED_TIME = 38
NEED_LABEL = 39
NEED_BALANCE = 40  # The parallel array a must have used every name.
# Not an instruction, but a row of some instruction's table.
DATA = 41

WEIGHT, LABEL, INCUMBENT = range(3)
"""The columns of STORE."""


class Tables(NamedTuple):
    code: Ints
    entries: Ints
    """A row for each writer's schema: the span of its frame, and the address of its plan."""


class Program:
    """The plans for all the schemas met in one topic."""

    def __init__(self) -> None:
        self.rows: list[list[int]] = []
        self.constants = bytearray(TEXT_ROOM)
        self._symbols: dict[tuple[str, ...], int] = {}
        self._entries: list[tuple[int, int, int]] = []

    def add(self, operation: int, a: int = 0, b: int = 0, c: int = 0) -> list[int]:
        """Returns the row, so that an address can be filled in later."""
        self.rows.append([operation, a, b, c])
        return self.rows[-1]

    @property
    def here(self) -> int:
        return len(self.rows)

    def symbols(self, texts: tuple[str, ...]) -> int:
        """The address of a table of these texts' spans."""
        if texts not in self._symbols:
            over = self.add(JUMP)
            self._symbols[texts] = self.here
            for text in texts:
                self.add(DATA, *self.constant(text.encode()))
            over[1] = self.here
        return self._symbols[texts]

    def select(self, names: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """A SELECT and its row for each name, all still without addresses."""
        return self.add(SELECT, len(names)), [self.add(DATA, 0, signed(hash_text(name))) for name in names]

    def converge(self, exits: list[list[int]]) -> None:
        for row in exits:
            row[1] = self.here

    def constant(self, content: bytes) -> tuple[int, int]:
        self.constants += content
        return len(self.constants) - len(content), len(self.constants)

    def enter(self, frame: bytes, address: int) -> None:
        self._entries.append((*self.constant(frame), address))
        self.__dict__.pop("tables", None)

    @functools.cached_property
    def tables(self) -> Tables:
        return Tables(
            np.array(self.rows, np.int64).reshape(-1, 4), np.array(self._entries, np.int64).reshape(-1, 3)
        )


def real(number: float) -> int:
    """A float as an operand."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def signed(bits: int) -> int:
    """A hash as an operand."""
    return bits - (bits >> 63 << 64)
