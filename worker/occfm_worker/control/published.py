"""Brings back the model exactly as it was when it made a published prediction."""

from typing import Any, NamedTuple

from occfm.solvers.learner import Learner
from occfm_worker.codecs.encoders import Writer, prediction_schema
from occfm_worker.engine.execution import EventReached
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.reader import Gap, TopicReader
from occfm_worker.settings.root import Settings
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.replay import Replay
from occfm_worker.shard.state import ShardState

_FIRST_SEARCH_OFFSETS = 20_000
_SEARCH_GROWTH = 4


class RepeatedPrediction(NamedTuple):
    """A record of the predictions topic, with the model and the event as they were when it was scored."""

    record: dict[str, Any]
    learner: Learner
    event: EventReached


def repeat_prediction(settings: Settings, event_id: str) -> RepeatedPrediction:
    """Finds an event's latest prediction, and replays the journal up to the moment of its scoring."""
    record = _find_prediction(settings, event_id)
    step = record["model_version"]
    with ShardContext(settings, record["shard"]) as context:
        replay = Replay(context, _checkpoint_before(context, step))
        replay.stop_at = step, event_id.encode()
        try:
            for repeated in replay:
                if repeated.entry.step >= step:
                    break
        except EventReached as event:
            assert replay.state is not None
            return RepeatedPrediction(record, replay.state.engine.learner, event)
        except Gap as gap:
            raise WorkerError(
                f"step {step}, which scored that event, can no longer be repeated: {gap}"
            ) from None
    raise WorkerError(f"step {step} of the journal does not have that event: are these its settings?")


def _checkpoint_before(context: ShardContext, step: int) -> ShardState | None:
    store = context.store
    for manifest in store.manifests():
        if manifest.version < step:
            return ShardState.restore(context.number, store.load(manifest), store.chunks)
    return None


def _find_prediction(settings: Settings, event_id: str) -> dict[str, Any]:
    """Searches backwards in growing ranges, since it is mostly recent events that are asked about."""
    topic = settings.topic_names.predictions
    partitions = range(Admin(settings.kafka).partitions(topic))
    if not partitions:
        raise UsageError(f"there is no topic {topic}: are these the settings that the workers run with?")
    writer = Writer(prediction_schema(settings.output), settings.output.framing, topic, settings.registry)
    with ShardContext(settings, 0) as context:
        oldest = context.starts(topic, partitions)
        ends = context.ends(topic, partitions)
        length = _FIRST_SEARCH_OFFSETS
        while ends != oldest:
            starts = {partition: max(oldest[partition], end - length) for partition, end in ends.items()}
            reader = TopicReader(context.reader(), topic, starts, ends)
            values = _values_with_key(context, reader, event_id.encode())
            if values:
                return dict(writer.decode(values[-1]))
            ends = starts
            length *= _SEARCH_GROWTH
    raise UsageError(f"topic {topic} has no prediction for the id {event_id!r}")


def _values_with_key(context: ShardContext, reader: TopicReader, key: bytes) -> list[bytes]:
    values = []
    while not all(map(reader.caught_up, reader.positions)):
        messages = reader.fetch().messages
        values += [message.value() or b"" for message in messages if message.key() == key]
        context.retrier.sleep(0 if messages else 0.005)
    return values
