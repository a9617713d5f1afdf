"""The metrics, the health endpoints and the log.

Shards write `status.py`, and nothing else runs on their threads. Start at `catalogue.py`, the metrics.
"""
