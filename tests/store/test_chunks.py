"""Chunks in each kind of store."""

import numpy as np
import pytest

from occfm_worker.engine.join.chunks import ChunkRequest
from occfm_worker.formats.errors import ChunksLost, CorruptCheckpoint
from occfm_worker.store.local_chunks import LocalChunks
from occfm_worker.store.parity import chunk_in, with_parity
from occfm_worker.store.store import CheckpointStore
from tests.support.chunks import shrink_chunks


def test_spans_are_read_from_the_store_and_what_is_missing_is_named(settings):
    writer, reader = (CheckpointStore(settings, "app", 0).chunks for _ in range(2))
    data = np.arange(250, dtype=np.uint8)
    name = writer.put(data)
    assert (writer.upload([name]), writer.upload([name])) == (250, 0)

    def request(name, *spans):
        return ChunkRequest(name, list(spans), lambda found: len(found) == sum(b - a for a, b in spans))

    first, second = reader.read([request(name, (3, 5), (200, 203)), request(name, (0, 250))])
    assert first.tolist() == [3, 4, 200, 201, 202] and np.array_equal(second, data)
    for absent in (request(name, (3000, 3010)), request(writer.put(data), (0, 5))):
        with pytest.raises(ChunksLost, match=f"chunks/{absent.name} are damaged or missing"):
            reader.read([absent])


@pytest.mark.parametrize("length", [1, 64, 1001])
def test_parity_mends_any_one_byte_and_leaves_a_file_without_it_alone(length):
    chunk = np.random.default_rng(length).integers(0, 256, length, np.uint8)
    file = with_parity(chunk)
    for at in range(len(file)):
        damaged = file.copy()
        damaged[at] ^= 0x10
        assert np.array_equal(chunk_in(damaged)[0][:length], chunk), at
    for sound in (file, chunk):
        found, was_mended = chunk_in(sound)
        assert np.array_equal(found, chunk) and not was_mended


def test_a_name_from_a_checkpoint_cannot_lead_to_another_file(settings):
    with pytest.raises(CorruptCheckpoint, match="no file is called so"):
        CheckpointStore(settings, "app", 0).chunks.keep(["../elsewhere"])


def test_a_backtests_chunks_need_no_disk_until_they_are_many_and_leave_nothing(tmp_path, monkeypatch):
    shrink_chunks(monkeypatch, memory_bytes=250)
    (left := tmp_path / "occfm-chunks-.killed").mkdir()
    chunks = LocalChunks(str(tmp_path))
    data = np.arange(200, dtype=np.uint8)
    name = chunks.put(data)
    assert list(tmp_path.iterdir()) == [left]
    chunks.put(data)
    assert [file.name for file in tmp_path.glob("*/*")] == [name] and not left.exists()
    assert chunks.read([ChunkRequest(name, [(7, 9)], lambda _: True)])[0].tolist() == [7, 8]
    del chunks
    assert not list(tmp_path.iterdir())
