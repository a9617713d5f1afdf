"""A shard reads its records by the model's signature, as do a replay, its peers and a scorer."""

import base64
import datetime
import io
import logging
import math
import random
import struct

import fastavro
import numpy as np
import pytest

import occfm
from occfm_worker.errors import UsageError
from tests.support.registry import StandInRegistry
from tests.support.streams import EPOCH_MS

MILLIS = {"type": "long", "logicalType": "timestamp-millis"}
USER = {"type": "record", "name": "shop.User", "fields": [{"name": "age", "type": "int"}]}


def schema_of(**fields):
    """A field is given by its type, or by a dictionary that has its `default` too."""
    listed = [
        {"name": name, **(given if isinstance(given, dict) and "default" in given else {"type": given})}
        for name, given in ({"id": "string", "y": ["null", "double"]} | fields).items()
    ]
    return {"type": "record", "name": "Event", "fields": listed}


class Shop:
    """A simulated application whose features topic has a registry and labels in its records."""

    def __init__(self, simulate, registry, fields, **settings):
        self._registry = registry
        self._count = 0
        self.mapping = {"framing": "confluent", "id": "id", "label": "y", "fields": fields}
        self.simulation = simulate(
            registry={"url": registry.url},
            labels={"mode": "inline"},
            input={"features": self.mapping},
            **settings,
        )

    def register(self, **fields):
        schema = schema_of(**fields)
        version = self._registry.register(f"{self.simulation.names.features}-value", schema)
        return version["id"], fastavro.parse_schema(schema)

    def send(self, writer, records, partition=0):
        """Returns the events' ids."""
        schema_id, schema = writer
        ids = [str(number) for number in range(self._count, self._count + len(records))]
        self._count += len(records)
        for event_id, record in zip(ids, records, strict=True):
            value = io.BytesIO()
            value.write(struct.pack(">bi", 0, schema_id))
            fastavro.schemaless_writer(value, schema, {"id": event_id, "y": None} | record)
            message = {"key": event_id.encode(), "value": value.getvalue(), "partition": partition}
            message["timestamp"] = EPOCH_MS + int(event_id)
            self.simulation.cluster.append(self.simulation.names.features, [message])
        return ids

    def probabilities(self, ids):
        published = {each["event_id"]: each["probability"] for each in self.simulation.read("predictions")}
        return [published[event_id] for event_id in ids]


@pytest.fixture
def shop_of(simulate):
    with StandInRegistry() as registry:
        yield lambda fields, **settings: Shop(simulate, registry, fields, **settings)


def kinds_of(shard):
    return {field.name: field.describe() for field in shard.state.engine.signature}


def visits(count, spell=str):
    return [{"shop": spell(n % 4), "y": float(n % 2)} for n in range(count)]


def test_a_field_that_changes_its_type_keeps_its_kind_and_a_misfit_is_a_dead_letter(shop_of):
    shop = shop_of(["shop", "price"])
    simulation = shop.simulation
    before = shop.register(shop="string", price="double")
    shop.send(before, [each | {"price": 1.5} for each in visits(200)])
    simulation.run(shard := simulation.start(), polls=12)

    after = shop.register(shop="long", price="string")
    old = shop.send(before, [{"shop": "1", "price": 1.5}, {"shop": "2", "price": math.nan}])
    new = shop.send(after, [{"shop": 1, "price": "1.5"}, {"shop": 2, "price": ""}])
    shop.send(after, [{"shop": 1, "price": "cheap"}])
    simulation.run(shard, polls=8)
    assert shop.probabilities(new) == shop.probabilities(old)
    assert shop.probabilities(new)[0] > 0.8 and shop.probabilities(new)[1] < 0.3
    (letter,) = simulation.read("dead_letters")
    assert "price is text that is not a number" in repr(letter)
    assert kinds_of(simulation.start()) == {"shop": "category", "price": "number"}
    simulation.assert_equals_a_clean_rerun(shard)


@pytest.mark.parametrize("seed", range(3))
def test_an_older_schemas_records_get_the_newer_defaults_and_recovery_repeats_that(shop_of, seed):
    shop = shop_of(["shop", "plan"], seed=seed)
    simulation, shards = shop.simulation, {}
    oldest = shop.register(shop="string")
    newer = shop.register(shop="string", plan={"type": "string", "default": "free"})
    simulation.crash_at_random(seed)
    shop.send(newer, [each | {"plan": ["free", "paid"][int(each["y"])]} for each in visits(200)])
    asked = [{"shop": "1", "plan": plan} for plan in ("free", "paid")]

    for default, place in (("free", 0), ("paid", 1)):
        given = shop.send(newer, asked)
        lacking = shop.send(oldest, [{"shop": "1"}])
        simulation.survive(shards, 40)
        free, paid = shop.probabilities(given)
        assert paid - free > 0.1 and shop.probabilities(lacking) == [(free, paid)[place]], default
        newer = shop.register(shop="string", plan={"type": "string", "default": "paid"})
    simulation.calm()
    simulation.survive(shards, 3)
    simulation.assert_equals_a_clean_rerun(shards[0])


