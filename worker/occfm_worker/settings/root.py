"""All settings: one TOML file, then `OCCFM_*` variables, then `--set` flags."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, Field, field_validator, model_validator

from occfm_worker.settings.engine import EngineSettings
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.kafka import InputRole, KafkaSettings, TopicNames, TopicSettings, topic_names
from occfm_worker.settings.messages import LimitSettings, OutputSettings
from occfm_worker.settings.monitoring import LogSettings, MetricsSettings
from occfm_worker.settings.registry import RegistrySettings
from occfm_worker.settings.section import Duration, Section
from occfm_worker.settings.serving import (
    APPLICATION_PATTERN,
    PublishSettings,
    ServeSettings,
    checked_application,
)
from occfm_worker.settings.sources import gather, validate
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.settings.topic_list import TopicList


class MergeSettings(Section):
    """`[merge]`: how the input partitions are merged into one stream, in order of event time."""

    max_wait: Duration = timedelta(seconds=1)
    """Records are processed in order of event time. This is how long events wait for older labels that are
    still on the broker, before they are scored anyway."""
    max_future: Duration = timedelta(minutes=5)
    """A record whose time is further ahead of the worker's clock than this becomes a dead letter. Set a day
    or more if times may outrun the clock, as in a fast replay: the clock is then not used to correct wrong
    times either."""
    max_open_transaction: Duration = timedelta(minutes=15)
    """A producer's open transaction hides the events behind it. Label windows stay open for those events for
    up to this long."""


class StepSettings(Section):
    """`[step]`: how often a shard commits, and how much a step may take."""

    interval: Duration = timedelta(milliseconds=50)
    """The least time between two transactions while the shard is keeping up."""
    max_records: int = Field(50_000, ge=1, le=200_000)
    """The most events and labels in one step."""
    max_bytes: int = Field(32_000_000, ge=1)
    """The most bytes of messages in one step, once decompressed. A step always has room for one record."""
    max_features: int = Field(1_000_000, ge=1)
    """The most features in one step, over all its events."""


class BreakerSettings(Section):
    """`[breaker]`: the circuit breaker, which pauses a shard rather than reject most of a topic."""

    enabled: bool = True
    """Whether a shard pauses when too many of a partition's records are bad, as after a change of schema. If
    not, they all go to the dead-letter topic."""
    window: int = Field(1000, ge=1)
    """How many of a partition's latest records are looked at."""
    max_share: float = Field(0.5, gt=0, lt=1)
    """The shard pauses when more than this fraction of those records would be dead letters."""


class SharingSettings(Section):
    """`[sharing]`: how shards exchange model deltas, so that each learns from all the data."""

    enabled: bool = True
    """Whether shards [merge what they learn](../guides/scale-out.md#merging), by sending each other model
    deltas. Only the `adaptive` and `hedged` solvers can."""
    interval: Duration = timedelta(seconds=2)
    """The least time between two model deltas from one shard."""
    examples: int = Field(1000, ge=1)
    """A shard sends a model delta only once it has learned this many examples since its last."""
    max_bytes_per_second: int = Field(10_000_000, ge=1)
    """About how many bytes of model deltas a shard may have to merge each second. To keep to this, large
    deltas are sent less often than `interval`."""


class Settings(EngineSettings):
    """The whole settings file, with a field for each of its tables."""

    application: str = Field("occfm", pattern=APPLICATION_PATTERN)
    """The name of this deployment. Its consumer groups, transactional ids, default topic names and folder in
    the store are all named after it."""
    shards: int = Field(1, ge=1, le=1024)
    """How many shards the input partitions are divided among. Each has its own copy of the model."""
    start: Literal["earliest", "latest"] | AwareDatetime = "earliest"
    """Where a new application begins in its input topics, and in any that are added later: `earliest`,
    `latest`, or a time with its zone."""
    kafka: KafkaSettings = KafkaSettings()
    topics: TopicSettings = TopicSettings()
    input: InputSettings = InputSettings()
    output: OutputSettings = OutputSettings()
    registry: RegistrySettings = RegistrySettings()
    limits: LimitSettings = LimitSettings()
    merge: MergeSettings = MergeSettings()
    step: StepSettings = StepSettings()
    breaker: BreakerSettings = BreakerSettings()
    sharing: SharingSettings = SharingSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    publish: PublishSettings = PublishSettings()
    serve: ServeSettings = ServeSettings()
    metrics: MetricsSettings = MetricsSettings()
    log: LogSettings = LogSettings()

    @field_validator("application")
    @classmethod
    def _names_a_folder(cls, application: str) -> str:
        return checked_application(application)

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        if self.task == "regression" and self.labels.mode == "implicit":
            raise ValueError('labels.mode = "implicit" needs task = "classification"')
        if self.task == "regression" and self.labels.negative_rate < 1:
            raise ValueError('labels.negative_rate needs task = "classification"')
        return self

    @model_validator(mode="after")
    def _publishes_a_shard_that_exists(self) -> Self:
        if self.publish.shard >= self.shards:
            raise ValueError(f"publish.shard must be below shards = {self.shards}, since they count from 0")
        return self

    @model_validator(mode="after")
    def _has_distinct_topics(self) -> Self:
        inputs = self.inputs
        label_topics = inputs["labels"].names if "labels" in inputs else ()
        shared = [name for name in inputs["features"].names if name in label_topics]
        events, labels = self.input.features, self.input.labels
        if shared and events.id == labels.id and not (events.where or labels.where):
            raise ValueError(
                f"topics.features and topics.labels both have {shared[0]}, so every record would be its own "
                "label. Tell events from labels with input.features.where and input.labels.where, or set "
                'labels.mode = "inline" if events carry their label'
            )
        return self

    @model_validator(mode="after")
    def _serves_each_name_once(self) -> Self:
        if taken := sorted(self.serve.values.keys() & set(self.served_applications)):
            raise ValueError(f"serve.values.{taken[0]} has the name of an application: give it another")
        return self

    @property
    def served_applications(self) -> tuple[str, ...]:
        """What `occfm serve` follows. If `[serve]` names any, `application` counts only if it is set."""
        named = [*self.serve.applications]
        named += [name for formula in self.serve.formulas.values() for name in formula.applications]
        own = [self.application] if "application" in self.model_fields_set or not named else []
        return tuple(dict.fromkeys([*own, *named]))

    @property
    def inputs(self) -> dict[InputRole, TopicList]:
        """The topics that are read, by role. In `inline` mode there are no labels."""
        inputs = self.topic_names.inputs
        return {"features": inputs["features"]} if self.labels.mode == "inline" else inputs

    @property
    def topic_names(self) -> TopicNames:
        """The name of every topic, with the defaults filled in."""
        return topic_names(self.topics, self.application)


def load_settings(file: Path | None = None, overrides: Sequence[str] = ()) -> Settings:
    """Read the file, the variables and the `KEY=VALUE` overrides. Raises `UsageError` if any is wrong."""
    return validate(Settings, gather(Settings, file, overrides))
