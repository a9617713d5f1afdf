"""All settings: one TOML file, then `OCCFM_*` variables, then `--set` flags."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, Field, field_validator, model_validator

from occfm_worker.settings.avro import InputSettings, LimitSettings, OutputSettings, RegistrySettings
from occfm_worker.settings.engine import EngineSettings
from occfm_worker.settings.kafka import InputRole, KafkaSettings, TopicNames, TopicSettings, topic_names
from occfm_worker.settings.monitoring import LogSettings, MetricsSettings
from occfm_worker.settings.section import Duration, Section
from occfm_worker.settings.serving import PublishSettings, ServeSettings
from occfm_worker.settings.sources import gather, validate
from occfm_worker.settings.store import CheckpointSettings
from occfm_worker.settings.topic_list import TopicList


class MergeSettings(Section):
    max_wait: Duration = timedelta(seconds=1)
    """How long events wait for older labels that are still on the broker, before they are scored anyway."""
    max_future: Duration = timedelta(minutes=5)
    """A record stamped further ahead of the worker's clock than this is a dead letter. A day or more says
    that times may outrun the clock, as in a fast replay, so the clock is not used to correct them either."""
    max_open_transaction: Duration = timedelta(minutes=15)
    """How long windows stay open for events that a producer's open transaction holds back."""


class StepSettings(Section):
    interval: Duration = timedelta(milliseconds=50)
    """The least time between two transactions while the shard is keeping up."""
    max_records: int = Field(50_000, ge=1, le=200_000)
    """The most events and labels in one step."""
    max_bytes: int = Field(32_000_000, ge=1)
    """The most bytes of messages in one step, once decompressed. A step always has room for one record."""
    max_features: int = Field(1_000_000, ge=1)
    """The most features in one step, over all its events."""


class BreakerSettings(Section):
    enabled: bool = True
    """Turn it off to let a run of bad records through to the dead-letter topic."""
    window: int = Field(1000, ge=1)
    """How many of a partition's latest records are looked at."""
    max_share: float = Field(0.5, gt=0, lt=1)
    """The shard pauses when more than this share of the window would be dead letters."""


class SharingSettings(Section):
    enabled: bool = True
    """Whether shards merge what they learn. The `adaptive` and `hedged` solvers can."""
    interval: Duration = timedelta(seconds=2)
    """The least time between two shares of one shard."""
    examples: int = Field(1000, ge=1)
    """The fewest newly learned examples that are worth a share."""
    max_bytes_per_second: int = Field(10_000_000, ge=1)
    """Shares come less often than `interval` where a shard would otherwise absorb more than about this."""


class Settings(EngineSettings):
    application: str = Field("occfm", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    """Names this deployment: its consumer groups, transactional ids, own topics and folder in the store."""
    shards: int = Field(1, ge=1, le=1024)
    """How many engines share the input partitions."""
    start: Literal["earliest", "latest"] | AwareDatetime = "earliest"
    """Where a shard with no history begins: `earliest`, `latest`, or a time with its zone."""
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
        if not application.strip("."):
            raise ValueError("it names a folder in the store, so it cannot be only dots")
        return application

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
        inputs, events, labels = self.inputs, self.input.features, self.input.labels
        shared = [
            name for name in inputs["features"].names if "labels" in inputs and name in inputs["labels"].names
        ]
        if shared and events.id == labels.id and not (events.where or labels.where):
            raise ValueError(
                f"topics.features and topics.labels both have {shared[0]}, so every record would be its own "
                "label. Tell events from labels with input.features.where and input.labels.where, or set "
                'labels.mode = "inline" if events carry their label'
            )
        return self

    @property
    def inputs(self) -> dict[InputRole, TopicList]:
        """The topics that are read."""
        inputs = self.topic_names.inputs
        return {"features": inputs["features"]} if self.labels.mode == "inline" else inputs

    @property
    def topic_names(self) -> TopicNames:
        return topic_names(self.topics, self.application)


def load_settings(file: Path | None = None, overrides: Sequence[str] = ()) -> Settings:
    return validate(Settings, gather(Settings, file, overrides))
