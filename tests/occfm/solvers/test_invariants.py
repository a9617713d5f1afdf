"""What holds for every solver. A new one joins by its entry in the registry."""

import copy
import dataclasses
import functools
import itertools

import numpy as np
import pytest

from benchmarks.late_labels import late_order
from occfm.analysis.explain import explain
from occfm.features.keys import HISTORY_KEY, category_key, index_key, numeric_key
from occfm.features.rows import concat_rows, rows_of
from occfm.solvers.learner import Operations, Options, PredictionSnapshots, in_order
from occfm.solvers.losses import losses, probabilities
from occfm.solvers.registry import SOLVERS, new_learner, restore_learner
from occfm.solvers.saving import load_model, save_model
from occfm.storage.model_file import CorruptFile
from tests.support.learners import (
    capturing,
    dense_matrix,
    dense_scores,
    fingerprint,
    mixed_examples,
    mixed_stream,
    nuclear_norm,
    online_losses,
)

BOUNDED = ("adaptive", "hedged", "ocg", "ogd", "ftrl")
SIZE = numeric_key("size")


@pytest.fixture(params=["regression", "classification"])
def task(request):
    return request.param


def options_for(task, solver):
    # A decomposition for every example would take most of this suite's time.
    return Options(task, solver, block=16 if solver in ("ogd", "ftrl") else None)


@pytest.fixture(params=SOLVERS)
def options(request, task):
    return options_for(task, request.param)


@pytest.fixture(params=[{}, {"radius": 3.0}, {"max_features": 16}], ids=["defaults", "radius", "evicting"])
def varied(request, options):
    return dataclasses.replace(options, **request.param)


def trained(options, count=600):
    learner = new_learner(options)
    online_losses(learner, *mixed_stream(options.task, count, levels=8))
    return learner


def random_turns(labels, count, seed):
    """As the engine makes them: rows out of order and repeated, some only scored, some captured."""
    random = np.random.default_rng(seed)
    chosen = random.integers(len(labels), size=count)
    weights = random.choice([0.0, 1.0, 1.0, 0.3, 2.5], count)
    return Operations(chosen, labels[chosen], weights, random.random(count) < 0.2)


def cut(operations, start, stop):
    return Operations(*(column[start:stop] for column in operations))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_negative_that_may_yet_turn_positive_weighs_its_chance_of_being_final(solver):
    options = options_for("classification", solver)
    rows, _ = mixed_stream("classification", 300, levels=8)
    discounting, told, negative = trained(options), trained(options), in_order(np.zeros(1))
    for row in map(rows.take, np.arange(300)[:, None]):
        chance = probabilities(told.predict(row))
        discounting.run(row, negative._replace(unseen=np.array([0.6])))
        told.run(row, negative._replace(weight=(1 - chance) / (1 - chance * 0.4)))
    np.testing.assert_allclose(discounting.predict(rows), told.predict(rows), atol=0.02)


def test_it_beats_the_best_constant(options):
    rows, labels = mixed_stream(options.task, 4000)
    mean = labels.mean()
    constant = mean if options.task == "regression" else np.log(mean / (1 - mean))
    baseline = losses(options.task, np.full(len(labels), constant), labels).mean()
    assert online_losses(new_learner(options), rows, labels)[2000:].mean() < 0.9 * baseline


def test_the_matrix_is_symmetric_and_inside_the_ball(varied):
    rows, labels = mixed_stream(varied.task, 1500, levels=8)
    learner = new_learner(varied)
    for start, stop in itertools.pairwise([0, 0, 1, 2, 5, 70, 200, 700, 1500]):
        learner.run(rows.slice(start, stop), in_order(labels[start:stop]))
        matrix, summary = dense_matrix(learner.factors()), learner.summary()
        np.testing.assert_allclose(matrix, matrix.T, atol=1e-12)
        assert nuclear_norm(matrix) <= summary.nuclear_norm * (1 + 1e-5)
        assert summary.nuclear_norm <= summary.radius * (1 + 1e-9)
        rows_of_the_table = np.count_nonzero(learner.factors().keys != HISTORY_KEY)
        assert (summary.examples, summary.features) == (stop, rows_of_the_table)
        if varied.radius != "auto" and varied.solver in BOUNDED:
            assert summary.radius == varied.radius


