"""Challengers, ignored and dropped features, and changes of rank."""

import numpy as np
import pytest

from occfm.solvers.losses import losses, probabilities
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.execution import EventReached
from occfm_worker.engine.fields import MappingChange
from occfm_worker.engine.records import BASELINE, FIRST_CANDIDATE, MODEL
from occfm_worker.settings.engine import EngineSettings
from tests.support.streams import shop, table_of, with_late_labels

COLUMNS, LABELS = shop(16_000)
HALF = 16
"""Steps."""


def steps_without(*fields, delay=2000, labels=LABELS):
    return with_late_labels(table_of({k: v for k, v in COLUMNS.items() if k not in fields}, labels), delay)


def scores_of(engine, steps):
    return np.concatenate([engine.step(step).scores for step in steps])


def trained(**settings):
    engine = Engine(EngineSettings(**settings))
    scores_of(engine, steps_without()[:HALF])
    return engine


def mapping(*names):
    return frozenset((name, False) for name in names)


def test_an_ignored_field_and_those_within_it_might_as_well_not_be_there():
    settings = EngineSettings(model={"ignore": ["user", "price"]}, challengers={"all": {"ignore": []}})
    scores = scores_of(Engine(settings), steps_without())
    narrow = scores_of(Engine(EngineSettings()), steps_without("user.tier", "user.country", "price"))
    np.testing.assert_array_equal(scores[:, :FIRST_CANDIDATE], narrow)
    np.testing.assert_array_equal(
        scores[:, FIRST_CANDIDATE], scores_of(Engine(EngineSettings()), steps_without())[:, MODEL]
    )


def test_a_challenger_starts_as_a_copy_or_from_nothing_and_leaves_the_model_alone():
    alone, engine = trained(), trained()
    challengers = {"twin": {}, "cold": {"from": "scratch"}, "other": {"solver": "linear"}}
    engine.reconfigure(EngineSettings(challengers=challengers))
    scores = scores_of(engine, steps_without()[HALF:])
    np.testing.assert_array_equal(scores[:, MODEL], scores_of(alone, steps_without()[HALF:])[:, MODEL])
    np.testing.assert_array_equal(scores[:, FIRST_CANDIDATE], scores[:, MODEL])
    assert scores[0, FIRST_CANDIDATE + 1] == scores[0, FIRST_CANDIDATE + 2] == 0 != scores[0, MODEL]
    twin, cold, _ = (each.standing() for each in engine.learners.comparisons.values())
    assert (twin.examples, twin.difference) == (6000, 0), "events that were open at the start do not count"
    assert cold.difference > 0


def test_a_promotion_swaps_two_learners_who_go_on_as_they_would_have():
    settings = {"model": {"ignore": ["slot"]}, "challengers": {"all": {"ignore": [], "rank": 4}}}
    expected, engine = scores_of(trained(**settings), steps_without()[HALF:]), trained(**settings)
    standing = engine.learners.comparisons["all"].standing()
    assert standing.difference < 0
    engine.promote("all")
    assert (engine.settings.model.rank, engine.settings.challengers["all"].ignore) == (4, ("slot",))
    scores = scores_of(engine, steps_without()[HALF:])
    np.testing.assert_array_equal(scores[:, [MODEL, FIRST_CANDIDATE]], expected[:, [FIRST_CANDIDATE, MODEL]])
    assert engine.learners.comparisons["all"].standing().difference > 0


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("how", ["dropped", "ignored"])
def test_losing_the_strongest_feature_leaves_the_mean_right_before_any_label_has_come(task, how):
    labels = LABELS if task == "classification" else 100 + 10 * LABELS - 30 * COLUMNS["slot"]
    predicted = probabilities if task == "classification" else np.asarray
    engine, unprepared = Engine(EngineSettings(task=task)), Engine(EngineSettings(task=task))
    for each in (engine, unprepared):
        scores_of(each, steps_without(labels=labels)[:HALF])
    if how == "dropped":
        engine.reconfigure(engine.settings, MappingChange(mapping("slot", "user"), mapping("user")))
    else:
        engine.reconfigure(EngineSettings(task=task, model={"ignore": ["slot"]}))
    later = steps_without(*["slot"] * (how == "dropped"), labels=labels)[HALF:]
    window, observed = predicted(scores_of(engine, later[:4])), labels[8000:10_000].mean()
    assert window.mean(axis=0)[[MODEL, BASELINE]] == pytest.approx([observed] * 2, rel=0.06)
    # By now it has learned the events that were open at the change, which had the feature.
    assert predicted(scores_of(engine, later[4:8]))[:, MODEL].mean() == pytest.approx(observed, rel=0.08)
    assert engine.statistics().learned == 10_000
    if task == "classification":
        assert (
            predicted(scores_of(unprepared, steps_without("slot")[HALF : HALF + 4]))[:, MODEL].mean()
            < 0.7 * observed
        )


