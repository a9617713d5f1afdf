"""`occfm dead-letters`."""

import json
from typing import Annotated

import typer

from occfm_worker.commands.options import Config, Json, Overrides

dead_letters = typer.Typer(no_args_is_help=True, help="Count and replay the records that could not be used.")


@dead_letters.command("list")
def list_letters(config: Config = None, overrides: Overrides = None, as_json: Json = False) -> None:
    """Count the dead letters by reason, and say what these settings would make of them."""
    from occfm_worker.commands.dead_letters.listing import listing, print_listing
    from occfm_worker.settings.root import load_settings

    report = listing(load_settings(config, overrides or []))
    if as_json:
        print(json.dumps(report))
    else:
        print_listing(report)


@dead_letters.command()
def replay(
    config: Config = None,
    overrides: Overrides = None,
    wait: Annotated[
        str,
        typer.Option("--wait", metavar="DURATION", help="How long to wait for the shards. 0s only sends."),
    ] = "5m",
    as_json: Json = False,
) -> None:
    """Have the running workers take the dead letters that their settings can now read, each once."""
    from occfm_worker.commands.dead_letters.replaying import replay_letters
    from occfm_worker.settings.root import load_settings

    replay_letters(load_settings(config, overrides or []), wait, as_json=as_json)
