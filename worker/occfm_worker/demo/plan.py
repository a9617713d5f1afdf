"""Turns the flags of `occfm demo` into a stream of events and the settings of its worker."""

from collections.abc import Sequence
from dataclasses import replace

from occfm.solvers.learner import Task
from occfm_worker.datafiles.options import USUAL_DELAY, DataOptions
from occfm_worker.datafiles.reader import open_data
from occfm_worker.demo.settings import demo_settings, labels_asked
from occfm_worker.feed.streams import GeneratedClicks, at_own_times

_GENERATED_EVENTS = 200_000


class DemoPlan:
    """What one demo runs on: the data in `files` or, with none, generated clicks."""

    def __init__(
        self, files: Sequence[str], options: DataOptions, limit: int | None, overrides: Sequence[str]
    ) -> None:
        if labels_asked("classification", overrides).mode == "inline" and options.label_time is None:
            options = replace(options, label_delay=0)
        self.label_delay: int | None = USUAL_DELAY if options.label_delay is None else options.label_delay
        """In events, or None if the file says when each label became known."""
        self.limit = limit
        """The most events to send."""
        self.data = open_data(files, options) if files else None
        self._clicks: GeneratedClicks | None = None
        if self.data:
            task: Task = self.data.task
            self.batches = self.data.batches()
            self.description = [*self.data.describe(), self.data.timeline.order.describe()]
            self.label_delay = self.data.timeline.label_delay(USUAL_DELAY)
        else:
            self.limit = limit or _GENERATED_EVENTS
            self._clicks = GeneratedClicks(self.limit)
            task = options.task or "classification"
            self.batches = self._clicks.batches()
            self.description = [
                f"{self.limit:,} generated ad views. Users click on items that suit their tastes."
            ]

        if self.label_delay is None:
            assert self.data is not None
            if "mode" not in labels_asked(task, overrides).model_fields_set:
                overrides = [*overrides, f"labels.mode={self.data.label_mode}"]
            span = self.data.timeline.span(labels_asked(task, overrides).mode)
            self.settings = demo_settings(task, span, overrides)
            self.batches = at_own_times(self.batches, span)
            self.description += [
                self.data.timeline.describe_label_times(self.settings.labels),
                *span.warnings(),
            ]
        else:
            self.settings = demo_settings(task, self.label_delay, overrides)

    def true_loss(self, examples: int) -> float | None:
        """The log loss of the true chances behind generated clicks, if a run's examples were all of them."""
        if self._clicks and self.settings.task == "classification" and self._clicks.made == examples:
            return self._clicks.true_loss
        return None
