import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.late_labels import late_by, late_scores
from occfm.features.rows import concat_rows
from occfm.solvers.hedge import REGRETS
from occfm.solvers.learner import Options
from occfm.solvers.losses import probabilities
from occfm.solvers.registry import new_learner
from occfm.solvers.saving import learner_of
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.merge import merge_times
from occfm_worker.engine.records import BASELINE, FIRST_CANDIDATE, FOREVER, MODEL, StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import events_of, final_fingerprint, labels_of, model_of


def messy_stream(seed, count=1500):
    """Three partitions of each kind, with disorder, repeats, early, late and lost labels, and a silence."""
    random = np.random.default_rng(seed)
    events, labels = [[], [], []], [[], [], []]
    for number in range(count):
        name = number - random.integers(30) if random.random() < 0.05 else number
        value = float(random.random() < 0.2 + 0.5 * (name % 3 == 0))
        events[random.integers(3)].append((name, number + random.integers(-20, 20), value))
        if random.random() < 0.8 and not 600 < number < 900:
            labels[random.integers(3)].append((name, number + random.integers(-30, 130), value))
    for partition in labels:
        partition.sort(key=lambda record: record[1] + random.integers(10))
    return events, labels


def in_merge_order(events, labels):
    """The plain twin of the merge: (is label, partition, record)."""
    keyed = [
        (time, kind, number, offset, record)
        for kind, (topic, build) in enumerate([(events, events_of), (labels, labels_of)])
        for number, partition in enumerate(topic)
        for offset, (time, record) in enumerate(
            zip(merge_times(build(*partition).time_ms, 0), partition, strict=True)
        )
    ]
    return [(kind, number, record) for _, kind, number, _, record in sorted(keyed)]


def step_input(records):
    events, labels = (
        {p: [r for k, n, r in records if (k, n) == (kind, p)] for p in range(3)} for kind in (0, 1)
    )
    return StepInput(
        {p: events_of(*r) for p, r in events.items()}, {p: labels_of(*r) for p, r in labels.items()}
    )


@pytest.mark.parametrize("solver", ["adaptive", "ocg"])
@pytest.mark.parametrize(
    ("mode", "cap", "learn"),
    [
        *((mode, 10_000, "at_close") for mode in ("explicit", "implicit", "inline")),
        ("implicit", 90, "at_close"),
        ("implicit", 10_000, "early"),
        ("implicit", 90, "early"),
    ],
)
def test_results_depend_neither_on_cuts_nor_on_restarts(solver, mode, cap, learn):
    settings = EngineSettings(
        model={"solver": solver, "min_labels": 150},
        labels={
            "mode": mode,
            "window": "100ms",
            "idle": "150ms",
            "max_pending": cap,
            "negative_rate": 0.7,
            "learn": learn,
        },
        challengers={"blind": {"ignore": ["f1"], "solver": "adaptive"}},
        metrics={"segments": ["f0", "f2"], "max_segment_values": 4},
        explain={"names": 8},
    )
    events, labels = messy_stream(seed=cap)
    records = in_merge_order(events, [] if mode == "inline" else labels)
    whole = Engine(settings)
    expected = whole.step(step_input(records))
    assert 200 < whole.statistics().learned < whole.statistics().examples
    assert 0 < expected.predictions.warming_up.sum() < 1500

    random = np.random.default_rng(1)
    cuts = [0, *sorted(random.integers(len(records), size=120)), len(records)]
    engine, outputs = Engine(settings), []
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        outputs.append(engine.step(step_input(records[start:stop])))
        if random.random() < 0.1:
            engine = Engine.restore(settings, {name: part.copy() for name, part in engine.state().items()})
    assert np.array_equal(np.concatenate([output.scores for output in outputs]), expected.scores)
    flags = np.concatenate([output.predictions.warming_up for output in outputs])
    assert np.array_equal(flags, expected.predictions.warming_up)
    assert final_fingerprint(engine) == final_fingerprint(whole)
    assert engine.regret() == whole.regret()


@pytest.mark.parametrize("seed", range(5))
def test_the_explicit_join_equals_a_dictionary(seed):
    records = in_merge_order(*messy_stream(seed))
    engine = Engine(EngineSettings(model={"solver": "linear"}, labels={"window": "1h"}))
    numbers, values, expected, count = {}, {}, [], 0
    for is_label, _, (name, _, value) in records:
        table = values if is_label else numbers
        if name not in table:
            table[name] = value if is_label else count
            if name in numbers and name in values:
                expected.append((numbers[name], values[name]))
        count += not is_label
    examples = [engine.step(step_input(records[at : at + 97])).examples for at in range(0, len(records), 97)]
    assert [pair for part in examples for pair in zip(part.number, part.label, strict=True)] == expected


