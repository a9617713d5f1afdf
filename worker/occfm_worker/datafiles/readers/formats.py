"""Telling formats apart by their content, since names of files often mislead."""

import importlib
import re
from itertools import islice

from occfm_worker.datafiles.faults import BadDataError, NoRowsError
from occfm_worker.datafiles.inference.times import is_date
from occfm_worker.datafiles.options import DataOptions, Format
from occfm_worker.datafiles.row_groups import FileReader
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.datafiles.text import opening

_HEAD_BYTES = 512
_OPENING_BYTES = 1 << 14
OPENING_LINES = 200
"""So many lines decide the format."""
_READERS: dict[Format, tuple[str, str]] = {
    "csv": ("delimited", "Delimited"),
    "libsvm": ("libsvm", "Libsvm"),
    "libffm": ("libsvm", "Libffm"),
    "vw": ("vw", "VowpalWabbit"),
    "jsonl": ("jsonl", "JsonLines"),
    "parquet": ("parquet", "Parquet"),
    "avro": ("avro_container", "AvroContainer"),
}
"""Each format's module and class. Only one is imported, as pyarrow takes longer to load than a small file."""
_BINARY: dict[bytes, Format] = {b"PAR1": "parquet", b"Obj\x01": "avro"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "this is a spreadsheet workbook; save the sheet as CSV",
    b"ARROW1": "this is an Arrow file; save it as Parquet",
    b"version https://git-lfs": "this is only a Git LFS pointer; fetch the data with `git lfs pull`",
    rb"(?s).{257}ustar": "this is a tar archive; unpack it",
}
"""Patterns for the first bytes of files that users mistake for data."""
_CONTROL_CHARACTER = re.compile(r"[\x00\x02-\x08\x0e-\x19]")
"""Those that no text has many of. Hive parts its cells with \\x01."""
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?"
_SPARSE_LABEL = rf"(?:{_NUMBER}(?:,\d+)*|[^\W\d][\w-]*)"
_SPARSE_VALUE = r"[^\s:,;|]+(?:,\d+)?"
_SPARSE_LINES: dict[Format, re.Pattern[str]] = {
    "libsvm": re.compile(rf"{_SPARSE_LABEL}(?:[ \t]+(?:qid|\d+):{_SPARSE_VALUE})+", re.IGNORECASE),
    "libffm": re.compile(rf"{_SPARSE_LABEL}(?:[ \t]+\d+:\d+:{_SPARSE_VALUE})+", re.IGNORECASE),
}
"""Whole lines, less any comment."""
_TIMES_OF_DAY = re.compile(r"\S+[ \t]+\d\d?:\d\d(:\d\d)?(,\d+)?([ \t]+\d\d:[0-5]\d(:[0-5]\d)?)*")
"""A table's row whose cells from the second on are times of day, which look like `index:value`."""
_VW_LINE = re.compile(
    rf"(?:(?:{_NUMBER}(?::\S+)?|true|false|yes|no)[ \t]+){{0,3}}(?:'[^\s|]*[ \t]*|[^\s|,;]*)\|", re.IGNORECASE
)
"""Up to three numbers, perhaps a tag, and then a bar."""
_CELL_IN_BRACES = re.compile(r"\{[^{}]*\}[\t,;|]\s*[^\s{]")
"""The start of a table's row whose first cell is a GUID or an object."""
_COLUMN_NAME = re.compile(r'"?([^\W\d][^|]*)?')


def find_reader(source: FileBytes, options: DataOptions, first: FileReader | None = None) -> FileReader:
    """The reader for a file's format. Of several files, all must have the format of the `first`."""
    with source.open() as (data, _):
        head = data.read(_HEAD_BYTES)
    if not head:
        raise NoRowsError("the file is empty")
    file_format = options.format or _BINARY.get(head[:4])
    text = "" if file_format in _BINARY.values() else _opening_text(source, head, options)
    is_guessed = file_format is None and not options.separator
    if file_format is None:
        file_format = _text_format(text) if is_guessed else "csv"
    if first and file_format != first.format:
        raise BadDataError(
            f"this looks like {file_format}, but the first file like {first.format}; "
            "choose files with a glob, or give --format"
        )
    module, name = _READERS[file_format]
    kind = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    reader: FileReader = kind(source, text, options, first) if file_format == "csv" else kind(source)
    reader.format = file_format
    reader.is_guessed = is_guessed
    return reader


def _opening_text(source: FileBytes, head: bytes, options: DataOptions) -> str:
    for magic, cause in _REFUSED.items():
        if re.match(magic, head):
            raise BadDataError(cause)
    text = opening(source, _OPENING_BYTES, OPENING_LINES + (options.header or 0))
    start = text[:_HEAD_BYTES]
    if len(_CONTROL_CHARACTER.findall(start)) > len(start) / 25:
        raise BadDataError(
            "this is neither text, Parquet nor an Avro container; "
            "if it is UTF-16 with no byte-order mark, save it as UTF-8"
        )
    return text


def _text_format(text: str) -> Format:
    """The format that most of the first lines have, comments aside."""
    stripped = (line.strip() for line in text.replace("\xa0", " ").split("\n"))
    content = (line for line in stripped if line and not line.startswith(("#", "//")))
    lines = list(islice(content, OPENING_LINES))
    if not lines:
        raise NoRowsError("there are no rows of data, only blank lines and comments")
    if re.match(r"<(!doctype|html|\?xml)", lines[0], re.IGNORECASE):
        raise BadDataError("this is a web page or XML, not data; did a download fail?")

    is_object = [line.startswith("{") and not _CELL_IN_BRACES.match(line) for line in lines]
    if is_object[0] or re.match(r"\[\s*(\{|$)", lines[0]) or 2 * sum(is_object) > len(lines):
        return "jsonl"
    if _has_header(lines):
        return "csv"
    barred = sum(bool(_VW_LINE.match(line[:200])) for line in lines)
    if 2 * barred > len(lines) and not _is_piped_table(lines):
        return "vw"
    uncommented = [line.partition("#")[0].rstrip() for line in lines]
    # A sparse row that has only its label tells nothing.
    with_features = sum(len(line.split(None, 1)) > 1 for line in uncommented)
    for sparse_format, pattern in _SPARSE_LINES.items():
        sparse = list(filter(pattern.fullmatch, uncommented))
        if 2 * len(sparse) >= max(with_features, 1) and not all(map(_TIMES_OF_DAY.fullmatch, sparse)):
            return sparse_format
    return "csv"


def _has_header(lines: list[str]) -> bool:
    """Whether the first line is names, with a separator that most lines have just as often."""
    for separator in ",\t;|":
        names = lines[0].split(separator)
        # Between bars, a space is Vowpal Wabbit's.
        if len(names) < 2 or (separator == "|" and " " in lines[0]):
            continue
        as_wide = sum(line.count(separator) == len(names) - 1 for line in lines[1:])
        if 2 * as_wide >= len(lines) and all(map(_COLUMN_NAME.fullmatch, names)):
            return True
    return False


def _is_piped_table(lines: list[str]) -> bool:
    """Vowpal Wabbit has a space between a namespace and its features. `1|a|b` and `1 | a | b` have none."""
    sections = [section for line in lines for section in line.split("|")[1:]]
    like_namespaces = sum(
        (" " in section.strip() or ":" in section) and not is_date(section.strip()) for section in sections
    )
    if like_namespaces > 0.6 * len(sections):
        return False
    like_rows = sum(line.count("|") > 1 or " " not in line for line in lines)
    return 2 * like_rows > len(lines)
