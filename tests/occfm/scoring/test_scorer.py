import io
import json
import os
import pickle
import random
import re
import threading
from collections import Counter
from contextlib import suppress

import fastavro
import fsspec
import numpy as np
import pytest
from confluent_kafka import Message

from occfm import OCCFMRegressor, Scorer
from occfm.features.keys import category_key
from occfm.features.signature import Kind
from occfm.features.tags import tag_of
from occfm.scoring.publications import Head
from occfm.scoring.requests import RecordError
from occfm.scoring.snapshots import DeltaTracker, model_snapshot
from occfm.scoring.version import Version
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import probabilities
from occfm.solvers.registry import SOLVERS, new_learner
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.mapping import feature_mapping
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.root import Settings
from occfm_worker.store.folder import Folder
from occfm_worker.store.published import Publications
from tests.codecs.random_topics import RandomTopic
from tests.codecs.topics import LATEST_MS, NOW_MS
from tests.support.java import CHECKOUT
from tests.support.serving import save_with
from tests.support.waiting import wait_for

RECORDS = [{"user": f"u{n % 7}", "ad": f"a{n % 5}", "price": 1.5 + n % 11} for n in range(300)]
LABELS = [(n % 7 + n % 5) % 2 + n % 11 / 5 for n in range(300)]


def at_first_place(rows, mapper):
    if mapper.position is None or mapper.signature.get(mapper.position) is None:
        return rows
    first = np.uint64(category_key(mapper.position, str(mapper.first_position)))
    is_position = rows.tags == tag_of(mapper.position)
    if mapper.signature.get(mapper.position).kind is Kind.NUMBER:
        return rows.without(is_position)
    return rows._replace(keys=np.where(is_position, first, rows.keys))


def test_scores_equal_the_workers_over_generated_schemas_and_mappings(tmp_path):
    compared, varied, shapes = 0, 0, Counter()
    for seed in range(60):
        rng, task = random.Random(seed), ("classification", "regression")[seed % 2]
        topic = RandomTopic(rng)
        (tmp_path / "topic.avsc").write_text(json.dumps(topic.schema))
        settings = InputSettings(features={**topic.settings, "schema_file": tmp_path / "topic.avsc"})
        decoder = new_decoder(
            Settings(task=task, labels={"mode": "inline"}, input=settings), "features", "topic"
        )
        payloads = [topic.message() for _ in range(40)]
        messages = [Message(key=b"key", value=payload, timestamp=(1, NOW_MS)) for payload in payloads]
        decoded = decoder.decode(messages, LATEST_MS)
        rows, learner = decoded.records.features, new_learner(Options(task))
        for _ in range(4):
            learner.run(rows, in_order(np.arange(rows.size) % 2.0))
        stored = {"mapping": feature_mapping(settings), "signature": decoder.signature.stored()}
        save_with(learner, tmp_path / "model", **stored)
        rows = at_first_place(rows, Version.at(str(tmp_path / "model"), {}).mapper)
        expected = learner.predict(rows) if task == "regression" else probabilities(learner.predict(rows))

        schema = fastavro.parse_schema(json.loads(json.dumps(topic.schema).replace("timestamp-", "unknown-")))
        envelope = {"@timestamp": NOW_MS, "@type": topic.schema["name"]}
        records = {
            place: fastavro.schemaless_reader(io.BytesIO(payloads[place]), schema, None) | envelope
            for place in decoded.accepted
        }
        scorer = Scorer.load(tmp_path / "model")
        # `where` keeps some items from the worker, and none from a scorer, which may find those bad.
        singly = {}
        for place, record in records.items():
            with suppress(*[RecordError] * ({"where", "explode"} <= topic.settings.keys())):
                singly[place] = scorer.score([record])
        together, kept = (
            scorer.score([records[place] for place in singly]),
            np.isin(decoded.accepted, [*singly]),
        )
        np.testing.assert_allclose(together, np.concatenate([[], *singly.values()]), atol=1e-6)
        ids, is_exploded = decoded.records.ids.tolist(), "explode" in topic.settings
        items = [int(re.split(rb"\D", each)[-1]) if is_exploded else 0 for each in ids]
        scores = [singly[at][item] for at, item in zip(decoded.accepted, items, strict=True) if at in singly]
        np.testing.assert_allclose(scores, expected[kept], atol=1e-5, err_msg=f"seed {seed}")
        compared, varied = compared + len(scores), varied + (len(set(expected)) > 5)
        shapes.update(word for word in ("explode", "where", "parts") if ids and word in str(topic.settings))
    assert compared > 500 and varied > 20 and len(shapes) == 3 and min(shapes.values()) > 3


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_model_of_any_solver_scores_as_its_estimator_with_or_without_a_context(tmp_path, solver):
    (model := OCCFMRegressor(solver=solver).partial_fit(RECORDS, LABELS)).save(tmp_path / "model")
    scorer, context = Scorer.load(tmp_path / "model"), {"user": "u3", "price": 4}
    np.testing.assert_allclose(scorer.score(iter(RECORDS)), model.predict(RECORDS), atol=1e-5)
    ads = [{"ad": f"a{n}"} for n in range(6)]
    expected = model.predict([context | each for each in ads])
    np.testing.assert_allclose(scorer.score(ads, context=context), expected, atol=1e-5)
    assert scorer.version is None and 0 <= scorer.age < 600 and scorer.score([]).shape == (0,)

    (tmp_path / "model").unlink()
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(scorer.pinned()))))
    assert twin.score(ads, context).tolist() == scorer.score(ads, context).tolist()
    assert twin.version is None and twin.age == pytest.approx(scorer.age, abs=60)


