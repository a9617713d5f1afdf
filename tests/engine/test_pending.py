"""The join's queue: its entries, its payloads, and the chunks that hold both."""

from dataclasses import replace

import numpy as np
import pytest

from occfm.features.keys import category_key, index_key, numeric_key
from occfm.features.rows import rows_of
from occfm.kernels.jit import kernel
from occfm.solvers.saving import learner_of
from occfm.storage.model_file import CorruptFile
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.fields import MappingChange
from occfm_worker.engine.join.chunks import STORED_ENTRY, MemoryChunkStore
from occfm_worker.engine.join.open_events import entries
from occfm_worker.engine.join.open_events.buffers import ArrayQueue
from occfm_worker.engine.join.open_events.payloads import LayoutVersion, Payloads, bounds_in, pack
from occfm_worker.engine.join.open_events.table import ABSENT, dequeue, find
from occfm_worker.engine.records import FOREVER, StepInput, Watermarks
from occfm_worker.settings.engine import EngineSettings
from tests.engine.test_engine import in_merge_order, messy_stream, step_input
from tests.support.chunks import shrink_chunks
from tests.support.streams import events_of, fingerprint, labels_of


def restored(engine, chunk_store):
    engine.seal()
    parts = {name: part.copy() for name, part in engine.state(self_contained=False).items()}
    return Engine.restore(engine.settings, parts, chunk_store=chunk_store)


def steer(engine, step):
    """Each change makes the payloads that wait mean something else."""
    settings, fields = engine.settings, frozenset((f"f{n}", True) for n in range(3))
    if step == 20:
        challengers = {"challengers": {"copy": {"rank": 4}, "safe": {"solver": "hedged"}}}
        engine.reconfigure(EngineSettings(**settings.model_dump() | challengers))
    elif step == 22:
        engine.promote("copy")
    elif step == 24:
        engine.reconfigure(settings, MappingChange(fields, fields - {("f1", True)}))
    elif step == 26:
        engine.adopt(learner_of(engine.state()["model"].copy()))
    elif step == 27:
        engine.reconfigure(settings.model_copy(update={"challengers": {}}))


@pytest.mark.parametrize(
    ("mode", "learn"),
    [("explicit", "at_close"), ("inline", "at_close"), ("implicit", "at_close"), ("implicit", "early")],
)
def test_results_do_not_depend_on_where_chunks_begin(monkeypatch, mode, learn):
    settings = EngineSettings(labels={"mode": mode, "window": "300ms", "idle": "150ms", "learn": learn})
    events, labels = messy_stream(seed=3, count=2500)
    records = in_merge_order(events, [] if mode == "inline" else labels)
    steps = [step_input(records[at : at + 100]) for at in range(0, len(records), 100)]
    whole, expected = Engine(settings), []
    for number, step in enumerate(steps):
        steer(whole, number)
        expected.append((whole.step(step), fingerprint(whole.state())))

    shrink_chunks(monkeypatch)
    chunk_store, random, most_chunks = MemoryChunkStore(), np.random.default_rng(0), 0
    engine = Engine(settings, chunk_store=chunk_store)
    for number, (step, (output, state)) in enumerate(zip(steps, expected, strict=True)):
        steer(engine, number)
        found = engine.step(step)
        np.testing.assert_equal((found.scores, found.examples), (output.scores, output.examples))
        if random.random() < 0.4:
            most_chunks = max(most_chunks, len(engine.seal()))
            engine = restored(engine, chunk_store)
        assert fingerprint(engine.state()) == state
    assert most_chunks > 1
    assert engine.seal().keys() == chunk_store._chunks.keys()


def test_a_mapping_change_reaches_the_events_that_wait_and_no_later_ones(monkeypatch):
    shrink_chunks(monkeypatch)
    engine, names = Engine(EngineSettings(model={"solver": "linear"}), capture=True), range(1000, 1200)
    engine.step(StepInput({0: events_of(*((n, n) for n in names[:100]))}, {}))
    fields = frozenset((f"f{n}", True) for n in range(3))
    engine.reconfigure(engine.settings, MappingChange(fields, fields - {("f1", True)}))
    engine.step(StepInput({0: events_of(*((n, n) for n in names[100:]))}, {}))
    rows = engine.step(StepInput({}, {0: labels_of(*((n, 2000, 1) for n in names))})).examples.captured
    assert np.add.reduceat(rows.values != 0, rows.bounds[:-1]).tolist() == [1] * 100 + [2] * 100


def test_a_chunk_has_no_payload_of_an_event_that_has_been_learned(monkeypatch):
    shrink_chunks(monkeypatch, chunk_bytes=10**6)
    monkeypatch.setattr("occfm_worker.engine.join.open_events.pending.SMALLEST_CHUNK_BYTES", 0)
    engine = Engine(EngineSettings())
    engine.step(StepInput({0: events_of(*((n, n) for n in range(1000)))}, {}))
    engine.step(StepInput({}, {0: labels_of(*((n, 1000, 1) for n in range(990)))}))
    assert 1000 * 19 < sum(engine.seal().values()) < 1000 * 19 + 10 * 250


