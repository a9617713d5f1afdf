"""The settings of docs/guides/recipes.md, on a real broker: check, the worker, and the backtests."""

import re
import tomllib
from contextlib import ExitStack

import numpy as np
import pytest

from occfm_worker.codecs.mapping import sources_of
from occfm_worker.settings.root import load_settings
from tests.codecs.topics import array, record, written
from tests.support.backtests import backtest, occfm
from tests.support.checkup import lines_at, run_check
from tests.support.deployment import Deployment, now_ms
from tests.support.java import CHECKOUT
from tests.support.messages import decode
from tests.support.registry import StandInRegistry
from tests.support.topics import create_topics, produce, read_topic, unique_name

BLOCKS = re.findall(r"```toml\n(.*?)```", (CHECKOUT / "docs/guides/recipes.md").read_text("utf-8"), re.DOTALL)
RECIPES = {recipe["application"]: recipe for recipe in map(tomllib.loads, BLOCKS)}
COUNT, APART_MS = 900, 480_000
"""Five days, so that the longest windows close."""
START_MS = now_ms() - (COUNT + 30) * APART_MS

STAMP = {"type": "long", "logicalType": "timestamp-millis"}
IMPRESSION = record(
    "ads.Impression",
    request_id="string",
    candidates=array(record("Candidate", ad_id="long", price="double")),
    shown_at=STAMP,
    placement="string",
    user=record("User", id="long", country=["null", "string"]),
)
CLICK = record("ads.Click", request_id="string", ad_id="long", clicked_at=STAMP)
VIEW = record("View", view_id="string", at=STAMP, item="string", price="double")
ACTION = record("Action", view_id="string", at=STAMP, action="string")
SHOWN = record("shop.Impression", id="string", at=STAMP, item="string")
LABELLED, BEAT = (
    record("shop.Click", impression_id="string", at=STAMP),
    record("shop.Heartbeat", host="string"),
)
TOTAL = record("io.debezium.data.VariableScaleDecimal", scale="int", value="bytes")
ORDER = record(
    "shop.public.orders.Value", id="int", category="string", total=["null", TOTAL], status="string"
)
CHANGE = record(
    "shop.public.orders.Envelope",
    before=["null", ORDER],
    after=["null", ORDER["name"]],
    source=record("io.debezium.connector.postgresql.Source", ts_ms="long"),
    op="string",
)


def logged(n, good):
    """What the nth visitor leaves in each topic: the delay, the schema, and the record, given its time.

    Four in five of the odd visitors act, and only on ad 3.
    """
    ads = [{"ad_id": (n + place) % 4, "price": 1.0 + place} for place in range(4)]
    page = {
        "request_id": str(n),
        "candidates": ads,
        "placement": "home",
        "user": {"id": n % 2, "country": "NO"},
    }
    item, total = ("hat", "boots")[n % 2], {"scale": 2, "value": (1000 + 7000 * (n % 2) + n % 7).to_bytes(2)}

    def change(op, status):
        row = {"id": n, "category": "any", "total": total, "status": status}
        return lambda at: {"op": op, "before": None, "after": status and row, "source": {"ts_ms": at}}

    yield "impressions", 0, IMPRESSION, lambda at: page | {"shown_at": at}
    yield "views", 0, VIEW, lambda at: {"view_id": str(n), "at": at, "item": item, "price": 5}
    yield "actions", 9000, ACTION, lambda at: {"view_id": str(n), "at": at, "action": "scroll"}
    yield "activity", 0, SHOWN, lambda at: {"id": str(n), "at": at, "item": item}
    yield "activity", 1, BEAT, lambda _: {"host": "web-3"}
    yield "shop.public.orders", 0, CHANGE, change("c", "new")
    yield "shop.public.orders", 60_000, CHANGE, change("u", "shipped")
    if n % 10 == 0:
        yield "shop.public.orders", 70_000, CHANGE, change("d", None)
        yield "shop.public.orders", 70_001, None, None
    if good:
        yield "clicks", 4000, CLICK, lambda at: {"request_id": str(n), "ad_id": 3, "clicked_at": at}
        yield "actions", 9500, ACTION, lambda at: {"view_id": str(n), "at": at, "action": "click"}
        yield "activity", 2000, LABELLED, lambda at: {"impression_id": str(n), "at": at}
        yield "shop.public.orders", 3_000_000 + n, CHANGE, change("u", "returned")
    if good and n % 4 == 1:
        yield "actions", 2_000_000 + n, ACTION, lambda at: {"view_id": str(n), "at": at, "action": "purchase"}


GOOD = (np.arange(COUNT) % 2 == 1) & (np.random.default_rng(0).random(COUNT) < 0.8)
POSITIVES = dict.fromkeys(RECIPES, GOOD.sum()) | {"purchase": GOOD[1::4].sum()}
EVENTS = dict.fromkeys(RECIPES, COUNT) | {"ranking": 4 * COUNT}


