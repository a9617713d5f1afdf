"""The flags of `occfm demo`."""

import json
from typing import Annotated

import typer

from occfm_worker.commands.data_options import (
    Data,
    EventCount,
    MoreData,
    refuse_without_file,
    with_data_flags,
)
from occfm_worker.commands.options import Json, Overrides
from occfm_worker.commands.signals import stop_on_signal
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.errors import UsageError


@with_data_flags
def demo(
    data_options: DataOptions,
    file: Data = None,
    more_data: MoreData = None,
    events: EventCount = None,
    ranking: Annotated[
        bool,
        typer.Option("--ranking", help="Let the model choose what is shown, with and without exploring."),
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Watch the real worker learn, on an embedded broker. Needs no Kafka, Docker, Java or network."""
    files = [*(file or ()), *(more_data or ())]
    if ranking:
        if files or data_options != DataOptions():
            raise UsageError(
                "--ranking runs on a generated shop, so it takes no data file, nor flags for one"
            )
        _ranking_demo(events, overrides or [], as_json=as_json)
        return
    if not files:
        refuse_without_file(data_options)

    from rich.console import Console

    from occfm_worker.commands.demo.display import Display, print_plan
    from occfm_worker.commands.terminal import plain
    from occfm_worker.demo.plan import DemoPlan
    from occfm_worker.demo.session import DemoSession
    from occfm_worker.monitoring.logs import configure_logging

    plan = DemoPlan(files, data_options, events, overrides or [])
    configure_logging(plan.settings.log)
    console = Console(stderr=True, highlight=False)
    print_plan(plan, console)
    with Display(console, plan.settings.task) as display:
        outcome = DemoSession(plan, display.update, stop_on_signal()).run()

    if plan.data:
        console.print(f"  skipped: {plan.data.skipped()}")
        for warning in plan.data.warnings():
            console.print(plain(f"Warning: {warning}", "yellow"))
    if as_json:
        extras: dict[str, object] = {
            "predictions": outcome.predictions,
            "generated": not files,
            "checkpoint": outcome.checkpoint,
        }
        if plan.data:
            extras["data"] = plan.data.decisions(plan.label_delay, plan.settings.labels)
        print(json.dumps(outcome.result.to_json() | extras))
    else:
        true_loss = plan.true_loss(outcome.result.statistics.examples)
        display.print_outcome(outcome, Console(highlight=False), true_loss)


def _ranking_demo(events: int | None, overrides: list[str], *, as_json: bool) -> None:
    from rich.console import Console

    from occfm_worker.commands.demo.ranking_display import RankingDisplay
    from occfm_worker.demo.ranking import RankingDemo
    from occfm_worker.monitoring.logs import configure_logging

    session = RankingDemo(events, overrides)
    configure_logging(session.settings.log)
    with RankingDisplay(Console(stderr=True, highlight=False), session) as display:
        session.run(display.update, stop_on_signal())
    if as_json:
        print(json.dumps(session.to_json()))
    else:
        display.print_outcome(Console(highlight=False))
