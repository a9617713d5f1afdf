"""`occfm model`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from occfm_worker.commands.options import Config, Json, Overrides
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command

model = typer.Typer(no_args_is_help=True, help="Inspect, export, freeze and roll back the model.")

_WHICH = "A version, or a model file's path or URL. By default the newest version."

Shard = Annotated[int, typer.Option("--shard", min=0, metavar="N", help="Whose versions are meant.")]
Which = Annotated[str | None, typer.Option("--version", metavar="VERSION", help=_WHICH)]
Wait = Annotated[
    str, typer.Option("--wait", metavar="DURATION", help="How long to wait for the shards. 0s only sends.")
]


@model.command("list")
def list_versions(
    config: Config = None,
    overrides: Overrides = None,
    shard: Annotated[int | None, typer.Option("--shard", min=0, metavar="N", help="Only this shard.")] = None,
    as_json: Json = False,
) -> None:
    """List the checkpoints in the store, newest first."""
    from occfm_worker.commands.model.reports import listing, print_listing
    from occfm_worker.settings.root import load_settings

    settings = load_settings(config, overrides or [])
    report = listing(settings, shard)
    if as_json:
        print(json.dumps(report))
    else:
        print_listing(report, settings)


@model.command()
def show(
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help=_WHICH)] = None,
    config: Config = None,
    overrides: Overrides = None,
    shard: Shard = 0,
    as_json: Json = False,
) -> None:
    """Show a model's size, rank, norm and largest eigenvalues."""
    from occfm_worker.commands.model.reports import description, print_description
    from occfm_worker.commands.model.stored import find_model
    from occfm_worker.settings.root import load_settings

    report = description(find_model(load_settings(config, overrides or []), version, shard))
    if as_json:
        print(json.dumps(report))
    else:
        print_description(report)


@model.command()
def explain(
    event: Annotated[
        str, typer.Argument(help="A record of the features topic as JSON, or - for standard input.")
    ],
    config: Config = None,
    overrides: Overrides = None,
    version: Which = None,
    shard: Shard = 0,
    top: Annotated[int, typer.Option("--top", min=0, metavar="N", help="How many terms to print.")] = 20,
    as_json: Json = False,
) -> None:
    """Split an event's score among its features and their pairs."""
    from occfm_worker.commands.model.reports import explanation, print_explanation
    from occfm_worker.commands.model.stored import find_model
    from occfm_worker.settings.root import load_settings

    settings = load_settings(config, overrides or [])
    text = sys.stdin.read().removeprefix("\ufeff") if event == "-" else event
    report = explanation(settings, find_model(settings, version, shard), text)
    if as_json:
        print(json.dumps(report))
    else:
        print_explanation(report, top)


@model.command()
def export(
    file: Annotated[Path, typer.Argument(help="Where to write it.")],
    config: Config = None,
    overrides: Overrides = None,
    version: Which = None,
    shard: Shard = 0,
) -> None:
    """Save a model, without the pending events, for occfm.load or model.warm_start."""
    from occfm.storage.model_file import ModelFileError, write_state
    from occfm_worker.commands.model.stored import find_model
    from occfm_worker.settings.root import load_settings

    found = find_model(load_settings(config, overrides or []), version, shard)
    try:
        write_state(found.state, file)
    except (OSError, ModelFileError) as error:
        raise UsageError(f"cannot write {file}: {getattr(error, 'strerror', None) or error}") from None
    print(f"Wrote {f'version {found.manifest.version}' if found.manifest else version} to {file}.")


@model.command()
def freeze(config: Config = None, overrides: Overrides = None, wait: Wait = "30s") -> None:
    """Stop learning, and keep scoring."""
    _steer(Command("freeze"), config, overrides, wait)


@model.command()
def resume(config: Config = None, overrides: Overrides = None, wait: Wait = "30s") -> None:
    """Learn again after a freeze."""
    _steer(Command("resume"), config, overrides, wait)


@model.command()
def rollback(
    version: Annotated[int, typer.Argument(min=0, help="One that `occfm model list` shows.")],
    config: Config = None,
    overrides: Overrides = None,
    shard: Shard = 0,
    wait: Wait = "30s",
) -> None:
    """Have every shard go on with an older model, from today's offsets."""
    _steer(Command("rollback", version, shard), config, overrides, wait)


def _steer(command: Command, config: Config, overrides: Overrides, wait: str) -> None:
    from occfm_worker.commands.model.steering import steer
    from occfm_worker.settings.root import load_settings

    steer(load_settings(config, overrides or []), command, wait)
