"""Generated data for backtests, and the command run within this process, which saves its start-up."""

import contextlib
import csv
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

from occfm.analysis.synthetic import ClickStream
from occfm_worker.commands.main import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def result(self):
        """The JSON of a run that succeeded, less its timings."""
        assert self.status == 0, self.err
        return {key: value for key, value in self.json.items() if "second" not in key}


def backtest(*arguments):
    return occfm("backtest", *arguments)


def occfm(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["occfm", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            return Finished(ending.code, out.getvalue(), err.getvalue())


def click_columns(count, seed=0, **stream_options):
    """`truth` is each click's real chance, so it serves as an incumbent that cannot be beaten."""
    stream = ClickStream(seed, **stream_options)
    clicks = stream.take(count)
    named = {field: np.array(stream.vocabulary[field])[chosen] for field, chosen in clicks.categories.items()}
    return named | clicks.numbers | {"label": clicks.labels.astype(int), "truth": clicks.probabilities}


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def timed_columns(count):
    """Clicks in threes, a minute apart, whose labels are `known` up to an hour later."""
    columns = click_columns(count, users=3, items=3)
    del columns["truth"]
    time = 1_600_000_000 + 60 * (np.arange(count) // 3)
    return columns | {"time": time, "known": time + np.random.default_rng(0).integers(0, 3600, count)}
