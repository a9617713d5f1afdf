"""By default, no stored byte holds a field's value. Each test plants values, and searches for them."""

import json
import re
import shutil
import socket
from pathlib import Path

import fastavro
import pytest

from occfm_worker.formats.command import Command
from tests.support import messages
from tests.support.backtests import backtest, occfm
from tests.support.chunks import shrink_chunks
from tests.support.deployment import Deployment, now_ms
from tests.support.simulation import Simulation
from tests.support.streams import EPOCH_MS

PLANTED = b"planted"
KEEP_VALUES = ("--set", "explain.names=2000")
FORMAT_2 = Path(__file__).parent / "formats" / "v2"


def files_with(text, *places):
    """The files that hold a text. Avro containers are compressed, so their records are searched too."""
    files = [file for place in places for file in [place, *place.rglob("*")] if file.is_file()]
    assert files
    return {file.name for file in files if text in file.read_bytes() + unpacked(file)}


def unpacked(file):
    if file.suffix != ".avro":
        return b""
    with file.open("rb") as container:
        return repr(list(fastavro.reader(container))).encode()


def visit(number):
    """Values stand in a category, in a list, and in the rare keys of a map."""
    return {
        "categorical": {"user.email": f"planted{number % 7}@example.org", "item": f"i{number % 5}"},
        "tags": {"friends": [f"planted-friend{number % 3}"]},
        "numeric": {
            "price": number % 11,
            "user.orders_365d": number % 3,
            f"user.paid.planted{number % 50}@example.org": 2.5,
            f"planted^token{number % 3}": 1,
        },
    }


def label_of(number):
    return (number % 7 + number % 5) % 2


def send_visits(simulation, numbers):
    events = [messages.event(n, EPOCH_MS + n, **visit(n)) | {"partition": n % 2} for n in numbers]
    labels = [
        messages.label(n, EPOCH_MS + n + 5, label_of(n)) | {"partition": n % 2} for n in numbers if n % 9
    ]
    simulation.cluster.append(simulation.names.features, events)
    simulation.cluster.append(simulation.names.labels, labels)


