"""From values to the rows that solvers learn from.

`named.py` is the one definition of a feature, and `keys.py` hashes it. A solver finds a key's row in
`table.py`, and sees each example as `example.py` prepares it.
"""
