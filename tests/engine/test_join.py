"""One test for each row of the join table in docs/reference/label-join.md."""

from dataclasses import replace

import numpy as np
import pytest

from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import FOREVER, StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import EPOCH_MS, events_of, labels_of


def engine_with(**labels):
    return Engine(
        EngineSettings(model={"solver": "linear"}, labels={"window": "100ms", "idle": "1s", **labels})
    )


def step(engine, events=(), labels=(), labels_until=None, quiet_until=0):
    until = FOREVER if labels_until is None else EPOCH_MS + labels_until
    watermarks = Watermarks(until, EPOCH_MS + quiet_until)
    return engine.step(StepInput({0: events_of(*events)}, {0: labels_of(*labels)}, watermarks))


def learned(output):
    return list(zip(output.examples.number.tolist(), output.examples.label.tolist(), strict=True))


def outcomes(engine):
    return {name: count for name, count in engine.statistics().join.items() if count}


def test_explicit_learns_when_the_label_comes_and_lets_the_rest_expire():
    engine = engine_with()
    output = step(engine, [("a", 0), ("b", 1), ("c", 60)], [("b", 50, 1)], quiet_until=500)
    assert output.predictions.ids.tolist() == [b"a", b"b", b"c"]
    assert learned(output) == [(1, 1)]
    assert output.examples.delay_ms.tolist() == [49]
    assert output.scores[1, 0] == 0 < output.scores[2, 0]
    assert outcomes(engine) == {"matched": 1, "expired": 2}
    assert engine.statistics().pending == engine.statistics().open_events == 0


def test_loss_comes_from_the_published_score_not_the_one_at_learning_time():
    engine = engine_with()
    step(engine, [("a", 0), ("d", 0)])
    step(engine, labels=[("a", 5, 1), ("d", 6, 1)])
    assert engine.statistics().loss["model"] == pytest.approx(2 * np.log(2))


def test_implicit_learns_positives_and_negatives_only_when_the_window_closes():
    engine = engine_with(mode="implicit")
    assert learned(step(engine, [("a", 0), ("b", 1)], [("b", 50, 1)])) == []
    assert learned(step(engine, [("c", 90)], [("c", 102, 1)])) == [(0, 0), (1, 1)]
    assert outcomes(engine) == {"matched": 1, "negative": 1}


@pytest.mark.parametrize("event_ms", [0, 15, 40])
def test_in_implicit_mode_any_positive_in_the_window_wins_with_its_own_weight(event_ms):
    engine = engine_with(mode="implicit")
    labels = replace(labels_of(("a", 10, 0), ("a", 20, 1), ("a", 30, 0)), weight=np.array([0.0, 3.0, 5.0]))
    inputs = StepInput(
        {0: events_of(("a", event_ms))}, {0: labels}, Watermarks(quiet_until_ms=EPOCH_MS + 9000)
    )
    output = engine.step(inputs)
    assert learned(output) == [(0, 1)]
    assert output.examples.weight.tolist() == [3]
    assert outcomes(engine)["duplicate_label"] == 1


def test_a_positive_after_the_window_does_not_win():
    engine = engine_with(mode="implicit")
    step(engine, [("a", 0)], [("a", 10, 0), ("a", 101, 1)], labels_until=50)
    assert learned(step(engine, quiet_until=9000)) == [(0, 0)]
    assert outcomes(engine) == {"matched": 1, "late_label": 1}


def test_a_step_of_journal_format_1_keeps_the_first_label():
    engine, watermarks = engine_with(mode="implicit"), Watermarks(FOREVER, EPOCH_MS + 9000, FOREVER, True)
    inputs = StepInput({0: events_of(("a", 0))}, {0: labels_of(("a", 10, 0), ("a", 20, 1))}, watermarks)
    assert learned(engine.step(inputs)) == [(0, 0)]


def test_inline_scores_then_learns():
    engine = engine_with(mode="inline")
    output = step(engine, [("a", 0, 1), ("d", 1, 1), ("a", 2, 0), ("unlabelled", 3)])
    assert output.scores[0, 0] == 0 < output.scores[1, 0]
    assert learned(output) == [(0, 1), (1, 1)]
    assert outcomes(engine) == {"matched": 2, "duplicate_event": 1, "expired": 1}


def test_a_label_before_its_event_waits_up_to_the_window():
    engine = engine_with()
    step(engine, labels=[("a", 0, 1), ("b", 0, 1)])
    output = step(engine, [("a", 100), ("b", 101)])
    assert learned(output) == [(0, 1)]
    assert output.scores[0, 0] == 0
    assert outcomes(engine) == {"early_label": 2, "matched": 1, "unmatched_label": 1}


