"""Sends events and their delayed labels to the input topics, as the settings say the worker expects them."""

import time
from dataclasses import replace

import numpy as np
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from occfm.kernels.arrays import Ints
from occfm_worker.codecs.encoders import Writer, own_frame
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.datafiles.batch import FileBatch, numbered_ids
from occfm_worker.datafiles.delay import DelayLine
from occfm_worker.engine.records import Blobs, Labels, blobs_of
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.feed.encoding import encode_events, encode_labels
from occfm_worker.kafka.clients import producer_config
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.registry import RegistrySettings
from occfm_worker.settings.root import Settings

_PATIENCE_S = 60.0
"""How long the brokers may take no record at all."""


class Publisher:
    """Encodes and produces events, and holds each one's label back until it is due.

    `label_delay` counts events. If it is None, the rows have label times. Events get the ids `id_prefix`
    followed by 1, 2 and so on.
    """

    def __init__(self, settings: Settings, label_delay: int | None, id_prefix: str = "") -> None:
        self.events = self.labels = self.bytes = 0
        """What has been handed to the producer. All of it is on the brokers once `finish` returns."""
        self._mode = settings.labels.mode
        self._topics = settings.topic_names
        self._delay_line = DelayLine(label_delay, self._mode)
        self._id_prefix = id_prefix.encode()
        self._failures: list[str] = []
        registry = settings.registry
        self._event_frame = own_frame(
            "event", settings.input.features.framing, self._topics.features, registry
        )
        if self._mode != "inline":
            self._label_frame = own_frame(
                "label", settings.input.labels.framing, self._topics.labels, registry
            )
        reports = {"delivery.report.only.error": True, "on_delivery": self._note_failure}
        self._producer = Producer(producer_config(settings.kafka) | reports)

    def send_events(self, batch: FileBatch, stamps: Ints | None) -> Labels:
        """Sends a batch's events, and returns the labels that now fall due, for `send_labels`.

        `stamps`, of shape (events,), take the place of the rows' own times.
        """
        ids = numbered_ids(self.events + 1, len(batch.events), self._id_prefix)
        events = replace(batch.events, ids=ids)
        labels = Labels.empty()
        if self._mode != "inline":
            events, labels = self._delay_line.push(events, stamps)
        elif stamps is not None:
            events = replace(events, time_ms=stamps)
        self._produce(self._topics.features, ids, encode_events(events, batch.vocabulary, self._event_frame))
        self.events += len(events)
        return labels

    def last_labels(self) -> Labels:
        """Returns the labels that are still held back when the events end, and forgets them."""
        return self._delay_line.flush()

    def send_labels(self, labels: Labels) -> None:
        """Sends labels at once, keyed by their events' ids."""
        if len(labels):
            self._produce(self._topics.labels, labels.ids, encode_labels(labels, self._label_frame))
            self.labels += len(labels)

    def close_windows(self, end_ms: int) -> int:
        """Moves a worker's time on to `end_ms`, and returns how many labels were sent for that.

        Time moves only by a later event, and a later label in every partition. So this sends one such event
        with no features, and one label to each partition.
        """
        writer = Writer("event", "raw", "", RegistrySettings())
        event = writer.encode({"event_id": "end", "event_time": int(end_ms)})
        self._producer.produce(self._topics.features, self._event_frame + event)
        self.events += 1
        topic = self._topics.labels
        partitions = self._producer.list_topics(topic, _PATIENCE_S).topics[topic].partitions
        for partition in partitions:
            label = Labels(blobs_of([b"end-%d" % partition]), np.array([end_ms]), np.ones(1), np.ones(1))
            (value,) = encode_labels(label, self._label_frame).tolist()
            self._producer.produce(topic, value, partition=partition)
        self.labels += len(partitions)
        return len(partitions)

    def finish(self) -> None:
        """Sends the last labels, and waits for the brokers."""
        self.send_labels(self.last_labels())
        self._drain_to(0)

    def _produce(self, topic: str, keys: Blobs, values: Blobs) -> None:
        produce = self._producer.produce
        for key, value in zip(keys.tolist(), values.tolist(), strict=True):
            while True:
                try:
                    produce(topic, value, key)
                    break
                except BufferError:
                    self._drain_to(len(self._producer) // 2)
                except KafkaException as error:
                    raise WorkerError(_refusal(topic, key, error.args[0])) from None
        key_bytes = int(keys.bounds[-1] - keys.bounds[0])
        value_bytes = int(values.bounds[-1] - values.bounds[0])
        self.bytes += len(keys.bounds) + key_bytes + value_bytes
        self._poll(0)

    def _drain_to(self, most_unsent: int) -> None:
        """Waits for as long as the producer's queue keeps shrinking."""
        unsent = len(self._producer)
        deadline_s = time.monotonic() + _PATIENCE_S
        while len(self._producer) > most_unsent:
            self._poll(0.005)
            if len(self._producer) < unsent:
                unsent = len(self._producer)
                deadline_s = time.monotonic() + _PATIENCE_S
            elif time.monotonic() > deadline_s:
                raise WorkerError(
                    f"the brokers took no record for {_PATIENCE_S:.0f} s; {unsent:,} are unsent"
                )
        self._poll(0)

    def _poll(self, timeout_s: float) -> None:
        try:
            self._producer.poll(timeout_s)
        except KafkaException as error:
            raise WorkerError(f"the producer has failed: {error.args[0].str()}") from None
        if self._failures:
            raise WorkerError(self._failures[0])

    def _note_failure(self, error: KafkaError, message: Message) -> None:
        if not self._failures:
            self._failures.append(_refusal(str(message.topic()), message.key() or b"", error))


def _refusal(topic: str, key: bytes, error: KafkaError) -> str:
    return f"could not write event {key.decode()} to topic {topic}: {error.str()}"


def require_own_schemas(settings: Settings) -> None:
    """Raises `UsageError` unless a worker with these settings could read what `Publisher` writes.

    Topics that are mapped to other schemas belong to other producers, and must not get our records.
    """
    features, labels = settings.input.features, settings.input.labels
    writes = "occfm feed writes the schemas of schemas/ with text keys"
    for role in settings.inputs:
        section = features if role == "features" else labels
        if section.framing in ("json", "protobuf"):
            raise UsageError(
                f'{writes}, in Avro, so it does not go with input.{role}.framing = "{section.framing}"'
            )
        for key in ("schema_file", "positive"):
            if getattr(section, key):
                raise UsageError(f"{writes}, so it does not go with input.{role}.{key}")
        if section.key_format != "text":
            raise UsageError(f"{writes}, so it does not go with input.{role}.key_format")
    if features.model_fields_set <= {"framing"} and labels.model_fields_set <= {"framing"}:
        return
    # With raw framing a decoder knows our schema from the start, so building one tries the mapping on it.
    raw = {"framing": "raw"}
    unframed = InputSettings(features=features.model_copy(update=raw), labels=labels.model_copy(update=raw))
    as_fed = settings.model_copy(update={"input": unframed})
    try:
        for role in settings.inputs:
            new_decoder(as_fed, role, settings.topic_names.by_role[role])
    except UsageError as misfit:
        raise UsageError(f"{writes}, which the input settings do not fit: {misfit}") from None
