"""The released worker and today's, side by side on a real broker."""

import glob
import subprocess
import tempfile
from pathlib import Path

import pytest

from occfm_worker.formats.journal import Entry
from occfm_worker.settings.root import load_settings
from occfm_worker.shard.state import ShardState
from occfm_worker.store.store import CheckpointStore
from tests.support.java import CHECKOUT
from tests.support.stream import Stream
from tests.support.topics import read_topic

RELEASE = "f08eaec500066fed4831b5058b91f0f8345dacc3"
EXAMPLES = [([n % 7, 7 + n % 5], float((n % 7 + n % 5) % 2)) for n in range(35)]


@pytest.fixture
def release():
    """Its source, kept with the kernels that it compiles."""
    folder = CHECKOUT / ".cache" / f"release-{RELEASE[:7]}"
    if folder.is_dir():
        return folder

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, timeout=120)

    archive = git("archive", RELEASE, "occfm", "worker", "schemas")
    if archive.returncode:
        pytest.skip(f"this checkout lacks the release: run git fetch --depth 1 origin {RELEASE}")
    folder.parent.mkdir(exist_ok=True)
    unpacked = Path(tempfile.mkdtemp(dir=folder.parent))
    subprocess.run(["tar", "-x", "-C", unpacked], input=archive.stdout, check=True)
    return unpacked.rename(folder)


def test_a_rolling_upgrade_in_which_the_released_worker_is_killed(deployment, release):
    sharing = {"sharing.interval": "200ms", "sharing.examples": 20, "checkpoint.interval": "1h"}
    session = {"session.timeout.ms": 6000, "heartbeat.interval.ms": 200}
    deployment.configure({"shards": 2, "model.rank": 2, "kafka.client": session} | sharing).create_topics()
    old = deployment.start(release=release, env={"NUMBA_OPT": "0"})  # Compiling is most of this test's time.
    with Stream(deployment, EXAMPLES, rate=200) as stream:
        old.wait_for_metric("occfm_merges_total", 2)
        new = deployment.start_here()
        # Today's shard absorbs the release's shares, and the release runs on beside newer ones.
        (moved,) = new.wait_for(
            lambda: [n for n, s in new.status.shards.copy().items() if s.merges > 1], "merges"
        )
        # Unlike pathlib's, this glob goes on if a worker removes a folder meanwhile.
        deltas = f"{deployment.folder}/**/*.v3.safetensors"
        new.wait_for(lambda: glob.glob(deltas, recursive=True), "a delta of today's format")  # noqa: PTH207
        old.wait_for_metric("occfm_predictions_total", old.metric("occfm_predictions_total") + 200)
        old.kill()
        taken_over = new.wait_for(lambda: new.status.shards.get(1 - moved), "the other shard")
        new.wait_for(lambda: taken_over.predictions and taken_over.merges, "predictions and merges there")
        assert taken_over.replayed_steps > 1
    new.wait_for(stream.is_consumed, "the end of the stream")
    new.stop()

    stream.assert_answered_once()
    settings = load_settings(deployment.config)
    stores = [CheckpointStore(settings.checkpoint, settings.application, number) for number in range(2)]
    totals = [
        ShardState.restore(number, store.load(store.manifests()[0])).engine.statistics()
        for number, store in enumerate(stores)
    ]
    assert sum(each.learned for each in totals) == len(stream.labels)
    assert sum(each.weight for each in totals) == sum(weight for _, weight in stream.labels.values())
    entries = [
        Entry.decode(each.value()) for each in read_topic(deployment.bootstrap, deployment.topics.journal)
    ]
    assert all(action.name for entry in entries for action in entry.actions if action.do == "absorb")
