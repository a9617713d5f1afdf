"""One shard: its state, the live loop, and recovery from the journal."""
