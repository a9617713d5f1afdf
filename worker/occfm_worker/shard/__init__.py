"""One shard: its state, the live loop, and recovery from the journal.

Start at `shard.py`, whose `_step` has the commit order. `state.py` moves the state on by one entry, live and
in `replay.py` alike, and `recovery.py` brings a shard back to its last committed step.
"""
