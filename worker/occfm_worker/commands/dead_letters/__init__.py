"""`occfm dead-letters`. The shards do the replay itself: see `shard/letter_replay.py`."""
