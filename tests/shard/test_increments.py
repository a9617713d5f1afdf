"""Shards whose checkpoints are increments, on the simulated cluster."""

import numpy as np
import pytest

import occfm
from occfm.features.keys import category_key
from occfm_worker.control.models import store_of
from occfm_worker.formats.command import Command, packed_keys
from tests.support.chunks import shrink_chunks
from tests.support.streams import EPOCH_MS


@pytest.fixture
def simulation(simulate, monkeypatch):
    monkeypatch.setattr("occfm_worker.store.increments.SMALLEST_BYTES", 0)
    monkeypatch.setattr("occfm_worker.store.increments.LARGEST_FRACTION", 1)
    shrink_chunks(monkeypatch)
    return simulate(checkpoint={"interval": "100ms", "keep": 3, "keep_models": "0s"})


def trickle(simulation, shard, numbers):
    for first in numbers[::20]:
        simulation.feed(20, first)
        simulation.run(shard, polls=4)


def test_shards_that_recover_from_increments_lose_nothing(simulation):
    from_increments = 0
    for first in range(0, 320, 80):
        trickle(simulation, shard := simulation.start(), range(first, first + 80))
        assert shard.status.corrupt_checkpoints == 0
        from_increments += not store_of(simulation.settings, 0).manifests()[0].is_whole
    simulation.run(shard := simulation.start())
    assert from_increments >= 2 and shard.status.corrupt_checkpoints == 0
    assert simulation.predicted_ids() == list(range(320))
    simulation.assert_equals_a_clean_rerun(shard)


def test_only_model_files_are_announced_and_an_increment_can_be_rolled_back_to(simulation):
    trickle(simulation, shard := simulation.start(), range(100))
    simulation.run(shard, polls=6)
    manifests = store_of(simulation.settings, 0).manifests()
    announced = {each["model_version"]: each["model"] for each in simulation.read("models")}
    for manifest in manifests:
        assert (manifest.version in announced) == manifest.is_whole
    assert isinstance(occfm.load(announced[max(announced)]), occfm.OCCFMClassifier)

    target = next(each for each in reversed(manifests) if not each.is_whole)
    assert target.examples < 100
    simulation.command(Command("rollback", version=target.version))
    simulation.run(shard, polls=10)
    assert shard.state.engine.learner.summary().examples == target.examples


def test_a_forgotten_feature_leaves_the_files_of_the_model(simulation, tmp_path):
    key = category_key("user", "u3")

    def files_with_key():
        files = (tmp_path / "store").rglob("model*.safetensors")
        return [file for file in files if np.uint64(key).tobytes() in file.read_bytes()]

    trickle(simulation, shard := simulation.start(), range(200))
    assert files_with_key()
    simulation.command(Command("forget", keys=packed_keys([key]), until_ms=EPOCH_MS + 1000))
    simulation.run(shard, polls=6)
    for _ in range(simulation.settings.checkpoint.keep - 1):
        simulation.command(Command("checkpoint"))
        simulation.run(shard, polls=6)
    assert not files_with_key() and not store_of(simulation.settings, 0).manifests()[0].is_whole