def test_a_higher_rank_changes_no_score_and_a_lower_one_keeps_most():
    labels = ((COLUMNS["user.country"] + COLUMNS["item"]) % 2 != LABELS * COLUMNS["user.tier"]).astype(float)
    steps = steps_without(labels=labels)

    def first_scores(rank):
        engine = Engine(EngineSettings(model={"rank": 8}))
        scores_of(engine, steps[:HALF])
        engine.reconfigure(EngineSettings(model={"rank": rank}))
        assert len(engine.learner.ensemble.model.signs) == rank
        scores = engine.learner.predict(table_of(COLUMNS, labels).features.slice(8000, 16_000))
        scores_of(engine, steps[HALF:])
        return scores

    np.testing.assert_allclose(first_scores(20), first_scores(8), atol=1e-4)
    whole, lower, none = (
        losses("classification", first_scores(rank), labels[8000:]).mean() for rank in (8, 4, 0)
    )
    assert lower - whole < (none - whole) / 3


def test_a_field_that_becomes_categorical_loses_only_its_numbers():
    engine = trained()
    engine.reconfigure(
        engine.settings,
        MappingChange(mapping("price", "user"), frozenset({("price", True), ("user.tier", False)})),
    )
    sample = engine.monitors.recent.rows()
    kept = engine.monitors.fields.covers(["slot", "user.tier", "item", "noise"], sample.tags)
    np.testing.assert_array_equal(sample.values != 0, kept)


def test_the_engine_can_stop_with_the_model_as_it_scored_an_event():
    expected, engine = scores_of(trained(), steps_without()[HALF : HALF + 1]), trained()
    engine.stop_at = b"8400"
    with pytest.raises(EventReached) as stopped:
        engine.step(steps_without()[HALF])
    assert engine.learner.predict(stopped.value.row) == expected[400, MODEL]
    assert f"slot={COLUMNS['slot'][8400]}" in stopped.value.names.values()


def test_frozen_challengers_do_not_learn_what_the_model_is_spared():
    engine = trained(challengers={"twin": {}})
    engine.frozen = True
    scores = scores_of(engine, steps_without()[HALF:])
    np.testing.assert_array_equal(scores[:, FIRST_CANDIDATE], scores[:, MODEL])


@pytest.mark.parametrize("change", ["none", "freeze", "adopt", "promote"])
def test_the_baseline_is_the_linear_solver_whatever_becomes_of_the_model(change):
    settings = EngineSettings(challengers={"other": {"solver": "fm"}})
    engine, steps = Engine(settings), steps_without()
    first = scores_of(engine, steps[:HALF])
    assert "baseline" not in engine.state()["engine"].values
    engine.frozen = change == "freeze"
    if change == "adopt":
        engine.adopt(Engine(settings).learner)
    elif change == "promote":
        engine.promote("other")
    second = scores_of(engine, steps[HALF : HALF + 2])
    engine = Engine.restore(engine.settings, engine.state())
    scores = np.concatenate([first, second, scores_of(engine, steps[HALF + 2 :])])
    expected = scores_of(Engine(EngineSettings(model={"solver": "linear"})), steps)[:, MODEL]
    np.testing.assert_allclose(scores[:, BASELINE], expected, atol=1e-9)
