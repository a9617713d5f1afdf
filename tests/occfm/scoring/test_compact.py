"""A line of compact versions must score as the learner does, whatever happens to the learner."""

import numpy as np
import pytest
from scipy.special import expit

from occfm.analysis.explain import explain
from occfm.features.keys import category_key, index_key
from occfm.features.rows import concat_rows, rows_of
from occfm.scoring.compact import NO_CONTEXT, CompactModel
from occfm.scoring.packing import ALL_BITS, MEMBERS, bits_in, pack, packed_for, unpack
from occfm.scoring.snapshots import FIRST_ATOM, DeltaTracker, model_snapshot
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner
from occfm.storage.model_file import CorruptFile
from tests.support.learners import mixed_examples, mixed_stream


def trained(task="classification", count=3000, **options):
    learner, (rows, labels) = new_learner(Options(task, **options)), mixed_stream(task, count)
    learner.run(rows, in_order(labels))
    return learner, rows


def assert_same_rows(model, learner):
    """Every row, and not only those that some example has."""
    whole = model_snapshot(learner.ensemble)
    fresh, keys = CompactModel.of(whole), learner.ensemble.table.keys
    assert np.count_nonzero(model._index.slots) == len(keys)
    ours, theirs = (each._pool.rows[each._rows_of(keys)] for each in (model, fresh))
    np.testing.assert_allclose(ours[:, :FIRST_ATOM], theirs[:, :FIRST_ATOM], rtol=1e-5, atol=1e-30)
    # Atoms are rounded to 24 bits of the largest beside them, or in a large model to their finest step.
    allowed = 2e-6 * abs(theirs[:, FIRST_ATOM:]).max(axis=1, initial=1e-30)
    allowed[whole.arrays["has_atoms"]] += 2 * 2.0 ** whole.arrays["finest"].astype(float)
    assert (abs(ours - theirs)[:, FIRST_ATOM:] <= allowed[:, None]).all()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_changes_follow_evictions_new_atoms_a_new_unit_and_merging(task):
    examples, labels = mixed_examples(task, 12_000, levels=30)
    rows = rows_of([*each, (category_key("id", str(n // 2)), 1.0)] for n, each in enumerate(examples))
    labels = labels * np.geomspace(1, 30, len(labels)) if task == "regression" else labels
    learner, peer = (new_learner(Options(task, max_features=2000, rank=3)) for _ in range(2))
    learner.join_shards(0, 2), peer.join_shards(1, 2)
    model, changes = CompactModel.of(model_snapshot(learner.ensemble)), DeltaTracker(learner.ensemble)
    random, start, evicted, rescaled = np.random.default_rng(0), 0, 0, 0
    while start < rows.size:
        stop = min(start + random.choice([1, 30, 300]), rows.size)
        taught = peer if random.random() < 0.3 else learner
        taught.run(rows.slice(start, stop), in_order(labels[start:stop]))
        if taught is peer:
            learner.merge(1, peer.take_delta())
        if (change := changes.take()) is not None:
            model = model.after(change)
            evicted += len(change.arrays["evicted"])
            rescaled += (change.arrays["factors"] != 1).any()
        assert changes.take() is None
        assert_same_rows(model, learner)
        probes = rows.take(random.integers(rows.size, size=50))
        expected = learner.predict(probes)
        np.testing.assert_allclose(model.predict(probes), expected, atol=1e-5 * max(1, abs(expected).max()))
        start = stop
    assert evicted > 1000 and rescaled > 0 and len(change.arrays["binned"]) and len(change.arrays["squared"])


def test_a_change_holds_few_rows_beside_those_that_were_learned():
    learner = new_learner(Options("classification"))
    rows = rows_of([(index_key(n), 1.0)] for n in range(5000))
    learner.run(rows, in_order(np.arange(5000) % 2.0))
    changes = DeltaTracker(learner.ensemble)
    learner.run(rows.slice(0, 3), in_order(np.ones(3)))
    assert sorted(changes.take().arrays["keys"]) == [index_key(n) for n in range(3)]


def test_rare_features_come_without_atoms_until_they_recur():
    learner, rows = trained()
    rare = rows_of(
        [(category_key("id", str(n)), 1.0), (category_key("half", str(n % 2)), 1.0)] for n in range(9000)
    )
    learner.run(rare, in_order(np.arange(9000) % 2.0))
    model, changes = CompactModel.of(model_snapshot(learner.ensemble)), DeltaTracker(learner.ensemble)
    without = []
    for step in range(10):
        for some in (rare.slice(8900 - 10 * step, 9000), rows.slice(0, 100 * (step % 2))):
            learner.run(some, in_order(np.arange(some.size) % 2.0))
        model = model.after(change := changes.take())
        without.append(len(change.arrays["keys"]) - len(change.arrays["exponents"]))
        assert_same_rows(model, learner)
        np.testing.assert_allclose(model.predict(rare), learner.predict(rare), atol=1e-5)
    assert without[0] == 100 > without[-1]


def test_a_version_in_use_keeps_its_scores_and_one_out_of_use_gives_its_rows_back():
    learner, rows = trained()
    model, changes = CompactModel.of(model_snapshot(learner.ensemble)), DeltaTracker(learner.ensemble)
    probes, held, pools = rows.slice(0, 50), [], []
    for step in range(60):
        learner.run(rows.slice(step, step + 1), in_order(np.ones(1)))
        model = model.after(changes.take())
        pools.append(model._pool)
        if step in (5, 7):
            held.append((model, model.predict(probes)))
        if step == 25:
            assert all(np.array_equal(version.predict(probes), scores) for version, scores in held)
            assert not np.array_equal(model.predict(probes), held[0][1])
            held.clear()
    assert len(set(map(id, pools[30:]))) == 1


def test_a_context_is_scored_once_unless_it_shares_a_feature():
    learner, _ = trained()
    model, (examples, _) = (
        CompactModel.of(model_snapshot(learner.ensemble)),
        mixed_examples("regression", 40, 1),
    )
    context = [examples[0][0], examples[0][2], (category_key("new", ""), 1.0)]
    own = [[each[1], *each[3:]] for each in examples]
    scores, unknown = model.score(rows_of(own), rows_of([context]))
    np.testing.assert_allclose(scores, learner.predict(rows_of(each + context for each in own)), atol=1e-5)
    assert unknown == 40
    assert model.score(concat_rows([rows_of(own), rows_of([context[1:2]])]), rows_of([context])) is None
    assert model.score(rows_of([]), NO_CONTEXT)[0].shape == (0,)


def test_it_explains_as_the_learner_does():
    learner, rows = trained()
    ours, theirs = (
        explain(each, rows.slice(7, 8))
        for each in (CompactModel.of(model_snapshot(learner.ensemble)), learner)
    )
    assert ours[:2] == pytest.approx(theirs[:2], abs=1e-5)
    assert dict(ours.features) == pytest.approx(dict(theirs.features), abs=1e-5)
    assert [pair[2] for pair in ours.pairs] == pytest.approx([pair[2] for pair in theirs.pairs], abs=1e-5)


def test_arrays_that_do_not_fit_together_are_refused():
    whole = model_snapshot(trained()[0].ensemble)
    for name, array in whole.arrays.items():
        if len(array):
            with pytest.raises(CorruptFile):
                CompactModel.of(whole._replace(arrays=whole.arrays | {name: array[1:]}))


@pytest.mark.parametrize("size", [1e-36, 1e-3, 1.0, 1e37])
def test_a_members_atoms_keep_their_precision_whatever_the_others_are(size):
    atoms = np.random.default_rng(0).normal(size=(16, MEMBERS)).astype(np.float32)
    atoms[:, 0], atoms[:, 1], atoms[0, 2] = atoms[:, 0] * size, 0, np.nextafter(np.float32(8), 0)
    packed, back = packed_for(np.array([ALL_BITS], np.int16), atoms.size), np.empty_like(atoms)
    pack(atoms.reshape(-1), packed, 0, 0)
    unpack(packed, 0, 0, back.reshape(-1))
    assert (abs(back - atoms) <= 2.0**-22 * abs(atoms.astype(float)).max(axis=0)).all()


@pytest.mark.parametrize("rank", [0, 1, 5, 16])
def test_atoms_come_back_within_their_finest_step(rank):
    random = np.random.default_rng(rank)
    sizes = 2.0 ** random.integers(-30, 2, (300, 1, MEMBERS)) * (random.random((300, 1, MEMBERS)) < 0.9)
    rows = (random.uniform(-1, 1, (300, rank, MEMBERS)) * sizes).astype(np.float32).reshape(300, -1)
    packed, back = packed_for(random.integers(-22, -10, 300, np.int16), rank * MEMBERS), np.empty_like(rows)
    packed.words[2:] = 2**32 - 1
    written = read = 0
    for line, row in enumerate(rows):
        written = pack(row, packed, line, written)
    for line, row in enumerate(back):
        read = unpack(packed, line, read, row)
    assert written == read == bits_in(packed.finest, packed.exponents, rank * MEMBERS) <= 12 * rows.size
    assert (abs(back - rows) <= 2.0 ** packed.finest[:, None].astype(float)).all()


@pytest.mark.parametrize(
    ("task", "fields"), [("classification", 3), ("classification", 60), ("regression", 10)]
)
def test_a_large_model_takes_fewer_bits_and_still_scores_alike(task, fields):
    random, count = np.random.default_rng(0), 200_000 // fields
    drawn = (random.random((count, fields)) ** 3 * 30_000 / fields).astype(int)
    truth = np.prod(random.normal(size=30_000)[drawn[:, :2]], axis=1) + random.normal(size=count)
    rows = rows_of([(category_key(str(at), str(n)), 1.0) for at, n in enumerate(each)] for each in drawn)
    learner = new_learner(Options(task))
    learner.run(rows, in_order(truth if task == "regression" else (truth > 0) * 1.0))
    whole = model_snapshot(learner.ensemble)
    atoms = whole.arrays["has_atoms"].sum() * (len(whole.arrays["factors"]) - FIRST_ATOM)
    assert 0 < whole.arrays["words"].nbytes < 2.5 * atoms
    ours, theirs = CompactModel.of(whole).predict(rows), learner.predict(rows)
    np.testing.assert_allclose(*map(expit if task == "classification" else np.array, (ours, theirs)), 0, 1e-5)
