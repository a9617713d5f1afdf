"""Whether the topics exist, suit the shard count, and keep records for long enough."""

from collections.abc import Iterator

from occfm_worker.checks.findings import Finding
from occfm_worker.kafka.admin import Admin, NotAllowed
from occfm_worker.kafka.clients import producer_config
from occfm_worker.kafka.cluster import BATCH_BYTES
from occfm_worker.kafka.topics import INPUTS, missing_advice, needed_topics, partition_problem
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis, rough_duration
from occfm_worker.settings.topic_list import base_role
from occfm_worker.wording import counted

_LARGEST_ENTRY_BYTES = 131_072
_DEFAULT_MESSAGE_BYTES = 1_000_000
"""librdkafka's default for `message.max.bytes`."""


def check_topics(admin: Admin, settings: Settings, found: dict[str, int]) -> Iterator[Finding]:
    """Whether each topic exists or will be created, and the partitions suit the count of shards.

    The partition count of each topic that exists is put into `found`, by role.
    """
    names = settings.topic_names
    needed = needed_topics(
        names,
        settings.shards,
        labels=settings.labels.mode != "inline",
        checkpoint_span=settings.checkpoint.keep * settings.checkpoint.interval,
    )
    for topic in needed:
        what = f"{base_role(topic.role)}: {topic.name}"
        try:
            partitions = admin.partitions(topic.name)
        except NotAllowed:
            advice = "check the name, and grant the ACLs in docs/guides/your-cluster.md"
            yield Finding("FAILED", f"{what} is hidden from this principal, if it exists", advice)
            continue
        if partitions:
            found[topic.role] = partitions
            yield Finding("ok", f"{what} has {counted(partitions, 'partition')}")
        elif settings.kafka.create_topics and topic.name not in names.foreign:
            yield Finding("ok", f"{what} will be created by the worker, which takes the Create ACL")
        else:
            yield Finding("FAILED", f"{what} does not exist", missing_advice(topic, names.foreign))
    planned = {topic.role: topic.partitions for topic in needed}
    if problem := partition_problem(names, planned | found, settings.shards):
        yield Finding("FAILED", problem)


def check_retention(admin: Admin, settings: Settings, existing: dict[str, str]) -> Iterator[Finding]:
    """Whether the topics' own settings suit a worker. `existing` has their names, by role."""
    # A topic that holds both events and labels is checked once.
    role_by_name = {name: base_role(role) for role, name in existing.items()}
    for name, role in role_by_name.items():
        try:
            config = admin.topic_config(name)
        except NotAllowed:
            if role not in ("models", "commands"):
                yield Finding(
                    "warning", f"cannot see how {name} is configured", "grant DescribeConfigs on it"
                )
            continue
        if role not in INPUTS:
            yield from _message_sizes(role, name, config, settings)
            yield from _takes_writes(admin, role, name, config)
        if role in (*INPUTS, "journal"):
            yield _retention(name, config, settings, is_input=role in INPUTS)
            yield from _early_deletion(name, config, is_input=role in INPUTS)


def _retention(name: str, config: dict[str, str], settings: Settings, *, is_input: bool) -> Finding:
    """Recovery reads again from a checkpoint, and a first start needs the events of the labels it meets."""
    interval_ms = millis(settings.checkpoint.interval)
    window_ms = millis(settings.labels.least_window) if is_input and settings.labels.mode != "inline" else 0
    enough_ms = window_ms + settings.checkpoint.keep * interval_ms
    kept_ms = int(config["retention.ms"])
    if kept_ms < 0 or "delete" not in config["cleanup.policy"]:
        return Finding("ok", f"{name} has no time limit")
    kept = f"{name} keeps records for {rough_duration(kept_ms)}"
    advice = f"raise its retention.ms to {enough_ms}, plus the longest downtime that you want to survive"
    if kept_ms < window_ms:
        return Finding("FAILED", f"{kept}, less than labels.window ({rough_duration(window_ms)})", advice)
    if kept_ms < interval_ms:
        return Finding("FAILED", f"{kept}, less than checkpoint.interval, so recovery would fail", advice)
    if kept_ms <= enough_ms:
        return Finding("warning", f"{kept}, which leaves no margin for older checkpoints or downtime", advice)
    return Finding("ok", f"{kept}, so the worker may be down for {rough_duration(kept_ms - enough_ms)}")


def _early_deletion(name: str, config: dict[str, str], *, is_input: bool) -> Iterator[Finding]:
    if "compact" in config["cleanup.policy"]:
        text = f"{name} is compacted, and recovery stops if a record that it must repeat is gone"
        advice = "set its cleanup.policy to delete"
        if is_input:
            advice += ", or its min.compaction.lag.ms beyond the oldest checkpoint"
        yield Finding("warning" if is_input else "FAILED", text, advice)
    size = int(config["retention.bytes"])
    if size >= 0:
        yield Finding(
            "warning",
            f"{name} also drops records past {size:,} bytes a partition, which may come sooner",
            "set its retention.bytes to -1, unless that is ample",
        )


def _message_sizes(role: str, name: str, config: dict[str, str], settings: Settings) -> Iterator[Finding]:
    """Whether an output topic takes the largest message and the largest batch that a shard may send it."""
    producer = producer_config(settings.kafka)
    topic_limit = int(config["max.message.bytes"])
    client_limit = int(producer.get("message.max.bytes", _DEFAULT_MESSAGE_BYTES))
    batch_bytes = int(producer.get("batch.size", BATCH_BYTES))
    takes = f"{name} takes messages of up to {topic_limit:,} bytes"
    if role == "dead_letters":
        largest = settings.limits.max_dead_letter_bytes
        if topic_limit <= largest:
            advice = f"raise its max.message.bytes above {largest}, or lower limits.max_dead_letter_bytes"
            yield Finding("FAILED", f"{takes}, so a large dead letter would stop a shard", advice)
        elif client_limit <= largest:
            advice = (
                f"raise kafka.client.message.max.bytes above {largest}, or lower limits.max_dead_letter_bytes"
            )
            yield Finding("FAILED", "a large dead letter would be more than the client sends", advice)
    if role in ("predictions", "dead_letters") and topic_limit < min(batch_bytes, client_limit):
        advice = (
            f"raise its max.message.bytes to {batch_bytes}, or set kafka.client.batch.size = {topic_limit}"
        )
        yield Finding("FAILED", f"{takes}, less than a batch", advice)
    if role == "journal" and topic_limit < _LARGEST_ENTRY_BYTES:
        advice = f"raise its max.message.bytes to {_LARGEST_ENTRY_BYTES}"
        yield Finding("FAILED", f"{takes}, so a step with many bad records would stop a shard", advice)


def _takes_writes(admin: Admin, role: str, name: str, config: dict[str, str]) -> Iterator[Finding]:
    if role in ("dead_letters", "commands") and "compact" in config["cleanup.policy"]:
        yield Finding(
            "FAILED", f"{name} is compacted, and its records have no key", "set its cleanup.policy to delete"
        )
    partitions = admin.metadata(name).topics[name].partitions.values()
    in_sync = min(len(partition.isrs) for partition in partitions)
    if in_sync < int(config.get("min.insync.replicas", 1)):
        text = f"{name} has {counted(in_sync, 'replica')} in sync, so it takes no writes"
        yield Finding("FAILED", text, "bring its replicas back, or lower its min.insync.replicas")
