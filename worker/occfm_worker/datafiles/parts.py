"""Files, folders, globs and URLs, as one stream of row groups."""

import glob
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.faults import BadDataError, NoRowsError
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.readers.formats import OPENING_LINES, find_reader
from occfm_worker.datafiles.row_groups import FileReader, RowGroup, text_column
from occfm_worker.datafiles.shaping import Shaper
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.errors import UsageError

_TABLE_LOGS = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")
"""The transaction logs of Delta, Hudi and Iceberg tables."""
_NOT_DATA = re.compile(r"(^|/)(\.|_[^=/]*(/|$)|\+tmp/)|_\$folder\$$|/$")
"""What Spark, Hadoop and Kafka Connect leave beside their files: _SUCCESS, checksums, unfinished work."""


class Part(NamedTuple):
    """One of the files that the user's sources stand for."""

    name: str
    """What messages call it."""
    path: str
    file_system: Any = None
    """fsspec's, unless the file is local."""
    folders: str = ""
    """Those between the folder that was named and the file."""

    @property
    def is_pipe(self) -> bool:
        """Whether it can be read only once, as standard input can."""
        return self.file_system is None and (self.path == "-" or not Path(self.path).is_file())


def shown(source: str) -> str:
    """A path or URL as messages give it, without a password or a signature."""
    return re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*", "", source) if "://" in source else source


class Parts:
    """All the files of some sources, read as one.

    Sources are read in the order given, and the files within each by their paths, with numbers by value.
    """

    def __init__(self, sources: Sequence[str], options: DataOptions, shaper: Shaper | None = None) -> None:
        self._options = options
        self._shaper = shaper
        self.title = ", ".join(map(shown, sources[:3])) + (", ..." if len(sources) > 3 else "")
        self.parts = [part for source in sources for part in _parts_of(source)]
        self.skipped: Counter[str] = Counter()
        """The lines that the latest pass left out, by reason."""
        self.first: FileReader | None = None
        """The reader of the first part that has rows, once a pass has reached it."""
        self._kept: dict[int, FileReader] = {}
        """By the part's number: that reader, and those of pipes, which cannot be opened again."""
        self._current_name = self.parts[0].name
        self._current_reader: FileReader | None = None
        self._current_has_rows = False

    @contextmanager
    def faults_explained(self) -> Iterator[None]:
        """Turns a fault in the data into a `UsageError` that names the part that was read last."""
        try:
            yield
        except BadDataError as fault:
            raise self.explained(fault) from None

    def explained(self, fault: BadDataError) -> UsageError:
        """A fault in the part that was read last, as the user is told of it."""
        reader = self._current_reader
        where = "" if fault.line is None else f", {reader.unit if reader else 'line'} {fault.line}"
        message = f"{self._current_name}{where}: {fault}"
        if reader and reader.is_guessed and self._casts_doubt(fault, reader):
            message += f" (the file was taken for {reader.format}; if it is not, give --format)"
        return UsageError(message)

    def _casts_doubt(self, fault: BadDataError, reader: FileReader) -> bool:
        """Whether a fault may be that of a wrong guess. Rows with named fields have confirmed the format."""
        if (fault.line or 0) > OPENING_LINES:
            return False
        if reader.nested:
            return not self._current_has_rows
        return not (reader.tabular and reader.named)

    def row_groups(self) -> Iterator[RowGroup]:
        """One pass over all the parts. No group is empty."""
        self.skipped = Counter()
        if self._shaper:
            self._shaper.start_pass()
        for number, part in enumerate(self.parts):
            self._current_name = part.name
            self._current_reader = None
            self._current_has_rows = False
            try:
                reader = self._reader(number)
            except NoRowsError:
                if len(self.parts) == 1:
                    raise
                continue
            self._current_reader = reader
            reader.skipped = self.skipped
            for group in reader.row_groups():
                self._current_has_rows = True
                group = self._shaped(group, part, reader)
                if len(group.lines):
                    yield group._replace(progress=(number + group.progress) / len(self.parts))

    def _reader(self, number: int) -> FileReader:
        part = self.parts[number]
        reader = self._kept.get(number) or find_reader(_bytes_of(part), self._options, self.first)
        self.first = self.first or reader
        if reader is self.first or part.is_pipe:
            self._kept[number] = reader
        return reader

    def _shaped(self, group: RowGroup, part: Part, reader: FileReader) -> RowGroup:
        """A mapping's `where` may test a column that only the folders give."""
        if self._shaper is None:
            return _with_folder_columns(group, part)
        exploded = self._shaper.exploded(group, reader)
        return self._shaper.filtered(_with_folder_columns(exploded, part), reader)


