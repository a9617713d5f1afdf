"""Explicit labels that are a 0 at once, and a positive when the outcome comes."""

import numpy as np
import pytest

from occfm_worker.engine.engine import Engine
from tests.support.clicks import MINUTE, SECOND, Clicks, engine_with, exactly, exponential, outcomes, up_to
from tests.support.streams import final_fingerprint


def with_zeros(clicks, chosen=slice(None)):
    events = np.arange(len(clicks.truth))[chosen]
    clicks.label_ms += 2
    return clicks.add_labels(events, clicks.event_ms[events] + 1, 0.0, events % 2)


@pytest.mark.parametrize("delay_ms", [exactly(100), exponential(10 * SECOND)])
def test_predictions_are_calibrated_long_before_a_window_closes(delay_ms):
    clicks = with_zeros(Clicks(15_000, 20, delay_ms))
    clicks.run(engine := engine_with(solver="adaptive"), 10 * SECOND)
    assert engine.statistics().learns_corrections and engine.statistics().examples < 2000
    assert clicks.probabilities[8000:].mean() == pytest.approx(0.3, abs=0.03)


def test_each_event_is_measured_once_by_its_final_outcome_and_one_without_a_label_expires():
    clicks = Clicks(10_000, 100, up_to(10 * SECOND))
    is_labelled = (clicks.truth == 1) | (np.arange(10_000) % 4 > 0)
    learned = with_zeros(clicks, is_labelled).run(engine_with(window="1m"), 10 * SECOND)
    np.testing.assert_array_equal(learned[500:9000], np.where(is_labelled, clicks.truth, np.nan)[500:9000])


def test_a_regression_learns_the_amount_that_follows_a_zero():
    clicks = Clicks(5000, 100, up_to(10 * SECOND))
    clicks.value *= 25
    learned = with_zeros(clicks).run(engine_with("regression", window="1m"), 10 * SECOND)
    np.testing.assert_array_equal(learned[500:4000], 25 * clicks.truth[500:4000])


def test_a_few_stray_conflicts_change_nothing():
    clicks = Clicks(20_000, 10, exactly(100))
    with_zeros(clicks, (clicks.truth == 0) | (np.arange(20_000) % 50 == 0)).run(
        engine := engine_with(), MINUTE
    )
    assert not any(each.learns_corrections for each in clicks.statistics)
    assert outcomes(engine)["duplicate_label"] > 100 and engine.statistics().open_events < 20


def test_labels_are_learned_at_once_again_when_corrections_have_ceased():
    clicks = Clicks(30_000, 10, exactly(100))
    with_zeros(clicks, (clicks.truth == 0) | (np.arange(30_000) < 2000))
    learned = clicks.run(engine_with(window="20s"), 10 * SECOND)
    assert [clicks.statistics[step].learns_corrections for step in (1, -1)] == [True, False]
    np.testing.assert_array_equal(learned[200:-20], clicks.truth[200:-20])


def test_positives_that_stall_behind_flowing_zeros_are_waited_for():
    clicks = with_zeros(Clicks(12_000, 100, up_to(10 * SECOND)))
    clicks.partition[clicks.value > 0] = 2
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, 2)
    learned = clicks.run(engine_with(window="1m", idle="30s"), 10 * SECOND)
    np.testing.assert_array_equal(learned[500:11_000], clicks.truth[500:11_000])


def test_results_depend_neither_on_cuts_nor_on_restarts():
    clicks = with_zeros(Clicks(3000, 100, up_to(10 * SECOND)))
    clicks.run(whole := engine_with(solver="adaptive", window="1m"), 300 * SECOND)
    engine = Engine(whole.settings)
    for step in clicks.steps(10 * SECOND):
        engine.step(step)
        engine = Engine.restore(whole.settings, {name: part.copy() for name, part in engine.state().items()})
    assert final_fingerprint(engine) == final_fingerprint(whole)


def test_a_step_of_format_2_keeps_the_zero():
    engine = engine_with(window="10m")
    for step in with_zeros(Clicks(1000, 10, exactly(100))).steps(SECOND):
        output = engine.step(step._replace(watermarks=step.watermarks._replace(before_format_3=True)))
        assert len(output.examples.label) > 90 and not output.examples.label.any()
