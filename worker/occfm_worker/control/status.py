"""`occfm status`: the whole application, from each shard's last journal entry, the group and the offsets."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from occfm_worker.control.comparison import pooled_standings
from occfm_worker.control.diagnosis import (
    ShardFacts,
    State,
    find_problems,
    lifetime_sums,
    recent_sums,
    verdict,
)
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.admin import Admin, BrokerUnavailable
from occfm_worker.kafka.backlog import Backlog, read_backlogs
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.command_sender import last_entries
from occfm_worker.kafka.topics import input_roles
from occfm_worker.monitoring.figures import accuracy, labelled_share, ratio
from occfm_worker.settings.root import Settings
from occfm_worker.settings.topic_list import shard_of

_STALLED_AFTER_S = 90.0
"""Even an idle shard commits a step every minute."""


def application_status(settings: Settings) -> dict[str, Any]:
    """How the application is doing, and what about it needs attention."""
    shards = _shard_facts(settings)
    return _report(shards, find_problems(shards, settings), settings)


def unknown_status(settings: Settings, error: BrokerUnavailable) -> dict[str, Any]:
    """A report with the keys of `application_status`, for when Kafka does not answer."""
    return _report([], [f"Kafka cannot be reached: {error}."], settings)


def _report(shards: Sequence[ShardFacts], problems: list[str], settings: Settings) -> dict[str, Any]:
    periods_s = [shard.live_health.period_s for shard in shards if shard.live_health]
    return {
        "application": settings.application,
        "healthy": not problems,
        "verdict": verdict(shards, problems, settings),
        "problems": problems,
        "shards": [_describe_shard(shard, settings) for shard in shards],
        "loss": "log_loss" if settings.task == "classification" else "rmse",
        "period_s": max(periods_s, default=None),
        "recent": accuracy(recent_sums(shards), settings.task),
        "lifetime": accuracy(lifetime_sums(shards), settings.task),
        "challengers": pooled_standings(shard.entry for shard in shards if shard.entry),
    }


def _shard_facts(settings: Settings) -> list[ShardFacts]:
    entries = last_entries(settings.kafka, settings.application, settings.topic_names, settings.shards)
    admin = Admin(settings.kafka)
    backlogs = _backlogs(settings, admin, entries)
    members = admin.members(settings.application)
    hosts = {number: member.host for member in members for number in member.partitions}
    now_ms = round(1000 * time.time())
    shards = []
    for number in range(settings.shards):
        entry = entries.get(number)
        state: State = "unassigned" if members else "stopped"
        if number in hosts:
            state = _state_with_a_worker(entry, now_ms)
        shards.append(ShardFacts(number, state, hosts.get(number), entry, backlogs[number], now_ms))
    return shards


def _state_with_a_worker(entry: Entry | None, now_ms: int) -> State:
    if entry is None:
        return "starting"
    if now_ms - entry.clock_ms > 1000 * _STALLED_AFTER_S:
        return "stalled"
    return "paused" if entry.health and entry.health.paused else "running"


def _backlogs(settings: Settings, admin: Admin, entries: Mapping[int, Entry]) -> list[list[Backlog]]:
    """For each shard, the backlog of each of its input partitions."""
    names = settings.topic_names
    roles = input_roles(names, labels="labels" in settings.inputs)
    partition_counts = {role: admin.partitions(names.by_role[role]) for role in roles}
    by_shard: list[list[Backlog]] = [[] for _ in range(settings.shards)]
    with closing(Cluster(settings.kafka, settings.application).reader()) as consumer:
        for role in settings.inputs:
            topics = names.inputs[role]
            existing = set(topics.numbers(partition_counts))
            spans = (item for entry in entries.values() for item in entry.spans.get(role, {}).items())
            positions = {number: span.end for number, span in spans if number in existing}
            if positions:
                for number, backlog in read_backlogs(consumer, topics, positions).items():
                    by_shard[shard_of(number, settings.shards)].append(backlog)
    return by_shard


def _describe_shard(shard: ShardFacts, settings: Settings) -> dict[str, Any]:
    entry = shard.entry
    health = shard.health
    live = shard.live_health
    guard = None
    if health:
        quiet = "off" if settings.guard.action == "off" else "quiet"
        guard = "tripped" if health.alarms else quiet
    return {
        "shard": shard.number,
        "state": shard.state,
        "host": shard.host,
        "version": entry.step if entry else None,
        "step_age_s": shard.age_s(entry.clock_ms if entry else None),
        "lag_records": shard.lag_records if entry else None,
        "lag_s": shard.lag_s if entry else None,
        "events_per_s": ratio(live.counts.events, live.period_s) if live else None,
        "labelled": labelled_share(live.counts) if live else None,
        "dead_letters": live.counts.dead_letters if live else None,
        "open_events": health.open_events if health else None,
        "frozen": health.frozen if health else None,
        "guard": guard,
        "checkpoint_age_s": shard.age_s(health.checkpoint_ms if health else None),
    }
