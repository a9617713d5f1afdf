"""Where a recovered shard goes on reading. It never goes back to a record that it may have scored."""

from collections.abc import Mapping
from datetime import datetime

from occfm_worker.errors import UsageError
from occfm_worker.formats.journal import InputRole
from occfm_worker.formats.journaled_settings import JournaledSettings, require_same_shards
from occfm_worker.formats.progress import OffsetNote, Position, Progress
from occfm_worker.kafka.offsets import Committed
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.history import History, replaced, truncated


class Resumption:
    def __init__(self, context: ShardContext, history: History, partition_counts: Mapping[str, int]) -> None:
        """Reads the committed offsets, which must be done before the journal is read."""
        self._context = context
        self._history = history
        settings = JournaledSettings.of(context.settings)
        self._topics = settings.topics
        self._partitions = {
            role: range(context.number, partition_counts[role], settings.shards) for role in self._topics
        }
        self._committed = {role: self._committed_in(role) for role in self._topics}
        self.notes = {
            (role, number): note
            for role, found in self._committed.items()
            for number, committed in found.items()
            if (note := OffsetNote.decode(committed.note))
        }
        for note in self.notes.values():
            require_same_shards(note.shards, settings.shards)

    def place(self, progress: Progress) -> None:
        """Give every partition a position that the broker still has. `progress` is at the journal's end."""
        history = self._history
        last_step = max((note.step for note in self.notes.values()), default=0)
        if last_step > progress.version:
            history.gap(
                f"step {last_step} was committed, but the journal and checkpoints end at step "
                f"{progress.version}"
            )
        is_outdated = last_step > progress.version or (history.ends_unknown and not self.notes)
        progress.version = max(progress.version, last_step)
        for role, topic in self._topics.items():
            known = progress.positions[role]
            if progress.logs.replaced(history.logs, role):
                history.gap(replaced(topic))
                known = {}
            if is_outdated:
                self._require_committed(role, known, progress.version)
                known = {}
            if lost := known.keys() - self._partitions[role]:
                history.gap(f"topic {topic} no longer has partition {min(lost)}, so it was created again")
                known = {}
            progress.positions[role] = self._checked(role, self._fallback(role, progress.version) | known)
        if progress.logs.replaced(history.logs, "commands"):
            progress.commands_offset = 0

    def _committed_in(self, role: InputRole) -> dict[int, Committed]:
        context = self._context
        return context.from_broker(
            lambda: context.offsets.committed(self._topics[role], self._partitions[role])
        )

    def _require_committed(self, role: InputRole, known: Mapping[int, Position], version: int) -> None:
        """Once the journal is lost, only the group's offsets can say what has been scored."""
        read = known.keys() if version else self._partitions[role]
        if unknown := [number for number in read if number not in self._committed[role]]:
            group, topic = f"{self._context.settings.application}.inputs", self._topics[role]
            saved = f" The checkpoint had got to offset {known[unknown[0]].offset}." if known else ""
            raise UsageError(
                f"the journal has lost its steps, and group {group} its offset in topic {topic}, partition "
                f"{unknown[0]}, so going on could repeat predictions.{saved} Choose where to go on, for each "
                f"input topic, with kafka-consumer-groups.sh --group {group} --topic {topic} --reset-offsets "
                "--to-datetime TIME --execute, and then run once with --accept-gap"
            )

    def _fallback(self, role: InputRole, version: int) -> dict[int, Position]:
        """For partitions of which the journal says nothing: the group's offset, or else the beginning."""
        context, topic, partitions = self._context, self._topics[role], self._partitions[role]
        start = "earliest" if version else context.settings.start
        if isinstance(start, datetime):
            start_ms = int(start.timestamp() * 1000)
            first = context.from_broker(lambda: context.offsets.at_time(topic, partitions, start_ms))
        else:
            first = (context.ends if start == "latest" else context.starts)(topic, partitions)
        positions = {number: Position(offset) for number, offset in first.items()}
        topic_id = self._history.logs.topics[role]
        for number, committed in self._committed[role].items():
            note = self.notes.get((role, number))
            if note and note.topic_id and topic_id and note.topic_id != topic_id:
                self._history.gap(replaced(topic))
            else:
                positions[number] = Position(committed.offset, note.last if note else None)
        return positions

    def _checked(self, role: InputRole, positions: dict[int, Position]) -> dict[int, Position]:
        context, topic = self._context, self._topics[role]
        for number, unread in context.truncations(topic, positions).items():
            self._history.gap(truncated(topic, number, positions[number].offset))
            positions[number] = Position(unread)
        kept, ends = context.starts(topic, positions), context.ends(topic, positions)
        for number, (offset, _) in positions.items():
            if offset < kept[number]:
                self._history.gap(
                    f"topic {topic}, partition {number}, now runs from offset {kept[number]} to "
                    f"{ends[number]}, and the next record to read was at {offset}"
                )
                positions[number] = Position(kept[number])
        return positions
