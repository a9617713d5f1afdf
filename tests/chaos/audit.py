"""Holds what the workers published to the stream's ledger, and to a clean rerun of the journal.

The rerun uses no checkpoint and no recovery code. Deltas and rollbacks' models come from the rerun itself.
"""

import bisect
import copy
from collections import Counter
from typing import NamedTuple

from occfm_worker.codecs.factory import new_decoder
from occfm_worker.engine.records import FOREVER, StepInput
from occfm_worker.formats.command import Command
from occfm_worker.formats.journal import Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.settings.root import load_settings
from occfm_worker.settings.section import millis
from occfm_worker.shard.state import MAKE_DELTA, MERGE_DELTA, ShardState
from occfm_worker.store.store import CheckpointStore
from tests.chaos.stalls import no_positive_became_a_negative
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
    commands: dict
    """By the generation that each would begin."""


def gather(deployment):
    settings = load_settings(deployment.config)
    topics = deployment.topics
    shards = range(settings.shards)
    journal = read_topic(deployment.bootstrap, topics.journal)
    stores = [CheckpointStore(settings.checkpoint, settings.application, shard) for shard in shards]
    return Evidence(
        settings,
        {role: read_topic(deployment.bootstrap, getattr(topics, role)) for role in ("features", "labels")},
        published(deployment, "prediction", topics.predictions),
        published(deployment, "dead_letter", topics.dead_letters),
        [[Entry.decode(each.value()) for each in journal if each.partition() == shard] for shard in shards],
        [newest_checkpoint(shard, store) for shard, store in enumerate(stores)],
        {
            each.offset() + 1: Command.decode(each.value())
            for each in read_topic(deployment.bootstrap, topics.commands)
        },
    )


def newest_checkpoint(shard, store):
    """With its chunks' open events in the engine's part."""
    checkpoint = store.load(store.manifests()[0])
    engine = ShardState.restore(shard, store.load(checkpoint.manifest), store.chunks).engine
    checkpoint.parts["engine"] = engine.state()["engine"]
    return checkpoint


def published(deployment, schema_name, topic):
    found = read_topic(deployment.bootstrap, topic)
    return [messages.decode(schema_name, message.value()[_PREFIX_BYTES:]) for message in found]


def audit(evidence, traffic):
    """Raises AssertionError if a guarantee was broken. Returns what was learned: (id, label, weight)."""
    _answered_once(evidence, traffic)
    _followed_once(evidence)
    reruns = _rerun(evidence)
    learned = [example for rerun in reruns for example in rerun.learned]
    no_positive_became_a_negative(learned, traffic)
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


def _followed_once(evidence):
    asked = [("adopt" if each.action == "rollback" else each.action) for each in evidence.commands.values()]
    for shard, journal in enumerate(evidence.journals):
        done = [
            act.do for entry in journal for act in entry.actions if act.do not in (MAKE_DELTA, MERGE_DELTA)
        ]
        assert done == asked, f"shard {shard} applied the commands {done}, and was sent {asked}"


def _learned_once(learned, evidence, traffic):
    names = {name for name, _, _ in learned}
    closed_ms = max(traffic.times.values()) - millis(evidence.settings.labels.least_window) - _LAST_WINDOWS_MS
    due = [name for name, time_ms in traffic.times.items() if time_ms < closed_ms or name in names]
    assert_same("examples learned", learned, [(name, *traffic.labels[name]) for name in due])


def _rerun(evidence):
    predictions = {each["event_id"]: each for each in evidence.predictions}
    deltas = {}
    models = {}
    waiting = [
        _Rerun(shard, evidence, predictions, deltas, models) for shard in range(len(evidence.journals))
    ]
    reruns = list(waiting)
    while waiting := [rerun for rerun in waiting if not rerun.is_done]:
        assert sum(rerun.advance() for rerun in waiting), "a shard used a model or a delta that no shard made"
    assert_same("events in the rerun", [name for rerun in reruns for name in rerun.scored], list(predictions))
    return reruns