def test_a_context_may_share_a_map_or_a_list_with_the_candidates_but_no_single_value(tmp_path):
    records = [{"is": {"user": each["user"], "ad": each["ad"]}, "tags": [each["ad"]]} for each in RECORDS]
    (model := OCCFMRegressor().partial_fit(records, LABELS)).save(tmp_path / "model")
    scorer, context = Scorer.load(tmp_path / "model"), {"is": {"user": "u1"}, "tags": ["a2"]}
    scores = scorer.score([{"is": {"ad": "a1"}, "tags": [tag]} for tag in ("a1", "a2")], context)
    whole = [{"is": {"user": "u1", "ad": "a1"}, "tags": [tag, "a2"]} for tag in ("a1", "a2")]
    np.testing.assert_allclose(scores, model.predict(whole), atol=1e-5)
    with pytest.raises(ValueError, match=r"record 1, field is\.user: the context has it too"):
        scorer.score([{}, {"is": {"user": "u2"}}], context)
    with pytest.raises(TypeError, match="list of dictionaries"):
        scorer.score(context)


def test_with_explode_the_candidates_are_the_items_of_the_context(tmp_path):
    model = OCCFMRegressor().partial_fit(
        [each | {"at": str(n % 3)} for n, each in enumerate(RECORDS)], LABELS
    )
    fields = ["user", {"path": "page.ads.id", "name": "ad"}]
    mapping = {"fields": fields, "categorical": [{"path": "@index", "name": "at"}], "explode": "page.ads"}
    save_with(model._learner, tmp_path / "model", mapping=mapping)
    scorer = pickle.loads(pickle.dumps(Scorer.load(tmp_path / "model")))  # The mapping is in the pickle.
    ads = [{"id": "a4"}, {"id": "a2"}]
    expected = model.predict([{"user": "u1", "ad": "a4", "at": "0"}, {"user": "u1", "ad": "a2", "at": "0"}])
    np.testing.assert_allclose(scorer.score(ads, context={"user": "u1"}), expected, atol=1e-5)
    np.testing.assert_allclose(scorer.score([{}, {"user": "u1", "page": {"ads": ads}}]), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"record 1, field page\.ads: page\.ads is not an array"):
        scorer.score([{}, {"page": {"ads": 3}}])


