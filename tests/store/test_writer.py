import threading

import numpy as np
import pytest

from occfm.storage.state import State
from occfm_worker.formats.errors import StoreUnavailable
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.store import CheckpointStore
from occfm_worker.store.writer import BackgroundWriter
from tests.support.checkpoints import bits_of, checkpoint_of, state_of
from tests.support.waiting import wait_for


class HeldStore(CheckpointStore):
    def __init__(self, folder):
        super().__init__(CheckpointSettings(store=str(folder), keep=1), "app", 0)
        self.may_write = threading.Event()

    def write(self, checkpoint):
        assert self.may_write.wait(60)
        return super().write(checkpoint)


@pytest.mark.parametrize(
    ("size_when_asked", "size"), [(0, 0), (1000, 1000), (2_500_000, 2_500_001), (2_500_000, 3_000_000)]
)
def test_what_is_written_is_the_state_at_the_time_of_submitting(tmp_path, size_when_asked, size):
    store = HeldStore(tmp_path)
    writer = BackgroundWriter(store)
    wait_for(lambda: writer.ready(lambda: {"model": state_of(1, size_when_asked)}), "room for the copy")
    odd = State({}, {"flags": np.ones(3, bool), "none": np.zeros((0, 4)), "one": np.array(2.5)})
    live = checkpoint_of(1, parts={"engine": odd, "model": state_of(1, size)})
    writer.submit(live)
    live.parts["model"].arrays["weights"][:] = 0
    live.parts["model"].values["number"] = 2
    live.values["positions"].clear()
    assert writer.busy and writer.poll() is None
    store.may_write.set()
    loaded = store.load(writer.poll(60))
    assert bits_of(loaded.parts["model"]) == bits_of(state_of(1, size))
    assert bits_of(loaded.parts["engine"]) == bits_of(odd)
    assert loaded.values == checkpoint_of(1).values
    assert not writer.busy and writer.poll() is None


def test_a_failure_is_handed_back_and_the_next_write_works(tmp_path):
    (tmp_path / "store").touch()
    store = HeldStore(tmp_path / "store")
    store.may_write.set()
    writer = BackgroundWriter(store)
    writer.submit(checkpoint_of(1))
    assert isinstance(writer.poll(60), StoreUnavailable)
    (tmp_path / "store").unlink()
    for version in (2, 3):
        writer.submit(checkpoint_of(version))
        writer.prune(writer.poll(60))
    writer.close()
    assert [manifest.version for manifest in store.manifests()] == [3]
