"""`occfm feed`."""

import math
import time
from dataclasses import replace
from typing import Annotated

import typer

from occfm_worker.commands.data_options import (
    Data,
    EventCount,
    refuse_without_file,
    with_data_flags,
)
from occfm_worker.commands.options import Config, Overrides, settings_of
from occfm_worker.commands.signals import stop_on_signal
from occfm_worker.datafiles.options import USUAL_DELAY, DataOptions
from occfm_worker.errors import UsageError


@with_data_flags
def feed(
    data_options: DataOptions,
    file: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="As --data. Without either: generated clicks, without end."),
    ] = None,
    sources: Data = None,
    config: Config = None,
    overrides: Overrides = None,
    rate: Annotated[float | None, typer.Option(metavar="N", help="The most events a second.")] = None,
    events: EventCount = None,
) -> None:
    """Publish a data file as events and delayed labels, to the topics that the settings name."""
    if rate is not None and not 1e-3 <= rate < math.inf:
        raise UsageError("--rate must be a number of events a second, from 0.001 up")
    files = [*(sources or ()), *(file or ())]
    if not files:
        refuse_without_file(data_options)
    stop = stop_on_signal()

    from occfm_worker.monitoring.logs import configure_logging

    settings = settings_of(config, overrides)
    configure_logging(settings.log)
    task = data_options.task or settings.task
    if task != settings.task and (config or "task" in settings.model_fields_set):
        raise UsageError(
            f'the worker\'s task is {settings.task}; for {task}, set task = "{task}" in the settings'
        )

    from rich.console import Console
    from rich.progress import Progress

    from occfm_worker.commands.terminal import plain
    from occfm_worker.datafiles.delay import TimeSpan
    from occfm_worker.datafiles.reader import open_data
    from occfm_worker.feed.feeder import Feeder
    from occfm_worker.feed.streams import GeneratedClicks

    if settings.labels.mode == "inline" and data_options.label_time is None:
        data_options = replace(data_options, label_delay=0)
    data = open_data(files, replace(data_options, task=task)) if files else None
    console = Console(stderr=True, soft_wrap=True)
    for line in [*data.describe(), data.timeline.order.describe()] if data else ["A generated click stream."]:
        console.print(plain(line))
    delay: int | TimeSpan = USUAL_DELAY if data_options.label_delay is None else data_options.label_delay
    if data and data.timeline.label_delay(USUAL_DELAY) is None:
        delay = data.timeline.span(settings.labels.mode)
    feeder = Feeder(settings, delay, rate, may_keep_times=data_options.label_time is not None)
    for note in feeder.notes:
        console.print(plain(note))

    sent = feeder.publisher
    began_s = time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=1.0 if data or events else None)

        def show(fraction: float) -> None:
            progress.update(bar, completed=fraction, description=f"{sent.events:,} events")

        feeder.run((data or GeneratedClicks(events)).batches(), events, stop, show)
    seconds = time.monotonic() - began_s

    if data:
        console.print(f"  skipped: {data.skipped()}")
        for warning in data.warnings():
            console.print(plain(f"Warning: {warning}", "yellow"))
    published = f"{sent.events:,} events to {settings.topic_names.features}"
    if settings.labels.mode != "inline":
        published += f" and {sent.labels:,} labels to {settings.topic_names.labels}"
    print(f"Published {published} in {seconds:.1f} s. Their ids are {feeder.id_prefix}1 and on.")
