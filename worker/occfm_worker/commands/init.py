"""The flags of `occfm init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from occfm_worker.commands.options import Config, Overrides
from occfm_worker.errors import UsageError


def init(
    features: Annotated[str, typer.Option(metavar="TOPIC", help="The topic of the events.")],
    labels: Annotated[
        str | None,
        typer.Option(metavar="TOPIC", help="The topic of the labels, unless events carry their own."),
    ] = None,
    bootstrap_servers: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The brokers.")] = None,
    registry: Annotated[str | None, typer.Option(metavar="URL", help="Schema Registry's address.")] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The new settings file.")] = Path("occfm.toml"),
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Sample your topics, and write settings for them. What --config and --set give is kept."""
    from occfm_worker.drafting.draft import Draft
    from occfm_worker.drafting.drafting import draft_settings
    from occfm_worker.settings.root import Settings
    from occfm_worker.settings.sources import gather

    if os.path.lexists(output):
        raise UsageError(f"{output} exists already: choose another --output")
    addresses = {"kafka.bootstrap_servers": bootstrap_servers, "registry.url": registry}
    flags = [f"{key}={value}" for key, value in addresses.items() if value]
    draft = Draft(gather(Settings, config, [*flags, *(overrides or [])]))
    draft_settings(draft, features, labels)
    text = draft.text()
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None

    print(f"{text}\nWrote this to {output}.")
    if draft.variables:
        print(f"It holds no secret, so set these variables: {', '.join(draft.variables)}")
    print(f"Next: occfm backtest --config {shlex.quote(str(output))}, and then the same with run.")
