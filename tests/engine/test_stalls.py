"""A negative is learned only if labels were flowing past its window's end, and quiet topics still learn."""

import numpy as np
import pytest

from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import FOREVER, StepInput, Watermarks
from occfm_worker.settings.topic_list import TOPIC_STRIDE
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


def implicit(**labels):
    return engine_with(**{"mode": "implicit", "window": "1m", "idle": "30s"} | labels)


def twenty_minutes(**options):
    return Clicks(12_000, 100, up_to(40 * SECOND), **options)


def assert_all_learned(clicks, learned, but_the_last_ms=2 * MINUTE):
    due = clicks.event_ms < clicks.event_ms[-1] - but_the_last_ms
    np.testing.assert_array_equal(learned[due], clicks.truth[due])


@pytest.mark.parametrize("learn", ["at_close", "early"])
@pytest.mark.parametrize(("partitions", "stalled"), [(2, 1), (12, 5), (12, None)])
def test_labels_that_stall_and_catch_up_are_all_learned(partitions, stalled, learn):
    clicks = twenty_minutes(partitions=partitions)
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, stalled)
    assert_all_learned(clicks, clicks.run(implicit(learn=learn), 10 * SECOND))
    before, during, near_the_end, after = (clicks.statistics[6 * minute] for minute in (4, 9, 13, 16))
    assert (before.labels_silent, during.labels_silent, after.labels_silent) == (False, True, False)
    assert stalled is None or during.silent_partitions == (stalled,)
    assert during.learned == near_the_end.learned


def test_a_second_topic_with_few_of_the_labels_stalls():
    clicks = twenty_minutes()
    clicks.partition[clicks.random.random(len(clicks.value)) < 0.03] = TOPIC_STRIDE
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, TOPIC_STRIDE)
    assert_all_learned(clicks, clicks.run(implicit(), 10 * SECOND))


def test_explicit_labels_that_stall_find_their_events():
    clicks = twenty_minutes(rate=1)
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, 1)
    assert_all_learned(clicks, clicks.run(implicit(mode="explicit"), 10 * SECOND))


@pytest.mark.parametrize(("events_ms", "labels_ms"), [(14, 14), (12, 14)])
def test_both_topics_stall(events_ms, labels_ms):
    clicks = twenty_minutes()
    clicks.hold_events(5 * MINUTE, events_ms * MINUTE)
    clicks.hold_labels(5 * MINUTE, labels_ms * MINUTE)
    assert_all_learned(clicks, clicks.run(implicit(), 10 * SECOND))


def test_labels_stall_while_they_peter_out_after_the_last_event():
    clicks = Clicks(5000, 1, exponential(8 * SECOND))
    clicks.event_ms[2500:] += HOUR
    clicks.label_ms[clicks.of_event >= 2500] += HOUR
    clicks.hold_labels(HOUR + 12 * SECOND, HOUR + 10 * MINUTE)
    learned = clicks.run(implicit(window="2m"), 20 * SECOND, end_ms=HOUR + 40 * MINUTE)
    np.testing.assert_array_equal(learned, clicks.truth)


@pytest.mark.parametrize("fate", ["lost", "restamped"])
def test_a_partition_that_resumes_with_later_times_censors_the_windows_that_overlap(fate):
    clicks = twenty_minutes()
    is_held = clicks.hold_labels(5 * MINUTE, 14 * MINUTE, 1)
    clicks.label_ms[is_held] = 14 * MINUTE if fate == "restamped" else DAY
    engine = implicit()
    learned = clicks.run(engine, 10 * SECOND)
    assert clicks.false_negatives(learned) == 0
    assert outcomes(engine)["silenced"] == pytest.approx(10 * MINUTE / 100, abs=50)


def test_a_short_silence_of_one_partition_does_not_cost_a_long_window():
    clicks = Clicks(20_000, 1000, up_to(MINUTE), partitions=4)
    clicks.label_ms[clicks.hold_labels(3 * HOUR, 3 * HOUR + 20 * MINUTE, 1)] = 3 * HOUR + 20 * MINUTE
    engine = implicit(window="1d")
    clicks.run(engine, 10 * MINUTE)
    assert any(each.labels_silent for each in clicks.statistics)
    engine.step(StepInput({}, {}, Watermarks(FOREVER, FOREVER)))
    assert "silenced" not in outcomes(engine)


def test_without_room_to_wait_the_oldest_events_expire_unlearned():
    clicks = twenty_minutes()
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, 1)
    engine = implicit(max_pending=3000)
    assert clicks.false_negatives(clicks.run(engine, 10 * SECOND)) == 0
    assert outcomes(engine)["silenced"] > 2000 and max(each.pending for each in clicks.statistics) <= 3000


