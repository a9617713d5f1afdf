"""The guard, segments, names and the interval of a comparison."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.learner_peers import Stream, open_stream
from benchmarks.steering_comparison import false_alarm_rate, first_finding, true_gain
from benchmarks.steering_guard import guard_trips, launch
from occfm.features.tags import tag_of
from occfm.solvers.losses import losses, probabilities
from occfm.storage.model_file import read_state
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.monitors.names import FeatureNames
from occfm_worker.engine.monitors.scoreboard import Scoreboard
from occfm_worker.engine.records import MODEL, Events, StepInput
from occfm_worker.engine.statistics import CALIBRATION_EDGES
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import shop, table_of

INLINE = {"mode": "inline", "window": "0s"}
COLUMNS, LABELS = shop(24_000)
BUG = 20_100


def after_bug(values, change):
    return np.where(np.arange(len(values)) < BUG, values, change(values))


def with_column(name, change):
    return table_of(COLUMNS | {name: after_bug(COLUMNS[name], change)}, LABELS)


def without_column(name):
    rest = {key: column[BUG:] for key, column in COLUMNS.items() if key != name}
    return Events.concat([table_of(COLUMNS, LABELS).slice(0, BUG), table_of(rest, LABELS[BUG:], BUG)])


BALANCED = ((COLUMNS["slot"] < 2) ^ (np.random.default_rng(1).random(len(LABELS)) < 0.2)).astype(float)
BUGS = {
    "the rate of positives went from 0.2": lambda: table_of(COLUMNS, after_bug(LABELS, lambda y: 1 - y)),
    "the rate of positives went": lambda: table_of(COLUMNS, after_bug(LABELS, lambda y: 0 * y)),
    "the loss went from": lambda: table_of(COLUMNS, after_bug(BALANCED, lambda y: 1 - y)),
    "the field 'price' may have other units: it is 99": lambda: with_column("price", lambda x: 100 * x),
    "the field 'price' went missing": lambda: without_column("price"),
    "the field 'user.country' went missing: it was in 100% of events, and is in 0%": lambda: without_column(
        "user.country"
    ),
}


@pytest.mark.parametrize("cause", BUGS)
def test_the_guard_names_a_bug_within_1000_labels(cause):
    [(at, alarms), *_] = guard_trips(BUGS[cause](), "classification")
    assert BUG < at <= BUG + 1000
    assert any(alarm.cause.startswith(cause) and BUG - 1000 < alarm.good_until <= BUG for alarm in alarms), (
        alarms
    )


def test_a_fix_after_the_guard_was_cleared_does_not_trip_it_and_a_relapse_does():
    is_broken = np.isin(np.arange(len(LABELS)) // 4000, (3, 5))
    prices = COLUMNS["price"] * np.where(is_broken, 100, 1)
    found = guard_trips(table_of(COLUMNS | {"price": prices}, LABELS), "classification")
    assert [at // 4000 for at, _ in found] == [3, 5]


def test_the_guard_is_quiet_on_a_steady_stream_with_a_clock_rare_positives_and_wild_values():
    random, count = np.random.default_rng(2), 100_000
    columns, _ = shop(count)
    columns |= {"hour": (np.arange(count) // 4000 % 24).astype(float), "amount": random.pareto(0.7, count)}
    assert not guard_trips(table_of(columns, random.random(count) < 0.002), "classification")
    assert not guard_trips(table_of(columns, random.pareto(1.2, count)), "regression")


def test_the_guard_sees_rare_positives_stop():
    labels = (np.random.default_rng(3).random(70_000) < 0.01) & (np.arange(70_000) < 50_000)
    [(at, [alarm])] = guard_trips(table_of(shop(70_000)[0], labels), "classification")
    assert at <= 62_000 and alarm.cause.startswith("the rate of positives") and alarm.good_until <= 50_000


@pytest.mark.parametrize("labelling", ["inline", "late", "late negatives", "implicit"])
def test_the_guard_trips_on_a_tripled_rate_only_if_the_model_did_not_foresee_it(labelling):
    assert not guard_trips(launch(0, 0.1, 50_000).slice(0, 40_000), "classification", labelling)
    bug = launch(0, 0.1, 50_000, foreseeable=False).slice(0, 34_000)
    [(at, [alarm, *_]), *_] = guard_trips(bug, "classification", labelling)
    assert at > 30_000 >= alarm.good_until and alarm.cause.startswith("the rate of positives")


def test_a_step_of_format_2_trips_the_guard_on_a_launch_as_it_did_then():
    assert guard_trips(launch(0, 0.1, 20_000), "classification", format_2=True)


def test_the_guard_is_quiet_when_the_model_foresees_larger_and_noisier_sales():
    random = np.random.default_rng(0)
    is_large = (random.random(24_000) < 0.15) | (np.arange(24_000) >= BUG)
    sales = np.where(is_large, 50, 10) * random.gamma(8, 1 / 8, 24_000)
    assert not guard_trips(table_of({"large": is_large}, sales), "regression")
    assert guard_trips(table_of({"large": is_large[::-1]}, sales).slice(5000, 24_000), "regression")


def test_predictions_for_weighted_examples_do_not_excuse_the_end_of_the_positives():
    events = table_of(COLUMNS, after_bug(LABELS, np.zeros_like))
    [(at, _), *_] = guard_trips(replace(events, weight=10 - 9 * events.label), "classification")
    assert BUG < at <= BUG + 1000


def test_the_guard_tells_inverted_labels_from_bad_days():
    random = np.random.default_rng(4)
    count = len(LABELS)
    is_bad_day = np.arange(count) // 1000 % 4 == 1
    log_odds = 0.4 * COLUMNS["slot"] - 2 + 2.5 * is_bad_day
    labels = (random.random(count) < probabilities(log_odds)).astype(float)
    assert not guard_trips(table_of(COLUMNS, labels), "classification")
    [(at, [alarm]), *_] = guard_trips(table_of(COLUMNS, after_bug(labels, lambda y: 1 - y)), "classification")
    assert alarm.cause.startswith("the labels may be inverted")
    assert BUG - 1000 < alarm.good_until <= BUG < at < BUG + 3500


def test_a_model_that_follows_inverted_labels_at_once_does_not_excuse_them(data_folder):
    news = open_stream(Stream("News", "news.csv.gz", "classification"), data_folder / "news.csv.gz")
    events = Events.concat([batch.named_events() for batch in news.batches()]).slice(0, 6500)
    labels = np.where(np.arange(6500) < 5424, events.label, 1 - events.label)
    [(at, _), *_] = guard_trips(replace(events, label=labels), "classification")
    assert 5424 < at <= 6000


def test_the_guard_is_quiet_on_a_stream_that_begins_with_positives_alone():
    assert not guard_trips(
        table_of(COLUMNS, np.where(np.arange(len(LABELS)) < 3000, 1, LABELS)), "classification"
    )


@pytest.mark.parametrize(("factor", "trips"), [(3, 0), (100, 1)])
def test_a_number_that_wanders_may_triple_but_not_change_its_units(factor, trips):
    readings = np.exp(0.1 * np.sin(np.arange(len(LABELS)) / 300) + 0.03 * np.log(COLUMNS["price"]))
    columns = COLUMNS | {"sensor": after_bug(readings, lambda x: factor * x)}
    assert len(guard_trips(table_of(columns, LABELS), "classification")) == trips


def test_calibration_is_resolved_at_rare_positives():
    random = np.random.default_rng(0)
    users = random.integers(20, size=20_000)
    labels = random.random(20_000) < 0.002 + 0.001 * users
    engine = Engine(EngineSettings(labels=INLINE))
    chances = probabilities(
        engine.step(StepInput({0: table_of({"user": users}, labels)}, {})).predictions.score
    )
    table = engine.statistics().recent_calibration
    for column, terms in enumerate([None, chances, labels.astype(float)]):
        expected, _ = np.histogram(chances, [0, *CALIBRATION_EDGES, 1], weights=terms)
        np.testing.assert_allclose(table[:, column], expected, atol=1e-6)
    assert table[:, 0].max() < 0.9 * len(labels)


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_stored_tenths_of_probability_become_ranges(release):
    checkpoints = Path(__file__).parents[1] / "formats" / release / "merging"
    stored = read_state(max(checkpoints.rglob("engine.safetensors"))).part("scoreboard")
    scoreboard = Scoreboard(classification=True)
    scoreboard.restore(stored)
    ranges = scoreboard.recent_calibration()
    tenths = stored.arrays["by_tenth"].sum(axis=0)
    assert tenths[:, 0].sum() > 50
    np.testing.assert_allclose(ranges.sum(axis=0), tenths.sum(axis=0), rtol=0.012)
    np.testing.assert_allclose(ranges[:14].sum(axis=0), tenths[:5].sum(axis=0), rtol=0.012)


def test_segments_equal_a_group_by_and_put_late_values_with_the_others():
    metrics = {"segments": ["user.country", "nowhere"], "max_segment_values": 4}
    engine = Engine(EngineSettings(labels=INLINE, metrics=metrics))
    scores = engine.step(StepInput({0: table_of(COLUMNS, LABELS)}, {})).scores[:, MODEL]
    terms = np.column_stack(
        [1 + 0 * LABELS, losses("classification", scores, LABELS), probabilities(scores), LABELS]
    )
    first = list(dict.fromkeys(COLUMNS["user.country"].tolist()))[:4]
    groups = np.where(np.isin(COLUMNS["user.country"], first), COLUMNS["user.country"].astype(str), "other")
    segments = engine.statistics().segments
    found = segments["user.country"].since()
    assert found.keys() == {*groups, "(missing)"}
    for value in set(groups):
        np.testing.assert_allclose(found[value], terms[groups == value].sum(axis=0))
    np.testing.assert_allclose(segments["nowhere"].since()["(missing)"], terms.sum(axis=0))
    assert engine.monitors.unknown_fields() == [
        "metrics.segments has 'nowhere', but no event so far has a feature of that name"
    ]


def test_the_table_of_names_is_bounded_and_has_the_frequent_features():
    ids = np.random.default_rng(0).integers(2000, size=len(LABELS))
    events = StepInput({0: table_of(COLUMNS | {"a=b": ids}, LABELS)}, {})
    engine = Engine(EngineSettings(labels=INLINE, explain={"names": 60}))
    engine.step(events)
    names = set(engine.monitors.names.names.values())
    assert len(names) <= 60 and names >= {"price", "slot=3", "item=7", "user.country=5"}
    private = Engine(EngineSettings(labels=INLINE))
    private.step(events)
    assert "slot=3" in repr([part.values for part in engine.state().values()])
    assert "slot=3" not in repr([part.values for part in private.state().values()])


def test_a_models_sample_has_each_fields_values_and_not_which_came_together():
    numbers = np.arange(100)
    engine = Engine(EngineSettings(labels=INLINE))
    engine.step(StepInput({0: table_of({"user": numbers, "salary": numbers + 0.5}, numbers % 2)}, {}))

    def salaries(names):
        rows = names.sample.rows()
        is_user = rows.tags == tag_of("user")
        return dict(zip(rows.keys[is_user].tolist(), rows.values[~is_user].tolist(), strict=True))

    true = salaries(engine.monitors.names)
    stored = salaries(FeatureNames.restore(engine.model_state().part("names")))
    assert len(true) == 100 and stored.keys() == true.keys() and set(stored.values()) == set(true.values())
    assert sum(stored[user] == true[user] for user in true) < 6


@pytest.mark.parametrize("memory", [1, 1000, 3000])
def test_an_interval_seldom_excludes_the_truth_however_often_one_looks(memory):
    rate, naive = false_alarm_rate(runs=60, examples=50_000, memory=memory)
    assert rate <= 0.05 and naive > 0.25


def test_a_true_gain_is_found_as_soon_as_there_is_an_interval():
    assert first_finding(true_gain(0, 50_000, memory=1, rate=0.25)) == 20_000