def test_a_step_closes_no_more_windows_than_it_may_and_later_ones_catch_up():
    settings = EngineSettings(model={"solver": "linear"}, labels={"mode": "implicit", "window": "1s"})
    engines, end = [Engine(settings), Engine(settings)], Watermarks(quiet_until_ms=FOREVER)
    for engine in engines:
        engine.step(StepInput({0: events_of(*((n, n) for n in range(900)))}, {0: labels_of((7, 950, 1))}))
    expected = engines[0].step(StepInput({}, {}, end)).examples
    parts = [engines[1].step(StepInput({}, {}, end._replace(max_updates=210))).examples for _ in range(5)]
    assert [len(part.number) for part in parts] == [200, 200, 200, 200, 100]
    assert np.array_equal(np.concatenate([part.label for part in parts]), expected.label)
    assert fingerprint(engines[0].state()) == fingerprint(engines[1].state())


@pytest.mark.parametrize("first_serial", [0, 2**31 - 20_000, 2**32 - 20_000])
def test_entries_are_found_as_in_a_dictionary_while_the_queue_grows_and_shrinks(first_serial):
    """The ids come from few, so that a later entry often takes one over."""
    random, queue, latest = np.random.default_rng(0), entries.Entries(first_serial), {}
    ids = random.integers(-(2**63), 2**63 - 1, 12_000)
    for size in (300, 3000, 9000, 20_000, 10, 0, 5000, 14_000):
        stored = np.zeros(size, STORED_ENTRY)
        stored["id_hash"] = random.choice(ids, size)
        latest |= {name: queue.tail + at for at, name in enumerate(stored["id_hash"].tolist())}
        queue.append(stored)
        found = np.empty(len(ids), np.int64)
        _drop_and_find(queue.with_room(0, 0), int(random.integers(len(queue) + 1)), ids, found)
        expected = [latest.get(name, -1) for name in ids.tolist()]
        assert found.tolist() == [serial if serial >= queue.head else ABSENT for serial in expected]


@kernel
def _drop_and_find(table, count, ids, found):
    for _ in range(count):
        dequeue(table)
    for at in range(len(ids)):
        found[at] = find(table, ids[at])


def test_a_payload_comes_back_bit_for_bit_and_is_short_where_it_can_be():
    category, number = category_key("a", "b"), numeric_key("c")
    rows = rows_of([[(number, -0.0), (index_key(3), 2.5), (category, 1)], [], [(category, 0.5), (number, 1)]])
    rows.tags[rows.keys == category] = 77
    snapshots = [np.arange(3 * size, dtype=np.uint8).reshape(3, size) for size in (11, 0)]
    scores = np.array([[0.1, -2, np.nan]] * 3)
    payloads = Payloads(
        np.arange(3) + 5, np.array([1, 0.5, 0]), scores, snapshots, rows, np.array([0, -7, 9])
    )
    words, bounds = pack(payloads, np.arange(3), np.arange(3))
    assert np.diff(bounds_in(words)).tolist() == [10 + 3 + 2, 10, 10 + 2 + 2]
    _, unlisted = pack(payloads, np.arange(1), np.arange(1))
    assert unlisted[1] == 9 + 3 + 2
    np.testing.assert_equal(
        LayoutVersion.beginning(0, [11, 0]).unpack(words, bounds[:-1], [11, 0], None), payloads
    )


@pytest.mark.parametrize("name", ["words", "arrivals", "notes"])
def test_a_state_that_is_cut_short_is_refused(name):
    engine = Engine(EngineSettings(model={"solver": "linear"}, labels={"mode": "implicit"}))
    engine.step(StepInput({0: events_of((1, 1), (2, 2))}, {0: labels_of((1, 3, 1))}))
    parts, key = engine.state(), f"join/pending/{name}"
    parts["engine"].arrays[key] = parts["engine"].arrays[key][:-1]
    with pytest.raises(CorruptFile, match="cut short"):
        Engine.restore(engine.settings, parts)


def test_an_events_own_weight_survives_its_chunk(monkeypatch):
    shrink_chunks(monkeypatch)
    engine = Engine(
        EngineSettings(model={"solver": "linear"}), chunk_store=(chunk_store := MemoryChunkStore())
    )
    events = replace(events_of(*((n, n) for n in range(100))), weight=np.arange(100) / 7)
    engine.step(StepInput({0: events}, {}))
    labels = replace(labels_of(*((n, 200, 1) for n in range(100))), weight=np.full(100, 3.0))
    assert np.array_equal(
        restored(engine, chunk_store).step(StepInput({}, {0: labels})).examples.weight, events.weight * 3
    )


def test_an_array_queue_behaves_as_a_queue():
    random, queue, expected = np.random.default_rng(0), ArrayQueue(), np.empty(0, np.int64)
    for _ in range(300):
        fresh = random.integers(10**9, size=random.integers(3000))
        dropped = random.integers(min(3000, len(expected)) + 1)
        queue.append(fresh)
        queue.drop(dropped)
        expected = np.concatenate([expected, fresh])[dropped:]
        assert np.array_equal(queue.items, expected)
