"""`occfm demo`: the real worker on a mock broker, in one process.

Start at `session.py`, which feeds the broker no faster than the worker reads it.
`plan.py` chooses the stream. `ranking.py` is the demo of a ranker, in the shop of `market.py`.
"""
