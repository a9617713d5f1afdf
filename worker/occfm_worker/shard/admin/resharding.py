"""Takes a stopped application from one count of shards to another (docs/design/exactly-once.md).

Each new shard's whole state is saved in the store as an attachment. Then one transaction moves the offsets,
and writes to every shard's journal a step that adopts that state. Until that commits nothing has changed, and
after it nothing remains to do that a worker's recovery would not do too.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from confluent_kafka import TopicPartition

from occfm.kernels.arrays import Ints
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.learners import Mergeable
from occfm_worker.engine.records import Watermarks
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.checkpoint import Checkpoint
from occfm_worker.formats.errors import ChunksLost, CorruptCheckpoint, NotRemoved
from occfm_worker.formats.handover import handover_of
from occfm_worker.formats.journal import Action, Entry, Span
from occfm_worker.formats.letters import LETTERS_PARTITION
from occfm_worker.formats.progress import Progress
from occfm_worker.kafka.transactions import Fenced, Outgoing
from occfm_worker.settings.topic_list import TOPIC_STRIDE, shard_of
from occfm_worker.shard.admin.origins import new_shards_of
from occfm_worker.shard.background.checkpointing import report_prune_failure
from occfm_worker.shard.build import build_name
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.history import committed_progress
from occfm_worker.shard.recovery.restore import recover
from occfm_worker.shard.recovery.resumption import offsets_to_commit
from occfm_worker.shard.state import DeltaExchange, ShardState
from occfm_worker.store.local_chunks import LocalChunks

_TRY_AGAIN = "Stop all workers, and run this again"

T = TypeVar("T")
ContextOf = Callable[[int, int], ShardContext]
"""Makes a context, given the number of a shard and the count of shards that its settings are to have."""


@dataclass
class Resharded:
    """What a change from `before` to `after` shards has done."""

    before: int
    after: int
    version: int = 0
    """The version of every new shard. Zero if there was nothing to change."""
    open_events: int = 0
    unplaced: int = 0
    """Open events that their topic no longer has, so that their labels may reach another shard."""
    merged: bool = False
    """Whether the new shards have one model, with all that the old ones had learned."""


class _OldShard(NamedTuple):
    state: ShardState
    new_shards: Ints
    """For each record that waits in its join, the shard that it goes to."""


def present_shards(context_of: ContextOf, journals: int) -> int | None:
    """The count of shards that the application last ran with, or None if it has never run.

    `journals` is the number of partitions of the journal topic.
    """
    for number in range(journals):
        with context_of(number, journals) as context:
            context.fence(number)  # Or the journal could not be read past an open transaction.
            progress = committed_progress(context)
            if progress.version:
                return progress.settings.shards
    return None


class Resharding:
    """Changes the count of shards of an application whose workers have all been stopped."""

    def __init__(
        self, context_of: ContextOf, partition_counts: Mapping[str, int], require_stopped: Callable[[], None]
    ) -> None:
        """`require_stopped` raises if a worker is in the group."""
        self._context_of = context_of
        self._partition_counts = partition_counts
        self._require_stopped = require_stopped
        self._lost_chunks: set[str] = set()

    def run(self, before: int, after: int) -> Resharded:
        """Make the change, and give each new shard a checkpoint. If it is cut short, it can be run again."""
        result = Resharded(before, after)
        while before != after:
            try:
                self._change(result)
                break
            except ChunksLost as error:  # Nothing has changed yet, and another recovery rebuilds them.
                if error.names <= self._lost_chunks:
                    raise
                self._lost_chunks |= error.names
                result = Resharded(before, after)
            except Fenced as error:
                raise WorkerError(
                    f"the change was cut short, as when a worker starts: {error}. {_TRY_AGAIN}"
                ) from None
        for number in range(after):
            self._write_checkpoint(number, after)
        self._remove_old_deltas(result)
        return result

    def _change(self, result: Resharded) -> None:
        with self._context_of(0, result.before) as context:
            journal = context.names.journal
            all_shards = range(max(result.before, result.after))
            # 1. Fence the old shards. The producer of shard 0 will write for all.
            transactions = context.fence(0)
            _fence_other_shards(context, result.before)
            journal_ends = context.ends(journal, all_shards)

            # 2. Recover them, and merge their models into that of the shard with the newest generation.
            old = self._recover(result)
            states = [shard.state for shard in old]
            result.version = max(state.version for state in states) + 1
            leader = max(states, key=_fitness_to_lead)
            result.merged = self._merge_into(leader, states)

            # 3. Save the state of each new shard.
            entries, offsets = self._save_new_shards(result, old, leader)

            # 4. Commit every shard's entry, and the offsets, unless a worker has come meanwhile.
            def require_undisturbed() -> None:
                # A worker that joins from here on reads its journal up to our entry, so it waits for the
                # outcome. One that has been suspended for longer than its session is fenced here.
                _fence_other_shards(context, result.before)
                self._require_stopped()
                with_our_entries = {number: end + 1 for number, end in journal_ends.items()}
                if context.ends(journal, all_shards) != with_our_entries:
                    raise WorkerError(f"a worker has run meanwhile. {_TRY_AGAIN}")

            other_entries = [
                Outgoing(journal, [None], [entries[number].encode()], {"partition": number})
                for number in all_shards[1:]
            ]
            transactions.commit(other_entries, offsets, entries[0].encode(), require_undisturbed)

    def _recover(self, result: Resharded) -> list[_OldShard]:
        old = []
        for number in range(result.before):
            with self._context_of(number, result.before) as context:
                context.store.chunks.lost.update(self._lost_chunks)
                recovered = recover(context, self._partition_counts, accept_gap=False)
                state = recovered.state
                state.logs = recovered.logs
                _forget_unread_topics(state)
                new_shards, unplaced = new_shards_of(context, state, result.after)
            old.append(_OldShard(state, new_shards))
            result.open_events += state.engine.statistics().open_events
            result.unplaced += unplaced
        if any(shard.state.in_force != old[0].state.in_force for shard in old):
            raise UsageError(
                "the shards last ran under different settings, or with different challengers promoted. Run "
                "the workers with one settings file until all are ready, stop them, and run this again"
            )
        return old

    def _merge_into(self, leader: ShardState, states: Sequence[ShardState]) -> bool:
        """Give the leader all that its peers have learned. Returns whether its model now stands for all."""
        if len(states) == 1:
            return True
        with self._context_of(leader.number, len(states)) as context:
            if not (context.settings.sharing.enabled and isinstance(leader.engine.learner, Mergeable)):
                return False
            for peer in states:
                is_same_generation = peer.exchange.generation == leader.exchange.generation
                if peer is not leader and is_same_generation and not leader.engine.frozen:
                    _merge_peer(context, leader, peer)
        return True

    def _save_new_shards(
        self, result: Resharded, old: Sequence[_OldShard], leader: ShardState
    ) -> tuple[list[Entry], list[TopicPartition]]:
        """Returns a journal entry for each shard, new or gone, and the offsets of all input partitions."""
        entries = []
        offsets = []
        for number in range(result.after):
            predecessor = old[number % len(old)].state
            template = predecessor if predecessor.version and not result.merged else leader
            with self._context_of(number, result.after) as context:
                state = _new_shard(number, result, template, old, context.store.chunks)
                checkpoint = state.checkpoint()
                context.store.chunks.upload(checkpoint.chunks)
                attachment = context.store.attach(result.version, handover_of(checkpoint))
                entries.append(_reshard_entry(state, attachment, context.clock.now_ms()))
            offsets += offsets_to_commit(state)
        # The last step of a shard that is gone has no partitions and no state.
        last_step = replace(
            entries[0], spans={role: {} for role in entries[0].spans}, actions=[Action("reshard")]
        )
        entries += [last_step for _ in range(result.after, result.before)]
        return entries, offsets

    def _write_checkpoint(self, number: int, shards: int) -> None:
        """Recover a new shard, which proves that a worker can, and save the result."""
        with self._context_of(number, shards) as context:
            context.fence(number)
            recovered = recover(context, self._partition_counts, accept_gap=False)
            if recovered.replayed_steps and not recovered.state.exchange.unsent:
                context.store.write(recovered.state.checkpoint())

    def _remove_old_deltas(self, result: Resharded) -> None:
        """Nothing else would remove those of a shard that is gone, or that has no peers any more."""
        with self._context_of(0, result.after) as context:
            try:
                for number, deltas in context.store.deltas_by_shard().items():
                    if number >= result.after or result.after == 1:
                        deltas.remove_all()
                    else:
                        deltas.remove_before(result.version)
            except NotRemoved as error:
                report_prune_failure(context, error)


def _fitness_to_lead(state: ShardState) -> tuple[bool, int, bool]:
    """A shard that the guard has frozen is the last choice: its model is suspect, and has stopped merging."""
    return state.version > 0, state.commands_offset, not state.engine.frozen


def _fence_other_shards(context: ShardContext, shards: int) -> None:
    for number in range(1, shards):
        context.fence(number)


def _forget_unread_topics(state: ShardState) -> None:
    """Drop the positions in topics that have been added to the settings file, and that no step has read."""
    for role, positions in state.positions.items():
        first_unread = len(state.settings.topics[role]) * TOPIC_STRIDE
        state.positions[role] = {
            number: position for number, position in positions.items() if number < first_unread
        }


def _merge_peer(context: ShardContext, leader: ShardState, peer: ShardState) -> None:
    """Merge the peer's deltas that the leader has not had, and then what the peer has learned since."""
    generation = leader.exchange.generation
    unsent = dict(peer.exchange.unsent)
    store = context.store
    formats = store.deltas.formats(peer.number, generation)
    for sequence in range(leader.exchange.merged.get(peer.number, 0), peer.exchange.made):
        if sequence in unsent:
            leader.engine.merge(peer.number, unsent[sequence])
        if sequence in unsent or sequence not in formats:
            continue
        try:
            found = store.attach_delta(leader.version, peer.number, generation, sequence, formats[sequence])
            if found:
                _, delta = found
                leader.engine.merge(peer.number, delta)
        except CorruptCheckpoint as error:
            context.log.error("doing without a model delta of shard %d: %s", peer.number, error)
    if not peer.engine.frozen:  # What it learned last may be the reason for the freeze.
        leader.engine.merge(peer.number, peer.engine.take_delta())


