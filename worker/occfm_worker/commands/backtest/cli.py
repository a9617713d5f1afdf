"""The flags of `occfm backtest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from occfm_worker.commands.data_options import Data, MoreData, with_data_flags
from occfm_worker.commands.options import Config, Json, Overrides
from occfm_worker.datafiles.options import DataOptions


def _flag(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **more)


@with_data_flags
def backtest(
    data_options: DataOptions,
    data: Data = None,
    more_data: MoreData = None,
    config: Config = None,
    start: Annotated[
        str | None,
        _flag("--from", "X", "Where the topics' range starts: a time, a duration ago, or offsets."),
    ] = None,
    end: Annotated[str | None, _flag("--to", "Y", "Where it ends. By default, at the topics' ends.")] = None,
    journal: Annotated[
        bool, _flag("--journal", None, "Repeat the live run, and check every prediction that it published.")
    ] = False,
    checkpoint: Annotated[
        str | None, _flag("--checkpoint", "VERSION", "Start from this checkpoint, or from oldest or latest.")
    ] = None,
    shard: Annotated[int, _flag("--shard", "N", "Whose journal or checkpoint.", min=0)] = 0,
    overrides: Overrides = None,
    compare: Annotated[
        list[str] | None, _flag("--compare", "SOLVERS", "Run these beside the model, as in ocg,fm.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        _flag(
            "--sweep", "KEY=A,B", "Run each value beside the model, as in model.rank=4,8. Repeat for a grid."
        ),
    ] = None,
    by: Annotated[
        list[str] | None, _flag("--by", "FEATURE", "Give loss and calibration for each value of a category.")
    ] = None,
    optimal: Annotated[
        bool, _flag("--optimal", None, "Bound the regret against the best fixed model. Keeps all examples.")
    ] = False,
    fail_if_worse_than: Annotated[
        list[str] | None,
        _flag("--fail-if-worse-than", "NAME", "Exit with status 1 if the model does worse than NAME."),
    ] = None,
    as_json: Json = False,
    report: Annotated[Path | None, _flag("--report", "FILE", "Write a self-contained HTML report.")] = None,
    predictions: Annotated[
        Path | None, _flag("--predictions", "FILE", "Write a row for each event, as .parquet or .csv.")
    ] = None,
    save_model: Annotated[
        Path | None, _flag("--save-model", "FILE", "Save the final model, for model.warm_start.")
    ] = None,
    export: Annotated[
        Path | None, _flag("--export", "FOLDER", "Save the range as Avro files, which --data replays.")
    ] = None,
) -> None:
    """Replay a file or a range of the topics, and say whether the model is worth shipping."""
    from occfm_worker.backtest.request import BacktestRequest

    request = BacktestRequest(
        data=[*(data or ()), *(more_data or ())],
        data_options=data_options,
        config=config,
        overrides=overrides or (),
        start=start,
        end=end,
        journal=journal,
        checkpoint=checkpoint,
        shard=shard,
        compare=compare or (),
        sweep=sweep or (),
        by=by or (),
        optimal=optimal,
        fail_if_worse_than=fail_if_worse_than or (),
        report=report,
        predictions=predictions,
        save_model=save_model,
        export=export,
    )

    # Only now, so that a wrong flag is refused before the slow imports.
    from occfm_worker.commands.backtest.running import run_and_print

    run_and_print(request, as_json=as_json)
