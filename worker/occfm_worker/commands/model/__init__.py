"""What `occfm model` does: read models from the store, and tell the shards what to do."""
