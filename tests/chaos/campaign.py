"""Streams real data through a seeded sequence of faults, then audits the result."""

import random
import time

from tests.chaos.audit import audit
from tests.chaos.faults import Faults
from tests.chaos.fleet import Fleet
from tests.chaos.volume import Volume
from tests.support.broker import Broker
from tests.support.deployment import Deployment
from tests.support.stream import Stream

EVENTS_PER_SECOND = 200

# A short session and frequent checkpoints fit more faults into a minute.
BROKER = {"group.min.session.timeout.ms": 1000}
SETTINGS = {
    "kafka.client": {"session.timeout.ms": 2000, "heartbeat.interval.ms": 300},
    "checkpoint.interval": "1500ms",
    "checkpoint.keep": 3,
    "labels.window": "3m",
}


def run_campaign(folder, examples, kinds, seed, report=print):
    """Inflicts each of `kinds` in turn. Returns figures, or raises if a guarantee was broken."""
    began = time.monotonic()
    with (
        Broker(folder / "broker", properties=BROKER) as broker,
        Volume(folder / "store") as volume,
        Deployment(broker.bootstrap, folder, SETTINGS | {"checkpoint.store": str(volume.path)}) as deployment,
    ):
        fleet = Fleet(deployment.create_topics(input_partitions=3))
        faults = Faults(fleet, broker, volume, random.Random(seed))
        with Stream(deployment, examples, EVENTS_PER_SECOND, seed) as stream:
            for number, kind in enumerate(kinds, 1):
                worker = fleet.settle()
                report(f"{time.monotonic() - began:6.0f} s  fault {number} of {len(kinds)}: {kind}")
                getattr(faults, kind)(worker)
            fleet.settle()
        fleet.wait_for(stream.is_consumed, "the end of the stream", every=0.5)
        fleet.stop()
        steps = audit(deployment, stream)
    recoveries = fleet.recoveries()
    return {
        "faults": len(kinds),
        "workers killed": fleet.kills,
        "recoveries completed": len(recoveries) - 1,
        "steps committed": steps,
        "steps repeated in those recoveries": sum(recoveries),
        "events": len(stream.events) + len(stream.broken_events),
        "predictions": len(stream.events),
        "dead letters (events and labels)": len(stream.broken_events) + len(stream.broken_labels),
        "labels learned": len(stream.labels),
        "seconds": round(time.monotonic() - began),
    }