def _new_shard(
    number: int, result: Resharded, template: ShardState, old: Sequence[_OldShard], chunks: LocalChunks
) -> ShardState:
    """A new shard: the template's learners, with its own partitions and all that belongs to those."""
    shards = result.after
    state = ShardState.restore(template.number, _deep_copy(template.checkpoint()), template.chunks)
    state.number = number
    state.chunks = chunks
    state.version = chunks.version = result.version
    state.settings = state.settings.model_copy(update={"shards": shards})
    state.in_force = state.in_force.model_copy(update={"shards": shards})
    # A step makes at most one delta, so no delta in the store has a sequence number as high as the version.
    peers = set(range(shards)) - {number}
    state.exchange = DeltaExchange(
        template.exchange.generation, made=result.version, merged=dict.fromkeys(peers, result.version)
    )
    state.engine.learners.join_shards(number, shards)

    def for_own_partitions(tables: Iterable[Mapping[int, T]]) -> dict[int, T]:
        return {
            partition: value
            for table in tables
            for partition, value in table.items()
            if partition != LETTERS_PARTITION and shard_of(partition, shards) == number
        }

    states = [shard.state for shard in old]
    for each in states:
        state.engine.signature.merge(each.engine.signature)
    state.positions = {
        role: for_own_partitions(each.positions[role] for each in states) for role in state.positions
    }
    merger = state.engine.merger
    merger.event_reached_ms = for_own_partitions(each.engine.merger.event_reached_ms for each in states)
    merger.label_reached_ms = for_own_partitions(each.engine.merger.label_reached_ms for each in states)

    predecessors = [shard for shard in old if for_own_partitions(shard.state.positions.values())]
    records = [(shard.state.engine, np.flatnonzero(shard.new_shards == number)) for shard in predecessors]
    state.engine.take_over(records, chunks)
    for shard in predecessors:
        _inherit_freeze(state.engine, shard.state.engine)
    state.closed_ms = min(shard.state.closed_ms for shard in predecessors)
    state.replaying = max(each.replaying for each in states)
    for each in states:
        state.replayed.update(each.replayed)
    return state


def _inherit_freeze(engine: Engine, predecessor: Engine) -> None:
    """A freeze and the guard's alarms follow the partitions, whose records may be their cause."""
    engine.frozen |= predecessor.frozen
    guard = engine.monitors.guard
    if predecessor.monitors.guard.tripped and not guard.tripped:
        guard.restore(predecessor.monitors.guard.state())


def _deep_copy(checkpoint: Checkpoint) -> Checkpoint:
    parts = {
        name: part.copy()._replace(values=copy.deepcopy(part.values))
        for name, part in checkpoint.parts.items()
    }
    return replace(checkpoint, parts=parts)


def _reshard_entry(progress: Progress, attachment: str, clock_ms: int) -> Entry:
    """The entry of a step that adopts the attached state, and takes no records."""
    spans = {
        role: {number: Span(offset, offset, 0, [], last) for number, (offset, last) in positions.items()}
        for role, positions in progress.positions.items()
    }
    return Entry(
        step=progress.version,
        build=build_name(),
        clock_ms=clock_ms,
        spans=spans,
        watermarks=Watermarks(0, 0),
        commands_offset=progress.commands_offset,
        settings=progress.settings.model_dump(mode="json"),
        logs=progress.logs,
        actions=[Action("reshard", attachment)],
    )
