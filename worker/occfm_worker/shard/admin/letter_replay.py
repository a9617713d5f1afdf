"""A live shard's part in `occfm dead-letters replay`: steps of dead letters, between its ordinary ones.

The command only marks the state as replaying. The shard then reads the dead-letter topic from start to end.
After a crash its successor does so again, which is safe because the journal records each letter that a step
takes.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

from occfm_worker.codecs.decoder import in_parts
from occfm_worker.engine.records import StepInput, Watermarks
from occfm_worker.engine.statistics import Statistics
from occfm_worker.formats.errors import StoreUnavailable
from occfm_worker.formats.journal import InputRole
from occfm_worker.formats.letters import LETTERS_PARTITION, LetterStep
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.admin import NotAllowed
from occfm_worker.shard.admin.letters import Letter, LetterReader, letters_state, offsets_of, read_letters
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState

FEWEST_LETTERS = 16
MOST_LETTERS = 2000
"""Between these bounds, the number of letters in a batch adapts to how many features they hold."""
_RETRY_S = 2.0


class LetterBatch(NamedTuple):
    """The records of some dead letters, and what the journal is to say of the step that takes them."""

    step: LetterStep
    inputs: StepInput


class LetterReplay:
    """Supplies a shard with batches of its dead letters, while its state says that it is replaying."""

    def __init__(
        self, context: ShardContext, state: ShardState, decoder_of: Callable[[InputRole, str], Decode]
    ) -> None:
        self.has_more = False
        """Whether the last call of `next` fetched anything, so that the next should follow at once."""
        self._context = context
        self._state = state
        self._decoder = decoder_of
        self._clients = ExitStack()
        self._reader: LetterReader | None = None
        self._command_step = 0
        """The step of the command that the reader was opened for. A later command starts over."""
        self._unattached: list[Letter] = []
        """Letters that were fetched, and that an outage or their size has kept out of a step."""
        self._batch_size = FEWEST_LETTERS
        self._unreadable = 0
        self._retry_at_s = 0.0

    def next(self) -> LetterBatch | None:
        """The next batch, for which the caller must commit a step, or None if there is none now.

        Neither an outage of the store nor a missing ACL stops the shard.
        """
        context = self._context
        self.has_more = False
        if not self._state.replaying or context.clock.monotonic_s() < self._retry_at_s:
            return None
        try:
            return self._next_batch(self._current_reader())
        except StoreUnavailable as error:
            context.retrier.failed("store", error)
            self._retry_at_s = context.clock.monotonic_s() + _RETRY_S
            return None
        except NotAllowed:
            failure = f"the worker needs the Read ACL on topic {context.names.dead_letters}"
            context.log.error("dead letters cannot be replayed: %s", failure)
            self.close()
            last_step = LetterStep("", is_last=True, failure=failure)
            return LetterBatch(last_step, StepInput({}, {}, Watermarks(0, 0)))

    def close(self) -> None:
        """Close the reader of the dead-letter topic, if there is one."""
        self._clients.close()
        self._reader = None

    def _current_reader(self) -> LetterReader:
        if self._reader is None or self._command_step != self._state.replaying:
            self.close()
            self._command_step = self._state.replaying
            self._unattached = []
            self._unreadable = 0
            consumer = self._clients.enter_context(closing(self._context.cluster.reader()))
            self._reader = LetterReader(self._context, consumer)
        return self._reader

    def _next_batch(self, reader: LetterReader) -> LetterBatch | None:
        context = self._context
        step_number = self._state.version + 1
        self._unattached = self._unattached or self._fetch(reader)
        letters, decoded = next(in_parts(self._unattached, lambda part: read_letters(part, self._decoder)))
        taken = list(itertools.compress(letters, decoded.readable))
        attachment = ""
        if taken:
            attachment = context.store.attach(step_number, letters_state(taken))
            context.retrier.succeeded("store")
        self._unattached = self._unattached[len(letters) :]
        self.has_more |= bool(self._unattached)
        self._unreadable += len(letters) - len(taken)
        if letters:
            self._fit_batch_size(len(letters), decoded.inputs)

        is_last = reader.has_ended and not self._unattached
        if not taken and not is_last:
            return None
        step = LetterStep(
            log=reader.log,
            offsets=offsets_of(taken),
            kept=sorted(reader.oldest_offsets.items()),
            name=attachment,
            is_last=is_last,
            counts={"taken": len(taken), "left": self._unreadable if is_last else 0},
        )
        if is_last:
            context.log.info("step %d ends the replay of dead letters", step_number)
            self.close()
        return LetterBatch(step, decoded.inputs)

    def _fetch(self, reader: LetterReader) -> list[Letter]:
        """The next of this shard's letters that no replay has taken."""
        state = self._state
        fetched = reader.fetch(self._batch_size)
        self.has_more = bool(fetched.messages)
        was_replayed = state.replayed.has(reader.log, fetched.partitions, fetched.offsets)
        # A letter belongs to the shard that now reads its partition, whichever shard wrote it.
        own = [
            letter
            for letter in reader.letters(fetched.only(~was_replayed))
            if letter.fields["partition"] % state.settings.shards == state.number
        ]
        if not own:
            self._set_batch_size(2 * self._batch_size)
        return reader.untruncated(own)

    def _fit_batch_size(self, letters: int, inputs: StepInput) -> None:
        """One letter can hold many events, so aim at `step.max_features` by what these letters held."""
        bounds = inputs.events[LETTERS_PARTITION].features.bounds
        features = max(int(bounds[-1] - bounds[0]), 1)
        fitting = letters * self._context.settings.step.max_features // features
        self._set_batch_size(max(FEWEST_LETTERS, fitting))

    def _set_batch_size(self, wanted: int) -> None:
        self._batch_size = min(wanted, MOST_LETTERS, self._context.settings.step.max_records)


def with_outcomes(step: LetterStep, before: Statistics, after: Statistics) -> LetterStep:
    """Add to a step's counts what became of its letters, given the statistics around the step.

    No window closes in such a step, so every change in the statistics is due to its letters.
    """
    counts = Counter(after.join) - Counter(before.join) + Counter(step.counts)
    counts["events"] = after.events - before.events
    counts["labels"] = after.labels - before.labels
    counts["examples"] = after.examples - before.examples
    counts["open"] = after.open_events - before.open_events
    return step._replace(counts={name: count for name, count in counts.items() if count})