def test_a_partition_that_stays_silent_is_given_up():
    clicks = twenty_minutes()
    clicks.partition[clicks.label_ms > 3 * MINUTE] = 0
    learned = clicks.run(implicit(idle="2s"), 10 * SECOND)
    assert np.isnan(learned[(clicks.event_ms > 3 * MINUTE) & (clicks.event_ms < 12 * MINUTE)]).all()
    assert not np.isnan(learned[(clicks.event_ms > 14 * MINUTE) & (clicks.event_ms < 18 * MINUTE)]).any()
    assert clicks.false_negatives(learned) == 0 and not clicks.statistics[-1].labels_silent


@pytest.mark.parametrize("in_a_row", [5, 50, 300])
def test_a_producer_without_keys_moves_from_partition_to_partition(in_a_row):
    clicks = twenty_minutes()
    runs = np.argsort(np.argsort(clicks.label_ms)) // in_a_row
    clicks.partition = clicks.random.integers(12, size=runs.max() + 1)[runs]
    assert_all_learned(clicks, clicks.run(implicit(), 10 * SECOND), 5 * MINUTE)


def test_labels_move_to_another_topic():
    clicks = twenty_minutes(partitions=4)
    clicks.partition[clicks.label_ms > 5 * MINUTE] += TOPIC_STRIDE
    assert_all_learned(clicks, clicks.run(implicit(), 10 * SECOND))


def test_a_partition_with_a_few_stray_labels_is_not_missed():
    clicks = twenty_minutes()
    clicks.partition[np.argsort(clicks.label_ms)[[0, 1, 2, *range(1000, 1030), 2000]]] = 7
    assert_all_learned(clicks, clicks.run(implicit(), 10 * SECOND))


def test_sparse_positives_on_many_partitions_are_no_outage_but_their_stall_is_noticed():
    clicks = Clicks(40_000, 10 * SECOND, up_to(MINUTE), rate=0.02, partitions=8)
    clicks.hold_labels(3 * DAY, 4 * DAY, 3)
    learned = clicks.run(implicit(idle="5m", window="10m"), HOUR)
    is_due = (clicks.event_ms > 2 * HOUR) & (clicks.event_ms < clicks.event_ms[-1] - 8 * HOUR)
    np.testing.assert_array_equal(learned[is_due], clicks.truth[is_due])


@pytest.mark.parametrize("delay_ms", [exactly(1), exactly(20 * SECOND), up_to(40 * SECOND)])
@pytest.mark.parametrize(("count", "gap_ms"), [(100, 10), (3000, 100)])
def test_when_traffic_ends_every_window_closes_within_a_few_silence_limits(count, gap_ms, delay_ms):
    clicks = Clicks(count, gap_ms, delay_ms, partitions=4)
    learned = clicks.run(implicit(), 20 * SECOND, end_ms=count * gap_ms + 5 * MINUTE)
    np.testing.assert_array_equal(learned, clicks.truth)


def test_when_traffic_breaks_off_only_the_events_that_may_have_a_label_in_flight_wait():
    clicks = Clicks(3000, 10, up_to(2 * SECOND))
    clicks.hold_labels(30 * SECOND, DAY)
    engine = implicit()
    learned = clicks.run(engine, 20 * SECOND, end_ms=5 * MINUTE)
    assert clicks.false_negatives(learned) == 0 and 200 < engine.statistics().open_events < 420
    assert engine.next_close_ms() > engine.merger.event_reached_ms[0] + HOUR


def test_a_stall_is_waited_out_through_a_restart_and_a_reshard():
    clicks = twenty_minutes()
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, 1)
    engine = implicit()
    for number, step in enumerate(clicks.steps(MINUTE)):
        if number == 7:
            former = Engine.restore(engine.settings, engine.state())
            engine = implicit()
            engine.merger = former.merger
            engine.take_over([(former, np.arange(former.statistics().pending))])
        examples = engine.step(step).examples
        np.testing.assert_array_equal(examples.label, clicks.truth[examples.number])
    assert outcomes(engine).keys() == {"matched", "negative"}


def test_a_step_of_format_2_lets_one_partition_speak_for_all():
    clicks = twenty_minutes()
    clicks.hold_labels(5 * MINUTE, 14 * MINUTE, 1)
    engine = implicit()
    for step in clicks.steps(MINUTE):
        engine.step(step._replace(watermarks=step.watermarks._replace(before_format_3=True)))
    assert outcomes(engine)["unmatched_label"] > 700
