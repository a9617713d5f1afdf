from types import SimpleNamespace

from occfm_worker.checks.matching import check_join_capacity
from occfm_worker.settings.root import Settings
from occfm_worker.settings.topic_list import TOPIC_STRIDE


def test_the_same_partition_of_two_topics_counts_for_one_shard():
    events = SimpleNamespace(counts_since=lambda _: {0: 700, 1: 10, TOPIC_STRIDE: 500})
    (finding,) = check_join_capacity(events, 1.0, 600_000, Settings(shards=3))
    assert "1,200 events" in finding.text
