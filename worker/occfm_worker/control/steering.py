"""Sends a command such as a freeze or a rollback to the shards, and finds out what became of it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from occfm_worker.codecs.mapping import mapping_digest
from occfm_worker.control.models import store_of
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.command import Command
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.command_sender import send_command
from occfm_worker.settings.engine import EngineSettings
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import parse_duration
from occfm_worker.settings.sources import validate
from occfm_worker.shard.changes import promoted_tables

_WHY_REFUSED = {
    "promote": "has no such challenger",
    "rollback": "could not load that version",
    "forget": "runs an earlier release",
}


@dataclass(frozen=True)
class CommandOutcome:
    """What the shards had done about a command when the wait for them ended."""

    offset: int
    """The command's, in the commands topic."""
    versions: dict[int, int]
    """For each shard that carried the command out, the version from which it holds."""
    failure: str | None
    """Why the command has not taken effect on every shard."""
    deadline_s: float
    """When the wait ends, on the monotonic clock."""
    has_other_mapping: bool
    """Whether a rollback goes to a model that was learned under another feature mapping."""
    promoted_settings: list[str] | None
    """After a promotion, the lines of TOML that the settings file now lacks. Otherwise None."""


def steer(settings: Settings, command: Command, wait: str) -> CommandOutcome:
    """Sends a command, and waits for the shards' answers for the duration `wait`.

    An unknown version or challenger raises `UsageError` before anything is sent, since the shards could only
    log it.
    """
    wait_s = parse_wait(wait)
    has_other_mapping = False
    if command.action == "rollback":
        manifest, _ = store_of(settings, command.shard).model_at(command.version)
        has_other_mapping = manifest.mapping_digest != mapping_digest(settings.input)
    if command.challenger is not None and command.challenger not in settings.challengers:
        known = ", ".join(settings.challengers) or "none"
        raise UsageError(f"there is no challenger {command.challenger!r}: the settings have {known}")

    deadline_s = time.monotonic() + wait_s
    offset, answers = send_command(
        command, settings.kafka, settings.application, settings.topic_names, settings.shards, wait_s
    )
    versions = {
        shard: answers[shard].step
        for shard in sorted(answers)
        if _has_carried_out(answers[shard], command, offset)
    }
    refused = answers.keys() - versions.keys()
    silent = set(range(settings.shards)) - answers.keys()

    failure = None
    if refused:
        why = _WHY_REFUSED[command.action]
        failure = f"shard {listed_shards(refused)} {why} and kept its model: see its log"
    elif silent and wait_s:
        failure = (
            f"no answer from shard {listed_shards(silent)} within {wait}. The command stays on the topic, "
            "and is applied as soon as a worker runs the shard"
        )
    promoted_settings = None
    if command.challenger and answers and not refused:
        first_answer = next(iter(answers.values()))
        promoted_settings = promoted_tables(settings, validate(EngineSettings, first_answer.promoted or {}))
    return CommandOutcome(offset, versions, failure, deadline_s, has_other_mapping, promoted_settings)


def await_checkpoint(settings: Settings, shard: int, version: int, deadline_s: float) -> int:
    """Waits until the store has a shard's checkpoint of this version or a later one, and returns which."""
    store = store_of(settings, shard).checkpoints
    while True:
        written = [manifest.version for manifest in store.manifests() if manifest.version >= version]
        if written:
            return min(written)
        if time.monotonic() > deadline_s:
            raise WorkerError(f"shard {shard} has not finished its checkpoint yet: see `occfm model list`")
        time.sleep(0.2)


def parse_wait(wait: str) -> float:
    """The value of `--wait`, in seconds."""
    try:
        return parse_duration(wait).total_seconds()
    except ValueError as error:
        raise UsageError(f"--wait: {error}") from None


def listed_shards(shards: Iterable[int]) -> str:
    """Shards' numbers for a message, as in "0, 2"."""
    return ", ".join(map(str, sorted(shards)))


def _has_carried_out(entry: Entry, command: Command, offset: int) -> bool:
    """Whether a shard that has read the command could also do it."""
    if command.action == "forget":
        return any(action.keys == command.keys for action in entry.actions)
    if command.action == "rollback":
        return any(action.name and action.generation == offset + 1 for action in entry.actions)
    return command.challenger is None or command.challenger in entry.standings
