"""Today's code recovers from a checkpoint and a journal of every format that was ever released."""

import json
import shutil
from pathlib import Path

import pytest

from occfm_worker.formats import checkpoint as manifest
from occfm_worker.formats import journal
from tests.formats.record import EVENTS
from tests.support.fake_kafka import Slot, Transaction
from tests.support.simulation import Simulation

VERSIONS = range(1, max(manifest.FORMAT_VERSION, journal.FORMAT_VERSION) + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_shard_recovers_and_goes_on(version, tmp_path, monkeypatch):
    recorded = Path(__file__).parent / f"v{version}"
    simulation = Simulation(shutil.copytree(recorded / "store", tmp_path / "store"), monkeypatch)
    for line in (recorded / "topics.jsonl").read_text().splitlines():
        topic, partition, offset, value = json.loads(line)
        slots = simulation.cluster.logs[topic, partition].slots
        slots += [Slot(None, Transaction("committed"))] * (offset - len(slots))
        simulation.cluster.append(topic, [{"partition": partition, "value": value.encode("latin-1")}])

    shard = simulation.start()
    expected = json.loads((recorded / "expected.json").read_text())
    statistics = shard.state.engine.statistics()
    assert shard.status.checkpoint_path and 0 < shard.status.replayed_steps < expected["version"]
    assert shard.state.version == expected.pop("version")
    # Another processor, or a better learner, may score the repeated steps a little differently.
    assert statistics.loss["model"] == pytest.approx(expected.pop("loss"), rel=0.02)
    assert {name: getattr(statistics, name) for name in expected} == expected

    simulation.feed(20, first_id=EVENTS)
    simulation.run(shard)
    assert simulation.predicted_ids() == list(range(EVENTS, EVENTS + 20))
