"""History: what has lately happened to an event's ids, as one further feature of the event.

| Module | Job |
|---|---|
| `entries.py` | A bounded table with an entry for each id, and for each pair of ids |
| `signals.py` | From an event to its signals, and from those to the feature. Scorers use it too |
| `fit.py` | Learning the signals' weights from labels, and how far to trust them |
| `choice.py` | Which fields, and which pairs of them, have a history |
| `sharing.py` | What shards tell each other of it |
"""
