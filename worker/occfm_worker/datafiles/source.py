"""A file's bytes, with any compression undone."""

import bz2
import gzip
import lzma
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from occfm_worker.datafiles.faults import BadDataError, listed

_MAGIC = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # The skippable frame with which pzstd begins.
    b"\xfd7zXZ\x00": "xz",
    b"PK\x03\x04": "zip",
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class Stream(NamedTuple):
    data: IO[bytes]
    stored: IO[bytes]
    stored_size: int

    def progress(self) -> float:
        return min(self.stored.tell() / max(self.stored_size, 1), 1.0)


class FileBytes:
    """Can be opened any number of times. A pipe is first copied to a temporary file to allow that."""

    def __init__(self, path: Path) -> None:
        try:
            self._path = self._copy_of_pipe(path) if str(path) == "-" or not path.is_file() else path
            with self._path.open("rb") as file:
                head = file.read(8)
        except IsADirectoryError:
            raise BadDataError("this is a folder; name one file in it") from None
        except OSError as error:
            raise BadDataError(error.strerror or str(error)) from None
        self.compression = next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)

    def _copy_of_pipe(self, path: Path) -> Path:
        if str(path) == "-":
            return self._copied(sys.stdin.buffer)
        with path.open("rb") as pipe:
            return self._copied(pipe)

    def _copied(self, data: IO[bytes]) -> Path:
        folder = tempfile.mkdtemp(prefix="occfm-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with (path := Path(folder, "data")).open("wb") as copy:
            shutil.copyfileobj(data, copy)
        return path

    def plain_path(self) -> Path:
        """For formats that must seek."""
        if not self.compression:
            return self._path
        with self.open() as stream:
            return self._copied(stream.data)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.data.read(size)

    @contextmanager
    def open(self) -> Iterator[Stream]:
        try:
            with self._path.open("rb") as stored, self._unpacked(stored) as data:
                yield Stream(data, stored, self._path.stat().st_size)
        except _DAMAGE as error:
            what = f"the {self.compression} data" if self.compression else "the file"
            raise BadDataError(f"{what} is cut short or damaged ({str(error).strip()})") from None

    def _unpacked(self, stored: IO[bytes]) -> Any:
        match self.compression:
            case "gzip":
                return gzip.GzipFile(fileobj=stored)
            case "bz2":
                return bz2.BZ2File(stored)
            case "xz":
                return lzma.LZMAFile(stored)
            case "zstd":
                import pyarrow

                return pyarrow.CompressedInputStream(pyarrow.PythonFile(stored, "r"), "zstd")
            case "zip":
                return _only_member(zipfile.ZipFile(stored))
        return stored


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if "xl/workbook.xml" in names or "content.xml" in names:
        raise BadDataError("this is a spreadsheet workbook; save the sheet as CSV")
    if len(names) != 1:
        raise BadDataError(f"the zip archive holds {len(names)} files ({listed(names, 4)}); unpack one")
    try:
        return archive.open(names[0])
    except (RuntimeError, NotImplementedError) as error:
        raise BadDataError(f"the zip archive cannot be opened ({error}); unpack it first") from None
