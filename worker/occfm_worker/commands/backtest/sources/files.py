"""A data file, test-then-train, with its labels at once or a number of events late."""

from collections.abc import Iterator

from occfm_worker.commands.backtest.source import Names, Origin, Step
from occfm_worker.datafiles.batch import FileBatch
from occfm_worker.datafiles.delay import delayed, window_for
from occfm_worker.datafiles.reader import DataFile
from occfm_worker.engine.records import Events, StepInput
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.section import format_duration


class FileSource:
    def __init__(self, data: DataFile, delay: int, *, in_time_order: bool) -> None:
        self._data, self._delay = data, delay
        self._names: Names = lambda partition, row: {}
        layout, *roles = (line.strip().partition(": ") for line in data.describe())
        self.origin = Origin(
            str(data.path),
            {"format": layout[2]} | {role: columns for role, _, columns in roles},
            real_times=in_time_order and not delay,
            delay=f"Each label came {delay:,} events late." if delay else "Each label came with its event.",
        )

    def overrides(self, labels: LabelSettings) -> list[str]:
        """The settings that the file decides. Its rows are distinct, and none may miss its label."""
        task = f"task={self._data.task}"
        if not self._delay:
            return [task, "labels.mode=inline", "labels.window=0s"]
        window, room = format_duration(window_for(self._delay)), max(labels.max_pending, 2 * self._delay)
        return [task, "labels.mode=explicit", f"labels.window={window}", f"labels.max_pending={room}"]

    def steps(self) -> Iterator[Step]:
        events = map(self._note, self._data.batches())
        inputs = delayed(events, self._delay) if self._delay else (StepInput({0: e}, {}) for e in events)
        for given in inputs:
            yield Step(given, self._names)

    def _note(self, batch: FileBatch) -> Events:
        self.origin.progress = batch.progress
        self._names = lambda _, row: batch.names(row)
        return batch.events
