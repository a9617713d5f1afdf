"""After the audit: changes of the shard count and replays of dead letters, with their processes killed."""

import itertools
import random
import time
from collections import Counter

import numpy as np

from occfm_worker.engine.join.arrivals import id_hashes
from occfm_worker.engine.records import Records, blobs_of
from occfm_worker.shard.state import ShardState
from tests.chaos.audit import gather
from tests.chaos.forked import ForkedCommand
from tests.support.deployment import now_ms
from tests.support.stream import assert_same
from tests.support.topics import produce

_EVENTS = 600
_NARROW_LIMIT = 40


def reshard_and_replay(campaign, counts=(3, 2)):
    """Every third event is too wide until the change. Its label comes after that, and must find it open.

    Returns how many times `occfm reshard` was killed.
    """
    deployment = campaign.deployment
    fleet = campaign.fleet
    traffic = campaign.traffic
    chance = random.Random(campaign.seed)
    topics = deployment.topics
    kills = 0
    for count in counts:
        deployment.configure({"labels.window": "1h", "limits.max_features": _NARROW_LIMIT})
        sent = {traffic.new_id(): chance.randrange(traffic.partitions) for _ in range(_EVENTS)}
        widths = itertools.cycle([1, 1, _NARROW_LIMIT + 1])
        events = [traffic.event(name, now_ms(), at, range(next(widths))) for name, at in sent.items()]
        produce(deployment.bootstrap, topics.features, events)
        traffic.events += sent
        fleet.replenish()
        fleet.wait_for(traffic.is_consumed, "the events", every=0.5)
        refused = ForkedCommand(deployment.config, "reshard", count)
        assert refused.wait(240) == 2 and "are alive" in refused.output(), refused.output()
        while fleet.workers:
            fleet.workers.pop().kill()

        kills += _reshard_through_kills(deployment, count, chance)
        deployment.configure({"shards": count, "limits.max_features": None})
        fleet.shards = range(count)
        fleet.settle(predicting=False)
        for shard in fleet.shards:
            assert ForkedCommand(deployment.config, "dead-letters", "replay", "--wait=0s").wait(240) == 0
            time.sleep(chance.random() / 2)
            fleet.kill(fleet.freeze_anywhere(shard))
        replay = ForkedCommand(deployment.config, "dead-letters", "replay")
        assert replay.wait(400) == 0, replay.output()
        produce(
            deployment.bootstrap,
            topics.labels,
            [traffic.label(name, now_ms(), at) for name, at in sent.items()],
        )
        fleet.wait_for(traffic.is_consumed, "the labels", every=0.5)
        fleet.settle(predicting=False)
        fleet.stop()
        _audit(gather(deployment), traffic, list(sent))
    return kills


def _reshard_through_kills(deployment, count, chance):
    """Each attempt lives a little longer than the last, so the kills fall all over its work."""
    kills = 0
    while True:
        attempt = ForkedCommand(deployment.config, "reshard", count)
        if (status := attempt.wait((kills + chance.random()) / 2)) is not None:
            assert status == 0 or "are alive" in attempt.output(), attempt.output()
            if status == 0:
                return kills
        attempt.kill()
        attempt.wait()
        kills += 1


def _audit(evidence, traffic, names):
    assert_same("predictions", [each["event_id"] for each in evidence.predictions], traffic.events)
    for shard, journal in enumerate(evidence.journals):
        assert all(a.step < b.step for a, b in itertools.pairwise(journal)), f"versions of shard {shard} fell"
    held = Counter()
    for shard, final in enumerate(evidence.finals):
        waiting = ShardState.restore(shard, final).engine.waiting()
        held.update(zip(waiting.id_hash.tolist(), waiting.is_label.tolist(), strict=True))
    hashes = id_hashes(Records(blobs_of(map(str.encode, names)), np.zeros(len(names), np.int64))).tolist()
    assert {held[each, False] for each in hashes} == {1}, "an event is open in no shard, or in several"
    assert not any(held[each, True] for each in hashes), "a label reached another shard than its event"
