"""Telling formats apart by their content, since names of files often mislead."""

import re
from itertools import islice

from occfm_worker.datafiles.chunks import Layout
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.options import DataOptions, Format
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.datafiles.text import opening, wide_encoding

_OPENING_BYTES = 1 << 14
_OPENING_LINES = 200
_BINARY: dict[bytes, Format] = {b"PAR1": "parquet", b"Obj\x01": "avro"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "this is a spreadsheet workbook; save the sheet as CSV",
    b"ARROW1": "this is an Arrow file; save it as Parquet",
    b"version https://git-lfs": "this is only a Git LFS pointer; fetch the data with `git lfs pull`",
}
_LIBSVM_LINE = re.compile(rb"[^\s:,;|]+[ \t]+(qid:\S+[ \t]+)?\d+:[^\s:]+([ \t]|$)", re.IGNORECASE)
_CLOCK_LIKE = re.compile(rb"\S+([ \t]+\d\d?:\d\d)([ \t]+[^:]*)?")
_VW_LINE = re.compile(
    rb"(?:(?:[-+.\d][^\s|;]*|true|false|yes|no)[ \t]+){0,3}(?:'[^\s|]*[ \t]*|[^\s|,;]*)\|", re.I
)


def find_layout(source: FileBytes, options: DataOptions) -> Layout:
    """Imports only the format's own module, as pyarrow alone takes longer to load than a small file."""
    head = source.head(512)
    if not head:
        raise BadDataError("the file is empty")
    found = options.format or _BINARY.get(head[:4])
    text = b""
    if found not in _BINARY.values():
        _refuse_binary(head)
        text = opening(source, _OPENING_BYTES, _OPENING_LINES + (options.header or 0))
        found = found or ("csv" if options.separator else _text_format(text))
    match found:
        case "libsvm":
            from occfm_worker.datafiles.libsvm import Libsvm

            return Libsvm(source)
        case "vw":
            from occfm_worker.datafiles.vw import VowpalWabbit

            return VowpalWabbit(source)
        case "jsonl":
            from occfm_worker.datafiles.jsonl import JsonLines

            return JsonLines(source)
        case "parquet":
            from occfm_worker.datafiles.parquet import Parquet

            return Parquet(source)
        case "avro":
            from occfm_worker.datafiles.container import AvroContainer

            return AvroContainer(source)
    from occfm_worker.datafiles.delimited import Delimited

    return Delimited(source, text, options)


def _refuse_binary(head: bytes) -> None:
    for magic, cause in _REFUSED.items():
        if head.startswith(magic):
            raise BadDataError(cause)
    if head[257:262] == b"ustar":
        raise BadDataError("this is a tar archive; unpack it, and name one file in it")
    controls = len(re.findall(rb"[\x00\x02-\x08\x0e-\x19]", head))
    if controls > len(head) / 25 and not wide_encoding(head):
        raise BadDataError("this is neither text, Parquet nor an Avro container")


def _text_format(text: bytes) -> Format:
    stripped = (line.strip() for line in text.replace("\xa0".encode(), b" ").split(b"\n"))
    lines = list(
        islice((line for line in stripped if line and not line.startswith((b"#", b"//"))), _OPENING_LINES)
    )
    if not lines:
        raise BadDataError("there are no rows of data, only blank lines and comments")
    if re.match(rb"<(!doctype|html|\?xml)", lines[0], re.IGNORECASE):
        raise BadDataError("this is a web page or XML, not data; did a download fail?")
    objects = sum(line.startswith(b"{") for line in lines)
    if lines[0].startswith(b"{") or re.match(rb"\[\s*(\{|$)", lines[0]) or 2 * objects > len(lines):
        return "jsonl"
    if 2 * sum(bool(_VW_LINE.match(line[:200])) for line in lines) > len(lines) and not _piped_table(lines):
        return "vw"
    pairs = [line for line in lines if _LIBSVM_LINE.match(line)]
    worded = sum(len(line.split(None, 1)) > 1 for line in lines)
    if 2 * len(pairs) >= max(worded, 1) and not all(map(_CLOCK_LIKE.fullmatch, pairs)):
        return "libsvm"
    return "csv"


def _piped_table(lines: list[bytes]) -> bool:
    """Vowpal Wabbit has a space between a namespace and its features. `1|a|b` and `1 | a | b` have none."""
    sections = [section for line in lines for section in line.split(b"|")[1:]]
    if sum(b" " in section.strip() or b":" in section for section in sections) > 0.6 * len(sections):
        return False
    return 2 * sum(line.count(b"|") > 1 or b" " not in line for line in lines) > len(lines)
