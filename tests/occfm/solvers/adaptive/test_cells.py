"""Features without cells, and the work that a large model spreads over many examples."""

import numpy as np
import pytest

from occfm.analysis.synthetic import ClickStream
from occfm.features import table
from occfm.features.rows import Rows
from occfm.scoring.compact import CompactModel
from occfm.scoring.snapshots import DeltaTracker, model_snapshot
from occfm.solvers.adaptive import ensemble, maintenance
from occfm.solvers.adaptive.cells import FREE_CELLS, SIGHTINGS
from occfm.solvers.adaptive.hyperparameters import KEEPS_ATOMS
from occfm.solvers.adaptive.model import ATOMS, SELF, WEIGHT
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import losses

TAIL = np.uint64(3 << 62)
OPTIONS = Options("classification", rank=3, max_features=FREE_CELLS + 4000)


@pytest.fixture(autouse=True)
def small_stretches(monkeypatch):
    monkeypatch.setattr(table, "_STRETCH", 2048)
    monkeypatch.setattr(ensemble, "SWEPT_AT_ONCE", 1000)
    monkeypatch.setattr(maintenance, "_BETWEEN_SWEEPS", 100)


def with_tail(count, seed=0):
    """Clicks with three more features each, from a Zipf law."""
    clicks = ClickStream(seed).take(count)
    tail = np.random.default_rng(seed).zipf(1.1, (count, 3)).astype(np.uint64) % np.uint64(10**9) | TAIL
    keys = np.hstack([clicks.rows.keys.reshape(count, -1), tail])
    values = np.hstack([clicks.rows.values.reshape(count, -1), np.ones((count, 3), np.float32)])
    return Rows.of_keys(np.arange(count + 1) * keys.shape[1], keys.ravel(), values.ravel()), clicks.labels


def teach(learner, rows, labels, start, stop):
    return learner.run(rows.slice(start, stop), in_order(labels[start:stop])).scores


def restart(learner):
    maintenance.restart(learner.ensemble, learner.schedule)


def assert_sound(learner):
    known, model, count = learner.ensemble.table, learner.ensemble.model, learner.ensemble.cell_count
    np.testing.assert_array_equal(known.rows_of(known.keys), np.arange(known.count))
    assert np.count_nonzero(known.index.slots) == known.count
    np.testing.assert_array_equal(model.cell_of[model.owners[:count]], np.arange(count) + 1)
    assert np.count_nonzero(model.cell_of > 0) == count and not model.cells[count:].any()
    squares = np.square(model.cells[:count, ATOMS:], dtype=float)
    own = (squares * model.signs).sum(axis=1)
    assert not squares[:, model.signs == 0].any()
    np.testing.assert_allclose(model.cells[:count, SELF], own, atol=1e-5)
    mass, weights = squares.sum(axis=(0, 1)) + np.abs(own).sum(axis=0), known.column("weights")[:, WEIGHT]
    np.testing.assert_allclose(model.members["atom_mass"], mass, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(model.members["weight_square"], np.square(weights, dtype=float).sum(0), 1e-4)


def test_a_feature_gets_a_cell_once_it_has_been_seen_often_enough():
    learner, (rows, labels) = Adaptive(Options("classification", rank=3)), with_tail(20_000)
    teach(learner, rows, labels, 0, rows.size)
    assert FREE_CELLS < learner.ensemble.cell_count < learner.ensemble.table.count / 2
    newcomer, row = TAIL | np.uint64(10**10), rows.take(np.arange(1))
    row = Rows.of_keys(
        np.array([0, len(row.keys) + 1]), np.append(row.keys, newcomer), np.append(row.values, row.values[-1])
    )
    for sighting in range(1, SIGHTINGS + 1):
        learner.run(row, in_order(np.ones(1)))
        factors = learner.factors(np.array([newcomer]))
        assert factors.w[0] > 0 and factors.u.any() == (sighting == SIGHTINGS)


def test_a_large_table_evicts_about_the_features_unused_for_longest():
    learner, count = Adaptive(OPTIONS), 40_000
    rows = Rows.of_keys(
        np.arange(count + 1), np.arange(count, dtype=np.uint64) | TAIL, np.ones(count, np.float32)
    )
    teach(learner, rows, np.arange(count) % 2.0, 0, count)
    ages = count - (learner.ensemble.table.keys ^ TAIL).astype(np.int64)
    assert np.count_nonzero(ages <= 0.8 * OPTIONS.max_features) == int(0.8 * OPTIONS.max_features)
    assert ages.max() < 1.25 * OPTIONS.max_features and len(ages) > 0.98 * OPTIONS.max_features
    assert_sound(learner)


def test_atoms_retire_in_stretches_and_come_back():
    learner, (rows, labels) = Adaptive(OPTIONS), with_tail(40_000)
    before = losses("classification", teach(learner, rows, labels, 0, 20_000), labels[:20_000])
    restart(learner)
    model, recent = learner.ensemble.model, learner.ensemble.window.distinct_rows()[0]
    dropped = np.arange(8) != KEEPS_ATOMS
    assert learner.ensemble.retiring.any() and model.cells[:, ATOMS:, dropped].any()
    assert not model.cells[model.cell_of[recent[model.cell_of[recent] > 0]] - 1][:, ATOMS:, dropped].any()
    after = losses("classification", teach(learner, rows, labels, 20_000, 40_000), labels[20_000:])
    assert (learner.ensemble.births[:, dropped].max(axis=0)[1:] > 20_000).all()
    assert after[-5000:].mean() < before[-5000:].mean() + 0.01
    assert_sound(learner)


def test_cuts_restarts_followers_and_shards_agree_through_sweeps_and_evictions():
    rows, labels = with_tail(24_000)
    whole, cut, peer = (Adaptive(OPTIONS) for _ in range(3))
    for shard, learner in ((0, whole), (0, cut), (1, peer)):
        learner.join_shards(shard, 2)
    follower, changes = CompactModel.of(model_snapshot(whole.ensemble)), DeltaTracker(whole.ensemble)
    random, sweeping = np.random.default_rng(0), 0
    for start in range(0, rows.size, 600):
        if start in (9000, 15_000):
            restart(whole), restart(cut)
        if start == 18_000:
            restart(peer)
        middle = start + random.integers(1, 400)
        expected, first = (
            teach(whole, rows, labels, start, start + 400),
            teach(cut, rows, labels, start, middle),
        )
        sweeping += cut.ensemble.retiring.any()
        cut = Adaptive.restore(OPTIONS, cut.state().copy())
        np.testing.assert_array_equal(
            np.append(first, teach(cut, rows, labels, middle, start + 400)), expected
        )
        teach(peer, rows, labels, start + 400, start + 600)
        theirs, ours, _ = peer.take_delta(), whole.take_delta(), cut.take_delta()
        whole.merge(1, theirs), cut.merge(1, theirs), peer.merge(0, ours)
        follower, probes = follower.after(changes.take()), rows.take(random.integers(rows.size, size=300))
        np.testing.assert_allclose(follower.predict(probes), whole.predict(probes), atol=2e-5)
        assert_sound(whole), assert_sound(peer)
    assert sweeping > 3 and whole.summary().evictions > 5000
    assert (whole.ensemble.births == peer.ensemble.births).mean() > 0.8
