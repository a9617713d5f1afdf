"""Words of free text, and products of vectors, from a topic and at request time."""

import random

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import occfm
from occfm.features.mapper import RecordMapper
from occfm.features.words import MOST_WORDS, is_free_text, words_of
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner
from occfm_worker.checks.fields import check_fields
from occfm_worker.settings.input import EventInput
from tests.codecs.topics import (
    accepted,
    array,
    assert_features,
    events,
    key_of,
    message,
    record,
    refused,
    saved,
    written,
)
from tests.support.serving import save_with

PAGE = record("Page", title="string")
VECTOR = ["null", array("float")]
VIEW = record("View", ads=array(record("Ad", vec=VECTOR)), user=record("User", vec=VECTOR))
PRODUCT = {"fields": [{"dot": ["user.vec", "ads.vec"], "name": "fit"}], "explode": "ads"}


def titles(folder, **options):
    return events(schema_file=saved(folder, PAGE), fields=[{"path": "title", **options}])


def test_each_word_is_a_category_in_lower_case(tmp_path):
    sent = message(written(PAGE, {"title": "“ÉCLAIRS”—50% off❤️ 東京🍰"}))
    expected = dict.fromkeys((f"title={word}" for word in ["éclairs", "50", "off", "東", "京", "🍰"]), 1)
    assert_features(titles(tmp_path, tokens="words"), sent, expected)


def test_the_compiled_reader_splits_any_text_as_python_does(tmp_path):
    draw = random.Random(0)
    ranges = [(0, 0x80)] * 4 + [(0x80, 0x800), (0x800, 0xD800), (0xE000, 0x10000), (0x10000, 0x110000)]
    texts = ["".join(chr(draw.randrange(*draw.choice(ranges))) for _ in range(40)) for _ in range(300)]
    texts += ["", " - ", "word " * 1000]
    decoder = titles(tmp_path, tokens="words")
    sent = [message(written(PAGE, {"title": text})) for text in texts]
    accepted(decoder, sent[0])
    rows = accepted(decoder, *sent).features
    assert decoder.slow_records == 0 and np.diff(rows.bounds)[-3:].tolist() == [0, 0, MOST_WORDS]
    assert rows.keys.tolist() == [key_of(f"title={word}") for text in texts for word in words_of(text)]


def test_words_teach_an_estimator_what_whole_sentences_cannot(tmp_path):
    draw = random.Random(0)
    labels = [n % 2 for n in range(600)]
    records = [{"title": f"{['Dull', 'Great'][label]} offer {draw.getrandbits(40):x}"} for label in labels]
    model = occfm.OCCFMClassifier(kinds={"title": "words"}).fit(records[:400], labels[:400])
    model.save(tmp_path / "model")
    assert roc_auc_score(labels[400:], occfm.Scorer.load(tmp_path / "model").score(records[400:])) > 0.99


def test_check_points_out_free_text_that_is_not_split(tmp_path):
    sent = [message(written(PAGE, {"title": f"The best offer of day {n}"})) for n in range(50)]
    for options, warnings in [({}, 1), ({"tokens": "words"}, 0)]:
        decoder = titles(tmp_path, **options)
        found = check_fields(decoder.signature, accepted(decoder, *sent))
        assert sum("free text" in each.text and "title" in each.text for each in found) == warnings
    assert not is_free_text([f"2025-03-{n:02} 08:00:00 +01:00" for n in range(30)])
    assert not is_free_text(["United States of America", "Isle of Man"] * 50)


def test_each_item_gets_the_product_of_its_vector_and_the_shared_one(tmp_path):
    decoder = events(schema_file=saved(tmp_path, VIEW), id=["@key", "@index"], **PRODUCT)
    ads = [{"vec": [1, 2]}, {"vec": None}, {"vec": [-4, 0.5]}]
    sent = message(written(VIEW, {"user": {"vec": [0.5, 3]}, "ads": ads}))
    for _ in ("with a new field", "with a known one"):
        rows = accepted(decoder, sent).features
        assert (rows.bounds.tolist(), rows.values.tolist()) == ([0, 1, 1, 2], [6.5, -0.5])
        assert set(rows.keys.tolist()) == {key_of("fit")}
    assert decoder.slow_records == 0
    uneven = message(written(VIEW, {"user": {"vec": [0.5]}, "ads": ads}))
    assert "fit has vectors of 1 and of 2 numbers" in refused(decoder, uneven).detail


def test_a_product_is_learned_and_may_span_the_context_and_a_candidate(tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(2, 1500, 16))
    labels = rng.random(1500) < 1 / (1 + np.exp(-(users * items).sum(1) / 2))
    records = [
        {"user": {"vec": user}, "item": {"vec": item}} for user, item in zip(users, items, strict=True)
    ]
    mapping = {"fields": [{"dot": ["user.vec", "item.vec"]}]}
    learner = new_learner(Options("classification"))
    learner.run(
        RecordMapper.of_mapping(mapping).map(records[:1000]).events.joined(), in_order(1.0 * labels[:1000])
    )
    save_with(learner, tmp_path / "model", mapping=mapping)
    scorer = occfm.Scorer.load(tmp_path / "model")
    scores = scorer.score(records[1000:])
    assert roc_auc_score(labels[1000:], scores) > 0.8

    user, item = users[1000].tolist(), items[1000].tolist()
    assert scorer.score([{"item": {"vec": item}}], context={"user": {"vec": user}}) == scores[0]
    assert scorer.score([{"item.vec": {"array": item}, "user": {"shop.User": {"vec": user}}}]) == scores[0]
    with pytest.raises(ValueError, match=r"record 0, field item\.vec: .* not a list of numbers"):
        scorer.score([{"item": {"vec": ["wide"]}}], context={"user": {"vec": user}})


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ({"fields": [{"dot": ["a"]}]}, "two paths"),
        ({"fields": [{"dot": ["a", "b"], "kind": "category"}]}, "nothing else but a name"),
        ({"fields": [{"dot": ["a", "b"]}] * 2}, "listed twice"),
        ({"categorical": [{"dot": ["a", "b"]}]}, "list it in fields"),
        ({"fields": [{"path": "a", "tokens": "words", "kind": "number"}]}, "split into words"),
    ],
)
def test_a_mapping_that_cannot_be_meant_is_refused(mapping, cause):
    with pytest.raises(ValueError, match=cause):
        EventInput(**mapping)
