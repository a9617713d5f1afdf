"""`occfm serve`."""

from typing import Annotated

import typer

from occfm_worker.commands.options import Config, Overrides, settings_of
from occfm_worker.commands.signals import stop_on_signal


def serve(
    config: Config = None,
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="FILE", help="Serve this model file (path or URL), and follow nothing."
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option("--port", min=0, max=65_535, metavar="N", help="In place of serve.port.")
    ] = None,
) -> None:
    """Score over HTTP with the models that workers publish, until SIGTERM or Ctrl-C."""
    stop = stop_on_signal()

    from occfm_worker.monitoring.logs import configure_logging

    if port is not None:
        overrides = [*(overrides or []), f"serve.port={port}"]
    settings = settings_of(config, overrides)
    configure_logging(settings.log)

    from occfm_worker.serving.server import run_server

    run_server(settings, model, stop)
