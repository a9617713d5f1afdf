"""The entry point: the list of commands, and how failures become exit statuses."""

import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from occfm_worker.commands.backtest.cli import backtest
from occfm_worker.commands.check.cli import check
from occfm_worker.commands.dead_letters.cli import dead_letters
from occfm_worker.commands.demo.cli import demo
from occfm_worker.commands.feed import feed
from occfm_worker.commands.init import init
from occfm_worker.commands.model.cli import model
from occfm_worker.commands.reshard import reshard
from occfm_worker.commands.run import run
from occfm_worker.commands.serve import serve
from occfm_worker.commands.status.cli import status
from occfm_worker.errors import WorkerError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"occfm {metadata.version('occfm')}")
        raise typer.Exit


@app.callback()
def occfm(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An online factorization machine that learns from Kafka, exactly once."""


app.command()(demo)
app.command()(init)
app.command()(run)
app.command()(status)
app.command()(serve)
app.command()(feed)
app.command()(backtest)
app.command()(check)
app.command()(reshard)
app.add_typer(model, name="model")
app.add_typer(dead_letters, name="dead-letters")


def main() -> None:
    """Runs the command line. A `WorkerError` ends it with one line and that error's exit status."""
    # BLAS threads only spin on matrices this small, and their number would change the model's last bits.
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Users' text may hold letters that the console's code page lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="occfm")
    except WorkerError as error:
        from occfm_worker.monitoring.logs import report_failure

        report_failure(str(error))
        sys.exit(error.exit_status)
