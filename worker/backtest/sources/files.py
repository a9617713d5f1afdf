"""A data file, test-then-train, with its labels at once or a number of events late."""

from collections.abc import Iterator

from worker.backtest.source import Names, Origin, Step
from worker.codec.files.batch import FileBatch
from worker.codec.files.reader import DataFile
from worker.engine.records import Events, StepInput
from worker.engine.settings import LabelSettings
from worker.feed.delay import delayed, window_for
from worker.section import format_duration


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
