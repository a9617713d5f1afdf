"""The flags of `occfm status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from occfm_worker.commands.options import Config, Json, Overrides, settings_of
from occfm_worker.commands.signals import stop_on_signal

if TYPE_CHECKING:
    from occfm_worker.settings.root import Settings

_PAUSE_S = 2.0


def status(
    config: Config = None,
    overrides: Overrides = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh until Ctrl-C. With --json, print one object a line.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show how the whole application is doing. Exits with status 1 if something needs attention."""
    from occfm_worker.commands.status.printing import status_printer
    from occfm_worker.control.status import application_status

    settings = settings_of(config, overrides)
    reports = _reports_until_stopped(settings) if watch else [application_status(settings)]
    is_healthy = False
    with status_printer(watch=watch, as_json=as_json) as show:
        for report in reports:
            show(report)
            is_healthy = report["healthy"]
    raise typer.Exit(0 if is_healthy else 1)


def _reports_until_stopped(settings: "Settings") -> Iterator[dict[str, Any]]:
    """A report every few seconds. An outage of Kafka is shown as a problem, and does not end the watch."""
    from occfm_worker.control.status import application_status, unknown_status
    from occfm_worker.kafka.admin import BrokerUnavailable

    stop = stop_on_signal()
    while not stop.is_set():
        try:
            yield application_status(settings)
        except BrokerUnavailable as error:
            yield unknown_status(settings, error)
        stop.wait(_PAUSE_S)
