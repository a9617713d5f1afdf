"""A fixed range of the input topics. It joins no group, commits nothing and writes nothing."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from occfm.features.field_reader import Knows
from occfm.features.signature import Signature
from occfm_worker.backtest.source import SourceInfo, SourceStep
from occfm_worker.backtest.sources.bounds import RangeBound, parse_bound
from occfm_worker.backtest.sources.ranges import OffsetRange, RangeFinder, partitions_of
from occfm_worker.backtest.sources.stall import StallTimeout
from occfm_worker.codecs.decoder import Decoder, Reading
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.mapping import feature_mapping, fitted_to_mapping
from occfm_worker.codecs.topic_profile import TopicProfile
from occfm_worker.engine.records import FOREVER, Events, Labels, StepInput, Watermarks
from occfm_worker.errors import UsageError
from occfm_worker.formats.journal import InputRole
from occfm_worker.intake.input_topic import Decode, InputTopic
from occfm_worker.intake.intake import Batch, Intake
from occfm_worker.intake.label_history import LabelHistory, StoredRecords, read_label_history
from occfm_worker.intake.watermarks import range_watermarks
from occfm_worker.intake.wrong_clocks import retimed
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.retrier import Clock, Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis

_ASK_TIMEOUT_S = 30


class _Rejection(NamedTuple):
    """Where a dead letter lies, and why it is one. The least of these is the first in the topics."""

    topic: str
    partition: int
    offset: int
    detail: str


class TopicSource:
    """A `RecordSource` that reads the topics between `--from` and `--to`, through a live worker's intake."""

    def __init__(
        self, settings: Settings, start: str | None, end: str | None, *, with_copies: bool = False
    ) -> None:
        now_ms = Clock().now_ms()
        first = parse_bound("--from", start, now_ms)
        last = parse_bound("--to", end, now_ms)
        if first.time_ms is not None and last.time_ms is not None and first.time_ms >= last.time_ms:
            raise UsageError(f"--from {start} is not before --to {end}")
        self._settings = settings
        self._cluster = Cluster(settings.kafka, settings.application)
        self._latest_ms = min(now_ms, last.time_ms or now_ms) + millis(settings.merge.max_future)
        self.signature = Signature()
        self._models_knows: list[Knows] = []
        reading = Reading(self.signature, lambda key: any(knows(key) for knows in self._models_knows))
        self._decoders: dict[tuple[InputRole, str | None], Decoder[Any]] = {
            (role, topic): new_decoder(settings, role, topic, reading, with_copies=with_copies)
            for role, topics in settings.inputs.items()
            for topic in topics.names
        }
        self._profiles = {
            (role, topic): TopicProfile(decoder, role, settings)
            for (role, topic), decoder in self._decoders.items()
        }
        self._skipped_by_role: Counter[str] = Counter()
        self._rejects_by_reason: Counter[str] = Counter()
        self._first_rejection: _Rejection | None = None
        self._retimed = 0
        self._has_events = False

        self.ranges, warnings = self._find_ranges(first, last)
        self.info = SourceInfo(
            title=" and ".join(dict.fromkeys(offsets.topic for offsets in self.ranges.values())),
            facts={role: str(offsets) for role, offsets in self.ranges.items()},
            real_times=True,
            topics=settings.inputs["features"].names,
            warnings=warnings,
            mapping=feature_mapping(settings.input),
            names_lists=settings.input.features.group is not None,
            copies=settings.output.copy if with_copies else (),
        )

    def read_as(self, signature: Signature, knows: Knows) -> None:
        fit = functools.partial(fitted_to_mapping, settings=self._settings.input.features)
        self.signature.merge(signature, fit=fit)
        self._models_knows.append(knows)

    def steps(self) -> Iterator[SourceStep]:
        history = self._label_history() if "labels" in self.ranges else LabelHistory()
        with ExitStack() as consumers:
            events = self._input_topic("features", Events, consumers)
            labels = self._input_topic("labels", Labels, consumers) if "labels" in self.ranges else None
            yield from self._drain(Intake(events, labels, self._settings.step.max_records), history)
        self._summarise()

    def _find_ranges(
        self, start: RangeBound, end: RangeBound
    ) -> tuple[dict[InputRole, OffsetRange], list[str]]:
        """Each role's range, and the warnings about them."""
        admin = Admin(self._settings.kafka)
        inputs = self._settings.inputs
        numbers = {
            role: topics.numbers({key: partitions_of(admin, name) for key, name in topics.by_role.items()})
            for role, topics in inputs.items()
        }
        cluster = self._cluster
        with closing(cluster.reader()) as committed, closing(cluster.offset_consumer()) as uncommitted:
            finder = RangeFinder(
                cluster, Offsets(committed, _ASK_TIMEOUT_S), Offsets(uncommitted, _ASK_TIMEOUT_S)
            )
            events = finder.range_of("features", str(inputs["features"]), numbers["features"], start, end)
            ranges: dict[InputRole, OffsetRange] = {"features": events}
            if "labels" in inputs:
                ranges["labels"] = finder.labels_range(
                    str(inputs["labels"]), numbers["labels"], events, start, end
                )
        return ranges, finder.warnings

    def _label_history(self) -> LabelHistory:
        """What a worker would begin with, if the topics held just this range."""

        def decoder_of(role: InputRole, topic: str) -> Decode:
            decoder = new_decoder(self._settings, role, topic)  # The others count what they see.
            return lambda messages: decoder.decode(messages, self._latest_ms)

        stored = {
            role: StoredRecords(
                self._settings.inputs[role], starts, ends, functools.partial(decoder_of, role)
            )
            for role, (_, starts, ends) in self.ranges.items()
        }
        timeout = StallTimeout()
        retrier = Retrier()
        retrier.on_heartbeat = lambda: timeout.check(0, self.info.title)
        with closing(self._cluster.reader()) as consumer:
            return read_label_history(
                consumer, retrier, stored["features"], stored["labels"], self._settings.labels
            )

    def _input_topic(self, role: InputRole, kind: Any, consumers: ExitStack) -> InputTopic[Any]:
        def decoder_of(topic: str) -> Decode:
            return functools.partial(self._profiles[role, topic].decode, latest_ms=self._latest_ms)

        consumer = consumers.enter_context(closing(self._cluster.reader()))
        return InputTopic(kind, TopicReader(consumer, *self.ranges[role]), decoder_of, self._settings)

    def _drain(self, intake: Intake, history: LabelHistory) -> Iterator[SourceStep]:
        # Progress is measured in the sum of all partitions' offsets.
        first = sum(sum(offsets.starts.values()) for offsets in self.ranges.values())
        last = sum(sum(offsets.ends.values()) for offsets in self.ranges.values())
        timeout = StallTimeout()
        while not intake.is_drained():
            batch = intake.batch()
            taken = sum(buffer.start for _, _, buffer in intake.buffers())
            self.info.progress = (taken - first) / (last - first)
            self._skipped_by_role.update(batch.skipped)
            if batch.records:
                self._count(batch)
                yield self._step_of(batch, history.told_in(range_watermarks(intake)))
            fetched = sum(sum(topic.reader.positions.values()) for topic in intake.topics.values())
            timeout.pause_and_check(taken + fetched, self.info.title)
        if self.info.names_lists:  # No more items will come, so the last lists are over.
            watermarks = history.told_in(range_watermarks(intake))._replace(quiet_until_ms=FOREVER)
            yield SourceStep(StepInput({}, {}, watermarks), lambda *_: {})

    def _count(self, batch: Batch) -> None:
        self.info.dead_letters += len(batch.rejected)
        for offset, message, reject in batch.rejected:
            self._rejects_by_reason[reject.reason.value] += 1
            rejection = _Rejection(message.topic() or "", message.partition() or 0, offset, reject.detail)
            self._first_rejection = min(self._first_rejection or rejection, rejection)
        self._retimed += sum(len(span.retimed) for spans in batch.spans.values() for span in spans.values())
        self._has_events |= any(map(len, batch.inputs.events.values()))

    def _step_of(self, batch: Batch, watermarks: Watermarks) -> SourceStep:
        def names(partition: int, row: int) -> dict[int, str]:
            message = batch.messages[partition][row]
            return self._decoders["features", message.topic()].names(message)

        return SourceStep(retimed(batch.inputs, batch.spans)._replace(watermarks=watermarks), names)

    def _summarise(self) -> None:
        """Puts what the reading has shown into `info`."""
        info = self.info
        misfits = (misfit for decoder in self._decoders.values() for misfit in decoder.misfits())
        info.warnings += dict.fromkeys(misfits)
        info.add_profiles(self._profiles.values())
        skipped = self._skipped_by_role
        if skipped.total():
            counts = (f"{count:,} records as {role}" for role, count in skipped.items() if count)
            info.facts["skipped"] = ", ".join(counts)
            info.extras["skipped"] = dict(skipped)
        if self._retimed:
            info.warnings.append(
                f"{self._retimed:,} records were stamped ahead of their partition, and were given their "
                "neighbours' time. Check the producers' clocks."
            )
        first = self._first_rejection
        if first:
            counts = (f"{count:,} {reason}" for reason, count in sorted(self._rejects_by_reason.items()))
            info.warnings.append(
                f"Dead letters: {', '.join(counts)}. The first is in topic {first.topic}, "
                f"partition {first.partition}, offset {first.offset}: {first.detail}."
            )
        if not self._has_events and (first or skipped["features"]):
            why = "could be decoded" if first else "is left by input.features.where or explode"
            info.failures.append(f"No event {why}; `occfm check` helps to mend the settings.")
