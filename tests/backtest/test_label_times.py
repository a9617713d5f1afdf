import numpy as np
import pandas as pd
import pytest

from occfm_worker.datafiles import ordering
from tests.support.backtests import backtest, timed_columns, write_csv
from tests.support.data_files import as_jsonl

IMPLICIT = ("--set", "labels.mode=implicit")


def run(tmp_path, columns, *flags):
    done = backtest("--data", write_csv(tmp_path / "data.csv", columns), *flags, "--json")
    return done.result if done.status == 0 else done.err.splitlines()[-1]


def first_to_know(tmp_path, columns, row, *flags):
    """The first event whose score depends on this row's label."""
    scores = []
    for label in (0, 1):
        columns["label"][row] = label
        run(tmp_path, columns, *flags, "--predictions", tmp_path / "out.parquet")
        scores.append(pd.read_parquet(tmp_path / "out.parquet")["linear"])
    return np.flatnonzero(scores[0] != scores[1])[0]


@pytest.mark.parametrize("late_s", [-5, 0, 60, 601])
def test_a_label_is_learned_just_before_the_first_event_that_is_later(tmp_path, late_s):
    columns = timed_columns(1000)
    columns["known"][400] = columns["time"][400] + late_s
    expected = np.searchsorted(columns["time"], columns["time"][400] + max(late_s, 0), "right")
    assert first_to_know(tmp_path, columns, 400, "--label-time", "known") == expected


def test_every_label_counts_whatever_the_order_of_the_rows_or_the_size_of_the_file(tmp_path, monkeypatch):
    columns = timed_columns(3000)
    columns["known"][7] += 400 * 86_400
    found = run(tmp_path, columns, "--label-time", "known")
    assert (found["examples"], found["open_events"], found["join"]["matched"]) == (3000, 0, 3000)
    later_half_first = {name: np.roll(column, 1500) for name, column in columns.items()}
    monkeypatch.setattr("occfm_worker.datafiles.text.BLOCK_BYTES", 20_000)
    monkeypatch.setattr(ordering, "RUN_SIZE", 5000)
    assert run(tmp_path, later_half_first, "--label-time", "known")["log_loss"] == found["log_loss"]


def with_usual_name(count):
    columns = timed_columns(count)
    columns["label_time"] = columns.pop("known")
    return columns


def test_a_column_of_label_times_is_used_unless_a_flag_says_otherwise(tmp_path):
    columns = with_usual_name(1000)
    found = run(tmp_path, columns)
    assert found == run(tmp_path, columns, "--label-time", "label_time")
    assert (found["data"]["label_time"], found["data"]["order"]) == ("label_time", "time")
    assert found == run(tmp_path, columns, "--order", "file")
    instant = run(tmp_path, columns, "--label-delay", 0)
    assert (instant["judged"]["left_out"], instant["data"]["label_time"]) == (1, None)
    assert (
        instant["log_loss"]
        == run(tmp_path, columns, "--ignore", "label_time")["log_loss"]
        != found["log_loss"]
    )
    newest_first = {name: column[::-1] for name, column in columns.items()}
    assert run(tmp_path, newest_first)["log_loss"] == found["log_loss"]
    assert "leave out --order file" in run(tmp_path, newest_first, "--order", "file")
    assert "name it with --time" in run(tmp_path, columns, "--ignore", "time")


@pytest.mark.parametrize("none", ["", "0", "-1", "253402300799"])
def test_where_only_positives_have_times_the_others_wait_for_the_window(tmp_path, none):
    columns = with_usual_name(1000)
    is_positive = columns["label"] == 1
    longest_s = (columns["label_time"] - columns["time"])[is_positive].max()
    expected = run(tmp_path, columns, *IMPLICIT)
    columns["label_time"] = np.where(is_positive, columns["label_time"].astype(str), none)
    found = run(tmp_path, columns)
    assert found == expected
    assert (found["data"]["label_mode"], found["data"]["label_window_seconds"]) == ("implicit", longest_s)


