"""Brings a shard back to its last committed step. The predecessor must be fenced first."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from occfm_worker.avro.mapping import mapping_digest
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.errors import CorruptCheckpoint
from occfm_worker.formats.journal import InputRole
from occfm_worker.formats.journaled_settings import JournaledSettings, require_same_shards
from occfm_worker.kafka.offsets import Committed
from occfm_worker.shard.build import build_name
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.replay import Replay
from occfm_worker.shard.state import ShardState

_NOTE = re.compile(r"step=(\d+) shards=(\d+)")


class Recovered(NamedTuple):
    state: ShardState
    replayed_steps: int
    replay_s: float
    exact: bool
    """False if another replay might give another state, which then needs a checkpoint at once."""
    gap_accepted: bool


def offset_note(step: int, shards: int) -> str:
    """Goes with each committed offset, where it outlives a lost journal."""
    return f"step={step} shards={shards}"


def recover(context: ShardContext, partition_counts: Mapping[str, int], *, accept_gap: bool) -> Recovered:
    journaled = JournaledSettings.of(context.settings)
    partitions = {
        role: range(context.number, partition_counts[role], journaled.shards) for role in journaled.topics
    }
    committed = {
        role: _committed(context, journaled.topics[role], partitions[role]) for role in journaled.topics
    }
    notes = [
        match for found in committed.values() for _, note in found.values() if (match := _NOTE.match(note))
    ]
    for note in notes:
        require_same_shards(int(note[2]), journaled.shards)

    replay = Replay(context, _load_checkpoint(context, journaled), accept_gap=accept_gap)
    began_s = context.clock.monotonic_s()
    steps, same_build = _run(context, replay)
    replay_s = context.clock.monotonic_s() - began_s
    state = replay.state or ShardState(context.number, journaled)
    _require_fit(state.settings, journaled)

    last_step = max((int(note[1]) for note in notes), default=0)
    if last_step > state.version:
        replay.gap(
            f"step {last_step} was committed, but the journal and checkpoints end at step {state.version}"
        )
        state.version = last_step
        state.positions = {role: {} for role in journaled.topics}
    for role in journaled.topics:
        _place(context, replay, state, role, partitions[role], committed[role])
    if replay.gaps:
        context.log.warning("accepted %d gap(s); the first: %s", len(replay.gaps), replay.gaps[0])
    return Recovered(state, steps, replay_s, same_build and not replay.gaps, bool(replay.gaps))


def _committed(context: ShardContext, topic: str, partitions: range) -> dict[int, Committed]:
    return context.from_broker(lambda: context.offsets.committed(topic, partitions))


def _load_checkpoint(context: ShardContext, journaled: JournaledSettings) -> ShardState | None:
    def pass_over(error: CorruptCheckpoint) -> None:
        context.status.corrupt_checkpoints += 1
        context.log.error("passing over a corrupt checkpoint: %s", error)

    digest = mapping_digest(journaled.input)
    checkpoint = context.from_store(lambda: context.store.newest_sound(journaled.task, digest, pass_over))
    if checkpoint is None or checkpoint.manifest is None:
        return None
    context.status.checkpoint_time_s = checkpoint.manifest.time_ms / 1000
    context.status.checkpoint_bytes = checkpoint.manifest.bytes
    context.status.checkpoint_path = checkpoint.manifest.url
    state = ShardState.restore(context.number, checkpoint)
    _require_fit(state.settings, journaled)
    return state


def _require_fit(before: JournaledSettings, now: JournaledSettings) -> None:
    before.require_successor(now)
    if mapping_digest(before.input) != mapping_digest(now.input):
        raise UsageError(
            "the model was learned under another feature mapping than `input.features` now gives: "
            "set it back, or start a new `application`"
        )


def _run(context: ShardContext, replay: Replay) -> tuple[int, bool]:
    steps, same_build = 0, True
    for repeated in replay:
        entry = repeated.entry
        steps += 1
        context.status.replayed_steps += 1
        same_build = same_build and entry.build == build_name()
        if repeated.matches or replay.gaps:
            continue
        if same_build:
            replay.gap(
                f"step {entry.step} gave other scores than it did live, with the same build on the same CPU"
            )
        elif not context.status.digest_mismatches:
            context.log.warning("from step %d, scores differ from those of build %s", entry.step, entry.build)
        context.status.digest_mismatches += 1
    return steps, same_build


def _place(
    context: ShardContext,
    replay: Replay,
    state: ShardState,
    role: InputRole,
    partitions: range,
    committed: dict[int, Committed],
) -> None:
    """Give every partition a position that the broker still has."""
    topic, positions, start = state.settings.topics[role], state.positions[role], context.settings.start
    kept, ends = context.starts(topic, partitions), context.ends(topic, partitions)
    first = kept
    if state.version == 0 and isinstance(start, datetime):
        first = context.from_broker(
            lambda: context.offsets.at_time(topic, partitions, int(start.timestamp() * 1000))
        )
    elif state.version == 0 and start == "latest":
        first = ends
    for number in partitions:
        position = positions.get(number, committed[number].offset if number in committed else first[number])
        if not kept[number] <= position <= ends[number]:
            replay.gap(
                f"topic {topic}, partition {number}, now runs from offset {kept[number]} to {ends[number]}, "
                f"and the next record to read was at {position}"
            )
            position = kept[number]
        positions[number] = position
    if lost := set(positions) - set(partitions):
        raise WorkerError(
            f"topic {topic} no longer has partition {min(lost)}: was it deleted and created again?"
        )
