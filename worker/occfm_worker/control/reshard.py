"""`occfm reshard`: checks the topics and that no worker runs, then has `shard/admin/` move the state."""

import functools
import time

from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.clients import consumer_config
from occfm_worker.kafka.reader import Gap
from occfm_worker.kafka.topics import input_roles, partition_problem, prepare_for_shard_count
from occfm_worker.settings.root import Settings
from occfm_worker.shard.admin.resharding import Resharded, Resharding, present_shards
from occfm_worker.shard.context import ShardContext


def reshard_application(settings: Settings, shards: int) -> Resharded:
    """Moves the application's model and open events to this count of shards. It is safe to run again."""
    admin = Admin(settings.kafka)
    partitions = _checked_partitions(admin, settings, shards)
    require_stopped = functools.partial(_require_stopped, admin, settings.application)

    def context_of(shard: int, count: int) -> ShardContext:
        context = ShardContext(settings.model_copy(update={"shards": count}), shard)
        context.give_up_in_outages()
        return context

    # A worker that was killed stays in the group until its session times out.
    session_s = int(consumer_config(settings.kafka, "")["session.timeout.ms"]) / 1000
    require_stopped(patience_s=session_s + 1)
    try:
        shards_before = present_shards(context_of, partitions["journal"])
        prepare_for_shard_count(admin, settings.kafka, settings.topic_names, shards)
        if shards_before is None:
            return Resharded(shards, shards)
        return Resharding(context_of, partitions, require_stopped).run(shards_before, shards)
    except Gap as gap:
        raise WorkerError(
            f"cannot recover exactly: {gap}. Run the workers once with --accept-gap and their present "
            "shards, stop them, and run this again"
        ) from None


def _checked_partitions(admin: Admin, settings: Settings, shards: int) -> dict[str, int]:
    """The partition counts of the inputs and the journal, by role, if they allow that many shards."""
    names = settings.topic_names
    roles = [*input_roles(names, labels="labels" in settings.inputs), "journal"]
    partitions = {role: admin.partitions(names.by_role[role]) for role in roles}
    for role, count in partitions.items():
        if not count:
            raise UsageError(
                f"topic {names.by_role[role]} does not exist: "
                "are these the settings that the workers run with?"
            )
    # The journal is given more partitions if it needs them.
    if problem := partition_problem(names, partitions | {"journal": shards}, shards):
        raise UsageError(problem)
    return partitions


def _require_stopped(admin: Admin, application: str, patience_s: float = 0.0) -> None:
    deadline_s = time.monotonic() + patience_s
    while hosts := [member.host for member in admin.members(application)]:
        if time.monotonic() >= deadline_s:
            raise UsageError(
                f"{len(hosts)} worker(s) of application {application} are alive, standbys "
                f"included, on {', '.join(sorted(set(hosts)))}. Stop them all, and run this again"
            )
        time.sleep(0.25)