def test_the_score_is_the_quadratic_form(varied):
    learner = trained(varied)
    rows, _ = mixed_stream(varied.task, 100, seed=1, levels=10)
    scores, scaled = learner.predict(rows), learner.scale(rows)
    np.testing.assert_allclose(scores, dense_scores(learner.factors(), scaled), atol=1e-4)
    np.testing.assert_array_equal(scores, learner.predict(scaled, scaled=True))


def test_an_explanation_adds_up_to_the_score(options):
    learner = trained(options)
    rows, _ = mixed_stream(options.task, 5, seed=1, levels=10)
    for row, expected in enumerate(learner.predict(rows)):
        score, bias, features, pairs = explain(learner, rows.slice(row, row + 1))
        assert score == expected
        assert bias + sum(part[-1] for part in features + pairs) == pytest.approx(score, abs=1e-4)


def test_an_operation_scores_and_captures_before_it_learns(options):
    learner = trained(options)
    rows, labels = mixed_stream(options.task, 40, seed=1, levels=10)
    for row in range(rows.size):
        one = rows.slice(row, row + 1)
        score, scaled = learner.predict(one), learner.scale(one)
        outcome = learner.run(one, capturing(labels[row : row + 1]))
        assert outcome.scores == score
        np.testing.assert_equal(outcome.captured, scaled)


def test_predicting_changes_nothing(varied):
    learner = trained(varied)
    before = fingerprint(learner)
    rows, labels = mixed_stream(varied.task, 100, seed=1, levels=30)
    scores = learner.predict(rows)
    unweighted = learner.run(rows, capturing(np.full_like(labels, np.nan), np.zeros(len(labels))))
    learner.scale(rows), learner.factors(), learner.summary()
    np.testing.assert_array_equal(unweighted.scores, scores)
    assert fingerprint(learner) == before


def test_batch_size_does_not_matter(varied):
    rows, labels = mixed_stream(varied.task, 300, levels=8)
    operations = random_turns(labels, 1200, seed=2)
    whole, pieces = new_learner(varied), new_learner(varied)
    expected = whole.run(rows, operations)
    cuts = sorted([*range(80), 80, *np.random.default_rng(3).integers(1200, size=40), 1200])
    outcomes = [pieces.run(rows, cut(operations, *span)) for span in itertools.pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate([outcome.scores for outcome in outcomes]), expected.scores)
    np.testing.assert_equal(concat_rows([outcome.captured for outcome in outcomes]), expected.captured)
    assert fingerprint(pieces) == fingerprint(whole)


def test_feature_order_does_not_matter(varied):
    examples, labels = mixed_examples(varied.task, 500, levels=8)
    random = np.random.default_rng(4)
    shuffled = [[example[at] for at in random.permutation(len(example))] for example in examples]
    first, second = new_learner(varied), new_learner(varied)
    np.testing.assert_array_equal(
        online_losses(first, rows_of(examples), labels), online_losses(second, rows_of(shuffled), labels)
    )
    assert fingerprint(first) == fingerprint(second)


def test_saving_and_loading_equals_never_stopping(varied, tmp_path):
    rows, labels = mixed_stream(varied.task, 300, levels=8)
    operations = random_turns(labels, 1200, seed=5)
    steady, stopped = new_learner(varied), new_learner(varied)
    expected = steady.run(rows, operations).scores
    for start, stop in itertools.pairwise([0, 2, 63, 333, 801, 1200]):
        save_model(stopped, tmp_path / "model")
        stopped = load_model(tmp_path / "model")
        np.testing.assert_array_equal(
            stopped.run(rows, cut(operations, start, stop)).scores, expected[start:stop]
        )
    assert stopped.options == varied
    assert stopped.summary() == steady.summary()
    assert fingerprint(stopped) == fingerprint(steady)


@pytest.mark.parametrize("solver", ["adaptive", "hedged"])
def test_late_labels_give_the_same_bits_across_cuts_and_restarts(solver, task, tmp_path):
    rows, labels = mixed_stream(task, 900, levels=8)
    labels = np.sort(labels)[
        np.argsort(np.arange(900) % 300, kind="stable")
    ]  # In runs, to make the blend cautious.
    order, learns = late_order(np.arange(900) + np.random.default_rng(0).integers(1, 200, 900))
    operations = Operations(order, labels[order], learns * (order % 7 > 0) * 1.0, order % 5 == 0)
    steady, stopped = new_learner(Options(task, solver)), new_learner(Options(task, solver))
    tables = np.zeros((2, 900, steady.snapshot_bytes), np.uint8)
    expected = steady.run(rows, operations, PredictionSnapshots(tables[0], order, ~learns)).scores
    for start, stop in itertools.pairwise([0, 1, 2, 63, 333, 334, 801, 1500, 1800]):
        save_model(stopped, tmp_path / "model")
        stopped, snapshots = (
            load_model(tmp_path / "model"),
            PredictionSnapshots(tables[1], *(c[start:stop] for c in (order, ~learns))),
        )
        scores = stopped.run(rows, cut(operations, start, stop), snapshots).scores
        np.testing.assert_array_equal(scores, expected[start:stop])
    assert fingerprint(stopped) == fingerprint(steady)
    scaled = steady.scale(rows)
    np.testing.assert_allclose(steady.predict(rows), dense_scores(steady.factors(), scaled), atol=1e-4)
    assert nuclear_norm(dense_matrix(steady.factors())) <= steady.summary().nuclear_norm


