"""A window of `auto` follows the labels' delays."""

import numpy as np
import pytest

from occfm_worker.engine.engine import Engine
from tests.support.clicks import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    Clicks,
    engine_with,
    exactly,
    exponential,
    outcomes,
    up_to,
)
from tests.support.streams import fingerprint


def window_ms(engine):
    return 1000 * engine.statistics().window_s


@pytest.mark.parametrize("mode", ["implicit", "explicit"])
def test_it_widens_before_many_labels_are_lost(mode):
    clicks = Clicks(30_000, SECOND, exponential(30 * MINUTE))
    engine = engine_with(mode=mode)
    learned = clicks.run(engine, 10 * MINUTE)
    early = clicks.event_ms < 4 * HOUR
    assert np.nansum(learned[early]) > 0.99 * clicks.truth[early].sum()
    assert 2.5 * HOUR < window_ms(engine) < 4 * HOUR


def test_a_window_that_is_set_stays_exact():
    clicks = Clicks(5000, SECOND, up_to(20 * MINUTE))
    learned = clicks.run(engine := engine_with(mode="implicit", window="10m"), 10 * MINUTE)
    in_time = clicks.of_event[clicks.label_ms - clicks.event_ms[clicks.of_event] <= 10 * MINUTE]
    assert window_ms(engine) == 10 * MINUTE
    np.testing.assert_array_equal(np.flatnonzero(learned[:4000]), in_time[in_time < 4000])


@pytest.mark.parametrize(("gap_ms", "delay_ms"), [(100, 40 * MINUTE), (10 * SECOND, DAY)])
def test_labels_that_come_long_after_their_window_are_found_by_the_sample(gap_ms, delay_ms):
    clicks = Clicks(4 * delay_ms // gap_ms, gap_ms, up_to(MINUTE))
    clicks.label_ms[::5] += delay_ms
    learned = clicks.run(engine := engine_with(mode="implicit"), delay_ms // 10)
    later = (clicks.event_ms > 1.2 * delay_ms) & (clicks.event_ms < 2 * delay_ms)
    np.testing.assert_array_equal(learned[later], clicks.truth[later])
    assert window_ms(engine) < 2 * delay_ms


def test_rare_slow_positives_count_beside_many_quick_zeros():
    clicks = Clicks(20_000, SECOND, up_to(HOUR), rate=0.01)
    negatives = np.flatnonzero(clicks.truth == 0)
    clicks.add_labels(negatives, clicks.event_ms[negatives] + 10, 0.0).run(engine := engine_with(), HOUR)
    assert window_ms(engine) > HOUR


@pytest.mark.parametrize(("count", "wild"), [(100, 2), (30_000, 1), (30_000, 60)])
def test_a_few_wild_labels_change_nothing(count, wild):
    clicks = Clicks(count, 30_000_000 // count, up_to(MINUTE))
    clicks.label_ms[:wild] = 5 * HOUR
    clicks.run(engine := engine_with(mode="implicit"), 10 * MINUTE)
    assert window_ms(engine) == 10 * MINUTE and outcomes(engine)["unmatched_label"] >= wild


def test_labels_that_are_sent_again_much_later_change_nothing():
    clicks = Clicks(20_000, SECOND, up_to(MINUTE))
    clicks.add_labels(clicks.of_event, clicks.label_ms + HOUR, 1.0).run(engine := engine_with(), HOUR)
    assert window_ms(engine) == 10 * MINUTE


def test_it_narrows_again_after_the_delays_have():
    clicks = Clicks(40_000, MINUTE, up_to(MINUTE))
    clicks.label_ms[:100] += HOUR
    clicks.run(engine_with(mode="implicit"), DAY // 2)
    windows_ms = [1000 * each.window_s for each in clicks.statistics]
    assert max(windows_ms) > HOUR and windows_ms[-1] <= max(windows_ms) / 2


def test_beyond_max_pending_a_sample_waits_for_the_whole_window():
    clicks = Clicks(30_000, SECOND, up_to(HOUR))
    learned = clicks.run(engine_with(mode="implicit", max_pending=1000), 10 * MINUTE)
    assert max(each.pending for each in clicks.statistics) <= 1000
    later = learned[clicks.event_ms > 2 * HOUR]
    assert np.sum(later >= 0) > 1500 and np.nanmean(later) == pytest.approx(0.3, abs=0.03)


def test_early_learning_stays_calibrated_while_it_widens():
    clicks = Clicks(40_000, 5 * SECOND, exponential(4 * HOUR))
    clicks.run(engine := engine_with(mode="implicit", learn="early"), HOUR)
    assert window_ms(engine) > 20 * HOUR
    assert clicks.probabilities[25_000:].mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("learn", ["at_close", "early"])
def test_results_depend_neither_on_cuts_nor_on_restarts(learn):
    clicks = Clicks(8000, SECOND, exponential(5 * MINUTE), partitions=3)
    clicks.label_ms[::5] += 50 * MINUTE
    clicks.partition[clicks.label_ms > HOUR] %= 2
    whole = engine_with(mode="implicit", learn=learn, idle="10s")
    clicks.run(whole, 8000 * SECOND)
    engine = Engine(whole.settings)
    for number, step in enumerate(clicks.steps(80 * SECOND)):
        engine.step(step)
        if number % 7 == 0:
            engine = Engine.restore(
                whole.settings, {name: part.copy() for name, part in engine.state().items()}
            )
    assert window_ms(engine) > HOUR and outcomes(engine)["silenced"]
    assert fingerprint(engine.state()) == fingerprint(whole.state())


def test_a_reshard_keeps_the_longest_window():
    engines = [engine_with(), engine_with(), engine_with()]
    for engine, delay_ms in zip(engines, (exactly(1), up_to(HOUR)), strict=False):
        Clicks(2000, 10 * SECOND, delay_ms).run(engine, HOUR)
    engines[2].take_over([(engine, np.arange(10)) for engine in engines[:2]])
    assert window_ms(engines[2]) == window_ms(engines[1]) > HOUR > window_ms(engines[0])
