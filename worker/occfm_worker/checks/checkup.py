"""The checks in order. A failure stops only the checks that depend on it."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from statistics import fmean
from typing import Any

from confluent_kafka import Message

from occfm.features.signature import Signature
from occfm.storage.model_file import ModelFileError
from occfm_worker.checks.acls import check_acls
from occfm_worker.checks.connection import check_brokers, describe_sign_in
from occfm_worker.checks.coordinators import check_session, check_transactions
from occfm_worker.checks.fields import check_absent_fields, check_fields
from occfm_worker.checks.findings import Finding, Heading, Level
from occfm_worker.checks.learners import check_named_fields, check_warm_starts
from occfm_worker.checks.matching import check_history, check_join_capacity, check_matching, check_silence
from occfm_worker.checks.outcomes import OutcomeCheck
from occfm_worker.checks.records import (
    RECORDS_SAMPLED,
    check_next_records,
    check_records,
    decode_now,
    newest_records,
)
from occfm_worker.checks.recovery import check_shards_recover
from occfm_worker.checks.services import check_endpoint, check_registry, check_store
from occfm_worker.checks.topics import check_retention, check_topics
from occfm_worker.codecs.decoder import Decoder, Reading
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.errors import WorkerError
from occfm_worker.formats.journal import InputRole
from occfm_worker.intake.input_topic import Decode
from occfm_worker.intake.label_history import LabelHistory, StoredRecords, read_label_history
from occfm_worker.kafka.admin import Admin, BrokerUnavailable
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.sampler import TopicSampler
from occfm_worker.retrier import Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis
from occfm_worker.shard.admin.warm_start import warm_starts
from occfm_worker.shard.reading import stored_reading
from occfm_worker.store.store import CheckpointStore
from occfm_worker.wording import counted


class Checkup:
    """All the checks of one application's settings against its cluster, registry and store.

    Building one raises `UsageError` for settings that the clients or decoders refuse. `timeout_s` bounds a
    single request to the brokers. Topics go by their roles in a `TopicList`, such as `features.1`.
    """

    def __init__(self, settings: Settings, timeout_s: float = 10.0) -> None:
        self.counts: Counter[Level] = Counter()
        """How many findings of each level `run` has yielded."""
        self._settings = settings
        self._names = settings.topic_names
        self._admin = Admin(settings.kafka, timeout_s)
        self._cluster = Cluster(settings.kafka, settings.application)
        self._reading = Reading(Signature())
        offline = Reading(Signature(), follows_schemas=False)
        self._decoders: dict[str, Decoder[Any]] = {
            topic_role: new_decoder(settings, role, topic, offline, with_copies=True)
            for role, topics in settings.inputs.items()
            for topic_role, topic in topics.by_role.items()
        }
        self._long_timeout_s = 3 * timeout_s
        """For what a cluster sets up at first use, and for a journal."""
        self._partitions: dict[str, int] = {}
        """The partition count of each topic that exists."""
        self._next_offsets: dict[str, dict[int, int]] = {}
        """Where the shards would go on reading each input topic."""
        self._newest: dict[str, list[Message]] = {}
        """The newest messages of each input topic that could be read."""

    def run(self) -> Iterator[Heading | Finding]:
        """Runs the checks as it is iterated, and yields each group's heading and then its findings."""
        settings, admin = self._settings, self._admin
        yield from self._group("Settings", _check_settings(settings))

        topics_pass = permissions_pass = False
        brokers_pass = yield from self._group("Brokers", check_brokers(admin, self._names.features))
        if brokers_pass:
            yield from self._group("Authentication", describe_sign_in(settings.kafka))
            topics_pass = yield from self._group("Topics", check_topics(admin, settings, self._partitions))
            existing = {role: self._names.by_role[role] for role in self._partitions}
            permissions_pass = yield from self._group("Permissions", self._permissions(existing))
            yield from self._group("Retention", check_retention(admin, settings, existing))
        yield from self._group("Schema Registry", check_registry(settings))
        store_passes = yield from self._group("Checkpoint store", self._store())

        recovery: Iterable[Finding] = ()
        if topics_pass and permissions_pass and store_passes:
            recovery = check_shards_recover(
                settings, self._partitions, self._long_timeout_s, self._next_offsets
            )
        yield from self._group("Recovery", recovery)

        for input_role, topics in settings.inputs.items():
            kind = "Events" if input_role == "features" else "Labels"
            for role, name in topics.by_role.items():
                title = f"{kind} in {name}" if len(topics.names) > 1 else kind
                yield from self._group(title, self._records(input_role, role))
        if "labels" in settings.inputs:
            yield from self._group("Join", self._join())

    def _group(self, title: str, findings: Iterable[Finding]) -> Generator[Heading | Finding, None, bool]:
        """Yields the heading and the findings, and returns whether none was a failure."""
        yield Heading(title)
        failures_before = self.counts["FAILED"]
        for finding in _with_errors_as_findings(findings):
            self.counts[finding.level] += 1
            yield finding
        return self.counts["FAILED"] == failures_before

    def _permissions(self, existing: dict[str, str]) -> Iterator[Finding]:
        promotes = any(challenger.promote == "auto" for challenger in self._settings.challengers.values())
        yield from check_acls(
            self._admin, self._settings.application, existing, self._long_timeout_s, promotes=promotes
        )
        yield from check_transactions(self._settings, self._long_timeout_s)
        yield from check_session(self._admin, self._settings)

    def _store(self) -> Iterator[Finding]:
        findings = list(check_store(self._settings))
        yield from findings
        if all(finding.level != "FAILED" for finding in findings):
            # The checks of recovery and of the warm start say what is wrong with a model.
            with contextlib.suppress(WorkerError, ModelFileError):
                self._reading = stored_reading(self._settings, follows_schemas=True)

    def _sampler(self, role: str) -> TopicSampler:
        return TopicSampler(self._cluster, self._names.by_role[role], range(self._partitions[role]))

    def _records(self, input_role: InputRole, role: str) -> Iterator[Finding]:
        if role not in self._partitions:
            yield Finding("skipped", "the topic cannot be read yet")
            return
        settings = self._settings
        topic = self._names.by_role[role]
        decoder = new_decoder(settings, input_role, topic, self._reading, with_copies=True)
        self._decoders[role] = decoder
        sampler = self._sampler(role)
        messages = newest_records(sampler, decoder, settings)
        yield from check_records(input_role, decoder, messages, settings)
        self._newest[role] = messages
        if settings.breaker.enabled and role in self._next_offsets:
            batches = sampler.following(self._next_offsets[role], settings.breaker.window)
            yield from check_next_records(input_role, decoder, batches, settings)
        if role == "features":
            yield from self._learners(messages)
        if settings.labels.mode == "inline":
            outcomes = OutcomeCheck(decoder, None, settings)
            outcomes.add(messages)
            yield from outcomes.findings()

    def _learners(self, newest: list[Message]) -> Iterator[Finding]:
        settings = self._settings
        decoder = self._decoders["features"]
        if events := decode_now(decoder, newest, settings).records:
            signature = decoder.signature.copy()
            signature.observe(events.features)
            yield from check_fields(signature, events)
            yield from check_absent_fields(settings.input.features, events)
            yield from check_named_fields(events, settings)
        if not warm_starts(settings):
            return
        # A shard that has a checkpoint goes on from that, and not from a warm start.
        if CheckpointStore(settings.checkpoint, settings.application, 0).manifests():
            return
        first = self._sampler("features").first(settings.start, RECORDS_SAMPLED)
        if events := decode_now(decoder, first, settings).records:
            yield from check_warm_starts(events, settings)

    def _join(self) -> Iterator[Finding]:
        if len(self._newest) < len(self._decoders):
            yield Finding("skipped", "it needs records from both topics")
            return
        settings = self._settings
        event_topics, label_topics = settings.inputs["features"], settings.inputs["labels"]
        event_decoder, label_decoder = self._decoders["features"], self._decoders["labels"]
        events = TopicSampler(self._cluster, event_topics, event_topics.numbers(self._partitions))
        labels = [message for role in label_topics.by_role for message in self._accepted_messages(role)]
        events_per_record = fmean(self._records_per_message(role) for role in event_topics.by_role)
        history = self._label_history()
        yield from check_history(history, settings.labels)
        window_ms = (
            history.window_ms if settings.labels.follows_delays else millis(settings.labels.least_window)
        )
        shown_per_record = fmean(
            self._records_per_message(role, only_shown=True) for role in event_topics.by_role
        )
        yield from check_join_capacity(events, shown_per_record, window_ms, settings)
        if settings.labels.mode == "implicit":
            yield from check_silence(labels, label_decoder, settings)
        yield from check_matching(
            events, events_per_record, event_decoder, labels, label_decoder, window_ms, settings
        )

    def _label_history(self) -> LabelHistory:
        settings = self._settings

        def decoder_of(role: InputRole, topic: str) -> Decode:
            return functools.partial(decode_now, new_decoder(settings, role, topic), settings=settings)

        with contextlib.closing(self._cluster.reader()) as consumer:
            stored = {
                role: StoredRecords.of(
                    consumer, topics, self._partitions, functools.partial(decoder_of, role)
                )
                for role, topics in settings.inputs.items()
            }
            retrier = Retrier()
            deadline_s = time.monotonic() + self._long_timeout_s

            def give_up_in_time() -> None:
                if time.monotonic() > deadline_s:
                    raise BrokerUnavailable("the brokers did not send the topics' history in time")

            retrier.on_heartbeat = give_up_in_time
            return read_label_history(
                consumer, retrier, stored["features"], stored["labels"], settings.labels
            )

    def _accepted_messages(self, role: str) -> list[Message]:
        """Those of a topic's newest messages that give any event or label."""
        messages = self._newest[role]
        accepted = decode_now(self._decoders[role], messages, self._settings).accepted
        return [messages[place] for place in dict.fromkeys(accepted.tolist())]

    def _records_per_message(self, role: str, *, only_shown: bool = False) -> float:
        """The mean over a topic's newest sound messages, which `explode` raises and `where` lowers."""
        messages = self._newest[role]
        decoded = decode_now(self._decoders[role], messages, self._settings)
        sound = len(messages) - len(decoded.rejects)
        records = int(decoded.records.is_shown.sum()) if only_shown else len(decoded.accepted)
        return records / sound if sound else 1.0


def _check_settings(settings: Settings) -> Iterator[Finding]:
    labels = settings.labels
    yield Finding(
        "ok",
        f"application {settings.application}: {settings.task} with the {settings.model.solver} solver, "
        f"{labels.mode} labels, {counted(settings.shards, 'shard')}",
    )
    if labels.learn == "early" and not labels.learns_early:
        text = f'labels.learn = "early" has no effect: {labels.mode} labels are learned at once'
        yield Finding("warning", text, 'if only positives are sent, set labels.mode = "implicit"')
    yield from check_endpoint(settings)


def _with_errors_as_findings(findings: Iterable[Finding]) -> Iterator[Finding]:
    """An error becomes the group's last finding, and a group that finds nothing says so."""
    is_empty = True
    try:
        for finding in findings:
            is_empty = False
            yield finding
    except WorkerError as error:
        yield Finding("FAILED", str(error))
        return
    if is_empty:
        yield Finding("skipped", "there is nothing to check yet")
