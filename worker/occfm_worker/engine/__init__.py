"""The engine computes one step: records in, predictions and statistics out. It has no Kafka, clock or files.

Start at `Engine.step` in `engine.py`. It passes the columns of `records.py` through `merge.py`, `join/`,
`execution.py` (which runs `learners.py`) and `monitors/`, in that order. `statistics.py` is what the engine
reports about itself, and `fields.py` knows which fields lie within which.
"""
