"""Lists in the engine: what waits for a list's end, what is never learned, and what is held fixed."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from occfm.features.keys import category_key
from occfm.features.rows import rows_of_named
from occfm.solvers.saving import model_state
from occfm_worker.datafiles.batch import numbered_ids
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.join.chunks import MemoryChunkStore
from occfm_worker.engine.join.open_events import pending
from occfm_worker.engine.join.rules.lists import LONGEST_LIST_MS
from occfm_worker.engine.positions import with_positions
from occfm_worker.engine.records import (
    FOREVER,
    LIST_ENDS,
    LIST_GOES_ON,
    LIST_MAY_GO_ON,
    MODEL,
    Events,
    Labels,
    StepInput,
    Watermarks,
    blobs_of,
)
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import EPOCH_MS

SIZE = 4
AT_THE_END = StepInput({}, {}, Watermarks(quiet_until_ms=FOREVER))


def listed(count, *, items=8, shown=None, ends_are_known=True, gap_ms=2000):
    """Lists of four, each at one time. Low items and early places get more clicks. Places count from 1."""
    random = np.random.default_rng(0)
    size = count * SIZE
    number, place = np.divmod(np.arange(size), SIZE)
    item = random.integers(items, size=size)
    features = [[("item", each)] for each in item]
    for row in np.flatnonzero(place < (shown or 0)):
        features[row].append(("place", place[row] + 1))
    named = [
        [(category_key(name, str(value)), f"{name}={value}", 1.0) for name, value in row] for row in features
    ]
    labels = random.random(size) < (0.9 - 0.1 * item) / (1 + place)
    known_rest = np.where(place == SIZE - 1, LIST_ENDS, LIST_GOES_ON)
    events = Events(
        numbered_ids(0, size),
        EPOCH_MS + gap_ms * number,
        rows_of_named(named),
        np.ones(size),
        labels.astype(float),
        np.full(size, np.nan),
        group=blobs_of(b"%d" % each for each in number),
        rest_of_list=known_rest if ends_are_known else np.full(size, LIST_MAY_GO_ON),
    )
    return with_positions(events, "place", may_be_null=True) if shown else events


def engine_of(mode="inline", **labels):
    return Engine(EngineSettings(model={"solver": "linear"}, labels={"mode": mode, **labels}))


def run(engine, events, cuts=(), labels=None):
    """With `labels`, those all come first, as when their producer's clock is behind."""
    if labels:
        engine.step(StepInput({}, {0: labels}))
    spans = pairwise([0, *cuts, len(events)])
    return [engine.step(StepInput({0: events.slice(*span)}, {})) for span in spans]


def scores_of(outputs):
    return np.concatenate([output.predictions.score for output in outputs])


def early_labels(events):
    return Labels(events.ids, np.full(len(events), EPOCH_MS - 1), events.label, events.weight)


@pytest.mark.parametrize("ends_are_known", [True, False])
@pytest.mark.parametrize("labels", [{}, {"window": "0s"}, {"mode": "explicit"}])
def test_no_label_is_learned_until_its_whole_list_is_scored(labels, ends_are_known):
    events = listed(30, items=1, ends_are_known=ends_are_known)
    sent = early_labels(events) if "mode" in labels else None
    engine = engine_of(**labels)
    scores = scores_of(run(engine, events, labels=sent)).reshape(-1, SIZE)
    assert (scores == scores[:, :1]).all()  # The items are alike, so only learning could part them.
    assert (np.diff(scores[:, 0]) != 0).all()
    engine.step(AT_THE_END)
    assert engine.learned == engine.statistics().join["matched"] == len(events)

    cut = run(engine_of(**labels), events, cuts=[1, 6, 8, 51], labels=sent)
    np.testing.assert_array_equal(scores_of(cut), scores.reshape(-1))


def test_a_window_does_not_close_within_a_list():
    events = listed(20, items=1)
    events = replace(events, time_ms=EPOCH_MS + np.arange(len(events)))
    engine = engine_of("implicit", window="0s")
    clicked = np.flatnonzero(events.label)
    clicks = Labels(events.ids, events.time_ms, events.label, events.weight).take(clicked)
    scores = engine.step(StepInput({0: events}, {0: clicks})).predictions.score.reshape(-1, SIZE)
    assert engine.learned > 60
    assert (scores[:, 1:] == scores[:, 1:2]).all()


