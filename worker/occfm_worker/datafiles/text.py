"""Text in any common encoding and with any line ends, as blocks of whole UTF-8 lines."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.source import FileBytes, Stream

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 32 << 20

# The 32-bit marks come first, since one of them begins with a 16-bit mark.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CODE_FENCE = re.compile(rb"^```\w*[ \t]*$", re.MULTILINE)
_DOS_END_OF_FILE = b"\x1a"


class Block(NamedTuple):
    text: bytes
    """Lines, each ended by one line feed."""
    first_line: int
    progress: float


def blocks(source: FileBytes) -> Iterator[Block]:
    line, rest = 1, b""
    with source.open() as stream:
        for piece in _utf8_pieces(stream):
            text = rest + piece
            # A final CR waits, because its LF may be in the next piece.
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            text, rest = text[:end], text[end:]
            if text:
                text = _tidied(text)
                yield Block(text, line, stream.progress())
                line += count_byte(text, "\n")
            if len(rest) > MAX_RECORD_BYTES:
                raise BadDataError(f"the line is longer than {MAX_RECORD_BYTES >> 20} MB", line)
    if rest := rest.rstrip(_DOS_END_OF_FILE):
        yield Block(_tidied(rest + b"\n"), line, 1.0)


def opening(source: FileBytes, size: int, lines: int) -> bytes:
    """The first whole lines: at least `size` bytes and that many lines, if the file is so long."""
    text = b""
    for block in blocks(source):
        text += block.text
        if len(text) >= size and text.count(b"\n") >= lines:
            end = len(text) - len(text.split(b"\n", lines)[-1])
            return text[: text.index(b"\n", max(end, size) - 1) + 1]
    return text


def writable(text: bytes) -> Bytes:
    # A read-only array is another type to numba, and would compile every kernel twice.
    return np.frombuffer(bytearray(text), np.uint8)


def count_byte(text: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == character.encode()[0]))


def wide_encoding(head: bytes) -> str | None:
    for mark, name in _WIDE_MARKS.items():
        if head.startswith(mark):
            return name
    even, odd = head[0:32:2], head[1:32:2]
    if len(odd) >= 4 and all(even) and not any(odd):
        return "utf-16-le"
    return "utf-16-be" if len(odd) >= 4 and all(odd) and not any(even) else None


def _utf8_pieces(stream: Stream) -> Iterator[bytes]:
    piece = stream.data.read(BLOCK_BYTES)
    encoding = wide_encoding(piece)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    try:
        while piece:
            yield decoder.decode(piece).encode() if decoder else piece
            piece = stream.data.read(BLOCK_BYTES)
        if decoder:
            decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise BadDataError(f"the file begins as {encoding} text, but is damaged ({error.reason})") from None


def _tidied(text: bytes) -> bytes:
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not text.isascii():
        # Files that were joined with `cat` have a byte-order mark at the start of each.
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        if not _is_utf8(text):
            text = b"\n".join(line if _is_utf8(line) else _from_windows(line) for line in text.split(b"\n"))
    return _CODE_FENCE.sub(b"", text) if b"`" in text else text


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def _from_windows(line: bytes) -> bytes:
    """If the code page is really another, names look wrong, but different values stay different."""
    try:
        return line.decode("cp1252").encode()
    except UnicodeDecodeError:
        return line.decode("latin-1").encode()
