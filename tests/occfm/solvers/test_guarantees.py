"""The bounds of docs/design/algorithm.md and docs/reference/solvers.md, with their constants."""

import numpy as np
import pytest

from benchmarks.late_labels import late_by, late_order, late_scores, running_constant
from occfm.analysis.best_fixed.solver import solve
from occfm.analysis.synthetic import ClickStream
from occfm.features.keys import category_key, index_key
from occfm.features.rows import Rows, rows_of
from occfm.kernels.jit import kernel
from occfm.solvers.convex.pair_descent import PairDescent
from occfm.solvers.hedge import SCORES, WEIGHTS, judge, new_hedge
from occfm.solvers.hedged import without_bins
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import losses, probabilities
from occfm.solvers.registry import new_learner
from tests.support.learners import capturing, dense_scores, fingerprint, mixed_stream

EVENTS, DELAY = 60_000, 20
NUMBER = np.arange(EVENTS)


def flipping(random):
    """Whatever the latest labels say is wrong by the time that they have come."""
    return (NUMBER // DELAY % 2) ^ (random.random(EVENTS) < 0.02), late_by(DELAY, EVENTS)


def bursts(random):
    """Runs of one class, whose labels all come when the run has ended."""
    return np.repeat(random.integers(2, size=EVENTS // DELAY), DELAY), (NUMBER // DELAY + 1) * DELAY


def positives_first(random):
    labels = random.random(EVENTS) < np.repeat(random.uniform(0, 0.8, EVENTS // DELAY), DELAY)
    return labels, NUMBER + 1 + np.where(labels, 0, DELAY)


@pytest.fixture(params=[flipping, bursts, positives_first])
def hostile(request):
    labels, due = request.param(np.random.default_rng(0))
    return labels.astype(float), due


def bound(due, each):
    """4.4 ρ √(DT), given every expert's loss and the published one, by event."""
    _, learns = late_order(due)
    return 4.4 * np.ptp(each, axis=0).max() * np.sqrt(np.cumsum(np.where(learns, -1, 1)).max() * EVENTS)


@kernel
def run_hedge(hedge, scores, labels, events, learns, published):
    newest = 0
    for operation in range(len(events)):
        event = events[operation]
        for expert in range(len(scores)):
            hedge[SCORES, expert] = scores[expert, event]
            if not learns[operation]:
                newest = event
                published[event] += hedge[WEIGHTS, expert] * scores[expert, event]
        if learns[operation]:
            judge(hedge, True, published[event], labels[event], 1.0, newest - event)


@pytest.mark.parametrize("turns_bad_at", [0, EVENTS // 4])
def test_the_hedge_keeps_its_bound_when_the_favourite_alone_would_not(hostile, turns_bad_at):
    labels, due = hostile
    truth, published = 2 * labels - 1, np.zeros(EVENTS)
    scores = np.array(
        [np.where(turns_bad_at > NUMBER, truth, -truth), np.roll(truth, DELAY), np.zeros(EVENTS)]
    )
    run_hedge(new_hedge(3), scores, labels, *late_order(due), published)
    each = losses("classification", np.vstack([published, scores]), labels)
    ours, favourite, *others = each.sum(axis=1)
    assert ours - min(others) <= bound(due, each) < favourite - min(others)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_default_solver_keeps_its_bound_on_hostile_streams(hostile, task):
    """Besides noise, a feature names each stretch of events, which tempts the fast members."""
    labels, due = hostile
    values = np.column_stack([np.random.default_rng(1).integers(5, size=EVENTS), 5 + NUMBER // 70 % 50])
    keys = np.array([category_key("field", str(value)) for value in range(55)], np.uint64)[values]
    rows = Rows.of_keys(np.arange(EVENTS + 1) * 2, keys.ravel(), np.ones(2 * EVENTS, np.float32))
    scores = [
        late_scores(new_learner(Options(task, name)), rows, labels, due) for name in ("adaptive", "linear")
    ]
    each = losses(task, np.array([*scores, running_constant(task, labels, due)]), labels)
    ours, *baselines = each.sum(axis=1)
    assert ours - min(baselines) <= min(bound(due, each), 0.02 * min(baselines))


def test_in_a_small_ball_the_hedged_solver_has_far_less_regret():
    clicks, regrets = ClickStream(0, users=10, items=8).take(40_000), {}
    for solver in ("adaptive", "hedged"):
        learner = new_learner(Options("classification", solver, radius=10.0))
        scores, scaled, _ = learner.run(clicks.rows, capturing(clicks.labels))
        regrets[solver] = losses("classification", scores, clicks.labels).sum()
    best = solve("classification", without_bins(scaled), clicks.labels, 10.0, iterations=100).bound
    assert regrets["hedged"] - best < 0.6 * (regrets["adaptive"] - best)
    rows = clicks.rows.slice(0, 50)
    np.testing.assert_allclose(
        learner.predict(rows), dense_scores(learner.factors(), learner.scale(rows)), atol=1e-4
    )


def test_the_hedged_solver_is_the_default_unless_that_is_clearly_worse():
    """With a rank of zero the default cannot learn interactions, and the convex expert takes over."""
    clicks = ClickStream(0, users=10, items=8).take(20_000)
    # With its fields known, the default would learn them from the history of pairs.
    clicks = clicks._replace(rows=Rows.of_keys(*clicks.rows[:3]))

    def scores(solver, rank):
        learner = new_learner(Options("classification", solver, rank=rank))
        return late_scores(learner, clicks.rows, clicks.labels, late_by(3, 20_000)), learner

    np.testing.assert_array_equal(scores("hedged", None)[0][1000:], scores("adaptive", None)[0][1000:])
    (hedged, learner), (plain, _) = scores("hedged", 0), scores("adaptive", 0)
    assert (
        losses("classification", hedged, clicks.labels).sum()
        < 0.9 * losses("classification", plain, clicks.labels).sum()
    )
    rows = clicks.rows.slice(0, 50)
    np.testing.assert_allclose(
        learner.predict(rows), dense_scores(learner.factors(), learner.scale(rows)), atol=1e-4
    )


def test_pair_descent_is_adagrad_by_dual_averaging():
    random = np.random.default_rng(0)
    chosen, labels = random.integers(3, size=(300, 2)) + np.array([1, 4]), random.integers(2, size=300) * 1.0
    rows = rows_of([(index_key(first), 1), (index_key(second), 1)] for first, second in chosen.tolist())
    scores = PairDescent(Options("classification")).run(rows, in_order(labels)).scores
    sums, squares = np.zeros((2, 7, 7))
    for event, label in enumerate(labels):
        x, known = np.isin(np.arange(7), [0, *chosen[event]]), labels[: min(event, 100)]
        pairs, offset = np.tril(np.outer(x, x)), np.log((known.sum() + 1) / ((1 - known).sum() + 1))
        score = offset + (-2 / 3 * sums / np.sqrt(1 + squares) * pairs).sum()
        assert scores[event] == pytest.approx(score, abs=1e-9)
        gradient = (probabilities(np.array([score]))[0] - label) * pairs
        sums, squares = sums + gradient, squares + gradient**2


def test_pair_descent_goes_on_with_the_pairs_that_fit():
    (rows, labels), options = mixed_stream("regression", 400), Options("regression", max_pairs=50)
    whole, pieces = PairDescent(options), PairDescent(options)
    expected = whole.run(rows, in_order(labels)).scores
    for start in range(0, 400, 40):
        pieces = PairDescent.restore(options, pieces.state().copy())
        scores = pieces.run(rows.slice(start, start + 40), in_order(labels[start : start + 40])).scores
        np.testing.assert_array_equal(scores, expected[start : start + 40])
    assert fingerprint(pieces) == fingerprint(whole)
    assert len(whole.state().arrays["solver/pairs/places"]) == 50