@pytest.fixture(scope="module")
def applications(bootstrap, tmp_path_factory):
    prefix, topics, frames = unique_name(), {}, {}
    with StandInRegistry() as registry, ExitStack() as stack:
        for n, good in enumerate(GOOD):
            for topic, delay_ms, schema, make in logged(n, good):
                at = START_MS + n * APART_MS + delay_ms
                if schema and schema["name"] not in frames:
                    frames[schema["name"]] = registry.register(schema["name"], schema)["id"].to_bytes(5)
                value = schema and frames[schema["name"]] + written(schema, make(at))
                topics.setdefault(f"{prefix}-{topic}", []).append(
                    {"key": str(n), "value": value, "timestamp": at}
                )
        create_topics(bootstrap, dict.fromkeys(topics, 1))
        for topic, records in topics.items():
            produce(bootstrap, topic, sorted(records, key=lambda each: each["timestamp"]))
        found = {}
        for name, recipe in RECIPES.items():
            settings = {key: value for key, value in recipe.items() if key not in ("application", "topics")}
            settings |= {f"topics.{role}": f"{prefix}-{topic}" for role, topic in recipe["topics"].items()}
            settings |= {"registry.url": registry.url, "kafka.create_topics": True}
            found[name] = stack.enter_context(Deployment(bootstrap, tmp_path_factory.mktemp(name), settings))
        yield found


def test_each_recipe_passes_check_learns_its_outcome_and_repeats_from_its_journal(applications):
    workers = {name: each.start_here("step.max_records=500") for name, each in applications.items()}
    chances = {}
    for name, application in applications.items():
        workers[name].wait_for_total("events", EVENTS[name])
        workers[name].wait_for_total("labels", POSITIVES[name])
        assert workers[name].total("labels") == POSITIVES[name]
        workers[name].stop()
        schema = "prediction_with_copies" if name == "ranking" else "prediction"
        found = [
            decode(schema, m.value())
            for m in read_topic(application.bootstrap, application.topics.predictions)
        ]
        chances[name] = {each["event_id"]: each["probability"] for each in found}
        assert len(found) == len(chances[name]) == EVENTS[name]
        assert read_topic(application.bootstrap, application.topics.dead_letters) == []
        if name == "ranking":
            assert all(
                "{request_id}|{ad}".format(ad=(c := each["copied"])["candidates.ad_id"], **c)
                == each["event_id"]
                for each in found
            )
            assert len({(each["copied"]["request_id"], each["model_version"]) for each in found}) == COUNT

        report = run_check(application)
        assert lines_at("FAILED", report) + lines_at("warning", report) == [], report
        repeated = backtest("--config", application.config, "--journal", "--json").result
        assert repeated["journal"]["identical"] == EVENTS[name]

    def late_chance(name, first, ad=""):
        return np.mean([chances[name][f"{n}{ad}"] for n in range(COUNT - 100 + first, COUNT, 2)])

    assert (
        late_chance("ranking", 1, "|3")
        > 0.5
        > 0.15
        > max(late_chance("ranking", 0, "|3"), late_chance("ranking", 1, "|2"))
    )
    for name, share in {"click": 0.8, "purchase": 0.4, "activity": 0.8, "returns": 0.8}.items():
        assert (late_chance(name, 1), late_chance(name, 0)) == pytest.approx((share, 0), abs=0.15), name


def test_the_two_applications_can_share_a_machine_and_a_server(applications):
    click, purchase = (load_settings(applications[name].config) for name in ("click", "purchase"))
    assert click.metrics.port != purchase.metrics.port
    assert click.publish.interval and purchase.publish.interval
    assert click.serve.formulas["worth"].applications == ("click", "purchase")


def test_a_backtest_of_the_ranked_list_has_an_example_for_each_candidate(applications):
    result = backtest("--config", applications["ranking"].config, "--json").result
    assert (result["events"], result["warnings"]) == (EVENTS["ranking"], [])
    assert result["examples"] > EVENTS["ranking"] - 40
    assert result["lists"]["count"] == COUNT and result["group_auc"] > 0.9


def test_check_names_the_mistakes_that_would_still_give_a_model(applications):
    report = run_check(applications["purchase"], "labels.learn=at_close")
    assert "Half of the positives came within 33.3m" in report and 'set labels.learn = "early"' in report
    report = run_check(applications["click"], "input.labels.where={}")
    assert "action is scroll in" in report and "every event is positive" in report


OUTCOMES_TO_TELL = {
    "click": '{ action = ["click"] }',
    "purchase": '{ action = ["purchase"] }',
    "returns": '{ op = ["u"], "after.status" = ["returned"] }',
}


@pytest.mark.parametrize("name", RECIPES)
def test_init_drafts_the_recipe_or_asks_which_outcome_is_meant(applications, name, tmp_path):
    recipe = load_settings(applications[name].config)
    flags = ["--features", recipe.topic_names.features, "--labels", recipe.topic_names.labels]
    flags += ["--bootstrap-servers", recipe.kafka.bootstrap_servers, "--registry", recipe.registry.url]
    flags += ["--output", tmp_path / "drafted.toml"]
    if name in OUTCOMES_TO_TELL:
        answer = f"input.labels.where={OUTCOMES_TO_TELL[name]}"
        assert f"--set '{answer}'" in occfm("init", *flags).err
        flags += ["--set", answer]
    done = occfm("init", *flags)
    assert done.status == 0, done.err

    drafted = load_settings(tmp_path / "drafted.toml")
    assert drafted.labels.mode == recipe.labels.mode and drafted.input.labels == recipe.input.labels
    ours, theirs = drafted.input.features, recipe.input.features
    lists = {"fields", "categorical"}
    assert ours.model_dump(exclude=lists) == theirs.model_dump(exclude=lists)
    further = {each.name for each in sources_of(ours)} ^ {each.name for each in sources_of(theirs)}
    assert further <= {f"{theirs.time}.hour", f"{theirs.time}.weekday", "after.status"}
