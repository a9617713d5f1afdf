"""Compiles or loads the kernels before a worker joins its group, so that a standby is ready to take over."""

from dataclasses import replace

import numpy as np
from confluent_kafka import Message

from occfm.features.keys import index_key
from occfm.features.presence import warm_up_marking
from occfm.features.rows import rows_of
from occfm.scoring.snapshots import ensemble_of, model_snapshot
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner
from occfm_worker.codecs.encoders import Encoders, Writer
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.join.chunks import checksums
from occfm_worker.engine.learners import Mergeable
from occfm_worker.engine.positions import with_positions
from occfm_worker.engine.records import FOREVER, LIST_MAY_GO_ON, StepInput, Watermarks
from occfm_worker.formats.increment import digests_of
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.wrong_clocks import TimeLimits, correct_times, fill_if_steady
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.messages import LimitSettings, OutputSettings
from occfm_worker.settings.registry import RegistrySettings
from occfm_worker.settings.root import Settings
from occfm_worker.shard.state import ShardState

_EXAMPLES = 400
"""Enough for a solver to take its first linear steps."""
_FEW_FEATURES = 20
"""Fewer than the examples have, so that some are evicted."""
_START_MS = 1_700_000_000_000


def warm_up_solver(options: Options) -> None:
    """Compile or load a solver's kernels alone, so that a second process can do all the others meanwhile."""
    numbers = range(_EXAMPLES)
    rows = rows_of([(index_key(number % 5), 1), (index_key(5 + number % 7), 1)] for number in numbers)
    labels = np.array([_label(number) for number in numbers])
    new_learner(options).run(rows, in_order(labels))


def warm_up(settings: Settings) -> None:
    """Compile or load every kernel that a shard can need, by taking throwaway engines through made-up steps.

    The kernels are the same for every schema and framing, so the records have the built-in schemas.
    """
    journaled = JournaledSettings.of(settings)
    first_step, second_step = _made_up_steps(settings)
    correct_times(np.array([_START_MS]), np.zeros(1), 0, TimeLimits(0, FOREVER, FOREVER))
    no_times = np.zeros(0, np.int64)
    fill_if_steady(no_times, no_times, no_times, 0, 0)

    # Scoring, learning, encoding and statistics.
    engine = ShardState(0, journaled).engine
    predictions = engine.step(first_step).predictions
    encoders = Encoders(OutputSettings(), RegistrySettings(), LimitSettings(), settings.topic_names)
    encoders.predictions(predictions, settings.task, 0)
    engine.regret()
    engine.statistics()
    engine.next_close_ms()

    warm_up_marking(first_step.events[0].features)

    # Checkpoints, and labels for the events of an earlier step.
    Engine.restore(journaled, {name: part.copy() for name, part in engine.state().items()})
    engine.step(second_step)
    digests_of(engine.model_state())
    checksums(*np.zeros((2, 0), np.int64))

    # Publishing.
    if settings.publish.interval and (ensemble := ensemble_of(engine.learner)):
        model_snapshot(ensemble)

    # Evicting features.
    small_model = journaled.model.model_copy(update={"max_features": _FEW_FEATURES})
    ShardState(0, journaled.model_copy(update={"model": small_model})).engine.step(first_step)

    # Merging.
    if settings.shards > 1:
        peer = ShardState(1, journaled).engine.learner
        if isinstance(peer, Mergeable) and isinstance(engine.learner, Mergeable):
            peer.merge(0, engine.learner.take_delta())


def _made_up_steps(settings: Settings) -> tuple[StepInput, StepInput]:
    """Events on two partitions with half of their labels, and then the other half of the labels."""
    event_writer = Writer("event", "raw", "", RegistrySettings())
    label_writer = Writer("label", "raw", "", RegistrySettings())
    event_messages = []
    label_messages = []
    for number in range(_EXAMPLES):
        common = {"event_id": str(number), "label": _label(number)}
        categories = {str(size): str(number % size) for size in range(2, 12)}
        event = common | {"event_time": _START_MS + number, "categorical": categories}
        label = common | {"label_time": _START_MS + number}
        event_messages.append(Message(value=event_writer.encode(event)))
        label_messages.append(Message(value=label_writer.encode(label)))

    own_schemas = settings.model_copy(update={"input": InputSettings(), "limits": LimitSettings()})
    events = new_decoder(own_schemas, "features", "").decode(event_messages, FOREVER).records
    has_lists = settings.input.features.group or settings.input.features.explode
    if has_lists:  # Then events wait in the join, even if they carry their labels.
        rest_of_list = np.full(_EXAMPLES, LIST_MAY_GO_ON)
        events = with_positions(
            replace(events, group=events.ids, rest_of_list=rest_of_list), "2", may_be_null=True
        )
    first = StepInput({0: events.slice(0, 1), 1: events.slice(1, _EXAMPLES)}, {})
    second = StepInput({}, {}, Watermarks(quiet_until_ms=FOREVER if has_lists else 0))
    if settings.labels.mode != "inline":
        label_decoder = new_decoder(own_schemas, "labels", "")
        first.labels[0] = label_decoder.decode(label_messages[0::2], FOREVER).records
        second.labels[0] = label_decoder.decode(label_messages[1::2], FOREVER).records
    return first, second


def _label(number: int) -> float:
    return float((number % 5 + number % 7) % 2)
