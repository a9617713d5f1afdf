"""Holds what the workers published to the stream's ledger, and to a clean rerun of the journal.

The rerun uses no checkpoint and no recovery code. Its shards take each other's shares from the rerun itself.
"""

import bisect
from collections import Counter
from typing import NamedTuple

from occfm_worker.avro.decoder import event_decoder, label_decoder
from occfm_worker.engine.records import FOREVER, StepInput
from occfm_worker.formats.journal import Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.settings.root import load_settings
from occfm_worker.settings.section import millis
from occfm_worker.shard.state import ShardState
from occfm_worker.store.store import CheckpointStore
from tests.support import messages
from tests.support.checkpoints import bits_of
from tests.support.stream import assert_same
from tests.support.topics import read_topic

_PREFIX_BYTES = 5
_LAST_WINDOWS_MS = 90_000
"""Windows close in the order in which events were read, so one that was held back closes that much later."""


class Evidence(NamedTuple):
    """What a campaign left on the brokers and in the store. `journals` and `finals` are by shard."""

    settings: object
    inputs: dict
    predictions: list
    letters: list
    journals: list
    finals: list


def gather(deployment):
    settings, topics = load_settings(deployment.config), deployment.topics
    shards = range(settings.shards)
    journal = read_topic(deployment.bootstrap, topics.journal)
    stores = [CheckpointStore(settings.checkpoint, settings.application, shard) for shard in shards]
    return Evidence(
        settings,
        {role: read_topic(deployment.bootstrap, getattr(topics, role)) for role in ("features", "labels")},
        published(deployment, "prediction", topics.predictions),
        published(deployment, "dead_letter", topics.dead_letters),
        [[Entry.decode(each.value()) for each in journal if each.partition() == shard] for shard in shards],
        [store.load(store.manifests()[0]) for store in stores],
    )


def published(deployment, schema_name, topic):
    found = read_topic(deployment.bootstrap, topic)
    return [messages.decode(schema_name, message.value()[_PREFIX_BYTES:]) for message in found]


def audit(evidence, traffic):
    """Raises AssertionError if a guarantee was broken. Returns what was learned: (id, label, weight)."""
    _answered_once(evidence, traffic)
    reruns = _rerun(evidence)
    learned = [example for rerun in reruns for example in rerun.learned]
    _learned_once(learned, evidence, traffic)
    dropped = len(traffic.events) - len(learned) - sum(rerun.open_events for rerun in reruns)
    assert not dropped, f"{dropped} events are neither learned nor waiting for their windows to close"
    return learned


def _answered_once(evidence, traffic):
    topics = evidence.settings.topic_names
    dead_events, dead_labels = (
        [letter["key"].decode() for letter in evidence.letters if letter["topic"] == topic]
        for topic in (topics.features, topics.labels)
    )
    assert_same("predictions", [each["event_id"] for each in evidence.predictions], traffic.events)
    assert_same("dead events", dead_events, traffic.broken_events)
    assert_same("dead labels", dead_labels, traffic.broken_labels)


def _learned_once(learned, evidence, traffic):
    names = {name for name, _, _ in learned}
    closed_ms = max(traffic.times.values()) - millis(evidence.settings.labels.window) - _LAST_WINDOWS_MS
    due = [name for name, time_ms in traffic.times.items() if time_ms < closed_ms or name in names]
    assert_same("examples learned", learned, [(name, *traffic.labels[name]) for name in due])


def _rerun(evidence):
    predictions = {each["event_id"]: each for each in evidence.predictions}
    shares = {shard: [] for shard in range(evidence.settings.shards)}
    waiting = [_Rerun(shard, evidence, predictions, shares) for shard in shares]
    reruns = list(waiting)
    while waiting := [rerun for rerun in waiting if not rerun.is_done]:
        assert sum(rerun.advance() for rerun in waiting), "a shard absorbed a share that no peer made"
    assert_same("events in the rerun", [name for rerun in reruns for name in rerun.scored], list(predictions))
    return reruns


class _Rerun:
    """One shard's journal, in a fresh engine."""

    def __init__(self, shard, evidence, predictions, shares):
        self.scored, self.learned = [], []
        self._entries, self._final = evidence.journals[shard], evidence.finals[shard]
        steps = [entry.step for entry in self._entries]
        assert steps == list(range(1, len(steps) + 1)), f"steps of shard {shard} repeat or are missing"
        assert self._final.version <= len(steps), (
            f"shard {shard} has a checkpoint of steps that it never made"
        )
        self._state = ShardState(shard, JournaledSettings.of(evidence.settings))
        self._predictions, self._shares = predictions, shares
        self._events = _Inputs(evidence, "features", event_decoder)
        self._labels = _Inputs(evidence, "labels", label_decoder)

    @property
    def is_done(self):
        return self._state.version == len(self._entries)

    @property
    def open_events(self):
        return self._state.engine.statistics().open_events

    def advance(self):
        """Repeats steps until one needs a share that its peer has yet to make. Returns how many."""
        before = self._state.version
        while not self.is_done and (taken := self._taken_in(self._entries[self._state.version])) is not None:
            self._step(self._entries[self._state.version], taken)
        return self._state.version - before

    def _taken_in(self, entry):
        taken, counts = {}, Counter(self._state.exchange.absorbed)
        for action in entry.actions:
            if action.do == "absorb":
                assert action.name, f"step {entry.step} did without a share"
                if counts[action.peer] == len(self._shares[action.peer]):
                    return None
                taken[action.name] = self._shares[action.peer][counts[action.peer]]
                counts[action.peer] += 1
        return taken

    def _step(self, entry, taken):
        state, spans = self._state, entry.spans
        given = StepInput(
            self._events.take(spans["features"]), self._labels.take(spans["labels"]), entry.marks
        )
        output = state.apply(entry, given, taken.pop)
        self._shares[state.number] += [share for _, share in state.exchange.unsent]
        state.exchange.unsent.clear()
        for peer, count in state.exchange.absorbed.items():
            self._shares[peer][:count] = [None] * count  # With two shards, nobody else needs them.

        names = [name.decode() for name in output.predictions.ids.tolist()]
        for name, score in zip(names, output.predictions.score.tolist(), strict=True):
            live = self._predictions[name]
            assert (live["score"], live["model_version"]) == (score, entry.step), f"event {name}: {live}"
        self.scored += names
        examples = output.examples
        self.learned += zip(
            (self.scored[n] for n in examples.number), examples.label, examples.weight, strict=True
        )
        if entry.step == self._final.version:
            for name, part in state.engine.state().items():
                assert bits_of(self._final.parts[name]) == bits_of(part), f"the final {name} differs"


class _Inputs:
    """One topic, handed out by the journal's ranges, which must follow each other without gap or overlap."""

    def __init__(self, evidence, role, make_decoder):
        settings = evidence.settings
        others = (settings.input, settings.registry, settings.limits, settings.task, settings.labels.mode)
        self._decoder = make_decoder(getattr(settings.topic_names, role), *others)
        self._messages, self._positions = {}, {}
        for message in evidence.inputs[role]:
            self._messages.setdefault(message.partition(), []).append(message)

    def take(self, spans):
        records = {}
        for partition, span in spans.items():
            assert span.start == self._positions.get(partition, 0), f"partition {partition} jumps to {span}"
            self._positions[partition] = span.end
            held = self._messages.get(partition, [])
            start, end = (
                bisect.bisect_left(held, at, key=lambda m: m.offset()) for at in (span.start, span.end)
            )
            if sound := [message for message in held[start:end] if message.offset() not in span.dead]:
                records[partition] = self._decoder.decode(sound, FOREVER).records
        return records
