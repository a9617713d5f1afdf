"""Checkpoints that are written as increments: what they save, what they need, and what is left of them."""

from pathlib import Path

import numpy as np
import pytest

import occfm
from occfm.storage.model_file import CorruptFile
from occfm.storage.state import State
from occfm_worker.errors import UsageError
from occfm_worker.formats.errors import StoreUnavailable, UnsoundState
from occfm_worker.formats.increment import Changes, digests_of, with_increments
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.store.folder import Folder
from occfm_worker.store.kept import KeptModels
from occfm_worker.store.store import CheckpointStore, read_model
from tests.support.checkpoints import bits_of, checkpoint_of

ROWS = 10_000


@pytest.fixture(autouse=True)
def small_increments(monkeypatch):
    monkeypatch.setattr("occfm_worker.store.increments.SMALLEST_BYTES", 0)


class History:
    """A table of which a few rows change, and to which a few are added, before each checkpoint."""

    def __init__(self, settings):
        self.settings = settings
        self.store = CheckpointStore(settings, "app", 0)
        self.random = np.random.default_rng(0)
        self.table = self.random.normal(size=(ROWS, 16)).astype(np.float32)
        self.erasures = 0
        self.saved = {}

    def write(self, changed=ROWS // 100):
        self.table[self.random.choice(len(self.table), changed, replace=False)] += 1
        self.table = np.concatenate([self.table, self.table[:3] * 2])
        version = len(self.saved) + 1
        model = State({"number": version}, {"table": self.table.copy()})
        parts = {"model": model, "engine": State({}, {"counts": np.arange(version)})}
        manifest = self.store.write(checkpoint_of(version, parts=parts, values={"erasures": self.erasures}))
        self.saved[version] = bits_of(model)
        self.store.prune(manifest)
        return manifest

    def kinds(self):
        return "".join("W" if each.is_whole else "i" for each in reversed(self.store.manifests()))

    def recover(self, on_corrupt=lambda error: pytest.fail(str(error))):
        loaded = CheckpointStore(self.settings, "app", 0).newest_sound("regression", on_corrupt)
        assert bits_of(loaded.parts["model"]) == self.saved[loaded.version]
        return loaded.version


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setattr("occfm_worker.store.increments._MOST_IN_A_ROW", 4)
    return History(CheckpointSettings(store=str(tmp_path), keep=3))


@pytest.mark.parametrize("seed", range(30))
def test_any_run_of_changes_comes_back_bit_for_bit(seed):
    random = np.random.default_rng(seed)
    pool = random.integers(0, 2, 4000, np.uint8)

    def next_state():
        pool[random.integers(0, len(pool), 4)] ^= 1
        arrays = {"alone": np.array(random.normal()), "strided": pool.copy()[::4]}
        for name in random.choice(list("abcd"), 3, replace=False).tolist():
            dtype = np.dtype(random.choice(["?", "i2", "f4", "u8"]))
            shape = (int(random.choice([0, 1, 64, 100, 160])), int(random.choice([1, 3])))
            arrays[name] = pool[: dtype.itemsize * shape[0] * shape[1]].copy().view(dtype).reshape(shape)
        return State({"draw": random.random()}, arrays)

    states = [next_state() for _ in range(5)]
    digests = list(map(digests_of, states))
    increments = [Changes(states[n], digests[n], digests[n - 1]).increment() for n in range(1, 5)]
    for count in range(1, 5):
        restored = with_increments(states[0].copy(), increments[: count - 1], increments[count - 1])
        assert bits_of(restored) == bits_of(states[count])


def test_every_flipped_bit_and_every_swap_in_a_block_changes_its_digest():
    block = np.arange(16, dtype=np.uint64)
    flipped = [block ^ (np.uint64(1 << bit) * (block == at)) for at in range(16) for bit in range(64)]
    swapped = [np.where(block == 0, at, np.where(block == at, 0, block)) for at in block[1:]]
    blocks = np.array([block, *flipped, *swapped], np.uint64)
    assert len(set(digests_of(State({}, {"blocks": blocks}))["blocks"])) == len(blocks)


def test_an_increment_on_the_wrong_state_is_noticed():
    before, after, other = (State({}, {"sums": np.arange(100.0)}) for _ in range(3))
    after.arrays["sums"][0] = other.arrays["sums"][50] = -1
    increment = Changes(after, digests_of(after), digests_of(before)).increment()
    with pytest.raises(CorruptFile, match="sums"):
        with_increments(other, [], increment)


def test_a_hundredth_of_the_rows_takes_few_bytes_in_every_kind_of_store(settings):
    history = History(settings)
    whole, first, second = (history.write() for _ in range(3))
    assert history.kinds() == "Wii" and history.recover() == 3
    assert second.bytes_written < whole.bytes_written / 20
    assert second.bytes == whole.bytes + first.bytes_written + second.bytes_written
    assert bits_of(read_model(first.model_url, settings)) == history.saved[2]
    assert bits_of(read_model(second.whole_model_url, settings)) == history.saved[1]


def test_pruning_leaves_two_whole_ones_and_all_that_is_listed_loads(history):
    kinds = []
    for _ in range(13):
        history.write()
        kinds.append(history.kinds())
        models = KeptModels(history.settings, "app", 0)
        for manifest in models.manifests():
            assert bits_of(models.model_at(manifest.version)[1]) == history.saved[manifest.version]
    assert kinds[9:] == ["WiiiiWiiii", "WiiiiW", "WiiiiWi", "WiiiiWii"]


def test_many_changes_a_restart_and_age_each_make_a_whole_one(history, monkeypatch):
    history.write()
    assert history.write(changed=ROWS // 2).is_whole and not history.write().is_whole
    history.store = CheckpointStore(history.settings, "app", 0)
    first, last = history.write(), history.write()
    assert first.is_whole and not last.is_whole
    monkeypatch.setattr("time.time_ns", lambda: (last.time_ms + 3_600_000) * 1_000_000)
    assert history.write().is_whole


def test_a_whole_interval_of_zero_makes_every_one_whole(tmp_path):
    history = History(CheckpointSettings(store=str(tmp_path), whole_interval="0s"))
    assert history.write().is_whole and history.write().is_whole


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(("damaged", "recovered"), [(8, 7), (7, 6), (6, 5)])
def test_damage_takes_what_builds_on_it_and_no_more(history, damaged, recovered, is_deleted):
    manifests = [history.write() for _ in range(8)]
    file = Path(manifests[damaged - 1].model_url)
    file.unlink() if is_deleted else file.write_bytes(file.read_bytes()[:-1])
    reported = []
    assert history.recover(reported.append) == recovered
    assert len(reported) == 8 - recovered and all(str(file) in str(error) for error in reported)


def test_nothing_is_built_on_a_file_that_has_gone(history):
    Path(history.write().model_url).unlink()
    assert history.write().is_whole and history.recover() == 2


def test_the_changes_of_a_failed_write_go_into_the_next(history, monkeypatch):
    def refuse(*_):
        raise StoreUnavailable("full")

    history.write()
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(Folder, "write", refuse)
        history.write()
    assert not history.write().is_whole and history.recover() == 2


def test_an_increment_never_stores_nan(history):
    history.write()
    history.table[5000, 3] = np.nan
    with pytest.raises(UnsoundState, match="NaN"):
        history.write()


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("before", [1, 4, 7])
def test_what_is_erased_has_left_the_store_after_as_many_checkpoints_as_are_kept(
    history, tmp_path, before, restarts
):
    def is_stored():
        return any(secret in file.read_bytes() for file in tmp_path.rglob("*.safetensors"))

    history.table[77] = 1.2345e12
    secret = history.table[77, :4].tobytes()
    for _ in range(before):
        history.write()
    assert is_stored()
    history.table[77] = 0
    history.erasures += 1
    if restarts:
        history.store = CheckpointStore(history.settings, "app", 0)
    for _ in range(history.settings.keep):
        history.write()
    assert not is_stored() and history.kinds() == "WWi"


def test_a_pinned_increment_becomes_a_model_file_that_outlives_its_chain(history):
    history.write()
    history.write()
    models = KeptModels(history.settings, "app", 0)
    models.pin(2)
    for _ in range(10):
        history.write()
    manifest, model = models.model_at(2)
    assert manifest.is_whole and bits_of(model) == history.saved[2]


def test_an_increment_that_was_copied_out_is_refused_with_advice(history, tmp_path):
    history.write()
    copy = tmp_path / "model.increment.safetensors"
    copy.write_bytes(Path(history.write().model_url).read_bytes())
    with pytest.raises(UsageError, match="occfm model export"):
        read_model(str(copy), history.settings)
    with pytest.raises(ValueError, match="another part of a checkpoint"):
        occfm.load(copy)
