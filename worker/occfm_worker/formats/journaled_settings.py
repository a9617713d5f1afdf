"""The settings under which a step is computed, as the journal and the checkpoints keep them."""

import base64
import contextlib
import json
import operator
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from occfm.solvers.learner import Options
from occfm.solvers.refit import can_become
from occfm_worker.errors import UsageError
from occfm_worker.formats.journal import InputRole
from occfm_worker.settings.avro import InputSettings, LimitSettings, TopicInput
from occfm_worker.settings.engine import EngineSettings, SegmentSettings
from occfm_worker.settings.kafka import OneOrMoreTopics
from occfm_worker.settings.root import Settings
from occfm_worker.settings.topic_list import TopicList

_FILES = ("schema_file", "key_schema_file")
NEW_APPLICATION = "start a new `application` from an exported model (`model.warm_start`)"


class JournaledSettings(EngineSettings):
    shards: int
    topics: dict[InputRole, OneOrMoreTopics]
    input: InputSettings
    limits: LimitSettings
    schemas: str = ""
    """The text of each schema file by its path, compressed. Format 1 has only the paths."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            task=settings.task,
            # A warm start is journaled as the model that it brought in, and its URL may be signed.
            model=settings.model.model_copy(update={"warm_start": None}),
            labels=settings.labels,
            challengers={
                name: each.model_copy(update={"warm_start": None})
                for name, each in settings.challengers.items()
            },
            guard=settings.guard,
            metrics=SegmentSettings(
                **{key: getattr(settings.metrics, key) for key in SegmentSettings.model_fields}
            ),
            explain=settings.explain,
            shards=settings.shards,
            topics={role: topics.names for role, topics in settings.inputs.items()},
            input=settings.input,
            limits=settings.limits,
            schemas=_packed_schemas(settings.input),
        )

    @property
    def inputs(self) -> dict[InputRole, TopicList]:
        return {role: TopicList(names, role) for role, names in self.topics.items()}

    @classmethod
    def stored(cls, values: dict[str, Any], place: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"]))
            why = "does not have" if fault["type"] == "extra_forbidden" else f"refuses ({fault['msg']})"
            raise UsageError(
                f"{place} was computed under the setting {name}, which this release {why}: "
                "run the release that wrote it, or a later one"
            ) from None

    @contextlib.contextmanager
    def with_schemas_on_disk(self, present: InputSettings) -> Iterator[Self]:
        """These settings with schema files that last for the block, whatever became of the originals.

        Where the text was not kept and a file is gone, the `present` settings say where it has moved.
        """
        texts = json.loads(zlib.decompress(base64.b64decode(self.schemas))) if self.schemas else {}
        with tempfile.TemporaryDirectory(prefix="occfm-") if texts else contextlib.nullcontext("") as scratch:
            copies = {path: Path(scratch, f"{number}.avsc") for number, path in enumerate(texts)}
            for path, copy in copies.items():
                copy.write_bytes(texts[path].encode("latin-1"))

            def readable(then: TopicInput, now: TopicInput) -> TopicInput:
                files = {key: [copies.get(str(path), path) for path in getattr(then, key)] for key in _FILES}
                moved = {key: getattr(now, key) for key in _FILES if not all(map(Path.is_file, files[key]))}
                return then.model_copy(update=files | moved)

            topics = {role: readable(then, getattr(present, role)) for role, then in self.input}
            yield self.model_copy(update={"input": self.input.model_copy(update=topics)})

    def require_successor(self, later: "JournaledSettings") -> None:
        """Refuse a change that would give the saved state another meaning. A later step may reshard."""
        if change := first_change(self, later, ("task", "labels.mode")):
            raise UsageError(
                f"{change[0]} was {change[1]} and is now {change[2]}: set it back, or {NEW_APPLICATION}"
            )
        for role, names in self.topics.items():
            if later.topics[role][: len(names)] != names:
                raise UsageError(
                    f"topics.{role} was {self.inputs[role]} and is now {later.inputs[role]}. Topics can only "
                    f"be added, at the end of the list: set it back, or {NEW_APPLICATION}"
                )


def _packed_schemas(settings: InputSettings) -> str:
    texts = {}
    for path in (path for _, topic in settings for key in _FILES for path in getattr(topic, key)):
        with contextlib.suppress(OSError):  # The decoder reports it, with the setting's name.
            texts[str(path)] = path.read_bytes().decode("latin-1")
    return base64.b64encode(zlib.compress(json.dumps(texts).encode())).decode() if texts else ""


def require_same_shards(before: int, now: int) -> None:
    if before != now:
        raise UsageError(
            f"this application has shards = {before}, and the setting is now {now}. Open events belong to "
            f"their shard, so set it to {before}, or stop all workers and run `occfm reshard {now}`"
        )


def first_change(before: object, after: object, names: Sequence[str]) -> tuple[str, object, object] | None:
    for name in names:
        read = operator.attrgetter(name)
        if read(before) != read(after):
            return name, read(before), read(after)
    return None


def misfit(model: Options, wanted: Options) -> tuple[str, object, object] | None:
    """The option that keeps a model from going on under other ones."""
    return (
        None
        if can_become(model, wanted)
        else first_change(model, wanted, ("task", "solver", "block", "rank"))
    )
