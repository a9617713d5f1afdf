"""The settings under which a step is computed, as the journal and the checkpoints keep them."""

import operator
from collections.abc import Sequence
from typing import Self

from occfm_worker.errors import UsageError
from occfm_worker.formats.journal import InputRole
from occfm_worker.settings.avro import InputSettings, LimitSettings
from occfm_worker.settings.engine import EngineSettings
from occfm_worker.settings.root import Settings

MODEL_SHAPE = ("task", "solver", "rank", "block")
"""The options that a model keeps for life."""

_NEW_APPLICATION = "start a new `application` from an exported model (`model.warm_start`)"


class JournaledSettings(EngineSettings):
    shards: int
    topics: dict[InputRole, str]
    input: InputSettings
    limits: LimitSettings

    @classmethod
    def of(cls, settings: Settings) -> Self:
        names = settings.topic_names
        topics: dict[InputRole, str] = {"features": names.features}
        if settings.labels.mode != "inline":
            topics["labels"] = names.labels
        return cls(
            task=settings.task,
            # A warm start is journaled as the model that it brought in, and its URL may be signed.
            model=settings.model.model_copy(update={"warm_start": None}),
            labels=settings.labels,
            shards=settings.shards,
            topics=topics,
            input=settings.input,
            limits=settings.limits,
        )

    def require_successor(self, later: "JournaledSettings") -> None:
        """Refuse a change that would give the saved state another meaning."""
        require_same_shards(self.shards, later.shards)
        fixed = ("task", "model.solver", "model.rank", "model.block", "labels.mode", "topics")
        if change := first_change(self, later, fixed):
            raise UsageError(
                f"{change[0]} was {change[1]} and is now {change[2]}: set it back, or {_NEW_APPLICATION}"
            )


def require_same_shards(before: int, now: int) -> None:
    if before != now:
        raise UsageError(
            f"this application has run with shards = {before}, and the setting is now {now}. Pending "
            f"events and journals belong to their shard, so set it back, or {_NEW_APPLICATION}"
        )


def first_change(before: object, after: object, names: Sequence[str]) -> tuple[str, object, object] | None:
    for name in names:
        read = operator.attrgetter(name)
        if read(before) != read(after):
            return name, read(before), read(after)
    return None