def test_label_times_that_begin_deep_in_a_file_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr("occfm_worker.datafiles.text.BLOCK_BYTES", 997)
    records = [{"shop": "a", "timestamp": 1_700_000_000 + 3 * row, "converted": 0} for row in range(200)]
    records += [{"shop": "a", "timestamp": 1_700_000_300, "converted": 1, "converted_at": 1_700_000_360}]
    records += [{"shop": "a", "timestamp": 1_700_000_400}] * 100
    (tmp_path / "data").write_text(as_jsonl(records))
    found = backtest("--data", tmp_path / "data", "--json").result
    assert (found["data"]["label_time"], found["data"]["label_window_seconds"]) == ("converted_at", 60)
    # The rows with no label are no negatives.
    share = 1 / 201
    entropy = -share * np.log(share) - (1 - share) * np.log(1 - share)
    assert found["candidates"]["constant"]["log_loss"] == pytest.approx(entropy)


def test_a_label_with_only_a_date_comes_at_the_end_of_that_day(tmp_path):
    columns = with_usual_name(3000)
    days = columns["time"] // 86_400
    columns["label_time"] = days.astype("datetime64[D]")
    assert first_to_know(tmp_path, columns, 5) == np.argmax(days > days[5]) > 100


def test_a_window_that_is_set_leaves_out_later_labels(tmp_path):
    columns = timed_columns(1000)
    found = run(tmp_path, columns, "--label-time", "known", "--set", "labels.window=30m")
    assert found["examples"] == np.count_nonzero(columns["known"] - columns["time"] <= 1800) < 1000


def test_implicit_mode_sends_positives_only_and_closes_the_last_windows(tmp_path):
    columns = timed_columns(1000)
    in_time = (columns["label"] == 1) & (columns["known"] - columns["time"] <= 1800)
    columns["known"] = np.where(columns["label"] == 1, columns["known"].astype(str), "")
    explicit = ("--set", "labels.mode=explicit")
    assert "labels.mode=implicit" in run(tmp_path, columns, "--label-time", "known", *explicit)
    found = run(tmp_path, columns, "--label-time", "known", *IMPLICIT, "--set", "labels.window=30m")
    assert (found["labels"], found["examples"], found["open_events"]) == (columns["label"].sum(), 1000, 0)
    assert found["join"]["matched"] == in_time.sum() < found["labels"]


def test_learning_early_helps_where_no_window_closes_before_the_file_ends(tmp_path):
    columns, flags = timed_columns(3000), ("--label-time", "known", "--set", "labels.window=1d")
    waiting = run(tmp_path, columns, *flags, *IMPLICIT)
    shown = backtest("--data", tmp_path / "data.csv", *flags, *IMPLICIT, "--set=labels.learn=early", "--json")
    early = shown.json
    assert (early["examples"], early["join"]) == (3000, waiting["join"])
    assert early["log_loss"] < 0.9 * waiting["log_loss"]
    assert early["learned_delay_seconds"]["0.5"] == pytest.approx(1800, rel=0.15)
    assert "half of the positives come within" in shown.err
    assert "no effect" in run(tmp_path, columns, *flags, "--set", "labels.learn=early")["warnings"][0]


@pytest.mark.parametrize("delay", [0, 50])
def test_implicit_mode_takes_a_delay_in_events(tmp_path, delay):
    columns = timed_columns(1000)
    columns["label"][500:600] = 1
    flags = ("--ignore", "known", "--label-delay", delay, *IMPLICIT)
    assert first_to_know(tmp_path, columns, 499, *flags) in (500 + delay, 501 + delay)
    found = run(tmp_path, columns, *flags)
    assert (found["examples"], found["join"]["matched"]) == (1000, columns["label"].sum())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--label-delay 5", "give one of them"),
        ("--ignore time", "name it with --time"),
        ("--set labels.mode=inline", "none can come late"),
    ],
)
def test_what_does_not_go_with_label_times(tmp_path, flags, cause):
    assert cause in run(tmp_path, timed_columns(50), "--label-time", "known", *flags.split())
