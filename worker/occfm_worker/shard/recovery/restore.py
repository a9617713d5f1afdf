"""Recovery from start to end, and a dry run of it for `occfm check`."""

from collections.abc import Mapping
from typing import NamedTuple

from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Checkpoint, Manifest
from occfm_worker.formats.errors import ChunksLost, CorruptCheckpoint, NoSuchStore, StoreUnavailable
from occfm_worker.formats.journal import LogIds
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Progress, logs_of
from occfm_worker.kafka.reader import Gap
from occfm_worker.shard.build import build_name
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.disk import DiskWatch
from occfm_worker.shard.recovery.history import History, describe_replacement
from occfm_worker.shard.recovery.replay import Replay
from occfm_worker.shard.recovery.resumption import Resumption
from occfm_worker.shard.state import ShardState
from occfm_worker.store.claim import OWN_STORE_ADVICE


class Recovered(NamedTuple):
    """A shard's state after its last committed step, and what it took to get there."""

    state: ShardState
    logs: LogIds
    """The ids that the cluster and the topics have now. The next step records them if they are new."""
    replayed_steps: int
    replay_s: float
    exact: bool
    """False if another replay might give another state, or a chunk was rebuilt. Either needs a checkpoint."""
    gap_accepted: bool


class _Replayed(NamedTuple):
    state: ShardState
    steps: int
    seconds: float
    same_build: bool


def recover(context: ShardContext, partition_counts: Mapping[str, int], *, accept_gap: bool) -> Recovered:
    """Bring a shard back to its last committed step. Its previous owner must have been fenced.

    If `ChunksLost` ended the shard's last run, first add its names to `context.store.chunks.lost`. Raises
    `Gap` if something that the shard needs is gone, unless `accept_gap` is set, and `UsageError` if the store
    or the settings do not fit its history.
    """
    chunks = context.store.chunks
    # 1. Read the group's offsets, and make sure that the store is this cluster's.
    history = History(context, accept_gap=accept_gap)
    resumption = Resumption(context, history, partition_counts)
    context.from_store(lambda: _require_own_store(context, history.logs))

    # 2. Load the newest sound checkpoint, and repeat the steps since.
    replayed = _replay_around_lost_chunks(context, history, resumption)
    state = replayed.state
    chunks.prefetch()

    # 3. Make sure that the present settings can take over, and decide where to go on reading.
    state.require_successor(JournaledSettings.of(context.settings))
    if not context.settings.explain.names:  # A checkpoint may come before any step brings in these settings.
        state.engine.monitors.names.forget_values()
    resumption.set_positions(state)
    _claim_store(context)
    gaps = history.gaps
    if gaps:
        context.log.warning("accepted %d gap(s); the first: %s", len(gaps), gaps[0])
    context.status.lost_in_recovery = state.engine.lost_in_restore
    if state.engine.lost_in_restore:
        context.log.error("%d open events are lost, and will not be learned", state.engine.lost_in_restore)
    is_exact = replayed.same_build and not gaps and not chunks.lost
    return Recovered(
        state, history.logs, replayed.steps, replayed.seconds, exact=is_exact, gap_accepted=bool(gaps)
    )


def _replay_around_lost_chunks(context: ShardContext, history: History, resumption: Resumption) -> _Replayed:
    """A replay from before a chunk was made rebuilds it. Only if that fails is its loss a gap."""
    chunks = context.store.chunks
    accept_gap = history.accept_gap
    why_not_rebuilt = None
    while True:
        context.retrier.heartbeat()
        is_rebuilding = bool(chunks.lost) and why_not_rebuilt is None
        history.start_over(accept_gap=accept_gap and not is_rebuilding)
        if why_not_rebuilt:
            history.gap(
                f"the open events in the chunk {min(chunks.lost)} of {context.store.url} are damaged or "
                f"missing, and cannot be rebuilt, since {why_not_rebuilt}"
            )
            chunks.accepts_loss = True
        try:
            replayed = _replay_from_checkpoint(context, history, resumption)
            if is_rebuilding:
                _require_newest_version(context, replayed.state)
        except ChunksLost as error:
            context.log.error("%s", error)
            if error.names <= chunks.lost:
                why_not_rebuilt = "a resharding took them in"
            chunks.lost |= error.names
        except Gap as gap:
            if not is_rebuilding:
                raise
            why_not_rebuilt = str(gap)
        else:
            history.accept_gap = accept_gap
            return replayed


def _require_newest_version(context: ShardContext, state: ShardState) -> None:
    manifests = context.from_store(context.store.manifests)
    if manifests and state.version < manifests[0].version:
        raise Gap(f"the journal ends at step {state.version}")


def _replay_from_checkpoint(context: ShardContext, history: History, resumption: Resumption) -> _Replayed:
    settings = JournaledSettings.of(context.settings)
    chunks = context.store.chunks
    manifest, checkpointed = _newest_checkpoint(context)
    if checkpointed is None:
        chunks.keep([])
    chunks.prefetch()
    if manifest and checkpointed:
        _require_own_checkpoint(context, manifest, resumption, history.logs)
        checkpointed.settings.require_successor(settings)

    began_s = context.clock.monotonic_s()
    replay = Replay(context, checkpointed, history)
    try:
        steps, same_build = _run_replay(context, replay, history)
    except Gap:
        # A step that reshards brings the shard's whole state, so a gap before one does not matter.
        if not history.skip_to_resharding(checkpointed):
            raise
        replay = Replay(context, None, history)
        steps, same_build = _run_replay(context, replay, history)
    state = replay.state or ShardState(context.number, settings, chunks)
    return _Replayed(state, steps, context.clock.monotonic_s() - began_s, same_build)