def test_the_present_stands_in_for_kafkas_timestamp(tmp_path, monkeypatch):
    hours = [each | {"at.hour": str(n % 2)} for n, each in enumerate(RECORDS)]
    model = OCCFMRegressor().partial_fit(hours, np.arange(300) % 2)
    mapping = {"fields": ["ad", {"path": "@timestamp", "name": "at", "parts": ["hour"]}]}
    save_with(model._learner, tmp_path / "model", mapping=mapping)
    scorer, midnight_s = Scorer.load(tmp_path / "model"), 20_000 * 86_400
    monkeypatch.setattr("time.time", lambda: midnight_s + 3600.0)
    then, now = model.predict([{"ad": "a1", "at.hour": hour} for hour in "01"])
    ad, stamp = {"ad": "a1"}, {"@timestamp": 1000 * midnight_s}
    assert now - then > 0.3
    for records, context, expected in [
        ([ad, ad], None, [now, now]),
        ([ad | stamp, ad], None, [then, now]),
        ([stamp, {}], ad, [then, now]),
        ([ad], stamp, [then]),
    ]:
        np.testing.assert_allclose(scorer.score(records, context), expected, atol=1e-5)


def test_it_loads_from_a_url_and_says_when_a_file_is_too_old_to_have_a_mapping(tmp_path):
    (model := OCCFMRegressor().partial_fit(RECORDS, LABELS)).save(tmp_path / "model")
    fsspec.filesystem("memory").put_file(tmp_path / "model", "/scorer/model")
    np.testing.assert_allclose(
        Scorer.load("memory://scorer/model").score(RECORDS), model.predict(RECORDS), atol=1e-5
    )
    with pytest.warns(UserWarning, match="holds no mapping"):
        Scorer.load(next((CHECKOUT / "tests/formats/v1/implicit").rglob("model.safetensors")))


def test_following_nothing_names_the_cause(tmp_path):
    with pytest.raises(TimeoutError, match=r"clicks/published/head.* does not exist.*publish\.interval"):
        Scorer.follow(tmp_path, application="clicks", timeout=0.1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_see_whole_versions_while_they_are_swapped_and_a_fork_goes_on_following(tmp_path):
    model, store = (
        OCCFMRegressor().partial_fit(RECORDS, LABELS),
        Publications(Folder(str(tmp_path), {}), "occfm"),
    )
    changes, expected, seen, done = DeltaTracker(model._learner.ensemble), [], [], threading.Event()

    def publish():
        version = len(expected)
        model.partial_fit(RECORDS[:35], np.add(LABELS[:35], version % 3))
        change = changes.take()
        state = change if version else model_snapshot(changes.ensemble)
        state.values.update(task="regression", version=version, time_ms=0)
        expected.append(model.predict(RECORDS))
        store.put("line", version, "delta" if version else "snapshot", state)
        store.announce(Head("line", [0], version, 0, version, 0, 50))

    def score():
        while not done.wait(0.002):
            pinned = scorer.pinned()
            seen.append((pinned.version, pinned.score(RECORDS)))

    publish()
    with Scorer.follow(tmp_path) as scorer:
        with pytest.raises(TypeError, match="only a Scorer from load"):
            pickle.dumps(scorer)
        threads = [threading.Thread(target=score, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for version in range(1, 15):
            publish()
            wait_for(lambda version=version: seen and seen[-1][0] == version, "a swap", every=0.005)
        done.set()
        for thread in threads:
            thread.join()
        for version, scores in seen:
            np.testing.assert_allclose(scores, expected[version], atol=1e-5)
        if (child := os.fork()) == 0:
            try:
                wait_for(lambda: scorer.version == 15, "the child to follow")
                os._exit(0)
            finally:
                os._exit(1)
        publish()
        assert os.waitpid(child, 0)[1] == 0
