"""The flags of `occfm model`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from occfm_worker.commands.options import Config, Json, Overrides, Wait, settings_of
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.command import Command
from occfm_worker.wording import counted

model = typer.Typer(
    no_args_is_help=True, help="Inspect the model, compare it with its challengers, and steer it."
)

_WHEN = "A version that `occfm model list` shows, a duration ago such as 2h, or a time with its zone."
_WHICH = f"{_WHEN} Or a model file's path or URL. By default the newest version."

Shard = Annotated[int, typer.Option("--shard", min=0, metavar="N", help="Whose versions are meant.")]
Which = Annotated[str | None, typer.Option("--version", metavar="VERSION", help=_WHICH)]
When = Annotated[str, typer.Argument(help=_WHEN)]
Top = Annotated[int, typer.Option("--top", min=0, metavar="N", help="How many terms to list.")]


@model.command("list")
def list_versions(
    config: Config = None,
    overrides: Overrides = None,
    shard: Annotated[int | None, typer.Option("--shard", min=0, metavar="N", help="Only this shard.")] = None,
    as_json: Json = False,
) -> None:
    """List the checkpoints and kept models in the store, newest first."""
    from occfm_worker.commands.model.printing import print_listing, warn_of_corruption
    from occfm_worker.control.models import list_models

    settings = settings_of(config, overrides)
    listing = list_models(settings, shard, warn_of_corruption)
    if as_json:
        print(json.dumps(listing))
    else:
        print_listing(listing, settings)


@model.command()
def show(
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help=_WHICH)] = None,
    config: Config = None,
    overrides: Overrides = None,
    shard: Shard = 0,
    top: Top = 10,
    as_json: Json = False,
) -> None:
    """Show the fields that matter to a model, its size, and its strongest features and pairs."""
    from occfm_worker.commands.model.printing import print_description, warn_of_corruption, warn_of_hashes
    from occfm_worker.control.description import describe_model
    from occfm_worker.control.models import find_model

    settings = settings_of(config, overrides)
    stored = find_model(settings, version, shard, warn_of_corruption)
    description = describe_model(stored, top, settings, warn_of_hashes)
    if as_json:
        print(json.dumps(description))
    else:
        print_description(description)


@model.command()
def explain(
    event: Annotated[
        str | None, typer.Argument(help="A record of the features topic as JSON, or - for standard input.")
    ] = None,
    event_id: Annotated[
        str | None,
        typer.Option("--event-id", metavar="ID", help="Explain this event's published prediction."),
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
    version: Which = None,
    shard: Shard = 0,
    top: Top = 20,
    as_json: Json = False,
) -> None:
    """Split an event's score among its features and their pairs."""
    from occfm_worker.commands.model.printing import print_explanation, warn_of_corruption
    from occfm_worker.control.explanation import explain_published, explain_record
    from occfm_worker.control.models import find_model

    settings = settings_of(config, overrides)
    if event_id is not None and event is None and version is None:
        explanation = explain_published(settings, event_id)
    elif event is not None and event_id is None:
        record_json = sys.stdin.read().removeprefix("\ufeff") if event == "-" else event
        stored = find_model(settings, version, shard, warn_of_corruption)
        if stored.has_other_mapping(settings):
            print(
                "occfm: that version was learned under another feature mapping than the settings give",
                file=sys.stderr,
            )
        explanation = explain_record(settings, stored, record_json)
    else:
        raise UsageError("give either a record, or --event-id without --version")
    if as_json:
        print(json.dumps(explanation))
    else:
        print_explanation(explanation, top)


@model.command()
def export(
    file: Annotated[Path, typer.Argument(help="Where to write it.")],
    config: Config = None,
    overrides: Overrides = None,
    version: Which = None,
    shard: Shard = 0,
) -> None:
    """Save a model, without the pending events, for occfm.load or model.warm_start."""
    from occfm_worker.commands.model.printing import warn_of_corruption
    from occfm_worker.control.models import find_model

    settings = settings_of(config, overrides)
    stored = find_model(settings, version, shard, warn_of_corruption)
    stored.export(file, with_values=settings.explain.names > 0)
    what = f"version {stored.manifest.version}" if stored.manifest else version
    print(f"Wrote {what} to {file}.")


