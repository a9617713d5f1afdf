from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from occfm_worker.errors import UsageError
from occfm_worker.kafka.admin import Admin, BrokerUnavailable
from occfm_worker.kafka.topics import ensure_inputs, ensure_topics
from occfm_worker.settings.kafka import KafkaSettings, TopicSettings, topic_names
from occfm_worker.settings.section import millis
from tests.support.topics import create_topics, unique_name
from tests.support.waiting import free_port


@pytest.fixture
def kafka(bootstrap):
    return KafkaSettings(bootstrap_servers=bootstrap, create_topics=True)


@pytest.fixture
def names():
    return topic_names(TopicSettings(), unique_name())


def test_racing_workers_create_topics_whose_journal_outlives_the_checkpoints(kafka, names):
    span = timedelta(days=20)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: ensure_topics(kafka, names, 3, checkpoint_span=span), range(2))
    sharded = dict.fromkeys(["features", "labels", "predictions", "journal"], 3)
    assert first == second == sharded | {"dead_letters": 1, "models": 1, "commands": 1}
    journal = Admin(kafka).topic_config(names.journal)
    assert int(journal["retention.ms"]) > millis(span)
    assert (journal["cleanup.policy"], journal["retention.bytes"]) == ("delete", "-1")


def test_nothing_is_created_unless_allowed(bootstrap, names):
    kafka = KafkaSettings(bootstrap_servers=bootstrap)
    with pytest.raises(UsageError, match=r"does not exist: set kafka\.create_topics"):
        ensure_topics(kafka, names, 1)
    assert Admin(kafka).partitions(names.features) == 0


def test_a_named_input_is_created_by_its_producer_but_never_by_the_worker(kafka):
    names = topic_names(TopicSettings(features=unique_name()), unique_name())
    with pytest.raises(UsageError, match=r"mend topics\.features"):
        ensure_topics(kafka, names, 1, labels=False)
    assert Admin(kafka).partitions(names.journal) == 0
    assert ensure_inputs(kafka, names, 1, labels=False) == {"features": 1}
    assert "labels" not in ensure_topics(kafka, names, 1, labels=False)


def test_partition_counts_must_suit_the_shards(bootstrap, kafka, names):
    create_topics(bootstrap, {names.features: 3, names.labels: 2})
    assert ensure_topics(kafka, names, 1)["features"] == 3
    with pytest.raises(UsageError, match=r"has 3 partitions and .* has 2"):
        ensure_topics(kafka, names, 2)
    with pytest.raises(UsageError, match="4 shards cannot share the 3"):
        ensure_topics(kafka, names, 4, labels=False)
    with pytest.raises(UsageError, match="run `occfm reshard 3`"):
        ensure_topics(kafka, names, 3, labels=False)


def test_an_outage_names_the_address_and_the_cause():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(BrokerUnavailable, match=f"no broker answered at {address}.*refused"):
        Admin(KafkaSettings(bootstrap_servers=address), timeout_s=1).partitions("any")
