"""Reads a shard's committed steps from its journal, and notices when some are missing."""

from collections.abc import Iterator
from contextlib import closing

from occfm_worker.formats.handover import checkpoint_in
from occfm_worker.formats.journal import Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Progress
from occfm_worker.kafka.journal import read_journal
from occfm_worker.kafka.reader import Gap
from occfm_worker.settings.topic_list import TopicList
from occfm_worker.shard.context import ShardContext

GAP_ADVICE = (
    "To go on without what is missing, and without repeating a prediction, run once with --accept-gap"
)


class History:
    """A shard's journal, and the gaps that are found while recovering from it.

    A gap is anything that recovery needs and that is gone. It raises `Gap`, unless `accept_gap` is set. Then
    it is listed in `gaps`, and recovery goes on without it.
    """

    def __init__(self, context: ShardContext, *, accept_gap: bool = False) -> None:
        self.logs = context.logs()
        """The ids that the cluster and the topics have now."""
        self.gaps: list[str] = []
        self.is_end_unknown = False
        """Whether the journal has lost its entries, and so cannot show which step was the last."""
        self._first_offset = 0
        self._context = context
        self.accept_gap = accept_gap

    def start_over(self, *, accept_gap: bool) -> None:
        """Forget what an attempt at recovery has found, before the next."""
        self.gaps = []
        self.is_end_unknown = False
        self._first_offset = 0
        self.accept_gap = accept_gap

    def gap(self, description: str) -> None:
        """Report a gap. This returns only if gaps are accepted."""
        if not self.accept_gap:
            raise Gap(description)
        self.gaps.append(description)

    def skip_to_resharding(self, checkpointed: Progress | None) -> bool:
        """Make `after(None)` begin at the last resharding since a checkpoint. False if there was none."""
        entries = History(self._context, accept_gap=True).after(checkpointed)
        offsets = [offset for offset, entry in entries if entry.reshards]
        self._first_offset = max(offsets, default=0)
        return bool(offsets)

    def after(self, checkpointed: Progress | None) -> Iterator[tuple[int, Entry]]:
        """Yield the offset and the entry of each step after a checkpoint, or with None of all steps."""
        context = self._context
        shard = context.number
        topic = context.names.journal
        oldest = context.starts(topic, [shard])[shard]
        end = context.ends(topic, [shard])[shard]
        if checkpointed is None:
            version = 0
            own_entry = None
            start = max(oldest, self._first_offset)
        else:
            version = checkpointed.version
            # Truncated offsets are given out again, so the checkpoint's own entry is known by its content.
            own_entry = (checkpointed.version, checkpointed.clock_ms)
            start = max(oldest, checkpointed.journal_offset)
            if checkpointed.logs.replaced(self.logs, "journal"):
                self.gap(describe_replacement(topic))
                start = oldest

        # Finding no entry is right only for a new shard, whose journal has never lost any.
        self.is_end_unknown = checkpointed is not None or oldest > 0
        with closing(context.cluster.reader()) as consumer:
            for offset, entry in read_journal(consumer, topic, shard, start, end, context.retrier):
                context.retrier.heartbeat()
                is_in_sequence = entry.step == version + 1 or (entry.step, entry.clock_ms) == own_entry
                may_skip_steps = entry.accepts_gap or entry.reshards
                if not (is_in_sequence or may_skip_steps):
                    self.gap(
                        f"in topic {topic}, partition {shard}, step {version} is followed by step "
                        f"{entry.step}"
                    )
                self.is_end_unknown = False
                if entry.step > version:
                    version = entry.step
                    yield offset, entry
        if self.is_end_unknown:
            self.gap(f"topic {topic}, partition {shard}, no longer has the steps from {version or 1} on")


def committed_progress(context: ShardContext) -> Progress:
    """How far a shard has got, found without repeating a step and despite gaps. A new shard has version 0."""
    manifests = context.store.manifests()
    checkpointed = Progress.of(manifests[0]) if manifests else None
    progress = checkpointed or Progress(JournaledSettings.of(context.settings))
    for _, entry in History(context, accept_gap=True).after(checkpointed):
        if entry.reshards and entry.actions[0].name:
            handover = context.store.attachment(entry.actions[0].name)
            progress = Progress.of(checkpoint_in(handover))
        progress.advance(entry)
    return progress


def describe_replacement(topic: str) -> str:
    """The gap of a topic that has another id than when it was read."""
    return f"topic {topic} was deleted and created again, so the offsets that were read mean nothing in it"


def describe_truncation(topics: TopicList, number: int, position: int) -> str:
    """The gap of a partition that has lost records that were read."""
    return (
        f"{topics.place(number)}, was read up to offset {position}, but has been truncated "
        "since, as an unclean leader election does"
    )
