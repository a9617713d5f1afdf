"""What the kernels of the sparse formats share. Their text ends with a line feed, which stops any scan."""

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm.kernels.jit import kernel
from occfm_worker.datafiles.cells import byte_at

NEWLINE, COLON, HASH = b"\n:#"
LOWER_CASE = 0x20
"""The bit that makes an ASCII letter a small one."""
_SPACE, _TAB, _PLUS, _MINUS, _N, _A = b" \t+-na"


def encoded(text: str) -> bytes:
    """The text as UTF-8, with plain spaces for the no-break ones that text from a web page has."""
    return text.replace("\xa0", " ").encode()


def rest_of_line(text: bytes, position: int) -> str:
    """The text from a position to the end of its line, for messages."""
    return text[position : text.index(b"\n", position)].decode()


@kernel(inline=True)
def is_blank(byte: np.uint8) -> bool:
    """Whether the byte is a space or a tab."""
    return bool((byte == _SPACE) | (byte == _TAB))


@kernel(inline=True)
def skip_blanks(data: Bytes, position: int) -> int:
    """The first position from this one on that holds no space or tab."""
    while is_blank(byte_at(data, position)):
        position += 1
    return position


@kernel(inline=True)
def next_line(data: Bytes, position: int) -> int:
    """The position after the next line feed."""
    while byte_at(data, position) != NEWLINE:
        position += 1
    return position + 1


@kernel
def is_nan(data: Bytes, start: int, stop: int) -> bool:
    """Whether `data[start:stop]` is `nan`, in any letter case and with or without a sign."""
    if byte_at(data, start) in (_PLUS, _MINUS):
        start += 1
    return bool(
        stop - start == len("nan")
        and byte_at(data, start) | LOWER_CASE == _N
        and byte_at(data, start + 1) | LOWER_CASE == _A
        and byte_at(data, start + 2) | LOWER_CASE == _N
    )
