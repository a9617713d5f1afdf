"""`replay`: sends the command, and adds up what the shards' steps say became of the letters."""

import json
from collections import Counter

from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.command import Command
from occfm_worker.formats.journal import Entry
from occfm_worker.kafka.command_sender import send_command
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import parse_duration

_LINES = {
    "replayed": "dead letters were replayed",
    "events": "events got their prediction",
    "labels": "labels were read",
    "learned": "events met their outcome, and were learned",
    "waiting": "more events are open, and can still be learned",
    "late": "records came after their window, and cannot be learned",
    "without_event": "labels found no open event. They wait one window for it",
    "duplicates": "records repeated an id",
    "shed": "records found no room in the join",
    "left": "dead letters still cannot be read. `occfm dead-letters list` says why",
}


def replay_letters(settings: Settings, wait: str, *, as_json: bool) -> None:
    try:
        wait_s = parse_duration(wait).total_seconds()
    except ValueError as error:
        raise UsageError(f"--wait: {error}") from None
    names, counts = settings.topic_names, Counter[str]()

    def is_done(entry: Entry) -> bool:
        counts.update(entry.letters.counts if entry.letters else {})
        return bool(entry.letters and entry.letters.is_last)

    offset, done = send_command(
        Command("replay"), settings.kafka, settings.application, names, settings.shards, wait_s, is_done
    )
    report = _report(counts)
    if as_json:
        print(json.dumps(report | {"finished": len(done) == settings.shards}))
    else:
        print(f"Sent replay to {names.commands}, at offset {offset}.")
        for name, line in _LINES.items():
            if report[name] or (name == "replayed" and wait_s):
                print(f"{report[name]:>11,} {line}.")
    for entry in done.values():
        if entry.letters and entry.letters.failure:
            raise WorkerError(entry.letters.failure)
    if wait_s and (unfinished := [shard for shard in range(settings.shards) if shard not in done]):
        raise WorkerError(
            f"shard {', '.join(map(str, unfinished))} has not finished within {wait}. The command stays on "
            "the topic, and the replay goes on whenever a worker runs the shard"
        )


def _report(counts: Counter[str]) -> dict[str, int]:
    return {
        "replayed": counts["taken"],
        "events": counts["events"],
        "labels": counts["labels"],
        "learned": counts["examples"],
        "waiting": max(0, counts["open"]),
        "late": counts["late_event"] + counts["late_label"],
        "without_event": counts["early_label"],
        "duplicates": counts["duplicate_event"] + counts["duplicate_label"],
        "shed": counts["shed_event"] + counts["shed_label"],
        "left": counts["left"],
    }
