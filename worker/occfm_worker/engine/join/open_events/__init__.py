"""The queue in which events wait for their labels, and early labels for their events.

Each item has a small *entry* (`table.py`, owned by `entries.py`), which is all that the rules need. An open
event also has a *payload* (`payloads.py`): its features and scores, which are needed only when it is learned.
Start at `pending.py`, which holds both, and moves the older payloads from `unsealed.py` into chunks.
"""