@pytest.mark.parametrize(("mode", "learn"), [("explicit", "at_close"), ("implicit", "early")])
def test_joins_that_are_split_and_merged_lose_no_outcome(mode, learn):
    settings = EngineSettings(
        model={"solver": "linear"}, labels={"mode": mode, "window": "1s", "learn": learn}
    )
    records, ending = in_merge_order(*messy_stream(0, 600)), Watermarks(quiet_until_ms=FOREVER)
    whole, parts, merged = Engine(settings), [Engine(settings), Engine(settings)], Engine(settings)
    whole.step(step_input(records[:500]))
    for side, part in enumerate(parts):
        part.take_over([(whole, np.flatnonzero(whole.waiting().id_hash % 2 == side))])
    merged.take_over([(part, np.arange(part.statistics().pending)) for part in parts])
    assert merged.statistics().open_events == whole.statistics().open_events > 50
    assert merged.statistics().pending == whole.statistics().pending
    rest = step_input(records[500:])._replace(watermarks=ending)
    found, expected = (engine.step(rest).examples for engine in (merged, whole))
    assert sorted(zip(*found[:4], strict=True)) == sorted(zip(*expected[:4], strict=True))
    before = [sorted(each.scores[each.number < 200, MODEL]) for each in (found, expected)]
    assert before[0] == before[1]


def test_statistics_agree_with_scikit_learn():
    engine = Engine(EngineSettings(model={"solver": "linear"}))
    examples = engine.step(step_input(in_merge_order(*messy_stream(0)))).examples
    chances, statistics = probabilities(examples.scores[:, 0].copy()), engine.statistics()
    assert statistics.loss["model"] / statistics.weight == pytest.approx(log_loss(examples.label, chances))
    assert statistics.recent_auc == pytest.approx(roc_auc_score(examples.label, chances), abs=0.003)
    assert statistics.recent_calibration.sum(axis=0) == pytest.approx(
        [len(chances), chances.sum(), examples.label.sum()]
    )
    assert statistics.label_delay_counts[0] == (examples.delay_ms <= 10).sum()


def test_sampling_negatives_keeps_probabilities_calibrated():
    random = np.random.default_rng(0)
    events = events_of(*((number, number, random.random() < 0.05) for number in range(40_000)))
    engine = Engine(EngineSettings(labels={"mode": "inline", "negative_rate": 0.1}))
    output = engine.step(StepInput({0: events}, {}))
    assert engine.statistics().learned == pytest.approx(40_000 * (0.05 + 0.095), rel=0.05)
    assert probabilities(output.predictions.score[20_000:]).mean() == pytest.approx(0.05, rel=0.1)


def test_a_frozen_model_scores_and_is_measured_but_does_not_change():
    engine = Engine(EngineSettings(labels={"mode": "inline"}))
    engine.step(StepInput({0: events_of(*((n, n, 1) for n in range(50)))}, {}))
    before = model_of(engine)
    engine.frozen = True
    engine.step(StepInput({0: events_of(*((n, n, 0) for n in range(50, 100)))}, {}))
    assert model_of(engine) == before
    assert (engine.statistics().examples, engine.statistics().learned) == (100, 50)


def late_steps(count, delay, step=500):
    """Labels in long runs, each `delay` events late, with the labels themselves."""
    labels = np.repeat(np.random.default_rng(0).integers(2, size=count // 100), 100).astype(float)
    events = events_of(*((n, 2 * n) for n in range(count)))
    late = labels_of(*((n, 2 * (n + delay) + 1, labels[n]) for n in range(count - delay)))
    cuts = range(0, count, step)
    return labels, [
        StepInput({0: events.slice(at, at + step)}, {0: late.slice(max(at - delay, 0), at + step - delay)})
        for at in cuts
    ]


def test_the_join_hands_each_prediction_snapshot_back_with_its_label():
    labels, steps = late_steps(3000, 300)
    engine = Engine(EngineSettings(challengers={"safe": {"solver": "hedged"}}))
    scores = np.concatenate([engine.step(step).scores for step in steps])
    rows = concat_rows([step.events[0].features for step in steps])
    for column, solver in ((MODEL, "adaptive"), (BASELINE, "linear"), (FIRST_CANDIDATE, "hedged")):
        expected = late_scores(
            new_learner(Options("classification", solver)), rows, labels, late_by(300, 3000)
        )
        np.testing.assert_array_equal(scores[:, column], expected)


def test_an_adopted_model_is_not_judged_by_its_predecessors_scores():
    (_, steps), engine = late_steps(3000, 300, step=300), Engine(EngineSettings())
    for step in steps[:5]:
        engine.step(step)
    engine.adopt(learner_of(engine.state()["model"].copy()))
    model = engine.learner.ensemble.model
    regrets = model.hedge[REGRETS].copy()
    assert model.blend["open_count"] == 0
    engine.step(steps[5])
    np.testing.assert_array_equal(model.hedge[REGRETS], regrets)
    engine.step(steps[6])
    assert (model.hedge[REGRETS] != regrets).any()
