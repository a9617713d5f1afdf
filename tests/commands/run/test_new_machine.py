"""Recovery of open events from the store and the real broker alone."""

import json
import shutil

from tests.support import messages
from tests.support.chunks import shrink_chunks
from tests.support.deployment import now_ms


def test_a_worker_with_an_empty_disk_learns_the_events_that_another_scored(deployment, monkeypatch):
    shrink_chunks(monkeypatch, chunk_bytes=20_000, memory_bytes=30_000)
    cache = deployment.folder / "cache"
    deployment.configure({"checkpoint.cache": str(cache), "step.max_records": 200}).create_topics(2)
    events, labels = messages.clicks(3000, now_ms() - 60_000)
    deployment.send(events[:2000])
    worker = deployment.start_here()
    worker.wait_for_total("open_events", 2000)
    worker.stop()
    assert len(list(cache.glob("*/*"))) > 5
    shutil.rmtree(cache)

    deployment.send(events[2000:], labels)
    worker = deployment.start_here()
    worker.wait_for_total("learned", 3000)
    assert worker.status.shards[0].replayed_steps <= 1
    worker.stop()
    assert sorted(int(each["event_id"]) for each in deployment.predictions(3000)) == list(range(3000))

    shutil.rmtree(cache)
    repeated = deployment.occfm("backtest", "--journal", "--checkpoint", "oldest", "--json")
    assert repeated.returncode == 0, repeated.stderr
    assert json.loads(repeated.stdout)["join"]["matched"] == 3000
