"""`occfm run`."""

from typing import Annotated

import typer

from worker.cli.options import Config, Overrides
from worker.cli.signals import stop_on_signal


def run(
    config: Config = None,
    overrides: Overrides = None,
    accept_gap: Annotated[
        bool, typer.Option("--accept-gap", help="Go on even though records that recovery needs are gone.")
    ] = False,
) -> None:
    """Score events and learn from their labels, until SIGTERM or Ctrl-C."""
    stop = stop_on_signal()

    from worker.monitoring.logs import configure_logging
    from worker.settings import load_settings

    settings = load_settings(config, overrides or [])
    configure_logging(settings.log)

    from worker.service import Worker

    Worker(settings, accept_gap=accept_gap).run(stop)