def _with_folder_columns(group: RowGroup, part: Part) -> RowGroup:
    """Hive and Spark move a column out of the files, into folders named like `country=NZ`."""
    for name, value in re.findall(r"([^/=]+)=([^/]*)/", part.folders):
        # Kafka Connect's `partition=3` is where a record was, and no field of it.
        if name not in group.columns and name != "partition":
            text = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            in_every_row = cells_of([text]).take(np.zeros(len(group.lines), np.int64))
            group.columns[name] = text_column(name, in_every_row, group.lines)
    return group


def _bytes_of(part: Part) -> FileBytes:
    with _access_explained(part.name, remote=part.file_system is not None):
        if part.file_system:
            # With no block size, HTTP is read as a stream, which needs no ranges.
            as_stream = {"block_size": 0} if _is_http(part.path) else {}
            with part.file_system.open(part.path, **as_stream) as download:
                return FileBytes(download)
        if part.path == "-":
            return FileBytes(sys.stdin.buffer)
        if part.is_pipe:
            with Path(part.path).open("rb") as pipe:
                return FileBytes(pipe)
        return FileBytes(Path(part.path))


def _parts_of(source: str) -> list[Part]:
    """The data files that one path, folder, glob or URL stands for."""
    remote = "://" in source
    with _access_explained(shown(source), remote):
        if not remote and not _is_folder_or_glob(source):
            return [Part(source, source)]
        import fsspec

        if remote:
            system, root = fsspec.url_to_fs(source)
        else:
            system = fsspec.filesystem("file")
            root = Path(source).resolve().as_posix()
        if _is_http(source) or system.isfile(root):
            return [Part(shown(source), root, system)]
        files = _files_below(system, root)
    if any(map(_TABLE_LOGS.search, files.values())):
        raise UsageError(
            f"{shown(source)}: this is a Delta, Hudi or Iceberg table, whose folder also keeps deleted rows; "
            "export it as Parquet"
        )
    data_files = {file: folders for file, folders in files.items() if not _NOT_DATA.search(folders)}
    if not data_files:
        raise UsageError(f"{shown(source)}: there is no data file here")
    if not remote:
        return [Part(file, file, None, folders) for file, folders in data_files.items()]
    return [
        Part(shown(system.unstrip_protocol(file)), file, system, folders)
        for file, folders in data_files.items()
    ]


def _is_folder_or_glob(source: str) -> bool:
    return Path(source).is_dir() or (glob.has_magic(source) and not Path(source).exists())


def _is_http(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def _files_below(system: Any, root: str) -> dict[str, str]:
    """The files of a folder or a glob in order, each with its path from the folder that the user named."""
    if system.isdir(root):
        named_folder = system.info(root)["name"].rstrip("/") + "/"
        files = system.find(root)
    else:
        named_folder = re.sub(r"[^/]*[*?[].*", "", root)
        files = [file for match in system.glob(root) for file in system.find(match)]
    return {file: file.removeprefix(named_folder) for file in sorted(files, key=_natural_order)}


def _natural_order(path: str) -> list[str | int]:
    """A key by which `part-2` comes before `part-10`."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", path))]


@contextmanager
def _access_explained(name: str, remote: bool) -> Iterator[None]:
    """Turns a failure to list or open a file into a `UsageError` of one line, with no secret in it."""
    try:
        yield
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        if not (remote or isinstance(error, OSError)):
            raise
        cause = "no such file" if remote and isinstance(error, FileNotFoundError) else str(error)
        cause = getattr(error, "strerror", None) or re.sub(r"\S+://\S+", lambda url: shown(url[0]), cause)
        raise UsageError(f"{name}: {' '.join(cause.split()) or type(error).__name__}") from None
