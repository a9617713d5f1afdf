"""`freeze`, `resume` and `rollback`: send the command, and say what became of it."""

from occfm_worker.commands.model.stored import store_of
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.command import Command
from occfm_worker.kafka.command_sender import send_command
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import parse_duration

_DONE = {"freeze": "frozen", "resume": "learning", "rollback": "rolled back"}


def steer(settings: Settings, command: Command, wait: str) -> None:
    try:
        wait_s = parse_duration(wait).total_seconds()
    except ValueError as error:
        raise UsageError(f"--wait: {error}") from None
    if command.action == "rollback":  # Refuse here what the shards could only log.
        store_of(settings, command.shard).model_at(command.version)
    names = settings.topic_names
    offset, applied = send_command(
        command, settings.kafka, settings.application, names, settings.shards, wait_s
    )
    print(f"Sent {command.action} to {names.commands}, at offset {offset}.")
    adopted = {
        shard
        for shard, entry in applied.items()
        if any(action.name and action.generation == offset + 1 for action in entry.actions)
    }
    failed = sorted(applied.keys() - adopted) if command.action == "rollback" else []
    for shard in sorted(applied.keys() - failed):
        print(f"Shard {shard}: {_DONE[command.action]} from version {applied[shard].step}.")
    if failed:
        raise WorkerError(
            f"shard {_listed(failed)} could not load that version and kept its model: see its log"
        )
    if wait_s and (silent := [shard for shard in range(settings.shards) if shard not in applied]):
        raise WorkerError(
            f"no answer from shard {_listed(silent)} within {wait}. The command stays on the topic, and is "
            "applied as soon as a worker runs the shard"
        )


def _listed(shards: list[int]) -> str:
    return ", ".join(map(str, sorted(shards)))
