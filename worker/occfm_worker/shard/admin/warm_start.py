"""Loads the models that learners begin from, and judges how well they suit the events to come."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from occfm.features.signature import Signature
from occfm.solvers.learner import Learner, Options
from occfm.solvers.refit import known_keys
from occfm.solvers.saving import learner_of
from occfm.storage.model_file import ModelFileError
from occfm.storage.state import State
from occfm_worker.engine.records import Events
from occfm_worker.errors import UsageError
from occfm_worker.formats.journaled_settings import misfit
from occfm_worker.settings.engine import MODEL
from occfm_worker.settings.root import Settings
from occfm_worker.shard.migrations import predates_origins
from occfm_worker.store.store import read_model

_MIN_KNOWN_FRACTION = 0.5
"""A model that knows less of the events' features than this is likely the wrong one."""


class WarmStart:
    """A saved model for the learner called `name` to begin from: `model`, or else its `warm_start` file.

    Constructing it raises `UsageError` unless the model can go on under that learner's settings. Messages
    call it by `title`, or else by the name of the setting.
    """

    def __init__(self, settings: Settings, name: str, model: State | None = None, title: str = "") -> None:
        learner_settings = settings.challengers.get(name, settings.model)
        table = "model" if name == MODEL else f"challengers.{name}"
        self.setting = title or f"{table}.warm_start"
        self.model = model or read_model(learner_settings.warm_start or "", settings.checkpoint)
        self.learner = require_learner(
            self.model.copy(), learner_settings.options(settings.task), self.setting
        )
        self.signature = Signature.restore(self.model.values.get("signature"))
        mapping = self.model.values.get("mapping") or {}
        self.position: str | None = self.model.values.get("position") or mapping.get("position")
        """The path of the place in which an item was shown, if the model has learned one."""
        self._keys = known_keys(self.learner).copy()
        self._topics = settings.inputs["features"].names

    def findings(self, events: Events, *, may_repeat: bool = True) -> Iterator[tuple[bool, str]]:
        """Judge the model by the first events that it will get, and yield pairs of (is_warning, text).

        With `may_repeat`, it also looks whether the model has already learned from those events.
        """
        keys = events.features.trimmed().keys
        known_fraction = float(np.isin(keys, self._keys).mean()) if len(keys) else 0.0
        text = f"{self.setting} knows {known_fraction:.0%} of {len(keys):,} sampled features"
        if known_fraction < _MIN_KNOWN_FRACTION:
            yield True, f"{text}. Was it learned under another mapping, or from other data?"
        else:
            yield False, text
        if may_repeat and (warning := self._repetition_warning(events)):
            yield True, warning

    def _repetition_warning(self, events: Events) -> str | None:
        if predates_origins(self.model):
            return (
                f"{self.setting} does not say which events it has had. If these, set `start` to a later time"
            )
        origin = self.model.part("origin").values
        if not set(origin.get("topics", ())) & set(self._topics):
            return None
        repeated = int(np.count_nonzero(events.time_ms < origin["until_ms"]))
        if not repeated:
            return None
        until = datetime.fromtimestamp((origin["until_ms"] + 1) / 1000, UTC).isoformat(
            timespec="milliseconds"
        )
        return (
            f"{self.setting} has had this topic's events up to {until}, and {repeated:,} of the first "
            f"{len(events):,} are older. They would be scored and learned a second time: "
            f'set start = "{until}"'
        )


def warm_starts(settings: Settings) -> list[str]:
    """The names of the learners whose settings have a `warm_start`."""
    learners = {MODEL: settings.model, **settings.challengers}
    return [name for name, learner in learners.items() if learner.warm_start]


def require_learner(state: State, options: Options, title: str) -> Learner:
    """Restore the learner in a state, or raise `UsageError` if it cannot go on under these options."""
    try:
        learner = learner_of(state)
    except ModelFileError as error:
        raise UsageError(f"cannot use {title}: {error}") from None
    if conflict := misfit(learner.options, options):
        option, saved, wanted = conflict
        raise UsageError(f"{title} has {option} = {saved}, but the settings say {wanted}")
    return learner
