"""Records a small history in today's formats: `python -m tests.formats.record tests/formats/v2`.

Run it once for each new format version. An existing folder stands for what users have: never rewrite it.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from occfm_worker.formats.command import Command
from tests.support.simulation import Simulation

EVENTS = 240


def record(folder, monkeypatch):
    """After the checkpoint come a rollback, a freeze, a dead letter and events that still wait for labels."""
    simulation = Simulation(folder / "store", monkeypatch, checkpoint={"interval": "1h"})
    simulation.feed(EVENTS // 2)
    shard = simulation.start()
    simulation.run(shard)
    shard.finish()
    saved = shard.state.version - 1

    shard = simulation.start()
    simulation.cluster.append(simulation.names.features, [{"key": b"bad", "value": b"\xff"}])
    simulation.command(Command("rollback", saved))
    simulation.run(shard)
    simulation.feed(EVENTS // 4, first_id=EVENTS // 2)
    simulation.run(shard)
    simulation.command(Command("freeze"))
    simulation.feed(EVENTS // 4, first_id=3 * EVENTS // 4, labelled=False)
    simulation.run(shard)

    for later in sorted((folder / "store").glob("*/*/checkpoints/*"))[1:]:
        shutil.rmtree(later)

    names = simulation.names
    with (folder / "topics.jsonl").open("w") as lines:
        for topic in (names.features, names.labels, names.commands, names.journal):
            for message in simulation.cluster.read(topic):
                value = message.value().decode("latin-1")
                print(json.dumps([topic, message.partition(), message.offset(), value]), file=lines)
    statistics = shard.state.engine.statistics()
    expected = {name: getattr(statistics, name) for name in ("events", "learned", "open_events", "frozen")}
    expected |= {"version": shard.state.version, "loss": statistics.loss["model"]}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    try:
        with pytest.MonkeyPatch.context() as patch:
            # No later checkout is the build that wrote it.
            patch.setattr("occfm_worker.shard.shard.build_name", lambda: "recorded")
            record(target, patch)
    except BaseException:
        shutil.rmtree(target)
        raise
