"""History: what the default solver makes of how often and how lately ids were seen, and of their errors."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.late_labels import late_by, late_scores
from occfm import OCCFMClassifier
from occfm.analysis.explain import explain
from occfm.features.keys import HISTORY_KEY, category_key
from occfm.features.rows import Rows, rows_of
from occfm.features.tags import tag_of
from occfm.scoring.compact import CompactModel
from occfm.scoring.snapshots import DeltaTracker, model_snapshot
from occfm.solvers.adaptive.history import signals as history_signals
from occfm.solvers.adaptive.history.signals import (
    GAP,
    VISITS,
    Signals,
    find_keys,
    new_signals,
    read_signals,
)
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import losses, probabilities
from occfm.storage.records import new_record
from tests.support.learners import column_rows, fingerprint


def repeats(count, seed=0, users=40, items=400):
    """A user seldom clicks an item again. No fixed weight of a user, an item or a pair can say that."""
    random = np.random.default_rng(seed)
    user = random.integers(users, size=count)
    item = np.arange(count) // 50 % items + random.integers(12, size=count)
    is_first = np.zeros(count, bool)
    is_first[np.unique(user * 10**6 + item, return_index=True)[1]] = True
    labels = random.random(count) < np.where(is_first, 0.5, 0.05)
    return column_rows(user=user, item=item), labels.astype(float)


def classifier(**options):
    return Adaptive(Options("classification", **options))


def trained(count=4000, **options):
    rows, labels = repeats(count + 200)
    learner = classifier(**options)
    learner.run(rows.slice(0, count), in_order(labels[:count]))
    return learner, rows.slice(count, count + 200), labels[count:]


def signals_of(learner, **values) -> Signals:
    model, signals = learner.ensemble.model, new_signals()
    row = column_rows(**{field: np.array([value]) for field, value in values.items()})
    find_keys(model.history, model.entries, row, 0, signals.keys)
    read_signals(model.history, model.entries, signals)
    return signals


def place_of(learner, field):
    return learner.ensemble.model.history["tags"].tolist().index(tag_of(field))


@pytest.mark.parametrize("delay", [0, 500])
def test_it_learns_what_only_the_past_can_tell(delay):
    rows, labels = repeats(10_000)
    with_history, without = (
        losses("classification", late_scores(classifier(), each, labels, late_by(delay, rows.size)), labels)
        for each in (rows, Rows.of_keys(*rows[:3]))
    )
    assert with_history[5000:].mean() < 0.88 * without[5000:].mean()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_only_labels_that_have_come_count(task):
    rows, labels = repeats(3000)
    flipped = np.append(labels[:2000], 1 - labels[2000:])
    scores, after_flip = (
        late_scores(Adaptive(Options(task)), rows, each, late_by(300, 3000)) for each in (labels, flipped)
    )
    np.testing.assert_array_equal(scores[:2301], after_flip[:2301])
    assert scores[2301] != after_flip[2301]


def test_visits_and_gaps_are_those_of_the_stream():
    """A run of events with one user is one visit, and all its events have the gap before the first."""
    learner, _, _ = trained()
    user = np.array([900, 900, 900, 901, 902, 900, 900])
    rows = column_rows(user=user, item=np.arange(7))
    seen = []
    for at in range(7):
        raw = signals_of(learner, user=user[at]).raw
        seen.append((raw[VISITS + place_of(learner, "user")], raw[GAP + place_of(learner, "user")]))
        learner.run(rows.slice(at, at + 1), in_order(np.zeros(1)))
    assert seen == [(1, 1e6)] * 5 + [(2, 3)] * 2


def test_scoring_changes_nothing_and_is_what_the_next_event_gets():
    learner, rows, labels = trained()
    before = fingerprint(learner)
    scores = learner.predict(rows)
    assert fingerprint(learner) == before
    assert scores[0] == learner.run(rows, in_order(labels)).scores[0]


def test_a_follower_has_it_through_growth_and_forgetting():
    rows, labels = repeats(6000)
    learner = classifier()
    published, tracker = CompactModel.of(model_snapshot(learner.ensemble)), DeltaTracker(learner.ensemble)
    sizes = set()
    for start in range(0, 6000, 500):
        part = rows.slice(start, start + 500)
        earlier, earlier_scores = published, published.predict(part)
        learner.run(part, in_order(labels[start : start + 500]))
        if start == 4000:
            learner.forget(part.keys[:2])
        published = published.after(tracker.take())
        np.testing.assert_allclose(published.predict(part), learner.predict(part), atol=1e-5)
        np.testing.assert_allclose(published.variances(part), learner.variances(part), rtol=1e-6)
        np.testing.assert_array_equal(earlier.predict(part), earlier_scores)
        sizes.add(len(learner.ensemble.model.entries))
    assert len(sizes) > 2


def test_a_pair_may_lie_across_a_record_and_its_context():
    learner, _, _ = trained()
    items = np.arange(70, 92)
    published = CompactModel.of(model_snapshot(learner.ensemble))
    apart, _ = published.score(column_rows(item=items), column_rows(user=np.array([3])))
    whole = learner.predict(column_rows(user=np.full(len(items), 3), item=items))
    np.testing.assert_allclose(apart, whole, atol=1e-5)
    assert np.ptp(probabilities(whole)) > 0.25


def test_it_is_one_more_feature_of_the_explanation():
    learner, rows, _ = trained()
    for model in (learner, CompactModel.of(model_snapshot(learner.ensemble))):
        score, bias, features, pairs = explain(model, rows.slice(0, 1))
        assert abs(dict(features)[HISTORY_KEY]) > 0.05
        assert bias + sum(term[-1] for term in features + pairs) == pytest.approx(score, abs=1e-4)


def test_a_forgotten_id_leaves_no_entry_alone_or_in_a_pair():
    learner, _, _ = trained()
    key = category_key("user", "3")

    def entries_with_it():
        halves = learner.ensemble.model.entries["key"].copy().view(np.uint32)
        return np.count_nonzero(halves == (key % 2**32 | 1))

    assert entries_with_it() > 10
    learner.forget(np.array([key], np.uint64))
    assert entries_with_it() == 0


def test_a_full_table_keeps_the_ids_that_are_seen_often():
    learner, _, _ = trained(12_000, max_features=2048)
    assert learner.ensemble.model.entries.size == 2048
    visits = [signals_of(learner, user=user).raw[VISITS + place_of(learner, "user")] for user in range(40)]
    assert np.median(visits) > 250
    smaller = Adaptive.restore(Options("classification", max_features=1024), learner.state().copy())
    assert smaller.ensemble.model.entries.size == 1024


def test_a_shard_comes_to_know_the_users_of_its_peer_and_does_not_send_them_back():
    rows, labels = repeats(4000)
    is_peers = np.isin(rows.keys[::2], [np.uint64(category_key("user", str(user))) for user in range(20)])
    own, peer = classifier(), classifier()
    for shard, (learner, chosen) in enumerate(((own, ~is_peers), (peer, is_peers))):
        learner.join_shards(shard, 2)
        learner.run(rows.take(np.flatnonzero(chosen)), in_order(labels[chosen]))

    def visits(learner):
        return signals_of(learner, user=3).raw[VISITS + place_of(learner, "user")]

    assert visits(own) == 1
    own.take_delta()
    own.merge(1, peer.take_delta())
    assert visits(own) == visits(peer) > 50
    assert len(own.take_delta().arrays["history"]) <= 3, "the keys of its own last event"


def test_fit_keeps_none_since_a_second_epoch_would_read_its_labels_there():
    random = np.random.default_rng(0)
    records = [{"user": f"u{user}", "item": f"i{item}"} for user, item in random.integers(50, size=(600, 2))]
    labels = random.integers(2, size=600)
    fitted = OCCFMClassifier(epochs=3).fit(pd.DataFrame(records), labels)
    assert "(history)" not in dict(fitted.explain_one(records[0]).features)
    streamed = OCCFMClassifier().partial_fit(pd.DataFrame(records), labels)
    assert "(history)" in dict(streamed.explain_one(records[0]).features)


def test_a_file_that_tracks_one_field_in_every_place_cannot_make_a_key_land_outside_them():
    rows = rows_of([[(category_key("user", "ann"), 1.0)]])
    history = new_record(history_signals.HISTORY)
    history["tags"] = rows.tags[0]
    keys = np.zeros(32, np.uint64)
    history_signals._add_ids(history, rows, 0, keys)
    assert np.flatnonzero(keys).tolist() == [history_signals.IDS - 1]
