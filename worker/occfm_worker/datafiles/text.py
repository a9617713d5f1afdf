"""Text in any common encoding and with any line ends, as blocks of whole lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from occfm.kernels.arrays import Bytes
from occfm.kernels.memory import keep_freed_memory
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.source import FileBytes

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 32 << 20
NOT_TEXT = "this is neither text, Parquet nor an Avro container"

_HEAD_BYTES = 4096
_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)


def _as_windows_1252(error: Any) -> tuple[str, int]:
    """For bytes that are not UTF-8. If the code page is another, different values still stay different."""
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("occfm.cp1252", _as_windows_1252)


class Block(NamedTuple):
    text: str
    """Lines, each ended by one line feed."""
    first_line: int
    lines: int
    progress: float


def blocks(source: FileBytes) -> Iterator[Block]:
    keep_freed_memory()
    with source.open() as (data, _):
        encoding = json.detect_encoding((head := data.read(_HEAD_BYTES))[:4])
    # Python's search for other line ends takes as long as parsing the lines, and most files have none.
    newline = "\n" if b"\n" in head and b"\r" not in head else None
    errors, line = "occfm.cp1252" if encoding.startswith("utf-8") else "strict", 1
    try:
        with source.open() as (data, progress), io.TextIOWrapper(data, encoding, errors, newline) as file:
            while text := file.read(BLOCK_BYTES):
                if len(rest := file.readline(MAX_RECORD_BYTES)) == MAX_RECORD_BYTES:
                    raise BadDataError(
                        f"the line is longer than {MAX_RECORD_BYTES >> 20} MB", line + text.count("\n")
                    )
                if "\r" in (text := text + rest):
                    text = text.replace("\r\n", "\n").replace("\r", "\n")
                # DOS ends a file with Ctrl-Z, and files joined with `cat` have a mark at each start.
                text = text.rstrip("\x1a")
                text = (text if text.endswith("\n") else text + "\n").replace("\ufeff", "")
                lines = count_byte(np.frombuffer(text.encode(), np.uint8), "\n")
                yield Block(_CODE_FENCE.sub("", text) if "`" in text else text, line, lines, progress())
                line += lines
    except UnicodeDecodeError as error:
        raise BadDataError(f"{NOT_TEXT}, or else it is damaged {encoding} ({error.reason})") from None


def opening(source: FileBytes, size: int, lines: int) -> str:
    """The first whole lines: at least `size` characters and that many lines, if the file is so long."""
    text = ""
    for block in blocks(source):
        text += block.text
        if len(text) >= size and text.count("\n") >= lines:
            end = len(text) - len(text.split("\n", lines)[-1])
            return text[: text.index("\n", max(end, size) - 1) + 1]
    return text


def writable(text: bytes) -> Bytes:
    # A read-only array is another type to numba, and would compile every kernel twice.
    return np.frombuffer(bytearray(text), np.uint8)


def count_byte(data: Bytes, character: str) -> int:
    return int(np.count_nonzero(data == ord(character)))