@model.command()
def freeze(config: Config = None, overrides: Overrides = None, wait: Wait = "30s") -> None:
    """Stop learning, and keep scoring."""
    _steer(Command("freeze"), config, overrides, wait)


@model.command()
def resume(config: Config = None, overrides: Overrides = None, wait: Wait = "30s") -> None:
    """Learn again after a freeze, and clear the guard."""
    _steer(Command("resume"), config, overrides, wait)


@model.command()
def rollback(
    version: When,
    config: Config = None,
    overrides: Overrides = None,
    shard: Shard = 0,
    wait: Wait = "30s",
) -> None:
    """Have every shard go on with an older model, from today's offsets."""
    from occfm_worker.control.models import find_version

    number = find_version(settings_of(config, overrides), version, shard)
    if not version.isdecimal():
        print(f"The model of that time is version {number}.")
    _steer(Command("rollback", number, shard), config, overrides, wait)


@model.command()
def checkpoint(config: Config = None, overrides: Overrides = None, wait: Wait = "30s") -> None:
    """Have every shard write a checkpoint now."""
    _steer(Command("checkpoint"), config, overrides, wait)


@model.command()
def pin(version: When, config: Config = None, overrides: Overrides = None, shard: Shard = 0) -> None:
    """Keep a version's model until it is unpinned."""
    from occfm_worker.control.models import pin_version

    number = pin_version(settings_of(config, overrides), version, shard)
    print(f"Pinned version {number}.")


@model.command()
def unpin(
    version: Annotated[int, typer.Argument(min=0, help="A pinned version.")],
    config: Config = None,
    overrides: Overrides = None,
    shard: Shard = 0,
) -> None:
    """Let a version be deleted by age again."""
    from occfm_worker.control.models import unpin_version

    unpin_version(settings_of(config, overrides), version, shard)
    print(f"Unpinned version {version}.")


@model.command()
def compare(config: Config = None, overrides: Overrides = None, as_json: Json = False) -> None:
    """Give each challenger's loss less the model's, with an interval that holds however often you look."""
    from occfm_worker.commands.model.printing import print_comparison
    from occfm_worker.control.comparison import compare_challengers

    comparison = compare_challengers(settings_of(config, overrides))
    if as_json:
        print(json.dumps(comparison))
    else:
        print_comparison(comparison)


@model.command()
def promote(
    name: Annotated[str, typer.Argument(help="The challenger.")],
    config: Config = None,
    overrides: Overrides = None,
    wait: Wait = "30s",
) -> None:
    """Make a challenger the model. The model runs on in its place."""
    _steer(Command("promote", challenger=name), config, overrides, wait)


@model.command()
def forget(
    values: Annotated[
        list[str] | None,
        typer.Argument(metavar="FIELD=VALUE...", help="Such as user.id=710.", show_default=False),
    ] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file with one of those on each line.")
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
    wait: Wait = "30s",
) -> None:
    """Erase what the model holds about some values, such as a user's id."""
    from occfm_worker.control.forgetting import erasure_of

    erasure = erasure_of(settings_of(config, overrides), values or [], file)
    if erasure.known is not None:
        print(
            f"The newest checkpoint has learned {erasure.known:,} of the {counted(erasure.values, 'value')}."
        )
    # Commands are carried out in order, so the answer to the last one stands for all.
    for command in erasure.commands[:-1]:
        _steer(command, config, overrides, "0s")
    _steer(erasure.commands[-1], config, overrides, wait)


def _steer(command: Command, config: Config, overrides: Overrides, wait: str) -> None:
    from occfm_worker.commands.model.printing import print_outcome
    from occfm_worker.control.steering import await_checkpoint, steer

    settings = settings_of(config, overrides)
    outcome = steer(settings, command, wait)
    print_outcome(command, outcome, settings.topic_names.commands)
    if command.action == "checkpoint":
        for shard, version in outcome.versions.items():
            written = await_checkpoint(settings, shard, version, outcome.deadline_s)
            print(f"Shard {shard}: wrote version {written}.")
    if outcome.failure:
        raise WorkerError(outcome.failure)
