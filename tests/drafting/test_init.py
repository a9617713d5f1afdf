"""`occfm init` on a real broker. tests/test_recipes.py runs it on each recipe's records."""

import json
import random
import tomllib

import pytest

from occfm_worker.drafting.draft import Draft
from occfm_worker.settings.root import load_settings
from tests.support import messages
from tests.support.backtests import backtest, occfm
from tests.support.deployment import now_ms
from tests.support.topics import create_topics, produce, unique_name

START_MS = now_ms() - 86_400_000
WORDS = ["cheap", "warm", "boots", "for", "the", "winter", "new", "hat", "sale", "wool"]


@pytest.fixture
def init(bootstrap, tmp_path):
    """Puts records in new topics, and runs the command on them."""

    def run(events, labels=None, *flags):
        topics = {"features": events} | ({} if labels is None else {"labels": labels})
        names = {role: unique_name() for role in topics}
        create_topics(bootstrap, dict.fromkeys(names.values(), 1))
        for role, records in topics.items():
            produce(bootstrap, names[role], records)
        named = [part for role, name in names.items() for part in (f"--{role}", name)]
        return occfm("init", *named, "--bootstrap-servers", bootstrap, "--output", run.file, *flags)

    run.file = tmp_path / "occfm.toml"
    return run


def as_json(records, later_ms=0):
    return [
        {"value": json.dumps(record).encode(), "timestamp": START_MS + 1000 * n + later_ms}
        for n, record in enumerate(records)
    ]


def test_json_topics_get_settings_that_learn(init):
    draw = random.Random(0)
    views, outcomes = [], []
    for n in range(600):
        shop = draw.randrange(5)
        bought = draw.random() < (0.1, 0.9)[shop % 2]
        view = {
            "ref": f"{draw.getrandbits(64):x}",
            "trace": f"{draw.getrandbits(64):x}",
            "ts": START_MS // 1000 + n,
            "shop_id": shop,
            "price": draw.random(),
            "title": " ".join(draw.sample(WORDS, 4)),
            "user": {"joined": START_MS - draw.randrange(10**10), "vec": [draw.random() for _ in range(8)]},
            "item_vec": [draw.random() for _ in range(8)],
            "receipt": "sent" if bought else "none",
        }
        views.append(view)
        outcomes.append({"shop_id": shop, "about": view["ref"], "purchased": "yes" if bought else "no"})
    done = init(as_json(views), as_json(outcomes, 500))
    assert done.status == 0, done.err
    text = init.file.read_text()
    written = tomllib.loads(text)["input"]
    assert written["labels"] == {"framing": "json", "id": "about", "label": "purchased", "positive": ["yes"]}
    assert written["features"] == {
        "framing": "json",
        "id": "ref",
        "time": "ts",
        "time_unit": "s",
        "fields": [
            "price",
            {"path": "title", "tokens": "words"},
            "user.vec",
            "item_vec",
            {"dot": ["user.vec", "item_vec"]},
            {"path": "ts", "parts": ["hour", "weekday"]},
        ],
        "categorical": ["shop_id"],
    }
    for reason in (
        "trace: it differs in every record",
        "user.joined: it is a time",
        "receipt: it alone all but",
    ):
        assert f"# Left out {reason}" in text
    result = backtest("--config", init.file, "--json").result
    assert result["examples"] == 600 and 0.7 < result["auc"] < 0.97

    again = init(as_json(views[:1]))
    assert again.status == 2 and "exists already" in again.err and init.file.read_text() == text


def test_our_own_schemas_need_no_mapping(init):
    assert init(*messages.clicks(100, START_MS)).status == 0
    assert "input" not in tomllib.loads(init.file.read_text())


def test_without_a_topic_of_labels_they_are_found_in_the_events(init):
    assert init(as_json({"id": n, "film": f"f{n % 9}", "rating": 1 + n % 5} for n in range(100))).status == 0
    settings = load_settings(init.file)
    features = settings.input.features
    assert (settings.task, settings.labels.mode, features.id, features.label) == (
        "regression",
        "inline",
        "id",
        "rating",
    )
    assert [field.path for field in features.fields] == ["film"]


@pytest.mark.parametrize(
    ("events", "labels", "words"),
    [
        ([{"value": b"\0\0\0\0\7abc"}], None, "--set registry.url=URL"),
        ([{"value": b"\x08\x96\x01"}], None, "--set input.features.schema_file=FILE.avsc"),
        ([], None, "is empty"),
        (
            as_json({"id": f"a{n}"} for n in range(9)),
            as_json({"id": f"b{n}"} for n in range(9)),
            "Give both ids",
        ),
        (
            as_json({"id": n, "clicked": n % 2, "bought": n % 3 == 0} for n in range(9)),
            None,
            "input.features.label=clicked or --set input.features.label=bought",
        ),
    ],
    ids=["registry", "schema", "empty", "id", "label"],
)
def test_an_open_choice_is_named_and_no_file_is_written(init, events, labels, words):
    done = init(events, labels)
    assert done.status == 2 and words in done.err and not init.file.exists()


def test_no_secret_is_written_and_text_stays_text():
    client = {"sasl": {"username": "me", "password": "hunter2"}, "ssl.key.pem": {"file": "key.pem"}}
    given = {
        "kafka": {"client": client},
        "registry": {"url": "https://registry.example.com", "username": "me", "password": "hunter2"},
        "checkpoint": {"options": {"secret": "hunter2"}},
    }
    draft = Draft(given)
    odd = 'a"\\\n\x7f\x1b]é'
    draft.decide("input.features.fields", [odd], f"Left out {odd}")
    text = draft.text()
    assert "hunter2" not in text and "\x1b" not in text
    assert draft.variables == ["KAFKA_SASL_PASSWORD", "REGISTRY_PASSWORD", "CHECKPOINT_SECRET"]
    written = tomllib.loads(text)
    assert written["input"]["features"]["fields"] == [odd]
    assert written["kafka"]["client"] == {
        "sasl.username": "me",
        "sasl.password": {"env": "KAFKA_SASL_PASSWORD"},
        "ssl.key.pem": {"file": "key.pem"},
    }


def test_a_log_with_unshown_candidates_gets_its_position_and_propensity(init):
    draw = random.Random(0)
    pages, clicks = [], []
    for n in range(200):
        items = [{"ad": f"a{ad}", "position": None} for ad in draw.sample(range(9), 4)]
        for position, item in enumerate(draw.sample(items, 2)):
            item.update(position=position, propensity=0.25)
        pages.append({"request": f"r{n}", "items": items})
        clicks.append({"request": f"r{n}", "ad": item["ad"]})
    assert init(as_json(pages), as_json(clicks, 500)).status == 0
    drafted = load_settings(init.file).input.features
    assert (drafted.position, drafted.propensity) == ("items.position", "items.propensity")
    assert [field.path for field in drafted.fields] == ["items.ad"]
    checked = occfm("check", "--config", init.file, "--set", "input.features.position=items.place")
    assert "no event has a position" in checked.out + checked.err
