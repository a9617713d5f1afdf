"""The checkpoint store: a folder or an fsspec URL that all workers reach.

`folder.py` hides the kind of storage. Start at `store.py`, which lays out one shard's files in it.
"""
