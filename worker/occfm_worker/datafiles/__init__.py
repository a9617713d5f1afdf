"""Data files, as people save them, to batches of events."""
