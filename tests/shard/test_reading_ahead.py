"""A shard with a backlog reads the next step on another thread, which must change nothing but the time."""

import threading

import pytest

from occfm_worker.engine.engine import Engine
from occfm_worker.intake.intake import Intake
from occfm_worker.kafka.reader import Gap
from tests.support import messages
from tests.support.fake_kafka import FakeConsumer
from tests.support.streams import EPOCH_MS


def is_reading_ahead():
    return threading.current_thread().name.startswith("reading")


def test_known_fields_are_decoded_during_a_step_and_new_ones_only_after_it(simulate, monkeypatch):
    simulation = simulate(partitions=1, explain={"names": 50})
    simulation.feed(300)
    novel = [
        messages.event(number, EPOCH_MS + number, numeric={f"amount_{chr(65 + number // 25)}": 1.5})
        for number in range(300, 600)
    ]
    simulation.cluster.append(simulation.names.features, novel)
    shard = simulation.start()
    signature = shard._reading._signature
    has_filled = threading.Event()
    overlaps = []
    step, fill = Engine.step, Intake.fill

    def watched_fill(intake, now):
        fill(intake, now)
        if is_reading_ahead():
            has_filled.set()

    def slow_step(engine, inputs, on_planned):
        def slow_learners():
            on_planned()
            is_before_the_new_fields = engine.events < 150
            overlaps.append(has_filled.wait(1.0 if is_before_the_new_fields else 0.03))
            assert len(signature) == len(engine.signature)
            has_filled.clear()

        return step(engine, inputs, slow_learners)

    with monkeypatch.context() as patch:
        patch.setattr(Intake, "fill", watched_fill)
        patch.setattr(Engine, "step", slow_step)
        simulation.run(shard, polls=60)
    assert sum(overlaps) >= 3 and len(signature) >= 12
    assert simulation.predicted_ids() == list(range(600))
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_gap_that_is_met_ahead_is_raised_once_the_step_is_committed(simulate, monkeypatch):
    simulation = simulate(partitions=1)
    simulation.feed(1000)
    shard = simulation.start()
    consume = FakeConsumer.consume

    def consume_after_retention(consumer, most, timeout):
        if is_reading_ahead():
            simulation.cluster.delete_before(simulation.names.features, 0, 900)
            monkeypatch.setattr(simulation.cluster.random, "random", lambda: 0.0)  # Every partition answers.
        return consume(consumer, most, timeout)

    monkeypatch.setattr(FakeConsumer, "consume", consume_after_retention)
    with pytest.raises(Gap, match="retention"):
        simulation.run(shard)
    assert len(simulation.predicted_ids()) == shard.state.engine.events > 0
