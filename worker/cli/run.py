"""`occfm run`."""

import signal
import threading
from typing import Annotated

import typer

from worker.cli.options import Config, Overrides


def run(
    config: Config = None,
    overrides: Overrides = None,
    accept_gap: Annotated[
        bool, typer.Option("--accept-gap", help="Go on even though records that recovery needs are gone.")
    ] = False,
) -> None:
    """Score events and learn from their labels, until SIGTERM or Ctrl-C."""
    stop = threading.Event()

    def on_signal(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once, which is safe.

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)

    from worker.monitoring.logs import configure_logging
    from worker.settings import load_settings

    settings = load_settings(config, overrides or [])
    configure_logging(settings.log)

    from worker.service import Worker

    Worker(settings, accept_gap=accept_gap).run(stop)
