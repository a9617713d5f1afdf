"""The newest events of the features topics, whose records tell the names behind a model's hashes."""

from collections.abc import Sequence

from confluent_kafka import KafkaException

from occfm.features.timestamps import LATEST_MS
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.engine.records import Events
from occfm_worker.errors import WorkerError
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.sampler import TopicSampler
from occfm_worker.settings.root import Settings

_MESSAGES = 5000
_MOST_FEATURES = 2_000_000
_CONNECT_TIMEOUT_S = 2.0
"""Short, since the caller can do without the events."""


def recent_events(settings: Settings, topics: Sequence[str]) -> Events:
    """Decodes the last messages of each topic. Raises `WorkerError` if that gives no event."""
    admin = Admin(settings.kafka, _CONNECT_TIMEOUT_S)
    cluster = Cluster(settings.kafka, settings.application)
    parts = []
    try:
        for topic in topics:
            if partitions := admin.partitions(topic):
                parts += _newest_events(TopicSampler(cluster, topic, range(partitions)), topic, settings)
    except KafkaException as error:
        raise WorkerError(error.args[0].str()) from None
    events = Events.concat([Events.empty(), *parts])
    if not len(events):
        raise WorkerError(f"there is no event in {', '.join(topics)}")
    return events


def _newest_events(sampler: TopicSampler, topic: str, settings: Settings) -> list[Events]:
    decoder = new_decoder(settings, "features", topic)
    parts = []
    features = 0
    for messages in sampler.batches(_MESSAGES):
        events: Events = decoder.decode(messages, LATEST_MS).records
        parts.append(events)
        features += len(events.features.keys)
        if features > _MOST_FEATURES:
            break
    return parts
