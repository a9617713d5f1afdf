"""Runs a backtest job, and shows its source, its progress and its result."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from occfm.storage.model_file import ModelFileError
from occfm_worker.backtest.job import BacktestJob
from occfm_worker.backtest.precompile import precompile
from occfm_worker.backtest.request import BacktestRequest
from occfm_worker.backtest.source import SourceInfo
from occfm_worker.commands.backtest.printing import print_result
from occfm_worker.commands.terminal import plain
from occfm_worker.compiling import Compiling
from occfm_worker.engine.records import StepOutput
from occfm_worker.errors import WorkerError


def run_and_print(request: BacktestRequest, *, as_json: bool) -> None:
    """Prints the result on standard output, as tables or as JSON, and all else on standard error."""
    notes = Console(stderr=True, highlight=False)

    def announce_compiling(count: int, _: str) -> None:
        if count == 1:
            notes.print("Compiling kernels, which is done once for each machine.")

    with Compiling(announce_compiling) as compiling:
        with notes.status("Looking at the data") if notes.is_terminal else nullcontext():
            job = BacktestJob(request)
        compiling.leave_to_helper(precompile, job.run.engine.settings)
        info = job.run.info
        try:
            notes.print(plain(info.title, "bold"), soft_wrap=True)
            facts_printed = _print_facts(notes, info, 0)
            if request.optimal:
                notes.print("After the pass, the search for the best fixed model may take minutes.")
            with _progress_bar(info, notes, compiling) as show_step:
                result = job.evaluate(show_step)
            _print_facts(notes, info, facts_printed)
            notes.print()

            print_result(result.judged or result, notes if as_json else Console(highlight=False))
            if as_json:
                print(json.dumps(result.to_json() | info.extras), flush=True)
            for path in job.write_files():
                notes.print(plain(f"Wrote {path}"), soft_wrap=True)
        except (OSError, ModelFileError) as error:
            raise WorkerError(f"cannot write the results: {error}") from None
    if failures := job.failures():
        raise WorkerError(" ".join(failures))


def _print_facts(notes: Console, info: SourceInfo, already_printed: int) -> int:
    """A source adds facts as it is read. This prints the new ones, and returns how many there are in all."""
    for name, fact in list(info.facts.items())[already_printed:]:
        notes.print(plain(f"  {name}: {fact}"), soft_wrap=True)
    return len(info.facts)


@contextmanager
def _progress_bar(
    info: SourceInfo, console: Console, compiling: Compiling
) -> Iterator[Callable[[StepOutput], None]]:
    """Yields the function that moves the bar on after each step."""
    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4
    ) as bar:
        task = bar.add_task("starting", total=1)
        events = 0

        def show_kernel(count: int, name: str) -> None:
            bar.update(task, description=f"compiling kernel {count}, {name}")

        def show_step(output: StepOutput) -> None:
            nonlocal events
            events += len(output.predictions)
            rate = events / (bar.tasks[0].elapsed or 1)
            description = f"{events:,} events, {rate:,.0f}/s, time left"
            bar.update(task, completed=info.progress, description=description)

        compiling.tell.append(show_kernel)
        yield show_step
