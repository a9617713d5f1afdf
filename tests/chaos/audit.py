"""A clean rerun of a journal, with no checkpoint and no recovery code, against what was published."""

import bisect

from occfm_worker.avro.decoder import event_decoder, label_decoder
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import FOREVER, StepInput
from occfm_worker.formats.journal import Entry
from occfm_worker.settings.root import load_settings
from occfm_worker.store.store import CheckpointStore
from tests.support.checkpoints import bits_of
from tests.support.stream import assert_same
from tests.support.topics import read_topic


class Inputs:
    """One topic, handed out by the journal's ranges, which must follow each other without gap or overlap."""

    def __init__(self, settings, topic, make_decoder):
        self._decoder = make_decoder(
            topic, settings.input, settings.registry, settings.limits, settings.task, settings.labels.mode
        )
        self._messages, self._positions = {}, {}
        for message in read_topic(settings.kafka.bootstrap_servers, topic):
            self._messages.setdefault(message.partition(), []).append(message)

    def take(self, spans):
        records = {}
        for partition, span in spans.items():
            assert span.start == self._positions.get(partition, 0), f"partition {partition} jumps to {span}"
            self._positions[partition] = span.end
            held = self._messages[partition]
            start, end = (
                bisect.bisect_left(held, at, key=lambda m: m.offset()) for at in (span.start, span.end)
            )
            records[partition] = self._decoder.decode(held[start:end], FOREVER).records
        return records


def audit(deployment, stream):
    """Raises AssertionError if a guarantee was broken. Returns the count of steps."""
    published = stream.assert_answered_once()
    settings, topics = load_settings(deployment.config), deployment.topics
    entries = [Entry.decode(message.value()) for message in read_topic(deployment.bootstrap, topics.journal)]
    assert [entry.step for entry in entries] == list(range(1, len(entries) + 1)), (
        "steps repeat or are missing"
    )

    store = CheckpointStore(settings.checkpoint, settings.application, 0)
    final = store.load(store.manifests()[0])
    events, labels = (
        Inputs(settings, topics.features, event_decoder),
        Inputs(settings, topics.labels, label_decoder),
    )
    engine, scored, learned = Engine(settings), [], []
    for entry in entries[: final.version]:
        output = engine.step(
            StepInput(events.take(entry.spans["features"]), labels.take(entry.spans["labels"]), entry.marks)
        )
        names = [name.decode() for name in output.predictions.ids.tolist()]
        for name, score in zip(names, output.predictions.score.tolist(), strict=True):
            live = published[name]
            assert (live["score"], live["model_version"]) == (score, entry.step), f"event {name}: {live}"
        scored += names
        examples = output.examples
        learned += zip((scored[n] for n in examples.number), examples.label, examples.weight, strict=True)

    assert_same("events in the rerun", scored, stream.events)
    assert_same("labels learned", learned, [(name, *label) for name, label in stream.labels.items()])
    for name, part in engine.state().items():
        assert bits_of(final.parts[name]) == bits_of(part), f"the final {name} differs from the rerun's"
    assert final.examples == len(stream.labels)
    return len(entries)
