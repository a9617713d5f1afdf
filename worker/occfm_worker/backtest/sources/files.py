"""A data file, test-then-train, with its labels at once, a number of events late, or at their own times."""

from collections.abc import Iterator

from occfm.features.field_reader import Knows
from occfm.features.signature import Field, Signature
from occfm_worker.backtest.source import SourceInfo, SourceStep, StepNamer
from occfm_worker.codecs.mapping import feature_mapping, fitted_to_mapping
from occfm_worker.datafiles.batch import FileBatch
from occfm_worker.datafiles.delay import delayed, unset
from occfm_worker.datafiles.reader import DataFile
from occfm_worker.engine.records import Events, StepInput
from occfm_worker.settings.engine import LabelSettings


class FileSource:
    """A `RecordSource` that gives a file's rows as the events of one partition.

    `delay` counts events, and is None for the file's label times. `labels` are what the user's
    settings say.
    """

    def __init__(self, data: DataFile, delay: int | None, labels: LabelSettings) -> None:
        self.signature = data.signature
        self._data = data
        self._delay = delay
        if labels.mode == "implicit":
            self._mode = "implicit"
        else:
            self._mode = "inline" if delay == 0 else "explicit"
        self._names: StepNamer = lambda partition, row: {}
        """For the batch that was read last."""
        real_times = data.timeline.order.by_time and (delay is None or self._mode == "inline")
        self.info = SourceInfo(
            data.title, self._facts(), real_times=real_times, own_ids=True, position=data.position
        )
        self.overrides = [f"task={data.task}", f"labels.mode={self._mode}"]
        """The settings that the file decides. Its rows are distinct, and none may miss its label."""
        if delay is None:
            span = data.timeline.span(self._mode)
            self.overrides += span.overrides(labels)
            self.info.warnings += span.warnings()
            if labels.learn == "early" and not labels.learns_early:
                self.info.warnings.append("labels.learn has no effect without --set labels.mode=implicit.")
        else:
            # Events are stamped a millisecond apart. An implicit outcome is learned when its window closes,
            # so that must be just when it is due, while an explicit label must come before then.
            window_ms = delay + 2 if self._mode == "explicit" else delay
            self.overrides += unset(labels, window_ms, 2 * delay)
            when = f"{delay:,} events late" if delay else "with its event"
            self.info.delay = f"Each label came {when}."

    def read_as(self, signature: Signature, knows: Knows) -> None:
        followed = self._data.followed_mapping

        def fit(field: Field) -> Field | None:
            return fitted_to_mapping(field, followed.features) if followed else field

        self._data.read_as(signature, knows, fit)
        self.info.facts = self._facts()

    def note_decisions(self, labels: LabelSettings) -> None:
        """Puts the order of the rows and the timing of the labels in `info`, given the final settings."""
        timing = self.info.delay or self._data.timeline.describe_label_times(labels)
        self.info.notes = [self._data.timeline.order.describe(), timing]
        self.info.extras["data"] = self._data.decisions(self._delay, labels)

    def steps(self) -> Iterator[SourceStep]:
        self._data.inherited_position = self.info.position
        self._data.copy = self.info.copies
        batches = map(self._events_of, self._data.batches())
        if self._mode == "inline":
            steps: Iterator[StepInput] = (StepInput({0: events}, {}) for events in batches)
        else:
            steps = delayed(batches, self._delay, self._mode)
        for inputs in steps:
            yield SourceStep(inputs, self._names)
        self.info.names_lists = self._data.names_lists
        self.info.facts["skipped"] = self._data.skipped()
        self.info.warnings += self._data.warnings()
        self.info.several_types = self._data.has_several_types()
        followed = self._data.followed_mapping
        self.info.mapping = feature_mapping(followed) if followed else self._data.own_mapping()

    def _facts(self) -> dict[str, str]:
        """The lines of the file's description, as "name: text", of which the first is about its format."""
        format_line, *other_lines = (line.strip() for line in self._data.describe())
        facts = {"format": format_line.rpartition(": ")[2]}
        for line in other_lines:
            name, _, text = line.partition(": ")
            facts[name] = text
        return facts

    def _events_of(self, batch: FileBatch) -> Events:
        """Also makes this batch the one that the progress and the names refer to."""
        self.info.progress = batch.progress
        self._names = lambda _, row: batch.names(row)
        return batch.named_events() if self.info.needs_fields else batch.events
