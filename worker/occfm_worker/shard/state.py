"""A shard's whole state, and the one function that moves it on a step, live and in replay alike."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

from occfm.solvers.convex.pairs import TooManyPairs
from occfm.solvers.saving import learner_of
from occfm.storage.model_file import CorruptFile
from occfm.storage.state import State
from occfm_worker.avro.mapping import feature_mapping, mapping_digest
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import StepInput, StepOutput
from occfm_worker.errors import WorkerError
from occfm_worker.formats.checkpoint import Checkpoint
from occfm_worker.formats.journal import Action, Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Progress
from occfm_worker.intake.wrong_clocks import as_stamped, retimed

log = logging.getLogger(__name__)


@runtime_checkable
class Sharer(Protocol):
    """A learner that can merge with those of other shards."""

    def join_shards(self, shard: int, shards: int) -> None: ...
    def share(self) -> State:
        """It holds no view of live memory."""

    def absorb(self, peer: int, share: State) -> None: ...


@dataclass
class Exchange:
    """How far the merging of one generation of models has got."""

    generation: int = 0
    shared: int = 0
    absorbed: dict[int, int] = field(default_factory=dict)
    """By peer, the count of its shares."""
    unsent: list[tuple[int, State]] = field(default_factory=list)
    """Shares that the store lacks, with their sequence numbers. No checkpoint is made while there are any."""


class ShardState(Progress):
    def __init__(self, number: int, settings: JournaledSettings, engine: Engine | None = None) -> None:
        super().__init__(settings)
        self.number = number
        self.engine = engine or Engine(settings)
        self.exchange = Exchange()
        if engine is None:
            self._join_shards()

    def apply(self, entry: Entry, given: StepInput, taken_in: Callable[[str], State]) -> StepOutput:
        self.advance(entry)
        if entry.settings is not None:
            self.engine.reconfigure(self.settings)
        for action in entry.actions:
            self._act(action, taken_in)
        try:
            output = self.engine.step(retimed(given, entry.spans))
        except TooManyPairs as error:
            raise WorkerError(str(error)) from None
        return output._replace(predictions=as_stamped(output.predictions, given.events, entry.spans))

    def _act(self, action: Action, taken_in: Callable[[str], State]) -> None:
        learner, exchange = self.engine.learner, self.exchange
        if action.do in ("freeze", "resume"):
            self.engine.frozen = action.do == "freeze"
        elif action.do == "adopt":
            if action.name:
                self.engine.adopt(learner_of(taken_in(action.name)))
            self.exchange = Exchange(action.generation)
            self._join_shards()
        elif action.do == "absorb" and isinstance(learner, Sharer):
            if action.name:
                try:
                    learner.absorb(action.peer, taken_in(action.name))
                except CorruptFile as error:  # It is checked before it is used, so a replay refuses it alike.
                    log.error("doing without a share of shard %d: %s", action.peer, error)
            exchange.absorbed[action.peer] = exchange.absorbed.get(action.peer, 0) + 1
        elif action.do == "share" and isinstance(learner, Sharer):
            exchange.unsent.append((exchange.shared, learner.share()))
            exchange.shared += 1

    def _join_shards(self) -> None:
        if self.settings.shards > 1 and isinstance(self.engine.learner, Sharer):
            self.engine.learner.join_shards(self.number, self.settings.shards)

    def reading(self) -> dict[str, Any]:
        """How records become the model's features. A model file carries it, for the library's `Scorer`."""
        return {"mapping": feature_mapping(self.settings.input)}

    def checkpoint(self) -> Checkpoint:
        """It holds views of live memory."""
        values = self.values() | {
            "generation": self.exchange.generation,
            "shared": self.exchange.shared,
            "absorbed": sorted(map(list, self.exchange.absorbed.items())),
        }
        summary, parts = self.engine.learner.summary(), self.engine.state()
        parts["model"].values.update(self.reading(), version=self.version)
        return Checkpoint(
            self.version,
            self.journal_offset,
            values,
            self.settings.task,
            mapping_digest(self.settings.input),
            parts,
            examples=summary.examples,
            features=summary.features,
        )

    @classmethod
    def restore(cls, number: int, checkpoint: Checkpoint) -> Self:
        progress, values = Progress.of(checkpoint), checkpoint.values
        state = cls(number, progress.settings, Engine.restore(progress.settings, checkpoint.parts))
        vars(state).update(vars(progress))
        state.exchange = Exchange(values["generation"], values["shared"], dict(values["absorbed"]))
        return state


def digest_of(output: StepOutput) -> int:
    return zlib.crc32(output.predictions.score.tobytes())
