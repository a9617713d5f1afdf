"""The signature by which a live shard decodes, and how its changes reach the journal.

Records are decoded ahead of their step, so this signature may have fields that the engine's lacks. Each
journal entry lists the difference, and a replay applies that before it decodes the step's records.
"""

import functools
from typing import Any

from occfm.features.signature import Signature
from occfm.scoring.version import KnownKeys
from occfm.storage.state import State
from occfm_worker.codecs.decoder import Reading
from occfm_worker.codecs.mapping import fitted_to_mapping, mapping_change
from occfm_worker.codecs.turns import Turns
from occfm_worker.formats.journal import Action, InputRole
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.input_topic import Decode
from occfm_worker.settings.root import Settings
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import MERGE_DELTA, ShardState
from occfm_worker.store.kept import KeptModels
from occfm_worker.store.store import read_model

_MOST_EVENTS_BETWEEN_LOOKS = 100_000


class LiveReading:
    """Makes a live shard's decoders, which all read by one signature, and add the fields that they meet."""

    def __init__(self, context: ShardContext, state: ShardState, settings: JournaledSettings) -> None:
        self._context = context
        self._state = state
        self._settings = settings
        self._signature = state.engine.signature.copy()
        change = mapping_change(state.settings.input, settings.input)
        self._signature.drop(
            lambda field: (
                field.group in change.retyped or fitted_to_mapping(field, settings.input.features) is None
            )
        )
        # What the model has learned under a field's former kind must not bring that kind back.
        self._knows = None if change.retyped else self._model_knows
        self.turns = Turns()
        self._journaled_edits = -1
        self._next_look_at = 0
        """The count of events at which to see if a field has become usual, and so may be named."""
        self._letter_decoders = functools.lru_cache(16)(self._new_letter_decoder)

    @property
    def revisions(self) -> int:
        """Rises whenever the records that have been decoded so far must be decoded again."""
        return self._signature.revisions

    def decoder(self, role: InputRole, topic: str) -> Decode:
        """A new decoder of an input topic. It takes the defaults of each new version of the schema."""
        return self._decoder(role, topic, follows_schemas=True)

    def letter_decoder(self, role: InputRole, topic: str) -> Decode:
        """The decoder of a topic's dead letters, which causes no revision."""
        return self._letter_decoders(role, topic, self.revisions)

    def take_in(self, actions: list[Action], attachments: dict[str, State]) -> None:
        """Add the fields of the models that these actions bring. A lower shard's kinds win."""
        for action in actions:
            if action.do in ("adopt", MERGE_DELTA) and action.name:
                theirs = Signature.restore(attachments[action.name].values.get("signature"))
                yields = action.do == MERGE_DELTA and action.peer < self._state.number
                fit = functools.partial(fitted_to_mapping, settings=self._settings.input.features)
                self._signature.merge(theirs, yields=yields, fit=fit)

    def changes(self) -> dict[str, Any]:
        """What the next step must change in the engine's signature. The caller must commit that step."""
        events = self._state.engine.events
        if self._signature.edits == self._journaled_edits and events < self._next_look_at:
            return {}
        self._next_look_at = events + min(events, _MOST_EVENTS_BETWEEN_LOOKS) + 1
        self._journaled_edits = self._signature.edits
        return self._state.engine.signature.changes_to(self._signature)

    def _model_knows(self, key: int) -> bool:
        self.turns.await_step()
        return self._state.engine.learner.has_feature(key)

    def _new_letter_decoder(self, role: InputRole, topic: str, _revisions: int) -> Decode:
        return self._decoder(role, topic, follows_schemas=False)

    def _decoder(self, role: InputRole, topic: str, *, follows_schemas: bool) -> Decode:
        reading = Reading(self._signature, self._knows, follows_schemas, self.turns)
        return self._context.decoder(self._settings, role, topic, reading, live=True)


def stored_reading(settings: Settings, *, follows_schemas: bool) -> Reading:
    """How a worker with these settings would go on reading: as the newest stored model, or the warm start."""
    store = KeptModels(settings.checkpoint, settings.application, 0)
    model = None
    if store.checkpoints.manifests():
        _, model = store.model_at(None)
    elif settings.model.warm_start:
        model = read_model(settings.model.warm_start, settings.checkpoint)
    if model is None:
        return Reading(Signature(), follows_schemas=follows_schemas)
    stored = Signature.restore(model.values.get("signature"))
    signature = Signature()
    signature.merge(stored, fit=functools.partial(fitted_to_mapping, settings=settings.input.features))
    signature.defaults = stored.defaults
    return Reading(signature, KnownKeys(model).has, follows_schemas)
