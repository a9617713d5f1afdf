"""A shard's whole state, and the one method that applies a step to it, live and in a replay alike."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Self

import numpy as np

from occfm.solvers.convex.pairs import TooManyPairs
from occfm.solvers.saving import learner_of
from occfm.storage.state import State
from occfm_worker.codecs.mapping import feature_mapping, mapping_change, mapping_digest
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.learners import Mergeable
from occfm_worker.engine.monitors.comparison import Standing
from occfm_worker.engine.records import StepInput, StepOutput
from occfm_worker.errors import WorkerError
from occfm_worker.formats.checkpoint import Checkpoint
from occfm_worker.formats.command import unpacked_keys
from occfm_worker.formats.journal import Action, Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Progress
from occfm_worker.intake.wrong_clocks import as_stamped, retimed
from occfm_worker.settings.engine import MODEL
from occfm_worker.store.local_chunks import LocalChunks

# The names under which the journal stores these two actions.
MAKE_DELTA: Final = "share"
MERGE_DELTA: Final = "absorb"


@dataclass
class DeltaExchange:
    """How far a shard has got in exchanging model deltas with its peers."""

    generation: int = 0
    """A warm start, a rollback or a promotion begins a generation. Only models of the same one merge."""
    made: int = 0
    """How many deltas this shard has made, which is also the sequence number of the next."""
    merged: dict[int, int] = field(default_factory=dict)
    """For each peer, the sequence number of the next delta to merge."""
    unsent: list[tuple[int, State]] = field(default_factory=list)
    """The deltas that the store lacks, with their sequence numbers. They hold back checkpoints."""


class ShardState(Progress):
    """All that a checkpoint saves: the position in the topics, the engine, and the exchange of deltas."""

    def __init__(
        self,
        number: int,
        settings: JournaledSettings,
        chunks: LocalChunks | None = None,
        engine: Engine | None = None,
    ) -> None:
        """Without `chunks`, open events stay in memory, and a checkpoint holds them all."""
        super().__init__(settings)
        self.number = number
        self.chunks = chunks
        self.engine = engine or Engine(settings, number, settings.shards, chunk_store=chunks)
        self.exchange = DeltaExchange()

    def apply(
        self,
        entry: Entry,
        inputs: StepInput,
        attachment: Callable[[str], State],
        on_planned: Callable[[], None] = lambda: None,
    ) -> StepOutput:
        """Compute a step: adopt the entry's settings, do its actions, and run the engine on its records.

        `attachment` loads what an action refers to by name. `on_planned` is as in `Engine.step`.
        """
        settings_before = self.settings
        in_force_before = self.in_force
        self.advance(entry)
        if self.chunks:
            self.chunks.version = entry.step
        if entry.settings is not None:
            mapping = mapping_change(settings_before.input, self.settings.input)
            self.engine.reconfigure(self.settings.under_promotions(settings_before, in_force_before), mapping)
        if entry.signature:
            self.engine.signature.apply(entry.signature)
        for action in entry.actions:
            self._act(action, attachment)
        guard = self.engine.monitors.guard
        guard.repeats_format_2 = entry.written_as <= 2
        freezes_if_it_trips = self.settings.guard.action == "freeze" and not guard.tripped
        try:
            output = self.engine.step(retimed(inputs, entry.spans), on_planned)
        except TooManyPairs as error:
            raise WorkerError(str(error)) from None
        if freezes_if_it_trips and guard.tripped:
            self.engine.frozen = True
        return output._replace(predictions=as_stamped(output.predictions, inputs.events, entry.spans))

    def _act(self, action: Action, attachment: Callable[[str], State]) -> None:
        """An action has no `name` if the store has lost its attachment. The rest of it still happens."""
        engine = self.engine
        exchange = self.exchange
        if action.do == "freeze":
            engine.frozen = True
        elif action.do == "resume":
            engine.frozen = False
            engine.monitors.guard.acknowledge()
        elif action.do == "forget":
            engine.forget(np.array(unpacked_keys(action.keys), np.uint64), action.until_ms)
        elif action.do == "adopt":
            if action.name:
                engine.adopt(learner_of(attachment(action.name)), action.challenger or MODEL)
            if not action.challenger:
                self.exchange = DeltaExchange(action.generation)
        elif action.do == "promote":
            if action.challenger in engine.settings.challengers:
                engine.promote(action.challenger)
            # Deltas that are under way would reach the wrong learner.
            self.exchange = DeltaExchange(action.generation)
        elif action.do == MERGE_DELTA and isinstance(engine.learner, Mergeable):
            if action.name:
                engine.merge(action.peer, attachment(action.name))
            exchange.merged[action.peer] = exchange.merged.get(action.peer, 0) + action.passed_over + 1
        elif action.do == MAKE_DELTA and isinstance(engine.learner, Mergeable):
            exchange.unsent.append((exchange.made, engine.take_delta()))
            exchange.made += 1

    def standings(self) -> dict[str, Standing]:
        """How each challenger compares with the model."""
        return {name: comparison.standing() for name, comparison in self.engine.learners.comparisons.items()}

    def feature_settings(self) -> dict[str, Any]:
        """How records become the model's features. A model file carries this, for the library's `Scorer`."""
        return {"mapping": feature_mapping(self.settings.input), "ignore": list(self.in_force.model.ignore)}

    def model_part(self) -> dict[str, State]:
        """The part of a checkpoint that is a model file."""
        model = self.engine.model_state(self.settings.topics["features"])
        model.values.update(self.feature_settings(), version=self.version)
        return {MODEL: model}

    def engine_parts(self) -> dict[str, State]:
        """The other parts of a checkpoint."""
        return self.engine.state(self_contained=self.chunks is None)

    def checkpoint(self, *, model_only: bool = False) -> Checkpoint:
        """The state as a checkpoint. It holds views of live memory, so copy or write it before a step."""
        values = self.values() | {
            "counts": {"events": self.engine.events, "examples": self.engine.examples},
            "generation": self.exchange.generation,
            "erasures": self.engine.forgotten.orders,
            "shared": self.exchange.made,
            "absorbed": sorted(map(list, self.exchange.merged.items())),
        }
        summary = self.engine.learner.summary()
        chunks = {}
        if self.chunks and not model_only:
            self.chunks.version = self.version
            chunks = self.engine.seal()
        parts = {} if model_only else self.engine_parts()
        return Checkpoint(
            version=self.version,
            journal_offset=self.journal_offset,
            values=values,
            task=self.settings.task,
            mapping_digest=mapping_digest(self.settings.input),
            parts=parts | self.model_part(),
            examples=summary.examples,
            features=summary.features,
            chunks=chunks,
        )

    @classmethod
    def restore(cls, number: int, checkpoint: Checkpoint, chunks: LocalChunks | None = None) -> Self:
        """The state of shard `number` as it was at a checkpoint."""
        progress = Progress.of(checkpoint)
        engine = Engine.restore(progress.in_force, checkpoint.parts, number, progress.settings.shards, chunks)
        state = cls(number, progress.settings, chunks, engine)
        vars(state).update(vars(progress))
        values = checkpoint.values
        state.exchange = DeltaExchange(values["generation"], values["shared"], dict(values["absorbed"]))
        return state


def digest_of(output: StepOutput) -> int:
    """A checksum of a step's scores, by which a replay can tell that it gave the same."""
    return zlib.crc32(output.predictions.score.tobytes())