def test_a_list_whose_end_does_not_show_is_learned_a_second_later_even_after_a_restart():
    engine = engine_of()
    run(engine, listed(2, ends_are_known=False))
    assert engine.learned == SIZE
    engine = Engine.restore(engine.settings, {name: part.copy() for name, part in engine.state().items()})
    due_ms = engine.next_close_ms()
    assert due_ms == EPOCH_MS + 2000 + LONGEST_LIST_MS + 1
    for now_ms, learned in (due_ms - 1, SIZE), (due_ms, 2 * SIZE):
        engine.step(StepInput({}, {}, Watermarks(quiet_until_ms=now_ms)))
        assert engine.learned == learned


def test_lists_that_share_one_time_are_learned_after_a_thousand_events():
    engine = engine_of()
    run(engine, listed(300, ends_are_known=False, gap_ms=0))
    assert engine.learned == 200


@pytest.mark.parametrize("has_lists", [True, False])
@pytest.mark.parametrize("labels", [{}, {"window": "0s"}, {"mode": "implicit", "window": "1s"}])
def test_an_item_that_was_not_shown_is_scored_and_teaches_nothing(labels, has_lists):
    events = listed(50, shown=2)
    if not has_lists:
        events = replace(events, group=None, rest_of_list=None)
    is_shown = ~np.isnan(events.position)
    shown = events.take(np.flatnonzero(is_shown))
    if has_lists:
        shown = replace(shown, rest_of_list=np.tile([LIST_GOES_ON, LIST_ENDS], 50))
    clicks = Labels(shown.ids, shown.time_ms, shown.label, shown.weight).take(np.flatnonzero(shown.label))

    engines = [engine_of(**labels), engine_of(**labels)]
    for engine, given in zip(engines, (events, shown), strict=True):
        output = engine.step(StepInput({0: given}, {0: clicks} if "mode" in labels else {}))
        assert len(output.predictions) == len(given)
    ours, theirs = (model_state(engine.learner).arrays for engine in engines)
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert engines[0].learned == engines[1].learned > 90
    assert engines[0].statistics().join["not_shown"] == 100


def test_within_a_list_every_item_is_scored_as_the_first():
    events = listed(200, items=1, shown=3)
    (output,) = run(engine_of(), events)
    own = output.predictions.score.reshape(-1, SIZE)
    held = output.lists.scores[:, MODEL].reshape(-1, SIZE)
    assert own[-1, 0] > own[-1, 1] > own[-1, 2]
    np.testing.assert_array_equal(own[:, 3], own[:, 0])  # It was not shown.
    np.testing.assert_array_equal(held, np.tile(own[:, :1], SIZE))


def test_the_recent_auc_within_lists_is_scikit_learns_and_survives_a_restart():
    events = listed(512, shown=SIZE)
    engine = engine_of("explicit", window="1h")
    assert engine.statistics().recent_group_auc is None
    labels = Labels(events.ids, events.time_ms + 1, events.label, events.weight)
    output = engine.step(StepInput({0: events}, {0: labels.slice(0, 1001)}))
    engine = Engine.restore(engine.settings, {name: part.copy() for name, part in engine.state().items()})
    engine.step(StepInput({}, {0: labels.slice(1001, len(labels))}))
    engine = Engine.restore(engine.settings, {name: part.copy() for name, part in engine.state().items()})

    lists = zip(events.label.reshape(-1, SIZE), output.lists.scores[:, MODEL].reshape(-1, SIZE), strict=True)
    expected = np.mean([roc_auc_score(labels, scores) for labels, scores in lists if np.ptp(labels)])
    assert 0.6 < expected == pytest.approx(engine.statistics().recent_group_auc, abs=1e-9)


def test_a_step_of_an_earlier_format_is_repeated_without_lists():
    events = listed(5, items=1)
    output = engine_of().step(StepInput({0: events}, {}, Watermarks(before_format_3=True)))
    assert output.lists is None
    assert len(set(output.predictions.score)) == len(events)


def test_a_list_that_was_sealed_while_it_waited_is_learned_once(monkeypatch):
    monkeypatch.setattr(pending, "SMALLEST_CHUNK_BYTES", 0)
    events = listed(10, shown=SIZE, ends_are_known=False)
    store = MemoryChunkStore()
    steady = engine_of()
    expected = scores_of(run(steady, events))
    engine = Engine(steady.settings, chunk_store=store)
    outputs = []
    for start, stop in pairwise([0, 6, 9, 10, 21, 40]):
        outputs.append(engine.step(StepInput({0: events.slice(start, stop)}, {})))
        assert engine.seal()
        parts = {name: part.copy() for name, part in engine.state(self_contained=False).items()}
        engine = Engine.restore(engine.settings, parts, chunk_store=store)
    np.testing.assert_array_equal(scores_of(outputs), expected)
    engine.step(AT_THE_END)
    assert (engine.learned, engine.statistics().open_events) == (len(events), 0)
