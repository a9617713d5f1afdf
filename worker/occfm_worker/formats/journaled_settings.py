"""The settings under which a step is computed, as the journal and the checkpoints keep them."""

import base64
import contextlib
import json
import operator
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from occfm.solvers.learner import Options
from occfm.solvers.refit import can_become
from occfm_worker.errors import UsageError
from occfm_worker.formats.journal import InputRole
from occfm_worker.settings.engine import EngineSettings, SegmentSettings
from occfm_worker.settings.input import InputSettings, TopicInput
from occfm_worker.settings.kafka import OneOrMoreTopics
from occfm_worker.settings.messages import LimitSettings
from occfm_worker.settings.root import Settings
from occfm_worker.settings.topic_list import TopicList

_SCHEMA_SETTINGS = ("schema_file", "key_schema_file")
NEW_APPLICATION = "start a new `application` from an exported model (`model.warm_start`)"


class SettingChange(NamedTuple):
    """A setting that differs, for a message that says so."""

    name: str
    before: object
    now: object


class JournaledSettings(EngineSettings):
    """All the settings that a step's result depends on, and none that holds a secret."""

    shards: int
    topics: dict[InputRole, OneOrMoreTopics]
    input: InputSettings
    limits: LimitSettings
    schemas: str = ""
    """The text of each schema file by its path, compressed."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """The part of a worker's settings that the journal keeps. It reads the schema files."""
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
        """The input topics of each role."""
        return {role: TopicList(names, role) for role, names in self.topics.items()}

    @classmethod
    def stored(cls, values: dict[str, Any], source: str) -> Self:
        """Settings from their stored JSON. `source` says where that is, for the message if it is refused."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"]))
            why = "does not have" if fault["type"] == "extra_forbidden" else f"refuses ({fault['msg']})"
            raise UsageError(
                f"{source} was computed under the setting {name}, which this release {why}: "
                "run the release that wrote it, or a later one"
            ) from None

    @contextlib.contextmanager
    def with_schemas_on_disk(self, present: InputSettings) -> Iterator[Self]:
        """These settings with schema files that last for the block, whatever became of the originals.

        Where the text was not kept and a file is gone, the `present` settings say where it has moved.
        """
        with contextlib.ExitStack() as cleanup:
            copies = {}
            if self.schemas:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="occfm-"))
                copies = _unpack_schemas(self.schemas, Path(folder))
            topics = {
                role: _with_readable_schemas(topic, copies, getattr(present, role))
                for role, topic in self.input
            }
            yield self.model_copy(update={"input": self.input.model_copy(update=topics)})

    def require_successor(self, later: "JournaledSettings") -> None:
        """Refuse a change that would give the saved state another meaning. A later step may reshard."""
        change = _first_change(self, later, ("task", "labels.mode"))
        if change:
            raise UsageError(
                f"{change.name} was {change.before} and is now {change.now}: "
                f"set it back, or {NEW_APPLICATION}"
            )
        for role, names in self.topics.items():
            if later.topics[role][: len(names)] != names:
                raise UsageError(
                    f"topics.{role} was {self.inputs[role]} and is now {later.inputs[role]}. Topics can only "
                    f"be added, at the end of the list: set it back, or {NEW_APPLICATION}"
                )


def _packed_schemas(settings: InputSettings) -> str:
    paths = [path for _, topic in settings for key in _SCHEMA_SETTINGS for path in getattr(topic, key)]
    texts = {}
    for path in paths:
        with contextlib.suppress(OSError):  # The decoder reports it, with the setting's name.
            texts[str(path)] = path.read_bytes().decode("latin-1")  # Which gives back any bytes unchanged.
    return base64.b64encode(zlib.compress(json.dumps(texts).encode())).decode() if texts else ""


def _unpack_schemas(packed: str, folder: Path) -> dict[str, Path]:
    """Write the packed schemas into a folder. Returns each copy, by the path of its original."""
    texts = json.loads(zlib.decompress(base64.b64decode(packed)))
    copies = {}
    for number, (original, text) in enumerate(texts.items()):
        copies[original] = folder / f"{number}.avsc"
        copies[original].write_bytes(text.encode("latin-1"))
    return copies


def _with_readable_schemas(topic: TopicInput, copies: dict[str, Path], present: TopicInput) -> TopicInput:
    files = {}
    for key in _SCHEMA_SETTINGS:
        paths = [copies.get(str(path), path) for path in getattr(topic, key)]
        files[key] = paths if all(path.is_file() for path in paths) else getattr(present, key)
    return topic.model_copy(update=files)


def require_same_shards(before: int, now: int) -> None:
    """Refuse a count of shards that differs from the application's."""
    if before != now:
        raise UsageError(
            f"this application has shards = {before}, and the setting is now {now}. Open events belong to "
            f"their shard, so set it to {before}, or stop all workers and run `occfm reshard {now}`"
        )


def misfit(model: Options, wanted: Options) -> SettingChange | None:
    """The option that keeps a model from going on under the wanted ones, if any does."""
    if can_become(model, wanted):
        return None
    return _first_change(model, wanted, ("task", "solver", "block", "rank"))


def _first_change(before: object, now: object, names: Sequence[str]) -> SettingChange | None:
    for name in names:
        read = operator.attrgetter(name)
        if read(before) != read(now):
            return SettingChange(name, read(before), read(now))
    return None
