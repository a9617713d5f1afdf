"""Everything that talks to Kafka. It decides nothing about steps or windows.

`cluster.py` makes the clients. Start at `reader.py` and `transactions.py`, a step's two ends.
"""
