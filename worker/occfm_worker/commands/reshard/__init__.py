"""`occfm reshard`: the checks, the topics and the words. `shard/resharding.py` makes the change."""