def test_a_mapped_field_that_no_version_has_stops_the_start(shop_of):
    shop = shop_of(["shop", "prise"])
    shop.send(shop.register(shop="string", price="double"), [{"shop": "1", "price": 1.5}])
    with pytest.raises(UsageError, match="prise"):
        shop.simulation.run(shop.simulation.start(), polls=2)


def test_a_change_of_kind_is_a_journaled_change_of_mapping(shop_of, caplog):
    caplog.set_level(logging.INFO)
    shop = shop_of(["shop_id"])
    simulation = shop.simulation
    writer = shop.register(shop_id="long")
    records = [{"shop_id": n % 4, "y": float(n % 2)} for n in range(100)]
    shop.send(writer, records)
    simulation.run(shard := simulation.start(), polls=8)
    assert kinds_of(shard) == {"shop_id": "category"}

    simulation.change(input={"features": shop.mapping | {"fields": [{"path": "shop_id", "kind": "number"}]}})
    shop.send(writer, records)
    simulation.run(shard := simulation.start(), polls=8)
    assert kinds_of(shard) == {"shop_id": "number"} and "shop_id" in caplog.text
    simulation.assert_equals_a_clean_rerun(shard)
    assert kinds_of(simulation.start()) == {"shop_id": "number"}


def test_shards_that_first_met_other_types_come_to_agree(shop_of):
    shop = shop_of(["code"], shards=2, sharing={"interval": "200ms"})
    simulation = shop.simulation
    texts, numbers = shop.register(code="string"), shop.register(code="long")
    shards = [simulation.start(0), simulation.start(1)]
    for _ in range(4):
        shop.send(texts, [{"code": str(n % 4), "y": float(n % 2)} for n in range(50)], partition=0)
        shop.send(numbers, [{"code": n % 4, "y": float(n % 2)} for n in range(50)], partition=1)
        simulation.run(*shards, polls=10)
    assert [kinds_of(shard) for shard in shards] == [{"code": "category"}] * 2
    for shard in shards:
        simulation.assert_equals_a_clean_rerun(shard)


def spellings(record):
    """For each field, entries that mean what the record's own does."""
    price, zone, age = record["price"], record["zone"], record["user"]["age"]
    joined = datetime.datetime.fromtimestamp(record["joined"] / 1000, datetime.UTC)
    prices = (
        [None, math.nan, "", "NA"] if price is None else [str(price), {"double": price}, np.float32(price)]
    )
    values = {
        "price": prices,
        "member": [int(record["member"]), str(record["member"]), {"boolean": record["member"]}],
        "zone": [int(zone), float(zone), {"string": zone}, {"b64": base64.b64encode(zone.encode()).decode()}],
        "item_id": [str(record["item_id"]), float(record["item_id"]), np.int16(record["item_id"])],
        "joined": [joined, joined.isoformat(), record["joined"] // 1000, record["joined"] * 1000],
        "user": [{"age": str(age)}, {"shop.User": {"age": {"int": age}}}],
    }
    entries = {name: [{name: value} for value in (record[name], *others)] for name, others in values.items()}
    entries["user"].append({"user.age": age})
    return entries


@pytest.mark.parametrize("seed", range(2))
def test_a_record_in_any_equivalent_spelling_scores_as_the_worker_published(shop_of, tmp_path, seed):
    draw = random.Random(seed)
    types = {
        "price": ["null", "double"],
        "member": "boolean",
        "zone": "string",
        "item_id": "long",
        "joined": MILLIS,
        "user": USER,
    }

    def visit():
        return {
            "price": draw.choice([None, 0.0, 1.5, 2.25, 7.0]),
            "member": draw.random() < 0.5,
            "zone": str(draw.randrange(10, 14)),
            "item_id": draw.randrange(6),
            "joined": EPOCH_MS - 1000 * draw.randrange(10**7),
            "user": {"age": draw.randrange(18, 70)},
        }

    shop = shop_of(list(types), publish={"interval": "100ms"})
    writer = shop.register(**types)
    learned = [visit() for _ in range(500)]
    shop.send(writer, [each | {"y": float(each["member"] ^ (each["item_id"] > 2))} for each in learned])
    asked = [visit() for _ in range(100)]
    ids = shop.send(writer, asked)
    shop.simulation.run(shop.simulation.start(), polls=40)
    published = shop.probabilities(ids)
    assert np.std(published) > 0.05, "a wrong feature must show in the score"

    respelt = [
        {name: value for ways in spellings(record).values() for name, value in draw.choice(ways).items()}
        for record in asked
    ]
    with occfm.Scorer.follow(tmp_path / "store") as scorer:
        np.testing.assert_allclose(scorer.score(respelt), published, atol=1e-5)
        np.testing.assert_allclose([scorer.score([each])[0] for each in respelt], published, atol=1e-5)
