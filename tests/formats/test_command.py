import pytest

from occfm_worker.formats.command import Command


@pytest.mark.parametrize("command", [Command("freeze"), Command("resume"), Command("rollback", 0, shard=3)])
def test_a_command_survives_the_topic(command):
    assert Command.decode(command.encode()) == command


def test_the_first_format_stays_readable():
    data = b'{"format": 1, "action": "rollback", "version": 12, "shard": 0}'
    assert Command.decode(data) == Command("rollback", 12)


@pytest.mark.parametrize(
    "data",
    [
        None,
        b"freeze",
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"action": "freeze"}',
        b'{"format": 2, "action": "freeze"}',
        b'{"format": 1, "action": "explode"}',
        b'{"format": 1, "action": "freeze", "version": 3}',
        b'{"format": 1, "action": "rollback"}',
        b'{"format": 1, "action": "rollback", "version": true}',
        b'{"format": 1, "action": "rollback", "version": 1, "shard": -1}',
    ],
    ids=lambda data: repr(data)[:70],
)
def test_anything_else_is_refused(data):
    with pytest.raises(ValueError, match="not a command"):
        Command.decode(data)