class _Rerun:
    """One shard's journal, in a fresh engine."""

    def __init__(self, shard, evidence, predictions, deltas, models):
        """`deltas` are by shard, generation and sequence, and `models` by shard and version."""
        self.scored = []
        self.learned = []
        self._entries = evidence.journals[shard]
        self._final = evidence.finals[shard]
        steps = [entry.step for entry in self._entries]
        assert steps == list(range(1, len(steps) + 1)), f"steps of shard {shard} repeat or are missing"
        assert self._final.version <= len(steps), (
            f"shard {shard} has a checkpoint of steps that it never made"
        )
        self._state = ShardState(shard, _settings_of(self._entries[0]))
        self._predictions = predictions
        self._deltas = deltas
        self._models = models
        self._commands = evidence.commands
        self._wanted = {each.version for each in evidence.commands.values() if each.shard == shard}
        self._events = _Inputs(evidence, "features")
        self._labels = _Inputs(evidence, "labels")

    @property
    def is_done(self):
        return self._state.version == len(self._entries)

    @property
    def open_events(self):
        return self._state.engine.statistics().open_events

    def advance(self):
        """Repeats steps until one needs what its peer has yet to make. Returns how many."""
        before = self._state.version
        while not self.is_done:
            entry = self._entries[self._state.version]
            attachments = self._attachments_of(entry)
            if attachments is None:
                break
            self._step(entry, attachments)
        return self._state.version - before

    def _attachments_of(self, entry):
        """What the entry's actions refer to, by name. None until the other shards have made it all."""
        exchange = self._state.exchange
        attachments = {}
        counts = Counter(exchange.merged)
        for action in entry.actions:
            if action.do == MERGE_DELTA:
                assert action.name, f"step {entry.step} did without a delta"
                counts[action.peer] += action.passed_over
                attachments[action.name] = self._deltas.get(
                    (action.peer, exchange.generation, counts[action.peer])
                )
                counts[action.peer] += 1
            elif action.do == "adopt":
                rollback = self._commands[action.generation]
                attachments[action.name] = copy.deepcopy(self._models.get((rollback.shard, rollback.version)))
        return None if any(each is None for each in attachments.values()) else attachments

    def _step(self, entry, attachments):
        state = self._state
        spans = entry.spans
        for inputs in (self._events, self._labels) if entry.settings else ():
            inputs.read_as(_settings_of(entry))
        inputs = StepInput(
            self._events.take(spans["features"]), self._labels.take(spans["labels"]), entry.watermarks
        )
        output = state.apply(entry, inputs, attachments.pop)
        exchange = state.exchange
        self._deltas |= {(state.number, exchange.generation, n): delta for n, delta in exchange.unsent}
        exchange.unsent.clear()
        for peer, count in exchange.merged.items():  # With two shards, nobody else needs them.
            for sequence in range(count):
                self._deltas.pop((peer, exchange.generation, sequence), None)
        if entry.step in self._wanted:
            self._models[state.number, entry.step] = copy.deepcopy(state.model_part()["model"])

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
            for name, part in state.checkpoint().parts.items():
                assert bits_of(self._final.parts[name]) == bits_of(part), f"the final {name} differs"


def _settings_of(entry):
    return JournaledSettings.stored(entry.settings, f"step {entry.step}")


class _Inputs:
    """One topic, handed out by the journal's ranges, which must follow each other without gap or overlap."""

    def __init__(self, evidence, role):
        self._settings = evidence.settings
        self._role = role
        self._topic = getattr(evidence.settings.topic_names, role)
        self._messages = {}
        self._positions = {}
        for message in evidence.inputs[role]:
            self._messages.setdefault(message.partition(), []).append(message)

    def read_as(self, settings):
        self._decoder = new_decoder(self._settings, self._role, self._topic, journaled=settings)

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