@pytest.fixture
def no_broker():
    """Flags for a port of our own that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield "--set", f"kafka.bootstrap_servers=127.0.0.1:{closed.getsockname()[1]}"


def test_workers_store_no_value_and_a_model_is_shown_without_a_broker(tmp_path, monkeypatch, no_broker):
    shrink_chunks(monkeypatch)
    store = tmp_path / "store"
    simulation = Simulation(store, monkeypatch, shards=2, publish={"interval": "100ms"})
    shards = [simulation.start(0), simulation.start(1)]
    for first in (0, 400):
        send_visits(simulation, range(first, first + 400))
        simulation.run(*shards, polls=15)
        simulation.clock.seconds += 120
    simulation.run(*shards, polls=5)
    assert all(shard.finish() is None for shard in shards)
    assert {"checkpoints", "chunks", "models", "published", "shares"} <= {
        each.name for each in store.rglob("*")
    }

    flags = ("--set", f"checkpoint.store={store}", *no_broker)
    assert occfm("model", "export", tmp_path / "exported", *flags).status == 0
    assert files_with(PLANTED, tmp_path) == set()
    assert files_with(b"user.email", tmp_path) >= {"model.safetensors", "exported"}
    written = [simulation.names.journal, simulation.names.models, simulation.names.predictions]
    assert not any(PLANTED in each.value() for topic in written for each in simulation.cluster.read(topic))

    shown = occfm("model", "show", "--json", "--top", 30, *flags)
    assert "shown as hashes" in shown.err
    assert "user.orders_365d" in [field["name"] for field in shown.json["signature"]], "a usual name is kept"
    strongest = shown.json["strongest"]
    assert {"user.email", "item"} <= {field["name"] for field in strongest["fields"]}
    assert any(re.fullmatch(r"user\.email=#[0-9a-f]{8}", term["name"]) for term in strongest["features"])
    assert strongest["pairs"]


def test_values_that_were_asked_for_are_not_carried_on_once_they_no_longer_are(tmp_path, monkeypatch):
    store = tmp_path / "store"
    simulation = Simulation(store, monkeypatch, explain={"names": 2000})
    shard = simulation.start()
    send_visits(simulation, range(200))
    simulation.run(shard, polls=10)
    with_values = shard.state.version
    assert shard.finish() is None
    assert files_with(PLANTED, store) == {"model.safetensors"}
    send_visits(simulation, range(200, 210))
    shard = simulation.start()
    simulation.run(shard, polls=2)
    earlier = set(store.rglob("*"))

    simulation.change(explain={"names": 0})
    assert simulation.start().finish() is None, "a checkpoint before any step under the new settings"
    shard = simulation.start()
    simulation.command(Command("rollback", version=with_values))
    simulation.run(shard, polls=10)
    new = set(store.rglob("*")) - earlier
    assert {"rollback", "taken-in"} <= {each.name for each in new}
    assert files_with(PLANTED, *(each for each in new if each.is_file())) == set()


def test_an_export_of_a_format_2_model_keeps_its_values_only_if_asked(tmp_path, no_broker):
    store = shutil.copytree(FORMAT_2 / "steering" / "store", tmp_path / "store")
    for name, flags in {"plain": (), "asked": KEEP_VALUES}.items():
        assert (
            occfm("model", "export", tmp_path / name, "--set", f"checkpoint.store={store}", *flags).status
            == 0
        )
    assert files_with(b"user=u1", tmp_path / "plain", tmp_path / "asked") == {"asked"}
    assert "=#" in occfm("model", "show", tmp_path / "plain", *no_broker).out


def test_a_backtest_of_a_file_saves_no_value(tmp_path):
    data = tmp_path / "visits.jsonl"
    data.write_text("\n".join(json.dumps(visit(n) | {"label": label_of(n)}) for n in range(500)))
    for name, flags in {"plain": (), "asked": KEEP_VALUES}.items():
        assert backtest("--data", data, "--save-model", tmp_path / name, *flags).status == 0
    assert files_with(PLANTED, tmp_path / "plain", tmp_path / "asked") == {"asked"}
    shown = occfm("model", "show", tmp_path / "plain")
    assert "user.email=#" in shown.out and not shown.err, "no broker is asked"
    assert "user.email=planted" in occfm("model", "show", tmp_path / "asked").out


def test_a_backtest_of_topics_stores_no_value_and_the_topic_tells_them(bootstrap, tmp_path):
    stored = tmp_path / "stored"
    stored.mkdir()
    start_ms = now_ms() - 3_600_000
    events = [messages.event(n, start_ms + n, **visit(n)) for n in range(1500)]
    labels = [messages.label(n, start_ms + n + 5, label_of(n)) for n in range(1500)]
    ignoring = ("--json", "--set", 'model.ignore=["user.paid"]')
    with Deployment(bootstrap, tmp_path, {}).create_topics(2) as deployment:
        deployment.send(events, labels)
        config = ("--config", deployment.config)
        live = backtest(
            *config, "--export", stored / "export", "--save-model", stored / "model", *ignoring
        ).result
        shown = occfm("model", "show", stored / "model", "--json", *config).json["strongest"]
    assert files_with(PLANTED, stored) == set()
    names = [name for pair in shown["pairs"] for name in pair["names"]]
    assert "#" not in repr(shown) and any(name.startswith("user.email=planted") for name in names)

    report = tmp_path / "report.html"
    replayed = backtest("--data", stored / "export", "--report", report, *ignoring).result
    assert replayed == live, "fields whose names are not stored are ignored all the same"
    assert "user.email=#" in report.read_text()
    by_item = backtest("--data", stored / "export", "--by", "item")
    assert "hashes name the segments" in by_item.out + by_item.err