def check_recovery(context: ShardContext, partition_counts: Mapping[str, int]) -> Progress:
    """Raise what `recover` would, as far as that shows without repeating a step or changing anything.

    Returns where the shard would go on.
    """
    settings = JournaledSettings.of(context.settings)
    history = History(context)
    resumption = Resumption(context, history, partition_counts)
    _require_own_store(context, history.logs)
    checkpointed = None
    if manifests := context.store.manifests():
        _require_own_checkpoint(context, manifests[0], resumption, history.logs)
        checkpointed = Progress.of(manifests[0])
        checkpointed.settings.require_successor(settings)

    oldest_offsets = {
        role: context.starts(topics, topics.numbers(partition_counts))
        for role, topics in settings.inputs.items()
    }
    progress = checkpointed or Progress(settings)
    for _, entry in history.after(checkpointed):
        progress.advance(entry)
        if entry.settings:
            progress.settings.require_successor(settings)
        for role, spans in entry.spans.items():
            topics = settings.inputs[role]
            for number, span in spans.items():
                if not span.accepted:
                    continue
                if progress.logs.replaced(history.logs, topics.role_of(number)):
                    topic, _ = topics.locate(number)
                    history.gap(describe_replacement(topic))
                if span.start < oldest_offsets[role].get(number, 0):
                    history.gap(f"{topics.place(number)}, no longer has the records of step {entry.step}")
    progress.require_successor(settings)
    resumption.set_positions(progress)
    return progress


def _require_own_store(context: ShardContext, logs: LogIds) -> None:
    try:
        context.store.claim.require(logs.cluster)
    except NoSuchStore as error:
        raise _wrong_store_setting(error) from None


def _claim_store(context: ShardContext) -> None:
    try:
        context.store.claim.make()
    except NoSuchStore as error:
        raise _wrong_store_setting(error) from None
    except StoreUnavailable as error:
        # A full or read-only store need not keep a shard from scoring. The first checkpoint makes the claim.
        context.retrier.failed("store", error)


def _wrong_store_setting(error: NoSuchStore) -> UsageError:
    return UsageError(f"{error}. Set checkpoint.store to a folder, or to a bucket that exists")


def _newest_checkpoint(context: ShardContext) -> tuple[Manifest | None, ShardState | None]:
    """The newest checkpoint that can be restored, and the state in it. Both are None if there is none."""
    restored: list[ShardState] = []

    def report_corrupt(error: CorruptCheckpoint) -> None:
        context.status.corrupt_checkpoints += 1
        context.log.error("passing over a corrupt checkpoint: %s", error)

    def restore(checkpoint: Checkpoint) -> None:
        restored.append(ShardState.restore(context.number, checkpoint, context.store.chunks))

    task = context.settings.task
    checkpoint = context.from_store(lambda: context.store.newest_sound(task, report_corrupt, restore))
    if checkpoint is None or checkpoint.manifest is None:
        return None, None
    context.status.show_checkpoint(checkpoint.manifest)
    return checkpoint.manifest, restored[-1]


def _require_own_checkpoint(
    context: ShardContext, manifest: Manifest, resumption: Resumption, logs: LogIds
) -> None:
    """Raise `UsageError` if the checkpoint was written by the workers of another Kafka cluster."""
    checkpointed_logs = logs_of(manifest)
    if logs.cluster:
        context.store.claim.refuse_others({checkpointed_logs.cluster}, logs.cluster)
    # An id may be unknown, and two clusters can have the same one. So this cluster must know the shard too.
    shard = context.number
    is_journal_new = (
        checkpointed_logs.replaced(logs, "journal")
        or context.ends(context.names.journal, [shard])[shard] == 0
    )
    if is_journal_new and not resumption.notes:
        raise UsageError(
            f"the checkpoints in {context.store.url} seem to be another Kafka cluster's: this one has "
            f"neither the journal nor the offsets that go with them. {OWN_STORE_ADVICE}"
        )


def _run_replay(context: ShardContext, replay: Replay, history: History) -> tuple[int, bool]:
    """Repeat every step and compare its scores. Returns how many there were, and if all had this build."""
    steps = 0
    same_build = True
    disk = DiskWatch(context)
    for replayed in replay:
        if context.store.chunks.waits_for_room:
            disk.wait_for_room()
        entry = replayed.entry
        steps += 1
        context.status.replayed_steps += 1
        same_build = same_build and entry.build == build_name()
        if replayed.matches or history.gaps:  # After a gap, the scores are bound to differ.
            continue
        if same_build:
            history.gap(
                f"step {entry.step} gave other scores than it did live, with the same build on the same CPU"
            )
        elif not context.status.digest_mismatches:
            context.log.warning("from step %d, scores differ from those of build %s", entry.step, entry.build)
        context.status.digest_mismatches += 1
    return steps, same_build