def damaged_copies(state):
    """With one array short, long, of another type, missing, or, if it has whole numbers, pointing astray."""
    for name, array in state.arrays.items():
        wrong = [
            np.concatenate([array, np.zeros((1, *array.shape[1:]), array.dtype)]),
            array.astype(np.float16),
        ]
        wrong += [array[:-1], array[..., :-1]] if array.size else []
        for other in wrong:
            yield name, True, state._replace(arrays=state.arrays | {name: other})
        yield name, True, state._replace(arrays={key: a for key, a in state.arrays.items() if key != name})
        for number in (100, 10**6, -(10**6)) if array.size and array.dtype.kind in "iu" else ():
            astray = array.copy()
            astray.flat[[0, len(astray) // 2]] = np.array(number).astype(array.dtype)
            yield name, False, state._replace(arrays=state.arrays | {name: astray})


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("solver", SOLVERS)
def test_an_unsound_state_is_refused_or_harmless(solver):
    """With bounds checks on, as in `make bounds`, any index that gets past the checks fails this too."""
    options = dataclasses.replace(options_for("classification", solver), rank=2)
    rows, labels = mixed_stream(options.task, 8, seed=1, levels=10)
    for name, must_be_refused, state in damaged_copies(trained(options, 150).state()):
        try:
            learner = restore_learner(options, state.copy())
        except CorruptFile:
            continue
        # The convex solvers' matrix may be narrower than their table.
        assert not must_be_refused or name.endswith("matrix/vectors"), name
        assert len(learner.run(rows, in_order(labels)).scores) == 8


def test_empty_rows_and_batches_work(options):
    learner = new_learner(options)
    assert learner.predict(rows_of([])).shape == (0,)
    assert learner.run(rows_of([]), in_order(np.zeros(0))).scores.shape == (0,)
    assert learner.predict(rows_of([[]])) == 0
    # Shuffled, since the default solver would learn the period.
    labels = np.random.default_rng(0).permutation(np.tile([1.0, 1.0, 1.0, 0.0], 750))
    learner.run(rows_of([[]] * 3000), in_order(labels))
    best = 0.75 if options.task == "regression" else np.log(3)
    assert learner.predict(rows_of([[]]))[0] == pytest.approx(best, rel=0.4)


def test_an_unseen_feature_contributes_nothing(options):
    learner = trained(options)
    examples, _ = mixed_examples(options.task, 20, seed=1)
    unseen = [(category_key("user", "new"), 1.0), (numeric_key("new"), -7.0), (index_key(10**15), 2.0)]
    with_unseen = learner.predict(rows_of(example + unseen for example in examples))
    np.testing.assert_array_equal(with_unseen, learner.predict(rows_of(examples)))


def test_a_repeated_feature_adds_up_and_a_zero_is_absent(options):
    examples, labels = mixed_examples(options.task, 300)
    halves = [[(key, value / 2) for key, value in example] * 2 + [(index_key(99), 0)] for example in examples]
    plain, repeated = new_learner(options), new_learner(options)
    online_losses(plain, rows_of(examples), labels)
    online_losses(repeated, rows_of(halves), labels)
    assert fingerprint(repeated) == fingerprint(plain)


def test_the_features_unused_for_longest_are_evicted(options):
    learner = new_learner(dataclasses.replace(options, max_features=32))
    _, labels = mixed_stream(options.task, 300)
    online_losses(learner, rows_of([(SIZE, 1.0), (index_key(row), 1.0)] for row in range(300)), labels)
    kept, summary = set(learner.factors().keys.tolist()), learner.summary()
    assert 24 <= summary.features <= 32
    assert summary.evictions == 301 - summary.features
    assert kept == {SIZE, *map(index_key, range(301 - summary.features, 300))}


def test_a_row_wider_than_the_table_works(options):
    learner = new_learner(dataclasses.replace(options, max_features=16))
    rows = rows_of([(index_key(row % 7 + at), 1.0) for at in range(40)] for row in range(100))
    assert np.isfinite(online_losses(learner, rows, np.tile([0.0, 1.0], 50))).all()
    assert learner.summary().features <= 16


@pytest.mark.parametrize("column", ["value", "label", "weight"])
def test_a_wrong_number_is_refused_and_changes_nothing(options, column):
    learner = trained(options, 100)
    before = fingerprint(learner)
    out_of_range = {
        "value": [],
        "weight": [-1],
        "label": [1e300] if options.task == "regression" else [-1, 2],
    }
    for wrong in [np.nan, np.inf, -np.inf, *out_of_range[column]]:
        rows, labels = mixed_stream(options.task, 10, seed=1, levels=30)
        operations = in_order(labels)
        {"value": rows.values, "label": operations.label, "weight": operations.weight}[column][-1] = wrong
        with pytest.raises(ValueError, match=column):
            learner.run(rows, operations)
        if column == "value":
            with pytest.raises(ValueError, match="row 9"):
                learner.predict(rows)
    assert fingerprint(learner) == before


def late_loss(each):
    """The median over stretches: one long step of `ocg` can spoil a single stretch of any run."""
    return np.median(each[2000:].reshape(10, -1).mean(axis=1))


@functools.cache
def clean_stream(task):
    return mixed_stream(task, 3000)


@functools.cache
def clean_loss(options):
    return late_loss(online_losses(new_learner(options), *clean_stream(options.task)))


def assert_recovers(options, rows, labels):
    """The last third of the stream must go about as well as if nothing had happened."""
    learner = new_learner(options)
    each = online_losses(learner, rows, labels)
    assert np.isfinite(each).all()
    assert all(np.isfinite(array).all() for array in learner.state().arrays.values())
    assert late_loss(each) < 1.25 * clean_loss(options)


@pytest.mark.parametrize("row", [0, 500])
@pytest.mark.parametrize("value", [5e19, -3e38, 1e-30])
def test_a_wild_value_does_not_poison_it(options, row, value):
    rows, labels = copy.deepcopy(clean_stream(options.task))
    rows.values[rows.bounds[row] : rows.bounds[row + 1]] = value
    assert_recovers(options, rows, labels)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("row", [0, 1, 2, 5, 500])
@pytest.mark.parametrize("target", [1e6, -3e38])
def test_a_wild_target_does_not_poison_it(solver, row, target):
    rows, labels = copy.deepcopy(clean_stream("regression"))
    labels[row] = target
    assert_recovers(options_for("regression", solver), rows, labels)


@pytest.mark.parametrize("weight", [1e-300, 3e38])
def test_an_extreme_weight_leaves_it_finite(options, weight):
    rows, labels = mixed_stream(options.task, 600)
    weights = np.ones(600)
    weights[[0, 4, 300]] = weight
    learner = new_learner(options)
    assert np.isfinite(learner.run(rows, in_order(labels, weights)).scores).all()
    assert all(np.isfinite(array).all() for array in learner.state().arrays.values())


def test_weights_count(options):
    """Positives are half of the examples, but four fifths of the weight."""
    labels = np.random.default_rng(6).integers(2, size=4000).astype(float)
    rows = rows_of([[(SIZE, 1.0)]] * 4000)
    scores = new_learner(options).run(rows, in_order(labels, 0.5 + 1.5 * labels)).scores
    assert scores[2000:].mean() == pytest.approx(0.8 if options.task == "regression" else np.log(4), rel=0.12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, 1e4)])
def test_the_units_of_the_target_hardly_matter(solver, unit, offset):
    rows, labels = clean_stream("regression")
    options = options_for("regression", solver)
    rescaled = late_loss(online_losses(new_learner(options), rows, unit * labels + offset))
    assert rescaled / unit**2 == pytest.approx(clean_loss(options), rel=0.2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_target_that_is_nearly_always_zero_is_not_taken_for_wild(solver):
    labels = 100.0 * (np.random.default_rng(7).random(12_000) < 0.01)
    options = options_for("regression", solver)
    scores = new_learner(options).run(rows_of([[(SIZE, 1.0)]] * len(labels)), in_order(labels)).scores
    assert scores[6000:].mean() == pytest.approx(labels.mean(), rel=0.3)