def test_only_the_first_label_and_the_first_event_of_an_id_are_learned():
    engine = engine_with()
    output = step(engine, [("a", 0), ("a", 1), ("a", 30)], [("a", 10, 1), ("a", 20, 0)])
    assert len(output.predictions) == 3
    assert learned(output) == [(0, 1)]
    assert outcomes(engine) == {"matched": 1, "duplicate_event": 2, "duplicate_label": 1}
    assert learned(step(engine, [("a", 200)], [("a", 210, 0)])) == [(3, 0)]


def test_labels_after_the_window_or_with_no_event_are_dropped():
    engine = engine_with()
    step(engine, [("edge", 0), ("gone", 0)], [("edge", 100, 1), ("gone", 101, 1), ("nobody", 102, 1)])
    step(engine, [("held", 200)], [("held", 301, 1)], labels_until=250)
    step(engine, quiet_until=900)
    assert outcomes(engine) == {
        "matched": 1,
        "expired": 2,
        "early_label": 2,
        "unmatched_label": 2,
        "late_label": 1,
    }


def test_lagging_labels_never_make_negatives():
    engine = engine_with(mode="implicit")
    assert learned(step(engine, [(n, 10 * n) for n in range(500)], labels_until=0)) == []
    assert not engine.statistics().labels_silent
    output = step(engine, labels=[(n, 10 * n + 5, 1) for n in range(500)], labels_until=4995)
    assert learned(output) == [(n, 1) for n in range(490)]


def test_windows_that_overlap_a_silence_expire_unlearned():
    engine = engine_with(mode="implicit")

    def flow(start, stop, clicks):
        times = range(start, stop, 10)
        return step(engine, [(t, t) for t in times], [(t, t + 1, 1) for t in times if clicks and t % 20 == 0])

    outputs = [flow(0, 1000, True), flow(1000, 4000, False)]
    assert engine.statistics().labels_silent
    outputs.append(flow(4000, 5000, True))
    assert not engine.statistics().labels_silent
    times = np.concatenate([output.examples.time_ms for output in outputs]) - EPOCH_MS
    assert times.tolist() == [*range(0, 890, 10), *range(4010, 4890, 10)]
    assert outcomes(engine)["silenced"] == len(range(890, 4010, 10))


def test_a_pause_in_all_traffic_is_not_a_silence():
    engine = engine_with(mode="implicit")
    step(engine, [("a", 0), ("b", 1)], [("a", 5, 1)])
    assert learned(step(engine, [("c", 60_000)])) == [(0, 1), (1, 0)]
    assert not engine.statistics().labels_silent


def test_an_event_that_arrives_after_its_window_is_not_made_a_negative():
    engine = engine_with(mode="implicit")
    step(
        engine,
        [("a", 0), ("c", 400), ("b", 500), ("stale", 10)],
        [("a", 1, 1), ("c", 401, 1), ("b", 501, 1)],
        quiet_until=9000,
    )
    assert outcomes(engine) == {"matched": 3, "late_event": 1}


def test_near_the_cap_a_steady_sample_is_kept_for_its_whole_window():
    engine = engine_with(mode="implicit", window="1s", max_pending=500)
    examples = []
    for start in range(0, 20_000, 100):
        numbers = range(2 * start, 2 * start + 200)
        clicks = [(n - 600, n // 2, 1) for n in numbers if n % 4 == 0 and n >= 600]
        output = step(engine, [(n, n // 2) for n in numbers], clicks)
        assert len(output.predictions) == 200
        assert engine.statistics().pending <= 500
        examples += learned(output)
    assert all(label == (number % 4 == 0) for number, label in examples)
    per_half_window = np.bincount([number // 1000 for number, _ in examples])[10:-3]
    assert per_half_window.min() > 130
    assert outcomes(engine)["shed_event"] + len(examples) + engine.statistics().open_events == 40_000


def test_where_labels_are_rare_only_a_gap_far_beyond_the_usual_is_a_silence():
    engine = engine_with(mode="implicit", window="10s")
    clicks = np.cumsum(np.random.default_rng(0).exponential(3000, 200)).astype(int) // 100 * 100
    end = int(clicks[-1])
    step(
        engine,
        [(t, t) for t in range(0, end + 100, 100)],
        [(t, t + 1, 1) for t in sorted(set(clicks.tolist()))],
    )
    early = engine.statistics().join["silenced"]
    assert early <= clicks[2] // 100 + 1 and not engine.statistics().labels_silent
    step(engine, [(t, t) for t in range(end + 100, end + 300_000, 100)])
    assert engine.statistics().labels_silent
    step(engine, [("last", end + 320_000)], [("last", end + 320_000, 1)])
    assert outcomes(engine)["silenced"] > early + 2800
