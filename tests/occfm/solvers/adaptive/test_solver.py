"""What the default solver learns. Its invariants are tested with every other solver's."""

import numpy as np
import pytest

from benchmarks.learner_peers import STREAMS, read_stream
from occfm.analysis.synthetic import ClickStream
from occfm.features.keys import HISTORY_KEY, index_key
from occfm.features.rows import Rows
from occfm.features.tags import UNKNOWN, tag_of
from occfm.solvers.adaptive.model import WEIGHT
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import losses, probabilities

TARGETS = [0.951, 0.9355, 0.8909, 0.2863, 0.0647, 0.3284, 0.464]


def losses_of(learner, rows, labels):
    return losses(learner.options.task, learner.run(rows, in_order(labels)).scores, labels)


def classifier(**options):
    return Adaptive(Options("classification", **options))


def dense(x):
    count, width = x.shape
    keys = np.tile(np.array([index_key(column) for column in range(width)], np.uint64), count)
    return Rows.of_keys(np.arange(count + 1) * width, keys, x.astype(np.float32).ravel())


@pytest.mark.parametrize(
    ("stream", "target"), list(zip(STREAMS, TARGETS, strict=True)), ids=[s.name for s in STREAMS]
)
def test_the_defaults_reach_their_target_on_real_data(data_folder, stream, target):
    learner = Adaptive(Options(stream.task))
    loss = losses_of(learner, *read_stream(stream, data_folder / stream.file)).mean()
    assert (np.sqrt(loss) if stream.task == "regression" else loss) < target
    assert learner.schedule.restarts == 0


def events_to_reach(level, event_losses):
    means = np.convolve(event_losses, np.ones(2000) / 2000, "valid")
    return 2000 + np.flatnonzero(means <= level)[0]


def test_changed_interactions_are_learned_about_as_fast_as_the_first():
    change, ratios = 50_000, []
    for seed in range(5):
        clicks = ClickStream(seed, change_at=change).take(2 * change)
        before, after = losses_of(classifier(), clicks.rows, clicks.labels).reshape(2, change)
        level = 1.05 * before[-5000:].mean()
        ratios.append(events_to_reach(level, after) / events_to_reach(level, before))
    assert np.median(ratios) <= 1.5


def test_a_long_stream_comes_close_to_the_true_model_with_no_restart():
    learner, stream = classifier(), ClickStream(7)
    for _ in range(10):
        clicks = stream.take(100_000)
        loss = losses_of(learner, clicks.rows, clicks.labels).mean()
    assert loss < -np.log(np.abs(1 - clicks.labels - clicks.probabilities)).mean() + 0.006
    assert learner.schedule.restarts == 0


def test_features_that_share_no_example_with_the_old_ones_get_atoms_too():
    learner, stream = classifier(), ClickStream(0, users=30, items=30)
    old, new = stream.take(20_000), stream.take(150_000)
    level = losses_of(learner, old.rows, old.labels)[-5000:].mean()
    strangers = new.rows._replace(keys=new.rows.keys ^ np.uint64(1))
    assert losses_of(learner, strangers, new.labels)[-5000:].mean() < 1.05 * level


def test_a_diverged_member_is_reset():
    learner, stream = classifier(), ClickStream(0)
    clicks = stream.take(5000)
    losses_of(learner, clicks.rows, clicks.labels)
    weights = learner.ensemble.table.column("weights")[:, WEIGHT, 3]
    weights[:] = 1000 * np.random.default_rng(0).normal(size=len(weights))
    clicks = stream.take(5000)
    assert losses_of(learner, clicks.rows, clicks.labels)[-2000:].mean() < 0.6
    assert np.abs(weights).max() < 10


def test_rare_positives_are_calibrated_early():
    clicks = ClickStream(0).take(30_000)
    labels = clicks.labels * (np.random.default_rng(0).random(30_000) < 0.005)
    chances = probabilities(classifier().run(clicks.rows, in_order(labels)).scores)
    assert chances[5000:].mean() == pytest.approx(labels[5000:].mean(), rel=0.35)


def test_dense_regression_finds_products_and_squares_whatever_the_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 6)) + rng.normal(size=(10_000, 1))
    labels = 1e6 + 1e3 * (x[:, 0] * x[:, 1] + 0.5 * x[:, 2] ** 2 - x[:, 3] + 0.3 * rng.normal(size=len(x)))
    errors = losses_of(Adaptive(Options("regression")), dense((x + 50) * np.geomspace(1e-6, 1e6, 6)), labels)
    assert np.sqrt(errors[-2000:].mean()) < 1.2 * 300


def test_a_jump_in_the_labels_level_and_spread_is_followed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40_000, 3))
    labels = x[:, 0] + 0.3 * rng.normal(size=len(x))
    labels[5000:] = 5000 + 1000 * labels[5000:]
    errors = losses_of(Adaptive(Options("regression")), dense(x), labels)
    assert np.sqrt(errors[-2000:].mean()) < 1.2 * 300


def test_eviction_keeps_what_is_frequent():
    clicks = ClickStream(0, users=20_000, items=20).take(30_000)
    roomy, tight = classifier(), classifier(max_features=500)
    limit = 1.03 * losses_of(roomy, clicks.rows, clicks.labels).mean()
    assert losses_of(tight, clicks.rows, clicks.labels).mean() < limit
    assert tight.summary().features <= 500 < tight.summary().evictions


def test_a_restored_model_takes_new_limits_at_once():
    learner, clicks = classifier(), ClickStream(0).take(5000)
    losses_of(learner, clicks.rows, clicks.labels)
    limited = Adaptive.restore(
        Options("classification", radius=10.0, max_features=100), learner.state().copy()
    )
    summary = limited.summary()
    assert summary.features <= 100
    assert summary.nuclear_norm <= summary.radius == 10.0 < learner.summary().nuclear_norm
    assert Adaptive.restore(learner.options, limited.state().copy()).summary().radius > 10.0


def test_the_rank_is_counted_as_the_setting_counts_it():
    learner, clicks = classifier(rank=3), ClickStream(0).take(5000)
    losses_of(learner, clicks.rows, clicks.labels)
    assert learner.summary().rank == 3 < len(learner.factors().signs)


def test_captured_features_keep_their_tags_and_a_bin_has_that_of_its_number():
    stream = ClickStream()
    clicks = stream.take(3000)
    operations = in_order(clicks.labels)
    operations.capture[-1] = True
    captured = classifier().run(clicks.rows, operations).captured
    assert (captured.keys[-1], captured.tags[-1]) == (HISTORY_KEY, UNKNOWN)
    names = stream.names()
    fields = [names.get(key, "price").partition("=")[0] for key in captured.keys[:-1].tolist()]
    assert fields.count("price") == 3, "the number and its two bins"
    assert captured.tags[:-1].tolist() == [tag_of(field) for field in fields]
