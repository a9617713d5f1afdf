"""What `occfm backtest` was asked to do, and the checks that need no data."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from occfm_worker.datafiles.options import DataOptions
from occfm_worker.errors import UsageError
from occfm_worker.formats.export import export_folder
from occfm_worker.formats.model_name import check_model_name


@dataclass(frozen=True)
class BacktestRequest:
    """The flags of one backtest. Building one raises `UsageError` if they do not go together.

    Each field is the flag of that name, but for `start` (--from), `end` (--to) and `overrides` (--set).
    """

    data: Path | Sequence[str] = ()
    data_options: DataOptions = field(default_factory=DataOptions)
    config: Path | None = None
    overrides: Sequence[str] = ()
    start: str | None = None
    end: str | None = None
    journal: bool = False
    checkpoint: str | None = None
    shard: int = 0
    compare: Sequence[str] = ()
    sweep: Sequence[str] = ()
    by: Sequence[str] = ()
    optimal: bool = False
    fail_if_worse_than: Sequence[str] = ()
    report: Path | None = None
    predictions: Path | None = None
    save_model: Path | None = None
    export: Path | None = None

    def __post_init__(self) -> None:
        """A flag that would be ignored is an error, and so is a file that could not be written at the end."""
        if not self.data and not self.config:
            raise UsageError("give --data FILE to replay a file, or --config FILE to replay the topics")
        range_flags = {"--from": self.start, "--to": self.end, "--export": self.export}
        if self.data:
            _refuse(range_flags | {"--journal": self.journal}, "is for topics, so it cannot go with --data")
        else:
            self.refuse_file_flags("topics are described by `input` in the settings")
        if self.journal:
            candidate_flags = {
                "--compare": self.compare,
                "--sweep": self.sweep,
                "--optimal": self.optimal,
                "--by": self.by,
            }
            _refuse(
                range_flags | candidate_flags, "cannot go with --journal, which repeats a live run as it was"
            )
        if not self.journal and self.checkpoint is None:
            _refuse({"--shard": self.shard}, "needs --journal or --checkpoint")
        if self.predictions and self.predictions.suffix.lower() not in (".csv", ".parquet"):
            raise UsageError(f"--predictions writes a .csv or a .parquet file, not {self.predictions.name}")
        self._check_outputs()

    @property
    def sources(self) -> list[str]:
        """The paths, globs and URLs of `--data`."""
        return [str(self.data)] if isinstance(self.data, Path) else list(self.data)

    @property
    def local_sources(self) -> list[Path]:
        """Those of `sources` that are not URLs."""
        return [Path(source) for source in self.sources if "://" not in source]

    def refuse_file_flags(self, reason: str) -> None:
        """Raises `UsageError`, with this reason, if any flag that describes a data file is given."""
        is_given: dict[str, object] = {
            f"--{option.name.replace('_', '-')}": getattr(self.data_options, option.name) != option.default
            for option in fields(DataOptions)
            if option.name != "task"
        }
        _refuse(is_given, f"is for data files: {reason}")

    def _check_outputs(self) -> None:
        flag_of_path = {source.resolve(): "--data" for source in self.local_sources}
        data_folders = [path for path in flag_of_path if path.is_dir() and not export_folder(path)]
        if self.config:
            flag_of_path[self.config.resolve()] = "--config"
        outputs = {
            "--report": self.report,
            "--predictions": self.predictions,
            "--save-model": self.save_model,
            "--export": self.export,
        }
        for flag, path in outputs.items():
            if path is None:
                continue
            resolved = path.resolve()
            if resolved in flag_of_path:
                raise UsageError(f"{flag} would overwrite {path}, which {flag_of_path[resolved]} names")
            flag_of_path[resolved] = flag
            if any(resolved.is_relative_to(folder) for folder in data_folders):
                raise UsageError(f"{flag} would put {path} among the files of --data")
            _require_writable(flag, path)
        if self.save_model:
            check_model_name(self.save_model)


def _require_writable(flag: str, path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"{flag}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{flag}: not allowed to write {path}")
    if flag == "--export":
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(f"--export takes a new or empty folder, and {path} is neither")
    elif path.is_dir():
        raise UsageError(f"{flag} takes a file, and {path} is a folder")


def _refuse(flags: dict[str, object], reason: str) -> None:
    """Raises `UsageError` for the first of these flags that has a value."""
    for flag, value in flags.items():
        if value:
            raise UsageError(f"{flag} {reason}")
