"""`occfm check`."""

import typer

from worker.cli.options import Config, Overrides


def check(config: Config = None, overrides: Overrides = None) -> None:
    """Try the settings against the cluster, and say how to mend what fails. Changes nothing."""
    from rich.console import Console

    from worker.check.findings import counted
    from worker.check.steps import Checkup
    from worker.settings import load_settings

    console = Console(highlight=False)
    checkup = Checkup(load_settings(config, overrides or []), console)
    checkup.run()
    failures = checkup.tally["FAILED"]
    verdict = "Not ready" if failures else "Ready to run"
    console.print(
        f"\n{verdict}: {counted(failures, 'failure')}, {counted(checkup.tally['warning'], 'warning')}."
    )
    raise typer.Exit(1 if failures else 0)
