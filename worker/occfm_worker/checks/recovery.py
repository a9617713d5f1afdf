"""Whether each shard could be recovered, and where it would go on reading."""

import time
from collections.abc import Iterator

from occfm_worker.checks.findings import Finding
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Progress
from occfm_worker.kafka.reader import Gap
from occfm_worker.kafka.topics import input_roles
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import rough_duration
from occfm_worker.shard.changes import changes, promoted_tables
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.history import GAP_ADVICE
from occfm_worker.shard.recovery.restore import check_recovery
from occfm_worker.store.claim import OWN_STORE_ADVICE
from occfm_worker.store.store import CheckpointStore


class _TooSlow(Exception):
    """Reading a shard's journal has taken longer than the check waits."""


def check_shards_recover(
    settings: Settings, partitions: dict[str, int], timeout_s: float, next_offsets: dict[str, dict[int, int]]
) -> Iterator[Finding]:
    """Tries each shard's recovery without changing anything, and says which settings would change.

    `partitions` has the partition count of each topic that exists. Where each input partition would be read
    on from is put into `next_offsets`. Both are by role.
    """
    inputs = input_roles(settings.topic_names, labels="labels" in settings.inputs)
    if not {*inputs, "journal", "commands"} <= partitions.keys():
        if CheckpointStore(settings.checkpoint, settings.application, 0).manifests():
            text = "the store has checkpoints, but this cluster lacks topics that go with them"
            yield Finding(
                "FAILED", text, f"if they were deleted, create them and check again. {OWN_STORE_ADVICE}"
            )
        return
    for shard in range(settings.shards):
        try:
            progress = _recovered_progress(settings, shard, partitions, timeout_s)
        except Gap as gap:
            yield Finding("FAILED", f"shard {shard} cannot be recovered exactly: {gap}", GAP_ADVICE)
        except _TooSlow:
            text = f"the journal of shard {shard} could not be read within {timeout_s:.0f} s"
            yield Finding(
                "warning", text, "if a worker has just died, wait a minute for its transaction to end"
            )
        else:
            for role, positions in progress.positions.items():
                topics = settings.inputs[role]
                for number, (offset, _) in positions.items():
                    _, partition = topics.locate(number)
                    next_offsets.setdefault(topics.role_of(number), {})[partition] = offset
            yield from _describe_progress(settings, shard, progress)


def _recovered_progress(
    settings: Settings, shard: int, partitions: dict[str, int], timeout_s: float
) -> Progress:
    deadline_s = time.monotonic() + timeout_s

    def give_up_in_time() -> None:
        if time.monotonic() > deadline_s:
            raise _TooSlow

    with ShardContext(settings, shard) as context:
        context.retrier.on_heartbeat = give_up_in_time
        return check_recovery(context, partitions)


def _describe_progress(settings: Settings, shard: int, progress: Progress) -> Iterator[Finding]:
    state = f"goes on from version {progress.version}" if progress.version else "has no history yet"
    journaled = JournaledSettings.of(settings)
    if progress.window_ms and progress.settings.labels.follows_delays and settings.labels.follows_delays:
        state += f", with a window of {rough_duration(progress.window_ms)}"
    yield Finding("ok", f"shard {shard} {state}", details=list(changes(progress, journaled)))
    # Every shard has had the same promotions.
    if shard == 0 and (lines := promoted_tables(journaled, progress.would_have(journaled))):
        text = "promotions have put other settings in force than the file has"
        yield Finding("warning", text, "to bring it into line, write these keys so", lines)
