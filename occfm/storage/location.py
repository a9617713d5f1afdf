"""A folder or file on disk or behind an fsspec URL, to read from. No error shows its credentials."""

import contextlib
import functools
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from occfm.storage.model_file import ModelFileError, read_state
from occfm.storage.state import State

_SCRATCH_PREFIX = "occfm-transfer-"
_ABANDONED_AFTER_S = 3600
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|\?[^\s'\"]*=[^\s'\"]*")
# Each part of a file that is under way is in memory, and these clients would move ten or more at once.
_ONE_PART_AT_A_TIME = {"max_concurrency": 1}
# Callers retry for as long as an outage lasts, and must show meanwhile that they are alive.
_S3_DEFAULTS = _ONE_PART_AT_A_TIME | {"config_kwargs": {"retries": {"total_max_attempts": 2}}}
_DEFAULTS_BY_SCHEME: dict[str, Mapping[str, Any]] = {
    **dict.fromkeys(("s3", "s3a"), _S3_DEFAULTS),
    **dict.fromkeys(("az", "abfs", "abfss"), _ONE_PART_AT_A_TIME),
}


class StorageLocation:
    """A folder or a single file, which states are read from.

    The names of files are relative to it, with `/`. The empty name is the location itself.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        """Raises ValueError for a wrong URL or option, and OSError if the storage cannot be reached."""
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        self._secrets = _texts_in(options)
        defaults = _DEFAULTS_BY_SCHEME.get(url.partition("://")[0], {})
        try:
            # Other processes write here too, so a remembered listing would be wrong.
            self._files, root = url_to_fs(url, **{**defaults, **options, "use_listings_cache": False})
        except ImportError as error:
            hint = "install occfm[s3]" if defaults is _S3_DEFAULTS else str(error)
            raise ValueError(self._masked(f"cannot open {url}: {hint}")) from None
        except (TypeError, ValueError) as error:
            raise ValueError(self._masked(f"cannot open {url}: {error}")) from None
        except Exception as error:
            raise OSError(self._masked(f"cannot reach {url}: {error}")) from None
        self._root: str = root.rstrip("/")
        self._on_disk = isinstance(self._files, LocalFileSystem)
        self._url = self._root if self._on_disk else _URL_SECRETS.sub("", url).rstrip("/")

    def url(self, name: str = "") -> str:
        """A file's URL without credentials, for messages."""
        return f"{self._url}/{name}" if name else self._url

    def read_state(self, name: str) -> State:
        """Read a file. Raises `ModelFileError`, FileNotFoundError, or another OSError for an outage."""
        try:
            with self._local_copy(name) as path:
                return read_state(path)
        except ModelFileError as error:
            raise type(error)(str(error).replace(str(path), self.url(name))) from None
        except FileNotFoundError:
            raise FileNotFoundError(f"{self.url(name)} does not exist") from None
        except Exception as error:  # Each fsspec back end raises its own client's errors.
            raise OSError(f"cannot read {self.url(name)}: {self._cause(error)}") from None

    def modified_s(self, name: str) -> float | None:
        """When a file was written, in seconds since the epoch. None if its storage does not say."""
        with contextlib.suppress(Exception):
            return float(self._files.modified(self._path(name)).timestamp())
        return None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextlib.contextmanager
    def _local_copy(self, name: str) -> Iterator[Path]:
        if self._on_disk:
            yield Path(self._path(name))
            return
        # Through a file rather than memory, which would hold the model twice.
        with scratch_file() as path:
            self._files.get_file(self._path(name), str(path))
            yield path

    def _cause(self, error: Exception) -> str:
        """An error's text without credentials. Raise it `from None`, or a traceback would show them."""
        return self._masked(getattr(error, "strerror", None) or str(error) or type(error).__name__)

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _URL_SECRETS.sub("", text)


@contextlib.contextmanager
def scratch_file() -> Iterator[Path]:
    """Yield the path for a temporary file, which is removed afterwards."""
    root = Path(tempfile.gettempdir())
    root.mkdir(parents=True, exist_ok=True)  # A cleaner may have removed it.
    _remove_abandoned_scratch(root, hour=int(time.time()) // 3600)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=root) as scratch:
        yield Path(scratch, "file")


@functools.lru_cache(1)
def _remove_abandoned_scratch(root: Path, hour: int) -> None:
    """Remove what killed processes have left. The cache makes this happen once in each `hour`."""
    for folder in root.glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.lstat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(folder)


def _texts_in(options: Mapping[str, Any]) -> list[str]:
    """The values that may be credentials. An endpoint stays readable, since errors need it."""
    texts = []
    for key, value in options.items():
        if isinstance(value, Mapping):
            texts += _texts_in(value)
        elif isinstance(value, str) and value and not re.search("endpoint|host|region", key):
            texts.append(value)
    return sorted(texts, key=len, reverse=True)
